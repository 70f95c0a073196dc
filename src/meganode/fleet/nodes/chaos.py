"""Nodes with KWOK's label `node-not-ready.stage.kwok.x-k8s.io`, which report that they are not ready."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from meganode.errors import MeganodeError
from meganode.fleet import markers, scan
from meganode.fleet.timing import Timing
from meganode.kube.client.cluster import Changes
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.types import objects_pb2 as pb
from meganode.runtime.clock import Clock, Timer

_LABEL = markers.NODE_NOT_READY + markers.SUFFIX


class NodeChaos:
    def __init__(self, timing: Timing, post_status: Callable[[str], None], clock: Clock) -> None:
        self._timing, self._post_status, self._clock = timing, post_status, clock
        # For each labelled node, the timer of its delay, or None once that has passed.
        self._timers: dict[str, Timer | None] = {}

    def observe(self, changes: Changes, ours: NDArray[np.bool_]) -> None:
        values = changes.values
        marked = scan.labelled(values, _LABEL)
        for at, name in enumerate(changes.keys if marked or self._timers else ()):
            value = values[at] if at in marked and ours[at] else None
            if value is None or (failure := _failure_of(metadata_of(value))) is None:
                if timer := self._timers.pop(name, None):
                    timer.cancel()
            elif name not in self._timers:
                has_failed = _shows(pb.Node.FromString(value), failure)
                bounds = failure.delay.after(self._clock.time())
                delay_s = self._timing.within(bounds, failure.stage, name, 0)
                self._timers[name] = None if has_failed else self._clock.call_later(delay_s, self._fail, name)

    def has_failed(self, name: str) -> bool:
        return name in self._timers and self._timers[name] is None

    def reported(self, stored: bytes, healthy: bytes, now: int) -> bytes | None:
        """What a node that has failed writes in place of `healthy`. None if that is stored already."""
        node = pb.Node.FromString(healthy)
        if (failure := _failure_of(node.metadata)) is None:
            return healthy
        if _shows(pb.Node.FromString(stored), failure):
            return None
        for condition in node.status.conditions:
            if status := _statuses(failure).get(condition.type):
                condition.status, condition.reason, condition.message = (
                    status,
                    failure.reason,
                    failure.message,
                )
                condition.lastTransitionTime.seconds = now
        return node.SerializeToString()

    def _fail(self, name: str) -> None:
        self._timers[name] = None
        self._post_status(name)


def _failure_of(metadata: pb.ObjectMeta) -> markers.Failure | None:
    try:
        return markers.failure_of(metadata.labels, metadata.annotations, markers.NODE_NOT_READY)
    except MeganodeError as error:
        # As with a pod, the status says what is wrong.
        given = {f"{_LABEL}/reason": "InvalidAnnotation", f"{_LABEL}/message": str(error)}
        return markers.failure_of(metadata.labels, given, markers.NODE_NOT_READY)


def _statuses(failure: markers.Failure) -> dict[str, str]:
    return {failure.condition: "True", "Ready": "False"}


def _shows(node: pb.Node, failure: markers.Failure) -> bool:
    wanted = _statuses(failure)
    shown = [each for each in node.status.conditions if each.type in wanted]
    return bool(shown) and all(
        (each.status, each.reason, each.message) == (wanted[each.type], failure.reason, failure.message)
        for each in shown
    )
