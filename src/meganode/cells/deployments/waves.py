"""Brings a new template to one cell at a time.

         all available            healthy for the bake time
rolling ---------------> baking ---------------------------> done, and the next cell is rolling
   |  ^-- unreachable ----' |
   `------> halted <--------'        until the template changes, or a pause is ended
"""

from collections.abc import Collection

from meganode.cells.deployments import health
from meganode.cells.deployments.observations import Observation, Observations
from meganode.cells.deployments.state import Bake, Share, State, Wave


def aim(state: State, template: str, now: float) -> None:
    """Makes this the target."""
    if template == state.target:
        return
    state.target, state.progressed_at, state.backoffs = template, now, {}
    is_running = state.replicas and any(share.wanted for share in state.shares.values())
    if is_running and template != state.stable:
        state.wave = Wave(must_bake=len(_holders(state)) > 1)
    else:
        _finish(state, now)


def set_paused(state: State, paused: bool, now: float) -> None:
    if state.paused and not paused:
        state.restart_deadlines(now)
        if state.wave and state.wave.halted:
            state.wave.halted, state.wave.bake = "", None
            if state.wave.cell not in _holders(state):
                state.wave.cell = ""
    state.paused = paused


def judge(state: State, cells: Observations, bake_s: float, deadline_s: float, now: float) -> None:
    """Begins or ends the bake in the wave's cell, or halts."""
    wave = state.wave
    if wave is None or wave.halted or state.paused:
        return
    for name in wave.done:
        share = state.shares.get(name)
        if share and (failure := _failing(share, cells[name], min(deadline_s, health.PATIENCE_S), now)):
            wave.halted = f"in cell {name}: {failure}"
            return
    share = state.shares.get(wave.cell)
    if share is None or not share.replicas:
        return
    cell = cells[wave.cell]
    if failure := _failure(wave, share, cell, deadline_s, now):
        wave.halted = f"in cell {wave.cell}: {failure}"
        return
    if not cell.is_reachable:
        wave.bake = None
    if not health.is_rolled_out(share, cell):
        return
    # The last cell does not bake, since there is none left to protect.
    if wave.bake or _remaining(state) or (wave.must_bake and not wave.done):
        if cell.pods is None:
            return
        wave.bake = wave.bake or Bake(now, cell.pods.restarts, cell.pods.created_by)
        # Pods that go take their restarts with them.
        wave.bake.restarts = min(wave.bake.restarts, cell.pods.restarts)
        if now < wave.bake.since + bake_s:
            return
    wave.done.append(wave.cell)
    wave.cell, wave.bake = "", None
    state.note_progress(now)


def halt_if_emptied(state: State, cells: Observations, excluded: dict[str, str]) -> None:
    """After placement. A cell that had to give up its replicas has proved nothing about the template."""
    wave, holders = state.wave, _holders(state)
    if wave is None or wave.halted or not wave.cell or wave.cell in holders:
        return
    wave.bake = None
    if not holders:
        return  # The wave waits, and goes on in the same cell if that gets replicas again.
    cell = cells.get(wave.cell)
    has_refused = cell is not None and cell.refusal and cell.copy is None  # So it never ran the template.
    if has_refused or not _remaining(state):
        wave.cell = ""
        return
    why = "it is lost" if cell is None or cell.is_lost else excluded.get(wave.cell, "the shares changed")
    wave.halted = f"in cell {wave.cell}: it was left with no replicas before it had baked, as {why}"


def advance(state: State, cells: Observations, now: float, avoided: Collection[str] = ()) -> None:
    """Goes on to the next cell, if the wave is between two."""
    wave = state.wave
    if wave is None or wave.cell or wave.halted or state.paused:
        return
    holders, remaining = _holders(state), _remaining(state)
    if holders and wave.done and not remaining:
        _finish(state, now)
        return

    def urgency(name: str) -> tuple[bool, bool, bool, int, str]:
        """A cell that an earlier wave has harmed comes first, and then the smallest share that runs."""
        share, cell = state.shares[name], cells[name]
        is_stable = share.template == state.stable
        is_well = health.is_rolled_out(share, cell)
        return is_stable, is_well != is_stable, share.template != state.target, share.replicas, name

    # A cell that has the target from an earlier wave, and has not baked it, need not be joined by another.
    unproven = [name for name in holders if name not in wave.done and name not in remaining]
    candidates = remaining if wave.done else remaining + unproven
    if reachable := [name for name in candidates if cells[name].is_reachable and name not in avoided]:
        wave.cell = min(reachable, key=urgency)
        state.shares[wave.cell].change_template(state.target, now)
        state.note_progress(now)


def _holders(state: State) -> list[str]:
    return [name for name, share in state.shares.items() if share.replicas]


def _remaining(state: State) -> list[str]:
    return [name for name, share in state.shares.items() if share.replicas and share.template != state.target]


def _finish(state: State, now: float) -> None:
    state.stable, state.wave = state.target, None
    for share in state.shares.values():
        share.change_template(state.target, now)


def _failure(wave: Wave, share: Share, cell: Observation, deadline_s: float, now: float) -> str:
    if cell.is_lost:
        return "the cell was lost"
    pods, waited_s = cell.pods, health.waited_s(share, now)
    if wave.bake and pods:
        if pods.failing > health.tolerated(share):
            return pods.why_failing
        if pods.restarts - wave.bake.restarts > health.tolerated(share):
            return "a container exited during the bake"
        if pods.relapsed > health.tolerated(share):
            return "a pod stopped being ready during the bake"
    if health.is_rolled_out(share, cell):
        return ""
    if failure := _failing(share, cell, min(deadline_s, health.PATIENCE_S), now):
        return failure
    if waited_s < deadline_s:
        return ""
    why = pods.why_unschedulable if pods else "" if cell.is_reachable else "it cannot be reached"
    if cell.copy and cell.copy.failure:
        why = cell.copy.failure
    return f"the rollout made no progress for {deadline_s:g} s: {why}".removesuffix(": ")


def _failing(share: Share, cell: Observation, patience_s: float, now: float) -> str:
    """What is plainly wrong, and has been for a while."""
    if not cell.is_reachable or health.waited_s(share, now) < patience_s:
        return ""
    if cell.pods and cell.pods.failing > health.tolerated(share):
        return cell.pods.why_failing
    copy = health.current_copy(share, cell)
    if copy is None:
        return cell.refusal if cell.copy else ""  # Then the replicas move, and the wave goes on.
    return "" if health.is_serving(share, cell) and copy.updated == copy.replicas else copy.halted
