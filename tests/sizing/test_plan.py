import json
import math
import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from meganode.cli import app, values
from meganode.errors import MeganodeError
from meganode.kube.client.store_shards import parse_stores
from meganode.rpc.http_server import HttpLimits
from meganode.sizing import document
from meganode.sizing.constants import CONSTANTS, Basis
from meganode.sizing.limits import LIMITS
from meganode.sizing.model import ROWS
from meganode.sizing.parent import FORMULAS
from meganode.sizing.plan import make_plan
from meganode.sizing.units import Unit, show
from tests.support.cli import meganode, refusal


def run(*arguments):
    return CliRunner().invoke(app, ["plan", *arguments], catch_exceptions=False)


def test_the_json_has_the_headline_figures_at_the_top():
    plan = json.loads(meganode("plan", "--nodes", "1M", "-o", "json").stdout)
    assert (plan["lease_writes_per_second"], plan["watches"], plan["connections"]) == (1e5, 18e6, 2e6)
    assert plan["stock"]["figures"]["renewal_cores"] == {
        "value": pytest.approx(1e5 * CONSTANTS["api_request_cpu"].value),
        "unit": "cores",
        "formula": "lease_writes * api_request_cpu",
        "basis": ["published", "measured"],
    }


@pytest.mark.parametrize(
    "text", ["1M", "1m", "1000k", "1,000,000", "1 000 000", "1_000_000", "1e6", "0.001G"]
)
def test_a_million_is_typed_in_many_ways(text):
    assert values.count(text) == 1_000_000


@pytest.mark.parametrize(
    "text", ["", "-1", "1,5", "0,500", "1.000.000", "1Mi", "nan", "1e99", "2.5", "\u0663"]
)
def test_what_is_not_a_count_is_refused(text):
    with pytest.raises(typer.BadParameter):
        values.count(text)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--heartbeat=0s"], "'--heartbeat': '0s' is not a positive duration"),
        (["--pod-size=big"], "'--pod-size'"),
        (["--set=nodse=1"], "no constant or figure named 'nodse'"),
        (["--set=churn"], "not NAME=VALUE"),
        (["--churn=1", "--set=churn=2"], "churn is given twice"),
    ],
)
def test_a_bad_flag_is_named(arguments, cause):
    assert cause in run("--nodes=10", *arguments).output


def test_a_refusal_is_one_line():
    assert "from 1 to the number of nodes, 10" in refusal("plan", "--nodes=10", "--cells=11")


@pytest.mark.parametrize("given", [{"nodes": 0}, {"nodes": 2e9}, {"nodes": 5, "machine_cores": 0}])
def test_inputs_with_no_answer_are_refused(given):
    with pytest.raises(MeganodeError):
        make_plan(given)


def test_flags_reach_the_model():
    flags = "--pods-per-node=2.5 --heartbeat=40 --churn=0 --node-size=55,000 --set=compaction=1m -ojson"
    plan = json.loads(run("--nodes=4k", *flags.split()).output)
    given = {name: each["value"] for name, each in plan["constants"].items() if each["basis"] == "given"}
    assert list(given.values()) == [4000, 2.5, 0, 40, 55_000, 60]
    assert plan["lease_writes_per_second"] == 100
    assert plan["stock"]["flags"]["kubelet's configuration"] == ["nodeLeaseDurationSeconds: 160"]


def test_python_gives_each_printed_formula_the_printed_value():
    plan = make_plan({"nodes": 345_678, "pods_per_node": 12})
    for design in (plan.stock, plan.meganode):
        known = vars(math) | {name: each.value for name, each in plan.constants.items()}
        for name, figure in design.figures.items():
            known[name] = eval(figure.formula, known)
            assert figure.value == pytest.approx(known[name]), name


def test_every_constant_is_used_and_no_row_has_its_name():
    formulas = [formula for row in ROWS.values() for formula in row.formulas.values()]
    formulas += [f"{each.demand} {each.capacity}" for limits in LIMITS.values() for each in limits]
    formulas += [each.text for each in FORMULAS.values()]
    assert set(CONSTANTS) <= set(re.findall(r"\w+", " ".join(formulas)))
    assert not CONSTANTS.keys() & ROWS.keys()


def test_the_first_bottleneck_is_where_the_plan_says():
    given = {"pods_per_node": 30, "node_size": 20_000}
    first = make_plan({"nodes": 10, **given}).stock.bottleneck
    assert (first.name, first.exceeded) == ("etcd_size", False)
    for nodes, exceeded in ((first.nodes_max, []), (first.nodes_max + 1, ["etcd_size"])):
        limits = make_plan({"nodes": nodes, **given}).stock.limits
        assert [each.name for each in limits if each.exceeded] == exceeded


@pytest.mark.parametrize(("nodes", "count"), [(1000, 1), (1_000_000, 4)])
def test_the_printed_overrides_survive_a_shell_and_grow_with_the_cluster(nodes, count):
    printed = [
        line for line in document.text(make_plan({"nodes": nodes})).splitlines() if "-overrides" in line
    ]
    kinds = ["/events", "coordination.k8s.io/leases", "/nodes", "/pods"][:count]
    # Of each kube-apiserver, and then of the gateway, which serves no Events.
    for line, expected in zip(printed, filter(None, [kinds, kinds, kinds[1:]]), strict=True):
        (flag,) = shlex.split(line.removesuffix("\\"), comments=True)
        overrides = parse_stores("main," + flag.removeprefix("--etcd-servers-overrides="))[1]
        assert list(overrides) == expected


@pytest.mark.parametrize("program", ["store", "gateway", "controller"])
def test_our_commands_have_the_flags_that_a_plan_prints(program):
    command = typer.main.get_command(app).commands[program]
    known = {flag for parameter in command.params for flag in parameter.opts}
    flags = make_plan({"nodes": 2e6, "heartbeat": 20}).meganode.flags[f"meganode {program}"]
    assert {flag.partition("=")[0] for flag in flags} <= known


def test_the_grace_period_goes_to_the_node_controller_that_runs():
    plan, flag = make_plan({"nodes": 10, "heartbeat": 20}), "--node-monitor-grace-period=100s"
    assert flag in plan.stock.flags["kube-controller-manager"]
    assert flag in plan.meganode.flags["meganode controller"]
    assert flag not in plan.meganode.flags["kube-controller-manager"]
    assert "      --in-cluster \\" in document.text(plan).splitlines()


@pytest.mark.parametrize("given", [{}, {"heartbeat": 300, "watch_life": 1e5, "endpoint_changes": 0}])
def test_the_gateways_have_room_when_one_is_lost(given):
    figures = make_plan({"nodes": 1e6, **given}).meganode.figures
    left = figures["gateways"].value - 1
    assert figures["connections"].value / left <= HttpLimits().connections
    assert figures["gateway_shared_cores"].value / left <= CONSTANTS["utilisation"].value


def test_behind_gateways_kube_apiserver_pays_nothing_for_renewals_or_connections():
    usual, busier = (
        make_plan({"nodes": 1e6, **given}).meganode.figures
        for given in ({}, {"heartbeat": 1, "connections_per_node": 20})
    )
    assert busier["gateways"].value > usual["gateways"].value
    for name in ("api_servers", "api_cores", "api_memory"):
        assert busier[name].value == usual[name].value


def test_a_user_s_own_memory_for_each_node_holds_behind_gateways_too():
    plan = make_plan({"nodes": 1e6, "api_memory_per_node": 4e6})
    assert plan.meganode.figures["api_memory"].value == 4e12
    assert plan.meganode.bottleneck.name == "api_memory"


def test_busy_services_become_the_bottleneck():
    first = make_plan({"nodes": 1e6, "endpoint_changes": 8}).meganode.bottleneck
    assert (first.name, first.nodes_max) == ("services", 100_806)


def test_the_summary_marks_what_rests_on_an_estimate():
    summary = document.text(make_plan({"nodes": 1e6})).rpartition("Summary")[2]
    assert re.search(r"^Gateways, of one core each +- +~\d+$", summary, re.M)
    assert re.search(r"^Lease renewals +100,000/s +100,000/s$", summary, re.M)


def test_etcd_is_compacted_often_enough_for_its_fullest_kind():
    given = {"nodes": 40_000, "pods_per_node": 2, "pod_size": 50_000, "churn": 100}
    *_, flag = make_plan(given).stock.flags["kube-apiserver"]
    interval_s = int(flag.removeprefix("--etcd-compaction-interval=").removesuffix("s"))
    versions = 80_000 + interval_s * 100 * CONSTANTS["writes_per_pod"].value
    assert 0.55 < versions * 50_000 / CONSTANTS["etcd_quota"].value < 0.6


def test_an_api_server_has_room_for_the_objects_that_it_holds():
    plan = make_plan({"nodes": 50_000, "pods_per_node": 110, "pod_size": 5000})
    assert plan.stock.figures["api_memory"].value > 50_000 * 110 * 5000


def test_cells_trade_api_servers_for_a_smaller_failure():
    plan = make_plan({"nodes": 1_000_001, "churn": 1000}, cells=20)
    cell = make_plan({"nodes": 50_001, "churn": 50.00095})
    assert plan.cells.nodes_lost_to_one_failure == 50_001
    assert plan.cells.stock.totals["api_servers"].value == 60 > plan.stock.figures["api_servers"].value
    assert plan.cells.stock.totals["cores"].value == pytest.approx(20 * cell.stock.figures["cores"].value)
    assert plan.stock.bottleneck.exceeded
    assert not plan.cells.stock.bottleneck.exceeded
    assert plan.cells.meganode.figures["memory"].value == pytest.approx(cell.meganode.figures["memory"].value)


def test_a_parent_does_not_grow_with_nodes_and_more_cells_make_a_loss_cheaper():
    def parent(nodes, cells, **given):
        return {
            name: one.value
            for name, one in make_plan({"nodes": nodes, **given}, cells=cells).cells.parent.items()
        }

    ten = parent(1e6, 10, cell_grace_period=30, cell_probe_delay=5, restart_pod_time=0.001)
    assert (ten["share_lost"], ten["pods_lost"], ten["nodes_left"]) == (0.1, 100_000, 900_000)
    assert ten["failover_time"] == 30 + 5 + 100
    assert parent(1e7, 10)["serve_memory"] == ten["serve_memory"]
    assert parent(1e6, 20)["failover_time"] < parent(1e6, 10)["failover_time"]
    assert "failover_time" not in parent(1e6, 1)


@pytest.mark.parametrize("given", [{"nodes": 1}, {"nodes": 1e9, "pods_per_node": 0, "api_servers": 2}])
def test_a_document_has_every_formula_and_well_formed_tables(given):
    plan = make_plan(given, cells=1)
    markdown = document.markdown(plan)
    assert all(f"`{name} = " in markdown for name in ROWS)
    assert "`lease_writes = nodes / heartbeat[P]`" in markdown
    for table in re.findall(r"(?:^\|.*\n?)+", markdown, re.M):
        assert len({line.count("|") for line in table.splitlines()}) == 1
    assert "first bottleneck is" in document.text(plan).rpartition("Summary")[2]


def test_a_fixed_figure_counts_as_given():
    figure = make_plan({"nodes": 10, "api_servers": 7}).meganode.figures["api_servers"]
    assert (figure.value, figure.basis) == (7, [Basis.GIVEN])


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (99.97, Unit.CORES, "100"),
        (10, Unit.COUNT, "10"),
        (0.0005432, Unit.CORES, "0.000543"),
        (26.1e9, Unit.BYTES, "26.1 GB"),
        (3 << 29, Unit.MEMORY, "1.5 GiB"),
        (0, Unit.BITS_PER_SECOND, "0 bit/s"),
        (0.0013, Unit.SECONDS, "1.3 ms"),
    ],
)
def test_numbers_are_shown_as_people_write_them(value, unit, text):
    assert show(value, unit) == text
