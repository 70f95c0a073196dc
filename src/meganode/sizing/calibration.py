"""Constants from the JSON of `meganode bench`."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meganode.errors import MeganodeError
from meganode.sizing.constants import CONSTANTS, Basis, Constant

_FILE_BYTES_MAX = 16 << 20
_US = 1e-6
# Below these, a hold of `bench api` measures mostly what its processes use when idle.
_HOLD_NODES_MIN = 5000
_INDEX_NODES_MIN = 100_000
_BUSY_WRITES_PER_S = 500
# A smaller gang of `bench cells` measures only round trips.
_GANG_PODS_MIN = 1000

_Report = dict[str, Any]
# Names of constants, with their values.
_Findings = Iterator[tuple[str, float]]


def calibrate(files: Sequence[Path]) -> dict[str, Constant]:
    """A constant that several files give is their mean."""
    values: dict[str, list[float]] = defaultdict(list)
    sources: dict[str, list[str]] = defaultdict(list)
    for file in files:
        machine, findings = _read(file)
        for name, value in findings.items():
            values[name].append(value)
            sources[name].append(f"{file.name} ({machine})")
    return {
        name: replace(
            CONSTANTS[name],
            value=statistics.fmean(found),
            basis=Basis.MEASURED,
            source=", ".join(sources[name]),
        )
        for name, found in values.items()
    }


def _read(file: Path) -> tuple[str, dict[str, float]]:
    with file.open("rb") as stream:
        content = stream.read(_FILE_BYTES_MAX + 1)
    if len(content) > _FILE_BYTES_MAX:
        raise MeganodeError(f"{file} is over {_FILE_BYTES_MAX >> 20} MiB, which no benchmark's output is")
    try:
        report = json.loads(content)
    except (ValueError, RecursionError):
        raise MeganodeError(f"{file} is not JSON; save it with `meganode bench NAME -o json`") from None
    reader = next(
        (read for key, read in _READERS.items() if isinstance(report, dict) and key in report), None
    )
    if reader is None:
        raise MeganodeError(
            f"{file} is not from `meganode bench` store, scheduler, million, heartbeats, gateway, "
            "api or cells"
        )
    try:
        # A run too short for the kernel's accounting gives a cost of 0, which is no measurement.
        findings = {name: value for name, value in reader(report) if math.isfinite(value) and value > 0}
        machine = report["machine"]
        if not isinstance(machine, str):
            machine = f"{machine['cores']} cores of {machine['processor']}"
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a field has the wrong sort of value"
        raise MeganodeError(f"cannot calibrate from {file}: {cause}") from None
    if not findings:
        raise MeganodeError(f"the run in {file} measured nothing that a plan uses")
    return machine, findings


def _store(report: _Report) -> _Findings:
    # One write at a time measures an idle server, and a plan is about a busy one.
    rows = {(row["fsync"], row["watchers"] > 0): row for row in report["writes"] if row["in_flight"] > 1}

    def cpu_s(row: _Report, server: str) -> float:
        return float(row[server]["server_cpu_us_per_write"] * _US) if row[server] else math.nan

    if in_memory := rows.get((False, False)):
        yield "store_volatile_cpu", cpu_s(in_memory, "meganode")
    for server, name in (("meganode", "store"), ("etcd", "etcd")):
        if durable := rows.get((True, False)):
            yield f"{name}_write_cpu", cpu_s(durable, server)
        for fsync in (False, True):
            if (alone := rows.get((fsync, False))) and (watched := rows.get((fsync, True))):
                yield (
                    f"{name}_event_cpu",
                    (cpu_s(watched, server) - cpu_s(alone, server)) / watched["watchers"],
                )
    if report["many_keys"]:
        yield "store_overhead", report["many_keys"]["overhead_bytes_per_key"]


def _scheduler(report: _Report) -> _Findings:
    for row in report["peer"]:
        if row["workload"] == "plain":
            yield "kube_scheduler_pod_cpu", row["kube_scheduler"]["cpu_us_per_pod"] * _US
            yield "scheduler_pod_cpu", row["meganode"]["cpu_us_per_pod"] * _US
    if mixed := [row for row in report["scale"] if row["workload"] == "mixed"]:
        yield "decision_cpu", max(mixed, key=lambda row: row["nodes"])["decision_us"] * _US


def _million(report: _Report) -> _Findings:
    if report["hold_renewals_per_s"]:
        cores = report["hold_cores"]["store"] - CONSTANTS["store_idle_cores"].value
        yield "direct_renewal_cpu", cores / report["hold_renewals_per_s"]


def _heartbeats(report: _Report) -> _Findings:
    for ceiling in report["ceilings"]:
        cache = "cached" if ceiling["watch_cache"] else "uncached"
        limit = f"controller_{cache}_max"
        # A run that something else ended has found only a lower bound.
        is_reached = ceiling["stopped_by"] in ("stale", "behind")
        if fresh := [step for step in ceiling["steps"] if step["verdict"] == "fresh"]:
            costs = fresh[-1]["cpu_us_per_renewal"]
            yield f"api_{cache}_event_cpu", costs["kube-apiserver"] * _US
            yield "controller_renewal_cpu", costs["kube-controller-manager"] * _US
            if is_reached or ceiling["renewals_per_s"] > CONSTANTS[limit].value:
                yield limit, ceiling["renewals_per_s"]
        elif is_reached:
            raise MeganodeError(
                "a run of `meganode bench heartbeats` was past the ceiling at its first step; "
                "repeat it with fewer --nodes"
            )


def _gateway(report: _Report) -> _Findings:
    yield "api_request_cpu", report["kube_apiserver"]["multiplexed"]["server_cpu_us"] * _US
    gateway, proxied = report["gateway"], report["behind_haproxy"]
    multiplexed_us = gateway["multiplexed"]["server_cpu_us"]
    yield "gateway_renewal_cpu", multiplexed_us * _US
    yield "gateway_connection_cpu", (gateway["connection_per_node"]["server_cpu_us"] - multiplexed_us) * _US
    yield "gateway_connection_memory", gateway["bytes_per_idle_connection"]
    yield "store_renewal_cpu", (proxied or gateway["multiplexed"])["store_cpu_us"] * _US
    if proxied:
        yield "proxy_renewal_cpu", proxied["haproxy_cpu_us"] * _US


def _api(report: _Report) -> _Findings:
    if report["outcome"] != "completed" or report["faults"]:
        raise MeganodeError("a run of `meganode bench api` was cut short or had a wrong result; repeat it")
    if report["costs"]:
        yield from _api_costs(report["costs"])
    if report["hold"]:
        yield from _api_hold(report["hold"])


def _api_costs(costs: _Report) -> _Findings:
    def cpu_s(server: str, *operations: str, of: str = "server") -> float:
        found = costs[server]["operations"]
        return statistics.fmean(found[name][f"{of}_cpu_us"] for name in operations) * _US

    for name in ("renewal", "node_status", "pod_status", "binding", "watch"):
        yield f"gateway_{name}_cpu", cpu_s("gateway", name)
    for server, name in (("gateway", "gateway"), ("kube_apiserver", "api")):
        yield f"{name}_list_cpu", cpu_s(server, "list_nodes_protobuf", "list_pods_protobuf")
    # kube-apiserver's depends too much on when Go last collected.
    yield "gateway_watch_memory", costs["gateway"]["bytes_per_watch"]
    yield "api_copy_cpu", cpu_s("gateway", "node_status", "pod_status", of="upstream")


def _api_hold(hold: _Report) -> _Findings:
    """Each is an upper bound, since a process's whole CPU or growth is put down to one cause."""
    nodes, pods = hold["nodes"], hold["pods"]
    if nodes < _HOLD_NODES_MIN:
        return

    def cpu_s(phase: str, name: str) -> float:
        return float(hold[phase]["cores"][name] * hold[phase]["seconds"])

    def growth(name: str) -> float:
        used = hold["components"][name]
        return float(used["memory_peak_bytes"] - used["memory_start_bytes"])

    data = nodes * hold["node_bytes"] + pods * hold["pod_bytes"]
    yield "api_base_memory", hold["components"]["kube-apiserver"]["memory_start_bytes"]
    yield "api_node_cpu", cpu_s("registration", "kube-apiserver") / nodes
    yield "api_pod_cpu", cpu_s("rollout", "kube-apiserver") / pods
    yield "manager_pod_cpu", cpu_s("rollout", "kube-controller-manager") / pods
    if nodes >= _INDEX_NODES_MIN:
        yield "gateway_object_memory", growth("gateway") / (nodes + pods)
        yield "controller_object_memory", growth("controller") / (nodes + pods)
    # At some sizes `up` spares these two their copies, which a real cluster cannot.
    if not hold["hidden_collections"]:
        yield "api_copy_factor", growth("kube-apiserver") / data
    if hold["controller_manager_view"] == ["leases"]:
        yield "manager_copy_factor", growth("kube-controller-manager") / data
    if hold["object_writes_per_s"] >= _BUSY_WRITES_PER_S:
        yield "controller_event_cpu", hold["held"]["cores"]["controller"] / hold["object_writes_per_s"]


def _cells(report: _Report) -> _Findings:
    """Those for a pod are upper bounds, since they include what does not grow with the gang."""
    if report["faults"]:
        raise MeganodeError("a run of `meganode bench cells` had a wrong result; repeat it")
    idle, busy, failover = report["memory_at_all"], report["memory_with_gang"], report["failover"]
    yield "serve_base_memory", idle["serve_bytes"] - report["cells"] * CONSTANTS["serve_cell_memory"].value
    yield "parent_base_memory", busy["control_plane_bytes"]
    if failover["failure"] == "freeze":
        yield "cell_probe_delay", failover["lost_s"] - failover["grace_period_s"]
    if (pods := report["gang_pods"]) >= _GANG_PODS_MIN:
        yield "serve_pod_memory", (busy["serve_bytes"] - idle["serve_bytes"]) / pods
        yield "reserve_pod_time", report["reserved_s"] / pods
        yield "restart_pod_time", (failover["running_s"] - failover["lost_s"]) / pods


# Each benchmark, by a field that only its output has.
_READERS: dict[str, Callable[[_Report], _Findings]] = {
    "many_keys": _store,
    "peer": _scheduler,
    "hold_renewals_per_s": _million,
    "ceilings": _heartbeats,
    "behind_haproxy": _gateway,
    "costs": _api,
    "gang_pods": _cells,
}
