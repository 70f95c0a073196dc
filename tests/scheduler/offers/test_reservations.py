import asyncio

import pytest
from prometheus_client import CollectorRegistry

from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.rpc.status import Code, RpcError
from meganode.scheduler.offers import ledger
from meganode.scheduler.offers.calls import Offer, State, Template
from meganode.scheduler.offline.objects import LIMIT_RANGES
from meganode.scheduler.partitions import copies
from tests.scheduler.dynamic_resources.rig import device_class, gpu_node
from tests.support.scheduler.offers_rig import OffersRig, taker, template
from tests.support.scheduler.scheduler_rig import on_asyncio
from tests.support.scheduler.scheduling import GPU, claim, member, node, obj, pod, pod_group, using, volume

both = pytest.mark.parametrize("shards", [0, 2])
ONE_CPU = template(cpu=1)


def rig_with(nodes=4, cpu=2):
    rig = OffersRig()
    rig.add(*(node(f"n{n}", cpu=cpu) for n in range(nodes)))
    return rig


@both
@on_asyncio
async def test_room_is_held_against_any_pod_through_a_relist_until_it_lapses(shards, monkeypatch):
    monkeypatch.setattr(copies, "STEP_PODS_MAX", 3)
    rig = rig_with()
    async with rig.offering(shards):
        assert (await rig.call("reserve", "a", ONE_CPU, 8, 3)).state is State.HELD
        rig.relist(kinds.PODS)
        rig.add(
            pod("critical", cpu=1, priority=2_000_001_000), taker("stranger", "a", cpu=1, namespace="other")
        )
        await rig.refused("critical", "4 Insufficient cpu")
        assert (await rig.call("renew", "a", 6)).remaining_s == pytest.approx(6, abs=0.1)
        await rig.time.advance(4)
        assert not rig.bound
        assert not rig.count("delete")
        await rig.placed("critical", "stranger")
        lapsed = await rig.call("reserve", "a", ONE_CPU, 8, 3)
        assert (lapsed.state, lapsed.message) == (State.ENDED, "it has lapsed")
        assert await rig.offered(cpu=1) == 6


@on_asyncio
async def test_calls_may_be_repeated_overlap_or_come_late():
    rig = rig_with()
    async with rig.offering():
        calls = [rig.offers.reserve(id, ONE_CPU, 5, 60) for id in ("a", "a", "rival")]
        states = [one.state for one in await asyncio.gather(*calls)]
        assert states == [State.HELD, State.HELD, State.REFUSED]
        for _ in range(2):
            assert (await rig.call("commit", "a", 1)).state is State.COMMITTED
        [standing] = await rig.call("reservations")
        assert (standing.id, standing.held, round(standing.remaining_s)) == ("a", 5, 60)
        with pytest.raises(RpcError, match="another template or number"):
            await rig.call("reserve", "a", ONE_CPU, 4, 60)

        registry = CollectorRegistry()
        registry.register(rig.offers)
        assert registry.get_sample_value("meganode_reserved_pods", {"state": "committed"}) == 5
        assert registry.get_sample_value("meganode_reservations_ended_total", {"cause": "refused"}) == 1

        for id in ("a", "a", "never"):
            await rig.call("release", id)
        for id in ("a", "never", "rival"):
            assert not (await rig.call("reserve", id, ONE_CPU, 5, 60)).stands
        overtaken, _ = await asyncio.gather(rig.offers.reserve("b", ONE_CPU, 5, 60), rig.offers.release("b"))
        assert overtaken.state is State.ENDED
        assert (await rig.call("reservations"), await rig.offered(cpu=1)) == ([], 8)


@both
@on_asyncio
async def test_a_pod_takes_room_once_even_if_it_does_not_fit_there(shards):
    rig = rig_with(cpu=1)
    async with rig.offering(shards):
        await rig.call("reserve", "a", ONE_CPU, 4, 60)
        rig.add(taker("large", "a", cpu=2))
        await rig.refused("large")
        await rig.time.advance(1)
        assert (await rig.call("renew", "a", 0)).held == 3
        rig.add(pod("own", cpu=1))
        await rig.placed("own")
        rig.add(*(taker(f"p{n}", "a", cpu=1) for n in range(3)))
        await rig.placed("p0", "p1", "p2")
        rig.add(taker("extra", "a", cpu=1))
        await rig.refused("extra")
        assert len(set(rig.bound.values())) == 4


@both
@on_asyncio
async def test_pods_that_are_also_a_gang_get_their_room_together(shards):
    rig = rig_with(cpu=1)
    async with rig.offering(shards):
        await rig.call("reserve", "a", ONE_CPU, 4, 60)
        members = [
            taker(f"p{n}", "a", cpu=1, labels={"scheduling.x-k8s.io/pod-group": "g"}) for n in range(4)
        ]
        rig.add(pod_group("g", 4), *members[:3], pod("own", cpu=1))
        await rig.refused("own")
        rig.add(members[3])
        await rig.placed("p0", "p1", "p2", "p3")


@both
@on_asyncio
async def test_devices_are_counted_held_and_handed_over(shards):
    rig = OffersRig(minor=36)
    rig.add(*gpu_node("a", 2), *gpu_node("b", 3), device_class(extendedResourceName=GPU))
    async with rig.offering(shards):
        assert [await rig.offered(gpus=gpus) for gpus in (1, 2, 1)] == [5, 2, 5]
        await rig.call("reserve", "a", template(gpus=1), 5, 60)
        rig.add(pod("own", gpus=1))
        await rig.refused("own")
        assert not rig.objects[kinds.RESOURCE_CLAIMS]
        rig.add(*(taker(f"p{n}", "a", gpus=1) for n in range(4)))
        await rig.placed("p0", "p1", "p2", "p3")
        assert "own" not in rig.bound
        await rig.call("release", "a")
        await rig.placed("own")
        assert len(rig.objects[kinds.RESOURCE_CLAIMS]) == 5


@on_asyncio
async def test_a_volume_limits_an_offer_also_when_the_trial_runs_out_of_time(monkeypatch):
    rig = rig_with()
    rig.add(
        volume("disk", on="n1", mode="ReadWriteMany"), claim("data", mode="ReadWriteMany", volumeName="disk")
    )
    async with rig.offering():
        assert await rig.offered(cpu=1, volumes=using("data")) == 2
        assert "not found" in (await rig.call("offer", template(volumes=using("missing")), 1)).message
        monkeypatch.setattr(ledger, "TRIAL_S", -1)
        assert await rig.offered(cpu=1, volumes=using("data")) == 2


@both
@on_asyncio
async def test_a_waiting_gang_and_a_reservation_leave_each_other_their_room(shards):
    rig = rig_with(cpu=1)
    rig.add(pod("running", cpu=1, nodeName="n0", activeDeadlineSeconds=600))
    async with rig.offering(shards):
        await rig.call("reserve", "a", ONE_CPU, 1, 60)
        rig.add(pod_group("g", 3), *(member("g", n, cpu=1) for n in range(3)))
        await rig.refused("g-0")
        await rig.time.advance(2)
        assert await rig.offered(cpu=1) == 0
        rig.add(taker("p", "a", cpu=1))
        await rig.placed("p")
        rig.delete_pods("running")
        await rig.placed("g-0", "g-1", "g-2")


@on_asyncio
async def test_room_that_a_nominee_waits_for_is_not_offered():
    rig = rig_with(nodes=1, cpu=4)
    rig.add(pod("victim", cpu=2, nodeName="n0"), pod("nominee", cpu=3, priority=10))
    async with rig.offering():
        await rig.until(lambda: rig.terminating)
        assert await rig.offered(cpu=1) == 0
        assert await rig.offered(cpu=1, priority=20) == 2


@on_asyncio
async def test_a_template_gets_the_defaults_of_the_cell():
    def bare(**spec):
        spec.setdefault("containers", [pb.Container(name="main", image="app")])
        return Template.of("default", pb.PodTemplateSpec(spec=pb.PodSpec(**spec)))

    rig, cpu = rig_with(nodes=1, cpu=12), lambda text: {"cpu": pb.Quantity(string=text)}
    limits = pb.LimitRangeSpec(limits=[pb.LimitRangeItem(type="Container", defaultRequest=cpu("2"))])
    limit_range = pb.LimitRange(metadata=pb.ObjectMeta(namespace="default", name="r"), spec=limits)
    rig.put(LIMIT_RANGES, limit_range.SerializeToString(), "default/r")
    rig.add(
        obj(
            "RuntimeClass",
            "vm",
            api_version="node.k8s.io/v1",
            handler="vm",
            overhead={"podFixed": {"cpu": "1"}},
        )
    )
    limited = pb.Container(name="main", image="app", resources=pb.ResourceRequirements(limits=cpu("6")))
    async with rig.offering():
        for one, count in [(bare(), 6), (bare(containers=[limited]), 2), (bare(runtimeClassName="vm"), 4)]:
            assert (await rig.call("offer", one, 100)).count == count
        missing = Offer(0, "the pod would be refused: no PriorityClass with name high was found")
        assert await rig.call("offer", bare(priorityClassName="high"), 1) == missing
        assert "another scheduler" in (await rig.call("reserve", "a", bare(schedulerName="x"), 1, 5)).message


@on_asyncio
async def test_bad_calls_are_refused_with_the_cause(monkeypatch):
    monkeypatch.setattr(ledger, "RESERVATIONS_MAX", 1)
    rig = rig_with()
    async with rig.offering():
        for arguments, cause in [
            (("a b", ONE_CPU, 1, 5), "ID"),
            (("a", ONE_CPU, 0, 5), "from 1 to 1,000,000"),
            (("a", ONE_CPU, 1, float("nan")), "0 to 600 s"),
            (("a", Template("default", b"\xff"), 1, 5), "bad pod template"),
            (("a", Template("default", b""), 1, 5), "spec.containers"),
            (("a", Template("a/b", ONE_CPU.value), 1, 5), "namespace"),
        ]:
            with pytest.raises(RpcError, match=cause) as raised:
                await rig.call("reserve", *arguments)
            assert raised.value.code is Code.INVALID_ARGUMENT
        await rig.call("reserve", "a", ONE_CPU, 1, 5)
        with pytest.raises(RpcError, match="reservations already"):
            await rig.call("reserve", "b", ONE_CPU, 1, 5)


@on_asyncio
async def test_a_shard_that_missed_a_release_frees_the_room_and_a_new_epoch_loses_all():
    rig = rig_with(nodes=8, cpu=1)
    async with rig.offering(2):
        await rig.call("reserve", "a", ONE_CPU, 8, 60)
        [follower] = rig.followers
        follower.cut_off()
        await rig.call("release", "a")
        partial = await rig.call("offer", ONE_CPU, 8)
        assert 0 < partial.count < 8
        assert "did not answer" in partial.message
        follower.reconnect()
        await rig.divided()
        assert (await rig.call("reserve", "b", ONE_CPU, 8, 60)).stands
        with pytest.raises(RpcError, match="not the leader"):
            await follower.offers.reservations()

        await rig.stop_shard(follower)
        await rig.divided()
        assert (await rig.call("commit", "b", 60)).state is State.UNKNOWN
        assert await rig.offered(cpu=1) == 8


@on_asyncio
async def test_placeholders_come_back_if_a_shard_misses_the_commit_of_their_pods():
    rig = rig_with(nodes=8, cpu=1)
    async with rig.offering(2):
        await rig.call("reserve", "a", ONE_CPU, 8, 60)
        [follower] = rig.followers
        partition = follower.replica._shard.partition
        take = partition._take

        def take_and_go_silent(request):
            partition._take = take
            follower.cut_off()
            return take(request)

        partition._take = take_and_go_silent
        names = [rig.named(f"p{n}-", rig.leader, "default") for n in range(8)]
        rig.add(pod(own := rig.named("own", follower, "default"), cpu=1))
        await rig.refused(own)
        rig.add(*(taker(name, "a", cpu=1) for name in names))
        await rig.until(lambda: rig.leader.counts.absent)
        follower.reconnect()
        assert len(set(await rig.placed(*names))) == 8
        assert own not in rig.bound
