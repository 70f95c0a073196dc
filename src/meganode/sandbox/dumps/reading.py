"""Reads the files of `up -f`, and tells a dump's objects from ordinary manifests."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from meganode.errors import MeganodeError
from meganode.kube.files.manifests import SUFFIXES, Manifest, read_manifests

# A cluster notes here the digest of each dump that it has loaded, and whether that had nodes or pods.
RECORD_NAMESPACE, RECORD_NAME = "kube-system", "meganode-dumps"
RECORD_PATH = f"/api/v1/namespaces/{RECORD_NAMESPACE}/configmaps/{RECORD_NAME}"
WHOLE = "cluster"

_NOT_FOR_KUBELETS = "--kubelets would run a dump's DaemonSets and pods on this machine, with their privileges"
_NOT_FOR_CELLS = "--cells cannot divide one cluster's nodes and pods among several"
# An etcd snapshot is a bbolt file, which has this number after the header of its first page.
_BBOLT_MAGIC, _BBOLT_MAGIC_AT = bytes.fromhex("edda0ced"), 16
# A dump can hold these, though they have no UID.
_UNSTORED_KINDS = ("ComponentStatus", "NodeMetrics", "PodMetrics", "ResourcePatch")


class Inputs(NamedTuple):
    manifests: list[Manifest]
    dumped: list[Manifest]


def read_inputs(
    paths: Iterable[Path], *, multiply: int = 1, has_kubelets: bool = False, has_cells: bool = False
) -> Inputs:
    everything, inputs = list(read_manifests(_sources(paths))), Inputs([], [])
    for manifest in everything:
        (inputs.dumped if is_dumped(manifest) else inputs.manifests).append(manifest)
    if has_kubelets or has_cells:
        for manifest in inputs.dumped:
            if manifest.api_version == "v1" and manifest.kind in ("Node", "Pod"):
                raise manifest.error(
                    f"it is from a dump, and {_NOT_FOR_CELLS if has_cells else _NOT_FOR_KUBELETS}"
                )
        # What is left is a workload that someone has exported in order to run it.
        inputs = Inputs(everything, [])
    if multiply > 1 and not inputs.dumped:
        raise MeganodeError("--multiply needs a dump, such as -f with the output of `kubectl get -A -o json`")
    return inputs


def refuse_kubelets_after_dump(record: bytes | None) -> None:
    """`record` is what the cluster answers at RECORD_PATH."""
    if record and any(note.startswith(WHOLE) for note in json.loads(record).get("data", {}).values()):
        raise MeganodeError(f"the cluster was started from a dump, and {_NOT_FOR_KUBELETS}")


def is_dumped(manifest: Manifest) -> bool:
    """Whether a cluster wrote it. KWOK's snapshots have no resourceVersion, so any one sign will do."""
    metadata = manifest.body.get("metadata")
    if not isinstance(metadata, dict) or not metadata.get("uid"):
        return manifest.kind in _UNSTORED_KINDS and _is_served_by_others(manifest)
    return any(
        (metadata.get("creationTimestamp"), metadata.get("resourceVersion"), "status" in manifest.body)
    )


def _is_served_by_others(manifest: Manifest) -> bool:
    return manifest.api_version.rpartition("/")[0] in ("", "metrics.k8s.io", "action.kwok.x-k8s.io")


def _sources(paths: Iterable[Path]) -> Iterator[Path]:
    """`kubectl cluster-info dump --output-directory` makes a subdirectory for each namespace."""
    for path in paths:
        _refuse_etcd_snapshot(path)
        yield path
        if _has_list(path, "nodes"):
            lists = ("pods", "events")
            yield from sorted(each for each in path.iterdir() if all(_has_list(each, name) for name in lists))


def _has_list(directory: Path, name: str) -> bool:
    return any(os.path.isfile(directory / f"{name}{suffix}") for suffix in SUFFIXES)  # noqa: PTH113


def _refuse_etcd_snapshot(path: Path) -> None:
    # A pipe can be read only once, and a file that cannot be read is reported with the others.
    if os.path.isfile(path) and os.access(path, os.R_OK):  # noqa: PTH113
        with path.open("rb") as file:
            if file.read(_BBOLT_MAGIC_AT + len(_BBOLT_MAGIC))[_BBOLT_MAGIC_AT:] == _BBOLT_MAGIC:
                raise MeganodeError(
                    f"{path}: a snapshot of etcd, which -f does not read; make one of the objects with "
                    "`kwokctl snapshot save --format k8s` or `kubectl get -A -o json`"
                )
