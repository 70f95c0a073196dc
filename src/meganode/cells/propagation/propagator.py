"""Where workloads' controllers say what they want in which cell, and hear what came of it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from prometheus_client import Counter

from meganode.cells.cell import Cell, State
from meganode.cells.events import Events
from meganode.cells.inventory import Inventory
from meganode.cells.propagation import namespaces
from meganode.cells.propagation.cell_sync import CellSync
from meganode.cells.propagation.copies import stamped
from meganode.cells.propagation.needs import needs_of, template_of, unsupported_in
from meganode.cells.propagation.plan import AS_IT_IS, NOTHING, Want
from meganode.cells.propagation.shares import Delivery, DeliveryState, Share
from meganode.cells.propagation.sources import WORKLOAD_KINDS, Sources
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind, object_key, split_key
from meganode.runtime.clock import Clock


@dataclass
class _Workload:
    kind: Kind
    metadata: pb.ObjectMeta
    # By cell. None until its controller has decided.
    wants: dict[str, Want] | None = None
    # By cell, the problem that the last Event told of.
    reported: dict[str, str] = field(default_factory=dict)

    def want_in(self, cell: str) -> Want:
        return AS_IT_IS if self.wants is None else self.wants.get(cell, NOTHING)


class Propagator:
    """It keeps nothing durable: the parent has the workloads, and each cell's copies say whose they are."""

    def __init__(
        self,
        sources: Sources,
        inventory: Inventory,
        events: Events,
        writes: Counter,
        is_leading: Callable[[], bool],
        clock: Clock,
    ) -> None:
        """The sources must have been listed, and the inventory not yet started."""
        self.sources, self.clock, self.is_leading = sources, clock, is_leading
        self._inventory, self._events, self._writes = inventory, events, writes
        self._cells: dict[str, CellSync] = {}
        # The live workloads: by UID, and by namespace and UID. Also the UID of each, by kind and key.
        self._workloads: dict[str, _Workload] = {}
        self._by_namespace: dict[str, dict[str, _Workload]] = {}
        self._uids: dict[tuple[Kind, str], str] = {}
        self._subscribers: dict[Kind, list[Callable[[str], None]]] = {k: [] for k in WORKLOAD_KINDS.values()}
        for kind, cache in sources.caches.items():
            if kind in self._subscribers:
                cache.subscribe(partial(self._workload_changed, kind))
                for key in cache.objects:
                    self._workload_changed(kind, key)
            else:
                cache.subscribe(self._dependent_changed)
        inventory.subscribe(self._inventory_changed)
        inventory.while_connected(self._sync)

    def want(self, kind: Kind, source: pb.ObjectMeta, shares: Mapping[str, Share]) -> None:
        """States all that a workload wants, by cell. Its copies in other cells are deleted.

        Until the first call they are all left alone, and when the workload is deleted they all go.
        """
        if (workload := self._workloads.get(source.uid)) is None:
            return
        before = {cell: workload.want_in(cell) for cell in {*self._cells, *shares}}
        wants = {cell: self._prepared(kind, source, share) for cell, share in shares.items()}
        # A delivery is of one Want, so an equal one must stay the same object.
        workload.wants = {
            cell: before[cell] if want == before[cell] else want for cell, want in wants.items()
        }
        for cell, sync in self._cells.items():
            if workload.want_in(cell) is not before[cell]:
                sync.touch(source.namespace)

    def delivery(self, source_uid: str, cell: str) -> Delivery:
        workload, sync = self._workloads.get(source_uid), self._cells.get(cell)
        if workload is None or sync is None:
            return Delivery(DeliveryState.UNKNOWN)
        return sync.delivery(workload.metadata.namespace, source_uid, workload.want_in(cell))

    def refusal(self, namespace: str, cell: str) -> str:
        """Why the cell would take nothing in that namespace, or "" if it would."""
        sync = self._cells.get(cell)
        return sync.refusal(namespace) if sync else namespaces.refusal(namespace, None, self.sources.identity)

    def subscribe(self, kind: Kind, on_change: Callable[[str], None]) -> None:
        """It is called with a workload's key when one of its deliveries or refusals may have changed."""
        self._subscribers[kind].append(on_change)

    # The rest is for each cell's sync.

    def wants_in(self, cell: str, namespace: str) -> dict[str, Want]:
        return {uid: each.want_in(cell) for uid, each in self._by_namespace.get(namespace, {}).items()}

    def namespaces(self) -> Iterable[str]:
        return self._by_namespace

    def count_write(self, cell: str, verb: str, result: str) -> None:
        self._writes.labels(cell, verb, result).inc()

    def cell_changed(self, cell: str, namespace: str | None) -> None:
        for uid in list(self._workloads if namespace is None else self._by_namespace.get(namespace, ())):
            self.delivery_changed(cell, uid)

    def delivery_changed(self, cell: str, uid: str) -> None:
        if (workload := self._workloads.get(uid)) is None:
            return
        metadata, delivery = workload.metadata, self.delivery(uid, cell)
        if delivery.problem and workload.reported.get(cell) != delivery.problem:
            workload.reported[cell] = delivery.problem
            note = f"In cell {cell}: {delivery.problem}"
            self._events.record(workload.kind, metadata, delivery.reason, note, warning=True)
        elif (
            not delivery.problem and delivery.state is DeliveryState.APPLIED and workload.want_in(cell).needs
        ):
            workload.reported.pop(cell, None)
        for on_change in self._subscribers[workload.kind]:
            on_change(object_key(metadata.namespace, metadata.name))

    def _prepared(self, kind: Kind, source: pb.ObjectMeta, share: Share) -> Want:
        if share.keep:
            return AS_IT_IS
        for template in (share.template, *(template_of(*each) for each in share.objects)):
            if template is not None and (problem := unsupported_in(template.spec)):
                return Want(keep=True, unsupported=problem)
        if any(each.metadata.namespace != source.namespace for _, each in share.objects):
            raise ValueError(f"a share of {source.name} has an object outside its namespace")
        identity, workload = self.sources.identity, f"{kind.name}/{source.name}"
        copies = tuple(stamped(of, each, identity, source.uid, workload) for of, each in share.objects)
        needs = [copy.needs for copy in copies if copy.needs]
        return Want(copies, tuple(needs if share.template is None else [*needs, needs_of(share.template)]))

    async def _sync(self, cell: Cell) -> None:
        if cell.cluster and cell.name in self._cells:
            await self._cells[cell.name].run(cell.cluster)

    def _inventory_changed(self, name: str) -> None:
        cell = self._inventory.cells.get(name)
        if cell and name not in self._cells:
            self._cells[name] = CellSync(name, self)
        elif not cell:
            self._cells.pop(name).pause()
        elif cell.state is not State.READY:
            self._cells[name].pause()

    def _workload_changed(self, kind: Kind, key: str) -> None:
        namespace, name = split_key(key)
        before, uid = self._uids.get((kind, key), ""), self.sources.live_uid(kind, key)
        if uid == before:
            return
        if before:
            del self._uids[kind, key], self._workloads[before], self._by_namespace[namespace][before]
            if not self._by_namespace[namespace]:
                del self._by_namespace[namespace]
        if uid:
            workload = _Workload(kind, pb.ObjectMeta(namespace=namespace, name=name, uid=uid))
            self._uids[kind, key] = uid
            self._workloads[uid] = self._by_namespace.setdefault(namespace, {})[uid] = workload
        self._touch(namespace)

    def _dependent_changed(self, key: str) -> None:
        if (namespace := split_key(key)[0]) in self._by_namespace:
            self._touch(namespace)

    def _touch(self, namespace: str) -> None:
        for sync in self._cells.values():
            sync.touch(namespace)
