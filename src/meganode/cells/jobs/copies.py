"""The Jobs that the parent writes in cells: a whole stock Job, or a gang's part for a parent below."""

from msgspec.structs import replace

from meganode.cells import names
from meganode.cells.jobs import indexes, spec
from meganode.cells.jobs.attempt import (
    Attempt,
    Cost,
    Ending,
    Gang,
    Share,
    State,
    attempt_of,
    encoded,
    name_suffix,
)
from meganode.cells.jobs.lifecycle import Progress
from meganode.cells.propagation.shares import copy_metadata
from meganode.kube.types import objects_pb2 as pb

# Leaves room for the suffix and an index, within the 63 characters of a hostname.
_PART_NAME_MAX = 48


def whole(job: pb.Job, attempt: Attempt) -> pb.Job:
    copy = pb.Job(metadata=copy_metadata(job.metadata), spec=job.spec)
    copy.metadata.annotations[names.ATTEMPT_ID] = attempt.id
    # The selector names the parent's UID, and a cell would take no such selector for a generated one.
    copy.spec.manualSelector = job.spec.HasField("selector")
    copy.spec.backoffLimit = max(0, spec.backoff_limit(job) - attempt.failures)
    # A copy that expired before the parent had seen it finish would be made, and run, again.
    copy.spec.ClearField("ttlSecondsAfterFinished")
    return copy


def part(job: pb.Job, attempt: Attempt, gang: Gang, share: Share) -> pb.Job:
    copy = whole(job, attempt)
    copy.metadata.name = f"{gang.name[:_PART_NAME_MAX]}-{name_suffix(gang.id)}"
    told = replace(gang, first=share.first, address=gang.address if share.first else "")
    copy.metadata.annotations[names.PART_OF] = encoded(told)
    copy.spec.completions = copy.spec.parallelism = share.count
    copy.spec.backoffLimit = 0
    copy.spec.ClearField("activeDeadlineSeconds")
    return copy


def is_of(copy: pb.Job, attempt: Attempt) -> bool:
    return copy.metadata.annotations.get(names.ATTEMPT_ID) == attempt.id


def progress_of_part(copy: pb.Job, share: Share) -> Progress:
    status, record = copy.status, attempt_of(copy)
    shown = Progress(
        active=status.active,
        ready=status.ready,
        succeeded=status.succeeded,
        terminating=status.terminating,
        bound=min(share.count - 1, status.ready + status.succeeded),
        completed=indexes.parse(status.completedIndexes, share.first),
    )
    if record and record.ending:
        reason, message, cost = record.ending.reason, record.ending.message, record.ending.cost
        shown.ending = Ending(
            reason, f"below {share.cell}: {message}", cost, share.cell * (cost is Cost.PAUSE)
        )
    elif record:
        shown.address = record.address if share.first == 0 else ""
        if record.state in (State.RUNNING, State.SUCCEEDED):
            shown.bound = share.count
        elif share.first == 0 and not record.address:  # The parent below keeps the time for index 0.
            shown.bound = min(share.count - 1, status.active)
    return shown
