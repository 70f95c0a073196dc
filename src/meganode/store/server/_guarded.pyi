from collections.abc import Callable, Mapping

from meganode.etcd.etcd_pb2 import TxnBatchResult
from meganode.rpc.server import Call, Handler
from meganode.store.journal._commits import Commits
from meganode.store.mvcc._keyspace import Keyspace
from meganode.store.mvcc.slices import Sliced

def decode(request: bytes) -> tuple[bytes, int, bytes | None, int, bool] | None:
    """For tests: the key, the expected mod_revision, the value (None for a delete), the lease, and
    whether a failure reads the key; or None if the compiled path does not take this request."""

def is_guarded_under(prefix: bytes, batch: bytes) -> bool:
    """Whether each Txn of a TxnBatch has the compiled shape, a key with this prefix, and no lease."""

class GuardedTxns:
    quota_bytes: int
    taken: int
    def __init__(
        self,
        keyspace: Keyspace,
        commits: Commits,
        leases: Mapping[int, object],
        identity: bytes,
        quota_bytes: int,
        request_bytes_max: int,
    ) -> None:
        """`identity` is a ResponseHeader with no revision."""
    def apply(self, request: bytes) -> bytes | None:
        """Runs the Txn and returns its TxnResponse, or else returns None and does nothing."""

class TxnHandler(Handler):
    def __init__(self, guarded: GuardedTxns, general: Callable[[Call, bytes], object]) -> None: ...

class TxnStreamHandler(Handler):
    def __init__(
        self,
        guarded: GuardedTxns,
        submit: Callable[[Call, Sliced[None], int], object],
        finish_batch: Callable[[Call, TxnBatchResult, list[bytes]], Sliced[None]],
        finish: Callable[[Call], object],
        count_requests: Callable[[int], object] | None = None,
    ) -> None:
        """`finish_batch` gets a batch's result so far and its remaining Txns. `finish` ends a stream.

        A tenant passes `count_requests`, which hears of each batch's further Txns. Its batches run in slices.
        """
