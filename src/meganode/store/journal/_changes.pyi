from collections.abc import Callable

from meganode.etcd.errors import EtcdError
from meganode.store.formats_pb2 import BatchHeader, Metadata
from meganode.store.journal._commits import Commits
from meganode.store.mvcc._keyspace import Keyspace
from meganode.store.mvcc.leases import Leases

class Changes:
    id: int
    metadata: Metadata
    commits: Commits
    pause_requests: Callable[[bool], object]
    on_released: Callable[[int, float], object] | None
    """Told its bytes in a batch, and the seconds that the batch took."""
    def __init__(
        self,
        keyspace_id: int,
        keyspace: Keyspace,
        leases: Leases,
        metadata: Metadata,
        on_changed: Callable[[Changes], object],
        on_committed: Callable[[], object],
    ) -> None: ...
    def uncommitted_bytes(self, call_bytes: int) -> int:
        """What is in the batch being written or awaits the next, with `call_bytes` for each waiting call."""
    @property
    def is_deleted(self) -> bool: ...
    @property
    def is_in_txn(self) -> bool:
        """Whether a long Txn is half done."""
    def note_metadata_change(self) -> None: ...
    def note_adoption(self) -> None: ...
    def note_loaded(self, records: bytes) -> None: ...
    def note_deletion(self) -> None: ...
    def note_stop(self) -> None: ...
    def seal(self, header: BatchHeader, records: list[bytes], revisions_reserved: int) -> bool:
        """Adds its part to a batch. Returns whether `release` must follow: not if it has been deleted."""
    def release(self, is_shared: bool, took_s: float) -> None: ...
    def abandon(self, error: EtcdError) -> None:
        """Fails the calls that are waiting. Their writes may or may not be in the journal."""
