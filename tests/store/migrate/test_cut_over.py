"""The awkward moments of a migration, brought about on cue through its progress messages."""

import pytest

from meganode.errors import MeganodeError
from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.client import EtcdClient
from meganode.store.migrate.destinations import Destination
from meganode.store.migrate.migration import migrate
from meganode.store.migrate.replica import Comparison, Replica
from tests.support.loops import on_uvloop
from tests.support.store import servers


class Recorder(Destination):
    def __init__(self):
        self.records = self.leases = None
        self.discards = 0

    async def write(self, _, replica, leases):
        self.records, self.leases = {record.key: record.value for record in replica.by_key()}, leases

    def discard(self):
        self.records = None
        self.discards += 1


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    with servers.store(tmp_path_factory.mktemp("source")) as server:
        yield server


@pytest.fixture
def client(source):
    with source.client() as connected:
        connected.delete(b"\0", range_end=b"\0")
        yield connected


async def migrated(source, cue, action, times=1):
    destination, actions = Recorder(), [action] * times

    def say(line):
        if line.startswith(cue) and actions:
            actions.pop()()

    async with EtcdClient(source.url) as client:
        await migrate(client, b"", destination, 0, say, clients=None, allow_empty=True)
    return destination


@on_uvloop
async def test_a_write_during_the_cut_over_is_not_left_behind(source, client):
    destination = await migrated(source, "Quiet", lambda: client.put(b"late", b"write"))
    assert (destination.records, destination.discards) == ({b"late": b"write"}, 1)


@on_uvloop
async def test_a_lease_that_ends_during_the_cut_over_still_takes_its_keys(source, client):
    lease = client.grant(3600)
    client.put(b"event", lease=lease)
    destination = await migrated(source, "Quiet", lambda: client.revoke(lease))
    assert (list(destination.records), destination.leases, destination.discards) == (
        [b"event"],
        {lease: 1},
        0,
    )


@on_uvloop
async def test_a_compaction_past_the_copy_starts_it_again_but_not_for_ever(source, client):
    def overtake():
        client.put(b"a", b"1")
        client.compact(client.put(b"b", b"2"))

    assert (await migrated(source, "Copied", overtake)).records == {b"a": b"1", b"b": b"2"}
    with pytest.raises(MeganodeError, match="stop its clients first"):
        await migrated(source, "Copied", overtake, times=100)


@on_uvloop
async def test_following_outlasts_a_restart_of_the_source(source, client):
    def restart():
        client.put(b"before", b"1")
        source.crash_and_restart()
        with source.client() as again:
            again.put(b"after", b"2")

    assert (await migrated(source, "Following", restart)).records == {b"before": b"1", b"after": b"2"}


def test_a_copy_may_outlast_an_expired_lease_but_lack_no_live_one():
    original = Replica(b"")
    original.revision = 9
    comparison = Comparison(original)
    comparison.check_records([pb.KeyValue(key=b"expired", lease=1), pb.KeyValue(key=b"\n", lease=2)], {2})
    comparison.check_leases({2: 60, 3: 60, 4: 60}, {1: 60, 2: 60, 3: 5})
    comparison.check_revision(8)
    assert comparison.finish().examples == [
        "'\\n' is only in the copy",
        "lease 3 lasts 5 s, not 60 s",
        "lease 4 is missing",
        "the revision would go back from 9 to 8",
    ]
