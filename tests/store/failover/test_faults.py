"""Three stores stay linearizable, and their watches keep etcd's promises, whatever fails."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.conformance import toolchain
from tests.store.failover.faults import Faults
from tests.store.failover.history import NEVER_NS, History, Operation, Record
from tests.store.failover.traffic import VOLATILE, Traffic
from tests.support.store.engines import EtcdCluster, Postgres
from tests.support.store.group import StoreGroup
from tests.support.store.tenants import Tenants

SECONDS = float(os.environ.get("MEGANODE_FAULT_SECONDS", 0))
SEED = int(os.environ.get("MEGANODE_FAULT_SEED", 0))
FREQUENT_SNAPSHOTS = "--snapshot-bytes=128KiB"
UNFENCED = (sys.executable, "-P", Path(__file__).with_name("unfenced.py"))

pytestmark = [pytest.mark.faults, pytest.mark.timeout(600 + 2 * SECONDS)]


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    go = subprocess.check_output([sys.executable, toolchain.__file__], text=True).strip()
    program = tmp_path_factory.mktemp("checker") / "linearizable"
    subprocess.run([go, "build", "-C", toolchain.MODULE, "-o", program, "./linearizable"], check=True)
    return program


@pytest.fixture(scope="module", params=["etcd", "postgres"])
def engine(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    with EtcdCluster(directory, members=3) if request.param == "etcd" else Postgres(directory) as running:
        yield running


def test_histories_are_linearizable_through_every_fault(engine, checker, tmp_path):
    # With volatile keys each failover skips revisions, and without them it must not need to.
    volatile = [f"--volatile={VOLATILE.decode()}"] * ((SEED + isinstance(engine, EtcdCluster)) % 2)
    with StoreGroup(tmp_path, engine, FREQUENT_SNAPSHOTS, *volatile) as group:
        check_through_every_fault(group, engine, [Traffic(group.members, SEED)], checker, tmp_path)


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
def test_each_tenants_history_is_linearizable_by_itself(engine, checker, tmp_path):
    """They write the same keys, so one's write in the other's keyspace would be a value that nobody wrote."""
    tenants = Tenants(tmp_path, "a", "b")
    with tenants.group(engine, FREQUENT_SNAPSHOTS, f"--volatile={VOLATILE.decode()}") as group:
        traffics = [Traffic(group.members, f"{SEED}/{name}", tenants.credentials(name)) for name in "ab"]
        check_through_every_fault(group, engine, traffics, checker, tmp_path)


def check_through_every_fault(group, engine, traffics, checker, directory):
    inflicted, snapshots = Counter(), set()
    with ExitStack() as stack:
        for traffic in traffics:
            stack.enter_context(traffic)
        faults = Faults(group, engine, traffics, random.Random(SEED))
        deadline = time.monotonic() + SECONDS
        while not inflicted or time.monotonic() < deadline:
            for fault in faults.every_kind():
                print(f"{time.strftime('%T')} {fault.__name__}")
                faults.inflict(fault)
                inflicted[fault.__name__] += 1
                snapshots.add(frozenset(group.snapshot_directory.rglob("*")))
        for traffic in traffics:
            traffic.wait_for_watchers()
    group.check()
    assert len(snapshots) > 1
    print(f"{inflicted.total()} faults, with a new snapshot after {len(snapshots) - 1} of them")
    for traffic in traffics:
        check_history(traffic, len(group.members), checker, directory / "history.html")


def check_history(traffic, watchers, checker, picture):
    history = traffic.history()
    assert history.porcupine_verdict(checker, picture) == "Ok", f"see {picture}"
    history.check_revisions()
    history.check_watches()
    assert not traffic.odd_failures
    writes, late = (sum(op.applied for op in ops) for ops in (history.answered, history.unanswered))
    print(
        f"{len(history.answered)} calls answered, {writes} of them writes;",
        f"{len(history.unanswered)} writes unanswered, {late} of them applied;",
        f"{sum(len(stretch.events) for stretch in history.stretches)} events watched;",
        f"{len(history.stretches) - watchers} watches compacted",
    )


def test_without_fencing_they_are_not(engine, checker, tmp_path):
    # Two members, because a third would be left reading a journal with two authors, and might stop.
    with (
        StoreGroup(tmp_path, engine, members=2, program=UNFENCED) as group,
        Traffic(group.members, SEED) as traffic,
    ):
        traffic.wait_for_writes(group.members)
        Faults(group, engine, [traffic], random.Random(SEED)).freeze_leader(group.leader())
        traffic.wait_for_writes(group.members)
    assert traffic.history().porcupine_verdict(checker, tmp_path / "history.html") == "Illegal"


def put(at, value, revision, returned_ns=None, guards=()):
    return Operation(0, 0, at, dict(guards), {0: value}, returned_ns or at + 1, True, {}, revision)


def get(at, value, mod_revision, revision=None):
    seen = {0: Record(value, mod_revision)}
    return Operation(1, 0, at, returned_ns=at + 1, seen=seen, revision=revision or mod_revision)


def unanswered(at, value):
    return Operation(2, 0, at, changes={0: value}, returned_ns=NEVER_NS)


@pytest.mark.parametrize(
    ("operations", "verdict"),
    [
        pytest.param([put(0, "a", 1), put(2, "b", 2, 9), get(4, "a", 1)], "Ok", id="a concurrent read"),
        pytest.param([put(0, "a", 1), put(2, "b", 2), get(4, "a", 1)], "Illegal", id="a stale read"),
        pytest.param([put(0, "a", 1), get(2, "", 0, 5)], "Illegal", id="a lost write"),
        pytest.param([put(0, "a", 1), put(2, "b", 1)], "Illegal", id="a revision used twice"),
        pytest.param([put(0, "a", 1), put(2, "b", 2, guards={0: 0})], "Illegal", id="a guard ignored"),
        pytest.param([unanswered(0, "b"), put(2, "a", 1), get(4, "b", 2)], "Ok", id="a late write"),
        pytest.param([get(0, "b", 1), unanswered(2, "b")], "Illegal", id="a read from the future"),
    ],
)
def test_the_checker(checker, tmp_path, operations, verdict):
    assert History(operations, []).porcupine_verdict(checker, tmp_path / "history.html") == verdict
