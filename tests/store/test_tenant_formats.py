"""Format version 2, which holds tenants, opens whole. So does each form of version 1, as a tenant.

`formats/v2` holds one history three times. The tenant `a` adopts the keys of `formats/v1`, and `b` writes,
compacts, and grants and revokes leases. `restored` is replaced, `deleted` is deleted and `added` is added.
A last restore is cut short.

    adopted/               a data directory of version 1, with all that in its journal
    data/                  a snapshot from the middle of the first restore, and the journal after it
    engine/, snapshots/    a whole shared journal, and such a snapshot of it
"""

import pytest

from meganode.store.backup import backup
from meganode.store.mvcc.bounds import EVERYTHING
from meganode.store.settings import Settings, Tenancy
from tests.store.test_formats import (
    EXPECTED,
    FORMATS,
    check_shared_keys,
    contents,
    disk_from,
    follow,
    summary,
)
from tests.store.test_keyspace import key_values
from tests.support.loops import on_uvloop
from tests.support.store.inner_store import inner_store, turns

# name: keys as in EXPECTED, leases, revision, compacted
TENANTS = {
    "a": (EXPECTED, {77: 600, 78: 900}, 8, 3),
    "b": (
        {
            b"/registry/pods/default/a": (b"b" * 400, 2, 2, 1, 0),
            b"/registry/secrets/default/s": (b"second", 3, 6, 2, 77),
        },
        {77: 600},
        6,
        4,
    ),
    "restored": (
        {
            b"/registry/pods/default/early": (b"r", 5, 5, 1, 0),
            b"/registry/pods/default/late": (b"r", 5, 5, 1, 80),
            b"since": (b"the restore", 6, 6, 1, 0),
        },
        {80: 800},
        6,
        5,
    ),
    "added": ({b"k": (b"added", 2, 2, 1, 0)}, {}, 2, -1),
}


def state(replica):
    keyspace = replica.keyspace
    found = summary(key_values(keyspace, EVERYTHING, keyspace.committed))
    return found, replica.leases.ttls, keyspace.committed, keyspace.compacted


@pytest.mark.parametrize("directory", ["data", "adopted"])
@on_uvloop
async def test_a_data_directory_opens_whole(directory):
    async with inner_store(disk_from(FORMATS / "v2" / directory), tenants=[]) as store:
        assert {each.metadata.tenant: state(each) for each in store.core.replicas.tenants.values()} == TENANTS
        assert (store.core.root.key_count, store.core.root.metadata.adopted_as) == (0, "a")
        watch = store.as_tenant("b").watch(b"\0", b"\0", start_revision=5, prev_kv=True)
        await turns()
        assert [event.prev_kv.value for event in watch.events] == [b"revoked", b"first"]


@pytest.mark.parametrize("from_snapshot", [False, True])
@on_uvloop
async def test_a_shared_journal_opens_whole(from_snapshot):
    replicas = await follow("v2", from_snapshot and disk_from(FORMATS / "v2" / "snapshots"), Tenancy({}))
    cut_short = {b"cut short": (b"r", 5, 5, 1, 0)}, {}, 5, -1  # which the next leader deletes
    found = {each.metadata.tenant: state(each) for each in replicas.tenants.values()}
    assert found == TENANTS | {"": cut_short}
    assert replicas.root.key_count == 0


@on_uvloop
async def test_a_data_directory_of_version_1_opens_whole_as_a_tenant_with_its_history():
    async with inner_store(disk_from(FORMATS / "v1" / "data"), tenants="a", adopter="a") as store:
        assert state(store.core.tenants["a"].replica) == TENANTS["a"]
        watch = store.as_tenant("a").watch(b"\0", b"\0", start_revision=6, prev_kv=True)
        await turns()
        assert [event.prev_kv.value for event in watch.events] == [b"first", b"doomed", b""]


@on_uvloop
async def test_a_backup_of_version_1_opens_whole_as_a_tenant(tmp_path):
    backup.restore(FORMATS / "v1" / "backup", tmp_path, 1000)
    async with inner_store(disk_from(tmp_path), tenants="a", adopter="a") as store:
        await store.core.snapshots.take()
    async with inner_store(store.disk, tenants="a") as store:
        assert await contents(store.as_tenant("a")) == EXPECTED | {
            b"compact_rev_key": (b"0", 1008, 1008, 1, 0)
        }
        assert store.core.tenants["a"].leases.ttls == {77: 600, 78: 900}


@on_uvloop
async def test_a_shared_journal_of_version_1_opens_whole_as_a_tenant():
    tenancy = Tenancy({"a": Settings()}, adopter="a")
    replicas = await follow("v1", disk_from(FORMATS / "v1" / "snapshots"), tenancy)
    replicas.prepare_to_lead(lost_tail=False)
    check_shared_keys(replicas.named("a"))
    assert replicas.root.key_count == 0
