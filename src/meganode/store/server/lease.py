"""The Lease service."""

from functools import partial

from meganode.etcd import etcd_pb2 as pb
from meganode.rpc.server import Call, Handler
from meganode.store.mvcc import slices
from meganode.store.mvcc.slices import Sliced
from meganode.store.mvcc.validation import parse
from meganode.store.server.handlers import applied, finish_in_turn, refuse_if_full
from meganode.store.tenant import Tenant


class LeaseService:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._leases = tenant.leases

    def methods(self) -> dict[str, Handler]:
        tenant = self._tenant
        return {
            "/etcdserverpb.Lease/LeaseGrant": applied(tenant, pb.LeaseGrantRequest, self._grant),
            "/etcdserverpb.Lease/LeaseRevoke": applied(tenant, pb.LeaseRevokeRequest, self._revoke),
            "/etcdserverpb.Lease/LeaseTimeToLive": applied(tenant, pb.LeaseTimeToLiveRequest, self._describe),
            "/etcdserverpb.Lease/LeaseLeases": applied(tenant, pb.LeaseLeasesRequest, self._list),
            "/etcdserverpb.Lease/LeaseKeepAlive": _KeepAlive(tenant),
        }

    def _grant(self, request: pb.LeaseGrantRequest, _size: int) -> Sliced[list[bytes]]:
        lease = self._leases.grant(request.ID, request.TTL)
        self._tenant.commits.hold()
        yield from ()
        return [pb.LeaseGrantResponse(ID=lease, TTL=self._leases.ttls[lease]).SerializeToString()]

    def _revoke(self, request: pb.LeaseRevokeRequest, _size: int) -> Sliced[list[bytes]]:
        yield from self._leases.revoke(request.ID)
        self._tenant.commits.hold()
        return []

    def _describe(self, request: pb.LeaseTimeToLiveRequest, _size: int) -> Sliced[list[bytes]]:
        keyspace, response = self._tenant.keyspace, pb.LeaseTimeToLiveResponse(ID=request.ID, TTL=-1)
        if request.ID in self._leases.ttls:
            response.TTL = self._leases.remaining_s(request.ID)
            response.grantedTTL = self._leases.ttls[request.ID]
        parts = [response.SerializeToString()]
        if request.keys:
            for keys in slices.chunks(keyspace.keys_of_lease(request.ID), keyspace.slice_records):
                parts.append(pb.LeaseTimeToLiveResponse(keys=keys).SerializeToString())
                yield 0
        return parts

    def _list(self, _request: pb.LeaseLeasesRequest, _size: int) -> Sliced[list[bytes]]:
        parts = []
        for leases in slices.chunks(list(self._leases.ttls), self._tenant.keyspace.slice_records):
            statuses = [pb.LeaseStatus(ID=lease) for lease in leases]
            parts.append(pb.LeaseLeasesResponse(leases=statuses).SerializeToString())
            yield 0
        return parts


class _KeepAlive(Handler):
    def __init__(self, tenant: Tenant) -> None:
        super().__init__(client_streaming=True)
        self._tenant = tenant

    def on_message(self, call: Call, message: bytes) -> int:
        refuse_if_full(self._tenant.commits)
        lease = parse(pb.LeaseKeepAliveRequest, message).ID
        # A renewal does not wait for a long request, unless that is the end of its own lease.
        if lease and lease == self._tenant.leases.revoking:
            self._tenant.applier.submit(call, self._renew(call, lease))
        else:
            slices.at_once(self._renew(call, lease))
        return 0

    def on_half_close(self, call: Call) -> int:
        finish_in_turn(self._tenant, call)
        return 0

    def _renew(self, call: Call, lease: int) -> Sliced[None]:
        tenant = self._tenant
        header = tenant.header(tenant.keyspace.revision)
        reply = pb.LeaseKeepAliveResponse(header=header, ID=lease, TTL=tenant.leases.renew(lease))
        tenant.commits.then(call, partial(call.send, reply.SerializeToString()))
        yield from ()
