"""The decoded objects of one kind, for kinds whose number follows workloads and not nodes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from meganode.kube.client.cluster import Changes
from meganode.kube.controller.informer import Informer
from meganode.kube.types.kinds import split_key

M = TypeVar("M")


class Cache(Informer, Generic[M]):
    """Its objects are shared: copy one before changing it. Those that `keep` rejects count as absent."""

    def __init__(self, message_type: type[M], keep: Callable[[M], bool] = lambda _: True) -> None:
        super().__init__()
        self.objects: dict[str, M] = {}
        self.versions: dict[str, int] = {}
        self._type: Any = message_type
        self._keep = keep
        self._by_namespace: dict[str, dict[str, M]] = {}
        self._subscribers: list[Callable[[str], None]] = []

    def subscribe(self, on_change: Callable[[str], None]) -> None:
        """It is called with the key of each object that comes, changes or goes from now on."""
        self._subscribers.append(on_change)

    def in_namespace(self, namespace: str) -> Mapping[str, M]:
        """By name."""
        return self._by_namespace.get(namespace, {})

    def changed(self, changes: Changes) -> None:
        for key, version, value in zip(changes.keys, changes.versions, changes.values, strict=True):
            found = None if value is None else self._type.FromString(value)
            namespace, name = split_key(key)
            if found is not None and self._keep(found):
                if self.versions.get(key) == version and self.objects[key] == found:
                    continue
                self.objects[key], self.versions[key] = found, version
                self._by_namespace.setdefault(namespace, {})[name] = found
            elif key in self.objects:
                del self.objects[key], self.versions[key], self._by_namespace[namespace][name]
                if not self._by_namespace[namespace]:
                    del self._by_namespace[namespace]
            else:
                continue
            for on_change in self._subscribers:
                on_change(key)

    def known_keys(self) -> Iterable[str]:
        return self.objects
