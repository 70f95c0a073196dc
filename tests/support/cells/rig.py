"""A parent and its cells in memory, with the real scheduler, on a clock that moves only while a test waits.

    async with Rig(a=4, b=4) as rig:  # two cells of four nodes
        rig.serve()
        rig.parent.apply(deployment("web", 6))
        await rig.until(lambda: len(rig.running()) == 6)
        rig.cells["a"].link.cut()

An exception in any process or callback fails the test at the next wait.
"""

import asyncio
import itertools
import random
from contextlib import asynccontextmanager
from dataclasses import replace

from meganode.cells import cell as cell_types
from meganode.cells import names, profiles, service
from meganode.cells.settings import Settings
from meganode.kube.controller.election import LeaseLostError
from meganode.kube.types import kinds
from meganode.scheduler import service as scheduler_service
from meganode.scheduler.metrics import Metrics
from meganode.scheduler.offers.local import LocalOffers
from tests.support.cells.api_server import ApiServer
from tests.support.cells.connection import Connection
from tests.support.cells.deployment_controller import DeploymentController
from tests.support.cells.offers_connection import OffersConnection
from tests.support.cells.process import Link, Process
from tests.support.cells.stand_ins import GarbageCollector, Kubelets, is_terminating
from tests.support.cells.workloads import namespace
from tests.support.clock import FakeClock, settle
from tests.support.scheduler.scheduler_rig import QUICK
from tests.support.scheduler.scheduling import node, obj

IDENTITY = "parent-1"
NODE_CPUS = 4
_SCHEDULER = replace(QUICK, backoff_initial_s=1, backoff_max_s=10)


class ControlPlane(ApiServer):
    """What a parent and a cell both have. Only `cells serve` comes by `link`, which a test can spoil."""

    def __init__(self, rig, name):
        super().__init__(name, rig.clock)
        self.link, self.sent, self._rig = Link(rig.clock), rig.sent, rig
        self.calls = set()  # The tasks that are answering a parent.
        self.offer_observers = []  # Each is called with the name of a call and its answer.
        self.scheduler = self.offers = None
        GarbageCollector(self)
        self.apply(namespace("default"), namespace("kube-system"), namespace(names.NAMESPACE))

    def connect(self, process):
        return Connection(self, self.link, process, direct=self._rig.direct, sent=self.sent)

    def connect_offers(self, process):
        return OffersConnection(self, process)

    def register(self, cell, labels=None):
        self.apply(profiles.new_profile(cell, labels), obj("Secret", cell, namespace=names.NAMESPACE))

    def serve(self, **settings):
        """Returns the process of a new `cells serve`, and what that answers to a parent above it."""
        process = self._rig.process("parent")

        @asynccontextmanager
        async def connect(name, _):
            cell = self._rig.servers[name]
            cluster = cell.connect(process)
            try:
                yield cell_types.Connection(cluster, cell.connect_offers(process))
            finally:
                await cluster.close()

        served = service.Service(Settings(**settings), process)
        return process.start(served.run(self.connect(process), connect)), served.offers


class Middle(ControlPlane):
    """A parent that is a cell of another. To that one, its `cells serve` is its scheduler."""

    def __init__(self, rig, name):
        super().__init__(rig, name)
        self.apply(namespace("default", {names.OFFERED: "true"}))

    def restart_scheduler(self, **settings):
        if self.scheduler:
            self.scheduler.kill()
        self.scheduler, self.offers = self.serve(identity=f"{IDENTITY}-{self.name}", **settings)


class RigCell(ControlPlane):
    def __init__(self, rig, name, nodes):
        super().__init__(rig, name)
        self.prefix = f"fd00:{len(rig.cells) + 1:x}"
        self.kubelets = Kubelets(self, self.prefix)
        DeploymentController(self)
        self.apply(namespace("default", {names.OFFERED: "true"}))
        self.apply(*(node(f"{name}-{n}", cpu=NODE_CPUS) for n in range(nodes)))
        self.restart_scheduler()

    def restart_scheduler(self):
        """Kills it, so that it forgets its reservations, and starts another."""
        if self.scheduler:
            self.scheduler.kill()
        self.scheduler = process = self._rig.process("scheduler")
        cluster = Connection(self, Link(self.clock), process)
        self.offers = LocalOffers()
        process.start(scheduler_service.run(cluster, _SCHEDULER, Metrics(), process, self.offers))

    def pods(self, app=None):
        """By key, without those that are being deleted."""
        return {
            key: pod
            for key, pod in self.all(kinds.PODS).items()
            if not is_terminating(pod) and app in (None, pod.metadata.labels.get("app"))
        }

    def running(self, app=None):
        return {key: pod for key, pod in self.pods(app).items() if pod.status.phase == "Running"}


class Rig:
    def __init__(self, name="parent", *, direct=False, **nodes_by_cell):
        self.clock, self.direct, self._name = FakeClock(), direct, name
        self.sent = []  # (process, server, verb, kind, key) for each request that `cells serve` has sent
        self.cells, self.middles, self.processes = {}, {}, []
        self._nodes_by_cell, self._errors, self._serials = nodes_by_cell, [], itertools.count(1)

    async def __aenter__(self):
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self._errors.append(context.get("exception") or AssertionError(context))
        )
        self.parent = ControlPlane(self, self._name)
        for name, nodes in self._nodes_by_cell.items():
            self.add_cell(name, nodes)
        await self.advance()
        return self

    async def __aexit__(self, error_type, *_):
        for process in self.processes:
            process.kill()
        await settle()
        if error_type is None:
            self._raise_errors()

    def add_cell(self, name, nodes, labels=None, parent=None):
        self.cells[name] = cell = RigCell(self, name, nodes)
        (parent or self.parent).register(name, labels)
        return cell

    def add_middle(self, name, **nodes_by_cell):
        """A cell that is the parent of these. They join `cells`, and it joins `middles`."""
        self.middles[name] = middle = Middle(self, name)
        self.parent.register(name)
        for cell, nodes in nodes_by_cell.items():
            self.add_cell(cell, nodes, parent=middle)
        return middle

    @property
    def servers(self):
        return {self.parent.name: self.parent, **self.middles, **self.cells}

    def serve(self, **settings):
        """Starts `cells serve` with these Settings, and returns its process."""
        process, self.offers = self.parent.serve(**{"identity": IDENTITY, **settings})
        return process

    def process(self, program):
        """A new process, for the caller to `start`. Its name is the actor of its writes."""
        self.processes.append(process := Process(f"{program}-{next(self._serials)}", self.clock))
        return process

    def checked(self, observer, *arguments):
        """Wraps an observer, so that what it raises fails the test and does not reach the writer."""

        def observe(*more):
            try:
                observer(*arguments, *more)
            except Exception as error:
                self._errors.append(error)

        return observe

    def delay_messages(self, seed, delay_max_s=0.5):
        """From now on each message to or from `cells serve` takes a random time, most of them little."""
        rng = random.Random(seed)
        for server in self.servers.values():
            server.link.delay_s = lambda: delay_max_s * rng.random() ** 4

    def running(self, app=None):
        """The running pods of all cells, by cell and key."""
        return {
            (name, key): pod for name, cell in self.cells.items() for key, pod in cell.running(app).items()
        }

    def spread(self, app=None):
        """How many pods run in each cell that has any."""
        return {name: len(pods) for name, cell in self.cells.items() if (pods := cell.running(app))}

    async def advance(self, seconds=0):
        await self.clock.advance(seconds)
        self._raise_errors()

    async def until(self, condition, timeout_s=120):
        deadline = self.clock.now + timeout_s
        await self.advance()
        while not condition():
            assert self.clock.now < deadline, f"still not so after {timeout_s} s"
            await self.advance(0.5)

    def _raise_errors(self):
        for process in [one for one in self.processes if one.task and one.task.done()]:
            self.processes.remove(process)
            if not process.task.cancelled() and (error := process.task.exception()):
                # A leader that has lost its Lease is meant to exit.
                rest = ExceptionGroup(f"{process.name} failed", [error]).split(LeaseLostError)[1]
                self._errors += [rest] if rest else []
        if self._errors:
            raise self._errors.pop(0)
