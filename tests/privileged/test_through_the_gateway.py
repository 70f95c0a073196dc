"""Real kubelets whose every request goes through HAProxy to a declared gateway."""

import json
import re
import subprocess
from collections import Counter
from contextlib import contextmanager

import pytest

from meganode.sandbox.supervisor import addresses
from tests.privileged.test_kubelets import deployment, fetch, name_of
from tests.support.kube.cluster import eventually
from tests.support.sandbox.real_cluster import real_cluster

pytestmark = pytest.mark.timeout(300)

SERVER = """
echo "$(hostname) $(cat /settings/colour) $PASSWORD" > /tmp/index.html
httpd -p 8080 -h /tmp
echo serving
while read line; do echo "heard $line"; done
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It has no simulated nodes, so what the gateway counts for nodes is the kubelets'."""
    with real_cluster(tmp_path_factory.mktemp("door"), "--kubelets=2", "--nodes=0", "--gateway") as running:
        yield running


@pytest.fixture(scope="module")
def web(cluster):
    kubectl, manifest = cluster.kubectl, deployment("web", cluster.image, 2)
    spec = manifest["spec"]["template"]["spec"]
    spec["terminationGracePeriodSeconds"] = 1  # so that it is the kubelet that removes a deleted pod
    spec["volumes"] = [{"name": "settings", "configMap": {"name": "settings"}}]
    spec["containers"][0] |= {
        "command": ["sh", "-c", SERVER],
        "stdin": True,
        "volumeMounts": [{"name": "settings", "mountPath": "/settings"}],
        "envFrom": [{"secretRef": {"name": "login"}}],
    }
    kubectl("create", "configmap", "settings", "--from-literal=colour=green")
    kubectl("create", "secret", "generic", "login", "--from-literal=PASSWORD=sesame")
    kubectl("create", "-f", "-", stdin=json.dumps(manifest))
    kubectl("expose", "deployment/web", "--port=80", "--target-port=8080")
    kubectl("rollout", "status", "deployment/web", "--timeout=120s")
    pods = kubectl.get("pods", "-l", "app=web")["items"]
    for pod in pods:
        eventually(lambda pod=pod: kubectl("logs", name_of(pod)) == "serving\n")
    return pods


def page_of(pod):
    return f"{name_of(pod)} green sesame\n"


@contextmanager
def session(kubectl, *arguments):
    command, pipe = [*kubectl.command, *arguments], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_service_leads_to_a_pod_on_each_kubelet_with_its_config_map_and_secret(cluster, web):
    assert sorted(pod["spec"]["nodeName"] for pod in web) == cluster.nodes
    address, pages = cluster.kubectl.get("service/web")["spec"]["clusterIP"], set()

    def every_pod_has_answered():
        pages.add(fetch(cluster.kubectl, web[0], address, 80))
        return pages >= set(map(page_of, web))

    eventually(every_pod_has_answered, interval_s=0)


def test_exec_attach_logs_and_port_forward(cluster, web):
    kubectl, name = cluster.kubectl, name_of(web[0])
    result = kubectl.run("exec", "-i", name, "--", "sh", "-c", "cat; exit 7", stdin="in\n")
    assert (result.returncode, result.stdout) == (7, "in\n")
    with session(kubectl, "attach", "-i", "--quiet", name) as attached:
        attached.stdin.write("hello\n")
        assert attached.stdout.readline() == "heard hello\n"
    eventually(lambda: kubectl("logs", name) == "serving\nheard hello\n")
    with session(kubectl, "port-forward", "--address=127.0.0.1", name, ":8080") as forwarding:
        address = re.search(r"127\.0\.0\.1:\d+", forwarding.stdout.readline())[0]
        assert addresses.http_get(f"http://{address}", "/") == page_of(web[0]).encode()


def forwarded(cluster):
    """The kubelets' requests that kube-apiserver has seen, by verb, resource and subresource."""
    return Counter(
        (event["verb"], target["resource"], target.get("subresource", ""))
        for event in cluster.audit_events()
        if event["user"]["username"].startswith("system:node:") and (target := event.get("objectRef"))
        if event.get("userAgent") != "meganode-gateway"  # its checks of storage, in a node's name
        # A kubelet may patch a pod that has just gone, and only kube-apiserver words that refusal.
        if target.get("subresource") != "status" or event["responseStatus"]["code"] < 400
    )


def test_the_gateway_serves_the_status_patches_of_a_node_and_of_a_pods_whole_life(cluster, web):
    kubectl, node = cluster.kubectl, cluster.nodes[0]

    def writes(outcome, resource=""):
        return cluster.gateway_metric("writes_total", '"status"', f'"{outcome}"', f'resource="{resource}')

    def patch(target, status):
        kubectl("patch", target, "--subresource=status", "-p", json.dumps({"status": status}))

    def is_serving():
        """The first writes after a quiet spell are forwarded, so there must be no such spell."""
        before = writes("forwarded")
        for target in (f"pod/{name_of(web[0])}", f"node/{node}"):
            patch(target, {"conditions": [{"type": "Tested", "status": "True"}]})
        return writes("forwarded") == before

    def has_settled():
        is_serving()
        pods = kubectl.get("pods")["items"]
        is_replaced = name_of(web[1]) not in map(name_of, pods)
        is_running = [pod["status"]["phase"] for pod in pods] == ["Running"] * 2
        return is_replaced and is_running and "absent" not in kubectl("get", "node", node, "-o", "json")

    eventually(is_serving)
    before, pods, nodes = forwarded(cluster), writes("written", "pods"), writes("written", "nodes")
    patch(f"node/{node}", {"images": [{"names": ["absent"], "sizeBytes": 1}]})  # for the kubelet to put right
    kubectl("delete", "pod", name_of(web[1]), "--wait=false")
    eventually(has_settled, interval_s=1)
    assert writes("written", "pods") >= pods + 3 and writes("written", "nodes") >= nodes + 2
    since = forwarded(cluster) - before
    assert since["delete", "pods", ""]
    assert not [each for each in since if each[2] == "status"]


def test_the_gateway_serves_the_kubelets_watches_and_renewals(cluster, web):
    eventually(lambda: cluster.gateway_outcomes()["renewed"] >= 4)
    shared = ("services", "csidrivers", "runtimeclasses")
    for resource in (*shared, "endpointslices", "configmaps"):
        assert cluster.gateway_metric("shared_watchers", f'resource="{resource}"') >= 2, resource
    assert cluster.gateway_metric("watchers", 'resource="pods"') >= 2
    seen = forwarded(cluster)
    assert seen["watch", "secrets", ""] and not seen["update", "leases", ""]
    assert not [each for each in ("pods", "nodes", *shared) if seen["watch", each, ""]]
