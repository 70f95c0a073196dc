"""The sockets that a store listens on."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from meganode.errors import MeganodeError
from meganode.rpc import urls
from meganode.rpc.server import Handler, Limits, Server
from meganode.rpc.tasks import Tasks
from meganode.rpc.watchdog import Watchdog
from meganode.store.server import health, json_gateway
from meganode.store.server.concurrency import ConcurrencyService
from meganode.store.server.confinement import confine
from meganode.store.server.hiding import hide_collections
from meganode.store.server.member_status import MemberStatus
from meganode.store.server.metrics import Metrics
from meganode.store.server.tenant_metrics import MetricsServer
from meganode.store.server.tenant_router import CONNECTIONS_MAX, Backend, Methods, TenantRouter, TenantServer
from meganode.store.settings import Settings, Tenancy
from meganode.store.tenants.file import TenantsFile
from meganode.store.tenants.reloader import Reloader

# As in etcd, a request somewhat over the limit is still read, so that its refusal can say why.
_REQUEST_SLACK_BYTES = 512 << 10
_TXN_BATCH_BYTES = 1 << 20
_JSON_GROWTH = 2  # base64 makes a request a third longer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listeners:
    client_urls: tuple[str, ...]
    advertised_urls: tuple[str, ...] = ()
    metrics_urls: tuple[str, ...] = ()
    tls: ssl.SSLContext | None = None
    allow_plaintext: bool = False
    name: str = "default"
    serves_json: bool = True
    # By the common name that is confined to them.
    prefixes: Mapping[str, tuple[bytes, ...]] = field(default_factory=dict)
    keys_only: frozenset[str] = frozenset()  # those of the names that may only list keys
    hiding_urls: tuple[str, ...] = ()  # see hiding.py
    tenants: Reloader | None = None

    def __post_init__(self) -> None:
        for url in map(urls.parse, self.client_urls + self.hiding_urls + self.metrics_urls):
            if url.is_tls and self.tls is None:
                raise MeganodeError(f"cannot listen on {url} without --cert-file and --key-file")
        for url in map(urls.parse, self.client_urls + self.hiding_urls):
            if self.tenants and not url.is_tls:
                raise MeganodeError(
                    f"--tenants knows clients by their certificates, so it cannot listen on {url}; use https"
                )
            if not (url.is_tls or url.is_loopback or self.allow_plaintext):
                raise MeganodeError(
                    f"{url} would let anyone on the network read and change the cluster; "
                    "use https, or pass --insecure-allow-plaintext"
                )
        for advertised in self.advertised_urls:
            urls.parse(advertised)

    @property
    def tenancy(self) -> Tenancy | None:
        return self.tenants.file.tenancy if self.tenants else None

    @property
    def confinements(self) -> dict[str, Callable[[Methods], Methods]]:
        return {
            name: partial(confine, prefixes=prefixes, keys_only=name in self.keys_only)
            for name, prefixes in self.prefixes.items()
        }


@contextlib.asynccontextmanager
async def listening(
    listeners: Listeners,
    settings: Settings,
    member: MemberStatus,
    methods: Mapping[str, Handler],
    *,
    watchdog: Watchdog | None = None,
) -> AsyncIterator[list[str]]:
    """Yields the client URLs as bound, and notes the advertised ones in `member`."""

    def json_gateway_to(own: Mapping[str, Handler]) -> Handler:
        return tasks.handler(partial(json_gateway.serve, own))

    request_bytes = _request_bytes(settings)
    tasks = Tasks(_JSON_GROWTH * request_bytes)
    methods = {
        **methods,
        **member.methods(),
        **ConcurrencyService(methods, tasks).methods(),
        **health.methods(member, tasks),
    }
    limits = Limits(request_bytes=request_bytes)

    def server_of(own: Mapping[str, Handler]) -> Server:
        confined = {name: confined(own) for name, confined in listeners.confinements.items()}
        posts = json_gateway_to if listeners.serves_json else None
        return Server(own, limits=limits, methods_by_client=confined, posts=posts)

    clients, hiding, probes = server_of(methods), server_of(hide_collections(methods)), Server({})
    pages = health.endpoints(member, Metrics(member, clients, methods).registry).get
    clients.pages = hiding.pages = probes.pages = pages
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(tasks.close)
        yield await stack.enter_async_context(
            _bound(listeners, settings, member, watchdog, clients, hiding, probes)
        )


@contextlib.asynccontextmanager
async def listening_for_tenants(
    listeners: Listeners,
    settings: Settings,
    member: MemberStatus,
    backend: Backend,
    configure: Callable[[Tenancy], None],
    *,
    watchdog: Watchdog | None = None,
) -> AsyncIterator[list[str]]:
    """As `listening`. It also follows the tenants file, and gives `configure` each new version."""
    reloader = listeners.tenants
    if reloader is None:
        raise ValueError("there is no tenants file")
    limits = Limits(request_bytes=_request_bytes(settings), connections=CONNECTIONS_MAX)
    router = TenantRouter(
        reloader.file,
        member,
        backend,
        confinements=listeners.confinements,
        pages=lambda tenant: health.endpoints(member, None, tenant).get,
        serves_json=listeners.serves_json,
        request_bytes_max=_JSON_GROWTH * limits.request_bytes,
    )

    async def apply(file: TenantsFile) -> None:
        # Clients that the file takes out lose their connections first, and new tenants come a few at a time.
        known = router.file.tenancy.tenants.keys()
        router.configure(file)
        for tenancy in file.tenancy.in_steps(known):
            configure(tenancy)
            await asyncio.sleep(0)

    clients, hiding = TenantServer(router, limits), TenantServer(router, limits, is_hiding=True)
    probes = MetricsServer(member, router, reloader, clients)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(router.close)
        bound = await stack.enter_async_context(
            _bound(listeners, settings, member, watchdog, clients, hiding, probes)
        )
        await stack.enter_async_context(reloader.running(apply))
        yield bound


def _request_bytes(settings: Settings) -> int:
    return max(settings.request_bytes_max, _TXN_BATCH_BYTES) + _REQUEST_SLACK_BYTES


@contextlib.asynccontextmanager
async def _bound(
    listeners: Listeners,
    settings: Settings,
    member: MemberStatus,
    watchdog: Watchdog | None,
    clients: Server,
    hiding: Server,
    probes: Server,
) -> AsyncIterator[list[str]]:
    member.volatile_prefixes = settings.volatile_prefixes
    clients.watchdog = hiding.watchdog = watchdog
    try:
        bound = [await clients.listen(url, listeners.tls) for url in listeners.client_urls]
        bound_hiding = [await hiding.listen(url, listeners.tls) for url in listeners.hiding_urls]
        for address in map(urls.parse, bound + bound_hiding):
            checks_clients = listeners.tls and listeners.tls.verify_mode == ssl.CERT_REQUIRED
            if not address.is_loopback and not (address.is_tls and checks_clients):
                _log.warning("anyone who can reach %s can change the cluster: see --trusted-ca-file", address)
        member.me.urls[:] = listeners.advertised_urls or bound
        for url in listeners.metrics_urls:
            await probes.listen(url, listeners.tls)
        yield bound
    finally:
        await clients.close()
        await hiding.close()
        await probes.close()
