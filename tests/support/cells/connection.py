"""The `Cluster` through which one process reaches one `ApiServer`, over a `Link` that can fail."""

import asyncio
from functools import partial

from meganode.kube.client.cluster import (
    Changes,
    Cluster,
    ClusterError,
    Failure,
    Outcome,
    PendingBatch,
    Writer,
)
from meganode.kube.types import kinds, selectors
from meganode.kube.types.selector_syntax import parse_labels
from tests.support.cells.api_server import labels_of
from tests.support.cells.process import State


class Connection(Cluster):
    """With `direct`, label selectors are ignored, as they are when kube-apiserver is bypassed."""

    def __init__(self, server, link, process, *, direct=False, sent=None):
        self.server, self.link, self.process, self.direct = server, link, process, direct
        self.sent = [] if sent is None else sent  # (process, server, verb, kind, key) for each request
        self.closed = False

    async def watch(self, kind, watcher, *, namespace="", fields="", sieve=None):
        await self.labelled_watch(kind, watcher, "", namespace=namespace)

    async def labelled_watch(self, kind, watcher, labels, *, namespace=""):
        watch = _Watch(self, kind, self._selection(kind, namespace, labels), watcher)
        self.server.observers.append(watch.observe)
        try:
            watch.wake()
            await watch.failed
        finally:
            self.server.observers.remove(watch.observe)

    def pages(self, kind, *, namespace="", fields=""):
        return self.labelled_pages(kind, "", namespace=namespace)

    async def labelled_pages(self, kind, labels, *, namespace="", fields=""):
        selects = self._selection(kind, namespace, labels)
        yield _changes(await self.call("list", kind, "", lambda: _listing(self.server, kind, selects)))

    async def server_version(self):
        return None if self.direct else await self.call("version", None, "", lambda: 34)

    def writer(self):
        return _Writer(self)

    async def close(self):
        self.closed = True

    async def call(self, verb, kind, key, perform):
        future = asyncio.get_running_loop().create_future()
        self.request(verb, kind, key, perform, lambda answer: future.done() or future.set_result(answer))
        if isinstance(answer := await future, Failure):
            raise ClusterError(*answer)
        return answer

    def request(self, verb, kind, key, perform, answered):
        """Runs `perform` at the server, and calls `answered` with its result or a Failure."""

        def leave():
            self.sent.append((self.process.name, self.server.name, verb, kind, key))
            self.link.carry(arrive)

        def arrive():
            answer = Failure(Outcome.UNAVAILABLE, f"cannot reach {self.server.name}")
            if self.link.state is not State.CUT:
                try:
                    answer = perform()
                except ClusterError as error:
                    answer = error.failure
            if self.link.state is State.LOSSY and verb not in ("read", "list", "version"):
                answer = Failure(Outcome.UNKNOWN, f"{self.server.name} closed the connection")
            self.link.carry(lambda: self.closed or self.process.deliver(answered, answer))

        if not self.closed:
            self.process.send(leave)

    def _selection(self, kind, namespace, labels):
        selector = parse_labels(labels) if labels and not self.direct else None
        prefix = f"{namespace}/" if namespace else ""
        return lambda key, value: (
            key.startswith(prefix)
            and (selector is None or selectors.matches(selector, labels_of(kind, value)))
        )


def _listing(server, kind, selects):
    return [
        (key, *stored) for key, stored in sorted(server.objects[kind].items()) if selects(key, stored.value)
    ]


def _changes(events):
    return Changes(*([event[column] for event in events] for column in range(3)))


class _Watch:
    def __init__(self, connection, kind, selects, watcher):
        self.failed = asyncio.get_running_loop().create_future()
        self._connection, self._kind, self._selects, self._watcher = connection, kind, selects, watcher
        self._events = None  # None until it has listed
        self._selected = set()
        self._due = False

    def observe(self, write):
        if write.kind.name != self._kind.name or write.kind != self._kind or self._events is None:
            return
        server = self._connection.server
        stored = server.objects[write.kind].get(write.key)
        if stored and self._selects(write.key, stored.value):
            self._selected.add(write.key)
            self._events.append((write.key, *stored))
        elif write.key in self._selected:
            self._selected.remove(write.key)
            self._events.append((write.key, server.version, None))
        else:
            return
        self.wake()

    def wake(self):
        if not self._due:
            self._due = True
            self._connection.link.carry(self._arrive)

    def _arrive(self):
        if self._connection.link.state is State.CUT:
            self._events = None
            self._connection.link.when_healed(self._arrive)
        else:
            self._connection.process.deliver(self._hand_over)

    def _hand_over(self):
        if self.failed.done() or self._connection.closed:
            return
        server, events, self._events, self._due = self._connection.server, self._events, [], False
        try:
            if listing := events is None:
                events = _listing(server, self._kind, self._selects)
                self._selected = {key for key, _, _ in events}
                gone = sorted(set(self._watcher.known_keys()) - self._selected)
                events += [(key, server.version, None) for key in gone]
            if events:
                self._watcher.changed(_changes(events))
            if listing:
                self._watcher.synced()
        except Exception as error:
            self.failed.set_exception(error)


class _Writer(Writer):
    def __init__(self, connection):
        self._connection, self._server, self._actor = connection, connection.server, connection.process.name
        self._in_flight = 0

    @property
    def room(self):
        return max(0, 1000 - self._in_flight)

    def read(self, kind, keys, done):
        self._submit("read", kind, keys, done, partial(self._server.read, kind))

    def create(self, kind, keys, values, done):
        self._submit(
            "create", kind, keys, done, partial(self._server.create, kind, actor=self._actor), values
        )

    def update(self, kind, keys, versions, values, done, *, status=False):
        update = partial(self._server.update, kind, actor=self._actor, status=status)
        self._submit("update", kind, keys, done, update, versions, values)

    def bind(self, keys, versions, pods, nodes, done, *, rules=None):
        bind = partial(self._server.bind, actor=self._actor)
        self._submit("bind", kinds.PODS, keys, done, bind, versions, nodes)

    def delete(self, kind, keys, uids, done, *, grace_s=None, versions=()):
        def delete(key, uid, version):
            return self._server.delete(kind, key, uid, grace_s, actor=self._actor, version=version)

        self._submit("delete", kind, keys, done, delete, uids, versions or [0] * len(keys))

    def _submit(self, verb, kind, keys, done, perform, *columns):
        batch = PendingBatch(len(keys), done)

        def answered(at, answer):
            if isinstance(answer, Failure):
                batch.results.failures[at] = answer
            elif verb == "read":
                batch.results.versions[at], batch.results.values[at] = answer
            elif verb in ("create", "update"):
                batch.results.versions[at] = answer
            self._in_flight -= 1
            batch.finished()

        self._in_flight += len(keys)
        for at, row in enumerate(zip(keys, *columns, strict=True)):
            self._connection.request(verb, kind, row[0], partial(perform, *row), partial(answered, at))
