"""A parent and its cells from start to finish. To `up` they are one sandbox, with one report."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Self

import msgspec

from meganode.errors import MeganodeError
from meganode.kube.files.manifests import Manifest
from meganode.kube.types.kinds import NODES, STAGES
from meganode.sandbox import control, memory, workloads
from meganode.sandbox.cells import division, joining
from meganode.sandbox.cells.local_cell import LocalCell
from meganode.sandbox.cells.monitor import CellsMonitor
from meganode.sandbox.cells.parent import CELLS, ParentComponents, check_flags
from meganode.sandbox.cells.requests import State
from meganode.sandbox.cells.shared_store import PARENT, SharedStore
from meganode.sandbox.components.control_plane import ControlPlane
from meganode.sandbox.kubelets.backbone import Backbone
from meganode.sandbox.kubelets.namespaces import NetworkNamespace
from meganode.sandbox.report.report import Report
from meganode.sandbox.sandbox import Sandbox
from meganode.sandbox.settings import Settings, resumed

_STEP_INTERVAL_S = 0.1
_CONNECT_TIMEOUT_S = 120
# The parent's ReplicaSets only record revisions, and have no status.
_WORKLOADS = ("Deployment", "Job")
# `cells serve` is started again when it ends, as its Deployment would be, unless it keeps ending.
_RELAUNCHES_MAX, _RELAUNCHES_PERIOD_S = 10, 60


class CellsSandbox(Sandbox):
    """`plane` and `kubeconfig` are the parent's. Each of `cells` has a `sandbox` of its own."""

    components: ParentComponents
    monitor: CellsMonitor
    store: SharedStore
    _backbone: Backbone

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _refuse_what_no_cell_gets(self._manifests)
        check_flags(settings.cells_flags)
        self.cells: dict[str, LocalCell] = {}
        self._parent_is_ready, self._ending = threading.Event(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="cells", daemon=True)
        self._relaunched_at: deque[float] = deque(maxlen=_RELAUNCHES_MAX)

    def __enter__(self) -> Self:
        super().__enter__()
        self._stack.callback(self._stop_cells)
        return self

    @property
    def running(self) -> control.Running:
        return msgspec.structs.replace(super().running, direct=False, cells=tuple(self.cells))

    def start_control_plane(self) -> None:
        """Once the store is ready, the cells start meanwhile, side by side."""
        self.plane.processes.run(self.store.component(self.settings))
        self._keeper.start()
        self.plane.processes.run(*self.components.control_plane())
        joining.wait_for_definition(self.plane)
        self._parent_is_ready.set()

    def start_fleet(self) -> None:
        """`cells serve` starts last, so that it takes no cell that is slow to come back for a lost one."""
        processes, settings = self.plane.processes, self.settings
        while not all(cell.state is State.RUNNING for cell in self.cells.values()):
            self._require_no_failure()
            processes.sleep(_STEP_INTERVAL_S)
        starts = (cell.sandbox.fleet_started_at for cell in self.cells.values() if cell.sandbox)
        self._milestones.fleet_started_at = min(filter(None, starts))
        self._recorder.note_surplus_kubelets_deleted()
        if settings.kubelets:
            self._milestones.kubelets_ready_at = time.time()
        processes.run(
            self.components.cells(settings.cells_flags, has_direct_cells=not settings.nodes_have_api_server)
        )
        self._wait_until_connected()
        while not (self.monitor.fleet and self.monitor.fleet.nodes_ready_at):
            self._require_no_failure()
            processes.sleep(_STEP_INTERVAL_S)
        self._open_to_users()

    def _require_no_failure(self) -> None:
        for cell in self.cells.values():
            if cell.error:
                raise MeganodeError(f"{cell.name}: {cell.error}") from cell.error

    def _wait_until_connected(self) -> None:
        deadline = time.monotonic() + _CONNECT_TIMEOUT_S
        for name in self.cells:
            while why := joining.why_not_connected(self.plane, name):
                self._require_no_failure()
                if time.monotonic() > deadline:
                    raise self.plane.processes.children[CELLS].failure(f"could not use {name}: {why}")
                self.plane.processes.sleep(_STEP_INTERVAL_S)

    def _join(self, cell: Sandbox) -> None:
        if kubelets := cell.components.kubelets:
            cell.plane.hold(self._backbone.link(kubelets.network))
        data = joining.prepare_cell(cell)
        while not self._parent_is_ready.is_set():
            cell.plane.processes.sleep(_STEP_INTERVAL_S)
        joining.register(self.plane, cell.settings, data)

    def _keep(self) -> None:
        """Runs on a thread of its own, since the caller of `meganode.up` has the main one."""
        try:
            while not self._ending.is_set():
                for cell in self.cells.values():
                    cell.step()
                self._keep_serving()
                self._ending.wait(_STEP_INTERVAL_S)
        except Exception as error:
            self.plane.processes.interrupt(error)

    def _keep_serving(self) -> None:
        child, recent = self.plane.processes.children.get(CELLS), self._relaunched_at
        if child and child.has_been_ready and not child.running:
            if len(recent) == recent.maxlen and time.monotonic() - recent[0] < _RELAUNCHES_PERIOD_S:
                raise child.failure()
            recent.append(time.monotonic())
            self.plane.processes.relaunch(CELLS)
            log = child.log.with_suffix(".previous.log")
            self._notify(f"`meganode cells serve` has ended, and is started again. See {log}")

    def _notify(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal
            self.on_notice(text)

    def _stop_cells(self) -> None:
        """`cells serve` goes first, or it would see its cells fail."""
        with ExitStack() as at_last:
            for cell in self.cells.values():
                at_last.callback(cell.wait_until_stopped)
                at_last.callback(cell.kill)  # Some are left only if a second Ctrl-C says not to wait.
                at_last.callback(cell.begin_stop)
            self._ending.set()
            if self._keeper.is_alive():
                self._keeper.join()
            if CELLS in self.plane.processes.children:
                self.plane.processes.stop(CELLS)
            for cell in self.cells.values():
                cell.begin_stop()
            for cell in self.cells.values():
                cell.wait_until_stopped()

    def _require_room(self) -> None:
        settings = self.settings
        cells = map(resumed, division.cell_settings(settings, settings.directory))
        memory.require_room(settings, memory.available_bytes(), [division.parent_settings(settings), *cells])

    def _make_plane(self) -> ControlPlane:
        return ControlPlane(self.directory, kube_binaries=self.settings.kube_binaries, has_proxy=True)

    def _make_components(self) -> ParentComponents:
        if self.settings.kubelets:
            self._backbone = Backbone(self.plane.hold(NetworkNamespace()))
        cells = {
            each.cell.name: each
            for each in division.cell_settings(self.settings, self.directory)
            if each.cell
        }
        self.store = SharedStore(self.plane, list(cells))
        for name, settings in cells.items():
            self.cells[name] = LocalCell(
                settings, self.store.tenants[name], self.directory, self._join, self._notify
            )
        self._tenant = self.store.tenants[PARENT]
        self.plane.store_url = self._tenant.url
        return ParentComponents(division.parent_settings(self.settings), self.plane, self._tenant)

    def _make_monitor(self) -> CellsMonitor:
        return CellsMonitor(self.plane.processes, self._sampled, list(self.cells.values()))

    def _add_cells(self, report: Report) -> None:
        report.cells, report.tenants = self.monitor.cell_reports(), self.store.usage()

    def _explain_pending(self) -> str | None:
        return next(filter(None, (workloads.explain_pending(each.get) for each in self._live_planes)), None)

    def _unfinished_by_fleet(self) -> str | None:
        reason = super()._unfinished_by_fleet()
        failed = (f"; {name} has failed" for name, cell in self.cells.items() if cell.state is State.FAILED)
        return reason and reason + "".join(failed)

    def _unfinished_by_controllers(self) -> str | None:
        """The parent's workloads, and then what the user has applied to a cell itself."""
        try:
            in_cells = (workloads.find_unfinished(each.get) for each in self._live_planes)
            return workloads.find_unfinished(self.plane.get, _WORKLOADS) or next(filter(None, in_cells), None)
        except ConnectionError as error:
            return str(error)

    @property
    def _live_planes(self) -> list[ControlPlane]:
        """Those of the cells that run and have an API."""
        cells = (cell.sandbox for cell in self.cells.values() if cell.state is State.RUNNING and cell.is_live)
        return [each.plane for each in cells if each and each.settings.has_api_server]


def _refuse_what_no_cell_gets(manifests: Sequence[Manifest]) -> None:
    """The parent would refuse most of these too, but only once everything has started."""
    if not manifests:
        return
    from meganode.cells.unsupported import REFUSED

    refused = {(kind.api_version, kind.name) for kind in (*REFUSED, NODES, STAGES)}
    for manifest in manifests:
        if (manifest.api_version, manifest.kind) in refused:
            raise manifest.error(
                f"with --cells, -f applies to the parent, which passes no {manifest.kind} on to its cells"
            )
