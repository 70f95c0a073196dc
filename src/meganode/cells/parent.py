"""What each controller of `meganode cells serve` is given."""

from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from meganode.cells.cache import Cache
from meganode.cells.events import Events
from meganode.cells.inventory import Inventory
from meganode.cells.propagation.propagator import Propagator
from meganode.cells.settings import Settings
from meganode.kube.client.cluster import Cluster
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind
from meganode.runtime.clock import Clock


@dataclass(frozen=True)
class Parent:
    cluster: Cluster
    identity: str
    settings: Settings
    clock: Clock
    registry: CollectorRegistry
    is_leading: Callable[[], bool]
    inventory: Inventory
    propagator: Propagator
    # Both are listed before any controller starts, and leave out the namespace meganode-cells.
    deployments: Cache[pb.Deployment]
    jobs: Cache[pb.Job]
    events: Events

    def record(self, kind: Kind, about: pb.ObjectMeta, reason: str, note: str, warning: bool = False) -> None:
        self.events.record(kind, about, reason, note, warning)
