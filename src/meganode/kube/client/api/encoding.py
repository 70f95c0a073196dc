"""Objects, lists and watch events as kube-apiserver sends them: protobuf, or JSON for custom resources.

Whatever cannot be read raises ValueError.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from meganode.kube.client.api import codec
from meganode.kube.client.cluster import Changes
from meganode.kube.codec.envelope import MAGIC, envelope_head, unwrap, wrap
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind, object_key
from meganode.wire import protowire

JSON = b"application/json"
_EVENT_BYTES_MAX = 64 << 20


class Listed(NamedTuple):
    values: list[bytes]
    version: int
    continuation: str


class Events(NamedTuple):
    changes: Changes
    # Of the last event, which may be a bookmark.
    version: int
    # The Status that ends the watch.
    failure: bytes | None


class _Protobuf:
    media_type = b"application/vnd.kubernetes.protobuf"

    def encode(self, kind: Kind, values: Sequence[bytes], versions: Sequence[int] | None) -> Sequence[bytes]:
        """Requests' bodies. A version of 0 is left blank."""
        return codec.wrap_each(envelope_head(kind.api_version, kind.name), values, versions)

    def decode(self, body: bytes) -> bytes:
        return unwrap(body)

    def identify(self, value: bytes) -> tuple[str, int]:
        """The key and version."""
        return codec.identify(value)

    def decode_list(self, body: bytes) -> Listed:
        raw = unwrap(body)
        return Listed(
            protowire.repeated(raw, 2), int(protowire.field(raw, 1, 2)), protowire.field(raw, 1, 3).decode()
        )

    def take_events(self, received: bytearray) -> Events:
        """Removes the complete events."""
        changes = Changes([], [], [])
        used, version, failure = codec.take_events(received, changes)
        _consume(received, used)
        return Events(changes, version, failure)

    def delete_options(
        self, uid: str, grace_s: int | None, policy: str | None = None, version: int | None = None
    ) -> bytes:
        preconditions = pb.Preconditions(uid=uid) if uid else None
        if version:
            preconditions = pb.Preconditions(uid=uid or None, resourceVersion=str(version))
        options = pb.DeleteOptions(
            gracePeriodSeconds=grace_s, preconditions=preconditions, propagationPolicy=policy
        )
        return wrap("v1", "DeleteOptions", options.SerializeToString())


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str
    name: str = ""
    namespace: str = ""
    continuation: str = msgspec.field(default="", name="continue")


class _Object(msgspec.Struct):
    metadata: _Metadata


class _List(_Object):
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Json:
    media_type = JSON

    def encode(self, kind: Kind, values: Sequence[bytes], versions: Sequence[int] | None) -> Sequence[bytes]:
        bodies = [msgspec.json.decode(value, type=dict[str, Any]) for value in values]
        for at, body in enumerate(bodies):
            body.setdefault("metadata", {})["resourceVersion"] = str((versions and versions[at]) or "")
        return list(map(msgspec.json.encode, bodies))

    def decode(self, body: bytes) -> bytes:
        return body

    def identify(self, value: bytes) -> tuple[str, int]:
        metadata = msgspec.json.decode(value, type=_Object).metadata
        return object_key(metadata.namespace, metadata.name), int(metadata.resource_version)

    def decode_list(self, body: bytes) -> Listed:
        listed = msgspec.json.decode(body, type=_List)
        metadata = listed.metadata
        return Listed(
            list(map(bytes, listed.items or [])), int(metadata.resource_version), metadata.continuation
        )

    def take_events(self, received: bytearray) -> Events:
        end = received.rfind(b"\n") + 1
        lines = bytes(received[:end]).splitlines()
        _consume(received, end)
        changes, version = Changes([], [], []), 0
        for line in lines:
            event = msgspec.json.decode(line, type=_Event)
            value = bytes(event.object)
            if event.type == "ERROR":
                return Events(changes, version, value)
            key, version = self.identify(value)
            if event.type != "BOOKMARK":
                changes.keys.append(key)
                changes.versions.append(version)
                changes.values.append(None if event.type == "DELETED" else value)
        return Events(changes, version, None)

    def delete_options(
        self, uid: str, grace_s: int | None, policy: str | None = None, version: int | None = None
    ) -> bytes:
        preconditions = {"uid": uid or None}
        if version:
            preconditions["resourceVersion"] = str(version)
        options = {"gracePeriodSeconds": grace_s, "preconditions": preconditions}
        return msgspec.json.encode({**options, "propagationPolicy": policy} if policy else options)


def _consume(received: bytearray, count: int) -> None:
    del received[:count]
    if len(received) > _EVENT_BYTES_MAX:
        raise ValueError(f"a watch event exceeds {_EVENT_BYTES_MAX} bytes")


_PROTOBUF, _JSON = _Protobuf(), _Json()


def encoding_of(kind: Kind) -> _Protobuf | _Json:
    return _JSON if kind.custom else _PROTOBUF


class Status(msgspec.Struct):
    code: int = 0
    message: str = ""


def decode_status(body: bytes) -> Status:
    """What the server said of a failure, in either encoding; nothing if it was something else."""
    try:
        if body.startswith(MAGIC):
            status = pb.Status.FromString(unwrap(body))
            return Status(status.code, status.message)
        return msgspec.json.decode(body, type=Status)
    except (ValueError, DecodeError):
        return Status()
