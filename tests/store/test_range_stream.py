"""RangeStream without sockets: its chunks, what it holds, and what ends it."""

import asyncio
from random import Random

import pytest

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.local import LocalCall
from meganode.rpc.status import Code, RpcError
from meganode.store.replication import member as member_module
from meganode.store.server import reads
from tests.support.loops import on_asyncio, on_uvloop, until
from tests.support.store import tiny_limits
from tests.support.store.inner_store import inner_store, turns
from tests.support.store.simulated_cluster import ELECTION_S, simulated_cluster

PATH = "/etcdserverpb.KV/RangeStream"
PODS = {"key": b"/registry/pods/", "range_end": b"/registry/pods0"}
KEYS = [PODS["key"] + b"%02d" % number for number in range(24)]
LARGE = bytes(300_000)


def begin(handler, **request):
    call = LocalCall(handler)
    call.request(pb.RangeRequest(**request).SerializeToString())
    return call


async def chunks_of(call):
    chunks = []
    while (message := await call.receive()) is not None:
        chunks.append(pb.RangeStreamResponse.FromString(message).range_response)
    return chunks


def merged(chunks):
    return pb.RangeResponse.FromString(b"".join(chunk.SerializeToString() for chunk in chunks))


async def fill(store):
    return [await store.put(key, LARGE) for key in KEYS][-1]


async def stalled(store):
    """A stream of the large keys that nobody reads, once the store has stopped sending."""
    call = begin(store.handler("RangeStream"), **PODS)
    await until(lambda: call.queued_bytes() > reads.STREAM_QUEUED_BYTES_MAX)
    return call


@pytest.mark.parametrize("seed", range(4))
@on_uvloop
async def test_the_chunks_add_up_to_a_range_and_only_the_last_says_how_it_ends(monkeypatch, seed):
    tiny_limits.shrink(monkeypatch.setattr)
    random, longest = Random(seed), 0
    async with inner_store() as store:
        for _ in range(150):
            key = random.choice(KEYS)
            await (store.delete(key) if random.random() < 0.4 else store.put(key, random.randbytes(9)))
            request = {
                "key": random.choice([PODS["key"], key]),
                "range_end": random.choice([PODS["range_end"], b"\0", b"", random.choice(KEYS)]),
                "limit": random.choice([0, -1, random.randint(1, 15)]),
                "revision": random.choice([0, -1, random.randint(1, store.tenant.keyspace.committed)]),
                "keys_only": random.random() < 0.3,
                "count_only": random.random() < 0.1,
                **random.choice([{}, {}, {"sort_order": "ASCEND"}, {"sort_target": "MOD"}]),
            }
            *firsts, last = await chunks_of(begin(store.handler("RangeStream"), **request))
            assert merged([*firsts, last]) == await store.range(**request), request
            assert all(chunk.kvs and chunk == pb.RangeResponse(kvs=chunk.kvs) for chunk in firsts), request
            assert last.kvs or not firsts, request
            longest = max(longest, len(firsts))
    assert longest > 5


@on_uvloop
async def test_a_stream_waits_for_its_client_and_keeps_its_revision_through_writes():
    async with inner_store() as store:
        await fill(store)
        before = await store.range(**PODS)
        call = await stalled(store)
        await store.put(KEYS[-1], b"changed")
        await store.put(KEYS[-1] + b"new")
        await store.delete(KEYS[-2])
        await turns()
        assert call.queued_bytes() < reads.STREAM_BYTES
        assert merged(await chunks_of(call)) == before
        assert not store.tenant.retention.readers


@on_uvloop
async def test_other_requests_get_turns_between_the_chunks(monkeypatch):
    tiny_limits.shrink(monkeypatch.setattr)
    async with inner_store() as store:
        for key in KEYS:
            await store.put(key)
        call = begin(store.handler("RangeStream"), **PODS)
        await turns(3)
        assert call.queued_bytes()
        assert not call.closed
        assert merged(await chunks_of(call)).count == len(KEYS)


@on_uvloop
async def test_a_compaction_ends_a_stream_only_if_it_passes_its_revision():
    async with inner_store() as store:
        revision = await fill(store)
        kept, lost = await stalled(store), await stalled(store)
        later = await store.put(KEYS[-1], b"changed")
        await store.compact(revision)
        assert [pair.value for pair in merged(await chunks_of(kept)).kvs] == [LARGE] * len(KEYS)
        await store.compact(later)
        assert await lost.receive()
        with pytest.raises(RpcError, match="has been compacted"):
            await chunks_of(lost)
        assert not store.tenant.retention.readers


@pytest.mark.parametrize(("rewrites", "is_whole"), [(8, True), (24, False)])
@on_uvloop
async def test_a_stream_holds_history_past_the_budget_but_not_without_limit(rewrites, is_whole):
    async with inner_store(history_bytes=1 << 20) as store:
        await fill(store)
        call = await stalled(store)
        for key in KEYS[-rewrites:]:
            await store.put(key, b"changed")
        await until(lambda: store.tenant.keyspace.history_bytes <= 3 << 20)
        if is_whole:
            assert [pair.value for pair in merged(await chunks_of(call)).kvs] == [LARGE] * len(KEYS)
        else:
            with pytest.raises(RpcError, match="has been compacted"):
                await chunks_of(call)


@pytest.mark.parametrize("limit", [("LONG_READS_MAX", 2), ("GATHERED_BYTES_MAX", 2 * reads.STREAM_BYTES)])
@on_uvloop
async def test_stalled_streams_are_limited_and_one_that_is_cancelled_makes_room(monkeypatch, limit):
    monkeypatch.setattr(reads, *limit)
    async with inner_store() as store:
        await fill(store)
        first, _ = await stalled(store), await stalled(store)
        with pytest.raises(RpcError, match="too many requests"):
            await chunks_of(begin(store.handler("RangeStream"), **PODS))
        assert merged(await chunks_of(begin(store.handler("RangeStream"), key=KEYS[0]))).count == 1
        first.fail(Code.CANCELLED, "context canceled")
        await turns()
        assert merged(await chunks_of(begin(store.handler("RangeStream"), **PODS))).count == len(KEYS)


@pytest.fixture
def _no_collections(monkeypatch):
    monkeypatch.setattr(member_module.gc, "collect", lambda: 0)


def stream_at(member):
    return asyncio.create_task(member.call(PATH, pb.RangeRequest(**PODS).SerializeToString()))


@pytest.mark.usefixtures("_no_collections")
@on_asyncio
async def test_a_stream_waits_out_an_election_and_a_deposed_leader_serves_none():
    async with simulated_cluster() as cluster:
        old, *standbys = cluster.members
        await cluster.result(old.put(KEYS[0]))
        old.engine.gate.clear()
        await cluster.clock.advance(0.75 * ELECTION_S)
        stale, *held = map(stream_at, cluster.members)
        await cluster.clock.advance(ELECTION_S)
        for call in held:
            assert pb.RangeStreamResponse.FromString(call.result()).range_response.count == 1
        assert {member.status.term for member in standbys} == {2}
        old.engine.gate.set()
        await cluster.clock.advance(ELECTION_S)
        assert "leader changed" in str(stale.exception())


@pytest.mark.usefixtures("_no_collections")
@pytest.mark.parametrize("leads_again", [False, True])
@on_asyncio
async def test_a_stalled_stream_does_not_outlast_its_leaders_term(leads_again):
    async with simulated_cluster(members=1) as cluster:
        [member] = cluster.members
        for key in KEYS[:10]:
            await cluster.result(member.put(key, LARGE))
        call = begin(member.proxy.methods()[PATH], **PODS)
        await cluster.clock.advance(ELECTION_S)
        member.engine.is_cut = True
        await cluster.clock.advance(3 * ELECTION_S)
        member.engine.is_cut = not leads_again
        await cluster.clock.advance(2 * ELECTION_S)
        assert member.status.is_leader == leads_again
        assert await call.receive()
        with pytest.raises(RpcError, match="leader changed"):
            await chunks_of(call)


@pytest.mark.usefixtures("_no_collections")
@on_asyncio
async def test_a_member_that_turns_calls_away_makes_kube_apiserver_fall_back_to_range():
    async with simulated_cluster() as cluster:
        _, cut_off, stopped = cluster.members
        cut_off.can_dial = False
        stopped.stop()
        held = stream_at(cut_off)
        await cluster.clock.advance(2.5 * ELECTION_S)
        calls = [held, stream_at(cut_off), stream_at(stopped)]
        await cluster.clock.advance()
        assert [call.exception().code for call in calls] == [Code.UNIMPLEMENTED] * 3
