"""The readiness checks of the engine and of forwarding. That of the snapshots is in storage_check.py."""

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.channel import Channel
from meganode.rpc.status import Code, RpcError
from meganode.store.journal.engine import EngineError, JournalEngine, PermanentEngineError
from meganode.store.replication.leader_proxy import LeaderProxy, forwarded
from meganode.store.replication.routing import LeaderEvent, Route
from meganode.store.replication.timing import Timing
from meganode.store.server.member_status import (
    PASSING,
    PENDING,
    PROBE_METHOD,
    Check,
    CheckResult,
    MemberStatus,
    failing,
)

_RANGE = "/etcdserverpb.KV/Range"
_PROBE = pb.RangeRequest(key=b"health", count_only=True).SerializeToString()


async def check_engine(engine: JournalEngine, status: MemberStatus, timing: Timing) -> None:
    """Repeats the check made at the start, since a database's rights and replication settings can change."""
    while True:
        await timing.clock.sleep(timing.engine_check_s)
        try:
            await engine.check()
        except PermanentEngineError as error:
            status.report(Check.ENGINE, failing(str(error)))
        except EngineError:
            pass  # an engine that does not answer shows as the lack of a leader
        else:
            status.report(Check.ENGINE, PASSING)


async def check_forwarding(proxy: LeaderProxy, status: MemberStatus, timing: Timing) -> None:
    """Probes each new leader with a forwarded read, and again in each election timeout."""
    clock, result = timing.clock, PENDING
    leader, due_at, good_until = None, 0.0, 0.0
    path = forwarded(PROBE_METHOD if PROBE_METHOD in proxy.streams else _RANGE)
    while True:
        if proxy.leader is not leader or not status.leader_id:
            leader, due_at, good_until = proxy.leader, 0.0, clock.monotonic()
        if leader and status.leader_id and clock.monotonic() >= due_at:
            probed = await _probe(leader, path, status.leader_id)
            now = clock.monotonic()
            if leader is not proxy.leader:
                continue
            if probed is PASSING:
                proxy.observe(LeaderEvent.PROBE_PASSED)
                result = PASSING
                due_at = good_until = now + timing.election_s
            elif now - good_until >= timing.election_s and status.leader_id:
                proxy.observe(LeaderEvent.PROBES_FAILED)
                if proxy.route is Route.UNREACHABLE:
                    result, due_at = probed, now + timing.retry_s
        status.report(Check.FORWARD, PASSING if status.is_leader else result)
        await clock.sleep(timing.poll_s)


async def _probe(leader: Channel, path: str, leader_id: int) -> CheckResult:
    """It needs no time limit, since the channel pings a silent server."""
    try:
        header = pb.RangeResponse.FromString(await leader.unary(path, _PROBE)).header
    except RpcError as error:
        if error.code == Code.RESOURCE_EXHAUSTED:
            return PASSING  # only busy
        advice = "Check the leader's --advertise-client-urls"
        if error.code == Code.PERMISSION_DENIED:
            advice = (
                "The leader must not --confine this member's certificate. "
                "If it has --tenants, that file's `members` must have the certificate's common name"
            )
        elif error.code == Code.UNIMPLEMENTED and path != forwarded(_RANGE):
            advice = "This member has --tenants, so the leader needs it too"
        elif leader.url.is_tls:
            advice += ", and that our certificate (--peer-cert-file, or else --cert-file) allows clientAuth"
        return failing(f"cannot forward calls to the leader at {leader.url}: {error}. {advice}")
    if header.member_id != leader_id:
        return failing(
            f"another store than the leader answers at {leader.url}. Check its --advertise-client-urls"
        )
    return PASSING
