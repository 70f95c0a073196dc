"""Decides which shards share the nodes, and makes sure that a node never has two owners.

A shard binds only under a *grant*, which each of the leader's calls renews and which never outlasts the
leader's own Lease. When the members change, the epoch ends:

    1. A member that does not answer is waited for until its grant has run out. The others work meanwhile.
    2. The others are stopped, and say whether all their bindings have been answered.
    3. Unless all did, every pending pod is fenced, since a Binding may still be on its way.
    4. The new members read their shares afresh.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from meganode.kube.client.cluster import Cluster
from meganode.kube.controller.election import Elector
from meganode.runtime.clock import Clock
from meganode.scheduler.config import Config
from meganode.scheduler.fencing import fence_pending_pods
from meganode.scheduler.metrics import Metrics
from meganode.scheduler.offers.local import LocalOffers
from meganode.scheduler.service import DRAIN_S
from meganode.scheduler.shards import messages as m
from meganode.scheduler.shards.link import Link
from meganode.scheduler.shards.members import Members
from meganode.scheduler.shards.metrics import ShardMetrics
from meganode.scheduler.shards.ring import Ring
from meganode.scheduler.shards.rounds import Rounds
from meganode.scheduler.shards.settings import Settings

SHARDS_MAX = 256
_POLL_S = 0.2
_TICK_S = 0.05
# Shards that start together should not cause an epoch each.
_GATHER_S = 0.5
# Standing in for a shard costs the others a list of the pods, so a moment's absence is let pass.
_STAND_IN_AFTER_S = 0.5
# A gang travels and is reserved whole. Under a fixed deadline a large one would be cut short at every try.
_GANG_POD_S = 0.0001
_log = logging.getLogger(__name__)

Dial = Callable[[str], AbstractAsyncContextManager[m.Call]]


class Leader:
    def __init__(
        self,
        cluster: Cluster,
        config: Config,
        settings: Settings,
        dial: Dial,
        metrics: Metrics,
        counts: ShardMetrics,
        clock: Clock,
        offers: LocalOffers | None = None,
    ) -> None:
        self._cluster, self._config, self._settings, self._dial = cluster, config, settings, dial
        self._metrics, self._counts, self._clock = metrics, counts, clock
        self._elector = Elector(cluster, config.lease_key, config.election, clock=clock)
        self._offers = offers
        if offers:
            offers.is_leading = self._elector.is_leading
        self._members = Members(cluster, config, clock)
        self._links: dict[str, tuple[Link, asyncio.Task[None]]] = {}
        self._ignored: set[str] = set()
        self._owners: list[Link] = []
        self._rounds: Rounds | None = None
        self._joined: list[tuple[int, ...]] = []
        self._is_settled = False
        """Whether every binding of earlier epochs has landed or never will."""

    async def run(self) -> None:
        """Stands by, and then leads until cancelled. Losing the Lease raises, as in `service.run`."""
        await self._elector.run(self._lead, may_release=lambda: self._is_settled and not self._owners)

    async def _lead(self, tasks: asyncio.TaskGroup) -> None:
        self._metrics.leading, self._is_settled = True, not self._elector.took_over
        tasks.create_task(self._members.follow())
        await self._members.wait_for_sync()
        rounds: asyncio.Task[None] | None = None
        try:
            while True:
                members = await self._next_members()
                if rounds:
                    rounds.cancel()
                await self._stop([link for link, _ in self._links.values()])
                took_over = not self._is_settled
                if took_over:
                    names = {profile.scheduler_name for profile in self._config.profiles}
                    report = partial(setattr, self._metrics, "obstacle")
                    await fence_pending_pods(self._cluster, names, report, self._clock)
                    self._metrics.obstacle, self._is_settled = "", True
                if members := [link for link in members if link.is_present and not link.epoch]:
                    ring = await self._start(members, took_over)
                    self._rounds = Rounds(
                        self._cluster,
                        members,
                        ring,
                        self._deadline_s,
                        self._config,
                        self._counts,
                        self._clock,
                    )
                    if self._offers:
                        minor = max(link.report.minor for link in members if link.report)
                        self._rounds.make_offers(self._offers, minor)
                    self._metrics.holds = self._rounds.holds
                    rounds = tasks.create_task(self._rounds.run())
        finally:
            if self._elector.is_leading():
                with contextlib.suppress(TimeoutError):
                    async with self._clock.timeout(DRAIN_S + self._settings.deadline_s):
                        await self._stop(self._owners)
            # The links outlive the term's other tasks, so that the shards can be stopped.
            for _, task in self._links.values():
                task.cancel()

    async def _next_members(self) -> list[Link]:
        """Returns when the epoch must end, and may."""
        wanted: list[Link] = []
        since = 0.0
        while True:
            await self._clock.sleep(_TICK_S)
            urls, now = self._members.urls, self._clock.monotonic()
            self._follow_members(urls)
            present = [link for link in self._owners if link.is_present]
            self._counts.present, self._counts.absent = len(present), len(self._owners) - len(present)
            links = [link for link, _ in self._links.values()]
            able = [
                link
                for link in links
                if link.is_present and link.url in urls and link.report and not link.report.is_leaving
            ]
            since, wanted = since if able == wanted else now, able
            is_outdated = any(link.report and link.report.is_outdated for link in present)
            # Until all have read their nodes, the next epoch could lack some slots that must be joined.
            if reports := self._full_reports():
                self._joined = list({slots for report in reports for slots in report.joined})
                is_outdated |= any(report.divides_host for report in reports)
            if (set(able) != set(self._owners) or is_outdated) and all(map(self._can_stop, self._owners)):
                is_steady = now > since + _GATHER_S and all(link.has_answered for link in links)
                if is_steady or not set(able) >= set(self._owners):
                    return able

    def _deadline_s(self) -> float:
        pods = max((link.report.largest_gang for link in self._owners if link.report), default=0)
        return self._settings.deadline_s + min(pods * _GANG_POD_S, self._config.election.lease_s / 3)

    def _can_stop(self, link: Link) -> bool:
        return link.is_present or self._clock.monotonic() > link.heard_at + self._config.election.lease_s

    def _follow_members(self, urls: set[str]) -> None:
        for url, (link, task) in list(self._links.items()):
            if task.done():
                task.result()
            if url not in urls and not link.epoch:
                del self._links[url]
                task.cancel()
        self._ignored &= urls
        for url in sorted(urls - self._links.keys() - self._ignored):
            is_full = len(self._links) >= SHARDS_MAX
            if problem := f"there are {SHARDS_MAX} already" if is_full else self._settings.why_not_dial(url):
                _log.warning("ignoring shard %s: %s", url, problem)
                self._ignored.add(url)
            else:
                link = Link(url, self._elector.remaining_s, self._counts, self._clock)
                self._links[url] = link, asyncio.create_task(self._poll(link))

    async def _stop(self, links: list[Link]) -> None:
        async def stop(link: Link) -> None:
            answers = None
            while answers is None and (link.is_present or (link.epoch and not self._can_stop(link))):
                if (answers := await link.call([m.Stop()], DRAIN_S + self._settings.deadline_s)) is None:
                    await self._clock.sleep(_TICK_S)
            if link.epoch and not (answers and answers[0] == link.epoch):
                self._is_settled = False
            link.epoch = ""

        self._rounds = self._metrics.holds = None
        await asyncio.gather(*map(stop, links))
        self._owners = []

    async def _start(self, members: list[Link], took_over: bool) -> Ring:
        _log.info("dividing the nodes among %d shards", len(members))
        minor = max(link.report.minor for link in members if link.report)
        joined = self._joined
        start, epoch = m.Start([link.url for link in members], took_over, minor, joined), uuid.uuid4().hex
        self._owners = members
        for link in members:
            link.epoch, link.report = epoch, m.Report(minor, False)
        await asyncio.gather(*(link.call([start], self._config.election.lease_s) for link in members))
        return Ring(start.shards, joined)

    def _full_reports(self) -> list[m.Report]:
        """Empty until every shard has read its share."""
        reports = [one.report for one in self._owners if one.report and one.report.repelling is not None]
        return reports if len(reports) == len(self._owners) else []

    async def _poll(self, link: Link) -> None:
        async with self._dial(link.url) as link.send:
            while True:
                epoch, rounds = link.epoch, self._rounds
                poll = self._news_for(link) if rounds and epoch else m.Poll(_POLL_S)
                poll.missed, link.has_missed = link.has_missed, False
                if poll.missed and rounds:
                    rounds.forget(link)
                    poll.placeholders = rounds.placeholders
                poll.wait_s *= link.is_present
                answers = await link.call([poll], poll.wait_s + self._deadline_s())
                if answers is None:
                    await self._clock.sleep(_POLL_S)
                elif link.epoch == epoch:
                    link.report = answers[0]
                    if self._rounds and epoch:
                        self._rounds.add(link, answers[0])

    def _news_for(self, link: Link) -> m.Poll:
        poll, now = m.Poll(_POLL_S), self._clock.monotonic()
        reports = [one.report for one in self._owners if one.report and one.report.repelling is not None]
        is_sound = len(reports) == len(self._owners) and not any(one.divides_host for one in reports)
        if is_sound and self._rounds and self._rounds.has_holds:
            poll.repelling = list({pod for report in reports for pod in report.repelling or ()})
        absent = [one for one in self._owners if not one.is_present and one is not link]
        poll.absent = [one.url for one in absent if now > one.absent_since + _STAND_IN_AFTER_S]
        poll.guests = None if absent else [key for report in reports for key in report.guests]
        return poll
