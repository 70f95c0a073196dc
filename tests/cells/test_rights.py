"""The manifests' rights and policies, with the command line and two stock kube-apiservers."""

import json
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from meganode.cells import manifests, names
from meganode.kube.client.api.kubeconfig import current_context
from meganode.sandbox.components.offers import OffersServers
from meganode.sandbox.supervisor.processes import MEGANODE
from tests.support.cells.workloads import config_map, deployment, namespace, template
from tests.support.kube.cluster import Kubectl, bare_control_plane, eventually
from tests.support.scheduler.scheduling import node, obj

pytestmark = pytest.mark.slow

OURS = {names.PARENT: "someone", names.SOURCE_UID: "1"}


@contextmanager
def running(*arguments):
    with subprocess.Popen([*MEGANODE, *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            process.terminate()


class Clusters:
    def __init__(self, parent, cell):
        self.parent, self.cell = Kubectl(parent.kubeconfig), Kubectl(cell.kubeconfig)
        self.parent("apply", "-f", manifests.PARENT)
        self.cell("apply", "-f", manifests.CELL)
        self.cell("label", "namespace", "default", f"{names.OFFERED}=true")
        self.cell.create(node("worker"), namespace("theirs"), config_map("theirs"))
        self.serving = parent.account_kubeconfig(names.NAMESPACE, names.CONTROLLER, parent.url)
        self.in_cell = cell.account_kubeconfig(names.NAMESPACE, names.PARENT_ACCOUNT, cell.url)
        self.as_parent = Kubectl(self.in_cell)
        self.parent("wait", "--for=condition=Established", "crd", "--all")
        # kube-apiserver loads a policy a moment after it is stored.
        eventually(lambda: "system namespace" in refusal(self.as_parent, namespace("kube-new", OURS)))
        eventually(lambda: refusal(self.parent, node("worker")))
        eventually(lambda: refusal(self.parent, deployment("web", 1, namespace="kube-system")))


def refusal(kubectl, document):
    return kubectl.run(
        "create", "--dry-run=server", "--validate=false", "-f", "-", stdin=json.dumps(document)
    ).stderr


@pytest.fixture(scope="module")
def planes(tmp_path_factory):
    with ExitStack() as stack:
        yield [stack.enter_context(bare_control_plane(tmp_path_factory.mktemp(name))) for name in ("p", "c")]


@pytest.fixture(scope="module")
def clusters(planes):
    return Clusters(*planes)


def test_a_workload_reaches_a_cell_and_leaves_it_with_only_the_manifests_rights(planes, clusters, tmp_path):
    parent, cell, offers = clusters.parent, clusters.cell, OffersServers(planes[1], 1)
    (token := tmp_path / "token").write_text(current_context([clusters.in_cell]).user.token)
    add = [
        *("cells", "add", "one", f"--kubeconfig={planes[0].kubeconfig}", f"--token-file={token}"),
        *(f"--cell-kubeconfig={planes[1].kubeconfig}", f"--offers-address={offers.addresses[0]}"),
        *(f"--offers-cert-file={offers.client.certificate}", f"--offers-key-file={offers.client.key}"),
        f"--offers-ca-file={offers.authority.certificate}",
    ]

    def copies():
        kinds = "deployments,configmaps,secrets,services,serviceaccounts"
        found = cell.get(kinds, "--all-namespaces", f"--selector={names.PARENT}")["items"]
        return {f"{each['kind']} {each['metadata']['name']}": each for each in found}

    def phase():
        return cell.get("namespace", "team")["status"]["phase"]

    with (
        running("scheduler", f"--kubeconfig={planes[1].kubeconfig}", *offers.flags(0)),
        running("cells", "serve", f"--kubeconfig={clusters.serving}") as serve,
    ):
        subprocess.run([*MEGANODE, *add], check=True)
        ports = [{"name": "chosen", "port": 80, "nodePort": 30080}, {"name": "allocated", "port": 443}]
        spec = {"type": "NodePort", "selector": {"app": "web"}, "ports": ports}
        service = obj("Service", "web", namespace="team", spec=spec)
        parent.apply(
            namespace("team"),
            config_map("settings", "team", key="1"),
            obj("Secret", "pull", namespace="team", stringData={"key": "1"}),
            obj("ServiceAccount", "robot", namespace="team", imagePullSecrets=[{"name": "pull"}]),
            service,
            deployment("web", 1, namespace="team", config_map="settings", serviceAccountName="robot"),
        )
        eventually(lambda: serve.poll() is not None or "Deployment web" in copies())
        before = copies()
        assert set(before) == {
            *("Deployment web", "Service web", "ConfigMap settings", "Secret pull", "ServiceAccount robot")
        }
        assert before["Service web"]["spec"]["ports"][0]["nodePort"] == 30080
        assert " v1." in parent("get", "clusterprofiles", "-n", names.NAMESPACE)

        spec["sessionAffinity"] = "ClientIP"
        parent.apply(service)
        eventually(lambda: copies()["Service web"]["spec"]["sessionAffinity"] == "ClientIP")
        for field in ("clusterIPs", "ports"):
            assert copies()["Service web"]["spec"][field] == before["Service web"]["spec"][field]

        # Only discovery tells the parent of this kind.
        cell.create(obj("LimitRange", "theirs", namespace="team"))
        parent("delete", "deployment", "web", "-n", "team")
        eventually(lambda: not copies())
        assert phase() == "Active"
        cell("delete", "limitrange", "theirs", "-n", "team")
        eventually(lambda: phase() == "Terminating")
        assert serve.poll() is None


def binding(space, role, account=names.PARENT_ACCOUNT):
    return obj(
        "RoleBinding",
        role,
        api_version="rbac.authorization.k8s.io/v1",
        namespace=space,
        labels=OURS,
        roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        subjects=[{"kind": "ServiceAccount", "namespace": names.NAMESPACE, "name": account}],
    )


def test_a_cell_confines_its_parent(clusters):
    as_parent, writer = clusters.as_parent, "meganode-parent-writer"
    as_parent.run("create", "-f", "-", stdin=json.dumps(binding("default", writer)))
    eventually(lambda: not refusal(as_parent, obj("ConfigMap", "new", namespace="default", labels=OURS)))
    token = {
        "type": "kubernetes.io/service-account-token",
        "annotations": {"kubernetes.io/service-account.name": "default"},
    }
    placed = template("pod", nodeName="worker")["spec"]
    for document, cause in [
        (binding("kube-system", writer), "system namespace"),
        (binding("theirs", writer), "did not make this namespace"),
        (binding("default", writer, "another"), "only its own roles"),
        (binding("default", "meganode-parent-inspector"), "only its own roles"),
        (obj("ConfigMap", "new", namespace="theirs", labels=OURS), "cannot create"),
        (obj("ConfigMap", "new", namespace="default"), "only objects with its labels"),
        (obj("Secret", "new", namespace="default", labels=OURS, **token), "service account's token"),
        (obj("Pod", "new", namespace="default", labels=OURS, spec=placed), "a pod's node"),
        (namespace("new", OURS | {"pod-security.kubernetes.io/enforce": "privileged"}), "no labels but"),
    ]:
        assert cause in refusal(as_parent, document)
    for command, cause in [
        (["get", "secrets", "-n", "kube-system"], "cannot list"),
        (["delete", "configmap", "theirs"], "only objects with its labels"),
        (["delete", "namespace", "theirs"], "only objects with its labels"),
    ]:
        assert cause in as_parent.run(*command).stderr
    adopted = json.dumps(obj("ConfigMap", "theirs", namespace="default", labels=OURS))
    assert "may not adopt" in as_parent.run("replace", "--validate=false", "-f", "-", stdin=adopted).stderr


def test_a_parent_says_at_once_what_it_does_not_support(clusters):
    web = deployment("web", 1)
    for kind in ("StatefulSet", "ReplicaSet"):
        assert f"{kind} is not supported across cells" in refusal(clusters.parent, web | {"kind": kind})
    assert refusal(clusters.parent, web) == ""
    budget = obj("PodDisruptionBudget", "web", api_version="policy/v1", spec={"maxUnavailable": 1})
    claiming = deployment("db", 1, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    for document in (budget, claiming):
        assert "not supported across cells" in (said := refusal(clusters.parent, document))
        assert said.startswith("Warning")


def test_the_deployment_of_cells_serve_is_admitted_as_a_restricted_pod(clusters):
    clusters.cell.create(namespace("hosting", {"pod-security.kubernetes.io/warn": "restricted"}))
    directory = Path(__file__).parents[2] / "deploy" / "cells"
    applied = clusters.cell.run("apply", "--dry-run=server", "-n", "hosting", "-k", directory)
    assert (applied.returncode, applied.stderr) == (0, "")
