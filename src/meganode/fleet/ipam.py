"""The IPv4 addresses of simulated pods and nodes.

IPv6 has room for a pod's whole version, which no other pod ever has. IPv4 has not, so the version is only a
hint: the pod gets the address at that place in the range unless it is taken. Since versions that are close
never share a place, two fleets that start pods at the same moment do not choose the same address.

What is taken is read from the objects, so a restart loses nothing. A deletion does not say which address it
frees, and to remember that would cost memory for each pod. Instead addresses are collected like garbage:
when a quarter of the range has been used, the objects are listed, and what two such lists lacked is free
again. The second list protects an address whose write was still on its way during the first.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meganode.errors import MeganodeError
from meganode.fleet.ipv4 import ADDRESSES_PER_FIRST_OCTET, Allocator
from meganode.kube.client.cluster import Cluster, ClusterError
from meganode.kube.types.kinds import Kind
from meganode.runtime.clock import Clock

_CHECK_INTERVAL_S = 5.0
_log = logging.getLogger(__name__)
_SUBNETS_MAX = 256


class Subnet(NamedTuple):
    """One of `parts` equal parts of the fleet's ranges, numbered from 1, for clusters on one network."""

    number: int = 1
    parts: int = 1

    def ipv6(self, network: str) -> str:
        """Its own /64 beside one of those in `identifiers`."""
        return network if self.parts == 1 else f"{network.removesuffix(':')}0:{self.number:x}:"

    def ipv4(self, first_octet: int, octets: int) -> Allocator:
        size = octets * ADDRESSES_PER_FIRST_OCTET // self.parts
        return Allocator(first_octet, size, (self.number - 1) * size)


WHOLE = Subnet()


def parse_subnet(text: str) -> Subnet:
    found = re.fullmatch("([0-9]{1,3})/([0-9]{1,3})", text)
    if not (found and 1 <= int(found[1]) <= int(found[2]) <= _SUBNETS_MAX):
        raise MeganodeError(f"{text!r} is not K/N, with K from 1 to N and N up to {_SUBNETS_MAX}")
    return Subnet(int(found[1]), int(found[2]))


# Both are in 240.0.0.0/4, which is reserved, and routed neither on the internet nor in most private networks.
def for_pods(subnet: Subnet = WHOLE) -> Allocator:
    """30 million addresses in 240.0.0.0/5."""
    return subnet.ipv4(240, 8)


def for_nodes(subnet: Subnet = WHOLE) -> Allocator:
    """15 million addresses in 248.0.0.0/6."""
    return subnet.ipv4(248, 4)


async def collect_garbage(
    allocator: Allocator,
    cluster: Cluster,
    kind: Kind,
    mark: Callable[[Sequence[bytes | None]], object],
    clock: Clock,
) -> None:
    """Runs until cancelled. Start it once the watch has marked what the first list holds."""
    while True:
        in_use = allocator.marked
        while allocator.marked - in_use < allocator.size // 4:
            await clock.sleep(_CHECK_INTERVAL_S)
        allocator.age()
        while True:
            try:
                async for page in cluster.pages(kind):
                    mark(page.values)
                    await asyncio.sleep(0)
                break
            except ClusterError as error:
                _log.warning("cannot list %s to find free IPv4 addresses: %s", kind.resource, error)
                await clock.sleep(_CHECK_INTERVAL_S)
