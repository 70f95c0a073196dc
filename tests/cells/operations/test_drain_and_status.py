"""`cells drain`, `cordon`, `uncordon` and `status`, beside the real `cells serve`."""

from types import SimpleNamespace

from meganode.cells.deployments.state import CONDITION, Share, State
from meganode.cells.operations import drain, status, text
from meganode.cells.operations.session import Snapshot
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.scheduler.offers.calls import Template
from tests.support.cells.operating import OperatedRig
from tests.support.cells.stand_ins import BAD_IMAGE
from tests.support.cells.workloads import deployment, gang
from tests.support.loops import on_asyncio


@on_asyncio
async def test_a_drain_returns_once_the_work_runs_elsewhere_and_can_be_undone():
    async with OperatedRig(a=3, b=3) as rig:
        await rig.deploy(deployment("web", 4), gang("train", 3), pods=7)
        [full], [other] = rig.spread("train"), rig.cells.keys() - rig.spread("train").keys()
        assert await rig.run(drain.drain, full, 60) is None
        assert not rig.cells[full].all(kinds.PODS)
        assert (rig.spread("web"), rig.spread("train")) == ({other: 4}, {other: 3})

        await rig.run(drain.uncordon, full, rebalances=True)
        await rig.until(lambda: full in rig.spread("web"))
        assert "there is no cell 'c'; the parent has a, b" in await rig.run(drain.drain, "c", 60)


@on_asyncio
async def test_without_room_a_drain_says_so_and_stops_nothing():
    async with OperatedRig(a=1, b=1) as rig:
        await rig.deploy(deployment("web", 6), pods=6)
        error = await rig.run(drain.drain, "a", 20)
        assert "not drained after 20 s, because the other cells have no room" in error
        assert "Insufficient cpu" in error
        assert rig.spread() == {"a": 2, "b": 4}


@on_asyncio
async def test_a_gang_that_would_fit_nowhere_is_stopped_only_by_force():
    async with OperatedRig(a=1, b=1) as rig:
        await rig.deploy(gang("train", 6), pods=6)
        before = rig.running().keys()
        assert "no room for Job default/train" in await rig.run(drain.drain, "b", 20)
        await rig.advance(10)
        assert rig.running().keys() == before
        assert "have no room: Job default/train" in await rig.run(drain.drain, "b", 20, force=True)
        # A second drain never saw the Job in the cell, and must not call that a success.
        assert "have no room: Job default/train" in await rig.run(drain.drain, "b", 5)


@on_asyncio
async def test_status_shows_shares_reservations_a_halted_wave_and_a_frozen_cell():
    async with OperatedRig(a=2, b=2, c=2) as rig:
        await rig.deploy(deployment("web", 6), pods=6)
        rig.parent.apply(deployment("web", 6, image=BAD_IMAGE))
        await rig.advance(40)
        await rig.run(drain.cordon, "b")
        rig.cells["c"].link.freeze()
        rig.set_ready("b", "b-0", "False")

        async def reserve(session):
            pod = pb.PodTemplateSpec(spec={"containers": [{"name": "x", "image": "x"}]})
            async with session.connected("a") as connection:
                await connection.offers.reserve("mine", Template.of("default", pod), 3, 100)

        await rig.run(reserve)
        found = await rig.run(status.read)
        a, b, c = found.cells
        assert [(one.id, one.held) for one in a.reservations] == [("mine", 3)]
        assert (b.cordoned, b.nodes, b.nodes_ready, b.pods) == (True, 2, 1, 2)
        assert (c.nodes, c.reservations) == (None, None)
        [web] = found.workloads
        assert (web.state, web.wave.cell, web.shares) == ("Halted", "a", {"a": 2, "b": 2, "c": 2})
        c.problems.append("\x1b[2J")
        printed = text.describe(found)
        for part in ("Ready,Cordoned", "a=2 b=2 c=2", "ImagePullBackOff", "c: cannot list nodes: no answer"):
            assert part in printed
        assert "\x1b" not in printed


def test_a_cell_that_is_a_parent_is_not_shown_as_one_without_nodes():
    cell = status.CellStatus("sub", "Ready", False, False, "", {}, True, pods=6, nodes=0, nodes_ready=0)
    printed = text.describe(SimpleNamespace(leader="x", cells=[cell], workloads=[], upgrade=None))
    assert printed.splitlines()[1].split() == ["sub", "Ready", "-", "(parent)", "6", "?"]


def test_a_drain_that_waits_only_for_pods_to_end_says_so():
    state = State(shares={"a": Share("t")})
    web = pb.Deployment(
        metadata={"namespace": "default", "name": "web"},
        status={"conditions": [{"type": CONDITION, "message": state.encode()}]},
    )
    [waiting] = drain.Progress("a").left(Snapshot({}, {"default/web": web}, {}))
    assert waiting.text == "Deployment default/web still has pods that are ending in a"
