"""What is left after kill -9, a full disk or a damaged file."""

import os
import random
import resource
import time
from contextlib import ExitStack

import pytest

from tests.store.blackbox.crash_load import Load
from tests.support.cli import refusal
from tests.support.store import servers
from tests.support.store.independent_client import Refusal, outcome, under
from tests.support.store.tenants import Tenants

ROUNDS = int(os.environ.get("MEGANODE_TEST_CRASHES", "3"))
CRASH_FLAGS = ("--durability", "fsync", "--snapshot-bytes", 100_000)
LEASES, PODS = b"/registry/leases/kube-node-lease/", b"/registry/pods/"


@pytest.mark.timeout(60 + 10 * ROUNDS)
def test_kill_9_loses_no_acknowledged_write(tmp_path):
    with servers.store(tmp_path, *CRASH_FLAGS) as store:
        crash_under(store, [Load(store, seed=0, writers=8, idle_keys=5000)])


@pytest.mark.slow
@pytest.mark.timeout(60 + 20 * ROUNDS)
def test_kill_9_loses_no_acknowledged_write_of_any_tenant_and_gives_none_to_another(tmp_path):
    tenants = Tenants(tmp_path, "a", "b", "c")
    with tenants.store(*CRASH_FLAGS) as store:
        loads = [Load(store, seed, 3, 1500, tenants.credentials(name)) for seed, name in enumerate("abc")]
        crash_under(store, loads, rounds=2 * ROUNDS)


def crash_under(store, loads, rounds=ROUNDS):
    rng = random.Random(0)
    for _ in range(rounds):
        with ExitStack() as stack:
            running = [future for load in loads for future in stack.enter_context(load.running())]
            time.sleep(rng.uniform(0.05, 0.5))
            stopped_early = [future for future in running if future.done()]
            store.kill()
        for future in running:
            future.result()
        assert not stopped_early

        if rng.random() < 0.2:  # a second crash, during the recovery
            store.launch()
            time.sleep(rng.uniform(0.1, 0.6))
            store.kill()
        store.start()
        for load in loads:
            load.check()

    for load in loads:
        revisions = [revision for writer in load.writers for revision in writer.revisions]
        assert len(set(revisions)) == len(revisions) > 0
        assert all(writer.revisions == sorted(writer.revisions) for writer in load.writers)
        print(f"{rounds} crashes, {len(revisions)} acknowledged writes, {load.cache.resumed} watches resumed")


def is_told_to_relist(client, prefix, last_seen):
    client.put(prefix + b"next")
    with client.watch(**under(prefix), start_revision=last_seen + 1) as stream:
        return stream.receive().compact_revision > last_seen + 1


@pytest.mark.parametrize(
    "flags", ["--durability=memory", "--durability=buffered", f"--volatile={LEASES.decode()}"]
)
def test_a_start_that_may_have_lost_writes_says_so_and_reuses_nothing(tmp_path, flags):
    with servers.store(tmp_path, flags) as store:
        with store.client() as client:
            client.put(b"compact_rev_key", b"1")
            lease = client.grant(3600)
            last = max(client.put(LEASES + b"%d" % number) for number in range(20))
        store.crash_and_restart()
        with store.client() as client:
            assert client.revision() >= last + 2
            assert is_told_to_relist(client, LEASES, last)
            assert client.range(b"compact_rev_key").kvs[0].value.isdigit()
            assert client.grant(3600) != lease


def test_losing_volatile_keys_disturbs_no_other_kind(tmp_path):
    with servers.store(tmp_path, "--volatile", LEASES.decode()) as store:
        with store.client() as client:
            client.put(PODS + b"p", b"durable")
            last = client.put(LEASES + b"n", b"never on disk")
        assert store.stop() == 0
        assert not any(b"never on disk" in file.read_bytes() for file in files_of(store))
        store.start()
        with store.client() as client:
            assert client.range(PODS + b"p").kvs[0].value == b"durable"
            assert client.range(**under(LEASES)).count == 0
            assert not is_told_to_relist(client, PODS, last)
            assert is_told_to_relist(client, LEASES, last)


def test_a_clean_stop_in_buffered_mode_loses_nothing(tmp_path):
    with servers.store(tmp_path, "--durability", "buffered") as store:
        with store.client() as client:
            client.put_many({PODS + b"%d" % number: b"pod" for number in range(500)})
            before = client.range(**under(PODS)).kvs
        assert store.stop() == 0
        store.start()
        with store.client() as client:
            assert client.range(**under(PODS)).kvs == before


def test_a_full_disk_never_yields_an_acknowledgement(tmp_path):
    acknowledged = []
    with servers.store(tmp_path) as store:
        resource.prlimit(store.child.pid, resource.RLIMIT_FSIZE, (300_000, 300_000))
        with store.client() as client:
            for key in (PODS + b"%03d" % number for number in range(100)):
                if not isinstance(outcome(client.put, key, os.urandom(10_000)), Refusal):
                    acknowledged.append(key)
        assert 0 < len(acknowledged) < 100
        store.crash_and_restart()
        with store.client() as client:
            assert set(acknowledged) <= set(client.records())


def test_damage_stops_the_start_and_is_located(tmp_path):
    with servers.store(tmp_path) as store, store.client() as client:
        for value in (b"first", b"the middle one", b"last"):
            client.put(PODS + value, value)
    [damaged] = [file for file in files_of(store) if b"the middle one" in file.read_bytes()]
    damaged.write_bytes(damaged.read_bytes().replace(b"the middle one", b"the muddle one"))
    message = refusal("store", "--data-dir", store.data_dir, "--listen-client-urls", store.url, timeout=30)
    assert damaged.name in message
    assert "offset" in message


def files_of(store):
    return [path for path in store.data_dir.rglob("*") if path.is_file()]
