"""`meganode controller`."""

import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from meganode.cli import leader_election, values
from meganode.cli.service import run_service
from meganode.errors import MeganodeError

_GO_SPELLINGS = {"--leader-elect=true": "--leader-elect", "--leader-elect=false": "--no-leader-elect"}


class ControllerCommand(TyperCommand):
    """Takes `--leader-elect=false`, as kube-controller-manager does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [_GO_SPELLINGS.get(each, each) for each in args])


def _option(metavar: str, meaning: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar=metavar, help=meaning)
    return option


def controller(
    store: Annotated[str, _option("URLS", "The store, or etcd, that holds the nodes' Leases.")],
    kubeconfig: Annotated[
        Path | None, _option("FILE", "Use the API for all else. Without it, the store is written directly.")
    ] = None,
    in_cluster: Annotated[
        bool, typer.Option("--in-cluster", help="Use the API, as the pod's service account.")
    ] = False,
    node_monitor_period: Annotated[str, _option("DURATION", "How often nodes are checked.")] = "5s",
    node_monitor_grace_period: Annotated[
        str, _option("DURATION", "How long a node may be silent before it is marked Unknown.")
    ] = "50s",
    node_startup_grace_period: Annotated[
        str, _option("DURATION", "The same, for a node that has never posted its status.")
    ] = "1m",
    node_eviction_rate: Annotated[
        float, _option("RATE", "How many nodes a second in a zone get a NoExecute taint.")
    ] = 0.1,
    secondary_node_eviction_rate: Annotated[float, _option("RATE", "The same, in an unhealthy zone.")] = 0.01,
    large_cluster_size_threshold: Annotated[
        int, _option("NODES", "In an unhealthy zone of at most this size, no node gets that taint.")
    ] = 50,
    unhealthy_zone_threshold: Annotated[
        float,
        _option("SHARE", "A zone is unhealthy with this share of its nodes, and at least 3, not Ready."),
    ] = 0.55,
    terminated_pod_gc_threshold: Annotated[
        int, _option("PODS", "How many finished pods are kept. 0 keeps them all.")
    ] = 12500,
    leader_elect: Annotated[bool, typer.Option(help="Act only while holding a Lease.")] = True,
    leader_elect_lease_duration: Annotated[
        str, _option("DURATION", "How long a standby waits for a silent leader.")
    ] = "15s",
    leader_elect_renew_deadline: Annotated[
        str, _option("DURATION", "How long the leader tries to renew before it exits.")
    ] = "10s",
    leader_elect_retry_period: Annotated[str, _option("DURATION", "The pause between attempts.")] = "2s",
    leader_elect_resource_name: Annotated[str, _option("NAME", "The Lease's name.")] = "meganode-controller",
    leader_elect_resource_namespace: Annotated[str, _option("NAME", "Its namespace.")] = "kube-system",
    metrics_address: Annotated[
        str | None, _option("HOST:PORT", "Serve /metrics, /livez and /readyz over HTTP.")
    ] = None,
) -> None:
    """Mark failed nodes, evict their pods, and collect finished and orphaned pods."""
    from meganode.controllers.node_lifecycle.process import serve
    from meganode.controllers.node_lifecycle.settings import Settings

    def seconds(flag: str, text: str) -> float:
        return values.of(flag, values.duration_s, text)

    for flag, number, most in (
        ("--node-eviction-rate", node_eviction_rate, math.inf),
        ("--secondary-node-eviction-rate", secondary_node_eviction_rate, math.inf),
        ("--unhealthy-zone-threshold", unhealthy_zone_threshold, 1),
    ):
        if not (math.isfinite(number) and 0 <= number <= most):
            raise MeganodeError(f"{flag} must be {'from 0 to 1' if most == 1 else '0 or more'}, not {number}")
    if in_cluster and (kubeconfig or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise MeganodeError("--in-cluster works only in a pod, and without --kubeconfig")
    election = leader_election.from_flags(
        leader_elect,
        leader_elect_resource_namespace,
        leader_elect_resource_name,
        leader_elect_lease_duration,
        leader_elect_renew_deadline,
        leader_elect_retry_period,
    )
    settings = Settings(
        seconds("--node-monitor-period", node_monitor_period),
        seconds("--node-monitor-grace-period", node_monitor_grace_period),
        seconds("--node-startup-grace-period", node_startup_grace_period),
        node_eviction_rate,
        secondary_node_eviction_rate,
        large_cluster_size_threshold,
        unhealthy_zone_threshold,
        terminated_pod_gc_threshold,
        election,
    )
    metrics_url = None if metrics_address is None else values.http_url("--metrics-address", metrics_address)
    direct = not (kubeconfig or in_cluster)
    run_service(lambda: serve(settings, store, kubeconfig=kubeconfig, direct=direct, metrics_url=metrics_url))
