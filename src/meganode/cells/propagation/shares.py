"""What a workload's controller asks of propagation, and what it hears back."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meganode.cells import names
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind

# These describe the object in the parent, and would mislead kubectl and the controllers in a cell.
_LOCAL_PREFIXES = (
    names.PREFIX,
    "kubectl.kubernetes.io/last-applied-configuration",
    "deployment.kubernetes.io/",
    "applyset.kubernetes.io/",
)


class Share(NamedTuple):
    """What one workload wants in one cell. The dependents of its objects' pod templates follow."""

    objects: Sequence[tuple[Kind, Any]] = ()
    # For pods that the controller makes itself, so that their dependents follow too.
    template: pb.PodTemplateSpec | None = None
    # Whether to leave the cell's copies as they are.
    keep: bool = False


KEEP = Share(keep=True)


class DeliveryState(enum.Enum):
    UNKNOWN = enum.auto()  # The cell's copies have not been listed.
    PENDING = enum.auto()
    APPLIED = enum.auto()  # The cell has all that was last wanted, and nothing that is no longer.
    BLOCKED = enum.auto()  # by a conflict or a refusal; it is tried again


class Delivery(NamedTuple):
    """How far a share has come. A problem with a Service, for one, does not block it."""

    state: DeliveryState
    reason: str = ""  # Conflict, Refused, NamespaceNotOffered or Unsupported
    problem: str = ""
    # The workload's own objects in the cell, as last seen, by kind and key.
    copies: Mapping[tuple[Kind, str], Any] = {}


def ownership_labels(identity: str, source_uid: str) -> dict[str, str]:
    return {names.PARENT: identity, names.SOURCE_UID: source_uid}


def copy_metadata(source: pb.ObjectMeta) -> pb.ObjectMeta:
    """The name, labels and annotations, without ours: the source may be a copy from a parent above."""

    def portable(pairs: Mapping[str, str]) -> dict[str, str]:
        return {key: value for key, value in pairs.items() if not key.startswith(_LOCAL_PREFIXES)}

    return pb.ObjectMeta(
        name=source.name,
        namespace=source.namespace,
        labels=portable(source.labels),
        annotations=portable(source.annotations),
    )
