"""What becomes of a dump before it meets a cluster. e2e/test_dumps.py loads some."""

import json
import sys
from types import SimpleNamespace

import pytest
import yaml

from meganode.errors import MeganodeError
from meganode.kube.files.manifests import Manifest
from meganode.sandbox import definitions, workloads
from meganode.sandbox.dumps import start
from meganode.sandbox.dumps.dump import Dump
from meganode.sandbox.dumps.order import waves
from meganode.sandbox.dumps.reading import read_inputs
from meganode.sandbox.settings import Settings
from tests.support.sandbox import dumps
from tests.support.sandbox.dumps import HOSTNAME, dumped, node, older_cluster, pod, workload, write_as_kwok

NOW, NOW_TEXT = 1_900_000_000, "2030-03-17T17:46:40Z"
ORDINARY = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys", "namespace": "old"}}


def prepared(objects, multiply=1, manifests=()):
    def read(bodies):
        return [Manifest("dump.json", body) for body in bodies]

    return Dump(read(objects), read(manifests), multiply, NOW)


def loaded(objects, multiply=1, manifests=()):
    items = [item for items in prepared(objects, multiply, manifests).copies() for item in items]
    by_name = {f"{item.body['kind']} {item.key}": item for item in items}
    assert len(by_name) == len({item.uid for item in items}) == len(items)
    return by_name


def test_only_what_a_cluster_wrote_is_a_dump(tmp_path):
    typed = ORDINARY | {"status": {}, "metadata": {"name": "typed", "creationTimestamp": None}}
    inputs = read_inputs([write_as_kwok(tmp_path / "all.yaml", [typed, node("a")])])
    assert [[manifest.title for manifest in part] for part in inputs] == [["Secret typed"], ["Node a"]]


def test_the_directory_of_cluster_info_dump_is_read_with_its_namespaces(tmp_path):
    def write(name, kind, *objects):
        items = [{field: value for field, value in one.items() if field != "kind"} for one in objects]
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"apiVersion": "v1", "kind": kind, "items": items}))

    write("nodes.json", "NodeList", node("a"))
    write("shop/pods.json", "PodList", pod("shop/p", "a", "web"))
    write("shop/events.json", "EventList")
    write("notes/pods.json", "PodList", pod("notes/p", "a", "web"))
    assert [manifest.title for manifest in read_inputs([tmp_path]).dumped] == ["Node a", "Pod shop/p"]


def test_what_cannot_be_loaded_is_refused_by_name(tmp_path):
    (snapshot := tmp_path / "snapshot.db").write_bytes(bytes(16) + bytes.fromhex("edda0ced") + bytes(99))
    with pytest.raises(MeganodeError, match=r"snapshot\.db: a snapshot of etcd.*--format k8s"):
        read_inputs([snapshot])
    with pytest.raises(MeganodeError, match="--multiply needs a dump"):
        read_inputs([write_as_kwok(tmp_path / "plain.yaml", [ORDINARY])], multiply=2)
    with pytest.raises(MeganodeError, match="Node a: it is from a dump, and --kubelets"):
        read_inputs([write_as_kwok(tmp_path / "dump.yaml", [node("a")])], has_kubelets=True)
    with pytest.raises(MeganodeError, match="over the limit"):
        prepared([node("a")], multiply=10**8)


def test_a_dump_s_nodes_replace_the_default_ones_and_size_the_cluster(tmp_path):
    inputs = read_inputs([write_as_kwok(tmp_path / "dump.yaml", [node("a"), pod("n/p", "a", "web")])])
    _, settings = start.prepare(inputs, Settings(nodes=100, nodes_are_default=True, multiply=3))
    assert (settings.nodes, settings.nodes_expected, settings.pods_expected) == (0, 3, 3)
    assert start.prepare(inputs, Settings(nodes=100))[1].nodes_expected == 101


def test_nothing_that_is_loaded_leads_to_the_other_cluster():
    items = loaded(older_cluster(), multiply=2)
    text = json.dumps([item.body for item in items.values()])
    for trace in (
        dumps.REAL_NETWORK,
        "172.20.",
        "Hostname",
        "clientConfig",
        "unauthenticated",
        "account-token",
    ):
        assert trace not in text
    assert items["PersistentVolume local"].spec["persistentVolumeReclaimPolicy"] == "Retain"
    addresses = [ip["ip"] for item in items.values() for ip in item.status.get("podIPs", ())]
    assert len(set(addresses)) == len(addresses) == 2 * sum(name.startswith("Pod ") for name in items)


def test_the_summary_says_what_was_left_out_and_why():
    summary = str(prepared(older_cluster()).summary)
    assert "Left out 1 Pod (old/leaving): they were being deleted." in summary
    assert "Left out 1 ResourcePatch: the changes in a KWOK recording are not replayed." in summary
    assert "Changed 1 Node (worker-b): they are made healthy" in summary


def test_dependents_go_with_what_was_being_deleted():
    leaving = {"deletionTimestamp": dumps.LONG_AGO}
    owner = dumped("apps/v1", "Deployment", "a/web", metadata=leaving)
    middle = dumped("apps/v1", "ReplicaSet", "a/web-1", owner=owner)
    objects = [
        node("n"),
        pod("a/web-1-x", "n", "web", owner=middle),
        middle,
        owner,
        pod("a/stays", "n", "web"),
    ]
    objects += [dumped("v1", "Namespace", "b", metadata=leaving), pod("b/p", "n", "web")]
    assert set(loaded(objects)) == {"Node n", "Namespace a", "Pod a/stays"}


def test_pods_whose_nodes_are_missing_are_scheduled_again():
    agent = workload("DaemonSet", "a/agent")
    pods = [pod("a/web", "n", "web"), pod("a/agent-x", "n", "agent", owner=agent)]
    items = loaded([*pods, pod("a/done", "n", "job", phase="Succeeded")])
    assert set(items) == {"Namespace a", "Pod a/web"}
    assert "nodeName" not in items["Pod a/web"].spec
    assert items["Pod a/web"].status == {"phase": "Pending", "qosClass": "BestEffort", "conditions": []}


def test_time_and_load_stand_as_they_were():
    items = loaded(older_cluster())
    assert items["CronJob old/leap-day"].status == {"lastScheduleTime": NOW_TEXT}
    assert items["Job old/done"].status["conditions"][0]["lastTransitionTime"] == NOW_TEXT
    assert items["Deployment old/front"].annotations == {"fleet.meganode/total-cpu": "300m"}


def test_what_the_pods_need_is_added_unless_a_manifest_has_it():
    items = loaded(older_cluster())
    assert items["Secret old/keys"].body["data"] == {"a": ""}
    assert items["PriorityClass high"].body["value"] == 1000
    assert {"ServiceAccount old/robot", "ControllerRevision kube-system/logs-6b7f"} <= set(items)
    replica_set = items["ReplicaSet old/front-77c9"]
    assert (replica_set.spec["replicas"], replica_set.controller["name"]) == (2, "front")
    assert items["Pod old/front-77c9-worker-a"].controller["uid"] == replica_set.uid
    assert "Secret old/keys" not in loaded(older_cluster(), manifests=[ORDINARY])


def test_pods_and_stateful_sets_get_the_storage_that_the_dump_lacks():
    templates = [{"spec": {"storageClassName": name}} for name in ("gp3", "zonal-simulated")]
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    owner = workload("StatefulSet", "a/db", volumeClaimTemplates=templates)
    added = set(loaded([owner, pod("a/p", "n", "web", volumes=volumes)])) - {"StatefulSet a/db", "Pod a/p"}
    assert added == {"Namespace a", "StorageClass gp3", "PersistentVolumeClaim a/data"}


def test_a_copy_refers_only_to_itself():
    items = loaded(older_cluster(), multiply=3)
    assert items["Node worker-a-copy3"].labels == {
        HOSTNAME: "worker-a-copy3",
        "disks.example/node": "worker-a-copy3",
        "team": "red",
    }
    volume, claim = items["PersistentVolume local-copy3"], items["PersistentVolumeClaim old-copy3/data"]
    assert volume.spec["claimRef"] == {"namespace": "old-copy3", "name": "data", "uid": claim.uid}
    assert claim.spec["volumeName"] == "local-copy3"
    [term] = volume.spec["nodeAffinity"]["required"]["nodeSelectorTerms"]
    assert term["matchExpressions"][0]["values"] == ["worker-a-copy3"]
    job, finished = items["Job old-copy3/done"], items["Pod old-copy3/done-1"]
    assert [*job.spec["selector"]["matchLabels"].values()] == [job.uid] == [finished.controller["uid"]]
    assert job.uid in finished.labels.values()
    assert finished.spec["nodeName"] == "worker-a-copy3"
    assert (
        items["Pod kube-system/logs-worker-a-copy3"].controller["uid"]
        == items["DaemonSet kube-system/logs"].uid
    )
    assert items["Pod kube-system/proxy-worker-a-copy3"].controller["name"] == "worker-a-copy3"
    assert [name for name in items if name.startswith("DaemonSet")] == ["DaemonSet kube-system/logs"]


def test_a_daemon_set_that_names_its_node_is_copied_with_it():
    pinned = {"nodeSelector": {HOSTNAME: "n"}}
    agent = workload("DaemonSet", "a/agent", pod_spec=pinned)
    items = loaded([node("n"), agent, pod("a/agent-x", "n", "agent", owner=agent, **pinned)], multiply=2)
    copy = items["DaemonSet a-copy2/agent"]
    assert copy.spec["template"]["spec"]["nodeSelector"] == {HOSTNAME: "n-copy2"}
    assert items["Pod a-copy2/agent-x"].controller["uid"] == copy.uid


def test_a_daemon_sets_unscheduled_pod_stays_beside_it_and_waits_for_the_copy_of_its_node():
    def affinity(name):
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        return {"nodeAffinity": required}

    agent = workload("DaemonSet", "a/agent")
    waiting = pod("a/agent-x", "n", "agent", owner=agent, phase="Pending", affinity=affinity("n"))
    del waiting["spec"]["nodeName"]
    items = loaded([node("n"), agent, waiting], multiply=2)
    assert [name for name in items if name.startswith("Pod ")] == ["Pod a/agent-x", "Pod a/agent-x-copy2"]
    copy = items["Pod a/agent-x-copy2"]
    assert copy.spec["affinity"] == affinity("n-copy2")
    assert copy.controller["uid"] == items["DaemonSet a/agent"].uid


def test_a_misspelt_kind_is_not_taken_for_a_stored_one():
    assert loaded([dumped("v1", "Secret.", "a/keys")])["Secret. a/keys"].kind == "Secret."


@pytest.mark.parametrize("first", [node("a"), {"apiVersion": "v1", "items": [node("a")], "kind": "List"}])
def test_yaml_outputs_with_nothing_between_them_lose_no_object(tmp_path, first):
    path, above = tmp_path / "all.yaml", yaml.safe_dump(first)
    below = yaml.safe_dump({"apiVersion": "v1", "items": [node("b")], "kind": "List"})
    path.write_text(above + below)
    with pytest.raises(MeganodeError, match=f"line {len(above.splitlines()) + 1}: another object.* put ---"):
        read_inputs([path])
    path.write_text(f"{above}---\n{below}")
    assert [manifest.title for manifest in read_inputs([path]).dumped] == ["Node a", "Node b"]


def test_a_yaml_list_that_was_cut_short_is_refused_as_such(tmp_path):
    (path := tmp_path / "all.yaml").write_text(yaml.safe_dump({"apiVersion": "v1", "items": [node("a")]}))
    with pytest.raises(MeganodeError, match="cut short"):
        read_inputs([path])


def test_the_names_of_copies_are_short_enough_and_distinct():
    names = ["a", "a-copy2", "n" * 62 + "1", "n" * 62 + "2", "n" * 45 + "." * 1 + "m" * 17]
    items = loaded(map(node, names), multiply=2)
    assert len(items) == 2 * len(names)
    assert all(len(item.name) <= 63 and ".-" not in item.name for item in items.values())


def test_owners_come_first_even_if_some_go_round_in_a_circle():
    one, other = dumped("v1", "ConfigMap", "old/one"), dumped("v1", "ConfigMap", "old/other")
    circle = [
        dumped("v1", "ConfigMap", "old/one", owner=other),
        dumped("v1", "ConfigMap", "old/other", owner=one),
    ]
    items = list(loaded([*circle, *older_cluster()]).values())
    order = [
        item.body["kind"]
        for wave in waves(items)
        for item in wave
        if "store" in item.name or "bases" in item.name
    ]
    assert order == ["CustomResourceDefinition", "Database", "StatefulSet", "ControllerRevision", "Pod"]
    assert sum(map(len, waves(items))) == len(items)


def test_the_same_dump_is_known_in_any_order():
    assert prepared(older_cluster()).digest == prepared(older_cluster()[::-1] * 2).digest
    assert prepared(older_cluster()).digest != prepared(older_cluster(), multiply=2).digest


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (pod("a/p", "n", "web") | {"spec": dumps.PASSWORD}, "Pod a/p: spec: expected a mapping$"),
        (pod("a/p", "n", "web") | {"spec": {"containers": []}}, "Pod a/p: it has no containers"),
        (pod("a/p", "n", "web", metadata={"name": "../x"}), "its name or namespace is not valid"),
        (dumped("v1", "Secret", "a/s", data={"pin": 1234}), r"Secret a/s: data\[pin\]: expected base64$"),
        (pod("p", "n", "web"), "Pod p: it needs a namespace"),
        (node("n") | {"spec": {"taints": [{}]}}, "Node n: it lacks a field"),
        (pod("a/p", "n", "web", metadata={"labels": [1]}), "Pod a/p: metadata: Expected `object | null`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_object_is_named(broken, complaint):
    with pytest.raises(MeganodeError, match=f"dump.json: .*{complaint}"):
        prepared([broken])


def test_a_dump_that_is_cut_short_is_not_quoted(tmp_path):
    secret = dumped("v1", "Secret", "a/s", data={"password": dumps.ENCODED_PASSWORD})
    text = yaml.safe_dump({"items": [secret]}).replace("password: ", 'password: "')
    (file := tmp_path / "dump.yaml").write_text(text[: text.index(dumps.ENCODED_PASSWORD) + 20])
    with pytest.raises(MeganodeError, match="not valid YAML: line 4") as caught:
        read_inputs([file])
    assert dumps.ENCODED_PASSWORD[:8] not in str(caught.value)


def test_kubectl_s_echo_of_a_secret_is_not_passed_on():
    echoes = "import sys; print('secret/fine created'); sys.exit(f'illegal base64 data: {sys.stdin.read()}')"
    fine = Manifest("s.yaml", ORDINARY | {"metadata": {"name": "fine"}})
    with pytest.raises(MeganodeError) as caught:
        workloads.apply(
            [sys.executable, "-c", echoes], [fine, Manifest("s.yaml", ORDINARY | {"data": {"a": "x"}})]
        )
    assert str(caught.value) == "s.yaml: Secret old/keys: kubectl refused it: illegal base64 data"


def test_a_second_run_finds_the_definitions_before_the_gateway_has_started():
    stored, answers = {}, []

    def create(collection, document):
        path = f"{collection}/{document['metadata']['name']}"
        is_new = path not in stored
        stored.setdefault(path, json.dumps(document))
        return is_new

    plane = SimpleNamespace(
        get=lambda path: None,
        get_at_api_server=stored.get,
        create=create,
        merge=lambda path, patch: path in stored,
        processes=SimpleNamespace(wait_until_ready=lambda name, is_ready, _: answers.append(is_ready())),
    )
    definitions.install(plane)
    definitions.install(plane)
    assert stored and answers == [True, True]
