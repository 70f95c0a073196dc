"""A control plane's keyspace in a store that it shares with others, and its programs' certificates."""

import enum
import sys
from pathlib import Path

from meganode.kube.client.store_credentials import StoreCredentials
from meganode.sandbox.pki.certificates import Authority
from meganode.sandbox.supervisor.addresses import LOOPBACK
from meganode.sandbox.supervisor.component import Component

STORE_PROXY = "store-proxy"

_FORWARDER = Path(__file__).with_name("forwarder.py")


class Client(enum.StrEnum):
    """The start of a certificate's common name."""

    API_SERVER = "kube-apiserver"
    DIRECT = "meganode-direct"
    PARENT = "meganode-parent"
    # The store confines these to the keys that they need.
    GATEWAY = "meganode-gateway"
    DECLARED_GATEWAY = "meganode-declared-gateway"
    CONTROLLER = "meganode-controller"


class Tenant:
    def __init__(self, name: str, authority: Authority, port: int, hiding_port: int) -> None:
        self.name, self._authority, self._port = name, authority, port
        self.url, self.hiding_url = (f"https://{LOOPBACK}:{each}" for each in (port, hiding_port))
        self.common_names = {client: f"{client}:{name}" for client in Client}
        self._issued: dict[Client, StoreCredentials] = {}

    def credentials(self, client: Client) -> StoreCredentials:
        if client not in self._issued:
            pair = self._authority.issue(self.common_names[client], hosts=[self.name])
            files = pair.certificate, pair.key, self._authority.certificate
            self._issued[client] = StoreCredentials(*map(str, files))
        return self._issued[client]

    def proxy(self, socket_url: str) -> Component:
        """The parent's way to a cell with no kube-apiserver. Unlike the store, it fails with the cell."""
        path = socket_url.removeprefix("unix://")
        command = [sys.executable, "-I", "-S", str(_FORWARDER), path, str(self._port)]
        return Component(STORE_PROXY, command, is_ready=Path(path).is_socket)
