import random
from pathlib import Path

import pytest

import meganode
from meganode.errors import MeganodeError
from meganode.fleet.stats import FleetStats, PodStartup, StartupStage, StartupStages
from meganode.kube.pools import POOL_LABEL, pools_in
from meganode.sandbox.cells import division, totals
from meganode.sandbox.kubelets.layout import Addresses
from meganode.sandbox.record import Record, Recorder
from meganode.sandbox.settings import Settings, choose_cells, choose_nodes, resumed


def test_nodes_pools_and_pods_are_divided_exactly():
    draw = random.Random(1)
    for _ in range(40):
        cells, pods = draw.randint(1, 12), draw.randrange(100)
        pools = [
            {"name": f"p{number}", "count": draw.randrange(1, 20)} for number in range(draw.randint(1, 4))
        ]
        nodes = choose_nodes(None, pools, None) if draw.random() < 0.5 else {"nodes": draw.randrange(1, 30)}
        parts = division.cell_settings(Settings(**nodes, pods=pods, cells=cells), Path("d"))
        sizes = [part.nodes for part in parts]
        assert (sum(sizes), sum(part.pods for part in parts)) == (nodes["nodes"], pods)
        assert max(sizes) - min(sizes) <= 1
        assert all(abs(part.pods - pods * part.nodes / sum(sizes)) < 1 for part in parts)
        assert len({part.directory for part in parts}) == cells
        if "pools" in nodes:
            inventories = [pools_in("", part.pools) for part in parts]
            assert len({name for each in inventories for name, _ in each.series}) == cells * len(pools)
            for at, pool in enumerate(pools):
                assert sum(each.series[at][1] for each in inventories) == pool["count"]
                assert {each.shapes[at].labels[POOL_LABEL] for each in inventories} == {pool["name"]}


@pytest.mark.parametrize(
    ("mode", "has_api_server", "has_front_door"),
    [
        ({}, True, False),
        ({"gateway": True}, True, True),
        ({"direct": True, "api_server": True}, True, True),
        ({"direct": True, "manifests": (Path("m"),)}, True, True),
        ({"direct": True}, False, False),
    ],
)
def test_the_mode_is_the_cells_and_the_parent_is_always_stock(mode, has_api_server, has_front_door):
    whole = Settings(nodes=2, cells=2, **mode)
    for cell in division.cell_settings(whole, None):
        assert (cell.has_api_server, cell.has_front_door) == (has_api_server, has_front_door)
        assert not cell.manifests
    parent = division.parent_settings(whole)
    assert whole.has_proxy and parent.has_proxy


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"cells": 65}, "from 0 to 64"),
        ({"cells": 0, "cells_args": "bake-time=1s"}, "needs --cells"),
        ({"cells_args": "kubeconfig=x"}, "your own --kubeconfig"),
        ({"store": "unix://x"}, "tenants of their own store"),
        ({"store_shards": True}, "tenants of one store"),
        ({"kube_apiserver_args": "etcd-certfile=x"}, "a certificate chooses the tenant"),
        ({"multiply": 2}, "loads no dump"),
        ({"pools": [{"name": "p" * 50, "count": 1}]}, "a pool's name follows its cell's"),
        ({"direct": True, "kube_controller_manager_args": "v=2"}, "needs --api-server"),
    ],
)
def test_what_cannot_go_with_cells_is_refused_before_anything_starts(tmp_path, arguments, error):
    with pytest.raises(MeganodeError, match=error), meganode.up(**{"cells": 2, **arguments}, dir=tmp_path):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("manifest", "error"),
    [
        ("{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: a}}", "passes no StatefulSet on"),
        ("{apiVersion: v1, kind: Node, metadata: {name: a, uid: b}, status: {}}", "from a dump"),
    ],
)
def test_manifests_that_would_never_run_are_refused(tmp_path, manifest, error):
    (file := tmp_path / "m.yaml").write_text(f"---\n{manifest}")
    with pytest.raises(MeganodeError, match=error), meganode.up(cells=2, manifests=file):
        pass


def test_real_nodes_are_numbered_across_the_cells():
    cells = division.cell_settings(Settings(nodes=0, cells=3, kubelets=5), None)
    names = [list(map(Addresses(*each.cell).node_name, range(each.kubelets))) for each in cells]
    assert names == [["kubelet-0", "kubelet-3"], ["kubelet-1", "kubelet-4"], ["kubelet-2"]]


def test_a_directory_keeps_its_number_of_cells(tmp_path):
    (tmp_path / "lock").touch()
    (tmp_path / "store").mkdir()
    with pytest.raises(MeganodeError, match="has no cells, which cannot change"):
        resumed(Settings(nodes=2, cells=2, directory=tmp_path))
    Recorder(tmp_path, Record(cells=2))
    assert resumed(Settings(nodes=2, cells=choose_cells(None, tmp_path), directory=tmp_path)).cells == 2
    for cells in (0, 3):
        with pytest.raises(MeganodeError, match="has 2 cells, which cannot change"):
            resumed(Settings(nodes=2, cells=cells, directory=tmp_path))
    Recorder(tmp_path, Record(cell="cell-1"))
    with pytest.raises(MeganodeError, match="is a cell's"):
        resumed(Settings(nodes=2, directory=tmp_path))


def test_counts_add_up_and_a_cell_that_is_away_keeps_only_its_past():
    def stats(time, p99_s, **counts):
        startup = PodStartup(user=StartupStages(ready=StartupStage(pods=2, p99_s=p99_s)))
        return FleetStats(time, nodes=3, nodes_ready=3, heartbeats=7, pod_startup=startup, **counts)

    first = stats(10, 0.5, pods_running=4, nodes_ready_at=1, pods_all_running_at=2)
    second = stats(11, 0.7, pods_running=1, nodes_ready_at=3)
    assert totals.total([first, second], [True, True]).pods_all_running_at is None
    whole = totals.total([first, second], [True, False])
    assert (whole.time, whole.pods_running, whole.nodes_ready_at, whole.pods_all_running_at) == (10, 5, 3, 2)
    assert whole.pod_startup.user.ready == StartupStage(pods=4, p99_s=0.7)
    whole = totals.total([totals.while_away(first, 12), second], [True, False])
    assert (whole.time, whole.nodes, whole.nodes_ready, whole.pods_running) == (11, 6, 3, 1)
    assert whole.heartbeats == 14
    back = totals.continued(first, stats(20, 0.5, nodes_ready_at=19), heartbeats_before=7)
    assert (back.time, back.nodes_ready_at, back.heartbeats) == (20, 1, 14)
