"""Both adapters keep the same promises, on a stock kube-apiserver and on the store beneath it."""

import json
from functools import partial

import pytest

from meganode.fleet.prerequisites import definition_of
from meganode.kube.client.cluster import ClusterError, Outcome, results_of
from meganode.kube.client.connect import open_cluster
from meganode.kube.codec.envelope import metadata_of, with_metadata
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import EVENTS, LEASES, PODS, Kind
from tests.support.kube.watchers import mirrored
from tests.support.loops import on_uvloop, until


@pytest.fixture(params=["api-server", "direct"])
def connect(request, api_server):
    if request.param == "direct":
        return partial(open_cluster, store=api_server.store_url)
    return partial(open_cluster, kubeconfig=api_server.kubeconfig)


def lease(namespace, name, holder="a"):
    metadata = {"name": name, "namespace": namespace}
    return pb.Lease(metadata=metadata, spec={"holderIdentity": holder}).SerializeToString()


def pod(name, namespace, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"containers": [{"name": "c", "image": "i"}], **spec},
    }


def outcomes(results):
    return {at: failure.outcome for at, failure in results.failures.items()}


@on_uvloop
async def test_writes_are_guarded_and_say_why_they_failed(connect, namespace):
    keys = [f"{namespace}/{name}" for name in "abc"]
    values = [lease(namespace, name) for name in "abc"]
    async with connect() as cluster:
        writer = cluster.writer()
        room = writer.room
        first = await results_of(partial(writer.create, LEASES, keys[:1], values[:1]))
        second = await results_of(partial(writer.create, LEASES, keys[:2], values[:2]))
        assert outcomes(second) == {0: Outcome.CONFLICT}
        assert second.versions[1] > first.versions[0] > second.versions[0] == 0

        read = await results_of(partial(writer.read, LEASES, keys))
        assert outcomes(read) == {2: Outcome.NOT_FOUND}
        assert len(metadata_of(read.values[0]).uid) == 36

        labelled = [with_metadata(read.values[at], pb.ObjectMeta(labels={"x": "y"})) for at in (0, 1)]
        updated = await results_of(
            partial(writer.update, LEASES, keys[:2], [first.versions[0]] * 2, labelled)
        )
        assert outcomes(updated) == {1: Outcome.CONFLICT}
        stored = await cluster.get(LEASES, keys[0])
        assert (stored.version, metadata_of(stored.value).labels) == (updated.versions[0], {"x": "y"})

        deleted = await results_of(partial(writer.delete, LEASES, keys, ["", "another", ""]))
        assert outcomes(deleted) == {1: Outcome.CONFLICT, 2: Outcome.NOT_FOUND}
        assert await cluster.get(LEASES, keys[0]) is None
        stale = await results_of(partial(writer.delete, LEASES, keys[1:2], [""], versions=first.versions))
        assert outcomes(stale) == {0: Outcome.CONFLICT}
        await cluster.delete(LEASES, keys[1], metadata_of(read.values[1]).uid, version=second.versions[1])
        assert await cluster.get(LEASES, keys[1]) is None
        assert (await results_of(partial(writer.create, LEASES, [], []))).versions == []
        assert writer.room == room


@on_uvloop
async def test_a_name_cannot_address_the_whole_collection(connect, namespace):
    async with connect() as cluster:
        await cluster.create(LEASES, f"{namespace}/a", lease(namespace, "a"))
        keys = [f"{namespace}/{name}" for name in ("", ".", "a?x=y", "a b")]
        results = await results_of(partial(cluster.writer().delete, LEASES, keys, [""] * 4))
        assert list(outcomes(results).values()) == [Outcome.NOT_FOUND] * 4
        assert await cluster.get(LEASES, f"{namespace}/a")


@on_uvloop
async def test_a_watch_lists_in_pages_and_then_follows(connect, namespace):
    names = [f"l{number:03}" for number in range(70)]
    keys = [f"{namespace}/{name}" for name in names]
    async with connect() as cluster:
        cluster.page_size = 30
        values = [lease(namespace, name) for name in names]
        created = await results_of(partial(cluster.writer().create, LEASES, keys, values))
        assert [len(page.keys) async for page in cluster.pages(LEASES, namespace=namespace)] == [30, 30, 10]
        async with mirrored(cluster, LEASES, namespace=namespace) as mirror:
            assert mirror.events == list(zip(keys, created.versions, [True] * 70, strict=True))
            version = await cluster.update(
                LEASES, keys[0], created.versions[0], lease(namespace, names[0], "b")
            )
            await cluster.delete(LEASES, keys[1])
            await until(lambda: len(mirror.events) == 72)
            assert mirror.events[70] == (keys[0], version, True)
            assert (mirror.events[71][0], mirror.events[71][2], mirror.lists) == (keys[1], False, 1)
            assert pb.Lease.FromString(mirror.objects[keys[0]]).spec.holderIdentity == "b"


@on_uvloop
async def test_binding_fails_after_a_change_a_replacement_a_node_or_a_gate(connect, kubectl, namespace):
    names = ["changed", "replaced", "taken", "gone", "plain"]
    kubectl.create(
        *(pod(name, namespace) for name in names), pod("gated", namespace, schedulingGates=[{"name": "g"}])
    )
    keys = [f"{namespace}/{name}" for name in [*names, "gated"]]
    async with connect() as cluster:
        writer = cluster.writer()
        seen = await results_of(partial(writer.read, PODS, keys))
        pods = [seen.values[at] for at in range(6)]
        await cluster.patch(
            PODS, keys[0], lambda _, value: with_metadata(value, pb.ObjectMeta(labels={"x": "y"}))
        )
        await cluster.delete(PODS, keys[1])
        await cluster.delete(PODS, keys[3])
        kubectl.create(pod("replaced", namespace))
        await results_of(partial(writer.bind, keys[2:3], seen.versions[2:3], pods[2:3], ["other"]))

        results = await results_of(partial(writer.bind, keys, seen.versions, pods, ["n"] * 6))
        assert outcomes(results) == dict.fromkeys((0, 1, 2, 5), Outcome.CONFLICT) | {3: Outcome.NOT_FOUND}

        after = [pb.Pod.FromString((await cluster.get(PODS, keys[at])).value) for at in (0, 1, 2, 4)]
        assert [each.spec.nodeName for each in after] == ["", "", "other", "n"]
        assert after[0].metadata.labels == {"x": "y"}

        await cluster.delete(PODS, keys[4])
        assert metadata_of((await cluster.get(PODS, keys[4])).value).deletionGracePeriodSeconds == 30
        await cluster.delete(PODS, keys[4], grace_s=0)
        assert await cluster.get(PODS, keys[4]) is None


@on_uvloop
async def test_an_event_is_served_as_it_was_written(connect, kubectl, namespace):
    event = pb.Event(
        metadata={"name": "e", "namespace": namespace},
        eventTime={"seconds": 1_700_000_000},
        reportingController="example.com/c",
        reportingInstance="i",
        action="Binding",
        reason="Scheduled",
        regarding={"kind": "Pod", "namespace": namespace, "name": "p"},
        note="a note",
        type="Normal",
    )
    async with connect() as cluster:
        await cluster.create(EVENTS, f"{namespace}/e", event.SerializeToString())
        assert pb.Event.FromString((await cluster.get(EVENTS, f"{namespace}/e")).value).note == "a note"
    served = kubectl.get("event", "e", "-n", namespace)
    fields = ("message", "reason", "action", "type", "reportingComponent", "reportingInstance")
    assert [served[name] for name in fields] == [
        "a note",
        "Scheduled",
        "Binding",
        "Normal",
        "example.com/c",
        "i",
    ]
    assert served["involvedObject"]["name"] == "p"


@on_uvloop
async def test_a_custom_kind_is_empty_until_it_is_installed(connect, kubectl, namespace):
    group = f"{namespace}.example"
    kind = Kind(f"{group}/v1", "Widget", "widgets", True, custom=True)
    widget = {"apiVersion": kind.api_version, "kind": "Widget", "metadata": {"name": "w"}, "size": 1}
    key = f"{namespace}/w"
    async with connect() as cluster:
        cluster.installation_poll_s = 0.1
        async with mirrored(cluster, kind) as mirror:
            kubectl.create(definition_of(kind))
            kubectl("wait", "--for=condition=Established", "crd", f"widgets.{group}")
            kubectl("create", "--raw", kind.collection_path(namespace), "-f", "-", stdin=json.dumps(widget))
            await until(lambda: key in mirror.objects)
            await cluster.patch(
                kind, key, lambda _, value: json.dumps(json.loads(value) | {"size": 2}).encode()
            )
            await until(lambda: json.loads(mirror.objects[key])["size"] == 2)
            kubectl("delete", "crd", f"widgets.{group}", "--wait=false")
            await until(lambda: not mirror.objects)


@on_uvloop
async def test_the_api_servers_refusal_is_passed_on(api_server, namespace):
    async with open_cluster(kubeconfig=api_server.kubeconfig) as cluster:
        with pytest.raises(ClusterError, match="Invalid value") as raised:
            await cluster.create(LEASES, f"{namespace}/No_Good", lease(namespace, "No_Good"))
    assert raised.value.outcome is Outcome.REFUSED
