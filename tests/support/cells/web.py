"""One Deployment in a rig, used as kubectl would."""

from contextlib import asynccontextmanager

from meganode.cells import names
from meganode.kube.types import kinds
from tests.support.cells.rig import Rig
from tests.support.cells.workloads import deployment

KEY = "default/web"
REVISION = "deployment.kubernetes.io/revision"


@asynccontextmanager
async def running(replicas, *, nodes=None, settings=None, **options):
    """A rig in which the Deployment `web` has been rolled out."""
    async with Rig(**(nodes or {"a": 2, "b": 2})) as rig:
        web = Web(rig, {"bake_time_s": 20, "grace_period_s": 30, **(settings or {})})
        await web.create(replicas, **options)
        yield web


class Web:
    def __init__(self, rig, settings=None):
        self.rig, self._settings = rig, settings or {}
        self.process = rig.serve(**self._settings)

    def restart_parent(self):
        self.process.kill()
        self.process = self.rig.serve(**self._settings)

    async def create(self, replicas, **options):
        await self.rig.advance(3)
        self.rig.parent.apply(deployment("web", replicas, **options))
        await self.rolled_out()

    def get(self):
        return self.rig.parent.get(kinds.DEPLOYMENTS, KEY)

    def edit(self, change):
        self.rig.parent.edit(kinds.DEPLOYMENTS, KEY, change)

    def scale(self, replicas):
        self.edit(lambda one: setattr(one.spec, "replicas", replicas))

    def pause(self, paused=True):
        self.edit(lambda one: setattr(one.spec, "paused", paused))

    def set_image(self, image):
        self.edit(lambda one: setattr(one.spec.template.spec.containers[0], "image", image))

    def annotate(self, name, value):
        self.edit(lambda one: one.metadata.annotations.update({name: value}))

    def mark(self, cell, annotation, value="true"):
        def change(profile):
            profile["metadata"].setdefault("annotations", {})[annotation] = value

        self.rig.parent.edit(kinds.CLUSTER_PROFILES, f"{names.NAMESPACE}/{cell}", change)

    def history(self):
        replica_sets = self.rig.parent.all(kinds.REPLICA_SETS).values()
        return dict(sorted((int(one.metadata.annotations[REVISION]), one) for one in replica_sets))

    def undo(self):
        """It replaces the annotations too."""
        previous = list(self.history().values())[-2]

        def change(one):
            revision = one.metadata.annotations[REVISION]
            one.spec.template.CopyFrom(previous.spec.template)
            del one.spec.template.metadata.labels["pod-template-hash"]
            one.metadata.annotations.clear()
            one.metadata.annotations.update({**previous.metadata.annotations, REVISION: revision})

        self.edit(change)

    def condition(self, name):
        return next((one for one in self.get().status.conditions if one.type == name), None)

    def rollout_status(self):
        one = self.get()
        status = one.status
        if status.observedGeneration < one.metadata.generation:
            return "waiting"
        if self.condition("Progressing").reason == "ProgressDeadlineExceeded":
            return "failed"
        is_done = (
            max(one.spec.replicas, status.replicas) <= status.updatedReplicas <= status.availableReplicas
        )
        return "done" if is_done else "waiting"

    async def rolled_out(self, timeout_s=120):
        await self.rig.until(lambda: self.rollout_status() != "waiting", timeout_s)
        assert self.rollout_status() == "done", self.condition("Progressing").message

    async def halted(self, timeout_s=120):
        await self.rig.until(lambda: self.rollout_status() != "waiting", timeout_s)
        assert self.rollout_status() == "failed"
        return self.condition("Progressing").message

    def images(self):
        """By cell, that of the copy's template."""
        copies = {name: cell.get(kinds.DEPLOYMENTS, KEY) for name, cell in self.rig.cells.items()}
        return {name: one.spec.template.spec.containers[0].image for name, one in copies.items() if one}

    def pods(self):
        return set(self.rig.running("web"))

    def spread(self):
        return self.rig.spread("web")

    def events(self, reason):
        return [one.note for one in self.rig.parent.all(kinds.EVENTS).values() if one.reason == reason]
