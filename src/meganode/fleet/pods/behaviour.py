"""What a pod's simulated containers do, as its annotations and the fleet's options say.

An annotation such as `fleet.meganode/exit-code` is for the regular containers. With a container's name after
a dot, as in `fleet.meganode/exit-code.app`, it is for that one alone, which may be of any kind.
"""

import enum
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from meganode.errors import MeganodeError
from meganode.fleet import annotations, markers
from meganode.fleet.timing import Timing, annotated, parse_range, parse_rate, parse_time
from meganode.kube.types import objects_pb2 as pb

EXIT_KILLED = 137
EXIT_TERMINATED = 143

_KNOWN = {name for name in vars(annotations).values() if isinstance(name, str)}
_log = logging.getLogger("meganode.fleet")


class Role(enum.Enum):
    INIT = enum.auto()
    SIDECAR = enum.auto()
    REGULAR = enum.auto()
    EPHEMERAL = enum.auto()


class Exit(NamedTuple):
    code: int
    reason: str = ""  # by default, Completed or Error


def _parse_code(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,3}", text) and int(text) <= 255:
        return int(text)
    raise MeganodeError(f"{text!r} is not an exit code from 0 to 255")


def _parse_codes(text: str) -> list[int]:
    return [_parse_code(each.strip()) for each in text.split(",")]


def _parse_reason(text: str) -> str:
    if re.fullmatch(r"[A-Za-z][A-Za-z0-9]{0,62}", text):
        return text
    raise MeganodeError(f"{text!r} is not a reason of one word, such as OOMKilled")


def _parse_truth(text: str) -> bool:
    if text in ("true", "false"):
        return text == "true"
    raise MeganodeError(f"{text!r} is neither 'true' nor 'false'")


_PARSERS: dict[str, Callable[[str], object]] = {
    annotations.START_DELAY: parse_range,
    annotations.RUN_TIME: parse_time,
    annotations.FAILURE_RATE: parse_rate,
    annotations.EXIT_CODE: _parse_codes,
    annotations.EXIT_REASON: _parse_reason,
    annotations.READY: _parse_truth,
    annotations.STOP_DELAY: parse_time,
    annotations.STOP_EXIT_CODE: _parse_code,
}


@lru_cache(1024)
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


class Behaviour:
    """Raises MeganodeError, at once or when asked, for an annotation that cannot be read.

    A wait is asked for with the second `since` in which it began, as KWOK's annotations may say when it ends.
    """

    def __init__(self, key: str, metadata: pb.ObjectMeta, timing: Timing) -> None:
        self._key, self._timing = key, timing
        self._is_job = any(owner.kind == "Job" for owner in metadata.ownerReferences)
        given = metadata.annotations
        self._shared = {name: given[name] for name in given}
        self._own: dict[str, dict[str, str]] = {}
        self._has_markers = any(markers.SUFFIX in name for name in (*self._shared, *metadata.labels))
        # What KWOK's chaos labels ask for.
        self.failure: markers.Failure | None = None
        if self._has_markers:
            stages = markers.INIT_CONTAINER_FAILED, markers.CONTAINER_FAILED
            failures = [markers.failure_of(metadata.labels, self._shared, stage) for stage in stages]
            self.failure = failures[0] or failures[1]
        for name, text in self._shared.items():
            if not name.startswith(annotations.PREFIX):
                continue
            setting, _, container = name.removeprefix(annotations.PREFIX).partition(".")
            setting = annotations.PREFIX + setting
            if setting not in _KNOWN:
                _warn_once(f"a pod has the annotation {name}, which means nothing to the fleet")
            if setting not in _PARSERS:
                continue
            annotated(self._shared, _PARSERS[setting], name)
            if container and setting == annotations.START_DELAY:
                raise MeganodeError(f"annotation {name}: a start delay is the whole pod's, not a container's")
            if container:
                self._own.setdefault(container, {})[setting] = text

    @property
    def starts_plainly(self) -> bool:
        """Whether the status with which the pod starts is that of a pod with no annotations."""
        if self._fails_to_start or (self._has_markers and self._marked_s(markers.INIT_STAGES, 0) is not None):
            return False
        return not self._own and annotations.READY not in self._shared

    @property
    def _fails_to_start(self) -> bool:
        return self.failure is not None and self.failure.stage == markers.INIT_CONTAINER_FAILED

    def check_names(self, spec: pb.PodSpec) -> None:
        """It only warns, since an ephemeral container of that name may yet be added."""
        if self._own:
            ephemeral = [each.ephemeralContainerCommon.name for each in spec.ephemeralContainers]
            names = [each.name for each in (*spec.initContainers, *spec.containers)]
            for name in self._own.keys() - {*names, *ephemeral}:
                _warn_once(f"a pod has an annotation for the container {name!r}, but no such container")

    def start_delay_s(self, since: int) -> float:
        if self._fails_to_start:
            return math.inf
        stages = () if annotations.START_DELAY in self._shared else markers.START_STAGES
        marked_s = self._marked_s(stages, since)
        return self._timing.start_delay_s(self._key, self._shared) if marked_s is None else marked_s

    def failure_delay_s(self, failure: markers.Failure, since: int) -> float:
        return self._timing.within(failure.delay.after(since), failure.stage, self._key, 0)

    def deletion_delay_s(self, grace_s: int, since: int) -> float:
        """How long the node takes to notice a deletion."""
        delay = markers.deletion_delay(self._shared, grace_s) if self._has_markers else None
        return self._timing.within(delay.after(since), "delete", self._key, 0) if delay else 0.0

    def run_time_s(self, name: str, role: Role, attempt: int, since: int) -> float:
        """Infinite for a container that runs until it is stopped."""
        key, given = self._of(name, role)
        if self._has_markers and annotations.RUN_TIME not in given:
            if self.failure and role is Role.REGULAR:
                return math.inf
            stages = {Role.INIT: markers.INIT_STAGES, Role.REGULAR: ("pod-complete",) * self._is_job}
            if (marked_s := self._marked_s(stages.get(role, ()), since, attempt)) is not None:
                return marked_s
        ends = annotations.EXIT_CODE in given or annotations.EXIT_REASON in given
        found = self._timing.run_time_s(key, given, attempt, ends or (self._is_job and role is Role.REGULAR))
        if found is None:
            return 0.0 if role is Role.INIT else math.inf
        return found

    def exit(self, name: str, role: Role, attempt: int) -> Exit:
        """How a container ends when its run time is up."""
        key, given = self._of(name, role)
        codes = annotated(given, _parse_codes, annotations.EXIT_CODE)
        reason = given.get(annotations.EXIT_REASON, "")
        if annotations.FAILURE_RATE in given or not (codes or reason):
            has_rate = role is Role.REGULAR or annotations.FAILURE_RATE in given
            if not (has_rate and self._timing.fails(key, given, attempt)):
                return Exit(0)
        codes = codes or [{"OOMKilled": EXIT_KILLED, "Completed": 0}.get(reason, 1)]
        code = codes[min(attempt, len(codes) - 1)]
        return Exit(code, reason if code else "")

    def is_ready(self, name: str, role: Role) -> bool:
        return self._of(name, role)[1].get(annotations.READY) != "false"

    def stop_delay_s(self, name: str, role: Role) -> float:
        """From SIGTERM until the container exits."""
        return self._timing.stop_delay_s(*self._of(name, role))

    def stop_exit(self, name: str, role: Role) -> Exit:
        code = annotated(self._of(name, role)[1], _parse_code, annotations.STOP_EXIT_CODE)
        if code is None:
            return Exit(0 if role is Role.SIDECAR else EXIT_TERMINATED)
        return Exit(code)

    def _marked_s(self, stages: Iterable[str], since: int, attempt: int = 0) -> float | None:
        """The delays of these Stages of KWOK's together, if an annotation gives any."""
        drawn: list[float] = []
        for stage in stages if self._has_markers else ():
            if delay := markers.delay_of(self._shared, stage):
                drawn.append(self._timing.within(delay.after(since + sum(drawn)), stage, self._key, attempt))
        return sum(drawn) if drawn else None

    def _of(self, name: str, role: Role) -> tuple[str, Mapping[str, str]]:
        """What seeds a container's draws, and its annotations. Those with none of their own end together."""
        shared = self._shared if role is Role.REGULAR else {}
        if name in self._own:
            return f"{self._key}/{name}", shared | self._own[name]
        return self._key, shared
