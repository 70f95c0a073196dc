"""The cells of a parent, which follow its ClusterProfiles and their Secrets."""

import asyncio
from collections.abc import Callable, Mapping

from meganode.cells import names
from meganode.cells.cache import Cache
from meganode.cells.cell import Cell, Connect, State
from meganode.cells.monitor import CellTask, Monitor
from meganode.cells.preflight import retried
from meganode.cells.profiles import CLUSTER_ID, Profile
from meganode.cells.settings import Settings
from meganode.kube.client.cluster import Cluster
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.controller.informer import ObjectInformer
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.runtime.clock import Clock


class Inventory:
    def __init__(self, parent: Cluster, settings: Settings, connect: Connect, clock: Clock) -> None:
        self.cells: dict[str, Cell] = {}
        self.parent, self.settings, self.connect, self.clock = parent, settings, connect, clock
        self.cell_tasks: list[CellTask] = []
        self._secrets = Cache(pb.Secret)
        self._secrets.subscribe(self._secret_changed)
        self._monitors: dict[str, tuple[Monitor, asyncio.Task[None]]] = {}
        self._subscribers: list[Callable[[str], None]] = []
        self._parent_id = ""

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        """Returns when every cell is known, though not yet probed."""
        if system := await retried(lambda: self.parent.get(kinds.NAMESPACES, "kube-system"), self.clock):
            self._parent_id = metadata_of(system.value).uid
        profiles = ObjectInformer(lambda key, value: self._profile_changed(key, value, tasks))
        for kind, informer in ((kinds.SECRETS, self._secrets), (kinds.CLUSTER_PROFILES, profiles)):
            tasks.create_task(self.parent.watch(kind, informer, namespace=names.NAMESPACE))
            await informer.wait_for_sync()

    def subscribe(self, on_change: Callable[[str], None]) -> None:
        """It is called with the name of each cell that comes, changes or goes from now on."""
        self._subscribers.append(on_change)

    def while_connected(self, work: CellTask) -> None:
        """Runs `work` for each cell, from when it is first ready.

        It is cancelled when the cell goes, and begun afresh when the cell's credentials change or it returns
        from an outage. After a ClusterError it is run again.
        """
        self.cell_tasks.append(work)
        for monitor, _ in self._monitors.values():
            monitor.wake()

    async def wait_for_probes(self) -> None:
        """Returns when each cell has answered once, or has failed to."""
        for monitor, _ in list(self._monitors.values()):
            await monitor.probed.wait()

    def secret_of(self, name: str) -> Mapping[str, bytes] | None:
        secret = self._secrets.in_namespace(names.NAMESPACE).get(name)
        return None if secret is None else dict(secret.data)

    def other_name_of(self, cell: Cell, cluster_id: str) -> str:
        """Under two names, a cluster's copies would be wanted by one and swept by the other."""
        if cluster_id == self._parent_id:
            return "the parent"
        others = (other for other in self.cells.values() if other is not cell)
        return next((f"cell {o.name}" for o in others if o.properties.get(CLUSTER_ID) == cluster_id), "")

    def is_isolated(self) -> bool:
        """When several cells are all silent, the fault is likely ours, and their work has nowhere to go."""
        return len(self.cells) > 1 and all(cell.state is not State.READY for cell in self.cells.values())

    def notify(self, name: str) -> None:
        for on_change in self._subscribers:
            on_change(name)

    def _secret_changed(self, key: str) -> None:
        if found := self._monitors.get(kinds.split_key(key)[1]):
            found[0].wake()

    def _profile_changed(self, key: str, value: bytes | None, tasks: asyncio.TaskGroup) -> None:
        name = kinds.split_key(key)[1]
        profile = None if value is None else Profile.decode(value)
        if name in self.cells and (profile is None or profile.uid != self.cells[name].uid):
            monitor, task = self._monitors.pop(name)
            task.cancel()
            monitor.probed.set()
            del self.cells[name]
            self.notify(name)
        if profile is None or value is None:
            return
        if is_new := name not in self.cells:
            cell = self.cells[name] = Cell(name, profile.uid, version=profile.version)
            if profile.state is State.LOST:
                cell.state, cell.problem = profile.state, profile.problem
            monitor = Monitor(cell, value, self)
            self._monitors[name] = monitor, tasks.create_task(monitor.run())
        cell, self._monitors[name][0].profile = self.cells[name], value
        probed = {
            each: text for each, text in cell.properties.items() if each in (CLUSTER_ID, names.IS_PARENT)
        }
        described = (profile.labels, profile.annotations, {**profile.properties, **probed})
        if is_new or described != (cell.labels, cell.annotations, cell.properties):
            cell.labels, cell.annotations, cell.properties = described
            self.notify(name)
