"""etcd's gRPC services over one keyspace."""

from meganode.rpc.server import Handler
from meganode.store.server.handlers import confirmed
from meganode.store.server.kv import KvService
from meganode.store.server.lease import LeaseService
from meganode.store.server.maintenance import MaintenanceService
from meganode.store.server.watch import WatchService
from meganode.store.tenant import Tenant

# Every method that only the leader can serve, and whether its client sends a stream.
LEADER_METHODS = {
    **{f"/etcdserverpb.KV/{name}": False for name in ("Range", "Put", "DeleteRange", "Txn", "Compact")},
    **{f"/etcdserverpb.Lease/Lease{name}": False for name in ("Grant", "Revoke", "TimeToLive", "Leases")},
    **{f"/etcdserverpb.Maintenance/{name}": False for name in ("Alarm", "Defragment", "HashKV", "Snapshot")},
    "/etcdserverpb.KV/RangeStream": False,
    "/etcdserverpb.Lease/LeaseKeepAlive": True,
    "/etcdserverpb.Watch/Watch": True,
    "/meganode.Store/RangeKeys": False,
    "/meganode.Store/TxnStream": True,
}


class Services:
    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.kv = KvService(tenant)
        self.watch = WatchService(tenant)
        self.methods: dict[str, Handler] = {
            **self.kv.methods(),
            "/etcdserverpb.Watch/Watch": confirmed(tenant, self.watch),
            **LeaseService(tenant).methods(),
            **MaintenanceService(tenant, self.kv.reads).methods(),
        }
