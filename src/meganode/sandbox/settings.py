"""What a user asks of `up`, and the flags for Kubernetes that follow from it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import msgspec

from meganode.errors import MeganodeError
from meganode.fleet.options import FleetOptions, StrPath, as_flags, complete
from meganode.kube.client.store_shards import SHARDED_KINDS, VOLATILE_PREFIXES
from meganode.kube.files import documents
from meganode.kube.types.kinds import Kind
from meganode.sandbox import kube_flags
from meganode.sandbox.record import Record, read_record

STALL_TIMEOUT_DEFAULT_S = 30.0
WORKLOADS = ("uniform", "mixed")
# In a parent's directory, it holds that of each cell.
CELLS_DIRECTORY = "cells"

# Sizes count nodes and pods together. Past the first, the controller manager is shown only what it needs.
_WHOLE_VIEW_OBJECTS_MAX = 40_000
# kube-apiserver's copy of them would take 3.5 GiB.
_COPIED_OBJECTS_MAX = 300_000
# The controller manager's copy would take about as much, even trimmed.
_VIEWED_NODES_MAX = 300_000

_HUGE_PAGES_OBJECTS_MIN = 50_000
_SCHEDULER_SHARDS_MAX = 64
# Each takes 8 inotify instances, of which a user has 128 by default.
KUBELETS_MAX = 10
_KUBELET_IMAGES_MAX = 64
_CELLS_MAX = 64

# A file of pools, its content, or the list in it.
Pools = StrPath | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class CellPlace(NamedTuple):
    """Which of how many cells a cluster is. Numbers start at 1."""

    number: int
    cells: int

    @property
    def name(self) -> str:
        return f"cell-{self.number}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """With `cells`, the counts are totals, the modes are the cells', and the properties are the parent's."""

    # With pools, the sum of their counts.
    nodes: int
    pools: dict[str, Any] | None = None
    pods: int = 0
    workload: str = "uniform"
    manifests: tuple[Path, ...] = ()
    multiply: int = 1
    # Whether the user left the nodes to us, in which case those of a dump are enough.
    nodes_are_default: bool = False
    nodes_dumped: int = 0
    pods_dumped: int = 0
    directory: Path | None = None
    direct: bool = False
    api_server: bool = False
    store_url: str | None = None
    kube_binaries: Path | None = None
    stall_timeout_s: float = STALL_TIMEOUT_DEFAULT_S
    store_shards: bool = False
    gateway: bool = False
    scheduler_shards: int | None = None
    # The content of a KubeSchedulerConfiguration, from `read_scheduler_config`.
    scheduler_config: dict[str, Any] | None = None
    # By program, from `kube_flags.normalized`.
    kube_flags: Mapping[str, Sequence[str]] = field(default_factory=dict)
    kubelets: int = 0
    kubelet_images: tuple[Path, ...] = ()
    cells: int = 0
    # For `meganode cells serve`.
    cells_flags: tuple[str, ...] = ()
    cell: CellPlace | None = None
    thresholds: tuple[str, ...] = ()
    fleet: FleetOptions = field(default_factory=lambda: complete({}, in_up=True))
    # What the directory holds from earlier runs.
    nodes_stored: int = 0
    pods_stored: int = 0
    kubelets_stored: int = 0

    def __post_init__(self) -> None:
        if self.nodes < 0 or self.pods < 0:
            raise MeganodeError("the numbers of nodes and pods cannot be negative")
        if self.multiply < 1:
            raise MeganodeError("--multiply must be 1 or more")
        if self.workload not in WORKLOADS:
            raise MeganodeError(f"there is no workload {self.workload!r}; choose {' or '.join(WORKLOADS)}")
        if not self.stall_timeout_s > 0:
            raise MeganodeError("the stall timeout must be more than 0 seconds")
        if self.store_url is not None and not self.store_url.startswith(("http://", "unix://")):
            raise MeganodeError(
                f"the store's URL must be http://HOST:PORT or unix://PATH, not {self.store_url!r}"
            )
        if self.store_url is not None and "#" in self.store_url:
            raise MeganodeError("--store takes one store's URLs here, and no overrides")
        if self.store_url is not None and self.store_shards:
            raise MeganodeError("give --store or --store-shards, not both")
        if self.scheduler_shards is not None and not 1 <= self.scheduler_shards <= _SCHEDULER_SHARDS_MAX:
            raise MeganodeError(f"the number of scheduler shards must be from 1 to {_SCHEDULER_SHARDS_MAX}")
        if self.pools and self.workload == "mixed":
            raise MeganodeError("the mixed workload is made for the shapes of --nodes, not for --pools")
        self._check_cells()
        self._check_kubelets()
        self._check_kube_flags()

    def _check_cells(self) -> None:
        if not (isinstance(self.cells, int) and 0 <= self.cells <= _CELLS_MAX):
            raise MeganodeError(f"the number of cells must be from 0 to {_CELLS_MAX}")
        if self.cells_flags and not self.cells:
            raise MeganodeError("--cells-arg needs --cells")
        if self.cells and self.store_url is not None:
            raise MeganodeError("--store cannot go with --cells, whose cells are tenants of their own store")
        if self.cells and self.store_shards:
            raise MeganodeError("--store-shards cannot go with --cells, whose cells are tenants of one store")
        for name in ("--etcd-cafile", "--etcd-certfile", "--etcd-keyfile") if self.cells else ():
            if kube_flags.entries(self.kube_flags.get(kube_flags.API_SERVER, ()), name):
                raise MeganodeError(f"{name} cannot go with --cells, where a certificate chooses the tenant")
        if self.cells and self.multiply > 1:
            raise MeganodeError("--multiply cannot go with --cells, which loads no dump")

    def _check_kube_flags(self) -> None:
        for program in self.kube_flags:
            if program in (kube_flags.KUBELET, kube_flags.KUBE_PROXY) and not self.kubelets:
                raise MeganodeError(f"--{program}-arg needs --kubelets")
            if not self.has_api_server:
                raise MeganodeError(
                    f"--{program}-arg needs --api-server, since --direct alone runs no {program}"
                )
        if self.has_front_door:
            kube_flags.for_our_controller(self.kube_flags.get(kube_flags.CONTROLLER_MANAGER, ()))

    def _check_kubelets(self) -> None:
        if not 0 <= self.kubelets <= KUBELETS_MAX:
            raise MeganodeError(f"the number of kubelets must be from 0 to {KUBELETS_MAX}")
        if self.kubelet_images and not self.kubelets:
            raise MeganodeError("--kubelet-image needs --kubelets")
        if len(self.kubelet_images) > _KUBELET_IMAGES_MAX:
            raise MeganodeError(
                f"give at most {_KUBELET_IMAGES_MAX} image archives; one can hold many images"
            )
        for archive in self.kubelet_images:
            if not os.path.isfile(archive):  # noqa: PTH113
                raise MeganodeError(f"there is no image archive {archive}")
        if self.kubelets and self.pods and not self.nodes:
            raise MeganodeError("the pods of --pods have no real image, so they need simulated --nodes")

    @property
    def record(self) -> Record:
        return Record(
            nodes=self.nodes,
            pools=self.pools,
            nodes_stored=self.nodes_stored,
            pods_stored=self.pods_stored,
            kubelets=self.kubelets,
            kubelets_stored=max(self.kubelets, self.kubelets_stored),
            kubelet_images=tuple(str(path.absolute()) for path in self.kubelet_images),
            cells=self.cells,
            cell=self.cell.name if self.cell else None,
        )

    def nodes_total(self, simulated: int) -> int:
        """Not the number asked for, if the fleet adopts some, is scaled, or finds an earlier run's."""
        return simulated + self.kubelets

    @property
    def nodes_expected(self) -> int:
        return max(self.nodes + self.nodes_dumped, self.nodes_stored)

    @property
    def pods_expected(self) -> int:
        return max(self.pods + self.pods_dumped, self.pods_stored)

    @property
    def has_api_server(self) -> bool:
        return bool(self.cells) or self.nodes_have_api_server

    @property
    def nodes_have_api_server(self) -> bool:
        """Whether the cluster that holds the nodes has one. With cells, that is each cell."""
        has_real_nodes = bool(self.kubelets or self.kubelets_stored)
        return not self.direct or self.api_server or self.gateway or bool(self.manifests) or has_real_nodes

    @property
    def has_front_door(self) -> bool:
        """Whether the gateway is the cluster's address, and our node controller replaces the stock one."""
        return not self.cells and (self.gateway or (self.direct and self.has_api_server))

    @property
    def has_proxy(self) -> bool:
        """Whether a proxy is the cluster's address, to count the requests of the user's clients."""
        return self.has_api_server and not self.has_front_door

    @property
    def hides_collections(self) -> bool:
        """Whether kube-apiserver finds no Pods and no Nodes when it lists them all, and so keeps no copy.

        Real kubelets get their rights from that copy, and only our own store can hide anything.
        """
        is_possible = self.has_front_door and not self.kubelets and self.store_url is None
        return is_possible and self.nodes_expected + self.pods_expected > _COPIED_OBJECTS_MAX

    @property
    def controller_manager_view(self) -> list[str]:
        """What the gateway narrows for the controller manager, as `--controller-manager-view` names it."""
        if not self.has_front_door:
            return []
        view = ["leases"]
        if self.nodes_expected + self.pods_expected > _WHOLE_VIEW_OBJECTS_MAX:
            view += ["pods", "nodes"]
        if self.nodes_expected > _VIEWED_NODES_MAX and not self.kubelets:
            view.append("pod-nodes")
        return view

    @property
    def runs_daemon_sets(self) -> bool:
        return "pod-nodes" not in self.controller_manager_view

    @property
    def notices(self) -> list[str]:
        """What will not work at this size."""
        notices = []
        if "pods" in self.controller_manager_view and self.pods_expected:
            notices.append(
                f"Past {_WHOLE_VIEW_OBJECTS_MAX:,} nodes and pods, the stock controllers do not see the pods "
                "of --pods: no Service has them as endpoints, and no quota or disruption budget counts them."
            )
        if not self.runs_daemon_sets:
            notices.append(
                f"Past {_VIEWED_NODES_MAX:,} nodes, the stock controllers see only the nodes that run their "
                "pods, so DaemonSets are refused."
            )
        if self.hides_collections:
            notices.append(
                f"Past {_COPIED_OBJECTS_MAX:,} nodes and pods, kube-apiserver keeps no copy of them: pods "
                "cannot be resized, and relabelling a namespace gives no Pod Security warnings."
            )
        return notices

    @property
    def environment(self) -> dict[str, str]:
        """For our own programs. Huge pages spare a large heap most of its page faults and TLB misses."""
        if (
            self.nodes_expected + self.pods_expected < _HUGE_PAGES_OBJECTS_MIN
            or "GLIBC_TUNABLES" in os.environ
        ):
            return {}
        return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

    @property
    def store_flags(self) -> list[str]:
        durability = "buffered" if self.direct else "fsync"
        return [
            f"--durability={durability}",
            *(f"--volatile={prefix}" for prefix in VOLATILE_PREFIXES.values()),
        ]

    @property
    def api_server_flags(self) -> list[str]:
        # Nodes register ready. Tainting each as not ready, for a controller to undo, triples the work.
        flags = ["--disable-admission-plugins=TaintNodesByCondition"]
        if self.has_front_door:
            flags.append("--watch-cache-sizes=leases.coordination.k8s.io#0,nodes#0,pods#0")
        return flags

    @property
    def fleet_flags(self) -> list[str]:
        flags = [
            f"--nodes={0 if self.pools else self.nodes}",
            f"--pods={self.pods}",
            f"--workload={self.workload}",
        ]
        flags += as_flags(self.fleet)
        if self.cell:
            flags += [f"--name={self.cell.name}", f"--subnet={self.cell.number}/{self.cell.cells}"]
        # Our own cluster is for simulation, even with real kubelets. Only a given store may hold a real one.
        return [*flags, "--no-taint" if self.store_url is None or self.kubelets else "--spare-real-cluster"]


def shard_name(kind: Kind) -> str:
    """Of the process, and of its data directory."""
    return f"store-{kind.resource}"


class _Nodes(TypedDict):
    nodes: int
    pools: dict[str, Any] | None


def choose_nodes(nodes: int | None, pools: Pools | None, directory: Path | None) -> _Nodes:
    """The number or the pools that are asked for, or else those that the directory's cluster had."""
    if nodes is not None and pools is not None:
        raise MeganodeError("give --nodes or --pools, not both")
    if pools is None:
        record = read_record(directory) if nodes is None else Record(nodes=nodes)
        return {"nodes": record.nodes, "pools": record.pools}
    from meganode.kube.pools import pools_in

    origin, document = _document("pools", pools)
    if not isinstance(pools, str | os.PathLike | Mapping):
        document = {"pools": document}
    return {"nodes": len(pools_in(origin, document).shape), "pools": document}


def read_scheduler_config(given: StrPath | Mapping[str, Any] | None) -> dict[str, Any] | None:
    if given is None:
        return None
    from meganode.scheduler.config import load_config

    origin, document = _document("scheduler_config", given)
    if not isinstance(document, dict):
        raise MeganodeError(f"{origin}: expected a KubeSchedulerConfiguration")
    try:
        load_config(document)
    except MeganodeError as error:
        raise MeganodeError(f"{origin}: {str(error).removeprefix('config: ')}") from None
    return document


def _document(argument: str, given: object) -> tuple[str, Any]:
    """Where it is from, and its content. A file is read once, since it may be a pipe."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given), documents.read_settings(given, object)
    try:
        return argument, msgspec.json.decode(msgspec.json.encode(given))
    except (TypeError, msgspec.MsgspecError) as error:
        raise MeganodeError(f"{argument}: {error}") from None


def choose_kubelets(asked: int | None, directory: Path | None) -> int:
    return read_record(directory).kubelets if asked is None else asked


def choose_cells(asked: int | None, directory: Path | None) -> int:
    return read_record(directory).cells if asked is None else asked


def _require_same_cells(settings: Settings, directory: Path, record: Record) -> None:
    """Nodes, addresses and workloads were divided for the cells that the directory has."""
    if record.cell and not settings.cell:
        raise MeganodeError(f"{directory} is a cell's; give --dir {directory.absolute().parent.parent}")
    has_run = any(os.path.lexists(directory / name) for name in ("store", "keys"))
    if has_run and os.path.lexists(directory / "lock") and record.cells != settings.cells:
        has = f"{record.cells} cell{'s' * (record.cells > 1)}" if record.cells else "no cells"
        raise MeganodeError(
            f"the cluster in {directory} has {has}, which cannot change; "
            "leave out --cells, or choose another directory"
        )


def resumed(settings: Settings) -> Settings:
    """The settings, with what follows from the cluster that their directory already holds."""
    directory = settings.directory
    if directory is None:
        return settings
    record = read_record(directory)
    _require_same_cells(settings, directory, record)
    if settings.store_url is None and os.path.lexists(directory / shard_name(SHARDED_KINDS[0])):
        settings = replace(settings, store_shards=True)
    elif settings.store_shards and os.path.lexists(directory / "store"):
        raise MeganodeError(
            f"the cluster in {directory} has one store, and --store-shards would hide its nodes and pods; "
            "choose another directory"
        )
    # A node's images go with it, so the pods that come back need them loaded again.
    if settings.kubelets and not settings.kubelet_images:
        kept = filter(Path.is_file, map(Path, record.kubelet_images))
        settings = replace(settings, kubelet_images=tuple(kept))
    return replace(
        settings,
        nodes_stored=record.nodes_stored,
        pods_stored=record.pods_stored,
        kubelets_stored=record.kubelets_stored,
    )
