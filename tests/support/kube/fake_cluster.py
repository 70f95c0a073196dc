"""A cluster in memory, for unit tests of whatever uses the cluster interface."""

import asyncio
import time
from collections import defaultdict, deque

from meganode.kube.client.cluster import Changes, Cluster, Failure, Outcome, Results, Stored, Writer
from meganode.kube.codec.envelope import metadata_of
from meganode.kube.registry import generic
from meganode.kube.registry.pod import BindingRules
from meganode.kube.types.kinds import PODS, object_key


class FakeCluster(Cluster):
    """Tests change it with `put` and `remove`, read `objects`, and spoil requests with `fail_next`."""

    def __init__(self, *, direct=False, room=1000, clock=time.time, minor=34):
        self.direct, self.minor = direct, minor
        self.objects = defaultdict(dict)  # kind -> key -> Stored
        self.requests = []  # (verb, kind, key), the spoiled ones too
        self.room = room
        self.clock = clock
        self._version = 1
        self._watches = defaultdict(list)
        self._faults = defaultdict(deque)

    def put(self, kind, value, key=None):
        """Stores a message or bytes as someone else would, and returns its key."""
        if not isinstance(value, bytes):
            value = value.SerializeToString()
        if not kind.custom:
            [value] = generic.with_uids([value], int(self.clock()))
            metadata = metadata_of(value)
            key = key or object_key(metadata.namespace, metadata.name)
        self._commit(kind, key, value)
        return key

    def remove(self, kind, key):
        self._commit(kind, key, None)

    def decoded(self, kind, message_type):
        return {key: message_type.FromString(stored.value) for key, stored in self.objects[kind].items()}

    def fail_next(self, verb, outcome, *, count=1, applied=False, kind=None, key=None):
        """Spoils the next read, create, update, bind or delete. With `applied`, it takes effect anyway."""
        self._faults[verb, key or kind].extend([(outcome, applied)] * count)

    def relist(self, kind):
        """Makes each watch of the kind lose the events that it has not had yet, and list again."""
        for queue in self._watches[kind]:
            while not queue.empty():
                queue.get_nowait()
            queue.put_nowait(None)

    async def watch(self, kind, watcher, *, namespace="", fields="", sieve=None):
        queue = asyncio.Queue()
        queue.put_nowait(None)
        self._watches[kind].append(queue)
        try:
            while True:
                events = [await queue.get()]
                while not queue.empty():
                    events.append(queue.get_nowait())
                listing = None in events
                if listing:
                    gone = set(watcher.known_keys()) - set(self.objects[kind])
                    events = self._listing(kind) + [(key, self._version, None) for key in sorted(gone)]
                if (changes := _changes(events, namespace)).keys:
                    watcher.changed(changes)
                if listing:
                    watcher.synced()
        finally:
            self._watches[kind].remove(queue)

    async def pages(self, kind, *, namespace="", fields=""):
        yield _changes(self._listing(kind), namespace)

    async def server_version(self):
        return None if self.direct else self.minor

    def writer(self):
        return _FakeWriter(self)

    async def close(self):
        pass

    def _listing(self, kind):
        return [(key, *stored) for key, stored in sorted(self.objects[kind].items())]

    def _commit(self, kind, key, value):
        self._version += 1
        if value is None:
            del self.objects[kind][key]
        else:
            self.objects[kind][key] = Stored(self._version, value)
        for queue in self._watches[kind]:
            queue.put_nowait((key, self._version, value))
        return self._version


def _changes(events, namespace):
    events = [event for event in events if not namespace or event[0].startswith(f"{namespace}/")]
    return Changes(*([event[column] for event in events] for column in range(3)))


class _FakeWriter(Writer):
    def __init__(self, cluster):
        self._cluster = cluster
        self._in_flight = 0

    @property
    def room(self):
        return max(0, self._cluster.room - self._in_flight)

    def read(self, kind, keys, done):
        def read(at, current, results):
            results.values[at] = current.value
            return current.version

        self._submit("read", kind, keys, read, done)

    def create(self, kind, keys, values, done):
        def create(at, current, results):
            if current:
                return Outcome.CONFLICT
            return self._cluster.objects[kind][self._cluster.put(kind, values[at], keys[at])].version

        self._submit("create", kind, keys, create, done)

    def update(self, kind, keys, versions, values, done, *, status=False):
        def update(at, current, results):
            if current.version != versions[at]:
                return Outcome.CONFLICT
            return self._cluster._commit(kind, keys[at], values[at])

        self._submit("update", kind, keys, update, done)

    def bind(self, keys, versions, pods, nodes, done, *, rules=None):
        def bind(at, current, results):
            [pod] = (rules or BindingRules()).bound([current.value], [nodes[at]], int(self._cluster.clock()))
            if pod is None or current.version != versions[at]:
                return Outcome.CONFLICT
            self._cluster._commit(PODS, keys[at], pod)
            return 0

        self._submit("bind", PODS, keys, bind, done)

    def delete(self, kind, keys, uids, done, *, grace_s=None, versions=()):
        def delete(at, current, results):
            if versions and current.version != versions[at]:
                return Outcome.CONFLICT
            if uids[at] and metadata_of(current.value).uid != uids[at]:
                return Outcome.CONFLICT
            rest = (
                None
                if kind.custom
                else generic.deleted(kind, current.value, grace_s, int(self._cluster.clock()))
            )
            if rest != current.value:
                self._cluster._commit(kind, keys[at], rest)
            return 0

        self._submit("delete", kind, keys, delete, done)

    def _submit(self, verb, kind, keys, perform, done):
        self._in_flight += len(keys)
        asyncio.get_running_loop().call_soon(self._run, verb, kind, keys, perform, done)

    def _run(self, verb, kind, keys, perform, done):
        cluster = self._cluster
        results = Results([0] * len(keys))
        for at, key in enumerate(keys):
            cluster.requests.append((verb, kind, key))
            faults = cluster._faults[verb, key] or cluster._faults[verb, kind] or cluster._faults[verb, None]
            fault, applied = faults.popleft() if faults else (None, True)
            current = cluster.objects[kind].get(key)
            answer = Outcome.NOT_FOUND
            if applied and (current or verb == "create"):
                answer = perform(at, current, results)
            if isinstance(answer := fault or answer, Outcome):
                results.failures[at] = Failure(answer, f"{verb} {key}: {answer.value}")
            else:
                results.versions[at] = answer
        self._in_flight -= len(keys)
        done(results)
