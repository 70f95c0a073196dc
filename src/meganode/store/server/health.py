"""etcd's health checks: the HTTP endpoints that probes and kubeadm read, and gRPC's health service."""

import json
from functools import partial
from http import HTTPStatus

from prometheus_client import CollectorRegistry

from meganode.etcd import health_pb2 as pb
from meganode.rpc.server import Handler
from meganode.rpc.status import Code, RpcError
from meganode.rpc.tasks import AsyncCall, Tasks
from meganode.runtime.clock import REAL_CLOCK, Clock
from meganode.runtime.health import HealthEndpoints, Page, Query
from meganode.store.mvcc.validation import parse
from meganode.store.server.handlers import at_once
from meganode.store.server.maintenance import ETCD_CLUSTER_VERSION, ETCD_VERSION
from meganode.store.server.member_status import MemberStatus

_POLL_INTERVAL_S = 0.5


def endpoints(member: MemberStatus, registry: CollectorRegistry | None, tenant: str = "") -> HealthEndpoints:
    version = _json(HTTPStatus.OK, {"etcdserver": ETCD_VERSION, "etcdcluster": ETCD_CLUSTER_VERSION})
    return HealthEndpoints(
        registry,
        member.readiness,
        liveness_check="serializable_read",
        extra={"/health": partial(_health, member, tenant), "/version": lambda _: version},
    )


def _health(member: MemberStatus, tenant: str, query: Query) -> Page:
    reason = _why_unhealthy(member, tenant, query)
    status = HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK
    return _json(status, {"health": "false" if reason else "true", "reason": reason})


def _why_unhealthy(member: MemberStatus, tenant: str, query: Query) -> str:
    if member.is_full(tenant) and "NOSPACE" not in query.get("exclude", []):
        return "ALARM NOSPACE"
    if query.get("serializable") == ["true"]:  # a liveness probe, which must pass with no leader
        return ""
    if member.is_stalled:
        return "JOURNAL STALLED"
    return next(iter(member.failures), "" if member.leader_id else "RAFT NO LEADER")


def _json(status: HTTPStatus, body: dict[str, str]) -> Page:
    text = json.dumps(body, separators=(",", ":"))
    return Page(status, ((b"content-type", b"application/json"),), text.encode())


def methods(member: MemberStatus, tasks: Tasks, clock: Clock = REAL_CLOCK) -> dict[str, Handler]:
    """gRPC's health service. As in etcd there is one status, for the service named "". It follows /readyz."""

    def status_of(service: str) -> pb.HealthCheckResponse:
        if service:
            return pb.HealthCheckResponse(status="SERVICE_UNKNOWN")
        return pb.HealthCheckResponse(status="NOT_SERVING" if any(member.readiness().values()) else "SERVING")

    def check(request: pb.HealthCheckRequest) -> pb.HealthCheckResponse:
        if request.service:
            raise RpcError(Code.NOT_FOUND, "unknown service")
        return status_of("")

    async def watch(stream: AsyncCall) -> None:
        service, sent = parse(pb.HealthCheckRequest, await stream.receive_one()).service, None
        while True:
            if (status := status_of(service)) != sent:
                stream.call.send(status.SerializeToString())
                sent = status
            await clock.sleep(_POLL_INTERVAL_S)

    return {
        "/grpc.health.v1.Health/Check": at_once(pb.HealthCheckRequest, check),
        "/grpc.health.v1.Health/List": at_once(
            pb.HealthListRequest, lambda _: pb.HealthListResponse(statuses={"": status_of("")})
        ),
        "/grpc.health.v1.Health/Watch": tasks.handler(watch),
    }
