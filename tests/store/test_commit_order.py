"""What clients may see while the journal has not yet answered."""

import pytest

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.status import Code, RpcError
from tests.support.loops import on_uvloop, until
from tests.support.store.inner_store import guarded, inner_store, turns


@on_uvloop
async def test_nothing_shows_a_write_before_it_is_committed():
    async with inner_store(volatile_prefixes=(b"volatile",)) as store:
        watch = store.watch(b"\0", b"\0")
        store.disk.gate.clear()
        waiting = [
            store.begin("Txn", guarded(b"k", 0, b"first"), pb.TxnResponse),
            store.begin("Txn", guarded(b"k", 0, b"second"), pb.TxnResponse),
            store.begin_put(b"volatile"),
            store.begin_put(b"k", lease=5),
        ]
        await turns()
        store.ask(watch, progress_request=pb.WatchProgressRequest())
        read = await store.range(b"\0", b"\0")
        assert (read.header.revision, read.count, list(read.kvs)) == (1, 0, [])
        assert [reply.header.revision for reply in watch.replies] == [1, 1]
        assert not any(call.ended.is_set() for call in waiting)

        store.disk.gate.set()
        await turns(50)
        assert waiting[0].replies[0].succeeded
        assert waiting[1].replies[0].responses[0].response_range.kvs[0].value == b"first"
        assert waiting[3].error.code == Code.NOT_FOUND
        assert [event.kv.key for event in watch.events] == [b"k", b"volatile"]


@on_uvloop
async def test_writes_that_arrive_together_share_one_append():
    async with inner_store() as store:
        position = store.core.journal.position
        calls = [store.begin_put(b"%d" % number) for number in range(100)]
        await calls[-1].result()
        assert store.core.journal.position == position + 1


@on_uvloop
async def test_one_request_cannot_write_both_sorts_of_key():
    async with inner_store(volatile_prefixes=(b"v",)) as store:
        both = [pb.RequestOp(request_put=pb.PutRequest(key=key)) for key in (b"a", b"v")]
        with pytest.raises(RpcError, match="both volatile and durable"):
            await store.txn(pb.TxnRequest(success=both))
        await store.put(b"v")
        assert (await store.delete(b"\0", b"\0")).deleted == 1
        for key in (b"a", b"v"):
            await store.put(key)
        with pytest.raises(RpcError, match="both volatile and durable"):
            await store.delete(b"\0", b"\0")
        assert len(await store.everything()) == 2


@on_uvloop
async def test_a_lease_expires_by_the_clock_unless_renewed():
    async with inner_store() as store:
        renewed, neglected = await store.grant(10), await store.grant(10)
        for key, lease in ((b"a", renewed), (b"b", neglected), (b"c", neglected)):
            last = await store.put(key, lease=lease)
        watch = store.watch(b"\0", b"\0")
        store.now = 6
        store.begin("LeaseKeepAlive", pb.LeaseKeepAliveRequest(ID=renewed), pb.LeaseKeepAliveResponse)
        store.now = 12
        await until(lambda: watch.events)
        assert [(event.kv.key, event.kv.mod_revision) for event in watch.events] == [
            (b"b", last + 1),
            (b"c", last + 1),
        ]
    async with inner_store(store.disk) as store:
        assert (list(await store.everything()), store.tenant.leases.ttls) == ([b"a"], {renewed: 10})


@pytest.mark.slow
@on_uvloop
async def test_large_txns_count_towards_what_may_wait_for_the_journal():
    puts = [{"request_put": {"key": key, "value": bytes(700_000)}} for key in (b"a", b"b")]
    async with inner_store() as store:
        store.disk.gate.clear()
        store.begin_put(b"stalls the journal")
        await turns()
        calls = [store.begin("Txn", pb.TxnRequest(success=puts), pb.TxnResponse) for _ in range(200)]
        await turns()
        store.disk.gate.set()
        await calls[0].result()
        assert [call.error.message for call in calls if call.error] == ["etcdserver: too many requests"] * 8
        await store.put(b"there is room again")
