"""A cluster's real nodes, and what joins them to its control plane, in the order in which they start."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from ipaddress import IPv6Network
from pathlib import Path

from meganode.errors import MeganodeError
from meganode.sandbox.components import haproxy
from meganode.sandbox.components.control_plane import API_SERVER, KUBERNETES_SERVICE, ControlPlane
from meganode.sandbox.components.gateway import GATEWAY, Gateway
from meganode.sandbox.files import private_directory, write_private
from meganode.sandbox.kubelets import cgroups, image, layout, node, status
from meganode.sandbox.kubelets.network import Network
from meganode.sandbox.kubelets.node_config import NET_CONTROLLER, write_config
from meganode.sandbox.kubelets.requirements import system_program
from meganode.sandbox.report.samples import Counts
from meganode.sandbox.supervisor.component import Component
from meganode.sandbox.supervisor.processes import MEGANODE, Command

DIRECTORY = "kubelets"

_READY_TIMEOUT_S = 180
_POLL_INTERVAL_S = 0.2
_STOP_GRACE_S = 30
_SERVICE_HOSTS = (str(KUBERNETES_SERVICE), "kubernetes", "kubernetes.default", "kubernetes.default.svc")


class Kubelets:
    def __init__(
        self,
        plane: ControlPlane,
        addresses: layout.Addresses,
        count: int,
        images: Sequence[Path],
        users_flags: Mapping[str, Sequence[str]],
    ) -> None:
        self._plane, self._addresses, self._users_flags = plane, addresses, users_flags
        self._images = [path.absolute() for path in images]
        self._directory = private_directory(plane.directory / DIRECTORY)
        self._started_at: float | None = None
        self.last_counts = Counts()
        self.names = [addresses.node_name(number) for number in range(count)]
        # A node that is killed leaves its cgroups behind, so look for those both before and after.
        cgroups.remove_abandoned()
        plane.hold(ExitStack()).callback(node.wait_briefly, cgroups.remove_abandoned)
        self.network = Network(plane, self._directory, addresses)
        # How real nodes and their pods name the cluster.
        self.cluster_hosts = (str(addresses.router), *_SERVICE_HOSTS)

    def api_server_flags(self) -> list[str]:
        return [
            # The router has no kube-proxy, so a webhook is called at a pod's address.
            "--enable-aggregator-routing",
            # The `kubernetes` Service leads to HAProxy, which has the same port at this address.
            f"--advertise-address={self._addresses.router}",
            "--endpoint-reconciler-type=lease",
        ]

    @property
    def router_fd(self) -> int:
        """The namespace from which nodes and pods can be reached."""
        return self.network.router.descriptor

    def _net_controller(self, cluster_flag: str, environment: Mapping[str, str]) -> Component:
        plane = self._plane
        serving = plane.authority.issue(NET_CONTROLLER)
        flags = [
            cluster_flag,
            f"--cluster-cidr={self._addresses.pods}",
            f"--listen={plane.socket_url(NET_CONTROLLER).replace('unix:', 'unixs:', 1)}",
            f"--tls-cert-file={serving.certificate}",
            f"--tls-private-key-file={serving.key}",
            f"--client-ca-file={plane.authority.certificate}",
        ]
        # Given time, it gives up its Lease, and the next run need not wait for that to expire.
        return Component(
            NET_CONTROLLER,
            [*MEGANODE, "net", "controller", *flags],
            needs=[API_SERVER, GATEWAY],
            environment=environment,
            grace_s=5,
        )

    def components(
        self, cluster_flag: str, environment: Mapping[str, str], gateway: Gateway
    ) -> Iterator[Component]:
        """The flag and the environment tell the network controller how to reach the cluster."""
        plane, network = self._plane, self.network
        yield self._net_controller(cluster_flag, environment)
        yield network.nat64()
        yield network.test_host()
        yield self._haproxy(gateway)
        built = write_private(self._directory / "busybox.tar", image.build_archive(system_program("busybox")))
        server = f"https://[{self._addresses.router}]:{plane.port}"
        images = [built, *self._images]
        for number, name in enumerate(self.names):
            config = write_config(
                plane, self._directory, self._addresses, number, server, images, self._users_flags
            )
            yield Component(
                name,
                _module(node.__name__, config),
                needs=[API_SERVER, GATEWAY],
                prepare=self._note_start,
                in_namespace=network.add_node(number).call,
                grace_s=_STOP_GRACE_S,
                counts_descendants=True,
            )

    def _note_start(self) -> None:
        self._started_at = self._started_at or time.time()

    def wait_until_ready(self) -> None:
        """Also routes each node's prefix to it, as a cloud provider would."""
        assert self._started_at is not None
        plane, deadline = self._plane, time.monotonic() + _READY_TIMEOUT_S
        for number, name in enumerate(self.names):
            while why := status.why_unready(found := status.read_node(plane.get, name), self._started_at):
                if time.monotonic() > deadline:
                    logs = plane.directory / "logs" / name
                    raise MeganodeError(f"{name} was not ready after {_READY_TIMEOUT_S} s: {why}. See {logs}")
                plane.processes.sleep(_POLL_INTERVAL_S)
            assert found is not None
            self.network.route(IPv6Network(found["spec"]["podCIDR"]), number)
        # From now on nodes keep their last rules without it, which a user may want to see.
        plane.processes.children[NET_CONTROLLER].is_optional = True

    def count(self) -> Counts:
        """The last counts stand while kube-apiserver does not answer."""
        if self._started_at is not None:
            with suppress(ConnectionError):
                self.last_counts = status.count(self._plane.get, self.names, self._started_at)
        return self.last_counts

    def _haproxy(self, gateway: Gateway) -> Component:
        """It listens in the router's namespace, and connects from this machine's."""
        plane = self._plane
        return haproxy.component(
            plane,
            system_program("haproxy"),
            plane.hold(self.network.listen(plane.port)),
            gateway_urls=[gateway.url],
            serving=plane.authority.issue(haproxy.HAPROXY, hosts=self.cluster_hosts),
            front_proxy=gateway.issue_to_haproxy(),
            # Behind a front door, kube-apiserver is no fallback: its certificate lacks those names.
            api_server_urls=[plane.url],
            configuration="haproxy-front-door.cfg" if gateway.is_front_door else "haproxy.cfg",
        )


def _module(name: str, argument: str | Path) -> Command:
    return [sys.executable, "-P", "-m", name, argument]
