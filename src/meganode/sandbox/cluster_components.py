"""Which components a cluster runs, and how each is told of the others.

To add one, declare a `Component` and yield it from `Components.control_plane`, after those that it needs. The
supervisor then starts, watches and stops it, and the report shows its CPU and memory.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import uvloop

from meganode.kube.client.store_credentials import StoreCredentials
from meganode.kube.client.store_shards import SHARDED_KINDS, format_overrides
from meganode.kube.types.kinds import EVENTS, Kind
from meganode.kube.types.versions import parse_minor
from meganode.sandbox import control, definitions, kube_flags
from meganode.sandbox.components import binaries
from meganode.sandbox.components.api_proxy import api_proxy
from meganode.sandbox.components.control_plane import (
    API_SERVER,
    CONTROLLER_MANAGER,
    STORE,
    STORES,
    ControlPlane,
)
from meganode.sandbox.components.gateway import GATEWAY, FrontProxies, Gateway
from meganode.sandbox.components.offers import OffersServers
from meganode.sandbox.components.relay import Relay
from meganode.sandbox.components.tenant import STORE_PROXY, Client, Tenant
from meganode.sandbox.kubelets.kubelets import Kubelets
from meganode.sandbox.kubelets.layout import Addresses
from meganode.sandbox.kubelets.node_config import KUBE_PROXY, KUBELET
from meganode.sandbox.settings import Settings, shard_name
from meganode.sandbox.supervisor import addresses
from meganode.sandbox.supervisor.component import Component
from meganode.sandbox.supervisor.processes import MEGANODE

SCHEDULER = "scheduler"
FLEET = "fleet"
CONTROLLER = "controller"

# The TTL controller rewrites every node as the cluster grows, only to advise real kubelets.
_WITHOUT_TTL_CONTROLLER = "-ttl-controller"
_REPLACED_CONTROLLERS = ",".join(f"-{name}" for name in kube_flags.REPLACED_CONTROLLERS)
# It exits if it cannot renew its Lease in time, and a machine at its limit can stall for a while.
_CONTROLLER_ELECTION = ("--leader-elect-lease-duration=45s", "--leader-elect-renew-deadline=40s")
# Volcano's jobs name its scheduler, and so run here unchanged.
_SCHEDULER_NAMES = ("--scheduler-name=default-scheduler", "--scheduler-name=volcano")
# Kubernetes' own PodGroups are beta from this minor version, and off unless asked for.
_NATIVE_GANGS_MINOR_MIN = 37
_NATIVE_GANGS_GATE = "--feature-gates=GenericWorkload=true"
_NATIVE_GANGS_API = "--runtime-config=scheduling.k8s.io/v1beta1=true"


def kubernetes_programs(settings: Settings, *, applies_manifests: bool) -> list[str]:
    # Someone who brings their own servers may keep kubectl elsewhere.
    has_kubectl = settings.has_api_server and (settings.kube_binaries is None or applies_manifests)
    needed = dict.fromkeys((API_SERVER, CONTROLLER_MANAGER), settings.has_api_server)
    needed |= dict.fromkeys((KUBELET, KUBE_PROXY), settings.kubelets > 0)
    return [program for program, is_needed in {**needed, "kubectl": has_kubectl}.items() if is_needed]


def _repair_services(store_url: str) -> None:
    """Before the controllers start, since they panic if a watch shows them a Service of version 0.1."""
    from meganode.fleet import services
    from meganode.kube.client.direct.adapter import DirectCluster

    async def repair() -> None:
        cluster = DirectCluster([addresses.first_reachable(store_url)], tls=None)
        try:
            await services.repair(cluster)
        finally:
            await cluster.close()

    # The caller of `meganode.up` may have an event loop running on this thread.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(uvloop.run, repair()).result()


class Components:
    def __init__(self, settings: Settings, plane: ControlPlane, tenant: Tenant | None = None) -> None:
        self._settings, self._plane, self._tenant = settings, plane, tenant
        kinds = SHARDED_KINDS if settings.store_shards else ()
        self._shard_urls: dict[Kind, str] = {kind: plane.socket_url(shard_name(kind)) for kind in kinds}
        self._overrides = format_overrides({kind: [url] for kind, url in self._shard_urls.items()})
        self._store_urls = {shard_name(kind): url for kind, url in self._shard_urls.items()}
        self._store_urls[STORE] = plane.store_url
        # kube-apiserver's own way into each store, where it finds no Pods or Nodes if it lists them all.
        hiding = self._store_urls if settings.hides_collections else ()
        self._hiding_urls = {
            name: tenant.hiding_url if tenant else plane.socket_url(f"{name}-hiding") for name in hiding
        }
        self.store_proxy_url = plane.socket_url(STORE_PROXY) if tenant and not settings.has_api_server else ""
        # Where the gateway, or else the proxy, serves the counts of each client.
        self.clients_socket = plane.socket_url("clients").removeprefix("unix://")
        self._gateway = None
        if settings.has_front_door or settings.kubelets:
            self._gateway = Gateway(plane, is_front_door=settings.has_front_door)
        self.offers = OffersServers(plane, settings.scheduler_shards or 1) if settings.cell else None
        self.real_addresses = Addresses(*settings.cell) if settings.cell else Addresses()
        self.kubelets = (
            Kubelets(
                plane, self.real_addresses, settings.kubelets, settings.kubelet_images, settings.kube_flags
            )
            if settings.kubelets
            else None
        )

    @property
    def stores(self) -> str:
        """Every store, as `--store` takes them."""
        return ",".join(filter(None, [self._plane.store_url, self._overrides]))

    def store_credentials(self, client: Client) -> StoreCredentials:
        """Empty, unless the cluster is a tenant."""
        return self._tenant.credentials(client) if self._tenant else StoreCredentials()

    def control_plane(self) -> Iterator[Component]:
        """All but the fleet, in the order in which they start. They stop in the reverse order."""
        settings, plane = self._settings, self._plane
        if settings.store_url is None and not self._tenant:
            yield from self._stores()
        if settings.has_api_server:
            yield self._with_users_flags(self._api_server())
            real = self.kubelets
            yield self._relay.component(real.router_fd, real.names) if real else self._relay.component()
        if settings.has_proxy:
            yield self._api_proxy()
        if self._gateway:
            gateway = self._gateway.component(
                *self._gateway_flags, hosts=self.kubelets.cluster_hosts if self.kubelets else ()
            )
            yield replace(gateway, environment=settings.environment)
        if settings.has_front_door:
            yield self._controller()
        if settings.has_api_server:
            gates = [_NATIVE_GANGS_GATE] if self._has_native_gangs else []
            manager = plane.controller_manager(f"--controllers={self._stock_controllers}", *gates)
            manager = replace(manager, needs=[*manager.needs, GATEWAY], prepare=self._install_metrics_api)
            yield self._with_users_flags(manager)
        first, *others = self._schedulers()
        if settings.has_api_server:
            # While the controller manager starts. The scheduler would be slow to notice them later.
            first = replace(first, prepare=lambda: definitions.install(plane))
        yield from (first, *others)
        if self.kubelets and self._gateway:
            yield from self.kubelets.components(self._cluster_flag, self._direct_environment, self._gateway)
        if self._tenant and self.store_proxy_url:
            yield self._tenant.proxy(self.store_proxy_url)

    def fleet(self, stats_fd: int) -> Component:
        settings = self._settings
        cluster = self._cluster_flag if settings.direct else f"--kubeconfig={self._plane.fleet_kubeconfig}"
        flags = [cluster, f"--stats-fd={stats_fd}", *self._version_flag, *settings.fleet_flags]
        if settings.pools:
            flags.append(f"--pools={control.write(self._plane.directory, 'pools.json', settings.pools)}")
        if self._gateway and settings.gateway:
            flags.append(f"--gateway-kubeconfig={self._gateway.write_fleet_kubeconfig()}")
            if not settings.direct:
                flags += ["--node-identities", *self._hidden_flag]
        return replace(self._client(FLEET, [FLEET, *flags]), pass_fds=[stats_fd])

    @cached_property
    def _relay(self) -> Relay:
        return Relay(self._plane)

    def _install_metrics_api(self) -> None:
        """Before the controllers start, so that they never find it registered and not yet available."""
        # A given store may have other API servers, where an API that never answers keeps namespaces for ever.
        if self._settings.store_url is None:
            self._relay.install_metrics_api()

    def _with_users_flags(self, component: Component) -> Component:
        """`_stock_controllers` has taken in the user's --controllers."""
        users = self._settings.kube_flags.get(component.name, ())
        users = [flag for flag in users if not flag.startswith("--controllers=")]
        return replace(component, command=kube_flags.merged(component.command, users))

    def _stores(self) -> Iterator[Component]:
        settings, plane = self._settings, self._plane
        # The shards first: their directories are what marks this one as sharded.
        for name, url in self._store_urls.items():
            flags = settings.store_flags
            if name in self._hiding_urls:
                flags.append(f"--listen-hiding-collections={self._hiding_urls[name]}")
            store = plane.store(name, url, *flags, environment=settings.environment)
            yield replace(store, is_optional=name == shard_name(EVENTS))

    def _api_server(self) -> Component:
        urls = self._hiding_urls or self._store_urls
        flags = [*self._settings.api_server_flags, f"--etcd-servers={urls[STORE]}"]
        flags += self.store_credentials(Client.API_SERVER).etcd_flags
        flags += self._relay.api_server_flags()
        if self._has_native_gangs:
            flags += [_NATIVE_GANGS_GATE, _NATIVE_GANGS_API]
        if self._shard_urls:
            overrides = format_overrides({kind: [urls[shard_name(kind)]] for kind in self._shard_urls})
            flags.append(f"--etcd-servers-overrides={overrides}")
        if self._gateway:
            flags += self._gateway.api_server_flags
        else:
            flags += FrontProxies(self._plane).api_server_flags
        if self.kubelets:
            flags += self.kubelets.api_server_flags()
        server = self._plane.api_server(*flags, environment=self._relay.api_server_environment)
        if self._tenant:  # Version 0.1 had no cells, so there is nothing to repair.
            return server
        return replace(server, prepare=lambda: _repair_services(self._plane.store_url))

    def _api_proxy(self) -> Component:
        plane = self._plane
        users = kube_flags.entries(self._settings.kube_flags.get(API_SERVER, ()), "--client-ca-file")
        client_ca = users[-1] if users else plane.authority.certificate
        return api_proxy(plane, FrontProxies(plane), client_ca, f"--clients-socket={self.clients_socket}")

    @property
    def _gateway_flags(self) -> list[str]:
        flags = [f"--etcd-servers={self._plane.store_url}", *self._hidden_flag]
        client = Client.DECLARED_GATEWAY if self._settings.has_front_door else Client.GATEWAY
        flags += self.store_credentials(client).etcd_flags
        if self._settings.has_front_door:
            flags.append(f"--clients-socket={self.clients_socket}")
        if self._overrides:
            flags.append(f"--etcd-servers-overrides={self._overrides}")
        if view := self._settings.controller_manager_view:
            flags.append(f"--controller-manager-view={','.join(view)}")
            flags.append(f"--controller-manager-controllers={self._stock_controllers}")
        return flags

    @property
    def _hidden_flag(self) -> list[str]:
        return ["--hidden-collections"] if self._settings.hides_collections else []

    @property
    def _stock_controllers(self) -> str:
        users = kube_flags.entries(self._settings.kube_flags.get(CONTROLLER_MANAGER, ()), "--controllers")
        # The first mention of a controller decides, so the user's come first.
        chosen = ",".join([*(users or ["*"]), _WITHOUT_TTL_CONTROLLER])
        return chosen + (f",{_REPLACED_CONTROLLERS}" if self._settings.has_front_door else "")

    def _controller(self) -> Component:
        flags = [f"--store={self.stores}", *([] if self._settings.direct else [self._cluster_flag])]
        flags += kube_flags.for_our_controller(self._settings.kube_flags.get(CONTROLLER_MANAGER, ()))
        controller = self._client(CONTROLLER, [CONTROLLER, *flags, *_CONTROLLER_ELECTION])
        credentials = self.store_credentials(Client.DIRECT if self._settings.direct else Client.CONTROLLER)
        # Given time, it gives up its Lease, and the next run need not wait for that to expire.
        return replace(
            controller, environment={**controller.environment, **credentials.environment}, grace_s=5
        )

    def _schedulers(self) -> Iterator[Component]:
        command = [SCHEDULER, self._cluster_flag, *self._version_flag, *self._scheduler_config_flags()]
        if self._settings.scheduler_shards is None:
            yield self._client(SCHEDULER, [*command, *self._offers_flags(0), "--no-leader-elect"])
            return
        names = [f"{SCHEDULER}-{number}" for number in range(self._settings.scheduler_shards)]
        for number, name in enumerate(names):
            flags = ["--leader-elect", f"--shard-address={self._plane.socket_url(name)}"]
            shard = self._client(name, [*command, *self._offers_flags(number), *flags])
            # Given time, a shard gives up its Leases, and the next run need not wait for them to expire.
            yield replace(shard, grace_s=5, replicas=names)

    def _offers_flags(self, number: int) -> list[str]:
        return self.offers.flags(number) if self.offers else []

    def _scheduler_config_flags(self) -> Sequence[str]:
        if (config := self._settings.scheduler_config) is None:
            return _SCHEDULER_NAMES
        path = control.write(self._plane.directory, "scheduler-config.json", config)
        # A configuration that names schedulers of its own is taken at its word.
        names = {profile.get("schedulerName") for profile in config.get("profiles") or () if profile}
        return [f"--config={path}", *(_SCHEDULER_NAMES if names <= {None, "default-scheduler"} else ())]

    def _client(self, name: str, arguments: Sequence[str]) -> Component:
        """A meganode command that reads and writes the cluster."""
        needs = [*STORES, API_SERVER, GATEWAY]
        environment = self._settings.environment | self._direct_environment
        return Component(name, [*MEGANODE, *arguments], needs=needs, environment=environment)

    @property
    def _direct_environment(self) -> dict[str, str]:
        """What goes with `_cluster_flag`."""
        return self.store_credentials(Client.DIRECT).environment if self._settings.direct else {}

    @cached_property
    def _version(self) -> str:
        return binaries.version_in(self._settings.kube_binaries)

    @property
    def _has_native_gangs(self) -> bool:
        return parse_minor(self._version) >= _NATIVE_GANGS_MINOR_MIN

    @property
    def _version_flag(self) -> list[str]:
        """In direct mode, there is no API server to ask."""
        return [f"--kubernetes-version={self._version}"] if self._settings.direct else []

    @property
    def _cluster_flag(self) -> str:
        return (
            f"--store={self.stores}"
            if self._settings.direct
            else f"--kubeconfig={self._plane.own_kubeconfig}"
        )
