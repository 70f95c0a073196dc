"""Every keyspace of a store, as a snapshot and the journal after it describe them."""

import logging
from random import Random

from meganode.errors import MeganodeError
from meganode.runtime.clock import Clock
from meganode.store.formats_pb2 import Manifest, Metadata, TenantChange
from meganode.store.journal import Journal
from meganode.store.journal.batch import split_batch, tenants_parts
from meganode.store.journal.disk import Files
from meganode.store.journal.frames import CorruptionError
from meganode.store.settings import Settings, Tenancy
from meganode.store.snapshot.replica import Replica

_log = logging.getLogger(__name__)


class Replicas:
    def __init__(self, settings: Settings, tenancy: Tenancy | None, clock: Clock, random: Random) -> None:
        self.settings, self.tenancy, self.clock = settings, tenancy, clock
        self._random = random
        self.root = Replica(settings, clock, random)
        # By id and not by name, since a restore gives a name to another keyspace.
        self.tenants: dict[int, Replica] = {}
        self.adopted: Replica | None = None  # the tenant that was the root until this start
        self.position = 0
        self.last_deletion = 0  # the position of the last batch that deleted a keyspace

    @property
    def all(self) -> list[Replica]:
        return [self.root, *self.tenants.values()]

    def named(self, name: str) -> Replica | None:
        found = (each for each in self.tenants.values() if each.metadata.tenant == name)
        return next(found, None) if name else None

    def settings_of(self, name: str) -> Settings:
        return self.tenancy.tenants.get(name, self.settings) if self.tenancy else self.settings

    def configure(self, tenancy: Tenancy) -> None:
        self.tenancy = tenancy
        for replica in self.tenants.values():
            replica.configure(self.settings_of(replica.metadata.tenant))

    def add(self, name: str) -> Replica:
        replica = Replica(self.settings_of(name), self.clock, self._random, self._unused_id())
        replica.metadata.tenant = name
        self._copy_identity(replica)
        self.tenants[replica.id] = replica
        return replica

    # Following

    async def load_snapshot(self, files: Files, manifest: Manifest) -> None:
        await self.root.load_snapshot(files, manifest)
        for own in manifest.tenants:
            await self._create(own.id, own.metadata).load_snapshot(files, own)
        self.position = manifest.position
        self.last_deletion = manifest.last_deletion

    async def catch_up(self, journal: Journal) -> None:
        changed = {self.root}
        try:
            async for position, place, batch in journal.replay(self.position):
                header, records = split_batch(batch)
                for change in header.tenants:
                    if change.adopts_root:
                        self._adopt_root(change.id)
                    if change.deleted:
                        self.last_deletion = position
                changed.add(self.root)
                await self.root.apply(header, records, place)
                for change, loaded, records in tenants_parts(batch, header):
                    if replica := self._replica_for(change, place):
                        changed.add(replica)
                        await replica.load(loaded, place, as_history=False)
                        await replica.apply(change, records, place)
                self.position = position
        finally:
            for replica in changed:
                replica.keyspace.finish_loading()

    def _replica_for(self, change: TenantChange, place: str) -> Replica | None:
        if change.deleted:
            self.tenants.pop(change.id, None)
            return None
        replica = self.tenants.get(change.id)
        if change.HasField("metadata"):
            replica = replica or self._create(change.id, change.metadata)
            replica.configure(self.settings_of(change.metadata.tenant))
        if replica is None:
            raise CorruptionError(place, "it changes a tenant that does not exist")
        return replica

    def _create(self, keyspace_id: int, metadata: Metadata) -> Replica:
        replica = Replica(self.settings_of(metadata.tenant), self.clock, self._random, keyspace_id)
        self.tenants[keyspace_id] = replica
        return replica

    def check_tenancy(self) -> None:
        """Raises if the flags would hide the data, since the store would then look new and healthy."""
        if self.tenancy is None:
            if any(each.metadata.tenant for each in self.tenants.values()):
                raise MeganodeError("this store's data belongs to tenants; start it with --tenants FILE")
        elif self.root.has_keys and not self.tenancy.adopter:
            raise MeganodeError(
                "this store holds keys from before it had tenants; --adopt-as NAME makes them that tenant's"
            )

    # Leading

    def prepare_to_lead(self, lost_tail: bool) -> None:
        """Call it once the root's metadata has this run's member and term."""
        if self.tenancy is None:
            if lost := self.root.account_for_losses(lost_tail):
                message = "%s may have been lost: going on from revision %d, and clients will relist"
                _log.warning(message, lost, self.root.keyspace.revision)
            return
        if self.tenancy.adopter:
            self._adopt(self.tenancy.adopter)
        # First, since the end of the journal that was lost may have held a tenant's whole life.
        for name in sorted(self.tenancy.tenants.keys() - {each.metadata.tenant for each in self.all}):
            self.add(name)
        for lost in sorted({each.account_for_losses(lost_tail) for each in self.tenants.values()} - {""}):
            _log.warning("tenants' %s may have been lost, and their clients will relist", lost)
        for replica in self.tenants.values():
            self._copy_identity(replica)

    def _adopt(self, name: str) -> None:
        existing = self.named(name)
        if not self.root.has_keys:
            if existing or self.root.metadata.adopted_as == name:
                return  # an earlier start did it, though the tenant may have been deleted since
            raise MeganodeError(f"--adopt-as {name} finds no keys. Correct --data-dir, or leave the flag out")
        if existing:
            raise MeganodeError(f"--adopt-as {name} would replace that tenant's data; give another name")
        self.adopted = replica = self._adopt_root(self._unused_id())
        replica.metadata.tenant = self.root.metadata.adopted_as = name
        replica.configure(self.settings_of(name))
        _log.info("the %d keys that were here are now those of the tenant %s", replica.key_count, name)

    def _adopt_root(self, keyspace_id: int) -> Replica:
        replica, self.root = self.root, Replica(self.settings, self.clock, self._random)
        for field in ("cluster_id", "member_id", "term", "rewinds"):
            setattr(self.root.metadata, field, getattr(replica.metadata, field))
        replica.id, self.tenants[keyspace_id] = keyspace_id, replica
        return replica

    def _copy_identity(self, replica: Replica) -> None:
        replica.metadata.member_id, replica.metadata.term = (
            self.root.metadata.member_id,
            self.root.metadata.term,
        )

    def _unused_id(self) -> int:
        """Random, so that a deleted tenant's files are never taken for a new one's."""
        while not (keyspace_id := self._random.getrandbits(63)) or keyspace_id in self.tenants:
            pass
        return keyspace_id
