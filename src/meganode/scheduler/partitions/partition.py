"""Answers for one engine's nodes."""

from collections.abc import Container, Iterable, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import NamedTuple, Protocol

from meganode.runtime.clock import Clock
from meganode.scheduler.engine import (
    PLACEHOLDER_MARK,
    Engine,
    FitError,
    GangRequest,
    Limits,
    Placeholders,
    Preemption,
    Signature,
    kept_off,
)
from meganode.scheduler.partitions import messages as m
from meganode.scheduler.partitions.victim_answers import VictimAnswers
from meganode.scheduler.queue import UNSCHEDULABLE_MAX_S

# Time for a pod that was offered room to be placed, and for `expect` to be told so.
_EXPECTED_S = 120

Member = tuple[Signature, str]
_Evicting = m.Preempt | m.Tabulate | m.Try


class Owner(Protocol):
    """The scheduler that the engine belongs to."""

    def signature_of(self, key: str) -> Signature | None:
        """Of a pending pod that it has given the engine already."""

    def supply(self, shape: m.Shape, count: int) -> list[Member]:
        """Pods for a reservation that lists none."""

    def unbound(self, signatures: set[Signature]) -> Iterable[str]:
        """The keys of such pods whose bindings are under way."""

    def committed(self, nodes: dict[str, str], visitors: Sequence[tuple[m.Pod, Signature]]) -> None:
        """These reservations are now its own to bind or forget."""

    def preempted(self, pods: Sequence[tuple[m.Pod, Signature]], preemption: Preemption) -> None:
        """It must evict the victims, and in the end remove these pods from the engine."""


class _Reservation(NamedTuple):
    deadline: float
    nodes: dict[str, str]
    visitors: list[tuple[m.Pod, Signature]]
    name: str = ""
    """Of the shape whose placeholders these are, or whose placeholders these pods have replaced."""
    freed: list[str] | None = None
    """The nodes of those that were replaced."""


class Partition:
    def __init__(self, engine: Engine, owner: Owner, clock: Clock) -> None:
        self._engine, self._domains, self._owner, self._clock = engine, engine.domains, owner, clock
        self._victims = VictimAnswers(engine, self.visit, owner.preempted)
        self._reservations: dict[int, _Reservation] = {}
        self._placeholders: dict[str, tuple[Placeholders, str]] = {}
        """By the name of their shape, with its example's key."""
        self._hints: dict[str, tuple[FitError, float]] = {}
        self._visitors: set[str] = set()
        self._repelling: Sequence[bytes] = ()
        self._offered: dict[bytes, float] = {}
        self._heeded: Signature | None = None
        self._is_evicting = False

    def answer(self, request: m.Request) -> m.Answer:
        self._heeded = None
        self._is_evicting = isinstance(request, _Evicting) or getattr(request, "evicting", False)
        try:
            if isinstance(request, m.Offer):
                return self._offer(request)
            if isinstance(request, m.Reserve):
                return self._reserve(request)
            if isinstance(request, m.GangQuestion):
                return self._survey(request)
            if isinstance(request, m.VictimRequest):
                return self._victims.answer(request)
            if isinstance(request, m.PlaceholderRequest):
                return self._for_placeholders(request)
            if isinstance(request, m.Explain):
                return self._explain(request)
            if isinstance(request, m.Preempt):
                return self._preempt(request)
            return self._end(request.id, commit=isinstance(request, m.Commit))
        finally:
            if self._visitors:
                self._dismiss_visitors()

    def expire(self, everything: bool = False) -> None:
        """Call this often. It releases the reservations whose deadlines have passed."""
        now = self._clock.monotonic()
        for id in [id for id, one in self._reservations.items() if everything or one.deadline <= now]:
            for key in self._reservations[id].nodes:
                self._engine.forget(key)
            self._end(id, commit=False)
        self._dismiss_visitors()

    def close_except(self, names: Container[str]) -> None:
        """Frees the placeholders of all other shapes, for a partition that may have missed a `Close`."""
        for name, (placeholders, _) in list(self._placeholders.items()):
            if name not in names:
                self._close(name, len(placeholders))

    def without_placeholders(self, keys: Iterable[str]) -> Iterable[str]:
        """No list shows a placeholder, which does not mean that it is gone."""
        return {key for key in keys if PLACEHOLDER_MARK not in key} if self._placeholders else keys

    def expect(self, repelling: Sequence[bytes]) -> None:
        """Takes what `Domains.repelling` gives on all the partitions."""
        now = self._clock.monotonic()
        self._repelling = repelling
        self._offered = {pod: until for pod, until in self._offered.items() if until > now}
        self._domains.expect([*repelling, *self._offered])

    def take_woken(self) -> list[str]:
        """The watched shapes that are worth asking about again."""
        now, might_fit = self._clock.monotonic(), self._engine.might_fit
        woken = [name for name, (hint, until) in self._hints.items() if until < now or might_fit(hint)]
        for name in woken:
            del self._hints[name]
        return woken

    def visit(self, pod: m.Pod) -> Member:
        """Shows the engine another partition's pod, until the end of the next answer."""
        if signature := self._owner.signature_of(pod.key):
            return self._heed(signature, pod.key)
        # An example may be out of date, and must not replace a pod that has a node here.
        key = pod.key if self._engine.node_of(pod.key) is None else f"{pod.key}/"
        [signature], _ = self._engine.update_pods([key], [pod.value])
        if PLACEHOLDER_MARK not in key or key.partition("/")[2] not in self._placeholders:
            self._visitors.add(key)
        if signature is None:
            raise ValueError(f"pod {pod.key} has finished")
        return self._heed(signature, key)

    def _heed(self, signature: Signature, key: str) -> Member:
        """Whatever the request, the pod sees no capacity that is held against it."""
        if signature is not self._heeded:
            self._heeded = signature
            self._engine.holds.heed_for([(signature, key)], self._is_evicting)
        return signature, key

    def _dismiss_visitors(self) -> None:
        engine, visitors, self._visitors = self._engine, self._visitors, set()
        engine.remove_pods(
            key
            for key in visitors
            if not (engine.node_of(key) or self._owner.signature_of(key))
            and not engine.has_node(engine.nominated_node(key) or "")
        )

    def _watch(self, name: str, hint: FitError) -> None:
        self._hints[name] = hint, self._clock.monotonic() + UNSCHEDULABLE_MAX_S

    def _offer(self, request: m.Offer) -> m.Offered:
        domains, pod = self._domains, self.visit(request.shape.example)
        if pod[0].traits and domains.repels(pod[0]):
            # Before any is placed, every partition must stop placing by itself the pods that it repels.
            self._offered[pod[0].projected] = self._clock.monotonic() + _EXPECTED_S
            domains.expect([*self._repelling, *self._offered])
        rules, may_be_first = domains.rules(*pod, self._owner.unbound)
        keys = tuple(sorted({*request.keys, *(rule.key for rule in rules if rule.key and not rule.by_node)}))
        if request.count:
            # Pods that exist find out about nominees when they are reserved, but these may never be.
            placeholders = self._opened(request.shape.name)
            nominees = nullcontext() if placeholders is None else placeholders.beside_nominees()
            with self._engine.surveyor.without_nominees(request.nominees), nominees:
                found = domains.capacity(*pod, keys, request.within, request.count == 1, request.evicting)
        else:
            found = domains.eligible(*pod, keys), [], 0
        if request.watch:
            self._watch(request.shape.name, domains.hint(*pod))
        return m.Offered(keys, *found, rules, may_be_first, self._engine.node_count, domains.footprint(*pod))

    def _survey(self, request: m.GangQuestion) -> m.Answer:
        surveyor = self._engine.surveyor
        if isinstance(request, m.Survey):
            digest, leaves = surveyor.leaves(request.keys)
            located = surveyor.locate(request.keys, request.nodes)
            return m.Surveyed(digest, None if digest in request.known else leaves, located)
        if isinstance(request, m.Total):
            # It names no gang, and some of the room may be held for this one.
            self._engine.holds.heed_for(())
            if request.watch:
                self._watch(request.watch, self._domains.hint_for_any_room())
            return m.Counted([surveyor.total(name, request.empty) for name in request.resources])
        if isinstance(request, m.Inspect):
            pods = list(map(self.visit, request.examples))
            with surveyor.without_nominees(request.nominees):
                hosts = surveyor.hosts(pods, request.keys, request.leaves, request.resources, request.pods)
            return m.Inspected(*hosts)
        pod = self.visit(request.example)
        if isinstance(request, m.Count):
            with surveyor.without_nominees(request.nominees):
                return m.Room(*surveyor.count(pod, request.keys, request.how, request.is_alone))
        with self._domains.as_whole(*pod, {rule.name: rule for rule in request.rules}, request.limits):
            return m.Blamed(dict(surveyor.refusers(pod, request.keys, request.leaves)))

    def _reserve(self, request: m.Reserve) -> m.Reserved:
        placeholders, wanted = self._opened(request.shape.name), sum(count for _, count in request.shares)
        if request.pods:
            members = list(map(self.visit, request.pods))
        elif placeholders is not None:
            members = placeholders.make(wanted)
            self._engine.holds.heed_for(members[:1])
        else:
            members = self._owner.supply(request.shape, wanted)
            self._engine.holds.heed_for(members)
        waiting, counts, nodes = iter(members), [], {}
        with self._engine.surveyor.without_nominees(request.nominees):
            for within, count in request.shares:
                share = [
                    one for one in islice(waiting, count) if self._engine.node_of(one[1].rstrip("/")) is None
                ]
                placed = self._domains.place(share, within, request.limits) if share else {}
                counts.append(len(placed))
                nodes.update(placed)
        visitors = [
            (pod, signature)
            for pod, (signature, key) in zip(request.pods, members, strict=False)
            if key in nodes and key in self._visitors
        ]
        if placeholders is not None:
            placeholders.discard([key for _, key in members if key not in nodes])
        if nodes:
            deadline = self._clock.monotonic() + request.hold_s
            name = "" if placeholders is None else request.shape.name
            self._reservations[request.id] = _Reservation(deadline, nodes, visitors, name)
        return m.Reserved(counts, nodes if request.pods else {})

    def _end(self, id: int, commit: bool) -> bool:
        reservation = self._reservations.pop(id, None)
        if reservation is None:
            return False
        placeholders, are_pods = self._opened(reservation.name), not reservation.name or reservation.freed
        if commit and self._clock.monotonic() < reservation.deadline:
            if are_pods:
                self._owner.committed(reservation.nodes, reservation.visitors)
                return True
            if placeholders is not None:
                placeholders.keep(reservation.nodes)
                return True
        for key in reservation.nodes:
            self._domains.undo(key)
        self._visitors.update([pod.key for pod, _ in reservation.visitors] if are_pods else reservation.nodes)
        if reservation.freed and placeholders is not None:
            self._engine.holds.heed(())
            placeholders.restore(reservation.freed)
        return False

    def _opened(self, name: str) -> Placeholders | None:
        return self._placeholders[name][0] if name in self._placeholders else None

    def _for_placeholders(self, request: m.PlaceholderRequest) -> m.Answer:
        if isinstance(request, m.Take):
            return self._take(request)
        if isinstance(request, m.Close):
            return self._close(request.name, request.most)
        name, example = request.shape.name, request.shape.example
        if isinstance(request, m.Open):
            if name not in self._placeholders:
                self._placeholders[name] = self._engine.placeholders(example.key, example.value), example.key
            return self._placeholders[name][0].is_followed
        if (placeholders := self._opened(name)) is None:
            return ""
        signature, key = self.visit(example)
        if request.rules is None:
            with self._domains.amended([signature], request.limits), placeholders.beside_nominees():
                return placeholders.why_no_more()
        with self._domains.as_whole(signature, key, {one.name: one for one in request.rules}, request.limits):
            return placeholders.why_no_more()

    def _close(self, name: str, most: int) -> bool:
        if (placeholders := self._opened(name)) is not None:
            placeholders.free(most)
            if len(placeholders):
                return False
            self._engine.remove_pods([self._placeholders.pop(name)[1]])
        return True

    def _take(self, request: m.Take) -> m.Taken:
        placeholders, takers, visitors = self._opened(request.name), [], []
        freed, nodes = list[str](), dict[str, str]()
        if placeholders is not None:
            pods = [pod for pod in request.pods if not self._engine.node_of(pod.key)][: len(placeholders)]
            takers = [pod.key for pod in pods]
            if request.replaces:
                members = list(map(self.visit, pods))
                self._engine.holds.heed(())  # The room was not free, so no waiting gang has a right to it.
                freed, nodes = placeholders.replace(members)
                visitors = [
                    (pod, signature)
                    for pod, (signature, key) in zip(pods, members, strict=True)
                    if key in nodes and key in self._visitors
                ]
            else:
                placeholders.free(len(pods))
        deadline, name = self._clock.monotonic() + request.hold_s, request.name if freed else ""
        self._reservations[request.id] = _Reservation(deadline, nodes, visitors, name, freed)
        return m.Taken(takers, nodes, len(placeholders or ()))

    def _explain(self, request: m.Explain) -> m.Explained:
        engine, example = self._engine, request.shape.example
        signature, key = pod = self.visit(example)
        if key != example.key or engine.node_of(key):
            return m.Explained(fits=True)
        with self._domains.as_whole(*pod, {rule.name: rule for rule in request.rules}, request.limits):
            if self._domains.fits(*pod):
                return m.Explained(fits=True)
            with engine.victims.counted(request.gangs) as uncounted:
                # Victims that have gangs are evicted only once every partition has had its say.
                with engine.dry_run(not request.evict or engine.victims.has_gangs):
                    outcome = engine.preempt(*pod)
                gangs = [] if isinstance(outcome, FitError) else engine.victims.gangs_of(outcome.victims)
                if (
                    request.evict
                    and engine.victims.has_gangs
                    and isinstance(outcome, Preemption)
                    and not gangs
                ):
                    outcome = engine.preempt(*pod)
            refusal = outcome if isinstance(outcome, FitError) else engine.fit_error(*pod)
        if request.shape.name and not request.rules:
            self._watch(request.shape.name, refusal)  # It knows better than the offer's what would help.
        if isinstance(outcome, FitError) and (gang := outcome.held_for):
            return m.Explained(message=outcome.message.removesuffix(kept_off("", gang)), held_for=gang)
        if isinstance(outcome, FitError):
            return m.Explained(message=refusal.message, awaits_victims=engine.awaits_victims(key))
        message = f"{refusal.message} {outcome.remark}".rstrip()
        answer = self._chosen([(example, signature)], outcome, request.evict and not gangs, message)
        answer.uncounted, answer.gangs = list(uncounted), gangs
        answer.victims, answer.broken = list(outcome.victims), list(outcome.broken)
        answer.priority = signature.priority
        return answer

    def _preempt(self, request: m.Preempt) -> m.Explained:
        engine, members = self._engine, list(map(self.visit, request.pods))
        if any(engine.awaits_victims(key) for _, key in members):
            return m.Explained(awaits_victims=True)
        if any(engine.node_of(pod.key) for pod in request.pods):
            return m.Explained()
        placed = self._domains.place(members, request.within, Limits())
        for key in placed:
            self._domains.undo(key)
        outcome: Preemption | None = Preemption(placed, ())
        if len(placed) < len(members):
            signatures = {signature for signature, _ in members}
            with (
                self._domains.amended(signatures, Limits(), request.within),
                engine.dry_run(not request.evict),
                engine.victims.counted(request.gangs),
            ):
                outcome = engine.preempt_for_gang(GangRequest("", members, len(members)))
        elif request.evict:  # The room that is free must be kept while other partitions evict.
            for signature, key in members:
                engine.nominate(signature, key, placed[key])
        if outcome is None:
            return m.Explained()
        pods = [(pod, signature) for pod, (signature, _) in zip(request.pods, members, strict=True)]
        return self._chosen(pods, outcome, request.evict, "")

    def _chosen(
        self, pods: list[tuple[m.Pod, Signature]], preemption: Preemption, evict: bool, message: str
    ) -> m.Explained:
        cost = self._engine.cost_of(preemption)
        if evict:
            self._owner.preempted(pods, preemption)
        return m.Explained(False, message, cost, False, dict(preemption.nominations))
