"""A fleet of simulated nodes: its parts, the order in which they start, and its reports."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from meganode.errors import MeganodeError
from meganode.fleet import prerequisites, services
from meganode.fleet.addons.addons import Addons
from meganode.fleet.events.kubelet_events import KubeletEvents
from meganode.fleet.kwok.stages import Stages
from meganode.fleet.nodes.heartbeats import Heartbeats
from meganode.fleet.nodes.informer import Nodes
from meganode.fleet.nodes.kubelet_watches import hold_kubelet_watches
from meganode.fleet.nodes.scaling import Scaling
from meganode.fleet.nodes.table import NodeTable
from meganode.fleet.nodes.taints import Taints
from meganode.fleet.pods.admission import Admission
from meganode.fleet.pods.informer import Pods
from meganode.fleet.pods.references import References
from meganode.fleet.pods.startup import Startup
from meganode.fleet.settings import Settings
from meganode.fleet.states import NodeState, PodState
from meganode.fleet.stats import FleetStats
from meganode.fleet.work_queue import BulkCreate, Rows, Sender
from meganode.fleet.workload import Workload
from meganode.kube.client.api.node_proxy import NodeProxy
from meganode.kube.client.cluster import Cluster, ClusterError
from meganode.kube.types.kinds import NODES, PODS
from meganode.runtime.clock import REAL_CLOCK, Clock

_REPORT_INTERVAL_S = 1.0
# Later than this, and the load is no longer what real nodes would make.
_BEHIND_S = 2.0
# A new cluster refuses pods until the controllers have made the default service account.
_POD_REFUSAL_TIMEOUT_S = 60.0


class Fleet:
    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        gateway: NodeProxy | None = None,
        clock: Clock = REAL_CLOCK,
    ) -> None:
        """With a `gateway`, Leases are written there. `settings.node_identities` sends it more."""
        if settings.kubelet_watches and cluster.direct:
            raise MeganodeError("a kubelet's watches need kube-apiserver: the store has no field selectors")
        if settings.node_identities and (gateway is None or cluster.direct):
            raise MeganodeError("--node-identities needs --gateway-kubeconfig, and cannot go with --store")
        self._as_nodes = as_nodes = gateway if settings.node_identities else None
        self._cluster, self._settings, self._clock = cluster, settings, clock
        self._table = NodeTable(settings.inventory.series, settings.subnet)
        leases = gateway.lease_writer() if gateway else None
        self._heartbeats = Heartbeats(cluster, self._table, settings.lease_period_s, leases, clock=clock)
        self._taints = Taints(cluster, self._table, settings.taint, clock)
        self._nodes = Nodes(
            cluster, self._table, settings, self._nodes_became_live, self._taints, clock, as_nodes
        )
        self._scaling = Scaling(cluster, self._table, self._nodes, settings, clock)
        self._pods = Pods(cluster, self._table, settings, self._taints, self._note_progress, clock, as_nodes)
        self._addons = Addons(cluster, self._table, settings, clock)
        if self._addons.devices:
            self._nodes.observers.append(self._addons.devices.nodes_changed)
        self._events = KubeletEvents(cluster, self._table, clock) if settings.kubelet_events else None
        admission = Admission(cluster, clock)
        references = References(cluster, clock, self._events.mount_failed if self._events else None)
        self._nodes.observers.append(admission.nodes_changed)
        self._kubelet_parts = [each for each in (admission, references, self._events) if each]
        for part in self._kubelet_parts:
            self._pods.add_hook(part)
        self._startup = Startup(clock)
        self._pods.add_hook(self._startup)
        self._stages = Stages(cluster, settings, self._table, self._taints, self._nodes, self._pods, clock)
        self._pod_sender = Sender(cluster.writer(), "create pods", clock)
        self._creation: BulkCreate | None = None
        self._pods_found = 0
        self._milestones = FleetStats()

    async def run(self, report: Callable[[FleetStats], None]) -> None:
        """Runs until cancelled, and leaves its nodes and pods in the cluster."""
        pace = self._heartbeats.yield_if_late
        async with asyncio.TaskGroup() as group:
            group.create_task(self._report(report))
            group.create_task(self._cluster.coalesce_reads())
            if self._cluster.direct:
                await prerequisites.create_namespaces(self._cluster)
                await services.repair(self._cluster)
            await self._nodes.start(self._cluster, NODES, group)
            await self._taints.inspect_cluster()
            group.create_task(self._taints.run(pace))
            if self._table.state.any():
                with suppress(ClusterError):
                    await self._heartbeats.adopt_leases()
            group.create_task(self._heartbeats.run(self._nodes.post_due_statuses))
            await self._stages.start(group)
            group.create_task(self._nodes.send_statuses(pace))
            group.create_task(self._nodes.collect_addresses())
            group.create_task(self._pods.run(pace))
            for part in self._kubelet_parts:
                group.create_task(part.run(pace))
            if self._settings.kubelet_watches:
                group.create_task(hold_kubelet_watches(self._cluster_for, self._table, self._clock))
            await self._addons.start(group, pace, is_real=self._taints.in_force)
            group.create_task(self._scaling.run(pace))
            await self._nodes.register(pace)
            await self._nodes.all_ready.wait()
            await self._pods.wait_for_sync()
            if self._settings.workload and self._settings.workload.size:
                await self._create_pods(self._settings.workload)

    def stats(self) -> FleetStats:
        table, tracker = self._table, self._pods.tracker
        parts = (self._heartbeats, self._nodes, self._taints, self._pods)
        senders = [self._pod_sender, self._pods.deletion_sender, *self._nodes.registrars]
        senders += [part.sender for part in parts]
        heartbeat_late_s, pod_late_s = self._heartbeats.take_late_s(), self._pods.late_s
        return msgspec.structs.replace(
            self._milestones,
            time=self._clock.time(),
            nodes=table.requested - self._scaling.retired + int((table.state[table.requested :] != 0).sum()),
            nodes_registered=len(table.state) - table.count(NodeState.NOT_OURS),
            nodes_ready=table.count(NodeState.READY),
            nodes_failed=table.count(NodeState.FAILED),
            nodes_ready_at=self._nodes.all_ready_time,
            heartbeats=self._heartbeats.sent,
            heartbeat_late_s=round(heartbeat_late_s, 3),
            lease_age_max_s=round(self._heartbeats.lease_age_max_s(), 3),
            pods_created=self._pods_found + (self._creation.created if self._creation else 0),
            pods_pending=tracker.count(PodState.UNBOUND),
            pods_bound=len(tracker.states)
            - tracker.count(PodState.UNBOUND)
            - tracker.count(PodState.ELSEWHERE),
            pods_running=tracker.count(PodState.RUNNING),
            pods_succeeded=tracker.count(PodState.SUCCEEDED),
            pods_failed=tracker.count(PodState.FAILED),
            pod_late_s=round(pod_late_s, 3),
            pod_startup=self._startup.times.summary(),
            write_failures=sum(each.failures for each in senders),
            behind=max(heartbeat_late_s, pod_late_s) > _BEHIND_S,
        )

    async def _report(self, report: Callable[[FleetStats], None]) -> None:
        while True:
            report(self.stats())
            await self._clock.sleep(_REPORT_INTERVAL_S)

    def _cluster_for(self, node: str) -> Cluster:
        return self._as_nodes.reading_as(node) if self._as_nodes else self._cluster

    def _nodes_became_live(self, rows: Rows) -> None:
        self._pods.nodes_became_live(rows)
        if self._events:
            self._events.nodes_started(rows)
        # A revived node's Lease is stale, and the node controller would mark it Unknown again.
        self._heartbeats.renew(rows[self._table.lease_version[rows] != 0], self._clock.monotonic())

    async def _create_pods(self, pods: Workload) -> None:
        if self._settings.taint is not False:
            pods = pods.tolerating_taint(confined=self._taints.in_force)
        await prerequisites.create_workload_objects(self._cluster, self._pod_sender, pods.source)
        missing = pods.missing(self._pods.tracker.states)
        self._pods_found = pods.size - len(missing)
        self._creation = BulkCreate(self._pod_sender, PODS, pods.render, _POD_REFUSAL_TIMEOUT_S)
        self._milestones.pods_first_created_at = self._clock.time()
        await self._creation.run(missing, self._heartbeats.yield_if_late)
        self._milestones.pods_all_created_at = self._clock.time()
        self._note_progress()

    def _note_progress(self) -> None:
        milestones, tracker = self._milestones, self._pods.tracker
        if not (self._creation and milestones.pods_all_created_at) or milestones.pods_all_running_at:
            return
        if self._pods.version >= self._creation.version_max and not tracker.count(PodState.UNBOUND):
            milestones.pods_all_bound_at = milestones.pods_all_bound_at or self._clock.time()
            if not tracker.count(PodState.STARTING):
                milestones.pods_all_running_at = self._clock.time()
