"""The router between the routers of cells, by which a pod in one reaches a pod in another.

    kubelet-0 ── cell-1's router ──┐
                                   ├── the backbone
    kubelet-1 ── cell-2's router ──┘

It knows two prefixes of each cell, and nothing of nodes. No address is translated.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from meganode.sandbox.kubelets import layout
from meganode.sandbox.kubelets.namespaces import NetworkNamespace
from meganode.sandbox.kubelets.network import Network, make_router

# The two ends of every link.
_BACKBONE_END, _CELL_END = "fe80::1", "fe80::2"


class Backbone:
    def __init__(self, namespace: NetworkNamespace) -> None:
        self._namespace = namespace
        make_router(namespace)
        # From this address, which no cell has, it tells a pod that a stopped cell is unreachable.
        namespace.ip(f"address add {layout.Addresses().router}/128 dev lo")

    @contextmanager
    def link(self, cell: Network) -> Iterator[None]:
        own, port = (cell.addresses.nodes, cell.addresses.pods), f"cell-{cell.addresses.cell}"
        self._namespace.ip(
            f"link add {port} up type veth peer name backbone netns {cell.router.path}", peers=[cell.router]
        )
        try:
            cell.router.ip(
                "link set backbone up",
                f"address add {_CELL_END}/64 dev backbone",
                # Or a packet for a prefix that no node has would go back and forth.
                f"route add unreachable {cell.addresses.pods}",
                f"route add {layout.ALL_NODES} via {_BACKBONE_END} dev backbone",
                f"route add {layout.ALL_PODS} via {_BACKBONE_END} dev backbone",
            )
            self._namespace.ip(
                f"address add {_BACKBONE_END}/64 dev {port}",
                *(f"route add {prefix} via {_CELL_END} dev {port}" for prefix in own),
            )
            yield
        finally:
            # The kernel removes a namespace's links some time after it ends, and the cell may be back sooner.
            self._namespace.ip(f"link delete {port}")
