"""Where a cell's schedulers answer its parent's calls for offers, and the certificates of both ends."""

from meganode.sandbox.components.control_plane import ControlPlane
from meganode.sandbox.pki.certificates import Authority
from meganode.sandbox.supervisor.addresses import LOOPBACK


class OffersServers:
    def __init__(self, plane: ControlPlane, schedulers: int) -> None:
        from meganode.scheduler.offers.wire import SERVER_NAME

        # Not the cluster's own CA, since whoever has a certificate from this one may reserve room.
        self.authority = Authority(plane.keys / "offers", "meganode-offers-ca")
        self._serving = self.authority.issue("scheduler", hosts=[SERVER_NAME])
        self.client = self.authority.issue("parent")
        ports = (plane.remembered_port(f"offers-port-{number}") for number in range(schedulers))
        self.addresses = [f"{LOOPBACK}:{port}" for port in ports]

    def flags(self, number: int) -> list[str]:
        return [
            f"--offers-address={self.addresses[number]}",
            f"--offers-cert-file={self._serving.certificate}",
            f"--offers-key-file={self._serving.key}",
            f"--offers-ca-file={self.authority.certificate}",
        ]
