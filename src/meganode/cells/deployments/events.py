"""The Events that tell of a change in a Deployment's state."""

from collections.abc import Iterator
from typing import NamedTuple

from meganode.cells.deployments.observations import PLACED
from meganode.cells.deployments.state import Wave, state_of
from meganode.cells.deployments.status import shares_text
from meganode.kube.types import objects_pb2 as pb


class Event(NamedTuple):
    reason: str
    note: str
    is_warning: bool = False


def events_between(before: pb.Deployment, after: pb.Deployment) -> Iterator[Event]:
    old, new = state_of(before), state_of(after)
    if shares_text(old) != shares_text(new):
        yield Event("Divided", f"The cells' shares are {shares_text(new) or 'all 0'}")

    was, placed = _placed(before), _placed(after)
    # The cells' reasons have counts in them, which change too often to be news.
    is_news = was.reason != placed.reason or (was.message != placed.message and placed.reason != "NoRoom")
    if placed.status == "False" and is_news:
        yield Event(placed.reason, placed.message, is_warning=True)

    revision = f"Revision {new.revision}"
    earlier, wave = old.wave if old.wave and old.target == new.target else Wave(), new.wave
    if wave is None:
        if old.wave and old.target == new.target:
            yield Event("WaveComplete", f"{revision} has reached every cell")
        elif old.target and old.target != new.target:
            yield Event("RollingOut", f"{revision} goes to every cell at once")
    elif wave.halted:
        if not earlier.halted:
            yield Event("WaveHalted", f"{revision} has halted {wave.halted}", is_warning=True)
    elif wave.cell and wave.cell != earlier.cell:
        yield Event("RollingOut", f"{revision} is rolling out in cell {wave.cell}")


def _placed(deployment: pb.Deployment) -> pb.DeploymentCondition:
    return next((one for one in deployment.status.conditions if one.type == PLACED), pb.DeploymentCondition())
