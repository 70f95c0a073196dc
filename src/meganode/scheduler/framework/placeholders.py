"""Room for pods that do not exist yet. A *placeholder* is a copy of such a pod that is reserved, never bound.

It is placed as the pod would be, and so counts in every rule as the pod will. It then gets a priority above
any pod's, so that it is nobody's victim, until a real pod replaces it on its node.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, groupby, islice
from operator import itemgetter

import numpy as np

from meganode.scheduler.cache.nodes import Ints
from meganode.scheduler.cache.signature import PLACEHOLDER_PRIORITY, Signature
from meganode.scheduler.framework import placing
from meganode.scheduler.framework.constraints import CountCheck
from meganode.scheduler.framework.cycle_state import CycleState
from meganode.scheduler.framework.cycle_states import CycleStates
from meganode.scheduler.framework.diagnosis import Diagnosis, summary
from meganode.scheduler.framework.domains import Domains
from meganode.scheduler.framework.event_handlers import PodEventHandlers
from meganode.scheduler.framework.results import PodKey
from meganode.scheduler.framework.rules import SKEW, VACANT, Limits, spans

PLACEHOLDER_MARK = "#"
"""In a placeholder's key, and in no pod's."""

Member = tuple[Signature, PodKey]


class Placeholders:
    """Those of one reservation, on one engine's nodes."""

    def __init__(
        self, key: PodKey, pod: bytes, cycles: CycleStates, domains: Domains, handlers: PodEventHandlers
    ) -> None:
        """The engine knows the pod under `key`, as an example, until it is told that it has gone."""
        self._key, self._pod, self._numbers = key, pod, count()
        self._state, self._cycles, self._domains, self._handlers = cycles.state, cycles, domains, handlers
        self._signature = self._show([key])[0][0]
        self._held: list[PodKey] = []

    def __len__(self) -> int:
        return len(self._held)

    @property
    def is_followed(self) -> bool:
        """Whether a plugin looks at each such pod, so that only placing them tells how many fit."""
        return bool(self._signature.followers)

    def make(self, number: int) -> list[Member]:
        """New ones, with no node. Each must be passed to `keep` or to `discard`."""
        return self._show([f"{self._key}{PLACEHOLDER_MARK}{one}" for one in islice(self._numbers, number)])

    def keep(self, keys: Iterable[PodKey]) -> None:
        state, cache = self._state, self._state.cache
        pod = self._example()[0].decode()
        pod.spec.priority = PLACEHOLDER_PRIORITY
        raised = self._handlers.signatures.find(pod.SerializeToString(deterministic=True))
        state.activate(raised)
        for key in keys:
            cache.set_info(cache.slots[key], raised)
            self._held.append(key)

    def discard(self, keys: Iterable[PodKey]) -> None:
        for key in keys:
            self._handlers.remove(key)

    def free(self, most: int) -> None:
        """The last placed go first, which leaves any spread as even as it then was."""
        self.discard([self._held.pop() for _ in range(min(most, len(self._held)))])

    def replace(self, pods: Sequence[Member]) -> tuple[list[str], dict[PodKey, str]]:
        """Frees one for each pod, and reserves the pod there if it fits.

        Returns the freed nodes, and the pods' nodes.
        """
        current, freed, nodes = self._handlers.signatures.current, [], {}
        checked = _shared_checks(self._cycles.pre_filter(*self._example())[0])
        for signature, run in groupby([(current(*pod), pod[1]) for pod in pods], itemgetter(0)):
            keys = [key for _, key in run]
            # A rule that the placeholder passed still holds. Only the whole cluster could check another.
            is_alike = _shared_checks(self._cycles.pre_filter(signature, keys[0])[0]) <= checked
            with self._domains.amended([signature], Limits()):
                for key in keys:
                    freed.append(node := self._state.node_of(self._held[-1]) or "")
                    self._handlers.remove(self._held.pop())
                    if is_alike and self._put(signature, key, node):
                        nodes[key] = node
        return freed, nodes

    def restore(self, nodes: Sequence[str]) -> None:
        """Undoes `replace`, once its pods have left their nodes, wherever there is still room."""
        members = self.make(len(nodes))
        with self._domains.amended({signature for signature, _ in members}, Limits()):
            kept = [one[1] for one, node in zip(members, nodes, strict=True) if self._put(*one, node)]
        self.keep(kept)
        self.discard({key for _, key in members}.difference(kept))

    @contextmanager
    def beside_nominees(self) -> Iterator[None]:
        """Meanwhile the nominees that these pods must leave room for are on their nodes."""
        state, cache, slots = self._state, self._state.cache, []
        for key, nomination in state.nominations.items():
            competes = nomination.signature.priority >= self._signature.priority and key not in cache.slots
            if competes and (row := state.nodes.row_of(nomination.node)) is not None:
                slots.append(cache.put(key, nomination.signature, row))
        try:
            yield
        finally:
            for slot in slots:
                cache.remove(slot)

    def why_no_more(self) -> str:
        """The fit error of the next such pod, if every node had all the copies that it has room for."""
        signature, key = self._example()
        diagnosis = Diagnosis(self._cycles.cycle_of(signature, key), key)
        if not len(rows := diagnosis.feasible):
            return diagnosis.fit_error().message
        return summary(len(self._state.nodes), diagnosis.tally() + Counter(self._ends(diagnosis.cycle, rows)))

    def _ends(self, cycle: CycleState, rows: Ints) -> Mapping[str, int]:
        """For each reason, how many of these rows it will be the first to close."""
        nodes, weight = self._state.nodes, self._state.topology_counts.weight
        for check in cycle.constraints.count_checks:
            if check.kind == VACANT and weight(check.counted.pods, cycle.signature):
                return {check.reason: len(rows)}
        copies = {
            one.reason: nodes.node_index.free_at(rows, nodes.resources.index(one.resource), False)
            // one.amount
            for one in cycle.constraints.demands
            if one.amount
        }
        fewest = np.minimum.reduce(list(copies.values())) if copies else None
        return {reason: int(np.count_nonzero(own == fewest)) for reason, own in copies.items()}

    def _example(self) -> Member:
        return self._handlers.signatures.current(self._signature, self._key), self._key

    def _show(self, keys: list[PodKey]) -> list[Member]:
        signatures, _ = self._handlers.take(keys, [self._pod] * len(keys))
        return [(signature, key) for signature, key in zip(signatures, keys, strict=True) if signature]

    def _put(self, signature: Signature, key: PodKey, node: str) -> bool:
        """The room was the placeholder's, so it is open to the pod even if a nominee waits for it."""
        cycle, rows, excluded = self._cycles.pre_filter(signature, key)
        row = self._state.nodes.row_of(node)
        if row is None or row in excluded or (rows is not None and row not in rows):
            return False
        if cycle.search is None or cycle.search.choose_among([row]) < 0:
            return False
        placing.put(cycle, key, row)
        return True


def _shared_checks(cycle: CycleState) -> set[CountCheck]:
    """Those that `Domains.amended` leaves to whoever knows all the engines' counts."""
    return {check for check in cycle.constraints.count_checks if spans(check) or check.kind == SKEW}
