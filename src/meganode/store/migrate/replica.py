"""A copy of a server's keys, kept in step by its events, and the comparison of two copies. No I/O."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from meganode.etcd import etcd_pb2 as pb

_EXAMPLES_MAX = 10
_FIELDS = ("value", "create_revision", "mod_revision", "version", "lease")


class Replica:
    def __init__(self, prefix: bytes) -> None:
        self.prefix = prefix
        self.revision = 0
        self.cluster_id = 0  # the source's, if it is running
        # Clients' writes, to any key. Leases go on expiring after every client has stopped.
        self.client_writes = 0
        self._encoded: dict[bytes, bytes] = {}  # a decoded message is several times the size

    def __len__(self) -> int:
        return len(self._encoded)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._encoded)

    @property
    def encoded_bytes(self) -> int:
        return sum(map(len, self._encoded.values()))

    def get(self, key: bytes) -> pb.KeyValue | None:
        encoded = self._encoded.get(key)
        return None if encoded is None else pb.KeyValue.FromString(encoded)

    def add(self, records: Iterable[pb.KeyValue]) -> None:
        self._encoded.update((record.key, record.SerializeToString()) for record in records)

    def apply(self, events: Iterable[pb.Event]) -> None:
        for event in events:
            if event.type == pb.Event.PUT:
                self.client_writes += 1
                if event.kv.key.startswith(self.prefix):
                    self.add([event.kv])
            elif (deleted := self.get(event.kv.key)) is not None:
                self.client_writes += not deleted.lease
                del self._encoded[deleted.key]

    def by_key(self) -> Iterator[pb.KeyValue]:
        return (pb.KeyValue.FromString(self._encoded[key]) for key in sorted(self._encoded))

    def by_revision(self) -> Iterator[pb.KeyValue]:
        ordered = sorted(
            self._encoded.values(), key=lambda record: pb.KeyValue.FromString(record).mod_revision
        )
        return map(pb.KeyValue.FromString, ordered)


@dataclass
class Differences:
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, description: str) -> None:
        self.count += 1
        if len(self.examples) < _EXAMPLES_MAX:
            self.examples.append(description)

    def __str__(self) -> str:
        unnamed = self.count - len(self.examples)
        return "; ".join(self.examples) + (f"; and {unnamed:,} more" if unnamed else "")


class Comparison:
    """Takes a copy's records a page at a time. Values are never quoted: some are secrets."""

    def __init__(self, original: Replica) -> None:
        self._original = original
        self._unseen = set(original)
        self._differences = Differences()

    def check_records(self, copied: Iterable[pb.KeyValue], live_leases: Container[int] | None = None) -> None:
        """With `live_leases`, the copy may still hold keys whose lease has since run out at the original."""
        for record in copied:
            self._unseen.discard(record.key)
            original = self._original.get(record.key)
            if original is None:
                if live_leases is None or not record.lease or record.lease in live_leases:
                    self._differences.add(f"{quoted(record.key)} is only in the copy")
            elif changed := [name for name in _FIELDS if getattr(record, name) != getattr(original, name)]:
                self._differences.add(f"{quoted(record.key)} differs in {', '.join(changed)}")

    def excuse(self, prefixes: tuple[bytes, ...]) -> int:
        """The copy may lack the keys under these prefixes. Returns how many it does."""
        excused = {key for key in self._unseen if key.startswith(prefixes)}
        self._unseen -= excused
        return len(excused)

    def check_leases(self, original: Mapping[int, int], copied: Mapping[int, int]) -> None:
        for lease, ttl_s in original.items():
            if lease not in copied:
                self._differences.add(f"lease {lease:x} is missing")
            elif copied[lease] < ttl_s:
                self._differences.add(f"lease {lease:x} lasts {copied[lease]} s, not {ttl_s} s")

    def check_revision(self, copied: int) -> None:
        if copied < self._original.revision:
            self._differences.add(f"the revision would go back from {self._original.revision} to {copied}")

    def finish(self) -> Differences:
        for key in sorted(self._unseen):
            self._differences.add(f"{quoted(key)} is missing")
        self._unseen.clear()
        return self._differences


def quoted(key: bytes) -> str:
    return repr(key)[1:]
