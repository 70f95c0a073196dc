"""Seeded faults, and what users do meanwhile. Three cells hold one gang of GANG_SIZE, but not two."""

import itertools
import logging
import random
from collections import defaultdict

from meganode.cells import names
from meganode.cells.deployments.state import state_of
from meganode.kube.types import kinds
from tests.support.cells.invariants import INDEX, Invariants, attempt_id, check_quiet, is_complete, unsettled
from tests.support.cells.stand_ins import BAD_IMAGE, is_terminating
from tests.support.cells.workloads import IMAGE, config_map, deployment, gang, namespace

GANG_SIZE = 24
TRAINING_S = 8
_DEPLOYMENTS = ("default/web", "team/api")
_SETTINGS = {"grace_period_s": 20, "monitor_period_s": 4, "bake_time_s": 5}
_log = logging.getLogger(__name__)


class Training:
    """A gang's pods succeed only once all those of one attempt have run together for a while."""

    def __init__(self, rig):
        self._rig = rig
        self._running = defaultdict(set)
        for cell in rig.cells.values():
            cell.observers.append(lambda write, cell=cell: self._observe(cell, write))

    def _observe(self, cell, write):
        pod = write.new or write.old
        if write.kind is not kinds.PODS or INDEX not in pod.metadata.annotations:
            return
        members, member = self._running[attempt_id(pod)], (cell.name, write.key, pod.metadata.uid)
        if write.new is None or pod.status.phase != "Running" or is_terminating(pod):
            members.discard(member)
        elif member not in members:
            members.add(member)
            if len(members) == GANG_SIZE:
                self._rig.clock.call_later(TRAINING_S, self._finish, members, set(members))

    def _finish(self, members, at_start):
        for cell, key, _ in sorted(at_start) if members == at_start else ():
            self._rig.cells[cell].kubelets.finish(key)


class Scenario:
    def __init__(self, rig, seed, is_tree=False):
        """The rig must have no cells yet. In a tree, two of the three are under a parent of their own."""
        rig.add_cell("a", 4)
        if is_tree:
            rig.add_middle("middle", b=4, c=3)
        else:
            rig.add_cell("b", 4)
            rig.add_cell("c", 3)
        self.rig, self._rng = rig, random.Random(seed)
        self._serials = itertools.count(2)
        self._images = {}
        self.parents = []
        self._is_healing = False
        self._on_reserve = []
        for cell in rig.cells.values():
            cell.offer_observers.append(self._answered)
        self._plant_strangers()
        Invariants(rig)
        Training(rig)
        rig.parent.apply(namespace("team"))
        for key in _DEPLOYMENTS:
            rig.parent.apply(config_map("settings", kinds.split_key(key)[0], level="1"))

    def _plant_strangers(self):
        """Objects that the parent must leave alone, though they look like its own."""
        for cell in self.rig.cells.values():
            other = deployment("other", 1, cpu="100m")
            other["metadata"]["labels"] = {names.PARENT: "another", names.SOURCE_UID: "gone"}
            cell.apply(other, config_map("local"), config_map("settings", "kube-system"))
        # It has the name of one of the parent's, so that one must do without this cell.
        namesake = deployment("local-web", 1, cpu="100m")
        namesake["metadata"]["name"] = "web"
        self.rig.cells["c"].apply(namesake)

    async def run(self, steps):
        actions = {
            self.kill_parent: 3,
            self.pause_parent: 2,
            self.spoil_link: 7,
            self.restart_scheduler: 2,
            self.scale: 2,
            self.change_image: 1,
            self.change_config_map: 1,
            self.delete_deployment: 1,
            self.race_gangs: 1,
            self.delete_gang: 0.5,
            self.kill_pod: 1,
            self.drain: 0.5,
        }
        for _ in range(steps):
            self.keep_a_parent()
            [action] = self._rng.choices(list(actions), list(actions.values()))
            _log.info("%.1f s: %s %s", self.rig.clock.now, action.__name__, action() or "")
            await self.rig.advance(self._rng.random() * self._rng.choice([1, 5, 15, 40]))

    async def heal(self):
        """Ends every fault, and requires that all then comes right and stays so."""
        rig = self.rig
        self._is_healing = True
        _log.info("%.1f s: healing", rig.clock.now)
        for server in rig.servers.values():
            server.link.heal()
        for parent in self.parents:
            parent.resume()
        for key in rig.parent.all(kinds.DEPLOYMENTS):
            if self._images[key] == BAD_IMAGE:
                self._set_image(key, f"example.com/app:{next(self._serials)}")
        deadline = rig.clock.now + 900
        while True:
            self.keep_a_parent()
            self._resume_waves()
            await rig.advance(20)
            if not (problems := list(unsettled(rig))):
                break
            assert rig.clock.now < deadline, "\n".join(problems)
        # Room that a dead parent reserved is freed only when it lapses.
        for _ in range(4):
            self.keep_a_parent()
            await rig.advance(20)
        await check_quiet(rig)

    def _resume_waves(self):
        """A wave halts when its cell is lost or emptied. The user ends that by pausing and resuming it."""
        for key, found in self.rig.parent.all(kinds.DEPLOYMENTS).items():
            wave = state_of(found).wave
            is_halted = bool(wave) and ("lost" in wave.halted or "no replicas" in wave.halted)
            paused = is_halted and not found.spec.paused
            if paused != found.spec.paused:
                self.rig.parent.edit(
                    kinds.DEPLOYMENTS, key, lambda one, to=paused: setattr(one.spec, "paused", to)
                )

    # Faults

    def keep_a_parent(self):
        """As a supervisor would. One that is paused seems dead to it."""
        self.parents = [one for one in self.parents if one.alive]
        if all(one.is_paused for one in self.parents):
            self.parents.append(self.rig.serve(**_SETTINGS))
        for middle in self.rig.middles.values():
            if not (middle.scheduler and middle.scheduler.alive):
                middle.restart_scheduler(**_SETTINGS)

    def kill_parent(self):
        victim = self._rng.choice([self.parents[-1], *(one.scheduler for one in self.rig.middles.values())])
        return f"{victim.name}, {self._in_mid_work(victim.kill)}"

    def pause_parent(self):
        """Its successor overlaps with it, and it wakes with a request about to leave."""
        parent = self.parents[-1]
        duration_s = self._duration_s() + 10

        def pause():
            parent.pause()
            self.rig.clock.call_later(duration_s, parent.resume)

        return f"for {duration_s:.1f} s, {self._in_mid_work(pause)}"

    def spoil_link(self):
        server = self._rng.choice([*self.rig.servers.values(), *self.rig.cells.values()])
        fault, duration_s = self._rng.choice(["freeze", "cut", "lose_replies"]), self._duration_s()

        def spoil():
            getattr(server.link, fault)()
            self.rig.clock.call_later(duration_s, server.link.heal)

        return f"{server.name}: {fault} for {duration_s:.1f} s, {self._in_mid_work(spoil)}"

    def restart_scheduler(self):
        cell = self._rng.choice(list(self.rig.cells.values()))
        return f"{cell.name}, {self._in_mid_work(cell.restart_scheduler)}"

    def _answered(self, call, _):
        if call == "reserve" and self._on_reserve:
            self._on_reserve.pop()()

    def _duration_s(self):
        """From a blip that no probe notices, to long enough for a cell to be lost and room to lapse."""
        return self._rng.random() * self._rng.choice([2, 20, 80])

    def _in_mid_work(self, fault):
        """Gives the parent something to do, and strikes just before one of its next requests."""
        count = self._rng.randint(1, self._rng.choice([8, 25, 80]))

        def strike():
            if not self._is_healing:
                _log.info("%.1f s: %s strikes", self.rig.clock.now, fault.__name__)
                fault()

        if self._rng.random() < 0.25:  # Then only the parent's memory knows of the room.
            self._on_reserve.append(strike)
            self.race_gangs()
            return "when room is next reserved"
        self.parents[-1].before_request(count, strike)
        work = self._rng.choice([self.scale, self.change_image, self.race_gangs, self.race_gangs])
        return f"{count} requests into {work.__name__} {work() or ''}"

    def kill_pod(self):
        if running := sorted(self.rig.running()):
            cell, key = self._rng.choice(running)
            self.rig.cells[cell].delete(kinds.PODS, key)
            return f"{key} in {cell}"
        return None

    # What users do

    def scale(self, key=None, replicas=None):
        key = key or self._rng.choice(_DEPLOYMENTS)
        replicas = self._rng.randint(0, 12) if replicas is None else replicas
        space, name = kinds.split_key(key)
        image = self._images.setdefault(key, IMAGE)
        self.rig.parent.apply(
            deployment(name, replicas, namespace=space, image=image, cpu="100m", config_map="settings")
        )
        return f"{key} to {replicas}"

    def change_image(self):
        key = self._rng.choice(_DEPLOYMENTS)
        image = BAD_IMAGE if self._rng.random() < 0.25 else f"example.com/app:{next(self._serials)}"
        return self._set_image(key, image)

    def _set_image(self, key, image):
        self._images[key] = image
        current = self.rig.parent.get(kinds.DEPLOYMENTS, key)
        return f"{self.scale(key, current and current.spec.replicas)} of {image}"

    def drain(self):
        key = self._rng.choice(sorted(self.rig.parent.all(kinds.CLUSTER_PROFILES)))

        def mark(text):
            def change(profile):
                profile["metadata"]["annotations"] = {names.DRAINING: text}

            self.rig.parent.edit(kinds.CLUSTER_PROFILES, key, change)

        mark("true")
        self.rig.clock.call_later(self._duration_s(), mark, "false")
        return key

    def change_config_map(self):
        space = kinds.split_key(self._rng.choice(_DEPLOYMENTS))[0]
        self.rig.parent.apply(config_map("settings", space, level=str(next(self._serials))))

    def delete_deployment(self):
        return self._delete(kinds.DEPLOYMENTS)

    def race_gangs(self):
        """Submits both at one moment. A complete one is replaced by a new one of the same name."""
        for name in ("left", "right"):
            job = self.rig.parent.get(kinds.JOBS, key := f"default/{name}")
            if job and is_complete(job):
                self.rig.parent.delete(kinds.JOBS, key)
            if self.rig.parent.get(kinds.JOBS, key) is None:
                self.rig.parent.apply(gang(name, GANG_SIZE, spec={"backoffLimit": 1000}))

    def delete_gang(self):
        return self._delete(kinds.JOBS)

    def _delete(self, kind):
        if keys := sorted(self.rig.parent.all(kind)):
            self.rig.parent.delete(kind, key := self._rng.choice(keys))
            return key
        return None
