"""Applies pod events. The cache takes the ordinary ones by itself, and calls here for the rest."""

from collections.abc import Container, Sequence
from dataclasses import replace

from meganode.scheduler.cache.labels import EVERY_NAMESPACE
from meganode.scheduler.cache.signature import Signature, Signatures
from meganode.scheduler.framework.registry import Plugins
from meganode.scheduler.framework.results import PodKey
from meganode.scheduler.framework.state import Nomination, State


class PodEventHandlers:
    def __init__(self, state: State, plugins: Plugins, kept_keys: Sequence[str]) -> None:
        reads = [path for plugin in plugins.all for path in plugin.reads]
        reads += [f"metadata.annotations[{key}].{part}" for key in kept_keys for part in ("key", "value")]
        left_out = [path for plugin in plugins.all for path in plugin.left_out]
        state.labels.read(EVERY_NAMESPACE, kept_keys)
        self.signatures = Signatures(reads, left_out, plugins, state.labels)
        self.followed: dict[PodKey, Signature] = {}
        """The pods, in any state, whose signatures have followers."""
        self._state = state
        self.scheduler_names: Container[str] | None = None
        self.watched = state.watched

    def take(
        self, keys: Sequence[PodKey], values: Sequence[bytes | None]
    ) -> tuple[list[Signature | None], list[bool]]:
        state = self._state
        state.tidy()
        taken = state.cache.update_pods(keys, values, self)
        self.follow_new_selectors()
        state.nodes.node_index.flush()  # Or the first decision after a long list would pay for it all.
        if any(one and one.followers for one in set(taken[0])) or not self.followed.keys().isdisjoint(keys):
            for key, signature, value in zip(keys, taken[0], values, strict=True):
                self.follow(key, signature, value)
        return taken

    def follow_new_selectors(self) -> None:
        """Gives pods new signatures, if they have labels that were unread until now."""
        state, cache, signatures = self._state, self._state.cache, self.signatures
        if not state.labels.outdated:
            return
        for signature in signatures.take_outdated():
            for slot in cache.slots_of(signature):
                if (current := signatures.current(signature, cache.keys[slot])) is not signature:
                    state.activate(current)
                    cache.set_info(slot, current)
        for key, nomination in list(state.nominations.items()):
            state.nominate(key, replace(nomination, signature=signatures.current(nomination.signature, key)))

    def follow(self, key: PodKey, signature: Signature | None, value: bytes | None) -> None:
        """Shows a pod to the plugins that follow it. It has no signature once it has finished or is gone."""
        followers = signature.followers if signature else ()
        old = self.followed.pop(key, None)
        for plugin in old.followers if old and old is not signature else ():
            if plugin not in followers:
                plugin.pod_removed(key)
        if signature and followers:
            self.followed[key] = signature
            for plugin in followers:
                plugin.pod_updated(key, signature, value)

    def remove(self, key: PodKey) -> None:
        self.pod_gone(key)
        self.signatures.unread_labels.pop(key, None)
        if key in self.followed:
            self.follow(key, None, None)

    def pod_gone(self, key: PodKey) -> None:
        state = self._state
        if key in state.cache.slots:
            row = state.cache.row_of(state.cache.slots[key])
            if state.nominees:
                state.wake_nominees(row)
            state.release(key)
            if state.gangs.chosen:
                state.gangs.forget(key)
            state.freed(row)
        if key in self.watched:
            self._settle(key)

    def pod_unbound(self, key: PodKey, signature: Signature, nominated_node: str) -> None:
        state = self._state
        slot = state.cache.slots.get(key)
        if slot is not None and state.cache.is_bound(slot):
            self.pod_gone(key)  # Its successor has the same name.
            slot = None
        held = state.nominations.get(key)
        is_foreign = self.scheduler_names is not None and signature.scheduler_name not in self.scheduler_names
        # Only a pod that is in the queue keeps capacity on its nominated node. From 1.37 a gated one does.
        if signature.terminating or (signature.gated and state.version < 37) or is_foreign:
            state.nominate(key, None)
        elif held is not None and held.victims:
            state.nominate(key, replace(held, signature=signature))
        elif slot is None and (nominated_node or held):  # Adopted from the status, so it follows the status.
            state.nominate(key, Nomination(signature, nominated_node) if nominated_node else None)

    def pod_changed(self, key: PodKey, signature: Signature, node: str) -> None:
        cache = self._state.cache
        slot = cache.slots[key]
        self._state.freed(cache.row_of(slot))  # Even new labels may end a conflict with another pod.
        cache.remove(slot)

    def pod_bound(self, key: PodKey, signature: Signature) -> None:
        self._state.activate(signature)
        if key in self.watched:
            self._settle(key)

    def _settle(self, key: PodKey) -> None:
        self._state.nominate(key, None)
        for plugin in self._state.reservers.pop(key, ()):
            plugin.post_bind(key)
        del self.watched[key]
