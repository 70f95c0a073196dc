"""Snapshots in storage that every member can read. A snapshot counts only once the leader record names it.

Its files are CLUSTER-POSITION-TERM-manifest and, for each kind, CLUSTER-POSITION-TERM-0000 and so on.
The marker, refusal and probe files beside them are those of storage_check.py.
"""

import contextlib
import logging
import re
from collections.abc import Callable

from meganode.store.formats_pb2 import LeaderRecord, Manifest
from meganode.store.journal.disk import Files
from meganode.store.journal.frames import CorruptionError
from meganode.store.journal.shared import SharedJournal
from meganode.store.snapshot import snapshot_files
from meganode.store.snapshot.replicas import Replicas

# The term keeps apart the files of two members that each believe they lead.
_NAME = re.compile(
    r"(?P<cluster>[0-9a-f]{16})-(?P<position>\d{20})-\d+-(?P<part>\d{4,}|manifest|probe-[0-9a-f]{16}(-reply)?)"
)
_MARKER = "cluster"
_IN_USE = re.compile(rf"[0-9a-f]{{16}}-({_MARKER}|\d{{20}}-\d+-manifest)")

_log = logging.getLogger(__name__)


def file_name(record: LeaderRecord, position: int, index: int | None = None) -> str:
    part = "manifest" if index is None else f"{index:04}"
    return f"{record.cluster_id:016x}-{position:020}-{record.term}-{part}"


def marker_name(record: LeaderRecord) -> str:
    return f"{record.cluster_id:016x}-{_MARKER}"


def refusal_name(record: LeaderRecord) -> str:
    return f"{record.cluster_id:016x}-refused"


def probe_name(record: LeaderRecord, nonce: int) -> str:
    return f"{record.cluster_id:016x}-{record.position:020}-{record.term}-probe-{nonce:016x}"


def reply_name(probe: str) -> str:
    return f"{probe}-reply"


def is_probe(name: str) -> bool:
    match = _NAME.fullmatch(name)
    return match is not None and match["part"].startswith("probe") and not match["part"].endswith("reply")


def is_in_use(files: Files) -> bool:
    """Whether any cluster has kept its snapshots here."""
    return any(map(_IN_USE.fullmatch, files.names()))


def write_file(files: Files, name: str, content: bytes) -> None:
    with contextlib.closing(files.open(name)) as output:
        output.write(content)
        output.sync()
    files.sync_names()


def write_manifest(files: Files, name: str, manifest: Manifest) -> None:
    write_file(files, name, snapshot_files.encode_manifest(manifest))
    snapshot_files.read_manifest(files, name)


class SharedSnapshotStore:
    def __init__(
        self, files: Files, journal: SharedJournal, replicas: Replicas, most_have_read: Callable[[], bool]
    ) -> None:
        """`most_have_read` is whether most of the members have read the latest snapshot."""
        self.files = files
        self._journal = journal
        self._replicas = replicas
        self._most_have_read = most_have_read
        self._replaced = ""  # the manifest before the latest, which a standby may be loading
        # A new leader reuses no file, so that taking over never waits for this storage.
        self.latest = Manifest(position=journal.leader_record.snapshot.position)

    def records_name(self, position: int, index: int) -> str:
        return file_name(self._journal.leader_record, position, index)

    async def publish(self, manifest: Manifest) -> None:
        name = file_name(self._journal.leader_record, manifest.position)
        manifest.last_deletion = self._replicas.last_deletion  # for a leader that starts from this snapshot
        await self.files.off_loop(write_manifest, self.files, name, manifest)
        self._replaced, is_safe = self._journal.leader_record.snapshot.manifest, self._most_have_read()
        await self._journal.publish(name, keep_previous=not is_safe)
        self.latest = manifest
        if not is_safe:
            _log.warning(
                "keeping the journal (%d MiB), since too few members have read %s",
                self._journal.kept_bytes >> 20,
                self.files.describe(self._replaced),
            )

    async def clean(self) -> None:
        """Keeps the previous snapshot and the journal after it, for standbys that are loading or behind."""
        record = self._journal.leader_record
        try:
            await self._journal.trim(record.previous_snapshot.position)
        finally:
            await self._remove_old_files(record)

    async def _remove_old_files(self, record: LeaderRecord) -> None:
        needed = {record.snapshot.manifest, record.previous_snapshot.manifest, self._replaced} - {""}
        for name in list(needed):
            try:
                manifest = await self.files.off_loop(snapshot_files.read_manifest, self.files, name)
            except CorruptionError:
                if name == record.snapshot.manifest:
                    raise
            else:
                needed |= {entry.name for entry in snapshot_files.all_files(manifest)}
        for match in map(_NAME.fullmatch, await self.files.off_loop(self.files.names)):
            # We may have lost the lead unawares, but a successor's own files are all of later positions.
            is_old = match and int(match["position"]) < record.snapshot.position
            if match and is_old and int(match["cluster"], 16) == record.cluster_id and match[0] not in needed:
                with contextlib.suppress(FileNotFoundError):  # a standby removes its own probe
                    await self.files.off_loop(self.files.remove, match[0])
