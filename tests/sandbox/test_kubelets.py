"""The parts of `up --kubelets` that need no root."""

import os
import sys
from pathlib import Path

import pytest

from meganode.errors import MeganodeError
from meganode.sandbox.cells import division
from meganode.sandbox.kubelets import cgroups, layout, requirements
from meganode.sandbox.record import Recorder
from meganode.sandbox.settings import Settings, resumed


def test_all_that_is_missing_is_named_at_once(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(requirements, "search_path", lambda: str(tmp_path))
    with pytest.raises(MeganodeError, match=r"needs root, containerd, .* install containerd runc nftables "):
        requirements.require_all()


def test_a_program_with_a_loader_or_a_script_is_not_static():
    assert not requirements.is_static(Path(sys.executable))
    assert not requirements.is_static(Path(__file__))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kubelets": 11}, "from 0 to 10"),
        ({"kubelet_images": (Path(__file__),)}, "needs --kubelets"),
        ({"kubelets": 1, "kubelet_images": (Path("absent.tar"),)}, "no image archive absent.tar"),
        ({"kubelets": 1, "pods": 1, "nodes": 0}, "need simulated --nodes"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(MeganodeError, match=cause):
        Settings(**{"nodes": 1, **settings})


def test_a_directory_remembers_images_and_the_kubelets_that_are_still_to_be_deleted(tmp_path):
    def run(**settings):
        settings = resumed(Settings(nodes=1, directory=tmp_path, **settings))
        return settings, Recorder(tmp_path, settings.record)

    kept, gone = tmp_path / "kept.tar", tmp_path / "gone.tar"
    kept.touch()
    gone.touch()
    run(kubelets=3, kubelet_images=(kept, gone))
    gone.unlink()
    run(kubelets=1)
    settings, recorder = run(kubelets=1)
    assert (settings.kubelets_stored, settings.kubelet_images) == (3, (kept,))
    recorder.note_surplus_kubelets_deleted()
    assert run(kubelets=1)[0].kubelets_stored == 1


def test_a_nodes_groups_go_below_ours_on_v1_and_at_the_root_on_v2():
    v1 = cgroups.parse_hierarchies(
        "3:cpu,cpuacct:/job\n2:memory:/outer/job\n",
        "1 0 0:1 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 /outer /sys/fs/cgroup/memory rw shared:1 - cgroup cgroup rw,memory\n",
    )
    assert [str(each.group(7)) for each in v1] == [
        "/sys/fs/cgroup/cpu,cpuacct/job/meganode-node-7",
        "/sys/fs/cgroup/memory/job/meganode-node-7",
    ]
    [v2] = cgroups.parse_hierarchies("0::/job\n", "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")
    assert str(v2.group(7)) == "/sys/fs/cgroup/meganode-node-7"


def test_controllers_that_v2_does_not_hand_down_are_named(tmp_path):
    assert cgroups.missing_controllers(tmp_path) == []
    (tmp_path / "cgroup.subtree_control").write_text("cpuset io memory\n")
    assert cgroups.missing_controllers(tmp_path) == ["cpu", "pids"]


def test_kubelets_are_dealt_to_the_cells_and_a_cell_with_none_gets_none_of_their_options():
    whole = Settings(
        nodes=0, cells=3, kubelets=2, kubelet_images=(Path(__file__),), kube_flags={"kubelet": ["--v=2"]}
    )
    cells = division.cell_settings(whole, None)
    assert [(cell.kubelets, len(cell.kubelet_images), len(cell.kube_flags)) for cell in cells] == [
        (1, 1, 1),
        (1, 1, 1),
        (0, 0, 0),
    ]


def test_a_cluster_that_is_no_cell_keeps_the_addresses_that_its_stored_nodes_have():
    alone, cell = layout.Addresses(), layout.Addresses(26)
    assert (str(alone.node(0)), str(alone.pods)) == ("fd6d:6e10::100", "fd6d:6e20::/64")
    assert (str(cell.node(0)), str(cell.pods)) == ("fd6d:6e10:0:1a::100", "fd6d:6e20:0:1a::/64")
