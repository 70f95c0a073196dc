"""Where a migration ends: a new data directory for the store, a tenant, or a snapshot file for etcd."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from meganode.errors import MeganodeError
from meganode.store.backup import seed
from meganode.store.backup.admin import Admin, Restore, holds_data, over_quota
from meganode.store.backup.admin_pb2 import TenantStatus
from meganode.store.journal.disk import finish_in_thread
from meganode.store.migrate import etcd_snapshot
from meganode.store.migrate.replica import Comparison, Replica


class Destination(ABC):
    def check(self, replica: Replica) -> None:  # noqa: B027
        """Raises if the copy will not fit, before anyone stops their API servers."""

    @abstractmethod
    async def write(self, revision: int, replica: Replica, leases: Mapping[int, int]) -> None:
        """Whoever serves the result starts at `revision`, compacted there. `leases` maps ids to TTLs."""

    async def commit(self, revision: int) -> int:
        """Keeps what `write` wrote. Returns its revision, which may have had to be higher."""
        return revision

    @abstractmethod
    def discard(self) -> None:
        """Removes what `write` wrote, whether or not it finished."""


class DataDirectory(Destination):
    def __init__(self, path: Path) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_writable(path)
        if {entry.name for entry in path.iterdir()} - seed.NOT_DATA:
            raise MeganodeError(f"{path} is not empty; a migration needs a new data directory")
        self._path = path
        self._is_ours = False

    async def write(self, revision: int, replica: Replica, leases: Mapping[int, int]) -> None:
        await finish_in_thread(self._write, revision, replica, leases)

    def _write(self, revision: int, replica: Replica, leases: Mapping[int, int]) -> None:
        seed.write_data_dir(self._path, revision, replica.by_key(), leases.items())
        self._is_ours = True

        stored_revision, records, stored_leases = seed.read_data_dir(self._path)
        comparison = Comparison(replica)
        comparison.check_records(records)
        comparison.check_leases(leases, dict(stored_leases))
        comparison.check_revision(stored_revision)
        if (differences := comparison.finish()).count:
            raise MeganodeError(f"{self._path} does not read back as it was written: {differences}")

    def discard(self) -> None:
        if self._is_ours:
            seed.clear_data_dir(self._path)
            self._is_ours = False


class EtcdSnapshot(Destination):
    """A file that was cut short lacks its checksum, so etcd will not restore it."""

    def __init__(self, path: Path) -> None:
        if os.path.lexists(path):
            raise MeganodeError(f"{path} already exists")
        _check_writable(path.parent)
        self._path = path
        self._is_ours = False

    async def write(self, revision: int, replica: Replica, leases: Mapping[int, int]) -> None:
        await finish_in_thread(self._write, revision, replica, leases)

    def _write(self, revision: int, replica: Replica, leases: Mapping[int, int]) -> None:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._is_ours = True
        with os.fdopen(descriptor, "r+b") as file:
            etcd_snapshot.write_snapshot(file, revision, replica.by_revision(), leases.items())
            file.flush()
            os.fsync(descriptor)

    def discard(self) -> None:
        if self._is_ours:
            self._path.unlink()
            self._is_ours = False


class RunningTenant(Destination):
    """Its store reads the copy back and keeps it aside, so the tenant is as it was until `commit`."""

    def __init__(self, admin: Admin, status: TenantStatus, replace: bool) -> None:
        self._admin, self._status, self._replace = admin, status, replace
        self._restore: Restore | None = None

    @classmethod
    async def find(cls, admin: Admin, name: str, *, replace: bool) -> Self:
        status = await admin.tenant(name)
        if status.holds_data and not replace:
            raise holds_data(name)
        return cls(admin, status, replace)

    def check(self, replica: Replica) -> None:
        status = self._status
        if replica.cluster_id == status.cluster_id:
            raise MeganodeError(f"--from is the tenant {status.name} itself")
        # The store counts more for each key than this, so it has the last word.
        if not status.locked and replica.encoded_bytes > status.quota_bytes:
            raise over_quota(status.name, status.quota_bytes)

    async def write(self, revision: int, replica: Replica, leases: Mapping[int, int]) -> None:
        await self._admin.tenant(self._status.name)
        self._restore = self._admin.restoring(self._status.name, replace=self._replace)
        await self._restore.stage(revision, replica.by_key(), leases.items())

    async def commit(self, revision: int) -> int:
        if self._restore is None:
            raise RuntimeError("nothing has been written")
        return await self._restore.commit()

    def discard(self) -> None:
        if self._restore:
            self._restore.close()
            self._restore = None


def _check_writable(directory: Path) -> None:
    """Asked at the start, so that nobody learns it with their API servers already stopped."""
    if not (directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)):
        raise MeganodeError(f"{directory} is not a directory that can be written to")
