"""A stock kube-apiserver on the store, while one or the other restarts."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from meganode.sandbox.components.control_plane import API_SERVER
from meganode.wire.protowire import encode_field
from tests.support.kube.cluster import BARE_FLAGS, Kubectl, bare_control_plane, eventually
from tests.support.store import servers
from tests.support.store.independent_client import COMPACTED, outcome, under

# One kube-apiserver keeps a resource in each mode: the store's flag, and whether objects outlive a restart.
MODES = {
    "ConfigMap": ("--durability=fsync", True),
    "Secret": ("--durability=buffered", None),
    "ServiceAccount": ("--durability=memory", False),
    "LimitRange": ("--volatile=/registry/limitranges/", False),
}
HISTORY_BYTES = 4 << 20


def resource_of(kind):
    return f"{kind.lower()}s"


def cached_names(plane, kind):
    """From the watch cache, which is what a silent loss would leave wrong."""
    listed = plane.get(f"/api/v1/namespaces/default/{resource_of(kind)}?resourceVersion=0")
    return listed and [item["metadata"]["name"] for item in json.loads(listed)["items"]]


def stored_names(store, kind):
    prefix = f"/registry/{resource_of(kind)}/default/".encode()
    with store.client() as client:
        return [record.key.removeprefix(prefix).decode() for record in client.range(**under(prefix)).kvs]


def wait_for_compaction(store, credentials=None):
    with store.client(credentials) as client:
        revision = client.revision()
        eventually(lambda: getattr(outcome(client.range, b"any", revision=revision), "text", "") == COMPACTED)


@pytest.mark.slow
def test_it_shows_the_true_state_after_a_store_restart_in_every_mode(tmp_path):
    with ExitStack() as stack:
        stores = {
            kind: stack.enter_context(servers.store(tmp_path / kind, flag))
            for kind, (flag, _) in MODES.items()
        }
        overrides = ",".join(f"/{resource_of(kind)}#{store.url}" for kind, store in stores.items())
        # Quick rounds, because kube-apiserver panics in the first one after its compactor's key is lost.
        flags = [f"--etcd-servers-overrides={overrides}", "--etcd-compaction-interval=500ms"]
        plane = stack.enter_context(
            bare_control_plane(tmp_path / "plane", *flags, store_url=stores["ConfigMap"].url)
        )
        kubectl = Kubectl(plane.kubeconfig)

        def create(name):
            kubectl.create(
                *({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}} for kind in MODES)
            )

        create("before")
        for kind, store in stores.items():
            eventually(lambda kind=kind: cached_names(plane, kind) == ["before"])
            wait_for_compaction(store)
        for store in stores.values():
            store.crash_and_restart()
        create("since")

        for kind, (_, survives) in MODES.items():
            truth = stored_names(stores[kind], kind)
            assert "since" in truth
            assert survives in (None, "before" in truth), kind
            eventually(lambda kind=kind, truth=truth: cached_names(plane, kind) == truth)
            wait_for_compaction(stores[kind])
        plane.processes.check()


def stored_lease(name, renewal):
    metadata = encode_field(1, name) + encode_field(3, b"kube-node-lease") + encode_field(5, name)
    lease = encode_field(1, metadata) + encode_field(2, encode_field(1, b"%400d" % renewal))
    kind = encode_field(1, b"coordination.k8s.io/v1") + encode_field(2, b"Lease")
    return b"k8s\0" + encode_field(1, kind) + encode_field(2, lease)


@pytest.mark.slow
def test_it_starts_during_a_lease_flood_without_relisting_again_and_again(tmp_path):
    """The cache takes four pages to fill, and the store's history lasts for about a second."""
    prefix, count, batch = b"/registry/leases/kube-node-lease/", 35_000, 100
    stop, history_is_full = threading.Event(), threading.Event()

    def renew(client, renewal, first, end):
        names = (b"node-%d" % (number % count) for number in range(first, end))
        client.put_many({prefix + name: stored_lease(name, renewal) for name in names})

    def flood(client):
        renewals = 0
        while not stop.is_set():
            renew(client, renewals, renewals, renewals + batch)
            renewals += batch
            if renewals * 400 > HISTORY_BYTES:
                history_is_full.set()
            time.sleep(0.02)

    with (
        servers.store(tmp_path, "--volatile", prefix.decode(), "--history-bytes", HISTORY_BYTES) as store,
        store.client() as client,
        bare_control_plane(tmp_path / "plane", store_url=store.url) as plane,
        ThreadPoolExecutor(1) as pool,
    ):
        plane.processes.stop(API_SERVER, kill=True)
        renew(client, 0, 0, count)
        flooding = pool.submit(flood, client)
        try:
            assert history_is_full.wait(60)
            plane.start_api_server(*BARE_FLAGS)
            client.put(prefix + b"last", stored_lease(b"last", 0))
            eventually(
                lambda: plane.get(
                    "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/last?resourceVersion=0"
                )
            )
            metrics = plane.get("/metrics").decode()
        finally:
            stop.set()
        flooding.result()
    lists = re.search(r'etcd_requests_total{.*operation="list",resource="leases"} (\d+)', metrics)
    fills = re.search(r'apiserver_watch_cache_initializations_total{.*resource="leases"} (\d+)', metrics)
    assert int(fills[1]) <= 2
    assert int(lists[1]) <= 12
