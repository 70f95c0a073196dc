"""A store that keeps its journal and its snapshot in a directory of its own."""

from random import Random

from meganode.errors import MeganodeError
from meganode.runtime.clock import Clock
from meganode.store.core import Store
from meganode.store.formats_pb2 import Manifest
from meganode.store.journal import files
from meganode.store.journal.disk import UNFINISHED, Disk, publish
from meganode.store.journal.files import FileJournal
from meganode.store.journal.frames import CorruptionError
from meganode.store.settings import Durability, Settings, Tenancy
from meganode.store.snapshot import snapshot_files
from meganode.store.snapshot.replicas import Replicas

_MANIFEST = "manifest"
_RECORDS = "records-"


async def open_store(
    disk: Disk, settings: Settings, clock: Clock, random: Random, tenancy: Tenancy | None = None
) -> Store:
    _prepare(disk)
    replicas, journal = Replicas(settings, tenancy, clock, random), FileJournal(disk)
    snapshot_store = LocalSnapshotStore(disk, journal)
    if manifest := read_manifest(disk):
        await replicas.load_snapshot(disk, manifest)
        snapshot_store.latest = manifest
    await replicas.catch_up(journal)
    try:
        replicas.check_tenancy()
        if settings.durability is Durability.MEMORY and any(
            each.keyspace.live_bytes for each in replicas.all
        ):
            raise MeganodeError(
                f"{disk.describe('')} holds keys that --durability memory would forget; "
                "use an empty directory"
            )
        await snapshot_store.clean()
        replicas.root.metadata.term += 1
        # With no ceiling, nothing was ever served.
        replicas.prepare_to_lead(journal.dropped_tail and bool(replicas.root.metadata.revision_ceiling))
    except MeganodeError:
        journal.close()
        raise
    return Store(replicas, journal, snapshot_store)


def has_data(disk: Disk) -> bool:
    return bool(files.segments(disk)) or _MANIFEST in disk.names()


def is_etcd_data_dir(disk: Disk) -> bool:
    return "member" in disk.names()


def _prepare(disk: Disk) -> None:
    if is_etcd_data_dir(disk):
        raise MeganodeError(
            f"{disk.describe('')} is etcd's data directory; `meganode migrate` copies its data in"
        )
    if not has_data(disk):
        if any(name.startswith(_RECORDS) for name in disk.names()):
            raise CorruptionError(disk.describe(_MANIFEST), "the file is missing")
        files.create_segment(disk, 1)[0].close()


def records_name(position: int, index: int) -> str:
    return f"{_RECORDS}{position:020}-{index:04}"


def read_manifest(disk: Disk) -> Manifest | None:
    return snapshot_files.read_manifest(disk, _MANIFEST) if _MANIFEST in disk.names() else None


def write_manifest(disk: Disk, manifest: Manifest) -> None:
    disk.sync_names()  # the files that it names must exist before it does
    publish(disk, _MANIFEST, snapshot_files.encode_manifest(manifest)).close()


class LocalSnapshotStore:
    """Keeps one snapshot, in the data directory."""

    records_name = staticmethod(records_name)

    def __init__(self, disk: Disk, journal: FileJournal) -> None:
        self.files = disk
        self._journal = journal
        self.latest = Manifest()

    async def publish(self, manifest: Manifest) -> None:
        await self.files.off_loop(write_manifest, self.files, manifest)
        self.latest = manifest

    async def clean(self) -> None:
        await self._journal.trim(await self.files.off_loop(self._remove_unused_files))

    def _remove_unused_files(self) -> int:
        disk = self.files
        manifest = read_manifest(disk) or Manifest()
        named = {entry.name for entry in snapshot_files.all_files(manifest)}
        disk.sync_names()  # a crash must not bring back a manifest that needs them
        for name in disk.names():
            if name not in named and (name.startswith(_RECORDS) or name.endswith(UNFINISHED)):
                disk.remove(name)
        return manifest.position
