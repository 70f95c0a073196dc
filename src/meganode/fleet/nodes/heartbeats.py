"""Renews each live node's Lease once a period, spread evenly over the period.

With a period of 10 s and ticks of 50 ms, a million nodes make 200 shares of 5,000, and each tick queues one.
"""

import asyncio
from array import array
from collections.abc import Callable
from functools import partial

import numpy as np

from meganode.fleet import scan
from meganode.fleet.identifiers import random_uids
from meganode.fleet.nodes.table import NodeTable, is_live
from meganode.fleet.template import MessageTemplate
from meganode.fleet.work_queue import BatchQueue, Rows, Sender
from meganode.kube.client.cluster import Cluster, Outcome, Results, Writer
from meganode.kube.node_objects import render_lease
from meganode.kube.storage.layout import NODE_LEASE_NAMESPACE
from meganode.kube.types.kinds import LEASES
from meganode.runtime.clock import REAL_CLOCK, Clock

_TICK_S = 0.05
# kube-apiserver takes so few renewals that a tick costs more than its share of them.
_API_SERVER_TICK_S = 0.1
# While renewals are later than this, other work pauses for a few ticks before each of its batches.
_LATE_TOLERATED_S = 1.0
_YIELD_TICKS_MAX = 5
_BATCH_MAX = 2048
_KEY_PREFIX = NODE_LEASE_NAMESPACE + "/"


class Heartbeats:
    def __init__(
        self,
        cluster: Cluster,
        table: NodeTable,
        period_s: float,
        gateway: Writer | None = None,
        tick_s: float | None = None,
        clock: Clock = REAL_CLOCK,
    ) -> None:
        self.sender = Sender(gateway or cluster.writer(), "renew leases", clock, _BATCH_MAX)
        self.sent = 0
        self._cluster, self._table, self._clock = cluster, table, clock
        tick_s = tick_s or (_TICK_S if cluster.direct or gateway else _API_SERVER_TICK_S)
        self._ticks = max(1, round(period_s / tick_s))
        self._tick_s = period_s / self._ticks
        self._leases = MessageTemplate(partial(render_lease, cluster.direct and gateway is None))
        self._keys = MessageTemplate(lambda name: (_KEY_PREFIX + name).encode(), text=True)
        # A node is in here at most once: `lease_busy` holds from when it is due until it is renewed.
        self._queue: BatchQueue[Rows] = BatchQueue(clock)
        self._in_flight = 0
        self._late_s = self._last_late_s = 0.0

    async def adopt_leases(self) -> None:
        """Takes over the Leases of an earlier run, which saves a conflict and a read for each."""
        async for page in self._cluster.pages(LEASES, namespace=NODE_LEASE_NAMESPACE):
            rows = self._table.index.rows([key.removeprefix(_KEY_PREFIX) for key in page.keys])
            ours = np.flatnonzero(rows >= 0)
            self._remember(
                rows[ours], np.array(page.versions)[ours], [page.values[at] for at in ours.tolist()]
            )

    async def run(self, on_due: Callable[[Rows, float], None]) -> None:
        """`on_due` is told of each live node once a period, as its renewal falls due."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self.send())
            started, tick = self._clock.monotonic(), 0
            while True:
                # After a stall, every node is due once, not once for each period missed.
                tick = max(tick + 1, int((self._clock.monotonic() - started) / self._tick_s) - self._ticks)
                due_at = started + tick * self._tick_s
                if due_at > self._clock.monotonic():
                    await self._clock.sleep(due_at - self._clock.monotonic())
                rows = self._table.share(tick % self._ticks, self._ticks)
                rows = rows[self._table.live(rows)]
                if len(rows):
                    self.renew(rows, due_at)
                    on_due(rows, due_at)

    def renew(self, rows: Rows, due_at: float) -> None:
        rows = rows[~self._table.lease_busy[rows]]
        self._table.lease_busy[rows] = True
        self._table.lease_due_at[rows] = due_at
        self._queue.put(rows)

    async def yield_if_late(self) -> None:
        """Returns at the loop's next turn, or while the heartbeats are late, a little later."""
        await asyncio.sleep(0)
        for _ in range(_YIELD_TICKS_MAX):
            if max(self._queue.wait_s, self._last_late_s if self._in_flight else 0) < _LATE_TOLERATED_S:
                return
            await self._clock.sleep(self._tick_s)

    def take_late_s(self) -> float:
        """The worst lateness since the last call, counting renewals that are still waiting."""
        waiting = self._table.lease_due_at[self._table.lease_busy]
        late_s, self._late_s = self._late_s, 0.0
        return max(late_s, self._clock.monotonic() - float(waiting.min())) if len(waiting) else late_s

    def lease_age_max_s(self) -> float:
        now = self._clock.monotonic()
        return now - float(self._table.lease_renewed_at.min(where=is_live(self._table.state), initial=now))

    async def send(self) -> None:
        """Writes what `renew` has queued, for ever. `run` includes it."""
        table = self._table
        while True:
            rows = await self._queue.take(await self.sender.room())
            live = table.live(rows)
            table.lease_busy[rows[~live]] = False
            exists = table.lease_version[rows] != 0
            if len(missing := rows[live & ~exists]):
                table.lease_uid[missing] = random_uids(len(missing))
                table.lease_created[missing] = self._clock.time()
                self._write(missing, create=True)
            if len(present := rows[live & exists]):
                self._write(present, create=False)

    def _write(self, rows: Rows, *, create: bool) -> None:
        table = self._table
        names = table.name.take(rows)
        seconds, micros = divmod(int(self._clock.time() * 1e6), 1_000_000)
        identities = (table.uid.take(rows), table.lease_uid.take(rows), table.lease_created[rows])
        keys, values = self._keys.fill(names), self._leases.fill(names, *identities, seconds, micros * 1000)
        self._in_flight += 1
        done = self.sender.then(self._written, rows, create, self._clock.monotonic())
        if create:
            self.sender.writer.create(LEASES, keys, values, done)
        else:
            self.sender.writer.update(LEASES, keys, table.lease_version[rows].data, values, done)

    def _written(self, rows: Rows, created: bool, sent_at: float, results: Results) -> None:
        table = self._table
        self._in_flight -= 1
        versions = np.frombuffer(array("q", results.versions), np.int64)
        renewed = rows[versions != 0]
        if len(renewed):
            table.lease_version[renewed] = versions[versions != 0]
            table.lease_renewed_at[renewed] = sent_at
            table.lease_busy[renewed] = False
            self.sent += len(renewed)
            self._last_late_s = self._clock.monotonic() - float(table.lease_due_at[renewed].min())
            self._late_s = max(self._late_s, self._last_late_s)
        if not results.failures:
            return
        changed = rows[_positions(results, Outcome.CONFLICT)]
        if len(changed):
            keys = self._keys.fill(table.name.take(changed))
            self.sender.writer.read(LEASES, keys, self.sender.then(self._reread, changed))
        # When a creation is "not found", it is the namespace that is missing, so it is not repeated at once.
        vanished = rows[[] if created else _positions(results, Outcome.NOT_FOUND)]
        table.lease_version[vanished] = 0
        self._queue.put(vanished)
        self._queue.retry(np.setdiff1d(rows[versions == 0], np.concatenate([changed, vanished])))

    def _reread(self, rows: Rows, results: Results) -> None:
        found = list(results.values)
        self._remember(rows[found], np.array(results.versions)[found], list(results.values.values()))
        self._queue.put(rows[found])
        self._queue.retry(rows[list(results.failures)])

    def _remember(self, rows: Rows, versions: Rows, values: list[bytes | None]) -> None:
        self._table.lease_version[rows] = versions
        self._table.lease_uid[rows], self._table.lease_created[rows] = scan.scan_identities(values)


def _positions(results: Results, outcome: Outcome) -> list[int]:
    return [at for at, failure in results.failures.items() if failure.outcome is outcome]
