"""The asker's side for pods that do not exist yet: counting, holding and handing over room for copies of one.

The partitions make the copies themselves, as placeholders, so no message grows with their number.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from meganode.scheduler.engine import OCCUPIED, PLACEHOLDER_MARK, Limits, Values
from meganode.scheduler.partitions import messages as m
from meganode.scheduler.partitions.asking import REFUSALS_MAX, Asker, Held, Known, Steps, learn
from meganode.scheduler.partitions.planning import Room, Totals, merge_messages, plan, size

STEP_PODS_MAX = 8192
"""So that a step takes a small part of a shard's deadline."""
_FOLLOWED_STEP_PODS_MAX = 512


@dataclass(frozen=True, slots=True)
class Fit:
    count: int
    message: str = ""
    """Why no more."""


class AbsenceError(Exception):
    """The answer depends on a partition that gave none."""


class Copies:
    """Begin with `open`, and always end with `close`. Only one of its procedures may run at a time."""

    def __init__(self, asker: Asker, namespace: str, pod: bytes) -> None:
        self.name = f"{PLACEHOLDER_MARK}{asker.new_id()}"
        self.held: Counter[str] = Counter()
        """Placeholders, by partition."""
        self._asker, self._shape = asker, m.Shape(self.name, m.Pod(f"{namespace}/{self.name}", 0, pod))
        self._is_followed = False
        self._takers: set[str] = set()

    def open(self) -> Steps[None]:
        self._is_followed = any((yield self._to_all(m.Open(self._shape))))

    def close(self) -> Steps[None]:
        self.held.clear()
        self._takers.clear()
        partitions, request = self._asker.partitions, m.Close(self.name, STEP_PODS_MAX)
        while partitions:
            answers = yield [(partition, request) for partition in partitions]
            partitions = [one for one, is_done in zip(partitions, answers, strict=True) if is_done is False]

    def count(self, limit: int, is_late: Callable[[], bool]) -> Steps[Fit]:
        """How many fit. Where only placing them can tell, it holds room for them until it `is_late`."""
        offers, totals = yield from self._gather(limit)
        if self._is_followed or any(rule.by_node for rule in totals.rules):
            fit = yield from self.hold(limit, is_late)
            if fit.message or fit.count == limit:
                return fit
            offers, totals = yield from self._gather(limit - fit.count)
        return (yield from self._estimate(limit, offers, totals))

    def estimate(self, limit: int) -> Steps[Fit]:
        """At most how many fit. It is exact, except where `count` would place them."""
        return (yield from self._estimate(limit, *(yield from self._gather(limit))))

    def hold(self, count: int, must_stop: Callable[[], bool]) -> Steps[Fit]:
        """Holds room for as many as fit of so many. There is no message if it was told to stop."""
        asker, refusals = self._asker, 0
        known: Known = {}
        step = _FOLLOWED_STEP_PODS_MAX if self._is_followed else STEP_PODS_MAX
        while (left := count - self.held.total()) and not must_stop():
            offers, totals = yield from self._gather(left)
            room = _for_first(totals, asker.room(offers, known))
            if refusals == REFUSALS_MAX or not (shares := plan(totals, room, min(left, step))):
                return Fit(self.held.total(), (yield from self._why_no_more(totals)))
            more, granted = yield from asker.reserve(self._shape, totals, shares, {})
            if more.ids and not all((yield more.ending(m.Commit))):
                raise AbsenceError
            self.held.update(more.counts)
            refusals = 0 if more.ids else refusals + 1
            learn(known, totals, shares, granted, is_kept=bool(more.ids))
        return Fit(self.held.total())

    def take(self, pods: Sequence[m.Pod], replaces: bool) -> Steps[Held]:
        """Gives each of these pods a placeholder's room, unless it has had one. The result is committed."""
        waiting, requests = (pod for pod in pods if pod.key not in self._takers), []
        for partition, left in self.held.items():
            if share := list(islice(waiting, left)):
                take = m.Take(self._asker.new_id(), self.name, share, self._asker.hold_s, replaces)
                requests.append((partition, take))
        held, taken = Held(), []
        for (partition, take), answer in zip(requests, (yield requests) if requests else (), strict=True):
            if answer is None:
                held.lacks_counts = True
            else:
                taken.append((partition, take.id, answer))
        commits = [(partition, m.Commit(id)) for partition, id, _ in taken]
        for (partition, _, answer), is_committed in zip(taken, (yield commits) if taken else (), strict=True):
            held.nodes.update(answer.nodes)
            held.counts[partition] = len(answer.nodes)
            # If the commit was lost, the placeholders are back, and the pods will come again.
            if is_committed:
                self._takers.update(answer.takers)
                self.held[partition] = answer.left
        return held

    def has_room_for(self, key: str) -> bool:
        """A pod whose binding has failed comes again, and must not take another pod's room."""
        return key not in self._takers

    def _to_all(self, request: m.Request) -> list[tuple[str, m.Request]]:
        return [(partition, request) for partition in self._asker.partitions]

    def _gather(self, count: int) -> Steps[tuple[dict[str, m.Offered], Totals]]:
        offers = yield from self._asker.gather(m.Offer(self._shape, count))
        if not offers or (totals := self._asker.add_up(offers)) is None:
            raise AbsenceError
        return offers, totals

    def _estimate(self, limit: int, offers: Mapping[str, m.Offered], totals: Totals) -> Steps[Fit]:
        room = _for_first(totals, self._asker.room(offers, {}))
        capacity = sum(sum(offer.capacities) for offer in offers.values())
        count = self.held.total() + size(plan(_after_first(totals, room), room, limit - self.held.total()))
        if count == limit:
            return Fit(count)
        if count - self.held.total() < capacity:
            rules = "; ".join(sorted(rule.name for rule in totals.rules if not rule.by_node))
            return Fit(count, f"the remaining room is ruled out by {rules}.")
        return Fit(count, (yield from self._why_no_more(None)))

    def _why_no_more(self, totals: Totals | None) -> Steps[str]:
        request = m.WhyNoMore(self._shape, totals and totals.rules, totals.limits if totals else Limits())
        answers = yield self._to_all(request)
        message = merge_messages(filter(None, answers))
        return message if all(answers) else f"{message} A shard of the scheduler did not answer.".lstrip()


def _companion_keys(totals: Totals) -> list[int]:
    """If the first pod decides in which domains the others must join it, the positions of their keys."""
    rules = [rule for rule in totals.rules if rule.kind == OCCUPIED and rule.key and not rule.by_node]
    return [totals.keys.index(rule.key) for rule in rules] if totals.limits.is_first else []


def _for_first(totals: Totals, room: Room) -> Room:
    """The first pod of a set with a required affinity to each other goes where the most can follow."""
    if not (keys := _companion_keys(totals)):
        return room
    sums: Counter[Values] = Counter()
    for domains in room.values():
        for domain, capacity in domains.items():
            values = tuple(domain[at] for at in keys)
            sums[values] += 0 if None in values else capacity
    best = max(sums, key=sums.__getitem__, default=())
    return {
        partition: {one: most for one, most in domains.items() if tuple(one[at] for at in keys) == best}
        for partition, domains in room.items()
    }


def _after_first(totals: Totals, room: Room) -> Totals:
    """The totals with a companion in all the room that `_for_first` has left, where one is missing."""
    if not totals.limits.is_first:
        return totals
    domains = [domain for own in room.values() for domain in own]
    rules = [
        rule._replace(
            counts={(one[totals.keys.index(rule.key)] if rule.key else "") or "": 1 for one in domains}
        )
        if rule.kind == OCCUPIED and not rule.by_node
        else rule
        for rule in totals.rules
    ]
    return Totals(totals.keys, rules, totals.limits._replace(is_first=False))
