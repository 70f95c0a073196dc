"""Which of a cell's namespaces the parent may use, how it gets rights there, and when one may go."""

import json
from collections.abc import Mapping

from meganode.cells import names
from meganode.cells.propagation.copies import is_ours
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind

ROLE_BINDINGS = Kind("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings", True, custom=True)
# ClusterRoles of cell.yaml: to write copies, and to see whether anything else is in a namespace that we made.
WRITER_ROLE, INSPECTOR_ROLE = "meganode-parent-writer", "meganode-parent-inspector"

# The cell makes these in every namespace, and we make the bindings.
_FIXTURES = {
    ("configmaps", "kube-root-ca.crt"),
    ("serviceaccounts", "default"),
    ("rolebindings", WRITER_ROLE),
    ("rolebindings", INSPECTOR_ROLE),
}
# For a cell in direct mode, which cannot be asked what it holds.
_KNOWN_KINDS = [kind for kind in vars(kinds).values() if isinstance(kind, Kind) and kind.namespaced]


def refusal(name: str, found: pb.Namespace | None, identity: str) -> str:
    """Why nothing may go into the namespace, or "" if it may."""
    if names.is_system_namespace(name):
        return f"{name} is a system namespace, and nothing is copied into those"
    if found is None or is_ours(found, identity) or is_offered(found):
        return ""
    return (
        f"its namespace {name} was not made by this parent, "
        f"and is not offered by the label {names.OFFERED}=true"
    )


def is_offered(found: pb.Namespace) -> bool:
    return found.metadata.labels.get(names.OFFERED) == "true"


def role_binding(namespace: str, role: str, labels: Mapping[str, str]) -> bytes:
    binding = {
        "apiVersion": ROLE_BINDINGS.api_version,
        "kind": ROLE_BINDINGS.name,
        "metadata": {"namespace": namespace, "name": role, "labels": dict(labels)},
        "roleRef": {"apiGroup": ROLE_BINDINGS.group, "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "namespace": names.NAMESPACE, "name": names.PARENT_ACCOUNT}],
    }
    return json.dumps(binding).encode()


async def has_rights(cluster: Cluster, namespace: str) -> bool:
    try:
        await cluster.get(kinds.SECRETS, kinds.object_key(namespace, WRITER_ROLE))
    except ClusterError as error:
        if error.outcome is Outcome.REFUSED:
            return False
        raise
    return True


async def is_empty(cluster: Cluster, namespace: str) -> bool:
    """Whether deleting it would lose nothing, of any kind that the cell serves. Raises ClusterError."""
    # Pods are what is most often left, and finding one saves asking for the other kinds.
    if await _holds(cluster, kinds.PODS, namespace):
        return False
    for kind in await cluster.namespaced_kinds() or _KNOWN_KINDS:
        if kind.resource != "events" and await _holds(cluster, kind, namespace):
            return False
    return True


async def _holds(cluster: Cluster, kind: Kind, namespace: str) -> bool:
    async for page in cluster.pages(kind, namespace=namespace):
        if any((kind.resource, kinds.split_key(key)[1]) not in _FIXTURES for key in page.keys):
            return True
    return False
