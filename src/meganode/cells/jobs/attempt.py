"""The record of a Job's current attempt. It is an annotation of the Job, written before it is acted on.

           room is reserved          all pods have nodes          all have succeeded
WAITING ---------------------> STARTING ----------------> RUNNING ------------------> SUCCEEDED
   ^                              |                          |
   |   the pods are gone          v    an ending             |
   `------------------------- STOPPING <---------------------'
                                  `---- the ending was final ---> FAILED
"""

import hashlib
from enum import StrEnum
from typing import Annotated

import msgspec

from meganode.cells import names
from meganode.cells.jobs.spec import GANG_PODS_MAX
from meganode.kube.types import objects_pb2 as pb


class State(StrEnum):
    WAITING = "Waiting"
    STARTING = "Starting"
    RUNNING = "Running"
    STOPPING = "Stopping"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


# In which the states of one attempt follow each other.
_ORDER = (State.STARTING, State.RUNNING, State.STOPPING, State.WAITING, State.SUCCEEDED, State.FAILED)


class Cost(StrEnum):
    """What the end of an attempt costs its Job."""

    NOTHING = "Nothing"
    """It was asked for, as by a drain. The next attempt may start at once."""
    PAUSE = "Pause"
    """The attempt could not start. The next one comes after a pause."""
    FAILURE = "Failure"
    """A pause, and one of the failures that backoffLimit allows."""
    JOB = "Job"
    """There is no other attempt."""


class Ending(msgspec.Struct, frozen=True, omit_defaults=True):
    reason: str
    message: str
    cost: Cost
    cell: str = ""
    """A cell that the next attempt should do without, if it can."""


class Share(msgspec.Struct, frozen=True, omit_defaults=True):
    """The completion indexes that one cell runs."""

    cell: str
    first: Annotated[int, msgspec.Meta(ge=0)]
    count: Annotated[int, msgspec.Meta(ge=1)]
    is_parent: bool = False
    """Whether the cell has cells in place of nodes. It then gets a Job, and makes the pods."""


class Attempt(msgspec.Struct, frozen=True, omit_defaults=True):
    uid: str
    """The Job's, so that a copy of its manifest does not inherit the record."""
    state: State
    since: float
    """When it was placed, or began to stop or to wait."""
    number: int = 0
    id: str = ""
    """It is never used again. A gang's reservation has it in every cell."""
    is_gang: bool = False
    shares: tuple[Share, ...] = ()
    address: str = ""
    """Of the pod with index 0."""
    failures: int = 0
    pauses: int = 0
    """How many attempts have cost a pause. Each doubles the next."""
    avoided: tuple[str, ...] = ()
    ending: Ending | None = None
    """Of this attempt, or else of the one before."""
    is_final: bool = False

    def __post_init__(self) -> None:
        # Whoever may edit the Job may edit this.
        if (self.is_live and not self.shares) or min(self.number, self.failures, self.pauses) < 0:
            raise ValueError("not the record of an attempt")
        if self.failures >= 1 << 30 or not 0 <= self.since < 1 << 40:
            raise ValueError("not the record of an attempt")
        if self.is_gang and sum(share.count for share in self.shares) > GANG_PODS_MAX:
            raise ValueError("not the record of a gang")

    @property
    def is_live(self) -> bool:
        return self.state in (State.STARTING, State.RUNNING)

    @property
    def has_finished(self) -> bool:
        return self.state in (State.SUCCEEDED, State.FAILED)

    def precedes(self, other: "Attempt") -> bool:
        mine, theirs = (
            (one.is_final, one.number, _ORDER.index(one.state), one.address) for one in (self, other)
        )
        return mine < theirs


class Gang(msgspec.Struct, frozen=True):
    """What the pods of an attempt are told. A cell that is itself a parent gets it with its part."""

    name: str
    size: int
    id: str
    port: int
    first: int = 0
    """The first index of the part."""
    address: str = ""


def attempt_of(job: pb.Job) -> Attempt | None:
    """None if the Job has no record that is its own and can be read."""
    try:
        attempt = msgspec.json.decode(job.metadata.annotations.get(names.ATTEMPT, ""), type=Attempt)
    except msgspec.DecodeError:
        return None
    return attempt if attempt.uid == job.metadata.uid else None


def part_of(job: pb.Job) -> Gang | None:
    """The gang of which a parent further up has made this Job a part."""
    try:
        return msgspec.json.decode(job.metadata.annotations.get(names.PART_OF, ""), type=Gang)
    except msgspec.DecodeError:
        return None


def encoded(record: msgspec.Struct) -> str:
    return msgspec.json.encode(record).decode()


def name_suffix(attempt_id: str) -> str:
    """Ends the names of an attempt's objects, so that creating one twice is harmless."""
    return hashlib.sha256(attempt_id.encode()).hexdigest()[:8]
