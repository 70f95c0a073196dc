"""Standbys forward in a tenant's name, nobody else can, and members whose files differ fail safely."""

import json

import grpc
import pytest
from aetcd import rpc as pb

from meganode.etcd.errors import EtcdError
from meganode.rpc.local import LocalCall
from meganode.rpc.status import RpcError
from meganode.store.formats_pb2 import Peer
from meganode.store.replication import leader_proxy
from meganode.store.replication.leader_proxy import LeaderProxy, forwarded
from meganode.store.replication.tenant_proxies import TenantProxies
from meganode.store.replication.timing import Timing
from meganode.store.server.member_status import MemberStatus
from meganode.store.tenants.file import Caller
from tests.support.kube.cluster import eventually
from tests.support.loops import on_asyncio
from tests.support.store.independent_client import EVERYTHING, TIMEOUT_S, outcome
from tests.support.store.tenants import DENIED, OPERATOR, Tenants, first_reply, is_denied

RANGE = "/etcdserverpb.KV/Range"
ALL_KEYS = pb.RangeRequest(**EVERYTHING).SerializeToString()


@pytest.mark.slow
def test_forwarding_follows_both_members_files(tmp_path, etcd):
    tenants = Tenants(tmp_path, "a", "b")
    group = tenants.group(etcd, members=2, election_timeout_s=3)
    leader, standby = group.members
    pair, leaders_file = tenants.pair("second"), tmp_path / "leader.yaml"
    standby.command += ["--peer-cert-file", pair.certificate, "--peer-key-file", pair.key]
    leader.set_flag("--tenants", leaders_file)

    def tell_leader(clients_of_a, clients_of_b, members=("second",)):
        entries = [{"name": "a", "clients": clients_of_a}, {"name": "b", "clients": clients_of_b}]
        before = leader.log().count(" reloaded ")
        leaders_file.write_text(json.dumps({"operators": [OPERATOR], "members": members, "tenants": entries}))
        eventually(lambda: not leader.awake or leader.log().count(" reloaded ") > before, interval_s=0.05)

    tell_leader(["a"], ["b"], members=[])
    with group.unstarted(), tenants.clients(standby) as connect:
        leader.start()
        standby.launch()
        eventually(lambda: "`members` must have" in standby.readiness())
        tell_leader(["a"], ["b"])
        eventually(lambda: standby.get("/readyz"))

        a, b = connect("a"), connect("b")
        assert a.put(b"of-a") == b.put(b"of-b") == 2
        assert [pair.key for pair in connect("a", leader.address).range(**EVERYTHING).kvs] == [b"of-a"]
        assert eventually(lambda: a.maintenance.Status(pb.StatusRequest(), TIMEOUT_S).raftIndex == 2)
        assert 'grpc_method="Put",grpc_type="unary",tenant="a"} 1' in tenants.metrics(standby)
        for name in ("a", OPERATOR):
            for address in (leader.address, standby.address):
                client = connect(name, address)
                for path in (
                    forwarded(RANGE),
                    f"/clients/b/tenants/b{forwarded(RANGE)}",
                    "/meganode.Member/Share",
                ):
                    assert first_reply(client, path, ALL_KEYS) == DENIED, path

        # Only the leader has heard that the client b is now a's.
        watches = [tenants.open_watch(client, b"watched") for client in (a, b)]
        tell_leader(["a", "b"], [])
        assert outcome(next, watches[1]).code == grpc.StatusCode.UNAVAILABLE
        assert is_denied(outcome(b.range, **EVERYTHING))
        assert a.put(b"watched") == next(watches[0]).events[0].kv.mod_revision
        assert b"of-b" in first_reply(connect(OPERATOR), f"/tenants/b{RANGE}", ALL_KEYS)

        leader.stop()
        group.leader()
        assert [a.range(**EVERYTHING).count, b.range(**EVERYTHING).count] == [2, 1]


@pytest.mark.slow
def test_a_member_with_tenants_is_not_ready_under_a_leader_with_none_and_then_adopts_its_keys(tmp_path, etcd):
    tenants = Tenants(tmp_path, "a")
    group = tenants.group(etcd, members=2, election_timeout_s=3)
    leader, standby = group.members
    flag = leader.command.index("--tenants")
    del leader.command[flag : flag + 2]
    standby.command += ["--adopt-as", "a"]
    with group.unstarted(), tenants.clients(standby) as connect:
        leader.start()
        revision = connect("a", leader.address).put(b"earlier")
        standby.launch()
        eventually(lambda: "the leader needs it too" in standby.readiness())
        leader.stop()
        eventually(lambda: standby.get("/readyz"))
        assert connect("a").range(b"earlier").kvs[0].mod_revision == revision


@pytest.mark.parametrize(
    ("limit", "value"), [("HELD_CALLS_MAX", 20), ("BUFFERED_BYTES_MAX", 20 * len(ALL_KEYS))]
)
@on_asyncio
async def test_with_no_leader_a_flood_leaves_room_for_other_tenants(monkeypatch, limit, value):
    monkeypatch.setattr(leader_proxy, limit, value)
    proxies = TenantProxies(LeaderProxy(Timing(60), None), MemberStatus(Peer(), quota_bytes=0), {})

    def send(client, tenant, count):
        handler = proxies.tenant_methods(Caller(client, tenant), is_forwarded=False)[RANGE]
        calls = [LocalCall(handler) for _ in range(count)]
        for call in calls:
            call.request(ALL_KEYS)
        return calls

    floods = [send("a", "a", 100), send("another-of-a", "a", 100), send("b", "b", 100), send("c", "c", 1)]
    assert [sum(not call.closed for call in calls) for calls in floods] == [10, 0, 5, 1]
    with pytest.raises(RpcError, match=EtcdError.TOO_MANY_REQUESTS.exception().message):
        await floods[0][-1].receive()
