"""Real kubelets on our store and scheduler, and what they leave behind."""

import http.client
import json
import re
import signal
import socket
import ssl
import subprocess
import tarfile
from contextlib import closing
from datetime import datetime, timedelta
from io import BytesIO
from ipaddress import ip_address, ip_network

import psutil
import pytest

from meganode.sandbox.kubelets import image, layout
from meganode.sandbox.kubelets.network import TEST_PAGE
from meganode.sandbox.kubelets.requirements import system_program
from tests.support.kube.cluster import Kubectl, eventually
from tests.support.sandbox.host import cgroups, changes_since
from tests.support.sandbox.real_cluster import in_network
from tests.support.sandbox.up import running_up

NAMESPACE = "real-nodes"
# kube-controller-manager's --node-monitor-grace-period, and its --node-monitor-period on top.
GRACE = timedelta(seconds=50 + 5)
SERVER = "hostname > /tmp/index.html; exec httpd -f -v -p 8080 -h /tmp"


def deployment(name, image_name, replicas):
    """One pod to a real node, which answers with its name and logs its clients' addresses."""
    selector = {"matchLabels": {"app": name}}
    apart = [{"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}]
    spec = {
        "nodeSelector": {layout.LABEL: "true"},
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}},
        "securityContext": {"runAsUser": 54321},
        "terminationGracePeriodSeconds": 0,
        "containers": [
            {
                "name": "web",
                "image": image_name,
                "command": ["sh", "-c", SERVER],
                "resources": {"limits": {"memory": "64Mi"}},
            }
        ],
    }
    template = {"metadata": {"labels": {"app": name}}, "spec": spec}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": selector, "template": template},
    }


def name_of(item):
    return item["metadata"]["name"]


def fetch(kubectl, pod, address, port):
    """The page as the pod gets it, or nothing."""
    request = ["sh", "-c", r'printf "GET / HTTP/1.0\r\n\r\n" | nc -w 2 "$0" "$1"', str(address), str(port)]
    reply = kubectl.run("exec", "-n", pod["metadata"]["namespace"], name_of(pod), "--", *request).stdout
    return reply.partition("\n\n")[2]


def https_get(network, address, port, path, tls, headers=()):
    def get():
        with closing(http.client.HTTPSConnection(address, port, context=tls, timeout=20)) as connection:
            connection.request("GET", path, headers=dict(headers))
            response = connection.getresponse()
            return response.status, response.read().decode()

    return in_network(network, get)


@pytest.fixture(scope="module")
def web(cluster):
    kubectl = cluster.kubectl
    kubectl("create", "namespace", NAMESPACE)
    kubectl("create", "-n", NAMESPACE, "-f", "-", stdin=json.dumps(deployment("web", cluster.image, 2)))
    kubectl("expose", "-n", NAMESPACE, "deployment/web", "--port=80", "--target-port=8080")
    kubectl("rollout", "status", "-n", NAMESPACE, "deployment/web", "--timeout=90s")
    yield kubectl.get("pods", "-n", NAMESPACE, "-l", "app=web")["items"]
    kubectl("delete", "-n", NAMESPACE, "deployments,pods,services", "--all")


def test_a_deployment_runs_on_both_kubelets_with_addresses_from_their_prefixes(cluster, web):
    assert sorted(pod["spec"]["nodeName"] for pod in web) == ["kubelet-0", "kubelet-1"]
    for pod in web:
        node = cluster.kubectl.get("node", pod["spec"]["nodeName"])
        assert ip_address(pod["status"]["podIP"]) in ip_network(node["spec"]["podCIDR"])
        assert pod["status"]["containerStatuses"][0]["containerID"].startswith("containerd://")


def test_other_pods_go_to_simulated_nodes_which_have_prefixes_too(cluster, web):
    kubectl = cluster.kubectl
    kubectl("create", "-n", NAMESPACE, "deployment", "plain", "--image=none", "--replicas=12")
    kubectl("rollout", "status", "-n", NAMESPACE, "deployment/plain", "--timeout=60s")
    pods = kubectl.get("pods", "-n", NAMESPACE, "-l", "app=plain")["items"]
    assert not {pod["spec"]["nodeName"] for pod in pods} & {*cluster.nodes}
    assert len({node["spec"]["podCIDR"] for node in kubectl.get("nodes")["items"]}) == 5
    assert "on simulated node" in kubectl("logs", "-n", NAMESPACE, name_of(pods[0]))
    measured = kubectl.get("-n", NAMESPACE, "pods.metrics.k8s.io")["items"]
    assert {*map(name_of, measured)} == {*map(name_of, pods)}


def test_pods_reach_each_other_and_the_logs_show_the_clients_own_address(cluster, web):
    def check(client, server):
        page = eventually(lambda: fetch(cluster.kubectl, client, server["status"]["podIP"], 8080))
        assert page == f"{name_of(server)}\n"
        seen = f"[{client['status']['podIP']}]:"
        eventually(lambda: seen in cluster.kubectl("logs", "-n", NAMESPACE, name_of(server)))

    check(*web)
    check(*reversed(web))


def test_exec_carries_input_output_and_the_exit_status(cluster, web):
    text = "".join(f"line {number}\n" for number in range(50_000))
    command = ["--", "sh", "-c", "cat; id -u; exit 7"]
    result = cluster.kubectl.run("exec", "-i", "-n", NAMESPACE, name_of(web[0]), *command, stdin=text)
    assert (result.returncode, result.stdout) == (7, f"{text}54321\n")


def test_a_service_leads_to_every_pod_and_so_also_back_to_the_client(cluster, web):
    address = cluster.kubectl.get("-n", NAMESPACE, "service/web")["spec"]["clusterIP"]
    pages, expected = set(), {f"{name_of(pod)}\n" for pod in web}

    def every_pod_has_answered():
        pages.add(fetch(cluster.kubectl, web[0], address, 80))
        return pages >= expected

    eventually(every_pod_has_answered, interval_s=0)


def test_a_pod_reaches_the_api_as_its_service_account(cluster, web):
    def secret(name):
        path = f"/var/run/secrets/kubernetes.io/serviceaccount/{name}"
        return cluster.kubectl("exec", "-n", NAMESPACE, name_of(web[0]), "--", "cat", path)

    address = cluster.kubectl.get("service/kubernetes")["spec"]["clusterIP"]
    tls = ssl.create_default_context(cadata=secret("ca.crt"))
    token = {"Authorization": f"Bearer {secret('token')}"}
    status, body = https_get(cluster.pod_network(web[0]), address, 443, "/api/v1/nodes", tls, token)
    assert status == 403
    assert f"system:serviceaccount:{NAMESPACE}:default" in body


def test_a_kubelet_serves_only_those_with_the_right(cluster, web):
    tls = ssl.create_default_context(cafile=cluster.up.directory / "keys" / "ca.crt")
    token = cluster.kubectl("create", "token", "-n", NAMESPACE, "default").strip()
    request = cluster.router_network, web[0]["status"]["hostIP"], 10250, "/pods", tls
    assert https_get(*request)[0] == 401
    assert https_get(*request, {"Authorization": f"Bearer {token}"})[0] == 403


def test_a_kubelet_has_only_its_own_nodes_rights(cluster):
    as_kubelet = Kubectl(cluster.up.directory / "kubelets/kubelet-0/kubelet.kubeconfig")

    def label(node):
        patch = ["patch", "node", node, "--dry-run=server", "-p", '{"metadata": {"labels": {"a": "b"}}}']
        return in_network(cluster.node_network("kubelet-0"), lambda: as_kubelet.run(*patch))

    assert label("kubelet-0").returncode == 0
    assert "Forbidden" in label("kubelet-1").stderr


def test_a_pod_reaches_the_ipv4_only_host_through_nat64(cluster, web):
    addresses = in_network(cluster.test_host_network, psutil.net_if_addrs)
    assert socket.AF_INET6 not in {address.family for link in addresses.values() for address in link}
    for pod in web:
        page = eventually(lambda pod=pod: fetch(cluster.kubectl, pod, cluster.test_host_by_nat64, 80))
        assert page == TEST_PAGE


def test_there_is_no_route_out(cluster):
    def ip(network, *arguments):
        command = [system_program("ip"), "-json", *arguments]
        return json.loads(in_network(network, lambda: subprocess.check_output(command)))

    def routes(network):
        return {
            route["dst"]: route.get("gateway")
            for family in ("-4", "-6")
            for route in ip(network, family, "route")
        }

    prefixes = {cluster.kubectl.get("node", node)["spec"]["podCIDR"] for node in cluster.nodes}
    own = (layout.Addresses().nodes, layout.NAT64_PREFIX, layout.NAT64_POOL, layout.TEST_NETWORK, "fe80::/64")
    assert routes(cluster.router_network).keys() == {*prefixes, *map(str, own)}
    assert routes(cluster.test_host_network).keys() == {str(layout.NAT64_POOL), str(layout.TEST_NETWORK)}
    for network in map(cluster.node_network, cluster.nodes):
        assert {*routes(network).values()} == {None, str(layout.Addresses().router)}
        assert ip(network, "-4", "route") == []


def test_the_only_ports_on_this_machine_are_the_api_servers_the_proxys_and_the_gateways(cluster):
    family = {child.pid for child in psutil.Process(cluster.up.process.pid).children(recursive=True)}
    listening = [c for c in psutil.net_connections() if c.pid in family and not c.raddr]
    assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"] * 3


def renamed_image(path, name):
    """Our own image under another name, as a user's `docker save` would give it."""
    built = image.build_archive(system_program("busybox"))
    with tarfile.open(fileobj=BytesIO(built)) as source, tarfile.open(path, "w") as target:
        for entry in source:
            content = source.extractfile(entry).read()
            if entry.name == "manifest.json":
                content = content.replace(layout.IMAGE.encode(), name.encode())
            entry.size = len(content)
            target.addfile(entry, BytesIO(content))
    return path


@pytest.mark.timeout(600)
def test_a_second_cluster_leaves_nothing_however_it_ends_and_comes_back(cluster, host_at_first, tmp_path):
    directory, manifest = tmp_path / "an odd; name", tmp_path / "web.json"
    manifest.write_text(json.dumps(deployment("web", "example.test/own:1", 1)))
    own_image = f"--kubelet-image={renamed_image(tmp_path / 'own.tar', 'example.test/own:1')}"

    def run_and_end(up, end):
        """`Up.wait` sees to it that every process has gone, the container's included."""

        def answering_pod():
            pods = up.kubectl.get("pods", "--field-selector=status.phase=Running")["items"]
            return any(fetch(up.kubectl, pod, "::1", 8080) for pod in pods)

        eventually(answering_pod, timeout_s=120)
        keeper = up.child(str(directory / "kubelets/kubelet-0/node.json"))
        up.children = psutil.Process(up.process.pid).children(recursive=True)

        def own_cgroups():
            return [group for group in cgroups() if re.search(rf"-{keeper.pid}(/|$)", group)]

        assert any("kubepods" in group for group in own_cgroups())
        assert not changes_since(host_at_first)
        end(keeper)
        status = up.wait()
        assert own_cgroups() == []
        assert not changes_since(host_at_first)
        return status

    flags = ["--kubelets=1", "--nodes=0", "--direct", "--store-shards", own_image, "-f", manifest]
    with running_up(directory, *flags) as up:
        assert run_and_end(up, lambda _: up.process.kill()) == -signal.SIGKILL

    with running_up(directory, "--nodes=2", "--gateway") as up:
        eventually((directory / "report.json").exists, timeout_s=120)
        assert run_and_end(up, lambda _: up.process.send_signal(signal.SIGINT)) == 0
        assert "3 of 3 ready" in up.printed
        assert up.report["kubelets"] == 1

    with running_up(directory) as up:
        assert run_and_end(up, lambda keeper: keeper.kill()) == 1
        assert up.errors.startswith("meganode: kubelet-0 was killed by signal 9.")


@pytest.mark.timeout(360)
def test_nodes_stay_ready_past_the_grace_period_on_renewals_that_the_gateway_answers(cluster):
    def readiness(node):
        conditions = cluster.kubectl.get("node", node)["status"]["conditions"]
        return next(condition for condition in conditions if condition["type"] == "Ready")

    def has_lived_on_its_lease(node):
        """A status counts as a heartbeat too, so the time runs from the last one."""
        renewed = cluster.kubectl.get("-n", "kube-node-lease", "lease", node)["spec"]["renewTime"]
        ready = readiness(node)
        assert ready["status"] == "True"
        return datetime.fromisoformat(renewed) - datetime.fromisoformat(ready["lastHeartbeatTime"]) > GRACE

    for node in cluster.nodes:
        eventually(lambda node=node: has_lived_on_its_lease(node), timeout_s=150, interval_s=1)
    events = cluster.kubectl.get("events", "--field-selector=reason=NodeNotReady")["items"]
    assert not [event for event in events if event["source"]["component"] == "node-controller"]

    # The fleet's renewals do not go this way, so these are the kubelets'.
    outcomes = cluster.gateway_outcomes()
    assert outcomes["renewed"] >= 5 * len(cluster.nodes)
    assert outcomes["failed"] == 0
    writes = [e for e in cluster.audit_events() if e["verb"] in ("update", "patch") and "objectRef" in e]
    # The gateway's check for encryption is a patch in a node's name. A renewal is an update.
    writes = [e for e in writes if (e["verb"], e.get("userAgent")) != ("patch", "meganode-gateway")]
    by_kubelets = [e["objectRef"] for e in writes if e["user"]["username"].startswith("system:node:")]
    assert {"nodes"} == {"nodes", "leases"} & {target["resource"] for target in by_kubelets}
    by_fleet = {e["objectRef"]["name"] for e in writes if e["user"]["username"] == "fleet"}
    assert "node-0000000" in by_fleet
    assert not by_fleet & {*cluster.nodes}
