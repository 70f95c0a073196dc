"""Reads from a member's /metrics what its clients are doing. etcd and the store use the same names.

A store with tenants tells each one its own figures by a call instead.
"""

import asyncio
import ssl
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from prometheus_client.parser import text_string_to_metric_families

from meganode.errors import MeganodeError
from meganode.etcd.client import EtcdClient
from meganode.etcd.errors import parse_reply
from meganode.rpc import urls
from meganode.rpc.dialer import ClientLimits
from meganode.rpc.http1_client import Http1Client
from meganode.rpc.status import Code, RpcError
from meganode.rpc.tls import client_context
from meganode.rpc.tunnel import open_streams
from meganode.store.backup.admin import ACTIVITY
from meganode.store.backup.admin_pb2 import ActivityRequest, ActivityResponse

_WATCH_STREAMS = "etcd_debugging_mvcc_watch_stream_total"
_CALLS = "grpc_server_started_total"
_TIMEOUT_S = 10


@dataclass(frozen=True)
class Activity:
    watch_streams: int  # open now
    calls: int  # to etcd's own services, since the member started


async def ask_activity(member: EtcdClient) -> Activity:
    reply = parse_reply(
        ActivityResponse, await member.call_path(ACTIVITY, ActivityRequest(), repeatable=True)
    )
    return Activity(reply.watch_streams, reply.calls)


async def is_tenant(server: EtcdClient) -> bool:
    try:
        await ask_activity(server)
    except RpcError as error:
        if error.code != Code.UNIMPLEMENTED:
            raise
        return False
    return True


async def read_activity(url: str, tls: ssl.SSLContext | None) -> Activity:
    """`tls` must offer HTTP/1.1."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            page = (await _get(urls.parse(url), "/metrics", tls)).decode()
        wanted = "\n".join(line for line in page.splitlines() if line.startswith((_WATCH_STREAMS, _CALLS)))
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (OSError, ValueError, MeganodeError) as error:
        raise MeganodeError(f"cannot read {url}/metrics: {str(error) or 'timed out'}") from None
    calls = [sample for sample in samples if sample.name == _CALLS]
    if not calls:
        raise MeganodeError(f"{url}/metrics does not have {_CALLS}")
    # A standby reports no watch streams, because its leader counts them.
    streams = sum(sample.value for sample in samples if sample.name == _WATCH_STREAMS)
    of_clients = (call for call in calls if call.labels.get("grpc_service", "").startswith("etcdserverpb."))
    return Activity(int(streams), int(sum(call.value for call in of_clients)))


async def _get(url: urls.Url, path: str, tls: ssl.SSLContext | None) -> bytes:
    """By HTTP/1.1, since without TLS etcd takes all HTTP/2 for gRPC."""
    context = (tls or client_context(protocols=["http/1.1"])) if url.is_tls else None
    connect = partial(open_streams, url, context, url.host or url.authority, None)
    with closing(Http1Client(url, None, ClientLimits(), connect, lambda: None)) as client:
        async with client.stream("GET", path) as response:
            if response.status != 200:
                raise MeganodeError(f"status {response.status}")
            return await response.read()
