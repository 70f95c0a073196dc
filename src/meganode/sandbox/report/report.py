"""What a run did, and what held it back. docs/trying/up.md describes the JSON, which scripts rely on."""

import math
from pathlib import Path
from typing import Literal

import msgspec

from meganode.fleet.stats import FleetStats, PodStartup
from meganode.sandbox.report.clients import Client, Sums
from meganode.sandbox.report.machine import Machine, cpu_limit_cores, own_cgroups, this_machine
from meganode.sandbox.report.samples import History, Interval, Sample
from meganode.sandbox.settings import Settings

Outcome = Literal["running", "completed", "stopped", "failed"]

# These, and their shards, do their work on one thread, so one core is all that each can use.
_SINGLE_THREADED = ("store", "scheduler", "gateway", "api-proxy", "fleet")
_SATURATED = 0.85
_FOREIGN_SHARE_NOTED = 0.15


class Timings(msgspec.Struct):
    """The nodes' time counts from the fleet's start, and the pods' from the first pod's creation."""

    total_s: float
    control_plane_s: float | None = None
    nodes_ready_s: float | None = None
    pods_created_s: float | None = None
    pods_bound_s: float | None = None
    pods_running_s: float | None = None


class ComponentUsage(msgspec.Struct):
    cpu_s: float
    memory_peak_bytes: int


class Limit(msgspec.Struct):
    component: str | None
    reason: str


class ThresholdResult(msgspec.Struct):
    threshold: str
    passed: bool
    value: int | float | bool | str | None
    reason: str


class CellReport(msgspec.Struct):
    """A cell that does not run has no ready nodes and no pods."""

    state: str
    error: str | None
    nodes_total: int
    nodes_ready: int
    pods_pending: int
    pods_running: int


class TenantUsage(msgspec.Struct):
    """What the parent or one cell holds in the store that they share."""

    keys: int
    size_bytes: int


class Report(msgspec.Struct, kw_only=True):
    outcome: Outcome
    error: str | None
    path: Literal["api-server", "direct"]
    heartbeat_path: Literal["api-server", "direct", "gateway"]
    directory: str
    workload: str
    nodes: int
    kubelets: int
    nodes_total: int
    nodes_ready: int
    pods: int
    pods_pending: int
    pods_bound: int
    pods_running: int
    pods_finished: int
    heartbeats: int
    heartbeat_late_max_s: float
    fleet_fell_behind: bool
    timings: Timings
    limited_by: Limit
    memory_peak_bytes: int
    components: dict[str, ComponentUsage]
    machine: Machine
    cells: dict[str, CellReport] = {}
    tenants: dict[str, TenantUsage] = {}
    thresholds: list[ThresholdResult] = []
    pod_startup: PodStartup = PodStartup()
    # These are None where they were not measured.
    clients: list[Client] | None = None
    kubernetes_clients: list[Client] | None = None
    simulator_requests: Sums | None = None
    api_server_requests: int | None = None
    samples: list[Sample]


class Milestones(msgspec.Struct):
    """Unix times."""

    started_at: float
    fleet_started_at: float | None = None
    kubelets_ready_at: float | None = None
    settled_at: float | None = None


def build_report(
    settings: Settings,
    directory: Path,
    history: History,
    fleet: FleetStats | None,
    milestones: Milestones,
    *,
    now: float,
    fleet_fell_behind: bool,
    outcome: Outcome,
    error: str | None = None,
) -> Report:
    latest, samples, machine = history.latest, history.samples, this_machine()
    work_start_s = (milestones.fleet_started_at or milestones.started_at) - milestones.started_at
    work_end_s = (milestones.settled_at or now) - milestones.started_at
    path: Literal["api-server", "direct"] = "direct" if settings.direct else "api-server"
    return Report(
        outcome=outcome,
        error=error,
        path=path,
        heartbeat_path="gateway" if settings.gateway else path,
        directory=str(directory),
        workload=settings.workload,
        nodes=settings.nodes,
        kubelets=settings.kubelets,
        nodes_total=settings.nodes_total(latest.nodes_simulated),
        nodes_ready=latest.nodes_ready,
        pods=settings.pods,
        pods_pending=latest.pods_pending,
        pods_bound=latest.pods_bound,
        pods_running=latest.pods_running,
        pods_finished=latest.pods_finished,
        heartbeats=latest.heartbeats,
        heartbeat_late_max_s=history.heartbeat_late_max_s,
        fleet_fell_behind=fleet_fell_behind,
        timings=_timings(milestones, fleet, now),
        limited_by=find_limit(
            [s for s in samples if work_start_s <= s.elapsed_s <= work_end_s],
            machine.cores,
            cpu_limit_cores(own_cgroups()),
        ),
        memory_peak_bytes=history.memory_peak_bytes,
        components={name: ComponentUsage(u.cpu_s, u.memory_bytes) for name, u in dict(history.peaks).items()},
        machine=machine,
        pod_startup=fleet.pod_startup if fleet else PodStartup(),
        samples=samples,
    )


def find_limit(samples: list[Sample], machine_cores: int, limit_cores: float = math.inf) -> Limit:
    """The component that was the bottleneck during these samples, if any. The busiest one need not be."""
    if len(samples) < 2:
        return Limit(None, "the run was too short to tell")
    whole = Interval(samples[0], samples[-1])
    cores = whole.cores
    busiest = max(cores, key=cores.__getitem__)
    single = max(
        (name for name in cores if name.startswith(_SINGLE_THREADED)), key=cores.__getitem__, default=""
    )
    foreign = whole.machine_cores - sum(cores.values())
    note = f"; other programs took {foreign:.1f}" if foreign > _FOREIGN_SHARE_NOTED * machine_cores else ""
    is_full = whole.machine_cores >= _SATURATED * machine_cores
    share = f"{cores[busiest]:.1f} of {machine_cores}"
    if limit_cores < machine_cores and sum(cores.values()) >= _SATURATED * limit_cores:
        used = f"{cores[busiest]:.1f} of {limit_cores:g} cores"
        return Limit(busiest, f"the container's CPU limit was reached, and {busiest} took {used}")
    if is_full and cores[busiest] >= foreign:
        return Limit(busiest, f"the machine's cores were all busy, and {busiest} took {share}{note}")
    if cores.get(single, 0) >= _SATURATED:
        return Limit(single, f"{single} kept its one thread {min(cores[single], 1):.0%} busy")
    if is_full:
        reason = (
            f"the machine's cores were all busy, and other programs took {foreign:.1f} of {machine_cores}"
        )
        return Limit(None, reason)
    return Limit(None, f"nothing was saturated; {busiest} was the busiest, at {share} cores{note}")


def _timings(milestones: Milestones, fleet: FleetStats | None, now: float) -> Timings:
    timings = Timings(round(now - milestones.started_at, 2))
    timings.control_plane_s = _between(milestones.started_at, milestones.fleet_started_at)
    if fleet is not None:
        # Real nodes are waited for after the fleet's.
        nodes_ready_at = milestones.kubelets_ready_at or fleet.nodes_ready_at
        timings.nodes_ready_s = _between(milestones.fleet_started_at, nodes_ready_at)
        timings.pods_created_s = _between(fleet.pods_first_created_at, fleet.pods_all_created_at)
        timings.pods_bound_s = _between(fleet.pods_first_created_at, fleet.pods_all_bound_at)
        timings.pods_running_s = _between(fleet.pods_first_created_at, fleet.pods_all_running_at)
    return timings


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round(max(0, end - start), 2)
