"""The whole scheduler, on a cluster in memory and a clock that moves only while a test waits."""

import asyncio
import functools
import json
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from meganode.kube.codec.convert import from_json
from meganode.kube.controller.election import Election
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.scheduler import service
from meganode.scheduler.config import Config
from meganode.scheduler.metrics import Metrics
from tests.support.clock import FakeClock
from tests.support.kube.fake_cluster import FakeCluster

QUICK = Config(election=Election(enabled=False), backoff_initial_s=0.01, backoff_max_s=0.04, gather_s=0)
KINDS = {(k.api_version, k.name): k for k in vars(kinds).values() if isinstance(k, kinds.Kind)}


def on_asyncio(test):
    """Runs an async test on the standard loop, where a FakeClock can tell that nothing is left to run."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


class Rig(FakeCluster):
    def __init__(self, **options):
        super().__init__(**options)
        self.time = FakeClock()

    async def until(self, condition, timeout_s=20):
        deadline = self.time.now + timeout_s
        await self.time.advance()
        while not condition():
            assert self.time.now < deadline, f"still not so after {timeout_s} s"
            await self.time.advance(0.005)

    async def settle(self):
        """Runs through many backoffs and ticks, when a test must show that nothing more happens."""
        await self.time.advance(5)

    def add(self, *objects):
        for obj in objects:
            kind, metadata = KINDS[obj["apiVersion"], obj["kind"]], obj["metadata"]
            value = json.dumps(obj).encode() if kind.custom else from_json(getattr(pb, kind.name), obj)
            self.put(kind, value, kinds.object_key(metadata.get("namespace", ""), metadata["name"]))

    def edit(self, kind, key, change):
        """Changes an object in place, so that it keeps its UID."""
        message = getattr(pb, kind.name).FromString(self.objects[kind][key].value)
        change(message)
        self._commit(kind, key, message.SerializeToString())

    def delete_pods(self, *names):
        for name in names:
            self.remove(kinds.PODS, f"default/{name}")

    @property
    def pods(self):
        return {pod.metadata.name: pod for pod in self.decoded(kinds.PODS, pb.Pod).values()}

    @property
    def bound(self):
        return {name: pod.spec.nodeName for name, pod in self.pods.items() if pod.spec.nodeName}

    @property
    def terminating(self):
        return {name for name, pod in self.pods.items() if pod.metadata.HasField("deletionTimestamp")}

    @property
    def events(self):
        return [
            (e.regarding.name, e.type, e.reason, e.note)
            for e in self.decoded(kinds.EVENTS, pb.Event).values()
        ]

    def count(self, verb, kind=kinds.PODS):
        return Counter(request[:2] for request in self.requests)[verb, kind]

    def message(self, name):
        conditions = self.pods[name].status.conditions
        return next((c.message for c in conditions if (c.type, c.status) == ("PodScheduled", "False")), "")

    async def refused(self, name, text=""):
        await self.until(lambda: self.message(name) and text in self.message(name))
        assert name not in self.bound

    async def placed(self, *names):
        await self.until(lambda: self.bound.keys() >= set(names))
        return [self.bound[name] for name in names]

    @asynccontextmanager
    async def scheduling(self, offers=None, **settings):
        """Runs a scheduler, and yields its metrics. An exception in any of its callbacks fails the test."""
        faults, metrics = [], Metrics()
        asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
        task = asyncio.create_task(service.run(self, replace(QUICK, **settings), metrics, self.time, offers))
        try:
            yield metrics
        finally:
            task.cancel()
            await self.until(task.done)
            with suppress(asyncio.CancelledError):
                await task
            for fault in faults:
                raise fault.get("exception") or AssertionError(fault)
