"""`meganode bench tenants`: what a tenant costs beside an etcd, and what another's flood does to it."""
