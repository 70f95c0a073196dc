"""Events about the objects in a parent."""

import socket

from meganode.cells import names
from meganode.kube.client.cluster import Cluster
from meganode.kube.controller.events import EventRecorder, event_template
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind, object_key
from meganode.runtime.clock import Clock

_BACKLOG_MAX = 10_000


class Events:
    def __init__(self, cluster: Cluster, clock: Clock) -> None:
        self._cluster, self._clock = cluster, clock
        self._recorders: dict[Kind, EventRecorder] = {}

    def record(self, kind: Kind, about: pb.ObjectMeta, reason: str, note: str, warning: bool = False) -> None:
        if kind not in self._recorders:
            self._recorders[kind] = EventRecorder(
                self._cluster, kind, backlog_max=_BACKLOG_MAX, clock=self._clock
            )
        event_type = "Warning" if warning else "Normal"
        template = event_template(names.CONTROLLER, socket.gethostname(), event_type, reason, "Propagate")
        self._recorders[kind].record(template, object_key(about.namespace, about.name), about.uid, note)
