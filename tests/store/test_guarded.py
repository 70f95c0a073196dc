"""The compiled Txn path against the general one, and the stream of Txns."""

from random import Random

import pytest

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.status import Code
from meganode.store.server import _guarded
from tests.support.loops import on_uvloop
from tests.support.store.inner_store import guarded, inner_store, turns


def any_txn(random, revisions):
    key = b"k%d" % random.randrange(5)
    mod_revision = random.choice([0, 3, *[revisions.get(key, 0)] * 3])
    value = random.choice([None, b"", random.randbytes(random.choice([1, 130, 17000]))])
    return guarded(key, mod_revision, value, random.choice([0, 0, 7, -7, 8]), random.random() < 0.7)


def off_the_compiled_path(request):
    copy = pb.TxnRequest.FromString(request.SerializeToString())
    copy.compare.append(copy.compare[0])
    return copy


@on_uvloop
async def test_both_paths_give_the_same_replies_and_state():
    random = Random(1)
    async with inner_store() as compiled, inner_store() as general:
        for store in (compiled, general):
            await store.grant(60, 7)
            await store.grant(60, -7)
        for _ in range(600):
            request = any_txn(
                random, {key: each.mod_revision for key, each in (await general.everything()).items()}
            )
            calls = [
                compiled.begin("Txn", request, pb.TxnResponse),
                general.begin("Txn", off_the_compiled_path(request), pb.TxnResponse),
            ]
            for call in calls:
                await call.ended.wait()
            assert (calls[0].replies, str(calls[0].error)) == (calls[1].replies, str(calls[1].error))
        assert await compiled.everything() == await general.everything()
        assert compiled.tenant.keyspace.keys_of_lease(7) == general.tenant.keyspace.keys_of_lease(7)
        assert compiled.services.kv.guarded.taken > 500
        assert general.services.kv.guarded.taken == 0


@on_uvloop
async def test_a_batch_on_the_stream_equals_the_same_txns_one_by_one():
    random = Random(2)
    async with inner_store() as streamed, inner_store() as unary:
        for _ in range(30):
            revisions = {key: each.mod_revision for key, each in (await unary.everything()).items()}
            txns = [any_txn(random, revisions) for _ in range(random.randrange(8))]
            txns = [random.choice([txn, txn, off_the_compiled_path(txn)]) for txn in txns]
            expected = pb.TxnBatchResult()
            for index, txn in enumerate(txns):
                call = unary.begin("Txn", txn, pb.TxnResponse)
                await call.ended.wait()
                held = not call.error and call.replies[0].succeeded
                expected.revisions.append(call.replies[0].header.revision if held else 0)
                if call.error:
                    expected.failures.add(index=index, code=call.error.code, message=call.error.message)
                elif not held:
                    expected.failures.add(index=index, response=call.replies[0])
            stream = streamed.begin("TxnStream", pb.TxnBatch(txns=txns), pb.TxnBatchResult)
            await turns()
            assert stream.replies == [expected]


@on_uvloop
async def test_an_oversized_batch_is_refused_whole():
    async with inner_store() as store:
        call = store.begin("TxnStream", pb.TxnBatch(txns=[guarded(b"k", 0, b"v")] * 16385), pb.TxnBatchResult)
        assert (call.error.code, "16384" in call.error.message) == (Code.INVALID_ARGUMENT, True)
        assert await store.everything() == {}


@pytest.mark.parametrize(
    "change",
    [
        lambda txn: setattr(txn.compare[0], "result", pb.Compare.GREATER),
        lambda txn: setattr(txn.compare[0], "range_end", b"z"),
        lambda txn: setattr(txn.compare[0], "version", 5),
        lambda txn: setattr(txn.success[0].request_put, "key", b"other"),
        lambda txn: setattr(txn.success[0].request_put, "prev_kv", True),
        lambda txn: setattr(txn.failure[0].request_range, "keys_only", True),
        lambda txn: txn.success.add(request_range=pb.RangeRequest(key=b"k")),
    ],
)
def test_anything_else_is_left_to_the_general_path(change):
    txn = guarded(b"k", 5, b"v")
    assert _guarded.decode(txn.SerializeToString()) == (b"k", 5, b"v", 0, True)
    change(txn)
    assert _guarded.decode(txn.SerializeToString()) is None
