import pytest

from meganode.cells import names
from meganode.kube.types import kinds
from tests.support.cells.stand_ins import BAD_IMAGE
from tests.support.cells.web import KEY, REVISION, running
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


@pytest.mark.parametrize("image", [BAD_IMAGE, NEW])
@on_asyncio
async def test_draining_the_waves_cell_halts_it_until_it_is_resumed(image):
    async with running(6, nodes=THREE) as web:
        web.set_image(image)
        await web.rig.advance(5)
        assert web.images() == {"a": image, "b": IMAGE, "c": IMAGE}
        web.mark("a", names.DRAINING)
        await web.rig.advance(30)
        assert (web.images(), web.spread()) == ({"b": IMAGE, "c": IMAGE}, {"b": 3, "c": 3})
        assert "in cell a: its replicas were moved before it had baked" in await web.halted()

        web.pause()
        await web.rig.advance(1)
        web.pause(False)
        await web.rig.advance(5)
        assert web.images() == {"b": image, "c": IMAGE}


@on_asyncio
async def test_a_wave_does_not_begin_in_a_cell_that_is_being_left():
    def change(one):
        one.metadata.annotations[names.WEIGHTS] = "a=0"
        one.spec.template.spec.containers[0].image = NEW

    async with running(6, nodes=THREE) as web:
        seen = set()
        web.rig.cells["a"].observers.append(lambda _: seen.add(web.images().get("a", IMAGE)))
        web.edit(change)
        await web.rolled_out()
        assert (seen, web.spread()) == ({IMAGE}, {"b": 3, "c": 3})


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
