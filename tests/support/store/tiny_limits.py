"""meganode with the store's internal limits set tiny, so that a few dozen keys cross every one of them.

No answer may depend on these. The budget for history is not among them, since it does change answers.
"""

from importlib import import_module

TINY = {
    # First, since other modules copy these as they are imported.
    "journal.engine.ENTRIES_PER_READ": 2,
    "journal.engine.ENTRY_BYTES_MAX": 400,
    "mvcc._index.BLOCK_ENTRIES_MAX": 4,
    "mvcc._keyspace.SLICE_BYTES": 150,
    "mvcc._keyspace.SLICE_RECORDS": 2,
    "mvcc._kinds.KINDS_MAX": 4,
    "applier.TURN_S": 0,
    "fairness.UNAPPLIED_BYTES_MAX": 300,
    "fairness.UNCOMMITTED_ALONE_BYTES_MAX": 600,
    "fairness.UNCOMMITTED_BYTES_MAX": 300,
    "journal.shared.JOINED_AT_ONCE_BYTES_MAX": 300,
    "mvcc.ranges.REMAINDERS_MAX": 1,
    "mvcc.retention.EVENTS_PER_STEP": 2,
    "mvcc.retention.PINS_MAX": 1,
    "server.reads.TURN_S": 0,
    "server.watch.QUEUED_BYTES_MAX": 200,
    "server.watch.SLICES_PER_TURN": 1,
    "snapshot.snapshot_files.FRAMES_PER_STEP": 1,
    "snapshot.snapshots.SMALL_KIND_BYTES": 600,
    "watch.hub.HOLDS_PER_STEP": 1,
}


def shrink(assign=setattr):
    """A test passes `monkeypatch.setattr`."""
    for path, value in TINY.items():
        module, _, name = path.rpartition(".")
        module = import_module(f"meganode.store.{module}")
        assert hasattr(module, name), path
        assign(module, name, value)


if __name__ == "__main__":
    shrink()
    import_module("meganode.cli").main()
