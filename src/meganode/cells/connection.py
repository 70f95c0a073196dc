"""Connects to a cell with its Secret. That is data from the API, and may name no program or file."""

import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from meganode.cells import names
from meganode.cells.cell import Connection
from meganode.cells.settings import Settings
from meganode.errors import MeganodeError
from meganode.kube.client.api.adapter import ApiCluster
from meganode.kube.client.api.credentials import Credentials
from meganode.kube.client.api.kubeconfig import Context, User, context_in
from meganode.kube.client.api.session import Session
from meganode.kube.client.cluster import Cluster
from meganode.kube.client.connect import open_cluster
from meganode.runtime.clock import Clock
from meganode.scheduler.offers.client import OffersClient, tls_from_pem

_OFFERS_TLS_KEYS = (names.OFFERS_CERTIFICATE_KEY, names.OFFERS_PRIVATE_KEY, names.OFFERS_CA_KEY)


@asynccontextmanager
async def open_connection(
    settings: Settings, clock: Clock, name: str, secret: Mapping[str, bytes]
) -> AsyncIterator[Connection]:
    async with AsyncExitStack() as stack:
        offers = None
        if addresses := _text(secret, names.OFFERS_URL_KEY).replace(",", " ").split():
            tls = _tls(secret, _OFFERS_TLS_KEYS, needed_by=names.OFFERS_URL_KEY)
            client = OffersClient([each.removeprefix("https://") for each in addresses], tls, clock)
            offers = await stack.enter_async_context(client)

        cluster: Cluster
        if (names.KUBECONFIG_KEY in secret) == (names.STORE_KEY in secret):
            raise MeganodeError(
                f"it needs exactly one of the keys {names.KUBECONFIG_KEY} and {names.STORE_KEY}"
            )
        if names.STORE_KEY in secret:
            store = _text(secret, names.STORE_KEY).strip()
            if not settings.allow_direct_cells:
                raise MeganodeError("it names a store, which needs --allow-direct-cells")
            if not store:
                raise MeganodeError(f"its key {names.STORE_KEY} is empty")
            given = [key for key in names.STORE_TLS_KEYS if key in secret]
            store_tls = _tls(secret, names.STORE_TLS_KEYS, needed_by=given[0]) if given else None
            cluster = await stack.enter_async_context(
                open_cluster(store=store, store_tls=store_tls, clock=clock)
            )
        else:
            context = context_in(names.KUBECONFIG_KEY, _text(secret, names.KUBECONFIG_KEY))
            check_kubeconfig(context, settings)
            credentials = Credentials(context, clock)
            cluster = ApiCluster(Session(credentials, await credentials.fetch()))
            stack.push_async_callback(cluster.close)
        yield Connection(cluster, offers)


def check_kubeconfig(context: Context, settings: Settings) -> None:
    """Whoever can write the Secret could otherwise run a program as us, or have our token sent to them."""
    user = context.user or User()
    if user.auth_provider:
        raise MeganodeError("its kubeconfig has an auth-provider, which needs a file to keep its tokens in")
    if user.exec and not settings.allow_kubeconfig_exec:
        raise MeganodeError("its kubeconfig has an exec plugin, which needs --allow-kubeconfig-exec")
    paths = {
        "certificate-authority": context.server.certificate_authority,
        "client-certificate": user.client_certificate,
        "client-key": user.client_key,
        "tokenFile": user.token_file,
    }
    if (named := [field for field, path in paths.items() if path]) and not settings.allow_kubeconfig_files:
        raise MeganodeError(
            f"its kubeconfig names a file in {', '.join(named)}; "
            "embed the data, or give --allow-kubeconfig-files"
        )


def _tls(secret: Mapping[str, bytes], keys: Sequence[str], *, needed_by: str) -> ssl.SSLContext:
    if lacking := [key for key in keys if not secret.get(key)]:
        raise MeganodeError(f"it has {needed_by}, and lacks {', '.join(lacking)}")
    return tls_from_pem(*(secret[key] for key in keys))


def _text(secret: Mapping[str, bytes], key: str) -> str:
    try:
        return secret.get(key, b"").decode()
    except UnicodeDecodeError:
        raise MeganodeError(f"its key {key} is not UTF-8 text") from None
