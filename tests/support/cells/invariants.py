"""What must hold of a parent and its cells: after every write, and once the faults have ended."""

from collections import Counter, defaultdict

from meganode.cells import names
from meganode.cells.deployments.state import state_of
from meganode.kube.registry.pod import has_finished
from meganode.kube.types import kinds, quantity
from meganode.scheduler.offers.calls import RESERVATION_ANNOTATION
from tests.support.cells.rig import IDENTITY, NODE_CPUS
from tests.support.cells.stand_ins import BAD_IMAGE

INDEX = "batch.kubernetes.io/job-completion-index"
_WRITES = ("create", "update", "delete", "reserve", "commit", "release")


def attempt_id(pod):
    return pod.metadata.annotations.get(RESERVATION_ANNOTATION)


def is_complete(job):
    return any((one.type, one.status) == ("Complete", "True") for one in job.status.conditions)


def is_ours(obj):
    return obj.metadata.labels.get(names.PARENT, "").startswith(IDENTITY)


class Invariants:
    """Watches every server of a rig. A violation is raised by the test's next wait."""

    def __init__(self, rig):
        self._rig = rig
        self._sizes = {}  # by a Job's UID
        self._sources = {}  # the UID of a Job in a middle parent -> that of the Job at the top
        self._reserved = defaultdict(dict)  # an attempt's ID -> cell -> pods
        self._succeeded = defaultdict(set)  # (a Job's UID, an attempt's ID) -> indexes
        self._replicas_max = Counter()  # by a Deployment's UID
        self._strangers = set()  # The UIDs of the objects in cells that the parent did not create.
        rig.parent.observers.append(rig.checked(self._in_parent))
        for middle in rig.middles.values():
            middle.observers.append(rig.checked(self._in_middle))
        for cell in rig.cells.values():
            cell.observers.append(rig.checked(self._in_cell, cell))
            cell.offer_observers.append(rig.checked(self._answered, cell))
            self._strangers |= {
                obj.metadata.uid for kind in list(cell.objects) for obj in cell.all(kind).values()
            }

    def _answered(self, cell, call, answer):
        if call == "reserve" and getattr(answer, "stands", False):
            self._reserved[answer.id][cell.name] = answer.count

    def _in_parent(self, write):
        old, new = write.old, write.new
        if write.kind not in (kinds.DEPLOYMENTS, kinds.JOBS):
            return
        if write.actor.startswith("parent"):
            assert old and new and old.spec == new.spec, f"{write.actor} changed the spec of {write.key}"
        if new is None:
            return
        uid, status = new.metadata.uid, new.status
        if write.kind is kinds.JOBS:
            self._sizes[uid] = size = new.spec.completions
            assert status.active + status.succeeded <= size, f"{write.key} counts pods twice: {status}"
            if is_complete(new):
                done = [len(indexes) for (job, _), indexes in self._succeeded.items() if job == uid]
                assert size in done, f"{write.key} is complete, but its attempts finished only {done}"
        else:
            wave, image = state_of(new).wave, new.spec.template.spec.containers[0].image
            if wave and image == BAD_IMAGE and status.observedGeneration == new.metadata.generation:
                assert not wave.done, f"{write.key} has taken a bad image past {wave.done}"
            if old:
                _check_wave(write.key, state_of(old), state_of(new))
            # Each cell may round its surge up.
            self._replicas_max[uid] = most = max(self._replicas_max[uid], new.spec.replicas)
            limit = most * 1.25 + len(self._rig.cells)
            assert status.availableReplicas <= limit, f"{write.key} counts pods twice: {status}"

    def _in_middle(self, write):
        if write.kind is kinds.JOBS and write.new:
            self._sources[write.new.metadata.uid] = write.new.metadata.labels[names.SOURCE_UID]

    def _job_of(self, pod):
        uid = pod.metadata.labels[names.SOURCE_UID]
        return self._sources.get(uid, uid)

    def _in_cell(self, cell, write):
        obj, where = write.new or write.old, f"{write.kind.name} {write.key} in {cell.name}"
        if write.actor.startswith("parent"):
            assert obj.metadata.uid not in self._strangers, f"{write.actor} touched {where}, not its own"
            assert is_ours(obj), f"{where} lacks the parent's label"
            assert not names.is_system_namespace(write.key.partition("/")[0]), f"{where} is the system's"
        elif write.old is None:
            self._strangers.add(obj.metadata.uid)
        if write.kind is not kinds.PODS or write.new is None:
            return
        if obj.spec.nodeName and not (write.old and write.old.spec.nodeName):
            self._check_node(cell, obj.spec.nodeName)
        if INDEX in obj.metadata.annotations and write.old is None:
            self._check_member(obj, where)
        if INDEX in obj.metadata.annotations and obj.status.phase == "Succeeded":
            attempt = self._job_of(obj), attempt_id(obj)
            self._succeeded[attempt].add(obj.metadata.annotations[INDEX])

    def _check_node(self, cell, node):
        pods = [p for p in cell.all(kinds.PODS).values() if p.spec.nodeName == node and not has_finished(p)]
        used = sum(quantity.milli(p.spec.containers[0].resources.requests["cpu"].string) for p in pods)
        assert used <= NODE_CPUS * 1000, f"node {node} is overcommitted"

    def _check_member(self, pod, where):
        size, reserved = self._sizes[self._job_of(pod)], self._reserved[attempt_id(pod)]
        assert sum(reserved.values()) >= size, f"{where} exists with room for only {reserved} of {size}"
        twins = [
            (cell.name, key)
            for cell in self._rig.cells.values()
            for key, other in cell.all(kinds.PODS).items()
            if other.metadata.annotations.get(INDEX) == pod.metadata.annotations[INDEX]
            and attempt_id(other) == attempt_id(pod)
        ]
        assert len(twins) == 1, f"one attempt has an index twice: {twins}"


def _check_wave(key, before, after):
    """A wave that has not halted takes its template to no further cell until the present one is done."""
    was, wave = before.wave, after.wave
    if not (was and wave) or was.halted or before.target != after.target:
        return
    had = {name for name, share in before.shares.items() if share.template == before.target}
    has = {name for name, share in after.shares.items() if share.template == after.target}
    if was.cell in had and before.shares[was.cell].observed and has - had - {*wave.done}:
        assert was.cell in wave.done, f"{key} went on to {has - had}, though {was.cell} is not done"


def unsettled(rig):
    """What is not yet as it should be in a healed system whose gangs all end by themselves."""
    jobs, deployments = rig.parent.all(kinds.JOBS), rig.parent.all(kinds.DEPLOYMENTS)
    for key, job in jobs.items():
        if not is_complete(job) or job.status.succeeded != job.spec.completions:
            yield f"Job {key} is not complete: {job.status}"
    for key, deployment in deployments.items():
        yield from _unsettled_deployment(rig, key, deployment)
    uids = {
        one.metadata.uid
        for parent in (rig.parent, *rig.middles.values())
        for kind in (kinds.DEPLOYMENTS, kinds.JOBS)
        for one in parent.all(kind).values()
    }
    for cell in (*rig.middles.values(), *rig.cells.values()):
        for kind in (kinds.DEPLOYMENTS, kinds.JOBS, kinds.PODS):
            for key, obj in cell.all(kind).items():
                if is_ours(obj) and obj.metadata.labels[names.SOURCE_UID] not in uids:
                    yield f"{kind.name} {key} is left in {cell.name}"
        for key, pod in cell.all(kinds.PODS).items():
            if INDEX in pod.metadata.annotations and not has_finished(pod):
                yield f"pod {key} in {cell.name} is of a gang that is half started"
        yield from _unsettled_config_maps(rig, cell)


def _unsettled_deployment(rig, key, deployment):
    wanted, status, template = deployment.spec.replicas, deployment.status, deployment.spec.template
    pods = [pod for cell in rig.cells.values() for pod in cell.pods(template.metadata.labels["app"]).values()]
    found = Counter((pod.status.phase, pod.spec.containers[0].image) for pod in pods)
    if found != Counter({("Running", template.spec.containers[0].image): wanted}):
        yield f"Deployment {key} wants {wanted} of {template.spec.containers[0].image}, and has {dict(found)}"
    counts = {status.replicas, status.updatedReplicas, status.readyReplicas, status.availableReplicas}
    if counts != {wanted} or status.observedGeneration != deployment.metadata.generation:
        yield f"Deployment {key} wants {wanted} at generation {deployment.metadata.generation}: {status}"


def _unsettled_config_maps(rig, cell):
    needed = {
        f"{copy.metadata.namespace}/{source.configMapRef.localObjectReference.name}"
        for copy in filter(is_ours, cell.all(kinds.DEPLOYMENTS).values())
        for source in copy.spec.template.spec.containers[0].envFrom
    }
    wanted = {key: dict(rig.parent.get(kinds.CONFIG_MAPS, key).data) for key in needed}
    found = {key: dict(one.data) for key, one in cell.all(kinds.CONFIG_MAPS).items() if is_ours(one)}
    if found != wanted:
        yield f"{cell.name} has the ConfigMaps {found}, not {wanted}"


async def check_quiet(rig, seconds=120):
    """No reservation is left, and the parent writes nothing but its Lease."""
    for cell in rig.cells.values():
        assert await cell.offers.reservations() == [], f"{cell.name} still holds room"
    rig.sent.clear()
    await rig.advance(seconds)
    assert [sent for sent in rig.sent if sent[2] in _WRITES and sent[3] is not kinds.LEASES] == []
    assert list(unsettled(rig)) == []
