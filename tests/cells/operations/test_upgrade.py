"""`cells upgrade`, beside the real `cells serve`. The operator's command is a function here."""

import asyncio

import pytest

from meganode.cells import names
from meganode.cells.operations import drain, status
from meganode.cells.operations.upgrade import Options, upgrade
from meganode.errors import MeganodeError
from meganode.kube.types import kinds
from tests.support.cells.operating import OperatedRig
from tests.support.cells.workloads import deployment, gang
from tests.support.loops import on_asyncio


def begin(rig, ran, effect=lambda cell: None, command=("upgrade",), **options):
    async def run(cell, _):
        assert cell in cordoned(rig)
        ran.append(cell)
        if hold := effect(cell):
            await hold

    return rig.start(
        upgrade, Options(command=command, **{"bake_s": 3, "health_timeout_s": 25} | options), run
    )


def cordoned(rig):
    profiles = (one["metadata"] for one in rig.parent.all(kinds.CLUSTER_PROFILES).values())
    return [one["name"] for one in profiles if names.CORDONED in (one.get("annotations") or {})]


def fail(_):
    raise MeganodeError("the command failed with status 1")


@on_asyncio
async def test_each_cell_is_drained_upgraded_and_given_its_share_back_in_the_stated_order():
    async with OperatedRig(a=2, b=2, c=2) as rig:
        await rig.deploy(deployment("web", 6), pods=6)
        await rig.run(drain.cordon, "b")
        ran, pods = [], []

        def look(cell):
            pods.append((len(rig.cells[cell].all(kinds.PODS)), len(rig.running())))

        record = await rig.finish(begin(rig, ran, look, cells=["c", "a", "b"], drain=True))
        assert ran == list(record.done) == ["c", "a", "b"]
        assert pods == [(0, 6)] * 3
        assert (cordoned(rig), rig.spread()) == (["b"], {"a": 3, "c": 3})
        await rig.finish(begin(rig, ran))
        assert len(ran) == 3
        await rig.finish(begin(rig, ran, name="next", cells=["a"]))
        assert ran[3:] == ["a"]


def crash_all(rig, app):
    for key in rig.cells["a"].running(app):
        rig.cells["a"].kubelets.crash(key)


def delete_gang_pod(rig):
    rig.cells["a"].delete(kinds.PODS, next(iter(rig.cells["a"].running("train"))))


BREAKAGES = {
    "failed with status 1": fail,
    "cannot list nodes": lambda rig: rig.cells["a"].link.cut(),
    "its scheduler makes no offers": lambda rig: rig.cells["a"].scheduler.kill(),
    "1 nodes are Ready, and 2 were before": lambda rig: rig.set_ready("a", "a-0", "Unknown"),
    "0 nodes renew their Leases, and 2 did": lambda rig: rig.kubelets["a"].kill(),
    "Deployment default/web": lambda rig: crash_all(rig, "web"),
    "Job default/train was interrupted": delete_gang_pod,
    "into its bake: 1 nodes": lambda rig: rig.clock.call_later(15, rig.set_ready, "a", "a-0", "False"),
}


@pytest.mark.parametrize("cause", BREAKAGES)
@on_asyncio
async def test_an_upgrade_that_breaks_a_cell_stops_there(cause):
    async with OperatedRig(a=2, b=2) as rig:
        await rig.deploy(deployment("web", 4), pods=4)
        await rig.deploy(gang("train", 8), pods=12)
        ran = []

        def effect(_):
            BREAKAGES[cause](rig)

        error = await rig.finish(begin(rig, ran, effect, bake_s=20))
        assert "halted at a" in error and cause in error
        assert (ran, cordoned(rig)) == (["a"], ["a"])
        found = (await rig.run(status.read)).upgrade
        assert (found.state, found.cell, found.done) == ("Halted", "a", [])


@on_asyncio
async def test_replicas_that_the_parent_has_moved_away_do_not_make_a_broken_cell_healthy():
    async with OperatedRig(a=2, b=2) as rig:
        await rig.deploy(deployment("web", 4), pods=4)
        ran, cell = [], rig.cells["a"]

        def effect(_):
            cell.admission.append(
                lambda write: "no pods today" if write.kind is kinds.PODS and not write.old else ""
            )

        error = await rig.finish(begin(rig, ran, effect, drain=True, health_timeout_s=120))
        assert "halted at a" in error and "Deployment default/web" in error
        assert (ran, cordoned(rig)) == (["a"], ["a"])


@on_asyncio
async def test_after_a_halt_the_cell_is_upgraded_again_and_held_to_what_it_first_had():
    async with OperatedRig(a=2, b=2) as rig:
        ran = []
        await rig.finish(begin(rig, ran, lambda _: rig.set_ready("a", "a-0", "False")))
        assert "2 were before" in await rig.finish(begin(rig, ran))
        assert "a was left part of the way" in await rig.finish(begin(rig, ran, cells=["b"]))
        await rig.finish(begin(rig, ran, lambda _: rig.set_ready("a", "a-0", "True"), command=["repair"]))
        assert (ran, cordoned(rig)) == (["a", "a", "a", "b"], [])


@on_asyncio
async def test_it_does_not_begin_while_another_cell_is_unhealthy():
    async with OperatedRig(a=2, b=2) as rig:
        ran = []
        rig.cells["b"].scheduler.kill()
        assert "before a: b is unhealthy (its scheduler makes no offers" in await rig.finish(begin(rig, ran))
        assert (ran, cordoned(rig)) == ([], [])
        rig.cells["b"].restart_scheduler()
        rig.kubelets["b"].kill()
        await rig.advance(41)
        assert "b is unhealthy (only 0 of its 2 nodes" in await rig.finish(begin(rig, ran))
        await rig.finish(begin(rig, ran, ignored=["b"]))
        assert ran == ["a"]


@on_asyncio
async def test_two_cannot_run_at_once_and_a_different_one_does_not_discard_progress():
    async with OperatedRig(a=1, b=1) as rig:
        ran = []
        first = begin(rig, ran, lambda cell: asyncio.Event().wait() if cell == "b" else None)
        await rig.until(lambda: ran == ["a", "b"])
        assert "another upgrade is running" in await rig.finish(begin(rig, ran))
        assert (await rig.run(status.read)).upgrade.state == "Running"
        first.task.cancel()
        await rig.advance(1)
        assert (await rig.run(status.read)).upgrade.state == "Interrupted"
        assert "a different upgrade" in await rig.finish(begin(rig, ran, command=["other"]))
        await rig.finish(begin(rig, ran, command=["other"], restart=True))
        assert (ran, cordoned(rig)) == (["a", "b", "b", "a"], [])


@pytest.mark.parametrize("words", ["a: cordoning", "a: running", "a: baking", "a: done", "b: baking"])
@on_asyncio
async def test_after_a_kill_it_resumes_without_redoing_a_cell(words):
    async with OperatedRig(a=1, b=1) as rig:
        ran = []

        class Killing(list):
            def append(self, line):
                if line.startswith(words):
                    first.kill()

        rig.said = Killing()
        first = begin(rig, ran)
        await rig.until(first.task.done)
        rig.said = []
        record = await rig.finish(begin(rig, ran))
        assert ("".join(ran), list(record.done), cordoned(rig)) == ("ab", ["a", "b"], [])
