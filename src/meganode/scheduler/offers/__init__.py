"""A cell's answers to its parent: how many pods fit, and holding room for pods that do not exist yet.

`calls.py` has the interface, which `client.py` and `server.py` carry over mutual TLS.
"""
