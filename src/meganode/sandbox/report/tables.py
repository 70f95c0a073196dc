"""The report's clients, pod start-up and thresholds as tables of text, for the page and the terminal."""

from collections.abc import Sequence
from typing import NamedTuple

from meganode.sandbox.report.clients import Client, Requests
from meganode.sandbox.report.report import Report
from meganode.sandbox.report.units import short_seconds, size, small_size

_REQUEST_HEADINGS = ("Requests", "Watches", "Errors", "409", "429", "p50", "p99", "Max", "Sent", "Received")


class Table(NamedTuple):
    """The first `labels` columns hold words, and the rest figures."""

    headings: Sequence[str]
    rows: list[Sequence[str]]
    labels: int = 1


def client_name(client: Client) -> str:
    return f"{client.user_agent or '(no user agent)'} as {client.user}"


def client_table(client: Client, rows_max: int | None = None) -> Table:
    rows = [(each.verb, each.resource, *_cells(each)) for each in client.by_resource[:rows_max]]
    if left_out := len(client.by_resource) - len(rows):
        rows.append(("", f"and {left_out:,} more", *[""] * len(_REQUEST_HEADINGS)))
    return Table(("Verb", "Resource", *_REQUEST_HEADINGS), [*rows, ("all", "", *_cells(client))], 2)


def status_codes(requests: Requests) -> str:
    """Those of the requests that did not succeed."""
    codes = requests.status_codes.items()
    return ", ".join(f"{code or 'canceled'}: {count:,}" for code, count in codes if not 0 < code < 400)


def shares(report: Report) -> str:
    """Who made how many of the requests."""
    if report.clients is None:
        return ""
    parts = [f"{sum(client.requests for client in report.clients):,} from your clients"]
    if report.kubernetes_clients is not None:
        parts.append(f"{sum(client.requests for client in report.kubernetes_clients):,} from Kubernetes' own")
    if report.simulator_requests is not None:
        parts.append(f"{report.simulator_requests.requests:,} from the simulator")
    if report.api_server_requests is not None:
        parts.append(f"of {report.api_server_requests:,} that kube-apiserver answered")
    return ", ".join(parts)


def startup_table(report: Report) -> Table:
    rows: list[Sequence[str]] = []
    for name, group in (("Your pods", report.pod_startup.user), ("--pods", report.pod_startup.workload)):
        for stage_name in ("scheduled", "running", "ready"):
            stage = getattr(group, stage_name)
            times = map(short_seconds, (stage.p50_s, stage.p90_s, stage.p99_s, stage.max_s))
            if stage.pods or stage.waiting:
                about = "~" if group.sampled else ""
                rows.append((name, stage_name, f"{about}{stage.pods:,}", f"{stage.waiting:,}", *times))
    return Table(("Start-up", "Created to", "Pods", "Waiting", "p50", "p90", "p99", "Max"), rows, 2)


def cell_table(report: Report) -> Table:
    rows: list[Sequence[str]] = []
    for name, cell in report.cells.items():
        counts = (cell.nodes_total, cell.nodes_ready, cell.pods_running, cell.pods_pending)
        stored = size(report.tenants[name].size_bytes) if name in report.tenants else "-"
        rows.append((name, cell.state, *(f"{count:,}" for count in counts), stored))
    return Table(("Cell", "State", "Nodes", "Ready", "Pods running", "Pending", "Stored"), rows, 2)


def threshold_table(report: Report) -> Table:
    rows: list[Sequence[str]] = [
        ("passed" if each.passed else "FAILED", each.threshold, each.reason) for each in report.thresholds
    ]
    return Table(("Result", "Threshold", ""), rows, 3)


def as_text(table: Table) -> str:
    rows = [table.headings, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[at]) if at < table.labels else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def _cells(requests: Requests) -> list[str]:
    counts = (requests.requests, requests.watches, requests.errors, requests.conflicts, requests.throttled)
    return [
        *(f"{count:,}" for count in counts),
        *map(short_seconds, (requests.latency_p50_s, requests.latency_p99_s, requests.latency_max_s)),
        *map(small_size, (requests.sent_bytes, requests.received_bytes)),
    ]
