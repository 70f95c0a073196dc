"""The KV service. A Put or a DeleteRange is a Txn of one operation."""

from functools import partial

from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.errors import EtcdError
from meganode.rpc.server import Call, Handler
from meganode.rpc.status import RpcError
from meganode.store.mvcc import validation
from meganode.store.mvcc.slices import Sliced
from meganode.store.server._guarded import GuardedTxns, TxnHandler, TxnStreamHandler
from meganode.store.server.handlers import (
    Applied,
    Method,
    applied,
    confirmed,
    finish_in_turn,
    refuse_if_full,
)
from meganode.store.server.reads import RangeStreamHandler, Reads
from meganode.store.settings import Settings
from meganode.store.tenant import Tenant

BATCH_FAILURE_BYTES_MAX = 64 << 20


class KvService:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self.reads = Reads(tenant)
        self.general_txns = 0
        self.guarded = GuardedTxns(
            tenant.keyspace,
            tenant.commits,
            tenant.leases.ttls,
            tenant.header(0).SerializeToString(),
            tenant.settings.quota_bytes,
            tenant.settings.request_bytes_max,
        )
        tenant.on_configured.append(self._configure)

    def _configure(self, settings: Settings) -> None:
        self.guarded.quota_bytes = settings.quota_bytes

    def methods(self) -> dict[str, Handler]:
        tenant = self._tenant
        return {
            "/etcdserverpb.KV/Range": confirmed(tenant, Method(pb.RangeRequest, self.reads.range)),
            "/etcdserverpb.KV/RangeStream": confirmed(tenant, RangeStreamHandler(self.reads)),
            "/etcdserverpb.KV/Put": applied(tenant, pb.PutRequest, self._put),
            "/etcdserverpb.KV/DeleteRange": applied(tenant, pb.DeleteRangeRequest, self._delete),
            "/etcdserverpb.KV/Txn": TxnHandler(self.guarded, Applied(tenant, self._txn).on_message),
            "/etcdserverpb.KV/Compact": applied(tenant, pb.CompactionRequest, self._compact),
            "/meganode.Store/RangeKeys": confirmed(
                tenant, Method(pb.RangeKeysRequest, self.reads.range_keys)
            ),
            "/meganode.Store/TxnStream": TxnStreamHandler(
                self.guarded,
                tenant.applier.submit,
                self._finish_batch,
                partial(finish_in_turn, tenant),
                tenant.share.count_requests if tenant.share else None,
            ),
        }

    def _txn(self, message: bytes) -> Sliced[list[bytes]]:
        tenant = self._tenant
        # A Txn that queued behind a long request has not been offered to the compiled path yet.
        if (response := self.guarded.apply(message)) is not None:
            return [response]
        request = validation.parse(pb.TxnRequest, message)
        validation.check_txn(request, tenant.settings.txn_operations_max)
        self._check_size(len(message))
        self.general_txns += 1
        parts = yield from tenant.txns.run(request, len(message))
        return [tenant.encoded_header(tenant.keyspace.revision), *parts]

    def _finish_batch(self, call: Call, result: pb.TxnBatchResult, messages: list[bytes]) -> Sliced[None]:
        failure_bytes = result.ByteSize()
        for index, message in enumerate(messages, len(result.revisions)):
            revision = 0
            try:
                refuse_if_full(self._tenant.commits)
                if failure_bytes > BATCH_FAILURE_BYTES_MAX:
                    raise EtcdError.TOO_MANY_REQUESTS.exception()
                response = pb.TxnResponse.FromString(b"".join((yield from self._txn(message))))
                if response.succeeded:
                    revision = response.header.revision
                else:
                    failure_bytes += result.failures.add(index=index, response=response).ByteSize()
            except RpcError as error:
                result.failures.add(index=index, code=error.code, message=error.message)
            result.revisions.append(revision)
            yield 0
        reply = result.SerializeToString()
        self._tenant.commits.then(call, partial(call.send, reply), len(reply))

    def _put(self, request: pb.PutRequest, size: int) -> Sliced[list[bytes]]:
        validation.check_put(request)
        self._check_size(size)
        # Outside a Txn, etcd looks at the lease before the key.
        if request.lease and request.lease not in self._tenant.leases.ttls:
            raise EtcdError.LEASE_NOT_FOUND.exception()
        return self._tenant.txns.run_alone(request, size)

    def _delete(self, request: pb.DeleteRangeRequest, size: int) -> Sliced[list[bytes]]:
        validation.check_delete(request)
        self._check_size(size)
        return self._tenant.txns.run_alone(request, size)

    def _compact(self, request: pb.CompactionRequest, _size: int) -> Sliced[list[bytes]]:
        self._tenant.compact(request.revision)
        yield from ()
        return []

    def _check_size(self, request_bytes: int) -> None:
        if request_bytes > self._tenant.settings.request_bytes_max:
            raise EtcdError.REQUEST_TOO_LARGE.exception()
