"""examples/torchrun on the real kubelets of two cells. `make test-torch` installs PyTorch and runs this."""

import json
import os
import re
from contextlib import contextmanager
from ipaddress import IPv6Address
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

import meganode
from meganode.sandbox.kubelets.layout import Addresses
from tests.support.kube.cluster import eventually
from tests.support.sandbox import host

TORCH = os.environ.get("MEGANODE_TEST_TORCH")
pytestmark = [
    pytest.mark.skipif(not TORCH, reason="needs PyTorch: run `make test-torch`"),
    pytest.mark.timeout(900),
]

EXAMPLE = Path(__file__).parents[3] / "examples" / "torchrun"
RANKS, STEPS, SUM = 3, 30, 1 + 2 + 3
INDEX = "batch.kubernetes.io/job-completion-index"
PATIENCE_S = 300


class Pod(NamedTuple):
    cell: meganode.Cell
    name: str
    body: dict

    @property
    def rank(self):
        return int(self.body["metadata"]["annotations"][INDEX])

    @property
    def phase(self):
        return self.body["status"]["phase"]

    @property
    def address(self):
        return self.body["status"].get("podIP")

    def log(self):
        return self.cell.kubectl("logs", self.name)

    def steps(self):
        return re.findall(r"^step .*", self.log(), re.MULTILINE)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Each cell has room for two of the three pods."""
    host_at_first, groups_at_first = host.host_state(), host.cgroups()
    directory = tmp_path_factory.mktemp("torch")
    with meganode.up(0, cells=2, kubelets=2, kubelet_args="max-pods=2", dir=directory) as parent:
        parent.kubectl("create", "configmap", "all-reduce", f"--from-file={EXAMPLE / 'all_reduce.py'}")
        yield parent
    assert not host.changes_since(host_at_first)
    assert host.cgroups() <= groups_at_first


def example():
    return yaml.safe_load((EXAMPLE / "job.yaml").read_text().replace("/opt/torch", TORCH))


@contextmanager
def submitted(cluster, job):
    cluster.kubectl("create", "-f-", input=json.dumps(job))
    try:
        yield
    finally:
        print(cluster.kubectl("describe", "job/all-reduce"))
        cluster.kubectl("delete", "job/all-reduce")
        eventually(lambda: not pods_of(cluster), PATIENCE_S, 1)


def pods_of(cluster):
    return [
        Pod(cell, body["metadata"]["name"], body)
        for cell in cluster.cells.values()
        for body in json.loads(cell.kubectl("get", "pods", "-l", "job-name=all-reduce", "-o=json"))["items"]
    ]


def in_mid_run(cluster, but=()):
    """Waits until each rank has a pod that has done a step, and returns those by rank."""

    def found():
        pods = [pod for pod in pods_of(cluster) if pod.name not in but]
        assert not [pod.log() for pod in pods if pod.phase == "Failed"]
        running = sorted((pod for pod in pods if pod.phase == "Running"), key=lambda pod: pod.rank)
        return len(running) == RANKS and all(pod.steps() for pod in running) and running

    return eventually(found, PATIENCE_S, 1)


def finished(cluster):
    """Waits for the Job to be complete, and returns its pods by rank."""
    cluster.kubectl("wait", "job/all-reduce", "--for=condition=Complete", f"--timeout={PATIENCE_S}s")
    pods = sorted(pods_of(cluster), key=lambda pod: pod.rank)
    assert [(pod.rank, pod.phase) for pod in pods] == [(rank, "Succeeded") for rank in range(RANKS)]
    assert {pod.cell.name for pod in pods} == {"cell-1", "cell-2"}
    for pod in pods:
        assert IPv6Address(pod.address) in Addresses(int(pod.cell.name.removeprefix("cell-"))).pods
    return pods


def right_steps(rank, count):
    return [f"step {step}: rank {rank} of {RANKS} has the sum {SUM}" for step in range(count)]


def straggler(old, old_address, new_address):
    """A pod of an old attempt at its most dangerous: the new index 0 has the address of the old one."""
    spec = json.loads(json.dumps(old.body["spec"]).replace(old_address, new_address))
    del spec["nodeName"]
    spec["containers"][0]["env"].append({"name": "PET_RDZV_CONF", "value": "timeout=2"})
    metadata = {"name": "straggler"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def test_the_sum_is_right_across_cells_and_the_job_outlives_a_killed_pod(cluster):
    with submitted(cluster, example()):
        old = in_mid_run(cluster)
        victim = old[-1]
        assert victim.cell.name != old[0].cell.name
        steps = victim.steps()
        assert steps == right_steps(victim.rank, len(steps))
        assert len(steps) < STEPS
        victim.cell.kubectl("delete", "pod", victim.name, "--now")

        new = in_mid_run(cluster, but=[pod.name for pod in old])
        pods = finished(cluster)
        assert [pod.name for pod in pods] == [pod.name for pod in new]
        for pod in pods:
            assert pod.steps() == right_steps(pod.rank, STEPS)


def test_a_pod_of_an_old_attempt_cannot_join_the_new_one(cluster):
    job = example()
    job["spec"]["template"]["spec"]["containers"][0]["command"][-1] = "100000"
    with submitted(cluster, job):
        old = in_mid_run(cluster)
        old[0].cell.kubectl("delete", "pod", old[0].name, "--now")
        new = in_mid_run(cluster, but=[pod.name for pod in old])

        with_room = min(cluster.cells.values(), key=[pod.cell for pod in new].count)
        with_room.kubectl(
            "create", "-f-", input=json.dumps(straggler(old[-1], old[0].address, new[0].address))
        )
        ended = "--for=jsonpath={.status.phase}=Failed"
        with_room.kubectl("wait", "pod/straggler", ended, f"--timeout={PATIENCE_S}s")
        log = with_room.kubectl("logs", "straggler")
        with_room.kubectl("delete", "pod/straggler")
        assert re.search(rf"timed out .* to connect to \({new[0].address}, \d+\)", log), log

        assert [pod.name for pod in in_mid_run(cluster)] == [pod.name for pod in new]
        for pod in new:
            steps = pod.steps()
            assert steps == right_steps(pod.rank, len(steps))


def test_the_c10d_rendezvous_needs_only_its_flag(cluster):
    job = example()
    [container] = job["spec"]["template"]["spec"]["containers"]
    torchrun, script, _ = container["command"]
    container["command"] = [torchrun, "--rdzv-backend=c10d", script, "2"]
    with submitted(cluster, job):
        # This rendezvous gives out ranks itself.
        logs = sorted(pod.steps() for pod in finished(cluster))
        assert logs == [right_steps(rank, 2) for rank in range(RANKS)]
