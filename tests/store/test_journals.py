"""One suite for every journal: files, etcd and PostgreSQL."""

import contextlib
from random import Random

import pytest

from meganode.errors import MeganodeError
from meganode.store.formats_pb2 import LeaderRecord, Peer
from meganode.store.journal import files
from meganode.store.journal.connect import open_engine
from meganode.store.journal.disk import Directory
from meganode.store.journal.engine import ENTRY_BYTES_MAX, EngineError
from meganode.store.journal.shared import JournalTrimmedError, NotLeaderError, SharedJournal, wrap
from tests.support.loops import on_uvloop
from tests.support.store import engines


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with engines.EtcdCluster(tmp_path_factory.mktemp("etcd"), members=1) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with engines.Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


class FileJournals:
    def __init__(self, path):
        self.path = path
        with contextlib.closing(Directory(path)) as disk:
            files.create_segment(disk, 1)[0].close()

    @contextlib.asynccontextmanager
    async def open(self, after=0):
        with contextlib.closing(Directory(self.path)) as disk:
            journal = files.FileJournal(disk)
            batches = [batch async for _, _, batch in journal.replay(after)]
            with contextlib.closing(journal):
                yield journal, batches


class SharedJournals:
    def __init__(self, url):
        self.url = url
        self.random = Random(0)

    @contextlib.asynccontextmanager
    async def standby(self):
        journal = SharedJournal(engine := open_engine(self.url, None, 10), 10, self.random)
        journal.engine = engine
        try:
            await journal.create(LeaderRecord(serial=1))
            await journal.refresh()
            yield journal
        finally:
            await engine.close()

    @contextlib.asynccontextmanager
    async def open(self, after=0):
        async with self.standby() as journal:
            batches = [batch async for _, _, batch in journal.replay(after)]
            assert await journal.claim(journal.leader_record, Peer(id=1))
            yield journal, batches


def journals_on(kind, request, tmp_path):
    if kind == "files":
        return FileJournals(tmp_path)
    return SharedJournals(request.getfixturevalue(kind).journal_url())


@pytest.fixture(params=["files", "etcd", "postgres"])
def journals(request, tmp_path):
    return journals_on(request.param, request, tmp_path)


@pytest.fixture(params=["etcd", "postgres"])
def shared(request, tmp_path):
    return journals_on(request.param, request, tmp_path)


@on_uvloop
async def test_batches_of_any_size_come_back_in_order(journals):
    random = Random(1)
    sizes = [1, ENTRY_BYTES_MAX, ENTRY_BYTES_MAX + 1, *[100] * 40, 10 * ENTRY_BYTES_MAX]
    batches = [random.randbytes(size) for size in sizes]
    async with journals.open() as (journal, found):
        assert found == []
        for batch in batches:
            await journal.append(batch, sync=True)
        await journal.confirm()
        assert journal.size >= sum(sizes)
    async with journals.open() as (journal, found):
        assert found == batches


@on_uvloop
async def test_a_batch_may_have_more_parts_than_one_write_takes(journals):
    random = Random(2)
    parts = [random.randbytes(random.choice([0, 1, 50])) for _ in range(3000)]
    async with journals.open() as (journal, _):
        await journal.append(*parts, sync=True)
    async with journals.open() as (_, found):
        assert found == [b"".join(parts)]


@on_uvloop
async def test_trimming_keeps_what_follows_the_cut(journals):
    async with journals.open() as (journal, _):
        await journal.append(b"old", sync=True)
        await journal.cut()
        cut = journal.position
        await journal.append(b"new", sync=False)
        await journal.sync()
        await journal.trim(cut)
    async with journals.open(cut) as (journal, found):
        assert found == [b"new"]
    with pytest.raises(MeganodeError, match="missing"):
        async with journals.open():
            pass


@on_uvloop
async def test_two_stores_never_both_write(journals):
    async with journals.open() as (first, _):
        await first.append(b"first", sync=True)
        with pytest.raises((NotLeaderError, MeganodeError), match=r"taken the lead|in use"):
            async with journals.open():
                await first.append(b"too late", sync=True)
    async with journals.open() as (_, found):
        assert found == [b"first"]


@pytest.mark.parametrize("act", [lambda journal: journal.confirm(), lambda journal: journal.publish("m")])
@on_uvloop
async def test_a_deposed_leader_can_neither_confirm_nor_publish(shared, act):
    async with shared.open() as (old, _), shared.open() as (new, _):
        with pytest.raises(NotLeaderError):
            await act(old)
        await act(new)


@on_uvloop
async def test_a_claim_fails_if_the_leader_has_shown_life_since(shared):
    async with shared.open() as (leader, _), shared.standby() as standby:
        await leader.confirm()
        assert not await standby.claim(standby.leader_record, Peer(id=2))
        await leader.append(b"still leading")


@on_uvloop
async def test_half_a_batch_is_never_seen(shared):
    async with shared.open() as (leader, _):
        swap = leader.engine.compare_and_swap

        async def swap_twice_then_die(old, new, index, entry):
            if index > 2:
                raise NotLeaderError
            return await swap(old, new, index, entry)

        leader.engine.compare_and_swap = swap_twice_then_die
        with pytest.raises(NotLeaderError):
            await leader.append(bytes(3 * ENTRY_BYTES_MAX))
    async with shared.open() as (successor, found):
        assert found == []
        await successor.append(b"whole")
    async with shared.open() as (_, found):
        assert found == [b"whole"]


@pytest.mark.parametrize("lands", [True, False])
@on_uvloop
async def test_an_append_whose_answer_is_lost_is_written_once(shared, lands):
    async with shared.open() as (leader, _):
        swap = leader.engine.compare_and_swap

        async def lose_one_answer(*arguments):
            leader.engine.compare_and_swap = swap
            if lands:
                await swap(*arguments)
            raise EngineError("timed out")

        leader.engine.compare_and_swap = lose_one_answer
        await leader.append(b"once")
        await leader.append(b"next")
    async with shared.open() as (_, found):
        assert found == [b"once", b"next"]


@on_uvloop
async def test_a_standby_learns_that_it_was_overtaken(shared):
    async with shared.open() as (leader, _), shared.standby() as standby:
        for name in ("first", "second"):
            await leader.append(b"batch")
            await leader.cut()
            await leader.publish(name)
        await leader.trim(leader.leader_record.previous_snapshot.position)
        await standby.refresh()
        assert [batch async for _, _, batch in standby.replay(1)] == [b"batch"]
        with pytest.raises(JournalTrimmedError):
            await anext(standby.replay(0))


@on_uvloop
async def test_a_damaged_entry_or_an_engine_that_goes_back_is_noticed(shared):
    async with shared.open() as (leader, _), shared.standby() as standby:
        engine = leader.engine
        earlier = await engine.read_record()
        await leader.append(b"batch")
        await standby.refresh()
        await engine.compare_and_swap(await engine.read_record(), earlier, 1, wrap(b"batch")[:-1])
        with pytest.raises(MeganodeError, match=r"entry 1 in .* is damaged"):
            await anext(standby.replay(0))
        await standby.refresh()
        async with shared.standby() as newcomer:
            assert (newcomer.leader_record.rewinds, newcomer.position, newcomer.leader_record.leader.id) == (
                1,
                0,
                0,
            )


@on_uvloop
async def test_members_are_listed_until_they_withdraw(shared):
    async with shared.standby() as journal:
        await journal.engine.register_member(1, b"one")
        assert sorted(await journal.engine.register_member(2**63 + 1, b"two")) == [b"one", b"two"]
        await journal.engine.deregister_member(1)
        assert await journal.engine.register_member(2**63 + 1, b"again") == [b"again"]
