"""What `meganode cells serve` tells Prometheus of itself and its cells."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from meganode.cells.cell import State
from meganode.cells.inventory import Inventory


class Metrics:
    def __init__(self, lease_name: str = "") -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.leading = Gauge(
            "leader_election_master_status", "1 on the leader.", ["name"], registry=registry
        ).labels(lease_name)
        self.writes = Counter(
            "meganode_cells_writes_total",
            "Writes of copies to cells.",
            ["cell", "verb", "result"],
            registry=registry,
        )
        self._states = Gauge(
            "meganode_cells_state", "1 for the state that a cell is in.", ["cell", "state"], registry=registry
        )

    def follow(self, inventory: Inventory) -> None:
        def update(name: str) -> None:
            cell = inventory.cells.get(name)
            for state in State:
                self._states.labels(name, state.value).set(cell is not None and cell.state is state)
                if cell is None:
                    self._states.remove(name, state.value)

        inventory.subscribe(update)
