"""Decides each cell's share.

A replica stays where it is unless its cell has a limit below its share: the cell is lost, draining or no
longer allowed, or cannot start it. Even then it moves only if another cell has room. So a cell that was
lost keeps what nobody could take, and loses no pod on its return.
"""

from typing import NamedTuple

from meganode.cells import names
from meganode.cells.deployments import health
from meganode.cells.deployments.division import Claim, divide, scatter
from meganode.cells.deployments.observations import Observation, Observations
from meganode.cells.deployments.policy import Policy
from meganode.cells.deployments.state import Backoff, Share, State
from meganode.kube.types.selectors import matches

_REASONS_MAX = 20


class Limit(NamedTuple):
    replicas: int
    reason: str
    is_running: bool = True  # Whether the replicas beyond it are.
    backoff_s: float = 0


class Placement:
    """One round. If `needs_offers`, the caller first fills in the capacities of the `candidates`."""

    def __init__(
        self, state: State, policy: Policy, cells: Observations, deadline_s: float, now: float, key: str = ""
    ) -> None:
        self._state, self._policy, self._cells, self._now = state, policy, cells, now
        self._key = key
        self._cap = policy.cap(state.replicas)
        self._before = {name: share.replicas for name, share in state.shares.items()}
        self._limits = {
            name: limit
            for name, count in self._before.items()
            if (limit := self._limit(name, deadline_s)).replicas < count
        }
        state.backoffs = {name: one for name, one in state.backoffs.items() if one.until > now}

    @property
    def needs_offers(self) -> bool:
        state = self._state
        return bool(state.replicas and (state.unplaced or self._limits or state.rebalance))

    @property
    def candidates(self) -> list[str]:
        return [name for name in self._cells if not self._why_closed(name)]

    def decide(self) -> list[str]:
        """Changes the state's shares, and returns a sentence for each cell that gave replicas to others."""
        state = self._state
        kept = {name: self._before.get(name, 0) for name in self._cells}
        kept |= {name: limit.replicas for name, limit in self._limits.items()}
        if not state.replicas:
            counts = {}
        elif not self.needs_offers:
            counts = self._before
        elif sum(kept.values()) > state.replicas and not state.rebalance:
            counts = self._scaled_down(kept)
        else:
            counts = self._filled(kept)
        state.rebalance = False
        self._assign(counts)
        if all(count <= self._before.get(name, 0) for name, count in counts.items()):
            return []
        notes = []
        for name, limit in self._limits.items():
            if (given_up := self._before[name] - counts.get(name, 0)) > 0:
                notes.append(f"Took {given_up} replicas from cell {name}: {limit.reason}")
                if limit.backoff_s:
                    state.backoffs[name] = Backoff(limit.reason, self._now + limit.backoff_s)
        return notes

    def problem(self) -> str:
        """After `decide`: why some replicas have no cell, or not one where they can stay."""
        state = self._state
        count = state.unplaced + sum(
            max(0, state.shares[name].replicas - limit.replicas)
            for name, limit in self._limits.items()
            if name in state.shares
        )
        if not count:
            return ""
        reasons = [f"{name}: {self._why_no_more(name).rstrip('.')}" for name in sorted(self._cells)]
        if len(reasons) > _REASONS_MAX:
            reasons[_REASONS_MAX:] = [f"and {len(reasons) - _REASONS_MAX} more cells"]
        said = "; ".join(reasons) or "There are no cells"
        return f"{count} of {state.replicas} replicas fit in no cell. {said}."

    def _limit(self, name: str, deadline_s: float) -> Limit:
        if self._cells[name].is_lost:
            return Limit(0, "it is lost", is_running=False)
        if reason := self._why_excluded(name):
            return Limit(0, reason)
        stuck = health.stuck(name, self._state, self._cells, deadline_s, self._now)
        if stuck and stuck.started < self._cap:
            return Limit(stuck.started, stuck.reason, False, stuck.backoff_s)
        return Limit(self._cap, f"{names.MAX_SHARE} allows it {self._cap}")

    def _why_excluded(self, name: str) -> str:
        return why_excluded(name, self._cells[name], self._policy)

    def _why_closed(self, name: str) -> str:
        cell = self._cells[name]
        if name in self._limits:
            return self._limits[name].reason
        if reason := self._why_excluded(name):
            return reason
        if not cell.is_reachable:
            return "it is lost" if cell.is_lost else "it cannot be reached"
        if backoff := self._state.backoffs.get(name):
            return backoff.reason
        return "it is cordoned" if cell.is_cordoned else cell.closed or cell.refusal

    def _why_no_more(self, name: str) -> str:
        cell, share = self._cells[name], self._state.shares.get(name)
        if reason := self._why_closed(name):
            return reason
        if share and share.replicas >= self._cap:
            return f"{names.MAX_SHARE} allows it {self._cap}"
        return cell.why_full or "it has no more room"

    def _scaled_down(self, kept: dict[str, int]) -> dict[str, int]:
        kept = {name: count for name, count in kept.items() if count}
        known = {name: capacity for name in kept if (capacity := self._cells[name].capacity) is not None}
        # An offer cannot be weighed against a share, so without them all the proportions stay as they are.
        sizes = {name: max(known[name], n) for name, n in kept.items()} if len(known) == len(kept) else kept
        claims = {name: Claim(self._policy.weight(name, sizes[name]), 0, n) for name, n in kept.items()}
        return divide(self._state.replicas, claims)

    def _filled(self, kept: dict[str, int]) -> dict[str, int]:
        state, claims = self._state, {}
        if sum(kept.values()) > state.replicas:
            kept = dict.fromkeys(kept, 0) | self._scaled_down(kept)
        for name, count in kept.items():
            capacity = None if self._why_closed(name) else self._cells[name].capacity
            if capacity is None:
                claims[name] = Claim(0, count, count)
                continue
            is_suspect = state.wave and state.wave.halted and state.wave.cell == name
            weight = 0 if is_suspect else self._policy.weight(name, max(capacity, count))
            low = 0 if state.rebalance and not is_suspect else count
            claims[name] = Claim(weight, low, max(count, min(capacity, self._cap)))
        if self._policy.weights is None:
            counts = scatter(state.replicas, claims, self._key)
        else:
            counts = divide(state.replicas, claims)
        # What found no room stays where it is, and first that which runs.
        left = state.replicas - sum(counts.values())
        for name, _ in sorted(self._limits.items(), key=lambda item: (not item[1].is_running, item[0])):
            staying = min(left, self._before[name] - counts[name])
            counts[name] += staying
            left -= staying
        return counts

    def _assign(self, counts: dict[str, int]) -> None:
        state, cells = self._state, self._cells
        added = sum(max(0, count - self._before.get(name, 0)) for name, count in counts.items())
        removed = sum(max(0, count - counts.get(name, 0)) for name, count in self._before.items())
        missing = sum(max(0, count - cells[name].available) for name, count in counts.items())
        # Only replicas that moved may linger, and only as many as are still missing elsewhere.
        spare = min(missing, min(added, removed) + sum(share.leaving for share in state.shares.values()))
        for name in sorted({*state.shares, *(name for name, count in counts.items() if count)}):
            cell, count, template = cells[name], counts.get(name, 0), state.template_for(name)
            share = state.shares.setdefault(name, Share(template, was_lost=cell.copy is not None))
            leaving = min(spare, max(0, _running(share, cell) - count))
            spare -= leaving
            if count > share.replicas:
                share.change_template(template, self._now)
            if count + leaving != share.wanted:
                share.waiting_since = self._now
                share.progress = cell.copy.progress_within(count) if cell.copy and share.observed else 0
            share.was_lost |= cell.is_lost and count < share.wanted
            share.replicas, share.leaving = count, leaving
            is_empty = cell.is_reachable and not (cell.copy and (cell.copy.replicas or cell.copy.desired))
            # At 0 replicas the copies stay, and with them their namespaces and Services.
            is_needless = is_empty and (state.replicas or self._why_excluded(name))
            if not share.wanted and (is_needless or cell.is_lost or cell.refusal):
                del state.shares[name]


def why_excluded(name: str, cell: Observation, policy: Policy) -> str:
    """Why the cell is to have no replicas at all, or "" if it may have some."""
    if cell.is_draining:
        return "it is draining"
    if not matches(policy.selector, cell.labels):
        return f"it does not match {names.CELL_SELECTOR}"
    return "" if policy.weight(name, 1) else "its weight is 0"


def _running(share: Share, cell: Observation) -> int:
    """For a cell that is silent but not yet lost, all that it was given."""
    if cell.is_lost:
        return 0
    return min(share.wanted, cell.available) if cell.is_reachable else share.wanted
