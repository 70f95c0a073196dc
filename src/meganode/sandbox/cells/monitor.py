"""Samples a parent and its cells as one cluster, from what each cell's own monitor has seen."""

import select
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from meganode.fleet.stats import FleetStats
from meganode.sandbox.cells import totals
from meganode.sandbox.cells.local_cell import LocalCell
from meganode.sandbox.report.monitor import OWN_NAME, Monitor
from meganode.sandbox.report.report import CellReport
from meganode.sandbox.report.samples import Counts, Interval, Usage
from meganode.sandbox.sandbox import Sandbox
from meganode.sandbox.supervisor.processes import Supervisor

_POLL_INTERVAL_S = 0.05
# A sample is taken once every cell has new counts, which each has once a second, or else after this long.
_SILENCE_MAX_S = 1.5
_SPACING_MIN_S = 0.5


class _CellCounts:
    """A cell's counters start from 0 whenever it starts, and the report's must only rise."""

    def __init__(self, cell: LocalCell) -> None:
        self.cell = cell
        self.stats = FleetStats(nodes=cell.settings.nodes)
        self._sandbox: Sandbox | None = None
        self._heartbeats_before = 0
        self._cpu_s: dict[str, float] = {}
        self._cpu_before_s: dict[str, float] = {}

    def read(self) -> FleetStats:
        if (sandbox := self.cell.sandbox) is not self._sandbox:
            self._sandbox, self._heartbeats_before = sandbox, self.stats.heartbeats
            self._cpu_before_s = dict(self._cpu_s)
        if sandbox and (fleet := sandbox.monitor.fleet) and self.cell.is_live:
            self.stats = totals.continued(self.stats, fleet, self._heartbeats_before)
        else:
            self.stats = totals.while_away(self.stats, time.time())
        return self.stats

    def usage(self) -> Iterator[tuple[str, Usage]]:
        if self._sandbox and not self._sandbox.report:
            for name, usage in self._sandbox.monitor.history.latest.components.items():
                if name != OWN_NAME:
                    self._cpu_s[name] = round(self._cpu_before_s.get(name, 0) + usage.cpu_s, 2)
                    yield f"{name}-{self.cell.name}", Usage(self._cpu_s[name], usage.memory_bytes)

    def real(self) -> Counts:
        kubelets = self._sandbox.components.kubelets if self._sandbox and self.cell.is_live else None
        return kubelets.last_counts if kubelets else Counts()


class CellsMonitor(Monitor):
    def __init__(
        self, processes: Supervisor, on_sample: Callable[[Interval], None], cells: Sequence[LocalCell]
    ) -> None:
        self._cells = list(map(_CellCounts, cells))
        super().__init__(processes, on_sample, self._real, sum(cell.settings.nodes for cell in cells))

    def cell_reports(self) -> dict[str, CellReport]:
        reports = {}
        for counts in self._cells:
            cell, stats, real = counts.cell, counts.stats, counts.real()
            reports[cell.name] = CellReport(
                state=str(cell.state),
                error=str(cell.error) if cell.error else None,
                nodes_total=cell.settings.nodes_total(stats.nodes),
                nodes_ready=stats.nodes_ready + real.nodes_ready,
                pods_pending=stats.pods_pending,
                pods_running=stats.pods_running + real.pods_running,
            )
        return reports

    def _readings(self) -> Iterator[FleetStats | None]:
        have_pods = [counts.cell.settings.pods > 0 for counts in self._cells]
        while True:
            sampled_at, pause_s = time.time(), _SPACING_MIN_S
            while True:
                if select.select([self._stats_reader], [], [], pause_s)[0]:  # Only `stop` writes there.
                    return
                cells, pause_s = [counts.read() for counts in self._cells], _POLL_INTERVAL_S
                is_new = all(cell.time > sampled_at for cell in cells)
                if is_new or not sampled_at <= time.time() < sampled_at + _SILENCE_MAX_S:
                    break
            yield totals.total(cells, have_pods)

    def _children_usage(self) -> dict[str, Usage]:
        return super()._children_usage() | dict(each for counts in self._cells for each in counts.usage())

    def _real(self) -> Counts:
        each = (msgspec.structs.astuple(counts.real()) for counts in self._cells)
        return Counts(*map(sum, zip(*each, strict=True)))
