"""A parent as a cell of another."""

import asyncio

import pytest

from meganode.cells import names, profiles
from meganode.kube.types import kinds
from meganode.rpc.status import RpcError
from meganode.scheduler.offers.calls import State
from tests.support.cells.offers_connection import OffersConnection
from tests.support.cells.rig import Rig
from tests.support.cells.workloads import gang, namespace
from tests.support.scheduler.offers_rig import template
from tests.support.scheduler.scheduler_rig import on_asyncio
from tests.support.scheduler.scheduling import obj

ONE_CPU = template(cpu=1)
INDEX = "batch.kubernetes.io/job-completion-index"


async def call(rig, method, *arguments):
    task = asyncio.create_task(getattr(rig.offers, method)(*arguments))
    await rig.until(task.done)
    return task.result()


async def held(rig):
    return {
        name: pods
        for name, cell in rig.cells.items()
        if (pods := sum(one.held for one in await cell.offers.reservations()))
    }


@on_asyncio
async def test_a_reservation_is_divided_among_the_fewest_cells_and_outlives_the_leader():
    async with Rig(a=1, b=2, c=3) as rig:
        leader = rig.serve()
        await rig.advance(1)
        offer = await call(rig, "offer", ONE_CPU, 100)
        assert offer.count == 24
        assert offer.message.startswith("cell a: 0/1 nodes are available: 1 Insufficient cpu.; cell b: ")
        assert "only 24 of 25 pods fit" in (await call(rig, "reserve", "large", ONE_CPU, 25, 60)).message

        twice = await asyncio.gather(*(rig.offers.reserve("job", ONE_CPU, 15, 60) for _ in range(2)))
        assert [(one.state, one.count) for one in twice] == [(State.HELD, 15)] * 2
        assert await held(rig) == {"b": 3, "c": 12}

        leader.kill()
        rig.serve()
        with pytest.raises(RpcError, match="not the leader"):
            await call(rig, "renew", "job", 60)
        await rig.advance(25)
        assert (await call(rig, "commit", "job", 60)).count == 15
        assert (await call(rig, "reserve", "job", ONE_CPU, 15, 60)).state is State.COMMITTED
        assert [(one.id, one.held) for one in await call(rig, "reservations")] == [("job", 15)]

        rig.cells["b"].restart_scheduler()
        await rig.advance(1)
        assert (await call(rig, "renew", "job", 60)).count == 12
        await call(rig, "release", "job")
        assert (await call(rig, "reserve", "job", ONE_CPU, 15, 60)).state is State.ENDED
        assert not await held(rig)


@on_asyncio
async def test_a_cell_that_freezes_leaves_nothing_held_and_then_delays_no_call():
    async with Rig(a=1, b=2) as rig:
        rig.serve()
        await rig.advance(1)
        frozen = rig.cells["b"]
        rig.cells["a"].offer_observers.append(lambda method, _: method == "reserve" and frozen.link.freeze())
        refused = await call(rig, "reserve", "job", ONE_CPU, 12, 600)
        assert (refused.state, refused.message) == (
            State.REFUSED,
            "cell b: its scheduler did not answer in 8 s",
        )
        began = rig.clock.now
        assert (await call(rig, "offer", ONE_CPU, 12)).count == 4
        assert rig.clock.now - began < 1
        frozen.link.heal()
        await rig.advance(1)
        assert not await held(rig)


def as_cell(below, name, top):
    """Makes one rig's parent a cell of another's."""
    cell = top.cells[name] = below.parent
    cell.scheduler, cell.offers = below.serve(identity=name), below.offers
    cell.calls, cell.offer_observers = set(), []
    cell.connect_offers = lambda process: OffersConnection(cell, process)
    cell.apply(namespace("default", {names.OFFERED: "true"}))
    top.parent.apply(profiles.new_profile(name, None), obj("Secret", name, namespace=names.NAMESPACE))


@on_asyncio
async def test_a_gang_goes_down_a_tree_with_global_indexes():
    top, below = Rig(near=1), Rig("middle", a=1, b=1)
    below.clock, below.processes, below._errors = top.clock, top.processes, top._errors
    async with top, below:
        as_cell(below, "middle", top)
        await top.advance(1)
        top.serve()
        top.parent.apply(gang("train", 11))

        def running():
            return [*top.cells["near"].running().values(), *below.running().values()]

        await top.until(lambda: len(running()) == 11)
        assert sorted(int(pod.metadata.annotations[INDEX]) for pod in running()) == list(range(11))
        await top.advance(60)
        assert len(running()) == 11
        assert not await held(below)

        # Only the top restarts it, and all of it.
        below.cells["b"].kubelets.finish(next(iter(below.cells["b"].running())), exit_code=1)
        before = {pod.metadata.name for pod in running()}
        await top.until(
            lambda: len(running()) == 11 and before.isdisjoint(p.metadata.name for p in running())
        )
        for cell in (top.cells["near"], *below.cells.values()):
            for key in cell.running():
                cell.kubelets.finish(key)
        await top.until(lambda: top.parent.get(kinds.JOBS, "default/train").status.completionTime.seconds)
        assert top.parent.get(kinds.JOBS, "default/train").status.failed == 1
