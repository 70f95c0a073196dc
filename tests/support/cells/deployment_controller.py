"""A stand-in for the Deployment and ReplicaSet controllers. A Deployment owns its pods directly."""

import itertools
import math
import zlib

from meganode.kube.client.cluster import ClusterError
from meganode.kube.registry.pod import has_finished
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from tests.support.cells.api_server import DEPLOYMENTS, encode
from tests.support.cells.stand_ins import StandIn, is_terminating, ready_since

_HASH = "pod-template-hash"


class DeploymentController(StandIn):
    def __init__(self, server):
        super().__init__(server)
        self._serials = itertools.count()
        self._revisions = {}  # A Deployment's UID -> the hash of its template, and its revision

    def observe(self, write):
        if write.kind == DEPLOYMENTS and write.actor != self.actor:
            self.queue(write.key)
        elif write.kind is kinds.PODS:
            metadata = (write.new or write.old).metadata
            for owner in metadata.ownerReferences:
                if owner.kind == "Deployment":
                    self.queue(f"{metadata.namespace}/{owner.name}")

    def reconcile(self, key):
        if (deployment := self.server.get(DEPLOYMENTS, key)) is None or is_terminating(deployment):
            return
        uid, digest = deployment.metadata.uid, f"{zlib.crc32(encode(deployment.spec.template)):x}"
        current, revision = self._revisions.get(uid, ("", 0))
        is_new = digest != current and not (deployment.spec.paused and current)
        if is_new:
            self._revisions[uid] = (digest, revision + 1)
        refusal = ""
        try:
            if digest == self._revisions[uid][0]:
                self._roll(deployment, digest)
        except ClusterError as error:
            refusal = str(error)
            self.queue(key, 10)
        self.server.edit(
            DEPLOYMENTS,
            key,
            lambda new: self._report(new, digest, is_new, refusal),
            status=True,
            actor=self.actor,
        )

    def _pods(self, deployment):
        """Those that are available come last."""
        pods = [
            pod
            for pod in self.server.all(kinds.PODS).values()
            if pod.metadata.ownerReferences
            and pod.metadata.ownerReferences[0].uid == deployment.metadata.uid
            and not (is_terminating(pod) or has_finished(pod))
        ]
        return sorted(pods, key=lambda pod: (self._is_available(deployment, pod), bool(pod.spec.nodeName)))

    def _is_available(self, deployment, pod):
        since = ready_since(pod)
        return since is not None and since + deployment.spec.minReadySeconds <= self.clock.time()

    def _roll(self, deployment, digest):
        wanted, pods = deployment.spec.replicas, self._pods(deployment)
        surge, unavailable = _limits(deployment.spec)
        new = [pod for pod in pods if pod.metadata.labels[_HASH] == digest]
        old = [pod for pod in pods if pod.metadata.labels[_HASH] != digest]
        excess, new = new[: max(0, len(new) - wanted)], new[max(0, len(new) - wanted) :]
        spare = len(old) + sum(self._is_available(deployment, pod) for pod in new) - (wanted - unavailable)
        for pod in excess + old[: max(0, spare)]:
            self.server.delete(kinds.PODS, f"{pod.metadata.namespace}/{pod.metadata.name}", actor=self.actor)
        for _ in range(min(wanted - len(new), wanted + surge - len(old) - len(new))):
            self._create(deployment, digest)

    def _create(self, deployment, digest):
        template, owner = deployment.spec.template, deployment.metadata
        pod = pb.Pod(metadata=template.metadata, spec=template.spec)
        pod.metadata.namespace, pod.metadata.name = owner.namespace, f"{owner.name}-{next(self._serials)}"
        pod.metadata.labels[_HASH] = digest
        pod.metadata.ownerReferences.add(
            apiVersion="apps/v1", kind="Deployment", name=owner.name, uid=owner.uid, controller=True
        )
        self.server.create(kinds.PODS, f"{owner.namespace}/{pod.metadata.name}", encode(pod), self.actor)

    def _report(self, deployment, digest, is_new, refusal):
        metadata, spec, status = deployment.metadata, deployment.spec, deployment.status
        key, pods = f"{metadata.namespace}/{metadata.name}", self._pods(deployment)
        before = _progress(status)
        metadata.annotations["deployment.kubernetes.io/revision"] = str(self._revisions[metadata.uid][1])
        status.observedGeneration, status.replicas = metadata.generation, len(pods)
        status.updatedReplicas = sum(pod.metadata.labels[_HASH] == digest for pod in pods)
        status.readyReplicas = sum(ready_since(pod) is not None for pod in pods)
        status.availableReplicas = sum(self._is_available(deployment, pod) for pod in pods)
        status.unavailableReplicas = max(0, max(spec.replicas, len(pods)) - status.availableReplicas)
        if status.availableReplicas < status.readyReplicas:
            self.queue(key, 1)

        enough = status.availableReplicas >= spec.replicas - (_limits(spec)[1] if _rolls(spec) else 0)
        self._condition(status, "Available", enough, f"MinimumReplicas{'A' if enough else 'Una'}vailable")
        if refusal:
            self._condition(status, "ReplicaFailure", True, "FailedCreate").message = refusal
        elif failure := _find(status, "ReplicaFailure"):
            status.conditions.remove(failure)

        # Once a rollout is complete no deadline runs, even if pods fail or the Deployment is scaled.
        progressing = _find(status, "Progressing")
        was_complete = progressing and progressing.reason == "NewReplicaSetAvailable" and not is_new
        if status.updatedReplicas == status.replicas == status.availableReplicas == spec.replicas:
            self._condition(status, "Progressing", True, "NewReplicaSetAvailable")
        elif was_complete and status.updatedReplicas == status.replicas:
            pass
        elif is_new or any(now > then for now, then in zip(_progress(status), before, strict=True)):
            condition = self._condition(status, "Progressing", True, "ReplicaSetUpdated")
            condition.lastUpdateTime.seconds = int(self.clock.time())
            self.clock.call_later(spec.progressDeadlineSeconds + 1, self.queue, key)
        elif progressing.lastUpdateTime.seconds + spec.progressDeadlineSeconds < self.clock.time():
            self._condition(status, "Progressing", False, "ProgressDeadlineExceeded")

    def _condition(self, status, name, holds, reason):
        condition = _find(status, name) or status.conditions.add(type=name)
        if condition.status != str(holds):
            condition.status, condition.lastTransitionTime.seconds = str(holds), int(self.clock.time())
        if condition.reason != reason:
            condition.reason, condition.lastUpdateTime.seconds = reason, int(self.clock.time())
        return condition


def _find(status, name):
    return next((one for one in status.conditions if one.type == name), None)


def _progress(status):
    """The counts whose growth is progress."""
    old = status.replicas - status.updatedReplicas
    return status.updatedReplicas, status.readyReplicas, status.availableReplicas, -old


def _rolls(spec):
    return spec.strategy.type == "RollingUpdate"


def _limits(spec):
    """How many pods may be surplus, and how many unavailable."""
    if not _rolls(spec):
        return 0, spec.replicas

    def scaled(limit, rounded):
        return rounded(int(limit.strVal.rstrip("%")) * spec.replicas / 100) if limit.type else limit.intVal

    surge = scaled(spec.strategy.rollingUpdate.maxSurge, math.ceil)
    unavailable = scaled(spec.strategy.rollingUpdate.maxUnavailable, math.floor)
    return surge, min(spec.replicas, unavailable if surge or unavailable else 1)
