"""The network between cells, with namespaces that stand for real nodes and their pods."""

import socket
from contextlib import ExitStack, contextmanager

import pytest

from meganode.sandbox.components.control_plane import ControlPlane
from meganode.sandbox.kubelets.backbone import Backbone
from meganode.sandbox.kubelets.layout import Addresses
from meganode.sandbox.kubelets.namespaces import NetworkNamespace
from meganode.sandbox.kubelets.network import Network

PORT = 8080


def pod_address(number):
    return str(Addresses(number).pods[2])


@contextmanager
def cell(backbone, directory, number):
    """Yields its one node, which has a pod's address too."""
    with ControlPlane(directory) as plane:
        network = Network(plane, directory, Addresses(number))
        node = network.add_node(0)
        node.ip(f"address add {pod_address(number)}/128 dev lo")
        network.route(next(network.addresses.pods.subnets(new_prefix=96)), 0)
        plane.hold(backbone.link(network))
        yield node


def connect(node, source, target):
    return node.call(lambda: socket.create_connection((target, PORT), 30, (source, 0)))


def test_pods_of_two_cells_see_each_others_own_addresses_whenever_both_run(tmp_path):
    with ExitStack() as stack:
        backbone = Backbone(stack.enter_context(NetworkNamespace()))
        first = stack.enter_context(cell(backbone, tmp_path, 1))
        for _ in range(2):
            with (
                cell(backbone, tmp_path, 64) as last,
                last.call(lambda: socket.create_server(("::", PORT), family=socket.AF_INET6)) as server,
            ):
                for target in (pod_address(64), str(Addresses(64).node(0))):
                    with connect(first, pod_address(1), target), server.accept()[0] as accepted:
                        assert accepted.getpeername()[0] == pod_address(1)
                assert_unreachable(first, str(Addresses(64).pods[-1]))
            assert_unreachable(first, pod_address(64))


def assert_unreachable(node, target):
    with pytest.raises(OSError, match=r"Network is unreachable|No route to host"):
        connect(node, pod_address(1), target)
