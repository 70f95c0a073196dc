"""KWOK's labels and annotations, with no Stage given."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from meganode.kube.codec.convert import from_json
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import NODES, PODS
from tests.support.clock import advance_until
from tests.support.kube.fake_cluster import FakeCluster
from tests.support.loops import on_asyncio
from tests.support.sandbox.fleets import running_fleet

CASES = Path(__file__).parents[1] / "cases"
NODE = "node-0000000"
SUFFIX = ".stage.kwok.x-k8s.io"
JOB = {"ownerReferences": [{"kind": "Job"}]}


def case(name):
    return list(yaml.safe_load_all((CASES / name).read_text()))


def add(cluster, document, **metadata):
    pod = from_json(pb.Pod, {"metadata": document["metadata"] | metadata, "spec": document["spec"]})
    pod.metadata.namespace, pod.spec.nodeName, pod.status.phase = "default", NODE, "Pending"
    pod.spec.nodeSelector.clear()
    cluster.put(PODS, pod)


def statuses(cluster):
    return {pod.metadata.name: pod.status for pod in cluster.decoded(PODS, pb.Pod).values()}


def ending(container):
    ended = container.state.terminated
    return ended.exitCode, ended.reason, ended.message


@on_asyncio
async def test_delays_and_chaos(clock):
    cluster = FakeCluster(clock=clock.time)
    async with running_fleet(cluster, 1, clock):
        for document in case("kwok-markers.yaml"):
            add(cluster, document)
        await clock.advance(5)
        found = statuses(cluster)
        assert [found[name].phase for name in ("k-delay", "k-chaos", "typo")] == [
            "Pending",
            "Failed",
            "Failed",
        ]
        assert ending(found["k-chaos"].containerStatuses[0]) == (137, "OOMKilled", "container failed")
        assert "write 5s" in found["typo"].message
        await clock.advance(57)
        assert statuses(cluster)["k-delay"].phase == "Running"
        await cluster.delete(PODS, "default/k-delay", grace_s=30)
        await clock.advance(19)
        assert statuses(cluster)["k-delay"].phase == "Running"
        await clock.advance(13)
        assert "k-delay" not in statuses(cluster)


@on_asyncio
async def test_only_a_jobs_pods_complete_and_jitter_spreads_them(clock):
    cluster = FakeCluster(clock=clock.time)
    async with running_fleet(cluster, 1, clock):
        add(cluster, case("fleet-kwok-delay-on-non-job.yaml")[0])
        for number in range(6):
            add(cluster, case("fleet-kwok-jitter.yaml")[0]["spec"]["template"], name=f"j{number}", **JOB)
        await clock.advance(602)
    found = statuses(cluster)
    lasting = found.pop("long-lived")
    assert (lasting.phase, lasting.containerStatuses[0].restartCount) == ("Running", 0)
    assert {each.phase for each in found.values()} == {"Succeeded"}
    ends = [each.containerStatuses[0].state.terminated for each in found.values()]
    times = [each.finishedAt.seconds - each.startedAt.seconds for each in ends]
    assert min(times) >= 2 and max(times) - min(times) > 200


@on_asyncio
async def test_the_delays_before_a_pod_runs_add_up(clock):
    stages = {"pod-create": "3s", "pod-init-container-completed": "20s", "pod-ready": "4s"}
    given = {f"{stage}{SUFFIX}/delay": delay for stage, delay in stages.items()}
    spec = {"initContainers": [{"name": "i", "image": "i"}], "containers": [{"name": "c", "image": "i"}]}
    cluster = FakeCluster(clock=clock.time)
    async with running_fleet(cluster, 1, clock):
        add(cluster, {"metadata": {"name": "p", "annotations": given}, "spec": spec})
        await clock.advance(26)
        assert statuses(cluster)["p"].phase == "Pending"
        await clock.advance(3)
        assert statuses(cluster)["p"].phase == "Running"


@on_asyncio
async def test_a_delay_may_be_a_time_negative_or_empty(clock):
    due = datetime.fromtimestamp(clock.time() + 20, UTC).isoformat()
    chaos, node_chaos = "pod-container-running-failed", "node-not-ready" + SUFFIX
    cluster, spec = FakeCluster(clock=clock.time), {"containers": [{"name": "c", "image": "i"}]}

    def put(name, delays, spec=spec, **metadata):
        given = {f"{stage}{SUFFIX}/delay": delay for stage, delay in delays.items()}
        add(cluster, {"metadata": {"name": name, "annotations": given}, "spec": spec}, **metadata)

    def seen():
        conditions = cluster.decoded(NODES, pb.Node)[NODE].status.conditions
        ready = next(each.status for each in conditions if each.type == "Ready")
        return {name: status.phase for name, status in statuses(cluster).items()} | {NODE: ready}

    async with running_fleet(cluster, 1, clock):
        node = cluster.decoded(NODES, pb.Node)[NODE]
        node.metadata.labels[node_chaos], node.metadata.annotations[f"{node_chaos}/delay"] = "true", due
        cluster.put(NODES, node)
        at_once = {"past": "2020-01-01T00:00:00.123456789+05:30", "negative": "-1h", "empty": ""}
        for name, delay in at_once.items():
            put(name, {"pod-ready": delay})
        put("no-zone", {"pod-ready": "2020-01-01T00:00:00"})
        put("start", {"pod-create": "9s", "pod-ready": due})
        inits = [{"name": name, "image": "i"} for name in "xy"]
        put("init", {"pod-init-container-completed": due}, spec | {"initContainers": inits})
        put("job", {"pod-ready": "9s", "pod-complete": due}, spec | {"restartPolicy": "Never"}, **JOB)
        put("chaos", {"pod-ready": "9s", chaos: due}, labels={chaos + SUFFIX: "true"})
        put("deleted", {"pod-delete": due})
        await clock.advance(5)
        await cluster.delete(PODS, "default/deleted", grace_s=15)
        await clock.advance(14)
        settled = dict.fromkeys(at_once, "Running") | {"no-zone": "Failed"}
        running = dict.fromkeys(("job", "chaos", "deleted"), "Running")
        assert seen() == settled | running | {"start": "Pending", "init": "Pending", NODE: "True"}
        await clock.advance(4)
        ended = {"job": "Succeeded", "chaos": "Failed", NODE: "False"}
        assert seen() == settled | ended | {"start": "Running", "init": "Running"}
        assert "or a time such as" in statuses(cluster)["no-zone"].message


@pytest.mark.parametrize(
    ("stage", "field", "reason"),
    [
        ("pod-container-running-failed", "containerStatuses", "containerFailed"),
        ("pod-init-container-running-failed", "initContainerStatuses", "initContainerError"),
    ],
)
@on_asyncio
async def test_chaos_for_one_container_comes_before_a_job_completes(clock, stage, field, reason):
    names = {"container-name": "b" if field[0] == "c" else "y", "message": "m", "delay": "9s"}
    given = {f"{stage}{SUFFIX}/{name}": value for name, value in names.items()}
    spec = {
        "initContainers": [{"name": name, "image": "i"} for name in "xy"],
        "containers": [{"name": name, "image": "i"} for name in "ab"],
    }
    cluster = FakeCluster(clock=clock.time)
    async with running_fleet(cluster, 1, clock):
        metadata = {"name": "p", "labels": {stage + SUFFIX: "true"}, "annotations": given, **JOB}
        add(cluster, {"metadata": metadata, "spec": spec})
        await clock.advance(8)
        assert statuses(cluster)["p"].phase in ("Pending", "Running")
        await clock.advance(3)
    status = statuses(cluster)["p"]
    assert status.phase == "Failed"
    assert list(map(ending, getattr(status, field))) == [(0, "Completed", ""), (1, reason, "m")]
    every = (*status.initContainerStatuses, *status.containerStatuses)
    assert [each.name for each in every if each.state.terminated.exitCode] == [names["container-name"]]


@on_asyncio
async def test_a_labelled_node_stays_unready_through_a_restart(clock):
    cluster, label = FakeCluster(clock=clock.time), "node-not-ready" + SUFFIX

    def node():
        return cluster.decoded(NODES, pb.Node)[NODE]

    def shown():
        return {each.type: (each.status, each.reason) for each in node().status.conditions}

    async with running_fleet(cluster, 1, clock):
        changed = node()
        changed.metadata.labels[label] = "true"
        changed.metadata.annotations[f"{label}/type"] = "DiskPressure"
        cluster.put(NODES, changed)
        await advance_until(clock, lambda: shown()["Ready"] == ("False", "nodeFailed"), 2)
        assert shown()["DiskPressure"] == ("True", "nodeFailed")
    async with running_fleet(cluster, 1, clock):
        await clock.advance(30)
        assert cluster.requests.count(("update", NODES, NODE)) == 1
        changed = node()
        del changed.metadata.labels[label]
        cluster.put(NODES, changed)
        await advance_until(clock, lambda: shown()["Ready"][0] == "True", 2)
