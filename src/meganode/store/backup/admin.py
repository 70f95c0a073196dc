"""An operator's client for the tenants of a running store. server/tenant_admin.py is the other end."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from meganode.errors import MeganodeError
from meganode.etcd.client import EtcdClient
from meganode.etcd.errors import parse_reply
from meganode.etcd.etcd_pb2 import KeyValue, RangeResponse, SnapshotRequest, SnapshotResponse
from meganode.rpc.status import Code, RpcError
from meganode.store.backup import admin_pb2 as pb
from meganode.store.backup import backup
from meganode.store.mvcc.leases import as_changes
from meganode.store.tenants import paths

LIST, RESTORE, DELETE = (f"/meganode.Tenants/{name}" for name in ("List", "Restore", "Delete"))
ACTIVITY = "/meganode.Store/Activity"
_SNAPSHOT = "/etcdserverpb.Maintenance/Snapshot"

# The store checks each request of a restore in one turn, while other tenants wait.
ITEMS_PER_REQUEST_MAX = 1024
REQUEST_BYTES = 256 << 10  # unless a single record is larger
UNANSWERED_MAX = 4


def no_such_tenant(name: str) -> RpcError:
    advice = "`meganode tenants list` shows them, and the tenants file adds one"
    return RpcError(Code.NOT_FOUND, f"the store has no tenant named {name!r}; {advice}")


def holds_data(name: str) -> RpcError:
    return RpcError(Code.FAILED_PRECONDITION, f"the tenant {name} holds keys; pass --replace to discard them")


def over_quota(name: str, quota_bytes: int) -> RpcError:
    problem = f"the data is larger than the quota of the tenant {name}, which is {quota_bytes:,} bytes"
    return RpcError(Code.RESOURCE_EXHAUSTED, f"{problem}; raise it in the tenants file")


class Admin:
    def __init__(self, client: EtcdClient) -> None:
        self._client = client

    async def tenants(self) -> list[pb.TenantStatus]:
        """It also moves the client to an endpoint that answers, which a stream cannot do for itself."""
        try:
            reply = await self._client.call_path(LIST, pb.ListTenantsRequest(), repeatable=True)
        except RpcError as error:
            if error.code in (Code.UNIMPLEMENTED, Code.PERMISSION_DENIED):
                needs = "a store that runs with --tenants, and the certificate of one of its operators"
                raise MeganodeError(f"this needs {needs} ({error})") from None
            raise
        return list(parse_reply(pb.ListTenantsResponse, reply).tenants)

    async def tenant(self, name: str) -> pb.TenantStatus:
        for tenant in await self.tenants():
            if tenant.name == name:
                return tenant
        raise no_such_tenant(name)

    async def delete(self, name: str) -> pb.TenantStatus:
        await self.tenant(name)
        reply = await self._client.call_path(DELETE, pb.DeleteTenantRequest(name=name), repeatable=False)
        return parse_reply(pb.TenantStatus, reply)

    async def save(self, name: str, path: Path) -> int:
        """Returns the backup's revision. An earlier file at `path` stays until the new one is whole."""
        revision = 0
        # A connection can act for only one tenant.
        async with self._client.clone(path_prefix=paths.operator_prefix(name)) as client:
            with (
                tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as directory,
                (part := Path(directory, "part")).open("w+b") as file,
                client.channel.stream(_SNAPSHOT) as stream,
            ):
                part.chmod(0o600)
                stream.send(SnapshotRequest().SerializeToString())
                stream.close_send()
                async for message in stream:
                    reply = parse_reply(SnapshotResponse, message)
                    revision = reply.header.revision
                    file.write(reply.blob)
                if not backup.ends_with_its_sha256(file):
                    raise MeganodeError(f"the backup of {name} arrived damaged")
                os.fsync(file.fileno())
                part.replace(path)
        return revision

    def restoring(self, name: str, *, replace: bool) -> "Restore":
        return Restore(self._client, name, replace)


class Restore:
    """The tenant is as it was until `commit`. Closing this before then drops what the store was sent."""

    def __init__(self, client: EtcdClient, name: str, replace: bool) -> None:
        self._stream = client.channel.stream(RESTORE)
        self._name, self._replace = name, replace
        self._unanswered = 0

    async def stage(
        self, revision: int, records: Iterable[KeyValue], leases: Iterable[tuple[int, int]]
    ) -> None:
        """Sends the records, which come in key order, and has the store read them back."""
        begin = pb.RestoreRequest.Begin(name=self._name, revision=revision, replace=self._replace)
        digest, unsent_leases = hashlib.sha256(), iter(leases)
        try:
            await self._ask(pb.RestoreRequest(begin=begin))
            while some := as_changes(itertools.islice(unsent_leases, ITEMS_PER_REQUEST_MAX)):
                await self._send(pb.RestoreRequest(leases=pb.RestoreRequest.Leases(leases=some)))
            for page in _pages(records):
                digest.update(page)
                await self._send(pb.RestoreRequest(records=page))
            await self._ask(pb.RestoreRequest(sha256=digest.digest()))
        except RpcError as error:
            raise MeganodeError(f"{error}. The tenant was not changed") from error

    async def commit(self) -> int:
        """Returns the tenant's new revision."""
        try:
            return (await self._ask(pb.RestoreRequest(commit=True))).revision
        except RpcError as error:
            if error.code == Code.FAILED_PRECONDITION:
                raise MeganodeError(f"{error}. The tenant was not changed") from error
            raise MeganodeError(
                f"{error}. The tenant has either all of its old data or all of the new; "
                "`meganode tenants list` shows its keys and revision"
            ) from error

    def close(self) -> None:
        self._stream.cancel()

    async def _send(self, request: pb.RestoreRequest) -> None:
        if self._unanswered >= UNANSWERED_MAX:
            await self._receive()
        self._stream.send(request.SerializeToString())
        self._unanswered += 1

    async def _ask(self, request: pb.RestoreRequest) -> pb.RestoreResponse:
        await self._send(request)
        while self._unanswered > 1:
            await self._receive()
        return await self._receive()

    async def _receive(self) -> pb.RestoreResponse:
        if (message := await self._stream.receive()) is None:
            raise RpcError(Code.INTERNAL, "the store ended the restore early")
        self._unanswered -= 1
        return parse_reply(pb.RestoreResponse, message)


def _pages(records: Iterable[KeyValue]) -> Iterator[bytes]:
    page, size = RangeResponse(), 0
    for record in records:
        record_bytes = len(record.key) + len(record.value)
        if page.kvs and (size + record_bytes > REQUEST_BYTES or len(page.kvs) == ITEMS_PER_REQUEST_MAX):
            yield page.SerializeToString()
            page, size = RangeResponse(), 0
        page.kvs.append(record)
        size += record_bytes
    if page.kvs:
        yield page.SerializeToString()
