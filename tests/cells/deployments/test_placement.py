import random

from meganode.cells.deployments.observations import Copy, Observation
from meganode.cells.deployments.placement import Placement
from meganode.cells.deployments.policy import Policy
from meganode.cells.deployments.state import State


def settle(state, policy, cells):
    """One round, after which each reachable cell runs what it was given."""
    placement = Placement(state, policy, cells, deadline_s=600, now=0)
    placement.decide()
    for name, cell in cells.items():
        count = state.shares[name].wanted if name in state.shares else 0
        if cell.is_reachable:
            cell.copy = Copy("t", count, True, count, count, count, count)
    return placement.problem()


def test_shares_add_up_and_only_a_cell_that_must_gives_up_replicas():
    for seed in range(60):
        rng, state = random.Random(seed), State(stable="t", target="t")
        policy = Policy(max_replicas=rng.choice([None, 12]), weights=rng.choice([None, {"a": 3}]))
        cells = {name: Observation() for name in "abcd"}
        for _ in range(20):
            before = {name: state.shares[name].replicas if name in state.shares else 0 for name in cells}
            state.replicas = rng.choice([state.replicas, rng.randint(0, 50)])
            for cell in cells.values():
                cell.is_reachable = rng.random() < 0.8
                cell.is_lost = not cell.is_reachable and rng.random() < 0.5
                cell.is_cordoned, cell.is_draining = rng.random() < 0.1, rng.random() < 0.1
                cell.capacity = rng.randint(0, 25) if cell.is_reachable else None
            problem = settle(state, policy, cells)
            after = {name: state.shares[name].replicas if name in state.shares else 0 for name in cells}

            leave = {name for name, cell in cells.items() if cell.is_lost or cell.is_draining}
            staying = sum(before[name] for name in cells if name not in leave)
            room = {
                name: max(before[name], min(cell.capacity, policy.cap(state.replicas)))
                if cell.is_reachable and not cell.is_cordoned
                else before[name]
                for name, cell in cells.items()
                if name not in leave
            }
            assert sum(after[name] for name in room) == min(state.replicas, sum(room.values())), seed
            assert sum(after.values()) == min(state.replicas, sum((before | room).values())), seed
            assert bool(problem) == (sum(room.values()) < state.replicas), seed
            assert all(after[name] <= before[name] for name in leave), seed
            for name in room:
                low, high = (before[name], room[name]) if state.replicas >= staying else (0, before[name])
                assert low <= after[name] <= high, seed
