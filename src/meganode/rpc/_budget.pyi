from meganode.rpc.http_server import HttpLimits

class Budget:
    large_bytes: int
    unread_bytes: int
    def __init__(self, limits: HttpLimits) -> None: ...
