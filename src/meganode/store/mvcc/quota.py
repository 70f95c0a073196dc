"""The limit on live data. A full store refuses growth, yet lets the cluster live and shrink."""

from meganode.etcd.errors import EtcdError
from meganode.etcd.etcd_pb2 import KeyValue
from meganode.store.mvcc._keyspace import Keyspace

COMPACTOR_KEY = b"compact_rev_key"

_SMALL_GROWTH_BYTES = 1024
_RESERVE_BYTES_MIN = 1 << 20


class Quota:
    def __init__(self, keyspace: Keyspace, limit_bytes: int) -> None:
        self._keyspace = keyspace
        self.limit_bytes = limit_bytes
        self._refused = False

    @property
    def alarm(self) -> bool:
        """Raised by a refusal. It clears by itself once a tenth of the quota is free."""
        self._refused &= self._keyspace.live_bytes >= 0.9 * self.limit_bytes
        return self._refused

    def disarm(self) -> None:
        self._refused = False

    def admit(self, key: bytes, value_bytes: int, ahead_bytes: int) -> int:
        """Returns the growth from one put, given the growth from those before it in its Txn."""
        used = self._keyspace.live_bytes + ahead_bytes
        stored = self._keyspace.get(key, self._keyspace.revision)
        growth = value_bytes + (len(key) if stored is None else -len(KeyValue.FromString(stored).value))
        if growth <= 0 or used + growth <= self.limit_bytes:
            return growth
        # Heartbeats and graceful deletions are small updates. A lost Lease must be able to come back.
        is_lease = b"/leases/" in key or b"/masterleases/" in key
        essential = stored is not None or is_lease or key == COMPACTOR_KEY
        reserve_bytes = max(self.limit_bytes // 10, _RESERVE_BYTES_MIN)
        if essential and growth <= _SMALL_GROWTH_BYTES and used <= self.limit_bytes + reserve_bytes:
            return growth
        self._refused = True
        raise EtcdError.NO_SPACE.exception()
