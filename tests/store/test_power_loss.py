"""Cuts the power at every disk operation of a busy store, and starts a store on what is left."""

import asyncio
import os
from random import Random

import pytest

from meganode.etcd import etcd_pb2 as pb
from meganode.store.mvcc.quota import COMPACTOR_KEY
from meganode.store.settings import Durability
from tests.support.loops import on_uvloop
from tests.support.store.inner_store import guarded, inner_store, turns
from tests.support.store.simulated_disk import SimulatedDisk

SEEDS = range(int(os.environ.get("MEGANODE_TEST_POWER_SEEDS", "2")))
VOLATILE = b"/registry/events/"


class Clients:
    """Writes at random, and remembers what it was told."""

    def __init__(self, store, random):
        self.store, self.random = store, random
        self.acknowledged = 0
        self.leases = set()
        self.history = store.watch(b"\0", b"\0")

    async def write(self):
        random, store = self.random, self.store
        for _ in range(12):
            key = random.choice(
                [b"/registry/pods/", b"/registry/minions/", VOLATILE, b"x"]
            ) + b"%d" % random.randrange(4)
            if random.random() < 0.1:
                self.leases.add(await store.grant(600))
            current = await store.range(key)
            value = random.choice([None, random.randbytes(20), random.randbytes(200)])
            mod_revision = current.kvs[0].mod_revision if current.kvs else 0
            reply = await store.txn(guarded(key, mod_revision, value, random.choice([0, *self.leases])))
            self.acknowledged = max(self.acknowledged, reply.header.revision)

    async def keep_house(self):
        for _ in range(3):
            await turns(self.random.randrange(30))
            await self.store.core.snapshots.take()
            if self.acknowledged > self.store.tenant.metadata.compacted:
                await self.store.compact(self.acknowledged)


def state_at(initial, events, revision, keeps):
    state = dict(initial)
    for event in events:
        if event.kv.mod_revision <= revision and event.type == pb.Event.PUT:
            state[event.kv.key] = event.kv
        elif event.kv.mod_revision <= revision:
            del state[event.kv.key]
    return {key: each for key, each in state.items() if keeps(key)}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("durability", "volatile"),
    [
        (Durability.FSYNC, ()),
        (Durability.FSYNC, (VOLATILE,)),
        (Durability.BUFFERED, ()),
        (Durability.MEMORY, ()),
    ],
)
@on_uvloop
async def test_what_is_left_is_safe_to_serve(durability, volatile, seed):
    random = Random(seed)
    settings = {"durability": durability, "volatile_prefixes": volatile, "revisions_reserved": 16}

    def keeps(key):
        return durability is not Durability.MEMORY and not key.startswith(volatile) and key != COMPACTOR_KEY

    disk = SimulatedDisk(random)
    for _generation in range(2):
        cuts, clients = [], None

        def note_cut(_operation, cuts=cuts, disk=disk):
            told = (clients.acknowledged, set(clients.leases)) if clients else (0, set())  # noqa: B023
            cuts.append((disk.after_power_loss(), *told))

        disk.before_operation = note_cut
        async with inner_store(disk, **settings) as store:
            initial, first = await store.everything(), store.tenant.keyspace.committed
            clients = Clients(store, random)
            await asyncio.gather(*(clients.write() for _ in range(4)), clients.keep_house())
            await turns()
        events = clients.history.events
        states = {
            revision: state_at(initial, events, revision, keeps)
            for revision in range(first, store.tenant.keyspace.committed + 1)
        }

        assert len(cuts) > 30
        for left, acknowledged, leases in cuts:
            async with inner_store(SimulatedDisk(random, left.contents()), **settings) as survivor:
                found = {
                    key: each for key, each in (await survivor.everything()).items() if key != COMPACTOR_KEY
                }
                # Always some moment of the true history; with fsync, none before the last acknowledgement.
                moments = [revision for revision, state in states.items() if state == found]
                assert moments
                if durability is Durability.FSYNC:
                    assert moments[-1] >= acknowledged
                    assert leases <= survivor.tenant.leases.ttls.keys()
                if acknowledged:
                    everything_kept = state_at(
                        initial, events, acknowledged, lambda key: key != COMPACTOR_KEY
                    )
                    lost = moments[-1] < acknowledged or not all(map(keeps, everything_kept))
                    resumed = survivor.watch(b"\0", b"\0", start_revision=acknowledged + 1)
                    assert resumed.replies[-1].compact_revision or not lost
                assert await survivor.put(b"next") > acknowledged
        disk = random.choice(cuts)[0]
