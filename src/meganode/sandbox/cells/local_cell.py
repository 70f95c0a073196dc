"""One cell of `up --cells`: a sandbox that runs on a thread, and can be stopped, frozen and started again."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from meganode.sandbox import control
from meganode.sandbox.cells import requests
from meganode.sandbox.cells.requests import State
from meganode.sandbox.cluster_components import FLEET
from meganode.sandbox.components.tenant import Tenant
from meganode.sandbox.sandbox import Sandbox
from meganode.sandbox.settings import Settings
from meganode.sandbox.supervisor.processes import Child, ChildFailed

# A leader that finds its Lease expired exits, for its supervisor to start it again.
_DEPOSED_WITHIN_S = 60


class _Stop(BaseException):
    """Ends a cell's sandbox as Ctrl-C ends another."""


class LocalCell:
    """`step` makes every change of `state`. One thread calls it, and it never waits."""

    def __init__(
        self,
        settings: Settings,
        tenant: Tenant,
        parent: Path,
        join: Callable[[Sandbox], None],
        notify: Callable[[str], None],
    ) -> None:
        """`join` is called on the cell's thread whenever it has started, to tell the parent of it."""
        assert settings.cell
        self.settings, self.name, self.tenant = settings, settings.cell.name, tenant
        self._parent, self._join, self._notify = parent, join, notify
        self.state = State.STOPPED
        self.error: Exception | None = None
        # That of its last start, from when it has been entered.
        self.sandbox: Sandbox | None = None
        self._running: control.Running | None = None
        self._thread: threading.Thread | None = None
        self._is_up = self._should_stop = False
        self._request, self._is_served = requests.Request("", State.RUNNING), False
        self._published: requests.Status | None = None
        self._thawed_at, self._relaunched = -float("inf"), set[str]()

    @property
    def is_live(self) -> bool:
        """Whether its counts are current. A user may also have frozen it by its process IDs."""
        if self.state not in (State.STARTING, State.RUNNING):
            return False
        with suppress(psutil.Error, KeyError):
            return psutil.Process(self._children[FLEET].pid).status() != psutil.STATUS_STOPPED
        return True

    def step(self) -> None:
        self._follow_thread()
        if (request := requests.read_request(self._parent, self.name)) and request != self._request:
            self._request, self._is_served = request, False
        if not self._is_served:
            self._is_served = self._serve(self._request.state)
        pids = {name: child.pid for name, child in self._children.items() if child.running}
        served = self._request.id if self._is_served else ""
        error = str(self.error) if self.state is State.FAILED else None
        if (status := requests.Status(self.state, served, error, self._running, pids)) != self._published:
            requests.write_status(self._parent, self.name, status)
            self._published = status

    def begin_stop(self) -> None:
        self._should_stop = True
        if self.sandbox:
            self.sandbox.plane.processes.interrupt(_Stop())
        if self.state is State.FROZEN:  # It must not act again on its way down.
            self.kill()

    def wait_until_stopped(self) -> None:
        if self._thread:
            self._thread.join()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _follow_thread(self) -> None:
        if self._thread and not self._thread.is_alive():
            self._thread, was = None, self.state
            self.state = State.STOPPED if self._should_stop else State.FAILED
            if self.state is State.FAILED and self._running:
                what = "could not start" if was is State.STARTING else "has failed"
                self._notify(f"{self.name} {what}, and the others go on: {self.error}")
        elif self.state is State.STARTING and self._is_up and self.sandbox:
            self.state, self._running = State.RUNNING, self.sandbox.running

    def _serve(self, wanted: State) -> bool:
        """False if the request must wait for a start or a stop that is under way."""
        match wanted, self.state:
            case (State.RUNNING, State.STOPPING) | (State.FROZEN, State.STARTING):
                return False
            case State.RUNNING, State.STOPPED | State.FAILED:
                self.state, self.sandbox, self.error = State.STARTING, None, None
                self._is_up = self._should_stop = False
                self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
                self._thread.start()
            case State.RUNNING, State.FROZEN:
                self._thawed_at, self._relaunched = time.monotonic(), set()
                self._signal(signal.SIGCONT)
                self.state = State.RUNNING
            case State.FROZEN, State.RUNNING:
                self._signal(signal.SIGSTOP)
                self.state = State.FROZEN
            case State.STOPPED, State.STARTING | State.RUNNING | State.FROZEN:
                self.begin_stop()
                self.state = State.STOPPING
            case State.STOPPED, State.FAILED:
                self.state = State.STOPPED
        return True

    def _run(self) -> None:
        try:
            with suppress(_Stop), Sandbox(self.settings, self.tenant) as sandbox:
                sandbox.on_notice = lambda text: self._notify(f"{self.name}: {text}")
                self.sandbox = sandbox
                if self._should_stop:
                    return
                sandbox.start()
                self._join(sandbox)
                self._is_up = True
                self._stay_up(sandbox)
        except Exception as error:
            self.error = error

    def _stay_up(self, sandbox: Sandbox) -> None:
        while True:
            try:
                sandbox.stay_up()
            except ChildFailed:
                exited = {name for name, child in self._children.items() if (child.exit_status or 0) > 0}
                is_after_thaw = time.monotonic() - self._thawed_at < _DEPOSED_WITHIN_S
                if not (is_after_thaw and exited) or exited & self._relaunched:
                    raise
                self._relaunched |= exited
                for name in exited:
                    sandbox.plane.processes.relaunch(name)

    @property
    def _children(self) -> dict[str, Child]:
        return dict(sandbox.plane.processes.children) if (sandbox := self.sandbox) else {}

    def _signal(self, number: signal.Signals) -> None:
        """To every program, and to what they have started, such as a real node's containers."""
        for child in self._children.values():
            with suppress(psutil.Error):
                if child.running:
                    head = psutil.Process(child.pid)
                    for process in (head, *head.children(recursive=True)):
                        with suppress(psutil.Error):
                            process.send_signal(number)
