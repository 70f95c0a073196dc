"""Shards on a cluster in memory. Their calls are function calls, and time is the rig's."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import count

from meganode.kube.controller.election import Election
from meganode.rpc.status import Code, RpcError
from meganode.scheduler.metrics import Metrics
from meganode.scheduler.offers.local import LocalOffers
from meganode.scheduler.shards.metrics import ShardMetrics
from meganode.scheduler.shards.replica import Replica
from meganode.scheduler.shards.ring import Ring
from meganode.scheduler.shards.service import take_part
from meganode.scheduler.shards.settings import Settings
from tests.support.clock import advance_until
from tests.support.scheduler.scheduler_rig import QUICK, Rig

CONFIG = replace(QUICK, election=Election(name="shards", lease_s=6, renew_deadline_s=4, retry_s=1))


class Process:
    """One replica, and its connection to the cluster. While it is cut off, its calls and bindings wait."""

    def __init__(self, rig, url):
        self.url, self.metrics, self.counts = url, Metrics(), ShardMetrics()
        self.connected, self.held_bindings, self._rig = asyncio.Event(), [], rig
        self.connected.set()
        self.offers = LocalOffers() if rig.makes_offers else None
        self.replica = Replica(self, CONFIG, self.metrics, self.counts, rig.time)
        arguments = (self, CONFIG, self.metrics, Settings(url), self.counts, rig.time, self.offers)
        self.task = asyncio.create_task(take_part(self.replica, url, rig.dial, *arguments))

    def __getattr__(self, name):
        return getattr(self._rig, name)

    def writer(self):
        writer = self._rig.writer()
        bind = writer.bind

        def bind_or_hold(*arguments, **options):
            self.held_bindings.append(lambda: bind(*arguments, **options))
            if self.connected.is_set():
                self.reconnect()

        writer.bind = bind_or_hold
        return writer

    def cut_off(self):
        self.connected.clear()

    def reconnect(self):
        self.connected.set()
        while self.held_bindings:
            self.held_bindings.pop(0)()


class ShardsRig(Rig):
    makes_offers = False

    def __init__(self, **options):
        super().__init__(**options)
        self.processes, self._ports = {}, count(10_000)

    @property
    def ring(self):
        return Ring(self.processes)

    @property
    def leader(self):
        return next((one for one in self.processes.values() if one.metrics.leading), None)

    @property
    def followers(self):
        return [one for one in self.processes.values() if not one.metrics.leading]

    def named(self, prefix, shard, namespace=""):
        """A name that hashes to a shard."""
        ring, names = self.ring, (f"{prefix}{number}" for number in count())
        return next(name for name in names if ring.owner(f"{namespace}/{name}".lstrip("/")) == shard.url)

    def divide_so_that(self, condition, shards):
        """Chooses the addresses, on which the hashing depends."""

        def owner(first):
            return Ring(f"http://127.0.0.1:{port}" for port in range(first, first + shards)).owner

        self._ports = count(next(first for first in count(10_000) if condition(owner(first))))

    def start_shard(self):
        url = f"http://127.0.0.1:{next(self._ports)}"
        self.processes[url] = Process(self, url)

    async def stop_shard(self, process):
        process.reconnect()
        process.task.cancel()
        await self.until(process.task.done)
        del self.processes[process.url]
        with suppress(asyncio.CancelledError):
            await process.task

    async def divided(self):
        """Returns once every shard that is not cut off is at work, and no other owns nodes."""

        def is_so():
            able = [one for one in self.processes.values() if one.connected.is_set()]
            for one in self.processes.values():
                assert not one.task.done(), one.task.result()
            counts = self.leader and (self.leader.counts.present, self.leader.counts.absent)
            return counts == (len(able), 0) and all(one.replica._may_bind() for one in able)

        await advance_until(self.time, is_so)

    @asynccontextmanager
    async def dial(self, url):
        async def call(message):
            if url not in self.processes:
                raise RpcError(Code.UNAVAILABLE, "connection refused")
            process = self.processes[url]
            await process.connected.wait()
            try:
                reply = await process.replica.answer(message)
            except Exception as fault:
                self.faults.append({"exception": fault})
                raise
            await process.connected.wait()
            return reply

        yield call

    @asynccontextmanager
    async def sharded(self, shards):
        self.faults = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self.faults.append(context))
        for _ in range(shards):
            self.start_shard()
        try:
            await self.divided()
            yield list(self.processes.values())
        finally:
            for process in list(self.processes.values()):
                process.reconnect()
                process.task.cancel()
            tasks = [process.task for process in self.processes.values()]
            await self.until(lambda: all(task.done() for task in tasks))
            for fault in self.faults:
                raise fault.get("exception") or AssertionError(fault)
            for task in tasks:
                with suppress(asyncio.CancelledError):
                    await task
