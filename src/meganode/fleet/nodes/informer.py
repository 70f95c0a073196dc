"""Follows the cluster's nodes, registers the fleet's own, and posts their status."""

import asyncio
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from meganode.errors import MeganodeError
from meganode.fleet import identifiers, ipam, scan, status_patches
from meganode.fleet.nodes.chaos import NodeChaos
from meganode.fleet.nodes.table import NodeTable, is_live
from meganode.fleet.nodes.taints import Taints, tainted_shape
from meganode.fleet.settings import Settings
from meganode.fleet.states import NodeState
from meganode.fleet.template import MessageTemplate
from meganode.fleet.work_queue import BatchQueue, BulkCreate, Pace, Rows, Sender
from meganode.kube.client.api.node_proxy import NodeProxy, NodeWriter
from meganode.kube.client.cluster import Changes, Cluster, Done, GuaranteedUpdate, Results
from meganode.kube.controller.informer import Informer
from meganode.kube.node_objects import kubelet_may_set, render_node, with_fresh_status
from meganode.kube.pools import Inventory, Shape
from meganode.kube.types.kinds import NODES
from meganode.runtime.clock import REAL_CLOCK, Clock

_ROW_BITS = 30
_Names = Callable[[Rows], NDArray[np.bytes_]]


class Nodes(Informer):
    """Whether a node is ours, ready or failed is read from the node itself."""

    def __init__(
        self,
        cluster: Cluster,
        table: NodeTable,
        settings: Settings,
        on_live: Callable[[Rows], None],
        taints: Taints | None = None,
        clock: Clock = REAL_CLOCK,
        as_nodes: NodeProxy | None = None,
    ) -> None:
        """`on_live` is told of nodes that have just become live. Without `taints`, none is tainted.

        With `as_nodes`, each node patches its own status, and registers itself if its labels allow.
        """
        super().__init__()
        self._patcher = as_nodes.writer() if as_nodes else None
        self.sender = Sender(self._patcher or cluster.writer(), "write nodes", clock)
        # Registration is slow, so no status waits behind it. The first registers as the fleet.
        self.registrars = [
            Sender(each.writer(), "register nodes", clock) for each in (cluster, as_nodes) if each
        ]
        # Each gets every batch, and which of its nodes are the fleet's.
        self.observers: list[Callable[[Changes, NDArray[np.bool_]], None]] = []
        self._chaos = NodeChaos(settings.timing, self._post_status, clock)
        self.observers.append(self._chaos.observe)
        # The rows that a Stage or a label of KWOK's keeps from being ready, until all others are.
        self._excused: set[int] = set()
        self.all_ready = asyncio.Event()
        self.all_ready_time: float | None = None
        self._table, self._settings, self._on_live = table, settings, on_live
        self._taints, self._clock = taints, clock
        self._tainted_shapes = list(map(tainted_shape, settings.inventory.shapes))
        # Whether a Stage has the say on a node's status, given its name and value.
        self.is_held: Callable[[str, bytes], bool] = lambda name, value: False
        self._cluster = cluster
        self._template = MessageTemplate(self._render_one)
        self._keys = MessageTemplate(str.encode, text=True)
        self._random = np.random.default_rng(settings.timing.seed)
        self._status_queue: BatchQueue[Rows] = BatchQueue(clock)
        self._name_in_use = ""

    def changed(self, changes: Changes) -> None:
        table = self._table
        states, uids, addresses = self._scan(changes.values)
        rows = table.index.rows(changes.keys)
        ours = states != NodeState.NOT_OURS
        if len(newcomers := np.flatnonzero((rows < 0) & ours)):
            for at in newcomers.tolist():
                table.adopt(changes.keys[at])
            rows = table.index.rows(changes.keys)
        for at in np.flatnonzero((rows >= 0) & (rows < table.requested) & ~ours).tolist():
            if changes.values[at] is not None:
                self._name_in_use = changes.keys[at]
        if len(lacking := np.flatnonzero(ours & (addresses == b""))):
            numbers = np.array(changes.versions)[lacking]
            network = self._settings.subnet.ipv6(identifiers.ADOPTED_NODE_NETWORK)
            addresses[lacking] = identifiers.addresses(network, numbers)

        known = rows >= 0
        rows = rows[known]
        were_live = table.live(rows)
        table.state[rows], table.uid[rows], table.address[rows] = states[known], uids[known], addresses[known]
        table.ipv4[rows] = table.ipv4_range.mark_nodes(changes.values)[known]
        if self._patcher:
            table.is_healthy[rows] = scan.are_healthy(changes.values)[known]
        if self._taints:
            self._taints.observe(changes, ours)
        for observe in self.observers:
            observe(changes, ours)
        now = self._clock.monotonic()
        if len(newly_live := np.unique(rows[table.live(rows) & ~were_live])):
            table.lease_renewed_at[newly_live] = now
            # After a change a kubelet shifts its next report by up to half a period either way.
            shifts = self._random.uniform(0.5, 1.5, len(newly_live))
            table.status_due_at[newly_live] = now + shifts * self._settings.status_period_s
            self._on_live(newly_live)
        self._queue_status(np.unique(rows[table.state[rows] == NodeState.NOT_READY]))
        self._check_all_ready()

    def synced(self) -> None:
        super().synced()
        self._check_all_ready()

    def known_keys(self) -> Iterable[str]:
        return self._table.names_of(self._table.ours())

    def post_due_statuses(self, rows: Rows, now: float) -> None:
        """Posts the status of those live nodes whose report is due, or that the cluster thinks unready."""
        table = self._table
        self._queue_status(
            rows[(table.status_due_at[rows] <= now) | (table.state[rows] == NodeState.NOT_READY)]
        )

    async def register(self, pace: Pace) -> None:
        if self._name_in_use:
            raise MeganodeError(
                f"a node named {self._name_in_use} exists and does not belong to the fleet "
                f"{self._settings.name!r}: choose another --name, or rename the pool"
            )
        missing = np.flatnonzero(self._table.state[: self._table.requested] == NodeState.NOT_OURS)
        await self._register(
            self._settings.inventory, self._table.name.take, self._settings.name, missing, pace
        )

    async def register_more(self, inventory: Inventory, pool: str, numbers: Rows, pace: Pace) -> None:
        """Registers some nodes of a pool that has grown. `inventory` has rows for that pool alone."""
        names = partial(identifiers.numbered, pool)
        await self._register(inventory, names, f"{self._settings.name}/{pool}", numbers, pace)

    def owns(self, node: bytes) -> bool:
        return bool(self._scan([node])[0][0])

    async def _register(
        self, inventory: Inventory, names_of: _Names, series: str, missing: Rows, pace: Pace
    ) -> None:
        allowed = np.array([all(map(kubelet_may_set, shape.labels)) for shape in inventory.shapes], np.bool_)
        as_node = allowed[inventory.shape[missing]] & (inventory.rack[missing] == b"") & bool(self._patcher)
        render = partial(self._render, inventory, names_of, series)
        for sender, rows in zip(self.registrars, (missing[~as_node], missing[as_node]), strict=False):
            await BulkCreate(sender, NODES, render, timeout_s=0).run(rows, pace)

    async def collect_addresses(self) -> None:
        addresses = self._table.ipv4_range
        await ipam.collect_garbage(addresses, self._cluster, NODES, addresses.mark_nodes, self._clock)

    async def send_statuses(self, pace: Pace) -> None:
        async for rows in self.sender.batches(self._status_queue, pace):
            if self._patcher:
                self._patch_statuses(self._patcher, rows)
            else:
                done = self.sender.then(self._posted, rows)
                self.sender.writer.patch(
                    NODES, self._table.names_of(rows), self._refreshed, done, status=True
                )

    def _patch_statuses(self, writer: NodeWriter, rows: Rows) -> None:
        """Like a kubelet, it trusts its watch for a healthy node, and reads any other first."""
        table = self._table
        is_healthy = table.is_healthy[rows] & table.live(rows)
        if len(healthy := rows[is_healthy]):
            patches = [status_patches.heartbeat(int(self._clock.time()))] * len(healthy)
            writer.patch_status(
                NODES, table.names_of(healthy), patches, self.sender.then(self._posted, healthy)
            )
        if not len(others := rows[~is_healthy]):
            return
        read: dict[str, bytes] = {}

        def change(name: str, value: bytes) -> bytes | None:
            read[name] = value
            return self._refreshed(name, value)

        def write(names: Sequence[str], _: Sequence[int], values: Sequence[bytes], done: Done) -> None:
            patches = map(partial(status_patches.between, NODES), map(read.pop, names), values)
            writer.patch_status(NODES, names, list(patches), done)

        done = self.sender.then(self._posted, others)
        GuaranteedUpdate(partial(writer.read, NODES), write, table.names_of(others), change, done).begin()

    def _scan(
        self, values: list[bytes | None]
    ) -> tuple[NDArray[np.uint8], NDArray[np.bytes_], NDArray[np.bytes_]]:
        name, adopted = self._settings.name, self._settings.adopted
        if adopted:
            values = [adopted.claimed(value, name) for value in values]
        return scan.scan_nodes(values, name, self._settings.adopt_kwok and not adopted)

    def _check_all_ready(self) -> None:
        if self.has_synced and not self.all_ready.is_set():
            # Each must be READY or FAILED. Nodes register in order, so looking at the last spares most scans.
            states = self._table.state[: self._table.requested]
            if excused := [row for row in self._excused if row < len(states)]:
                states = states.copy()
                states[excused] = NodeState.READY
            if (states[-1:] > NodeState.NOT_READY.value).all() and (states > NodeState.NOT_READY.value).all():
                self.all_ready_time = self._clock.time()
                self.all_ready.set()
                self._excused.clear()

    def _render(
        self, inventory: Inventory, names_of: _Names, series: str, rows: Rows, now: int
    ) -> tuple[Sequence[str], Sequence[bytes]]:
        """`rows` are the inventory's."""
        names, count = names_of(rows), len(rows)
        shapes = self._tainted_shapes if self._taints and self._taints.in_force else inventory.shapes
        # `series` keeps the addresses apart from another fleet's, and from another pool's that has grown.
        fleet_number = zlib.crc32(series.encode()) >> 2
        ipv4, network = self._table.ipv4_range, self._settings.subnet.ipv6(identifiers.NODE_NETWORK)
        return self._keys.fill(names), self._template.fill(
            names,
            inventory.zone.take(rows),
            inventory.rack.take(rows),
            identifiers.addresses(network, rows | fleet_number << _ROW_BITS),
            ipv4.texts(ipv4.allocate(rows + fleet_number)),
            identifiers.random_uids(count),
            identifiers.random_hex(count),
            now,
            variants=[shapes[shape] for shape in inventory.shape[rows].tolist()],
        )

    def _render_one(
        self,
        shape: Shape,
        name: str,
        zone: str,
        rack: str,
        ip: str,
        ipv4: str,
        uid: str,
        machine: str,
        now: int,
    ) -> bytes:
        # A template has no column to spare, so the UID is the boot ID too.
        render = partial(render_node, self._settings.name, self._cluster.direct, minor=self._settings.minor)
        return render(shape, name, zone, rack, ip, uid, machine, uid, now, ipv4=ipv4)

    def _queue_status(self, rows: Rows) -> None:
        rows = rows[~self._table.status_busy[rows]]
        self._table.status_busy[rows] = True
        self._status_queue.put(rows)

    def _refreshed(self, name: str, value: bytes) -> bytes | None:
        # The node may have been failed, or given away, since the watch last showed it.
        if not is_live(self._scan([value])[0])[0]:
            return None
        is_held, has_failed = self.is_held(name, value), self._chaos.has_failed(name)
        if (is_held or has_failed) and not self.all_ready.is_set():
            self._excused.update(self._table.index.rows([name]).tolist())
        if is_held:
            return None
        # Were an adopted node ready before it is tainted, it would take any pod. Its status stays due.
        if self._taints and self._taints.is_missing(value):
            return None
        address = self._table.address[self._table.index.rows([name])[0]].decode()
        ipv4 = ""
        if not self._scan([value])[2][0]:
            addresses = self._table.ipv4_range
            ipv4 = addresses.texts(addresses.allocate(np.array([zlib.crc32(name.encode())])))[0].decode()
        now = int(self._clock.time())
        healthy = with_fresh_status(value, address, now, self._settings.minor, ipv4)
        return self._chaos.reported(value, healthy, now) if has_failed else healthy

    def _post_status(self, name: str) -> None:
        rows = self._table.index.rows([name])
        self._table.is_healthy[rows], self._table.status_due_at[rows] = False, 0
        self._queue_status(rows)

    def _posted(self, rows: Rows, results: Results) -> None:
        # One that failed stays due, and is posted with the node's next renewal.
        self._table.status_busy[rows] = False
        if self._excused:
            self._check_all_ready()
        posted = np.delete(rows, list(results.failures))
        self._table.status_due_at[posted] = self._clock.monotonic() + self._settings.status_period_s
