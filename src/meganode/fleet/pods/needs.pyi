from collections.abc import Sequence

def occupancy(pod: bytes) -> tuple[str, bytes, bool, bool] | None:
    """Its node, its UID, whether its spec was ever edited, and whether it is being deleted.

    None for a pod that holds no room, since it is unbound or has ended.
    """

def is_unscheduled(pod: bytes) -> bool:
    """Whether it has yet to be admitted, and came to its node by other means than the default scheduler."""

def has_references(pod: bytes) -> bool:
    """Whether it names a Secret or a ConfigMap, other than the one that is projected into every pod."""

def unscheduled(pods: Sequence[tuple[str, int, bytes, int]]) -> list[int]:
    """The positions of those of which `is_unscheduled` holds."""

def with_references(pods: Sequence[tuple[str, int, bytes, int]]) -> list[int]:
    """The positions of those of which `has_references` holds."""
