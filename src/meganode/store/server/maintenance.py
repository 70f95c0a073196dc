"""As much of the Maintenance service as etcdctl needs."""

from collections.abc import Iterator

import google_crc32c

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.server import Call, Handler
from meganode.rpc.status import Code, RpcError
from meganode.store.backup import backup
from meganode.store.formats_pb2 import Manifest, Metadata
from meganode.store.mvcc import _reading, ranges
from meganode.store.mvcc.bounds import EVERYTHING
from meganode.store.mvcc.leases import list_leases
from meganode.store.mvcc.slices import Sliced
from meganode.store.server.handlers import Method, at_once, confirmed, refuse_if_full
from meganode.store.server.reads import Reads
from meganode.store.tenant import Tenant

# The release whose behaviour we follow. kube-apiserver trusts watch progress only from 3.5.13 on.
ETCD_VERSION = "3.6.17"
ETCD_CLUSTER_VERSION = "3.6.0"

_BACKUP_QUEUED_BYTES_MAX = 2 << 20


class MaintenanceService:
    def __init__(self, tenant: Tenant, reads: Reads) -> None:
        self._tenant = tenant
        self._reads = reads

    def methods(self) -> dict[str, Handler]:
        return {
            "/etcdserverpb.Maintenance/Alarm": at_once(pb.AlarmRequest, self._alarm),
            "/etcdserverpb.Maintenance/Defragment": at_once(pb.DefragmentRequest, self._defragment),
            "/etcdserverpb.Maintenance/HashKV": confirmed(self._tenant, Method(pb.HashKVRequest, self._hash)),
            "/etcdserverpb.Maintenance/Snapshot": _Backup(self._tenant, self._reads),
        }

    def _header(self) -> pb.ResponseHeader:
        return self._tenant.header(self._tenant.keyspace.committed)

    def _alarm(self, request: pb.AlarmRequest) -> pb.AlarmResponse:
        if request.action == pb.AlarmRequest.ACTIVATE:
            raise RpcError(Code.UNIMPLEMENTED, "meganode: only the store itself raises alarms")
        tenant, alarms = self._tenant, []
        if tenant.quota.alarm and request.alarm in (pb.NONE, pb.NOSPACE):
            alarms.append(pb.AlarmMember(memberID=tenant.metadata.member_id, alarm=pb.NOSPACE))
            if request.action == pb.AlarmRequest.DEACTIVATE:
                tenant.quota.disarm()
        return pb.AlarmResponse(header=self._header(), alarms=alarms)

    def _defragment(self, _request: pb.DefragmentRequest) -> pb.DefragmentResponse:
        return pb.DefragmentResponse(header=self._header())

    def _hash(self, call: Call, request: pb.HashKVRequest) -> None:
        """Hashes the keys as they were at one revision. Unlike etcd's, it does not depend on history."""
        keyspace = self._tenant.keyspace
        revision = self._reads.revision_to_read(request.revision, EVERYTHING)
        reply = pb.HashKVResponse(
            header=self._header(), compact_revision=keyspace.compacted, hash_revision=revision
        )

        def work() -> Sliced[list[bytes]]:
            for part in ranges.records(keyspace, EVERYTHING, revision):
                reply.hash = google_crc32c.extend(reply.hash, part)
                yield 0
            return [reply.SerializeToString()]

        self._reads.serve(call, EVERYTHING, revision, work())


class _Backup(Handler):
    """Streams a backup no faster than the client reads it."""

    def __init__(self, tenant: Tenant, reads: Reads) -> None:
        super().__init__()
        self._tenant = tenant
        self._reads = reads

    def on_message(self, call: Call, message: bytes) -> int:
        refuse_if_full(self._tenant.commits)
        self._tenant.applier.submit(call, self._begin(call))
        return 0

    def _begin(self, call: Call) -> Sliced[None]:
        tenant = self._tenant
        # The leases are known only as they are now, so back up this moment once it is committed.
        revision = tenant.keyspace.revision
        manifest = Manifest(metadata=Metadata(revision=revision))
        yield from list_leases(manifest, tenant.leases.ttls)
        call.state = revision, backup.encode(manifest, self._records(call, revision))
        self._reads.hold(call, EVERYTHING, revision)
        tenant.commits.then(call, lambda: self.on_writable(call))

    def _records(self, call: Call, revision: int) -> Iterator[bytes]:
        start: bytes | None = b""
        while start is not None:
            # What has been sent needs no history, which matters once heartbeats are behind it.
            self._reads.hold(call, (start, None), revision)
            part, _, start = _reading.scan(self._tenant.keyspace, start, None, revision)
            yield part

    def on_writable(self, call: Call) -> int:
        if call.closed:
            return 0
        pieces: Iterator[bytes]
        revision, pieces = call.state
        try:
            self._reads.check_hold(call)
        except RpcError as error:
            advice = "the backup was read too slowly for the rate of writes; raise --history-bytes"
            return call.fail(error.code, f"{error.message}: {advice}")
        piece = next(pieces, None)
        if piece is None:
            self._reads.release(call)
            return call.finish()
        reply = pb.SnapshotResponse(
            header=self._tenant.header(revision), blob=piece, version=ETCD_CLUSTER_VERSION
        )
        call.send(reply.SerializeToString())
        if call.queued_bytes() >= _BACKUP_QUEUED_BYTES_MAX:
            return call.want_writable()
        self._tenant.turns.call_soon(self.on_writable, call)
        return 0
