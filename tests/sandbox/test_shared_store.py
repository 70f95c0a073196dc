"""The store of `up --cells`, with no cell running."""

import pytest

from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.client import EtcdClient, prefix_end
from meganode.rpc.status import Code, RpcError
from meganode.sandbox.cells.shared_store import SharedStore
from meganode.sandbox.components.control_plane import ControlPlane
from meganode.sandbox.components.tenant import STORE_PROXY, Client
from meganode.sandbox.settings import Settings
from tests.support.loops import on_asyncio

PODS, LEASES, SECRETS = b"/registry/pods/", b"/registry/leases/kube-node-lease/", b"/registry/secrets/"


async def count(tenant, client, prefix, url=None):
    """None if the store denies it."""
    request = pb.RangeRequest(key=prefix, range_end=prefix_end(prefix), count_only=True)
    async with EtcdClient(url or tenant.url, tenant.credentials(client).tls(), retry_s=0) as store:
        try:
            return (await store.range(request)).count
        except RpcError as error:
            if error.code != Code.PERMISSION_DENIED:
                raise


@on_asyncio
async def test_each_program_reaches_what_it_needs_of_its_own_cell(tmp_path):
    with ControlPlane(tmp_path) as plane:
        shared = SharedStore(plane, ["cell-1", "cell-2"])
        parent, first, second = shared.tenants.values()
        proxy_url = plane.socket_url(STORE_PROXY)
        plane.processes.run(shared.component(Settings(nodes=0, cells=2)), second.proxy(proxy_url))
        async with EtcdClient(second.url, second.credentials(Client.DIRECT).tls()) as store:
            for prefix in (PODS, LEASES, SECRETS):
                await store.put(prefix + b"a", b"value")

        for tenant in (parent, first):
            assert await count(tenant, Client.API_SERVER, b"/") == 0
        for client, expected in {
            Client.API_SERVER: [1, 1, 1],
            Client.DECLARED_GATEWAY: [1, 1, None],
            Client.GATEWAY: [1, None, None],
            Client.CONTROLLER: [1, None, None],
        }.items():
            assert [await count(second, client, prefix) for prefix in (LEASES, PODS, SECRETS)] == expected
        assert await count(second, Client.API_SERVER, PODS, second.hiding_url) == 0
        assert await count(second, Client.API_SERVER, SECRETS, second.hiding_url) == 1

        proxy_url = proxy_url.replace("unix:", "unixs:")
        assert await count(second, Client.PARENT, b"/", proxy_url) == 3
        plane.processes.stop(STORE_PROXY)
        with pytest.raises(RpcError, match="refused"):
            await count(second, Client.PARENT, b"/", proxy_url)

        usage = shared.usage()
        assert {name: each.keys for name, each in usage.items()} == {"parent": 0, "cell-1": 0, "cell-2": 3}
        assert usage["cell-2"].size_bytes > usage["cell-1"].size_bytes
