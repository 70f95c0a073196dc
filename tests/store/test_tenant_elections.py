"""Tenants through elections and faults, on a clock that the test moves. failover/ runs them for real."""

import asyncio
import contextlib
import copy
import os
from collections import Counter

import pytest

from meganode.rpc.status import RpcError
from meganode.store.mvcc.quota import COMPACTOR_KEY
from meganode.store.replication import member as member_module
from meganode.store.replication import purge
from meganode.store.settings import Tenancy
from tests.store.test_tenants import records
from tests.support.clock import advance_until
from tests.support.loops import on_asyncio
from tests.support.store import tiny_limits
from tests.support.store.inner_store import InnerStore
from tests.support.store.simulated_cluster import ELECTION_S, simulated_cluster

SEEDS = int(os.environ.get("MEGANODE_TEST_SEEDS", "2"))
KEYS = [b"/registry/%s/%d" % (kind, number) for kind in (b"pods", b"secrets") for number in range(3)]


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    monkeypatch.setattr(member_module.gc, "collect", lambda: 0)


def give_tenants(cluster, names, adopter=""):
    cluster.tenancy = Tenancy(dict.fromkeys(names, cluster.settings), adopter)


class User:
    """The only client of one tenant. It knows each state that the replies so far allow."""

    def __init__(self, cluster, name, owns_root):
        self._cluster, self._random = cluster, cluster.random
        self._name, self._owns_root = name, owns_root
        self._possible = [{}]
        self._revision = 0
        self.acknowledged = Counter()

    async def run(self, stopping):
        while not stopping.is_set():
            await self._cluster.clock.sleep(self._random.uniform(0, ELECTION_S / 4))
            if not (store := self.connect()):
                continue
            actions = {self.put: 8, self.read: 4}
            if store.tenant.name:
                actions |= {self._restore: 2, self._delete: 1}
            [action] = self._random.choices(list(actions), list(actions.values()))
            task = asyncio.create_task(action(store))
            # A call that hangs is given up, and the next may go to a successor.
            with contextlib.suppress(RpcError, TimeoutError):
                async with self._cluster.clock.timeout(ELECTION_S):
                    await asyncio.shield(task)
                self.acknowledged[action.__name__] += 1
            task.cancel()

    def connect(self):
        """At any member that believes that it leads."""
        if not self._cluster.leaders:
            return None
        core = self._random.choice(self._cluster.leaders).status.store
        store = InnerStore().of(core)
        if core.replicas.tenancy is None:
            return store if self._owns_root else None
        core.configure(self._cluster.tenancy)  # which adds it again after a deletion
        return store.as_tenant(self._name) if self._name in core.tenants else None

    async def put(self, store):
        key, value = self._random.choice(KEYS), self._name.encode() + self._random.randbytes(100)
        with self._change(lambda state: state | {key: value}):
            self._advance_to(await store.put(key, value))

    async def read(self, store):
        found = {key: each.value for key, each in (await store.everything()).items() if key != COMPACTOR_KEY}
        assert found in self._possible
        self._possible = [found]

    async def _restore(self, store):
        keys = [key + self._name.encode() for key in self._random.sample(KEYS, 3)]
        with self._change(lambda _: dict.fromkeys(keys, b"r")), store.core.staging(5) as staged:
            for key in keys:
                await store.core.load(staged, records(key))
                await self._cluster.clock.sleep(self._random.uniform(0, ELECTION_S / 4))
            self._advance_to(await store.core.replace(self._name, staged))

    async def _delete(self, store):
        self._revision = 0
        with self._change(lambda _: {}):
            await store.core.delete(self._name)

    @contextlib.contextmanager
    def _change(self, apply):
        changed = list(map(apply, self._possible))
        self._possible += [state for state in changed if state not in self._possible]
        yield
        self._possible = changed

    def _advance_to(self, revision):
        assert revision > self._revision
        self._revision = revision


@pytest.mark.parametrize("seed", range(SEEDS))
@on_asyncio
async def test_each_keeps_what_it_was_told_through_faults_adoption_restores_and_deletions(seed, monkeypatch):
    if seed % 2:
        tiny_limits.shrink(monkeypatch.setattr)
    async with simulated_cluster(seed=seed, snapshot_bytes=2000) as cluster:
        random, stopping, running = cluster.random, asyncio.Event(), list(cluster.members)
        users = [User(cluster, name, owns_root=name == "a") for name in "abc"]
        await cluster.result(asyncio.create_task(users[0].put(users[0].connect())))
        tasks = [asyncio.create_task(user.run(stopping)) for user in users]

        def restart(member):
            member.stop()
            running[running.index(member)] = cluster.add_member()

        adoption_step = random.randrange(1, 5)
        for step in range(20):
            if step == adoption_step:
                give_tenants(cluster, "abc", adopter="a")
                for member in list(running):
                    restart(member)
            await cluster.clock.advance(random.uniform(0, ELECTION_S))
            victim = random.choice([each for each in cluster.leaders if each in running] or running)
            random.choice([victim.isolate, victim.engine.gate.clear, lambda each=victim: restart(each)])()
            await cluster.clock.advance(random.uniform(0, 2.5 * ELECTION_S))
            victim.isolate(False)
            victim.engine.gate.set()
        stopping.set()
        await cluster.clock.advance(5 * ELECTION_S)

        [leader] = cluster.leaders
        for user, task in zip(users, tasks, strict=True):
            task.result()
            await cluster.result(asyncio.create_task(user.read(user.connect())))
        await cluster.clock.advance(ELECTION_S)
        for member in running:
            replicas = leader.status.store.replicas if member is leader else member.status.replicas
            assert sorted(each.metadata.tenant for each in replicas.all) == ["", "a", "b", "c"]
            assert replicas.root.key_count == 0
        assert leader.status.term > 5
        assert len(sum((user.acknowledged for user in users), Counter())) == 4, "each action has succeeded"


@on_asyncio
async def test_after_the_engine_goes_back_every_tenant_relists_and_none_is_given_a_revision_twice():
    async def put_in_each():
        store = InnerStore().of(cluster.leaders[0].status.store)
        return [await store.as_tenant(name).put(b"k") for name in "ab"]

    async with simulated_cluster(members=0) as cluster:
        give_tenants(cluster, "a")
        member = cluster.add_member()
        await advance_until(cluster.clock, lambda: cluster.leaders)
        earlier = copy.deepcopy(vars(cluster.database))
        give_tenants(cluster, "ab")  # so all of b's life is lost
        member.configure(cluster.tenancy)
        before = await cluster.result(asyncio.create_task(put_in_each()))

        vars(cluster.database).update(earlier)
        await advance_until(cluster.clock, lambda: not cluster.leaders)
        await advance_until(cluster.clock, lambda: cluster.leaders)
        for name, last in zip("ab", before, strict=True):
            keyspace = member.status.store.tenants[name].keyspace
            assert keyspace.revision >= keyspace.compacted > last + 1


@pytest.mark.parametrize("mishap", ["none", "new leader", "files left"])
@on_asyncio
async def test_a_quiet_store_removes_a_deleted_tenant_from_its_snapshots_and_journal(mishap, monkeypatch):
    def is_stored(value):
        return value in b"".join([*cluster.disk.contents().values(), *cluster.database.entries.values()])

    async def write_and_delete():
        for name in "ab":
            await InnerStore().of(core).as_tenant(name).put(b"k", b"secret of " + name.encode())
        await core.snapshots.take()
        await InnerStore().of(core).as_tenant("a").put(b"later", b"secret of a")
        await core.delete("a")

    def cannot_remove(_name):
        raise OSError("the storage is away")

    monkeypatch.setattr(purge, "DELAY_S", ELECTION_S)
    async with simulated_cluster(members=0) as cluster:
        give_tenants(cluster, "ab")
        first = cluster.add_member()
        await advance_until(cluster.clock, lambda: cluster.leaders)
        core = first.status.store
        await cluster.result(asyncio.create_task(write_and_delete()))
        await advance_until(cluster.clock, lambda: core.snapshots.taken == 2)
        assert is_stored(b"secret of a"), "the previous snapshot is kept for standbys"
        if mishap == "files left":
            first.storage.remove = cannot_remove
            await advance_until(cluster.clock, lambda: core.snapshots.failed)
        if mishap != "none":
            first.stop()
            cluster.add_member()  # which never sees the batch with the deletion

        await advance_until(cluster.clock, lambda: not is_stored(b"secret of a"), timeout_s=20)
        assert is_stored(b"secret of b")
        await cluster.clock.advance(ELECTION_S)
        names = set(cluster.disk.names())
        await cluster.clock.advance(2 * ELECTION_S)
        assert set(cluster.disk.names()) == names, "it takes no more snapshots"
