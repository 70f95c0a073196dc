"""Under seeded changes and faults, the status is never early, and a bad template never spreads."""

import random

import pytest

from meganode.kube.types import kinds
from tests.support.cells.stand_ins import BAD_IMAGE
from tests.support.cells.web import running
from tests.support.loops import on_asyncio


@pytest.mark.parametrize("seed", range(2))
@on_asyncio
async def test_status_is_never_early(seed):
    rng, faults = random.Random(seed), []
    async with running(6, nodes={"a": 3, "b": 3, "c": 3}, settings={"bake_time_s": 4}) as web:
        rig = web.rig

        def check(write):
            if write.kind == kinds.DEPLOYMENTS and web.rollout_status() == "done":
                spec = web.get().spec
                images = [pod.spec.containers[0].image for pod in rig.running().values()]
                if images.count(spec.template.spec.containers[0].image) < spec.replicas:
                    faults.append(("early", web.get()))
            if list(web.images().values()).count(BAD_IMAGE) > 1 and not was_cut:
                faults.append(("spread", web.images()))

        was_cut = False
        rig.parent.observers.append(check)
        rig.delay_messages(seed)
        for step in range(8):
            link = rng.choice(list(rig.cells.values())).link
            match rng.choice(["scale", "scale", "good", "bad", "undo", "cut", "heal", "restart"]):
                case "scale":
                    web.scale(rng.randint(3, 12))
                case "good":
                    web.set_image(f"example.com/app:v{step}")
                case "bad":
                    web.set_image(BAD_IMAGE)
                case "undo" if len(web.history()) > 1:
                    web.undo()
                case "cut":
                    link.cut()
                    was_cut = True
                case "heal":
                    link.heal()
                case "restart":
                    web.restart_parent()
            await rig.advance(rng.choice([0.1, 1, 5, 35]))
        for cell in rig.cells.values():
            cell.link.heal()
        await rig.advance(20)
        web.set_image("example.com/app:last")
        await web.rolled_out()
        await rig.until(lambda: len(web.pods()) == web.get().spec.replicas, timeout_s=10)
        assert set(web.images().values()) == {"example.com/app:last"}
        assert not faults
