class Appender:
    error: int
    """The errno of the last append, or 0."""
    def prepare(self, file: int, parts: tuple[bytes, ...], sync: bool) -> None: ...
    def serve(self, requests: int, replies: int) -> None:
        """Does the prepared append for each byte read from one pipe, and answers on the other."""
