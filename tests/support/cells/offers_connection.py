"""The `Offers` through which a process reaches a cell's scheduler, over the cell's `Link`."""

import asyncio
from functools import partialmethod

from meganode.rpc.status import Code, RpcError
from tests.support.cells.process import State

TIMEOUT_S = 30  # As the real client's.


class OffersConnection:
    def __init__(self, cell, process):
        self._cell, self._process = cell, process

    async def _call(self, method, *arguments, **options):
        cell, process = self._cell, self._process
        future = asyncio.get_running_loop().create_future()

        def leave():
            cell.sent.append((process.name, cell.name, method, None, arguments[:1]))
            cell.link.carry(arrive)

        def arrive():
            if cell.link.state is State.CUT or not cell.scheduler.alive:
                reply(RpcError(Code.UNAVAILABLE, f"cannot reach {cell.name}"))
            else:
                cell.calls.add(task := asyncio.create_task(serve(cell.offers)))
                task.add_done_callback(cell.calls.discard)

        async def serve(offers):
            try:
                answer = await getattr(offers, method)(*arguments, **options)
            except RpcError as error:
                answer = error
            for observe in cell.offer_observers:
                observe(method, answer)
            lost = cell.link.state is State.LOSSY
            reply(RpcError(Code.UNAVAILABLE, f"{cell.name} closed the connection") if lost else answer)

        def reply(answer):
            cell.link.carry(lambda: process.deliver(lambda: future.done() or future.set_result(answer)))

        process.send(leave)
        try:
            async with process.timeout(TIMEOUT_S):
                answer = await future
        except TimeoutError:
            raise RpcError(Code.DEADLINE_EXCEEDED, f"{cell.name} did not answer") from None
        if isinstance(answer, RpcError):
            raise answer
        return answer

    offer = partialmethod(_call, "offer")
    reserve = partialmethod(_call, "reserve")
    renew = partialmethod(_call, "renew")
    commit = partialmethod(_call, "commit")
    release = partialmethod(_call, "release")
    reservations = partialmethod(_call, "reservations")

    async def close(self):
        pass
