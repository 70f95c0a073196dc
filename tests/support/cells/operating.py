"""The rig as an operator meets it: nodes that are Ready and renew Leases, and commands run as processes."""

from contextlib import asynccontextmanager

from meganode.cells.cell import Connection
from meganode.cells.operations.session import Session
from meganode.errors import MeganodeError
from meganode.kube.types import kinds
from tests.support.cells.rig import Rig
from tests.support.cells.workloads import namespace
from tests.support.scheduler.scheduling import obj


class OperatedRig(Rig):
    async def __aenter__(self):
        await super().__aenter__()
        self.said, self.kubelets = [], {}
        for name, cell in self.cells.items():
            cell.apply(namespace("kube-node-lease"))
            for key in cell.all(kinds.NODES):
                self.set_ready(name, key, "True")
                cell.apply(
                    obj("Lease", key, api_version="coordination.k8s.io/v1", namespace="kube-node-lease")
                )
            self.start_kubelets(name)
        self.server = self.serve()
        await self.advance(1)
        return self

    def set_ready(self, cell, node, status):
        def change(found):
            del found.status.conditions[:]
            found.status.conditions.add(type="Ready", status=status)

        self.cells[cell].edit(kinds.NODES, node, change, status=True)

    def start_kubelets(self, name):
        cell, process = self.cells[name], self.process("kubelets")

        def renew(lease):
            lease.spec.holderIdentity, lease.spec.leaseDurationSeconds = lease.metadata.name, 40
            lease.spec.renewTime.seconds = int(self.clock.time())

        async def heartbeats():
            while True:
                for key in cell.all(kinds.LEASES):
                    if key.startswith("kube-node-lease/"):
                        cell.edit(kinds.LEASES, key, renew)
                await process.sleep(10)

        self.kubelets[name] = process.start(heartbeats())

    def start(self, work, *arguments, **options):
        """Begins `work(session, ...)`. The process's `outcome` is its result, or its error as text."""
        process = self.process("operator")

        @asynccontextmanager
        async def connect(name, _):
            cluster = self.cells[name].connect(process)
            try:
                yield Connection(cluster, self.cells[name].connect_offers(process))
            finally:
                await cluster.close()

        async def main():
            session = Session(self.parent.connect(process), connect, process, self.said.append)
            try:
                process.outcome = await work(session, *arguments, **options)
            except MeganodeError as error:
                process.outcome = str(error)

        return process.start(main())

    async def finish(self, process):
        await self.until(process.task.done, timeout_s=600)
        return process.outcome

    async def run(self, work, *arguments, **options):
        return await self.finish(self.start(work, *arguments, **options))

    async def deploy(self, *workloads, pods):
        self.parent.apply(*workloads)
        await self.until(lambda: len(self.running()) == pods)
        await self.advance(3)
