"""The user's own manifests: applying them, and telling when everything that they ask for runs."""

import json
import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from meganode.errors import MeganodeError
from meganode.kube.files.manifests import Manifest

# Returns the body of kube-apiserver's answer at a path, or None.
Get = Callable[[str], bytes | None]

# On a Job that came from a dump, and that nothing should wait for.
FAILED_BEFORE_DUMP = "meganode/failed-before-dump"

# What others need goes first, whatever the order of the files.
_PREREQUISITES = (
    "Namespace",
    "CustomResourceDefinition",
    "PriorityClass",
    "RuntimeClass",
    "ServiceAccount",
    "Stage",
)
# Errors that go away once a new definition or namespace has taken effect.
_TOO_EARLY = ("no matches for kind", "error looking up service account")
# kubectl would parse the server's schema anew for each object that exists. Its own types give the same patch.
_CLIENT_SIDE = ("--openapi-patch=false",)
_SERVER_SIDE = ("--server-side", "--force-conflicts")
_APPLY_ATTEMPTS = 5
_APPLY_PAUSE_S = 1
# kube-apiserver allows 256 KiB, and kubectl adds the annotation's key and a namespace.
_ANNOTATION_BYTES_MAX = (256 << 10) - 256
_SECRET_CAUSES = re.compile(
    r"illegal base64 data|cannot unmarshal (?:number|bool|object|array|string)|unknown field|exceeded quota"
    r'|namespaces "[a-z0-9-]{1,63}" not found|field is immutable'
    r"|\b(?:metadata\.[a-zA-Z]+|type|data)(?:\[[\w./-]{1,253}\])?: (?:Invalid value|Required value|Too long)"
)
_CONTROLLERS = {
    "Deployment": "/apis/apps/v1/deployments",
    "ReplicaSet": "/apis/apps/v1/replicasets",
    "ReplicationController": "/api/v1/replicationcontrollers",
    "StatefulSet": "/apis/apps/v1/statefulsets",
    "DaemonSet": "/apis/apps/v1/daemonsets",
    "Job": "/apis/batch/v1/jobs",
}


def refuse_daemon_sets(manifests: Sequence[Manifest]) -> None:
    for manifest in manifests:
        if manifest.kind == "DaemonSet":
            raise manifest.error("at this size the controllers see too few nodes to run a DaemonSet")


def apply(kubectl: Sequence[str], manifests: Sequence[Manifest]) -> None:
    prerequisites = [manifest for manifest in manifests if manifest.kind in _PREREQUISITES]
    prerequisites.sort(key=lambda manifest: _PREREQUISITES.index(manifest.kind))
    others = [manifest for manifest in manifests if manifest.kind not in _PREREQUISITES]
    named = [manifest for manifest in others if not _has_generated_name(manifest)]
    # Secrets go by themselves, so that only their errors need be kept from the user.
    secrets = [manifest for manifest in named if manifest.kind == "Secret"]
    for stage in (prerequisites, secrets, [manifest for manifest in named if manifest.kind != "Secret"]):
        # Server-side apply refuses some objects that plain apply takes, such as one with a repeated env name.
        for is_large, run in groupby(stage, _overflows_annotation):
            flags = _SERVER_SIDE if is_large else _CLIENT_SIDE
            _send([*kubectl, "apply", *flags], list(run), _APPLY_ATTEMPTS)
    for _, run in groupby(filter(_has_generated_name, others), lambda manifest: manifest.kind == "Secret"):
        _send([*kubectl, "create"], list(run), attempts=1)


def _overflows_annotation(manifest: Manifest) -> bool:
    """Whether the copy that plain apply keeps in an annotation would not fit, as with a large definition."""
    metadata = manifest.body.get("metadata")
    annotations = metadata.get("annotations") if isinstance(metadata, dict) else None
    text = json.dumps([manifest.body, annotations], separators=(",", ":"), ensure_ascii=False)
    # Go writes each of these as six bytes.
    escapes = 5 * sum(map(text.count, "<>&\u2028\u2029"))
    return len(text.encode(errors="replace")) + escapes > _ANNOTATION_BYTES_MAX


def _has_generated_name(manifest: Manifest) -> bool:
    metadata = manifest.body.get("metadata")
    return isinstance(metadata, dict) and "generateName" in metadata and "name" not in metadata


def _send(command: Sequence[str], manifests: Sequence[Manifest], attempts: int) -> None:
    if not manifests:
        return
    objects = "\n".join(json.dumps(manifest.body) for manifest in manifests)
    for attempts_left in reversed(range(attempts)):
        result = subprocess.run([*command, "-f", "-"], input=objects, capture_output=True, text=True)
        if result.returncode == 0:
            return
        if not attempts_left or not any(sign in result.stderr for sign in _TOO_EARLY):
            if manifests[0].kind == "Secret":
                raise _refusal_of_secret(manifests, result.stdout, result.stderr)
            errors = [line for line in result.stderr.splitlines() if not line.startswith("Warning:")]
            raise MeganodeError(f"kubectl refused a manifest: {' '.join(errors[:3])}")
        time.sleep(_APPLY_PAUSE_S)


def _refusal_of_secret(secrets: Sequence[Manifest], stdout: str, stderr: str) -> MeganodeError:
    """kubectl and kube-apiserver quote what they refuse, so only words that we know are passed on."""
    taken = Counter(re.findall(r"^secret/(\S+) ", stdout, re.MULTILINE))
    refused = []
    for secret in secrets:
        name = secret.title.removeprefix("Secret ").rpartition("/")[2]
        taken[name] -= 1
        if taken[name] < 0:
            refused.append(secret)
    causes = ", ".join(dict.fromkeys(_SECRET_CAUSES.findall(stderr))) or "its reason may quote the Secret"
    return (refused or secrets)[0].error(f"kubectl refused it: {causes}")


def find_unfinished(get: Get, kinds: Iterable[str] = tuple(_CONTROLLERS)) -> str | None:
    """Describes a controller that is still short of running pods, or a pod that is pending."""
    for kind in kinds:
        for controller in items(get, _CONTROLLERS[kind]):
            if not is_satisfied(kind, controller):
                return f"{kind} {_key(controller)} is short of running pods"
    return explain_pending(get)


def explain_pending(get: Get) -> str | None:
    return next(map(_pending, items(get, "/api/v1/pods?fieldSelector=status.phase%3DPending&limit=1")), None)


def is_satisfied(kind: str, controller: dict[str, Any]) -> bool:
    spec, status = controller["spec"], controller.get("status", {})
    if kind == "Job":
        # A Job's later pods start as its earlier ones end, so one running pod is all that can be asked.
        if spec.get("suspend") or spec.get("parallelism") == 0 or "completionTime" in status:
            return True
        if FAILED_BEFORE_DUMP in controller["metadata"].get("annotations", ()):
            return True
        return bool(status.get("ready") and status["ready"] >= status.get("active", 0))
    if status.get("observedGeneration", 0) < controller["metadata"]["generation"]:
        return False
    if kind == "DaemonSet":
        return bool(status["numberReady"] >= status["desiredNumberScheduled"])
    return bool(spec.get("paused") or status.get("readyReplicas", 0) >= spec["replicas"])


def items(get: Get, path: str) -> list[Any]:
    body = get(path)
    if body is None:
        raise ConnectionError(f"kube-apiserver did not answer at {path}")
    return list(json.loads(body)["items"])


def _pending(pod: dict[str, Any]) -> str:
    conditions = pod["status"].get("conditions", [])
    reasons = [c["message"] for c in conditions if c["type"] == "PodScheduled" and c.get("message")]
    statuses = (*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", []))
    waits = [status["state"].get("waiting", {}) for status in statuses]
    reasons += [wait["message"] for wait in waits if wait.get("message")][:1]
    return ": ".join([f"pod {_key(pod)} is pending", *reasons])


def _key(item: dict[str, Any]) -> str:
    return f"{item['metadata']['namespace']}/{item['metadata']['name']}"
