"""The kinds that a Stage may be for, or may apply."""

import msgspec

from meganode.fleet.stage import ResourceRef, StageError
from meganode.kube.client.cluster import Cluster
from meganode.kube.types import kinds
from meganode.kube.types.kinds import CUSTOM_RESOURCE_DEFINITIONS, Kind

_BUILT_IN = {
    ResourceRef(kind.name, kind.api_version): kind
    for kind in vars(kinds).values()
    if isinstance(kind, Kind) and not kind.custom and kind not in (kinds.SECRETS, kinds.SERVICE_ACCOUNTS)
}
_BUILT_IN_GROUPS = {kind.group for kind in _BUILT_IN.values()}


class _Names(msgspec.Struct):
    kind: str
    plural: str


class _Version(msgspec.Struct):
    name: str
    subresources: dict[str, object] | None = None


class _Spec(msgspec.Struct):
    group: str
    scope: str
    names: _Names
    versions: list[_Version]


class _Definition(msgspec.Struct):
    spec: _Spec


def built_in(ref: ResourceRef) -> Kind | None:
    """None for what may be a custom resource. Raises StageError."""
    group = ref.api_group.rpartition("/")[0]
    if ref not in _BUILT_IN and ("." not in group or group in _BUILT_IN_GROUPS):
        raise StageError(f"the kind {ref.kind} of {ref.api_group} is not supported")
    return _BUILT_IN.get(ref)


async def resolve(cluster: Cluster, ref: ResourceRef, *, with_status: bool) -> Kind:
    """Raises StageError or ClusterError."""
    if kind := built_in(ref):
        return kind
    async for page in cluster.pages(CUSTOM_RESOURCE_DEFINITIONS):
        for value in filter(None, page.values):
            spec = msgspec.json.decode(value, type=_Definition).spec
            for version in spec.versions:
                if ResourceRef(spec.names.kind, f"{spec.group}/{version.name}") != ref:
                    continue
                if with_status and "status" not in (version.subresources or ()):
                    raise StageError(f"{ref.kind} has no status subresource")
                return Kind(
                    ref.api_group, ref.kind, spec.names.plural, spec.scope == "Namespaced", custom=True
                )
    raise StageError(f"the cluster does not define the kind {ref.kind} of {ref.api_group}")
