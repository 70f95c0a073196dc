"""Watchers against a model, and what they cost, counted in calls and not in time."""

import asyncio
import cProfile
from contextlib import contextmanager
from random import Random

import pytest

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.status import RpcError
from meganode.store.mvcc.bounds import bounds_of, prefix_end
from meganode.store.settings import Durability
from tests.support.clock import FakeClock
from tests.support.loops import on_uvloop, until
from tests.support.store import tiny_limits
from tests.support.store.inner_store import inner_store, turns
from tests.support.store.model import Model


def puts(keys, value=b"v"):
    return pb.TxnRequest(success=[{"request_put": {"key": key, "value": value}} for key in keys])


async def put_all(store, keys):
    for start in range(0, len(keys), 100):
        await store.txn(puts(keys[start : start + 100]))


def under(prefix):
    return prefix, prefix_end(prefix)


@pytest.mark.parametrize("compacts", [False, True])
@on_uvloop
async def test_a_watcher_of_an_empty_prefix_hears_of_it_after_more_prefixes_than_there_can_be_kinds(compacts):
    async with inner_store(durability=Durability.MEMORY) as store:
        watch = store.watch(*under(b"/registry/widgets/"))
        await put_all(store, [b"/locks/job-%d/owner" % number for number in range(4100)])
        revision = (await store.delete(*under(b"/locks/"))).header.revision
        if compacts:
            await store.compact(await store.put(b"compact_rev_key"))
            await until(lambda: len(store.tenant.keyspace.kinds.all) == 1)
        await store.put(b"/registry/widgets/w")
        late = store.watch(*under(b"/registry/widgets/"), start_revision=revision + 1)
        await turns()
        for each in (watch, late):
            assert [event.kv.key for event in each.events] == [b"/registry/widgets/w"]


@pytest.mark.parametrize("history_bytes", [1 << 30, 20_000])
@pytest.mark.parametrize("seed", range(3))
@on_uvloop
async def test_every_watcher_gets_the_models_events_or_a_cancel(seed, history_bytes, monkeypatch):
    tiny_limits.shrink(monkeypatch.setattr)
    random, model = Random(seed), Model()
    prefixes = [b"/r/kind%d/" % number for number in range(7)] + [b"/r/", b"loose-"]
    streams, watchers, compacted = [], [], 0

    def any_key():
        return random.choice(prefixes) + b"%d" % random.randrange(5)

    def any_range():
        low, high = sorted([any_key(), any_key() + b"x"])
        return random.choice([(any_key(), b""), under(random.choice(prefixes)), (low, high), (low, b"\0")])

    async with inner_store(history_bytes=history_bytes, snapshot_bytes=2000) as store:
        streams = [store.watch(b"never") for _ in range(4)]
        for _ in range(500):
            action, stream = random.random(), random.choice(streams)
            if action < 0.55:
                writes = dict.fromkeys(
                    [any_key() for _ in range(random.choice([1, 1, 9]))], random.randbytes(40)
                )
                await store.txn(puts(writes, next(iter(writes.values()))))
                model.apply(writes)
            elif action < 0.7:
                key, range_end = any_range()
                await store.delete(key, range_end)
                doomed = model.read(bounds_of(key, range_end), model.revision)
                model.apply(dict.fromkeys(each.key for each in doomed))
            elif action < 0.85:
                (key, range_end), first = any_range(), max(1, model.revision + random.randint(-60, 3))
                create = {"key": key, "range_end": range_end, "start_revision": first, "prev_kv": True}
                watchers.append((stream, len(watchers) + 1, bounds_of(key, range_end), first))
                store.ask(stream, create_request={**create, "watch_id": len(watchers)})
            elif action < 0.88:
                stream.is_stuck = True
            elif action < 0.94:
                store.unstick(stream)
            elif action < 0.95 and model.revision - 20 > compacted:
                compacted = model.revision - 20
                await store.compact(compacted)
            else:
                (key, range_end), revision = any_range(), max(1, model.revision - random.randrange(60))
                try:
                    found = (await store.range(key, range_end, revision=revision)).kvs
                except RpcError:
                    assert revision < compacted or history_bytes < 1 << 30
                else:
                    assert list(found) == model.read(bounds_of(key, range_end), revision)
        for stream in streams:
            store.unstick(stream)
        await until(lambda: not store.tenant.hub.unsynced)
        assert store.tenant.keyspace.kinds.has_overflowed

    complete = 0
    for stream, watch_id, bounds, first in watchers:
        replies = [reply for reply in stream.replies if reply.watch_id == watch_id]
        got = [event for reply in replies for event in reply.events]
        expected = [event for event in model.events_in(bounds) if event.kv.mod_revision >= first]
        assert [event.kv for event in got] == [event.kv for event in expected[: len(got)]]
        for event, true in zip(got, expected, strict=False):
            assert event == true or event.kv.mod_revision <= compacted
        revisions = [{event.kv.mod_revision for event in reply.events} for reply in replies]
        assert sum(map(len, revisions)) == len(set().union(*revisions)), "a revision was split"
        if replies[-1].canceled:
            assert history_bytes < 1 << 30 or replies[-1].compact_revision <= compacted
        else:
            assert len(got) == len(expected)
            complete += 1
    assert complete > 10


def test_a_watcher_is_unsynced_and_told_no_progress_until_its_stream_drains():
    asyncio.run(_stall_and_drain())  # FakeClock needs asyncio's own loop


async def _stall_and_drain():
    clock = FakeClock()
    async with inner_store(clock=clock, durability=Durability.MEMORY, progress_interval_s=5) as store:
        hub = store.tenant.hub
        watch = store.watch(b"a", watch_id=1, progress_notify=True)
        store.ask(watch, create_request={"key": b"a", "watch_id": 2})
        watch.is_stuck = True
        revision = await store.put(b"a")
        await clock.advance()
        assert sorted(watcher.id for watcher in hub.unsynced) == [1, 2]

        store.ask(watch, cancel_request={"watch_id": 2})
        assert ([watcher.id for watcher in hub.unsynced], hub.watcher_count) == ([1], 1)
        watch.is_stuck, watch.replies = False, []
        await clock.advance(5)
        assert watch.replies == []

        store.unstick(watch)
        assert not hub.unsynced
        await clock.advance(10)  # The first interval had an event, so only the second reports progress.
        replies = [(reply.watch_id, reply.header.revision, len(reply.events)) for reply in watch.replies]
        assert replies == [(1, revision, 1), (1, revision, 0)]


@contextmanager
def counting(counts):
    with cProfile.Profile() as profile:
        yield
    counts.append(sum(entry.callcount for entry in profile.getstats()))


@on_uvloop
async def test_new_prefixes_under_a_watch_cost_the_same_however_many_came_before():
    counts = []
    async with inner_store(durability=Durability.MEMORY) as store:
        watches = [store.watch(*under(b"/service/")) for _ in range(5)]
        for first in range(0, 400, 100):
            with counting(counts):
                await put_all(store, [b"/service/app-%d/leader" % n for n in range(first, first + 100)])
                await turns()
    assert [len(watch.events) for watch in watches] == [400] * 5
    assert counts[-1] < 1.5 * counts[0]


@on_uvloop
async def test_a_write_costs_nothing_for_the_watchers_that_it_does_not_match():
    counts = []
    async with inner_store(durability=Durability.MEMORY) as store:
        for namespaces in (range(20), range(20, 500)):
            watches = [store.watch(*under(b"/registry/pods/ns-%d/" % number)) for number in namespaces]
            with counting(counts):
                for number in range(20):
                    await store.put(b"/registry/pods/elsewhere/%d" % number)
                    await turns(2)
        await store.put(b"/registry/pods/ns-499/p")
        await turns()
    assert [len(watch.events) for watch in watches] == [0] * 479 + [1]
    assert counts[1] < 1.5 * counts[0]


@on_uvloop
async def test_a_watcher_of_one_key_resumes_without_reading_the_history_of_the_others():
    counts = []
    for events in (100, 50_000):
        async with inner_store(durability=Durability.MEMORY) as store:
            keyspace = store.tenant.keyspace
            for number in range(events):
                keyspace.put(b"/registry/configmaps/%d" % number, b"")
                keyspace.end_txn()
            await store.put(b"last")
            await turns()
            with counting(counts):
                watches = [store.watch(b"/registry/configmaps/%d" % n, start_revision=1) for n in range(100)]
                await turns()
        assert [[event.kv.mod_revision for event in each.events] for each in watches] == [
            [number + 2] for number in range(100)
        ]
    assert counts[1] < 1.5 * counts[0]
