"""Clients that read, write and watch through every member at once, and record what they see."""

import itertools
import random
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
from aetcd import rpc as pb

from tests.store.failover.history import ABSENT, Event, History, Operation, Record, Stretch
from tests.support.kube.cluster import eventually
from tests.support.store.independent_client import WatchStream, guarded, under

VOLATILE = b"/registry/leases/kube-node-lease/"

_PREFIX = b"/registry/faults/"
_GROUPS = 6
_KEYS = (0, 1)
_CLIENTS_PER_MEMBER = 3
_PAUSE_S_MAX = 0.02
# Short waits keep fresh calls arriving at a member that is stuck. Long ones last through an election.
_TIMEOUTS_S = (0.5, 0.5, 1, 5)
_LARGE_VALUE_BYTES = 300_000  # more than one journal entry holds
_WATCH_SILENCE_S = 0.7
_EXPECTED_FAILURES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class Traffic:
    """Runs while it is entered. Each client keeps to one member, as a deposed leader's clients might."""

    def __init__(self, members, seed, credentials=None):
        self._members, self._credentials = members, credentials
        self._seed = seed
        self._stopping = threading.Event()
        self._operations = []
        self._stretches = [[] for _ in members]
        self._writes_acknowledged = dict.fromkeys(members, 0)
        self._newest_write = 0
        self.odd_failures = set()

    def __enter__(self):
        with self._members[0].client(self._credentials) as client:
            first = client.revision() + 1
        self._pool = ThreadPoolExecutor(len(self._members) * (_CLIENTS_PER_MEMBER + 1))
        self._tasks = [self._pool.submit(self._watch, number, first) for number in range(len(self._members))]
        for number, member in enumerate(self._members * _CLIENTS_PER_MEMBER):
            self._tasks.append(self._pool.submit(self._work, number, member))
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._pool.shutdown()
        for task in self._tasks:
            task.result()

    def history(self):
        return History(self._operations, list(itertools.chain(*self._stretches)))

    def wait_for_writes(self, members):
        """Returns once each of these members has acknowledged some more writes."""
        goals = {member: self._writes_acknowledged[member] + 10 for member in members}
        eventually(lambda: all(self._writes_acknowledged[member] >= goal for member, goal in goals.items()))

    def wait_for_watchers(self):
        goal = self._newest_write
        eventually(lambda: all(stretches[-1].last >= goal for stretches in self._stretches))

    def _work(self, number, member):
        with member.client(self._credentials) as connection:
            client = _Client(number, connection, random.Random(f"{self._seed}/{number}"))
            while not self._stopping.wait(client.random.uniform(0, _PAUSE_S_MAX)):
                op, send = client.prepare()
                self._operations.append(op)
                try:
                    send()
                except grpc.RpcError as error:
                    if error.code() not in _EXPECTED_FAILURES:
                        self.odd_failures.add((error.code(), error.details()))
                    self._stopping.wait(0.1)
                    continue
                op.returned_ns = time.monotonic_ns()
                if op.applied and op.group is not None:
                    self._writes_acknowledged[member] += 1
                    self._newest_write = max(self._newest_write, op.revision)

    def _watch(self, number, first):
        """Resumes on the next member whenever its stream breaks or falls silent."""
        stretches = self._stretches[number]
        stretches.append(Stretch(first, first - 1))
        for member in itertools.islice(itertools.cycle(self._members), number, None):
            if self._stopping.wait(0.02):
                return
            with member.client(self._credentials) as client, WatchStream(client) as stream:
                try:
                    self._follow(stream, stretches)
                except grpc.RpcError as error:
                    if error.code() not in _EXPECTED_FAILURES:
                        self.odd_failures.add((error.code(), error.details()))

    def _follow(self, stream, stretches):
        stretch = stretches[-1]
        stream.send(create_request={**under(_PREFIX), "start_revision": stretch.last + 1, "prev_kv": True})
        for count in itertools.count(1):
            if self._stopping.is_set() or (reply := stream.poll(_WATCH_SILENCE_S)) is None:
                return
            if reply.canceled:
                assert reply.compact_revision, reply
                stretches.append(Stretch(reply.compact_revision + 1, reply.compact_revision))
                return
            if reply.events:
                stretch.replies.append([_event(event) for event in reply.events])
                stretch.last = max(stretch.last, reply.events[-1].kv.mod_revision)
            elif not reply.created:
                stretch.last = max(stretch.last, reply.header.revision)  # so a false promise shows as a gap
            if count % 20 == 0:
                stream.send(progress_request={})


class _Client:
    """Each kind of request fills in the operation, and returns a function that sends it."""

    def __init__(self, number, connection, randomness):
        self.random = randomness
        self._number = number
        self._kv = connection.kv
        self._serial = itertools.count()
        self._known = {}

    def prepare(self):
        kinds = {self._get: 3, self._list: 2, self._put: 1, self._swap: 4, self._put_both: 1, self._renew: 1}
        [kind] = self.random.choices(list(kinds), list(kinds.values()))
        op = Operation(self._number, self.random.randrange(_GROUPS), time.monotonic_ns())
        return op, kind(op, self.random.choice(_KEYS))

    def _get(self, op, key):
        return self._read(op, [key], pb.RangeRequest(key=_name(op.group, key)))

    def _list(self, op, _):
        return self._read(op, _KEYS, pb.RangeRequest(**under(_name(op.group, 0)[:-1])))

    def _put(self, op, key):
        request = pb.PutRequest(key=_name(op.group, key), value=self._value(op, key))
        return lambda: self._note_write(op, self._call(op, self._kv.Put, request))

    def _renew(self, op, key):
        op.group = None
        request = pb.PutRequest(key=VOLATILE + b"%d" % self._number, value=self._value(op, key))
        return lambda: self._note_write(op, self._call(op, self._kv.Put, request))

    def _put_both(self, op, _):
        puts = [
            {"request_put": {"key": _name(op.group, key), "value": self._value(op, key)}} for key in _KEYS
        ]
        return lambda: self._note_write(op, self._call(op, self._kv.Txn, pb.TxnRequest(success=puts)))

    def _swap(self, op, key):
        """kube-apiserver's create, update or delete, mostly of the key that this client saw last."""
        if self._known and self.random.random() < 0.8:
            op.group, key = next(reversed(self._known))
        op.guards[key] = self._known.get((op.group, key), 0)
        op.changes[key] = ""
        value = None if op.guards[key] and self.random.random() < 0.2 else self._value(op, key)
        request = guarded(_name(op.group, key), op.guards[key], value)

        def send():
            reply = self._call(op, self._kv.Txn, request)
            if reply.succeeded:
                self._note_write(op, reply)
            else:
                self._note_read(op, [key], reply.responses[0].response_range)

        return send

    def _read(self, op, keys, request):
        return lambda: self._note_read(op, keys, self._call(op, self._kv.Range, request))

    def _call(self, op, method, request):
        reply = method(request, self.random.choice(_TIMEOUTS_S))
        op.revision = reply.header.revision
        return reply

    def _value(self, op, key):
        size = _LARGE_VALUE_BYTES if self.random.random() < 0.005 else self.random.randrange(1000)
        value = b"%d.%d " % (self._number, next(self._serial)) + self.random.randbytes(size)
        op.changes[key] = _label(value)
        return value

    def _note_read(self, op, keys, reply):
        op.seen = dict.fromkeys(keys, ABSENT) | {_place(kv.key)[1]: _record(kv) for kv in reply.kvs}
        for key, record in op.seen.items():
            self._remember(op.group, key, record.mod_revision)

    def _note_write(self, op, reply):
        op.applied = True
        if op.group is not None:
            for key, value in op.changes.items():
                self._remember(op.group, key, reply.header.revision if value else 0)

    def _remember(self, group, key, mod_revision):
        self._known.pop((group, key), None)
        self._known[group, key] = mod_revision


def _name(group, key):
    return _PREFIX + b"%d/%d" % (group, key)


def _place(name):
    return tuple(map(int, name.removeprefix(_PREFIX).split(b"/")))


def _label(value):
    """Short, yet different if any byte is."""
    return f"{value.partition(b' ')[0].decode()}/{zlib.crc32(value):x}" if value else ""


def _record(kv):
    return Record(_label(kv.value), kv.mod_revision)


def _event(event):
    kv = event.kv
    return Event(kv.mod_revision, *_place(kv.key), _label(kv.value), _record(event.prev_kv))
