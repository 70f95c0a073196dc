"""The decisions that need no cluster."""

import random
from ipaddress import ip_network
from itertools import combinations

import pytest

from meganode.cells.jobs import indexes, order, placement, pods, spec, torchrun
from meganode.cells.jobs.attempt import Gang, Share
from meganode.cells.jobs.pod_states import PodInformer
from meganode.kube.client.cluster import Changes
from meganode.kube.codec.convert import from_json
from meganode.kube.types import objects_pb2 as pb
from tests.support.cells.workloads import gang


def job_of(size=4, **options):
    return from_json(pb.Job, gang("train", size, **options))


@pytest.mark.parametrize("seed", range(3))
def test_the_choice_of_cells_is_as_good_as_trying_every_set(seed):
    rng = random.Random(seed)
    for _ in range(60):
        room = {name: rng.randrange(10) for name in "abcdef"}
        clashes = {frozenset(pair) for pair in combinations(room, 2) if rng.random() < 0.25}
        size = rng.randrange(1, 35)

        def clash(*pair, clashes=clashes):
            return frozenset(pair) in clashes

        def merit(cells, size=size, room=room):
            held = sum(room[cell] for cell in cells)
            return (size, -len(cells)) if held >= size else (held, 0)

        sets = [cells for count in range(7) for cells in combinations(room, count)]
        allowed = [cells for cells in sets if not any(clash(*pair) for pair in combinations(cells, 2))]
        chosen = placement.choose(size, room, clash)
        assert tuple(sorted(chosen)) in allowed
        assert merit(chosen) == max(map(merit, allowed))


@pytest.mark.parametrize(
    ("left", "right", "overlap"),
    [
        ("fd00:1::/48", "fd00:2::/48", False),
        ("fd00::/16", "fd00:2::/48", True),
        ("10.0.0.0/8 fd00:1::/48", "10.0.0.0/8 fd00:2::/48", False),
        ("10.0.0.0/8 fd00:1::/48", "10.1.0.0/16", True),
        ("", "fd00:2::/48", False),
    ],
)
def test_overlapping_ranges(left, right, overlap):
    assert (
        placement.overlap(*([ip_network(one) for one in side.split()] for side in (left, right))) == overlap
    )


def test_a_waiting_job_spares_only_what_it_will_not_need():
    cpu = {"cpu": 1000}
    running = order.Tenant(order.Rank(0, 1, "a"), 1, cpu, (Share("x", 0, 60),))
    claim = order.claim_of(order.Rank(0, 2, "b"), 2, 70, cpu, {"x": 40}, [running])
    assert claim.allows(cpu, [Share("x", 0, 30)])
    assert not claim.allows({"cpu": 2000}, [Share("x", 0, 16)])
    assert claim.allows(cpu, [Share("y", 0, 1000)])

    passed = order.Tenant(order.Rank(0, 3, "c"), 3, cpu, (Share("x", 0, 20),))
    claim = order.claim_of(order.Rank(0, 2, "b"), 2, 70, cpu, {"x": 20}, [running, passed])
    assert not claim.allows(cpu, [Share("x", 0, 15)])
    assert order.claim_of(order.Rank(0, 2, "b"), 2, 101, cpu, {"x": 20}, [running, passed]) is None


def test_indexes_are_written_as_the_stock_controller_does_and_stay_short():
    assert indexes.text([range(1), range(2, 4), range(5, 7), range(7, 9)]) == "0,2,3,5-8"
    assert indexes.parse("0,5-8", offset=10) == [range(10, 11), range(15, 19)]
    assert len(indexes.text(range(n, n + 3) for n in range(0, 100_000, 4))) < 14_000


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"spec": {"podFailurePolicy": {"rules": []}}}, "spec.podFailurePolicy"),
        ({"spec": {"backoffLimitPerIndex": 0}}, "spec.backoffLimitPerIndex"),
        ({"size": 100_001}, "at most 100,000"),
        ({"nodeName": "n"}, "spec.template.spec.nodeName"),
        ({"schedulingGates": [{"name": "x"}]}, "spec.template.spec.schedulingGates"),
    ],
)
def test_what_a_gang_cannot_honour_is_named(options, named):
    assert named in spec.unsupported(job_of(**options))
    assert not spec.unsupported(job_of(nodeName=""))


def made(job, index, address="fd00::1", source_keys=None, size=4):
    told = Gang("train", size, "id-1", 20001, address=address)
    common = pods.pod_of(job, told, Share("a", 0, size), "parent-1", source_keys or {})
    return pods.PodMaker(common, job.spec.template, told).make(index)


def variables(value):
    found = pb.Pod.FromString(value).spec.containers[0].env
    assert len({one.name for one in found}) == len(found)
    return {one.name: one.value or one.valueFrom.fieldRef.fieldPath for one in found}


def test_a_pod_is_told_its_index_and_the_rendezvous():
    _, value = made(job_of(), 3)
    assert variables(value) == {
        "JOB_COMPLETION_INDEX": "3",
        "PET_NNODES": "4",
        "PET_NODE_RANK": "3",
        "PET_MASTER_ADDR": "fd00::1",
        "PET_MASTER_PORT": "20001",
        "PET_RDZV_ENDPOINT": "[fd00::1]:20001",
        "PET_RDZV_ID": "id-1",
        "PET_LOCAL_ADDR": "train-3",
    }
    pod = pb.Pod.FromString(value)
    assert pod.metadata.labels[pods.INDEX] == pod.metadata.annotations[pods.INDEX] == "3"
    assert (pod.spec.hostname, list(pod.spec.hostAliases[0].hostnames)) == ("train-3", ["train-0"])
    assert variables(made(job_of(), 0, address="")[1])["PET_MASTER_ADDR"] == "status.podIP"
    assert torchrun.port_of("uid", 1) != torchrun.port_of("uid", 2)


def test_the_users_own_settings_win():
    job = job_of(config_map="settings")
    container = job.spec.template.spec.containers[0]
    container.env.add(name="PET_NNODES", value="2:4")
    container.env.add(name="EMPTY")
    container.args.append("torchrun --master-port=1234 train.py")
    found = variables(made(job, 1, source_keys={("ConfigMap", "settings"): ["PET_RDZV_ID"]})[1])
    assert (found["PET_NNODES"], found["EMPTY"]) == ("2:4", "")
    assert not found.keys() & {"PET_RDZV_ID", "PET_RDZV_ENDPOINT"}


def test_the_watch_keeps_a_byte_for_each_pod_and_ignores_those_of_others():
    key, value = made(job_of(), 99_999, size=100_000)
    informer, stranger = PodInformer("parent-1", lambda _: None), PodInformer("parent", lambda _: None)
    for one in (informer, stranger):
        one.changed(Changes([key, "default/other"], [1, 2], [value, value]))
    [share] = informer.shares.values()
    assert (len(share.states), list(informer.known_keys()), stranger.shares) == (100_000, [key], {})
