"""A store with tenants, or an etcd for each. Both use fsync and mutual TLS."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from meganode.bench.harness import reporting_exits, temporary_plane
from meganode.bench.store.servers import RunningServer
from meganode.rpc.tls import client_context
from meganode.sandbox.supervisor.addresses import LOOPBACK
from meganode.sandbox.supervisor.processes import MEGANODE

_DEFAULTS = {"quota": "2GiB", "history": "256MiB"}


@dataclass(frozen=True)
class RunningTenant:
    server: RunningServer  # with this tenant's certificate
    files: tuple[Path, Path, Path]  # that certificate, its key, and the authority's


@asynccontextmanager
async def store_with(
    limits: Mapping[str, Mapping[str, str]], directory: Path
) -> AsyncIterator[list[RunningTenant]]:
    """`limits` has an entry for each tenant."""
    with temporary_plane(directory) as plane, reporting_exits(plane.processes):
        url, authority = f"https://{LOOPBACK}:{plane.reserve_port()}", plane.authority
        entries = [{"name": name, "clients": [name], **own} for name, own in limits.items()]
        tenants_file = plane.directory / "tenants.json"
        tenants_file.write_text(json.dumps({"defaults": _DEFAULTS, "tenants": entries}))
        own = authority.issue("server")
        command: list[str | Path] = [*MEGANODE, "store", "--tenants", tenants_file]
        command += ["--listen-client-urls", url, "--data-dir", plane.directory / "data"]
        command += ["--cert-file", own.certificate, "--key-file", own.key]
        command += ["--trusted-ca-file", authority.certificate, "--client-cert-auth"]
        server, tenants = RunningServer("store", command, url, None, plane.processes), []
        for pair in map(authority.issue, limits):
            files = pair.certificate, pair.key, authority.certificate
            tenants.append(RunningTenant(replace(server, tls=client_context(*files)), files))
        await tenants[0].server.start()
        yield tenants


def proportional_bytes(server: RunningServer) -> int:
    """Resident memory, with pages that processes share, such as etcd's program, divided among them."""
    return int(psutil.Process(server.processes.children[server.name].pid).memory_full_info().pss)
