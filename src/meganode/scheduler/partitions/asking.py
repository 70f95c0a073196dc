"""The asker's side: gather offers, reserve optimistically, and go round again if that is refused.

Each procedure is a generator. It yields requests for partitions and is sent their answers, with None for a
partition that gave none in time, so whoever drives many at once can send each partition one batch.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from meganode.scheduler.engine import Limits, Shortfall, Values, Within, kept_off
from meganode.scheduler.partitions import messages as m
from meganode.scheduler.partitions.leaves import Leaves
from meganode.scheduler.partitions.planning import (
    Footprints,
    Room,
    Totals,
    add_up,
    despite_absence,
    merge_messages,
    plan,
    size,
)

REFUSALS_MAX = 8
"""After so many refused reservations the pods wait for another round."""

_T = TypeVar("_T")
Steps: TypeAlias = Generator[list[tuple[str, Any]], list[Any], _T]
Known = dict[tuple[str, Values], int]
"""What refusals have shown some partitions' domains to hold, whatever their offers say."""


@dataclass(slots=True)
class Held:
    """Reservations that have yet to be committed or released."""

    ids: list[tuple[str, int]] = field(default_factory=list)
    nodes: dict[str, str] = field(default_factory=dict)
    """By pod, for pods that were listed."""
    counts: Counter[str] = field(default_factory=Counter)
    """By partition."""
    totals: Totals | None = None
    """Set if every partition made an offer, and together they had room for no more."""

    is_deferred: bool = False
    """Whether it must wait for the shapes that are being placed now."""
    lacks_counts: bool = False
    """Whether it must wait for a partition that did not answer."""

    def add(self, other: "Held") -> None:
        self.ids += other.ids
        self.nodes.update(other.nodes)
        self.counts.update(other.counts)

    def ending(self, request: type[m.Commit | m.Release]) -> list[tuple[str, Any]]:
        return [(partition, request(id)) for partition, id in self.ids]


@dataclass(slots=True)
class Verdict:
    """With no message, nothing is known for certain, and the pods must be tried again."""

    message: str = ""
    nominations: dict[str, str] | None = None
    """All that these pods now have. None leaves them as they were."""
    shortfall: Shortfall | None = None


class Asker:
    def __init__(self, partitions: Sequence[str], owner_of: Callable[[str], str], hold_s: float) -> None:
        """`owner_of` tells the partition of a node."""
        self.partitions, self.owner_of, self.hold_s = partitions, owner_of, hold_s
        self._ids = count(1)
        self.leaves: dict[tuple[str, ...], Leaves] = {}
        """By the keys of a topology's levels."""

    def new_id(self) -> int:
        return next(self._ids)

    def gather(self, request: m.Offer) -> Steps[dict[str, m.Offered]]:
        while True:
            answers = yield [(partition, request) for partition in self.partitions]
            offers = {one: offer for one, offer in zip(self.partitions, answers, strict=True) if offer}
            keys = {offer.keys for offer in offers.values()}
            if len(keys) <= 1:
                return offers
            # One of them knows of a rule that the others have not heard of.
            request = replace(request, keys=tuple(sorted(set().union(*keys))))

    def hold_at_home(self, shape: m.Shape, waiting: Mapping[str, int], others: Footprints) -> Steps[Held]:
        """For pods that wait in the partitions themselves, and are likely to fit there."""
        offers = yield from self.gather(m.Offer(shape, 0))
        if (totals := self.add_up(offers)) is None:
            return Held(lacks_counts=True)
        if not others.admit(offers.values()):
            return Held(is_deferred=True)
        waiting, turn = {one: most for one, most in waiting.items() if one in offers}, next(self._ids)
        room = {one: dict.fromkeys(_turned(offers[one].domains, turn), waiting[one]) for one in waiting}
        shares = plan(totals, room, sum(waiting.values()), waiting)
        return (yield from self.reserve(shape, totals, shares, {}))[0]

    def hold(
        self,
        shape: m.Shape,
        pods: Sequence[m.Pod],
        nominated: Mapping[str, str],
        within: Within = (),
        others: Footprints | None = None,
        nominees: Sequence[str] = (),
    ) -> Steps[Held]:
        """Reserves as many of the pods as fit anywhere. `nominated` has the nodes that some are waiting for.

        `others` are the shapes that are being placed at the same time. Without it, the shape is not watched.
        The room that is kept for `nominees` is open to all these pods.
        """
        held, refusals = Held(), 0
        known: Known = {}
        while (left := [pod for pod in pods if pod.key not in held.nodes]) and refusals < REFUSALS_MAX:
            shape = m.Shape(shape.name, left[0])
            request = m.Offer(shape, len(left), tuple(dict(within)), within, watch=others is not None)
            request.nominees = list(nominees)
            offers = yield from self.gather(request)
            if others is not None and not others.admit(offers.values()):
                return Held(is_deferred=True)
            others = None
            if (totals := self.add_up(offers)) is None:
                break
            homes = {pod.key: self.owner_of(nominated[pod.key]) for pod in left if pod.key in nominated}
            room = self.room(offers, known)
            shares = plan(totals, room, len(homes), Counter(homes.values())) if homes else {}
            if not (shares := shares or plan(totals, room, len(left))):
                held.totals = totals if len(offers) == len(self.partitions) else None
                break
            more, granted = yield from self.reserve(
                shape, totals, shares, deal(left, shares, homes), nominees
            )
            held.add(more)
            refusals += not more.ids
            learn(known, totals, shares, granted, is_kept=bool(more.ids))
        return held

    def hold_shares(
        self, shape: m.Shape, shares: Iterable[tuple[str, Within, list[m.Pod]]], nominees: list[str]
    ) -> Steps[Held]:
        """Reserves pods in given partitions and domains, in one step. No rule of theirs may span those."""
        requests: dict[str, m.Reserve] = {}
        for partition, within, pods in shares:
            if partition not in requests:
                requests[partition] = m.Reserve(
                    next(self._ids), shape, [], Limits(), self.hold_s, [], nominees
                )
            requests[partition].shares.append((within, len(pods)))
            requests[partition].pods += pods
        held = Held([(partition, request.id) for partition, request in requests.items()])
        for partition, answer in zip(requests, (yield list(requests.items())), strict=True):
            held.lacks_counts |= not answer
            held.nodes.update(answer.nodes if answer else ())
            held.counts[partition] = len(answer.nodes) if answer else 0
        return held

    def room(self, offers: Mapping[str, m.Offered], known: Mapping[tuple[str, Values], int]) -> Room:
        """The partition with the best node comes first."""
        turn, room = next(self._ids), {}
        for partition in sorted(_turned(list(offers), turn), key=lambda one: -offers[one].score):
            if domains := _turned(
                list(zip(offers[partition].domains, offers[partition].capacities, strict=True)), turn
            ):
                room[partition] = {one: min(most, known.get((partition, one), most)) for one, most in domains}
        return room

    def explain(self, shape: m.Shape, totals: Totals) -> Steps[tuple[Verdict, str | None]]:
        """For a pod that `hold` found no room for. Also gives the best partition to preempt in, if any."""
        request = m.Explain(shape, totals.rules, totals.limits)
        return self.judge(shape, (yield [(partition, request) for partition in self.partitions]))

    def judge(self, shape: m.Shape, answers: Sequence[m.Explained]) -> tuple[Verdict, str | None]:
        """Takes each partition's answer to `Explain`."""
        if not all(answers) or any(answer.fits for answer in answers):
            return Verdict(), None
        if waiting := [answer.message for answer in answers if answer.awaits_victims]:
            _, word, remark = waiting[0].partition(" preemption: ")
            return Verdict(_without_preemption(answers) + word + remark), None
        if gang := next((answer.held_for for answer in answers if answer.held_for), ""):
            # A gang's own message says it for a member, whose shape has no name.
            message = _without_preemption(answers)
            return Verdict(kept_off(message, gang) if shape.name else message, {}), None
        costs = [(one.cost, at) for at, one in enumerate(answers) if one.cost is not None]
        if costs:
            best = min(costs)[1]
            _, word, remark = answers[best].message.partition(" preemption: ")
            return Verdict(_without_preemption(answers) + word + remark), self.partitions[best]
        return Verdict(merge_messages(answer.message for answer in answers), {}), None

    def add_up(self, offers: Mapping[str, m.Offered]) -> Totals | None:
        totals = add_up(list(offers.values()))
        return totals if len(offers) == len(self.partitions) else despite_absence(totals)

    def reserve(
        self,
        shape: m.Shape,
        totals: Totals,
        shares: Room,
        pods: Mapping[str, list[m.Pod]],
        nominees: Sequence[str] = (),
    ) -> Steps[tuple[Held, Room]]:
        """What was granted is kept only if the rules allow it without the rest."""
        held, requests = Held(), []
        for partition, domains in shares.items():
            wanted = [(tuple(zip(totals.keys, one, strict=True)), most) for one, most in domains.items()]
            request = m.Reserve(
                next(self._ids),
                shape,
                wanted,
                totals.limits,
                self.hold_s,
                pods.get(partition, []),
                list(nominees),
            )
            requests.append((partition, request))
            held.ids.append((partition, request.id))
        granted: Room = {}
        for (partition, domains), answer in zip(
            shares.items(), (yield requests) if requests else (), strict=True
        ):
            granted[partition] = dict(zip(domains, answer.counts, strict=True)) if answer else {}
            held.counts[partition] = sum(granted[partition].values())
            held.nodes.update(answer.nodes if answer else ())
        held.ids = [(one, id) for one, id in held.ids if held.counts[one] or not granted[one]]
        total = held.counts.total()
        is_known = all(granted.values())
        if granted != shares and (not is_known or size(plan(totals, granted, total)) < total):
            yield held.ending(m.Release)
            return Held(), granted
        return held, granted


def learn(known: Known, totals: Totals, shares: Room, granted: Room, is_kept: bool) -> None:
    if is_kept and totals.rules:
        known.clear()  # The new pods change what the rules allow.
        return
    for partition, domains in shares.items():
        for domain, asked in domains.items():
            if (got := granted[partition].get(domain, 0)) < asked:
                known[partition, domain] = 0 if is_kept else got


def deal(pods: Sequence[m.Pod], shares: Room, homes: Mapping[str, str]) -> dict[str, list[m.Pod]]:
    """Gives each partition as many pods as its shares hold, and first those whose home it is."""
    wanted = {partition: sum(domains.values()) for partition, domains in shares.items()}
    dealt: dict[str, list[m.Pod]] = {partition: [] for partition in shares}
    rest = []
    for pod in pods:
        if (home := homes.get(pod.key, "")) in dealt and len(dealt[home]) < wanted[home]:
            dealt[home].append(pod)
        else:
            rest.append(pod)
    for partition, own in dealt.items():
        more = wanted[partition] - len(own)
        own += rest[:more]
        del rest[:more]
    return dealt


def _without_preemption(answers: Iterable[m.Explained]) -> str:
    return merge_messages(answer.message.partition(" preemption: ")[0] for answer in answers)


def _turned(items: list[_T], turn: int) -> list[_T]:
    """Ties rotate, so that equal domains fill evenly. Turns are scrambled, as they come at regular steps."""
    at = (turn * 2654435761 >> 16) % max(1, len(items))
    return items[at:] + items[:at]
