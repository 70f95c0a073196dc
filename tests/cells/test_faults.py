"""Kills and pauses the parent, freezes and cuts off cells, and races two gangs, all under a seed.

MEGANODE_TEST_SEEDS=500 runs more seeds. A failure's captured log lists the steps that led to it.
"""

import logging
import os

import pytest

from meganode.cells.jobs.attempt import attempt_of
from meganode.kube.types import kinds
from tests.support.cells.invariants import unsettled
from tests.support.cells.rig import Rig
from tests.support.cells.scenario import GANG_SIZE, Scenario
from tests.support.loops import on_asyncio

SEEDS = int(os.environ.get("MEGANODE_TEST_SEEDS", "8"))


def seeds(quick):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(SEEDS)]


@pytest.mark.parametrize("seed", seeds(quick=2))
@on_asyncio
async def test_all_comes_right_after_random_faults(seed, caplog):
    caplog.set_level(logging.INFO)
    async with Rig(direct=seed % 4 == 3) as rig:
        scenario = Scenario(rig, seed, is_tree=seed % 3 == 1)
        rig.delay_messages(seed)
        await scenario.run(steps=30)
        await scenario.heal()


@pytest.mark.parametrize("seed", seeds(quick=1))
@on_asyncio
async def test_gangs_that_race_run_in_turn_and_slow_messages_cost_them_no_attempt(seed):
    async with Rig() as rig:
        scenario = Scenario(rig, seed, is_tree=seed % 3 == 1)
        rig.delay_messages(seed)
        scenario.keep_a_parent()
        scenario.race_gangs()
        await rig.until(lambda: not any(unsettled(rig)))
        assert [attempt_of(job).number for job in rig.parent.all(kinds.JOBS).values()] == [1, 1]


async def start_a_gang(fault=None, count=0):
    """The fault strikes before the `count`th request. With none, it returns the requests of the start."""
    async with Rig() as rig:
        scenario = Scenario(rig, seed=0)
        scenario.keep_a_parent()
        await rig.advance(1)
        rig.sent.clear()
        [parent] = scenario.parents
        if fault:
            parent.before_request(count, getattr(parent, fault))
        scenario.race_gangs()
        if not fault:
            await rig.until(lambda: len(rig.running("left")) == GANG_SIZE)
            return [(verb, kind) for _, _, verb, kind, _ in rig.sent]
        await rig.until(lambda: not parent.alive or parent.is_paused)
        scenario.keep_a_parent()
        await rig.advance(20)  # A paused one wakes when its successor is at work.
        await scenario.heal()
        return None


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "pause"])
@on_asyncio
async def test_the_parent_may_stop_at_each_step_of_starting_a_gang(fault):
    requests = await start_a_gang()
    assert {("reserve", None), ("commit", None), ("create", kinds.PODS)} <= set(requests)
    for at, (verb, kind) in enumerate(requests):
        is_in_batch = requests[at - 2 : at] == [(verb, kind)] * 2
        if verb not in ("read", "offer") and kind not in (kinds.LEASES, kinds.EVENTS) and not is_in_batch:
            await start_a_gang(fault, at + 1)
