"""A member's role and readiness, and the Status and MemberList calls, which each member answers itself."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from functools import partial
from typing import NamedTuple

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.server import Handler
from meganode.store.core import Store
from meganode.store.formats_pb2 import Peer
from meganode.store.server import Services
from meganode.store.server.handlers import at_once
from meganode.store.server.maintenance import ETCD_CLUSTER_VERSION, ETCD_VERSION
from meganode.store.server.tenant_admin import OPERATOR_METHODS, TenantAdmin
from meganode.store.snapshot.replica import Replica
from meganode.store.snapshot.replicas import Replicas

# With tenants: what an operator may ask of the leader, and whether its client sends a stream.
STORE_METHODS = {
    "/etcdserverpb.Maintenance/Alarm": False,
    "/etcdserverpb.Maintenance/Defragment": False,
    **OPERATOR_METHODS,
}
# A standby with tenants forwards it, to learn whether it can. A leader with none does not know it.
PROBE_METHOD = "/meganode.Tenants/Probe"

_STALLED_S = 10.0

_log = logging.getLogger(__name__)


class Role(Enum):
    LOADING = auto()  # a snapshot, and the journal after it
    STANDBY = auto()  # it follows the journal
    CANDIDATE = auto()  # it is claiming the leader record, or has won it and is starting its store
    LEADER = auto()
    STEPPING_DOWN = auto()  # it serves no more calls, and is committing what it had accepted


# Any role can also go back to LOADING, which throws the keyspace away.
_NEXT_ROLES = {
    Role.LOADING: (Role.STANDBY, Role.LEADER),  # a store with a journal of its own needs no election
    Role.STANDBY: (Role.CANDIDATE,),
    Role.CANDIDATE: (Role.LEADER, Role.STANDBY),
    Role.LEADER: (Role.STEPPING_DOWN,),
    Role.STEPPING_DOWN: (),
}


class Check(StrEnum):
    """The readiness checks of a member that shares its journal, by their names in /readyz."""

    ENGINE = "engine"
    FORWARD = "forward"
    SNAPSHOTS = "snapshots"


class CheckState(Enum):
    PENDING = auto()
    PASSING = auto()
    FAILING = auto()


class CheckResult(NamedTuple):
    state: CheckState
    cause: str  # why the member is not ready; empty if the check passes


PENDING = CheckResult(CheckState.PENDING, "it has not been tried yet")
PASSING = CheckResult(CheckState.PASSING, "")


def failing(cause: str) -> CheckResult:
    return CheckResult(CheckState.FAILING, cause)


@dataclass
class MemberStatus:
    me: Peer
    quota_bytes: int
    cluster_id: int = 0
    term: int = 0
    role: Role = Role.LOADING
    leader_id: int = 0  # 0 while no leader is known to be alive
    leader_changes: int = 0
    members: list[Peer] = field(default_factory=list)
    store: Store | None = None  # the leader's
    services: Services | None = None  # those of the leader's root
    tenant_services: dict[str, Services] = field(default_factory=dict)  # of those that have had a client
    replicas: Replicas | None = None  # once a snapshot is loaded
    position: int = 0  # the end of the journal, as a standby last saw it
    applied_position: int = 0  # how far a standby has applied the journal
    volatile_prefixes: tuple[bytes, ...] = ()
    checks: dict[Check, CheckResult] = field(default_factory=dict)
    on_synced: Callable[[float], object] = lambda _seconds: None
    on_tenant_changed: Callable[[str], object] = lambda _name: None
    on_role_changed: Callable[[], object] = lambda: None

    def become(self, role: Role) -> None:
        if role is not Role.LOADING and role not in _NEXT_ROLES[self.role]:
            raise RuntimeError(f"a member cannot go from {self.role.name} to {role.name}")
        self.role, self.me.can_lead = role, role is not Role.LOADING
        if role is Role.STEPPING_DOWN:
            self.store, self.services, self.leader_id = None, None, 0
            self.tenant_services = {}
        elif role is Role.LOADING:
            self.replicas = None
        self.on_role_changed()

    def lead(self, store: Store) -> Mapping[str, Handler]:
        """Returns the methods of the root, or if there are tenants, the few that are store-wide."""
        self.store, self.services, self.replicas = store, Services(store.root), store.replicas
        self.leader_id = self.me.id
        store.committer.on_synced = lambda seconds: self.on_synced(seconds)
        self.become(Role.LEADER)
        if store.replicas.tenancy is None:
            return self.services.methods
        store.on_tenant_changed = self._forget_tenant
        probe = at_once(pb.RangeRequest, lambda _: pb.RangeResponse(header=self._header(0)))
        methods = self.services.methods | TenantAdmin(store).methods()
        return {PROBE_METHOD: probe, **{path: methods[path] for path in STORE_METHODS}}

    def services_of(self, tenant: str) -> Services | None:
        """None unless this member leads a store that has such a tenant."""
        if tenant not in self.tenant_services and self.store and tenant in self.store.tenants:
            self.tenant_services[tenant] = Services(self.store.tenants[tenant])
        return self.tenant_services.get(tenant)

    def _forget_tenant(self, name: str) -> None:
        self.tenant_services.pop(name, None)
        self.on_tenant_changed(name)

    def report(self, check: Check, result: CheckResult) -> None:
        before, self.checks[check] = self.checks[check], result
        if result.state is CheckState.FAILING and result != before:
            _log.error("not ready: %s", result.cause)
        elif result.state is CheckState.PASSING and before.state is CheckState.FAILING:
            _log.info("the check of %s passes again", check)

    def methods(self, tenant: str = "") -> dict[str, Handler]:
        """With a tenant, they tell nothing of the others."""
        return {
            "/etcdserverpb.Maintenance/Status": at_once(pb.StatusRequest, partial(self._status, tenant)),
            "/etcdserverpb.Cluster/MemberList": at_once(
                pb.MemberListRequest, partial(self._member_list, tenant)
            ),
        }

    @property
    def is_leader(self) -> bool:
        return self.role is Role.LEADER

    @property
    def others(self) -> list[Peer]:
        return [peer for peer in self.members if peer.id != self.me.id]

    @property
    def failures(self) -> list[str]:
        """The causes of the checks that do not pass."""
        return [result.cause for result in self.checks.values() if result.state is not CheckState.PASSING]

    def is_full(self, tenant: str) -> bool:
        if self.store is None:
            return False
        served = self.store.tenants.get(tenant) if tenant else self.store.root
        return served is not None and served.quota.alarm

    @property
    def is_stalled(self) -> bool:
        return self.store is not None and self.store.committer.waited_s >= _STALLED_S

    def readiness(self) -> dict[str, str]:
        """etcd's checks and then our own, each with why it fails, or with ""."""
        cannot_read = "etcdserver: no leader" if not self.leader_id else ""
        if self.is_stalled:
            cannot_read = f"a write has waited {_STALLED_S:g} s for the journal"
        return {
            "data_corruption": "",  # a store that finds damage stops
            "serializable_read": "",
            "linearizable_read": cannot_read,
            "non_learner": "",
            **{check.value: result.cause for check, result in self.checks.items()},
        }

    def _replica_of(self, tenant: str) -> Replica | None:
        if self.store and tenant:
            return self.store.tenants[tenant].replica if tenant in self.store.tenants else None
        if self.replicas is None:
            return None
        return self.replicas.named(tenant) if tenant else self.replicas.root

    def _header(self, revision: int, replica: Replica | None = None) -> pb.ResponseHeader:
        cluster_id = replica.metadata.cluster_id if replica and replica.metadata.tenant else self.cluster_id
        return pb.ResponseHeader(
            cluster_id=cluster_id, member_id=self.me.id, revision=revision, raft_term=self.term
        )

    def _status(self, tenant: str, _request: pb.StatusRequest) -> pb.StatusResponse:
        replica = self._replica_of(tenant)
        revision, live_bytes = (
            (replica.keyspace.committed, replica.keyspace.live_bytes) if replica else (0, 0)
        )
        if self.replicas and not tenant:
            live_bytes = sum(each.keyspace.live_bytes for each in self.replicas.all)
        status = pb.StatusResponse(
            header=self._header(revision, replica),
            version=ETCD_VERSION,
            storageVersion=ETCD_CLUSTER_VERSION,
            # etcd's is never 0, and `etcdctl endpoint status` divides by it.
            dbSize=max(live_bytes, 1),
            dbSizeInUse=max(live_bytes, 1),
            dbSizeQuota=self.quota_bytes,
            leader=self.leader_id,
            raftTerm=self.term,
            raftIndex=self.position,
            raftAppliedIndex=self.applied_position,
            volatile_prefixes=self.volatile_prefixes,
        )
        if tenant:
            # The journal's position would show how much the other tenants write.
            status.raftIndex = status.raftAppliedIndex = revision
            status.dbSizeQuota = replica.settings.quota_bytes if replica else 0
        elif self.store:
            status.raftIndex = status.raftAppliedIndex = self.store.journal.position
        if not self.leader_id:
            status.errors.append("etcdserver: no leader")
        status.errors.extend(self.failures)
        if self.is_full(tenant):
            status.errors.append(f"memberID:{self.me.id} alarm:NOSPACE ")
        return status

    def _member_list(self, tenant: str, _request: pb.MemberListRequest) -> pb.MemberListResponse:
        peers = {peer.id: peer for peer in (*self.members, self.me)}
        members = [
            pb.Member(ID=peer.id, name=peer.name, clientURLs=peer.urls) for _, peer in sorted(peers.items())
        ]
        return pb.MemberListResponse(header=self._header(0, self._replica_of(tenant)), members=members)
