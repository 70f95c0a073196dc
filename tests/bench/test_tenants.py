"""`meganode bench tenants`, at sizes that show it works but measure nothing."""

import json

import pytest

from meganode.bench.tenants.isolation import Latency, meets_target
from tests.support.cli import meganode, refusal
from tests.support.store.servers import etcd_program

SMALL = ("--tenants", "3", "--etcds", "2", "--keys", "1000", "--seconds", "0.1")


def test_the_target_is_three_times_the_quiet_value_or_under_ten_milliseconds():
    def latency(write_p99_ms, read_p99_ms):
        return Latency(0, write_p99_ms, 1000, read_p99_ms)

    assert meets_target(latency(5, 1), latency(15, 9))
    assert not meets_target(latency(5, 1), latency(16, 1))
    assert not meets_target(latency(5, 1), latency(5, 10))


def test_an_unknown_scenario_is_refused_with_the_known_ones():
    assert "costs, puts" in refusal("bench", "tenants", "--scenario", "storm")


@pytest.mark.slow
def test_it_compares_with_etcd_and_runs_floods():
    floods = ["txns", "sorted-lists", "deletes", "watchers", "full-quota"]
    flags = [f"--scenario={name}" for name in ("costs", *floods)]
    printed = meganode(
        "bench", "tenants", *SMALL, *flags, "--etcd", etcd_program("etcd"), "-o", "json"
    ).stdout
    report = json.loads(printed)
    ours, theirs = report["meganode"], report["etcd"]
    assert (ours["tenants"], ours["processes"], theirs["tenants"], theirs["processes"]) == (3, 1, 2, 2)
    assert [(row["tenants"], row["in_flight_each"]) for row in ours["writes"]] == [(2, 1), (2, 16), (3, 1)]
    assert len(report["write_cpu_ratios"]) == 2
    assert [row["flood"] for row in report["floods"]] == floods
