"""What the parts of the Job controller share."""

import asyncio
from dataclasses import dataclass, field

from meganode.cells.jobs.cell_pods import CellPods
from meganode.cells.jobs.reservations import Reservations
from meganode.cells.parent import Parent


@dataclass
class Context:
    parent: Parent
    tasks: asyncio.TaskGroup
    reservations: Reservations
    pods: dict[str, CellPods] = field(default_factory=dict)
    """For each cell that has a connection."""
    queue_changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a Job has begun to wait, or room may have come free."""
