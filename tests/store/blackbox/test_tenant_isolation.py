"""A tenant calls every method and page, and no answer changes with what the other tenants hold or do."""

import http.client
import json
from base64 import b64encode
from contextlib import ExitStack, closing

import grpc
import pytest
from aetcd import rpc as pb

from meganode.etcd import concurrency_pb2 as concurrency
from meganode.store.backup.admin import ACTIVITY
from meganode.store.backup.admin_pb2 import ActivityResponse
from meganode.store.server import LEADER_METHODS, json_gateway
from meganode.store.server.member_status import STORE_METHODS
from tests.support.kube.cluster import eventually
from tests.support.store.engines import EtcdCluster
from tests.support.store.independent_client import EVERYTHING, TIMEOUT_S, Refusal, outcome, under
from tests.support.store.tenants import Tenants

pytestmark = pytest.mark.slow

OWN_LEASE, THEIR_LEASE = 7, 8
THEIRS, SHARED_NAME = b"/registry/secrets/", b"election"

# None of these changes anything, unless it reaches the neighbour's keyspace. Other requests are empty.
REQUESTS = {
    "Range": pb.RangeRequest(**EVERYTHING),
    "RangeStream": pb.RangeRequest(**EVERYTHING),
    "Put": pb.PutRequest(key=b"k", lease=THEIR_LEASE),
    "DeleteRange": pb.DeleteRangeRequest(**under(THEIRS), prev_kv=True),
    "Txn": pb.TxnRequest(
        compare=[{"key": THEIRS + b"0", "target": "VERSION", "version": 0}],
        success=[{"request_range": {**EVERYTHING, "revision": 2}}],
    ),
    "Compact": pb.CompactionRequest(revision=20),
    "Watch": pb.WatchRequest(create_request={**EVERYTHING, "start_revision": 1}),
    "LeaseGrant": pb.LeaseGrantRequest(ID=OWN_LEASE, TTL=3600),
    "LeaseRevoke": pb.LeaseRevokeRequest(ID=THEIR_LEASE),
    "LeaseKeepAlive": pb.LeaseKeepAliveRequest(ID=THEIR_LEASE),
    "LeaseTimeToLive": pb.LeaseTimeToLiveRequest(ID=THEIR_LEASE, keys=True),
    "Lock": concurrency.LockRequest(name=SHARED_NAME, lease=THEIR_LEASE),
    "Campaign": concurrency.CampaignRequest(name=SHARED_NAME, lease=THEIR_LEASE),
    "Leader": concurrency.LeaderRequest(name=SHARED_NAME),
    "Observe": concurrency.LeaderRequest(name=SHARED_NAME),
}
# From the store's own tables, so that a new method is called too.
METHODS = {
    *LEADER_METHODS,
    *STORE_METHODS,
    *(method.path for method in json_gateway._METHODS.values()),
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/List",
    "/meganode.Member/Share",
}
PREFIXES = ("/tenants/b", "/tenants/a", "/clients/b/tenants/b", "/clients/a/tenants/b")
PAGES = (
    "/",
    "/health",
    "/version",
    "/metrics",
    "/healthz",
    "/livez?verbose",
    "/readyz?verbose",
    "/debug/vars",
)


def call(client, path):
    name = path.rpartition("/")[2]
    request = REQUESTS[name].SerializeToString() if name in REQUESTS else b""
    replies = client.channel.stream_stream(path)(iter([request]), TIMEOUT_S)
    if name == "Snapshot":
        return sum(map(len, replies))  # its checksums have a random salt
    try:
        return next(replies, None)
    finally:
        replies.cancel()


def fetch(server, context, method, path, body=None):
    host, port = server.address.split(":")
    with closing(http.client.HTTPSConnection(host, port, timeout=TIMEOUT_S, context=context)) as connection:
        connection.request(method, path, body)
        reply = connection.getresponse()
        return reply.status, reply.read()


def survey(tenants, server):
    answers, context = {}, tenants.context("a")
    with server.client(tenants.credentials("a")) as client:
        for path in sorted(METHODS):
            answers[path] = outcome(call, client, path)
            for prefix in PREFIXES:
                assert outcome(call, client, prefix + path).code == grpc.StatusCode.PERMISSION_DENIED
    for page in PAGES:
        answers[page] = fetch(server, context, "GET", page)
    everything = json.dumps({name: b64encode(key).decode() for name, key in EVERYTHING.items()})
    answers["kv/range"] = fetch(server, context, "POST", "/v3/kv/range", everything)
    for path in ("lease/leases", "maintenance/status", "maintenance/alarm", "cluster/member/list"):
        answers[path] = fetch(server, context, "POST", f"/v3/{path}", "{}")
    return answers


def activity(tenants, server):
    """It is apart from the survey, since it counts the survey's own calls."""
    with server.client(tenants.credentials("a")) as client:
        return ActivityResponse.FromString(call(client, ACTIVITY))


def campaign(client, lease, value):
    request = concurrency.CampaignRequest(name=SHARED_NAME, lease=client.grant(3600, lease), value=value)
    client.channel.unary_unary("/v3electionpb.Election/Campaign")(request.SerializeToString(), TIMEOUT_S)


def wait_until_settled(tenants, server, revision, members):
    """Each member answers Status and MemberList from what it has learnt so far."""
    with server.client(tenants.credentials("a")) as client:
        cluster = pb.ClusterStub(client.channel)
        eventually(lambda: client.maintenance.Status(pb.StatusRequest()).header.revision == revision)
        eventually(lambda: len(cluster.MemberList(pb.MemberListRequest()).members) == members)


def check_that_neighbours_change_nothing(tenants, members):
    with ExitStack() as stack:
        own = stack.enter_context(members[0].client(tenants.credentials("a")))
        own.put(b"/registry/pods/own")
        campaign(own, OWN_LEASE, b"a leads")
        watch = stack.enter_context(own.watch(**EVERYTHING))
        revision = own.revision()
        for member in members:
            wait_until_settled(tenants, member, revision, len(members))
        streams = [activity(tenants, member).watch_streams for member in members]
        before = [survey(tenants, member) for member in members]
        calls = [activity(tenants, member).calls for member in members]

        reloads = [member.log().count(" reloaded ") for member in members]
        tenants.write(
            "a", {"name": "b", "clients": ["b"], "quota": "100KiB"}, *(f"idle-{n}" for n in range(20))
        )
        for member, count in zip(members, reloads, strict=True):
            eventually(lambda member=member, count=count: member.log().count(" reloaded ") > count)
        for member in members:
            neighbour = stack.enter_context(member.client(tenants.credentials("b")))
            stack.enter_context(neighbour.watch(**EVERYTHING))
        campaign(neighbour, THEIR_LEASE, b"b leads")
        outcomes = [outcome(neighbour.put, THEIRS + b"%d" % n, bytes(3000)) for n in range(40)]
        assert "space exceeded" in outcomes[-1].text
        neighbour.compact(25)

        assert [activity(tenants, member).calls for member in members] == calls
        eventually(lambda: [activity(tenants, member).watch_streams for member in members] == streams)
        for member, answers in zip(members, before, strict=True):
            assert survey(tenants, member) == answers
            assert b"a leads" in answers["/v3electionpb.Election/Leader"]
            assert answers["/metrics"][0] != 200
            assert sum(not isinstance(answers[path], Refusal) for path in METHODS) > 15
        own.put(b"last")
        assert [(event.kv.key, event.kv.mod_revision) for event in watch.events(1)] == [
            (b"last", revision + 1)
        ]


def test_at_a_standalone_store(tmp_path):
    tenants = Tenants(tmp_path, "a")
    with tenants.store("--snapshot-bytes", 20_000) as store:
        check_that_neighbours_change_nothing(tenants, [store])


def test_at_a_leader_and_at_its_standby(tmp_path):
    tenants = Tenants(tmp_path, "a")
    with (
        EtcdCluster(tmp_path / "engine") as engine,
        tenants.group(engine, "--snapshot-bytes", 20_000, members=2, election_timeout_s=10) as group,
    ):
        check_that_neighbours_change_nothing(tenants, group.members)
