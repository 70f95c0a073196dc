"""Copies a live server, follows it until its clients have stopped, and hands the result over.

It only ever reads from the server, so giving up at any point costs nothing.
"""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from meganode.errors import MeganodeError
from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.client import EVERYTHING, EtcdClient, prefix_end
from meganode.etcd.watch import Watch
from meganode.rpc.status import Code, RpcError
from meganode.store.backup import backup
from meganode.store.migrate import etcd_snapshot
from meganode.store.migrate.clients import ClientDetector
from meganode.store.migrate.destinations import Destination
from meganode.store.migrate.prefixes import list_prefixes
from meganode.store.migrate.replica import Comparison, Differences, Replica, quoted
from meganode.store.mvcc.quota import COMPACTOR_KEY

# The old server's revision still creeps up as its leases expire. The new one starts far above anything
# that a client can have seen there, and compacted, so every watcher is told to list again.
REVISION_GAP = 1_000_000

_COPIES_MAX = 5
_CATCH_UP_TIMEOUT_S = 120
_PROGRESS_INTERVAL_S = 0.5
_RECHECK_S = 1.0
_PREFIXES_NAMED_MAX = 200


@dataclass(frozen=True)
class Migrated:
    keys: int
    leases: int
    source_revision: int
    revision: int


@dataclass(frozen=True)
class Verified:
    keys: int
    leases: int
    differences: int
    examples: list[str]
    volatile_keys: int  # those among `keys` that the copy has dropped, as its --volatile says


async def migrate(
    source: EtcdClient,
    prefix: bytes,
    destination: Destination,
    quiet_s: float,
    say: Callable[[str], None],
    *,
    clients: ClientDetector | None,
    allow_empty: bool = False,
) -> Migrated:
    """With no `clients`, the caller vouches that every writer has stopped."""
    if clients:
        await clients.prepare()
    for _ in range(_COPIES_MAX):
        try:
            replica = await _copy(source, prefix)
            if not allow_empty:
                await _refuse_if_empty(replica, source)
            destination.check(replica)
            say(f"Copied {len(replica):,} keys at revision {replica.revision}.")
            # Every key is watched, whatever the prefix: any write shows that an API server still runs.
            with source.watch(*EVERYTHING, start_revision=replica.revision + 1) as watch:
                follower = _Follower(source, watch, replica, clients)
                migrated = await _cut_over(follower, destination, quiet_s, say)
            if not allow_empty:
                await _refuse_if_empty(replica, source)
            return replace(migrated, revision=await destination.commit(migrated.revision))
        except BaseException as error:
            destination.discard()
            if not (isinstance(error, RpcError) and error.code == Code.OUT_OF_RANGE):
                raise
            say("The source compacted revisions that the copy still needed. Starting again.")
    raise MeganodeError(
        f"the source compacted its history under {_COPIES_MAX} copies in a row; stop its clients first"
    )


async def migrate_snapshot(
    path: Path, prefix: bytes, destination: Destination, revision_bump: int, *, allow_empty: bool = False
) -> Migrated:
    """The cluster may have gone on since its snapshot, so the revision is raised as for a restore."""
    replica, leases = etcd_snapshot.read_snapshot(path, prefix)
    if not (allow_empty or any(key != COMPACTOR_KEY for key in replica)):
        which = (
            f"key that begins with {quoted(prefix)}; correct --prefix" if prefix else "data; check the file"
        )
        raise MeganodeError(f"{path} holds no {which}, or pass --allow-empty")
    destination.check(replica)
    _add_ended_leases(replica, leases)
    revision = replica.revision + revision_bump
    if replica.get(COMPACTOR_KEY) is None:
        replica.add([backup.compactor_record(revision)])
    try:
        await destination.write(revision, replica, leases)
        return Migrated(len(replica), len(leases), replica.revision, await destination.commit(revision))
    except BaseException:
        destination.discard()
        raise


async def verify(
    source: EtcdClient, target: EtcdClient, prefix: bytes, *, allow_empty: bool = False
) -> Verified:
    """Compares two running servers, to neither of which any client may be writing."""
    status, theirs = await target.status(), (await source.status()).header
    # Two etcds can share a cluster id, but a copy starts far above its source's revision.
    distance = abs(status.header.revision - theirs.revision)
    if status.header.cluster_id == theirs.cluster_id and distance < REVISION_GAP // 2:
        raise MeganodeError("--from and --to are the same cluster, so comparing them would show nothing")
    # Leases run out at the source first, so it is read last: a key never expires from the copy alone.
    copy = await _copy(target, prefix)
    copied_leases = await _leases(target)
    original = await _copy(source, prefix)
    leases = await _leases(source)
    if not allow_empty:
        await _refuse_if_empty(original, source)

    comparison = Comparison(original)
    comparison.check_records(copy.by_key(), live_leases=leases)
    # A store drops all the keys of a volatile prefix at once, so to lack only some is a real difference.
    dropped = (each for each in status.volatile_prefixes if not any(key.startswith(each) for key in copy))
    volatile_keys = comparison.excuse(tuple(dropped))
    comparison.check_leases(leases, copied_leases)
    comparison.check_revision(copy.revision)
    differences = comparison.finish()
    return Verified(len(original), len(leases), differences.count, differences.examples, volatile_keys)


async def _refuse_if_empty(replica: Replica, source: EtcdClient) -> None:
    if any(key != COMPACTOR_KEY for key in replica):
        return
    prefixes = await list_prefixes(source, _PREFIXES_NAMED_MAX)
    if not (others := [quoted(prefix) for prefix in prefixes if prefix != COMPACTOR_KEY]):
        raise MeganodeError("the source holds no data; check --from, or pass --allow-empty")
    more = " and more" if len(prefixes) == _PREFIXES_NAMED_MAX else ""
    raise MeganodeError(
        f"no key of the source begins with {quoted(replica.prefix)}; correct --prefix, or pass "
        f"--allow-empty. The source has {', '.join(others)}{more}"
    )


class _Follower:
    """Applies the source's events to the copy, and tells when they have stopped."""

    def __init__(
        self, source: EtcdClient, watch: Watch, replica: Replica, clients: ClientDetector | None
    ) -> None:
        self.source, self._clock = source, source.clock
        self.replica = replica
        self._watch = watch
        self._clients = clients

    async def until_alone(self, quiet_s: float, say: Callable[[str], None]) -> None:
        """Returns once the source is quiet and has no other client."""
        await self._until_quiet(quiet_s)
        reported = ""
        while self._clients:
            writes = self.replica.client_writes
            evidence = await self.other_clients() or await self._clients.polling()
            await self.stayed_quiet()
            if self.replica.client_writes != writes:
                await self._until_quiet(quiet_s)
            elif not evidence:
                return
            else:
                if evidence != reported:
                    say(f"Waiting: the source is quiet, but still in use ({evidence}). Stop its clients.")
                reported = evidence
                await self._receive(_RECHECK_S)

    async def other_clients(self) -> str:
        """Describes another client of the source, or returns "" if there is none."""
        if not self._clients:
            return ""
        while not self._watch.is_created:  # or another's stream could be counted as ours
            await self._receive(_PROGRESS_INTERVAL_S / 10)
        return await self._clients.connected()

    async def _until_quiet(self, quiet_s: float) -> None:
        while True:
            writes, deadline = self.replica.client_writes, self._clock.monotonic() + quiet_s
            while self.replica.client_writes == writes and (left_s := deadline - self._clock.monotonic()) > 0:
                await self._receive(left_s)
            if self.replica.client_writes == writes and await self.stayed_quiet():
                return

    async def stayed_quiet(self) -> bool:
        """Catches up with the source, since a silent watch may only be a slow one."""
        writes, revision = self.replica.client_writes, await self.source.revision()
        deadline = self._clock.monotonic() + _CATCH_UP_TIMEOUT_S
        while self.replica.revision < revision and self.replica.client_writes == writes:
            if self._clock.monotonic() > deadline:
                raise MeganodeError(f"the source is at revision {revision}, but its watch stays behind")
            if not await self._receive(_PROGRESS_INTERVAL_S):
                self._watch.request_progress()
        return self.replica.client_writes == writes

    async def _receive(self, timeout_s: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with self._clock.timeout(timeout_s):
                reply = await anext(self._watch)
            self.replica.apply(reply.events)
            self.replica.revision = self._watch.revision
            return True
        return False


async def _cut_over(
    follower: _Follower, destination: Destination, quiet_s: float, say: Callable[[str], None]
) -> Migrated:
    source, replica = follower.source, follower.replica
    while True:
        say(
            "Following. Stop every kube-apiserver now: the cut-over comes once the source has no other "
            f"client, after {quiet_s:g} s with no write."
        )
        await follower.until_alone(quiet_s, say)

        say(f"Quiet at revision {replica.revision}. Checking the copy against the source, and writing it.")
        if (differences := await _check(replica, source)).count:
            raise MeganodeError(f"the source's events do not add up to its keys: {differences}")
        leases = await _leases(source)
        _add_ended_leases(replica, leases)
        migrated = Migrated(len(replica), len(leases), replica.revision, replica.revision + REVISION_GAP)
        await destination.write(migrated.revision, replica, leases)

        if not await follower.other_clients() and await follower.stayed_quiet():
            return migrated
        destination.discard()
        say("A client came back meanwhile, so that copy was discarded.")


def _add_ended_leases(replica: Replica, leases: dict[int, int]) -> None:
    for record in replica.by_key():
        if record.lease:
            leases.setdefault(record.lease, 1)  # It ran out just now. Its keys must still go.


async def _check(replica: Replica, source: EtcdClient) -> Differences:
    comparison = Comparison(replica)
    async for page in _pages(source, replica.prefix, replica.revision):
        comparison.check_records(page.kvs)
    return comparison.finish()


async def _copy(server: EtcdClient, prefix: bytes) -> Replica:
    replica = Replica(prefix)
    async for page in _pages(server, prefix):
        replica.add(page.kvs)
        replica.revision, replica.cluster_id = page.header.revision, page.header.cluster_id
    return replica


def _pages(server: EtcdClient, prefix: bytes, revision: int = 0) -> AsyncIterator[pb.RangeResponse]:
    return server.pages(prefix or b"\0", prefix_end(prefix), revision=revision)


async def _leases(server: EtcdClient) -> dict[int, int]:
    """Each with its whole TTL, which begins again at the destination, as it does when etcd restarts."""
    replies = [await server.lease(lease) for lease in await server.lease_ids()]
    return {reply.ID: reply.grantedTTL for reply in replies if reply.grantedTTL > 0}
