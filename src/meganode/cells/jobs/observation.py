"""Gathers what each cell shows of its share of an attempt."""

from meganode.cells.jobs import copies, status
from meganode.cells.jobs.attempt import Attempt, Cost, Ending, Share, State
from meganode.cells.jobs.context import Context
from meganode.cells.jobs.lifecycle import Progress
from meganode.cells.jobs.pod_states import PodState
from meganode.cells.jobs.start import pods_of
from meganode.cells.profiles import State as CellState
from meganode.cells.propagation.shares import DeliveryState
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb


def progress_of(context: Context, job: pb.Job, attempt: Attempt, share: Share) -> Progress:
    delivery = context.parent.propagator.delivery(job.metadata.uid, share.cell)
    if attempt.is_gang and not share.is_parent:
        shown, is_delivered = _of_pods(context, job, attempt, share), attempt.state is State.RUNNING
    else:
        found = (one for (kind, _), one in delivery.copies.items() if kind == kinds.JOBS)
        copy = next((one for one in found if copies.is_of(one, attempt)), None)
        shown = copies.progress_of_part(copy, share) if copy and attempt.is_gang else Progress(copy=copy)
        shown.is_known, is_delivered = delivery.state is not DeliveryState.UNKNOWN, copy is not None
        if attempt.is_gang and attempt.state is State.RUNNING and shown.is_known and not copy:
            shown.missing = Ending("PodDeleted", f"its part in cell {share.cell} was deleted", Cost.FAILURE)

    cell = context.parent.inventory.cells.get(share.cell)
    shown.is_lost = cell is None or cell.state is CellState.LOST
    if attempt.is_gang and shown.succeeded == share.count:  # Its cell is no longer needed.
        return shown
    if shown.is_lost:
        shown.ending = Ending("CellLost", f"cell {share.cell} was lost", Cost.FAILURE)
    elif cell and cell.draining:
        # Whatever the drain itself did to the pods is no failure either.
        shown.ending = Ending("CellDrained", f"cell {share.cell} is being drained", Cost.NOTHING)
    elif delivery.state is DeliveryState.BLOCKED and not is_delivered and not shown.ending:
        shown.ending = Ending(
            delivery.reason, f"cell {share.cell}: {delivery.problem}", Cost.PAUSE, share.cell
        )
    return shown


def _of_pods(context: Context, job: pb.Job, attempt: Attempt, share: Share) -> Progress:
    cell = context.pods.get(share.cell)
    if not (cell and cell.informer.has_synced):
        return Progress(is_known=False)
    pods = pods_of(cell, job, attempt, share)
    if attempt.is_live and pods.count(PodState.UNSEEN):
        pods.recall(status.completed_before(job, attempt))
    shown = pods.progress()
    unseen = pods.states.find(PodState.UNSEEN)
    if unseen >= 0 and (attempt.state is State.RUNNING or (attempt.address and share.first + unseen == 0)):
        shown.missing = pods.loss(share.first + unseen)
    return shown
