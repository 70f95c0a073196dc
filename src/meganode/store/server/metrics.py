"""Prometheus metrics. Those that mean what etcd's do have etcd's names, so that its alerts work."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from meganode.rpc.server import Handler, Server
from meganode.rpc.status import Code
from meganode.store.core import Store
from meganode.store.mvcc._kinds import Kind
from meganode.store.server import Services
from meganode.store.server.maintenance import ETCD_CLUSTER_VERSION, ETCD_VERSION
from meganode.store.server.member_status import MemberStatus
from meganode.store.tenant import Tenant

_SYNC_BUCKETS_S = [0.000125 * 2**power for power in range(17)]


class Metrics(Collector):
    def __init__(self, member: MemberStatus, server: Server, methods: Mapping[str, Handler]) -> None:
        self._member = member
        self._server = server
        self._methods = methods
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        member.on_synced = Histogram(
            "etcd_disk_wal_fsync_duration_seconds",
            "Time to make one batch durable in the journal.",
            buckets=_SYNC_BUCKETS_S,
            registry=self.registry,
        ).observe

    def collect(self) -> Iterator[Metric]:
        yield from self._of_member()
        yield from self._by_method()
        if (store := self._member.store) and (services := self._member.services):
            yield from self._gauges(store, services)
            yield from self._counters(store, services)
            yield from self._by_kind(services.tenant)
        for name, label, version in (
            ("etcd_server_version", "server_version", ETCD_VERSION),
            ("etcd_cluster_version", "cluster_version", ETCD_CLUSTER_VERSION.rpartition(".")[0]),
        ):
            family = GaugeMetricFamily(name, "The etcd release whose API is served.", labels=[label])
            family.add_metric([version], 1)
            yield family

    def _of_member(self) -> Iterator[Metric]:
        member = self._member
        lag = 0 if member.is_leader else max(0, member.position - member.applied_position)
        for name, meaning, value in (
            ("etcd_server_has_leader", "Whether a leader is known to be alive.", member.leader_id != 0),
            ("etcd_server_is_leader", "Whether this member leads.", member.is_leader),
            ("meganode_store_journal_lag_entries", "Entries that this standby has yet to apply.", lag),
            ("meganode_store_failed_checks", "Checks of readiness that fail.", len(member.failures)),
            ("meganode_store_connections", "Open client connections.", self._server.connection_count),
        ):
            yield GaugeMetricFamily(name, meaning, value)
        yield CounterMetricFamily("etcd_server_leader_changes_seen", "Leaders seen.", member.leader_changes)

    def _gauges(self, store: Store, services: Services) -> Iterator[Metric]:
        tenant, keyspace, snapshots = services.tenant, services.tenant.keyspace, store.snapshots
        for name, meaning, value in (
            ("etcd_server_proposals_pending", "Replies that wait for the journal.", len(tenant.commits)),
            ("etcd_server_proposals_committed_total", "The committed revision.", keyspace.committed),
            ("etcd_server_proposals_applied_total", "The committed revision.", keyspace.committed),
            ("etcd_server_quota_backend_bytes", "The limit on live data.", tenant.quota.limit_bytes),
            ("etcd_mvcc_db_total_size_in_bytes", "Live data, as the quota counts it.", keyspace.live_bytes),
            ("etcd_mvcc_db_total_size_in_use_in_bytes", "The same: nothing fragments.", keyspace.live_bytes),
            ("etcd_debugging_mvcc_keys_total", "Keys that exist.", tenant.key_count),
            ("etcd_debugging_mvcc_current_revision", "The committed revision.", keyspace.committed),
            ("etcd_debugging_mvcc_compact_revision", "The last compaction.", max(keyspace.compacted, 0)),
            ("etcd_debugging_mvcc_watch_stream_total", "Open watch streams.", services.watch.streams),
            ("etcd_debugging_mvcc_watcher_total", "Watchers.", tenant.hub.watcher_count),
            ("etcd_debugging_mvcc_slow_watcher_total", "Watchers that are behind.", len(tenant.hub.unsynced)),
            ("meganode_store_history_budget_bytes", "The budget for history.", tenant.settings.history_bytes),
            ("meganode_store_journal_bytes", "Journal written since the last snapshot.", store.journal.size),
            ("meganode_store_disk_bytes", "The journal and the snapshot together.", snapshots.disk_bytes),
            ("meganode_store_leases", "Leases that have not expired.", len(tenant.leases.ttls)),
        ):
            yield GaugeMetricFamily(name, meaning, value)

    def _counters(self, store: Store, services: Services) -> Iterator[Metric]:
        tenant, kv, kinds = services.tenant, services.kv, services.tenant.keyspace.kinds.all
        refused, snapshots = tenant.commits.refused, store.snapshots
        started = self._server.started()
        ranges = started["/etcdserverpb.KV/Range"] + started["/etcdserverpb.KV/RangeStream"]
        for name, meaning, value in (
            ("etcd_server_proposals_failed", "Writes refused because too many were waiting.", refused),
            ("etcd_mvcc_put", "Keys written.", sum(kind.puts for kind in kinds)),
            ("etcd_mvcc_delete", "Keys deleted.", sum(kind.deletes for kind in kinds)),
            ("etcd_mvcc_range", "Range and RangeStream calls.", ranges),
            ("etcd_mvcc_txn", "Txns.", kv.guarded.taken + kv.general_txns),
            ("meganode_store_compiled_txns", "Txns that took the compiled path.", kv.guarded.taken),
            ("meganode_store_snapshots", "Snapshots taken.", snapshots.taken),
            ("meganode_store_snapshot_failures", "Snapshots that could not be written.", snapshots.failed),
        ):
            yield CounterMetricFamily(name, meaning, value)

    def _by_kind(self, tenant: Tenant) -> Iterator[Metric]:
        hub = tenant.hub
        watchers: Counter[Kind] = Counter()
        for bounds, watched in hub.ranges.items():
            for kind in tenant.keyspace.kinds.within(*bounds):
                watchers[kind] += len(watched.watchers)
        lag: Counter[Kind] = Counter()
        for watcher in hub.unsynced:
            for kind in hub.kinds_of(watcher):
                lag[kind] = max(lag[kind], kind.count_from(watcher.next_revision))
        readings: list[tuple[str, str, Callable[[Kind], int]]] = [
            ("keys", "Keys that exist.", lambda kind: kind.keys),
            ("live_bytes", "Memory taken by current values.", lambda kind: kind.live_bytes),
            ("history_bytes", "Memory taken by history.", lambda kind: kind.history_bytes),
            ("watchers", "Watchers.", watchers.__getitem__),
            ("watcher_lag_events", "Events not yet sent to the slowest watcher.", lag.__getitem__),
            ("puts_total", "Keys written.", lambda kind: kind.puts),
            ("deletes_total", "Keys deleted.", lambda kind: kind.deletes),
        ]
        for name, meaning, read in readings:
            make = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = make(f"meganode_store_kind_{name}", meaning, labels=["kind"])
            for kind in tenant.keyspace.kinds.all:
                family.add_metric([kind.prefix.decode(errors="backslashreplace") or "other"], read(kind))
            yield family

    def _by_method(self) -> Iterator[Metric]:
        labels = ["grpc_service", "grpc_method", "grpc_type"]
        started = CounterMetricFamily("grpc_server_started", "Calls begun.", labels=labels)
        for path, count in self._server.started().items():
            started.add_metric(self._method_labels(path), count)
        handled = CounterMetricFamily("grpc_server_handled", "Calls ended.", labels=[*labels, "grpc_code"])
        counts = {(path, Code.OK): 0 for path in self._methods} | self._server.handled()
        for (path, code), count in counts.items():
            handled.add_metric([*self._method_labels(path), _go_name(code)], count)
        yield from (started, handled)

    def _method_labels(self, path: str) -> list[str]:
        _, service, method = path.split("/")
        if self._methods[path].client_streaming:
            return [service, method, "bidi_stream"]
        return [service, method, "server_stream" if method in ("RangeStream", "Snapshot") else "unary"]


def _go_name(code: Code) -> str:
    return {Code.OK: "OK", Code.CANCELLED: "Canceled"}.get(code) or code.name.title().replace("_", "")
