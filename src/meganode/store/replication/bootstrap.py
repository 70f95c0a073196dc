"""Joins a shared journal. The first member creates it, either empty or from a data directory."""

import contextlib
import dataclasses
import logging
import os
import sys
from pathlib import Path
from random import Random

from meganode.errors import MeganodeError
from meganode.runtime.clock import REAL_CLOCK
from meganode.store import standalone
from meganode.store.formats_pb2 import KindFile, LeaderRecord, Manifest
from meganode.store.journal.disk import Directory, Disk, Files
from meganode.store.journal.frames import CorruptionError
from meganode.store.journal.shared import SharedJournal
from meganode.store.replication import snapshot_store
from meganode.store.settings import Settings, Tenancy, check_volatile
from meganode.store.snapshot import snapshot_files

_log = logging.getLogger(__name__)


async def join(
    journal: SharedJournal,
    files: Files,
    settings: Settings,
    tenancy: Tenancy | None,
    data_dir: Path | None,
    random: Random,
) -> None:
    exists = await journal.refresh()
    if data_dir is not None:
        await _join_with_data_dir(data_dir, exists, journal, files, settings, tenancy, random)
    elif not exists:
        await _create_empty(journal, files, settings, random)
    record = journal.leader_record
    if record.volatile_prefixes != settings.unsaved_prefixes and not must_change_volatile(record):
        flags = " ".join(f"--volatile {each.decode(errors='replace')}" for each in record.volatile_prefixes)
        raise MeganodeError(
            f"every member needs the same volatile keys, and this journal has {flags or 'none'}"
        )


def must_change_volatile(record: LeaderRecord) -> bool:
    """Whether the journal has volatile prefixes that `--volatile` refuses. The next leader sets its own."""
    try:
        for prefix in record.volatile_prefixes:
            check_volatile(os.fsdecode(prefix))
    except MeganodeError:
        return True
    return False


async def _create_empty(journal: SharedJournal, files: Files, settings: Settings, random: Random) -> None:
    if await files.off_loop(snapshot_store.is_in_use, files):
        if await journal.refresh():
            return
        raise MeganodeError(
            f"the journal is empty, yet {files.describe('')} holds a cluster's snapshots. If the journal's "
            "URL is right its data is lost: restore a backup, and give it as --data-dir. For a new cluster, "
            "give --snapshots a new place"
        )
    await journal.create(
        LeaderRecord(serial=1, cluster_id=random.getrandbits(64), volatile_prefixes=settings.unsaved_prefixes)
    )
    await journal.refresh()


async def _join_with_data_dir(
    data_dir: Path,
    exists: bool,
    journal: SharedJournal,
    files: Files,
    settings: Settings,
    tenancy: Tenancy | None,
    random: Random,
) -> None:
    origin = os.fsencode(os.path.realpath(data_dir))
    with contextlib.ExitStack() as cleanup:
        source = _open_if_present(data_dir, cleanup)
        if source is None or not standalone.has_data(source):
            if exists and journal.leader_record.imported_from == origin:
                return  # it was copied in, and has been removed since
            raise MeganodeError(
                f"there is nothing to copy into the journal: {_why_unusable(data_dir, source)}"
            )
        if not exists:
            record = LeaderRecord(serial=1, volatile_prefixes=settings.unsaved_prefixes, imported_from=origin)
            await _import(source, files, record, settings, tenancy, random)
            await journal.create(record)
            await journal.refresh()
        imported = standalone.read_manifest(source)
    if not imported or imported.metadata.cluster_id != journal.leader_record.cluster_id:
        raise MeganodeError(
            f"the journal already holds another cluster than the one in {data_dir}; "
            "a data directory can only be copied into a new journal"
        )


def _open_if_present(path: Path, cleanup: contextlib.ExitStack) -> Disk | None:
    try:
        is_present = path.is_dir()
    except OSError as error:
        raise MeganodeError(f"cannot use the directory {path}: {error.strerror}") from None
    return cleanup.enter_context(contextlib.closing(Directory(path))) if is_present else None


def _why_unusable(data_dir: Path, source: Disk | None) -> str:
    if source and standalone.is_etcd_data_dir(source):
        return f"{data_dir} is etcd's data directory. `meganode migrate in` makes one of ours"
    finding = "holds no store's data" if source else "is not a directory"
    return f"{data_dir} {finding}. Correct --data-dir, or leave it out"


async def _import(
    source: Disk,
    files: Files,
    record: LeaderRecord,
    settings: Settings,
    tenancy: Tenancy | None,
    random: Random,
) -> None:
    """Copies the directory's keys into a first snapshot, and names that in the leader record."""
    # No snapshot may fall due beside ours, as the two would write the same files.
    settings = dataclasses.replace(settings, snapshot_bytes=sys.maxsize)
    store = await standalone.open_store(source, settings, REAL_CLOCK, random, tenancy)
    with contextlib.closing(store.journal):
        if not any(replica.has_keys for replica in store.replicas.all):
            raise MeganodeError(
                f"{source.describe('')} holds no keys. Correct --data-dir, or leave it out to start empty"
            )
        async with store.running():
            await store.snapshots.take()
    manifest = standalone.read_manifest(source) or Manifest()
    metadata = manifest.metadata
    manifest.position, keyspaces = 0, (manifest, *manifest.tenants)
    for each in keyspaces:
        each.metadata.revision_ceiling = each.metadata.revision
    record.cluster_id, record.term = metadata.cluster_id, metadata.term
    for index, entry in enumerate(snapshot_files.all_files(manifest)):
        await _copy(source, entry, files, snapshot_store.file_name(record, 0, index))
    record.snapshot.manifest = snapshot_store.file_name(record, 0)
    await files.off_loop(snapshot_store.write_manifest, files, record.snapshot.manifest, manifest)
    keys = sum(entry.keys for each in keyspaces for entry in each.kinds)
    message = "copied %d keys at revision %d from %s, and read them back; it is not used again"
    _log.info(message, keys, metadata.revision, source.describe(""))


async def _copy(source: Disk, entry: KindFile, files: Files, name: str) -> None:
    """Copies one file and reads it back. The entry then describes the copy."""
    writer = await files.off_loop(snapshot_files.RecordsWriter, files, name)
    async for _, records in snapshot_files.stream_records(source, entry):
        await files.off_loop(writer.write, [records])
    await files.off_loop(writer.sync)
    await files.off_loop(writer.close)
    entry.name, entry.size = name, writer.size
    try:
        await snapshot_files.verify_records(files, entry)
    except CorruptionError as damage:
        raise OSError(f"it does not give back what was written: {damage.finding}") from None
