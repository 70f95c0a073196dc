"""Which other objects a pod template refers to."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb

# An object's kind, and its name in a namespace that is understood.
Reference = tuple[kinds.Kind, str]

# Each cluster makes its own in every namespace.
_LOCAL = {(kinds.CONFIG_MAPS, "kube-root-ca.crt"), (kinds.SERVICE_ACCOUNTS, "default")}
_WITH_SECRET_REF = ("cephfs", "cinder", "flexVolume", "iscsi", "rbd", "scaleIO", "storageos")


class Needs(NamedTuple):
    named: frozenset[Reference]
    # The pods' labels, by which Services select them.
    labels: Mapping[str, str]


def needs_of(template: pb.PodTemplateSpec) -> Needs:
    named = {reference for reference in _references(template.spec) if reference[1]}
    return Needs(frozenset(named - _LOCAL), dict(template.metadata.labels))


def template_of(kind: kinds.Kind, found: Any) -> pb.PodTemplateSpec | None:
    return found.spec.template if kind in (kinds.DEPLOYMENTS, kinds.JOBS) else None


def unsupported_in(spec: pb.PodSpec) -> str:
    """Why these pods cannot run in a cell, or "" if they can."""
    for volume in spec.volumes:
        if claim := volume.volumeSource.persistentVolumeClaim.claimName:
            return (
                f"its pods use the PersistentVolumeClaim {claim}, and claims are not supported across cells"
            )
    if spec.resourceClaims:
        name = spec.resourceClaims[0].name
        return f"its pods use the resource claim {name}, and claims are not supported across cells"
    return ""


def _references(spec: pb.PodSpec) -> Iterator[Reference]:
    """A field that is not set gives an empty name."""
    yield kinds.SERVICE_ACCOUNTS, spec.serviceAccountName or spec.serviceAccount
    for secret in spec.imagePullSecrets:
        yield kinds.SECRETS, secret.name
    for volume in spec.volumes:
        source = volume.volumeSource
        yield kinds.CONFIG_MAPS, source.configMap.localObjectReference.name
        yield kinds.SECRETS, source.secret.secretName
        yield kinds.SECRETS, source.csi.nodePublishSecretRef.name
        yield kinds.SECRETS, source.azureFile.secretName
        for plugin in _WITH_SECRET_REF:
            yield kinds.SECRETS, getattr(source, plugin).secretRef.name
        for projected in source.projected.sources:
            yield kinds.CONFIG_MAPS, projected.configMap.localObjectReference.name
            yield kinds.SECRETS, projected.secret.localObjectReference.name
    for container in (*spec.initContainers, *spec.containers):
        for variable in container.env:
            yield kinds.CONFIG_MAPS, variable.valueFrom.configMapKeyRef.localObjectReference.name
            yield kinds.SECRETS, variable.valueFrom.secretKeyRef.localObjectReference.name
        for variables in container.envFrom:
            yield kinds.CONFIG_MAPS, variables.configMapRef.localObjectReference.name
            yield kinds.SECRETS, variables.secretRef.localObjectReference.name
