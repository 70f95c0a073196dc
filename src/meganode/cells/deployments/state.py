"""What has been decided for one Deployment. It is stored, so no field's name may change.

It is JSON in a condition of the Deployment's status. An annotation would not do: `kubectl rollout undo` and
`kubectl replace` overwrite them all. Templates are named by their hashes, and times are since the epoch.
"""

from typing import Annotated

import msgspec

from meganode.cells import names
from meganode.cells.deployments import policy
from meganode.kube.types import objects_pb2 as pb

CONDITION = names.PREFIX + "State"
_Replicas = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Share(msgspec.Struct, omit_defaults=True):
    template: str
    replicas: _Replicas = 0
    leaving: _Replicas = 0
    """Replicas that now belong to other cells, and run on here until they are available there."""
    observed: bool = False
    """Whether the cell's status is about `template`."""
    was_lost: bool = False
    """Whether the cell may still run replicas that were replaced while it was lost."""
    waiting_since: float | None = None
    """When the cell last made progress. None once it has its whole share available."""
    progress: int = 0

    @property
    def wanted(self) -> int:
        return self.replicas + self.leaving

    def change_template(self, template: str, now: float) -> None:
        if template != self.template:
            self.template, self.observed = template, False
            self.waiting_since, self.progress = now, 0


class Bake(msgspec.Struct):
    since: float
    restarts: int
    """Of the cell's containers before that."""
    created_by: int
    """When the newest pod had been created, by the cell's clock."""


class Wave(msgspec.Struct, omit_defaults=True):
    done: list[str] = []
    cell: str = ""
    """Where it is rolling out, baking or halted. Empty between two cells."""
    bake: Bake | None = None
    halted: str = ""
    """Why."""
    must_bake: bool = False
    """Set if several cells had replicas at the start. The first then bakes even if the others lose theirs."""


class Backoff(msgspec.Struct):
    """A cell could not start its replicas, and gets no more for a time."""

    reason: str
    until: float


class State(msgspec.Struct, omit_defaults=True):
    replicas: _Replicas = 0
    annotations: dict[str, str] = {}
    """The last that were valid."""
    rebalance: bool = False
    """Whether running replicas are to be divided anew."""
    paused: bool = False
    stable: str = ""
    """The template that the last wave brought to every cell."""
    target: str = ""
    revision: int = 0
    """The target's."""
    wave: Wave | None = None
    """There is one whenever the target is not the stable template."""
    shares: dict[str, Share] = {}
    backoffs: dict[str, Backoff] = {}
    progressed_at: float | None = None
    """None once the target has been rolled out in full."""

    @property
    def unplaced(self) -> int:
        return self.replicas - sum(share.replicas for share in self.shares.values())

    def template_for(self, cell: str) -> str:
        """What a replica that is added to this cell runs."""
        if self.wave and (cell == self.wave.cell or cell in self.wave.done):
            return self.target
        share = self.shares.get(cell)
        return share.template if share and share.wanted else self.stable

    def note_progress(self, now: float) -> None:
        if self.progressed_at is not None:
            self.progressed_at = now

    def restart_deadlines(self, now: float) -> None:
        """After a time in which no progress could be made or seen."""
        self.note_progress(now)
        for share in self.shares.values():
            if share.waiting_since is not None:
                share.waiting_since = now

    def encode(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()


def state_of(deployment: pb.Deployment) -> State:
    """It is empty for a Deployment that is new, or whose status someone else has overwritten."""
    message = next((one.message for one in deployment.status.conditions if one.type == CONDITION), "{}")
    try:
        state = msgspec.json.decode(message, type=State)
        policy.parse(state.annotations)
    except (msgspec.DecodeError, policy.PolicyError):
        return State()
    return state
