"""The one store of `up --cells`, whose tenants are the parent and its cells."""

import json
from collections.abc import Sequence

from prometheus_client.parser import text_string_to_metric_families

from meganode.sandbox.components.control_plane import STORE, ControlPlane, readyz
from meganode.sandbox.components.tenant import Tenant
from meganode.sandbox.files import private_directory, write_private
from meganode.sandbox.pki.certificates import Authority
from meganode.sandbox.report.report import TenantUsage
from meganode.sandbox.settings import Settings
from meganode.sandbox.supervisor import addresses
from meganode.sandbox.supervisor.component import Component
from meganode.sandbox.supervisor.processes import MEGANODE
from meganode.store import settings as store_settings

PARENT = "parent"

_OPERATOR = "operator"
_KEYS, _SIZE = "etcd_debugging_mvcc_keys_total", "etcd_mvcc_db_total_size_in_bytes"


class SharedStore:
    def __init__(self, plane: ControlPlane, cells: Sequence[str]) -> None:
        """It is a child of the parent's `plane`, and keeps its data and keys in that one's directory."""
        self._plane = plane
        # Not a cluster's own CA, with which kube-controller-manager signs what users ask for.
        self._authority = Authority(plane.keys / STORE, "meganode-store-ca")
        ports = plane.remembered_port("store-port"), plane.reserve_port()
        self.tenants = {name: Tenant(name, self._authority, *ports) for name in (PARENT, *cells)}
        self._metrics_url = plane.socket_url("store-metrics")

    def component(self, whole: Settings) -> Component:
        plane, authority, parent = self._plane, self._authority, self.tenants[PARENT]
        serving = authority.issue(STORE)
        authority.issue(_OPERATOR)
        tenants = write_private(plane.keys / STORE / "tenants.json", json.dumps(self._document(), indent=2))
        command = [
            *MEGANODE,
            STORE,
            f"--data-dir={private_directory(plane.directory / STORE)}",
            f"--tenants={tenants}",
            f"--listen-client-urls={parent.url}",
            f"--listen-hiding-collections={parent.hiding_url}",
            f"--listen-metrics-urls={self._metrics_url}",
            f"--cert-file={serving.certificate}",
            f"--key-file={serving.key}",
            f"--trusted-ca-file={authority.certificate}",
            *whole.store_flags,
        ]
        # The metrics' socket is the last that it listens on.
        is_ready = readyz(self._metrics_url)
        return Component(STORE, command, is_ready=is_ready, environment=whole.environment, grace_s=30)

    def usage(self) -> dict[str, TenantUsage]:
        """By tenant. Empty if the store does not answer."""
        page = addresses.http_get(self._metrics_url, "/metrics") or b""
        lines = (line for line in page.decode().splitlines() if line.startswith((_KEYS, _SIZE)))
        values = {
            (sample.name, sample.labels.get("tenant")): int(sample.value)
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
        }
        known = (name for name in self.tenants if (_KEYS, name) in values)
        return {name: TenantUsage(values[_KEYS, name], values[_SIZE, name]) for name in known}

    def _document(self) -> dict[str, object]:
        """Any cell may grow to most of the machine, so each has the limits of a store of its own."""
        limits = {
            "quota": store_settings.default_quota_bytes(),
            "history": store_settings.Settings.history_bytes,
        }
        tenants = [
            {"name": name, "clients": list(tenant.common_names.values())}
            for name, tenant in self.tenants.items()
        ]
        return {"defaults": limits, "operators": [_OPERATOR], "tenants": tenants}
