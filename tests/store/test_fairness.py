"""A tenant's long work comes in short turns and gives the same answers, and its limits are its own."""

import asyncio
import gc
import time
import weakref
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.client import EtcdClient
from meganode.rpc.status import RpcError
from meganode.rpc.tls import client_context
from meganode.store import fairness
from meganode.store.journal import disk
from meganode.store.settings import Durability, Tenancy
from tests.support.loops import on_uvloop
from tests.support.store.inner_store import guarded, inner_store, turns
from tests.support.store.tenants import Tenants


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0)


def send_batch(tenant, txns):
    return tenant.begin("TxnStream", pb.TxnBatch(txns=txns), pb.TxnBatchResult)


@on_uvloop
async def test_a_batch_in_slices_has_the_result_of_a_batch_in_one_piece(monkeypatch):
    monkeypatch.setattr(fairness, "SLICE_RECORDS", 3)
    monkeypatch.setattr("meganode.store.applier.TURN_S", 0)
    random, results = Random(0), []
    batches = [
        [guarded(b"%d" % random.randrange(40), 0, b"v") for _ in range(size)] for size in (3, 10, 9, 20)
    ]
    batches[-1][7] = guarded(b"leased", 0, b"v", lease=1)  # which the compiled path does not take
    for tenants in (None, "a"):
        async with inner_store(tenants=tenants) as store:
            tenant = store.as_tenant("a") if tenants else store
            calls = [send_batch(tenant, batch) for batch in batches]
            await until(lambda: all(call.replies for call in calls))  # noqa: B023
            replies = [call.replies[0] for call in calls]
            results.append(
                [(each.revisions[:], [(f.index, f.code) for f in each.failures]) for each in replies]
            )
    assert results[0] == results[1]
    assert all(failures for _, failures in results[0][1:])


@on_uvloop
async def test_a_large_batch_is_spread_over_appends(monkeypatch):
    monkeypatch.setattr(fairness, "SLICE_RECORDS", 10)
    monkeypatch.setattr(fairness, "UNCOMMITTED_ALONE_BYTES_MAX", 1000)
    monkeypatch.setattr(fairness, "UNCOMMITTED_BYTES_MAX", 1000)
    monkeypatch.setattr("meganode.store.applier.TURN_S", 0)
    async with inner_store(tenants="a") as store:
        position = store.core.journal.position
        call = send_batch(store.as_tenant("a"), [guarded(b"%d" % n, 0, bytes(500)) for n in range(200)])
        await until(lambda: call.replies)
        assert call.replies[0].revisions == list(range(2, 202))
        assert store.core.journal.position - position >= 10


@pytest.mark.parametrize("durability", [Durability.FSYNC, Durability.MEMORY])
@on_uvloop
async def test_watchers_get_each_event_once_though_commits_overtake_a_dispatch(durability, monkeypatch):
    monkeypatch.setattr(fairness, "SLICE_BYTES", 400)  # so that some must read from history
    random = Random(0)
    async with inner_store(tenants="a", durability=durability) as store:
        a = store.as_tenant("a")
        watches = [a.watch(b"k") for _ in range(30)]
        for watch in watches:
            watch.send = lambda message, send=watch.send: time.sleep(0.0005) or send(message)
        writes = [a.begin_put(b"k", bytes(80)) for _ in range(4)]
        await until(lambda: watches[0].events)
        assert not watches[-1].events
        for _ in range(40):
            writes += [a.begin_put(b"k", bytes(80)) for _ in range(random.randrange(1, 3))]
            await asyncio.sleep(0)
        await until(lambda: all(len(watch.events) >= len(writes) for watch in watches))
    for watch in watches:
        assert [event.kv.mod_revision for event in watch.events] == list(range(2, len(writes) + 2))
        assert all(each.header.revision >= each.events[-1].kv.mod_revision for each in watch.replies[1:])


@on_uvloop
async def test_the_limits_on_watchers_and_gathered_lists_are_each_tenants_own(monkeypatch):
    monkeypatch.setattr(fairness, "SLICE_RECORDS", 2)
    async with inner_store(tenants="ab", watchers_max=1, queued_bytes_max=5000) as store:
        a, b = store.as_tenant("a"), store.as_tenant("b")
        reasons = [each.watch(b"w").replies[0].cancel_reason for each in (a, a, b)]
        assert reasons == ["", "etcdserver: too many requests", ""]
        for number in range(20):
            await a.put(b"%d" % number, bytes(1000))
        with pytest.raises(RpcError, match="too many requests"):
            await a.everything()
        assert (a.tenant.share.queued_bytes, b.tenant.share.refused) == (0, {})
        assert a.tenant.share.refused == {"watchers": 1, "queued_bytes": 1}

        raised = replace(store.core.settings, watchers_max=2, queued_bytes_max=1 << 20)
        store.core.configure(Tenancy({"a": raised, "b": store.core.settings}))
        assert not a.watch(b"w").replies[0].canceled
        assert len(await a.everything()) == 20


@on_uvloop
async def test_nothing_keeps_a_deleted_tenant_in_memory():
    async with inner_store(tenants="ab") as store:
        call = send_batch(store.as_tenant("a"), [guarded(b"%d" % n, 0, b"") for n in range(6000)])
        await until(lambda: call.replies)
        deleted = weakref.ref(store.core.tenants["a"])
        await store.core.delete("a")
        await store.core.snapshots.take()
        await turns()
        gc.collect()
        assert deleted() is None


@on_uvloop
async def test_the_file_limits_connections_and_the_rate_of_txns_in_batches(tmp_path):
    limited = {"name": "a", "clients": ["a"], "connections": 1, "requestsPerSecond": 1}
    tenants = Tenants(tmp_path, limited, "b")

    def client(name):
        pair = tenants.pair(name)
        tls = client_context(pair.certificate, pair.key, tenants.authority.certificate)
        return EtcdClient(store.url, tls, retry_s=0)

    with tenants.store() as store:
        async with client("a") as a, client("a") as second, client("b") as b:
            with a.channel.stream("/meganode.Store/TxnStream") as stream:
                stream.send(
                    pb.TxnBatch(txns=[guarded(b"%d" % n, 0, b"") for n in range(900)]).SerializeToString()
                )
                await stream.receive()
            waiting = asyncio.create_task(a.revision())
            with pytest.raises(RpcError):
                await second.revision()
            assert await b.revision() == 1
            assert not waiting.done()
            assert 'tenant_refused_total{limit="connections",tenant="a"}' in tenants.metrics(store)
            await asyncio.to_thread(tenants.reload, store, "a", "b")
            assert await waiting == 901
        async with client("a") as a, client("a") as second:
            assert (await a.revision(), await second.revision()) == (901, 901)


def test_a_removed_file_is_freed_in_steps_unless_it_has_another_name(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "FREED_AT_ONCE_BYTES", 10)
    for name in ("alone", "linked"):
        (tmp_path / name).write_bytes(bytes(35))
    (tmp_path / "backup").hardlink_to(tmp_path / "linked")
    with (
        closing(disk.Directory(tmp_path, frees_gradually=True)) as directory,
        directory.read("alone") as alone,
    ):
        directory.remove("alone")
        directory.remove("linked")
        assert directory.names() == ["backup"]
        assert (len(alone.read()), (tmp_path / "backup").read_bytes()) == (10, bytes(35))
