import asyncio

import pytest

from aqworker.errors import BrokerUnavailable
from aqworker.runtime.batching import MAX_BYTES, MAX_ITEMS, Batcher


class Server:
    def __init__(self):
        self.batches, self.answers = asyncio.Queue(), asyncio.Queue()

    async def send(self, batch):
        self.batches.put_nowait(batch)
        if error := await self.answers.get():
            raise error
        return [ValueError(item) if item == "bad" else item for item in batch]


async def test_what_gathers_during_a_flight_goes_in_the_next_but_not_what_was_withdrawn():
    server = Server()
    batcher = Batcher(server.send)
    first = batcher.submit("a")
    assert await server.batches.get() == ["a"]
    good, withdrawn, bad = map(batcher.submit, ["b", "c", "bad"])
    withdrawn.cancel()
    server.answers.put_nowait(None)
    server.answers.put_nowait(None)
    assert (await first, await good, await server.batches.get()) == ("a", "b", ["b", "bad"])
    with pytest.raises(ValueError, match="bad"):
        await bad


async def test_when_a_flight_fails_those_behind_it_are_told_that_they_never_left():
    server = Server()
    batcher = Batcher(server.send)
    flying = batcher.submit("a")
    await server.batches.get()
    behind = batcher.submit("b")
    server.answers.put_nowait(BrokerUnavailable("gone", outcome_unknown=True))
    errors = await asyncio.gather(flying, behind, return_exceptions=True)
    assert [error.outcome_unknown for error in errors] == [True, False]


async def test_a_batch_is_bounded_in_items_and_in_bytes():
    sizes = []

    async def send(batch):
        sizes.append(len(batch))
        return batch

    batcher = Batcher(send)
    await asyncio.gather(*(batcher.submit(0) for _ in range(MAX_ITEMS + 1)))
    await asyncio.gather(*(batcher.submit(0, MAX_BYTES // 2) for _ in range(3)))
    assert sizes == [MAX_ITEMS, 1, 2, 1]


async def test_a_pipelined_server_has_a_second_batch_while_the_first_ones_callers_go_on():
    server = Server()
    batcher = Batcher(server.send, pipelined=True)
    futures = list(map(batcher.submit, range(100)))
    assert await server.batches.get() == list(range(50))
    assert await server.batches.get() == list(range(50, 100))
    third = batcher.submit("third")
    server.answers.put_nowait(None)
    assert await server.batches.get() == ["third"]
    assert [future.done() for future in futures] == [True] * 50 + [False] * 50

    server.answers.put_nowait(None)
    await futures[-1]
    flushing = asyncio.create_task(batcher.flush())
    assert not (await asyncio.wait([flushing], timeout=0.01))[0]
    await batcher.close()
    await flushing
    assert third.exception().outcome_unknown
