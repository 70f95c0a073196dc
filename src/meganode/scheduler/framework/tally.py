"""Counts the nodes that each filter refuses, by group and through the trees, without visiting each node."""

from collections import Counter as Multiset
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meganode.scheduler.cache.nodes import Ints, Nodes
from meganode.scheduler.cache.views import ANY_ROW, NodeGroupView, RowView, View
from meganode.scheduler.framework.constraints import Constraints, NodeCheck
from meganode.scheduler.framework.cycle_state import CycleState
from meganode.scheduler.framework.members import NO_ROWS
from meganode.scheduler.framework.results import PodKey
from meganode.scheduler.framework.state import State
from meganode.scheduler.kernels.filtering import Outcomes
from meganode.scheduler.kernels.node_search import NodeSearch
from meganode.scheduler.kernels.resources import BEYOND_ALLOCATABLE, ResourceScorer
from meganode.scheduler.kernels.scorer import Check, Scorer

Outcome = tuple[int, int, int]
"""The index of the first node check that fails, and then the two numbers of `NodeFilter.filter`."""


class Refusal(NamedTuple):
    plugin: str
    reasons: tuple[str, ...]
    resolvable: bool
    """Whether evicting pods might change the answer."""


class _StaticFailures:
    """The index of the first node check that fails, for each group and for rows that differ from theirs."""

    def __init__(self, nodes: Nodes, checks: Sequence[NodeCheck]) -> None:
        self._nodes, self._checks = nodes, checks
        self._requirements = [one for check in checks for one in check.nodes.requirements]
        self._version = self._seen = -1
        self._has_exceptions = False
        self.by_group = NO_ROWS
        self.exceptions: dict[int, Ints] = {}
        """By that index, in order."""

    def mend(self) -> int:
        """Returns how many more exceptions there are."""
        nodes, groups = self._nodes, NodeGroupView(self._nodes)
        seen, self._seen = self._seen, nodes.changed_rows.end
        if self._version == nodes.groups.version and (seen == self._seen or not self._has_exceptions):
            return 0
        before = sum(map(len, self.exceptions.values()))
        changed = nodes.changed_rows.since(seen) if self._version == nodes.groups.version else None
        if changed is None:
            self._version, self.by_group = nodes.groups.version, _first_failures(self._checks, groups)
            self._has_exceptions, self.exceptions = not groups.can_answer(self._requirements), {}
            found = groups.exceptions(self._requirements)
            self._add(nodes.rows() if found is None else found)
        else:
            for index, rows in self.exceptions.items():
                at = rows.searchsorted(changed)
                self.exceptions[index] = np.delete(rows, at[at != rows.searchsorted(changed, "right")])
            self._add(nodes.changed_since(seen))
        return sum(map(len, self.exceptions.values())) - before

    def _add(self, rows: Ints) -> None:
        if len(rows):
            own = _first_failures(self._checks, RowView(self._nodes, rows))
            differs = own != self.by_group[self._nodes.node_index.groups_of(rows)]
            for index in np.flatnonzero(np.bincount(own[differs])).tolist():
                known, new = self.exceptions.get(index, NO_ROWS), rows[differs & (own == index)]
                self.exceptions[index] = np.insert(known, known.searchsorted(new), new)


def by_reason(refusals: Multiset[Refusal]) -> Multiset[str]:
    counts: Multiset[str] = Multiset()
    for refusal, count in refusals.items():
        for reason in dict.fromkeys(refusal.reasons):
            counts[reason] += count
    return counts


def count_refusals(cycle: CycleState, search: NodeSearch, key: PodKey) -> Multiset[Refusal] | None:
    """None if one of the checks can be put only to rows."""
    outcomes = count_outcomes(cycle, search, key)
    if outcomes is None:
        return None
    refusals: Multiset[Refusal] = Multiset()
    for outcome, count in outcomes.items():
        if count and (refusal := refusal_for(cycle, outcome)):
            refusals[refusal] += count
    return refusals


def count_outcomes(
    cycle: CycleState, search: NodeSearch, key: PodKey, evicted: ResourceScorer | None = None
) -> Multiset[Outcome] | None:
    """`evicted` has the pod's demands on the nodes without their victims. No count is checked on those."""
    state = cycle.state
    static = _static_failures(state, cycle)
    if static is None:
        return None
    scorer = Scorer([] if evicted else cycle.checks, cycle.constraints.may_be_first, [])
    kernel = Outcomes(evicted or cycle.resources, scorer, static.by_group)
    outcomes = Multiset(kernel.of_all())
    for own, rows in static.exceptions.items():
        for (usual, failure, shortages), count in kernel.of_rows(rows).items():
            outcomes[usual, failure, shortages] -= count
            outcomes[own, failure, shortages] += count
    if state.nominees:
        rows, failures, shortages_beside, _ = search.filter_nominated(
            state.cache, state.nominees, cycle.signature.priority, key, evicted is not None
        )
        checks = _first_failures(cycle.constraints.node_checks, RowView(state.nodes, rows))
        outcomes.update(zip(checks.tolist(), failures.tolist(), shortages_beside.tolist(), strict=True))
        for own in set(checks.tolist()):
            for (_, failure, shortages), count in kernel.of_rows(rows[checks == own]).items():
                outcomes[own, failure, shortages] -= count
    return outcomes


def refusal_for(cycle: CycleState, outcome: Outcome) -> Refusal | None:
    """That of the first filter to refuse such a node."""
    constraints, (node_check, failure, shortages) = cycle.constraints, outcome
    refusals = []
    for check in constraints.node_checks[node_check : node_check + 1]:
        refusals.append(Refusal(check.plugin, check.reasons, check.resolvable))
    if failure >= 0:
        refusals.append(count_refusal(constraints, failure))
    for plugin in {demand.plugin for bit, demand in enumerate(constraints.demands) if shortages >> bit & 1}:
        refusals.append(shortage_refusal(constraints, plugin, shortages))
    if len(refusals) < 2:
        return refusals[0] if refusals else None
    order = [plugin.name for plugin in cycle.framework.filters]
    return min(refusals, key=lambda refusal: order.index(refusal.plugin))


def count_refusal(constraints: Constraints, failure: int) -> Refusal:
    check = constraints.count_checks[failure // 2]
    if failure % 2:
        return Refusal(check.plugin, (check.missing_key_reason or check.reason,), False)
    return Refusal(check.plugin, (check.reason,), check.kind != Check.OCCUPIED)


def shortage_refusal(constraints: Constraints, plugin: str, shortages: int) -> Refusal:
    unmet = [
        one for bit, one in enumerate(constraints.demands) if shortages >> bit & 1 and one.plugin == plugin
    ]
    resolvable = not shortages & BEYOND_ALLOCATABLE and all(one.resolvable for one in unmet)
    return Refusal(plugin, tuple([one.reason for one in unmet]), resolvable)


def _static_failures(state: State, cycle: CycleState) -> _StaticFailures | None:
    if ANY_ROW in cycle.static_filter.requirements:
        return None
    checks = cycle.constraints.node_checks
    static = _StaticFailures(state.nodes, checks)
    if cycle.constraints.key:  # Its checks may be its own, and then no other pod would find them.
        static.mend()
        return static
    kept = state.topology_counts.derive((_StaticFailures, cycle.static_filter), lambda: static)
    state.topology_counts.charge(kept.mend())
    return kept


def _first_failures(checks: Sequence[NodeCheck], view: View) -> Ints:
    first = np.full(view.size, len(checks), np.int32)
    for index in reversed(range(len(checks))):
        first[~checks[index].nodes.mask(view)] = index
    return first
