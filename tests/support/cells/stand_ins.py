"""Small stand-ins for the stock programs that act on a cluster: kubelets and the garbage collector."""

import itertools

from meganode.kube.registry.pod import has_finished
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb

BAD_IMAGE = "example.com/never-starts:1"
START_S, STOP_S = 1, 2


def is_terminating(obj):
    return obj.metadata.HasField("deletionTimestamp")


def ready_since(pod):
    """The time since the epoch at which it became ready, or None."""
    ready = (one for one in pod.status.conditions if (one.type, one.status) == ("Ready", "True"))
    return next((one.lastTransitionTime.seconds for one in ready), None)


class StandIn:
    """A controller that looks at a key a moment after it is queued. It reads the server with no cache."""

    def __init__(self, server):
        self.server, self.clock, self.actor = server, server.clock, type(self).__name__
        self._due = set()
        server.observers.append(self.observe)

    def queue(self, key, delay_s=0.1):
        if (key, delay_s) not in self._due:
            self._due.add((key, delay_s))
            self.clock.call_later(delay_s, self._look, key, delay_s)

    def _look(self, key, delay_s):
        self._due.remove((key, delay_s))
        self.reconcile(key)


class Kubelets(StandIn):
    """A bound pod starts once its ConfigMaps and Secrets exist, unless it has BAD_IMAGE."""

    def __init__(self, server, prefix):
        super().__init__(server)
        self._addresses = (f"{prefix}::{n:x}" for n in itertools.count(1))

    def observe(self, write):
        if write.kind is kinds.PODS and write.new and write.new.spec.nodeName and write.actor != self.actor:
            self.queue((write.key, write.new.metadata.uid), STOP_S if is_terminating(write.new) else START_S)
        elif write.kind in (kinds.CONFIG_MAPS, kinds.SECRETS):
            for key, pod in self.server.all(kinds.PODS).items():
                if pod.spec.nodeName and pod.status.phase == "Pending":
                    self.queue((key, pod.metadata.uid), START_S)

    def reconcile(self, queued):
        key, uid = queued
        if (pod := self.server.get(kinds.PODS, key)) is None or pod.metadata.uid != uid:
            return
        if is_terminating(pod):
            if not has_finished(pod):
                self.finish(key, exit_code=143)
            self.server.delete(kinds.PODS, key, grace_s=0, actor=self.actor)
        elif pod.status.phase == "Pending":
            self.server.edit(kinds.PODS, key, self._start, status=True, actor=self.actor)

    def finish(self, key, exit_code=0):
        """Makes the pod's containers exit for good."""
        state = pb.ContainerState(terminated={"exitCode": exit_code})
        phase = "Failed" if exit_code else "Succeeded"
        self._set(key, phase, state)

    def crash(self, key):
        """Makes the pod's containers crash again and again, so that it is no longer ready."""
        self._set(key, "Running", pb.ContainerState(waiting={"reason": "CrashLoopBackOff"}))

    def _set(self, key, phase, state):
        self.server.edit(
            kinds.PODS, key, lambda pod: self._report(pod, phase, state), status=True, actor=self.actor
        )

    def _start(self, pod):
        if not pod.status.podIP:
            pod.status.podIP = next(self._addresses)
            pod.status.podIPs.add(ip=pod.status.podIP)
            pod.status.startTime.seconds = int(self.clock.time())
        if any(container.image == BAD_IMAGE for container in pod.spec.containers):
            self._report(pod, "Pending", pb.ContainerState(waiting={"reason": "ImagePullBackOff"}))
        elif any(
            self.server.get(kind, f"{pod.metadata.namespace}/{name}") is None for kind, name in _needs(pod)
        ):
            self._report(pod, "Pending", pb.ContainerState(waiting={"reason": "CreateContainerConfigError"}))
        else:
            self._report(pod, "Running", pb.ContainerState(running={}))

    def _report(self, pod, phase, state):
        status, ready = pod.status, state.HasField("running")
        status.phase = phase
        del status.containerStatuses[:]
        for container in pod.spec.containers:
            status.containerStatuses.add(name=container.name, image=container.image, state=state, ready=ready)
        condition = next((c for c in status.conditions if c.type == "Ready"), None)
        condition = condition or status.conditions.add(type="Ready")
        if condition.status != str(ready):
            condition.status, condition.lastTransitionTime.seconds = str(ready), int(self.clock.time())


def _needs(pod):
    sources = [source for container in pod.spec.containers for source in container.envFrom]
    variables = [one.valueFrom for container in pod.spec.containers for one in container.env]
    maps = [v.volumeSource.configMap for v in pod.spec.volumes] + [s.configMapRef for s in sources]
    secrets = [s.secretRef for s in sources] + [v.secretKeyRef for v in variables]
    for kind, references in (
        (kinds.CONFIG_MAPS, maps + [v.configMapKeyRef for v in variables]),
        (kinds.SECRETS, secrets),
    ):
        yield from (
            (kind, name) for r in references if (name := r.localObjectReference.name) and not r.optional
        )
    yield from (
        (kinds.SECRETS, v.volumeSource.secret.secretName)
        for v in pod.spec.volumes
        if v.volumeSource.secret.secretName
    )


class GarbageCollector(StandIn):
    """Deletes what has lost all its owners, and empties and removes the namespaces that are being deleted."""

    def observe(self, write):
        if write.kind.custom or write.kind is kinds.EVENTS:
            return
        if write.new is None or write.kind is kinds.NAMESPACES or (not write.old and _owners(write.new)):
            self.queue("")

    def reconcile(self, _):
        server = self.server
        objects = [
            (kind, key, obj)
            for kind in list(server.objects)
            if not kind.custom and kind is not kinds.EVENTS
            for key, obj in server.all(kind).items()
        ]
        uids = {obj.metadata.uid for _, _, obj in objects}
        doomed = {name for name, one in server.all(kinds.NAMESPACES).items() if is_terminating(one)}
        for kind, key, obj in objects:
            owners = _owners(obj)
            if obj.metadata.namespace in doomed or (owners and uids.isdisjoint(owners)):
                server.delete(kind, key, actor=self.actor)
        for name in sorted(doomed - {obj.metadata.namespace for _, _, obj in objects}):
            finalize = lambda namespace: namespace.spec.ClearField("finalizers")  # noqa: E731
            server.edit(kinds.NAMESPACES, name, finalize, status=True, actor=self.actor)


def _owners(obj):
    return [owner.uid for owner in obj.metadata.ownerReferences]
