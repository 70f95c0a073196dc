"""Gets a deleted tenant's bytes out of the previous snapshot, and out of the journal that is kept with it.

A deletion brings on one snapshot. Only a second removes what came before, and a quiet store would take none.
"""

from meganode.store.core import Store
from meganode.store.formats_pb2 import LeaderRecord

# For standbys to apply the journal that will be trimmed. Deletions in a row also share one snapshot.
DELAY_S = 10.0


class Purge:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest = ""  # the manifest's name
        self._due_at: float | None = None

    def poll(self, record: LeaderRecord, most_have_read: bool) -> None:
        """Asks for at most one snapshot after each, and only when it could replace the previous one."""
        store, now = self._store, self._store.clock.monotonic()
        if record.snapshot.manifest != self._latest:
            self._latest, self._due_at = record.snapshot.manifest, now + DELAY_S
        if self._due_at is None or now < self._due_at or not most_have_read:
            return
        self._due_at = None
        if record.previous_snapshot.position < store.replicas.last_deletion <= record.snapshot.position:
            store.root.changes.note_metadata_change()  # since a snapshot needs a position of its own
            store.snapshots.is_wanted = True
