"""Turns a template into the pod that this cluster's kube-apiserver would store for it."""

from collections.abc import Container
from typing import NamedTuple

from google.protobuf.message import DecodeError

from meganode.kube.client.cluster import Cluster, ClusterError
from meganode.kube.codec.convert import FieldError
from meganode.kube.registry import pod as pod_registry
from meganode.kube.registry import validation
from meganode.kube.registry.names import is_dns_subdomain
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.rpc.status import Code, RpcError
from meganode.scheduler.offers.calls import Template


class Admitted(NamedTuple):
    pod: bytes
    refusal: str = ""
    """Why no such pod can be scheduled, whatever room there is."""
    other_scheduler: str = ""
    """Its schedulerName, if that is none of this scheduler's."""


class Admitter:
    """It reads what it needs for each template, so it costs nothing between calls."""

    def __init__(self, cluster: Cluster, minor: int, scheduler_names: Container[str]) -> None:
        self._cluster, self._minor, self._scheduler_names = cluster, minor, scheduler_names

    async def admit(self, template: Template) -> Admitted:
        """Raises RpcError."""
        # These bring in all of `place`, which a scheduler that makes no offers has no use for.
        from meganode.scheduler.offline.admission import Admission
        from meganode.scheduler.offline.notes import Notes, key_of
        from meganode.scheduler.offline.objects import LIMIT_RANGES, Objects

        pod, objects = _pod_of(template), Objects([], self._minor)
        wanted = [(LIMIT_RANGES, template.namespace), (kinds.PRIORITY_CLASSES, "")]
        for kind, namespace in wanted + [(kinds.RUNTIME_CLASSES, "")] * bool(pod.spec.runtimeClassName):
            try:
                async for page in self._cluster.pages(kind, namespace=namespace):
                    for item in map(getattr(pb, kind.name).FromString, page.values):
                        objects.by_kind[kind][key_of(item)] = item
            except ClusterError as error:
                raise RpcError(Code.UNAVAILABLE, f"cannot list {kind.resource}: {error}") from None
        refusal = Admission(objects, Notes()).review_pod(pod, "").refusal
        if pod.spec.nodeName:
            refusal = "it names its node, so no scheduler places it"
        pod_registry.merge_label_keys(pod)
        name = pod.spec.schedulerName
        return Admitted(
            pod.SerializeToString(deterministic=True),
            f"the pod would be refused: {refusal}" if refusal else "",
            "" if name in self._scheduler_names else name,
        )


def _pod_of(template: Template) -> pb.Pod:
    try:
        if not is_dns_subdomain(template.namespace):
            raise FieldError(f"{template.namespace[:64]!r} is not a valid name", "namespace")
        given = pb.PodTemplateSpec.FromString(template.value)
        metadata = pb.ObjectMeta(
            namespace=template.namespace, labels=given.metadata.labels, annotations=given.metadata.annotations
        )
        pod = pb.Pod(metadata=metadata, spec=given.spec)
        validation.check_object(pod)
    except (DecodeError, FieldError) as error:
        raise RpcError(Code.INVALID_ARGUMENT, f"bad pod template: {error}") from None
    return pod
