"""Cells come, fail, change their credentials and go, and a parent checks what it is given."""

import json

import pytest

from meganode.cells import names, preflight
from meganode.cells.connection import open_connection
from meganode.cells.profiles import CLUSTER_ID, Profile, State
from meganode.cells.settings import Settings
from meganode.errors import MeganodeError
from meganode.kube.types import kinds
from meganode.runtime.clock import REAL_CLOCK
from tests.support.cells.deployment_controller import DeploymentController
from tests.support.cells.rig import Rig
from tests.support.cells.workloads import deployment
from tests.support.loops import on_asyncio
from tests.support.scheduler.scheduling import node, obj


def profile(rig, name):
    return Profile.decode(rig.parent.objects[kinds.CLUSTER_PROFILES][f"{names.NAMESPACE}/{name}"].value)


@on_asyncio
async def test_a_silent_cell_is_lost_after_its_grace_and_stays_so_through_a_restart():
    async with Rig(a=1, b=1) as rig:
        process = rig.serve(grace_period_s=30)
        await rig.until(lambda: profile(rig, "a").state is State.READY)
        system = rig.cells["a"].get(kinds.NAMESPACES, "kube-system")
        assert profile(rig, "a").properties == {CLUSTER_ID: system.metadata.uid, names.IS_PARENT: "false"}

        rig.cells["a"].link.freeze()
        await rig.advance(29)
        assert (profile(rig, "a").state, profile(rig, "a").problem) == (State.UNREACHABLE, "no answer in 5 s")
        await rig.until(lambda: profile(rig, "a").state is State.LOST, timeout_s=20)
        process.kill()
        rig.serve(grace_period_s=3000)
        await rig.advance(60)
        assert (profile(rig, "a").state, profile(rig, "b").state) == (State.LOST, State.READY)
        rig.cells["a"].link.heal()
        await rig.until(lambda: profile(rig, "a").state is State.READY)


@on_asyncio
async def test_no_cell_is_lost_while_all_are_silent():
    async with Rig(a=1, b=1) as rig:
        rig.serve(grace_period_s=10)
        await rig.advance(5)
        for cell in rig.cells.values():
            cell.link.cut()
        await rig.advance(60)
        assert {profile(rig, name).state for name in rig.cells} == {State.UNREACHABLE}


@on_asyncio
async def test_cells_come_change_and_go_without_a_restart():
    async with Rig() as rig:
        rig.serve()
        rig.parent.apply(deployment("web", 1))
        await rig.advance(5)
        rig.add_cell("a", 1)
        await rig.until(lambda: rig.spread() == {"a": 1})

        key = f"{names.NAMESPACE}/a"
        rig.parent.delete(kinds.SECRETS, key)
        await rig.until(lambda: profile(rig, "a").problem == f"the Secret {key} does not exist")
        for replicas, token in ((2, "b25l"), (3, "dHdv")):
            rig.parent.apply(obj("Secret", "a", namespace=names.NAMESPACE, data={"kubeconfig": token}))
            rig.parent.apply(deployment("web", replicas))
            await rig.until(lambda replicas=replicas: rig.spread() == {"a": replicas})

        rig.parent.delete(kinds.CLUSTER_PROFILES, key)
        await rig.advance(5)
        rig.sent.clear()
        await rig.advance(60)
        assert rig.spread() == {"a": 3} and not [each for each in rig.sent if each[1] == "a"]


@pytest.mark.parametrize(("same_as", "problem"), [("a", "cell a"), ("parent", "the parent")])
@on_asyncio
async def test_a_cluster_is_not_used_under_a_second_name(same_as, problem):
    async with Rig(a=1) as rig:
        rig.serve()
        await rig.advance(5)
        rig.add_cell("b", 0).connect = rig.cells.get(same_as, rig.parent).connect
        await rig.until(lambda: profile(rig, "b").problem == f"it is the same cluster as {problem}")
        assert profile(rig, "a").state is State.READY


def kubeconfig(user, **cluster):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1", **cluster}}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    return {"kubeconfig": json.dumps(config).encode()}


@on_asyncio
async def test_a_secret_may_name_no_program_or_file_unless_that_is_allowed(tmp_path):
    (token := tmp_path / "token").write_text("abc")
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": str(tmp_path / "plugin")}
    for secret, cause in [
        (kubeconfig({"exec": plugin}), "needs --allow-kubeconfig-exec"),
        (kubeconfig({"tokenFile": str(token)}), "a file in tokenFile"),
        (kubeconfig({"client-certificate": str(token), "client-key": str(token)}), "certificate, client-key"),
        (kubeconfig({}, **{"certificate-authority": str(token)}), "a file in certificate-authority"),
        (kubeconfig({"auth-provider": {"name": "oidc"}}), "auth-provider"),
        ({"store": f"unix://{tmp_path}/store".encode()}, "needs --allow-direct-cells"),
        ({}, "exactly one of"),
        ({"kubeconfig": b"\xff"}, "not UTF-8"),
        ({"kubeconfig": b"[1]"}, "not a kubeconfig"),
        (kubeconfig({}) | {"offers-url": b"127.0.0.1:1"}, "lacks offers.crt, offers.key, offers-ca.crt"),
    ]:
        with pytest.raises(MeganodeError, match=cause):
            async with open_connection(Settings(), REAL_CLOCK, "a", secret):
                pass
    allowing = Settings(allow_kubeconfig_files=True, allow_direct_cells=True)
    in_part = {"store": f"unixs://{tmp_path}/store".encode(), "store.key": b"x"}
    with pytest.raises(MeganodeError, match=r"it has store\.key, and lacks store\.crt, store-ca\.crt"):
        async with open_connection(allowing, REAL_CLOCK, "a", in_part):
            pass
    async with open_connection(
        allowing, REAL_CLOCK, "a", kubeconfig({"tokenFile": str(token)})
    ) as connection:
        assert not connection.cluster.direct


@on_asyncio
async def test_a_cluster_with_nodes_or_workload_controllers_cannot_be_a_parent():
    async def problem(check, *more):
        async def attempt():
            try:
                found.append(await check(rig.parent.connect(process), *more))
            except MeganodeError as error:
                found.append(str(error))

        found, process = [], rig.process("parent")
        process.start(attempt())
        await rig.until(lambda: found)
        return found[0]

    async with Rig() as rig:
        assert await problem(preflight.check_installed) is None
        assert await problem(preflight.check_no_workload_controllers, rig.clock) is None
        DeploymentController(rig.parent)
        rig.parent.apply(node("worker"))
        assert "has nodes, such as worker" in await problem(preflight.check_installed)
        assert "controllers (Deployment)" in await problem(preflight.check_no_workload_controllers, rig.clock)
        assert not rig.parent.all(kinds.DEPLOYMENTS) and not rig.parent.all(kinds.JOBS)
