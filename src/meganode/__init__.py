"""A Kubernetes control plane for a million nodes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meganode.errors import MeganodeError, ThresholdError

if TYPE_CHECKING:
    from meganode.sandbox.api import Cell, Cluster, up
    from meganode.scheduler.offline.placement import Capacity, Placement, how_many, place

__all__ = [
    "Capacity",
    "Cell",
    "Cluster",
    "MeganodeError",
    "Placement",
    "ThresholdError",
    "how_many",
    "place",
    "up",
]

# Loaded on first use, so that importing the package stays quick.
_HOMES = {
    "Capacity": "meganode.scheduler.offline.placement",
    "Cell": "meganode.sandbox.api",
    "Cluster": "meganode.sandbox.api",
    "Placement": "meganode.scheduler.offline.placement",
    "how_many": "meganode.scheduler.offline.placement",
    "place": "meganode.scheduler.offline.placement",
    "up": "meganode.sandbox.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
