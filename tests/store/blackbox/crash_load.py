"""Clients that work until the store dies under them, and then check it against all that it had told them."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from aetcd import rpc as pb

from tests.support.store.independent_client import COMPACTED, guarded, outcome, under

PREFIX = b"/registry/"
_MARKER = PREFIX + b"markers/last"


class Writer:
    """The only writer of its keys, with one request in flight: so at most one outcome is ever unknown."""

    def __init__(self, name, rng):
        self.keys = [
            PREFIX + b"%s/%s/%d" % (kind, name, n) for kind in (b"pods", b"events") for n in range(6)
        ]
        self._rng = rng
        self._records = {}
        self._lease = 0
        self._in_doubt = {}
        self.revisions = []

    def work(self, client):
        while True:
            self._rng.choices([self._write_one, self._write_several, self._replace_lease], [20, 5, 1])[0](
                client
            )

    def check(self, client, stored):
        mine = {key: stored[key] for key in self.keys if key in stored}
        if mine != self._records:
            changed = [mine[key].mod_revision for key in self._in_doubt if key in mine]
            self._apply(max(changed, default=0))
            assert mine == self._records, (
                "neither the acknowledged state, nor that and the whole last request"
            )
        self._in_doubt = {}
        attached = sorted(key for key, record in mine.items() if record.lease)
        if attached:
            assert sorted(client.time_to_live(self._lease).keys) == attached
        else:
            self._lease = 0  # Its revocation may be what was cut off.

    def _change(self):
        if self._rng.random() < 0.2:
            return None, 0
        return self._rng.randbytes(self._rng.choice([10, 500, 5000])), self._rng.choice([0, self._lease])

    def _write_one(self, client):
        key, (value, lease) = self._rng.choice(self.keys), self._change()
        request = guarded(key, self._records.get(key, pb.KeyValue()).mod_revision, value, lease)
        self._in_doubt = {key: (value, lease)}
        reply = client.txn(request)
        assert reply.succeeded
        self._acknowledge(reply)

    def _write_several(self, client):
        self._in_doubt = {key: self._change() for key in self._rng.sample(self.keys, 4)}
        operations = [guarded(key, 0, *change).success[0] for key, change in self._in_doubt.items()]
        self._acknowledge(client.txn(pb.TxnRequest(success=operations)))

    def _replace_lease(self, client):
        if self._lease:
            self._in_doubt = {key: (None, 0) for key, record in self._records.items() if record.lease}
            self._acknowledge(client.revoke(self._lease))
        self._lease = client.grant(3600)

    def _acknowledge(self, reply):
        if any(value is not None or key in self._records for key, (value, _) in self._in_doubt.items()):
            self.revisions.append(reply.header.revision)
        self._apply(reply.header.revision)

    def _apply(self, revision):
        for key, (value, lease) in self._in_doubt.items():
            before = self._records.pop(key, pb.KeyValue(create_revision=revision))
            if value is not None:
                self._records[key] = pb.KeyValue(
                    key=key,
                    value=value,
                    lease=lease,
                    create_revision=before.create_revision,
                    mod_revision=revision,
                    version=before.version + 1,
                )
        self._in_doubt = {}


class Cache:
    """Lists once and then watches, as kube-apiserver does. An event that it saw must not be undone either."""

    def __init__(self, client):
        self.resumed = 0
        self._list(client)

    def work(self, client):
        self._follow(client, until=None)

    def check(self, client, stored):
        assert client.revision() >= self.revision
        if self._follow(client, until=client.put(_MARKER)):
            self.resumed += 1
            assert self._records == stored | {_MARKER: client.range(_MARKER).kvs[0]}
        else:
            self._list(client)

    def _list(self, client):
        listed = client.range(**under(PREFIX))
        self._records = {record.key: record for record in listed.kvs}
        self.revision = listed.header.revision

    def _follow(self, client, until):
        with client.watch(**under(PREFIX), start_revision=self.revision + 1) as stream:
            while self.revision != until:
                reply = stream.receive()
                if reply.canceled:
                    assert reply.compact_revision > self.revision + 1
                    return False
                for event in reply.events:
                    self.revision = event.kv.mod_revision
                    if event.type == pb.Event.DELETE:
                        del self._records[event.kv.key]
                    else:
                        self._records[event.kv.key] = event.kv
        return True


class Compactor:
    def __init__(self, cache):
        self._cache = cache
        self._compacted = 0

    def work(self, client):
        while True:
            time.sleep(0.03)
            revision = min(client.revision(), self._cache.revision)
            if isinstance(outcome(client.compact, revision), pb.CompactionResponse):
                self._compacted = revision

    def check(self, client, _):
        if self._compacted > 1:
            assert outcome(client.range, b"any", revision=self._compacted - 1).text == COMPACTED


class Load:
    """All the clients of one keyspace. Every Load has the same writers' keys, and idle keys of its own."""

    def __init__(self, store, seed, writers, idle_keys, credentials=None):
        self._connect = lambda: store.client(credentials)
        rng, idle_prefix = random.Random(seed), PREFIX + b"pods/idle-%d/" % seed
        self.writers = [Writer(b"w%d" % number, random.Random(rng.random())) for number in range(writers)]
        with self._connect() as client:
            # These make a snapshot last long enough to be interrupted.
            client.put_many({idle_prefix + b"%d" % n: rng.randbytes(500) for n in range(idle_keys)})
            self._idle = {record.key: record for record in client.range(**under(idle_prefix)).kvs}
            self.cache = Cache(client)
        self._workers = [*self.writers, self.cache, Compactor(self.cache)]

    @contextlib.contextmanager
    def running(self):
        """Yields a future for each worker. It can be left only once the store is dead."""
        with self._connect() as client, ThreadPoolExecutor(len(self._workers)) as pool:
            client.revision()
            yield [pool.submit(_until_the_crash, worker, client) for worker in self._workers]

    def check(self):
        with self._connect() as client:
            stored = client.records()
            stored.pop(b"compact_rev_key", None)
            for worker in self._workers:
                worker.check(client, stored)
        written = {_MARKER, *(key for writer in self.writers for key in writer.keys)}
        assert {key: record for key, record in stored.items() if key not in written} == self._idle


def _until_the_crash(worker, client):
    with contextlib.suppress(grpc.RpcError):
        worker.work(client)
