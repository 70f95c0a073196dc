"""Stock kube-apiservers as tenants of one store. Their certificates are all that sets them apart."""

import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from meganode.sandbox.components.control_plane import CONTROLLER_MANAGER, ControlPlane
from meganode.sandbox.supervisor.processes import MEGANODE
from tests.store.blackbox.test_api_server import cached_names, wait_for_compaction
from tests.store.failover.test_rollout import DEPLOYMENT, images
from tests.support.kube.cluster import BARE_FLAGS, Kubectl, eventually
from tests.support.store import servers
from tests.support.store.tenants import OPERATOR, Tenants

REPLICAS = 10
BUMP = 10**9


def start(plane, tenants, name, *flags):
    pair = tenants.pair(name)
    tls = [f"--etcd-cafile={tenants.authority.certificate}"]
    tls += [f"--etcd-certfile={pair.certificate}", f"--etcd-keyfile={pair.key}"]
    plane.start_api_server(*tls, "--etcd-compaction-interval=2s", *flags)


def start_with_a_deployment(plane, tenants, name):
    start(plane, tenants, name)
    plane.start_controller_manager("--controllers=deployment,replicaset,serviceaccount,nodelifecycle")
    cluster = f"--kubeconfig={plane.kubeconfig}"
    plane.processes.start("scheduler", [*MEGANODE, "scheduler", cluster])
    plane.processes.start("fleet", [*MEGANODE, "fleet", cluster, "--nodes=3"])
    plane.processes.wait_for(CONTROLLER_MANAGER)
    kubectl = Kubectl(plane.kubeconfig)
    kubectl.create(DEPLOYMENT | {"spec": DEPLOYMENT["spec"] | {"replicas": REPLICAS}})
    kubectl("rollout", "status", "deployment/web", "--timeout=120s")


def roll_out_until(plane, name, finished):
    """One rollout follows another, and the last begins after `finished` is set."""
    kubectl, version, is_last = Kubectl(plane.kubeconfig), 0, False
    while not is_last:
        version, is_last = version + 1, finished.is_set()
        kubectl("set", "image", "deployment/web", f"web={name}:{version}")
        kubectl("rollout", "status", "deployment/web", "--timeout=120s")
    eventually(lambda: images(plane) == [f"{name}:{version}"] * REPLICAS)


def failures(plane):
    """kube-apiserver's counts of its own failed replies, and of caches that it had to fill."""
    pattern = r'^apiserver_(?:request_total{code="5|watch_cache_initializations_total{).*'
    return re.findall(pattern, plane.get("/metrics").decode(), re.MULTILINE)


def config_map(name):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_each_compacts_by_itself_and_one_is_restored_while_the_others_roll_out(tmp_path):
    tenants, backup, finished = Tenants(tmp_path, "a", "b", "c"), tmp_path / "a.db", threading.Event()
    credentials = {name: tenants.credentials(name) for name in "abc"}
    with ExitStack() as stack:
        store = stack.enter_context(tenants.store())
        planes = {
            name: stack.enter_context(ControlPlane(tmp_path / name, store_url=store.url)) for name in "abc"
        }
        pool = stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(finished.set)
        start(planes["a"], tenants, "a", *BARE_FLAGS)
        for name in "bc":
            start_with_a_deployment(planes[name], tenants, name)
        failures_before = {name: failures(planes[name]) for name in "bc"}

        kubectl = Kubectl(planes["a"].kubeconfig)
        kubectl.create(config_map("deleted"), config_map("kept"))
        rollouts = [pool.submit(roll_out_until, planes[name], name, finished) for name in "bc"]
        save = [servers.etcd_program("etcdctl"), "--endpoints", store.url, "snapshot", "save", backup]
        subprocess.run([*save, *tenants.flags_for("a")], check=True)
        kubectl("delete", "configmap", "deleted")
        kubectl.create(config_map("lost"))
        eventually(lambda: cached_names(planes["a"], "ConfigMap") == ["kept", "lost"])
        wait_for_compaction(
            store, credentials["a"]
        )  # so the backup has an older version of the compactor's key

        restore = [*MEGANODE, "restore", backup, "--tenant=a", "--replace", f"--bump-revision={BUMP}"]
        subprocess.run([*restore, "--endpoints", store.url, *tenants.flags_for(OPERATOR)], check=True)
        eventually(lambda: cached_names(planes["a"], "ConfigMap") == ["deleted", "kept"])
        kubectl.create(config_map("since"))
        eventually(lambda: cached_names(planes["a"], "ConfigMap") == ["deleted", "kept", "since"])
        finished.set()
        for rollout in rollouts:
            rollout.result()

        for name, plane in planes.items():
            wait_for_compaction(store, credentials[name])
            with store.client(credentials[name]) as client:
                compacted = int(client.range(b"compact_rev_key").kvs[0].value)
                assert compacted < client.revision()
                assert (compacted > BUMP) == (name == "a")
            plane.processes.check()
        for name in "bc":
            assert failures(planes[name]) == failures_before[name]
            assert cached_names(planes[name], "ConfigMap") == []
        assert images(planes["a"]) == []
