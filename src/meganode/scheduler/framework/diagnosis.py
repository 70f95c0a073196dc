"""Says why each node refuses a pod, or how it scores."""

from collections import Counter as Multiset
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meganode.scheduler.cache.nodes import Bools, Ints
from meganode.scheduler.cache.views import RowView
from meganode.scheduler.framework.constraints import NodeCheck
from meganode.scheduler.framework.cycle_state import CycleState
from meganode.scheduler.framework.queueing_hints import PodQueueingHint
from meganode.scheduler.framework.results import Explanation, FilterStatus, FitError, PodKey
from meganode.scheduler.framework.tally import (
    Refusal,
    by_reason,
    count_refusal,
    count_refusals,
    shortage_refusal,
)
from meganode.scheduler.kernels.node_filter import NO_VICTIMS
from meganode.scheduler.kernels.node_search import NodeSearch
from meganode.scheduler.kernels.resources import BEYOND_ALLOCATABLE

NO_VICTIMS_REASON = "No preemption victims found for incoming pod"


class Rejection(NamedTuple):
    plugin: str
    reasons: tuple[str, ...]
    resolvable: bool
    rows: Ints


class Diagnosis:
    """Sorts nodes, or some rows, by the first filter that refuses them.

    Each answer is worked out when first asked for. Only `rejections` and `feasible` must visit each node.

    With `evicting`, each row is filtered as if its pods of lower priority were gone. Checks that only
    Python can repeat are then skipped.
    """

    def __init__(
        self, cycle: CycleState, key: PodKey, rows: Ints | None = None, evicting: bool = False
    ) -> None:
        self.cycle, self._key, self._evicting = cycle, key, evicting
        # A DaemonSet's pod names its node, so the others are counted and not gone through.
        self._unlisted: NodeCheck | None = None
        nodes, named_nodes = cycle.state.nodes, cycle.constraints.named_nodes
        if rows is None and named_nodes is not None and cycle.search is not None:
            rows = nodes.rows_of(named_nodes[1])
            self._unlisted = named_nodes[0] if len(rows) < len(nodes) else None
        self._rows = rows
        self.obstacles: set[str] = set()
        """A post-filter adds the plugins that stood in its way, so that the queueing hint watches them."""

    @cached_property
    def refusals(self) -> Multiset[Refusal]:
        """How many nodes got each."""
        cycle, nodes = self.cycle, len(self.cycle.state.nodes)
        if self._rows is None and not self._evicting and nodes:
            if cycle.constraints.refused is not None:
                plugin, reason = cycle.constraints.refused
                return Multiset({Refusal(plugin, (reason,), False): nodes})
            if cycle.search and (counted := count_refusals(cycle, cycle.search, self._key)) is not None:
                return counted
        refusals: Multiset[Refusal] = Multiset()
        for plugin, reasons, resolvable, rows in self.rejections:
            refusals[Refusal(plugin, reasons, resolvable)] += len(rows)
        if self._unlisted is not None:
            refusals[Refusal(self._unlisted.plugin, self._unlisted.reasons, False)] += nodes - len(
                self._pass.rows
            )
        return refusals

    @property
    def resolvable(self) -> int:
        """How many nodes might take the pod if others were evicted."""
        return sum(count for refusal, count in self.refusals.items() if refusal.resolvable)

    @property
    def rejections(self) -> list[Rejection]:
        return self._pass.rejections

    @cached_property
    def feasible(self) -> Ints:
        return self._pass.rows[self._pass.undecided]

    @cached_property
    def _pass(self) -> "_Pass":
        rows = self.cycle.state.nodes.rows() if self._rows is None else self._rows
        return _Pass(self.cycle, self._key, rows, self._evicting)

    def tally(self) -> Multiset[str]:
        return by_reason(self.refusals)

    def fit_error(self, remark: str = "") -> FitError:
        suffix = remark and f" {remark}"
        cycle, nodes = self.cycle, len(self.cycle.state.nodes)
        plugins = frozenset([refusal.plugin for refusal in self.refusals])
        if not nodes:
            message = "no nodes available to schedule pods"
        elif cycle.constraints.refused is not None and cycle.constraints.failed:
            message = cycle.constraints.refused[1]
        elif cycle.constraints.refused is not None:
            message = f"0/{nodes} nodes are available: {cycle.constraints.refused[1]}.{suffix}"
        else:
            message = summary(nodes, self.tally()) + suffix
        refusers = [plugin for plugin in cycle.framework.filters if plugin.name in plugins | self.obstacles]
        return FitError(
            message, plugins, PodQueueingHint(cycle, self._key, refusers), cycle.constraints.failed
        )

    def explanation(self) -> Explanation:
        cycle, names = self.cycle, self.cycle.state.cache.names
        refusals = {}
        if self._unlisted is not None:
            others = np.setdiff1d(cycle.state.nodes.rows(), self._pass.rows).tolist()
            status = FilterStatus(self._unlisted.plugin, self._unlisted.reasons)
            refusals = {names[row]: status for row in others}
        for rejection in self.rejections:
            status = FilterStatus(rejection.plugin, rejection.reasons)
            refusals.update({names[row]: status for row in rejection.rows.tolist()})
        if not len(self.feasible):
            return Explanation(refusals, {})
        scores = cycle.scores(self.feasible)
        return Explanation(refusals, {names[row]: by_plugin for row, by_plugin in scores.items()})


class _Pass:
    """Puts each of some rows through the filters."""

    def __init__(self, cycle: CycleState, key: PodKey, rows: Ints, evicting: bool) -> None:
        self.cycle, self.rows = cycle, rows
        self.rejections: list[Rejection] = []
        self.undecided = np.ones(len(rows), np.bool_)
        if cycle.constraints.refused is not None:
            plugin, reason = cycle.constraints.refused
            self._refuse(plugin, (reason,), False, self.undecided)
        elif cycle.search is not None:
            self._run_filters(*self._filter(cycle.search, key, evicting), evicting)

    def _filter(self, search: NodeSearch, key: PodKey, evicting: bool) -> tuple[Ints, NDArray[np.int64]]:
        state = self.cycle.state
        below = self.cycle.signature.priority if evicting else None
        failed, shortages = search.filter(self.rows, state.cache, below)
        if state.nominees and len(self.rows):
            nominees = state.nominees
            if len(self.rows) < len(nominees):
                names = [state.cache.names[row] for row in self.rows.tolist()]
                nominees = {name: nominees[name] for name in names if name in nominees}
            priority = self.cycle.signature.priority
            rows, checks, short, _ = search.filter_nominated(state.cache, nominees, priority, key, evicting)
            at = np.minimum(self.rows.searchsorted(rows), len(self.rows) - 1)
            listed = self.rows[at] == rows
            failed[at[listed]], shortages[at[listed]] = checks[listed], short[listed]
        return failed, shortages

    def _run_filters(self, failed: Ints, shortages: NDArray[np.int64], evicting: bool) -> None:
        constraints = self.cycle.constraints
        if evicting:
            self._refuse("DefaultPreemption", (NO_VICTIMS_REASON,), False, failed == NO_VICTIMS)
        if constraints.named_nodes is not None:
            self._apply(constraints.named_nodes[0])
        for plugin in [one.name for one in self.cycle.framework.filters]:
            own_checks = [one for one in constraints.node_checks if one.plugin == plugin]
            self._apply_all([one for one in own_checks if not one.after_counts], evicting)
            for index, check in enumerate(constraints.count_checks):
                for failure in (2 * index, 2 * index + 1) if check.plugin == plugin else ():
                    self._refuse(*count_refusal(constraints, failure), failed == failure)
            self._apply_all([one for one in own_checks if one.after_counts], evicting)
            own = sum(1 << bit for bit, demand in enumerate(constraints.demands) if demand.plugin == plugin)
            if own := own & (BEYOND_ALLOCATABLE - 1):
                for bits in np.unique(shortages[self.undecided & (shortages & own != 0)]).tolist():
                    self._refuse(*shortage_refusal(constraints, plugin, bits), shortages == bits)

    def _apply_all(self, checks: list[NodeCheck], evicting: bool) -> None:
        for check in checks:
            if not (evicting and check.resolvable):
                self._apply(check)
            elif check.evicting is not None:
                self._apply(check._replace(nodes=check.evicting))

    def _apply(self, check: NodeCheck) -> None:
        failing = np.zeros(len(self.rows), np.bool_)
        failing[self.undecided] = ~check.nodes.mask(
            RowView(self.cycle.state.nodes, self.rows[self.undecided])
        )
        self._refuse(check.plugin, check.reasons, check.resolvable, failing)

    def _refuse(self, plugin: str, reasons: tuple[str, ...], resolvable: bool, failing: Bools) -> None:
        failing = failing & self.undecided
        if failing.any():
            self.rejections.append(Rejection(plugin, reasons, resolvable, self.rows[failing]))
            self.undecided &= ~failing


def summary(nodes: int, tally: Mapping[str, int]) -> str:
    """kube-scheduler sorts the entries as text, so 12 comes before 2."""
    entries = sorted(f"{count} {reason}" for reason, count in tally.items() if count)
    return f"0/{nodes} nodes are available: {', '.join(entries)}."
