import ssl

from meganode.rpc._call import Handler
from meganode.rpc._turns import TurnTakingSession
from meganode.rpc.server import Server

class Route:
    def __init__(self, path: str, handler: Handler) -> None: ...
    @property
    def started(self) -> int: ...
    @property
    def handled(self) -> list[int]: ...

class ServerConnection(TurnTakingSession):
    routes: tuple[Route, ...]
    def __init__(self, server: Server, context: ssl.SSLContext | None) -> None: ...
