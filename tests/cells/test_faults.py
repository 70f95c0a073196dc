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
from tests.support.cells.scenario import CELLS, Scenario
from tests.support.loops import on_asyncio

SEEDS = int(os.environ.get("MEGANODE_TEST_SEEDS", "12"))


def seeds(quick):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(SEEDS)]


@pytest.mark.parametrize("seed", seeds(quick=2))
@on_asyncio
async def test_all_comes_right_after_random_faults(seed, caplog):
    caplog.set_level(logging.INFO)
    async with Rig(direct=seed % 4 == 3, **CELLS) as rig:
        rig.delay_messages(seed)
        scenario = Scenario(rig, seed)
        await scenario.run(steps=30)
        await scenario.heal()


@pytest.mark.parametrize("seed", seeds(quick=1))
@on_asyncio
async def test_gangs_that_race_run_in_turn_and_slow_messages_cost_them_no_attempt(seed):
    async with Rig(**CELLS) as rig:
        rig.delay_messages(seed)
        scenario = Scenario(rig, seed)
        scenario.keep_a_parent()
        scenario.race_gangs()
        await rig.until(lambda: not any(unsettled(rig)))
        assert [attempt_of(job).number for job in rig.parent.all(kinds.JOBS).values()] == [1, 1]
