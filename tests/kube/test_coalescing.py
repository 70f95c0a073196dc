import pytest

from meganode.kube.client.api.coalescing import PAUSE_MAX_S, next_pause_s, read_in_turns
from meganode.rpc.http2 import Http2Client
from meganode.runtime.clock import REAL_CLOCK
from tests.rpc.peer import raw_server
from tests.support.loops import on_uvloop

IN_FLIGHT = 160


@pytest.mark.parametrize("server_per_s", [100, 1500, 2000, 10_000, 50_000])
def test_the_pause_leaves_a_server_of_any_speed_nearly_all_its_work(server_per_s):
    pause_s, elapsed_s, answered = PAUSE_MAX_S, 0, 0
    for _ in range(4000):
        count = min(IN_FLIGHT, server_per_s * pause_s)
        elapsed_s, answered = elapsed_s + pause_s, answered + count
        pause_s = next_pause_s(pause_s, count / IN_FLIGHT, work_s=0)
    assert answered / elapsed_s > 0.95 * server_per_s
    assert (pause_s == PAUSE_MAX_S) == (server_per_s <= 1500)


def test_a_busy_process_does_not_pause():
    assert next_pause_s(PAUSE_MAX_S, 0, work_s=PAUSE_MAX_S) == 0


class Expecting(list):
    @property
    def is_idle(self):
        return len(self) == 5

    def take_share_answered(self):
        return 0


@on_uvloop
async def test_every_reply_is_read():
    def answer(peer, stream):
        peer.h2.send_headers(stream, [(":status", "200")], end_stream=True)

    async with raw_server(answer) as (url, _), Http2Client(url) as client:
        await client.fetch("GET", "/")
        replies = Expecting()
        for _ in range(5):
            client.request("GET", "/", [], b"", replies.append)
        await read_in_turns([replies], REAL_CLOCK)
        assert [reply.status for reply in replies] == [200] * 5
