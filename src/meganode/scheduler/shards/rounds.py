"""The leader's rounds: it takes what the shards want, a class at a time, and batches its calls to them."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from meganode.kube.client.cluster import Cluster, ClusterError
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.runtime.clock import Clock
from meganode.scheduler.config import Config
from meganode.scheduler.gangs.holds import HoldPolicy
from meganode.scheduler.offers.admission import Admitter
from meganode.scheduler.offers.ledger import Ledger
from meganode.scheduler.offers.local import LocalOffers
from meganode.scheduler.partitions import messages as offers
from meganode.scheduler.partitions.asking import Asker, Held, Steps, Verdict
from meganode.scheduler.partitions.gang_preemption import hold_gang
from meganode.scheduler.partitions.gangs import Gang, reserve_gang
from meganode.scheduler.partitions.planning import Footprints, Totals
from meganode.scheduler.partitions.victim_gangs import preempt_for_pod
from meganode.scheduler.shards import messages as m
from meganode.scheduler.shards.link import Link
from meganode.scheduler.shards.metrics import ShardMetrics
from meganode.scheduler.shards.ring import Ring

# A class costs the same for one pod as for many, so after a round of many classes pods are left to gather.
_PAUSE_PER_CLASS_S = 0.002
_PAUSE_MAX_S = 1.0
# So that a shard's answer takes a small part of the deadline. A pass over its nodes counts for more.
_CALL_COST_MAX = 256
_PASS_COST = 16
_PASSES = (
    *(offers.Explain, offers.Count, offers.Inspect, offers.Blame),
    *(offers.SumPreemptible, offers.Tabulate, offers.WhyNoMore),
)
# What a shard must learn that it has missed.
_NEWS = (m.Done, m.Wake, offers.Commit, offers.Release, offers.Close)
_T = TypeVar("_T")


class _Job(NamedTuple):
    want: m.Want
    counts: dict[str, int]
    """By home."""


class Rounds:
    def __init__(
        self,
        cluster: Cluster,
        links: Sequence[Link],
        ring: Ring,
        deadline_s: Callable[[], float],
        config: Config,
        counts: ShardMetrics,
        clock: Clock,
    ) -> None:
        self._cluster, self._deadline_s, self._counts, self._clock = cluster, deadline_s, counts, clock
        self._links = {link.url: link for link in links}
        self._asker = Asker(list(self._links), ring.owner, config.election.lease_s)
        self._wants: dict[tuple[str, str], m.Want] = {}
        self._woken: set[str] = set()
        self.holds = HoldPolicy(list(self._links), config.gang_hold_lapse_s)
        self._waiting: dict[str, set[str]] = {}
        """The gangs that wait, by home."""
        self._has_started: set[str] = set()
        self._has_holds = False
        self._news = asyncio.Event()
        self._claimants: list[offers.Pod] = []
        """The last pods that may have been given shared devices."""
        self._scheduler_names = frozenset(profile.scheduler_name for profile in config.profiles)
        self._ledger: Ledger | None = None
        self._offers: LocalOffers | None = None
        self._minor = 0

    def make_offers(self, offers: LocalOffers, minor: int) -> None:
        """Answers a parent's calls, from when all shards have read their shares until `run` ends."""
        self._offers, self._minor = offers, minor

    @property
    def placeholders(self) -> list[str]:
        return self._ledger.shapes if self._ledger else []

    def add(self, link: Link, report: m.Report) -> None:
        self._wants.update({(link.url, want.shape.name): want for want in report.wants})
        self._woken.update(report.woken)
        self.holds.update(report.waiting)
        own = self._waiting.setdefault(link.url, set())
        for name, gang in report.waiting.items():
            (own.add if gang else own.discard)(name)
        if report.repelling is not None:
            self._has_started.add(link.url)
            if self._offers and not self._ledger and len(self._has_started) == len(self._links):
                admission = Admitter(self._cluster, self._minor, self._scheduler_names)
                self._ledger = self._offers.begin(self._asker, admission, self._clock, self._news.set)
        if self._wants or self._woken or self.holds.is_due(self._clock.time()):
            self._news.set()

    @property
    def has_holds(self) -> bool:
        """Whether the gangs that waited at the start have their holds. No shard may decide before that."""
        return self._has_holds or self.holds.is_idle

    def forget(self, link: Link) -> None:
        self._wants = {key: want for key, want in self._wants.items() if key[0] != link.url}
        self.holds.update(dict.fromkeys(self._waiting.pop(link.url, ())))

    async def run(self) -> None:
        try:
            await self._run()
        finally:
            self._offers = None
            if self._ledger:
                self._ledger.end()

    async def _run(self) -> None:
        while await self._news.wait():
            self._news.clear()
            if self._woken:
                wake, self._woken = m.Wake(list(self._woken)), set()
                await self._call([(url, wake) for url in self._links])
            if len(self._has_started) == len(self._links) and self.holds.is_due(now := self._clock.time()):
                await self._drive([self.holds.review(now)])
                self._has_holds = True
            if self._ledger and (task := self._ledger.next_task()):
                await self._drive([task.steps])
                self._news.set()
            jobs = self._take_jobs()
            self._counts.rounds += bool(jobs)
            for _, alike in groupby(jobs, lambda job: job.want.priority):
                await self._round(list(alike))
            await self._clock.sleep(
                min(_PAUSE_MAX_S, _PAUSE_PER_CLASS_S * sum(not job.want.pods for job in jobs))
            )

    def _take_jobs(self) -> list[_Job]:
        jobs: dict[Hashable, _Job] = {}
        wants, self._wants = self._wants, {}
        for (home, name), want in wants.items():
            jobs.setdefault((home, name) if want.pods else name, _Job(want, {})).counts[home] = want.count
        return sorted(jobs.values(), key=lambda job: -job.want.priority)

    async def _round(self, jobs: list[_Job]) -> None:
        jobs = [job for job in jobs if not (job.want.reservation and await self._takes_room(job))]
        alone = [job for job in jobs if job.want.gang or job.want.shares_devices]
        together = [job for job in jobs if not (job.want.gang or job.want.shares_devices)]
        while together:
            together = await self._together(together)
        for job in alone:
            if job.want.shares_devices and not await self._claims_are_known():
                await self._drive([self._finish(job, Held())])
            elif job.want.gang is None:
                await self._together([job])
            else:
                await self._drive([self._place_gang(job, job.want.gang)])
            if job.want.shares_devices and not self._claimants:
                self._claimants = [pod for pods in job.want.pods for pod in pods]

    async def _takes_room(self, job: _Job) -> bool:
        """Gives pods the room of the reservation that they name. Tells whether that ends the job."""
        want = job.want
        copies = self._ledger and self._ledger.room_for(want.reservation, want.shape.example.key)
        if not copies or want.is_trial:
            return False
        pods = [pod for alike in want.pods for pod in alike]
        [held] = await self._drive([copies.take(pods, replaces=want.gang is None)])
        if held.nodes or held.lacks_counts:
            await self._drive([self._finish(job, held)])
        return bool(held.nodes or held.lacks_counts)

    async def _together(self, jobs: list[_Job]) -> list[_Job]:
        """Returns the jobs that had to wait, since their rules count another's pods or the reverse."""
        footprints, later = Footprints(), []

        def place(job: _Job) -> Steps[Totals | None]:
            want = job.want
            if want.pods:
                held = yield from self._asker.hold(want.shape, want.pods[0], want.nominated, (), footprints)
            else:
                held = yield from self._asker.hold_at_home(want.shape, job.counts, footprints)
            if held.is_deferred:
                later.append(job)
            elif held.totals is not None and not held.ids:
                return held.totals
            else:
                yield from self._finish(job, held)
            return None

        outcomes = await self._drive([place(job) for job in jobs])
        # Only now that nothing is held can a pod be called unschedulable.
        refused = [(job, totals) for job, totals in zip(jobs, outcomes, strict=True) if totals is not None]
        verdicts = await self._drive([self._asker.explain(job.want.shape, totals) for job, totals in refused])
        endings = []
        for (job, totals), (verdict, best) in zip(refused, verdicts, strict=True):
            if best is not None:
                [verdict] = await self._drive(
                    [preempt_for_pod(self._asker, job.want.shape, totals, best, verdict.message)]
                )
            endings.append(self._finish(job, Held(), verdict))
        await self._drive(endings)
        return later

    def _place_gang(self, job: _Job, gang: m.GangWant) -> Steps[None]:
        want = job.want
        request = Gang(want.shape.name, want.pods, gang.needs, gang.peer_nodes, want.nominated)
        if want.is_trial:
            outcome = yield from reserve_gang(self._asker, request)
            release = outcome.ending(offers.Release) if isinstance(outcome, Held) else []
            answer = m.Done(want.shape.name, would_fit=isinstance(outcome, Held))
            yield [*release, *((home, answer) for home in job.counts)]
            return
        has_rivals = any(name != want.hold_name for name in self.holds.holds)
        outcome = yield from hold_gang(self._asker, request, want.hold_name if has_rivals else "")
        yield from (
            self._finish(job, outcome) if isinstance(outcome, Held) else self._finish(job, Held(), outcome)
        )

    def _finish(self, job: _Job, held: Held, verdict: Verdict | None = None) -> Steps[None]:
        orders, verdict = held.ending(offers.Commit), verdict or Verdict()
        for home in job.counts:
            why = verdict.message, verdict.nominations, verdict.shortfall, held.lacks_counts
            orders.append((home, m.Done(job.want.shape.name, held.counts.total(), held.nodes, *why)))
        yield orders

    async def _claims_are_known(self) -> bool:
        """Shards learn of each other's allocations by their watches, so each must be seen before the next."""
        version = 0
        try:
            for pod in self._claimants:
                seen = await self._call([(url, m.Sync(pod.key)) for url in self._links])
                if None in seen or -1 in seen:
                    return False
                current = await self._cluster.get(kinds.PODS, pod.key)
                for key in _claims_of(pod.key, current.value if current else pod.value):
                    stored = await self._cluster.get(kinds.RESOURCE_CLAIMS, key)
                    version = max(version, stored.version if stored else 0)
                if min(seen) < version:
                    return False
        except ClusterError:
            return False
        self._claimants = []
        return True

    async def _drive(self, procedures: Sequence[Steps[_T]]) -> list[_T]:
        """Takes all of them a step at a time, so that each step is one call to each shard."""
        results: dict[int, _T] = {}
        inputs: dict[int, Any] = dict.fromkeys(range(len(procedures)))
        while inputs:
            steps = {}
            for at, answers in inputs.items():
                try:
                    steps[at] = procedures[at].send(answers)
                except StopIteration as end:
                    results[at] = end.value
            answered = iter(await self._call([order for step in steps.values() for order in step]))
            inputs = {at: [next(answered) for _ in step] for at, step in steps.items()}
        return [results[at] for at in range(len(procedures))]

    async def _call(self, orders: list[tuple[str, Any]]) -> list[Any]:
        answers: list[Any] = [None] * len(orders)
        batches: dict[str, list[list[int]]] = {}
        costs: dict[str, int] = {}
        for at, (url, order) in enumerate(orders):
            if costs.get(url, _CALL_COST_MAX) >= _CALL_COST_MAX:
                batches.setdefault(url, []).append([])
                costs[url] = 0
            batches[url][-1].append(at)
            is_pass = isinstance(order, _PASSES) or (isinstance(order, offers.Offer) and order.count)
            costs[url] += _PASS_COST if is_pass else 1

        async def call(link: Link) -> None:
            for batch in batches[link.url]:
                if not link.is_present:
                    link.has_missed |= any(isinstance(orders[at][1], _NEWS) for at in batch)
                asked = [orders[at][1] for at in batch]
                found = link.is_present and await link.call(asked, self._deadline_s())
                for at, answer in zip(batch, found or (), strict=False):
                    answers[at] = answer

        if batches:
            await asyncio.gather(*(call(self._links[url]) for url in batches))
        return answers


def _claims_of(key: str, pod: bytes) -> list[str]:
    decoded, namespace = pb.Pod.FromString(pod), kinds.split_key(key)[0]
    claims: list[Any] = [*decoded.spec.resourceClaims, *decoded.status.resourceClaimStatuses]
    claims.append(decoded.status.extendedResourceClaimStatus)
    return [f"{namespace}/{claim.resourceClaimName}" for claim in claims if claim.resourceClaimName]
