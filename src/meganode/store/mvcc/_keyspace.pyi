from collections.abc import Collection

from meganode.store.mvcc._kinds import Kind, Kinds

SLICE_BYTES: int
SLICE_RECORDS: int

class Keyspace:
    """Many records travel as one string: KeyValue messages in field 2, as a RangeResponse has them."""

    kinds: Kinds
    revision: int
    """The newest revision, which compares see. It may not be committed yet."""
    committed: int
    """The revision that reads, events and progress use."""
    compacted: int
    """The revision that a client compacted at, or -1."""
    refuses_durable_writes: bool
    """For those who check requests: the journal has no room."""
    live_bytes: int
    history_bytes: int
    slice_bytes: int
    slice_records: int
    txn_wrote_volatile: bool
    txn_wrote_durable: bool
    @property
    def txn_revision(self) -> int:
        """The revision that `end_txn` would return now."""
    def __init__(self, volatile_prefixes: Collection[bytes] = ()) -> None: ...
    def shorten_slices(self, slice_bytes: int, slice_records: int) -> None: ...
    def put(self, key: bytes, value: bytes, lease: int = 0) -> None: ...
    def delete(self, key: bytes) -> None: ...
    def delete_some(self, start: bytes, end: bytes | None) -> tuple[int, bytes | None]:
        """Deletes a first part of the range. Returns how many keys, and the key to go on from."""
    def end_txn(self) -> int: ...
    def undo_some(self) -> bool:
        """Takes back some of the writes since `end_txn`, and returns whether more remain."""
    def get(self, key: bytes, revision: int) -> bytes | None:
        """The key's KeyValue message."""
    def keys_of_lease(self, lease: int) -> list[bytes]:
        """In no particular order."""
    @property
    def unjournalled_bytes(self) -> int:
        """About how much `take_unjournalled` would return."""
    def take_unjournalled(self) -> list[bytes]:
        """The records of the Txns that have ended since the last call, volatile ones left out."""
    def load_some(self, records: bytes, offset: int, as_history: bool, more_follow: bool) -> int:
        """Adds a slice of a snapshot's records or, as history, of the journal's. Bad ones raise ValueError.

        Returns the offset to go on from. With `more_follow`, ranges miss these keys until `finish_loading`.
        """
    def finish_loading(self) -> None: ...
    def trim(self, kind: Kind, through: int, bytes_kept: int, events_max: int) -> int:
        """Discards the kind's oldest events until a limit is met, and returns how many."""
