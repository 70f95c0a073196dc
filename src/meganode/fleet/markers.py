"""The labels and annotations that steer KWOK's general and chaos Stages. They work with no Stage given.

Each is named for its Stage, as in `pod-ready.stage.kwok.x-k8s.io/delay`. A bad one raises MeganodeError.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from meganode.durations import parse_duration_s
from meganode.errors import MeganodeError
from meganode.fleet.timing import DurationRange, annotated

SUFFIX = ".stage.kwok.x-k8s.io"
START_STAGES = ("pod-create", "pod-ready")
INIT_STAGES = ("pod-init-container-running", "pod-init-container-completed")
CONTAINER_FAILED = "pod-container-running-failed"
INIT_CONTAINER_FAILED = "pod-init-container-running-failed"
NODE_NOT_READY = "node-not-ready"

_DEFAULT_DELAY = "1s"
_DEFAULTS = {
    CONTAINER_FAILED: ("containerFailed", "container failed"),
    INIT_CONTAINER_FAILED: ("initContainerError", "initContainer reported errors"),
    NODE_NOT_READY: ("nodeFailed", "node failed"),
}


class Delay(NamedTuple):
    """Its bounds, each a duration or a time. The upper one wins."""

    low: str
    high: str

    def after(self, since: float) -> DurationRange:
        """How long a wait is that began then."""
        low_s, high_s = (max(0.0, parse_delay_s(text, since) or 0.0) for text in self)
        return DurationRange(min(low_s, high_s), high_s)


class Failure(NamedTuple):
    """What a chaos label asks for."""

    stage: str
    delay: Delay
    reason: str
    message: str
    # Of a pod: the one container that fails, if not all, and how.
    container: str
    exit_code: int
    # Of a node: a condition that becomes true, such as DiskPressure.
    condition: str


def parse_delay_s(text: str, since: float) -> float | None:
    """KWOK takes a duration, or a time in RFC 3339's format to wait for. None for other text."""
    if (seconds := parse_duration_s(text.lstrip("+-"))) is not None:
        return 0.0 if text.startswith("-") else seconds
    if re.fullmatch(r"\d{4}-.*T.*(Z|[+-]\d\d:\d\d)", text):
        with suppress(ValueError):
            return datetime.fromisoformat(text).timestamp() - since
    return None


def delay_of(given: Mapping[str, str], stage: str) -> Delay | None:
    """None if neither `delay` nor `jitter-delay` is given."""
    low = annotated(given, _checked_delay, f"{stage}{SUFFIX}/delay")
    high = annotated(given, _checked_delay, f"{stage}{SUFFIX}/jitter-delay")
    if not high:
        return None if low is None else Delay(low, low)
    return Delay(_DEFAULT_DELAY if low is None else low, high)


def deletion_delay(given: Mapping[str, str], grace_s: int) -> Delay | None:
    """Its upper bound is always the end of the grace period."""
    low = annotated(given, _checked_delay, f"pod-delete{SUFFIX}/delay")
    return None if low is None else Delay(low, f"{grace_s}s")


def failure_of(labels: Mapping[str, str], given: Mapping[str, str], stage: str) -> Failure | None:
    prefix = stage + SUFFIX
    if labels.get(prefix) != "true":
        return None
    reason, message = _DEFAULTS[stage]
    exit_code = annotated(given, _parse_exit_code, f"{prefix}/exit-code")
    return Failure(
        stage,
        delay_of(given, stage) or Delay(_DEFAULT_DELAY, _DEFAULT_DELAY),
        given.get(f"{prefix}/reason") or reason,
        given.get(f"{prefix}/message") or message,
        given.get(f"{prefix}/container-name", ""),
        1 if exit_code is None else exit_code,
        given.get(f"{prefix}/type", ""),
    )


def _checked_delay(text: str) -> str:
    """An empty one, as a chart renders a value that is not set, is no delay."""
    if text and parse_delay_s(text, 0) is None:
        raise MeganodeError(f"{text!r} is not a duration such as 30s, or a time such as 2030-01-31T12:00:00Z")
    return text


def _parse_exit_code(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise MeganodeError(f"{text!r} is not an exit code")
    return int(text)
