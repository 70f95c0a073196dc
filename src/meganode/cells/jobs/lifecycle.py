"""Decides what becomes of an attempt, from its Job and from what its cells show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from meganode.cells.jobs import spec
from meganode.cells.jobs.attempt import Attempt, Cost, Ending, Share, State, part_of
from meganode.kube.types import objects_pb2 as pb

# A start is given up when no pod has been created, bound or become ready for so long.
STALL_S = 60
# Index 0 gets longer to report its address, since a kubelet does that only after it has pulled the image.
ADDRESS_WAIT_S = 900
# Beyond their grace period, pods that will not go are no longer waited for: their node may be dead.
STOP_MARGIN_S = 30
MISSING_WAIT_S = 3
_PAUSE_MAX_S = 300


@dataclass(slots=True)
class Progress:
    """What one cell shows of its share."""

    is_known: bool = True
    """False until the cell has been listed. The counts then mean nothing."""
    is_lost: bool = False
    active: int = 0
    ready: int = 0
    succeeded: int = 0
    terminating: int = 0
    bound: int = 0
    """Those that have or had a node."""
    completed: Sequence[range] = ()
    address: str = ""
    ending: Ending | None = None
    """Why the attempt cannot go on."""
    missing: Ending | None = None
    """The same, for a pod that the watch has never shown. The watch may just be behind another leader's."""
    copy: pb.Job | None = None
    """The cell's stock Job, if the Job went there whole."""


def placed(attempt: Attempt, id: str, shares: tuple[Share, ...], is_gang: bool, now: float) -> Attempt:
    return replace(
        attempt,
        state=State.STARTING if is_gang else State.RUNNING,
        since=now,
        number=attempt.number + 1,
        id=id,
        is_gang=is_gang,
        shares=shares,
        address="",
    )


def due(attempt: Attempt) -> float:
    """When a Job that waits may be placed."""
    if not attempt.ending or attempt.ending.cost is Cost.NOTHING:
        return 0
    return attempt.since + min(_PAUSE_MAX_S, 1 << min(max(attempt.pauses - 1, 0), 16))


def advance(
    job: pb.Job, attempt: Attempt, progress: Mapping[str, Progress], idle_s: float, now: float
) -> Attempt:
    """One step. `progress` is by cell, and has not changed for `idle_s`."""
    if attempt.has_finished:
        return attempt
    if attempt.state is State.STOPPING:
        return _stopping(job, attempt, progress, now)
    if attempt.is_live and (outcome := _outcome(attempt, progress)):
        return replace(attempt, state=outcome, since=now)
    if ending := _asked_for(job, attempt, now):
        return ended(job, attempt, ending, now)
    if attempt.state is State.WAITING:
        return attempt
    # A lost or drained cell explains the failures in the others.
    shown = sorted(progress.values(), key=lambda one: not one.is_lost)
    endings = [one.ending for one in shown if one.ending]
    endings += [one.missing for one in shown if one.missing and idle_s >= MISSING_WAIT_S]
    if endings:
        failures = attempt.failures + sum(one.copy.status.failed for one in shown if one.copy)
        ending = min(endings, key=lambda one: one.cost is not Cost.NOTHING)
        return ended(job, replace(attempt, failures=failures), ending, now)
    return _starting(job, attempt, progress, idle_s, now) if attempt.state is State.STARTING else attempt


def ended(job: pb.Job, attempt: Attempt, ending: Ending, now: float) -> Attempt:
    failures = attempt.failures + (ending.cost is Cost.FAILURE)
    # Only the top of a tree restarts a gang, so a part reports its ending as it is.
    is_part = part_of(job) is not None
    if ending.cost is Cost.FAILURE and failures > spec.backoff_limit(job) and not is_part:
        message = f"Job has reached the specified backoff limit: {ending.message}"
        ending = Ending("BackoffLimitExceeded", message, Cost.JOB)
    return replace(
        attempt,
        state=State.STOPPING,
        since=now,
        failures=failures,
        pauses=attempt.pauses + (ending.cost is not Cost.NOTHING),
        avoided=(*(one for one in attempt.avoided if one != ending.cell), *filter(None, [ending.cell])),
        ending=ending,
        is_final=ending.cost is Cost.JOB or is_part,
    )


def _outcome(attempt: Attempt, progress: Mapping[str, Progress]) -> State | None:
    if attempt.is_gang:
        is_done = all(progress[share.cell].succeeded == share.count for share in attempt.shares)
        return State.SUCCEEDED if is_done else None
    conditions = [one for shown in progress.values() if shown.copy for one in shown.copy.status.conditions]
    true = {one.type for one in conditions if one.status == "True"}
    return State.SUCCEEDED if "Complete" in true else State.FAILED if "Failed" in true else None


def _asked_for(job: pb.Job, attempt: Attempt, now: float) -> Ending | None:
    """The ending that the Job's own spec calls for."""
    deadline = spec.deadline(job)
    if deadline is not None and now >= deadline:
        return Ending("DeadlineExceeded", "Job was active longer than specified deadline", Cost.JOB)
    if attempt.state is State.WAITING:
        # A suspended Job's template may still be changed.
        problem = "" if job.spec.suspend else spec.unsupported(job)
        return Ending("UnsupportedField", problem, Cost.JOB) if problem else None
    if not attempt.is_gang:  # Its cell suspends and resizes it, and so keeps what it has completed.
        return None
    if job.spec.suspend:
        return Ending("JobSuspended", "the Job was suspended", Cost.NOTHING)
    if not spec.is_gang(job) or job.spec.completions != sum(share.count for share in attempt.shares):
        return Ending("JobResized", "the Job's completions or parallelism changed", Cost.NOTHING)
    return None


def _starting(
    job: pb.Job, attempt: Attempt, progress: Mapping[str, Progress], idle_s: float, now: float
) -> Attempt:
    part = part_of(job)
    addresses = [part.address] if part and part.first else [one.address for one in progress.values()]
    if not attempt.address and any(addresses):
        return replace(attempt, address=max(addresses))
    unbound = [share for share in attempt.shares if progress[share.cell].bound < share.count]
    if not unbound:
        return replace(attempt, state=State.RUNNING, avoided=())
    if not attempt.address:
        unbound = [attempt.shares[0]]
        if progress[unbound[0].cell].bound:
            if idle_s < ADDRESS_WAIT_S:
                return attempt
            message = f"the pod with index 0, in cell {unbound[0].cell}, got no address in {ADDRESS_WAIT_S} s"
            return ended(job, attempt, Ending("NoAddress", message, Cost.FAILURE, unbound[0].cell), now)
    if idle_s < STALL_S:
        return attempt
    share = unbound[0]
    message = (
        f"{progress[share.cell].bound:,} of {share.count:,} pods have nodes in cell {share.cell}, "
        f"and none has got one for {STALL_S} s"
    )
    return ended(job, attempt, Ending("StartStalled", message, Cost.PAUSE, share.cell), now)


def _stopping(job: pb.Job, attempt: Attempt, progress: Mapping[str, Progress], now: float) -> Attempt:
    remain = any(
        not one.is_lost and (not one.is_known or one.active or one.terminating or one.copy)
        for one in progress.values()
    )
    if remain and now < attempt.since + spec.grace_period_s(job) + STOP_MARGIN_S:
        return attempt
    if attempt.is_final:
        return replace(attempt, state=State.FAILED, since=now)
    return replace(attempt, state=State.WAITING, since=now, id="", shares=(), address="")
