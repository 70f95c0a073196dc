"""A Deployment's templates, kept as ReplicaSets without replicas, where `kubectl rollout` looks for them."""

import hashlib
from collections.abc import Collection, Mapping

from meganode.cells import names
from meganode.cells.deployments import policy
from meganode.kube.types import objects_pb2 as pb

REVISION = "deployment.kubernetes.io/revision"
HASH_LABEL = "pod-template-hash"
_NOT_COPIED = (names.PREFIX, "deployment.kubernetes.io/", "kubectl.kubernetes.io/last-applied-configuration")
_HASH_LENGTH = 10
_NAME_MAX = 253

# A Deployment's ReplicaSets, by the hashes of their templates.
Revisions = Mapping[str, pb.ReplicaSet]


def owner_of(replica_set: pb.ReplicaSet) -> pb.OwnerReference | None:
    """The Deployment, if this is one of our revisions."""
    metadata = replica_set.metadata
    owners = (one for one in metadata.ownerReferences if one.controller and one.kind == "Deployment")
    return next(owners, None) if names.TEMPLATE in metadata.labels else None


def number_of(replica_set: pb.ReplicaSet) -> int:
    text = replica_set.metadata.annotations.get(REVISION, "")
    return int(text) if text.isdecimal() and len(text) < 19 else 0


def template_of(owner: pb.ReplicaSet | pb.Deployment) -> pb.PodTemplateSpec:
    template = pb.PodTemplateSpec()
    template.CopyFrom(owner.spec.template)
    template.metadata.labels.pop(HASH_LABEL, None)
    return template


def hash_of(deployment: pb.Deployment, revisions: Revisions) -> str:
    """An equal revision keeps its hash, so that an upgrade's new defaults start no wave."""
    template = template_of(deployment)
    for known, replica_set in sorted(revisions.items()):
        if template_of(replica_set) == template:
            return known
    content = deployment.metadata.uid.encode() + template.SerializeToString(deterministic=True)
    return hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]


def new_revision(deployment: pb.Deployment, template_hash: str) -> pb.ReplicaSet:
    source, spec = deployment.metadata, deployment.spec
    replica_set = pb.ReplicaSet(
        metadata=pb.ObjectMeta(
            name=f"{source.name[: _NAME_MAX - _HASH_LENGTH - 1].rstrip('.')}-{template_hash}",
            namespace=source.namespace,
            labels={
                **spec.template.metadata.labels,
                HASH_LABEL: template_hash,
                names.TEMPLATE: template_hash,
            },
        ),
        spec=pb.ReplicaSetSpec(replicas=0, selector=spec.selector, template=spec.template),
    )
    replica_set.metadata.ownerReferences.add(
        apiVersion="apps/v1", kind="Deployment", name=source.name, uid=source.uid, controller=True
    )
    replica_set.spec.selector.matchLabels[HASH_LABEL] = template_hash
    replica_set.spec.template.metadata.labels[HASH_LABEL] = template_hash
    return replica_set


def annotations_for(
    replica_set: pb.ReplicaSet, steering: Mapping[str, str], current: tuple[pb.Deployment, int] | None
) -> dict[str, str]:
    """`current` is the Deployment and its revision, if it has this template.

    `kubectl rollout undo` gives a Deployment all of a revision's annotations. So each has today's
    `steering`, or else undoing an image could send replicas to a cell that has since been ruled out.
    """
    annotations = {k: v for k, v in replica_set.metadata.annotations.items() if k not in policy.ANNOTATIONS}
    if current:
        deployment, number = current
        own = deployment.metadata.annotations
        annotations |= {key: value for key, value in own.items() if not key.startswith(_NOT_COPIED)}
        annotations[REVISION] = str(number)
    return {**annotations, **steering}


def surplus(deployment: pb.Deployment, revisions: Revisions, in_use: Collection[str]) -> list[pb.ReplicaSet]:
    """The oldest of those that no cell needs, beyond `revisionHistoryLimit`."""
    spec = deployment.spec
    limit = spec.revisionHistoryLimit if spec.HasField("revisionHistoryLimit") else 10
    unused = sorted((one for known, one in revisions.items() if known not in in_use), key=number_of)
    return unused[: max(0, len(revisions) - 1 - limit)]
