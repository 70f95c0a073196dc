import asyncio

import pytest

from meganode.errors import MeganodeError
from meganode.fleet import annotations
from meganode.fleet.adoption import NodeSelection
from meganode.fleet.driver import Driver
from meganode.fleet.nodes.adoption_record import record_selection
from meganode.fleet.nodes.outages import set_failed
from meganode.fleet.waiting import wait
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import NODES, PODS
from meganode.kube.types.selector_syntax import parse_labels
from tests.support.clock import settle
from tests.support.kube.fake_cluster import FakeCluster
from tests.support.loops import on_asyncio

READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def with_nodes():
    cluster = FakeCluster()
    for pool in "ab":
        for number in range(10):
            labels = {"topology.kubernetes.io/zone": "xy"[number % 2], "rank": str(number)}
            metadata = {
                "name": f"{pool}-{number:07}",
                "labels": labels,
                "annotations": {annotations.OWNER: "node"},
            }
            cluster.put(NODES, pb.Node(metadata=metadata, status=READY))
    return cluster


def failed_in(cluster):
    nodes = cluster.decoded(NODES, pb.Node)
    return sorted(name for name, node in nodes.items() if annotations.FAILED in node.metadata.annotations)


def put_pod(cluster, name, node="n", app="web", **status):
    metadata = {"name": name, "namespace": "default", "labels": {"app": app}}
    cluster.put(PODS, pb.Pod(metadata=metadata, spec={"nodeName": node}, status=status))


@on_asyncio
async def test_names_and_zones_add_up_and_pools_and_selectors_narrow():
    cluster = with_nodes()
    choice = {"names": ["a-0000001", "b-0000001"], "zones": ["x"], "pools": ["a"], "selector": "rank<3"}
    chosen = await set_failed(cluster, "node", failed=True, **choice)
    assert chosen == failed_in(cluster) == ["a-0000000", "a-0000001", "a-0000002"]
    assert await set_failed(cluster, "node", failed=False) == chosen
    assert failed_in(cluster) == []


@on_asyncio
async def test_a_draw_follows_the_seed_and_takes_nodes_that_are_not_yet_failed():
    draws = [await set_failed(with_nodes(), "node", failed=True, count=5, seed=seed) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    cluster = with_nodes()
    for fraction, total in ((0.2, 4), (0.5, 12)):
        await set_failed(cluster, "node", failed=True, fraction=fraction)
        assert len(failed_in(cluster)) == total


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ({"count": 21}, "only 20 are left to fail"),
        ({"count": 1, "fraction": 0.5}, "not both"),
        ({"fraction": float("nan")}, "from 0 to 1"),
        ({"pools": ["c"]}, "has no node in the pool c"),
        ({"zones": ["x", "z"]}, "has no node in z"),
        ({"selector": "a b"}, "unable to parse"),
    ],
)
@on_asyncio
async def test_a_bad_choice_changes_nothing(choice, cause):
    cluster = with_nodes()
    with pytest.raises(MeganodeError, match=cause):
        await set_failed(cluster, "node", failed=True, **choice)
    assert failed_in(cluster) == []


@on_asyncio
async def test_a_wait_ends_with_the_change_that_it_waits_for():
    cluster = FakeCluster()
    put_pod(cluster, "other", app="db", phase="Pending")
    waiting = asyncio.ensure_future(wait(cluster, PODS, selector="app=web", timeout_s=60))
    for status in ({"phase": "Pending"}, {"phase": "Running"}, {"phase": "Running", **READY}):
        await settle()
        assert not waiting.done()
        put_pod(cluster, "web", **status)
    assert await waiting == 1
    waiting = asyncio.ensure_future(wait(cluster, PODS, selector="app=web", state="gone", timeout_s=60))
    await settle()
    assert not waiting.done()
    cluster.remove(PODS, "default/web")
    assert await waiting == 0


@pytest.mark.parametrize(
    ("kind", "asked", "said"),
    [
        (
            PODS,
            {"selector": "app=web", "count": 5},
            "after 0 s, 1 of 5 pods with app=web are ready, and only 4 exist; default/big-0 and 1 more: not "
            "scheduled: Insufficient cpu; default/crash: app waits in CrashLoopBackOff: back-off 10s",
        ),
        (PODS, {"selector": "app=db"}, "there are no pods with app=db"),
        (PODS, {"count": 0}, "1 pods are still ready, such as default/fine"),
        (PODS, {"state": "Up"}, "pods have no state 'Up'; choose one of ready, "),
        (NODES, {}, "19 of 20 nodes are ready; a-0000003: failed, and no node controller has marked it yet"),
        (
            NODES,
            {"state": "gone", "selector": "rank=1"},
            "2 nodes with rank=1 are left; a-0000001 and 1 more",
        ),
    ],
)
@on_asyncio
async def test_a_timeout_says_what_is_missing_and_why(kind, asked, said):
    cluster = with_nodes()
    await set_failed(cluster, "node", failed=True, names=["a-0000003"])
    put_pod(cluster, "fine", phase="Running", **READY)
    for name in ("big-0", "big-1"):
        put_pod(cluster, name, node="", conditions=[{"type": "PodScheduled", "message": "Insufficient cpu"}])
    waiting = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 10s"}}
    put_pod(cluster, "crash", phase="Running", containerStatuses=[{"name": "app", "state": waiting}])
    with pytest.raises(MeganodeError) as raised:
        await wait(cluster, kind, timeout_s=0, **asked)
    assert said in str(raised.value)


@on_asyncio
async def test_the_nodes_of_a_manage_option_are_chosen_until_a_run_has_none():
    async def marks():
        return dict(pb.Node.FromString((await cluster.get(NODES, "adopted")).value).metadata.annotations)

    cluster, labels = FakeCluster(), {"type": "mine"}
    cluster.put(NODES, pb.Node(metadata={"name": "adopted", "labels": labels}))
    cluster.put(NODES, pb.Node(metadata={"name": "real", "labels": labels}, spec={"providerID": "aws:///i"}))
    cluster.put(NODES, pb.Node(metadata={"name": "kwok", "annotations": {annotations.KWOK_NODE: "fake"}}))
    await record_selection(cluster, "node", NodeSelection(labels=parse_labels("type in (mine, other)")))
    assert await set_failed(cluster, "node", failed=True, fraction=1) == ["adopted"]
    assert await marks() == {annotations.FAILED: "true"}
    assert await set_failed(cluster, "node", failed=False, names=["adopted"]) == ["adopted"]
    assert not await marks()
    await record_selection(cluster, "node", None)
    assert await set_failed(cluster, "node", failed=True, fraction=1) == ["kwok"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda driver: driver.revive(["a", "b"]), r"call revive\(\*names\)"),
        (lambda driver: driver.fail(selector={"app": "web"}), "a selector is text"),
        (lambda driver: driver.wait_for_pods({"app": "web"}), "a selector is text"),
        (lambda driver: driver.wait_for_nodes(timeout="1m"), "as a number, not '1m'"),
        (lambda driver: driver.scale("gpu", 8), r"scale\(8, pool='gpu'\)"),
    ],
)
def test_a_call_in_the_wrong_form_is_told_the_right_one(call, cause, tmp_path):
    with pytest.raises(MeganodeError, match=cause):
        call(Driver(kubeconfig=tmp_path / "absent"))
