"""The nodes' network: a router with NAT64, and an IPv4-only host. None of it has a link to this machine."""

import socket
from ipaddress import IPv6Network
from pathlib import Path

from meganode.sandbox.components.control_plane import ControlPlane
from meganode.sandbox.files import private_directory, write_private
from meganode.sandbox.kubelets import layout
from meganode.sandbox.kubelets.namespaces import NetworkNamespace
from meganode.sandbox.kubelets.requirements import system_program
from meganode.sandbox.supervisor.component import Component
from meganode.sandbox.supervisor.processes import Command

NAT64 = "nat64"
TEST_HOST = "ipv4-host"
TEST_PAGE = "Hello from the IPv4-only host\n"

# Nobody else hands out addresses here, and looking for duplicates would keep each link silent for a second.
_NO_DUPLICATE_DETECTION = {"ipv6/conf/all/accept_dad": 0, "ipv6/conf/default/accept_dad": 0}


def make_router(namespace: NetworkNamespace) -> None:
    namespace.set({**_NO_DUPLICATE_DETECTION, "ipv6/conf/all/forwarding": 1, "ipv4/ip_forward": 1})
    namespace.ip("link set lo up")


class Network:
    def __init__(self, plane: ControlPlane, directory: Path, addresses: layout.Addresses) -> None:
        self._plane, self._directory, self.addresses = plane, directory, addresses
        self.router = plane.hold(NetworkNamespace())
        make_router(self.router)
        self.router.ip(
            # A bridge with no address of its own changes it as ports join.
            "link add nodes address 02:00:00:00:00:01 up type bridge mcast_snooping 0",
            f"address add {addresses.router}/{addresses.nodes.prefixlen} dev nodes",
        )

    def listen(self, port: int) -> socket.socket:
        """At the router's address, for a server that runs outside."""
        return self.router.call(
            lambda: socket.create_server((str(self.addresses.router), port), family=socket.AF_INET6)
        )

    def add_node(self, number: int) -> NetworkNamespace:
        node, port = self._plane.hold(NetworkNamespace()), self.addresses.node_name(number)
        node.set(_NO_DUPLICATE_DETECTION)
        self.router.ip(
            f"link add {port} master nodes up type veth peer name eth0 netns {node.path}", peers=[node]
        )
        node.ip(
            "link set lo up",
            "link set eth0 up",
            f"address add {self.addresses.node(number)}/{self.addresses.nodes.prefixlen} dev eth0",
            f"route add default via {self.addresses.router}",
        )
        return node

    def route(self, prefix: IPv6Network, number: int) -> None:
        self.router.ip(f"route replace {prefix} via {self.addresses.node(number)}")

    def nat64(self) -> Component:
        self.router.ip(
            "tuntap add nat64 mode tun",
            "link set nat64 up",
            f"route add {layout.NAT64_PREFIX} dev nat64",
            f"route add {layout.NAT64_POOL} dev nat64",
        )
        settings = (
            "tun-device nat64\n"
            f"prefix {layout.NAT64_PREFIX}\n"
            f"ipv4-addr {layout.NAT64_POOL[1]}\n"
            f"dynamic-pool {layout.NAT64_POOL}\n"
        )
        file = write_private(self._directory / "tayga.conf", settings)
        command: Command = [system_program("tayga"), "-d", "--config", file]
        return Component(NAT64, command, in_namespace=self.router.call)

    def test_host(self) -> Component:
        host = self._plane.hold(NetworkNamespace())
        gateway, length = layout.TEST_NETWORK[1], layout.TEST_NETWORK.prefixlen
        host.set({"ipv6/conf/all/disable_ipv6": 1, "ipv6/conf/default/disable_ipv6": 1})
        self.router.ip(
            f"link add ipv4 up type veth peer name eth0 netns {host.path}",
            f"address add {gateway}/{length} dev ipv4",
            peers=[host],
        )
        host.ip(
            "link set lo up",
            "link set eth0 up",
            f"address add {layout.TEST_HOST}/{length} dev eth0",
            f"route add {layout.NAT64_POOL} via {gateway}",
        )
        pages = private_directory(self._directory / TEST_HOST)
        write_private(pages / "index.html", TEST_PAGE)
        server: Command = [system_program("busybox"), "httpd", "-f", "-c", "/dev/null", "-h", pages]
        return Component(TEST_HOST, [*server, "-p", f"{layout.TEST_HOST}:80"], in_namespace=host.call)
