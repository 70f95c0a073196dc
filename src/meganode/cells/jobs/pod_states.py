"""What a cell's watch shows of the pods that the parent has made: one byte for each.

A pod's key is `NAMESPACE/JOB-INDEX-SUFFIX`, so the key alone says which byte is its own.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from itertools import islice

import msgspec

from meganode.cells import names
from meganode.cells.jobs import indexes
from meganode.cells.jobs.attempt import Cost, Ending, Share, name_suffix
from meganode.cells.jobs.lifecycle import Progress
from meganode.cells.jobs.pods import NO_ADDRESS
from meganode.cells.jobs.spec import GANG_PODS_MAX
from meganode.kube.client.cluster import Changes
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.controller.informer import Informer
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.partial import partial_message
from meganode.scheduler.offers.calls import RESERVATION_ANNOTATION


class PodState(IntEnum):
    UNSEEN = 0
    UNBOUND = 1
    BOUND = 2
    READY = 3
    SUCCEEDED = 4
    FAILED = 5
    TERMINATING = 6
    GONE = 7
    COLLECTED = 8
    """It succeeded, and has been deleted since."""


ACTIVE = (PodState.UNBOUND, PodState.BOUND, PodState.READY)
FINISHED = (PodState.SUCCEEDED, PodState.FAILED)
PRESENT = (*ACTIVE, *FINISHED, PodState.TERMINATING)

_KEY = re.compile(r"(.+)-(0|[1-9][0-9]{0,5})-([0-9a-f]{8})")
_COMPLETED = re.compile(b"[%b]+" % bytes((PodState.SUCCEEDED, PodState.COLLECTED)))
_Pod = partial_message(
    pb.Pod,
    {
        "metadata": {"deletionTimestamp": bytes},
        "spec": {"nodeName": str},
        "status": {"phase": str, "conditions": {"type": str, "status": str}},
    },
)


class SharePods:
    """The pods of one attempt in one cell."""

    def __init__(self, prefix: str, job_key: str, attempt_id: str, share: Share) -> None:
        self.job_key, self.attempt_id, self.share = job_key, attempt_id, share
        self.states = bytearray(share.count)
        self.address = ""
        self.ending: Ending | None = None
        self._prefix, self._suffix = prefix, name_suffix(attempt_id)

    def key(self, index: int) -> str:
        return f"{self._prefix}-{index}-{self._suffix}"

    def count(self, *states: PodState) -> int:
        return sum(map(self.states.count, states))

    def indexes(self, *states: PodState) -> Iterator[int]:
        """Each is in one of the states at the moment that it is given."""
        return (self.share.first + at for at, state in enumerate(self.states) if state in states)

    def state(self, index: int) -> int:
        return self.states[index - self.share.first]

    def set(self, index: int, state: PodState) -> None:
        self.states[index - self.share.first] = state

    def recall(self, completed: Iterable[range]) -> None:
        """For indexes that an earlier leader saw succeed. Their pods may have been collected."""
        first, end = self.share.first, self.share.first + self.share.count
        for interval in completed:
            for index in range(max(first, interval.start), min(end, interval.stop)):
                if self.state(index) == PodState.UNSEEN:
                    self.set(index, PodState.COLLECTED)

    def observe(self, index: int, value: bytes | None) -> None:
        before = self.state(index)
        if value is None:
            state = (
                PodState.COLLECTED if before in (PodState.SUCCEEDED, PodState.COLLECTED) else PodState.GONE
            )
        else:
            state = _state_of(value, before)
        self.set(index, state)
        if state in (PodState.FAILED, PodState.TERMINATING, PodState.GONE):
            self.ending = self.ending or self.loss(index, value)
        elif index == 0 and value and not self.address:
            self.address = _address_of(value) or (NO_ADDRESS if state is PodState.SUCCEEDED else "")

    def loss(self, index: int, value: bytes | None = None) -> Ending:
        subject = f"pod {self.key(index).partition('/')[2]} in cell {self.share.cell}"
        status = pb.Pod.FromString(value or b"").status
        if status.phase != "Failed":
            return Ending("PodDeleted", f"{subject} was deleted or evicted", Cost.FAILURE)
        exits = [
            f"container {one.name} exited with code {one.state.terminated.exitCode}"
            for one in (*status.initContainerStatuses, *status.containerStatuses)
            if one.state.terminated.exitCode
        ]
        details = filter(None, (f"{subject} failed", status.reason, status.message[:500], *exits[:1]))
        return Ending("PodFailed", ": ".join(details), Cost.FAILURE)

    def progress(self) -> Progress:
        ready, succeeded = self.count(PodState.READY), self.count(PodState.SUCCEEDED, PodState.COLLECTED)
        running, first = ready + self.count(PodState.BOUND), self.share.first
        runs = islice(_COMPLETED.finditer(self.states), indexes.INTERVALS_MAX) if succeeded else ()
        return Progress(
            active=running + self.count(PodState.UNBOUND),
            ready=ready,
            succeeded=succeeded,
            terminating=self.count(PodState.TERMINATING),
            bound=running + succeeded,
            completed=[range(first + run.start(), first + run.end()) for run in runs],
            address=self.address,
            ending=self.ending,
        )


class PodInformer(Informer):
    def __init__(self, identity: str, on_change: Callable[[set[str]], None]) -> None:
        """`on_change` gets the keys of the Jobs whose pods have changed."""
        super().__init__()
        self.shares: dict[tuple[str, str], SharePods] = {}
        self._identity, self._on_change = identity, on_change

    def share(self, prefix: str, job_key: str, attempt_id: str, share: Share) -> SharePods:
        name = (prefix, name_suffix(attempt_id))
        if name not in self.shares:
            self.shares[name] = SharePods(prefix, job_key, attempt_id, share)
        return self.shares[name]

    def changed(self, changes: Changes) -> None:
        identity, touched = self._identity.encode(), set()
        for key, value in zip(changes.keys, changes.values, strict=True):
            # A cell in direct mode delivers every pod.
            if (value is not None and identity not in value) or not (match := _KEY.fullmatch(key)):
                continue
            prefix, index = match[1], int(match[2])
            pods = self.shares.get((prefix, match[3])) or self._discover(prefix, match[3], value)
            if pods and 0 <= index - pods.share.first < pods.share.count:
                pods.observe(index, value)
                touched.add(pods.job_key)
        if touched:
            self._on_change(touched)

    def synced(self) -> None:
        super().synced()
        self._on_change({pods.job_key for pods in self.shares.values()})

    def known_keys(self) -> Iterable[str]:
        return (pods.key(index) for pods in list(self.shares.values()) for index in pods.indexes(*PRESENT))

    def _discover(self, prefix: str, suffix: str, value: bytes | None) -> SharePods | None:
        metadata = metadata_of(value or b"")
        attempt_id = metadata.annotations.get(RESERVATION_ANNOTATION, "")
        if metadata.labels.get(names.PARENT) != self._identity or name_suffix(attempt_id) != suffix:
            return None
        try:
            share = msgspec.json.decode(metadata.annotations.get(names.SHARE, ""), type=Share)
        except msgspec.DecodeError:
            return None
        job_key = f"{metadata.namespace}/{metadata.annotations.get(names.WORKLOAD, '').partition('/')[2]}"
        return self.share(prefix, job_key, attempt_id, share) if share.count <= GANG_PODS_MAX else None


def _state_of(value: bytes, before: int) -> PodState:
    pod = _Pod.FromString(value)
    # A pod that is told to stop may exit with 0, but has not done its work.
    if pod.metadata.HasField("deletionTimestamp") and before != PodState.SUCCEEDED:
        return PodState.TERMINATING
    if pod.status.phase in ("Succeeded", "Failed"):
        return PodState.SUCCEEDED if pod.status.phase == "Succeeded" else PodState.FAILED
    if not pod.spec.nodeName:
        return PodState.UNBOUND
    is_ready = any(one.type == "Ready" and one.status == "True" for one in pod.status.conditions)
    return PodState.READY if is_ready else PodState.BOUND


def _address_of(value: bytes) -> str:
    """Its IPv6 address if it has one, since that is the network that is routed between cells."""
    status = pb.Pod.FromString(value).status
    return next((one.ip for one in status.podIPs if ":" in one.ip), status.podIP)
