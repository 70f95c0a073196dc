"""Opens a cluster through whichever adapter the user's settings name."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from meganode.errors import MeganodeError
from meganode.kube.client.api.adapter import ApiCluster
from meganode.kube.client.api.credentials import find_credentials
from meganode.kube.client.api.node_proxy import NodeProxy
from meganode.kube.client.api.session import Session
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.kube.client.direct.adapter import DirectCluster
from meganode.kube.client.reflector import ReflectingCluster
from meganode.kube.client.store_credentials import StoreCredentials
from meganode.kube.client.store_shards import parse_stores
from meganode.runtime.clock import REAL_CLOCK, Clock

# Enough to try each of a store's endpoints, or to outlast a server that is just starting to listen.
_PATIENCE_S = 2.0
_PROBE_INTERVAL_S = 0.1


@asynccontextmanager
async def open_cluster(
    *,
    kubeconfig: Path | None = None,
    store: str | None = None,
    store_tls: ssl.SSLContext | None = None,
    clock: Clock = REAL_CLOCK,
) -> AsyncIterator[Cluster]:
    """`store` is URLs and kube-apiserver's overrides, separated by commas. With neither argument, looks where
    kubectl and pods would. Without `store_tls`, a store's certificates are those that the environment names.

    Raises MeganodeError if the server cannot be reached at the start. Later outages are retried.
    """
    if kubeconfig and store:
        raise MeganodeError("give --kubeconfig or --store, not both")
    cluster = (
        _open_stores(store, store_tls, clock) if store else ApiCluster(await _session(kubeconfig, clock))
    )
    try:
        await _reach(cluster, "the store" if store else "the API server", clock)
        yield cluster
    finally:
        await cluster.close()


@asynccontextmanager
async def open_gateway(kubeconfig: Path) -> AsyncIterator[NodeProxy]:
    """For requests in the names of nodes. The kubeconfig has a front proxy's certificate."""
    proxy = NodeProxy(await _session(kubeconfig, REAL_CLOCK))
    try:
        await _reach(proxy, "the gateway", REAL_CLOCK)
        yield proxy
    finally:
        await proxy.close()


async def _session(kubeconfig: Path | None, clock: Clock) -> Session:
    credentials = find_credentials(kubeconfig, clock)
    return Session(credentials, await credentials.fetch())


def _open_stores(stores: str, tls: ssl.SSLContext | None, clock: Clock) -> DirectCluster:
    urls, overrides = parse_stores(stores)
    return DirectCluster(urls, tls or StoreCredentials.from_environment().tls(), clock, overrides)


async def _reach(cluster: ReflectingCluster, server: str, clock: Clock) -> None:
    deadline = clock.monotonic() + _PATIENCE_S
    while True:
        try:
            return await cluster.probe()
        except ClusterError as error:
            if error.outcome is not Outcome.UNAVAILABLE or clock.monotonic() >= deadline:
                raise ClusterError(error.outcome, f"cannot use {server}: {error}") from error
        await clock.sleep(_PROBE_INTERVAL_S)
