"""Progress and results as text: a panel that redraws on a terminal, and plain lines elsewhere."""

import json
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TextIO

from meganode.sandbox.kubelets import layout
from meganode.sandbox.report import tables
from meganode.sandbox.report.report import Report
from meganode.sandbox.report.samples import Interval, Sample
from meganode.sandbox.report.units import labelled, seconds, size
from meganode.sandbox.sandbox import Sandbox
from meganode.sandbox.settings import CELLS_DIRECTORY, Settings

_LINE_INTERVAL_BUSY_S = 1.9
_LINE_INTERVAL_QUIET_S = 60
# The page and the JSON have all of them.
_CLIENTS_SHOWN, _ROWS_SHOWN = 5, 8


class View(Protocol):
    def show(self, interval: Interval) -> None: ...

    def say(self, text: str) -> None: ...


@contextmanager
def open_view(settings: Settings, stream: TextIO) -> Iterator[View]:
    if stream.isatty():
        from meganode.sandbox.report.panel import Panel

        with Panel(settings, stream) as panel:
            yield panel
    else:
        yield Lines(settings, stream)


class Lines:
    """A line every two seconds while the counts change, and one a minute when they do not."""

    def __init__(self, settings: Settings, stream: TextIO) -> None:
        self._settings = settings
        self._stream = stream
        self._shown = Sample(elapsed_s=-_LINE_INTERVAL_QUIET_S)

    def show(self, interval: Interval) -> None:
        sample = interval.end
        pause_s = _LINE_INTERVAL_QUIET_S if _counts(sample) == _counts(self._shown) else _LINE_INTERVAL_BUSY_S
        if sample.elapsed_s - self._shown.elapsed_s < pause_s:
            return
        self._shown, nodes = sample, self._settings.nodes_total(sample.nodes_simulated)
        self.say(
            f"{sample.elapsed_s:5.0f} s  nodes {sample.nodes_ready:,}/{nodes:,} ready"
            f"  heartbeats {interval.heartbeats_per_s:,.0f}/s, {sample.heartbeat_late_s:.1f} s late"
            f"  pods {sample.pods_pending:,} pending, {sample.pods_bound:,} bound,"
            f" {sample.pods_running:,} running"
            f"  CPU {sum(interval.cores.values()):.0%}  memory {size(sample.memory_bytes)}"
        )

    def say(self, text: str) -> None:
        self._stream.write(f"{text}\n")
        self._stream.flush()


def _counts(sample: Sample) -> tuple[int, ...]:
    return sample.nodes_ready, sample.pods_pending, sample.pods_bound, sample.pods_running


def usage(sandbox: Sandbox) -> str:
    """How to use a cluster that stays up."""
    lines = ["", "The cluster is up. Ctrl-C stops it.", ""]
    if not sandbox.settings.has_api_server:
        lines += [
            f"  Its store is at {sandbox.components.stores}",
            "  For kubectl, start it with --api-server.",
        ]
        return "\n".join([*lines, ""])
    lines.append(f"  export KUBECONFIG={shlex.quote(str(sandbox.kubeconfig))}")
    if shutil.which("kubectl") is None and sandbox.settings.kube_binaries is None:
        lines.append(f'  export PATH={shlex.quote(str(sandbox.plane.program("kubectl").parent))}:"$PATH"')
    if sandbox.settings.cells:
        cell = shlex.quote(str(sandbox.directory / CELLS_DIRECTORY / "cell-1"))
        lines.append("  kubectl get clusterprofiles -A")
        if sandbox.settings.nodes_have_api_server:
            lines.append(f"  kubectl --kubeconfig {cell}/kubeconfig get nodes")
        lines.append(f"  meganode fleet cell stop cell-1 --dir {shlex.quote(str(sandbox.directory))}")
    elif sandbox.settings.nodes:
        pools = sandbox.settings.pools["pools"] if sandbox.settings.pools else []
        first = next((pool["name"] for pool in pools if pool["count"]), "node")
        lines.append(f"  kubectl get node {first}-0000000")
    if sandbox.settings.kubelets:
        # A parent has no nodes, and runs no bare pod.
        kubectl = f"kubectl --kubeconfig {cell}/kubeconfig" if sandbox.settings.cells else "kubectl"
        on_real_node = json.dumps({"spec": {"nodeSelector": {layout.LABEL: "true"}}})
        lines += [
            f"  {kubectl} get nodes -l {layout.LABEL} -o wide",
            f"  {kubectl} run shell -it --rm --image {layout.IMAGE} --overrides '{on_real_node}' -- sh",
        ]
    return "\n".join([*lines, ""])


def summary(report: Report) -> str:
    timings = report.timings
    path = "direct, without kube-apiserver in the write path" if report.path == "direct" else "kube-apiserver"
    late = f"{report.heartbeats:,}, at most {seconds(report.heartbeat_late_max_s)} late"
    path += "; heartbeats through the gateway" if report.heartbeat_path == "gateway" else ""
    rows = {"Outcome": report.outcome, "Path": path}
    rows["Nodes"] = f"{report.nodes_ready:,} of {report.nodes_total:,} ready"
    if timings.nodes_ready_s is not None:
        rows["Nodes"] += f" in {seconds(timings.nodes_ready_s)}"
    if report.kubelets:
        rows["Kubelets"] = (
            f"{report.kubelets} of those nodes, with heartbeats through HAProxy and the gateway"
        )
    rows["Pods"] = f"{report.pods_running:,} running, {report.pods_pending:,} pending"
    if (starting := report.pods_bound - report.pods_running - report.pods_finished) > 0:
        rows["Pods"] += f", {starting:,} bound but not started"
    if report.pods_finished:
        rows["Pods"] += f", {report.pods_finished:,} finished"
    if timings.pods_running_s is not None:
        rows["Pods"] += (
            f"; bound in {seconds(timings.pods_bound_s)}, running in {seconds(timings.pods_running_s)}"
        )
    if shares := tables.shares(report):
        rows["Requests"] = shares
    rows |= {
        "Heartbeats": late + ("; the fleet fell behind" if report.fleet_fell_behind else ""),
        "Memory": f"{size(report.memory_peak_bytes)} at the peak",
        "Limit": report.limited_by.reason,
        "Time": f"{seconds(timings.total_s)} in all",
        "Report": f"{report.directory}/report.html",
    }
    startup, thresholds = tables.startup_table(report), tables.threshold_table(report)
    cells = [tables.as_text(tables.cell_table(report))] if report.cells else []
    parts = [
        labelled(rows),
        *cells,
        *_clients(report),
        *(tables.as_text(t) for t in (startup, thresholds) if t.rows),
    ]
    return "\n\n".join(parts)


def _clients(report: Report) -> Iterator[str]:
    clients = report.clients or []
    for client in clients[:_CLIENTS_SHOWN]:
        codes = tables.status_codes(client)
        table = tables.as_text(tables.client_table(client, _ROWS_SHOWN))
        yield f"{tables.client_name(client)}\n{table}" + (codes and f"\nBy status code, {codes}")
    if len(clients) > _CLIENTS_SHOWN:
        yield f"The report has all {len(clients):,} clients."
