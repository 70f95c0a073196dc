"""Starts components in order, as child processes that are watched while they run and never outlive us."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Self

from meganode.errors import MeganodeError
from meganode.sandbox.files import private_directory
from meganode.sandbox.supervisor.component import Component

Command = Sequence[str | Path]

# -P keeps a `meganode` directory where the user stands from being imported in our place.
MEGANODE: Command = (sys.executable, "-P", "-m", "meganode")

_PDEATHSIG = Path(__file__).with_name("pdeathsig.py")
# Generous, because a large store has a journal to replay and a large API server has caches to fill.
START_TIMEOUT_S = 600
_LOG_TAIL_LINES = 15
_LOG_TAIL_BYTES = 8192
_POLL_INTERVAL_MIN_S = 0.02
_POLL_INTERVAL_MAX_S = 0.2


class ChildFailed(MeganodeError):
    """A child ended or did not become ready. The message ends with its last log lines."""


class Child:
    def __init__(self, component: Component, log: Path, on_exit: Callable[[], None], umask: int) -> None:
        self.component = component
        self.name = name = component.name
        self.log = log
        self.has_been_ready = component.is_ready is None
        self.is_optional = component.is_optional
        self._ended = threading.Event()
        if log.exists():
            log.replace(log.with_suffix(".previous.log"))

        started: Future[subprocess.Popen[bytes]] = Future()

        # The store and etcd read these as flags, and the user's are meant for some other server.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("ETCD_")}

        # The parent-death signal follows the thread that forked, so that thread lasts as long as the child.
        def run() -> None:
            try:
                with log.open("ab") as output:
                    process = subprocess.Popen(
                        [sys.executable, "-I", "-S", _PDEATHSIG, str(os.getpid()), *component.command],
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        env={**inherited, **component.environment},
                        process_group=0,  # Ctrl-C reaches only us, and we stop the children in order.
                        umask=umask,
                        pass_fds=component.pass_fds,
                    )
            except OSError as error:
                started.set_exception(MeganodeError(f"cannot start {name}: {error}"))
                return
            started.set_result(process)
            # Not reaping yet keeps the group's id from being reused while we clear out the group.
            with suppress(ChildProcessError, ProcessLookupError):
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._ended.set()
            on_exit()

        threading.Thread(target=run, name=f"parent of {name}", daemon=True).start()
        self._process = started.result()
        self.pid = self._process.pid

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    @property
    def exit_status(self) -> int | None:
        """As `subprocess` gives it: negative for a signal, and None while running."""
        return self._process.returncode

    def stop(self, *, kill: bool = False) -> None:
        """Asks the child to end, and kills it if it is still there when its grace runs out."""
        try:
            if not kill:
                self._signal(signal.SIGTERM)
                self._ended.wait(self.component.grace_s)
        finally:
            self._signal(signal.SIGKILL)
            self._ended.wait()

    def failure(self, what_happened: str | None = None) -> ChildFailed:
        if what_happened is None:
            status = self.exit_status or 0
            what_happened = (
                f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            )
        lines = "".join(f"\n  {line}" for line in self.log_tail()) or " (empty)"
        return ChildFailed(f"{self.name} {what_happened}. The end of {self.log}:{lines}")

    def log_tail(self) -> list[str]:
        try:
            with self.log.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
                return log.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
        except OSError:
            return []

    def _signal(self, number: signal.Signals) -> None:
        if self.exit_status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Supervisor:
    """Named children, each with a log in one directory. They stop in the reverse of their starting order."""

    def __init__(self, log_directory: Path, umask: int = 0o077) -> None:
        self._umask = umask
        self._log_directory = private_directory(log_directory)
        self._some_exit = threading.Event()
        self._interruption: BaseException | None = None
        self.children: dict[str, Child] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_all()

    def start(
        self,
        name: str,
        command: Command,
        *,
        environment: Mapping[str, str] | None = None,
        grace_s: float = 5,
        pass_fds: Sequence[int] = (),
    ) -> Child:
        """For a program that needs no other, and has no test of readiness."""
        return self.launch(
            Component(name, command, environment=environment or {}, grace_s=grace_s, pass_fds=pass_fds)
        )

    def run(self, *components: Component) -> None:
        """Starts each in turn, once its needs are ready, and returns when all are ready."""
        later = {component.name for component in components}
        for component in components:
            if early := later.intersection(component.needs):
                raise ValueError(f"{component.name} is listed before {min(early)}, which it needs")
            later.discard(component.name)
        for component in components:
            self.launch(component)
        for component in components:
            self.wait_for(component.name)

    def launch(self, component: Component) -> Child:
        """Waits for its needs and starts it, but does not wait for it to be ready."""
        name = component.name
        if name in self.children:
            raise ValueError(f"{name} has already been started")
        for need in component.needs:
            if need in self.children:
                self.wait_for(need)
        component.prepare()

        def start() -> None:
            log = self._log_directory / f"{name}.log"
            self.children[name] = Child(component, log, self._some_exit.set, self._umask)

        component.in_namespace(start)
        return self.children[name]

    def wait_for(self, name: str) -> None:
        """Returns once the child has passed its own test of readiness."""
        child = self.children[name]
        if child.component.is_ready and not child.has_been_ready:
            self.wait_until_ready(name, child.component.is_ready, START_TIMEOUT_S)
            child.has_been_ready = True

    def stop(self, name: str, *, kill: bool = False) -> None:
        """Ends a child on purpose, so that its end is no failure and its name is free again."""
        self.children.pop(name).stop(kill=kill)

    def relaunch(self, name: str) -> None:
        """Starts a child again that has ended. It keeps its place in the order of stopping."""
        ended = self.children[name]

        def start() -> None:
            child = Child(ended.component, ended.log, self._some_exit.set, self._umask)
            child.has_been_ready, child.is_optional = ended.has_been_ready, ended.is_optional
            self.children[name] = child

        ended.component.in_namespace(start)

    def interrupt(self, error: BaseException) -> None:
        """From any thread: whoever waits here, now or later, raises `error`."""
        self._interruption = error
        self._some_exit.set()

    def stop_all(self) -> None:
        try:
            for name in reversed(list(self.children)):
                self.stop(name)
        finally:  # Reached with children left only when a second Ctrl-C says not to wait.
            for name in list(self.children):
                self.stop(name, kill=True)

    def can_spare(self, child: Child) -> bool:
        """Whether the cluster goes on without it."""
        replicas = filter(None, map(self.children.get, child.component.replicas))
        return child.has_been_ready and (child.is_optional or any(each.running for each in replicas))

    def check(self) -> None:
        """Raises for the earliest-started child that has ended, as the likeliest cause of the others' end."""
        if self._interruption:
            raise self._interruption
        for child in list(self.children.values()):
            if not (child.running or self.can_spare(child)):
                raise child.failure()

    def sleep(self, seconds: float) -> None:
        """Waits, but raises as soon as a child ends."""
        deadline = time.monotonic() + seconds
        while True:
            self._some_exit.clear()
            self.check()
            if (left_s := deadline - time.monotonic()) <= 0:
                return
            # Wake often: a signal sent to another thread is handled only once the main thread runs.
            self._some_exit.wait(min(left_s, _POLL_INTERVAL_MAX_S))

    def wait_until_ready(self, name: str, is_ready: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        pause_s = _POLL_INTERVAL_MIN_S
        while not is_ready():
            if time.monotonic() > deadline:
                raise self.children[name].failure(f"was not ready after {timeout_s:g} s")
            self.sleep(pause_s)
            pause_s = min(pause_s * 1.2, _POLL_INTERVAL_MAX_S)
