"""The numbers that a plan starts from, and where each comes from. docs/trying/plan.md links to sources."""

import enum
from dataclasses import dataclass

from meganode.sizing.units import Unit


class Basis(enum.StrEnum):
    GIVEN = "given"
    PUBLISHED = "published"
    MEASURED = "measured"
    ASSUMED = "assumed"


@dataclass(frozen=True)
class Constant:
    value: float
    unit: Unit
    basis: Basis
    source: str


def _published(value: float, unit: Unit, source: str) -> Constant:
    return Constant(value, unit, Basis.PUBLISHED, source)


def _measured(value: float, unit: Unit, source: str) -> Constant:
    return Constant(value, unit, Basis.MEASURED, source)


def _assumed(value: float, unit: Unit, source: str) -> Constant:
    return Constant(value, unit, Basis.ASSUMED, source)


_GIB, _US = 1 << 30, 1e-6
POD_LIFETIME_S = 3600

# `nodes` is always given, and `churn` follows from it unless it is given too.
_CLUSTER = {
    "nodes": Constant(0, Unit.COUNT, Basis.GIVEN, "--nodes"),
    "pods_per_node": _published(1, Unit.FACTOR, "k8s-1m's cluster"),
    "churn": _assumed(0, Unit.PER_SECOND, "pods replaced, if each lives for an hour"),
    "heartbeat": _published(10, Unit.SECONDS, "kubelet's default Lease period"),
    "status_period": _published(300, Unit.SECONDS, "kubelet's default, while nothing changes"),
    "watches_per_node": _published(18, Unit.COUNT, "k8s-1m: kubelet and kube-proxy"),
    "connections_per_node": _published(2, Unit.COUNT, "k8s-1m: kubelet and kube-proxy"),
    "kubelet_watches": _measured(5, Unit.COUNT, "kubelet 1.34's, with no pod"),
    "secrets_per_node": _assumed(2, Unit.COUNT, "watches that only kube-apiserver serves"),
    "requests_to_join": _measured(20, Unit.COUNT, "kubelet 1.34: Events, its CSINode and ResourceSlices"),
    "watch_life": _measured(450, Unit.SECONDS, "kubelet 1.34 reopens each after 5 to 10 minutes"),
    "writes_per_pod": _assumed(7, Unit.COUNT, "creation, binding, 2 statuses, and 3 to delete it"),
    "statuses_per_pod": _measured(4, Unit.COUNT, "kubelet 1.34's patches, from start to end"),
    "forwarded_per_pod": _assumed(3, Unit.COUNT, "a token, and two deletions"),
    "endpoint_changes": _assumed(0.1, Unit.PER_SECOND, "in all Services with a cluster IP; give your own"),
    "slice_size": _measured(15_500, Unit.BYTES, "an EndpointSlice of 100 pods"),
    "events_per_pod": _assumed(5, Unit.COUNT, "scheduled, pulled, created, started, killing"),
    "event_life": _published(3600, Unit.SECONDS, "kube-apiserver's default --event-ttl"),
    "node_size": _measured(1757, Unit.BYTES, "kubelet 1.34's, with one image: a lower bound"),
    "pod_size": _measured(3042, Unit.BYTES, "a running pod with one container"),
    "lease_size": _measured(465, Unit.BYTES, "kubelet 1.34's"),
    "event_size": _assumed(700, Unit.BYTES, "with a short message"),
    "ipv4_prefix": _published(8, Unit.PREFIX, "k8s-1m: all of 10.0.0.0/8"),
    "ipv6_node_prefix": _published(96, Unit.PREFIX, "k8s-1m: one for each node"),
}

_MACHINES = {
    "machine_cores": _published(192, Unit.CORES, "k8s-1m's API servers"),
    "machine_memory": _assumed(768 * _GIB, Unit.MEMORY, "4 GiB a core"),
    "machine_network": _assumed(100e9, Unit.BITS_PER_SECOND, "one fast link"),
    "utilisation": _assumed(0.6, Unit.FACTOR, "the share of a core to plan on, leaving room for bursts"),
}

_API_SERVER = {
    "api_servers_min": _assumed(3, Unit.COUNT, "one in each of three zones"),
    "api_connections_max": _published(250_000, Unit.COUNT, "k8s-1m: 2 million over 8 API servers"),
    "api_memory_per_node": _published(
        256 * _GIB / 1e6, Unit.BYTES, "k8s-1m's simulated nodes; give your own"
    ),
    "openai_memory_per_node": _published(70e9 / 7500, Unit.BYTES, "OpenAI: 70 GB for 7,500 real nodes"),
    "api_request_cpu": _measured(1303 * _US, Unit.SECONDS, "bench gateway: a renewal, taken for any request"),
    "k8s1m_write_load": _published(156 * 5 / 125_000, Unit.SECONDS, "load 156 on each of 5, at 125,000/s"),
    "btree_cache_max": _published(40_000, Unit.PER_SECOND, "k8s-1m: the B-tree watch cache, for one kind"),
    "hash_cache_max": _published(100_000, Unit.PER_SECOND, "k8s-1m: the hash map that it replaced"),
    "api_cached_event_cpu": _measured(115 * _US, Unit.SECONDS, "bench heartbeats, Lease cache on"),
    "api_uncached_event_cpu": _measured(85 * _US, Unit.SECONDS, "bench heartbeats, Lease cache off"),
    "api_memory_floor": _assumed(
        0, Unit.BYTES, "for each node, behind gateways; --api-memory-per-node sets it"
    ),
    "api_base_memory": _measured(336_000_000, Unit.MEMORY, "bench api: with no nodes"),
    "api_copy_factor": _measured(
        8.73, Unit.FACTOR, "bench api: memory for its copy of Nodes and Pods, over their size"
    ),
    "api_copy_cpu": _measured(109 * _US, Unit.SECONDS, "bench api: to follow one change of a Node or Pod"),
    "api_copy_cores": _assumed(3, Unit.CORES, "one kind's changes are read, sent and decoded, each in order"),
    "api_watch_memory": _assumed(50_000, Unit.BYTES, "a held watch"),
    "api_list_cpu": _measured(45 * _US, Unit.SECONDS, "bench api: an object of a protobuf list"),
    "api_node_cpu": _measured(1_010 * _US, Unit.SECONDS, "bench api: to create a Node"),
    "api_pod_cpu": _measured(4_350 * _US, Unit.SECONDS, "bench api: for a Deployment's pod"),
}

_GATEWAY = {
    "gateway_renewal_cpu": _measured(10.2 * _US, Unit.SECONDS, "bench api: multiplexed"),
    "gateway_node_status_cpu": _measured(70.8 * _US, Unit.SECONDS, "bench api: a heartbeat's patch"),
    "gateway_pod_status_cpu": _measured(78.3 * _US, Unit.SECONDS, "bench api: a kubelet's patch"),
    "gateway_binding_cpu": _measured(42.6 * _US, Unit.SECONDS, "bench api: a Binding"),
    "gateway_watch_cpu": _measured(102 * _US, Unit.SECONDS, "bench api: to open and close a watch"),
    "gateway_list_cpu": _measured(8.15 * _US, Unit.SECONDS, "bench api: an object of a protobuf list"),
    "gateway_connection_cpu": _measured(
        36 * _US, Unit.SECONDS, "bench gateway: added by a node's own connection"
    ),
    "gateway_forward_cpu": _assumed(150 * _US, Unit.SECONDS, "to forward a request"),
    "gateway_index_cpu": _assumed(10 * _US, Unit.SECONDS, "to follow one change of a Node or Pod"),
    "gateway_slice_cpu": _assumed(40 * _US, Unit.SECONDS, "to send one node an EndpointSlice"),
    "handshake_cpu": _assumed(2000 * _US, Unit.SECONDS, "TLS, with a client certificate"),
    "gateway_connections_max": _published(200_000, Unit.COUNT, "meganode gateway's limit"),
    "gateway_connection_memory": _measured(52_315, Unit.BYTES, "bench gateway: an idle TLS connection"),
    "gateway_watch_memory": _measured(1_160, Unit.BYTES, "bench api: a held watch"),
    "gateway_object_memory": _measured(659, Unit.BYTES, "bench api: for each Node and Pod"),
    "process_memory": _assumed(100 << 20, Unit.MEMORY, "a gateway or node controller with no nodes"),
    "proxy_renewal_cpu": _measured(88 * _US, Unit.SECONDS, "bench gateway: HAProxy"),
}

_CONTROLLERS = {
    "controller_cached_max": _measured(6500, Unit.PER_SECOND, "bench heartbeats on 2 cores, cache on"),
    "controller_uncached_max": _measured(7500, Unit.PER_SECOND, "bench heartbeats on 2 cores, cache off"),
    "controller_renewal_cpu": _measured(110 * _US, Unit.SECONDS, "bench heartbeats"),
    "controller_event_cpu": _measured(
        17.9 * _US, Unit.SECONDS, "bench api: meganode controller, for a change of a Node or Pod"
    ),
    "controller_object_memory": _measured(
        99.7, Unit.BYTES, "bench api: meganode controller, for each Node and Pod"
    ),
    "monitor_period": _published(5, Unit.SECONDS, "the default --node-monitor-period"),
    "manager_pod_cpu": _measured(4_500 * _US, Unit.SECONDS, "bench api: for a Deployment's pod"),
    "manager_copy_factor": _measured(
        10.3, Unit.FACTOR, "bench api: memory for its copy of Nodes and Pods, over their size"
    ),
}

_STORES = {
    "compaction": _published(300, Unit.SECONDS, "kube-apiserver's default --etcd-compaction-interval"),
    "etcd_writes_max": _published(50_000, Unit.PER_SECOND, "etcd's own benchmark, and k8s-1m"),
    "etcd_quota": _published(8 * _GIB, Unit.BYTES, "8 GiB, the most that etcd advises"),
    "etcd_overhead": _published(405, Unit.BYTES, "NVIDIA: a Lease update takes 870 B in all"),
    "etcd_memory_factor": _published(38 / 28, Unit.FACTOR, "k8s-1m's store, which was not etcd: 38 for 28"),
    "etcd_write_cpu": _measured(138 * _US, Unit.SECONDS, "bench store: etcd 3.6, fsync"),
    "etcd_event_cpu": _measured(57 * _US, Unit.SECONDS, "bench store: etcd 3.6, for each watcher"),
    "store_write_cpu": _measured(8.6 * _US, Unit.SECONDS, "bench store: fsync"),
    "store_volatile_cpu": _measured(3.3 * _US, Unit.SECONDS, "bench store: in memory"),
    "store_renewal_cpu": _measured(6.6 * _US, Unit.SECONDS, "bench gateway: the store, behind HAProxy"),
    "store_scan_cpu": _assumed(0.4 * _US, Unit.SECONDS, "to see whether one Lease is stale"),
    "store_event_cpu": _measured(1.4 * _US, Unit.SECONDS, "bench store: for each watcher"),
    "store_overhead": _measured(192, Unit.BYTES, "bench store: beyond key and value"),
    "key_size": _assumed(40, Unit.BYTES, "a prefix, a namespace and a name"),
    "store_base_memory": _measured(60 << 20, Unit.MEMORY, "an empty store"),
    "history_default": _published(_GIB, Unit.MEMORY, "meganode store's default --history-bytes"),
    "history_time": _assumed(30, Unit.SECONDS, "how far a watcher of Leases may fall behind"),
}

_SCHEDULERS = {
    "score_cpu": _published(1 * _US, Unit.SECONDS, "k8s-1m: 1 ms a pod for each 1,000 nodes"),
    "scored_share": _published(0.05, Unit.FACTOR, "what kube-scheduler scores of a large cluster"),
    "kube_scheduler_rate": _published(100_000 / 387, Unit.PER_SECOND, "k8s-1m: 100,000 pods in 387 s"),
    "kube_scheduler_nodes": _published(100_000, Unit.COUNT, "k8s-1m: the nodes in that run"),
    "kube_scheduler_pod_cpu": _measured(3465 * _US, Unit.SECONDS, "bench scheduler: plain pods, 5,000 nodes"),
    "scheduler_pod_cpu": _measured(95 * _US, Unit.SECONDS, "bench scheduler: through kube-apiserver"),
    "decision_cpu": _measured(17.8 * _US, Unit.SECONDS, "bench scheduler: mixed pods, a million nodes"),
    "replicas": _published(16, Unit.COUNT, "k8s-1m's largest run at 100,000 nodes, of 32 cores each"),
    "replica_pod_time": _published(20 * _US, Unit.SECONDS, "fitted to k8s-1m's runs with 1 to 16 replicas"),
    "replica_node_time": _published(7.3e-9, Unit.SECONDS, "fitted to the same"),
    "relay_fan_out": _published(10, Unit.COUNT, "k8s-1m"),
    "relay_time": _published(60, Unit.SECONDS, "k8s-1m's goal for all pods"),
}

_REHEARSAL = {
    "rehearsal_time": _assumed(120, Unit.SECONDS, "how long the nodes have been up"),
    "fleet_heartbeat": _published(10, Unit.SECONDS, "the fleet's, which is fixed"),
    "fleet_node_size": _measured(1924, Unit.BYTES, "the fleet's"),
    "fleet_lease_size": _measured(480, Unit.BYTES, "the fleet's"),
    "fleet_pod_size": _measured(2740, Unit.BYTES, "the fleet's, running"),
    "fleet_pending_size": _measured(1166, Unit.BYTES, "the fleet's, before that"),
    "store_idle_cores": _measured(0.009, Unit.CORES, "bench million: what does not grow with the nodes"),
    "direct_renewal_cpu": _measured(2.36 * _US, Unit.SECONDS, "bench million: 25,000 and 250,000 nodes"),
}

_CELLS = {
    "gang_pods": _assumed(100_000, Unit.COUNT, "the largest gang, which is the most that a Job may have"),
    "cell_grace_period": _published(60, Unit.SECONDS, "the default of meganode cells serve"),
    "serve_cell_memory": _assumed(1 << 20, Unit.MEMORY, "a cell's connections, watches and copies"),
    "serve_base_memory": _measured(71_900_000, Unit.MEMORY, "bench cells: with no workloads, less its cells"),
    "serve_pod_memory": _measured(82.1, Unit.BYTES, "bench cells: for each pod of a gang"),
    "parent_base_memory": _measured(
        489_000_000, Unit.MEMORY, "bench cells: API server, store and controller manager"
    ),
    "reserve_pod_time": _measured(3.82 * _US, Unit.SECONDS, "bench cells: for each pod of a gang"),
    "cell_probe_delay": _measured(
        3.3, Unit.SECONDS, "bench cells: probes that time out, beyond the grace period"
    ),
    "restart_pod_time": _measured(
        276 * _US, Unit.SECONDS, "bench cells: to stop and start a pod, in direct mode"
    ),
}

CONSTANTS = _CLUSTER | _MACHINES | _API_SERVER | _GATEWAY | _CONTROLLERS | _STORES | _SCHEDULERS | _REHEARSAL
CONSTANTS |= _CELLS
