"""Jobs on the rig. A cell of one node holds four pods."""

import pytest

from meganode.cells import names
from meganode.cells.jobs.attempt import attempt_of
from meganode.cells.jobs.pods import INDEX
from meganode.kube.types import kinds
from tests.support.cells.rig import Rig
from tests.support.cells.workloads import gang
from tests.support.loops import on_asyncio
from tests.support.scheduler.scheduling import obj


def job(rig, name="train"):
    return rig.parent.get(kinds.JOBS, f"default/{name}")


def condition(rig, kind, name="train"):
    """Its status, reason and message in one text."""
    found = (one for one in job(rig, name).status.conditions if one.type == kind)
    return next((f"{one.status} {one.reason}: {one.message}" for one in found), "")


async def until_ready(rig, count, attempt=1, name="train", timeout_s=120):
    def is_ready():
        placed = f"True Placed: attempt {attempt}:" in condition(rig, "Reserved", name)
        return placed and job(rig, name).status.ready == count

    await rig.until(is_ready, timeout_s)


def finish(rig, name="train"):
    for cell, key in rig.running(name):
        rig.cells[cell].kubelets.finish(key)


def all_pods(rig):
    return [pod for cell in rig.cells.values() for pod in cell.all(kinds.PODS).values()]


def variable(pod, name):
    return next(one.value for one in pod.spec.containers[0].env if one.name == name)


def annotate(rig, cell, **annotations):
    def change(profile):
        profile["metadata"].setdefault("annotations", {}).update(annotations)

    rig.parent.edit(kinds.CLUSTER_PROFILES, f"{names.NAMESPACE}/{cell}", change)


@on_asyncio
async def test_a_gang_spans_the_fewest_cells_completes_and_expires():
    async with Rig(a=1, b=2, c=2) as rig:
        rig.serve()
        rig.parent.apply(gang("train", 13, spec={"ttlSecondsAfterFinished": 20}))
        await until_ready(rig, 13)
        assert rig.spread("train") == {"b": 8, "c": 5}
        by_index = {int(pod.metadata.annotations[INDEX]): pod for pod in all_pods(rig)}
        assert sorted(by_index) == list(range(13))
        assert {variable(by_index[n], "PET_MASTER_ADDR") for n in range(1, 13)} == {by_index[0].status.podIP}
        assert [await cell.offers.reservations() for cell in rig.cells.values()] == [[], [], []]

        rig.cells["c"].kubelets.finish(f"default/{by_index[9].metadata.name}")
        await rig.until(lambda: job(rig).status.completedIndexes == "9")
        finish(rig)
        await rig.until(lambda: condition(rig, "Complete"))
        status = job(rig).status
        assert (status.active, status.succeeded, status.failed, status.completedIndexes) == (0, 13, 0, "0-12")
        assert len(all_pods(rig)) == 13
        await rig.until(lambda: not job(rig) and not all_pods(rig))


@on_asyncio
async def test_a_lost_pod_restarts_all_until_the_backoff_limit():
    async with Rig(a=1, b=1) as rig:
        rig.serve()
        rig.parent.apply(gang("train", 6, spec={"backoffLimit": 1}))
        await until_ready(rig, 6)
        first = all_pods(rig)
        rig.cells["b"].delete(kinds.PODS, next(iter(rig.cells["b"].pods())))
        await until_ready(rig, 6, attempt=2)
        assert "PodDeleted: attempt 1 ended" in condition(rig, "Interrupted")
        for name in ("PET_MASTER_PORT", "PET_RDZV_ID"):
            assert {variable(pod, name) for pod in all_pods(rig)}.isdisjoint(
                variable(pod, name) for pod in first
            )

        rig.cells["a"].kubelets.finish(next(iter(rig.cells["a"].pods())), exit_code=3)
        await rig.until(lambda: condition(rig, "Failed"))
        assert "BackoffLimitExceeded" in condition(rig, "Failed") and "code 3" in condition(rig, "Failed")
        assert (job(rig).status.failed, [pod.status.phase for pod in all_pods(rig)]) == (2, ["Failed"])


@on_asyncio
async def test_a_job_leaves_a_lost_cell_and_a_drained_one():
    async with Rig(a=1, b=1, c=1) as rig:
        rig.serve()
        rig.parent.apply(gang("train", 6))
        await until_ready(rig, 6)
        rig.cells["a"].link.cut()
        await until_ready(rig, 6, attempt=2)
        assert (rig.spread("train"), job(rig).status.failed) == ({"a": 4, "b": 4, "c": 2}, 1)
        rig.cells["a"].link.heal()
        await rig.until(lambda: len(all_pods(rig)) == 6)

        annotate(rig, "b", **{names.DRAINING: "true"})
        await until_ready(rig, 6, attempt=3)
        assert (rig.spread("train"), job(rig).status.failed) == ({"a": 4, "c": 2}, 1)


@pytest.mark.parametrize(("pods_made", "away_s", "attempt"), [(1, 0, 1), (3, 0, 1), (3, 60, 2)])
@on_asyncio
async def test_a_new_leader_finishes_a_start_or_tears_it_down(pods_made, away_s, attempt):
    async with Rig(a=1, b=1) as rig:
        leader = rig.serve()
        for cell in rig.cells.values():
            cell.observers.append(lambda _: len(all_pods(rig)) == pods_made and leader.kill())
        rig.parent.apply(gang("train", 7))
        await rig.until(lambda: len(all_pods(rig)) >= pods_made)
        await rig.advance(away_s)
        is_started = len(all_pods(rig)) == 7
        rig.serve()
        await until_ready(rig, 7, attempt=1 if is_started else attempt)
        assert (len(all_pods(rig)), job(rig).status.failed) == (7, 0)


@on_asyncio
async def test_jobs_get_room_by_priority_then_age_and_small_ones_do_not_starve_them():
    async with Rig(a=1, b=1) as rig:
        high = obj("PriorityClass", "high", api_version="scheduling.k8s.io/v1", value=10)
        for server in (rig.parent, *rig.cells.values()):
            server.apply(high)
        rig.serve()
        rig.parent.apply(gang("huge", 9), gang("running", 5))
        await until_ready(rig, 5, name="running")
        assert "room for 3 of 9 pods, so 6 are missing" in condition(rig, "Reserved", "huge")
        for one in (gang("old", 8), gang("small", 2), gang("urgent", 7, priorityClassName="high")):
            rig.parent.apply(one)
            await rig.advance(2)
        assert condition(rig, "Reserved", "small").startswith("False Queued")

        for before, name, size in (("running", "urgent", 7), ("urgent", "old", 8), ("old", "small", 2)):
            finish(rig, before)
            await until_ready(rig, size, name=name)
            assert len(rig.running()) == size


@on_asyncio
async def test_a_refused_pod_undoes_the_attempt_and_the_next_avoids_that_cell():
    async with Rig(a=1, b=1, c=1) as rig:
        rig.cells["b"].admission.append(lambda write: write.kind is kinds.PODS and "not on Fridays")
        rig.serve()
        rig.parent.apply(gang("train", 6, spec={"backoffLimit": 0}))
        await until_ready(rig, 6, attempt=2)
        assert "cell b refused a pod: not on Fridays" in condition(rig, "Interrupted")
        assert (rig.spread("train"), len(all_pods(rig))) == ({"a": 4, "c": 2}, 6)


@on_asyncio
async def test_selectors_cordons_and_overlapping_ranges_keep_a_gang_waiting():
    async with Rig(a=1, b=1, c=1) as rig:
        annotate(rig, "a", **{names.POD_RANGES: "fd00::/16"})
        annotate(rig, "b", **{names.POD_RANGES: "fd00:2::/32"})
        annotate(rig, "c", **{names.CORDONED: "true"})
        rig.serve()
        rig.parent.apply(gang("train", 6), gang("picky", 1, annotations={names.CELL_SELECTOR: "gpu=yes"}))
        await rig.advance(10)
        assert "ranges overlap" in condition(rig, "Reserved") and "cordoned" in condition(rig, "Reserved")
        assert condition(rig, "Reserved", "picky").startswith("False NoEligibleCell")
        assert not all_pods(rig)


@on_asyncio
async def test_suspension_the_deadline_deletion_and_a_refused_field():
    async with Rig(a=2) as rig:
        rig.serve()
        rig.parent.apply(gang("train", 3, spec={"activeDeadlineSeconds": 30}), gang("other", 2))
        rig.parent.apply(gang("odd", 2, spec={"backoffLimitPerIndex": 1}))
        await until_ready(rig, 3)
        assert "spec.backoffLimitPerIndex" in condition(rig, "Failed", "odd")
        rig.parent.delete(kinds.JOBS, "default/other")
        rig.parent.edit(kinds.JOBS, "default/train", lambda one: setattr(one.spec, "suspend", True))
        await rig.advance(40)
        assert condition(rig, "Suspended").startswith("True") and not all_pods(rig)

        rig.parent.edit(kinds.JOBS, "default/train", lambda one: setattr(one.spec, "suspend", False))
        await until_ready(rig, 3, attempt=2)
        await rig.until(lambda: condition(rig, "Failed"))
        assert "DeadlineExceeded" in condition(rig, "Failed")
        assert (job(rig).status.failed, all_pods(rig)) == (0, [])


@on_asyncio
async def test_any_other_job_goes_whole_to_one_cell_and_its_status_comes_back():
    async with Rig(a=1, b=2) as rig:
        rig.serve()
        rig.parent.apply(gang("train", 20, spec={"parallelism": 6}))
        await rig.until(lambda: rig.cells["b"].all(kinds.JOBS))
        rig.cells["b"].link.cut()
        await rig.until(lambda: rig.cells["a"].all(kinds.JOBS))

        def complete(copy):
            copy.status.succeeded, copy.status.failed, copy.status.completedIndexes = 20, 2, "0-19"
            copy.status.startTime.seconds = copy.status.completionTime.seconds = 1
            for name in ("SuccessCriteriaMet", "Complete"):
                copy.status.conditions.add(type=name, status="True")

        rig.cells["a"].edit(kinds.JOBS, "default/train", complete, status=True)
        rig.cells["b"].link.heal()
        await rig.until(lambda: condition(rig, "Complete") and not rig.cells["b"].all(kinds.JOBS))
        assert (job(rig).status.succeeded, job(rig).status.failed, attempt_of(job(rig)).number) == (20, 3, 2)
        assert rig.cells["a"].all(kinds.JOBS) and not all_pods(rig)


@on_asyncio
async def test_a_manifest_that_was_saved_earlier_does_not_take_the_record_back():
    async with Rig(a=1) as rig:
        rig.serve()
        rig.parent.apply(gang("train", 2))
        await rig.until(lambda: attempt_of(job(rig)))
        saved = job(rig).metadata.annotations[names.ATTEMPT]
        await until_ready(rig, 2)
        running = attempt_of(job(rig))
        for text in (saved, "{}"):
            rig.parent.apply(gang("train", 2, annotations={names.ATTEMPT: text}))
            await rig.advance(5)
            assert (attempt_of(job(rig)), len(rig.running())) == (running, 2)
