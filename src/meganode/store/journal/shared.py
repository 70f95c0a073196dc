"""The journal that several stores share, over any engine.

The engine holds one leader record. Every step is a compare-and-swap of the record that this member last saw:

    serial  leader  term  position
    7       A       1     3          A appended entry 3, and then froze
    8       B       2     3          B applied entry 3, saw no change for an election timeout, and claimed
    9       B       2     4          B appended entry 4
                                     A thaws, and its next swap fails because it expects serial 7

So a deposed leader can commit nothing. Clocks decide only when to try, never whether it is safe.
"""

import asyncio
import struct
from collections.abc import AsyncIterator
from random import Random

from google_crc32c import value as crc32c

from meganode.runtime.clock import REAL_CLOCK, Clock
from meganode.store.formats_pb2 import LeaderRecord, Peer, SnapshotRef
from meganode.store.journal.engine import ENTRY_BYTES_MAX, EngineError, JournalEngine
from meganode.store.journal.frames import FIRST_VERSION, CorruptionError, check_version

# Before each value in the engine: a CRC-32C of the rest, the format version, and whether a batch ends here.
_CRC = struct.Struct("<I")
_FLAGS = struct.Struct("<B?")
_RETRY_PAUSE_S = 0.05
JOINED_AT_ONCE_BYTES_MAX = 16 << 20


async def _join(parts: tuple[bytes, ...]) -> bytes:
    if sum(map(len, parts)) > JOINED_AT_ONCE_BYTES_MAX:
        return await asyncio.to_thread(b"".join, parts)  # which lets go of the GIL
    return b"".join(parts)


class NotLeaderError(OSError):
    pass


class JournalTrimmedError(Exception):
    """The batches that a standby needs next are no longer in the journal."""


def wrap(payload: bytes, ends_batch: bool = True, version: int = FIRST_VERSION) -> bytes:
    body = _FLAGS.pack(version, ends_batch) + payload
    return _CRC.pack(crc32c(body)) + body


def unwrap(value: bytes, place: str) -> tuple[bytes, bool]:
    body = value[_CRC.size :]
    if len(body) < _FLAGS.size or _CRC.pack(crc32c(body)) != value[: _CRC.size]:
        raise CorruptionError(place, "it fails its checksum")
    version, ends_batch = _FLAGS.unpack_from(body)
    check_version(place, version)
    return body[_FLAGS.size :], ends_batch


class SharedJournal:
    is_shared = True

    def __init__(
        self, engine: JournalEngine, retry_s: float, random: Random, clock: Clock = REAL_CLOCK
    ) -> None:
        """A write is retried for `retry_s` before its outcome counts as unknown."""
        self._engine = engine
        self._retry_s = retry_s
        self._clock = clock
        self._writer = random.getrandbits(64)
        self._stored: bytes | None = None
        self._lock = asyncio.Lock()
        self._cut = SnapshotRef()
        self.leader_record = LeaderRecord()
        """As last read or written. It is replaced, never changed."""
        self.is_leading = False
        self.written_at = 0.0

    @property
    def position(self) -> int:
        return self.leader_record.position

    @property
    def size(self) -> int:
        return self.leader_record.written_bytes - self.leader_record.snapshot.written_bytes

    @property
    def kept_bytes(self) -> int:
        """How much of the journal the engine must hold."""
        return self.leader_record.written_bytes - self.leader_record.previous_snapshot.written_bytes

    # For every member

    async def refresh(self) -> bool:
        """Reads the leader record, and returns whether there is one."""
        async with self._lock:
            while not self.is_leading:
                stored = await self._engine.read_record()
                if stored is None:
                    return False
                payload, _ = unwrap(stored, f"the leader record in {self._engine.name}")
                record, known = LeaderRecord.FromString(payload), self.leader_record
                if record.serial >= known.serial or record.rewinds > known.rewinds:
                    self.leader_record, self._stored = record, stored
                    break
                # The engine has gone back, as PostgreSQL does if it fails over to a lagging replica.
                # Members that did not see it must hear of it, and nobody may go on leading.
                record.rewinds, record.serial = known.rewinds + 1, known.serial + 1
                record.ClearField("leader")
                await self._engine.compare_and_swap(stored, wrap(record.SerializeToString()))
        return True

    async def create(self, record: LeaderRecord) -> None:
        """Does nothing if another member was quicker."""
        await self._engine.compare_and_swap(None, wrap(record.SerializeToString()))

    async def replay(self, after: int) -> AsyncIterator[tuple[int, str, bytes]]:
        through, rewinds = self.position, self.leader_record.rewinds
        pieces: list[bytes] = []
        while after < through:
            entries = await self._engine.entries(after, through)
            for index, entry in entries or [(0, b"")]:
                place = f"entry {after + 1} in {self._engine.name}"
                if index != after + 1:
                    await self.refresh()
                    record = self.leader_record
                    if after < record.previous_snapshot.position or rewinds != record.rewinds:
                        raise JournalTrimmedError
                    raise CorruptionError(place, "it is missing")
                piece, ends_batch = unwrap(entry, place)
                pieces.append(piece)
                after = index
                if ends_batch:
                    yield index, place, b"".join(pieces)
                    pieces.clear()

    async def claim(self, seen: LeaderRecord, claimant: Peer, volatile: list[bytes] | None = None) -> bool:
        """Takes the lead if the leader record is still exactly as it was seen."""
        async with self._lock:
            if seen != self.leader_record:
                return False
            try:
                await self._update(LeaderRecord(term=seen.term + 1), leader=claimant, volatile=volatile)
            except NotLeaderError:
                return False
            return True

    # For the leader

    async def append(self, *parts: bytes, sync: bool = True, version: int = FIRST_VERSION) -> None:
        batch = await _join(parts)
        # Nobody reads past the leader record's position, and a successor writes over what lies there. So a
        # batch of several entries commits with its last.
        async with self._lock:
            self._require_lead()
            index, written_bytes = self.position, self.leader_record.written_bytes + len(batch)
            for start in range(0, len(batch), ENTRY_BYTES_MAX):
                index += 1
                is_last = start + ENTRY_BYTES_MAX >= len(batch)
                changes = (
                    LeaderRecord(position=index, written_bytes=written_bytes) if is_last else LeaderRecord()
                )
                entry = wrap(batch[start : start + ENTRY_BYTES_MAX], is_last, version)
                await self._update(changes, index, entry)

    async def confirm(self) -> None:
        # A write, not a read: a database primary that has itself been replaced still answers reads.
        async with self._lock:
            self._require_lead()
            await self._update(LeaderRecord())

    async def sync(self) -> None:
        """The engine has made each append durable already."""

    async def cut(self) -> None:
        self._cut = SnapshotRef(position=self.position, written_bytes=self.leader_record.written_bytes)

    async def publish(self, manifest_name: str, keep_previous: bool = False) -> None:
        """Makes the snapshot taken at the last cut the latest. The one that was becomes the previous one."""
        async with self._lock:
            self._require_lead()
            self._cut.manifest = manifest_name
            previous = self.leader_record.previous_snapshot if keep_previous else self.leader_record.snapshot
            await self._update(LeaderRecord(snapshot=self._cut, previous_snapshot=previous))

    async def drop_previous_snapshot(self, snapshot: SnapshotRef) -> None:
        """Lets the journal be trimmed behind this snapshot, if it is still the latest."""
        async with self._lock:
            self._require_lead()
            if snapshot == self.leader_record.snapshot:
                await self._update(LeaderRecord(previous_snapshot=snapshot))

    async def record_marker(self) -> None:
        async with self._lock:
            self._require_lead()
            await self._update(LeaderRecord(has_marker=True))

    async def trim(self, through: int) -> None:
        await self._engine.discard(through)

    async def resign(self) -> None:
        async with self._lock:
            if self.is_leading:
                await self._update(LeaderRecord(), leader=Peer())
                self.is_leading = False

    def close(self) -> None:
        self.is_leading = False

    def _require_lead(self) -> None:
        if not self.is_leading:
            raise NotLeaderError("this member no longer leads")

    async def _update(
        self,
        changes: LeaderRecord,
        index: int = 0,
        entry: bytes = b"",
        leader: Peer | None = None,
        volatile: list[bytes] | None = None,
    ) -> None:
        """Swaps in the next leader record, or raises NotLeaderError if another member has written one."""
        record = LeaderRecord.FromString(self.leader_record.SerializeToString())
        record.MergeFrom(changes)
        if leader is not None:
            record.leader.CopyFrom(leader)
        if volatile is not None:
            record.volatile_prefixes[:] = volatile
        # Until we know that it worked, including if we are cancelled, we do not lead.
        self.is_leading = False
        record.writer = self._writer
        old, deadline = self._stored, self._clock.monotonic() + self._retry_s
        record.serial += 1
        while True:
            new = wrap(record.SerializeToString())
            try:
                # Repeating a swap is safe: of all the attempts, at most one can succeed.
                if await self._engine.compare_and_swap(old, new, index, entry):
                    break
                if await self._engine.read_record() != new:
                    raise NotLeaderError("another member has taken the lead")
            except EngineError:
                if self._clock.monotonic() >= deadline:
                    raise
                await self._clock.sleep(_RETRY_PAUSE_S)
            else:
                # An attempt that we gave up on did land. Only a swap that the engine acknowledges
                # shows that it is as durable as the engine can make it.
                old, index, entry = new, 0, b""
                record.serial += 1
        self.leader_record, self._stored, self.is_leading = record, new, True
        self.written_at = self._clock.monotonic()
