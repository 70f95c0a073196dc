"""How any process asks `up` to stop, freeze or start a cell, and learns the cell's state.

Each cell has two files in the parent's control directory: the last request, and the status that `up` writes.
"""

import enum
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec

from meganode.errors import MeganodeError
from meganode.sandbox import control

_POLL_INTERVAL_S = 0.05


class State(enum.StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    FROZEN = "frozen"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FAILED = "failed"  # one of its programs ended, and the others were stopped


class Request(msgspec.Struct, frozen=True):
    id: str
    state: State


class Status(msgspec.Struct, frozen=True):
    state: State
    # The last request that `up` has acted on.
    request_id: str
    error: str | None
    # As of its last start.
    running: control.Running | None
    pids: dict[str, int]


def read_request(directory: Path, cell: str) -> Request | None:
    try:
        return msgspec.json.decode(_path(directory, cell, "request").read_bytes(), type=Request)
    except FileNotFoundError:
        return None


def write_status(directory: Path, cell: str, status: Status) -> None:
    control.write(directory, _path(directory, cell, "status").name, status)


def read_status(directory: Path, cell: str) -> Status:
    try:
        return msgspec.json.decode(_path(directory, cell, "status").read_bytes(), type=Status)
    except FileNotFoundError:
        raise MeganodeError(f"the cluster in {directory} has ended") from None


def bring_to(directory: Path, cell: str, state: State, timeout_s: float, check: Callable[[], None]) -> None:
    """Returns once the cell is in that state. `check` raises if `up` has ended."""
    request, deadline = Request(str(uuid.uuid4()), state), time.monotonic() + timeout_s
    check()
    control.write(directory, _path(directory, cell, "request").name, request)
    while True:
        status = read_status(directory, cell)
        if status.request_id == request.id and status.state not in (State.STARTING, State.STOPPING):
            break
        if read_request(directory, cell) != request:
            check()
            raise MeganodeError(f"someone else has stopped, frozen or started {cell} meanwhile")
        if not time.monotonic() < deadline:
            raise MeganodeError(f"after {timeout_s:g} s, {cell} is {status.state} and not yet {state}")
        time.sleep(_POLL_INTERVAL_S)
        check()
    if status.state is not state:
        raise MeganodeError(f"{cell} is {status.state}, and cannot be {state}" + _cause(status))


def require_running(directory: Path, cell: str) -> None:
    if (status := read_status(directory, cell)).state is not State.RUNNING:
        raise MeganodeError(f"{cell} is {status.state}" + _cause(status))


def _cause(status: Status) -> str:
    return f": {status.error}" if status.error else ""


def _path(directory: Path, cell: str, suffix: str) -> Path:
    return directory / control.DIRECTORY / f"{cell}.{suffix}"
