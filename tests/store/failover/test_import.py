"""Starting a journal from a data directory, or from one that the released version made."""

import shutil
from random import Random

import pytest
import uvloop

from meganode.errors import MeganodeError
from meganode.etcd.etcd_pb2 import KeyValue
from meganode.store import core
from meganode.store.backup import seed
from meganode.store.formats_pb2 import LeaderRecord
from meganode.store.journal.connect import open_engine
from meganode.store.journal.shared import SharedJournal
from meganode.store.replication import bootstrap
from meganode.store.replication.storage import TimeLimitedFiles, open_backend
from meganode.store.settings import Settings
from tests.support.loops import on_uvloop
from tests.support.store.group import StoreGroup


def data_dir(path, *keys):
    records = [KeyValue(key=key, value=b"v", create_revision=2, mod_revision=2, version=1) for key in keys]
    seed.write_data_dir(path, 5, records, [])
    return path


async def join(url, snapshots, source, alter=lambda storage: None, **settings):
    """The leader record that joining leaves, and the error that it ends with."""
    engine, backend = open_engine(url, None, 10), open_backend(snapshots.as_uri())
    journal, storage, failure = SharedJournal(engine, 10, Random(0)), TimeLimitedFiles(backend, 60), None
    alter(storage)
    try:
        await bootstrap.join(journal, storage, Settings(**settings), None, source, Random(0))
    except (MeganodeError, OSError) as error:
        failure = str(error)
    record = await engine.read_record()
    await engine.close()
    backend.close()
    return record, failure


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "is not a directory"),
        (lambda path: path.mkdir(), "holds no store's data"),
        (lambda path: data_dir(path / "one level down", b"key"), "holds no store's data"),
        (lambda path: (path / "member").mkdir(parents=True), "etcd's data directory"),
        (data_dir, "holds no keys"),
        (lambda path: data_dir(path, b"compact_rev_key"), "holds no keys"),
    ],
)
@on_uvloop
async def test_an_empty_import_is_refused_and_leaves_the_journal_new(etcd, tmp_path, make, cause):
    url, snapshots, wrong = etcd.journal_url(), tmp_path / "snapshots", tmp_path / "wrong"
    make(wrong)
    existed = wrong.exists()
    record, failure = await join(url, snapshots, wrong)
    assert record is None
    assert cause in failure
    assert str(wrong) in failure
    assert wrong.exists() == existed
    record, failure = await join(url, snapshots, data_dir(tmp_path / "right", b"key"))
    assert record
    assert failure is None


@on_uvloop
async def test_only_the_directory_that_was_imported_may_be_missing_later(etcd, tmp_path):
    url, snapshots, source = etcd.journal_url(), tmp_path / "snapshots", data_dir(tmp_path / "data", b"key")
    record, _ = await join(url, snapshots, source)
    shutil.rmtree(source)
    assert await join(url, snapshots, source) == (record, None)
    assert "nothing to copy" in (await join(url, snapshots, tmp_path / "mistyped"))[1]


@on_uvloop
async def test_an_import_that_does_not_read_back_creates_no_journal_and_can_be_repeated(etcd, tmp_path):
    def lose_the_ends_of_files(storage):
        def read(name):
            if not name.endswith("manifest"):
                (snapshots / name).write_bytes((snapshots / name).read_bytes()[:-1])
            return (snapshots / name).open("rb")

        storage.read = read

    url, snapshots, source = etcd.journal_url(), tmp_path / "snapshots", data_dir(tmp_path / "data", b"key")
    twin = shutil.copytree(source, tmp_path / "twin")  # whose files get the same names
    record, failure = await join(url, snapshots, source, lose_the_ends_of_files)
    assert record is None
    assert "does not give back" in failure
    assert (await join(url, snapshots, twin))[1] is None


@on_uvloop
async def test_an_import_that_is_due_for_a_snapshot_is_not_damaged(etcd, tmp_path, monkeypatch):
    monkeypatch.setattr(core, "_TICK_S", 0)  # as if the directory were so large that copying took a tick
    source = data_dir(tmp_path / "data", *(b"/registry/kind%d/key" % number for number in range(20)))
    assert (await join(etcd.journal_url(), tmp_path / "snapshots", source, snapshot_bytes=1))[1] is None
    assert len(list(seed.read_data_dir(source)[1])) == 20


@pytest.mark.slow
def test_a_journal_with_volatile_leader_elections_takes_its_next_leaders_prefixes(etcd, tmp_path):
    async def create(url):
        engine = open_engine(url, None, 10)
        record = LeaderRecord(serial=1, cluster_id=7, volatile_prefixes=[b"/registry/leases/"])
        await SharedJournal(engine, 10, Random(0)).create(record)
        await engine.close()

    group = StoreGroup(tmp_path, etcd, "--volatile", "/registry/leases/kube-node-lease/", members=1)
    uvloop.run(create(group.journal_url))
    with group:
        [member] = group.members
        election = b"/registry/leases/kube-system/kube-scheduler"
        with member.client() as client:
            client.put(election)
            client.put(b"/registry/leases/kube-node-lease/node")
        member.crash_and_restart()
        with member.client() as client:
            assert set(client.records()) - {b"compact_rev_key"} == {election}
        member.kill()
        member.set_flag("--volatile", "/registry/events/")
        assert "kube-node-lease" in member.refusal()
