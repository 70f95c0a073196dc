"""The components of a parent: a stock control plane with no nodes, and `meganode cells serve`."""

import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace

from meganode.cells import manifests, names
from meganode.errors import MeganodeError
from meganode.sandbox import kube_flags
from meganode.sandbox.cells import joining
from meganode.sandbox.cluster_components import Components
from meganode.sandbox.components.control_plane import readyz
from meganode.sandbox.components.gateway import FrontProxies
from meganode.sandbox.components.tenant import Client
from meganode.sandbox.supervisor.addresses import LOOPBACK
from meganode.sandbox.supervisor.component import Component
from meganode.sandbox.supervisor.processes import MEGANODE

CELLS = "cells"

_SERVE = (*MEGANODE, "cells", "serve")
# None of these makes a pod, or writes a workload's status.
_CONTROLLERS = (
    "garbage-collector-controller",
    "namespace-controller",
    "serviceaccount-controller",
    "serviceaccount-token-controller",
)
_METRICS_ADDRESS = "--metrics-address"


class ParentComponents(Components):
    def control_plane(self) -> Iterator[Component]:
        plane = self._plane
        credentials = self.store_credentials(Client.API_SERVER).etcd_flags
        yield self._with_users_flags(plane.api_server(*credentials, *FrontProxies(plane).api_server_flags))
        yield self._api_proxy()
        manager = plane.controller_manager(f"--controllers={','.join(_CONTROLLERS)}")
        yield replace(manager, prepare=lambda: joining.install(plane, manifests.parent_objects()))

    def cells(self, users_flags: Sequence[str], *, has_direct_cells: bool) -> Component:
        """It has the rights of its service account, as it does when it is deployed."""
        plane = self._plane
        given = kube_flags.entries(users_flags, _METRICS_ADDRESS)
        address = given[-1] if given else f"{LOOPBACK}:{plane.reserve_port()}"
        command = [
            *_SERVE,
            f"--kubeconfig={plane.account_kubeconfig(names.NAMESPACE, names.CONTROLLER, plane.own_url)}",
            f"{_METRICS_ADDRESS}={address}",
            *(["--allow-direct-cells"] if has_direct_cells else []),
            *users_flags,
        ]
        host, _, port = address.rpartition(":")
        is_serving = readyz(f"http://{host or LOOPBACK}:{port}")
        # Given time, it gives up its Lease, and the next run need not wait for that to expire.
        return Component(CELLS, command, is_ready=is_serving, grace_s=5, is_optional=True)


def check_flags(flags: Sequence[str]) -> None:
    """Refuses one that `cells serve` lacks, before any cell is started."""
    if not flags:
        return
    result = subprocess.run([*_SERVE, *flags, "--help"], capture_output=True, text=True)
    if result.returncode != 0:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise MeganodeError(f"--cells-arg: {cause.removeprefix('meganode: ')}")
