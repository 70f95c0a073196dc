"""The custom resources of gangs and of KWOK's Stages, defined for a cluster that lacks their projects.

Each definition accepts any field, and is made so that the project's own can be installed over it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from meganode.kube.types.kinds import (
    CUSTOM_RESOURCE_DEFINITIONS,
    POD_GROUPS,
    STAGES,
    VOLCANO_POD_GROUPS,
    Kind,
)
from meganode.sandbox.components.control_plane import API_SERVER, ControlPlane

_INSTALL_TIMEOUT_S = 120
_COLLECTION = CUSTOM_RESOURCE_DEFINITIONS.collection_path()
_ANY_FIELD = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
_GROUP_COLUMNS = {
    "additionalPrinterColumns": [
        {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
        {"name": "MinMember", "type": "integer", "jsonPath": ".spec.minMember"},
        {"name": "Running", "type": "integer", "jsonPath": ".status.running"},
        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    ]
}
_STAGE_COLUMNS = {
    "additionalPrinterColumns": [
        {"name": "Kind", "type": "string", "jsonPath": ".spec.resourceRef.kind"},
        {"name": "Status", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Working")].reason'},
        {"name": "Message", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Working")].message'},
    ]
}
_STATUS: dict[str, Any] = {"subresources": {"status": {}}}
_TOPOLOGIES = Kind("kueue.x-k8s.io/v1beta2", "Topology", "topologies", False, custom=True)
# Server-side apply refuses to change a field that another manager owns, and with no manager at all it takes
# every field for another's. So we stay on as the manager of only the group, which cannot change.
_MANAGED_FIELDS = [
    {
        "manager": "meganode",
        "operation": "Update",
        "apiVersion": CUSTOM_RESOURCE_DEFINITIONS.api_version,
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:spec": {"f:group": {}}},
    }
]


def _version(name: str, *, is_stored: bool = True) -> dict[str, Any]:
    return {"name": name, "served": True, "storage": is_stored, "schema": _ANY_FIELD}


def _definition(kind: Kind, details: Mapping[str, Any], older: Sequence[str] = ()) -> dict[str, Any]:
    stored = {**_version(kind.api_version.rpartition("/")[2]), **details}
    return {
        "apiVersion": CUSTOM_RESOURCE_DEFINITIONS.api_version,
        "kind": CUSTOM_RESOURCE_DEFINITIONS.name,
        "metadata": {"name": f"{kind.resource}.{kind.group}"},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {"plural": kind.resource, "kind": kind.name},
            "versions": [stored, *(_version(name, is_stored=False) for name in older)],
        },
    }


_DEFINITIONS = (
    _definition(POD_GROUPS, {**_GROUP_COLUMNS, **_STATUS}),
    # Volcano's has no status subresource: its programs write the status with the rest of the object.
    _definition(VOLCANO_POD_GROUPS, _GROUP_COLUMNS),
    _definition(_TOPOLOGIES, {}, older=["v1beta1"]),
    _definition(STAGES, {**_STAGE_COLUMNS, **_STATUS}),
)


def install(plane: ControlPlane) -> None:
    """Creates those that the cluster lacks, and leaves the user's own alone."""
    plane.processes.wait_until_ready(
        API_SERVER, lambda: all(_ensure(plane, each) for each in _DEFINITIONS), _INSTALL_TIMEOUT_S
    )


def _ensure(plane: ControlPlane, definition: Mapping[str, Any]) -> bool:
    path, versions = f"{_COLLECTION}/{definition['metadata']['name']}", definition["spec"]["versions"]
    bare = _version(versions[0]["name"])
    # A dump is loaded before the gateway starts.
    if (found := plane.get_at_api_server(path)) is None:
        is_written = plane.create(_COLLECTION, definition)
    # The fleet's `--workload mixed` leaves one with no columns. That of version 0.1 has no status either.
    elif json.loads(found)["spec"]["versions"] in ([bare], [bare | _STATUS]):
        is_written = plane.merge(path, {"spec": {"versions": versions}})
    else:
        return True
    return is_written and plane.merge(path, {"metadata": {"managedFields": _MANAGED_FIELDS}})
