"""Finds out whether a server still has clients, which silence alone cannot show.

A kube-apiserver writes to its main store every 10 s, but may leave an override's store alone for hours. It
always holds watches there, though, unless that store has only Events. Those it polls.
"""

import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meganode.errors import MeganodeError
from meganode.etcd import etcd_pb2 as pb
from meganode.etcd.client import EtcdClient, prefix_end
from meganode.store.migrate import prefixes
from meganode.store.migrate.metrics import Activity, ask_activity, is_tenant, read_activity

# kube-apiserver asks each of its stores for its Status every 30 to 45 s.
POLL_GAP_S = 50.0

_CHECK_INTERVAL_S = 1.0
_API_SERVER_LEASES = b"/registry/masterleases/"


@dataclass(frozen=True)
class Access:
    urls: Sequence[str]
    tls: ssl.SSLContext | None
    http_tls: ssl.SSLContext | None  # the same, but offering HTTP/1.1
    path_prefix: str = ""  # with which an operator names a tenant

    def client_of(self, url: str) -> EtcdClient:
        return EtcdClient(url, self.tls, timeout_s=10, retry_s=0, path_prefix=self.path_prefix)


class ClientDetector:
    """`connected` and `polling` describe the client that they found, or return "" if there is none."""

    def __init__(
        self, source: EtcdClient, access: Access, say: Callable[[str], None], poll_gap_s: float = POLL_GAP_S
    ) -> None:
        self._source = source
        self._access = access
        self._say = say
        self._poll_gap_s = poll_gap_s
        self._members: list[str] = []  # empty if their metrics cannot be read
        self._has_only_events = self._is_tenant = False

    async def prepare(self) -> None:
        """Raises if there will be no way to tell, before anyone stops their API servers."""
        self._has_only_events = await prefixes.has_only_events(self._source)
        try:
            self._is_tenant = await is_tenant(self._source)
            self._members = await self._find_members()
            await self._activity()
        except MeganodeError as error:
            self._members = []
            if not await self._api_server_leases():
                raise MeganodeError(
                    f"there is no telling whether the source still has clients: {error}. Give the URL of "
                    "every member to --from, or stop every client yourself and pass --writers-stopped"
                ) from None

    async def connected(self) -> str:
        """The caller must have one watch stream open."""
        if not self._members:
            leases = await self._api_server_leases()
            return f"API servers that hold a lease: {leases}" if leases else ""
        others = (await self._activity()).watch_streams - 1
        return f"watch streams of other clients: {others:,}" if others > 0 else ""

    async def polling(self) -> str:
        """The caller must make no call meanwhile."""
        if not (self._members and self._has_only_events):
            return ""
        self._say(f"The source has only Events. Waiting {self._poll_gap_s:g} s to see that nobody polls it.")
        clock = self._source.clock
        before, deadline = await self._activity(), clock.monotonic() + self._poll_gap_s
        while clock.monotonic() < deadline:
            await clock.sleep(min(_CHECK_INTERVAL_S, self._poll_gap_s))
            if (await self._activity()).calls != before.calls:
                return "calls from another client"
        return ""

    async def _activity(self) -> Activity:
        members = [await self._activity_at(url) for url in self._members]
        return Activity(sum(each.watch_streams for each in members), sum(each.calls for each in members))

    async def _activity_at(self, url: str) -> Activity:
        if not self._is_tenant:
            return await read_activity(url, self._access.http_tls)
        async with self._access.client_of(url) as member:
            return await ask_activity(member)

    async def _api_server_leases(self) -> int:
        request = pb.RangeRequest(
            key=_API_SERVER_LEASES, range_end=prefix_end(_API_SERVER_LEASES), count_only=True
        )
        return (await self._source.range(request)).count

    async def _find_members(self) -> list[str]:
        """A URL for each member: one that the user gave, or else one that it advertises."""
        listed = await self._source.call(
            "Cluster/MemberList", pb.MemberListRequest(), pb.MemberListResponse, repeatable=True
        )
        found = {await self._member_at(url): url for url in self._access.urls}
        for member in listed.members:
            for url in member.clientURLs:
                if member.ID not in found:
                    found.setdefault(await self._member_at(url), url)
            if member.clientURLs and member.ID not in found:
                raise MeganodeError(f"its member {member.name} does not answer at {member.clientURLs[0]}")
        return [found[member.ID] for member in listed.members if member.ID in found]

    async def _member_at(self, url: str) -> int | None:
        try:
            async with self._access.client_of(url) as member:
                return (await member.status()).header.member_id
        except MeganodeError:
            return None
