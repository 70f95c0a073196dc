import asyncio
import random

import pytest

from meganode.errors import MeganodeError
from meganode.fleet import builtin
from meganode.fleet.nodes.pool_sizes import PoolSizes, scale
from meganode.fleet.nodes.scaling import with_stored_sizes
from meganode.fleet.nodes.table import NodeTable
from meganode.fleet.settings import Settings
from meganode.kube.client.cluster import Outcome
from meganode.kube.pools import pools_in
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import CONFIG_MAPS, LEASES, NODES, PODS
from tests.support.clock import advance_until
from tests.support.kube.fake_cluster import FakeCluster
from tests.support.loops import on_asyncio
from tests.support.sandbox.fleets import running_fleet


def pools(a=2):
    gpu = {"name": "gpu", "count": 0, "gpus": 8, "zones": ["x", "y"], "nodesPerRack": 2}
    return pools_in("pools", {"pools": [{"name": "a", "count": a}, gpu]})


async def scaled(cluster, clock, pool, size, timeout_s=50):
    task = asyncio.ensure_future(scale(cluster, "node", pool, size, timeout_s, clock))
    await advance_until(clock, task.done)
    task.result()


async def sizes_at_start(cluster, inventory):
    return dict((await with_stored_sizes(cluster, Settings(inventory))).inventory.series)


def put_pod(cluster, name, node):
    spec = {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}
    cluster.put(PODS, pb.Pod(metadata={"name": name, "namespace": "default"}, spec=spec))


@on_asyncio
async def test_a_pool_grows_from_zero_and_shrinks_with_its_leases_and_pods(clock):
    cluster = FakeCluster()
    async with running_fleet(cluster, 0, clock, inventory=pools(), taint=False, lease_period_s=1) as fleet:
        await scaled(cluster, clock, "gpu", 3)
        nodes = cluster.decoded(NODES, pb.Node)
        labels = nodes["gpu-0000002"].metadata.labels
        assert (labels["topology.kubernetes.io/zone"], labels["topology.kubernetes.io/rack"]) == (
            "y",
            "gpu-1",
        )
        addresses = [each.address for node in nodes.values() for each in node.status.addresses]
        assert len(set(addresses)) == len(addresses)
        cluster.put(NODES, pb.Node(metadata={"name": "gpu-0000009"}))
        for name, node in {"stays": "gpu-0000000", "goes": "gpu-0000002", "theirs": "gpu-0000009"}.items():
            put_pod(cluster, name, node)
        await advance_until(
            clock, lambda: len(cluster.objects[LEASES]) == 5 and fleet.stats().pods_running == 2
        )

        cluster.fail_next("delete", Outcome.UNAVAILABLE, kind=PODS)
        await scaled(cluster, clock, "gpu", 1)
        await scaled(cluster, clock, "a", 1)
        await clock.advance(2)
        assert set(cluster.objects[NODES]) == {"a-0000000", "gpu-0000000", "gpu-0000009"}
        assert set(cluster.objects[LEASES]) == {"kube-node-lease/a-0000000", "kube-node-lease/gpu-0000000"}
        assert set(cluster.objects[PODS]) == {"default/stays", "default/theirs"}
        assert (fleet.stats().nodes, fleet.stats().nodes_ready) == (2, 2)

        await scaled(cluster, clock, "a", 3)
        await advance_until(clock, lambda: len(cluster.objects[LEASES]) == 4)
        assert fleet.stats().nodes == 4
        assert not fleet._table.index.adopted


@on_asyncio
async def test_a_size_lasts_until_the_fleet_is_given_another_count(clock):
    cluster = FakeCluster()
    async with running_fleet(cluster, 0, clock, inventory=pools()):
        await scaled(cluster, clock, "a", 1)
        await scaled(cluster, clock, "gpu", 4)
    assert await sizes_at_start(cluster, pools()) == {"a": 1, "gpu": 4}
    assert await sizes_at_start(cluster, pools(a=7)) == {"a": 7, "gpu": 4}
    assert await sizes_at_start(cluster, pools()) == {"a": 2, "gpu": 4}
    cluster.fail_next("read", Outcome.REFUSED, kind=CONFIG_MAPS)
    assert await sizes_at_start(cluster, pools()) == {"a": 2, "gpu": 0}


@on_asyncio
async def test_the_default_nodes_scale_past_those_adopted_from_an_earlier_run(clock):
    cluster = FakeCluster()
    async with running_fleet(cluster, 0, clock, inventory=builtin.nodes("node", 4)):
        pass
    async with running_fleet(cluster, 0, clock, inventory=builtin.nodes("node", 2)) as fleet:
        for size in (6, 3, 5):
            await scaled(cluster, clock, "node", size)
            assert sorted(cluster.objects[NODES]) == [f"node-{number:07}" for number in range(size)]
            assert (fleet.stats().nodes, fleet.stats().nodes_ready) == (size, size)


@on_asyncio
async def test_what_cannot_be_done_is_refused_and_not_remembered(clock):
    cluster = FakeCluster()
    with pytest.raises(MeganodeError, match="no fleet named 'node' answered in 1 s"):
        await scaled(cluster, clock, "a", 9, timeout_s=1)
    assert await cluster.get(CONFIG_MAPS, PoolSizes(cluster, "node").key) is None
    async with running_fleet(cluster, 0, clock, inventory=pools(), taint=False):
        with pytest.raises(MeganodeError, match="no pool named b, only a, gpu"):
            await scaled(cluster, clock, "b", 1)
        with pytest.raises(MeganodeError, match="from 0 to 9,999,998 nodes"):
            await scaled(cluster, clock, "gpu", 10_000_000)
        assert await PoolSizes(cluster, "node").read() == {}
        cluster.put(NODES, pb.Node(metadata={"name": "a-0000002"}))
        with pytest.raises(MeganodeError, match="a-0000002 exists and does not belong"):
            await scaled(cluster, clock, "a", 3)
        cluster.fail_next("create", Outcome.REFUSED, kind=NODES)
        with pytest.raises(MeganodeError, match="pool gpu: cannot create nodes"):
            await scaled(cluster, clock, "gpu", 1)
    assert await sizes_at_start(cluster, pools()) == {"a": 2, "gpu": 0}


def test_a_table_that_grows_finds_each_name_in_one_row_for_ever():
    draw, table, model = random.Random(1), NodeTable([("a", 3), ("a-1", 0)]), {}
    names = [f"{pool}-{number:07}" for pool in ("a", "a-1") for number in range(60)] + ["a-000000x", "other"]
    for step in range(60):
        if step % 3:
            table.reserve(draw.choice(["a", "a-1"]), draw.randrange(step))
        elif table.index.rows([name := draw.choice(names)])[0] < 0:
            table.adopt(name)
        found = {
            name: row for name, row in zip(names, table.index.rows(names).tolist(), strict=True) if row >= 0
        }
        assert found.items() >= model.items()
        assert table.names_of(list(found.values())) == list(found)
        model = found
    table.adopt("a-000000x")
    beyond = {
        name for name in table.names_of(range(table.size)) if name[2:].isdigit() and int(name[2:]) >= 20
    }
    assert set(table.names_of(table.rows_from("a", 20))) == beyond != set()
