"""Starts an attempt whose placement is written: commits its room everywhere, and only then creates pods.

Index 0 goes first, and the others once its address is in the record. Each step may be repeated, so a new
leader simply does them all again.
"""

import asyncio
from collections.abc import Callable, Mapping

from meganode.cells.jobs import pods, torchrun
from meganode.cells.jobs.attempt import Attempt, Cost, Ending, Gang, Share, part_of
from meganode.cells.jobs.cell_pods import CellPods
from meganode.cells.jobs.context import Context
from meganode.cells.jobs.lifecycle import Progress
from meganode.cells.jobs.pod_states import SharePods
from meganode.kube.client.cluster import ClusterError
from meganode.kube.registry import pod as pod_registry
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb

_RENEW_S = 5
_RETRY_S = 1


def gang_of(job: pb.Job, attempt: Attempt) -> Gang:
    if part := part_of(job):
        return Gang(part.name, part.size, attempt.id, part.port, part.first, attempt.address)
    port = torchrun.port_of(job.metadata.uid, attempt.number)
    return Gang(job.metadata.name, job.spec.completions, attempt.id, port, 0, attempt.address)


def pods_of(cell: CellPods, job: pb.Job, attempt: Attempt, share: Share) -> SharePods:
    namespace = job.metadata.namespace
    prefix, key = f"{namespace}/{gang_of(job, attempt).name}", f"{namespace}/{job.metadata.name}"
    return cell.informer.share(prefix, key, attempt.id, share)


class Start:
    def __init__(self, context: Context, job: pb.Job, attempt: Attempt, wake: Callable[[], None]) -> None:
        self.id = attempt.id
        self._context, self._wake, self._shares = context, wake, attempt.shares
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._lapsed: dict[str, str] = {}
        self._uncommitted: set[str] = set()
        if not part_of(job):  # The top of a tree keeps the reservation for all.
            for share in attempt.shares:
                self._uncommitted.add(share.cell)
                self._tasks[share] = context.tasks.create_task(self._keep_room(share))

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def is_committed(self, progress: Mapping[str, Progress]) -> bool:
        return not self._uncommitted and all(
            _has_all(share, progress[share.cell]) for share in self._shares if share.cell in self._lapsed
        )

    def ending(self, share: Share, shown: Progress) -> Ending | None:
        """Pods that all exist may still get nodes without their reservation."""
        if share.cell not in self._lapsed or not shown.is_known or _has_all(share, shown):
            return None
        message = f"cell {share.cell} no longer holds the room: {self._lapsed[share.cell]}"
        return Ending("ReservationLost", message, Cost.PAUSE)

    def create_pods(self, job: pb.Job, attempt: Attempt) -> None:
        """Begins to create those whose turn has come."""
        for share in attempt.shares:
            cell = self._context.pods.get(share.cell)
            step = (cell, bool(attempt.address))
            if (
                cell
                and not share.is_parent
                and step not in self._tasks
                and (attempt.address or not share.first)
            ):
                self._tasks[step] = self._context.tasks.create_task(self._create(cell, job, attempt, share))

    async def _keep_room(self, share: Share) -> None:
        while True:
            answer = await self._context.reservations.commit(self.id, share.cell)
            if not isinstance(answer, str):
                self._uncommitted.discard(share.cell)
                self._wake()
                # Through a tree, a part that was lost shows as a smaller count.
                if not answer.stands or answer.count < share.count:
                    self._lapsed[share.cell] = answer.message or "its scheduler may have restarted"
                    return
            await self._context.parent.clock.sleep(_RETRY_S if isinstance(answer, str) else _RENEW_S)

    async def _create(self, cell: CellPods, job: pb.Job, attempt: Attempt, share: Share) -> None:
        gang, parent = gang_of(job, attempt), self._context.parent
        common = pods.pod_of(job, gang, share, parent.identity, await self._source_keys(job))
        if cell.is_direct:  # There is no kube-apiserver to fill in the defaults.
            common = pod_registry.created(common)
        maker = pods.PodMaker(common, job.spec.template, gang)
        indexes = range(max(1, share.first), share.first + share.count) if attempt.address else range(1)
        await cell.create(pods_of(cell, job, attempt, share), maker, indexes)

    async def _source_keys(self, job: pb.Job) -> pods.SourceKeys:
        parent = self._context.parent
        containers = pod_registry.all_containers(job.spec.template.spec)
        unread = {pods.source_of(source) for one in containers for source in one.envFrom}
        found: dict[tuple[str, str], list[str]] = {}
        while unread:
            kind_name, name = source = unread.pop()
            is_secret = kind_name == "Secret"
            try:
                stored = await parent.cluster.get(
                    kinds.SECRETS if is_secret else kinds.CONFIG_MAPS, f"{job.metadata.namespace}/{name}"
                )
            except ClusterError:
                unread.add(source)
                await parent.clock.sleep(_RETRY_S)
            else:
                message_type = pb.Secret if is_secret else pb.ConfigMap
                found[source] = list(message_type.FromString(stored.value).data) if stored else []
        return found


def _has_all(share: Share, shown: Progress) -> bool:
    return shown.active + shown.succeeded >= share.count
