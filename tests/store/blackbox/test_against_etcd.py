"""The same requests get the same answers from the store and from a real etcd."""

import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from meganode.sandbox.supervisor.processes import MEGANODE
from tests.store.blackbox.twins import Twins
from tests.support.kube.cluster import eventually
from tests.support.store import servers, tiny_limits
from tests.support.store.engines import EtcdCluster
from tests.support.store.tenants import Tenants

SEEDS = int(os.environ.get("MEGANODE_TEST_SEEDS", "2"))
STEPS = 1000
TENANTS = ("a", "b", "c")
PROGRAMS = {"stock": MEGANODE, "tiny": [sys.executable, "-P", tiny_limits.__file__]}


@pytest.mark.parametrize("limits", PROGRAMS)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_requests(tmp_path, seed, limits):
    flags = ["--durability", ["fsync", "buffered"][seed % 2], "--snapshot-bytes", 20_000]
    with servers.store(tmp_path / "store", *flags, program=PROGRAMS[limits]) as store:
        records = compare_with_etcd(store, lambda: store.get("/metrics").decode(), tmp_path / "etcd", seed)
        store.stop()
        store.start()
        with store.client() as client:
            assert client.records() == records


@pytest.mark.slow
@pytest.mark.parametrize("limits", PROGRAMS)
def test_random_requests_through_a_standby(tmp_path, limits):
    with servers.etcd(tmp_path / "engine") as engine:
        flags = [
            "--journal",
            f"etcd://{engine.address}/test",
            "--snapshots",
            (tmp_path / "snapshots").as_uri(),
        ]
        flags += ["--snapshot-bytes", 20_000, "--election-timeout", 30_000]
        with (
            servers.store(tmp_path / "first", *flags, program=PROGRAMS[limits]) as leader,
            servers.store(tmp_path / "second", *flags, program=PROGRAMS[limits]) as standby,
        ):
            records = compare_with_etcd(
                standby, lambda: leader.get("/metrics").decode(), tmp_path / "etcd", seed=100
            )
            assert b"etcd_server_is_leader 0" in standby.get("/metrics")
            leader.stop()
            with standby.client() as client:
                assert client.records() == records


@pytest.mark.slow
@pytest.mark.parametrize("limits", PROGRAMS)
def test_random_requests_of_several_tenants_at_once(tmp_path, limits):
    tenants = Tenants(tmp_path, *TENANTS)
    with tenants.store("--snapshot-bytes", 20_000, program=PROGRAMS[limits]) as store:
        records = compare_each_with_etcd(tenants, store, store, seed=200)
        store.stop()
        store.start()
        assert records_of_each(tenants, store) == records


@pytest.mark.slow
def test_random_requests_of_several_tenants_through_a_standby(tmp_path):
    tenants = Tenants(tmp_path, *TENANTS)
    options = {"members": 2, "election_timeout_s": 30, "program": PROGRAMS["tiny"]}
    with (
        EtcdCluster(tmp_path / "engine") as engine,
        tenants.group(engine, "--snapshot-bytes", 20_000, **options) as group,
    ):
        leader, [standby] = group.leader(), group.standbys()
        records = compare_each_with_etcd(tenants, standby, leader, seed=300)
        leader.stop()
        assert records_of_each(tenants, standby) == records


def compare_each_with_etcd(tenants, store, leader, seed):
    """They use the same keys, lease ids and watch ids, and each has an etcd of its own."""

    def compare(number, name):
        credentials = tenants.credentials(name)
        directory = tenants.directory / f"etcd-{name}"
        return compare_with_etcd(
            store, lambda: tenants.metrics(leader), directory, seed + number, credentials
        )

    with ThreadPoolExecutor(len(TENANTS)) as pool:
        return dict(zip(TENANTS, pool.map(compare, range(len(TENANTS)), TENANTS), strict=True))


def records_of_each(tenants, store):
    records = {}
    for name in TENANTS:
        with store.client(tenants.credentials(name)) as client:
            records[name] = client.records()
    return records


def compare_with_etcd(store, leaders_metrics, directory, seed, credentials=None):
    """Returns the keys that are left."""

    def is_synced():
        return set(re.findall(r"(?m)^\w+mvcc_slow_watcher_total\S* (\d+)", leaders_metrics())) == {"0"}

    def wait_until_synced():
        eventually(is_synced, interval_s=0.01)

    with (
        servers.etcd(directory) as etcd,
        store.client(credentials) as our_client,
        etcd.client() as etcd_client,
        closing(Twins(our_client, etcd_client, random.Random(seed), wait_until_synced)) as twins,
    ):
        twins.run(STEPS)
        records = etcd_client.records()
    assert twins.seen["event"] > 100
    assert twins.seen["Txn"] > 100
    return records
