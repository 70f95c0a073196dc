"""Fails and revives nodes. It annotates them, so it works from any process and outlasts a restart."""

import hashlib
import heapq
import re
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from meganode.errors import MeganodeError
from meganode.fleet import annotations, scan
from meganode.fleet.adoption import NodeSelection
from meganode.fleet.identifiers import NAME_DIGITS
from meganode.fleet.nodes.adoption_record import recorded_selection
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome, Writer, results_of
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.pools import POOL_LABEL
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import NODES
from meganode.kube.types.selector_syntax import parse_labels
from meganode.kube.types.selectors import matches
from meganode.kube.workloads import RACK_LABEL, ZONE_LABEL

# Which of these nodes, by position, are the fleet's.
_Owned = Callable[[list[bytes | None]], list[int]]
_NUMBER = re.compile(rf"-[0-9]{{{NAME_DIGITS}}}\Z")


async def set_failed(
    cluster: Cluster,
    fleet_name: str,
    *,
    failed: bool,
    names: Collection[str] = (),
    zones: Collection[str] = (),
    racks: Collection[str] = (),
    pools: Collection[str] = (),
    selector: str = "",
    count: int | None = None,
    fraction: float | None = None,
    seed: int = 0,
    adopt_kwok: bool = True,
) -> list[str]:
    """Fails or revives some of the fleet's nodes, and returns their names. A bad choice changes none.

    Names, zones and racks add up; without any, every node is meant. `pools` and `selector` narrow that.
    `count` or `fraction` then draws among those that are not yet as asked, by the seed and their names alone.
    """
    _check_draw(count, fraction)
    requirements, named = parse_labels(selector), set(names)
    owned = partial(_owned, fleet_name, adopt_kwok, await recorded_selection(cluster, fleet_name))
    is_failed: dict[str, bool] = {}
    unseen_zones, unseen_racks = set(zones), set(racks)

    def consider(name: str, value: bytes) -> None:
        metadata = metadata_of(value)
        labels = metadata.labels
        unseen_zones.discard(labels.get(ZONE_LABEL, ""))
        unseen_racks.discard(labels.get(RACK_LABEL, ""))
        is_meant = name in named or labels.get(ZONE_LABEL) in zones or labels.get(RACK_LABEL) in racks
        # The nodes of --nodes have no such label, and are a pool by their names.
        is_in_pool = not pools or labels.get(POOL_LABEL, _NUMBER.sub("", name)) in pools
        if (is_meant or not (named or zones or racks)) and is_in_pool and matches(requirements, labels):
            is_failed[name] = _is_failed(metadata)

    for name in sorted(named):
        node = await cluster.get(NODES, name)
        if node is None or not owned([node.value]):
            raise MeganodeError(f"the fleet {fleet_name!r} has no node named {name}")
        consider(name, node.value)
    if zones or racks or not named:
        async for page in cluster.pages(NODES):
            for at in owned(page.values):
                consider(page.keys[at], page.values[at] or b"")
    if not is_failed:
        where = {"in": [*zones, *racks], "in the pool": pools, "with": [selector] if selector else []}
        said = "".join(f" {words} {', '.join(given)}" for words, given in where.items() if given)
        raise MeganodeError(f"the fleet {fleet_name!r} has no {'such ' * bool(named)}node{said}")
    if unseen := sorted(unseen_zones | unseen_racks):
        raise MeganodeError(f"the fleet {fleet_name!r} has no node in {', '.join(unseen)}")
    changing = [name for name, state in is_failed.items() if state != failed]
    if count is None and fraction is None:
        chosen = list(is_failed) if failed or named or zones or racks else changing
    else:
        chosen = changing = _drawn(changing, count, fraction, seed, "fail" if failed else "revive")
    await _annotate(cluster.writer(), sorted(changing), owned, failed)
    return sorted(chosen)


def _check_draw(count: int | None, fraction: float | None) -> None:
    if count is not None and fraction is not None:
        raise MeganodeError("give a count or a fraction, not both")
    if count is not None and not (isinstance(count, int) and count >= 0):
        raise MeganodeError(f"the count must be a whole number from 0 up, not {count!r}")
    if fraction is not None and not (isinstance(fraction, int | float) and 0 <= fraction <= 1):
        raise MeganodeError(f"the fraction must be from 0 to 1, not {fraction!r}")


def _drawn(names: list[str], count: int | None, fraction: float | None, seed: int, verb: str) -> list[str]:
    if count is None:
        count = int((fraction or 0) * len(names) + 0.5)
    if count > len(names):
        raise MeganodeError(f"cannot {verb} {count:,} of those nodes: only {len(names):,} are left to {verb}")
    return heapq.nsmallest(
        count, names, key=lambda name: hashlib.blake2b(f"{seed} {name}".encode(), digest_size=8).digest()
    )


def _is_failed(metadata: pb.ObjectMeta) -> bool:
    return metadata.annotations.get(annotations.FAILED) == "true"


def _owned(
    fleet_name: str, adopt_kwok: bool, adopted: NodeSelection | None, values: list[bytes | None]
) -> list[int]:
    if adopted:
        values = [adopted.claimed(value, fleet_name) for value in values]
    return list(np.flatnonzero(scan.scan_nodes(values, fleet_name, adopt_kwok and not adopted)[0]))


async def _annotate(writer: Writer, names: list[str], owned: _Owned, failed: bool) -> None:
    def change(name: str, value: bytes) -> bytes | None:
        node = pb.Node.FromString(value)
        if not owned([value]) or _is_failed(node.metadata) == failed:
            return None
        if failed:
            node.metadata.annotations[annotations.FAILED] = "true"
        else:
            del node.metadata.annotations[annotations.FAILED]
        return node.SerializeToString()

    size = writer.room
    for start in range(0, len(names), size):
        results = await results_of(partial(writer.patch, NODES, names[start : start + size], change))
        for failure in results.failures.values():
            if failure.outcome is not Outcome.NOT_FOUND:
                raise ClusterError(*failure)
