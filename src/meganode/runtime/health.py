"""The HTTP endpoints that probes and Prometheus read, in the format of etcd and Kubernetes.

/readyz                  ok
/readyz?verbose          [+]journal ok, on a line for each check, and then ok
/readyz?exclude=journal  leaves that check out
/readyz/journal          runs that check alone
/readyz, if one fails    503, and [-]journal failed: CAUSE among those lines

/livez and /healthz take the same forms.
"""

import asyncio
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qs

from prometheus_client import CollectorRegistry, generate_latest

PATH_PREFIXES = (b"/healthz", b"/livez", b"/readyz", b"/metrics")

Checks = Mapping[str, str]  # by name: why each fails, or "" if it passes
Query = Mapping[str, list[str]]

_TEXT = ((b"content-type", b"text/plain; charset=utf-8"),)
METRICS_HEADERS = ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),)


class Page(NamedTuple):
    """A whole HTTP response."""

    status: int
    headers: tuple[tuple[bytes, bytes], ...]
    body: bytes


def status_page(status: int) -> Page:
    return Page(status, _TEXT, f"{HTTPStatus(status).phrase}\n".encode())


class HealthEndpoints:
    def __init__(
        self,
        registry: CollectorRegistry | None,
        readiness: Callable[[], Checks],
        *,
        liveness_check: str = "ping",
        extra: Mapping[str, Callable[[Query], Page]] | None = None,
    ) -> None:
        """The liveness check always passes, since an answer shows that the event loop runs.

        `extra` has a component's own pages, by path. Without a registry there is no /metrics.
        """
        self._registry, self._extra = registry, extra or {}
        self._probes = {"readyz": readiness}
        self._probes["livez"] = self._probes["healthz"] = lambda: {liveness_check: ""}
        self._rendered: list[bytes] = []

    def get(self, target: bytes) -> Page:
        path, _, query_text = target.decode("latin-1").partition("?")
        query = parse_qs(query_text, keep_blank_values=True)
        match path.split("/"):
            case ["", "metrics"] if self._registry is not None:
                return Page(HTTPStatus.OK, METRICS_HEADERS, self._render_metrics(self._registry))
            case ["", probe] if probe in self._probes:
                checks, excluded = self._probes[probe](), query.get("exclude", [])
                return _report({name: checks[name] for name in checks if name not in excluded}, query)
            case ["", probe, name] if probe in self._probes and name in (checks := self._probes[probe]()):
                return _report({name: checks[name]}, query)
        return self._extra[path](query) if path in self._extra else status_page(HTTPStatus.NOT_FOUND)

    def _render_metrics(self, registry: CollectorRegistry) -> bytes:
        """Anyone may ask, so all the requests in one turn of the loop share a rendering."""
        if not self._rendered:
            self._rendered.append(generate_latest(registry))
            asyncio.get_running_loop().call_soon(self._rendered.clear)
        return self._rendered[0]


def _report(checks: Checks, query: Query) -> Page:
    lines = "".join(
        f"[-]{name} failed: {cause}\n" if cause else f"[+]{name} ok\n" for name, cause in checks.items()
    )
    if any(checks.values()):
        return Page(HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, lines.encode())
    return Page(HTTPStatus.OK, _TEXT, f"{lines if 'verbose' in query else ''}ok\n".encode())
