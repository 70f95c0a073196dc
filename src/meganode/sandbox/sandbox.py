"""One cluster from start to finish: starting it, waiting for its pods, and reporting."""

import enum
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec
import psutil

from meganode.errors import MeganodeError
from meganode.fleet.options import complete
from meganode.fleet.stats import FleetStats
from meganode.runtime.clock import REAL_CLOCK, Clock
from meganode.sandbox import control, kube_flags, memory, workloads
from meganode.sandbox.cluster_components import FLEET, Components, kubernetes_programs
from meganode.sandbox.components import binaries
from meganode.sandbox.components.control_plane import API_SERVER, STORES, ControlPlane
from meganode.sandbox.components.tenant import Client, Tenant
from meganode.sandbox.dumps import reading
from meganode.sandbox.files import claim_directory, write_private
from meganode.sandbox.kubelets import requirements
from meganode.sandbox.kubelets.kubelets import DIRECTORY as KUBELETS_DIRECTORY
from meganode.sandbox.record import Recorder
from meganode.sandbox.report import thresholds
from meganode.sandbox.report.monitor import Monitor
from meganode.sandbox.report.page import render_page
from meganode.sandbox.report.report import Milestones, Outcome, Report, build_report
from meganode.sandbox.report.samples import Counts, Interval, Sample
from meganode.sandbox.report.traffic import with_traffic
from meganode.sandbox.settings import CELLS_DIRECTORY, Settings, resumed
from meganode.sandbox.supervisor import addresses

_POLL_INTERVAL_S = 0.1
_UNFINISHED_POLL_INTERVAL_S = 0.5
# A fleet that comes back to a large cluster reads all of it before it counts one node as ready.
_NODES_STALL_MIN_S = 120
_LAST_STATS_TIMEOUT_S = 3
_OUTPUTS = ("kubeconfig", "report.json", "report.html")


class Stalled(MeganodeError):
    """Some pods do not run, and are getting no closer."""


class _Phase(enum.Enum):
    STARTING = enum.auto()
    STARTED = enum.auto()  # the nodes are ready and the manifests are applied
    SETTLED = enum.auto()  # every pod has been running, at least once


class Sandbox:
    """Entering claims the directory; `start` brings the cluster up; leaving stops it and reports.

    `on_sample` is called about once a second, and `on_notice` with news for the user, from another thread.
    """

    def __init__(self, settings: Settings, tenant: Tenant | None = None) -> None:
        """With a `tenant`, it keeps its objects there, and starts no store."""
        self.settings = settings = resumed(settings)
        self._tenant = tenant
        self.on_notice: Callable[[str], None] = lambda _: None
        self.on_sample: Callable[[Interval], None] = lambda _: None
        self._thresholds = _parse_thresholds(settings)
        inputs = reading.read_inputs(
            settings.manifests,
            multiply=settings.multiply,
            has_kubelets=settings.kubelets > 0,
            has_cells=settings.cells > 0,
        )
        self._manifests, self._dump = inputs.manifests, None
        if inputs.dumped:
            from meganode.sandbox.dumps import start

            self._dump, settings = start.prepare(inputs, settings)
            self.settings = settings
        self._phase = _Phase.STARTING
        self._fleet_fell_behind = False
        self._all_ran_at = 0.0
        self.report: Report | None = None
        _check_fleet_options(settings)
        self._passed_over: list[str] = []
        if any("kwok.x-k8s.io/" in manifest.api_version for manifest in self._manifests):
            from meganode.fleet.kwok.files import for_cluster

            self._manifests, self._passed_over = for_cluster(self._manifests)
        if not settings.runs_daemon_sets:
            workloads.refuse_daemon_sets(self._manifests)
        if settings.kubelets:
            requirements.require_all()
        self._require_room()
        if settings.store_url is not None:
            addresses.first_reachable(settings.store_url)

    def __enter__(self) -> Self:
        settings = self.settings
        with ExitStack() as stack:
            self.directory = self._claim(stack)
            for program in kubernetes_programs(settings, applies_manifests=bool(self._manifests)):
                binaries.locate(program, settings.kube_binaries)
            for program, flags in settings.kube_flags.items():
                kube_flags.check(binaries.locate(program, settings.kube_binaries), program, flags)
            control.clear(self.directory)
            stack.callback(control.clear, self.directory)
            self.kubeconfig = self.directory / "kubeconfig"
            for left_over in _OUTPUTS:
                (self.directory / left_over).unlink(missing_ok=True)
            self._recorder = Recorder(self.directory, settings.record)
            self.plane = stack.enter_context(self._make_plane())
            self.components = self._make_components()
            self.monitor = self._make_monitor()
            self._milestones = Milestones(self.monitor.started_at)
            stack.enter_context(self.monitor)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._stack:
            try:
                if self.report is None and not isinstance(error, Exception):
                    self._wait_for_last_counts()
            finally:
                self.finish(error)

    @property
    def settled(self) -> bool:
        return self._phase is _Phase.SETTLED

    @property
    def fleet_started_at(self) -> float | None:
        return self._milestones.fleet_started_at

    @property
    def running(self) -> control.Running:
        settings = self.settings
        return control.Running(
            pid=os.getpid(),
            process_started_s=control.started_s(psutil.Process()),
            stores=self.components.stores,
            direct=settings.direct,
            has_api_server=settings.has_api_server,
            kube_binaries=str(settings.kube_binaries.absolute()) if settings.kube_binaries else None,
            seed=settings.fleet["seed"],
            node_bytes=memory.node_bytes(settings),
            cell=settings.cell.name if settings.cell else None,
            store_credentials=self._tenant.credentials(Client.DIRECT) if self._tenant else None,
        )

    @property
    def kubectl(self) -> list[str]:
        cache = self.directory / "kubectl-cache"
        return [str(self.plane.program("kubectl")), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={cache}"]

    def start(self) -> None:
        """Returns once every node is ready and the manifests are applied."""
        self.start_control_plane()
        self.start_fleet()

    def start_control_plane(self) -> None:
        for notice in self.settings.notices:
            self.on_notice(notice)
        components = list(self.components.control_plane())
        if self._dump or self.settings.kubelets:
            first = [component.name for component in components].index(API_SERVER) + 1
            self.plane.processes.run(*components[:first])
            del components[:first]
            self._load_dump()
        self.plane.processes.run(*components)
        if surplus := range(self.settings.kubelets, self.settings.kubelets_stored):
            for number in surplus:
                self.plane.delete(f"/api/v1/nodes/{self.components.real_addresses.node_name(number)}")
            self._recorder.note_surplus_kubelets_deleted()

    def start_fleet(self) -> None:
        self._milestones.fleet_started_at = time.time()
        self.plane.processes.run(self.components.fleet(self.monitor.stats_fd))
        self._wait_for_nodes()
        if self.components.kubelets:
            self.components.kubelets.wait_until_ready()
            self._milestones.kubelets_ready_at = time.time()
        self._open_to_users()

    def _open_to_users(self) -> None:
        control.announce(self.directory, self.running)
        if self.settings.has_api_server:
            write_private(self.kubeconfig, self.plane.kubeconfig.read_bytes())
        if self._passed_over:
            self.on_notice(f"of KWOK's kinds only Stage is applied, and not {', '.join(self._passed_over)}")
        if self._manifests:
            workloads.apply([*self.kubectl, f"--kubeconfig={self.plane.own_kubeconfig}"], self._manifests)
        self._phase = _Phase.STARTED

    def wait_for_pods(self, *, for_ever: bool = False) -> None:
        """Returns once every pod runs. Unless `for_ever`, raises if they stop making progress."""
        stall = _Stall(float("inf") if for_ever else self.settings.stall_timeout_s)
        while (reason := self._unfinished()) is not None:
            if stall.is_over(_pod_progress(self._fleet, self.monitor.history.latest)):
                if self.settings.has_api_server:
                    with suppress(ConnectionError):
                        reason = self._explain_pending() or reason
                raise Stalled(f"no pod made progress for {stall.timeout_s:g} s: {reason}")
            self.plane.processes.sleep(
                _UNFINISHED_POLL_INTERVAL_S if self._workload_runs else _POLL_INTERVAL_S
            )
        self._all_ran_at = time.time()
        if not self.settled:
            self._phase, self._milestones.settled_at = _Phase.SETTLED, self._all_ran_at

    def stay_up(self) -> None:
        """Never returns, but raises if a child ends."""
        self.wait_for_pods(for_ever=True)
        self._all_ran_at = 0.0  # The user may add pods at once, so the last report must look again.
        self._write_report("running")
        while True:
            self.plane.processes.sleep(3600)

    def finish(self, error: BaseException | None = None) -> Report:
        """Ends the measuring, once, and writes the final report."""
        if self.report is None:
            self.monitor.stop()
            if isinstance(error, Exception):
                self.report = self._write_report("failed", str(error))
            else:
                self.report = self._write_report("completed" if self._every_pod_runs() else "stopped")
        return self.report

    def _require_room(self) -> None:
        memory.require_room(self.settings, memory.available_bytes())

    def _make_plane(self) -> ControlPlane:
        settings = self.settings
        return ControlPlane(
            self.directory,
            store_url=self._tenant.url if self._tenant else settings.store_url,
            kube_binaries=settings.kube_binaries,
            has_front_door=settings.has_front_door,
            has_proxy=settings.has_proxy,
        )

    def _make_components(self) -> Components:
        return Components(self.settings, self.plane, self._tenant)

    def _make_monitor(self) -> Monitor:
        count_real = self.components.kubelets.count if self.components.kubelets else Counts
        return Monitor(self.plane.processes, self._sampled, count_real, self.settings.nodes)

    def _explain_pending(self) -> str | None:
        return workloads.explain_pending(self.plane.get)

    def _add_cells(self, report: Report) -> None:
        pass

    def _load_dump(self) -> None:
        if self._dump is None:
            reading.refuse_kubelets_after_dump(self.plane.get_at_api_server(reading.RECORD_PATH))
            return
        from meganode.sandbox.dumps import start

        dump, self._dump = self._dump, None  # It may take gigabytes.
        self.on_notice(start.load(dump, self._manifests, self.plane, self.components.stores, self.settings))

    def _wait_for_last_counts(self) -> None:
        """The fleet's last line can be older than the last change to a pod."""
        asked_at = time.time()
        if self._phase is not _Phase.STARTING and not self._all_ran_just_now:
            while self._fleet.time < asked_at and time.time() < asked_at + _LAST_STATS_TIMEOUT_S:
                time.sleep(_POLL_INTERVAL_S)

    @property
    def _all_ran_just_now(self) -> bool:
        return time.time() - self._all_ran_at < _POLL_INTERVAL_S

    def _every_pod_runs(self) -> bool:
        """As the cluster is now. Pods may have come, or stopped running, since it first settled."""
        return self._all_ran_just_now or (
            self._phase is not _Phase.STARTING
            and not (self._unfinished_by_fleet() or self._unfinished_by_controllers())
        )

    def _write_report(self, outcome: Outcome, error: str | None = None) -> Report:
        report = build_report(
            self.settings,
            self.directory,
            self.monitor.history,
            self.monitor.fleet,
            self._milestones,
            now=time.time(),
            fleet_fell_behind=self._fleet_fell_behind,
            outcome=outcome,
            error=error,
        )
        self._add_cells(report)
        if self.settings.has_api_server:
            socket_path, has_front_door = self.components.clients_socket, self.settings.has_front_door
            report = with_traffic(report, self.plane, socket_path, has_front_door=has_front_door)
        report = thresholds.judged(report, self._thresholds)
        write_private(self.directory / "report.html", render_page(report))
        write_private(self.directory / "report.json", msgspec.json.format(msgspec.json.encode(report)))
        return report

    def _claim(self, stack: ExitStack) -> Path:
        if self.settings.directory is not None:
            directory = self.settings.directory.absolute()
            _refuse_to_overwrite(directory, has_cells=self.settings.cells > 0)
        else:
            directory = Path(tempfile.mkdtemp(prefix="meganode-"))
            stack.callback(_keep_only_reports, directory)
        stack.enter_context(claim_directory(directory))
        return directory

    def _sampled(self, interval: Interval) -> None:
        if (fleet := self.monitor.fleet) is not None:
            self._fleet_fell_behind |= fleet.behind
            pods = fleet.pods_pending + fleet.pods_bound
            self._recorder.note(fleet.nodes_registered, pods, complete=self.settled)
        processes = self.plane.processes
        for name in interval.start.components.keys() - interval.end.components.keys():
            if (child := processes.children.get(name)) and processes.can_spare(child):
                self.on_notice(f"{name} has ended, and the cluster goes on without it. See {child.log}")
        if fleet is not None and self._phase is not _Phase.STARTING:
            answers = {
                control.REPORT: lambda: msgspec.json.encode(self._write_report("running")),
                control.UNFINISHED: lambda: (
                    self._unfinished_by_controllers() or self._unfinished_by_fleet() or ""
                ).encode(),
            }
            control.answer(self.directory, fleet.time, answers)
        self.on_sample(interval)

    def _wait_for_nodes(self) -> None:
        stall = _Stall(max(self.settings.stall_timeout_s, _NODES_STALL_MIN_S))
        while (fleet := self.monitor.fleet) is None or fleet.nodes_ready_at is None:
            if stall.is_over(fleet and (fleet.nodes_registered, fleet.nodes_ready)):
                raise self.plane.processes.children[FLEET].failure(
                    f"readied no node for {stall.timeout_s:g} s"
                )
            self.plane.processes.sleep(_POLL_INTERVAL_S)

    @property
    def _fleet(self) -> FleetStats:
        if self.monitor.fleet is None:
            raise RuntimeError("the cluster has not been started")
        return self.monitor.fleet

    @property
    def _workload_runs(self) -> bool:
        return not self.settings.pods or self._fleet.pods_all_running_at is not None

    def _unfinished(self) -> str | None:
        """Why not every pod runs yet, or None if they all do."""
        if reason := self._unfinished_by_fleet() or self._unfinished_by_controllers():
            return reason
        # The user has added pods, or may have, and the fleet's last line can be older than they are.
        asked_at = time.time()
        while (
            self.settings.manifests or self.settled or not self.settings.pods
        ) and self._fleet.time < asked_at:
            self.plane.processes.sleep(_POLL_INTERVAL_S)
        return self._unfinished_by_fleet()

    def _unfinished_by_controllers(self) -> str | None:
        try:
            return workloads.find_unfinished(self.plane.get) if self.settings.has_api_server else None
        except ConnectionError as error:
            return str(error)

    def _unfinished_by_fleet(self) -> str | None:
        fleet = self._fleet
        starting = fleet.pods_bound - fleet.pods_running - fleet.pods_succeeded - fleet.pods_failed
        if self._workload_runs and not fleet.pods_pending and starting <= 0:
            return None
        return f"{fleet.pods_running:,} are running and {fleet.pods_pending + starting:,} are pending"


class _Stall:
    """Tells when a value has stayed the same for too long."""

    def __init__(self, timeout_s: float, clock: Clock = REAL_CLOCK) -> None:
        self.timeout_s, self._clock = timeout_s, clock
        self._progress: object = None
        self._changed = clock.monotonic()

    def is_over(self, progress: object) -> bool:
        if progress != self._progress:
            self._progress, self._changed = progress, self._clock.monotonic()
        return self._clock.monotonic() - self._changed > self.timeout_s


def _check_fleet_options(settings: Settings) -> None:
    """Reading them takes the fleet's own modules, which are slow to import, so the defaults are trusted."""
    if settings.fleet != complete({}, in_up=True):
        from meganode.fleet import builtin
        from meganode.fleet.configure import configure
        from meganode.fleet.settings import Settings as FleetSettings

        configure(FleetSettings(builtin.nodes("node", 0)), settings.fleet)


def _parse_thresholds(settings: Settings) -> list[thresholds.Threshold]:
    """Refuses those that this cluster could never have data for."""
    parsed = thresholds.parse_all(settings.thresholds)
    for threshold in parsed:
        if threshold.is_about_clients and not settings.has_api_server:
            raise MeganodeError(f"the threshold {threshold.text!r} needs an API; add --api-server")
        if threshold.path[0] in ("kubernetes_clients", "simulator_requests") and not settings.has_front_door:
            raise MeganodeError(f"the threshold {threshold.text!r} needs --gateway or --direct --api-server")
    return parsed


def _pod_progress(fleet: FleetStats, sample: Sample) -> tuple[int, ...]:
    return fleet.pods_created, sample.pods_bound, sample.pods_running, sample.pods_finished


def _refuse_to_overwrite(directory: Path, *, has_cells: bool) -> None:
    """A directory that a cluster has used has a lock. In any other, files with our names are the user's."""
    if not os.path.lexists(directory / "lock"):
        ours = (*_OUTPUTS, "cluster.json", "keys", control.DIRECTORY, KUBELETS_DIRECTORY, *STORES)
        for name in (*ours, CELLS_DIRECTORY) if has_cells else ours:
            if os.path.lexists(directory / name):
                raise MeganodeError(f"a cluster would overwrite {directory / name}; choose another directory")


def _keep_only_reports(directory: Path) -> None:
    for entry in directory.iterdir():
        if entry.name == CELLS_DIRECTORY:
            for cell in entry.iterdir():
                _keep_only_reports(cell)
        elif entry.is_dir() and entry.name != "logs":
            shutil.rmtree(entry)
        elif entry.is_file() and entry.stem != "report":
            entry.unlink()
    if not any(directory.iterdir()):
        directory.rmdir()
