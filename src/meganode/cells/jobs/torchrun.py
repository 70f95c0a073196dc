"""The variables from which torchrun takes its options: PET_NNODES stands for --nnodes, and a flag wins.

Its static rendezvous, the default, makes the node rank what it is told. It joins the address and the port
and splits them at the last colon, so an IPv6 address needs no brackets there. The c10d rendezvous reads only
the endpoint, orders the nodes by their local addresses, and has the workers dial the first of those.
"""

import hashlib
import re
from collections.abc import Collection

from meganode.cells.jobs.attempt import Gang
from meganode.kube.types import objects_pb2 as pb

NODE_RANK = "PET_NODE_RANK"
LOCAL_ADDRESS = "PET_LOCAL_ADDR"
_ADDRESS, _PORT, _ENDPOINT = "PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_RDZV_ENDPOINT"
_MASTER_FLAG = re.compile(r"--master[-_](addr|port)")
# Below the node ports, and the ports that Linux gives to clients.
_PORTS = range(20_000, 30_000)


def port_of(job_uid: str, attempt_number: int) -> int:
    """torchrun's store admits whoever connects, with any ID, so only a new port keeps an old attempt out."""
    start = int.from_bytes(hashlib.sha256(job_uid.encode()).digest()[:4])
    return _PORTS[(start + attempt_number) % len(_PORTS)]


def variables(
    gang: Gang, container: pb.Container, taken: Collection[str], *, is_on_host: bool
) -> list[pb.EnvVar]:
    """Without those that are `taken`. The caller fills in the node rank, and the hostname as local address.

    Until the gang has an address they are for index 0, which is told its own by the kubelet.
    """
    host = gang.address or f"$({_ADDRESS})"
    found = [
        pb.EnvVar(name="PET_NNODES", value=str(gang.size)),
        pb.EnvVar(name=NODE_RANK),
        pb.EnvVar(name=_ADDRESS, value=gang.address) if gang.address else _own_address(_ADDRESS),
        pb.EnvVar(name=_PORT, value=str(gang.port)),
        pb.EnvVar(name="PET_RDZV_ID", value=gang.id),
        _own_address(LOCAL_ADDRESS) if is_on_host else pb.EnvVar(name=LOCAL_ADDRESS),
    ]
    # An endpoint would override the user's own address and port.
    words = " ".join((*container.command, *container.args))
    if not (_ADDRESS in taken or _PORT in taken or _MASTER_FLAG.search(words)):
        is_ipv4 = "." in host
        found.append(pb.EnvVar(name=_ENDPOINT, value=f"{host if is_ipv4 else f'[{host}]'}:{gang.port}"))
    return [one for one in found if one.name not in taken]


def _own_address(name: str) -> pb.EnvVar:
    source = pb.ObjectFieldSelector(apiVersion="v1", fieldPath="status.podIP")
    return pb.EnvVar(name=name, valueFrom=pb.EnvVarSource(fieldRef=source))
