"""How each of a real node's daemons is configured."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from meganode.sandbox.components.control_plane import ControlPlane
from meganode.sandbox.files import private_directory, write_private
from meganode.sandbox.kube_flags import merged
from meganode.sandbox.kubelets import layout
from meganode.sandbox.kubelets.node import CONTAINERD_SOCKET, NodeConfig
from meganode.sandbox.kubelets.requirements import cni_directory
from meganode.sandbox.pki.certificates import KeyPair
from meganode.sandbox.pki.kubeconfig import certificate_user, write_kubeconfig
from meganode.sandbox.supervisor.processes import MEGANODE, Command

KUBELET, KUBE_PROXY = "kubelet", "kube-proxy"
NET_CONTROLLER = "net-controller"

_CNI_CONFIGURATION = "/run/cni/net.d"
# The cluster's directory may have a path too long for a socket's.
_SOCKETS = "/run/cluster-sockets"


def write_config(
    plane: ControlPlane,
    parent: Path,
    addresses: layout.Addresses,
    number: int,
    server: str,
    images: Sequence[Path],
    users_flags: Mapping[str, Sequence[str]],
) -> Path:
    """Writes the node's files in a directory of its own, and returns the one that `node.py` takes."""
    name, address = addresses.node_name(number), str(addresses.node(number))
    directory, authority = private_directory(parent / name), plane.authority
    own = authority.issue(f"system:node:{name}", groups=["system:nodes"], hosts=[name, address])
    proxy = authority.issue("system:kube-proxy", hosts=[KUBE_PROXY])

    def kubeconfig(user: str, pair: KeyPair) -> Path:
        path = directory / f"{user}.kubeconfig"
        return write_kubeconfig(path, server, authority.certificate, user, certificate_user(pair))

    kubelet_settings = json.dumps(_kubelet_settings(address, own, authority.certificate), indent=2)
    daemons: dict[str, Command] = {
        KUBELET: [
            plane.program(KUBELET),
            f"--config={write_private(directory / 'kubelet.json', kubelet_settings)}",
            f"--kubeconfig={kubeconfig(KUBELET, own)}",
            f"--node-ip={address}",
            f"--node-labels={layout.LABEL}=true",
        ],
        "net-agent": [
            *(*MEGANODE, "net", "agent"),
            f"--controller=unixs://{_SOCKETS}/{NET_CONTROLLER}.sock",
            f"--ca-file={authority.certificate}",
            f"--cert-file={own.certificate}",
            f"--key-file={own.key}",
            f"--nat64-gateway={addresses.router}",
            f"--nat64-prefix={layout.NAT64_PREFIX}",
            f"--cni-conf-dir={_CNI_CONFIGURATION}",
        ],
        KUBE_PROXY: [
            plane.program(KUBE_PROXY),
            f"--kubeconfig={kubeconfig(KUBE_PROXY, proxy)}",
            "--proxy-mode=nftables",
            f"--bind-address={address}",
            f"--cluster-cidr={addresses.pods}",
            # The size of the connection table is the whole machine's.
            "--conntrack-max-per-core=0",
            "--oom-score-adj=0",
        ],
    }
    needed = map(str, (plane.directory, *images, plane.program(KUBELET), plane.program(KUBE_PROXY)))
    config = NodeConfig(
        name=name,
        log_directory=str(plane.directory / "logs" / name),
        shown={**{path: path for path in needed}, _SOCKETS: str(plane.directory / "sockets")},
        containerd=["containerd", f"--config={write_private(directory / 'containerd.toml', _containerd())}"],
        images=list(map(str, images)),
        daemons={
            daemon: merged(list(map(str, command)), users_flags.get(daemon, ()))
            for daemon, command in daemons.items()
        },
    )
    return write_private(directory / "node.json", msgspec.json.format(msgspec.json.encode(config)))


def _kubelet_settings(address: str, own: KeyPair, authority: Path) -> dict[str, object]:
    never = ("memory.available", "nodefs.available", "nodefs.inodesFree", "imagefs.available")
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": address,
        "tlsCertFile": str(own.certificate),
        "tlsPrivateKeyFile": str(own.key),
        "authentication": {
            "anonymous": {"enabled": False},
            "webhook": {"enabled": True},
            "x509": {"clientCAFile": str(authority)},
        },
        "authorization": {"mode": "Webhook"},
        "registerWithTaints": [{"key": layout.LABEL, "effect": "PreferNoSchedule"}],
        "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
        "cgroupDriver": "cgroupfs",
        "failSwapOn": False,
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        # An image that is collected cannot be pulled again, and the free memory is not the node's to judge.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": dict.fromkeys(never, "0%"),
    }


def _containerd() -> str:
    return f"""\
version = 2
# It would create a directory in the machine's /opt.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{layout.IMAGE}"
# Lowering a score takes CAP_SYS_RESOURCE, which root in a container may lack.
restrict_oom_score_adj = true
# A profile would be loaded for the whole machine.
disable_apparmor = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{cni_directory()}"
conf_dir = "{_CNI_CONFIGURATION}"
"""
