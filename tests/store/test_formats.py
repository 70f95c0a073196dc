"""Every released format must go on opening. `formats/vN` is never changed once it is committed."""

import shutil
from pathlib import Path
from random import Random

import pytest

from meganode.errors import MeganodeError
from meganode.runtime.clock import REAL_CLOCK
from meganode.store.backup import backup
from meganode.store.journal import frames
from meganode.store.journal.shared import SharedJournal
from meganode.store.mvcc.bounds import EVERYTHING
from meganode.store.settings import Settings
from meganode.store.snapshot.replicas import Replicas
from meganode.store.snapshot.snapshot_files import read_manifest
from tests.store.test_keyspace import key_values
from tests.support.loops import on_uvloop
from tests.support.store.inner_store import inner_store, turns
from tests.support.store.simulated_disk import SimulatedDisk

FORMATS = Path(__file__).parent / "formats"
VERSIONS = ["v1"]

# key: value, create_revision, mod_revision, version, lease
EXPECTED = {
    b"/registry/pods/default/a": (b"second", 2, 6, 2, 0),
    b"/registry/events/default/e": (b"leased", 4, 4, 1, 77),
    b"plain": (b"", 5, 5, 1, 0),
    b"late": (b"leased late", 8, 8, 1, 78),
}


def disk_from(directory):
    return SimulatedDisk(Random(0), {path.name: path.read_bytes() for path in directory.iterdir()})


async def contents(store):
    return summary((await store.everything()).values())


def summary(found):
    return {
        each.key: (each.value, each.create_revision, each.mod_revision, each.version, each.lease)
        for each in found
    }


@pytest.mark.parametrize("version", VERSIONS)
@on_uvloop
async def test_a_data_directory_opens_whole(version):
    async with inner_store(disk_from(FORMATS / version / "data")) as store:
        assert await contents(store) == EXPECTED
        assert store.tenant.leases.ttls == {77: 600, 78: 900}
        assert (store.tenant.keyspace.committed, store.tenant.keyspace.compacted) == (8, 3)
        watch = store.watch(b"\0", b"\0", start_revision=6, prev_kv=True)
        await turns()
        assert [event.prev_kv.value for event in watch.events] == [b"first", b"doomed", b""]


@pytest.mark.parametrize("version", VERSIONS)
@on_uvloop
async def test_a_backup_restores_whole(version, tmp_path):
    assert backup.restore(FORMATS / version / "backup", tmp_path, 1000) == 1008
    async with inner_store(disk_from(tmp_path)) as store:
        assert await contents(store) == EXPECTED | {b"compact_rev_key": (b"0", 1008, 1008, 1, 0)}
        assert store.tenant.leases.ttls == {77: 600, 78: 900}
        await store.core.snapshots.take()
    async with inner_store(store.disk) as store:
        assert (await contents(store)).items() > EXPECTED.items()


@pytest.mark.parametrize("kept", [0, 30, 100, 200])
def test_a_shortened_backup_is_refused_and_leaves_nothing(kept, tmp_path):
    file = Path(shutil.copy(FORMATS / "v1" / "backup", tmp_path))
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(MeganodeError, match=r"damaged|not a backup"):
        backup.restore(file, tmp_path / "data", 1)
    assert not list(tmp_path.glob("data/*"))


@on_uvloop
async def test_a_newer_format_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(frames, "FORMAT_VERSION", 99)
    async with inner_store(tenants="a") as store:
        pass
    monkeypatch.undo()
    with pytest.raises(MeganodeError, match="format version 99"):
        async with inner_store(store.disk):
            pass


class RecordedEngine:
    """What an engine held: the leader record, and an entry in each other file."""

    name = "recorded"

    def __init__(self, directory):
        self.values = {path.name: path.read_bytes() for path in directory.iterdir()}

    async def read_record(self):
        return self.values["seat"]

    async def entries(self, after, through):
        return [(index, self.values[str(index)]) for index in range(after + 1, through + 1)]


@pytest.mark.parametrize("version", VERSIONS)
@on_uvloop
async def test_a_shared_journal_and_its_snapshot_open_whole(version):
    await check_shared_journal(version, disk_from(FORMATS / version / "snapshots"))


async def follow(version, snapshots, tenancy=None):
    """As a standby does. With no snapshots, it reads the journal from its first entry."""
    journal = SharedJournal(RecordedEngine(FORMATS / version / "engine"), 1, Random(0))
    replicas = Replicas(Settings(), tenancy, REAL_CLOCK, Random(0))
    await journal.refresh()
    if snapshots:
        manifest = read_manifest(snapshots, journal.leader_record.snapshot.manifest)
        await replicas.load_snapshot(snapshots, manifest)
    await replicas.catch_up(journal)
    replicas.check_tenancy()
    return replicas


async def check_shared_journal(version, snapshots):
    check_shared_keys((await follow(version, snapshots)).root)


def check_shared_keys(replica):
    found = key_values(replica.keyspace, EVERYTHING, replica.keyspace.committed)
    assert summary(found) == EXPECTED | {b"shared": (b"after the snapshot", 9, 9, 1, 0)}
    assert replica.leases.ttls == {77: 600, 78: 900}
