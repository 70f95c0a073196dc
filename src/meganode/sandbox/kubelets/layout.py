"""The names and addresses of real nodes. Clusters share no network unless they are cells of one parent."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Address, IPv6Network

LABEL = "meganode/real"
IMAGE = "localhost/busybox:meganode"

# Each cluster has a /64 of both.
ALL_NODES = IPv6Network("fd6d:6e10::/48")
ALL_PODS = IPv6Network("fd6d:6e20::/48")

# tayga translates only global addresses under the well-known prefix.
NAT64_PREFIX = IPv6Network("fd6d:6e64::/96")
NAT64_POOL = IPv4Network("10.64.0.0/16")
TEST_NETWORK = IPv4Network("203.0.113.0/24")
TEST_HOST = TEST_NETWORK[2]


@dataclass(frozen=True)
class Addresses:
    """Those of the cell with this number, or with 0, of a cluster that is no cell."""

    cell: int = 0
    cells: int = 1

    @property
    def nodes(self) -> IPv6Network:
        return IPv6Network((ALL_NODES[self.cell << 64], 64))

    @property
    def pods(self) -> IPv6Network:
        return IPv6Network((ALL_PODS[self.cell << 64], 64))

    @property
    def router(self) -> IPv6Address:
        return self.nodes[1]

    def node(self, number: int) -> IPv6Address:
        return self.nodes[0x100 + number]

    def node_name(self, number: int) -> str:
        """Real nodes are dealt to the cells in turn, and are numbered in that order."""
        return f"kubelet-{number * self.cells + max(self.cell - 1, 0)}"
