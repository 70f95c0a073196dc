"""The rig keeps the stock behaviours on which the other tests of cells rely."""

import asyncio

import pytest

from meganode.cells.profiles import Profile, State
from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from tests.support.cells.api_server import DEPLOYMENTS
from tests.support.cells.rig import Rig
from tests.support.cells.stand_ins import BAD_IMAGE
from tests.support.cells.workloads import deployment
from tests.support.loops import on_asyncio


@on_asyncio
async def test_a_deployment_rolls_stalls_on_a_bad_image_and_takes_its_pods_with_it():
    async with Rig(a=4) as rig:
        cell = rig.cells["a"]
        cell.apply(deployment("web", 8))
        await rig.until(lambda: cell.get(DEPLOYMENTS, "default/web").status.availableReplicas == 8)

        cell.apply(deployment("web", 8, image=BAD_IMAGE))
        await rig.advance(610)
        status = cell.get(DEPLOYMENTS, "default/web").status
        assert (status.observedGeneration, status.replicas, status.availableReplicas) == (2, 10, 6)
        assert status.conditions[-1].reason == "ProgressDeadlineExceeded"

        cell.apply(deployment("web", 8, image="example.com/app:2"))
        await rig.advance(60)
        assert [pod.spec.containers[0].image for pod in cell.running().values()] == ["example.com/app:2"] * 8

        cell.delete(DEPLOYMENTS, "default/web")
        await rig.until(lambda: not cell.pods())
        assert len(cell.all(kinds.PODS)) == 8
        await rig.until(lambda: not cell.all(kinds.PODS))


@pytest.mark.parametrize(
    ("fault", "outcome", "lands"),
    [("freeze", None, True), ("cut", Outcome.UNAVAILABLE, False), ("lose_replies", Outcome.UNKNOWN, True)],
)
@on_asyncio
async def test_a_write_over_a_spoiled_link(fault, outcome, lands):
    async with Rig() as rig:
        outcomes, process = [], rig.process("writer")

        async def write():
            value = pb.ConfigMap(metadata={"namespace": "default", "name": "x"}).SerializeToString()
            try:
                await rig.parent.connect(process).create(kinds.CONFIG_MAPS, "default/x", value)
            except ClusterError as error:
                outcomes.append(error.outcome)
            await asyncio.Event().wait()

        getattr(rig.parent.link, fault)()
        process.start(write())
        await rig.advance(1)
        process.kill()
        rig.parent.link.heal()
        await rig.advance()
        assert outcomes == ([outcome] if outcome else [])
        assert bool(rig.parent.all(kinds.CONFIG_MAPS)) == lands


@on_asyncio
async def test_a_standby_takes_over_from_a_paused_parent_which_exits_when_it_wakes():
    async with Rig(a=1, b=1) as rig:

        def states():
            stored = rig.parent.objects[kinds.CLUSTER_PROFILES].values()
            return [Profile.decode(one.value).state for one in stored]

        first = rig.serve()
        await rig.until(lambda: states() == [State.READY, State.READY])
        second = rig.serve()
        first.pause()
        rig.cells["b"].link.freeze()
        await rig.until(lambda: states() == [State.READY, State.LOST])
        first.resume()
        await rig.until(lambda: not first.alive)
        assert second.alive
