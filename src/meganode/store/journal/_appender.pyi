class Appender:
    """Its thread, in `serve`, reads from the pipe of requests and writes to the pipe of replies."""

    def start(self, requests: int, file: int, parts: tuple[bytes, ...], sync: bool) -> None: ...
    def finish(self, replies: int) -> int:
        """The append's errno, or 0. Call it once the pipe is readable."""
    def serve(self, requests: int, replies: int) -> None: ...
