"""Pods that no plugin can tell apart share a signature: their bytes, cut down to the fields that are read."""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary

from meganode.kube.types import objects_pb2 as pb
from meganode.scheduler.cache import requests
from meganode.scheduler.cache.field_paths import pod_projection
from meganode.scheduler.cache.labels import EVERY_NAMESPACE, Labels
from meganode.scheduler.kernels.cache import PodInfo
from meganode.scheduler.kernels.projection import Projection
from meganode.wire import protowire

RECENT_MAX = 50_000
"""So many spellings of signatures are recognised without decoding."""
PLACEHOLDER_PRIORITY = 2_100_000_000
"""Above that of any pod, even a critical one: see `framework/placeholders.py`."""

_READS = (
    "metadata.namespace",
    "metadata.labels",
    "metadata.deletionTimestamp.",
    "spec.schedulerName",
    "spec.priority",
    "spec.preemptionPolicy",
    "spec.activeDeadlineSeconds",
    "spec.terminationGracePeriodSeconds",
)
_STATUS_READS = (
    *requests.RESIZE_READS,
    *(f"status.conditions[DisruptionTarget].{field}" for field in ("status", "reason")),
)
_REQUESTS = pod_projection([*requests.READS, *requests.RESIZE_READS])
_SIZES = ("resources.requests", "spec.overhead")
_EMPTY_FIELD_BYTES = 2
_SOME_UNREAD = ""
"""The key of the empty label that stands for all those that were set aside."""
_NOTHING: Mapping[str, str] = {}


class Plugins(Protocol):
    version: int

    def is_gated(self, pod: pb.Pod) -> bool: ...
    def label_keys_of(self, pod: pb.Pod) -> Iterable[tuple[str, Iterable[str]]]: ...
    def traits_of(self, pod: pb.Pod) -> tuple[Hashable, ...]: ...
    def followers_of(self, pod: pb.Pod) -> tuple[Any, ...]: ...


class Signature(PodInfo):
    """Interned while anything refers to it, so compare and hash by identity.

    Editing a pending pod in a way that matters gives it another signature; a status patch does not.
    """

    __slots__ = (
        "__weakref__",
        "annotations",
        "base",
        "followers",
        "gated",
        "has_status",
        "labels",
        "namespace",
        "preempted",
        "projected",
        "request",
        "scheduler_name",
        "terminating",
        "traits",
    )

    def __init__(self, projected: bytes, pod: pb.Pod, plugins: Plugins, relative: "Signature | None") -> None:
        """A relative differs from it only in its requests and status."""
        metadata, spec, intern = pod.metadata, pod.spec, sys.intern
        self.projected = projected
        self.base: Signature | None = None
        """If this one has unread labels after all, the signature without them."""
        self.namespace = intern(metadata.namespace or "default")
        self.labels: Mapping[str, str] = {
            intern(key): intern(metadata.labels[key]) for key in metadata.labels
        }
        self.annotations: Mapping[str, str] = dict(metadata.annotations) if metadata.annotations else _NOTHING
        """Only those that the engine was asked to keep."""
        self.scheduler_name = intern(spec.schedulerName or "default-scheduler")
        self.priority = spec.priority
        self.gated: bool = relative.gated if relative else plugins.is_gated(pod)
        self.terminating = metadata.HasField("deletionTimestamp")
        self.preempted = self.terminating and _is_marked_as_victim(pod)
        """Whether it is terminating because a scheduler preempted it."""
        self.has_status = pod.HasField("status")
        """Only a pod that is being resized, or was preempted, keeps any of its status."""
        self.request = requests.request_of(pod, plugins.version)
        self.traits: tuple[Hashable, ...] = relative.traits if relative else plugins.traits_of(pod)
        """What plugins need to know of such a pod once it is on a node, such as its ports."""
        # Of its requests, only those of extended resources can make a plugin follow it.
        if relative and any("/" in name for one in (self, relative) for name, _ in one.request.amounts):
            relative = None
        self.followers: tuple[Any, ...] = relative.followers if relative else plugins.followers_of(pod)
        """The plugins that look at each of its pods."""

    def decode(self) -> pb.Pod:
        return pb.Pod.FromString(self.projected)


class Signatures:
    """`reads` and `left_out` are paths of Pod fields: see `field_paths.py`."""

    def __init__(
        self, reads: Sequence[str], left_out: Sequence[str], plugins: Plugins, labels: Labels
    ) -> None:
        paths = [*_READS, *requests.READS, *reads]
        self._projection_without = partial(pod_projection, [*paths, *_STATUS_READS], left_out)
        self.projection = self._projection_without(())
        self.recent: dict[bytes, Signature] = {}
        self.unread_labels: dict[str, bytes] = {}
        """By the key of each pod that has any, pending or not: an ObjectMeta."""
        self._without_status = pod_projection(paths)
        self._living: WeakValueDictionary[bytes, Signature] = WeakValueDictionary()
        self._relatives: WeakValueDictionary[bytes, Signature] = WeakValueDictionary()
        self._unsized = projection_to(path for path in reads if not path.endswith(_SIZES))
        self._with_unread: dict[str, WeakSet[Signature]] = {}
        self._plugins, self._labels = plugins, labels

    def intern(self, projected: bytes) -> Signature:
        signature = self.recent.get(projected)
        if signature is None:
            signature = self.find(self._without_status(projected))
            # Every running pod reports its resources, but only a resize makes them differ.
            if len(projected) > len(signature.projected) + _EMPTY_FIELD_BYTES:
                pod = pb.Pod.FromString(projected)
                is_preempted = signature.terminating and _is_marked_as_victim(pod)
                if is_preempted or requests.request_of(pod, self._plugins.version) != signature.request:
                    signature = self.find(projected)
            if len(self.recent) >= RECENT_MAX:
                self.recent.clear()
            self.recent[projected] = signature
        return signature

    def living(self) -> list[Signature]:
        return list(self._living.values())

    def find(self, projected: bytes) -> Signature:
        """Takes a signature's own `projected`."""
        signature = self._living.get(projected)
        if signature is None:
            pod = pb.Pod.FromString(projected)
            unsized = self._unsized(projected)
            relative = self._relatives.get(unsized)
            signature = self._living[projected] = Signature(projected, pod, self._plugins, relative)
            if relative is None:
                self._relatives[unsized] = signature
                self._learn_labels(signature, pod)
            if _SOME_UNREAD in signature.labels:
                self._note_unread(signature)
        return signature

    def with_labels(self, signature: Signature, unread_labels: bytes) -> Signature:
        """The signature of a pod that also has these labels, as far as selectors read them."""
        base = signature.base or signature
        keys = self._labels.read_again(base.namespace)
        if not keys or not (read := _labels_among(keys)(unread_labels)):
            return base
        # Protobuf merges a message that occurs twice.
        found = self.find(base.projected + protowire.encode_field(pb.Pod.METADATA_FIELD_NUMBER, read))
        found.base = base
        return found

    def current(self, signature: Signature, key: str) -> Signature:
        """A pending pod's signature, given one from before some selector was known."""
        if signature.lacks_labels and (labels := self.unread_labels.get(key)):
            return self.with_labels(signature, labels)
        return signature

    def take_outdated(self) -> list[Signature]:
        """Those whose pods may have labels that have come to be read since the last call."""
        namespaces, self._labels.outdated = self._labels.outdated, set()
        outdated = [
            signature
            for namespace in (self._with_unread if EVERY_NAMESPACE in namespaces else namespaces)
            for signature in self._with_unread.get(namespace, ())
        ]
        for signature in outdated:
            signature.lacks_labels = True
        return outdated

    def _learn_labels(self, signature: Signature, pod: pb.Pod) -> None:
        labels, namespace = self._labels, signature.namespace
        for selected_namespace, keys in self._plugins.label_keys_of(pod):
            labels.read(selected_namespace, keys)
        if labels.count(namespace, signature.labels):
            self.projection = self._projection_without(labels.unread)

    def _note_unread(self, signature: Signature) -> None:
        namespace = signature.namespace
        signature.lacks_labels = bool(self._labels.read_again(namespace))
        if namespace not in self._with_unread:
            if len(self._with_unread) > 2 * len(self._living):
                self._with_unread = {name: some for name, some in self._with_unread.items() if some}
            self._with_unread[namespace] = WeakSet()
        self._with_unread[namespace].add(signature)


def _is_marked_as_victim(pod: pb.Pod) -> bool:
    return any((one.status, one.reason) == ("True", "PreemptionByScheduler") for one in pod.status.conditions)


def request_in(pod: bytes, version: int) -> requests.Request:
    """Decodes only the requests of a whole pod, and only if they have not been seen lately."""
    return _request_in(_REQUESTS(pod), version)


@lru_cache(maxsize=4096)
def _request_in(projected: bytes, version: int) -> requests.Request:
    return requests.request_of(pb.Pod.FromString(projected), version)


def projection_to(reads: Iterable[str]) -> Projection:
    """Cuts a pod down to these fields and those that every plugin may read, which leaves out its requests."""
    return pod_projection([*_READS, *reads])


@lru_cache(maxsize=256)
def _labels_among(keys: tuple[str, ...]) -> Projection:
    entry = Projection({1: None, 2: None}, keys)
    return Projection({pb.ObjectMeta.LABELS_FIELD_NUMBER: entry})
