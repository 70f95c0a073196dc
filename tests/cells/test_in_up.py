"""A parent and its cells as `meganode up --cells` runs them, with stock programs."""

import asyncio
import json
import os
import signal
import subprocess
from ipaddress import ip_address

import pytest

import meganode
from meganode.cells.profiles import Profile, State
from meganode.etcd.client import EtcdClient
from meganode.kube.client.store_credentials import StoreCredentials
from meganode.sandbox.supervisor.processes import MEGANODE
from tests.support.kube.cluster import Kubectl, eventually, is_gone
from tests.support.sandbox.up import running_up

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

GPU = "nvidia.com/gpu"
POOLS = [{"name": "cpu", "count": 4}, {"name": "gpu", "count": 4, "gpus": 1}]
# The grace period is long enough that a busy machine loses no cell.
QUICK = ["cell-monitor-period=1s", "cell-grace-period=10s", "bake-time=1s"]


def deployment(name, replicas, **container):
    pod = {"containers": [{"name": "app", "image": "app:1", **container}], "terminationGracePeriodSeconds": 0}
    labels = {"app": name}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def gang(name, size, run_time):
    container = {"name": "app", "image": "app:1", "resources": {"limits": {GPU: 1}}}
    template = {
        "metadata": {"annotations": {"fleet.meganode/run-time": run_time}},
        "spec": {"restartPolicy": "Never", "containers": [container]},
    }
    spec = {"completionMode": "Indexed", "completions": size, "parallelism": size, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def named(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def in_namespace(namespace, *objects):
    return [each | {"metadata": each["metadata"] | {"namespace": namespace}} for each in objects]


def names(kubectl, *arguments):
    return sorted(each["metadata"]["name"] for each in kubectl.get(*arguments)["items"])


def ready(kubectl, name):
    found = kubectl.get("deployments", f"--field-selector=metadata.name={name}")["items"]
    return sum(each["status"].get("readyReplicas", 0) for each in found)


def run(*arguments):
    return subprocess.run([*MEGANODE, *map(str, arguments)], capture_output=True, text=True)


def in_store(cell, call):
    files = (cell.store_environment[f"ETCDCTL_{name}"] for name in ("CERT", "KEY", "CACERT"))

    async def connected():
        async with EtcdClient(cell.store_url, StoreCredentials(*files).tls()) as store:
            return await call(store)

    return asyncio.run(connected())


def mark(cell, value):
    in_store(cell, lambda store: store.put(b"mark", value))


def marks(cluster):
    return [in_store(cell, lambda store: store.get(b"mark")).value for cell in cluster.cells.values()]


def as_operator(directory, *arguments):
    keys, port = directory / "keys/store", (directory / "store-port").read_text()
    files = [f"--cacert={keys}/ca.crt", f"--cert={keys}/operator.crt", f"--key={keys}/operator.key"]
    result = run(*arguments, f"--endpoints=https://127.0.0.1:{port}", *files)
    assert result.returncode == 0, result.stderr


def health(parent):
    profiles = parent.get("clusterprofiles", "-A")["items"]
    return [Profile.decode(json.dumps(each).encode()).state for each in profiles]


class Clusters:
    def __init__(self, cluster):
        self.cluster, self.parent = cluster, Kubectl(cluster.kubeconfig)
        self.cells = [Kubectl(cell.kubeconfig) for cell in cluster.cells.values()]

    def shares(self, name):
        return [ready(cell, name) for cell in self.cells]


@pytest.fixture(scope="module")
def up():
    with meganode.up(pools=POOLS, cells=2, cells_args=QUICK, unpullable_images="*:broken") as cluster:
        yield Clusters(cluster)
        pids = [pid for cell in cluster.cells.values() for pid in cell.pids.values()]
    assert pids and all(map(is_gone, pids))
    assert not cluster.directory.exists()


# One test, so that parallel workers do not each start the cluster.
def test_with_stock_programs(up):
    a_deployment_is_spread_with_what_it_needs_and_deleted(up)
    the_parent_has_no_more_rights_than_it_needs(up)
    a_gang_spans_the_cells(up)
    a_bad_image_stops_at_the_first_cell(up)
    an_upgrade_that_breaks_a_cell_stops_at_the_first(up)
    a_lost_cells_share_moves_and_is_not_counted_twice(up)


def a_deployment_is_spread_with_what_it_needs_and_deleted(up):
    needs = [{"configMapRef": {"name": "config"}}, {"secretRef": {"name": "key"}}]
    service = {"selector": {"app": "shop"}, "ports": [{"port": 80}]}
    objects = in_namespace(
        "shop",
        named("ConfigMap", "config", data={"a": "b"}),
        named("Secret", "key"),
        named("Secret", "unused"),
        named("Service", "shop", spec=service),
        deployment("shop", 10, envFrom=needs),
    )
    up.parent.create(named("Namespace", "shop"), *objects)
    up.parent("rollout", "status", "deployment/shop", "-n=shop", "--timeout=120s")
    assert not names(up.parent, "nodes,pods", "-A")

    nodes, pods = [], []
    for cell in up.cells:
        found = cell.get("nodes,pods,secrets,services", "-n=shop")["items"]
        of = {
            kind: [each for each in found if each["kind"] == kind]
            for kind in ("Node", "Pod", "Secret", "Service")
        }
        assert [each["metadata"]["name"] for each in of["Secret"] + of["Service"]] == ["key", "shop"]
        assert (len(of["Node"]), len(of["Pod"])) == (4, 5)
        nodes += [each["address"] for node in of["Node"] for each in node["status"]["addresses"]]
        pods += [each["ip"] for pod in of["Pod"] for each in pod["status"]["podIPs"]]
    assert (len(set(nodes)), len(set(pods))) == (8 * 3, 10 * 2)
    assert len({int(ip_address(each)) >> 64 for each in pods if ":" in each}) == 2

    up.parent("delete", "deployment/shop", "-n=shop")
    left = "deployments,pods,secrets,services"
    eventually(lambda: not any(names(cell, left, "-n=shop") for cell in up.cells))


def the_parent_has_no_more_rights_than_it_needs(up):
    keys = up.cluster.cells["cell-1"].directory / "keys"
    as_parent = Kubectl(keys / "meganode-parent.kubeconfig")
    assert as_parent.run("create", "configmap", "x", "-n=kube-system").returncode == 1
    assert "forbidden" in as_parent.run("delete", "node", "cell-1-cpu-0000000").stderr
    assert (keys / "ca.crt").read_text() != (keys.parent.parent / "cell-2/keys/ca.crt").read_text()


def a_gang_spans_the_cells(up):
    up.parent.create(gang("train", 4, "forever"))
    up.parent("wait", "job/train", "--for=jsonpath={.status.ready}=4", "--timeout=120s")
    index = "batch.kubernetes.io/job-completion-index"
    pods = [cell.get("pods", "-l=job-name=train")["items"] for cell in up.cells]
    assert list(map(len, pods)) == [2, 2]
    assert sorted(pod["metadata"]["annotations"][index] for own in pods for pod in own) == list("0123")
    up.parent("delete", "job/train")
    eventually(lambda: not any(names(cell, "pods") for cell in up.cells))


def a_bad_image_stops_at_the_first_cell(up):
    def images():
        copies = (cell.get("deployment/web") for cell in up.cells)
        return sorted(each["spec"]["template"]["spec"]["containers"][0]["image"] for each in copies)

    up.parent.create(deployment("web", 8))
    up.parent("rollout", "status", "deployment/web", "--timeout=120s")
    container = {"name": "app", "image": "app:broken"}
    broken = {"progressDeadlineSeconds": 2, "template": {"spec": {"containers": [container]}}}
    up.parent("patch", "deployment/web", "-p", json.dumps({"spec": broken}))
    assert (
        "progress deadline" in up.parent.run("rollout", "status", "deployment/web", "--timeout=120s").stderr
    )
    assert images() == ["app:1", "app:broken"]
    up.parent("patch", "deployment/web", "-p", json.dumps({"spec": {"progressDeadlineSeconds": 600}}))
    up.parent("rollout", "undo", "deployment/web")
    eventually(lambda: images() == ["app:1", "app:1"] and up.shares("web") == [4, 4])


def an_upgrade_that_breaks_a_cell_stops_at_the_first(up):
    parent, first = f"--kubeconfig={up.cluster.kubeconfig}", up.cluster.cells["cell-1"]
    script = 'exec "$@" fleet scale gpu 1 --dir="$0/cells/$MEGANODE_CELL"'
    command = ["sh", "-c", script, up.cluster.directory, *MEGANODE]
    result = run("cells", "upgrade", parent, "--health-timeout=1s", "--", *command)
    assert result.returncode == 1
    assert "halted at cell-1" in result.stderr and "3 nodes are Ready, and 4 were before" in result.stderr
    status = json.loads(run("cells", "status", parent, "-ojson").stdout)
    assert [(cell["cordoned"], cell["nodes"]) for cell in status["cells"]] == [(True, 3), (False, 4)]
    assert status["upgrade"]["state"] == "Halted"
    first.scale(2, "gpu")
    assert run("cells", "uncordon", "cell-1", parent).returncode == 0


def a_lost_cells_share_moves_and_is_not_counted_twice(up):
    lost = up.cluster.cells["cell-2"]
    lost.freeze()
    with pytest.raises(meganode.MeganodeError, match="cell-2 is frozen"):
        lost.wait_for_nodes()
    eventually(lambda: ready(up.cells[0], "web") == 8 == ready(up.parent, "web"))
    lost.start()
    eventually(lambda: sum(up.shares("web")) == 8 == ready(up.parent, "web"))


def test_an_exit_run_through_the_gateway_waits_for_the_parents_workloads(tmp_path):
    (manifest := tmp_path / "web.json").write_text(json.dumps(deployment("web", 6)))
    flags = ["--cells=2", "--nodes=5", "--pods=5", "--gateway", "--exit", "--stall-timeout=120", "-ojson"]
    result = run("up", *flags, "-f", manifest, "--dir", tmp_path / "d", "--threshold=nodes_ready == 5")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["outcome"], report["pods_running"]) == ("completed", 11)
    assert [cell["nodes_ready"] for cell in report["cells"].values()] == [3, 2]
    assert {"cells", "kube-apiserver", "gateway-cell-2"} <= report["components"].keys()
    assert [name for name in report["components"] if name.startswith("store")] == ["store"]
    assert list(report["tenants"]) == ["parent", "cell-1", "cell-2"]
    assert all(tenant["keys"] > 0 for tenant in report["tenants"].values())


def test_a_direct_cell_with_an_api_runs_a_deployment():
    with meganode.up(2, cells=1, direct=True, api_server=True) as cluster:
        cluster.kubectl("create", "deployment", "web", "--image=app", "--replicas=3")
        cluster.wait_for_pods(timeout=120)
        assert ready(Kubectl(cluster.cells["cell-1"].kubeconfig), "web") == 3


def test_direct_cells_run_a_gang_and_come_back_from_their_deaths(tmp_path):
    (pools := tmp_path / "pools.json").write_text(json.dumps({"pools": POOLS}))
    directory = tmp_path / "d"
    flags = ["--cells=2", "--direct", f"--pools={pools}", *(f"--cells-arg={flag}" for flag in QUICK)]
    flags.append("--cells-arg=--no-leader-elect")  # After a kill, the next would wait for the Lease.
    with running_up(directory, *flags) as up:
        cluster = meganode.Cluster(directory)
        first, second = cluster.cells.values()
        assert first.pids.keys() == {"store-proxy", "scheduler", "fleet"}
        with pytest.raises(meganode.MeganodeError, match="a parent has no nodes"):
            cluster.fail(count=1)

        mark(first, b"saved")
        as_operator(directory, "tenants", "backup", "cell-1", "--dir", tmp_path)
        mark(first, b"later")
        mark(second, b"later")
        os.kill(first.pids["fleet"], signal.SIGKILL)
        eventually(lambda: first.state == "failed")
        as_operator(directory, "restore", tmp_path / "cell-1.db", "--tenant=cell-1", "--replace")
        eventually(lambda: [each is State.READY for each in health(up.kubectl)] == [False, True])

        assert run("fleet", "cell", "stop", "cell-2", "--dir", directory).stdout == "cell-2 is stopped\n"
        assert not first.pids and not second.pids
        first.start()
        second.start()
        up.child("serve").kill()

        second.scale(3, "gpu")
        assert second.fail(pool="cpu", count=1)[0].startswith("cell-2-cpu-")
        up.kubectl.create(gang("train", 5, "1s"))
        up.kubectl("wait", "job/train", "--for=condition=Complete", "--timeout=120s")

        first.freeze()
        eventually(lambda: [each is State.READY for each in health(up.kubectl)] == [False, True])
        pids = [*first.pids.values(), *second.pids.values()]
        up.process.send_signal(signal.SIGINT)
        assert up.wait() == 0
    assert all(map(is_gone, pids))
    assert "cell-1 has failed, and the others go on: fleet was killed" in up.printed
    assert [(cell["state"], cell["nodes_total"]) for cell in up.report["cells"].values()] == [
        ("frozen", 4),
        ("running", 5),
    ]
    assert "has 2 cells, which cannot change" in run("up", "--cells=3", "--dir", directory).stderr
    with meganode.up(dir=directory, direct=True, cells_args="no-leader-elect") as cluster:
        assert marks(cluster) == [b"saved", b"later"]
        assert names(Kubectl(cluster.kubeconfig), "jobs") == ["train"]
