"""Runs the scenarios, and gathers their figures."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import uvloop

from meganode.bench import usage
from meganode.bench.harness import Say
from meganode.bench.store.servers import Setup, check_writable, etcd_version, running
from meganode.bench.tenants.costs import Costs, measure_costs
from meganode.bench.tenants.floods import KINDS
from meganode.bench.tenants.isolation import Isolation, measure_isolation
from meganode.bench.tenants.servers import store_with
from meganode.errors import MeganodeError
from meganode.sandbox.report.machine import Machine, this_machine

COSTS = "costs"

# What one etcd may come to under writes. It sets aside two 64 MB files for its log at the start.
_ETCD_MEMORY_BYTES = 200 << 20
_ETCD_DISK_BYTES = 300 << 20
_SPARE_DESCRIPTORS = 1024


@dataclass(frozen=True)
class Settings:
    scenarios: Sequence[str]  # all of them if it is empty
    etcd: Path | None
    directory: Path
    tenants: int
    etcds: int
    keys: int
    seconds: float


@dataclass
class Report:
    machine: Machine
    filesystem: str
    etcd_version: str | None
    meganode: Costs | None = None
    etcd: Costs | None = None
    # etcd's figure over ours. The CPU's are for each number of writes in flight.
    idle_memory_ratio: float | None = None
    write_cpu_ratios: list[float] = field(default_factory=list)
    floods: list[Isolation] = field(default_factory=list)


def run(settings: Settings, say: Say) -> Report:
    known = [COSTS, *KINDS]
    if unknown := [name for name in settings.scenarios if name not in known]:
        raise MeganodeError(f"there is no scenario {unknown[0]!r}; choose from {', '.join(known)}")
    check_writable(settings.directory)
    version = etcd_version(settings.etcd) if settings.etcd else None
    report = Report(this_machine(), usage.filesystem_of(settings.directory), version)
    uvloop.run(_run(settings, settings.scenarios or known, report, say))
    return report


async def _run(settings: Settings, scenarios: Sequence[str], report: Report, say: Say) -> None:
    for name in scenarios:
        if name == COSTS:
            await _compare_costs(settings, report, say)
        else:
            say(f"a quiet tenant beside a flood of {name}")
            report.floods.append(
                await measure_isolation(name, settings.keys, settings.seconds, settings.directory)
            )


async def _compare_costs(settings: Settings, report: Report, say: Say) -> None:
    usage.claim_descriptors(settings.tenants + _SPARE_DESCRIPTORS, "--tenants")
    compared = min(settings.tenants, settings.etcds, _etcds_that_fit(settings.directory))
    say(f"{settings.tenants:,} tenants of one store")
    names = (f"tenant-{number}" for number in range(settings.tenants))
    async with store_with({name: {} for name in names}, settings.directory) as tenants:
        ours = await measure_costs([each.server for each in tenants], compared, settings.seconds)
    report.meganode = ours
    if settings.etcd is None:
        return
    say(f"{compared} etcds")
    setup = Setup(fsync=True, mutual_tls=True)
    async with AsyncExitStack() as stack:
        etcds = [
            await stack.enter_async_context(running(setup, settings.directory, etcd=settings.etcd))
            for _ in range(compared)
        ]
        report.etcd = theirs = await measure_costs(etcds, compared, settings.seconds)
    report.idle_memory_ratio = theirs.idle_bytes_per_tenant / ours.idle_bytes_per_tenant
    report.write_cpu_ratios = [
        peer.cpu_us_per_write / own.cpu_us_per_write
        for own, peer in zip(ours.writes, theirs.writes, strict=False)
    ]


def _etcds_that_fit(directory: Path) -> int:
    by_memory = psutil.virtual_memory().available // _ETCD_MEMORY_BYTES
    return max(1, int(min(by_memory, psutil.disk_usage(str(directory)).free // _ETCD_DISK_BYTES)))
