"""How a store is set up."""

import contextlib
import os
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from meganode.errors import MeganodeError

# Where kube-apiserver keeps Leases, with the default --etcd-prefix and with OpenShift's.
_LEASE_ROOTS = ("/registry/leases/", "/kubernetes.io/leases/")
_NODE_LEASES = "kube-node-lease/"
_TENANTS_PER_STEP = 32


class Durability(StrEnum):
    FSYNC = "fsync"
    BUFFERED = "buffered"
    MEMORY = "memory"


@dataclass(frozen=True)
class Settings:
    durability: Durability = Durability.FSYNC
    volatile_prefixes: tuple[bytes, ...] = ()
    quota_bytes: int = 8 << 30
    request_bytes_max: int = 3 << 19
    txn_operations_max: int = 128
    history_bytes: int = 1 << 30
    snapshot_bytes: int | None = None  # None: when the disk holds enough that is out of date
    progress_interval_s: float = 600
    revisions_reserved: int = 10**9
    # These apply only to tenants.
    requests_per_s: float = 0  # 0: no limit
    watchers_max: int = 500_000
    queued_bytes_max: int = 1 << 30
    connections_max: int = 4096  # a kube-apiserver has one for each resource, custom ones included

    @property
    def unsaved_prefixes(self) -> list[bytes]:
        """Memory mode is simply every key being volatile."""
        return [b""] if self.durability is Durability.MEMORY else sorted(set(self.volatile_prefixes))


@dataclass(frozen=True)
class Tenancy:
    """What `--tenants` asks for."""

    # By name. They differ from the store's own settings only in their limits.
    tenants: Mapping[str, Settings]
    adopter: str = ""  # the tenant that takes the keys of a store that had no tenants

    def in_steps(self, known: Container[str]) -> Iterator["Tenancy"]:
        """Each has a few more of the tenants that are not `known`, and the last is this one."""
        so_far = {name: settings for name, settings in self.tenants.items() if name in known}
        new = [name for name in self.tenants if name not in known]
        for count, name in enumerate(new[:-1], 1):
            so_far[name] = self.tenants[name]
            if count % _TENANTS_PER_STEP == 0:
                yield Tenancy(dict(so_far), self.adopter)
        yield self


def check_volatile(prefix: str) -> None:
    """A leader goes on acting until its Lease runs out, but a rival takes a vanished Lease at once."""
    if not prefix:
        raise MeganodeError("--volatile needs a prefix; to keep nothing on disk, use --durability memory")
    etcd_prefix, leases, rest = prefix.partition("/leases/")
    if leases:
        root = None if rest.startswith(_NODE_LEASES) else etcd_prefix + leases
    elif prefix.endswith("/leases"):
        root = f"{prefix}/"
    else:
        root = next((root for root in _LEASE_ROOTS if root.startswith(prefix)), None)
    if root:
        raise MeganodeError(
            f"--volatile {prefix} covers Leases that elect leaders, so a restart would allow two leaders; "
            f"for nodes' heartbeats use --volatile {root}{_NODE_LEASES}"
        )


def default_quota_bytes() -> int:
    """Half of the machine's memory, or of the container's if that is less."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(limit).read_text()))
    return min(sizes) // 2
