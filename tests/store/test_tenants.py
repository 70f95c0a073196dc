"""Several keyspaces on one journal: what each keeps through restarts, snapshots, restores and power cuts."""

import asyncio
import weakref
from dataclasses import replace
from random import Random

import pytest

from meganode.errors import MeganodeError
from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.status import RpcError
from meganode.store import standalone
from meganode.store.journal import frames
from meganode.store.mvcc.quota import COMPACTOR_KEY
from meganode.store.settings import Durability, Tenancy
from meganode.store.snapshot.snapshot_files import all_files
from tests.store.test_formats import EXPECTED, FORMATS, contents, disk_from
from tests.support.clock import FakeClock
from tests.support.loops import on_asyncio, on_uvloop
from tests.support.store import tiny_limits
from tests.support.store.inner_store import guarded, inner_store, turns
from tests.support.store.simulated_disk import SimulatedDisk

VOLATILE = b"/registry/leases/kube-node-lease/"


async def values(store, name):
    found = await store.as_tenant(name).everything()
    return {key: each.value for key, each in found.items() if key != COMPACTOR_KEY}


def records(*keys, revision=5, lease=0):
    fields = {"create_revision": revision, "mod_revision": revision, "version": 1, "lease": lease}
    return pb.RangeResponse(
        kvs=[pb.KeyValue(key=key, value=b"r", **fields) for key in keys]
    ).SerializeToString()


@pytest.mark.parametrize("with_snapshot", [False, True])
@on_uvloop
async def test_each_has_its_own_keys_revisions_compaction_and_leases(with_snapshot):
    async with inner_store(tenants="ab") as store:
        a, b = store.as_tenant("a"), store.as_tenant("b")
        assert [await a.put(b"k", b"1"), await a.put(b"k", b"2"), await b.put(b"k", b"b")] == [2, 3, 2]
        await a.compact(3)
        await b.grant(600, 7)
        if with_snapshot:
            await store.core.snapshots.take()
        await b.put(b"leased", lease=7)
    async with inner_store(store.disk, tenants="ab") as store:
        a, b = store.as_tenant("a"), store.as_tenant("b")
        assert await contents(a) == {b"k": (b"2", 2, 3, 2, 0)}
        assert await contents(b) == {b"k": (b"b", 2, 2, 1, 0), b"leased": (b"", 3, 3, 1, 7)}
        assert (a.tenant.keyspace.compacted, b.tenant.keyspace.compacted) == (3, -1)
        assert (a.tenant.leases.ttls, b.tenant.leases.ttls) == ({}, {7: 600})


@on_uvloop
async def test_tenants_share_an_append():
    async with inner_store(tenants="abc") as store:
        position = store.core.journal.position
        calls = [store.as_tenant(name).begin_put(b"k") for name in "abc"]
        await asyncio.gather(*(call.result() for call in calls))
        assert store.core.journal.position == position + 1


@on_uvloop
async def test_tenants_are_added_and_their_quotas_changed_while_it_runs():
    async with inner_store(tenants="a") as store:
        a, settings = store.as_tenant("a"), store.core.settings
        store.core.configure(Tenancy({"a": replace(settings, quota_bytes=1000), "b": settings}))
        with pytest.raises(RpcError, match="space exceeded"):
            await a.txn(guarded(b"k", 0, bytes(2000)))
        await store.as_tenant("b").txn(guarded(b"k", 0, bytes(2000)))
    async with inner_store(store.disk, tenants="a") as store:
        assert await values(store, "b") == {b"k": bytes(2000)}, "one that is not in the file keeps its data"


@on_uvloop
async def test_a_deleted_tenant_leaves_the_disk_and_its_name_starts_empty():
    async with inner_store(tenants="ab") as store:
        for name in "ab":
            await store.as_tenant(name).put(b"k", b"secret of " + name.encode())
        await store.core.snapshots.take()
        await store.core.delete("a")
        await store.core.snapshots.take()
    stored = b"".join(store.disk.contents().values())
    assert (b"secret of a" in stored, b"secret of b" in stored) == (False, True)
    async with inner_store(store.disk, tenants="ab") as store:
        assert await values(store, "a") == {}


@on_uvloop
async def test_a_snapshot_has_one_file_for_a_small_tenant_and_writes_only_those_that_changed():
    async with inner_store(tenants="ab") as store:
        for name in "ab":
            for kind in (b"pods", b"secrets", b"minions"):
                await store.as_tenant(name).put(b"/registry/%s/x" % kind)
        names = []
        for _ in range(2):
            await store.as_tenant("a").put(b"/registry/pods/x")
            await store.core.snapshots.take()
            names.append({entry.name for entry in all_files(standalone.read_manifest(store.disk))})
        assert (len(names[0]), len(names[1]), len(names[0] & names[1])) == (2, 2, 1)


@on_uvloop
async def test_a_restore_makes_clients_relist_and_journals_no_volatile_key():
    async with inner_store(tenants="a", volatile_prefixes=(VOLATILE,)) as store:
        last = [await store.as_tenant("a").put(b"old") for _ in range(9)][-1]
        with store.core.staging(5) as staged:
            await store.core.load_leases(staged, [(7, 600)])
            await store.core.load(staged, records(b"new", VOLATILE + b"n", lease=7))
            assert await values(store, "a") == {b"old": b""}
            revision = await store.core.replace("a", staged)
        assert revision > last + 1
        assert await values(store, "a") == {b"new": b"r", VOLATILE + b"n": b"r"}
        with pytest.raises(RpcError, match="compacted"):
            await store.as_tenant("a").range(b"new", revision=last)
        store.core.snapshots.is_wanted = False
    async with inner_store(store.disk, tenants="a", volatile_prefixes=(VOLATILE,)) as store:
        assert await values(store, "a") == {b"new": b"r"}
        assert store.core.tenants["a"].leases.ttls == {7: 600}


@on_uvloop
async def test_the_data_of_a_store_with_no_tenants_becomes_a_tenants_only_when_asked():
    disk = disk_from(FORMATS / "v1" / "data")
    with pytest.raises(MeganodeError, match="--adopt-as NAME"):
        async with inner_store(disk, tenants="a"):
            pass
    for adopter, takes_snapshot in (("a", False), ("a", True), ("", False)):
        async with inner_store(disk, tenants="ab", adopter=adopter) as store:
            assert await contents(store.as_tenant("a")) == EXPECTED
            assert store.core.tenants["a"].leases.ttls == {77: 600, 78: 900}
            assert (store.core.root.key_count, await values(store, "b")) == (0, {})
            if takes_snapshot:
                await store.core.snapshots.take()
    with pytest.raises(MeganodeError, match="start it with --tenants"):
        async with inner_store(disk):
            pass
    with pytest.raises(MeganodeError, match="finds no keys"):
        async with inner_store(tenants="a", adopter="a"):
            pass


@pytest.mark.parametrize("with_snapshot", [False, True])
@on_uvloop
async def test_a_release_that_knows_no_tenants_opens_only_data_that_has_none(with_snapshot, monkeypatch):
    disks = []
    for tenants in (None, "a"):
        async with inner_store(tenants=tenants) as store:
            if with_snapshot:
                await store.core.snapshots.take()
        disks.append(store.disk)
    monkeypatch.setattr(frames, "FORMAT_VERSION", 1)
    async with inner_store(disks[0]):
        pass
    with pytest.raises(MeganodeError, match="format version 2"):
        async with inner_store(disks[1]):
            pass


@on_uvloop
async def test_a_snapshot_begins_though_tenants_keep_sending_long_requests(monkeypatch):
    tiny_limits.shrink(monkeypatch.setattr)
    async with inner_store(tenants="abcd") as store:
        keys = [pb.RequestOp(request_put=pb.PutRequest(key=b"%d" % number)) for number in range(40)]
        clear = pb.DeleteRangeRequest(key=b"\0", range_end=b"\0")
        calls = []
        for size, name in enumerate("abcd", 20):
            tenant = store.as_tenant(name)
            for _ in range(150):
                tenant.begin("Txn", pb.TxnRequest(success=keys[:size]), pb.TxnResponse)
                calls.append(tenant.begin("DeleteRange", clear, pb.DeleteRangeResponse))
        await store.core.committer.checkpoint(lambda: None)
        assert all(tenant.keyspace.revision < 301 for tenant in store.core.tenants.values())
        await asyncio.gather(*(call.result() for call in calls))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("durability", [Durability.FSYNC, Durability.BUFFERED])
@on_uvloop
async def test_a_power_cut_leaves_each_tenant_at_a_moment_of_its_own_history(durability, seed, monkeypatch):
    """`a` and `b` write, `r` is restored and `d` deleted, and snapshots are taken all the while."""
    tiny_limits.shrink(monkeypatch.setattr)
    random, cuts = Random(seed), []
    disk = SimulatedDisk(random)
    restored = [b"/registry/%s/%d" % (kind, n) for kind in (b"pods", b"secrets") for n in range(4)]
    # Each tenant's states in order, and how many of them it has been told of.
    states = {"a": [{}], "b": [{}], "r": [{}, {b"old": b""}], "d": [{}, {b"old": b""}, {}]}
    states["r"].append(dict.fromkeys(restored, b"r"))
    told = dict.fromkeys(states, 0)

    async def write(name):
        tenant = store.as_tenant(name)
        for _ in range(10):
            key, value = random.choice(restored), random.randbytes(random.choice([8, 500]))
            states[name].append(states[name][-1] | {key: value})
            await tenant.put(key, value)
            told[name] += 1

    async def restore():
        await store.as_tenant("r").put(b"old")
        told["r"] = 1
        with store.core.staging(5) as staged:
            for at in range(0, len(restored), 2):
                await store.core.load(staged, records(*restored[at : at + 2]))
            await store.core.replace("r", staged)
        told["r"] = 2

    async def delete():
        await store.as_tenant("d").put(b"old")
        told["d"] = 1
        await turns(random.randrange(60))
        await store.core.delete("d")
        told["d"] = 2

    async def take_snapshots():
        for _ in range(2):
            await turns(random.randrange(30))
            await store.core.snapshots.take()

    monkeypatch.setattr("meganode.store.core._TICK_S", 0.001)
    monkeypatch.setattr("meganode.store.snapshot.snapshots.Snapshots.is_due", lambda *_: False)
    disk.before_operation = lambda _: cuts.append((disk.after_power_loss(), dict(told)))
    async with inner_store(disk, tenants=states, durability=durability) as store:
        await asyncio.gather(write("a"), write("b"), restore(), delete(), take_snapshots())
    assert len(cuts) > 40
    for left, then in cuts:
        async with inner_store(SimulatedDisk(random, left.contents()), tenants=states) as survivor:
            assert len(survivor.core.replicas.tenants) == len(states)
            for name, history in states.items():
                # A restore and a deletion are synced in every mode.
                first = (
                    then[name] if durability is Durability.FSYNC or (name in "rd" and then[name] == 2) else 0
                )
                assert await values(survivor, name) in history[first:]


async def restore_keys(core, name, *keys):
    with core.staging(5) as staged:
        for key in keys:
            await core.load(staged, records(key))
        await core.replace(name, staged)


@pytest.mark.parametrize(
    "operation", [lambda core: restore_keys(core, "a", b"new"), lambda core: core.delete("a")]
)
@on_uvloop
async def test_an_operator_may_hang_up_at_any_moment_and_what_is_served_is_what_a_crash_leaves(operation):
    outcomes = []
    for delay in range(40):
        async with inner_store(tenants="ab") as store:
            await store.as_tenant("a").put(b"old")
            task = asyncio.create_task(operation(store.core))
            await turns(delay)
            task.cancel()
            await asyncio.wait([task])
            left = store.disk.after_power_loss()
            outcomes.append(await values(store, "a") if "a" in store.core.tenants else {})
            await store.as_tenant("b").put(b"goes on")
        async with inner_store(left, tenants="ab") as survivor:
            assert await values(survivor, "a") == outcomes[-1]
        if not task.cancelled():
            break
    assert outcomes[0] == {b"old": b""} != outcomes[-1]


@on_uvloop
async def test_of_two_restores_at_once_neither_returns_while_the_old_keys_are_served():
    async def restore_and_read(key, delay):
        await turns(delay)
        await restore_keys(store.core, "a", key)
        assert b"old" not in await values(store, "a")

    async with inner_store(tenants="a") as store:
        for delay in range(12):
            await store.as_tenant("a").put(b"old")
            await asyncio.gather(restore_and_read(b"first", 0), restore_and_read(b"second", delay))
        assert len(store.core.replicas.tenants) == 1


@on_uvloop
async def test_a_restore_with_an_impossible_revision_or_unreadable_leases_changes_nothing():
    async with inner_store(tenants="a") as store:
        await store.as_tenant("a").put(b"old")
        with pytest.raises(ValueError, match="is not between"), store.core.staging(2**63 - 1):
            pass
        with pytest.raises(ValueError, match="unpack"), store.core.staging(5) as staged:
            await store.core.load_leases(staged, [(7,)])
    async with inner_store(store.disk, tenants="a") as store:
        assert await values(store, "a") == {b"old": b""}


@on_asyncio
async def test_a_deleted_tenant_leaves_the_disk_though_the_store_stops_at_once():
    clock = FakeClock()
    async with inner_store(clock=clock, tenants="a") as store:
        await store.as_tenant("a").put(b"k", b"secret")
        await store.core.delete("a")
    assert b"secret" in b"".join(store.disk.contents().values())
    for snapshots in (1, 0):
        async with inner_store(store.disk, clock, tenants="a") as store:
            await clock.advance(1)
            assert store.core.snapshots.taken == snapshots
        assert b"secret" not in b"".join(store.disk.contents().values())


@on_asyncio
async def test_a_large_tenants_memory_is_freed_when_it_is_deleted(monkeypatch):
    monkeypatch.setattr("meganode.store.core.UNCOLLECTED_BYTES_MAX", 1000)
    clock = FakeClock()
    async with inner_store(clock=clock, tenants="a") as store:
        await store.as_tenant("a").put(b"k", bytes(2000))
        replica = weakref.ref(store.core.tenants["a"].replica)
        await store.core.delete("a")
        await clock.advance(1)
        assert replica() is None


@on_uvloop
async def test_adopt_as_may_stay_among_the_flags_after_that_tenant_is_deleted():
    async with inner_store(disk_from(FORMATS / "v1" / "data"), tenants="ab", adopter="a") as store:
        await store.core.delete("a")
    async with inner_store(store.disk, tenants="b", adopter="a") as store:
        assert list(store.core.tenants) == ["b"]


@on_asyncio
async def test_restored_leases_are_journalled_as_they_come_and_their_time_runs_from_the_swap():
    clock = FakeClock()
    async with inner_store(clock=clock, tenants="a") as store:
        with store.core.staging(5) as staged:
            for lease, ttl_s in ((7, 3), (8, 600)):
                await store.core.load_leases(staged, [(lease, ttl_s)])
                assert staged.leases.unjournalled == []
            await store.core.load(staged, records(b"leased", lease=7))
            await clock.advance(5)
            await store.core.replace("a", staged)
        await clock.advance(2)
        assert await values(store, "a") == {b"leased": b"r"}
        await clock.advance(2)
        assert await values(store, "a") == {}
    async with inner_store(store.disk, tenants="a") as store:
        assert store.core.tenants["a"].leases.ttls == {8: 600}
