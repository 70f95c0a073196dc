"""How another process finds a running cluster in its directory, and asks it what only `up` knows.

A question is an empty file, and its answer another. `up` looks for them as it takes its sample each second.
"""

import os
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from meganode.errors import MeganodeError
from meganode.kube.client.store_credentials import StoreCredentials
from meganode.sandbox.files import private_directory, write_private

DIRECTORY = ".control"
REPORT, UNFINISHED = "report", "unfinished"
_RUNNING = "running.json"
_ANSWER = ".answer"
_DONE, _FAILED = b"+", b"-"  # an answer's first byte
_POLL_INTERVAL_S = 0.05
_ANSWER_TIMEOUT_S = 60
# How long an answer may wait for the fleet to count what happened before the question.
_FRESHNESS_TIMEOUT_S = 3


class Running(msgspec.Struct, frozen=True):
    pid: int
    # Since the machine's boot, which tells `up` from a later process with its ID.
    process_started_s: float
    stores: str
    direct: bool
    has_api_server: bool
    kube_binaries: str | None
    seed: int
    # About how much memory each further node takes.
    node_bytes: int
    # The names of a parent's cells, and that of a cluster that is one.
    cells: tuple[str, ...] = ()
    cell: str | None = None
    store_credentials: StoreCredentials | None = None

    @property
    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = abs(started_s(process) - self.process_started_s) < 2
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        return False


def started_s(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def clear(directory: Path) -> None:
    for entry in private_directory(directory / DIRECTORY).iterdir():
        entry.unlink(missing_ok=True)


def write(directory: Path, name: str, document: object) -> Path:
    """A file for this run alone."""
    return write_private(directory / DIRECTORY / name, msgspec.json.encode(document))


def announce(directory: Path, running: Running) -> None:
    write(directory, _RUNNING, running)


def find(directory: Path, timeout_s: float = 0) -> Running:
    deadline = time.monotonic() + timeout_s
    while True:
        with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            running = msgspec.json.decode((directory / DIRECTORY / _RUNNING).read_bytes(), type=Running)
            if running.is_alive and (not running.has_api_server or (directory / "kubeconfig").exists()):
                return running
        if not time.monotonic() < deadline:
            raise MeganodeError(f"no cluster is up in {directory}: it has ended, or has yet to start")
        time.sleep(_POLL_INTERVAL_S)


def ask(directory: Path, question: str, check_alive: Callable[[], None]) -> bytes:
    asked = directory / DIRECTORY / f"{uuid.uuid4()}.{question}"
    answer, deadline = asked.with_suffix(_ANSWER), time.monotonic() + _ANSWER_TIMEOUT_S
    check_alive()
    try:
        asked.touch()
        while not answer.exists():
            check_alive()
            if time.monotonic() > deadline:
                raise MeganodeError(f"the cluster in {directory} did not answer in {_ANSWER_TIMEOUT_S} s")
            time.sleep(_POLL_INTERVAL_S)
        given = answer.read_bytes()
        if given.startswith(_FAILED):
            raise MeganodeError(f"the cluster in {directory} could not answer: {given[1:].decode()}")
        return given[1:]
    finally:
        asked.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)


def answer(directory: Path, counted_at: float, answers: Mapping[str, Callable[[], bytes]]) -> None:
    """Answers the questions that were asked before `counted_at`, the Unix time of the fleet's last counts."""
    asked_by = max(counted_at, time.time() - _FRESHNESS_TIMEOUT_S)
    given: dict[str, bytes] = {}
    with os.scandir(directory / DIRECTORY) as entries:
        for path in [Path(entry.path) for entry in entries if not entry.name.startswith(".")]:
            with suppress(FileNotFoundError):  # Whoever asked has given up.
                if (question := path.suffix[1:]) in answers and path.stat().st_mtime < asked_by:
                    if question not in given:
                        given[question] = _outcome(answers[question])
                    path.unlink()
                    write_private(path.with_suffix(_ANSWER), given[question])


def _outcome(work: Callable[[], bytes]) -> bytes:
    try:
        return _DONE + work()
    except (OSError, MeganodeError) as error:
        return _FAILED + str(error).encode(errors="replace")
