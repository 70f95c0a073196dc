"""What kube-apiserver does to each kind on a write: defaults, generations, status and some validation."""

import copy
import re

from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.registry import pod as pod_rules
from meganode.kube.types import objects_pb2 as pb

_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?")
_ANNOTATION_BYTES_MAX = 256 * 1024
_SYSTEM_FIELDS = ("uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds", "generation")


def prepare_for_create(new, serial):
    for name in ("deletionTimestamp", "deletionGracePeriodSeconds", "generation"):
        new.metadata.ClearField(name)
    if hasattr(new, "status") and not isinstance(new, pb.Node):
        new.ClearField("status")
    if isinstance(new, pb.Deployment | pb.Job):
        new.metadata.generation = 1
    if isinstance(new, pb.Pod):
        new.CopyFrom(pod_rules.created(new))
    elif isinstance(new, pb.Namespace):
        new.spec.finalizers[:] = ["kubernetes"]
        new.status.phase = "Active"
    elif isinstance(new, pb.Service) and not new.spec.clusterIP and new.spec.type != "ExternalName":
        new.spec.clusterIP = f"fd00:5::{serial:x}"
        new.spec.clusterIPs[:] = [new.spec.clusterIP]
    elif isinstance(new, pb.Job) and not new.spec.manualSelector:
        new.spec.selector.matchLabels["batch.kubernetes.io/controller-uid"] = new.metadata.uid
        for prefix in ("", "batch.kubernetes.io/"):
            new.spec.template.metadata.labels[f"{prefix}controller-uid"] = new.metadata.uid
            new.spec.template.metadata.labels[f"{prefix}job-name"] = new.metadata.name
        if not new.metadata.labels:
            new.metadata.labels.update(new.spec.template.metadata.labels)
    _set_defaults(new)
    _validate(new)


def updated(old, new, status):
    """What is stored when `new` is sent to replace `old`, or its status."""
    for name in _SYSTEM_FIELDS:
        _keep(old.metadata, new.metadata, name)
    if status:
        if not isinstance(new, pb.Namespace):  # Here its status also stands for its `finalize` subresource.
            _keep(old, new, "spec")
        if isinstance(new, pb.Deployment):
            new.metadata.labels.clear()
            new.metadata.labels.update(old.metadata.labels)
    elif hasattr(new, "status"):
        _keep(old, new, "status")
        if isinstance(new, pb.Namespace):
            _keep(old, new, "spec")
        elif isinstance(new, pb.Service) and not new.spec.clusterIP:
            new.spec.clusterIP = old.spec.clusterIP
            new.spec.clusterIPs[:] = old.spec.clusterIPs
    _set_defaults(new)
    if old.metadata.generation and not status:
        annotated = isinstance(new, pb.Deployment) and new.metadata.annotations != old.metadata.annotations
        new.metadata.generation += annotated or new.spec != old.spec
    _validate(new)
    _validate_update(old, new)
    return new


def updated_custom(old, new, status):
    """For a custom resource with a status subresource."""
    if status:
        return old | {"status": new.get("status", {})}
    new.pop("status", None)
    new |= {"status": copy.deepcopy(old["status"])} if "status" in old else {}
    new["metadata"].pop("resourceVersion", None)
    new["metadata"] |= {name: old["metadata"][name] for name in _SYSTEM_FIELDS if name in old["metadata"]}
    new["metadata"]["generation"] += new.get("spec") != old.get("spec")
    return new


def is_finalized(obj):
    """Whether it is being deleted and nothing holds it any longer."""
    if isinstance(obj, dict):
        return "deletionTimestamp" in obj["metadata"] and not obj["metadata"].get("finalizers")
    metadata = obj.metadata
    held = metadata.finalizers or (isinstance(obj, pb.Namespace) and obj.spec.finalizers)
    return metadata.HasField("deletionTimestamp") and not held and not metadata.deletionGracePeriodSeconds


def _keep(old, new, name):
    new.ClearField(name)
    if old.HasField(name):
        value = getattr(old, name)
        getattr(new, name).CopyFrom(value) if hasattr(value, "CopyFrom") else setattr(new, name, value)


def _default(message, **values):
    for name, value in values.items():
        if not message.HasField(name) or getattr(message, name) == "":
            setattr(message, name, value)


def _set_defaults(obj):
    obj.metadata.ClearField("resourceVersion")
    if isinstance(obj, pb.Deployment):
        _default(obj.spec, replicas=1, revisionHistoryLimit=10, progressDeadlineSeconds=600)
        _default(obj.spec.strategy, type="RollingUpdate")
        for name in ("maxSurge", "maxUnavailable") if obj.spec.strategy.type == "RollingUpdate" else ():
            if not obj.spec.strategy.rollingUpdate.HasField(name):
                getattr(obj.spec.strategy.rollingUpdate, name).CopyFrom(pb.IntOrString(type=1, strVal="25%"))
    elif isinstance(obj, pb.Job):
        if not obj.spec.HasField("parallelism"):
            _default(obj.spec, completions=1, parallelism=1)
        _default(obj.spec, backoffLimit=6, completionMode="NonIndexed", suspend=False)
    elif isinstance(obj, pb.Service):
        _default(obj.spec, type="ClusterIP", sessionAffinity="None", internalTrafficPolicy="Cluster")
        for port in obj.spec.ports:
            _default(port, protocol="TCP")
    elif isinstance(obj, pb.Secret):
        _default(obj, type="Opaque")
    elif isinstance(obj, pb.Namespace):
        obj.metadata.labels["kubernetes.io/metadata.name"] = obj.metadata.name
    if isinstance(obj, pb.Deployment | pb.Job):
        spec = obj.spec.template.spec
        _default(spec, restartPolicy="Always", terminationGracePeriodSeconds=30, dnsPolicy="ClusterFirst")
        _default(spec, schedulerName="default-scheduler")
        for container in spec.containers:
            _default(container, imagePullPolicy="IfNotPresent", terminationMessagePolicy="File")


def _require(condition, message):
    if not condition:
        raise ClusterError(Outcome.REFUSED, f"invalid: {message}")


def _validate(obj):
    metadata = obj.metadata
    _require(len(metadata.name) <= 253, "metadata.name is too long")
    for key, value in metadata.labels.items():
        _require(_LABEL_VALUE.fullmatch(value), f"label {key} has the value {value!r}")
    size = sum(len(key) + len(value) for key, value in metadata.annotations.items())
    _require(size <= _ANNOTATION_BYTES_MAX, "metadata.annotations is too long")
    if isinstance(obj, pb.Deployment):
        status, labels = obj.status, dict(obj.spec.template.metadata.labels)
        _require(dict(obj.spec.selector.matchLabels).items() <= labels.items(), "the selector does not match")
        _require(obj.spec.replicas >= 0, "spec.replicas is negative")
        _require(status.updatedReplicas <= status.replicas, "more replicas are updated than exist")
        _require(status.availableReplicas <= status.readyReplicas <= status.replicas, "status.readyReplicas")
    elif isinstance(obj, pb.Job):
        status, true = obj.status, {one.type for one in obj.status.conditions if one.status == "True"}
        _require("Complete" not in true or "SuccessCriteriaMet" in true, "Complete needs SuccessCriteriaMet")
        _require("Failed" not in true or "FailureTarget" in true, "Failed needs FailureTarget")
        _require(not {"Complete", "FailureTarget"} <= true, "Complete excludes FailureTarget")
        _require(("Complete" in true) == status.HasField("completionTime"), "status.completionTime")
        _require(status.ready <= status.active, "more pods are ready than active")
        if true & {"Complete", "Failed"}:
            _require(not status.active and not status.terminating, "a finished job has pods")
            _require(status.HasField("startTime"), "a finished job needs a startTime")


def _validate_update(old, new):
    if old.metadata.HasField("deletionTimestamp"):
        _require(set(new.metadata.finalizers) <= set(old.metadata.finalizers), "no new finalizers")
    if isinstance(new, pb.Deployment):
        _require(new.spec.selector == old.spec.selector, "spec.selector is immutable")
    elif isinstance(new, pb.Service):
        _require(new.spec.clusterIP == old.spec.clusterIP, "spec.clusterIP is immutable")
    elif isinstance(new, pb.Job):
        _require(new.status.failed >= old.status.failed, "status.failed cannot decrease")
        elastic = new.spec.completionMode == "Indexed" and new.spec.completions == new.spec.parallelism
        _require(elastic or new.status.succeeded >= old.status.succeeded, "status.succeeded cannot decrease")
    elif isinstance(new, pb.ConfigMap | pb.Secret) and old.immutable:
        _require(new.immutable and new.data == old.data, "data is immutable")
