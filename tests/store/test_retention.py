"""History within its budget, and the readers that hold on to it."""

import pytest

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.status import RpcError
from meganode.store.mvcc._kinds import Kind, lowest_held
from meganode.store.mvcc.retention import HELD_BUDGETS, PIN_S, Hold
from meganode.store.settings import Durability
from tests.support.loops import on_uvloop, until
from tests.support.store.inner_store import inner_store, turns

BUDGET = 1 << 20
LEASES = b"/registry/leases/", b"/registry/leases0"


def small_store():
    return inner_store(durability=Durability.MEMORY, history_bytes=BUDGET)


async def flood(store, budgets):
    for number in range(int(budgets * BUDGET / 10_000)):
        revision = await store.put(LEASES[0] + b"%d" % (number % 10), bytes(10_000))
        await turns(1)
    await until(lambda: not store.tenant.retention.is_due())
    return revision


@on_uvloop
async def test_a_flood_of_one_kind_costs_only_its_own_history():
    async with small_store() as store:
        first = await store.put(b"/registry/pods/p", b"old")
        await store.put(b"/registry/pods/p", b"new")
        await flood(store, 4)
        assert store.tenant.keyspace.history_bytes < 0.6 * BUDGET
        assert (await store.range(b"/registry/pods/", b"/registry/pods0", revision=first)).kvs[
            0
        ].value == b"old"
        for bounds in (LEASES, (b"/registry/", b"/registry0")):
            with pytest.raises(RpcError, match="compacted"):
                await store.range(*bounds, revision=first)


@on_uvloop
async def test_a_paged_list_and_its_watch_survive_a_flood_for_a_while():
    async with small_store() as store:
        await flood(store, 0.2)
        revision = (await store.range(*LEASES, limit=6)).header.revision
        last = await flood(store, 2)
        page = await store.range(LEASES[0] + b"5\0", LEASES[1], limit=6, revision=revision)
        assert (len(page.kvs), page.count, page.more) == (4, 4, False)
        watch = store.watch(*LEASES, start_revision=revision + 1)
        await turns()
        assert [event.kv.mod_revision for event in watch.events] == list(range(revision + 1, last + 1))

        store.now += PIN_S + 1
        await until(lambda: store.tenant.keyspace.history_bytes < 0.6 * BUDGET)


@pytest.mark.parametrize(("budgets", "is_cancelled"), [(HELD_BUDGETS - 1, False), (HELD_BUDGETS + 2, True)])
@on_uvloop
async def test_a_stuck_watcher_gets_everything_or_a_cancel(budgets, is_cancelled):
    async with small_store() as store:
        stuck, healthy = store.watch(*LEASES), store.watch(*LEASES)
        stuck.is_stuck = True
        last = await flood(store, budgets)
        store.ask(stuck, progress_request=pb.WatchProgressRequest())
        assert store.tenant.keyspace.history_bytes < (HELD_BUDGETS + 0.1) * BUDGET
        assert (len(healthy.events), len(stuck.replies)) == (last - 1, 1)
        store.unstick(stuck)
        await turns()
        assert stuck.events == ([] if is_cancelled else healthy.events)
        assert bool(stuck.replies[-1].compact_revision) == is_cancelled


@on_uvloop
async def test_a_long_read_is_one_snapshot_though_writes_and_compaction_go_on():
    async with inner_store() as store:
        keys = [b"%04d" % number for number in range(400)]
        for key in keys:
            store.begin_put(key, bytes(10_000))
        await store.put(keys[0], bytes(10_000))
        read = store.begin("Range", pb.RangeRequest(key=b"\0", range_end=b"\0"), pb.RangeResponse)
        assert not read.ended.is_set()
        store.begin("DeleteRange", pb.DeleteRangeRequest(key=b"\0", range_end=b"\0"), pb.DeleteRangeResponse)
        store.begin_put(b"new")
        await store.compact(store.tenant.keyspace.revision)
        assert [each.key for each in (await read.result()).kvs] == keys


@on_uvloop
async def test_a_watch_sees_a_kind_that_appears_after_it():
    async with small_store() as store:
        key = b"/registry/example.com/widgets/w"
        watches = [store.watch(key), store.watch(key[:-1], key[:-2] + b"0"), store.watch(b"/", b"0")]
        await store.put(key)
        await turns()
        assert [[event.kv.key for event in watch.events] for watch in watches] == [[key]] * 3


def test_each_kind_is_held_at_its_lowest_hold():
    a, b, c, d = (Kind() for _ in range(4))
    holds = [Hold([a, b], 7), Hold([b, c], 5), Hold([a, b, c], 9)]
    assert lowest_held(holds, {c: 2, d: 8}) == {a: 7, b: 5, c: 2, d: 8}
    assert lowest_held(holds[2:], {}) == {a: 9, b: 9, c: 9}
