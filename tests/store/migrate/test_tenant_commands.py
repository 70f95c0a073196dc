"""The commands that back up, restore, move and delete one tenant, beside another that must notice nothing."""

import hashlib
import json
import random
import subprocess

import pytest
from aetcd import rpc as pb

from meganode.errors import MeganodeError
from meganode.etcd.client import EtcdClient
from meganode.rpc.tls import client_context
from meganode.store.backup.admin import Admin
from meganode.store.migrate.clients import Access, ClientDetector
from meganode.store.migrate.etcd_snapshot import read_snapshot
from meganode.store.mvcc.quota import COMPACTOR_KEY
from tests.store.migrate.test_migrate import EVENTS, PODS, churn, following, restored_etcd, verify
from tests.store.test_tenant_admin import record
from tests.support.cli import meganode, refusal
from tests.support.kube.cluster import eventually
from tests.support.loops import on_uvloop
from tests.support.store import servers
from tests.support.store.engines import EtcdCluster
from tests.support.store.tenants import OPERATOR, Tenants

pytestmark = pytest.mark.slow


def report(*arguments):
    result = meganode(*arguments, "-o", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def save(server, file, *flags):
    command = [servers.etcd_program("etcdctl"), "--endpoints", server.url, *flags, "snapshot", "save", file]
    subprocess.run(command, check=True, capture_output=True)


def stored(records):
    return [
        (each.key, each.value, each.create_revision, each.mod_revision, each.version, each.lease)
        for each in records
        if each.key != COMPACTOR_KEY
    ]


def held(server, tenants, name):
    with server.client(tenants.credentials(name)) as client:
        return stored(client.range(b"\0", range_end=b"\0").kvs)


def context_of(tenants, name):
    pair = tenants.pair(name)
    return client_context(pair.certificate, pair.key, tenants.authority.certificate)


def test_a_tenant_is_backed_up_restored_and_deleted(tmp_path):
    tenants = Tenants(tmp_path, "a", "b")
    with (
        tenants.store() as store,
        store.client(tenants.credentials("a")) as a,
        store.client(tenants.credentials("b")) as b,
        b.watch(key=b"k") as watch,
    ):
        operator = ["--endpoints", store.url, *tenants.flags_for(OPERATOR)]
        empty = a.maintenance.Status(pb.StatusRequest())
        assert empty.dbSize == empty.dbSizeInUse > 0, "etcdctl divides by it"
        a.put(b"leased", lease=a.grant(600))
        for number in range(8):
            a.put(PODS + b"%d" % number, bytes([number]) * 400_000)
        saved = held(store, tenants, "a")
        save(store, file := tmp_path / "saved.db", *tenants.flags_for("a"))
        a.put(b"later")
        seen = a.revision()

        restore = ["restore", file, "--tenant", "a", "--replace"]
        assert "operators" in refusal(*restore, "--endpoints", store.url, *tenants.flags_for("a"))
        assert report(*restore, *operator)["revision"] > seen + 10**9
        assert held(store, tenants, "a") == saved

        tenants.reload(store, "b")
        locked, active = report("tenants", "list", *operator)["tenants"]
        assert (locked["name"], locked["locked"], locked["keys"]) == ("a", True, len(saved) + 1)
        assert (active["locked"], active["quota_bytes"], active["revision"]) == (False, 1 << 30, 1)
        backups = report("tenants", "backup", "--all", "--dir", tmp_path / "all", *operator)["backups"]
        assert [each["tenant"] for each in backups] == ["a", "b"]
        assert sorted(each.name for each in (tmp_path / "all").iterdir()) == ["a.db", "b.db"]
        assert report("tenants", "delete", "a", *operator) == locked

        b.put(b"k")
        assert len(watch.events(1)) == 1
    alone = servers.store(tmp_path / "alone")
    report("restore", backups[0]["file"], "--data-dir", alone.data_dir)
    with alone, alone.client() as client:
        assert stored(client.range(b"\0", range_end=b"\0").kvs) == saved


def test_an_etcd_moves_to_a_tenant_then_to_another_and_back_to_an_etcd(tmp_path):
    tenants = Tenants(tmp_path / "store", "a", "b", "c", "busy")
    with (
        servers.etcd(tmp_path / "etcd") as etcd,
        etcd.client() as client,
        tenants.store() as store,
        store.client(tenants.credentials("busy")) as busy,
        busy.watch(key=b"k"),
    ):
        operator, soon = tenants.flags_for(OPERATOR), ["--quiet-seconds", 0]
        to_operator = [
            str(each).replace("--", "--to-") if each in operator[::2] else each for each in operator
        ]
        churn(client, random.Random(0), client.grant(3600))
        client.put_many({PODS + b"large-%d" % number: bytes(5000) for number in range(100)})
        client.delete(PODS + b"large-0")
        original = stored(client.range(b"\0", range_end=b"\0").kvs)
        to = ["--to", store.url, *to_operator, "--tenant"]

        report("migrate", "in", "--from", etcd.url, *to, "a", *soon)
        assert verify(etcd, store, *to_operator, "--tenant", "a")["differences"] == 0
        source = ["migrate", "in", "--from", store.url, *tenants.flags_for("a")]
        unnamed = ["--from", store.url, *operator]
        assert "--from-tenant" in refusal("migrate", "in", *unnamed, *to, "b")
        assert "--from-tenant" in refusal("migrate", "verify", *unnamed, *to, "a")
        assert "itself" in refusal(*source, *to, "a", "--replace")

        with store.client(tenants.credentials("a")) as a:
            watch = a.watch(key=b"k")
            with following("in", store, *tenants.flags_for("a"), *to, "b", *soon) as migration:
                assert "watch streams of other clients: 1" in [migration.stderr.readline() for _ in "12"][1]
                assert held(store, tenants, "b") == []
                watch.close()
        assert held(store, tenants, "b") == original

        tenants.reload(store, "a", "c", "busy")
        out = tmp_path / "out.db"
        report(
            "migrate", "out", "--from", store.url, "--from-tenant", "b", *operator, "--snapshot", out, *soon
        )

        client.compact(client.revision())
        save(etcd, snapshot := tmp_path / "etcd.db")
        moved = report("migrate", "in", "--from-snapshot", snapshot, *to, "c")
        assert (moved["source_revision"], moved["leases"]) == (client.revision(), 1)
        assert held(store, tenants, "c") == original
    with restored_etcd(out, tmp_path / "again") as again, again.client() as client:
        assert stored(client.range(b"\0", range_end=b"\0").kvs) == original

    junk = bytes(8192)
    for content, problem in (
        (out.read_bytes()[1:], "SHA-256"),
        (junk + hashlib.sha256(junk).digest(), "bbolt"),
    ):
        snapshot.write_bytes(content)
        with pytest.raises(MeganodeError, match=problem):
            read_snapshot(snapshot, b"")


@on_uvloop
async def test_through_a_standby_and_a_failover(tmp_path):
    tenants = Tenants(tmp_path / "store", "a", "b")
    records = [record(EVENTS + b"%02d" % number, bytes(200_000)) for number in range(12)]
    with (
        EtcdCluster(tmp_path / "engine") as engine,
        tenants.group(engine, members=2, election_timeout_s=3) as group,
    ):
        leader, [standby] = group.leader(), group.standbys()
        with leader.client(tenants.credentials(OPERATOR)) as operator:  # which lists a new member a bit later
            cluster = pb.ClusterStub(operator.channel)
            eventually(lambda: len(cluster.MemberList(pb.MemberListRequest()).members) == 2)
        async with EtcdClient(standby.url, context_of(tenants, OPERATOR), retry_s=60) as client:
            admin = Admin(client)
            kept, lost = admin.restoring("a", replace=False), admin.restoring("b", replace=False)
            for restore in (kept, lost):
                await restore.stage(5, records, [])
            assert await admin.save("a", tmp_path / "before.db") == 1
            assert await kept.commit() == 5

            async with EtcdClient(leader.url, tls := context_of(tenants, "a")) as source:
                clients = ClientDetector(source, Access([leader.url], tls, None), print)
                await clients.prepare()
                before = await clients._activity()
                with standby.client(tenants.credentials("b")) as b, b.watch(key=b"k") as watch:
                    assert b.put(b"k") and watch.events(1)
                    assert await clients._activity() == before, "another tenant's clients do not count"
                held(standby, tenants, "a")
                assert (await clients._activity()).calls == before.calls + 1

            leader.stop()
            with pytest.raises(MeganodeError, match="either all of its old data"):
                await lost.commit()
            assert [each.keys for each in await admin.tenants()] == [len(records), 1]
            assert held(standby, tenants, "a") == stored(records)
            tenants.reload(standby, "b")
            assert (await admin.delete("a")).keys == len(records)
