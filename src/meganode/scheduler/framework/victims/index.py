"""Which pods on nodes belong to which gang, and which of them are on their way out."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from meganode.scheduler.cache.budgets import Budgets
from meganode.scheduler.cache.nodes import Nodes
from meganode.scheduler.cache.signature import PLACEHOLDER_PRIORITY, Signature
from meganode.scheduler.framework.results import TASK_ANNOTATION, GangLookup, GangRule, PodKey, Victim
from meganode.scheduler.framework.victims.counts import GangCount, Loss

SPARE_ROWS_MAX = 500
"""So many nodes with members above their gangs' minimums are added to a sample of nodes."""
_SPARE_ROWS_PER_GANG = 16
_UNCOUNTED = GangCount(GangRule(0), 1 << 31, {1 << 31: 1})
"""Any member of it may go alone, which is the least that a true count could make it cost."""
_UNTOUCHABLE = GangCount(GangRule(1), 1, {1 << 31: 1})
"""It can lose nobody, and outranks every preemptor."""


@dataclass(slots=True)
class _Gang:
    name: Hashable
    signatures: list[Signature] = field(default_factory=list)
    chosen: int = 0
    minimum: int | None = None
    """As last seen. It only guides the sampling."""


class GangIndex:
    """A gang goes by the `repr` of its name, which is the same in every engine."""

    def __init__(self, nodes: Nodes, budgets: Budgets) -> None:
        self._nodes, self._cache, self._budgets = nodes, nodes.cache, budgets
        self.infos = nodes.cache.pod_infos
        self._lookup: GangLookup | None = None
        self._gangs: dict[str, _Gang] = {}
        self._terminating: set[Signature] = set()
        self._of_several_priorities: set[str] = set()
        self.gang_of: dict[Signature, str] = {}
        """For every active signature that is in a gang."""
        self.chosen: dict[PodKey, tuple[Victim, _Gang]] = {}
        """The members that are victims, until they are gone or their eviction has failed."""
        self.totals: Mapping[str, GangCount] | None = None
        """While set, other engines have members too, and these are the counts of all of them."""
        self.uncounted: set[str] = set()
        """The gangs that were looked for in `totals` and are missing."""

    def set_lookup(self, lookup: GangLookup | None, signatures: Iterable[Signature]) -> None:
        self._lookup = lookup
        for known in (self._gangs, self._terminating, self._of_several_priorities, self.gang_of, self.chosen):
            known.clear()
        for signature in signatures:
            if signature.active:
                self.add(signature)

    def add(self, signature: Signature) -> None:
        if signature.priority == PLACEHOLDER_PRIORITY:  # It must not go with a broken gang.
            return
        if self._lookup is None or (name := self._lookup.name_of(signature)) is None:
            return
        self.gang_of[signature] = text = repr(name)
        gang = self._gangs.setdefault(text, _Gang(name))
        gang.signatures.append(signature)
        if signature.terminating:
            self._terminating.add(signature)
        if signature.priority != gang.signatures[0].priority:
            self._of_several_priorities.add(text)

    def sweep(self) -> None:
        """Forgets the signatures that are no longer active."""
        for signature in [one for one in self.gang_of if not one.active]:
            text = self.gang_of.pop(signature)
            self._terminating.discard(signature)
            self._gangs[text].signatures.remove(signature)
            if not self._gangs[text].signatures:
                del self._gangs[text]
                self._of_several_priorities.discard(text)

    def choose(self, victim: Victim, signature: Signature) -> None:
        if (text := self.gang_of.get(signature)) is not None:
            self.forget(victim.key)
            self.chosen[victim.key] = victim, self._gangs[text]
            self._gangs[text].chosen += 1

    def forget(self, key: PodKey) -> None:
        if entry := self.chosen.pop(key, None):
            entry[1].chosen -= 1

    def chosen_at(self, slot: int) -> Victim | None:
        entry = self.chosen.get(self._cache.keys[slot])
        return entry[0] if entry and entry[0].uid in (self._cache.uids[slot], "") else None

    def is_leaving(self, slot: int) -> bool:
        return self._cache.pod_infos[slot].terminating or self.chosen_at(slot) is not None

    def loss_of(self, signature: Signature, key: PodKey = "") -> Loss:
        task = signature.annotations.get(TASK_ANNOTATION, "")
        return Loss(signature.priority, task, self._budgets.allowances(key, signature))

    def title(self, name: str) -> str:
        """What messages call the gang."""
        return str(self._gangs[name].name)

    def members(self, name: str) -> list[int]:
        """The slots of those that `count` counts."""
        gang = self._gangs.get(name)
        return [slot for one in gang.signatures for slot in self._staying(gang, one)] if gang else []

    def count(self, name: str) -> GangCount:
        """Of this engine's members alone."""
        gang = self._gangs.get(name)
        if gang is None or self._lookup is None:
            return GangCount(None)
        count = GangCount(self._lookup.rule_of(gang.name))
        gang.minimum = count.rule.minimum if count.rule else None
        all_stay = not gang.chosen and self.totals is None
        for one in gang.signatures:
            if not one.terminating and (size := one.pod_count if all_stay else len(self._staying(gang, one))):
                count.add(self.loss_of(one), size)
        return count

    def leaving(self) -> set[int]:
        """The slots of the members that are terminating or chosen, and of any that took a victim's name."""
        cache = self._cache
        slots = {slot for one in self._terminating if one.pod_count for slot in cache.slots_of(one)}
        return slots.union([slot for slot in map(cache.slots.get, self.chosen) if slot is not None])

    def of_several_priorities(self) -> set[str]:
        """The gangs that may have members both below a preemptor and not."""
        return self._of_several_priorities.union(self.totals or ())

    def above_minimum(self, priority: int) -> list[str]:
        """The gangs that may have members to spare for such a preemptor, the lowest priority first."""
        found = []
        for text, gang in self._gangs.items():
            first, size = gang.signatures[0], 0
            if first.priority >= priority or self._lookup is None:
                continue
            for one in gang.signatures:
                size += one.pod_count
            if gang.minimum is None and size and (rule := self._lookup.rule_of(gang.name)):
                gang.minimum = rule.minimum
            if (gang.minimum is not None and size > gang.minimum) or (self.totals and text in self.totals):
                found.append((first.priority, text))
        return [text for _, text in sorted(found)]

    def _staying(self, gang: _Gang, signature: Signature) -> list[int]:
        cache = self._cache
        slots = [] if signature.terminating else cache.slots_of(signature)
        if self.totals is not None:
            # A gang's home also sees the members that are on other engines' nodes.
            slots = [slot for slot in slots if self._nodes.has_row(cache.row_of(slot))]
        return [slot for slot in slots if not self.chosen_at(slot)] if gang.chosen else slots


class GangCounts:
    """The counts that one search for victims has needed so far. No pod may come or go meanwhile."""

    def __init__(self, index: GangIndex, own: str | None = None, spares_all: bool = False) -> None:
        """No member of the gang `own` is a victim. With `spares_all`, neither is one of any other."""
        self.index, self._own, self._spares_all = index, own, spares_all
        self._counts: dict[str, GangCount] = {}

    def of(self, name: str) -> GangCount | None:
        """None if its pods are treated one by one."""
        count, index = self._counts.get(name), self.index
        if count is None:
            count = index.count(name) if index.totals is None else index.totals.get(name)
            if name == self._own or (self._spares_all and (count is None or count.rule)):
                count = _UNTOUCHABLE
            elif count is None:
                index.uncounted.add(name)
                count = _UNCOUNTED
            self._counts[name] = count
        return count if count.rule else None

    def take(self, slots: Iterable[int]) -> None:
        """Counts these pods out, just before they become victims."""
        index, infos = self.index, self.index.infos
        for slot in slots if index.gang_of and index.totals is None else ():
            name = index.gang_of.get(infos[slot])
            if name is not None and not index.is_leaving(slot) and (count := self.of(name)):
                count.add(index.loss_of(infos[slot]), -1)

    def spare_members(self, priority: int) -> Iterator[int]:
        """The slots of some members of gangs that are above their minimums."""
        names = islice(self.index.above_minimum(priority), SPARE_ROWS_MAX)
        spare = (name for name in names if (count := self.of(name)) and count.spare)
        slots = (slot for name in spare for slot in self.index.members(name)[:_SPARE_ROWS_PER_GANG])
        return islice(slots, SPARE_ROWS_MAX)
