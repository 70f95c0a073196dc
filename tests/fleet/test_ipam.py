import asyncio
import random
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

import numpy as np

from meganode.fleet import identifiers, ipam
from meganode.fleet.ipv4 import Allocator
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import NODES, PODS
from tests.fleet.test_pods import add_pod, phase, pod
from tests.support.clock import advance_until
from tests.support.kube.fake_cluster import FakeCluster
from tests.support.loops import on_asyncio
from tests.support.sandbox.fleets import running_fleet


def take(allocator, *hints):
    return [text.decode() for text in allocator.texts(allocator.allocate(np.array(hints))).tolist()]


def pod_with(*addresses, name="p"):
    return pb.Pod(metadata={"name": name}, status={"podIPs": [{"ip": each} for each in addresses]})


def test_subnets_follow_one_another_and_each_reads_only_its_own():
    subnets = [ipam.parse_subnet(f"{number}/11") for number in range(1, 12)]
    ends = [take(each, 0, each.size - 1) for each in map(ipam.for_pods, subnets)]
    everything = [address for pair in ends for address in pair]
    assert everything == sorted(set(everything))
    assert IPv4Address(everything[-1]) in IPv4Network("240.0.0.0/5")
    for subnet, own in zip(subnets, ends, strict=True):
        restarted = ipam.for_pods(subnet)
        restarted.mark_pods([pod_with(each).SerializeToString() for each in everything])
        assert restarted.marked == 2
        assert not set(take(restarted, 0, restarted.size - 1)) & set(own)
        [text] = identifiers.addresses(subnet.ipv6(identifiers.POD_NETWORK), np.array([7])).astype(str)
        assert str(IPv6Address(text)) == text
        assert IPv6Address(text) in IPv6Network(f"fd6d:6e00:0:{subnet.number:x}::/64")


def test_each_range_keeps_to_its_network_and_reads_what_it_writes():
    for make, network in ((ipam.for_pods, "240.0.0.0/5"), (ipam.for_nodes, "248.0.0.0/6")):
        first, restarted = make(), make()
        hints = [0, first.size - 1, *random.Random(1).sample(range(1, first.size - 1), 200)]
        addresses = take(first, *hints)
        assert all(IPv4Address(each) in IPv4Network(network) and len(each) == 15 for each in addresses)
        restarted.mark_pods([pod_with("fd00::1", each).SerializeToString() for each in addresses] + [None])
        assert restarted.marked == len(hints)
        assert not set(take(restarted, *hints)) & set(addresses)


def test_addresses_of_others_mark_nothing():
    allocator = ipam.for_pods()
    others = ["10.0.0.1", "239.255.255.255", "248.100.100.100", "240.099.100.100", "240.100.256.100", ""]
    allocator.mark_pods([pod_with(*others, "240:100:100::10", "xxx.100.100.100").SerializeToString()])
    assert allocator.marked == 0


def test_a_million_pods_whose_versions_share_places_all_differ():
    allocator = ipam.for_pods()
    hints = np.add.outer(np.arange(4) * allocator.size, np.arange(250_000)).ravel()
    assert allocator.allocate(hints).all()
    assert allocator.marked == 1_000_000


def test_a_full_range_gives_no_address_rather_than_one_that_is_taken():
    *addresses, last = take(Allocator(240, 100), *[7] * 101)
    assert (len(set(addresses) - {""}), last) == (100, "")


@on_asyncio
async def test_live_pods_never_share_an_address_though_the_range_is_used_many_times_over(clock):
    cluster, allocator, rng = FakeCluster(), Allocator(240, 200), random.Random(2)
    collector = asyncio.create_task(
        ipam.collect_garbage(allocator, cluster, PODS, allocator.mark_pods, clock)
    )
    live = {}
    for number in range(100):
        for at, address in enumerate(take(allocator, *rng.choices(range(1 << 40), k=20))):
            assert address
            assert address not in live
            live[address] = cluster.put(PODS, pod_with(address, name=f"p{number}-{at}"))
        for address in rng.sample(sorted(live), len(live) - 15):
            cluster.remove(PODS, live.pop(address))
        await clock.advance(5)
    collector.cancel()


@on_asyncio
async def test_pods_and_nodes_have_both_families_and_a_restart_takes_no_address_twice(clock, monkeypatch):
    # So few that versions wrap around.
    monkeypatch.setattr(ipam, "for_pods", lambda _: Allocator(240, 64))
    cluster = FakeCluster()
    for run in (1, 2, 3):
        for number in range(20):
            add_pod(cluster, f"p{run}-{number}")
        async with running_fleet(cluster, run, clock) as fleet:
            await advance_until(clock, lambda run=run: fleet.stats().pods_running == 20 * run)
    assert len({each.status.podIPs[1].ip for each in cluster.decoded(PODS, pb.Pod).values()}) == 60
    async with running_fleet(cluster, 3, clock):
        await phase(cluster, clock, add_pod(cluster, "host", hostNetwork=True), "Running")
    nodes = [
        [each.address for each in node.status.addresses] for node in cluster.decoded(NODES, pb.Node).values()
    ]
    assert len({IPv4Address(each[1]) for each in nodes}) == 3
    status = pod(cluster, "default/host").status
    assert [each.ip for each in status.podIPs] == [each.ip for each in status.hostIPs] == nodes[0][:2]
