"""The kinds of object that we read and write: where each is served, and where it is stored."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Kind:
    api_version: str
    name: str
    resource: str
    namespaced: bool
    # Custom resources travel and are stored as JSON, and may be installed or removed at any time.
    custom: bool = False
    # A few kinds are stored under an older name than their resource's.
    stored_as: str = ""
    # A cluster may have its API group turned off.
    optional: bool = False

    @property
    def group(self) -> str:
        """Empty for the core group."""
        return self.api_version.rpartition("/")[0]

    @property
    def storage_prefix(self) -> str:
        """What precedes an object's key in the store, below kube-apiserver's --etcd-prefix."""
        if self.custom:
            return f"/{self.group}/{self.resource}/"
        return f"/{self.stored_as or self.resource}/"

    def collection_path(self, namespace: str = "") -> str:
        root = "/apis" if self.group else "/api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.resource}"


def object_key(namespace: str, name: str) -> str:
    """`namespace/name`, or the name alone for a kind that has no namespaces."""
    return f"{namespace}/{name}" if namespace else name


def split_key(key: str) -> tuple[str, str]:
    namespace, _, name = key.rpartition("/")
    return namespace, name


NODES = Kind("v1", "Node", "nodes", False, stored_as="minions")
PODS = Kind("v1", "Pod", "pods", True)
NAMESPACES = Kind("v1", "Namespace", "namespaces", False)
EVENTS = Kind("events.k8s.io/v1", "Event", "events", True)
SERVICES = Kind("v1", "Service", "services", True, stored_as="services/specs")
REPLICATION_CONTROLLERS = Kind(
    "v1", "ReplicationController", "replicationcontrollers", True, stored_as="controllers"
)
PERSISTENT_VOLUMES = Kind("v1", "PersistentVolume", "persistentvolumes", False)
PERSISTENT_VOLUME_CLAIMS = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", True)
CONFIG_MAPS = Kind("v1", "ConfigMap", "configmaps", True)
SECRETS = Kind("v1", "Secret", "secrets", True)
SERVICE_ACCOUNTS = Kind("v1", "ServiceAccount", "serviceaccounts", True)
ENDPOINT_SLICES = Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices", True)
LEASES = Kind("coordination.k8s.io/v1", "Lease", "leases", True)
DEPLOYMENTS = Kind("apps/v1", "Deployment", "deployments", True)
REPLICA_SETS = Kind("apps/v1", "ReplicaSet", "replicasets", True)
STATEFUL_SETS = Kind("apps/v1", "StatefulSet", "statefulsets", True)
DAEMON_SETS = Kind("apps/v1", "DaemonSet", "daemonsets", True)
JOBS = Kind("batch/v1", "Job", "jobs", True)
CRON_JOBS = Kind("batch/v1", "CronJob", "cronjobs", True)
POD_DISRUPTION_BUDGETS = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", True)
NETWORK_POLICIES = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", True)
PRIORITY_CLASSES = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", False)
RUNTIME_CLASSES = Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses", False)
STORAGE_CLASSES = Kind("storage.k8s.io/v1", "StorageClass", "storageclasses", False)
CSI_NODES = Kind("storage.k8s.io/v1", "CSINode", "csinodes", False)
CSI_DRIVERS = Kind("storage.k8s.io/v1", "CSIDriver", "csidrivers", False)
CSI_STORAGE_CAPACITIES = Kind("storage.k8s.io/v1", "CSIStorageCapacity", "csistoragecapacities", True)
VOLUME_ATTACHMENTS = Kind("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments", False)
DEVICE_CLASSES = Kind("resource.k8s.io/v1", "DeviceClass", "deviceclasses", False, optional=True)
# Served from Kubernetes 1.37.
DEVICE_TAINT_RULES = Kind("resource.k8s.io/v1", "DeviceTaintRule", "devicetaintrules", False, optional=True)
RESOURCE_CLAIMS = Kind("resource.k8s.io/v1", "ResourceClaim", "resourceclaims", True, optional=True)
RESOURCE_CLAIM_TEMPLATES = Kind("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates", True)
RESOURCE_SLICES = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices", False, optional=True)
POD_GROUPS = Kind("scheduling.x-k8s.io/v1alpha1", "PodGroup", "podgroups", True, custom=True)
VOLCANO_POD_GROUPS = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups", True, custom=True)
CLUSTER_PROFILES = Kind(
    "multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "clusterprofiles", True, custom=True
)
STAGES = Kind("kwok.x-k8s.io/v1alpha1", "Stage", "stages", False, custom=True)
CUSTOM_RESOURCE_DEFINITIONS = Kind(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", False, custom=True
)
