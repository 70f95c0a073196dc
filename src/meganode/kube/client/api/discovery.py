"""Asks kube-apiserver which kinds it serves."""

from collections.abc import Awaitable, Callable

import msgspec

from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.types.kinds import Kind


class _GroupVersion(msgspec.Struct, rename="camel"):
    group_version: str


class _Group(msgspec.Struct):
    versions: list[_GroupVersion]  # the preferred one first


class _Resource(msgspec.Struct):
    name: str
    kind: str
    namespaced: bool
    verbs: list[str] | None = None


class _Page(msgspec.Struct):
    groups: list[_Group] | None = None
    resources: list[_Resource] | None = None


async def namespaced_kinds(get: Callable[[str], Awaitable[bytes]]) -> list[Kind]:
    """One version of each kind that can be listed and deleted. Raises ClusterError if any group is silent."""

    async def read(path: str) -> _Page:
        try:
            return msgspec.json.decode(await get(path), type=_Page)
        except msgspec.DecodeError as error:
            raise ClusterError(Outcome.REFUSED, f"cannot read the server's {path}: {error}") from error

    groups = (await read("/apis")).groups or []
    found: dict[tuple[str, str], Kind] = {}
    for version in ["v1", *(each.group_version for group in groups for each in group.versions)]:
        for resource in (await read("/api/v1" if version == "v1" else f"/apis/{version}")).resources or []:
            if resource.namespaced and {"list", "delete"} <= set(resource.verbs or ()):
                kind = Kind(version, resource.kind, resource.name, True, custom=True)
                found.setdefault((kind.group, kind.resource), kind)
    return list(found.values())
