"""One cluster's objects in memory, under kube-apiserver's rules. Every call takes effect at once.

Tests and the stand-in controllers call it directly. The product reaches it through a `Connection`.
"""

import itertools
import json
import time
import uuid
import zlib
from collections import defaultdict
from typing import NamedTuple

from meganode.kube.client.cluster import ClusterError, Outcome, Stored
from meganode.kube.codec.convert import from_json
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.registry import generic
from meganode.kube.registry.pod import BindingRules
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from tests.support.cells import strategies

KINDS = {(k.api_version, k.name): k for k in vars(kinds).values() if isinstance(k, kinds.Kind)}
DEPLOYMENTS = kinds.DEPLOYMENTS
USER = "user"


class Write(NamedTuple):
    """One change. `old` and `new` are decoded, None if there is no such object, and must not be changed."""

    actor: str
    kind: kinds.Kind
    key: str
    old: object
    new: object


def kind_of(document):
    api_version, name = document["apiVersion"], document["kind"]
    return KINDS.get((api_version, name)) or kinds.Kind(
        api_version, name, f"{name.lower()}s", "namespace" in document["metadata"], not hasattr(pb, name)
    )


def decode(kind, value):
    """A message, or a dict for a custom resource."""
    return json.loads(value) if kind.custom else getattr(pb, kind.name).FromString(value)


def encode(obj):
    if isinstance(obj, dict):
        return json.dumps(obj, sort_keys=True).encode()
    return obj.SerializeToString(deterministic=True)


def labels_of(kind, value):
    return json.loads(value)["metadata"].get("labels", {}) if kind.custom else metadata_of(value).labels


class ApiServer:
    def __init__(self, name, clock):
        self.name, self.clock = name, clock
        self.version = 1
        self.objects = defaultdict(dict)  # kind -> key -> Stored
        self.observers = []  # Each is called with every Write.
        self.admission = []  # Each is called with a Write before it is stored, and may return a refusal.
        self._decoded = defaultdict(dict)
        self._serials = itertools.count(1)

    # For tests

    def all(self, kind):
        """The decoded objects by key. They are shared, so change them only through `edit`."""
        return self._decoded[kind]

    def get(self, kind, key):
        return self._decoded[kind].get(key)

    def apply(self, *documents, actor=USER):
        """Creates each JSON object. If it exists, replaces its content and adds to its metadata."""
        for document in documents:
            kind, metadata = kind_of(document), document["metadata"]
            key = kinds.object_key(metadata.get("namespace", ""), metadata["name"])
            new = (
                decode(kind, encode(document)) if kind.custom else from_json(getattr(pb, kind.name), document)
            )
            if (old := self.get(kind, key)) is None:
                self.create(kind, key, encode(new), actor)
                continue
            if kind.custom:
                new["metadata"] = old["metadata"] | new["metadata"]
            else:
                applied = pb.ObjectMeta.FromString(encode(new.metadata))
                new.metadata.CopyFrom(old.metadata)
                new.metadata.labels.update(applied.labels)
                new.metadata.annotations.update(applied.annotations)
            self.update(kind, key, self.objects[kind][key].version, encode(new), actor)

    def edit(self, kind, key, change, *, status=False, actor=USER):
        """Calls `change` with a copy of the object, and stores it."""
        stored = self.read(kind, key)
        change(obj := decode(kind, stored.value))
        return self.update(kind, key, stored.version, encode(obj), actor, status=status)

    # The verbs, which raise ClusterError

    def read(self, kind, key):
        if key not in self.objects[kind]:
            raise ClusterError(Outcome.NOT_FOUND, f'{kind.resource} "{key}" not found')
        return self.objects[kind][key]

    def create(self, kind, key, value, actor=USER):
        if kind.namespaced:
            name = kinds.split_key(key)[0]
            if (namespace := self.get(kinds.NAMESPACES, name)) is None:
                raise ClusterError(Outcome.NOT_FOUND, f'namespaces "{name}" not found')
            if namespace.metadata.HasField("deletionTimestamp"):
                raise ClusterError(Outcome.REFUSED, f"namespace {name} is being terminated")
        if key in self.objects[kind]:
            raise ClusterError(Outcome.CONFLICT, f'{kind.resource} "{key}" already exists')
        serial = next(self._serials)
        uid = str(uuid.UUID(int=(serial << 96) + zlib.crc32(self.name.encode())))
        new = decode(kind, value)
        if kind.custom:
            new.pop("status", None)
            new["metadata"] |= {"uid": uid, "creationTimestamp": self._now_text(), "generation": 1}
        else:
            if kinds.object_key(new.metadata.namespace, new.metadata.name) != key:
                raise ClusterError(Outcome.REFUSED, f"the object's name is not {key}")
            new.metadata.uid, new.metadata.creationTimestamp.seconds = uid, int(self.clock.time())
            strategies.prepare_for_create(new, serial)
        return self._store(actor, kind, key, new)

    def update(self, kind, key, version, value, actor=USER, *, status=False):
        stored, old, new = self.read(kind, key), self.get(kind, key), decode(kind, value)
        if version != stored.version or _uid(new) not in ("", _uid(old)):
            raise ClusterError(Outcome.CONFLICT, f'{kind.resource} "{key}" has been modified')
        prepare = strategies.updated_custom if kind.custom else strategies.updated
        new = prepare(old, new, status)
        if new == old:
            return version
        return self._store(actor, kind, key, None if strategies.is_finalized(new) else new)

    def bind(self, key, version, node, actor=USER):
        stored = self.read(kinds.PODS, key)
        [value] = BindingRules().bound([stored.value], [node], int(self.clock.time()))
        if value is None or version != stored.version:
            raise ClusterError(Outcome.CONFLICT, f"pod {key} cannot be bound")
        return self._store(actor, kinds.PODS, key, pb.Pod.FromString(value))

    def delete(self, kind, key, uid="", grace_s=None, actor=USER, version=0):
        stored, old = self.read(kind, key), self.get(kind, key)
        if version not in (0, stored.version):
            raise ClusterError(Outcome.CONFLICT, f'{kind.resource} "{key}" has been modified')
        if uid not in ("", _uid(old)):
            raise ClusterError(Outcome.CONFLICT, f'{kind.resource} "{key}" has another UID')
        new = decode(kind, stored.value)
        if kind.custom:
            new["metadata"].setdefault("deletionTimestamp", self._now_text())
            new = new if new["metadata"].get("finalizers") else None
        elif kind == kinds.NAMESPACES:
            if not new.metadata.HasField("deletionTimestamp"):
                new.metadata.deletionTimestamp.seconds = int(self.clock.time())
            new.status.phase = "Terminating"
        else:
            rest = generic.deleted(kind, stored.value, grace_s, int(self.clock.time()))
            new = rest and decode(kind, rest)
        return stored.version if new == old else self._store(actor, kind, key, new)

    def _store(self, actor, kind, key, new):
        write = Write(actor, kind, key, self.get(kind, key), new)
        for admit in self.admission:
            if refusal := admit(write):
                raise ClusterError(Outcome.REFUSED, refusal)
        self.version += 1
        if new is None:
            del self.objects[kind][key], self._decoded[kind][key]
        else:
            self.objects[kind][key], self._decoded[kind][key] = Stored(self.version, encode(new)), new
        version = self.version
        for observe in list(self.observers):
            observe(write)
        return version

    def _now_text(self):
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.clock.time()))


def _uid(obj):
    return obj["metadata"].get("uid", "") if isinstance(obj, dict) else obj.metadata.uid
