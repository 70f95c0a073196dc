"""Takes a sample for each line of counters that the fleet writes, and goes on when it writes none."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

import msgspec
import psutil

from meganode.fleet.stats import FleetStats
from meganode.sandbox.report.samples import Counts, History, Interval, Sample, Usage
from meganode.sandbox.supervisor.processes import Supervisor

OWN_NAME = "up"
# A little longer than the fleet's second, so that samples follow the fleet's lines while those are on time.
_SILENCE_MAX_S = 1.5
_READ_BYTES = 1 << 16


class Monitor:
    """Runs on its own thread, which is also where `on_sample` and `count_real` are called."""

    def __init__(
        self,
        processes: Supervisor,
        on_sample: Callable[[Interval], None],
        count_real: Callable[[], Counts],
        nodes_asked: int = 0,
    ) -> None:
        self._nodes_asked = nodes_asked
        self._count_real = count_real
        self._processes = processes
        self._on_sample = on_sample
        self._cores = os.sched_getaffinity(0)
        self._started = time.monotonic()
        self._machine_cpu_start_s = self._machine_cpu_s()
        self._own_cpu_start_s = time.process_time()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)
        self._stats_reader, self.stats_fd = os.pipe()
        self.started_at = time.time()
        self.history = History()
        self.fleet: FleetStats | None = None

    def __enter__(self) -> Self:
        self.history.add(self._sample())
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        os.close(self._stats_reader)
        os.close(self.stats_fd)

    def stop(self) -> None:
        self._stopping = True
        os.write(self.stats_fd, b"\n")
        self._thread.join()

    def _readings(self) -> Iterator[FleetStats | None]:
        """The fleet's last counts each time that a sample is due, until the monitor stops."""
        unfinished = b""
        while True:
            lines: list[bytes] = []
            if select.select([self._stats_reader], [], [], _SILENCE_MAX_S)[0]:
                *lines, unfinished = (unfinished + os.read(self._stats_reader, _READ_BYTES)).split(b"\n")
            if self._stopping:
                return
            yield msgspec.json.decode(lines[-1], type=FleetStats) if lines else self.fleet

    def _run(self) -> None:
        for fleet in self._readings():
            interval = Interval(self.history.latest, self._sample(fleet))
            self.history.add(interval.end)
            # Published last, so that whoever acts on it finds the history up to date.
            self.fleet = fleet
            with suppress(OSError):  # A closed terminal must not stop us from draining the pipe.
                self._on_sample(interval)

    def _children_usage(self) -> dict[str, Usage]:
        components = {}
        for name, child in list(self._processes.children.items()):
            with suppress(psutil.Error):
                if child.running:
                    measure = _tree_usage if child.component.counts_descendants else _usage
                    components[name] = measure(child.pid)
        return components

    def _sample(self, fleet: FleetStats | None = None) -> Sample:
        own_cpu_s = round(time.process_time() - self._own_cpu_start_s, 2)
        components = self._children_usage()
        components[OWN_NAME] = Usage(own_cpu_s, psutil.Process().memory_info().rss)
        sample = Sample(
            elapsed_s=round(time.monotonic() - self._started, 3),
            machine_cpu_s=round(self._machine_cpu_s() - self._machine_cpu_start_s, 2),
            components=components,
            nodes_simulated=self._nodes_asked,
        )
        if fleet is None:
            return sample
        real = self._count_real()
        return msgspec.structs.replace(
            sample,
            nodes_simulated=fleet.nodes,
            nodes_ready=fleet.nodes_ready + real.nodes_ready,
            heartbeats=fleet.heartbeats,
            heartbeat_late_s=round(fleet.heartbeat_late_s, 3),
            pods_pending=fleet.pods_pending,
            pods_bound=fleet.pods_bound + real.pods_bound,
            pods_running=fleet.pods_running + real.pods_running,
            pods_finished=fleet.pods_succeeded + fleet.pods_failed + real.pods_finished,
        )

    def _machine_cpu_s(self) -> float:
        times = psutil.cpu_times(percpu=True)
        return sum(
            core.user + core.nice + core.system + core.irq + core.softirq + core.steal
            for number, core in enumerate(times)
            if number in self._cores
        )


def _usage(pid: int) -> Usage:
    process = psutil.Process(pid)
    cpu = process.cpu_times()
    return Usage(round(cpu.user + cpu.system, 2), process.memory_info().rss)


def _tree_usage(pid: int) -> Usage:
    head, cpu_s, memory_bytes = psutil.Process(pid), 0.0, 0
    for process in (head, *head.children(recursive=True)):
        with suppress(psutil.Error):
            cpu = process.cpu_times()
            cpu_s += cpu.user + cpu.system + cpu.children_user + cpu.children_system
            memory_bytes += process.memory_info().rss
    return Usage(round(cpu_s, 2), memory_bytes)
