"""What a Job asks for, and which of its fields a gang cannot honour."""

from meganode.cells.propagation.needs import unsupported_in
from meganode.kube.registry import amounts
from meganode.kube.types import objects_pb2 as pb

GANG_PODS_MAX = 100_000
_BACKOFF_LIMIT = 6
_GRACE_PERIOD_S = 30
_STOCK_CONTROLLER = "kubernetes.io/job-controller"

_TOGETHER = "a gang's pods succeed, fail and restart together"
_RESERVED = "a gang's pods take room that was reserved for them"
_JOB_FIELDS = ("podFailurePolicy", "successPolicy", "backoffLimitPerIndex", "maxFailedIndexes")
_POD_FIELDS = ("schedulingGroup", "workloadRef")
# Each would make the pods a gang of the cell's own, which sees only its share of them.
_GROUP_KEYS = (
    "scheduling.x-k8s.io/pod-group",
    "scheduling.k8s.io/group-name",
    "kueue.x-k8s.io/podset-required-topology",
)


def is_ours(job: pb.Job) -> bool:
    return job.spec.managedBy in ("", _STOCK_CONTROLLER) and not job.metadata.HasField("deletionTimestamp")


def is_gang(job: pb.Job) -> bool:
    return job.spec.completionMode == "Indexed" and 0 < job.spec.completions <= _parallelism(job)


def pods_at_once(job: pb.Job) -> int:
    parallelism = _parallelism(job)
    return max(1, min(parallelism, job.spec.completions) if job.spec.HasField("completions") else parallelism)


def requests(job: pb.Job) -> amounts.Amounts:
    """Of one pod. A limit stands for a request that is missing."""
    pod = job.spec.template.spec
    return amounts.of_pod(pod, "limits") | amounts.of_pod(pod, "requests")


def backoff_limit(job: pb.Job) -> int:
    return job.spec.backoffLimit if job.spec.HasField("backoffLimit") else _BACKOFF_LIMIT


def grace_period_s(job: pb.Job) -> int:
    pod = job.spec.template.spec
    is_set = pod.HasField("terminationGracePeriodSeconds")
    return pod.terminationGracePeriodSeconds if is_set else _GRACE_PERIOD_S


def deadline(job: pb.Job) -> float | None:
    """When activeDeadlineSeconds runs out. The time does not run while the Job is suspended."""
    if job.spec.suspend or not (
        job.spec.HasField("activeDeadlineSeconds") and job.status.HasField("startTime")
    ):
        return None
    return job.status.startTime.seconds + job.spec.activeDeadlineSeconds


def unsupported(job: pb.Job) -> str:
    """Names each field that cannot be honoured, and why. It is empty if there is none."""
    if (problem := unsupported_in(job.spec.template.spec)) or not is_gang(job):
        return problem
    spec, template = job.spec, job.spec.template
    present = {field.name for field, _ in spec.ListFields()}
    found = [f"spec.{name} ({_TOGETHER})" for name in _JOB_FIELDS if name in present]
    if spec.completions > GANG_PODS_MAX:
        found.append(f"spec.completions (a gang has at most {GANG_PODS_MAX:,} pods)")
    placing = ["spec.scheduling"] if "scheduling" in present else []
    placing += [
        f"spec.template.spec.{field.name}"
        for field, value in template.spec.ListFields()
        if field.name in _POD_FIELDS or (field.name in ("nodeName", "schedulingGates") and value)
    ]
    placing += [
        f"{key} in spec.template.metadata"
        for key in _GROUP_KEYS
        if key in template.metadata.labels or key in template.metadata.annotations
    ]
    found += [f"{name} ({_RESERVED})" for name in placing]
    return f"a gang across cells cannot honour {'; '.join(found)}" if found else ""


def _parallelism(job: pb.Job) -> int:
    return job.spec.parallelism if job.spec.HasField("parallelism") else 1
