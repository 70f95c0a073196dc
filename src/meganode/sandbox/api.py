"""`meganode.up`: a cluster for the length of a `with` block."""

import json
import logging
import shutil
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import msgspec

from meganode.errors import MeganodeError
from meganode.fleet.driver import TIMEOUT_DEFAULT_S, Driver, checked_timeout
from meganode.fleet.options import FleetOptions, StrPath, Texts, complete, texts
from meganode.sandbox import control, kube_flags, memory
from meganode.sandbox.cells import requests
from meganode.sandbox.components import binaries
from meganode.sandbox.record import read_record
from meganode.sandbox.report import units
from meganode.sandbox.report.report import Report
from meganode.sandbox.report.thresholds import judged, parse_all, require_met
from meganode.sandbox.sandbox import Sandbox
from meganode.sandbox.settings import (
    CELLS_DIRECTORY,
    STALL_TIMEOUT_DEFAULT_S,
    Pools,
    Settings,
    choose_cells,
    choose_kubelets,
    choose_nodes,
    read_scheduler_config,
)

if TYPE_CHECKING:
    from meganode.fleet.waiting import PodState
    from meganode.kube.client.cluster import Cluster as Connection

_Result = TypeVar("_Result")


class _KubeconfigPath(PosixPath):
    """The official Python client takes its argument for a list like $KUBECONFIG, and calls `split` on it."""

    def split(self, separator: str) -> list[str]:
        return [str(self)]


class Cluster(Driver):
    """A running cluster: the one that `meganode.up` gives, or that `meganode up --dir` runs elsewhere."""

    def __init__(self, dir: StrPath, *, timeout: float = 0, _sandbox: Sandbox | None = None) -> None:
        """Attaches to the cluster in a directory, waiting up to `timeout` seconds for it to be up."""
        self.directory, self._sandbox = Path(dir).absolute(), _sandbox
        self._attach(_sandbox.running if _sandbox else control.find(self.directory, timeout))

    def _attach(self, running: control.Running) -> None:
        self._running = running
        super().__init__(
            kubeconfig=None if running.direct else self.kubeconfig,
            store=running.stores if running.direct else None,
            store_credentials=running.store_credentials,
            name=running.cell or "node",
            seed=running.seed,
        )

    @cached_property
    def cells(self) -> Mapping[str, "Cell"]:
        """By name, if the cluster was started with `cells`. It is then their parent."""
        return {name: Cell(self, name) for name in self._running.cells}

    @property
    def kubeconfig(self) -> Path:
        """The administrator's kubeconfig, for any Kubernetes client."""
        if not self._running.has_api_server:
            raise MeganodeError(
                "a direct cluster has no kubeconfig unless it is started with api_server=True"
            )
        return _KubeconfigPath(self.directory / "kubeconfig")

    @property
    def store_url(self) -> str:
        """As `--store` of the scheduler and the fleet takes it: with store shards, their overrides follow."""
        return self._running.stores

    @property
    def store_environment(self) -> dict[str, str]:
        """For a parent or a cell, the variables that give etcdctl and `--store` its tenant's certificate."""
        return credentials.environment if (credentials := self._running.store_credentials) else {}

    def kubectl(self, *arguments: StrPath, input: str | None = None) -> str:
        """Runs stock kubectl against the cluster and returns what it prints. Raises if it fails."""
        flags = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.directory / 'kubectl-cache'}"]
        given = self._running.kube_binaries
        command: list[StrPath] = [
            binaries.locate("kubectl", Path(given) if given else None),
            *flags,
            *arguments,
        ]
        result = subprocess.run(command, input=input or "", capture_output=True, text=True)
        if result.returncode != 0:
            self.check()
            raise MeganodeError(f"kubectl failed: {result.stderr.strip()}")
        return result.stdout

    def scale(self, size: int, pool: str | None = None, *, timeout: float = TIMEOUT_DEFAULT_S) -> None:
        """Gives a pool so many nodes, unless this machine has no room. With no pool, those of `nodes`.

        Returns once the new nodes are ready, or the highest-numbered are gone with their Leases and pods.
        """
        if pool and (cell := self._running.cell):
            from meganode.sandbox.cells.division import pool_name

            pool = pool_name(cell, pool) if read_record(self.directory).pools else pool
        if isinstance(size, int):
            needed = (size - read_record(self.directory).nodes_stored) * self._running.node_bytes
            if needed > (available := memory.available_bytes()):
                raise MeganodeError(
                    f"{size:,} nodes need at least {units.size(needed)} more memory, "
                    f"and {units.size(available)} is available"
                )
        super().scale(size, pool, timeout=timeout)

    def wait_for_pods(
        self,
        selector: str = "",
        *,
        count: int | None = None,
        state: "PodState | None" = None,
        namespace: str = "",
        field_selector: str = "",
        timeout: float | None = None,
    ) -> None:
        """Returns once `count` of the selected pods are ready or in `state`; without a count, all.

        Given nothing but a timeout, it returns once every pod runs or has finished, those that controllers
        have yet to create included. Without even that, `up`'s own cluster raises when the pods stall.
        """
        timeout_s = TIMEOUT_DEFAULT_S if timeout is None else checked_timeout(timeout)
        if selector or count is not None or state or namespace or field_selector:
            super().wait_for_pods(
                selector,
                count=count,
                state=state,
                namespace=namespace,
                field_selector=field_selector,
                timeout=timeout_s,
            )
        elif self._sandbox and timeout is None:
            self._sandbox.wait_for_pods()
        else:
            deadline = time.monotonic() + timeout_s
            while reason := control.ask(self.directory, control.UNFINISHED, self.check):
                if not time.monotonic() < deadline:
                    raise MeganodeError(f"after {timeout_s:g} s, not every pod runs: {reason.decode()}")

    def report(self, thresholds: Texts = ()) -> dict[str, Any]:
        """The content of report.json as it is now. That file and report.html are written anew.

        Raises ThresholdError unless it meets these thresholds, whose results replace those of `up`'s own.
        """
        parsed = parse_all(texts(thresholds))
        encoded = control.ask(self.directory, control.REPORT, self.check)
        if parsed:
            current = judged(msgspec.json.decode(encoded, type=Report), parsed)
            require_met(current)
            encoded = msgspec.json.encode(current)
        report: dict[str, Any] = json.loads(encoded)
        return report

    def check(self) -> None:
        """Raises if the cluster, or a part that it needs, has ended."""
        if self._sandbox and not self._sandbox.report:
            self._sandbox.plane.processes.check()
        elif self._sandbox or control.find(self.directory) != self._running:
            raise MeganodeError(f"the cluster in {self.directory} has ended")

    def _run(self, work: Callable[["Connection"], Awaitable[_Result]]) -> _Result:
        if cells := self._running.cells:
            raise MeganodeError(
                f"a parent has no nodes or pods; ask a cell, with cluster.cells[{cells[0]!r}] "
                f"or --dir {self.directory / CELLS_DIRECTORY / cells[0]}"
            )
        return super()._run(work)


class Cell(Cluster):
    """One of `Cluster.cells`. It is a cluster that can also be stopped, frozen and started again."""

    def __init__(self, parent: Cluster, name: str) -> None:
        self._parent, self.name = parent, name
        self.directory, self._sandbox = parent.directory / CELLS_DIRECTORY / name, None
        self._attach_again()

    @property
    def state(self) -> str:
        """One of starting, running, frozen, stopping, stopped and failed."""
        return str(self._status.state)

    @property
    def pids(self) -> dict[str, int]:
        """The process ID of each of its programs, by the name of its log."""
        return self._status.pids

    def stop(self, *, timeout: float = TIMEOUT_DEFAULT_S) -> None:
        """Ends all of its programs, so that connections to it are refused. Its data stays."""
        self._bring_to(requests.State.STOPPED, timeout)

    def freeze(self, *, timeout: float = TIMEOUT_DEFAULT_S) -> None:
        """Suspends all of its programs, so that connections to it stay open and get no answer."""
        self._bring_to(requests.State.FROZEN, timeout)

    def start(self, *, timeout: float = TIMEOUT_DEFAULT_S) -> None:
        """Brings back a cell that is stopped, frozen or failed. Returns once it runs."""
        self._bring_to(requests.State.RUNNING, timeout)
        self._attach_again()

    def check(self) -> None:
        """Raises unless the cell runs."""
        self._parent.check()
        requests.require_running(self._parent.directory, self.name)

    @property
    def _status(self) -> requests.Status:
        return requests.read_status(self._parent.directory, self.name)

    def _attach_again(self) -> None:
        running = self._status.running
        assert running, "a parent is up only once each of its cells has run"
        self._attach(running)

    def _bring_to(self, state: requests.State, timeout_s: float) -> None:
        requests.bring_to(self._parent.directory, self.name, state, timeout_s, self._parent.check)


def sandbox_for(settings: Settings) -> Sandbox:
    if not settings.cells:
        return Sandbox(settings)
    from meganode.sandbox.cells.sandbox import CellsSandbox

    return CellsSandbox(settings)


@contextmanager
def up(
    nodes: int | None = None,
    pods: int = 0,
    *,
    pools: Pools | None = None,
    workload: str = "uniform",
    manifests: StrPath | Iterable[StrPath] = (),
    multiply: int = 1,
    dir: StrPath | None = None,
    direct: bool = False,
    api_server: bool = False,
    store: str | None = None,
    kube_binaries: StrPath | None = None,
    stall_timeout: float = STALL_TIMEOUT_DEFAULT_S,
    store_shards: bool = False,
    gateway: bool = False,
    scheduler_shards: int | None = None,
    scheduler_config: StrPath | Mapping[str, Any] | None = None,
    kubelets: int | None = None,
    kubelet_images: StrPath | Iterable[StrPath] = (),
    cells: int | None = None,
    cells_args: Texts = (),
    kube_apiserver_args: Texts = (),
    kube_controller_manager_args: Texts = (),
    kubelet_args: Texts = (),
    kube_proxy_args: Texts = (),
    thresholds: Texts = (),
    **fleet_options: Unpack[FleetOptions],
) -> Iterator[Cluster]:
    """Runs a cluster as `meganode up` does; each argument is the flag of the same name.

    The block begins once the nodes are ready, the manifests are applied and, if `pods` is given, all pods
    run. Raises MeganodeError if that fails, or at the end of the block if a part of the cluster died in it.
    Raises ThresholdError there if the report does not meet one of `thresholds`.
    """
    directory = None if dir is None else Path(dir)
    settings = Settings(
        **choose_nodes(nodes, pools, directory),
        pods=pods,
        workload=workload,
        manifests=_paths(manifests),
        multiply=multiply,
        nodes_are_default=nodes is None and pools is None,
        directory=directory,
        direct=direct,
        api_server=api_server,
        store_url=store,
        kube_binaries=None if kube_binaries is None else Path(kube_binaries),
        stall_timeout_s=stall_timeout,
        store_shards=store_shards,
        gateway=gateway,
        scheduler_shards=scheduler_shards,
        scheduler_config=read_scheduler_config(scheduler_config),
        kube_flags=kube_flags.normalized(
            kube_apiserver_args, kube_controller_manager_args, kubelet_args, kube_proxy_args
        ),
        kubelets=choose_kubelets(kubelets, directory),
        kubelet_images=_paths(kubelet_images),
        cells=choose_cells(cells, directory),
        cells_flags=kube_flags.for_cells(cells_args),
        thresholds=texts(thresholds),
        fleet=complete(fleet_options, in_up=True),
    )
    with sandbox_for(settings) as sandbox:
        sandbox.on_notice = partial(logging.getLogger("meganode").warning, "%s")
        sandbox.start()
        if pods:
            sandbox.wait_for_pods()
        yield Cluster(sandbox.directory, _sandbox=sandbox)
        sandbox.plane.processes.check()
    require_met(sandbox.finish())
    # After a failure the logs stay, since the error points to them.
    if directory is None:
        shutil.rmtree(sandbox.directory)


def _paths(given: StrPath | Iterable[StrPath]) -> tuple[Path, ...]:
    return tuple(map(Path, texts(given)))
