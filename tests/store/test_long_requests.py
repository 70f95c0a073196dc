"""Requests that take many turns of the loop: they stay atomic, and hold up only what must follow them."""

import asyncio
from random import Random
from unittest.mock import Mock

import pytest

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.status import Code, RpcError
from meganode.store.mvcc.retention import PIN_S
from meganode.store.settings import Durability
from tests.support.loops import on_uvloop, until
from tests.support.store import tiny_limits
from tests.support.store.inner_store import guarded, inner_store, turns
from tests.support.store.simulated_disk import SimulatedDisk

PODS = b"/registry/pods/", b"/registry/pods0"
KEYS = [PODS[0] + b"%03d" % number for number in range(100)]


@pytest.fixture
def tiny(monkeypatch):
    tiny_limits.shrink(monkeypatch.setattr)


async def fill(store, **options):
    puts = [{"request_put": {"key": key, "value": b"v", **options}} for key in KEYS]
    return (await store.txn(pb.TxnRequest(success=puts))).header.revision


def begin_delete(store, by_lease):
    if by_lease:
        return store.begin("LeaseRevoke", pb.LeaseRevokeRequest(ID=7), pb.LeaseRevokeResponse)
    return store.begin(
        "DeleteRange", pb.DeleteRangeRequest(key=PODS[0], range_end=PODS[1]), pb.DeleteRangeResponse
    )


@pytest.mark.parametrize("by_lease", [False, True])
@on_uvloop
async def test_reads_go_on_through_a_long_delete_and_writes_follow_it(tiny, by_lease):
    async with inner_store() as store:
        await store.grant(60, 7)
        await store.grant(60, 8)
        filled = await fill(store, lease=7)
        watch = store.watch(*PODS)
        delete = begin_delete(store, by_lease)
        await until_begun(store)
        create = store.begin("Txn", guarded(KEYS[0], 0, b"again"), pb.TxnResponse)
        batch = store.begin("TxnStream", pb.TxnBatch(txns=[guarded(KEYS[1], 0, b"again")]), pb.TxnBatchResult)
        renewals = [
            store.begin("LeaseKeepAlive", pb.LeaseKeepAliveRequest(ID=lease), pb.LeaseKeepAliveResponse)
            for lease in (7, 8)
        ]
        await store.core.committer.flush()  # as a leader's heartbeat does
        assert (await store.range(KEYS[0])).header.revision == filled
        assert (await store.range(*PODS, count_only=True)).count == len(KEYS)
        assert (delete.replies, create.replies, watch.events, renewals[1].replies[0].TTL) == ([], [], [], 60)

        assert (await delete.result()).header.revision == filled + 1
        assert (await create.result()).succeeded
        await until(lambda: batch.replies and len(watch.events) == len(KEYS) + 2)
        assert list(batch.replies[0].revisions) == [filled + 3]
        assert [event.kv.key for event in watch.replies[1].events] == KEYS
        assert (0 if by_lease else 60) == renewals[0].replies[0].TTL


async def until_begun(store):
    keyspace = store.tenant.keyspace
    for _ in range(1000):
        if keyspace.txn_revision > keyspace.revision:
            return
        await asyncio.sleep(0)
    raise AssertionError("no Txn was ever seen half done")


@pytest.mark.parametrize("by_lease", [False, True])
@on_uvloop
async def test_a_store_that_stops_in_a_long_delete_starts_with_none_of_it(tiny, by_lease):
    disk = SimulatedDisk(Random(0))
    async with inner_store(disk) as store:
        await store.grant(60, 7)
        await fill(store, lease=7)
        before = await store.everything()
        store.begin_put(b"ahead")
        delete = begin_delete(store, by_lease)
        await until_begun(store)
        behind = store.begin_put(b"behind")
    assert (delete.error.code, behind.error.code) == (Code.UNAVAILABLE, Code.UNAVAILABLE)
    async with inner_store(disk) as store:
        assert (await store.everything()).keys() == {*before, b"ahead"}


@on_uvloop
async def test_a_snapshot_waits_for_the_end_of_a_long_delete(tiny):
    disk = SimulatedDisk(Random(0))
    async with inner_store(disk) as store:
        await fill(store)
        await store.put(b"kept")
        delete = begin_delete(store, by_lease=False)
        await until_begun(store)
        await store.core.snapshots.take()
        assert (await delete.result()).deleted == len(KEYS)
    async with inner_store(disk) as store:
        assert list(await store.everything()) == [b"kept"]


@on_uvloop
async def test_a_txn_whose_reads_are_too_large_changes_nothing():
    disk = SimulatedDisk(Random(0))
    async with inner_store(disk) as store:
        await store.grant(60, 7)
        await fill(store, lease=7)
        await store.delete(KEYS[-1])
        for number in range(3):
            await store.put(b"large%d" % number, bytes(1 << 20))
        keyspace, before, watch = store.tenant.keyspace, await store.everything(), store.watch(b"\0", b"\0")
        totals = keyspace.revision, keyspace.live_bytes, keyspace.history_bytes
        writes = [
            {"request_put": {"key": b"/new/kind/key", "lease": 7}},
            {"request_put": {"key": KEYS[-1]}},
            {"request_put": {"key": KEYS[-2], "value": b"changed"}},
            {"request_delete_range": {"key": KEYS[0], "range_end": KEYS[50]}},
        ]
        reads = [{"request_range": {"key": b"large", "range_end": b"largf"}}] * 90
        with pytest.raises(RpcError) as refusal:
            await store.txn(pb.TxnRequest(success=writes + reads))
        assert refusal.value.code == Code.RESOURCE_EXHAUSTED
        await turns()
        assert (await store.everything(), watch.events) == (before, [])
        assert (keyspace.revision, keyspace.live_bytes, keyspace.history_bytes) == totals
        assert sorted(keyspace.keys_of_lease(7)) == KEYS[:-1]
        assert await store.put(b"next") == totals[0] + 1
    async with inner_store(disk) as store:
        assert (await store.everything()).keys() == {*before, b"next"}


@on_uvloop
async def test_a_backup_that_its_client_pauses_outlasts_a_compaction():
    async with inner_store(durability=Durability.MEMORY) as store:
        for key in KEYS[:30]:
            await store.put(key, b"old" * 40_000)
        paused = store.begin("Snapshot", pb.SnapshotRequest(), pb.SnapshotResponse)
        paused.is_stuck = True
        whole = store.begin("Snapshot", pb.SnapshotRequest(), pb.SnapshotResponse)
        await whole.result()
        await store.delete(*PODS)
        await store.put(b"/registry/new/key")
        await store.compact(await store.put(b"/registry/new/key"))
        store.now += 10 * PIN_S
        while store.tenant.retention.step(store.tenant.keyspace.committed):
            pass
        paused.is_stuck = False
        store.handler("Snapshot").on_writable(paused)
        await paused.result()
        sizes = [sum(len(reply.blob) for reply in backup.replies) for backup in (paused, whole)]
        assert sizes[0] == sizes[1] > 30 * 120_000
        await until(lambda: store.tenant.keyspace.history_bytes < 1000)


@on_uvloop
async def test_a_batch_that_has_waited_runs_as_any_other(tiny, monkeypatch):
    async with inner_store() as store:
        filled = await fill(store)
        begin_delete(store, by_lease=False)
        await until_begun(store)
        general = Mock(wraps=store.services.kv._txn)
        monkeypatch.setattr(store.services.kv, "_txn", general)
        txns = [guarded(b"a", 0, b"v"), guarded(b"a", 0, b"v"), guarded(b"b", 0, b"v", lease=5)]
        batch = store.begin("TxnStream", pb.TxnBatch(txns=txns), pb.TxnBatchResult)
        await until(lambda: batch.replies)
        assert list(batch.replies[0].revisions) == [filled + 2, 0, 0]
        assert [failure.code for failure in batch.replies[0].failures] == [Code.OK, Code.NOT_FOUND]
        general.assert_called_once_with(txns[2].SerializeToString())
