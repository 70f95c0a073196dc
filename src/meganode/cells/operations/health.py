"""Whether a cell is healthy, and as well as it was before. No I/O."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from meganode.cells.deployments.state import state_of
from meganode.cells.jobs.attempt import Cost, State, attempt_of
from meganode.cells.operations.census import Census
from meganode.cells.operations.session import Snapshot, is_parent
from meganode.cells.operations.workloads import is_observed, name_of
from meganode.cells.profiles import State as CellState


class Baseline(msgspec.Struct, frozen=True):
    """What a cell had. It is stored, so no field's name may change."""

    nodes_ready: int = 0
    nodes_renewing: int = 0
    manager_is_renewing: bool = False
    # The ready pods of each Deployment, by key.
    deployments: dict[str, int] = {}

    @classmethod
    def of(cls, census: Census) -> "Baseline":
        ready = {name.partition(" ")[2]: n for name in census.replicas if (n := census.running[name])}
        return cls(census.nodes_ready, census.nodes_renewing, census.manager_is_renewing, ready)


def running_jobs(parent: Snapshot, cell: str) -> dict[str, str]:
    """The ID of each attempt that runs in the cell, by its Job's key."""
    return {
        key: attempt.id
        for key, job in parent.jobs.items()
        if (attempt := attempt_of(job)) and attempt.state is State.RUNNING
        if any(share.cell == cell for share in attempt.shares)
    }


class Health(NamedTuple):
    """One look at a cell. Each method yields what is wrong, in words."""

    cell: str
    parent: Snapshot
    census: Census
    # The share of its nodes, and of a Deployment's pods, that may be missing.
    tolerance: float

    def of_cluster(self, before: Baseline | None) -> Iterator[str]:
        profile, now = self.parent.cell(self.cell), self.census
        if profile.state is not CellState.READY:
            yield f"the parent has it as {profile.state.value}: {profile.problem}".removesuffix(": ")
        if not now.nodes_ready and not is_parent(profile):
            yield f"none of its {now.nodes:,} nodes is Ready" if now.nodes else "it has no nodes"
        elif before is None:
            if self._is_short(alive := now.nodes_ready - now.nodes_expired, now.nodes):
                yield f"only {alive:,} of its {now.nodes:,} nodes are Ready and hold their Leases"
        elif self._is_short(now.nodes_ready, before.nodes_ready):
            yield f"{now.nodes_ready:,} nodes are Ready, and {before.nodes_ready:,} were before"
        elif self._is_short(now.nodes_renewing, before.nodes_renewing):
            yield f"{now.nodes_renewing:,} nodes renew their Leases, and {before.nodes_renewing:,} did before"
        if before and before.manager_is_renewing and not now.manager_is_renewing:
            yield "its kube-controller-manager does not renew its Lease"

    def of_deployments(self, before: Baseline) -> Iterator[str]:
        for key, ran in before.deployments.items():
            name = f"Deployment {key}"
            wanted = self.census.replicas.get(name, 0)
            if source := self.parent.deployments.get(key):
                state = state_of(source)
                if state.wave and state.wave.cell == self.cell:
                    continue  # Its pods are being replaced on purpose, and the wave judges them.
                wanted = state.shares[self.cell].replicas if self.cell in state.shares else 0
            if self._is_short(ready := self.census.running[name], expected := min(ran, wanted)):
                yield f"{name} has {ready:,} of {expected:,} pods ready"

    def of_gangs(self, attempts: dict[str, str]) -> Iterator[str]:
        for key, attempt_id in attempts.items():
            attempt = attempt_of(job) if (job := self.parent.jobs.get(key)) else None
            if attempt and attempt.id == attempt_id and attempt.is_gang and attempt.is_live:
                count = sum(
                    one.count for one in attempt.shares if one.cell == self.cell and not one.is_parent
                )
                if (running := self.census.running[f"Job {key}"]) < count:
                    yield f"Job {key} has {running:,} of {count:,} pods running"

    def _is_short(self, count: int, expected: int) -> bool:
        return count < expected - math.floor(expected * self.tolerance + 1e-9)


def deployments_moved(parent: Snapshot, cell: str, before: Baseline) -> list[str]:
    """The keys of those that have less in the cell than they had, or may give it no more."""
    states = {
        key: state_of(parent.deployments[key]) for key in before.deployments if key in parent.deployments
    }
    return [
        key
        for key, state in states.items()
        if cell in state.backoffs
        or cell not in state.shares
        or state.shares[cell].replicas < before.deployments[key]
    ]


def deployments_turned_away(parent: Snapshot, cell: str, before: Baseline, now: float) -> Iterator[str]:
    """The parent moves replicas that a cell cannot start, after which the cell itself looks well."""
    for key in before.deployments.keys() & parent.deployments.keys():
        backoff = state_of(parent.deployments[key]).backoffs.get(cell)
        if backoff and backoff.until > now and is_observed(parent.deployments[key]):
            yield f"it could not run Deployment {key}: {backoff.reason}"


def jobs_interrupted(parent: Snapshot, attempts: dict[str, str]) -> Iterator[str]:
    for key, attempt_id in attempts.items():
        if not (job := parent.jobs.get(key)) or not (attempt := attempt_of(job)):
            continue
        goes_on = attempt.id == attempt_id and (attempt.is_live or attempt.state is State.SUCCEEDED)
        if not goes_on and attempt.ending and attempt.ending.cost is not Cost.NOTHING:
            yield f"{name_of(job)} was interrupted: {attempt.ending.message}"
        elif attempt.state is State.FAILED:
            yield f"{name_of(job)} has failed"
