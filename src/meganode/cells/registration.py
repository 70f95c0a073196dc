"""Adds a cell to a parent, or gives one new credentials."""

import base64
import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meganode.cells import names
from meganode.cells.connection import open_connection
from meganode.cells.profiles import new_profile
from meganode.cells.settings import Settings
from meganode.errors import MeganodeError
from meganode.kube.client.api.kubeconfig import Server, current_context
from meganode.kube.client.api.server import data_or_file
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.kube.client.connect import open_cluster
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.runtime.clock import REAL_CLOCK, Clock

# On a cell's Secret in the parent: the key of the Secret in the cell that its token came from.
_TOKEN_SECRET = names.PREFIX + "token-secret"
_TOKEN_WAIT_S, _TOKEN_POLL_S = 10, 0.1


async def add_cell(
    name: str,
    parent_kubeconfig: Path | None,
    cell_kubeconfig: Path,
    *,
    token: str,
    offers: Mapping[str, bytes],
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
    clock: Clock = REAL_CLOCK,
) -> None:
    """Of the cell's kubeconfig, the parent gets only the server's address and CA.

    Without a `token` it has the cell make one for the parent's account, and revokes the last that it made.
    """
    key, server = kinds.object_key(names.NAMESPACE, name), current_context([cell_kubeconfig]).server
    async with (
        open_cluster(kubeconfig=parent_kubeconfig) as parent,
        open_cluster(kubeconfig=cell_kubeconfig) as cell,
    ):
        if not await parent.get(kinds.NAMESPACES, names.NAMESPACE):
            raise MeganodeError("the parent is not set up; apply deploy/cells/parent.yaml to it")
        if not await cell.get(kinds.SERVICE_ACCOUNTS, f"{names.NAMESPACE}/{names.PARENT_ACCOUNT}"):
            raise MeganodeError("the cell is not set up; apply deploy/cells/cell.yaml to it")
        stored = await parent.get(kinds.SECRETS, key)
        secret = pb.Secret.FromString(stored.value if stored else b"")
        secret.metadata.namespace, secret.metadata.name = names.NAMESPACE, name
        earlier = secret.metadata.annotations.pop(_TOKEN_SECRET, "")
        made = "" if token else f"{names.NAMESPACE}/{names.PARENT_ACCOUNT}-{secrets.token_hex(4)}"
        try:
            if made:
                token = await _make_token(cell, made, clock)
                secret.metadata.annotations[_TOKEN_SECRET] = made
            for field in (names.STORE_KEY, *names.STORE_TLS_KEYS):
                secret.data.pop(field, None)
            secret.data.update({names.KUBECONFIG_KEY: _kubeconfig(server, token), **offers})
            await _try_out(name, dict(secret.data), clock)
        except MeganodeError:
            await _revoke(cell, made)
            raise
        if stored:
            await parent.update(kinds.SECRETS, key, stored.version, secret.SerializeToString())
        else:
            await parent.create(kinds.SECRETS, key, secret.SerializeToString())
        await _write_profile(parent, name, labels, annotations)
        await _revoke(cell, earlier)


async def _make_token(cell: Cluster, key: str, clock: Clock) -> str:
    namespace, name = kinds.split_key(key)
    annotations = {"kubernetes.io/service-account.name": names.PARENT_ACCOUNT}
    metadata = pb.ObjectMeta(namespace=namespace, name=name, annotations=annotations)
    request = pb.Secret(metadata=metadata, type="kubernetes.io/service-account-token")
    await cell.create(kinds.SECRETS, key, request.SerializeToString())
    deadline = clock.monotonic() + _TOKEN_WAIT_S
    while clock.monotonic() < deadline:
        stored = await cell.get(kinds.SECRETS, key)
        if stored and (token := pb.Secret.FromString(stored.value).data.get("token")):
            return token.decode()
        await clock.sleep(_TOKEN_POLL_S)
    raise MeganodeError(
        f"the cell made no token in {_TOKEN_WAIT_S} s. "
        "If it runs no token controller, give one with --token-file"
    )


async def _revoke(cell: Cluster, key: str) -> None:
    # The key comes from the parent, which must not get to choose what the cell's administrator deletes.
    if key.startswith(f"{names.NAMESPACE}/{names.PARENT_ACCOUNT}-"):
        try:
            await cell.delete(kinds.SECRETS, key)
        except ClusterError as error:
            if error.outcome is not Outcome.NOT_FOUND:
                raise


async def _try_out(name: str, secret: Mapping[str, bytes], clock: Clock) -> None:
    try:
        async with open_connection(Settings(), clock, name, secret) as connection:
            await connection.cluster.get(kinds.CONFIG_MAPS, names.IDENTITY)
    except MeganodeError as error:
        raise MeganodeError(
            f"the parent could not use cell {name}, so nothing was changed: {error}"
        ) from error


async def _write_profile(
    parent: Cluster, name: str, labels: Mapping[str, str], annotations: Mapping[str, str]
) -> None:
    def described(key: str, value: bytes) -> bytes:
        profile = json.loads(value)
        for field, added in (("labels", labels), ("annotations", annotations)):
            profile["metadata"].setdefault(field, {}).update(added)
        return json.dumps(profile).encode()

    key = kinds.object_key(names.NAMESPACE, name)
    if await parent.get(kinds.CLUSTER_PROFILES, key):
        await parent.patch(kinds.CLUSTER_PROFILES, key, described)
    else:
        await parent.create(
            kinds.CLUSTER_PROFILES, key, described(key, json.dumps(new_profile(name)).encode())
        )


def _kubeconfig(server: Server, token: str) -> bytes:
    authority = data_or_file(server.certificate_authority_data, server.certificate_authority)
    cluster: dict[str, Any] = {
        "server": server.server,
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "insecure-skip-tls-verify": server.insecure_skip_tls_verify,
        "tls-server-name": server.tls_server_name,
        "proxy-url": server.proxy_url,
    }
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "cell", "cluster": {field: value for field, value in cluster.items() if value}}
        ],
        "users": [{"name": "parent", "user": {"token": token}}],
        "contexts": [{"name": "cell", "context": {"cluster": "cell", "user": "parent"}}],
        "current-context": "cell",
    }
    return json.dumps(kubeconfig).encode()
