"""Gives each connection the methods that its certificate allows, once, when its handshake ends.

A tenant's client gets that tenant's methods, and no call of it is looked at here. An operator or a member
gets the store's, and one tenant's too when it first calls a path that names it (see tenants/paths.py).
Whenever the routes that a connection was given stop being right, it is closed.
"""

import logging
import ssl
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Protocol

from meganode.etcd.errors import EtcdError
from meganode.rpc.server import Handler, Limits, Route, Routes, Server, ServerConnection, Share
from meganode.rpc.status import Code, RpcError
from meganode.rpc.tasks import Tasks
from meganode.rpc.tls import peer_names
from meganode.runtime.health import Page
from meganode.runtime.throttle import ThrottledLog
from meganode.store.backup.admin import ACTIVITY
from meganode.store.backup.admin_pb2 import ActivityRequest, ActivityResponse
from meganode.store.fairness import new_share
from meganode.store.server import LEADER_METHODS, health, json_gateway
from meganode.store.server.concurrency import ConcurrencyService
from meganode.store.server.handlers import Refused, at_once
from meganode.store.server.hiding import hide_collections
from meganode.store.server.member_status import MemberStatus
from meganode.store.tenants import paths
from meganode.store.tenants.file import NOBODY, Caller, Identity, TenantsFile

CONNECTIONS_MAX = 131072
NAME_CONNECTIONS_MAX = 2048  # for a certificate that is no tenant's

Methods = Mapping[str, Handler]
# By method and status. The status is None for calls that have begun.
CallCounts = Counter[tuple[str, Code | None]]

_WARNING_INTERVAL_S = 5.0
_DENIED = EtcdError.PERMISSION_DENIED.exception()
_NAMELESS = RpcError(_DENIED.code, f"{_DENIED.message}: the tenants file does not allow this certificate")
_NO_TENANT = RpcError(Code.NOT_FOUND, "meganode: the store has no such tenant")
_SECOND_TENANT = RpcError(Code.FAILED_PRECONDITION, "meganode: a connection can act for only one tenant")

_log = logging.getLogger(__name__)


class Backend(Protocol):
    """The methods that need the leader. A member's pass through its leader proxies."""

    def operator_methods(self) -> Methods: ...

    def member_methods(self) -> Methods: ...

    def tenant_methods(self, caller: Caller, *, is_forwarded: bool) -> Methods | None:
        """None if the store has no such tenant."""

    def release(self, caller: Caller) -> None:
        """The caller's methods are no longer in use."""


class _Way(Enum):
    """How calls reach a tenant."""

    CLIENT = auto()
    HIDING = auto()  # see hiding.py
    OPERATOR = auto()
    FORWARDED = auto()


@dataclass
class _Served:
    routes: Routes
    prefix: str
    connections: set[ServerConnection] = field(default_factory=set)


@dataclass
class _ServedTenant:
    tasks: Tasks
    by_key: dict[tuple[str, _Way], _Served] = field(default_factory=dict)  # by common name and way
    earlier_calls: CallCounts = field(default_factory=Counter)  # on routes that are gone
    forwarding: Share = field(default_factory=new_share)  # while this member does not lead


@dataclass(slots=True)
class _Peer:
    names: tuple[str, ...]
    identity: Identity
    key: tuple[Caller, _Way] | None = None  # of the tenant's routes that it has


class TenantRouter:
    def __init__(
        self,
        file: TenantsFile,
        member: MemberStatus,
        backend: Backend,
        *,
        confinements: Mapping[str, Callable[[Methods], Methods]],
        pages: Callable[[str], Callable[[bytes], Page]],
        serves_json: bool,
        request_bytes_max: int,
    ) -> None:
        """`confinements` are by common name. `pages` gives a tenant's health pages, or for "" the store's."""
        self.file = file
        self._member, self._backend, self._confinements = member, backend, confinements
        self._pages, self._serves_json, self._request_bytes_max = pages, serves_json, request_bytes_max
        self._tasks = Tasks(request_bytes_max)
        self._every_path = [*LEADER_METHODS, *self._own_methods("", {}, self._tasks)]
        self._tenants: dict[str, _ServedTenant] = {}
        self._awaited: set[str] = set()  # tenants whose clients came before the store had them
        self._store_routes: dict[tuple[Identity, str], Routes] = {}
        self._peers: dict[ServerConnection, _Peer] = {}
        self._by_names: defaultdict[tuple[str, ...], set[ServerConnection]] = defaultdict(set)
        self._warnings = ThrottledLog(_log, _WARNING_INTERVAL_S)
        self.refused_calls = 0  # of certificates that the file does not allow
        self.handshakes, self._others = new_share(), new_share()
        member.on_tenant_changed = self._on_tenant_changed
        member.on_role_changed = self._rejoin

    def configure(self, file: TenantsFile) -> None:
        before, self.file = self.file, file
        for names, connections in list(self._by_names.items()):
            if file.identify(names) != before.identify(names):
                self._close(connections)
        for name, tenant in list(self._tenants.items()):
            for common_name, way in list(tenant.by_key):
                if not file.allows(caller := Caller(common_name, name)):
                    self._drop(caller, way)

    async def close(self) -> None:
        for tasks in (self._tasks, *(tenant.tasks for tenant in self._tenants.values())):
            await tasks.close()

    # For metrics

    def connection_count(self, name: str) -> int:
        tenant = self._tenants.get(name)
        return sum(len(served.connections) for served in tenant.by_key.values()) if tenant else 0

    def calls(self, name: str) -> CallCounts:
        """The calls that this member has had in a tenant's name, or for "" in nobody's."""
        counts = CallCounts()
        if not name:
            for routes in self._store_routes.values():
                _count_calls(counts, routes, "")
        elif tenant := self._tenants.get(name):
            counts.update(tenant.earlier_calls)
            for served in tenant.by_key.values():
                _count_calls(counts, served.routes, served.prefix)
        return counts

    def _activity(self, name: str) -> ActivityResponse:
        services = self._member.tenant_services.get(name)
        begun = ((path, count) for (path, code), count in self.calls(name).items() if code is None)
        return ActivityResponse(
            watch_streams=services.watch.streams if services else 0,
            calls=sum(count for path, count in begun if path.startswith("/etcdserverpb.")),
        )

    def share_of(self, name: str) -> Share | None:
        """What pays for a tenant's work on this member."""
        led = self._member.store.tenants.get(name) if self._member.store else None
        return led.share if led else self._tenants[name].forwarding if name in self._tenants else None

    # Connections

    def admit(self, connection: ServerConnection, names: tuple[str, ...], is_hiding: bool) -> Routes:
        identity = self.file.identify(names)
        peer = self._peers[connection] = _Peer(names, identity)
        self._by_names[names].add(connection)
        connection.join(self._others)
        self._limit_connections(connection, peer)
        if identity == NOBODY:
            return self._refusing_routes(Refused(partial(self._refuse_nobody, names)))
        confined = next(filter(self._confinement, names), "")
        if identity.tenant:
            caller = Caller(confined or names[0], identity.tenant)
            if routes := self._attach(connection, peer, caller, _Way.HIDING if is_hiding else _Way.CLIENT):
                return routes
            self._awaited.add(identity.tenant)
            return self._refusing_routes(Refused(_NO_TENANT))
        if (identity, confined) not in self._store_routes:
            methods = self._store_methods(identity)
            self._store_routes[identity, confined] = self._routes(methods, confined, self._tasks, "")
        return self._store_routes[identity, confined]

    def route_of_other_path(self, connection: ServerConnection, path: str) -> Route | None:
        peer = self._peers[connection]
        identity, named = peer.identity, paths.caller_of(path)
        if identity == NOBODY:
            return _refusing_route(self._refuse_nobody(peer.names))
        if named is None:
            return _refusing_route(_DENIED) if path.startswith("/meganode.") else None
        if named.common_name:
            caller, way, is_allowed = named, _Way.FORWARDED, identity.is_member
        else:
            caller, way, is_allowed = Caller(peer.names[0], named.tenant), _Way.OPERATOR, identity.is_operator
        if not is_allowed or any(map(self._confinement, peer.names)):
            return _refusing_route(_DENIED)
        if not self.file.allows(caller):
            return _refusing_route(self._refuse_nobody((caller.common_name,)))
        if peer.key:
            return None if peer.key == (caller, way) else _refusing_route(_SECOND_TENANT)
        routes = self._attach(connection, peer, caller, way)
        if routes is None:
            return _refusing_route(_NO_TENANT)
        connection.routes = routes.all + connection.routes
        return routes.by_path.get(path)

    def release(self, connection: ServerConnection) -> None:
        if peer := self._peers.pop(connection, None):
            self._by_names[peer.names].remove(connection)
            if not self._by_names[peer.names]:
                del self._by_names[peer.names]
            if peer.key:
                caller, way = peer.key
                connections = self._tenants[caller.tenant].by_key[caller.common_name, way].connections
                connections.remove(connection)
                # An operator can name any tenant, so its routes would add up.
                if not connections and self.file.identify([caller.common_name]).is_operator:
                    self._drop(caller, way)

    def _attach(self, connection: ServerConnection, peer: _Peer, caller: Caller, way: _Way) -> Routes | None:
        tenant = self._tenants.get(caller.tenant) or _ServedTenant(Tasks(self._request_bytes_max))
        served = tenant.by_key.get((caller.common_name, way)) or self._serve(caller, way, tenant.tasks)
        if served is None:
            return None
        self._tenants[caller.tenant], tenant.by_key[caller.common_name, way] = tenant, served
        served.connections.add(connection)
        peer.key = caller, way
        connection.join(self.share_of(caller.tenant) or self._others)
        return served.routes

    def _limit_connections(self, connection: ServerConnection, peer: _Peer) -> None:
        if name := peer.identity.tenant:
            count, limit = self.connection_count(name) + 1, self.file.tenancy.tenants[name].connections_max
        else:
            count, limit = len(self._by_names[peer.names]), NAME_CONNECTIONS_MAX
        if count > limit and not peer.identity.is_member:
            connection.abort(f"{name or peer.names!r} has {limit} connections already")
            if share := self.share_of(name):
                share.refused["connections"] += 1

    def _rejoin(self) -> None:
        for connection, peer in self._peers.items():
            if peer.key:
                connection.join(self.share_of(peer.key[0].tenant) or self._others)

    def _on_tenant_changed(self, name: str) -> None:
        if tenant := self._tenants.get(name):
            for common_name, way in list(tenant.by_key):
                self._drop(Caller(common_name, name), way)
        if name in self._awaited:
            self._awaited.remove(name)
            for names, connections in list(self._by_names.items()):
                if self.file.identify(names).tenant == name:
                    self._close(connections)

    def _drop(self, caller: Caller, way: _Way) -> None:
        tenant = self._tenants[caller.tenant]
        served = tenant.by_key.pop((caller.common_name, way))
        for connection in served.connections:
            self._peers[connection].key = None
        self._close(served.connections)
        _count_calls(tenant.earlier_calls, served.routes, served.prefix)
        if all(common_name != caller.common_name for common_name, _ in tenant.by_key):
            self._backend.release(caller)
        if not tenant.by_key and caller.tenant not in self.file.tenancy.tenants:
            del self._tenants[caller.tenant]

    def _close(self, connections: Iterable[ServerConnection]) -> None:
        for connection in list(connections):
            connection.go_away()

    # Routes

    def _serve(self, caller: Caller, way: _Way, tasks: Tasks) -> _Served | None:
        methods = self._backend.tenant_methods(caller, is_forwarded=way is _Way.FORWARDED)
        if methods is None:
            return None
        if way is _Way.FORWARDED:
            return _prefixed(paths.forwarding_prefix(caller), methods)
        methods = {**methods, **self._own_methods(caller.tenant, methods, tasks)}
        if way is _Way.OPERATOR:
            return _prefixed(paths.operator_prefix(caller.tenant), methods)
        if way is _Way.HIDING:
            methods = hide_collections(methods)
        return _Served(self._routes(methods, caller.common_name, tasks, caller.tenant), "")

    def _own_methods(self, tenant: str, leaders: Methods, tasks: Tasks) -> Methods:
        """Those that each member answers itself."""
        return {
            **self._member.methods(tenant),
            ACTIVITY: at_once(ActivityRequest, lambda _: self._activity(tenant)),
            **ConcurrencyService(leaders, tasks).methods(),
            **health.methods(self._member, tasks),
        }

    def _refusing_routes(self, refused: Handler) -> Routes:
        return self._routes(dict.fromkeys(self._every_path, refused), "", self._tasks, "")

    def _refuse_nobody(self, names: tuple[str, ...]) -> RpcError:
        self.refused_calls += 1
        self._warnings.warning(
            "refused a call: the tenants file does not allow the common names %r", list(names)
        )
        return _NAMELESS

    def _store_methods(self, identity: Identity) -> Methods:
        """An operator's, a member's or a monitor's. They reach no keyspace, not even the store's root."""
        own = {**self._member.methods(), **health.methods(self._member, self._tasks)}
        methods: dict[str, Handler] = dict.fromkeys(self._every_path, Refused(_DENIED))
        if identity.is_operator:
            methods |= {**own, **self._backend.operator_methods()}
        if identity.is_member:
            methods |= self._backend.member_methods()
        return methods

    def _confinement(self, common_name: str) -> Callable[[Methods], Methods] | None:
        """A common name is one tenant's, so `meganode-gateway:a` is confined as `meganode-gateway` is."""
        return self._confinements.get(common_name) or self._confinements.get(common_name.partition(":")[0])

    def _routes(self, methods: Methods, common_name: str, tasks: Tasks, tenant: str) -> Routes:
        if confine := self._confinement(common_name):
            methods = confine(methods)
        posts = tasks.handler(partial(json_gateway.serve, methods)) if self._serves_json else None
        return Routes(methods, posts, self._pages(tenant))


class TenantServer(Server):
    def __init__(self, router: TenantRouter, limits: Limits, *, is_hiding: bool = False) -> None:
        super().__init__({}, limits=limits)
        self._router, self._is_hiding = router, is_hiding

    def _new_connection(self, tls: ssl.SSLContext | None, peer: str) -> ServerConnection:
        connection = super()._new_connection(tls, peer)
        connection.join(self._router.handshakes)
        return connection

    def admit(self, connection: ServerConnection, tls: ssl.SSLObject | None) -> Routes:
        return self._router.admit(connection, tuple(peer_names(tls)) if tls else (), self._is_hiding)

    def route_of_other_path(self, connection: ServerConnection, path: str) -> Route | None:
        return self._router.route_of_other_path(connection, path)

    def release(self, connection: ServerConnection, fault: str | None) -> None:  # type: ignore[override]
        self._router.release(connection)
        super().release(connection, fault)


def _prefixed(prefix: str, methods: Methods) -> _Served:
    return _Served(Routes({prefix + path: handler for path, handler in methods.items()}), prefix)


def _refusing_route(error: RpcError) -> Route:
    return Route("", Refused(error))


def _count_calls(counts: CallCounts, routes: Routes, prefix: str) -> None:
    for path, route in routes.by_path.items():
        if route.started:
            method = path.removeprefix(prefix)
            counts[method, None] += route.started
            for code, count in enumerate(route.handled):
                if count:
                    counts[method, Code(code)] += count
