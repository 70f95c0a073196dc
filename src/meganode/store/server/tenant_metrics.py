"""The metrics of a store with tenants: the store's own, and each keyspace's with a `tenant` label.

A thousand tenants have tens of thousands of series. prometheus_client would render them all in one step,
so they are written here, a few tenants at a time, with requests served in between.
"""

import asyncio
import heapq
import ssl
import time
from collections import defaultdict
from functools import partial
from http import HTTPStatus

from prometheus_client import generate_latest

from meganode.rpc.http_server import Request
from meganode.rpc.server import Routes, Server, ServerConnection, Share
from meganode.rpc.status import Code
from meganode.rpc.tasks import AsyncCall, Tasks
from meganode.rpc.tls import peer_names
from meganode.runtime.health import METRICS_HEADERS
from meganode.store.server import health
from meganode.store.server.member_status import MemberStatus
from meganode.store.server.metrics import (
    HANDLED,
    KIND_SERIES,
    STARTED,
    TENANT_SERIES,
    Metrics,
    Served,
    go_name,
    kind_label,
    method_labels,
    read_kinds,
)
from meganode.store.server.tenant_router import TenantRouter
from meganode.store.tenants.reloader import Reloader

KINDS_SHOWN_MAX = 5  # for each tenant

_SLICE_S = 0.001
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class _Exposition:
    """Prometheus' text format, in which the samples of one metric must stand together."""

    def __init__(self) -> None:
        self._lines: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)

    def add(self, kind: str, name: str, meaning: str, labels: str, value: float) -> None:
        self._lines[kind, name, meaning].append(
            f"{name}{{{labels}}} {+value}\n" if labels else f"{name} {+value}\n"
        )

    async def encode(self) -> list[bytes]:
        parts = []
        while self._lines:
            (kind, name, meaning), lines = self._lines.popitem()
            parts.append(f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n{''.join(lines)}".encode())
            await asyncio.sleep(0)
        return parts[::-1]


class MetricsServer(Server):
    """Serves `--listen-metrics-urls`. Where a client shows a certificate, a tenant's gets no metrics."""

    def __init__(
        self, member: MemberStatus, router: TenantRouter, reloader: Reloader, clients: Server
    ) -> None:
        super().__init__({}, pages=health.endpoints(member, None).get)
        self._member, self._router, self._reloader = member, router, reloader
        self._registry = Metrics(member, clients, None).registry
        self._tasks = Tasks()
        self._rendering: asyncio.Task[list[bytes]] | None = None

    def admit(self, connection: ServerConnection, tls: ssl.SSLObject | None) -> Routes:
        return _Scraper(peer_names(tls) if tls else None)

    def serve(self, request: Request[Routes]) -> None:
        if request.method not in (b"GET", b"HEAD") or request.target.partition(b"?")[0] != b"/metrics":
            super().serve(request)
        elif isinstance(request.peer, _Scraper) and self._may_scrape(request.peer.names):
            request.close_connection = True
            request.attach(self._tasks.handler(partial(self._respond, request)))
        else:
            self.refuse(request, HTTPStatus.FORBIDDEN)

    async def close(self) -> None:
        await super().close()
        await self._tasks.close()
        if self._rendering:
            self._rendering.cancel()

    def _may_scrape(self, names: list[str] | None) -> bool:
        identity = self._router.file.identify(names or ())
        return names is None or identity.is_monitor or identity.is_operator or identity.is_member

    async def _respond(self, request: Request[Routes], call: AsyncCall) -> None:
        """Scrapes that overlap share a rendering."""
        if self._rendering is None or self._rendering.done():
            self._rendering = asyncio.create_task(self._render())
        parts = await asyncio.shield(self._rendering)
        request.start(HTTPStatus.OK, METRICS_HEADERS)
        for part in parts:
            await call.send(part)
            await asyncio.sleep(0)

    async def _render(self) -> list[bytes]:
        page, store = _Exposition(), self._member.store
        self._add_store(page)
        pause_at = time.perf_counter() + _SLICE_S
        for name in sorted({*self._router.file.tenancy.tenants, *(store.tenants if store else ())}):
            self._add_tenant(page, name)
            if time.perf_counter() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.perf_counter() + _SLICE_S
        return [generate_latest(self._registry), *await page.encode()]

    def _add_store(self, page: _Exposition) -> None:
        router, reloader = self._router, self._reloader
        for name, meaning, value in (
            ("tenants", "Tenants that the file in use names.", len(router.file.tenancy.tenants)),
            (
                "tenants_file_valid",
                "Whether the tenants file had no mistake when last read.",
                not reloader.mistake,
            ),
            (
                "tenants_capacity_bytes",
                "The live data that all tenants should stay under.",
                self._member.quota_bytes,
            ),
        ):
            page.add("gauge", f"meganode_store_{name}", meaning, "", value)
        for name, meaning, value in (
            (
                "tenants_file_reloads_total",
                "Changes of the tenants file that were taken up.",
                reloader.reloads,
            ),
            ("tenants_file_failures_total", "Changes of it that had a mistake.", reloader.failures),
            (
                "tenants_refused_calls_total",
                "Calls by certificates that it does not allow.",
                router.refused_calls,
            ),
        ):
            page.add("counter", f"meganode_store_{name}", meaning, "", value)
        _add_calls(page, "", router.calls(""))

    def _add_tenant(self, page: _Exposition, name: str) -> None:
        label, router, store = f'tenant="{name}"', self._router, self._member.store
        calls = router.calls(name)
        _add_calls(page, f",{label}", calls)
        meaning = "Open connections that act for this tenant."
        page.add("gauge", "meganode_store_tenant_connections", meaning, label, router.connection_count(name))
        if share := router.share_of(name):
            _add_share(page, label, share)
        tenant = store.tenants.get(name) if store else None
        if tenant is None:
            return
        meaning, is_locked = (
            "Whether the tenants file no longer names it.",
            name not in router.file.tenancy.tenants,
        )
        page.add("gauge", "meganode_store_tenant_locked", meaning, label, is_locked)
        started = {path: count for (path, code), count in calls.items() if code is None}
        served = Served(tenant, self._member.tenant_services.get(name), started)
        for series in TENANT_SERIES:
            page.add(series.kind, series.name, series.meaning, label, series.read(served))
        shown = heapq.nlargest(
            KINDS_SHOWN_MAX,
            (each for each in read_kinds(tenant) if each.kind.live_bytes or each.kind.history_bytes),
            key=lambda each: (each.lag_events, each.kind.live_bytes + each.kind.history_bytes),
        )
        for reading in shown:
            labels = f'kind="{kind_label(reading.kind).translate(_ESCAPES)}",{label}'
            for of_kind in KIND_SERIES:
                page.add(of_kind.kind, of_kind.name, of_kind.meaning, labels, of_kind.read(reading))


class _Scraper(Routes):
    def __init__(self, names: list[str] | None) -> None:
        super().__init__({})
        self.names = names  # None without TLS


def _add_share(page: _Exposition, label: str, share: Share) -> None:
    for kind, name, meaning, value in (
        ("counter", "busy_seconds_total", "Its time on the store's thread.", share.busy_s),
        (
            "counter",
            "delayed_seconds_total",
            "Time that it waited for a turn or at a limit.",
            share.delayed_s,
        ),
        (
            "gauge",
            "queued_bytes",
            "Its waiting requests, gathered lists and unread replies.",
            share.queued_bytes,
        ),
    ):
        page.add(kind, f"meganode_store_tenant_{name}", meaning, label, value)
    for limit, count in share.refused.items():
        meaning, labels = "What was refused at one of its limits.", f'limit="{limit}",{label}'
        page.add("counter", "meganode_store_tenant_refused_total", meaning, labels, count)


def _add_calls(page: _Exposition, more_labels: str, calls: dict[tuple[str, Code | None], int]) -> None:
    for (path, code), count in calls.items():
        labels = (
            'grpc_service="{}",grpc_method="{}",grpc_type="{}"'.format(*method_labels(path)) + more_labels
        )
        if code is None:
            page.add("counter", *STARTED, labels, count)
        else:
            page.add("counter", *HANDLED, f'grpc_code="{go_name(code)}",{labels}', count)
