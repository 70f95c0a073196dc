"""An operator's calls, against the core: what a restore refuses, and what it leaves when it is cut short."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from meganode.errors import MeganodeError
from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.client import EtcdClient
from meganode.rpc.server import Server
from meganode.store.backup import admin as client_side
from meganode.store.backup import backup
from meganode.store.backup.admin import Admin
from meganode.store.backup.restore import restore_tenant
from meganode.store.formats_pb2 import Manifest, Metadata
from meganode.store.mvcc.quota import COMPACTOR_KEY
from meganode.store.server import tenant_admin
from meganode.store.settings import Tenancy
from tests.store.test_formats import EXPECTED, FORMATS, contents
from tests.store.test_tenants import values
from tests.support.loops import on_uvloop
from tests.support.store.inner_store import inner_store


@contextlib.asynccontextmanager
async def operated(tenants="ab", **settings):
    async with inner_store(tenants=tenants, **settings) as store:
        server = Server(tenant_admin.TenantAdmin(store.core).methods())
        try:
            async with EtcdClient(await server.listen("http://127.0.0.1:0", None)) as client:
                yield store, Admin(client)
        finally:
            await server.close()


def record(key, value=b"new", **fields):
    return pb.KeyValue(
        key=key, value=value, **{"create_revision": 2, "mod_revision": 3, "version": 1} | fields
    )


def backup_of(*records, leases=()):
    manifest = Manifest(
        metadata=Metadata(revision=5), leases=[{"id": id, "ttl_s": ttl} for id, ttl in leases]
    )
    return b"".join(backup.encode(manifest, [pb.RangeResponse(kvs=records).SerializeToString()]))


async def until_nothing_is_staged(store):
    async with asyncio.timeout(60):
        while len(store.core.replicas.tenants) > len(store.core.tenants):
            await asyncio.sleep(0.001)


@on_uvloop
async def test_the_backup_of_a_release_with_no_tenants_restores_into_one():
    async with operated() as (store, admin):
        await store.as_tenant("b").put(b"k", b"b")
        [file] = (each for each in (FORMATS / "v1").iterdir() if each.name.startswith("backup"))
        revision = await restore_tenant(admin, file, "a", 1000, replace=False, allow_empty=False)
    async with inner_store(store.disk, tenants="ab") as store:
        a = store.as_tenant("a")
        assert {key: each for key, each in (await contents(a)).items() if key != COMPACTOR_KEY} == EXPECTED
        assert (a.tenant.keyspace.compacted, a.tenant.leases.ttls) == (revision, {77: 600, 78: 900})
        assert COMPACTOR_KEY in await a.everything()
        assert await values(store, "b") == {b"k": b"b"}


GOOD = backup_of(record(b"/k"), record(b"z"))
REFUSED = {
    "cut short": GOOD[:100],
    "fails its checksum": GOOD.replace(b"new", b"old"),
    "SHA-256": GOOD[:-1],
    "not a backup": b"",
    "holds no data": backup_of(),
    "newer than the backup's revision": backup_of(record(b"k", mod_revision=6)),
    "cannot exist": backup_of(record(b"k", create_revision=4)),
    "repeated": backup_of(record(b"k"), record(b"k")),
    "lease 7, which is missing": backup_of(record(b"k", lease=7)),
    "cannot have a TTL": backup_of(record(b"k"), leases=[(7, 1 << 62)]),
    "quota of the tenant a, which is 10,000": backup_of(record(b"k", bytes(10_000))),
}


@on_uvloop
async def test_a_restore_that_is_refused_changes_nothing(tmp_path):
    async def restore(content, name="a", replace=True):
        (file := tmp_path / "backup").write_bytes(content)
        try:
            return await restore_tenant(admin, file, name, 0, replace=replace, allow_empty=False)
        finally:
            await until_nothing_is_staged(store)

    async with operated(quota_bytes=10_000) as (store, admin):
        last = [await store.as_tenant("a").put(b"old") for _ in range(9)][-1]
        before = await admin.tenants()
        for problem, content in REFUSED.items():
            with pytest.raises(MeganodeError, match=problem):
                await restore(content)
        with pytest.raises(MeganodeError, match="--replace"):
            await restore(GOOD, replace=False)
        with pytest.raises(MeganodeError, match="no tenant named 'aa'"):
            await restore(GOOD, "aa")
        assert (await admin.tenants(), await values(store, "a")) == (before, {b"old": b""})
        assert await restore(GOOD) > last + 1
        assert await values(store, "a") == {b"/k": b"new", b"z": b"new"}


@on_uvloop
async def test_a_key_written_during_a_restore_is_not_discarded_unasked():
    async with operated() as (store, admin):
        restore = admin.restoring("a", replace=False)
        await restore.stage(5, [record(b"k")], [])
        await store.as_tenant("a").put(b"late")
        with pytest.raises(MeganodeError, match=r"--replace.*was not changed"):
            await restore.commit()
        assert await values(store, "a") == {b"late": b""}


@on_uvloop
async def test_restores_are_limited_and_one_that_is_given_up_frees_its_place(monkeypatch):
    monkeypatch.setattr(tenant_admin, "RESTORES_MAX", 2)
    monkeypatch.setattr(client_side, "ITEMS_PER_REQUEST_MAX", 2)
    many = [record(b"%02d" % number, lease=number + 1) for number in range(30)]

    async def staged(name):
        restore = admin.restoring(name, replace=False)
        await restore.stage(5, many, [(each.lease, 60) for each in many])
        return restore

    async with operated("abc") as (store, admin):
        restores = [await staged("a"), await staged("b")]
        for name, problem in (("a", "is being restored"), ("c", "2 restores are under way")):
            with pytest.raises(MeganodeError, match=problem):
                await staged(name)
        restores[0].close()
        await restores[1].commit()
        await until_nothing_is_staged(store)
        await (await staged("c")).commit()
        assert [each.keys for each in await admin.tenants()] == [0, 30, 30]


@on_uvloop
async def test_a_silent_restore_is_dropped(monkeypatch):
    async with operated() as (store, admin):

        def then_silence():
            monkeypatch.setattr(tenant_admin, "SILENCE_MAX_S", 0.0)
            yield from ()

        with pytest.raises(MeganodeError, match="sent nothing"):
            restore = admin.restoring("a", replace=False)
            await restore.stage(5, then_silence(), [])
            await until_nothing_is_staged(store)
            await restore.commit()
        assert await values(store, "a") == {}


@on_uvloop
async def test_only_a_tenant_that_the_file_no_longer_names_is_deleted():
    async with operated() as (store, admin):
        await store.as_tenant("a").put(b"k")
        with pytest.raises(MeganodeError, match="still names a"):
            await admin.delete("a")
        store.core.configure(Tenancy({"b": replace(store.core.settings, quota_bytes=5000)}))
        listed = [(each.name, each.locked, each.keys, each.quota_bytes) for each in await admin.tenants()]
        assert listed == [("a", True, 1, 0), ("b", False, 0, 5000)]
        assert (await admin.delete("a")).keys == 1
        with pytest.raises(MeganodeError, match="no tenant named"):
            await admin.delete("a")
