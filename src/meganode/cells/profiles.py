"""Reads and writes ClusterProfiles, the record of each cell in its parent."""

import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from meganode.cells import names
from meganode.kube.types.kinds import CLUSTER_PROFILES

HEALTHY = "ControlPlaneHealthy"
# SIG Multicluster's name for a cluster's identity. Its value is the UID of the namespace kube-system.
CLUSTER_ID = "cluster.clusterset.k8s.io"
_MANAGER = "meganode"
_MESSAGE_MAX = 1024


class State(enum.Enum):
    """A cell's health. The value is the reason of its profile's condition.

    From                      When                                 To
    any                       a probe succeeds                     READY
    CONNECTING or READY       a probe fails                        UNREACHABLE
    UNREACHABLE               probes fail for the grace period     LOST
    """

    CONNECTING = "Connecting"
    READY = "Ready"
    UNREACHABLE = "Unreachable"
    LOST = "Lost"


@dataclass(frozen=True)
class Profile:
    name: str
    uid: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    state: State
    problem: str
    version: str
    properties: Mapping[str, str]

    @classmethod
    def decode(cls, value: bytes) -> Self:
        body = json.loads(value)
        metadata, status = body["metadata"], body.get("status") or {}
        healthy = _healthy(status)
        return cls(
            name=metadata["name"],
            uid=metadata.get("uid", ""),
            labels=metadata.get("labels") or {},
            annotations=metadata.get("annotations") or {},
            state=next((state for state in State if state.value == healthy.get("reason")), State.CONNECTING),
            problem=healthy.get("message", ""),
            version=(status.get("version") or {}).get("kubernetes", ""),
            properties={each["name"]: each["value"] for each in status.get("properties") or []},
        )


def new_profile(name: str, labels: Mapping[str, str] | None = None) -> dict[str, Any]:
    return {
        "apiVersion": CLUSTER_PROFILES.api_version,
        "kind": CLUSTER_PROFILES.name,
        "metadata": {
            "name": name,
            "namespace": names.NAMESPACE,
            "labels": {"x-k8s.io/cluster-manager": _MANAGER, **(labels or {})},
        },
        "spec": {"displayName": name, "clusterManager": {"name": _MANAGER}},
    }


def with_health(
    value: bytes, state: State, problem: str, version: str, properties: Mapping[str, str], now: float
) -> bytes | None:
    """The profile with this status, or None if it has it. Others' conditions and properties stay."""
    body = json.loads(value)
    before = body.get("status") or {}
    earlier, is_healthy = _healthy(before), str(state is State.READY)
    moment = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    condition = {
        "type": HEALTHY,
        "status": is_healthy,
        "reason": state.value,
        "message": problem[:_MESSAGE_MAX],
        "lastTransitionTime": earlier["lastTransitionTime"]
        if earlier.get("status") == is_healthy
        else moment,
    }
    conditions = {each["type"]: each for each in before.get("conditions") or []} | {HEALTHY: condition}
    status = before | {"conditions": list(conditions.values())}
    if version:
        status["version"] = {"kubernetes": version}
    if properties:
        listed = {each["name"]: each for each in before.get("properties") or []}
        listed |= {name: {"name": name, "value": text} for name, text in properties.items()}
        status["properties"] = list(listed.values())
    return None if status == before else json.dumps(body | {"status": status}).encode()


def _healthy(status: Mapping[str, Any]) -> dict[str, Any]:
    return next((each for each in status.get("conditions") or [] if each["type"] == HEALTHY), {})
