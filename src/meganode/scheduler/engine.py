"""The engine's interface: cluster state in, decisions out."""

from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, TypeVar

from meganode.kube.client.cluster import Changes, Failure
from meganode.kube.types.kinds import Kind, object_key
from meganode.scheduler import plugins
from meganode.scheduler.cache.signature import Signature as Signature
from meganode.scheduler.cache.signature import request_in
from meganode.scheduler.framework import placing
from meganode.scheduler.framework.cycle_state import CycleState
from meganode.scheduler.framework.cycle_states import CycleStates
from meganode.scheduler.framework.diagnosis import Diagnosis
from meganode.scheduler.framework.diagnosis import summary as summary
from meganode.scheduler.framework.domains import Domains
from meganode.scheduler.framework.event_handlers import PodEventHandlers
from meganode.scheduler.framework.gangs.attempt import GangAttempt
from meganode.scheduler.framework.gangs.cluster import Counting as Counting
from meganode.scheduler.framework.gangs.cluster import Needs as Needs
from meganode.scheduler.framework.gangs.cluster import Shape as Shape
from meganode.scheduler.framework.gangs.preemption.attempt import preempt_for_gang
from meganode.scheduler.framework.gangs.preemption.part import PreemptionPart
from meganode.scheduler.framework.gangs.surveying import Surveyor
from meganode.scheduler.framework.gangs.trial import bulk as bulk
from meganode.scheduler.framework.holds import heeding
from meganode.scheduler.framework.holds.holds import Holds
from meganode.scheduler.framework.holds.messages import HoldAnswer as HoldAnswer
from meganode.scheduler.framework.holds.messages import HoldRequest as HoldRequest
from meganode.scheduler.framework.placeholders import PLACEHOLDER_MARK as PLACEHOLDER_MARK
from meganode.scheduler.framework.placeholders import Placeholders as Placeholders
from meganode.scheduler.framework.post_filter import run_post_filters
from meganode.scheduler.framework.pre_bind import PreBindPlugin
from meganode.scheduler.framework.preemption import awaits_victims, cost_of, resolvable_rows
from meganode.scheduler.framework.profile import Profile as Profile
from meganode.scheduler.framework.queueing_hints import QueueingHint
from meganode.scheduler.framework.registry import Plugins, Registry
from meganode.scheduler.framework.results import TASK_ANNOTATION as TASK_ANNOTATION
from meganode.scheduler.framework.results import Explanation as Explanation
from meganode.scheduler.framework.results import FitError as FitError
from meganode.scheduler.framework.results import GangLookup as GangLookup
from meganode.scheduler.framework.results import GangRequest as GangRequest
from meganode.scheduler.framework.results import GangRule as GangRule
from meganode.scheduler.framework.results import PodKey as PodKey
from meganode.scheduler.framework.results import Preemption as Preemption
from meganode.scheduler.framework.results import Shortfall as Shortfall
from meganode.scheduler.framework.results import Topology as Topology
from meganode.scheduler.framework.results import Victim as Victim
from meganode.scheduler.framework.results import kept_off as kept_off
from meganode.scheduler.framework.rules import OCCUPIED as OCCUPIED
from meganode.scheduler.framework.rules import SKEW as SKEW
from meganode.scheduler.framework.rules import VACANT as VACANT
from meganode.scheduler.framework.rules import Footprint as Footprint
from meganode.scheduler.framework.rules import Limits as Limits
from meganode.scheduler.framework.rules import Rule as Rule
from meganode.scheduler.framework.rules import Values as Values
from meganode.scheduler.framework.rules import Within as Within
from meganode.scheduler.framework.state import Nomination, State
from meganode.scheduler.framework.versions import OLDEST
from meganode.scheduler.framework.victims.counts import GangCount as GangCount

_Plugin = TypeVar("_Plugin")


class Engine:
    """One cluster's state, shared by all profiles. It does no I/O, and is not thread-safe.

    Nodes and pods come as bare protobuf, in any order: a pod may be bound to a node that is not known
    yet. A pod is scheduled by the profile that its schedulerName names, or else by the first.
    Signatures keep the labels and annotations in `kept_keys`. `version` is the minor one of Kubernetes.
    """

    def __init__(
        self,
        profiles: Sequence[Profile] = (),
        kept_keys: Sequence[str] = (),
        version: int = OLDEST,
        registry: Registry | None = None,
    ) -> None:
        profiles, registry = profiles or [Profile()], registry or plugins.REGISTRY
        scored = [name for one in registry for profile in profiles for name in one.scored_resources(profile)]
        fields = [path for one in registry if one.since <= version for path in one.node_fields]
        self._state = State(scored, version, fields)
        self._cache = self._state.cache
        self._plugins = Plugins(registry, profiles, self._state)
        self._handlers = PodEventHandlers(self._state, self._plugins, kept_keys)
        self._current = self._handlers.signatures.current
        self._cycles = CycleStates(self._state, self._plugins)
        self.domains = Domains(self._state, self._cycles, self._handlers)
        """For an engine that holds only some of the cluster's nodes."""
        self.surveyor = Surveyor(self._cycles, self.domains, self._current)
        """The same, for the planner of a gang."""
        self.holds = Holds(self._state, self._cycles, self._handlers.signatures)
        """Capacity that is kept for waiting gangs. Every decision heeds it."""
        self.victims = PreemptionPart(self._cycles, self.domains, self._current)
        """The same, for victims that have gangs."""

    @property
    def version(self) -> int:
        return self._state.version

    @property
    def kinds(self) -> list[Kind]:
        """Those that its plugins read, besides nodes and pods."""
        return list(self._plugins.by_kind)

    @property
    def generation(self) -> int:
        """Advances whenever `might_fit` may have a new answer."""
        state = self._state
        return state.nodes.freed_rows.end + state.changes.total() + state.releases + self._cache.additions

    def set_scheduler_names(self, scheduler_names: Container[str]) -> None:
        """Pending pods of other schedulers then keep no capacity on their nominated nodes."""
        self._handlers.scheduler_names = scheduler_names

    def update_nodes(self, names: Iterable[str], values: Iterable[bytes | None]) -> None:
        """Adds, replaces or, for a value of None, removes nodes. A heartbeat changes nothing."""
        self._state.nodes.update(names, values)

    def remove_nodes(self, names: Iterable[str]) -> None:
        names = list(names)
        self.update_nodes(names, [None] * len(names))

    def node_names(self) -> list[str]:
        return [self._cache.names[row] for row in self._state.nodes.rows().tolist()]

    @property
    def node_count(self) -> int:
        return len(self._state.nodes)

    def has_node(self, name: str) -> bool:
        return self._state.nodes.row_of(name) is not None

    def node_labels(self, names: Iterable[str]) -> list[bytes]:
        return self._state.nodes.encoded_labels(names)

    def update_pods(
        self, keys: Sequence[PodKey], values: Sequence[bytes | None]
    ) -> tuple[list[Signature | None], list[bool]]:
        """Takes pods in any state, and returns each one's signature and whether it is bound.

        A bound pod counts on its node, and confirms or replaces its reservation. One that is finished,
        or deleted (a value of None), is removed and has no signature. An unbound one is not stored. It
        keeps its reservation if it has one, but replaces a bound pod of the same name.
        """
        return self._handlers.take(keys, values)

    def remove_pods(self, keys: Iterable[PodKey]) -> None:
        """Drops deleted pods, be they bound, reserved or nominated. Unknown keys are ignored."""
        for key in keys:
            self._handlers.remove(key)

    def placeholders(self, key: PodKey, pod: bytes) -> Placeholders:
        """To hold room for copies of a pod. `key` has PLACEHOLDER_MARK, and must be removed in the end."""
        return Placeholders(key, pod, self._cycles, self.domains, self._handlers)

    def pod_keys(self) -> list[PodKey]:
        """The pods that it keeps anything of, to compare with a fresh list."""
        handlers = self._handlers
        pending = [*self._state.nominations, *handlers.followed, *handlers.signatures.unread_labels]
        return list(dict.fromkeys([*self._cache.slots, *pending]))

    def node_of(self, key: PodKey) -> str | None:
        """Where a pod is bound or reserved."""
        return self._state.node_of(key)

    def is_reserved(self, key: PodKey) -> bool:
        slot = self._cache.slots.get(key)
        return slot is not None and not self._cache.is_bound(slot)

    def update_object(self, kind: Kind, key: str, value: bytes | None) -> None:
        """Adds, replaces or, for a value of None, removes an object of one of its `kinds`."""
        self.update_objects(kind, Changes([key], [0], [value]))

    def update_objects(self, kind: Kind, changes: Changes) -> bool:
        """The same for a batch. If it tells True, plugins now follow more pods: see `follow`."""
        for plugin in self._plugins.by_kind.get(kind, ()):
            if plugin.update_batch(kind, changes):
                self._state.changes[plugin.name] += 1
        self._handlers.follow_new_selectors()
        follows_more, self._state.follows_more = self._state.follows_more, False
        if follows_more:
            self._state.drop_cycle_states()
            for signature in self._handlers.signatures.living():
                signature.followers = self._plugins.followers_of(signature.decode())
        return follows_more

    def follow(self, signature: Signature, key: PodKey, value: bytes) -> None:
        """Shows a pending pod to its signature's followers, if they may not have seen it."""
        self._handlers.follow(key, signature, value)

    def listed(self, kind: Kind, failure: Failure | None) -> None:
        """A list of an optional kind is complete, or has failed."""
        for plugin in self._plugins.by_kind[kind]:
            plugin.listed(kind, failure)

    def update(self, item: Any, present: bool = True) -> None:
        """The same for an object that is already decoded."""
        kind = next(kind for kind in self._plugins.by_kind if kind.name == item.DESCRIPTOR.name)
        namespace = (item.metadata.namespace or "default") if kind.namespaced else ""
        value = item.SerializeToString() if present else None
        self.update_object(kind, object_key(namespace, item.metadata.name), value)

    def place(self, signature: Signature, keys: Sequence[PodKey]) -> list[str]:
        """Decides and reserves pods one after another, and returns their nodes.

        Stops at the first pod that fits nowhere; `fit_error` or `preempt` then says why. A pod that is
        already reserved or bound keeps its node.
        """
        if self._state.holds:
            return heeding.place(self.holds, signature, keys, partial(self._place_runs, signature))
        return self._place_runs(signature, keys) if signature.lacks_labels else self._place(signature, keys)

    def _place_runs(self, signature: Signature, keys: Sequence[PodKey]) -> list[str]:
        if not signature.lacks_labels:
            return self._place(signature, keys)
        nodes: list[str] = []
        for current, run in groupby(keys, partial(self._current, signature)):
            alike = list(run)
            placed = self._place(current, alike)
            nodes += placed
            if len(placed) < len(alike):
                break
        return nodes

    def _place(self, signature: Signature, keys: Sequence[PodKey]) -> list[str]:
        state = self._state
        cycle = state.cycle_states.get(signature)
        if cycle is None or not (cycle.generation == state.nodes.generation or cycle.mend()):
            state.tidy()
            cycle = self._cycles.cycle_for(signature)
        if cycle.search is not None and cycle.constraints.reusable and not cycle.reserves:
            if not state.nominations:
                return cycle.search.place(self._cache, signature, keys)
            if state.nominations.keys().isdisjoint(keys):
                run = placing.reserve_run(cycle, cycle.search, keys)
                if run is not None:
                    return run
        nodes: list[str] = []
        for key in keys:
            node = placing.reserve(self._cycles, signature, key)
            if node is None:
                break
            state.nominate(key, None)
            nodes.append(node)
        return nodes

    def pre_enqueue(self, signature: Signature, key: PodKey) -> str:
        """Why a plugin keeps a pending pod out of the queue, if one does. Ask again once it is woken."""
        for plugin in signature.followers:
            if reason := plugin.pre_enqueue(key):
                disabled = self._plugins.framework_for(signature).profile.disabled_pre_enqueues
                if plugin.name not in disabled:
                    return str(reason)
        return ""

    def shape_of(self, signature: Signature, key: PodKey) -> Hashable:
        """Equal for pending pods that must get the same answer. Usually it is their signature."""
        signature = self._current(signature, key)
        return self._cycles.shape_of(signature, key) if signature.followers else signature

    def take_woken(self) -> list[PodKey]:
        """The pending pods whose shape may have changed since the last call."""
        woken = list(self._state.woken)
        self._state.woken.clear()
        return woken

    def forget(self, key: PodKey) -> None:
        """Releases a reservation whose bind failed. Does nothing once the pod was seen bound."""
        slot = self._cache.slots.get(key)
        if slot is not None and not self._cache.is_bound(slot):
            self._handlers.pod_gone(key)

    def was_resized(self, key: PodKey, value: bytes) -> bool:
        """Whether a reserved pod, as it is now, asks for other resources than were reserved."""
        slot = self._cache.slots.get(key)
        if slot is None:
            return False
        return request_in(value, self.version) != self._cache.pod_infos[slot].request

    def plugin(self, kind: type[_Plugin]) -> _Plugin:
        return next(one for one in self._plugins.all if isinstance(one, kind))

    def pre_bind_plugins(self) -> list[PreBindPlugin[Any]]:
        return [one for one in self._plugins.all if isinstance(one, PreBindPlugin)]

    def pre_binds(self, keys: Iterable[PodKey]) -> dict[PodKey, list[str]]:
        """Those of these reserved pods that must wait for plugins before they are bound, and for which."""
        reservers = self._state.reservers
        return {
            key: names
            for key in (keys if reservers else ())
            if (names := [one.name for one in reservers.get(key, ()) if isinstance(one, PreBindPlugin)])
        }

    def fit_error(self, signature: Signature, key: PodKey = "") -> FitError:
        """Why `place` found no node. The message has no part about preemption."""
        return self._kept_off(signature, key) or Diagnosis(self._cycle_of(signature, key), key).fit_error()

    def preempt(self, signature: Signature, key: PodKey) -> Preemption | FitError:
        """Chooses victims for a pod that `place` refused, or gives the complete message.

        The victims count on their node until they are removed; then `place` the pod again. A fit error
        may end the pod's nomination: see `nominated_node`.
        """
        preemptions, fit_error = self.preempt_for_each(signature, [key])
        return preemptions[0] if preemptions else fit_error

    def preempt_for_each(
        self, signature: Signature, keys: Iterable[PodKey]
    ) -> tuple[list[Preemption], FitError]:
        """The same for pods of one shape, in turn, until one finds no victims. None may be a nominee."""
        keys = iter(keys)
        first = next(keys)
        if fit_error := self._kept_off(signature, first):
            return [], fit_error
        return run_post_filters(self._cycle_of(signature, first), chain([first], keys))

    @contextmanager
    def dry_run(self, enabled: bool = True) -> Iterator[None]:
        """Meanwhile preemption chooses victims, but nominates nobody and charges no budget."""
        self._state.is_dry_run = enabled
        try:
            yield
        finally:
            self._state.is_dry_run = False

    def cost_of(self, preemption: Preemption) -> tuple[int, ...]:
        """Of a dry run's choice. Lower is better."""
        return preemption.cost or cost_of(self._state, preemption)

    def awaits_victims(self, key: PodKey) -> bool:
        """Whether a pod's nominated node will do once its victims have left. Changes there wake the pod."""
        state = self._state
        nomination = state.nominations.get(key)
        if nomination is None or not awaits_victims(state, nomination):
            return False
        self.holds.heed(())
        rows = state.nodes.rows_of([nomination.node])
        return len(resolvable_rows(Diagnosis(self._cycle_of(nomination.signature, key), key, rows))) > 0

    def might_fit(self, fit_error: FitError) -> bool:
        """Whether a change since then may let the pod fit, or preempt. It looks only at what has changed."""
        if self._state.holds:
            self.holds.catch_up()
        return not isinstance(fit_error.hint, QueueingHint) or fit_error.hint.is_outdated(self._pre_filter)

    def nominate(self, signature: Signature, key: PodKey, node: str | None) -> None:
        """Sets or clears a nomination. `update_pods` adopts one from status.nominatedNodeName."""
        self._state.nominate(key, Nomination(self._current(signature, key), node) if node else None)

    def nominated_node(self, key: PodKey) -> str | None:
        nomination = self._state.nominations.get(key)
        return nomination.node if nomination else None

    def set_gangs(self, lookup: GangLookup | None) -> None:
        """Tells preemption how to find its victims' gangs."""
        self._state.gangs.set_lookup(lookup, self._handlers.signatures.living())

    def spare(self, keys: Iterable[PodKey]) -> None:
        """These victims could not be evicted, so they count towards their gangs' minimums again."""
        for key in keys:
            self._state.gangs.forget(key)

    def place_gang(self, request: GangRequest) -> dict[PodKey, str] | FitError:
        """Reserves as many of the members as fit, if that is at least the minimum, and otherwise none."""
        request = self._as_now(request)

        def attempt() -> dict[PodKey, str] | FitError:
            return GangAttempt(self._state, self._cycles, request).place()

        return (
            heeding.place_gang(self.holds, self._state, request.members, attempt)
            if self._state.holds
            else attempt()
        )

    def place_gang_ideally(self, request: GangRequest) -> dict[PodKey, str] | None:
        """Reserves all the members, but only in a way that more nodes could not make more compact."""
        self.holds.heed_for(request.members)
        return GangAttempt(self._state, self._cycles, self._as_now(request)).place_ideally()

    def preempt_for_gang(self, request: GangRequest) -> Preemption | None:
        """Chooses victims for a gang that `place_gang` refused, only if its minimum then fits.

        While earlier victims are still there it does nothing. Otherwise None ends the gang's nominations.
        """
        if self._state.holds:
            if not self._state.is_dry_run and self.holds.binding(request.members):
                # Most searches fail, which shows with the holds lifted, as a refusal leaves them.
                self.holds.heed_for(())
                with self.dry_run():
                    if self._preempt_for_gang(request) is None:
                        return None
            self.holds.heed_for(request.members, for_preemption=True)
        return self._preempt_for_gang(request)

    def _preempt_for_gang(self, request: GangRequest) -> Preemption | None:
        return preempt_for_gang(self._cycles, self._as_now(request))

    def explain(self, signature: Signature, key: PodKey = "") -> Explanation:
        """Filters and scores every node, and reserves nothing."""
        self.holds.heed_for([(signature, key)])
        return Diagnosis(self._cycle_of(signature, key), key).explanation()

    def _kept_off(self, signature: Signature, key: PodKey) -> FitError | None:
        if not self._state.holds:
            return None
        return heeding.refusal(self.holds, self._cycles, self._current(signature, key), key)

    def _pre_filter(
        self, signature: Signature, key: PodKey, shape: Hashable
    ) -> tuple[CycleState, Sequence[int] | None, Sequence[int]] | None:
        """For a queueing hint, which may outlast the pod that it was made for."""
        if self._current(signature, key) is not signature:
            return None
        if signature.followers:
            followed = self._handlers.followed.get(key)
            if followed is None or self._current(followed, key) is not signature or key in self._cache.slots:
                return None
            if self._cycles.shape_of(signature, key) != shape:
                return None
        return self._cycles.pre_filter(signature, key)

    def _cycle_of(self, signature: Signature, key: PodKey) -> CycleState:
        return self._cycles.cycle_of(self._current(signature, key), key)

    def _as_now(self, request: GangRequest) -> GangRequest:
        if not any(signature.lacks_labels for signature, _ in request.members):
            return request
        members = [(self._current(signature, key), key) for signature, key in request.members]
        return replace(request, members=members)
