"""What a copy holds, and how it is compared with and written over the one that a cell has.

A cell fills in defaults and its admission changes fields, so a stored copy seldom equals what was sent.
Each therefore carries a hash of what was sent, and is written again when that hash is no longer wanted.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf.message import Message

from meganode.cells import names
from meganode.cells.propagation.needs import Needs, needs_of, template_of
from meganode.cells.propagation.shares import copy_metadata, ownership_labels
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import Kind

MESSAGE_TYPES: dict[Kind, Any] = {
    kinds.DEPLOYMENTS: pb.Deployment,
    kinds.JOBS: pb.Job,
    kinds.CONFIG_MAPS: pb.ConfigMap,
    kinds.SECRETS: pb.Secret,
    kinds.SERVICES: pb.Service,
    kinds.SERVICE_ACCOUNTS: pb.ServiceAccount,
}
# The rest of a Job's spec cannot change, and holds a selector that the cell made.
_JOB_FIELDS = (
    "parallelism",
    "completions",
    "suspend",
    "activeDeadlineSeconds",
    "backoffLimit",
    "ttlSecondsAfterFinished",
    "podReplacementPolicy",
)
# kube-apiserver names a client's entries in managedFields after its user agent.
_OUR_MANAGER = "meganode"


class Copy(NamedTuple):
    """An object as we want it in a cell."""

    kind: Kind
    message: Any
    hash: str
    needs: Needs | None

    @property
    def reference(self) -> tuple[Kind, str]:
        return self.kind, self.message.metadata.name


def stamped(kind: Kind, wanted: Any, identity: str, source_uid: str, workload: str = "") -> Copy:
    message = _clone(wanted)
    if "status" in message.DESCRIPTOR.fields_by_name:
        message.ClearField("status")
    metadata = message.metadata
    metadata.labels.update(ownership_labels(identity, source_uid))
    if workload:
        metadata.annotations[names.WORKLOAD] = workload
    metadata.annotations[names.KEYS] = (
        f"{','.join(sorted(metadata.labels))};{','.join(sorted(metadata.annotations))}"
    )
    metadata.annotations[names.HASH] = digest = _digest(message)
    template = template_of(kind, message)
    return Copy(kind, message, digest, None if template is None else needs_of(template))


def dependent_copy(kind: Kind, source: Any, identity: str) -> Copy:
    """Without what belongs to one cluster: addresses, allocated ports and tokens."""
    message = _clone(source)
    message.metadata.CopyFrom(copy_metadata(source.metadata))
    if kind is kinds.SERVICE_ACCOUNTS:
        message.ClearField("secrets")
    elif kind is kinds.SERVICES:
        spec = message.spec
        for field in ("clusterIPs", "ipFamilies", "healthCheckNodePort"):
            spec.ClearField(field)
        if spec.clusterIP != "None":
            spec.ClearField("clusterIP")
        chosen = _chosen_node_ports(source.metadata)
        for port in spec.ports:
            if (port.port, port.protocol) not in chosen:
                port.ClearField("nodePort")
    return stamped(kind, message, identity, source.metadata.uid)


def is_ours(found: Any, identity: str) -> bool:
    labels = found.metadata.labels
    return labels.get(names.PARENT) == identity and names.SOURCE_UID in labels


def is_terminating(found: Any) -> bool:
    return bool(found.metadata.HasField("deletionTimestamp"))


def source_uid_of(found: Any) -> str:
    return str(found.metadata.labels.get(names.SOURCE_UID, ""))


def written_over(existing: Any, copy: Copy) -> Any:
    """The update. What the cell added to the metadata stays, and so does what it allocated."""
    message, wanted = _clone(copy.message), copy.message.metadata
    if copy.kind is kinds.JOBS:
        message.spec.CopyFrom(existing.spec)
        for field in _JOB_FIELDS:
            if copy.message.spec.HasField(field):
                setattr(message.spec, field, getattr(copy.message.spec, field))
    elif copy.kind is kinds.SERVICE_ACCOUNTS:
        message.secrets.extend(existing.secrets)
    # kube-apiserver itself keeps the addresses and node ports of a Service that is sent without them.
    if "status" in message.DESCRIPTOR.fields_by_name:
        message.status.CopyFrom(existing.status)

    metadata = message.metadata
    metadata.CopyFrom(existing.metadata)
    labels, _, annotations = existing.metadata.annotations.get(names.KEYS, "").partition(";")
    for key in labels.split(","):
        metadata.labels.pop(key, None)
    for key in (*annotations.split(","), names.EARLIER_NEEDS):
        metadata.annotations.pop(key, None)
    metadata.labels.update(wanted.labels)
    metadata.annotations.update(wanted.annotations)
    return message


def without_hash(existing: Any) -> Any:
    """Whoever wants such a copy has to write it again."""
    message = _clone(existing)
    del message.metadata.annotations[names.HASH]
    return message


def fingerprint(existing: Any, copy: Copy) -> str:
    """Of the parts that the parent decides, to notice that someone in the cell has changed them."""
    return _digest(_decided(existing, copy))


def looks_unchanged(existing: Any, copy: Copy) -> bool:
    """For a copy with the right hash and no known fingerprint, as after a restart."""
    managers = {entry.manager for entry in existing.metadata.managedFields if entry.subresource != "status"}
    # If nobody else has written it, a value that differs is the work of admission.
    return _covers(_decided(existing, copy), _decided(copy.message, copy), managers != {_OUR_MANAGER})


def _decided(found: Any, copy: Copy) -> Any:
    def shared(have: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
        return {key: have[key] for key in wanted if key in have}

    message, wanted = _clone(found), copy.message.metadata
    if copy.kind is kinds.JOBS:
        given = [field for field in _JOB_FIELDS if copy.message.spec.HasField(field)]
        message = pb.Job(spec={field: getattr(found.spec, field) for field in given})
    for field in ("metadata", "status", "secrets"):
        if field in message.DESCRIPTOR.fields_by_name:
            message.ClearField(field)
    message.metadata.labels.update(shared(found.metadata.labels, wanted.labels))
    message.metadata.annotations.update(shared(found.metadata.annotations, wanted.annotations))
    return message


def _covers(have: Any, wanted: Any, by_value: bool) -> bool:
    """Whether `have` holds all of `wanted`, and maybe more. Go writes an unset string as an empty one."""
    if isinstance(wanted, Message):
        return all(_covers(getattr(have, field.name), part, by_value) for field, part in wanted.ListFields())
    if isinstance(wanted, Mapping):
        return all(key in have and _covers(have[key], wanted[key], by_value) for key in wanted)
    if isinstance(wanted, str | bytes | int | float):
        return not by_value or wanted in ("", have)
    remaining = iter(have)
    return all(any(_covers(each, part, by_value) for each in remaining) for part in wanted)


def _chosen_node_ports(metadata: pb.ObjectMeta) -> set[tuple[int, str]]:
    """The ports whose nodePort a client set. One that kube-apiserver allocated has no manager."""
    chosen = set()
    for entry in metadata.managedFields:
        ports = json.loads(entry.fieldsV1.Raw or "{}").get("f:spec", {}).get("f:ports", {})
        for key, fields in ports.items():
            if key.startswith("k:") and "f:nodePort" in fields:
                port = json.loads(key[2:])
                chosen.add((port.get("port"), port.get("protocol", "TCP")))
    return chosen


def _clone(message: Any) -> Any:
    clone = type(message)()
    clone.CopyFrom(message)
    return clone


def _digest(message: Message) -> str:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()[:32]
