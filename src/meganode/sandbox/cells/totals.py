"""Adds up the counts of the cells' fleets, so that the report reads them as one fleet's. No I/O."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from meganode.fleet.stats import FleetStats, PodStartup, StartupStage, StartupStages

_SUMMED = (
    *("nodes", "nodes_registered", "nodes_ready", "nodes_failed", "heartbeats", "write_failures"),
    *("pods_created", "pods_pending", "pods_bound", "pods_running", "pods_succeeded", "pods_failed"),
)
_WORST = ("heartbeat_late_s", "lease_age_max_s", "pod_late_s", "behind")
_POD_MILESTONES = ("pods_all_created_at", "pods_all_bound_at", "pods_all_running_at")
_MILESTONES = ("nodes_ready_at", "pods_first_created_at", *_POD_MILESTONES)


def continued(last: FleetStats, now: FleetStats, heartbeats_before: int) -> FleetStats:
    """A cell that is started again counts from 0, and passes again the milestones that it had passed."""
    passed = {name: getattr(last, name) or getattr(now, name) for name in _MILESTONES}
    return structs.replace(now, heartbeats=heartbeats_before + now.heartbeats, **passed)


def while_away(last: FleetStats, now: float) -> FleetStats:
    """What stands of a cell that does not run: its size and its past, but no ready node and no pod."""
    away = FleetStats(time=now, pod_startup=last.pod_startup)
    for name in ("nodes", "nodes_registered", "heartbeats", "pods_created", *_MILESTONES):
        setattr(away, name, getattr(last, name))
    return away


def total(cells: Sequence[FleetStats], have_pods: Sequence[bool]) -> FleetStats:
    """`have_pods` says which have a share of `--pods`. The time is that of the oldest counts."""
    whole = FleetStats(time=min(cell.time for cell in cells))
    for name in _SUMMED:
        setattr(whole, name, sum(getattr(cell, name) for cell in cells))
    for name in _WORST:
        setattr(whole, name, max(getattr(cell, name) for cell in cells))
    whole.nodes_ready_at = _once_all([cell.nodes_ready_at for cell in cells])
    with_pods = [cell for cell, has_pods in zip(cells, have_pods, strict=True) if has_pods]
    for name in _POD_MILESTONES:
        setattr(whole, name, _once_all([getattr(cell, name) for cell in with_pods]))
    whole.pods_first_created_at = min(_known(cell.pods_first_created_at for cell in cells), default=None)
    whole.pod_startup = PodStartup(
        _stages([cell.pod_startup.user for cell in cells]),
        _stages([cell.pod_startup.workload for cell in cells]),
    )
    return whole


def _once_all(times: Sequence[float | None]) -> float | None:
    return None if None in times else max(_known(times), default=None)


def _known(times: Iterable[float | None]) -> list[float]:
    return [each for each in times if each is not None]


def _stages(cells: Sequence[StartupStages]) -> StartupStages:
    stages = (_stage([getattr(cell, name) for cell in cells]) for name in ("scheduled", "running", "ready"))
    return StartupStages(any(cell.sampled for cell in cells), *stages)


def _stage(cells: Sequence[StartupStage]) -> StartupStage:
    """Percentiles do not add up. The slowest cell's is an upper bound on that of all pods."""
    times = (
        max(_known(getattr(cell, name) for cell in cells), default=None)
        for name in ("p50_s", "p90_s", "p99_s", "max_s")
    )
    return StartupStage(sum(cell.pods for cell in cells), sum(cell.waiting for cell in cells), *times)
