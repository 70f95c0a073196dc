"""An operator's calls: listing tenants, and restoring or deleting one while the others run."""

import asyncio
import contextlib
import hashlib
import logging
from collections import deque
from collections.abc import Iterator

from meganode.etcd.etcd_pb2 import RangeResponse
from meganode.rpc.server import Handler
from meganode.rpc.status import Code, RpcError
from meganode.rpc.tasks import AsyncCall, Tasks
from meganode.store.backup import admin
from meganode.store.backup import admin_pb2 as pb
from meganode.store.core import RESTORED_REVISION_MAX, Store
from meganode.store.mvcc import _reading
from meganode.store.mvcc.leases import LEASES_MAX, TTL_MAX_S
from meganode.store.mvcc.validation import parse
from meganode.store.server.handlers import at_once, confirmed
from meganode.store.tenant import Tenant

# Only the leader can serve them. Each is given with whether its client sends a stream.
OPERATOR_METHODS = {admin.LIST: False, admin.RESTORE: True, admin.DELETE: True}

RESTORES_MAX = 4  # each holds up to its tenant's quota, beside the data that it will replace
SILENCE_MAX_S = 300.0

_log = logging.getLogger(__name__)


class TenantAdmin:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Room for the requests that a client may send ahead, if each is one record of the largest size.
        request_bytes = store.settings.request_bytes_max + (2 << 20)
        self._tasks = Tasks(request_bytes_max=admin.UNANSWERED_MAX * request_bytes)
        self._restoring: set[str] = set()

    def methods(self) -> dict[str, Handler]:
        return {
            admin.LIST: confirmed(self._store.root, at_once(pb.ListTenantsRequest, self._list)),
            admin.RESTORE: self._tasks.handler(self._restore),
            admin.DELETE: self._tasks.handler(self._delete),
        }

    def _list(self, _request: pb.ListTenantsRequest) -> pb.ListTenantsResponse:
        return pb.ListTenantsResponse(tenants=map(self._status, sorted(self._store.tenants)))

    def _status(self, name: str) -> pb.TenantStatus:
        tenant, tenancy = _named(self._store, name), self._store.replicas.tenancy
        is_locked = not (tenancy and name in tenancy.tenants)
        return pb.TenantStatus(
            name=name,
            locked=is_locked,
            keys=tenant.key_count,
            size_bytes=tenant.keyspace.live_bytes,
            quota_bytes=0 if is_locked else tenant.settings.quota_bytes,
            revision=tenant.keyspace.committed,
            cluster_id=tenant.metadata.cluster_id,
            holds_data=tenant.replica.has_keys,
        )

    async def _delete(self, stream: AsyncCall) -> None:
        name = parse(pb.DeleteTenantRequest, await stream.receive_one()).name
        status = self._status(name)
        if not status.locked:
            problem = f"the tenants file still names {name}; take it out of every member's file first"
            raise RpcError(Code.FAILED_PRECONDITION, problem)
        self._refuse_if_restoring(name)
        await self._store.delete(name)
        _log.info("deleted the tenant %s, which had %d keys", name, status.keys)
        await stream.send(status.SerializeToString())

    async def _restore(self, stream: AsyncCall) -> None:
        store, requests = self._store, _Requests(self._store, stream)
        begin = (await requests.take("begin")).begin
        self._check_replaceable(begin)
        if not 1 <= begin.revision <= RESTORED_REVISION_MAX:
            raise _invalid(f"the revision {begin.revision} is out of range")
        with self._turn_to_restore(begin.name):
            with store.staging(begin.revision) as staged:
                loader = _Loader(store, begin.name, staged)
                await requests.answer()
                while not (request := await requests.take("leases", "records", "sha256")).HasField("sha256"):
                    await loader.add(request)
                    await requests.answer()
                if await loader.read_back() != request.sha256:
                    raise RpcError(Code.DATA_LOSS, "the keys do not read back as they were sent")
                await requests.answer()
                await requests.take("commit")
                self._check_replaceable(begin)  # a client may have written meanwhile
                revision = await store.replace(begin.name, staged)
            _log.info(
                "restored the tenant %s: %d keys at revision %d", begin.name, staged.key_count, revision
            )
        await requests.answer(revision)

    def _check_replaceable(self, begin: pb.RestoreRequest.Begin) -> None:
        if _named(self._store, begin.name).replica.has_keys and not begin.replace:
            raise admin.holds_data(begin.name)

    def _refuse_if_restoring(self, name: str) -> None:
        if name in self._restoring:
            raise RpcError(Code.FAILED_PRECONDITION, f"the tenant {name} is being restored")

    @contextlib.contextmanager
    def _turn_to_restore(self, name: str) -> Iterator[None]:
        self._refuse_if_restoring(name)
        if len(self._restoring) >= RESTORES_MAX:
            problem = f"{RESTORES_MAX} restores are under way, which is the limit; try again when one ends"
            raise RpcError(Code.RESOURCE_EXHAUSTED, problem)
        self._restoring.add(name)
        try:
            yield
        finally:
            self._restoring.remove(name)


class _Requests:
    """The requests of one restore, one at a time."""

    def __init__(self, store: Store, stream: AsyncCall) -> None:
        self._clock, self._stream = store.clock, stream
        self._unread: deque[bytes] = deque()

    async def take(self, *steps: str) -> pb.RestoreRequest:
        if not self._unread:
            try:
                async with self._clock.timeout(SILENCE_MAX_S):
                    self._unread.extend(await self._stream.receive())
            except TimeoutError:
                problem = f"the restore sent nothing for {SILENCE_MAX_S:g} s"
                raise RpcError(Code.DEADLINE_EXCEEDED, problem) from None
        request = parse(pb.RestoreRequest, self._unread.popleft() if self._unread else b"")
        if request.WhichOneof("step") not in steps:
            raise _invalid(f"the restore's next request must be {' or '.join(steps)}")
        return request

    async def answer(self, revision: int = 0) -> None:
        await self._stream.send(pb.RestoreResponse(revision=revision).SerializeToString())


class _Loader:
    """Fills a staged keyspace, with only what a tenant could have come to hold by itself."""

    def __init__(self, store: Store, name: str, staged: Tenant) -> None:
        self._store, self._name, self._staged = store, name, staged
        self._last_key = b""

    async def add(self, request: pb.RestoreRequest) -> None:
        page = parse(RangeResponse, request.records)
        if len(page.kvs) + len(request.leases.leases) > admin.ITEMS_PER_REQUEST_MAX:
            raise _invalid(f"a request may have {admin.ITEMS_PER_REQUEST_MAX} keys or leases")
        for lease in request.leases.leases:
            if not lease.id or not 0 < lease.ttl_s <= TTL_MAX_S:
                raise _invalid(f"the lease {lease.id:x} cannot have a TTL of {lease.ttl_s} s")
        if leases := request.leases.leases:
            await self._store.load_leases(self._staged, ((each.id, each.ttl_s) for each in leases))
        if len(self._staged.leases.ttls) > LEASES_MAX:
            raise _invalid(f"a tenant may have {LEASES_MAX:,} leases")
        if request.records:
            self._check(page)
            try:
                await self._store.load(self._staged, request.records)
            except ValueError as error:
                raise _invalid(str(error)) from None
        quota_bytes = self._store.replicas.settings_of(self._name).quota_bytes
        if self._staged.keyspace.live_bytes > quota_bytes:
            raise admin.over_quota(self._name, quota_bytes)

    def _check(self, page: RangeResponse) -> None:
        revision = self._staged.keyspace.revision
        for record in page.kvs:
            key = record.key
            if key <= self._last_key:
                raise _invalid(f"the key {key[:200]!r} is empty, repeated or out of order")
            if not 0 < record.create_revision <= record.mod_revision <= revision or record.version < 1:
                raise _invalid(f"the key {key[:200]!r} cannot exist at revision {revision}")
            if record.lease and record.lease not in self._staged.leases.ttls:
                raise _invalid(f"the key {key[:200]!r} has the lease {record.lease:x}, which is missing")
            self._last_key = key

    async def read_back(self) -> bytes:
        keyspace, digest = self._staged.keyspace, hashlib.sha256()
        start: bytes | None = b""
        while start is not None:
            part, _, start = _reading.scan(keyspace, start, None, keyspace.revision)
            digest.update(part)
            await asyncio.sleep(0)
        return digest.digest()


def _named(store: Store, name: str) -> Tenant:
    if tenant := store.tenants.get(name):
        return tenant
    raise admin.no_such_tenant(name)


def _invalid(problem: str) -> RpcError:
    return RpcError(Code.INVALID_ARGUMENT, problem)
