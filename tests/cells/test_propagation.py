"""What a parent puts into its cells and takes out again, and what it leaves alone."""

import pytest

from meganode.cells import names
from meganode.cells.propagation.copies import dependent_copy
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import (
    CONFIG_MAPS,
    DEPLOYMENTS,
    NAMESPACES,
    SECRETS,
    SERVICE_ACCOUNTS,
    SERVICES,
)
from tests.support.cells.rig import IDENTITY, Rig
from tests.support.cells.stand_ins import BAD_IMAGE
from tests.support.cells.workloads import config_map, deployment, namespace
from tests.support.loops import on_asyncio
from tests.support.scheduler.scheduling import obj

ONLY_A = {"cells.meganode/weights": "a=1,b=0"}
COPIED = (NAMESPACES, DEPLOYMENTS, CONFIG_MAPS, SECRETS, SERVICES, SERVICE_ACCOUNTS)


def copies(cell):
    return {
        f"{kind.name} {key}"
        for kind in COPIED
        for key, found in cell.all(kind).items()
        if found.metadata.labels.get(names.PARENT) == IDENTITY
    }


def warnings(rig, reason):
    events = rig.parent.all(kinds.EVENTS).values()
    return [event.note for event in events if (event.type, event.reason) == ("Warning", reason)]


def writes_to(rig, cell):
    return [each for each in rig.sent if each[1] == cell and each[2] in ("create", "update", "delete")]


def secret(name, space="default", **fields):
    return obj("Secret", name, namespace=space, data={"key": "dmFsdWU="}, **fields)


def service(name, app, space="default"):
    return obj("Service", name, namespace=space, spec={"selector": {"app": app}, "ports": [{"port": 80}]})


@pytest.mark.parametrize("direct", [False, True])
@on_asyncio
async def test_dependents_follow_only_to_cells_with_a_share_and_leave_with_the_last_workload(direct):
    async with Rig(direct=direct, a=1, b=1) as rig:
        projected = [{"configMap": {"name": "kube-root-ca.crt"}}, {"secret": {"name": "projected"}}]
        projected.append({"secret": {"name": "token", "optional": True}})
        pod = {
            "config_map": "shared",
            "serviceAccountName": "robot",
            "volumes": [
                {"name": "one", "secret": {"secretName": "mounted"}},
                {"name": "two", "projected": {"sources": projected}},
            ],
        }
        account = {"secrets": [{"name": "token"}], "imagePullSecrets": [{"name": "pull"}]}
        rig.parent.apply(
            namespace("team", {"pod-security.kubernetes.io/enforce": "privileged"}),
            *(config_map(name, "team", key="1") for name in ("shared", "unused", "kube-root-ca.crt")),
            *(secret(name, "team") for name in ("mounted", "projected", "pull", "unused")),
            secret("token", "team", type="kubernetes.io/service-account-token"),
            obj("ServiceAccount", "robot", namespace="team", **account),
            service("web", "web", "team"),
            service("other", "other", "team"),
            deployment("web", 1, namespace="team", annotations=ONLY_A, **pod),
            deployment("api", 1, namespace="team", annotations=ONLY_A, config_map="shared"),
        )
        rig.serve()
        await rig.until(lambda: rig.spread() == {"a": 2})
        a = rig.cells["a"]
        of_api = {"Namespace team", "Deployment team/api", "ConfigMap team/shared"}
        of_web = {"Deployment team/web", "Secret team/projected", "Secret team/pull", "Service team/web"}
        assert copies(a) == {*of_api, *of_web, "Secret team/mounted", "ServiceAccount team/robot"}
        assert not writes_to(rig, "b")
        assert not a.get(SERVICE_ACCOUNTS, "team/robot").secrets
        assert "pod-security.kubernetes.io/enforce" not in a.get(NAMESPACES, "team").metadata.labels
        assert "never copied" in warnings(rig, "Unsupported")[0]

        rig.parent.apply(config_map("shared", "team", key="2"))
        await rig.until(lambda: a.get(CONFIG_MAPS, "team/shared").data == {"key": "2"})
        rig.parent.delete(DEPLOYMENTS, "team/web")
        await rig.until(lambda: copies(a) == of_api)
        rig.parent.delete(DEPLOYMENTS, "team/api")
        await rig.until(lambda: not copies(a))


@on_asyncio
async def test_a_namespace_stays_while_it_holds_something_of_anothers():
    async with Rig(a=1) as rig:
        rig.serve()
        rig.parent.apply(namespace("team"), deployment("web", 1, namespace="team"))
        await rig.until(rig.running)
        a = rig.cells["a"]
        a.apply(secret("theirs", "team"))
        rig.parent.delete(DEPLOYMENTS, "team/web")
        await rig.advance(120)
        assert copies(a) == {"Namespace team"} and a.get(SECRETS, "team/theirs")
        a.delete(SECRETS, "team/theirs")
        await rig.until(lambda: not copies(a), timeout_s=301)


@pytest.mark.parametrize("theirs", [config_map("settings", key="theirs"), deployment("web", 0)])
@on_asyncio
async def test_anothers_object_of_the_same_name_is_a_conflict_until_it_goes(theirs):
    async with Rig(a=1) as rig:
        a, kind = rig.cells["a"], CONFIG_MAPS if theirs["kind"] == "ConfigMap" else DEPLOYMENTS
        key = f"default/{theirs['metadata']['name']}"
        a.apply(theirs)
        await rig.advance(1)
        before = a.objects[kind][key]
        rig.serve()
        rig.parent.apply(config_map("settings", key="ours"), deployment("web", 1, config_map="settings"))
        await rig.advance(90)
        assert a.objects[kind][key] == before and not rig.running()
        assert "this parent did not make it" in warnings(rig, "Conflict")[0]
        conditions = rig.parent.get(DEPLOYMENTS, "default/web").status.conditions
        assert any("this parent did not make it" in condition.message for condition in conditions)

        a.delete(kind, key)
        await rig.until(rig.running)


@pytest.mark.parametrize(
    ("space", "cause"), [("theirs", "is not offered"), ("kube-system", "system namespace")]
)
@on_asyncio
async def test_nothing_goes_into_a_namespace_that_is_not_ours_or_offered(space, cause):
    async with Rig(a=1) as rig:
        a = rig.cells["a"]
        a.apply(namespace("theirs"), namespace("kube-system", {names.OFFERED: "true"}))
        rig.serve()
        rig.parent.apply(namespace("theirs"), config_map("settings", space))
        rig.parent.apply(deployment("web", 1, namespace=space, config_map="settings"))
        await rig.advance(10)
        assert not writes_to(rig, "a")
        assert cause in str(rig.parent.get(DEPLOYMENTS, f"{space}/web").status)
        if space == "theirs":
            a.apply(namespace("theirs", {names.OFFERED: "true"}))
            await rig.until(rig.running)


@on_asyncio
async def test_a_cells_refusal_reaches_the_user():
    async with Rig(a=1) as rig:
        rig.cells["a"].admission.append(lambda write: write.kind is SECRETS and "no secrets here")
        rig.serve()
        rig.parent.apply(secret("pull"), deployment("web", 1, imagePullSecrets=[{"name": "pull"}]))
        await rig.advance(10)
        assert warnings(rig, "Refused") == ["In cell a: it refused Secret pull: no secrets here"]
        assert not copies(rig.cells["a"])


@on_asyncio
async def test_what_was_deleted_while_a_cell_and_the_parent_were_away_is_swept():
    async with Rig(a=1) as rig:
        a, process = rig.cells["a"], rig.serve()
        rig.parent.apply(secret("pull"), deployment("web", 1, imagePullSecrets=[{"name": "pull"}]))
        rig.parent.apply(deployment("api", 1))
        await rig.until(lambda: len(rig.running()) == 2)
        stranger = {names.PARENT: "another-parent", names.SOURCE_UID: "1"}
        a.apply(obj("ConfigMap", "theirs", namespace="default", labels=stranger))
        a.link.cut()
        process.kill()
        rig.parent.delete(DEPLOYMENTS, "default/web")
        assert not rig.parent.get(DEPLOYMENTS, "default/web")
        rig.serve()
        await rig.advance(30)
        a.link.heal()
        await rig.until(lambda: copies(a) == {"Deployment default/api"})
        assert a.get(CONFIG_MAPS, "default/theirs")


@on_asyncio
async def test_unchanged_objects_cost_no_write_and_edited_ones_are_repaired():
    def mutate(write):
        if write.kind is DEPLOYMENTS and write.new and write.actor.startswith("parent"):
            write.new.spec.template.spec.containers[0].image = "mirror.example/app:1"
            write.new.metadata.labels["added"] = "by-admission"
            if not write.new.metadata.managedFields:
                write.new.metadata.managedFields.add(manager="meganode")

    async with Rig(a=1) as rig:
        a, process = rig.cells["a"], rig.serve()
        a.admission.append(mutate)
        rig.parent.apply(config_map("settings", key="1"), service("web", "web"))
        rig.parent.apply(deployment("web", 1, config_map="settings"))
        await rig.until(rig.running)
        await rig.advance(30)
        process.kill()
        rig.serve()
        await rig.advance(60)
        assert [each[2] for each in writes_to(rig, "a")] == ["create"] * 3

        a.apply(config_map("settings", key="1", more="edited"))
        a.delete(SERVICES, "default/web")
        await rig.until(lambda: a.get(CONFIG_MAPS, "default/settings").data == {"key": "1"})
        await rig.until(lambda: a.get(SERVICES, "default/web"))


@on_asyncio
async def test_the_old_pods_keep_their_dependents_until_a_rollout_ends():
    async with Rig(a=1) as rig:
        a = rig.cells["a"]
        rig.serve()
        rig.parent.apply(config_map("v1"), config_map("v2"), deployment("web", 2, config_map="v1"))
        await rig.until(lambda: len(rig.running()) == 2)
        rig.parent.apply(deployment("web", 2, config_map="v2", image=BAD_IMAGE))
        await rig.advance(60)
        assert set(a.all(CONFIG_MAPS)) == {"default/v1", "default/v2"}
        rig.parent.apply(deployment("web", 2, config_map="v2"))
        await rig.until(lambda: set(a.all(CONFIG_MAPS)) == {"default/v2"})


@on_asyncio
async def test_a_copy_from_above_is_handled_as_any_users_object():
    async with Rig(a=1) as rig:
        above = {names.PARENT: "above", names.SOURCE_UID: "1"}
        marks = {names.WORKLOAD: "Deployment/web", names.HASH: "0", names.KEYS: ";", names.EARLIER_NEEDS: ""}
        web = deployment("web", 1, config_map="settings", annotations=marks)
        web["metadata"]["labels"] = above
        rig.serve()
        rig.parent.apply(web, obj("ConfigMap", "settings", namespace="default", labels=above))
        await rig.until(rig.running)
        for kind, key in ((DEPLOYMENTS, "default/web"), (CONFIG_MAPS, "default/settings")):
            expected = {names.PARENT: IDENTITY, names.SOURCE_UID: rig.parent.get(kind, key).metadata.uid}
            assert rig.cells["a"].get(kind, key).metadata.labels == expected


@on_asyncio
async def test_an_unsupported_kind_gets_a_warning_and_a_revision_does_not():
    async with Rig(a=1) as rig:
        rig.serve()
        rig.parent.apply(
            deployment("web", 1), obj("StatefulSet", "db", api_version="apps/v1", namespace="default")
        )
        await rig.until(rig.running)
        [note] = warnings(rig, "Unsupported")
        assert note.startswith("StatefulSet is not supported")

        volume = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
        rig.parent.apply(deployment("claims", 1, volumes=[volume]))
        await rig.advance(10)
        assert any("PersistentVolumeClaim data" in note for note in warnings(rig, "Unsupported"))
        assert copies(rig.cells["a"]) == {"Deployment default/web"}


def test_a_services_copy_keeps_only_the_node_ports_that_a_user_chose():
    managed = rb'{"f:spec":{"f:ports":{".":{},"k:{\"port\":80,\"protocol\":\"TCP\"}":{"f:nodePort":{}}}}}'
    ports = [{"port": port, "protocol": "TCP", "nodePort": 30000 + port} for port in (80, 443)]
    spec = {"ports": ports, "clusterIP": "fd00::1", "clusterIPs": ["fd00::1"], "ipFamilies": ["IPv6"]}
    source = pb.Service(metadata={"managedFields": [{"fieldsV1": {"Raw": managed}}]}, spec=spec)
    del ports[1]["nodePort"]
    assert dependent_copy(SERVICES, source, IDENTITY).message.spec == pb.ServiceSpec(ports=ports)
    source.spec.clusterIP = "None"
    assert dependent_copy(SERVICES, source, IDENTITY).message.spec.clusterIP == "None"
