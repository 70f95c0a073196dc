import ssl

from meganode.rpc._call import Handler
from meganode.rpc._http import HttpSession
from meganode.rpc._share import Share
from meganode.rpc.server import Server

class Route:
    def __init__(self, path: str, handler: Handler) -> None: ...
    @property
    def started(self) -> int: ...
    @property
    def handled(self) -> list[int]: ...

class ServerConnection(HttpSession):
    routes: tuple[Route, ...]
    def __init__(self, server: Server, context: ssl.SSLContext | None) -> None: ...
    def join(self, share: Share) -> None:
        """From now on, all its work is done in this share's turns."""
