"""One cell, as its parent's controllers see it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

from meganode.cells import names
from meganode.cells.profiles import State as State
from meganode.kube.client.cluster import Cluster
from meganode.scheduler.offers.calls import Offers


class Connection(NamedTuple):
    cluster: Cluster
    offers: Offers | None = None


# Given a cell's name and the data of its Secret. Raises MeganodeError if they cannot be used.
Connect = Callable[[str, Mapping[str, bytes]], AbstractAsyncContextManager[Connection]]


@dataclass(eq=False)
class Cell:
    """The inventory keeps it up to date. Read `cluster` and `offers` at each use: credentials rotate."""

    name: str
    uid: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)
    version: str = ""
    state: State = State.CONNECTING
    problem: str = ""
    cluster: Cluster | None = None
    offers: Offers | None = None

    @property
    def cordoned(self) -> bool:
        return self.annotations.get(names.CORDONED) == "true"

    @property
    def draining(self) -> bool:
        return self.annotations.get(names.DRAINING) == "true"

    @property
    def schedulable(self) -> bool:
        """Whether it may be given new work."""
        return self.state is State.READY and not (self.cordoned or self.draining)

    @property
    def is_parent(self) -> bool:
        return self.properties.get(names.IS_PARENT) == "true"

    @property
    def pod_ranges(self) -> list[str]:
        """As the operator wrote them, unchecked."""
        return self.annotations.get(names.POD_RANGES, "").replace(",", " ").split()
