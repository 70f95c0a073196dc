"""Everything that decides how a fleet behaves."""

from dataclasses import dataclass, field

from meganode.fleet.adoption import NodeSelection
from meganode.fleet.ipam import WHOLE, Subnet
from meganode.fleet.stage import Stage
from meganode.fleet.timing import Timing
from meganode.fleet.workload import Workload
from meganode.kube.pools import Inventory
from meganode.kube.types import versions


@dataclass(frozen=True)
class Settings:
    inventory: Inventory
    # The fleet owns the nodes that carry its name.
    name: str = "node"
    subnet: Subnet = WHOLE
    workload: Workload | None = None
    timing: Timing = field(default_factory=Timing)
    # Shell patterns of the images that no node can pull.
    unpullable_images: tuple[str, ...] = ()
    # The minor version of Kubernetes that the nodes report.
    minor: int = versions.DEFAULT
    adopt_kwok: bool = True
    # If given, it chooses the nodes to adopt, in place of KWOK's annotation.
    adopted: NodeSelection | None = None
    # KWOK's Stages from files, and whether those in the cluster count too.
    stages: tuple[Stage, ...] = ()
    stage_objects: bool = True
    # None taints the nodes if the cluster is real.
    taint: bool | None = None
    kubelet_watches: bool = False
    # Whether to write a kubelet's Events, and every status that it would.
    kubelet_events: bool = False
    # Whether a gateway gets all of a node's requests in its name, and not only those for its Lease.
    node_identities: bool = False
    # kube-apiserver cannot list pods, so NodeRestriction would refuse a node's deletion of one.
    hidden_collections: bool = False
    # These reach the whole cluster.
    provision_volumes: bool = False
    load_balancers: bool = False
    # Turns those two off if the cluster is real.
    spare_real_cluster: bool = False
    # A kubelet's periods. Only tests shorten them.
    lease_period_s: float = 10.0
    status_period_s: float = 300.0
