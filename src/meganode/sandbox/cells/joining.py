"""Does what an operator does to join a cell to a parent, with the manifests of deploy/cells/."""

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import uvloop

from meganode.cells import manifests, names, profiles
from meganode.fleet.identifiers import POD_NETWORK
from meganode.fleet.ipam import Subnet
from meganode.kube.client.store_credentials import StoreCredentials
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import CLUSTER_PROFILES, NAMESPACES
from meganode.sandbox.components.control_plane import API_SERVER, ControlPlane
from meganode.sandbox.components.tenant import Client
from meganode.sandbox.kubelets.layout import Addresses
from meganode.sandbox.sandbox import Sandbox
from meganode.sandbox.settings import CellPlace, Settings

_OFFERED_NAMESPACE = "default"
_DEFINITION_TIMEOUT_S = 120
_PROFILES = f"/apis/{CLUSTER_PROFILES.api_version}/namespaces/{names.NAMESPACE}/{CLUSTER_PROFILES.resource}"


def install(plane: ControlPlane, objects: Iterable[Mapping[str, Any]]) -> None:
    for each in objects:
        plane.apply(_path(each), each)


def prepare_cell(cell: Sandbox) -> dict[str, bytes]:
    """Lets a parent in, and returns the data of the Secret by which it does so."""
    plane, offers = cell.plane, cell.components.offers
    assert offers
    data = {
        names.OFFERS_URL_KEY: ",".join(offers.addresses).encode(),
        names.OFFERS_CA_KEY: offers.authority.certificate.read_bytes(),
        names.OFFERS_CERTIFICATE_KEY: offers.client.certificate.read_bytes(),
        names.OFFERS_PRIVATE_KEY: offers.client.key.read_bytes(),
    }
    if not cell.settings.has_api_server:
        url = cell.components.store_proxy_url.replace("unix:", "unixs:", 1)
        credentials = cell.components.store_credentials(Client.PARENT)
        _offer_directly(url, credentials)
        files = (Path(path).read_bytes() for path in credentials)
        return {**data, names.STORE_KEY: url.encode(), **dict(zip(names.STORE_TLS_KEYS, files, strict=True))}
    offered = {"name": _OFFERED_NAMESPACE, "labels": {names.OFFERED: "true"}}
    install(
        plane, [*manifests.cell_objects(), {"apiVersion": "v1", "kind": "Namespace", "metadata": offered}]
    )
    kubeconfig = plane.account_kubeconfig(names.NAMESPACE, names.PARENT_ACCOUNT, plane.url)
    return {**data, names.KUBECONFIG_KEY: kubeconfig.read_bytes()}


def register(parent: ControlPlane, cell: Settings, data: Mapping[str, bytes]) -> None:
    """A profile that exists keeps the labels and annotations that the user has given it."""
    assert cell.cell
    name = cell.cell.name
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": names.NAMESPACE},
        "data": {key: base64.b64encode(value).decode() for key, value in data.items()},
    }
    install(parent, [secret])
    profile = profiles.new_profile(name)
    profile["metadata"]["annotations"] = {names.POD_RANGES: ",".join(_pod_ranges(cell.cell))}
    parent.apply(f"{_PROFILES}/{name}", profile)


def wait_for_definition(parent: ControlPlane) -> None:
    parent.processes.wait_until_ready(
        API_SERVER, lambda: parent.get(_PROFILES) is not None, _DEFINITION_TIMEOUT_S
    )


def why_not_connected(parent: ControlPlane, name: str) -> str | None:
    if (found := parent.get(f"{_PROFILES}/{name}")) is None:
        return "it has no ClusterProfile"
    profile = profiles.Profile.decode(found)
    return None if profile.state is profiles.State.READY else profile.problem or "it has not been probed"


def _pod_ranges(place: CellPlace) -> list[str]:
    """That of simulated pods, and that of real ones."""
    prefix = Subnet(place.number, place.cells).ipv6(POD_NETWORK)
    return [f"{prefix.rstrip(':')}::/64", str(Addresses(place.number).pods)]


def _path(document: Mapping[str, Any]) -> str:
    version, kind, metadata = document["apiVersion"], document["kind"].lower(), document["metadata"]
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    scope = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
    resource = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
    return f"{root}{scope}/{resource}/{metadata['name']}"


def _offer_directly(store: str, credentials: StoreCredentials) -> None:
    from meganode.kube.client.connect import open_cluster

    def offered(_: str, value: bytes) -> bytes:
        namespace = pb.Namespace.FromString(value)
        namespace.metadata.labels[names.OFFERED] = "true"
        return namespace.SerializeToString()

    async def offer() -> None:
        async with open_cluster(store=store, store_tls=credentials.tls()) as cluster:
            await cluster.patch(NAMESPACES, _OFFERED_NAMESPACE, offered)

    uvloop.run(offer())
