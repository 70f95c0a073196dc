"""Restores a backup into one tenant of a running store."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from meganode.errors import MeganodeError
from meganode.etcd.etcd_pb2 import KeyValue
from meganode.store.backup import backup
from meganode.store.backup.admin import Admin
from meganode.store.mvcc.quota import COMPACTOR_KEY


async def restore_tenant(
    admin: Admin, path: Path, name: str, revision_bump: int, *, replace: bool, allow_empty: bool
) -> int:
    """Returns the tenant's new revision."""

    def refusing_none(records: Iterable[KeyValue]) -> Iterator[KeyValue]:
        has_data = False
        for record in records:
            has_data = has_data or record.key != COMPACTOR_KEY
            yield record
        if not (has_data or allow_empty):
            raise backup.holds_no_data(path)

    with backup.reading(path, revision_bump) as contents:
        await admin.tenant(name)
        with contextlib.closing(admin.restoring(name, replace=replace)) as restore:
            await restore.stage(contents.revision, refusing_none(contents.records), contents.leases)
            # Last, since a frame's own checksum says where the damage is.
            if not backup.ends_with_its_sha256(contents.file):
                raise MeganodeError(
                    f"{path} is damaged: it does not end with its SHA-256. Use another backup"
                )
            return await restore.commit()
