"""Divides what the user asked for among the cells. No I/O."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meganode.errors import MeganodeError
from meganode.kube.pools import POOL_LABEL, check_name
from meganode.sandbox import kube_flags
from meganode.sandbox.settings import CELLS_DIRECTORY, CellPlace, Settings


def in_turn(total: int, parts: int, first: int = 0) -> list[int]:
    """Equal shares. What is left over goes one each to the part at `first` and those after it."""
    return [total // parts + ((part - first) % parts < total % parts) for part in range(parts)]


def in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Shares that add up to `total`, each less than 1 from its exact value."""
    if not (whole := sum(weights)):
        return in_turn(total, len(weights))
    shares = [total * weight // whole for weight in weights]
    by_remainder = sorted(range(len(weights)), key=lambda at: -(total * weights[at] % whole))
    for at in by_remainder[: total - sum(shares)]:
        shares[at] += 1
    return shares


def pool_name(cell: str, pool: str) -> str:
    """A pool's nodes are named after it, so in each cell it has another name."""
    return f"{cell}-{pool}"


def parent_settings(whole: Settings) -> Settings:
    """The parent as a cluster with no nodes. The modes and the controllers' flags are for the cells."""
    flags = {program: each for program, each in whole.kube_flags.items() if program == kube_flags.API_SERVER}
    return Settings(nodes=0, kube_binaries=whole.kube_binaries, kube_flags=flags)


def cell_settings(whole: Settings, directory: Path | None) -> list[Settings]:
    places = [CellPlace(number, whole.cells) for number in range(1, whole.cells + 1)]
    pools = _pools_by_cell(whole.pools["pools"], places) if whole.pools else None
    nodes = (
        [sum(pool["count"] for pool in own) for own in pools] if pools else in_turn(whole.nodes, whole.cells)
    )
    pods = in_proportion(whole.pods, nodes)
    flags = dict(whole.kube_flags)
    if not whole.nodes_have_api_server:
        flags.pop(kube_flags.API_SERVER, None)
    kubelets = in_turn(whole.kubelets, whole.cells)
    of_real_nodes = (kube_flags.KUBELET, kube_flags.KUBE_PROXY)
    other_flags = {program: each for program, each in flags.items() if program not in of_real_nodes}
    return [
        replace(
            whole,
            cells=0,
            cells_flags=(),
            cell=place,
            directory=directory / CELLS_DIRECTORY / place.name if directory else None,
            nodes=nodes[at],
            pools={"pools": pools[at]} if pools else None,
            pods=pods[at],
            api_server=whole.nodes_have_api_server,
            kube_flags=flags if kubelets[at] else other_flags,
            kubelets=kubelets[at],
            kubelet_images=whole.kubelet_images if kubelets[at] else (),
            manifests=(),
            thresholds=(),
            nodes_stored=0,
            pods_stored=0,
            kubelets_stored=0,
        )
        for at, place in enumerate(places)
    ]


def _pools_by_cell(
    pools: Sequence[dict[str, Any]], places: Sequence[CellPlace]
) -> list[list[dict[str, Any]]]:
    """Each pool's odd nodes go on where the last pool's ended, so the cells differ in size by 1 at most."""
    by_cell: list[list[dict[str, Any]]] = [[] for _ in places]
    dealt = 0
    for pool in pools:
        # Selectors name the pool as the user does, in every cell.
        labels = {POOL_LABEL: pool["name"], **pool.get("labels", {})}
        for own, place, count in zip(
            by_cell, places, in_turn(pool["count"], len(places), dealt), strict=True
        ):
            try:
                name = check_name(pool_name(place.name, pool["name"]))
            except MeganodeError as error:
                raise MeganodeError(f"with --cells, a pool's name follows its cell's, and {error}") from None
            own.append({**pool, "name": name, "count": count, "labels": labels})
        dealt += pool["count"]
    return by_cell
