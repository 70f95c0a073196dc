from contextlib import asynccontextmanager
from functools import partial

import pytest

from meganode.cells import names
from meganode.kube.types import kinds
from tests.support.cells.rig import Rig
from tests.support.cells.stand_ins import BAD_IMAGE
from tests.support.cells.web import KEY, REVISION, Web, running
from tests.support.cells.workloads import IMAGE, deployment
from tests.support.loops import on_asyncio

NEW = "example.com/app:2"
THREE = {"a": 3, "b": 3, "c": 3}


async def baking(web):
    web.set_image(NEW)
    await web.rig.until(lambda: web.condition("Progressing").reason == "Baking")


@on_asyncio
async def test_a_template_goes_a_cell_at_a_time_through_a_restart():
    async with running(6, nodes=THREE, annotations={names.BAKE_TIME: "40s"}) as web:
        await baking(web)
        web.restart_parent()
        await web.rig.advance(39)
        assert web.images() == {"a": NEW, "b": IMAGE, "c": IMAGE}
        assert (web.rollout_status(), web.get().status.updatedReplicas) == ("waiting", 2)
        await web.rig.until(lambda: web.images()["b"] == NEW, timeout_s=5)
        web.scale(9)
        await web.rig.advance(39)
        assert (web.images()["c"], web.spread()) == (IMAGE, {"a": 3, "b": 3, "c": 3})
        await web.rolled_out()
        assert [pod.spec.containers[0].image for pod in web.rig.running().values()] == [NEW] * 9
        assert (list(web.history()), web.get().metadata.annotations[REVISION]) == ([1, 2], "2")


@on_asyncio
async def test_a_bad_image_stays_in_one_cell_and_is_undone_at_once():
    async with running(6, nodes=THREE, spec={"revisionHistoryLimit": 0}) as web:
        web.set_image(BAD_IMAGE)
        message = await web.halted(timeout_s=30)
        assert "in cell a" in message
        assert "ImagePullBackOff" in message
        for replicas in (0, 3, 8):
            web.scale(replicas)
            await web.rig.advance(6)
        web.rig.cells["c"].link.cut()
        await web.rig.until(lambda: web.spread().get("b") == 8)
        assert BAD_IMAGE not in (web.images()["b"], web.images()["c"])
        assert len(web.events("WaveHalted")) == 1

        web.annotate(names.MAX_SHARE, "20")
        await web.rig.advance()
        web.undo()
        await web.rolled_out(timeout_s=10)
        await web.rig.until(lambda: list(web.history()) == [3])
        assert web.get().metadata.annotations[names.MAX_SHARE] == "20"


@on_asyncio
async def test_a_fix_goes_first_to_the_cell_that_was_harmed():
    async with running(6, annotations={names.WEIGHTS: "a=2"}) as web:
        web.set_image(BAD_IMAGE)
        await web.halted()
        web.annotate(names.WEIGHTS, "b=2")
        await baking(web)
        assert web.images() == {"a": IMAGE, "b": NEW}
        await web.rolled_out()


def crash(cell):
    cell.kubelets.crash(min(cell.running()))


def restart_once(cell):
    def change(pod):
        pod.status.containerStatuses[0].restartCount += 1

    cell.edit(kinds.PODS, min(cell.running()), change, status=True, actor=cell.kubelets.actor)


def turn_unready(cell):
    def change(pod):
        next(one for one in pod.status.conditions if one.type == "Ready").status = "False"

    cell.edit(kinds.PODS, min(cell.running()), change, status=True, actor=cell.kubelets.actor)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (crash, "CrashLoopBackOff"),
        (restart_once, "exited"),
        (turn_unready, "stopped being ready"),
        (lambda cell: cell.link.cut(), "lost"),
    ],
)
@on_asyncio
async def test_a_cell_that_does_not_stay_healthy_halts_the_wave(harm, cause):
    async with running(4) as web:
        await baking(web)
        harm(web.rig.cells["a"])
        assert cause in await web.halted()
        await web.rig.advance(30)
        assert (web.images()["b"], web.rollout_status()) == (IMAGE, "failed")


def reached(web, image):
    """The cells in which a pod with this image is created from now on."""
    cells = set()

    def observe(name, write):
        if write.kind is kinds.PODS and write.new and write.new.spec.containers[0].image == image:
            cells.add(name)

    for name, cell in web.rig.cells.items():
        cell.observers.append(partial(observe, name))
    return cells


async def drain(web):
    web.mark("a", names.DRAINING)


async def scale_down(web):
    web.scale(2)


async def scale_to_zero_and_back_elsewhere(web):
    web.scale(0)
    web.mark("a", names.CORDONED)
    await web.rig.advance(5)
    web.scale(4)


async def outweigh(web):
    web.annotate(names.WEIGHTS, "b=100,c=100")


async def weigh_nothing(web):
    web.annotate(names.WEIGHTS, "a=0")


async def deselect(web):
    web.annotate(names.CELL_SELECTOR, "size=large")


async def lose_while_paused(web):
    web.pause()
    web.rig.cells["a"].link.cut()


async def remove_at_zero(web):
    web.scale(0)
    await web.rig.advance(5)
    web.rig.parent.delete(kinds.CLUSTER_PROFILES, f"{names.NAMESPACE}/a")
    await web.rig.advance(5)
    web.scale(4)


@asynccontextmanager
async def smallest_in_a():
    async with Rig(a=1) as rig:
        for name in "bc":
            rig.add_cell(name, 3, {"size": "large"})
        web = Web(rig, {"bake_time_s": 20, "grace_period_s": 30})
        await web.create(7)
        assert web.spread() == {"a": 1, "b": 3, "c": 3}
        yield web


@pytest.mark.parametrize(
    ("empty", "image", "cause"),
    [
        (drain, BAD_IMAGE, "it is draining"),
        (drain, NEW, "it is draining"),
        (scale_down, BAD_IMAGE, "the shares changed"),
        (scale_down, NEW, "the shares changed"),
        (scale_to_zero_and_back_elsewhere, NEW, "the shares changed"),
        (outweigh, NEW, "the shares changed"),
        (weigh_nothing, NEW, "its weight is 0"),
        (deselect, NEW, "it does not match"),
        (lose_while_paused, NEW, "it is lost"),
        (remove_at_zero, NEW, "it is lost"),
    ],
)
@on_asyncio
async def test_emptying_the_waves_cell_halts_it_until_it_is_resumed(empty, image, cause):
    async with smallest_in_a() as web:
        cells = reached(web, image)
        web.set_image(image)
        await web.rig.advance(5)
        await empty(web)
        await web.rig.advance(45)
        assert cells == {"a"}
        message = await web.halted()
        assert f"in cell a: it was left with no replicas before it had baked, as {cause}" in message

        web.pause()
        await web.rig.advance(1)
        web.pause(False)
        await web.rig.advance(5)
        assert cells in ({"a", "b"}, {"a", "c"})


@on_asyncio
async def test_a_wave_waits_at_zero_replicas_and_then_bakes_anew_in_the_same_cell():
    async with running(6, nodes=THREE) as web:
        cells = reached(web, NEW)
        await baking(web)
        web.scale(0)
        await web.rig.advance(30)
        assert web.rollout_status() == "done"
        for name in "bc":  # Now a will not have the smallest share.
            web.rig.cells[name].delete(kinds.NODES, f"{name}-0")
        await web.rig.advance(1)
        web.scale(7)
        await web.rig.advance(19)
        assert (cells, web.spread()) == ({"a"}, {"a": 3, "b": 2, "c": 2})
        await web.rolled_out()


@on_asyncio
async def test_the_first_cell_bakes_even_if_the_others_lose_their_replicas():
    def change(one):
        one.spec.replicas = 1
        one.spec.template.spec.containers[0].image = NEW

    async with running(6, nodes=THREE) as web:
        cells = reached(web, NEW)
        web.edit(change)
        await web.rig.advance(10)
        [first] = cells
        web.scale(6)
        await web.rig.advance(5)
        assert cells == {first}
        await web.rolled_out()


@pytest.mark.parametrize(("weights", "replicas"), [("a=0", 7), ("b=100,c=100", 7), (None, 2)])
@on_asyncio
async def test_a_wave_does_not_begin_in_a_cell_that_is_being_left(weights, replicas):
    def change(one):
        one.metadata.annotations.update({names.WEIGHTS: weights} if weights else {})
        one.spec.replicas = replicas
        one.spec.template.spec.containers[0].image = NEW

    async with smallest_in_a() as web:
        seen = set()
        web.rig.cells["a"].observers.append(lambda _: seen.add(web.images().get("a", IMAGE)))
        web.edit(change)
        await web.rolled_out()
        assert (seen, set(web.spread())) == ({IMAGE}, {"b", "c"})


@on_asyncio
async def test_a_pod_that_is_replaced_does_not_halt_the_wave():
    async with running(4) as web:
        await baking(web)
        web.rig.cells["a"].delete(kinds.PODS, min(web.rig.cells["a"].running()))
        await web.rolled_out()


@on_asyncio
async def test_a_template_that_fits_nowhere_halts_at_the_deadline():
    async with running(4, spec={"progressDeadlineSeconds": 40}) as web:
        web.edit(lambda one: one.spec.template.spec.nodeSelector.update({"no": "where"}))
        await web.rig.advance(39)
        assert web.rollout_status() == "waiting"
        assert "node affinity/selector" in await web.halted(timeout_s=5)
        assert web.spread() == {"a": 2, "b": 2}


@on_asyncio
async def test_a_pause_holds_a_wave_and_resuming_retries_one_that_halted():
    async with running(4, spec={"progressDeadlineSeconds": 30}) as web:
        a = web.rig.cells["a"]
        web.pause()
        web.set_image(NEW)
        web.scale(6)
        await web.rig.advance(40)
        assert (web.images(), web.spread()) == ({"a": IMAGE, "b": IMAGE}, {"a": 3, "b": 3})
        assert (web.rollout_status(), list(web.history())) == ("waiting", [1])

        a.admission.append(lambda write: "image is not signed" * (write.kind == kinds.DEPLOYMENTS))
        web.pause(False)
        assert "image is not signed" in await web.halted()
        a.admission.clear()
        web.pause()
        await web.rig.advance(40)
        assert web.images()["b"] == IMAGE
        web.pause(False)
        await web.rolled_out()


@on_asyncio
async def test_a_template_changed_at_zero_replicas_starts_no_old_pod():
    async with running(0) as web:
        web.set_image(NEW)
        await web.rolled_out()
        web.scale(4)
        await web.rolled_out(timeout_s=10)
        assert web.images() == {"a": NEW, "b": NEW}
        web.rig.parent.delete(kinds.DEPLOYMENTS, KEY)
        await web.rig.until(lambda: not (web.history() or web.images()))


@on_asyncio
async def test_losing_the_status_and_the_history_spreads_no_bad_template():
    async with running(4) as web:
        web.set_image(BAD_IMAGE)
        await web.halted()
        before, parent = web.pods(), web.rig.parent
        for key in list(parent.all(kinds.REPLICA_SETS)):
            parent.delete(kinds.REPLICA_SETS, key)
        parent.edit(kinds.DEPLOYMENTS, KEY, lambda one: one.ClearField("status"), status=True)
        await web.halted()
        assert (web.pods(), web.images()["b"]) == (before, IMAGE)


@on_asyncio
async def test_a_wave_passes_a_cell_that_has_refused_the_deployment_altogether():
    async with running(0, nodes={"a": 2, "b": 2, "c": 1}) as web:
        web.rig.cells["c"].apply(deployment("web", 0))
        # As no cell runs this image, the next wave begins with the smallest share.
        web.set_image(BAD_IMAGE)
        web.scale(8)
        await web.rig.until(lambda: "c=" in web.get().metadata.annotations[names.SHARES])
        web.set_image(NEW)
        await web.rolled_out()
        assert (web.images(), sum(web.spread().values())) == ({"a": NEW, "b": NEW, "c": IMAGE}, 8)
