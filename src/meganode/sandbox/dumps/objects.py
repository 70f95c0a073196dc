"""An object of a dump, and the kinds that are written straight to the store."""

import hashlib
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from meganode.errors import MeganodeError
from meganode.kube.codec.convert import FieldError, to_protobuf
from meganode.kube.codec.unknown_fields import UnknownField
from meganode.kube.files.manifests import Manifest
from meganode.kube.types import kinds
from meganode.kube.types.kinds import Kind, object_key
from meganode.kube.types.schema import VERSIONS

Json = dict[str, Any]

# kube-apiserver would give these a new UID, age and generation, drop their statuses, and put them through
# admission a second time. Controllers read all of that, so they are restored as a backup of etcd would be.
STORED_KINDS = {
    f"{kind.name}.{kind.group}".rstrip("."): kind
    for kind in (
        *(kinds.NODES, kinds.PODS, kinds.CONFIG_MAPS, kinds.REPLICATION_CONTROLLERS, kinds.REPLICA_SETS),
        *(kinds.STATEFUL_SETS, kinds.DAEMON_SETS, kinds.JOBS, kinds.POD_DISRUPTION_BUDGETS),
        *(kinds.PERSISTENT_VOLUMES, kinds.PERSISTENT_VOLUME_CLAIMS, kinds.VOLUME_ATTACHMENTS),
        kinds.RESOURCE_CLAIMS,
        Kind("apps/v1", "Deployment", "deployments", True),
        Kind("batch/v1", "CronJob", "cronjobs", True),
        Kind("v1", "ResourceQuota", "resourcequotas", True),
        Kind("v1", "Secret", "secrets", True),
        Kind("v1", "ServiceAccount", "serviceaccounts", True),
    )
}
DEPLOYMENT, REPLICA_SET = "Deployment.apps", "ReplicaSet.apps"
STATEFUL_SET, DAEMON_SET, REVISION = "StatefulSet.apps", "DaemonSet.apps", "ControllerRevision.apps"
JOB, CRON_JOB = "Job.batch", "CronJob.batch"
DEFINITION = "CustomResourceDefinition.apiextensions.k8s.io"
PRIORITY_CLASS, RUNTIME_CLASS = "PriorityClass.scheduling.k8s.io", "RuntimeClass.node.k8s.io"

# etcd's limit for a request, which a real cluster's objects are within.
_OBJECT_BYTES_MAX = 3 << 19
# Names become parts of URLs and of the store's keys.
_PATH_SEGMENT = re.compile(r"(?!\.\.?\Z)[^/%\x00-\x1f\x7f]+")


class _Owner(msgspec.Struct):
    kind: str
    name: str
    uid: str


class _Metadata(msgspec.Struct, rename="camel"):
    """The fields that are read before kube-apiserver or the codec has checked them."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    creation_timestamp: str | None = None
    labels: dict[str, str | None] | None = None
    annotations: dict[str, str | None] | None = None
    owner_references: list[_Owner] | None = None


@dataclass(slots=True, eq=False)
class Item:
    origin: str
    body: Json
    # As kubectl takes it: `Pod`, or `Deployment.apps`.
    kind: str

    @classmethod
    def of(cls, origin: str, body: Json) -> "Item":
        group = body["apiVersion"].rpartition("/")[0]
        return cls(origin, body, f"{body['kind']}.{group}" if group else body["kind"])

    @classmethod
    def checked(cls, manifest: Manifest) -> "Item":
        """Has a body of its own, since YAML's aliases make objects share their parts."""
        try:
            body = msgspec.json.decode(msgspec.json.encode(manifest.body))
            body["metadata"] = {name: each for name, each in at(body, "metadata").items() if each is not None}
            metadata = msgspec.convert(body["metadata"], _Metadata)
        except msgspec.ValidationError as error:
            raise manifest.error(f"metadata: {error}") from None
        except (UnicodeError, AttributeError):
            raise manifest.error("it is not a Kubernetes object in valid Unicode") from None
        item = cls.of(manifest.origin, body)
        stored = STORED_KINDS.get(item.kind)
        if stored and stored.namespaced != bool(metadata.namespace):
            raise item.error(f"it {'needs a' if stored.namespaced else 'cannot have a'} namespace")
        if metadata.uid and not all(map(_PATH_SEGMENT.fullmatch, (metadata.name, metadata.namespace or "-"))):
            raise item.error("its name or namespace is not valid")
        if stored and stored.api_version == manifest.api_version:
            item.encoded(VERSIONS[-1], [])  # A fault is better found before anything is written.
        return item

    def copy(self) -> "Item":
        return Item(self.origin, msgspec.json.decode(msgspec.json.encode(self.body)), self.kind)

    @property
    def metadata(self) -> Json:
        metadata: Json = self.body["metadata"]
        return metadata

    @property
    def name(self) -> str:
        return str(self.metadata.get("name", ""))

    @property
    def namespace(self) -> str:
        return str(self.metadata.get("namespace", ""))

    @property
    def uid(self) -> str:
        return str(self.metadata.get("uid", ""))

    @property
    def key(self) -> str:
        return object_key(self.namespace, self.name)

    @property
    def labels(self) -> Json:
        return at(self.body, "metadata", "labels")

    @property
    def annotations(self) -> Json:
        return at(self.body, "metadata", "annotations")

    @property
    def owners(self) -> list[Json]:
        return each(self.metadata, "ownerReferences")

    @property
    def controller(self) -> Json:
        return next((owner for owner in self.owners if owner.get("controller")), {})

    @property
    def spec(self) -> Json:
        return at(self.body, "spec")

    @property
    def status(self) -> Json:
        return at(self.body, "status")

    @property
    def created(self) -> str:
        return str(self.metadata.get("creationTimestamp", ""))

    @property
    def has_finished(self) -> bool:
        """Of a pod."""
        return self.status.get("phase") in ("Succeeded", "Failed")

    def reference(self) -> Json:
        """What its dependents have as their controller."""
        identity = {"apiVersion": self.body["apiVersion"], "kind": self.body["kind"], "name": self.name}
        return {**identity, "uid": self.uid, "controller": True, "blockOwnerDeletion": True}

    def error(self, problem: object) -> MeganodeError:
        return MeganodeError(f"{self.origin}: {self.body['kind']} {ascii(self.key)[1:-1]}: {problem}")

    def encoded(self, version: str, unknown: list[UnknownField]) -> bytes:
        """As protobuf. An error quotes no value, since any object may hold a secret."""
        try:
            value = to_protobuf(self.body["apiVersion"], self.body["kind"], self.body, version, unknown)
        except FieldError as error:
            raise self.error(str(error).partition(", found ")[0]) from None
        if len(value) > _OBJECT_BYTES_MAX:
            raise self.error(f"it is larger than the limit of {_OBJECT_BYTES_MAX:,} bytes")
        return value


@contextmanager
def well_formed(item: Item) -> Iterator[None]:
    """Names the object if the block trips over a field that the codec does not check."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise item.error("it lacks a field that its kind needs, or has one of the wrong type") from None


def at(value: Json, *path: str) -> Json:
    """The mapping at this path, or an empty one that is no part of the value."""
    for name in path:
        value = value.get(name) or {}
    return value


def each(value: Json, name: str) -> list[Any]:
    return value.get(name) or []


def made(value: Json, *path: str) -> Json:
    """The mapping at this path, which is added if it is missing."""
    for name in path:
        if not value.get(name):
            value[name] = {}
        value = value[name]
    return value


def derived_uid(*parts: object) -> str:
    """The same on every run, so that a load that was interrupted can go on."""
    return str(uuid.UUID(bytes=hashlib.blake2b(repr(parts).encode(), digest_size=16).digest(), version=4))


def new_item(api_version: str, kind: str, namespace: str, name: str, beside: Item, **fields: Any) -> Item:
    """An object that the dump lacks. It is as old as the one that showed it to be missing."""
    metadata = {"name": name, "uid": derived_uid(kind, namespace, name), "creationTimestamp": beside.created}
    metadata = {field: value for field, value in {**metadata, "namespace": namespace}.items() if value}
    return Item.of(beside.origin, {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields})
