"""Prometheus metrics. Those that mean what etcd's do have etcd's names, so that its alerts work."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from meganode.rpc.server import Handler, Server
from meganode.rpc.status import Code
from meganode.store.core import Store
from meganode.store.mvcc._kinds import Kind
from meganode.store.server import LEADER_METHODS, Services
from meganode.store.server.maintenance import ETCD_CLUSTER_VERSION, ETCD_VERSION
from meganode.store.server.member_status import STORE_METHODS, MemberStatus
from meganode.store.tenant import Tenant

_SYNC_BUCKETS_S = [0.000125 * 2**power for power in range(17)]
_CLIENT_STREAMS = {
    path.rpartition("/")[2] for path, streams in (LEADER_METHODS | STORE_METHODS).items() if streams
}
_SERVER_STREAMS = ("RangeStream", "Snapshot", "Backup")
# Each is a name and a meaning.
STARTED = "grpc_server_started_total", "Calls begun."
HANDLED = "grpc_server_handled_total", "Calls ended."

T = TypeVar("T")


@dataclass(frozen=True)
class Series(Generic[T]):
    kind: str  # "gauge" or "counter"
    name: str
    meaning: str
    read: Callable[[T], float]

    def family(self, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
        make = CounterMetricFamily if self.kind == "counter" else GaugeMetricFamily
        return make(self.name, self.meaning, labels=labels)


class Served(NamedTuple):
    tenant: Tenant
    services: Services | None  # None until it has had a client
    started: Mapping[str, int]  # calls, by path

    @property
    def ranges(self) -> int:
        return sum(self.started.get(f"/etcdserverpb.KV/{name}", 0) for name in ("Range", "RangeStream"))

    @property
    def compiled_txns(self) -> int:
        return self.services.kv.guarded.taken if self.services else 0

    @property
    def txns(self) -> int:
        return self.compiled_txns + self.services.kv.general_txns if self.services else 0

    @property
    def watch_streams(self) -> int:
        return self.services.watch.streams if self.services else 0


class KindReading(NamedTuple):
    kind: Kind
    watchers: int
    lag_events: int


def _gauge(name: str, meaning: str, read: Callable[[Served], float]) -> Series[Served]:
    return Series("gauge", name, meaning, read)


def _counter(name: str, meaning: str, read: Callable[[Served], float]) -> Series[Served]:
    return Series("counter", f"{name}_total", meaning, read)


def _of_kind(name: str, meaning: str, read: Callable[[KindReading], float]) -> Series[KindReading]:
    return Series(
        "counter" if name.endswith("_total") else "gauge", f"meganode_store_kind_{name}", meaning, read
    )


def _committed(served: Served) -> int:
    return served.tenant.keyspace.committed


def _live_bytes(served: Served) -> int:
    return served.tenant.keyspace.live_bytes


# What the leader shows of each keyspace.
TENANT_SERIES = [
    _gauge(
        "etcd_server_proposals_pending",
        "Replies that wait for the journal.",
        lambda it: len(it.tenant.commits),
    ),
    _gauge("etcd_server_proposals_committed_total", "The committed revision.", _committed),
    _gauge("etcd_server_proposals_applied_total", "The committed revision.", _committed),
    _gauge(
        "etcd_server_quota_backend_bytes", "The limit on live data.", lambda it: it.tenant.quota.limit_bytes
    ),
    _gauge("etcd_mvcc_db_total_size_in_bytes", "Live data, as the quota counts it.", _live_bytes),
    _gauge("etcd_mvcc_db_total_size_in_use_in_bytes", "The same: nothing fragments.", _live_bytes),
    _gauge("etcd_debugging_mvcc_keys_total", "Keys that exist.", lambda it: it.tenant.key_count),
    _gauge("etcd_debugging_mvcc_current_revision", "The committed revision.", _committed),
    _gauge(
        "etcd_debugging_mvcc_compact_revision",
        "The last compaction.",
        lambda it: max(it.tenant.keyspace.compacted, 0),
    ),
    _gauge("etcd_debugging_mvcc_watch_stream_total", "Open watch streams.", lambda it: it.watch_streams),
    _gauge("etcd_debugging_mvcc_watcher_total", "Watchers.", lambda it: it.tenant.hub.watcher_count),
    _gauge(
        "etcd_debugging_mvcc_slow_watcher_total",
        "Watchers that are behind.",
        lambda it: len(it.tenant.hub.unsynced),
    ),
    _gauge(
        "meganode_store_history_budget_bytes",
        "The budget for history.",
        lambda it: it.tenant.settings.history_bytes,
    ),
    _gauge("meganode_store_leases", "Leases that have not expired.", lambda it: len(it.tenant.leases.ttls)),
    _counter(
        "etcd_server_proposals_failed",
        "Writes refused because too many were waiting.",
        lambda it: it.tenant.commits.refused,
    ),
    _counter(
        "etcd_mvcc_put", "Keys written.", lambda it: sum(kind.puts for kind in it.tenant.keyspace.kinds.all)
    ),
    _counter(
        "etcd_mvcc_delete",
        "Keys deleted.",
        lambda it: sum(kind.deletes for kind in it.tenant.keyspace.kinds.all),
    ),
    _counter("etcd_mvcc_range", "Range and RangeStream calls.", lambda it: it.ranges),
    _counter("etcd_mvcc_txn", "Txns.", lambda it: it.txns),
    _counter(
        "meganode_store_compiled_txns", "Txns that took the compiled path.", lambda it: it.compiled_txns
    ),
]
KIND_SERIES = [
    _of_kind("keys", "Keys that exist.", lambda it: it.kind.keys),
    _of_kind("live_bytes", "Memory taken by current values.", lambda it: it.kind.live_bytes),
    _of_kind("history_bytes", "Memory taken by history.", lambda it: it.kind.history_bytes),
    _of_kind("watchers", "Watchers.", lambda it: it.watchers),
    _of_kind("watcher_lag_events", "Events not yet sent to the slowest watcher.", lambda it: it.lag_events),
    _of_kind("puts_total", "Keys written.", lambda it: it.kind.puts),
    _of_kind("deletes_total", "Keys deleted.", lambda it: it.kind.deletes),
]


class Metrics(Collector):
    def __init__(self, member: MemberStatus, server: Server, methods: Mapping[str, Handler] | None) -> None:
        """A store with tenants gives no `methods`, and adds its calls and keyspaces in tenant_metrics.py."""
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
        if store := self._member.store:
            yield from self._of_store(store)
        if self._methods is not None:
            yield from self._by_method(self._methods)
            if services := self._member.services:
                yield from self._of_keyspace(services)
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

    def _of_store(self, store: Store) -> Iterator[Metric]:
        snapshots = store.snapshots
        for name, meaning, value in (
            ("meganode_store_journal_bytes", "Journal written since the last snapshot.", store.journal.size),
            ("meganode_store_disk_bytes", "The journal and the snapshot together.", snapshots.disk_bytes),
        ):
            yield GaugeMetricFamily(name, meaning, value)
        for name, meaning, value in (
            ("meganode_store_snapshots", "Snapshots taken.", snapshots.taken),
            ("meganode_store_snapshot_failures", "Snapshots that could not be written.", snapshots.failed),
        ):
            yield CounterMetricFamily(name, meaning, value)

    def _of_keyspace(self, services: Services) -> Iterator[Metric]:
        served = Served(services.tenant, services, self._server.started())
        for series in TENANT_SERIES:
            family = series.family([])
            family.add_metric([], series.read(served))
            yield family
        readings = read_kinds(services.tenant)
        for of_kind in KIND_SERIES:
            family = of_kind.family(["kind"])
            for reading in readings:
                family.add_metric([kind_label(reading.kind)], of_kind.read(reading))
            yield family

    def _by_method(self, methods: Mapping[str, Handler]) -> Iterator[Metric]:
        labels = ["grpc_service", "grpc_method", "grpc_type"]
        started = CounterMetricFamily(*STARTED, labels=labels)
        for path, count in self._server.started().items():
            started.add_metric(method_labels(path), count)
        handled = CounterMetricFamily(*HANDLED, labels=[*labels, "grpc_code"])
        counts = {(path, Code.OK): 0 for path in methods} | self._server.handled()
        for (path, code), count in counts.items():
            handled.add_metric([*method_labels(path), go_name(code)], count)
        yield from (started, handled)


def read_kinds(tenant: Tenant) -> list[KindReading]:
    hub = tenant.hub
    watchers: Counter[Kind] = Counter()
    for bounds, watched in hub.ranges.items():
        for kind in tenant.keyspace.kinds.within(*bounds):
            watchers[kind] += len(watched.watchers)
    lag: Counter[Kind] = Counter()
    for watcher in hub.unsynced:
        for kind in hub.kinds_of(watcher):
            lag[kind] = max(lag[kind], kind.count_from(watcher.next_revision))
    return [KindReading(kind, watchers[kind], lag[kind]) for kind in tenant.keyspace.kinds.all]


def kind_label(kind: Kind) -> str:
    return kind.prefix.decode(errors="backslashreplace") or "other"


def method_labels(path: str) -> list[str]:
    _, service, method = path.split("/")
    # Lock, Election and the health watch are served by tasks, which take their requests as a stream.
    if method in _CLIENT_STREAMS or service.startswith(("v3lockpb.", "v3electionpb.")):
        return [service, method, "bidi_stream"]
    return [service, method, "server_stream" if method in _SERVER_STREAMS else "unary"]


def go_name(code: Code) -> str:
    return {Code.OK: "OK", Code.CANCELLED: "Canceled"}.get(code) or code.name.title().replace("_", "")
