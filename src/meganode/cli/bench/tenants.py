"""`meganode bench tenants`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from meganode.cli import options
from meganode.cli.output import Output, OutputOption, print_result, say

if TYPE_CHECKING:
    from meganode.bench.tenants.benchmark import Report
    from meganode.bench.tenants.costs import Costs
    from meganode.bench.tenants.isolation import Isolation


def tenants(
    etcd: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The etcd program to compare with; the peer is 3.6.")
    ] = None,
    scenario: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="What to run; may be repeated, and is everything by default. costs measures memory and CPU. "
            "The floods are puts, txns, large-values, batches, lists, sorted-lists, deletes, watchers, "
            "stuck-watchers, compaction and full-quota.",
        ),
    ] = None,
    tenants: Annotated[int, typer.Option(min=1, max=10_000, help="How many tenants the store has.")] = 1000,
    etcds: Annotated[
        int, typer.Option(min=1, max=1000, help="How many etcds to run, if memory and disk allow.")
    ] = 32,
    keys: Annotated[
        int, typer.Option(min=1000, max=400_000, help="How many keys a flood lists, deletes or compacts.")
    ] = 100_000,
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="The length of each measurement.")] = 5,
    directory: options.DiskDirectory = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Measure a tenant's cost beside an etcd's, and its latency while another tenant floods."""
    from meganode.bench.tenants.benchmark import Settings, run

    settings = Settings(
        scenarios=scenario or [],
        etcd=etcd.absolute() if etcd else None,
        directory=directory or Path(tempfile.gettempdir()),
        tenants=tenants,
        etcds=etcds,
        keys=keys,
        seconds=seconds,
    )
    print_result(output, run(settings, lambda step: say(f"measuring {step}")), _print_report)


def _print_report(report: "Report") -> None:
    print(f"On {report.machine}, with mutual TLS and fsync on {report.filesystem}.")
    if report.meganode:
        _print_costs("meganode", report.meganode)
        if report.etcd:
            _print_costs(f"etcd {report.etcd_version}", report.etcd)
            cpu = " and ".join(f"{ratio:.1f}" for ratio in report.write_cpu_ratios)
            print(
                f"\nAn etcd takes {report.idle_memory_ratio:.0f} times an idle tenant's memory (target 20),"
            )
            print(f"and {cpu} times the CPU of a write (target 10).")
        else:
            print("\nTo compare with etcd 3.6, pass --etcd PATH. In a checkout, `make etcd` builds one.")
    if report.floods:
        _print_floods(report.floods)


def _print_costs(name: str, costs: "Costs") -> None:
    processes = "one process" if costs.processes == 1 else f"{costs.processes} processes"
    print(f"\n{name}: {costs.tenants:,} tenants in {processes}, {costs.writes_checked:,} writes checked")
    idle_kib, idle_us = costs.idle_bytes_per_tenant / 1024, costs.idle_cpu_us_per_tenant_s
    print(f"  an idle tenant takes {idle_kib:,.0f} KiB, and {idle_us:,.1f} µs of CPU a second")
    print(f"  {'writing':>8}{'in flight each':>16}{'writes/s':>10}{'CPU µs/write':>14}")
    for row in costs.writes:
        print(
            f"  {row.tenants:8,}{row.in_flight_each:16}{row.writes_per_s:10,.0f}{row.cpu_us_per_write:14.1f}"
        )


def _print_floods(floods: "list[Isolation]") -> None:
    print("\nA quiet tenant's p99 in ms, before and during another's flood (target: 3 times, or under 10 ms)")
    print(f"  {'':16}{'write':>14}{'read':>14}{'longest':>9}{'target':>8}{'cores':>7}  the flood's rate")
    for row in floods:
        before, during = row.before, row.during
        print(
            f"  {row.flood:16}{before.write_p99_ms:7.1f}{during.write_p99_ms:7.1f}"
            f"{before.read_p99_ms:7.1f}{during.read_p99_ms:7.1f}{during.write_max_ms:9.1f}"
            f"{'met' if row.meets_target else 'missed':>8}{row.store_cores:7.2f}"
            f"  {row.flood_per_s:,.1f} {row.flood_unit}/s"
        )
