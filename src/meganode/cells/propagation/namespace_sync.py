"""Brings one namespace of one cell to what its workloads want."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any, NamedTuple

from meganode.cells import names
from meganode.cells.propagation import namespaces
from meganode.cells.propagation.cell_view import CellView
from meganode.cells.propagation.copies import is_ours, is_terminating, source_uid_of
from meganode.cells.propagation.needs import Reference
from meganode.cells.propagation.plan import NOTHING, Plan, Want, plan, spelled
from meganode.cells.propagation.shares import Delivery, DeliveryState, ownership_labels
from meganode.cells.propagation.sources import Sources
from meganode.cells.propagation.writer import RETRY, CopyWriter, Trouble, trouble_of
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.runtime.clock import Clock

_TIMEOUT_S = 120
# kube-apiserver authorizes from a cache, which shows a new binding a moment later.
_RIGHTS_POLLS, _RIGHTS_POLL_S = 20, 0.05


class Synced(NamedTuple):
    deliveries: dict[str, Delivery]  # by the workload's UID
    # Whether it should be tried again, though nothing that we watch changes.
    is_unfinished: bool


class NamespaceSync:
    """One pass. It acts on the caches as they are, and leaves what changes meanwhile to the next."""

    def __init__(
        self,
        name: str,
        wants: Mapping[str, Want],
        cluster: Cluster,
        view: CellView,
        writer: CopyWriter,
        sources: Sources,
        clock: Clock,
    ) -> None:
        self._name, self._wants, self._cluster, self._view = name, wants, cluster, view
        self._writer, self._sources, self._clock = writer, sources, clock
        self._active = {uid: want for uid, want in wants.items() if want.copies or want.needs}
        self._troubles: dict[Reference, Trouble] = {}
        self._left: dict[str, Trouble] = {}  # by UID, for the workloads with a copy that has yet to go

    async def run(self) -> Synced:
        name, view = self._name, self._view
        refusal = namespaces.refusal(name, view.namespaces.objects.get(name), self._sources.identity)
        closed = Trouble("NamespaceNotOffered", refusal) if refusal else None
        failure = await self._attempt(self._open(may_write=not refusal), f"the namespace {name}")

        existing = view.copies_in(name)
        steps = plan(name, self._wants, existing, self._sources)
        closed = closed or failure
        own = {copy.reference for want in self._active.values() for copy in want.copies}
        self._writer.keep_only(name, own | steps.dependents.keys())
        await _all(self._remove(reference, existing[reference]) for reference in steps.unwanted)
        if not closed:
            due = [copy for copy in steps.dependents.values() if not self._writer.is_current(copy)]
            await _all(self._note(copy.reference, self._writer.ensure(copy)) for copy in due)
            await _all(self._write(uid, steps) for uid in self._active if self._may_write(uid, steps))

        is_unfinished = bool(failure or self._troubles)
        if not (self._active or existing or failure):
            is_unfinished |= await self._attempt(self._delete_namespace(), "") is not None
        deliveries = {uid: self._delivery(uid, steps, closed) for uid in self._wants}
        return Synced(deliveries, is_unfinished)

    async def _attempt(self, step: Awaitable[Trouble | None], what: str) -> Trouble | None:
        try:
            async with self._clock.timeout(_TIMEOUT_S):
                return await step
        except (ClusterError, TimeoutError) as error:
            return trouble_of(error, what)

    async def _open(self, may_write: bool) -> Trouble | None:
        """Makes the namespace if it is needed, and sees to it that our Secrets in it are watched."""
        name, view, cluster = self._name, self._view, self._cluster
        if self._active and name in view.deleting:
            await self._finish_deletion()
        if name not in view.namespaces.objects and may_write and self._active:
            source = self._sources.namespaces.objects.get(name)
            labels = ownership_labels(self._sources.identity, source.metadata.uid if source else "")
            # Its labels do not follow: they choose which of the cell's admission applies.
            value = pb.Namespace(metadata={"name": name, "labels": labels}).SerializeToString()
            await self._writer.send("create", lambda: cluster.create(kinds.NAMESPACES, name, value))
            await self._writer.wait_until(kinds.NAMESPACES, name, lambda: name in view.namespaces.objects)
        found = view.namespaces.objects.get(name)
        if found is None or is_terminating(found) or not (may_write or view.copies_in(name)):
            view.forget_secrets(name)
            return RETRY if self._active and may_write else None
        if not view.watches_secrets(found):
            if may_write and not await namespaces.has_rights(cluster, name):
                await self._bind(found)
            await view.watch_secrets(found)
        return None

    async def _finish_deletion(self) -> None:
        """A late deletion would take all that we put in, so an empty namespace is deleted and made anew."""
        found = self._view.namespaces.objects.get(self._name)
        if found is not None and found.metadata.uid == self._view.deleting[self._name]:
            try:
                await self._delete_namespace()
            except ClusterError as error:
                if error.outcome is not Outcome.REFUSED:
                    raise
        self._view.deleting.pop(self._name, None)

    async def _bind(self, found: pb.Namespace) -> None:
        name, identity = self._name, self._sources.identity
        labels = ownership_labels(identity, source_uid_of(found))

        async def bind(role: str) -> None:
            key, value = kinds.object_key(name, role), namespaces.role_binding(name, role, labels)
            try:
                await self._writer.send(
                    "create", lambda: self._cluster.create(namespaces.ROLE_BINDINGS, key, value)
                )
            except ClusterError as error:
                if error.outcome is not Outcome.CONFLICT:
                    raise

        if is_ours(found, identity):
            await bind(namespaces.INSPECTOR_ROLE)
        await bind(namespaces.WRITER_ROLE)
        for _ in range(_RIGHTS_POLLS):
            if await namespaces.has_rights(self._cluster, name):
                return
            await self._clock.sleep(_RIGHTS_POLL_S)

    async def _remove(self, reference: Reference, found: Any) -> None:
        uid, workload = source_uid_of(found), found.metadata.annotations.get(names.WORKLOAD)

        async def remove() -> Trouble | None:
            is_final = bool(workload) and uid not in self._wants
            if is_final and not await self._sources.is_gone(self._name, workload, uid):
                return RETRY
            return await self._writer.remove(reference[0], found, is_final=is_final)

        if not is_terminating(found):
            await self._note(reference, self._attempt(remove(), "a deletion"))
        if workload and reference in self._troubles:
            self._left[uid] = self._troubles[reference]

    def _blocking(self, uid: str, steps: Plan) -> list[Trouble]:
        """Pods must not start with a stranger's ConfigMap or Secret. Those that use it can be scaled."""
        new = steps.needed.get(uid, set()) - steps.in_use.get(uid, set())
        return [
            self._troubles[reference]
            for reference in _in_order(new & self._troubles.keys())
            if reference[0] is not kinds.SERVICES
        ]

    def _may_write(self, uid: str, steps: Plan) -> bool:
        return not self._blocking(uid, steps) and not all(
            map(self._writer.is_current, self._active[uid].copies)
        )

    async def _write(self, uid: str, steps: Plan) -> None:
        earlier = spelled(steps.in_use.get(uid, set()) - steps.needed.get(uid, set()))
        for copy in self._active[uid].copies:
            writing = self._writer.ensure(copy, earlier if copy.kind is kinds.DEPLOYMENTS else "")
            await self._note(copy.reference, writing)

    async def _note(self, reference: Reference, step: Awaitable[Trouble | None]) -> None:
        if trouble := await step:
            self._troubles[reference] = trouble
        else:
            self._troubles.pop(reference, None)

    async def _delete_namespace(self) -> Trouble | None:
        name, found = self._name, self._view.namespaces.objects.get(self._name)
        if not found or not is_ours(found, self._sources.identity) or namespaces.is_offered(found):
            return None
        if is_terminating(found) or names.is_system_namespace(name):
            return None
        if not await namespaces.is_empty(self._cluster, name):
            return RETRY
        self._view.deleting[name] = found.metadata.uid
        await self._writer.send(
            "delete", lambda: self._cluster.delete(kinds.NAMESPACES, name, found.metadata.uid)
        )
        await self._writer.wait_until(
            kinds.NAMESPACES, name, lambda: self._view.namespaces.objects.get(name) is not found
        )
        return None

    def _delivery(self, uid: str, steps: Plan, closed: Trouble | None) -> Delivery:
        want = self._wants.get(uid, NOTHING)
        if want.unsupported:
            return Delivery(DeliveryState.BLOCKED, "Unsupported", want.unsupported)
        blocking = [closed] if closed and uid in self._active else self._blocking(uid, steps)
        blocking += [self._troubles[c.reference] for c in want.copies if c.reference in self._troubles]
        blocking += [self._left[uid]] if uid in self._left else []
        if blocking:
            worst = max(blocking, key=lambda trouble: bool(trouble.reason))
            return Delivery(DeliveryState.BLOCKED if worst.reason else DeliveryState.PENDING, *worst)
        for reference in _in_order(steps.needed.get(uid, ())):
            if self._sources.is_token(self._name, reference):
                problem = f"Secret {reference[1]} is a service account's token, and those are never copied"
                return Delivery(DeliveryState.APPLIED, "Unsupported", problem)
            if (trouble := self._troubles.get(reference, RETRY)).reason:
                return Delivery(DeliveryState.APPLIED, *trouble)
        return Delivery(DeliveryState.APPLIED)


def _in_order(references: Iterable[Reference]) -> list[Reference]:
    return sorted(references, key=lambda reference: (reference[0].name, reference[1]))


async def _all(steps: Iterable[Any]) -> None:
    async with asyncio.TaskGroup() as tasks:
        for step in steps:
            tasks.create_task(step)
