"""Looks after one Job: decides, writes the record, writes the status, and only then acts."""

import asyncio
import logging
import math
from collections.abc import Mapping

from meganode.cells import names
from meganode.cells.jobs import copies, lifecycle, spec, status
from meganode.cells.jobs.attempt import Attempt, Cost, State, attempt_of, encoded
from meganode.cells.jobs.context import Context
from meganode.cells.jobs.lifecycle import Progress
from meganode.cells.jobs.observation import progress_of
from meganode.cells.jobs.start import Start, gang_of
from meganode.cells.propagation import shares as propagation
from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb

_TICK_S = 1
_STATUS_INTERVAL_S = 0.5
_WRITE_TIMEOUT_S = 30
_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, context: Context, key: str, job: pb.Job, version: int) -> None:
        self.key, self.job, self._version = key, job, version
        """The latest that is known, which after a write is ahead of the watch."""
        self._unplaced = Attempt(job.metadata.uid, State.WAITING, job.metadata.creationTimestamp.seconds)
        self.attempt = attempt_of(job) or self._unplaced
        self.wait: status.Wait | None = None
        self._context, self._parent, self._clock = context, context.parent, context.parent.clock
        self._lock, self._woken = asyncio.Lock(), asyncio.Event()
        self._start: Start | None = None
        self.cells = [share.cell for share in self.attempt.shares]
        self._counts: object = None
        self._progress_at, self._status_at = self._clock.monotonic(), -math.inf
        self._task = context.tasks.create_task(self._run())

    @property
    def has_finished(self) -> bool:
        return self.attempt.has_finished or status.finished_at(self.job) is not None

    def wake(self) -> None:
        self._woken.set()

    def update(self, job: pb.Job, version: int) -> None:
        if version <= self._version:
            return
        if job.spec != self.job.spec or job.metadata.annotations != self.job.metadata.annotations:
            self._context.queue_changed.set()
        self.job, self._version = job, version
        # `kubectl replace` drops the record, or brings back an old one. Ours is then written again.
        if (stored := attempt_of(job)) and not stored.precedes(self.attempt):
            self._adopt(stored)
        self.wake()

    def stop(self) -> None:
        self._task.cancel()
        self._end_start(self.attempt)

    def waits(self, wait: status.Wait) -> None:
        if wait != self.wait:
            if not self.wait or wait.reason != self.wait.reason:
                self._parent.record(kinds.JOBS, self.job.metadata, *wait, warning=True)
            self.wait = wait
            self.wake()

    async def replace_attempt(self, asked: pb.Job, before: Attempt, after: Attempt) -> bool:
        """For the queue. It fails if the Job is no longer the one for which room was asked."""
        async with self._lock:
            if self._task.done() or self.attempt != before or self.job.spec != asked.spec:
                return False
            try:
                await self._write_record(after)
            except (ClusterError, TimeoutError) as error:
                self._note_failure(error)
                return False
        self.wake()
        return True

    async def _run(self) -> None:
        while True:
            self._woken.clear()
            try:
                async with self._lock:
                    delay_s = await self._sync()
            except (ClusterError, TimeoutError) as error:
                self._note_failure(error)
                await self._clock.sleep(_TICK_S)
                continue
            timer = None if delay_s is None else self._clock.call_later(max(0, delay_s), self.wake)
            try:
                await self._woken.wait()
            finally:
                if timer:
                    timer.cancel()

    async def _sync(self) -> float | None:
        """Returns how soon it must run again, if nothing changes."""
        if (finished_at := status.finished_at(self.job)) is not None:
            self._act({})
            return await self._expire(finished_at)
        job, attempt, progress = self.job, self.attempt, self._observe()
        idle_s = self._clock.monotonic() - self._progress_at
        after = lifecycle.advance(job, attempt, progress, idle_s, self._clock.time())
        if after != (attempt_of(job) or self._unplaced):
            await self._write_record(after)
            return 0
        self._act(progress)

        wanted = status.status_of(job, attempt, progress, self._wait(), self._clock.time())
        if wanted != job.status:
            # Counts may change thousands of times a second.
            pause_s = self._status_at + _STATUS_INTERVAL_S - self._clock.monotonic()
            if pause_s > 0.001 and wanted.conditions == job.status.conditions:
                return pause_s
            self._status_at = self._clock.monotonic()
            await self._write(pb.Job(metadata=job.metadata, spec=job.spec, status=wanted), is_status=True)
            return 0
        if attempt.state in (State.STARTING, State.STOPPING) or any(one.missing for one in progress.values()):
            return _TICK_S
        deadline = None if attempt.has_finished else spec.deadline(job)
        return None if deadline is None else deadline - self._clock.time()

    def _observe(self) -> dict[str, Progress]:
        progress = {}
        for share in self.attempt.shares:
            progress[share.cell] = shown = progress_of(self._context, self.job, self.attempt, share)
            if self._start and not shown.ending:
                shown.ending = self._start.ending(share, shown)
        counts = [(one.is_known, one.active, one.bound, one.ready) for one in progress.values()]
        if (seen := (self.attempt, counts)) != self._counts:
            self._counts, self._progress_at = seen, self._clock.monotonic()
        return progress

    def _wait(self) -> status.Wait | None:
        if self.attempt.state is State.WAITING:
            return self.wait
        for share in self.attempt.shares if self.attempt.is_live else ():
            delivery = self._parent.propagator.delivery(self.job.metadata.uid, share.cell)
            if delivery.problem:
                return status.Wait(delivery.reason, f"cell {share.cell}: {delivery.problem}")
        return None

    def _act(self, progress: Mapping[str, Progress]) -> None:
        job, attempt, propagator = self.job, self.attempt, self._parent.propagator
        is_starting = attempt.state is State.STARTING and not self.has_finished
        if is_starting and not self._start:
            self._start = Start(self._context, job, attempt, self.wake)
        may_create = is_starting and self._start is not None and self._start.is_committed(progress)
        propagator.want(kinds.JOBS, job.metadata, self._wanted(may_create))
        is_prepared = all(
            propagator.delivery(job.metadata.uid, share.cell).state is propagation.DeliveryState.APPLIED
            and progress[share.cell].is_known
            for share in (attempt.shares if may_create else ())
            if not share.is_parent
        )
        if self._start and may_create and is_prepared:
            self._start.create_pods(job, attempt)

    def _wanted(self, may_create: bool) -> dict[str, propagation.Share]:
        job, attempt = self.job, self.attempt
        # The dependents stay between attempts, so that a namespace is not deleted just before it is needed.
        dependents = propagation.Share(template=job.spec.template)
        cells = self._parent.inventory.cells
        wanted = {name: dependents for name in self.cells if name in cells and not cells[name].draining}
        for share in attempt.shares:
            if attempt.is_final or attempt.state is State.STOPPING:
                continue
            if attempt.is_gang and not share.is_parent:
                if not self.has_finished:
                    wanted[share.cell] = dependents
            elif not attempt.is_gang and not self.has_finished:
                wanted[share.cell] = propagation.Share([(kinds.JOBS, copies.whole(job, attempt))])
            elif may_create and (attempt.address or share.first == 0):
                part = copies.part(job, attempt, gang_of(job, attempt), share)
                wanted[share.cell] = propagation.Share([(kinds.JOBS, part)])
            elif share.cell in wanted or not self.has_finished:  # A copy that has run is not made again.
                wanted[share.cell] = propagation.KEEP
        return wanted

    async def _expire(self, finished_at: int) -> float | None:
        if not self.job.spec.HasField("ttlSecondsAfterFinished"):
            return None
        left_s = finished_at + self.job.spec.ttlSecondsAfterFinished - self._clock.time()
        if left_s > 0:
            return left_s
        async with self._clock.timeout(_WRITE_TIMEOUT_S):
            await self._parent.cluster.delete(kinds.JOBS, self.key, self.job.metadata.uid)
        return None

    async def _write_record(self, attempt: Attempt) -> None:
        job, before = pb.Job(), self.attempt
        job.CopyFrom(self.job)
        job.metadata.annotations[names.ATTEMPT] = encoded(attempt)
        await self._write(job, is_status=False)
        if attempt.state is before.state:
            return
        record = self._parent.record
        if attempt.number > before.number:
            record(kinds.JOBS, job.metadata, "Placed", status.placement_text(attempt))
        elif attempt.state is State.SUCCEEDED:
            record(kinds.JOBS, job.metadata, "Completed", "Job completed")
        elif attempt.state is State.STOPPING and (ending := attempt.ending):
            record(
                kinds.JOBS,
                job.metadata,
                ending.reason,
                ending.message,
                warning=ending.cost is not Cost.NOTHING,
            )

    async def _write(self, job: pb.Job, *, is_status: bool) -> None:
        """It names the version that the decision was made on, so an earlier leader's cannot land."""
        before, value = self._version, job.SerializeToString()
        async with self._clock.timeout(_WRITE_TIMEOUT_S):
            version = await self._parent.cluster.update(kinds.JOBS, self.key, before, value, status=is_status)
        if version == before:
            raise ClusterError(Outcome.REFUSED, "admission undid the change")
        self.update(job, version)

    def _adopt(self, attempt: Attempt) -> None:
        before, self.attempt = self.attempt, attempt
        if (attempt.id, attempt.state) == (before.id, before.state):
            return
        self._end_start(before)
        self.wait = None
        self.cells = [share.cell for share in attempt.shares] or self.cells
        for cell in self._context.pods.values():
            cell.sweep_soon([self.key])

    def _end_start(self, attempt: Attempt) -> None:
        if self._start:
            self._start.stop()
            self._start = None
        if attempt.state is State.STARTING:
            self._context.reservations.release_soon(attempt.id, [share.cell for share in attempt.shares])

    def _note_failure(self, error: Exception) -> None:
        is_routine = isinstance(error, ClusterError) and error.outcome in (
            Outcome.CONFLICT,
            Outcome.NOT_FOUND,
        )
        level = logging.DEBUG if is_routine else logging.WARNING
        _log.log(level, "cannot write Job %s: %s", self.key, str(error) or "no answer")
