"""The calls as gRPC methods. A request is the call's arguments, and both it and the reply are MessagePack."""

from typing import Any, NamedTuple

from meganode.scheduler.offers.calls import Offer, Reservation, Template

SERVER_NAME = "meganode-offers"
"""What a server's certificate must name, since any of several addresses may lead to it."""


class Method(NamedTuple):
    name: str
    request: Any
    reply: Any

    @property
    def path(self) -> str:
        return f"/meganode.offers.v1.Offers/{self.name.capitalize()}"


OFFER = Method("offer", tuple[Template, int], Offer)
RESERVE = Method("reserve", tuple[str, Template, int, float], Reservation)
RENEW = Method("renew", tuple[str, float], Reservation)
COMMIT = Method("commit", tuple[str, float], Reservation)
RELEASE = Method("release", tuple[str], None)
RESERVATIONS = Method("reservations", tuple[()], list[Reservation])
METHODS = (OFFER, RESERVE, RENEW, COMMIT, RELEASE, RESERVATIONS)
