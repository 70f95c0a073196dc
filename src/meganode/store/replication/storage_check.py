"""Checks that the members share one `--snapshots` location, since the journal is trimmed behind snapshots.

- A standby writes a probe file, the leader reads it and writes a reply file, and the standby reads that. This
  happens with each new leader and after each snapshot. A member that fails its first exchange exits.
- In the same call, the standby says which snapshot it has read. The journal is trimmed only behind a snapshot
  that a majority of the members have read.
- The first leader writes a marker file, so that a member that starts alone can tell if its location is wrong.
- A leader that misses a probe writes a refusal file, so that even after a restart it does not count itself
  alone as a majority.
"""

import asyncio
import contextlib
import logging
import math
from random import Random

from meganode.errors import MeganodeError
from meganode.etcd.errors import EtcdError
from meganode.rpc.channel import Channel
from meganode.rpc.server import Call, Handler
from meganode.rpc.status import Code, RpcError
from meganode.store.formats_pb2 import LeaderRecord, StorageCheckRequest, StorageCheckResponse
from meganode.store.journal.disk import Files
from meganode.store.journal.frames import CorruptionError
from meganode.store.journal.shared import SharedJournal
from meganode.store.replication import snapshot_store
from meganode.store.replication.leader_proxy import LeaderProxy
from meganode.store.replication.timing import Timing
from meganode.store.server.handlers import Method
from meganode.store.server.member_status import PASSING, Check, CheckResult, MemberStatus, failing
from meganode.store.snapshot import snapshot_files

_PATH = "/meganode.Member/Share"
_ANSWERS_MAX = 64  # under way at once
_SAME_PLACE = "Every member needs the same --snapshots, on storage that they share"

_log = logging.getLogger(__name__)


class SharedStorageCheck:
    def __init__(
        self, files: Files, journal: SharedJournal, proxy: LeaderProxy, status: MemberStatus, random: Random
    ) -> None:
        self._files = files
        self._journal = journal
        self._proxy = proxy
        self._status = status
        self._random = random
        self._has_marker = False  # the marker file is in our location
        self._is_admitted = False  # we have led with the marker, or exchanged files with a leader
        self._has_handed_over = False
        self._snapshot_read = ""  # the name of the latest manifest that we have read
        self._files_seen: set[str] = set()  # the files of that snapshot
        # What standbys have told us as their leader, by member ID.
        self._readers: dict[int, str] = {}  # the manifest that each has read
        self._not_sharing: dict[int, StorageCheckRequest] = {}  # those whose probe we did not find
        self._has_refused = False  # we missed a probe, and have found none since
        self._answers: set[asyncio.Task[None]] = set()

    def methods(self) -> dict[str, Handler]:
        return {_PATH: Method(StorageCheckRequest, self._answer_soon)}

    async def run(self, timing: Timing) -> None:
        """Checks whenever the leader, the snapshot or the marker changes, and retries until all is well."""
        clock, status = timing.clock, self._status
        checked, retry_at, has_passed = None, math.inf, False
        while True:
            record = self._journal.leader_record
            can_forward = status.leader_id and status.checks[Check.FORWARD] is PASSING
            leader = self._proxy.leader if can_forward else None
            subject = status.is_leader, leader, record.snapshot.manifest, record.has_marker
            if (status.is_leader or leader) and (subject != checked or clock.monotonic() >= retry_at):
                checked, retry_at = subject, clock.monotonic() + timing.retry_s
                check = self._check_as_standby(leader, record) if leader else self._check_as_leader(record)
                try:
                    result = await check
                except (OSError, RpcError) as error:
                    # An outage of the storage is no reason for every member to leave the service.
                    if isinstance(error, PermissionError) or not has_passed:
                        cause = f"cannot check {self._files.describe('')}: {error}"
                        status.report(Check.SNAPSHOTS, failing(cause))
                else:
                    status.report(Check.SNAPSHOTS, result)
                    if result is PASSING:
                        has_passed, lacks_marker = True, record.has_marker and not self._has_marker
                        if not lacks_marker and self._snapshot_read == record.snapshot.manifest:
                            retry_at = math.inf
            await clock.sleep(timing.poll_s)

    async def raise_if_wrong_location(self, damage: CorruptionError) -> None:
        """For a member that cannot load a snapshot: a wrong `--snapshots` is a likelier cause than damage."""
        if self._journal.leader_record.has_marker and not await self._look_for_marker():
            raise MeganodeError(
                f"this cluster's snapshots are not in {self._files.describe('')} ({damage.finding}). "
                f"{_SAME_PLACE}. If they are lost, restore a backup with `meganode restore`"
            )

    # As a standby

    async def _check_as_standby(self, leader: Channel, record: LeaderRecord) -> CheckResult:
        await self._look_for_marker()
        await self._read_snapshot(record)
        response = await self._exchange(leader, record)
        if response.found:
            self._is_admitted = True
            return PASSING
        place = self._files.describe("")
        cause = f"this member and the leader at {leader.url} do not see each other's files in {place}. "
        # If only we have the marker, the mistake is the leader's, and it will hand over.
        if not self._is_admitted and (response.has_marker or not self._has_marker):
            raise MeganodeError(cause + _SAME_PLACE)
        return failing(cause + _SAME_PLACE)

    async def _exchange(self, leader: Channel, record: LeaderRecord) -> StorageCheckResponse:
        probe = snapshot_store.probe_name(record, self._random.getrandbits(64))
        request = StorageCheckRequest(
            member=self._status.me.id,
            probe=probe,
            snapshot=self._snapshot_read,
            has_marker=self._has_marker,
        )
        try:
            await self._write(probe)
            response = StorageCheckResponse.FromString(await leader.unary(_PATH, request.SerializeToString()))
            response.found = response.found and await self._can_read(snapshot_store.reply_name(probe))
            if not response.found and not await self._can_read(probe):
                raise OSError("a file that was just written has gone")  # the leader cleaned it up
        except RpcError as error:
            if error.code != Code.UNIMPLEMENTED:
                raise
            # In a rolling upgrade the leader is the last to learn this call.
            if self._snapshot_read != record.snapshot.manifest:
                raise OSError("the latest snapshot cannot be read") from None
            return StorageCheckResponse(found=True)
        finally:
            await self._remove(probe, snapshot_store.reply_name(probe))
        return response

    # As the leader

    @property
    def most_have_read(self) -> bool:
        """Whether the latest snapshot would outlive this member's machine, so far as anyone can tell."""
        latest = self._journal.leader_record.snapshot.manifest
        readers = {member for member, name in self._readers.items() if name == latest}
        return not latest or (self._snapshot_read == latest and self._is_majority(readers))

    @property
    def is_waiting_for_readers(self) -> bool:
        latest = self._journal.leader_record.snapshot.manifest
        return self._snapshot_read == latest and not self.most_have_read

    def should_hand_over(self) -> bool:
        """Whether our location is the wrong one. It is true only once, so that the lead cannot circle."""
        others = self._status.others
        rivals = [
            self._not_sharing[peer.id] for peer in others if peer.can_lead and peer.id in self._not_sharing
        ]
        is_outvoted = 2 * len(rivals) > 1 + len(others)
        only_they_have_marker = not self._has_marker and any(request.has_marker for request in rivals)
        if self._has_handed_over or not (is_outvoted or only_they_have_marker):
            return False
        self._has_handed_over = True
        return True

    def _is_majority(self, agreeing: set[int]) -> bool:
        """Whether we and these members are a majority. One that we refused has exited, but still counts."""
        others = len(agreeing | {peer.id for peer in self._status.others})
        if self._has_refused or not self._has_marker:
            others = max(others, 1)
        return 2 * (1 + len(agreeing)) > 1 + others

    async def _check_as_leader(self, record: LeaderRecord) -> CheckResult:
        marker = snapshot_store.marker_name(record)
        if await self._can_read(snapshot_store.refusal_name(record)):
            self._has_refused = True
        await self._read_snapshot(record)
        if not await self._look_for_marker():
            if record.has_marker and not self._is_majority(set(self._readers)):
                return failing(
                    f"{self._files.describe(marker)} is missing, so this is not where the cluster has kept "
                    f"its snapshots. {_SAME_PLACE}. If that place is lost, start a second member, "
                    "or create this file"
                )
            await self._write(marker)
            if not await self._look_for_marker():
                raise OSError(f"{marker} was written, but cannot be read")
        elif not self._is_admitted:
            probe = snapshot_store.probe_name(record, self._random.getrandbits(64))
            await self._write(probe)
            await self._remove(probe)
        if not record.has_marker:
            await self._journal.record_marker()
        self._is_admitted = True
        return PASSING

    def _answer_soon(self, call: Call, request: StorageCheckRequest) -> None:
        if not snapshot_store.is_probe(request.probe):
            raise RpcError(Code.INVALID_ARGUMENT, "meganode: that is not the name of a probe")
        if len(self._answers) >= _ANSWERS_MAX:
            raise EtcdError.TOO_MANY_REQUESTS.exception()
        answer = asyncio.create_task(self._answer(call, request))
        self._answers.add(answer)
        answer.add_done_callback(self._answers.discard)

    async def _answer(self, call: Call, request: StorageCheckRequest) -> None:
        refusal = snapshot_store.refusal_name(self._journal.leader_record)
        try:
            found = await self._can_read(request.probe)
            await self._write(snapshot_store.reply_name(request.probe) if found else refusal)
            if found and self._has_refused:
                await self._remove(refusal)
        except OSError as error:
            call.fail(Code.UNAVAILABLE, f"the leader cannot use its own --snapshots: {error}")
            return
        if not found and request.member not in self._not_sharing:
            _log.error(
                "member %x does not share %s. %s", request.member, self._files.describe(""), _SAME_PLACE
            )
        # Only those that are listed are remembered, or members that come and go would add up.
        listed = {peer.id for peer in self._status.others} - {request.member}
        self._readers = {member: name for member, name in self._readers.items() if member in listed}
        self._not_sharing = {member: said for member, said in self._not_sharing.items() if member in listed}
        if found:
            self._readers[request.member] = request.snapshot
        else:
            self._not_sharing[request.member] = request
        self._has_refused = not found
        call.reply(StorageCheckResponse(found=found, has_marker=self._has_marker).SerializeToString())

    # The files

    async def _read_snapshot(self, record: LeaderRecord) -> None:
        """Reads the latest manifest and opens its files. The leader has read every byte of them back."""
        name = record.snapshot.manifest
        if name not in ("", self._snapshot_read):
            with contextlib.suppress(CorruptionError):
                manifest = await self._files.off_loop(snapshot_files.read_manifest, self._files, name)
                files = {entry.name for entry in snapshot_files.all_files(manifest)}
                for file in files - self._files_seen:
                    if not await self._can_read(file):
                        return
                self._snapshot_read, self._files_seen = name, files

    async def _look_for_marker(self) -> bool:
        has_marker = await self._can_read(snapshot_store.marker_name(self._journal.leader_record))
        if self._has_marker and not has_marker:
            self._readers = {}  # they shared the location that we had before
        self._has_marker = has_marker
        return has_marker

    async def _can_read(self, name: str) -> bool:
        try:
            await self._files.off_loop(lambda: self._files.read(name).close())
        except FileNotFoundError:
            return False
        return True

    async def _write(self, name: str) -> None:
        await self._files.off_loop(snapshot_store.write_file, self._files, name, b"")

    async def _remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(OSError):  # what is left goes with the old snapshots
                await self._files.off_loop(self._files.remove, name)
