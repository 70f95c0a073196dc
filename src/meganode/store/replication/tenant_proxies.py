"""A member's methods when its store has tenants.

Each client of a tenant has a leader proxy of its own, and so its own connection to the leader. One tenant's
streams and unread replies then cannot use up the limits of a connection that another needs.
"""

from collections.abc import Mapping

from meganode.rpc.server import Handler
from meganode.rpc.status import Code, RpcError
from meganode.store.replication.backlog import Backlog, TenantBacklog
from meganode.store.replication.leader_proxy import LeaderProxy, forwarded
from meganode.store.server import LEADER_METHODS
from meganode.store.server.handlers import Refused
from meganode.store.server.member_status import PROBE_METHOD, STORE_METHODS, MemberStatus
from meganode.store.tenants import paths
from meganode.store.tenants.file import Caller

_NO_TENANT = dict.fromkeys(
    LEADER_METHODS, Refused(RpcError(Code.NOT_FOUND, "meganode: the store has no such tenant"))
)


class TenantProxies:
    def __init__(self, root: LeaderProxy, status: MemberStatus, storage_check: Mapping[str, Handler]) -> None:
        self._root, self._status, self._storage_check = root, status, storage_check
        self._proxies: dict[str, dict[str, LeaderProxy]] = {}  # by tenant and common name
        self._backlog = Backlog()
        self._backlogs: dict[str, TenantBacklog] = {}

    def operator_methods(self) -> Mapping[str, Handler]:
        methods = self._root.methods()
        return {path: methods[path] for path in STORE_METHODS}

    def member_methods(self) -> Mapping[str, Handler]:
        methods = self._root.methods()
        return {
            **{path: methods[path] for path in map(forwarded, (*STORE_METHODS, PROBE_METHOD))},
            **self._storage_check,
        }

    def tenant_methods(self, caller: Caller, *, is_forwarded: bool) -> Mapping[str, Handler]:
        proxies = self._proxies.setdefault(caller.tenant, {})
        if caller.common_name not in proxies:
            backlog = self._backlogs.setdefault(caller.tenant, TenantBacklog(self._backlog))
            proxies[caller.common_name] = self._root.add_follower(
                paths.forwarding_prefix(caller), backlog, lambda: self._local_methods(caller.tenant)
            )
        methods = proxies[caller.common_name].methods()
        return {
            path: methods[path]
            for path in (map(forwarded, LEADER_METHODS) if is_forwarded else LEADER_METHODS)
        }

    def release(self, caller: Caller) -> None:
        self._root.remove_follower(self._proxies[caller.tenant].pop(caller.common_name))
        if not self._proxies[caller.tenant]:
            del self._proxies[caller.tenant], self._backlogs[caller.tenant]

    def _local_methods(self, tenant: str) -> Mapping[str, Handler]:
        services = self._status.services_of(tenant)
        return services.methods if services else _NO_TENANT
