"""Changes that make a dump's objects safe here, and leave the controllers nothing to do. No I/O."""

import time
from collections.abc import Callable, Sequence

from meganode.fleet import annotations
from meganode.kube.types import quantity
from meganode.kube.types.kinds import object_key
from meganode.sandbox.dumps.objects import (
    CRON_JOB,
    DEFINITION,
    DEPLOYMENT,
    JOB,
    REPLICA_SET,
    STATEFUL_SET,
    Item,
    Json,
    at,
    each,
    made,
    well_formed,
)
from meganode.sandbox.dumps.summary import CHANGED, Summary
from meganode.sandbox.workloads import FAILED_BEFORE_DUMP

# The name of `up`'s fleet.
_FLEET = "node"
# Versions that are no longer served, and have the fields of the one that is.
_SUCCESSORS = {
    ("batch/v1beta1", "CronJob"): "batch/v1",
    ("policy/v1beta1", "PodDisruptionBudget"): "policy/v1",
    ("autoscaling/v2beta2", "HorizontalPodAutoscaler"): "autoscaling/v2",
    ("node.k8s.io/v1beta1", "RuntimeClass"): "node.k8s.io/v1",
    ("storage.k8s.io/v1beta1", "CSIStorageCapacity"): "storage.k8s.io/v1",
    **{
        ("resource.k8s.io/v1beta2", kind): "resource.k8s.io/v1"
        for kind in ("DeviceClass", "ResourceClaim", "ResourceClaimTemplate", "ResourceSlice")
    },
}
# The node controller keeps these in step with the conditions that a kubelet reports.
_HEALTH_TAINTS = {
    f"node.kubernetes.io/{name}"
    for name in ("not-ready", "unreachable", "memory-pressure", "disk-pressure", "pid-pressure")
}
_SCALABLE = (DEPLOYMENT, STATEFUL_SET, REPLICA_SET, "ReplicationController")
_TOTALS = {"cpu": annotations.TOTAL_CPU, "memory": annotations.TOTAL_MEMORY}
_BINDING_ANNOTATIONS = (
    *("pv.kubernetes.io/bind-completed", "pv.kubernetes.io/bound-by-controller"),
    "volume.kubernetes.io/selected-node",
)


def with_served_version(item: Item) -> Item:
    version = item.body["apiVersion"]
    item.body["apiVersion"] = _SUCCESSORS.get((version, item.body["kind"]), version)
    return item


def adjust(items: Sequence[Item], summary: Summary, now: float) -> None:
    adjuster = _Adjuster(items, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now)))
    for item in items:
        for name in ("resourceVersion", "selfLink", "managedFields"):
            item.metadata.pop(name, None)
        if change := adjuster.by_kind.get(item.kind):
            with well_formed(item):
                if reason := change(item):
                    summary.note(CHANGED, reason, item)


class _Adjuster:
    """Each method changes an object of one kind, and returns what the user should know of that."""

    def __init__(self, items: Sequence[Item], now: str) -> None:
        self._now = now
        self._nodes = {item.name for item in items if item.kind == "Node"}
        self._volumes = {item.name for item in items if item.kind == "PersistentVolume"}
        self._scalable = {(item.body["kind"], item.key): item for item in items if item.kind in _SCALABLE}
        self._versions = {item.kind: item.body["apiVersion"].rpartition("/")[2] for item in items}
        self.by_kind: dict[str, Callable[[Item], str | None]] = {
            "Node": _node,
            "Pod": self._pod,
            "Service": _service,
            "ServiceAccount": _service_account,
            "PersistentVolume": _volume,
            "PersistentVolumeClaim": self._claim,
            JOB: self._job,
            CRON_JOB: self._cron_job,
            DEFINITION: self._definition,
            "HorizontalPodAutoscaler.autoscaling": self._autoscaler,
        }

    def _pod(self, pod: Item) -> str | None:
        spec, status = pod.body["spec"], made(pod.body, "status")
        if not [container["name"] for container in spec["containers"]]:
            raise pod.error("it has no containers")
        node = spec.get("nodeName")
        if node and node not in self._nodes:
            del spec["nodeName"]
            pod.body["status"] = _not_started(status, conditions=())
            return "their nodes are not in the dump, so they are scheduled again"
        if status.get("phase") == "Running":
            if "activeDeadlineSeconds" in spec:
                status["startTime"] = self._now
        elif not pod.has_finished:
            pod.body["status"] = _not_started(status, conditions=("PodScheduled",))
            if node and status.get("startTime"):  # Its kubelet had admitted it, so ours does not ask again.
                pod.status["startTime"] = self._now
        return None

    def _claim(self, claim: Item) -> str | None:
        if (volume := claim.spec.get("volumeName")) is None or volume in self._volumes:
            return None
        del claim.spec["volumeName"]
        for name in _BINDING_ANNOTATIONS:
            claim.annotations.pop(name, None)
        claim.body["status"] = {"phase": "Pending"}
        return "their volumes are not in the dump, so they are bound again"

    def _job(self, job: Item) -> None:
        """The time since the dump counts towards no deadline and no time to live."""
        conditions = each(job.status, "conditions")
        ends = [
            one for one in conditions if one["type"] in ("Complete", "Failed") and one["status"] == "True"
        ]
        if any(condition["type"] == "Failed" for condition in ends):
            made(job.metadata, "annotations")[FAILED_BEFORE_DUMP] = "true"
        if ends and "ttlSecondsAfterFinished" in job.spec:
            for condition in ends:
                condition["lastTransitionTime"] = self._now
        elif not ends and "activeDeadlineSeconds" in job.spec and job.status.get("startTime"):
            job.status["startTime"] = self._now

    def _cron_job(self, cron_job: Item) -> None:
        """Otherwise it would at once make up for the runs that it has missed since the dump."""
        made(cron_job.body, "status")["lastScheduleTime"] = self._now

    def _autoscaler(self, autoscaler: Item) -> None:
        """Its workload keeps the load that it had. With the default usage it would be scaled down."""
        target, status = autoscaler.spec["scaleTargetRef"], autoscaler.status
        workload = self._scalable.get((target["kind"], object_key(autoscaler.namespace, target["name"])))
        for metric in each(status, "currentMetrics"):
            name = at(metric, "resource").get("name")
            average = at(metric, "resource", "current").get("averageValue")
            if workload and name in _TOTALS and average:
                total = quantity.milli(str(average)) * status.get("currentReplicas", 0)
                made(workload.metadata, "annotations").setdefault(_TOTALS[name], f"{total}m")

    def _definition(self, definition: Item) -> str | None:
        spec = definition.spec
        if at(spec, "conversion").get("strategy") != "Webhook":
            return None
        spec["conversion"] = {"strategy": "None"}
        # With nothing to convert them, objects are right only in the version that they were dumped in.
        dumped = self._versions.get(f"{spec['names']['kind']}.{spec['group']}")
        if dumped in [version["name"] for version in spec["versions"]]:
            for version in spec["versions"]:
                version["served"] = version["storage"] = version["name"] == dumped
        return "their conversion webhooks are not here, so they convert nothing"


def _not_started(status: Json, conditions: Sequence[str]) -> Json:
    kept: Json = {name: status[name] for name in ("qosClass", "resourceClaimStatuses") if name in status}
    found = [condition for condition in each(status, "conditions") if condition["type"] in conditions]
    return {**kept, "phase": "Pending", "conditions": found}


def _node(node: Item) -> str | None:
    """It is given healthy conditions as it is written."""
    notes = made(node.metadata, "annotations")
    notes[annotations.OWNER] = _FLEET
    notes.pop(annotations.FAILED, None)
    taints = each(node.spec, "taints")
    kept = [taint for taint in taints if taint["key"] not in _HEALTH_TAINTS]
    if len(kept) == len(taints):
        return None
    node.spec["taints"] = kept
    return "they are made healthy, so that their pods are not evicted"


def _service(service: Item) -> None:
    spec = service.spec
    if spec.get("clusterIP") != "None":
        spec.pop("clusterIP", None)
        spec.pop("clusterIPs", None)


def _service_account(account: Item) -> None:
    account.body.pop("secrets", None)


def _volume(volume: Item) -> str | None:
    # No CSI driver is here to take its finalizers off.
    finalizers = each(volume.metadata, "finalizers")
    volume.metadata["finalizers"] = [name for name in finalizers if not name.startswith("external-")]
    # kube-controller-manager reclaims the others itself, and for a hostPath deletes a local directory.
    if "csi" in volume.spec or volume.spec.get("persistentVolumeReclaimPolicy", "Retain") == "Retain":
        return None
    volume.spec["persistentVolumeReclaimPolicy"] = "Retain"
    return "they are retained, since reclaiming them would act on this machine or on real storage"
