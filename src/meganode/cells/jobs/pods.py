"""The pods of a gang."""

from collections.abc import Iterable, Mapping

from meganode.cells import names
from meganode.cells.jobs import torchrun
from meganode.cells.jobs.attempt import Gang, Share, encoded, name_suffix
from meganode.cells.propagation.shares import ownership_labels
from meganode.kube.registry import pod as pod_registry
from meganode.kube.types import objects_pb2 as pb
from meganode.scheduler.offers.calls import RESERVATION_ANNOTATION

INDEX = "batch.kubernetes.io/job-completion-index"
NO_ADDRESS = "::"
"""Stands for the address of an index 0 that finished before its kubelet reported one."""
_INDEX_VARIABLE = "JOB_COMPLETION_INDEX"

SourceKeys = Mapping[tuple[str, str], Iterable[str]]
"""The keys of each ConfigMap and Secret that `envFrom` names, by the kind's name and the object's."""


def source_of(source: pb.EnvFromSource) -> tuple[str, str]:
    if source.HasField("secretRef"):
        return "Secret", source.secretRef.localObjectReference.name
    return "ConfigMap", source.configMapRef.localObjectReference.name


def pod_of(job: pb.Job, gang: Gang, share: Share, identity: str, source_keys: SourceKeys) -> pb.Pod:
    """What the pods of a share have in common."""
    template = job.spec.template
    labels = {**template.metadata.labels, **ownership_labels(identity, job.metadata.uid)}
    annotations = {
        **template.metadata.annotations,
        names.WORKLOAD: f"Job/{job.metadata.name}",
        names.SHARE: encoded(share),
        RESERVATION_ANNOTATION: gang.id,
    }
    metadata = pb.ObjectMeta(
        namespace=job.metadata.namespace,
        labels=labels,
        annotations=annotations,
        finalizers=template.metadata.finalizers,
    )
    pod = pb.Pod(metadata=metadata, spec=template.spec)
    # A container that restarted alone would rejoin an attempt that the others have given up.
    pod.spec.restartPolicy = "Never"
    if gang.address not in ("", NO_ADDRESS):
        pod.spec.hostAliases.add(ip=gang.address, hostnames=[f"{gang.name}-0"])
    for container in pod_registry.all_containers(pod.spec):
        own = list(container.env)
        taken = {one.name for one in own} | {
            source.prefix + key
            for source in container.envFrom
            for key in source_keys.get(source_of(source), ())
        }
        added = [] if _INDEX_VARIABLE in taken else [pb.EnvVar(name=_INDEX_VARIABLE)]
        added += torchrun.variables(gang, container, taken, is_on_host=pod.spec.hostNetwork)
        # Ours come first, so that the user's can refer to them.
        del container.env[:]
        container.env.extend(added + own)
    return pod


class PodMaker:
    """Makes each index's pod from the common one."""

    def __init__(self, common: pb.Pod, template: pb.PodTemplateSpec, gang: Gang) -> None:
        self._common, self._name, self._suffix = common.SerializeToString(), gang.name, name_suffix(gang.id)
        self._places = [
            (number, at, one.name == torchrun.LOCAL_ADDRESS)
            for number, (container, original) in enumerate(
                zip(*map(pod_registry.all_containers, (common.spec, template.spec)), strict=True)
            )
            for at, one in enumerate(container.env[: len(container.env) - len(original.env)])
            if not (one.HasField("value") or one.HasField("valueFrom"))
        ]

    def make(self, index: int) -> tuple[str, bytes]:
        """Its key and its value."""
        pod, text = pb.Pod.FromString(self._common), str(index)
        metadata, containers = pod.metadata, pod_registry.all_containers(pod.spec)
        pod.spec.hostname = hostname = f"{self._name}-{text}"
        metadata.name = f"{hostname}-{self._suffix}"
        metadata.labels[INDEX] = metadata.annotations[INDEX] = text
        for number, at, is_hostname in self._places:
            containers[number].env[at].value = hostname if is_hostname else text
        return f"{metadata.namespace}/{metadata.name}", pod.SerializeToString()
