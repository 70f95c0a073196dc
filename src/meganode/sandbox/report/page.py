"""A report as one HTML file with inline SVG charts. It runs no script and loads nothing."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from importlib import resources
from itertools import pairwise
from string import Template

from meganode.sandbox.report import tables
from meganode.sandbox.report.clients import Client
from meganode.sandbox.report.report import Report
from meganode.sandbox.report.samples import Interval
from meganode.sandbox.report.units import seconds, size

# Each line's points, as (seconds since the start, value).
Series = Mapping[str, Sequence[tuple[float, float]]]

_WIDTH, _HEIGHT = 360, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 14, 8, 20
_TICKS_MAX = 5
_OPEN_CLIENTS = 3
# As many as report.html defines.
_COLOURS, _DASHES = 6, 3


def render_page(report: Report) -> str:
    template = resources.files(__package__).joinpath("report.html").read_text()
    path = (
        "Direct: kube-apiserver is not in the write path"
        if report.path == "direct"
        else "Through kube-apiserver"
    )
    path += "; heartbeats through the gateway" if report.heartbeat_path == "gateway" else ""
    return Template(template).substitute(
        title=f"{report.nodes_ready:,} nodes, {report.pods_running:,} running pods",
        setting=escape(f"{path}. {report.machine}."),
        error=f'<pre class="error">{escape(report.error)}</pre>' if report.error else "",
        figures="".join(
            f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in _figures(report).items()
        ),
        limit=_limit(report),
        thresholds=_table(tables.threshold_table(report)),
        cells=_table(tables.cell_table(report)),
        startup=_table(tables.startup_table(report)),
        clients=_clients(report),
        charts="".join(_chart(title, series) for title, series in _series(report).items()),
        components="".join(
            f"<tr><th>{escape(name)}</th><td>{seconds(used.cpu_s)}</td><td>{size(used.memory_peak_bytes)}</td></tr>"
            for name, used in report.components.items()
        ),
    )


def _figures(report: Report) -> dict[str, str]:
    timings = report.timings
    figures = {"Nodes ready in": seconds(timings.nodes_ready_s)}
    if report.pods:
        figures["Pods bound in"] = seconds(timings.pods_bound_s)
        figures["Pods running in"] = seconds(timings.pods_running_s)
    return figures | {
        "Worst heartbeat": f"{seconds(report.heartbeat_late_max_s)} late",
        "Peak memory": size(report.memory_peak_bytes),
        "Outcome": report.outcome,
    }


def _limit(report: Report) -> str:
    limit = report.limited_by
    lead = f"Limited by {limit.component}:" if limit.component else "Not limited by any component:"
    behind = " At times the fleet was behind its schedule." if report.fleet_fell_behind else ""
    return f"<strong>{escape(lead)}</strong> {escape(limit.reason)}.{behind}"


def _clients(report: Report) -> str:
    if report.clients is None:
        return ""
    yours = "".join(_client(client, is_open=at < _OPEN_CLIENTS) for at, client in enumerate(report.clients))
    stock = "".join(_client(client, is_open=False) for client in report.kubernetes_clients or ())
    stock = stock and f"<details><summary>Kubernetes' own clients</summary>{stock}</details>"
    return f"<h2>Requests</h2><p>{escape(tables.shares(report))}.</p>{yours}{stock}"


def _client(client: Client, *, is_open: bool) -> str:
    codes = tables.status_codes(client)
    return (
        f"<details{' open' if is_open else ''}>"
        f"<summary><bdi>{escape(tables.client_name(client))}</bdi>: {client.requests:,}</summary>"
        f"{_table(tables.client_table(client))}{codes and f'<p>By status code, {codes}.</p>'}</details>"
    )


def _table(table: tables.Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        starts = (f'<{tag} class="label">' if at < table.labels else f"<{tag}>" for at in range(len(cells)))
        inner = "".join(f"{start}{escape(cell)}</{tag}>" for start, cell in zip(starts, cells, strict=True))
        return f"<tr>{inner}</tr>"

    if not table.rows:
        return ""
    body = "".join(row("td", cells) for cells in table.rows)
    head = row("th", table.headings)
    return f'<div class="wide"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _series(report: Report) -> dict[str, Series]:
    samples, steps = report.samples, [Interval(*pair) for pair in pairwise(report.samples)]

    def field(name: str) -> list[tuple[float, float]]:
        return [(sample.elapsed_s, getattr(sample, name)) for sample in samples]

    return {
        "Nodes": {"ready": field("nodes_ready")},
        "Pods": {state: field(f"pods_{state}") for state in ("bound", "running", "pending")},
        "Heartbeats a second": {"renewed": [(step.end.elapsed_s, step.heartbeats_per_s) for step in steps]},
        "Heartbeat lateness, seconds": {"worst": field("heartbeat_late_s")},
        "CPU, cores": {
            name: [(step.end.elapsed_s, step.cores[name]) for step in steps if name in step.end.components]
            for name in report.components
        },
        "Memory, GiB": {
            name: [
                (s.elapsed_s, s.components[name].memory_bytes / 2**30)
                for s in samples
                if name in s.components
            ]
            for name in report.components
        },
    }


def _chart(title: str, series: Series) -> str:
    points = [point for line in series.values() for point in line]
    end_s = max((time_s for time_s, _ in points), default=0) or 1
    value_ticks = ticks(max((value for _, value in points), default=0))

    def x(time_s: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * time_s / end_s, 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * max(value, 0) / value_ticks[-1], 1)

    shapes = [
        f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{y(tick) + 3}" text-anchor="end">{_short(tick)}</text>'
        for tick in value_ticks
    ]
    shapes += [
        f'<text x="{x(tick)}" y="{_HEIGHT - 5}" text-anchor="middle">{tick:g} s</text>'
        for tick in ticks(end_s)
        if tick <= end_s
    ]
    legend = []
    for number, (name, line) in enumerate(series.items()):
        drawn = " ".join(f"{x(time_s)},{y(value)}" for time_s, value in line)
        style = f"line{number % _COLOURS} dash{number // _COLOURS % _DASHES}"
        shapes.append(f'<polyline class="{style}" points="{drawn}"><title>{escape(name)}</title></polyline>')
        legend.append(f'<li class="{style}">{escape(name)}</li>')
    return (
        f"<figure><figcaption>{title}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}, over time">'
        f"{''.join(shapes)}</svg>"
        f"<ul>{''.join(legend) if len(legend) > 1 else ''}</ul></figure>"
    )


def ticks(highest: float) -> list[float]:
    """Round numbers from 0 up to `highest` or just past it."""
    highest = highest if highest > 0 else 1
    magnitude = 10.0 ** math.floor(math.log10(highest / _TICKS_MAX))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * _TICKS_MAX >= highest)
    return [round(step * index, 12) for index in range(math.ceil(round(highest / step, 9)) + 1)]


def _short(value: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"
