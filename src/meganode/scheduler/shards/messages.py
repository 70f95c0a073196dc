"""What the leader and a shard say to each other, besides offers and reservations. The leader always calls."""

from collections.abc import Awaitable, Callable

import msgspec

from meganode.scheduler.engine import HoldAnswer, HoldRequest, Needs, Shortfall
from meganode.scheduler.gangs.hold_plans import WaitingGang
from meganode.scheduler.partitions import messages as offers
from meganode.scheduler.partitions.messages import Message, Pod, Shape

METHOD = "/meganode.Shard/Call"
MESSAGE_BYTES_MAX = 128 << 20

Call = Callable[[bytes], Awaitable[bytes]]
"""Sends a shard one request. Raises RpcError."""


class Start(Message):
    """Begin the request's epoch, in which these shards share the nodes."""

    shards: list[str]
    took_over: bool
    minor: int
    joined: list[tuple[int, ...]]
    """See `Ring`."""


class Stop(Message):
    """Answered by the epoch that it was in, if no binding of that can still land."""


class Poll(Message):
    """Answered by a Report, as soon as there is news or else after `wait_s`."""

    wait_s: float
    repelling: list[bytes] | None = None
    """All shards' pods with anti-affinity over more than a host. No shard decides until it is told."""
    guests: list[str] | None = None
    """All shards' guests. None unless every shard has answered lately."""
    absent: list[str] = msgspec.field(default_factory=list)
    missed: bool = False
    """Whether a call to this shard has failed since the last poll, so that it must ask again."""
    placeholders: list[str] | None = None
    """After such a call, the shapes whose placeholders are still wanted."""


class GangWant(Message):
    needs: Needs
    peer_nodes: list[str]


class Want(Message):
    """An equivalence class that its home cannot place by itself."""

    shape: Shape
    priority: float
    count: int
    pods: list[list[Pod]] = msgspec.field(default_factory=list)
    """By shape. Empty if they are to stay at home, and only need domains."""
    nominated: dict[str, str] = msgspec.field(default_factory=dict)
    gang: GangWant | None = None
    shares_devices: bool = False
    hold_name: str = ""
    is_trial: bool = False
    """Whether it only asks if a gang would fit. Nothing stays reserved, and nobody is preempted."""
    reservation: str = ""
    """The ID of the one that the pods name."""


class Report(Message):
    minor: int
    is_leaving: bool
    is_outdated: bool = False
    """Whether the epoch must end, since another version of Kubernetes now applies."""
    repelling: list[bytes] | None = None
    """None until it has read its share."""
    guests: list[str] = msgspec.field(default_factory=list)
    wants: list[Want] = msgspec.field(default_factory=list)
    woken: list[str] = msgspec.field(default_factory=list)
    waiting: dict[str, WaitingGang | None] = msgspec.field(default_factory=dict)
    """Changes to its waiting gangs, for which capacity may be held."""
    joined: list[tuple[int, ...]] = msgspec.field(default_factory=list)
    """The slots of nodes that have the same hostname label."""
    divides_host: bool = False
    """Whether some of those have different owners, so that the epoch must end."""
    largest_gang: int = 0
    """The pods of its largest waiting gang. Every call about that gang takes time in proportion."""


class Done(Message):
    """The end of a want."""

    name: str
    placed: int = 0
    nodes: dict[str, str] = msgspec.field(default_factory=dict)
    """Where listed pods were reserved."""
    message: str = ""
    """Why the others fit nowhere. Without it they are tried again."""
    nominations: dict[str, str] | None = None
    shortfall: Shortfall | None = None
    lacks_counts: bool = False
    """Whether they must wait for an absent shard, so that looking for room elsewhere would not help."""
    would_fit: bool = False
    """The answer to a trial."""


class Wake(Message):
    """These shapes may fit now."""

    names: list[str]


class Sync(Message):
    """Answered by the version of the last claim that the shard has seen, or -1 while it binds this pod or
    a write to a claim can still land."""

    key: str


Order = Start | Stop | Poll | Done | Wake | Sync | offers.Request | HoldRequest
Answer = Report | int | offers.Answer | HoldAnswer | None


class Request(msgspec.Struct, array_like=True):
    epoch: str
    stamp: float
    """From the shard's last reply."""
    grant_s: float
    """The shard may bind until its clock shows `stamp` plus this. No two clocks are ever compared."""
    orders: list[Order]


class Reply(msgspec.Struct, array_like=True):
    epoch: str
    last_epoch: str
    """The one that it has stopped, if it is in none."""
    stamp: float
    answers: list[Answer]


encode = msgspec.msgpack.Encoder().encode
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
