from meganode.cells import names
from meganode.kube.types import kinds
from tests.support.cells.rig import Rig
from tests.support.cells.web import KEY, Web, running
from tests.support.cells.workloads import deployment
from tests.support.loops import on_asyncio
from tests.support.scheduler.scheduling import node


@on_asyncio
async def test_shares_follow_offers_and_scaling_moves_no_pod():
    async with running(8, nodes={"a": 3, "b": 1}) as web:
        assert web.spread() == {"a": 6, "b": 2}
        assert web.get().metadata.annotations[names.SHARES] == "a=6,b=2"
        assert web.condition("Available").status == "True"
        first = web.pods()
        web.rig.cells["b"].apply(node("b-8", cpu=4), node("b-9", cpu=4))
        await web.rig.advance(10)
        assert web.pods() == first

        web.scale(12)
        await web.rolled_out()
        assert web.spread() == {"a": 6, "b": 6}
        assert (second := web.pods()) > first
        web.scale(4)
        await web.rolled_out()
        assert web.spread() == {"a": 2, "b": 2}
        assert web.pods() < second
        web.scale(0)
        await web.rolled_out()
        assert web.spread() == {}
        await web.rig.advance(2)
        assert set(web.images()) == {"a", "b"}
        web.mark("a", names.DRAINING)
        await web.rig.until(lambda: set(web.images()) == {"b"})
        assert not web.events("ReplicasMoved")


@on_asyncio
async def test_annotations_steer_and_a_bad_one_changes_nothing():
    async with Rig(a=3, b=3) as rig:
        rig.add_cell("c", 3, {"tier": "test"})
        web = Web(rig)
        await web.create(8, annotations={names.CELL_SELECTOR: "tier!=test", names.WEIGHTS: "a=3"})
        assert web.spread() == {"a": 6, "b": 2}

        before = web.pods()
        web.annotate(names.MAX_SHARE, "half")
        web.scale(10)
        assert names.MAX_SHARE in await web.halted()
        await rig.advance(5)
        assert (web.condition("Placed").status, web.condition("Placed").reason) == (
            "False",
            "InvalidAnnotation",
        )
        assert ["'half'" in note for note in web.events("InvalidAnnotation")] == [True]
        assert web.pods() == before

        web.annotate(names.MAX_SHARE, "50%")
        await rig.until(lambda: web.spread() == {"a": 5, "b": 5})
        web.annotate(names.MAX_SHARE, "100%")
        web.annotate(names.WEIGHTS, "b=4")
        await rig.until(lambda: web.spread() == {"a": 2, "b": 8})


@on_asyncio
async def test_replicas_that_fit_nowhere_wait_for_room():
    async with running(2, nodes={"a": 1, "b": 1}) as web:
        web.scale(10)
        await web.rig.until(lambda: len(web.pods()) == 8)
        await web.rig.advance(10)
        message = web.condition("Placed").message
        assert message.startswith("2 of 10 replicas fit in no cell. a: ")
        assert message.count("Insufficient cpu") == 2
        assert len(web.events("NoRoom")) == 1
        assert web.rollout_status() == "waiting"
        web.rig.cells["b"].apply(node("b-9", cpu=4))
        await web.rolled_out()
        assert (web.spread(), web.condition("Placed").status) == ({"a": 4, "b": 6}, "True")


@on_asyncio
async def test_cells_that_cannot_take_their_share_give_it_to_the_others():
    async with Rig(a=4, quota=2, admission=2, taken=2) as rig:
        quota = rig.cells["quota"]

        def over_quota(write):
            return "exceeded quota" if write.kind is kinds.PODS and not write.old and quota.pods() else ""

        quota.admission.append(over_quota)
        rig.cells["admission"].admission.append(lambda write: "denied" * (write.kind == kinds.DEPLOYMENTS))
        rig.cells["taken"].apply(deployment("web", 0))
        web = Web(rig)
        await web.create(10)
        assert web.spread() == {"a": 9, "quota": 1}
        assert rig.cells["taken"].get(kinds.DEPLOYMENTS, KEY).spec.replicas == 0
        await rig.advance(2)
        assert any(
            "cell quota: " in note and "exceeded quota" in note for note in web.events("ReplicasMoved")
        )

        rig.cells["admission"].admission.clear()
        web.annotate(names.REBALANCE, "1")
        await rig.until(lambda: "admission" in web.spread(), timeout_s=10)


@on_asyncio
async def test_two_deployments_that_are_offered_the_same_room_both_run():
    async with Rig(a=1, b=3) as rig:
        web = Web(rig)
        await rig.advance(3)
        for name in ("web", "other"):
            rig.parent.apply(deployment(name, 6, annotations={names.WEIGHTS: "a=9"}))
        await rig.until(lambda: rig.spread() == {"a": 4, "b": 8})
        await web.rolled_out()


@on_asyncio
async def test_a_cordoned_cell_gets_no_more_and_a_draining_one_empties_without_a_gap():
    async with running(4, nodes={"a": 2, "b": 1}, annotations={names.WEIGHTS: "a=1,b=1"}) as web:
        web.mark("a", names.CORDONED)
        await web.rig.advance(1)
        web.scale(5)
        await web.rolled_out()
        assert web.spread() == {"a": 2, "b": 3}

        counts = []
        web.rig.cells["a"].observers.append(lambda _: counts.append(len(web.pods())))
        web.mark("a", names.DRAINING)
        await web.rig.until(lambda: web.spread() == {"a": 1, "b": 4})
        assert "a: it is draining" in web.condition("Placed").message
        web.rig.cells["b"].apply(node("b-9", cpu=4))
        await web.rig.until(lambda: web.spread() == {"b": 5} and "a" not in web.images())
        assert min(counts) == 5


@on_asyncio
async def test_a_lost_cells_share_moves_and_is_not_counted_twice():
    async with running(10) as web:
        statuses, kept = [], set(web.rig.cells["a"].running())
        web.rig.parent.observers.append(lambda _: statuses.append(web.get().status))
        web.rig.cells["a"].link.cut()
        await web.rig.advance(25)
        assert (web.spread(), web.get().status.availableReplicas) == ({"a": 5, "b": 5}, 5)
        assert web.condition("Available").status == "False"
        await web.rig.until(lambda: web.spread()["b"] == 8)

        web.rig.cells["a"].link.heal()
        await web.rig.until(lambda: web.spread() == {"a": 2, "b": 8})
        await web.rolled_out()
        assert set(web.rig.cells["a"].running()) < kept
        assert max(max(one.replicas, one.readyReplicas) for one in statuses) == 10


@on_asyncio
async def test_a_parent_that_was_cut_off_or_restarted_moves_nothing():
    async with running(4) as web:
        before, (a, b) = web.pods(), web.rig.cells.values()
        a.link.cut()
        b.link.cut()
        await web.rig.advance(60)
        b.link.heal()
        await web.rig.advance(20)
        a.link.heal()
        await web.rolled_out()
        written = web.get()
        web.restart_parent()
        await web.rig.advance(30)
        assert (web.pods(), web.get()) == (before, written)


@on_asyncio
async def test_replicas_leave_a_cell_whose_nodes_have_failed():
    def mark_not_ready(pod):
        del pod.status.conditions[:]
        pod.status.conditions.add(type="Ready", status="False")
        pod.status.conditions.add(type="ContainersReady", status="True")

    async with running(4) as web:
        a = web.rig.cells["a"]
        for key in a.running():
            a.edit(kinds.PODS, key, mark_not_ready, status=True, actor=a.kubelets.actor)
        await web.rig.until(lambda: web.spread() == {"b": 4})


@on_asyncio
async def test_small_deployments_that_are_applied_together_use_every_cell():
    async with Rig(a=3, b=3, c=3) as rig:
        rig.serve()
        await rig.advance(3)
        apps = [f"app-{index}" for index in range(12)]
        rig.parent.apply(*(deployment(app, 1, cpu="100m") for app in apps))
        await rig.until(lambda: all(map(rig.spread, apps)))
        assert {cell for app in apps for cell in rig.spread(app)} == {"a", "b", "c"}
