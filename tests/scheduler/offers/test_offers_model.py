"""Offers and reservations against the literal model, which places one pod after another."""

import random

import pytest

from meganode.scheduler.offers.calls import State
from tests.support.scheduler.offers_rig import OffersRig, taker, template
from tests.support.scheduler.scheduler_model import HOST, REQUIRED, Model
from tests.support.scheduler.scheduler_rig import on_asyncio
from tests.support.scheduler.scheduling import apart_from, node, pod

ZONE, RACK = "topology.kubernetes.io/zone", "example.com/rack"
TAINT = {"key": "special", "effect": "NoSchedule"}
SELECTOR = {"matchLabels": {"app": "job"}}


def spread(key, skew=1):
    rule = {"topologyKey": key, "maxSkew": skew, "whenUnsatisfiable": "DoNotSchedule"}
    return {"topologySpreadConstraints": [rule | {"labelSelector": SELECTOR}]}


def beside(app, key):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}
    return {"affinity": {"podAffinity": {REQUIRED: [term]}}}


PER_NODE = {
    "plain": {},
    "memory": {"memory": "3Gi"},
    "selector": {"nodeSelector": {ZONE: "z1"}},
    "toleration": {"tolerations": [{"key": "special", "operator": "Exists"}]},
    "port": {"ports": [{"containerPort": 80, "hostPort": 80}]},
    "one to a host": {"affinity": apart_from("job")},
}
RULES = PER_NODE | {
    "one to a rack": {"affinity": apart_from("job", RACK)},
    "away from others": {"affinity": apart_from("other", RACK)},
    "beside others": beside("other", RACK),
    "in one zone": beside("job", ZONE),
    "by zone": spread(ZONE),
    "by rack": spread(RACK, 2),
    "by host": spread(HOST, 2),
}


def cluster(rng):
    nodes = [
        node(
            f"n{n}",
            cpu=rng.randint(2, 4),
            memory=f"{rng.choice([4, 8])}Gi",
            labels={ZONE: f"z{n % 2}", RACK: f"r{n % 4}"},
            taints=[TAINT] * (n == 6 and rng.random() < 0.5),
        )
        for n in range(7)
    ]
    others = [
        pod(f"other-{n}", "500m", labels={"app": "other"}, nodeName=f"n{n}") for n in rng.sample(range(7), 2)
    ]
    return nodes + others


def filled(objects, options, first=None):
    """How many fit one after another, and why the next does not."""
    model, count = Model(objects), 0
    while (attempt := model.attempt(one := pod(f"job-{count}", **options))).top:
        model.bind(one, first if first and not count else attempt.top[0])
        count += 1
    return count, attempt.message


@pytest.mark.parametrize("shards", [0, 3])
@on_asyncio
async def test_what_is_offered_can_be_reserved_and_taken_and_no_more(shards):
    rig, objects = OffersRig(), cluster(random.Random(shards))
    rig.add(*objects)
    async with rig.offering(shards):
        for number, (rule, own) in enumerate(RULES.items()):
            options, id = {"cpu": 1, "labels": {"app": "job"}, **own}, f"job-{number}"
            count, message = filled(objects, options)
            if rule == "in one zone":
                count = max(filled(objects, options, first)[0] for first in ("n0", "n1"))
            offer = await rig.call("offer", template(**options), 100)
            assert offer.count == count > 0, rule
            assert offer.message == message if rule in PER_NODE or rule == "by host" else offer.message, rule
            assert (await rig.call("offer", template(**options), count)).message == "", rule

            refused = await rig.call("reserve", f"more-{id}", template(**options), count + 1, 60)
            assert refused.state is State.REFUSED, rule
            assert f"only {count} of {count + 1} pods fit" in refused.message, rule
            assert (await rig.call("reserve", id, template(**options), count, 60)).held == count, rule
            assert await rig.offered(**options) == 0, rule

            await rig.call("commit", id, 60)
            names = [f"job-{n}" for n in range(count)]
            rig.add(taker(names[0], id, **options))
            await rig.placed(names[0])
            assert (await rig.call("renew", id, 0)).held == count - 1, rule
            rig.add(*(taker(name, id, **options) for name in names[1:]))
            nodes = await rig.placed(*names)
            assert (await rig.call("renew", id, 0)).held == 0, rule
            assert can_be_placed_in_some_order(objects, options, nodes), rule
            await rig.call("release", id)
            rig.delete_pods(*names)
            await rig.time.advance(0.5)


def can_be_placed_in_some_order(objects, options, nodes):
    model, nodes = Model(objects), list(nodes)
    while nodes:
        one = pod(f"job-{len(nodes)}", **options)
        if not (allowed := [name for name in nodes if name in model.attempt(one).scores]):
            return False
        model.bind(one, allowed[0])
        nodes.remove(allowed[0])
    return True
