"""The alerts and the dashboard ask only for what the store serves, and the figures are true."""

import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.store.independent_client import outcome

DEPLOY = Path(__file__).parents[3] / "deploy" / "store"
ADDED_BY_PROMETHEUS = {"job", "instance"}
# What etcd's own alert rules read, less what concerns Raft peers, bbolt and optional histograms.
ETCDS_ALERTS = """
    etcd_server_has_leader etcd_server_leader_changes_seen_total etcd_server_proposals_failed_total
    etcd_server_quota_backend_bytes etcd_disk_wal_fsync_duration_seconds_bucket
    etcd_mvcc_db_total_size_in_bytes etcd_mvcc_db_total_size_in_use_in_bytes
    grpc_server_handled_total{grpc_type=grpc_code=grpc_method=}
"""


def scrape(store):
    families = text_string_to_metric_families(store.get("/metrics").decode())
    return [sample for family in families for sample in family.samples]


def reading(store, name, **labels):
    return sum(s.value for s in scrape(store) if s.name == name and labels.items() <= s.labels.items())


def queries_of(source):
    if source == "alerts.yaml":
        [group] = yaml.safe_load((DEPLOY / source).read_text())["groups"]
        return [rule["expr"] + rule["annotations"]["description"] for rule in group["rules"]]
    if source == "dashboard.json":
        dashboard = json.loads((DEPLOY / source).read_text())
        variables = [variable["query"] for variable in dashboard["templating"]["list"]]
        return variables + [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    return [ETCDS_ALERTS]


@pytest.mark.parametrize("source", ["alerts.yaml", "dashboard.json", "etcd's alerts"])
def test_every_metric_named_is_served(store, source):
    served = {sample.name: set(sample.labels) for sample in scrape(store)}
    named = re.findall(
        r"\b((?:etcd|grpc_server|meganode|process)_\w+)(\{[^}]*)?", " ".join(queries_of(source))
    )
    assert len(named) >= 8
    for name, selector in named:
        if name.startswith("meganode_store_tenant"):
            continue  # tenants/test_routing.py looks for every name and label in a store with tenants
        assert name in served
        selector = selector.replace('tenant=~"$tenant"', "")  # "All" also matches a series with no such label
        assert set(re.findall(r"(\w+)[=!]", selector)) <= served[name] | ADDED_BY_PROMETHEUS, name


def test_the_figures_follow_what_clients_do(store, client, prefix):
    refused = {"grpc_method": "Range", "grpc_code": "InvalidArgument"}
    refused_before = reading(store, "grpc_server_handled_total", **refused)
    for name in (b"a", b"a", b"b", b"c"):
        client.put(prefix + name, bytes(10_000))
    client.delete(prefix + b"c")
    outcome(client.range, b"")

    with client.watch(key=prefix + b"a"):
        names = ("keys", "puts_total", "deletes_total", "watchers", "live_bytes")
        *counts, size = (
            reading(store, f"meganode_store_kind_{name}", kind=prefix.decode()) for name in names
        )
    assert counts == [2, 4, 1, 1]
    assert 20_000 < size < 21_000
    assert reading(store, "grpc_server_handled_total", **refused) == refused_before + 1
