"""The store, kube-apiserver and kube-controller-manager, as children in one directory."""

import json
import secrets
import ssl
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from ipaddress import IPv6Network
from pathlib import Path
from typing import Self, TypeVar

from meganode.gateway.clients.labels import SIMULATOR_USER
from meganode.kube.client.store_shards import SHARDED_KINDS
from meganode.sandbox.components import binaries
from meganode.sandbox.files import private_directory, write_private
from meganode.sandbox.pki.certificates import Authority, ensure_key
from meganode.sandbox.pki.kubeconfig import write_kubeconfig
from meganode.sandbox.settings import shard_name
from meganode.sandbox.supervisor import addresses
from meganode.sandbox.supervisor.component import Component
from meganode.sandbox.supervisor.processes import MEGANODE, START_TIMEOUT_S, Command, Supervisor

STORE = "store"
STORES = (STORE, *map(shard_name, SHARDED_KINDS))
API_SERVER = "kube-apiserver"
CONTROLLER_MANAGER = "kube-controller-manager"

_SERVICE_NETWORK = IPv6Network("fd00:10:96::/112")
KUBERNETES_SERVICE = _SERVICE_NETWORK[1]
_ACCOUNT_TOKEN_LIFETIME_S = 3650 * 24 * 3600
# Go collects whenever its heap doubles; these start small, and would spend much of their time on it.
_GO_ENVIRONMENT = {"GOGC": "200"}
# The fleet has a name of its own, which tells its requests apart in an audit log.
# The gateway knows the controller manager by its name.
_ADMINISTRATORS = {
    "admin": "admin",
    "fleet": "fleet",
    SIMULATOR_USER: SIMULATOR_USER,
    CONTROLLER_MANAGER: "system:kube-controller-manager",
}

T = TypeVar("T")


class ControlPlane:
    """A cluster's directory, keys and addresses, and the components that every cluster is built on.

    With `has_front_door`, clients use `url`, where a gateway must listen, and not kube-apiserver's own.
    With `has_proxy` a proxy must listen there, and our own programs go around it, to `own_url`.
    Flags given to a method come last, so they override ours. The `start_` methods are for benchmarks and
    tests that run one component at a time. `processes.stop(name)` ends one, so that it can start again.
    """

    def __init__(
        self,
        directory: Path,
        *,
        store_url: str | None = None,
        kube_binaries: Path | None = None,
        has_front_door: bool = False,
        has_proxy: bool = False,
    ) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory = directory.absolute()
        self._kube_binaries, self._has_front_door = kube_binaries, has_front_door
        self._has_proxy = has_proxy
        self._resources = ExitStack()
        self.store_url = store_url or self.socket_url(STORE)
        self.processes = Supervisor(self.directory / "logs")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            self.processes.stop_all()

    def hold(self, resource: AbstractContextManager[T]) -> T:
        """Keeps it until every child has stopped."""
        return self._resources.enter_context(resource)

    def socket_url(self, name: str) -> str:
        """A URL for a child to listen on, which only this user can reach."""
        path = private_directory(self.directory / "sockets") / f"{name}.sock"
        path.unlink(missing_ok=True)
        return self.hold(addresses.socket_url(path))

    def reserve_port(self, preferred: int = 0) -> int:
        """A loopback port for a child to listen on."""
        return self.hold(addresses.reserved_port(preferred))

    def remembered_port(self, file_name: str) -> int:
        """The port that the last run noted in this file if it is free, and otherwise a new one."""
        record = self.directory / file_name
        last = record.read_text() if record.exists() else ""
        port = self.reserve_port(int(last) if last.isdecimal() else 0)
        write_private(record, str(port))
        return port

    def start_store(self, *flags: str, environment: Mapping[str, str] | None = None) -> None:
        self.processes.run(self.store(STORE, self.store_url, *flags, environment=environment))

    def start_api_server(self, *flags: str, environment: Mapping[str, str] | None = None) -> None:
        self.processes.run(self.api_server(*flags, environment=environment))

    def start_controller_manager(self, *flags: str) -> None:
        """Does not wait, since `flags` may turn off the controller that shows it to be ready."""
        self.processes.launch(self.controller_manager(*flags))

    def wait_until_serving(self, name: str, url: str, tls: ssl.SSLContext | None = None) -> None:
        self.processes.wait_until_ready(name, readyz(url, tls), START_TIMEOUT_S)

    def store(
        self, name: str, url: str, *flags: str, environment: Mapping[str, str] | None = None
    ) -> Component:
        data = private_directory(self.directory / name)
        command = [*MEGANODE, "store", f"--listen-client-urls={url}", f"--data-dir={data}", *flags]
        return Component(name, command, is_ready=readyz(url), environment=environment or {}, grace_s=30)

    def api_server(self, *flags: str, environment: Mapping[str, str] | None = None) -> Component:
        serving = self.authority.issue(API_SERVER)
        users = "".join(
            f"{self._token(name)},{user},{name},system:masters\n" for name, user in _ADMINISTRATORS.items()
        )
        tokens = write_private(self.keys / "tokens.csv", users)
        # A second --etcd-servers would add to the first, and not override it.
        names_store = any(flag.startswith("--etcd-servers=") for flag in flags)
        command: Command = [
            self.program(API_SERVER),
            *([] if names_store else [f"--etcd-servers={self.store_url}"]),
            f"--bind-address={addresses.LOOPBACK}",
            f"--secure-port={self.port}",
            f"--tls-cert-file={serving.certificate}",
            f"--tls-private-key-file={serving.key}",
            f"--client-ca-file={self.authority.certificate}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=Node,RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self._service_account_key}",
            f"--service-account-signing-key-file={self._service_account_key}",
            # Simulated pods have IPv6 addresses, so a Service finds them only if IPv6 comes first.
            f"--service-cluster-ip-range={_SERVICE_NETWORK},10.96.0.0/16",
            # Endpoints may not name a loopback address.
            f"--advertise-address={addresses.LOOPBACK}",
            "--endpoint-reconciler-type=none",
            "--allow-privileged",
            "--profiling=false",
            *flags,
        ]
        # No grace: it has no state to save, and would wait a minute for its watchers to leave.
        return Component(
            API_SERVER,
            command,
            needs=STORES,
            is_ready=self._serves(self.server_url, "/readyz", "/api/v1/namespaces/default"),
            environment={**_GO_ENVIRONMENT, **(environment or {})},
        )

    def controller_manager(self, *flags: str) -> Component:
        command: Command = [
            self.program(CONTROLLER_MANAGER),
            f"--kubeconfig={self._write_kubeconfig(CONTROLLER_MANAGER)}",
            "--secure-port=0",
            "--leader-elect=false",
            f"--root-ca-file={self.authority.certificate}",
            f"--service-account-private-key-file={self._service_account_key}",
            f"--cluster-signing-cert-file={self.authority.certificate}",
            f"--cluster-signing-key-file={self.authority.key}",
            f"--flex-volume-plugin-dir={self.directory / 'volume-plugins'}",
            # At the default of 20 a second, a Deployment of 1,000 takes most of a minute to create.
            "--kube-api-qps=5000",
            "--kube-api-burst=10000",
            *flags,
        ]
        return Component(
            CONTROLLER_MANAGER,
            command,
            needs=[API_SERVER],
            # Admission lets pods be created only once their service account exists.
            is_ready=self._serves(self.own_url, "/api/v1/namespaces/default/serviceaccounts/default"),
            environment=_GO_ENVIRONMENT,
        )

    def program(self, name: str) -> Path:
        return binaries.locate(name, self._kube_binaries)

    def get(self, path: str) -> bytes | None:
        """What the cluster answers us at `path`, or None unless that is a 200."""
        return self._request("GET", self.own_url, path)

    def answers_users(self) -> bool:
        return self._request("GET", self.url, "/version") is not None

    def get_at_api_server(self, path: str) -> bytes | None:
        """The same before the gateway has started."""
        return self._request("GET", self.server_url, path)

    def delete(self, path: str) -> None:
        self._request("DELETE", self.own_url, path)

    def apply(self, path: str, document: object) -> None:
        """Applies an object on the server, at kube-apiserver itself."""
        target = f"{path}?fieldManager=meganode&force=true"
        if self._request("PATCH", self.server_url, target, document, "apply-patch+yaml") is None:
            raise self.processes.children[API_SERVER].failure(f"did not accept {path}")

    def create(self, collection: str, document: object) -> bool:
        """Whether kube-apiserver created it."""
        return self._request("POST", self.server_url, collection, document) is not None

    def merge(self, path: str, patch: object) -> bool:
        """Whether kube-apiserver took the merge patch."""
        return self._request("PATCH", self.server_url, path, patch, "merge-patch+json") is not None

    def account_kubeconfig(self, namespace: str, name: str, url: str) -> Path:
        """With a new token of a service account, and so with its rights alone."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        request = {"spec": {"expirationSeconds": _ACCOUNT_TOKEN_LIFETIME_S}}
        if (answer := self._request("POST", self.server_url, path, request)) is None:
            raise self.processes.children[API_SERVER].failure(f"did not answer at {path}")
        user = {"token": json.loads(answer)["status"]["token"]}
        return write_kubeconfig(self.keys / f"{name}.kubeconfig", url, self.authority.certificate, name, user)

    @cached_property
    def authority(self) -> Authority:
        return Authority(self.keys)

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.authority.certificate)

    @cached_property
    def url(self) -> str:
        """The cluster's address."""
        return f"https://{addresses.LOOPBACK}:{self._remembered_port}"

    @property
    def own_url(self) -> str:
        """The address for the simulator and the stock controllers."""
        return self.server_url if self._has_proxy else self.url

    @cached_property
    def server_url(self) -> str:
        """kube-apiserver's own address."""
        return f"https://{addresses.LOOPBACK}:{self.port}"

    @cached_property
    def token(self) -> str:
        """The administrator's. A client certificate would cost kube-apiserver a signature check a request."""
        return self._token("admin")

    @cached_property
    def kubeconfig(self) -> Path:
        """The administrator's kubeconfig. It names no other file, so it can be copied."""
        return self._write_kubeconfig("admin")

    @cached_property
    def own_kubeconfig(self) -> Path:
        """With the administrator's rights, for whatever the report must not count as the user's."""
        return self._write_kubeconfig(SIMULATOR_USER)

    @cached_property
    def fleet_kubeconfig(self) -> Path:
        return self._write_kubeconfig("fleet")

    @cached_property
    def keys(self) -> Path:
        return private_directory(self.directory / "keys")

    @cached_property
    def _service_account_key(self) -> Path:
        path = self.keys / "service-accounts.key"
        ensure_key(path)
        return path

    @cached_property
    def port(self) -> int:
        """kube-apiserver's."""
        return self.reserve_port() if self._has_front_door or self._has_proxy else self._remembered_port

    @cached_property
    def _remembered_port(self) -> int:
        """Last time's port if it is free, so that copies of the kubeconfig go on working."""
        return self.remembered_port("port")

    def _request(
        self, method: str, url: str, path: str, document: object = None, media_type: str = "json"
    ) -> bytes | None:
        headers, body = {"Authorization": f"Bearer {self._token(SIMULATOR_USER)}"}, None
        if document is not None:
            headers["Content-Type"], body = f"application/{media_type}", json.dumps(document).encode()
        return addresses.http_request(method, url, path, tls=self.tls, headers=headers, body=body)

    def _token(self, name: str) -> str:
        path = self.keys / f"{name}.token"
        return (path if path.exists() else write_private(path, secrets.token_urlsafe(32))).read_text()

    def _write_kubeconfig(self, name: str) -> Path:
        path, user = self.keys / f"{name}.kubeconfig", {"token": self._token(name)}
        url = self.url if name == "admin" else self.own_url
        return write_kubeconfig(path, url, self.authority.certificate, f"meganode-{name}", user)

    def _serves(self, url: str, *paths: str) -> Callable[[], bool]:
        return lambda: all(self._request("GET", url, path) is not None for path in paths)


def readyz(url: str, tls: ssl.SSLContext | None = None) -> Callable[[], bool]:
    return lambda: addresses.http_get(url, "/readyz", tls=tls) is not None
