"""A store with --tenants, as its clients see it: who gets which keyspace, and what a new file changes."""

import json
import os
import re
import signal
from contextlib import closing
from http.client import HTTPSConnection

import grpc
import pytest
from aetcd import rpc as pb
from cryptography import x509
from prometheus_client.parser import text_string_to_metric_families

from meganode.etcd import concurrency_pb2, etcd_pb2
from meganode.sandbox.pki import certificates
from meganode.store.server import LEADER_METHODS
from meganode.store.server.member_status import STORE_METHODS
from meganode.store.server.tenant_metrics import KINDS_SHOWN_MAX
from tests.store.blackbox.test_monitoring import ADDED_BY_PROMETHEUS, queries_of
from tests.support.kube.cluster import eventually
from tests.support.store.independent_client import EVERYTHING, TIMEOUT_S, guarded, outcome, under
from tests.support.store.tenants import DENIED, OPERATOR, Tenants, first_reply, is_denied

RANGE = "/etcdserverpb.KV/Range"
ALL_KEYS = pb.RangeRequest(**EVERYTHING).SerializeToString()
FILE = [
    {"name": "a", "clients": ["a", "a2", "confined", "meganode-gateway:a"]},
    "b",
    {"name": "small", "clients": ["small"], "quota": "64Ki"},
    "idle",
]


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    return Tenants(tmp_path_factory.mktemp("tenants"), *FILE)


@pytest.fixture(scope="module")
def store(tenants):
    store = tenants.store("--confine=confined=/mine/", "--durability=buffered")
    store.hiding, store.secure_metrics = store.reserve_address(), store.reserve_address()
    store.command[-1] += f",https://{store.secure_metrics}"
    store.command += ["--listen-hiding-collections", f"https://{store.hiding}"]
    with store:
        yield store


@pytest.fixture
def connect(tenants, store):
    with tenants.clients(store) as connect:
        yield connect


@pytest.fixture
def http(tenants, store):
    def request(common_name, path, body=None, address=store.address):
        context = tenants.context(common_name)
        with closing(HTTPSConnection(*address.split(":"), timeout=TIMEOUT_S, context=context)) as connection:
            connection.request(
                "GET" if body is None else "POST", path, None if body is None else json.dumps(body)
            )
            response = connection.getresponse()
            return response.status, response.read().decode()

    return request


def samples(store):
    return [
        each for family in text_string_to_metric_families(Tenants.metrics(store)) for each in family.samples
    ]


def reading(store, name, **labels):
    [value] = [s.value for s in samples(store) if s.name == name and labels.items() <= s.labels.items()]
    return value


def status(client):
    return etcd_pb2.StatusResponse.FromString(first_reply(client, "/etcdserverpb.Maintenance/Status", b""))


def test_a_tenant_sees_nothing_of_another(connect, http):
    a, b = connect("a"), connect("b")

    def seen_by_b():
        hashed = b.maintenance.HashKV(pb.HashKVRequest(), TIMEOUT_S)
        members = first_reply(b, "/etcdserverpb.Cluster/MemberList", b"")
        return b.range(**EVERYTHING), status(b), hashed, members, http("b", "/health")

    before = seen_by_b()
    a.put(b"key", b"a's", lease=a.grant(600))
    assert connect("a2").range(b"key").kvs[0].value == b"a's"
    assert seen_by_b() == before
    assert status(a).header.cluster_id == a.range(b"key").header.cluster_id != status(b).header.cluster_id


def test_a_full_tenant_alone_has_an_alarm(connect, http):
    small, b = connect("small"), connect("b")
    replies = [outcome(small.put, b"%d" % number, bytes(4000)) for number in range(20)]
    assert "space exceeded" in replies[-1].text
    assert (status(small).dbSizeQuota, len(status(small).errors)) == (64 << 10, 1)
    assert small.maintenance.Alarm(pb.AlarmRequest(), TIMEOUT_S).alarms
    assert http("small", "/health")[0] == 503
    for name, client in (("b", b), (OPERATOR, connect(OPERATOR))):
        assert not status(client).errors
        assert not client.maintenance.Alarm(pb.AlarmRequest(), TIMEOUT_S).alarms
        assert http(name, "/health")[0] == 200


@pytest.mark.parametrize("names", [["stranger"], ["a", "b"], ["a", "stranger"], ["a", OPERATOR], []])
def test_a_certificate_that_is_nobodys_is_refused_every_call(tenants, connect, http, names, monkeypatch):
    subject = [x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "a")]
    subject += [x509.NameAttribute(x509.NameOID.COMMON_NAME, name) for name in names]
    monkeypatch.setattr(certificates, "_name", lambda *_: x509.Name(subject))
    client = connect(label := "+".join(["odd", *names]))
    others = [
        "/etcdserverpb.Maintenance/Status",
        "/etcdserverpb.Cluster/MemberList",
        "/etcdserverpb.Auth/AuthStatus",
        "/grpc.health.v1.Health/Check",
        "/v3lockpb.Lock/Lock",
        f"/tenants/a{RANGE}",
    ]
    for path in (*LEADER_METHODS, *STORE_METHODS, *others):
        assert is_denied(first_reply(client, path, b"")), path
    for path in ("kv/range", "maintenance/status", "lock/lock", "watch"):
        assert http(label, f"/v3/{path}", {})[0] == 403, path


def test_only_an_operator_acts_in_a_tenants_name_and_nobody_reaches_the_root(connect):
    connect("b").put(b"of-b")
    operator, a = connect(OPERATOR), connect("a")
    assert outcome(operator.put, b"key") == outcome(operator.range, b"key") == DENIED
    assert first_reply(operator, f"/tenants/absent{RANGE}", ALL_KEYS).code == grpc.StatusCode.NOT_FOUND
    assert b"of-b" in first_reply(operator, f"/tenants/b{RANGE}", ALL_KEYS)
    assert "only one tenant" in first_reply(operator, f"/tenants/a{RANGE}", ALL_KEYS).text
    assert status(operator).dbSize >= status(a).dbSize + status(connect("b")).dbSize
    assert first_reply(a, f"/tenants/b{RANGE}", ALL_KEYS) == DENIED
    for path in STORE_METHODS.keys() - LEADER_METHODS.keys():
        assert first_reply(a, path, b"") == DENIED


def test_locks_json_confinement_and_hiding_stay_within_the_tenant(tenants, store, connect, http):
    a, b = connect("a"), connect("b")
    for client in (a, b):  # Were there one lock, the second would wait.
        request = concurrency_pb2.LockRequest(name=b"lock", lease=client.grant(600))
        assert b"lock/" in first_reply(client, "/v3lockpb.Lock/Lock", request.SerializeToString())
    assert http("a", "/v3/kv/put", {"key": "anNvbg=="})[0] == 200
    assert (a.range(b"json").count, b.range(b"json").count) == (1, 0)

    for name, key in (
        ("confined", b"/mine/1"),
        ("meganode-gateway:a", b"/registry/leases/kube-node-lease/n"),
    ):
        assert connect(name).put(key) == a.range(key).kvs[0].mod_revision
        assert outcome(connect(name).range, b"json") == DENIED
        assert http(name, "/v3/kv/range", {"key": "anNvbg=="})[0] == 403

    a.put(pod := b"/registry/pods/default/web")
    hidden = connect("a", store.hiding)
    assert (hidden.range(**under(b"/registry/pods/")).count, hidden.range(pod).count) == (0, 1)
    assert connect("b", store.hiding).range(pod).count == 0


def test_metrics_are_by_tenant_and_not_for_tenants(store, connect, http):
    b = connect("b")
    b.txn(guarded(b"guarded", 0, b"v"))
    for number in range(2 * KINDS_SHOWN_MAX):
        b.put(b'/registry/kind"\\\n%d/key' % number, bytes(1000 * number))
    assert reading(store, "meganode_store_compiled_txns_total", tenant="b") == 1
    assert reading(store, "grpc_server_handled_total", tenant="b", grpc_method="Txn", grpc_code="OK") == 1
    assert reading(store, "etcd_mvcc_db_total_size_in_bytes", tenant="b") == status(b).dbSize
    assert reading(store, "etcd_debugging_mvcc_keys_total", tenant="idle") == 0
    kinds = [s for s in samples(store) if s.name == "meganode_store_kind_keys" and s.labels["tenant"] == "b"]
    assert len(kinds) == KINDS_SHOWN_MAX

    assert http("a", "/metrics")[0] == http(OPERATOR, "/metrics")[0] == 404
    assert [
        http(name, "/metrics", address=store.secure_metrics)[0] for name in ("a", "stranger", OPERATOR)
    ] == [403, 403, 200]

    served = {sample.name: set(sample.labels) for sample in samples(store)}
    queries = " ".join(queries_of("alerts.yaml") + queries_of("dashboard.json"))
    for name, selector in re.findall(r"\b((?:etcd|grpc_server|meganode|process)_\w+)(\{[^}]*)?", queries):
        assert set(re.findall(r"(\w+)[=!]", selector)) <= served[name] | ADDED_BY_PROMETHEUS, name


def test_a_new_file_ends_the_watches_of_those_that_it_moves_or_removes_and_no_others(tenants, store, connect):
    clients = {name: connect(name) for name in ("a", "a2", "b", "c")}
    assert is_denied(outcome(clients["c"].put, b"key"))
    clients["b"].put(b"kept")
    watches = {name: tenants.open_watch(clients[name], b"watched") for name in ("a", "a2", "b")}

    tenants.write_text("tenants:\n- {name: a, clients: [a], qouta: 1GiB}")
    os.kill(store.child.pid, signal.SIGHUP)
    eventually(lambda: not reading(store, "meganode_store_tenants_file_valid"), interval_s=0.05)
    assert "unknown field `qouta` - at `$.tenants[0]`" in store.log()
    assert clients["b"].range(b"kept").count == 1

    tenants.reload(
        store, {"name": "a", "clients": ["a"], "quota": "2Gi"}, {"name": "c", "clients": ["c", "a2"]}
    )
    assert (
        outcome(next, watches["a2"]).code == outcome(next, watches["b"]).code == grpc.StatusCode.UNAVAILABLE
    )
    revision = clients["a"].put(b"watched")
    assert next(watches["a"]).events[0].kv.mod_revision == revision
    assert status(clients["a"]).dbSizeQuota == 2 << 30
    assert connect("c").put(b"of-c") == connect("a2").range(**EVERYTHING).kvs[0].mod_revision == 2
    assert is_denied(outcome(connect("b").range, b"kept"))
    assert b"kept" in first_reply(connect(OPERATOR), f"/tenants/b{RANGE}", ALL_KEYS)
    assert reading(store, "meganode_store_tenant_locked", tenant="b") == 1
    assert reading(store, "meganode_store_tenants_file_valid") == 1

    tenants.reload(store, *FILE)
    assert connect("b").range(b"kept").count == 1


@pytest.mark.slow
def test_the_keys_of_a_store_with_no_tenants_become_one_tenants(tmp_path):
    tenants = Tenants(tmp_path, "a", "b")
    store = tenants.store()
    flag = store.command.index("--tenants")
    del store.command[flag : flag + 2]
    with store, tenants.clients(store) as connect:
        revision = connect("b").put(b"earlier")
        store.stop()
        store.command += ["--tenants", tenants.path, "--adopt-as", "a"]
        store.start()
        assert connect("a").range(b"earlier").kvs[0].mod_revision == revision
        assert connect("b").range(**EVERYTHING).count == 0
