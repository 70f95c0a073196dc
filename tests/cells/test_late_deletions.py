"""A cell may apply a deletion long after it was sent, when the parent wants the object again."""

from contextlib import suppress

import pytest

from meganode.cells import names
from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.types import kinds
from tests.support.cells.rig import Rig
from tests.support.cells.web import Web, running
from tests.support.cells.workloads import config_map, deployment, namespace
from tests.support.loops import on_asyncio


class LateDeletions:
    """Holds the parent's deletions of one kind unanswered, as a frozen cell would."""

    def __init__(self, cell, kind):
        self.held, self._cell, self._kind, self._delete = [], cell, kind, cell.delete
        cell.delete = self._hold

    def _hold(self, kind, *arguments, **options):
        if kind is not self._kind or not options.get("actor", "").startswith("parent"):
            return self._delete(kind, *arguments, **options)
        self.held.append((arguments, options))
        raise ClusterError(Outcome.UNKNOWN, "no answer")

    def hold_no_more(self):
        self._cell.delete = self._delete

    def land(self):
        for arguments, options in self.held:
            with suppress(ClusterError):
                self._delete(self._kind, *arguments, **options)


@pytest.mark.parametrize("cause", ["drained", "lost"])
@on_asyncio
async def test_a_share_that_was_given_back_stays(cause):
    """The copy in a cell that was lost is wanted again just as it is, and by a leader that sent nothing."""
    async with running(4) as web:
        rig, a = web.rig, web.rig.cells["a"]
        late = LateDeletions(a, kinds.DEPLOYMENTS)
        if cause == "drained":
            web.mark("a", names.DRAINING)
        else:
            a.link.freeze()
        await rig.until(lambda: web.spread().get("b") == 4)
        a.link.heal()
        await rig.until(lambda: late.held)
        web.mark("a", names.DRAINING, "false")
        web.restart_parent()
        await rig.advance(20)
        web.annotate(names.REBALANCE, "1")
        await rig.until(lambda: web.spread() == {"a": 2, "b": 2})
        before = web.pods()
        late.land()
        await rig.advance(10)
        assert web.pods() == before


@on_asyncio
async def test_a_dependent_that_is_needed_again_stays():
    async with Rig(a=1) as rig:
        a, web = rig.cells["a"], Web(rig)
        late = LateDeletions(a, kinds.CONFIG_MAPS)
        rig.parent.apply(config_map("settings", key="1"))
        await web.create(1, config_map="settings")
        rig.parent.delete(kinds.DEPLOYMENTS, "default/web")
        await rig.until(lambda: late.held)
        await web.create(1, config_map="settings")
        late.land()
        assert a.get(kinds.CONFIG_MAPS, "default/settings")


@pytest.mark.parametrize("leader", ["same", "new"])
@on_asyncio
async def test_a_namespace_that_is_needed_again_keeps_its_pods(leader):
    async with Rig(a=1) as rig:
        late, web = LateDeletions(rig.cells["a"], kinds.NAMESPACES), Web(rig)
        rig.parent.apply(namespace("team"), deployment("web", 1, namespace="team"))
        await rig.until(rig.running)
        rig.parent.delete(kinds.DEPLOYMENTS, "team/web")
        await rig.until(lambda: late.held)
        rig.parent.apply(deployment("web", 1, namespace="team"))
        if leader == "new":
            # The share is on record and the cell is away, so this leader wants it before it sees the cell.
            await rig.advance(1)
            rig.cells["a"].link.freeze()
            web.restart_parent()
            await rig.advance(25)
            rig.cells["a"].link.heal()
        await rig.advance(5)
        late.hold_no_more()
        await rig.until(rig.running)
        before = {pod.metadata.uid for pod in rig.running().values()}
        late.land()
        await rig.advance(10)
        assert {pod.metadata.uid for pod in rig.running().values()} == before


@pytest.mark.parametrize("held", ["a copy", "a stranger's object"])
@on_asyncio
async def test_a_new_leader_keeps_a_namespace_that_holds_something(held):
    async with Rig(a=1) as rig:
        a, web = rig.cells["a"], Web(rig)
        rig.parent.apply(namespace("team"), deployment("web", 1, namespace="team"))
        await rig.until(rig.running)
        uid = a.get(kinds.NAMESPACES, "team").metadata.uid
        web.process.kill()
        if held != "a copy":
            a.apply(config_map("theirs", "team"))
            a.delete(kinds.DEPLOYMENTS, "team/web")
        web.restart_parent()
        await rig.advance(30)
        assert (a.get(kinds.NAMESPACES, "team").metadata.uid, rig.spread()) == (uid, {"a": 1})


@on_asyncio
async def test_a_cell_that_refuses_updates_is_still_cleaned():
    async with Rig(a=1) as rig:
        a, web = rig.cells["a"], Web(rig)
        rig.parent.apply(config_map("settings", key="1"))
        await web.create(1, config_map="settings")
        a.admission.append(lambda write: write.new and write.actor.startswith("parent") and "not offered")
        rig.parent.delete(kinds.DEPLOYMENTS, "default/web")
        await rig.until(lambda: not a.all(kinds.CONFIG_MAPS))
