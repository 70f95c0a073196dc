"""How much memory a cluster will need, and how much there is."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from meganode.errors import MeganodeError
from meganode.sandbox.report.machine import own_cgroups
from meganode.sandbox.report.units import size
from meganode.sandbox.settings import Settings

_MIB = 1 << 20


class _Cost(NamedTuple):
    fixed_bytes: int
    node_bytes: int
    pod_bytes: int


# Resident memory, roughly fitted to measured runs.
_STORE = _Cost(60 * _MIB, 0, 0)
_STORED = _Cost(0, 4_500, 4_500)
_STORE_SHARDS = _Cost(4 * 60 * _MIB, 500, 0)
_SCHEDULER_AND_FLEET = _Cost(200 * _MIB, 1_000, 500)
_PROCESS = _Cost(70 * _MIB, 0, 0)
# HAProxy and the network controller.
_KUBELETS_SUPPORT = _Cost(120 * _MIB, 1_000, 1_000)
_KUBELET = _Cost(300 * _MIB, 0, 0)
_API_SERVER = _Cost(380 * _MIB, 0, 0)
_RELAY = _Cost(40 * _MIB, 0, 0)
_API_SERVER_COPY = _Cost(0, 13_000, 11_000)
_CACHES_AND_CONTROLLERS = _Cost(120 * _MIB, 100_000, 80_000)
# The gateway's indexes and the node controller's.
_FRONT_DOOR = _Cost(150 * _MIB, 700, 600)
# The controller manager's copies. They overlap: a whole view holds the trimmed nodes too.
_CONTROLLER_MANAGER = _Cost(120 * _MIB, 0, 0)
_TRIMMED_NODES = _Cost(0, 8_000, 0)
_WHOLE_VIEW = _Cost(0, 10_000, 20_000)


def estimate_bytes(settings: Settings) -> int:
    nodes, pods = settings.nodes_expected, settings.pods_expected
    return sum(
        count * (cost.fixed_bytes + cost.node_bytes * nodes + cost.pod_bytes * pods)
        for cost, count in _parts(settings)
    )


def node_bytes(settings: Settings) -> int:
    """What each further node takes, in a cluster that was started with these settings."""
    return sum(count * cost.node_bytes for cost, count in _parts(settings))


def _parts(settings: Settings) -> tuple[tuple[_Cost, int], ...]:
    view = settings.controller_manager_view
    return (
        (_STORE, settings.store_url is None and not settings.cell),
        (_STORED, settings.store_url is None),
        (_STORE_SHARDS, settings.store_shards),
        (_SCHEDULER_AND_FLEET, True),
        (_PROCESS, (settings.kubelets > 0 and not view) + (settings.scheduler_shards or 0)),
        (_PROCESS, settings.has_proxy),
        (_KUBELETS_SUPPORT, settings.kubelets > 0),
        (_KUBELET, settings.kubelets),
        (_API_SERVER, settings.has_api_server),
        (_RELAY, settings.has_api_server),
        (_API_SERVER_COPY, settings.has_api_server and not settings.hides_collections),
        (_CACHES_AND_CONTROLLERS, settings.has_api_server and not settings.has_front_door),
        (_FRONT_DOOR, settings.has_front_door),
        (_CONTROLLER_MANAGER, settings.has_front_door),
        (_TRIMMED_NODES, settings.has_front_door and "pod-nodes" not in view),
        (_WHOLE_VIEW, settings.has_front_door and "nodes" not in view),
    )


def require_room(settings: Settings, available: int, planes: Sequence[Settings] = ()) -> None:
    """`planes` are those of a parent and then of its cells."""
    planes = planes or [settings]
    needed = sum(map(estimate_bytes, planes))
    if needed > available:
        is_stored = (
            settings.nodes_stored > settings.nodes + settings.nodes_dumped
            or settings.pods_stored > settings.pods + settings.pods_dumped
        )
        way = (
            f"{settings.directory} already holds them, so use another --dir" if is_stored else "ask for fewer"
        )
        other_way = ""
        if planes[-1].has_front_door:
            other_way = ", or leave out kube-apiserver with --direct alone"
        elif planes[-1].has_api_server:
            other_way = ", or add --gateway or --direct --api-server, which need much less"
        raise MeganodeError(
            f"{settings.nodes_expected:,} nodes and {settings.pods_expected:,} pods need about "
            f"{size(needed)} of memory and {size(available)} is available; {way}{other_way}"
        )


def available_bytes() -> int:
    """What the machine has free, or what a container's limit leaves if that is less."""
    return min([psutil.virtual_memory().available, *filter(None, map(cgroup_room_bytes, own_cgroups()))])


def cgroup_room_bytes(group: Path) -> int | None:
    """None if the group has no limit. Cached files give way, so only anonymous memory counts as used."""
    try:
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        return max(1, int((group / "memory.max").read_text()) - int(used))
    except (OSError, KeyError, ValueError):
        return None
