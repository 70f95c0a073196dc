"""What a parent may ask of a cell. Every call is idempotent.

             reserve           commit                release, or the deadline
    UNKNOWN ---------> HELD ----------> COMMITTED ----------------------------> ENDED
       |                 `--------------------------------------------------------^
       `---- no room --> REFUSED

An ID is used once: after REFUSED or ENDED it holds nothing again, so the asker goes round with a new one.
"""

import re
from enum import StrEnum
from typing import Protocol

import msgspec

from meganode.kube.types import objects_pb2 as pb
from meganode.rpc.status import Code, RpcError

RESERVATION_ANNOTATION = "cells.meganode/reservation"
"""On a pod, the ID of the reservation whose room it takes."""

PODS_MAX = 1_000_000
HOLD_MAX_S = 600
RESERVATIONS_MAX = 1024
MESSAGE_BYTES_MAX = 2 << 20
MESSAGE_LENGTH_MAX = 1024

_ID = re.compile(r"[!-~]{1,253}")


class Template(msgspec.Struct, frozen=True):
    """Pods that do not exist yet. The cell applies its own defaults."""

    namespace: str
    value: bytes
    """A PodTemplateSpec, as protobuf."""

    @classmethod
    def of(cls, namespace: str, template: pb.PodTemplateSpec) -> "Template":
        return cls(namespace, template.SerializeToString(deterministic=True))


class Offer(msgspec.Struct, frozen=True):
    count: int
    """How many fit now without evicting any pod, up to the limit that was asked."""
    message: str = ""
    """Why no more do. It is empty if the limit was reached."""


class State(StrEnum):
    HELD = "Held"
    COMMITTED = "Committed"
    REFUSED = "Refused"
    ENDED = "Ended"
    """It was released, or has lapsed."""
    UNKNOWN = "Unknown"
    """It was never made, ended long ago, or was lost when the scheduler restarted or failed over."""


class Reservation(msgspec.Struct, frozen=True):
    id: str
    state: State
    count: int = 0
    """The pods that it was made for."""
    held: int = 0
    """Those of them that have yet to take their room."""
    remaining_s: float = 0.0
    message: str = ""
    """Why it was refused, or has ended."""

    @property
    def stands(self) -> bool:
        return self.state in (State.HELD, State.COMMITTED)


class Offers(Protocol):
    """Every failure is an RpcError.

    INVALID_ARGUMENT will not pass with time. After any other the call may have had its effect, and may
    be repeated.
    """

    async def offer(self, template: Template, limit: int) -> Offer:
        """Changes nothing. Room that is reserved, even by the asker, is not offered."""

    async def reserve(self, id: str, template: Template, count: int, hold_s: float) -> Reservation:
        """Holds room for all the pods or for none, for `hold_s` from now. A repeat only renews it."""

    async def renew(self, id: str, hold_s: float) -> Reservation:
        """Makes it last at least `hold_s` from now, if it stands. With 0, this only looks."""

    async def commit(self, id: str, hold_s: float) -> Reservation:
        """The same, and says that the pods are coming. They name it in RESERVATION_ANNOTATION."""

    async def release(self, id: str) -> None:
        """Frees the room that no pod has taken. A `reserve` that arrives later holds nothing."""

    async def reservations(self) -> list[Reservation]:
        """Those that stand."""


def check(id: str = "-", count: int = 1, hold_s: float = 0) -> None:
    """Raises INVALID_ARGUMENT for arguments that are beyond the limits."""
    if not _ID.fullmatch(id):
        problem = "a reservation's ID must be 1 to 253 printable ASCII characters, with no space"
    elif not 1 <= count <= PODS_MAX:
        problem = f"the number of pods must be from 1 to {PODS_MAX:,}, not {count:,}"
    elif not 0 <= hold_s <= HOLD_MAX_S:
        problem = f"room is held for 0 to {HOLD_MAX_S} s at a time, not {hold_s:g} s"
    else:
        return
    raise RpcError(Code.INVALID_ARGUMENT, problem)


def shortened(message: str) -> str:
    """A fit error names each distinct taint, and so could grow with the nodes."""
    return message if len(message) <= MESSAGE_LENGTH_MAX else f"{message[: MESSAGE_LENGTH_MAX - 4]} ..."
