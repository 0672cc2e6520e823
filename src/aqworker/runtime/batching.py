"""Batching without waiting: send whatever gathered while the previous batch was in flight."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Generic, TypeVar

from aqworker.errors import BrokerUnavailable
from aqworker.runtime.timing import spawn, stop

Item = TypeVar("Item")
Reply = TypeVar("Reply")

MAX_ITEMS = 1000
MAX_BYTES = 4 * 2**20
SMALLEST_HALF = 30


def in_batches(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Split items, in order, into parts that are small enough for one request each."""
    return (items[start : start + MAX_ITEMS] for start in range(0, len(items), MAX_ITEMS))


class BatchQueue(Generic[Item]):
    """Hands items to `handle` in order, a bounded batch at a time. A lone item does not wait."""

    def __init__(self, handle: Callable[[list[Item]], Awaitable[None]]) -> None:
        self._handle = handle
        self._waiting: deque[list[Item]] = deque()
        self._room = 0
        """How many more bytes the last of the waiting batches takes."""
        self._pump: asyncio.Task[None] | None = None
        self._taken = self._handled = 0
        self._progress = asyncio.Event()

    @property
    def busy(self) -> bool:
        return self._pump is not None and not self._pump.done()

    def add(self, item: Item, size: int = 0) -> None:
        if (waiting := self._waiting) and self._room > 0 and len(last := waiting[-1]) < MAX_ITEMS:
            last.append(item)
            self._room -= size
        else:
            waiting.append([item])
            self._room = MAX_BYTES - size
        if self._pump is None or self._pump.done():
            self._pump = spawn(self._drain())

    def take_all(self) -> list[Item]:
        """Remove and return the items that no batch has taken yet."""
        items = [item for batch in self._waiting for item in batch]
        self._waiting.clear()
        return items

    async def flush(self) -> None:
        while self._pump is not None and not self._pump.done():
            await asyncio.wait([self._pump])

    async def catch_up(self) -> None:
        """Wait for the items that are here now, however many more come."""
        goal = self._taken + sum(map(len, self._waiting))
        while self._handled < goal and self.busy:
            self._progress.clear()
            await self._progress.wait()

    async def close(self) -> None:
        await stop(self._pump)

    async def _drain(self) -> None:
        while self._waiting:
            self._taken += len(batch := self._waiting.popleft())
            try:
                await self._handle(batch)
            finally:
                self._handled = self._taken
                self._progress.set()


class Batcher(Generic[Item, Reply]):
    """Lets concurrent callers share a round trip, each with an answer of its own.

    `send` returns a reply or an exception for each item, or raises for all of them. If it is
    `pipelined`, which means that calls made together keep their order and overlap, a large batch
    goes in two halves, and from then on two batches are in flight. The callers of one then go on
    while the server works on the other.
    """

    def __init__(
        self,
        send: Callable[[list[Item]], Awaitable[Sequence[Reply | Exception]]],
        pipelined: bool = False,
    ) -> None:
        self._send = send
        self._closed = False
        self._in_flight: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._requests: BatchQueue[tuple[Item, asyncio.Future[Reply]]] = BatchQueue(
            self._answer_two_at_a_time if pipelined else self._answer
        )

    def submit(self, item: Item, size: int = 0) -> asyncio.Future[Reply]:
        """Cancelling the future withdraws the item if it is still here, and affects no other."""
        future: asyncio.Future[Reply] = self._loop.create_future()
        if self._closed:
            future.set_exception(BrokerUnavailable("the connection was closed"))
        else:
            self._requests.add((item, future), size)
        return future

    async def flush(self) -> None:
        await self._requests.flush()
        if self._in_flight:
            await asyncio.wait(self._in_flight)

    async def close(self) -> None:
        self._closed = True
        await self._requests.close()
        await stop(*self._in_flight)
        self._refuse_waiting("the connection was closed")

    async def _answer_two_at_a_time(self, batch: list[tuple[Item, asyncio.Future[Reply]]]) -> None:
        if self._in_flight:
            parts = [batch]
        elif (half := len(batch) // 2) >= SMALLEST_HALF:
            parts = [batch[:half], batch[half:]]
        else:
            return await self._answer(batch)
        for part in parts:
            self._in_flight.add(task := spawn(self._answer(part)))
            task.add_done_callback(self._in_flight.discard)
        await asyncio.wait(self._in_flight, return_when=asyncio.FIRST_COMPLETED)
        return None

    async def _answer(self, batch: list[tuple[Item, asyncio.Future[Reply]]]) -> None:
        batch = [request for request in batch if not request[1].done()]
        if not batch:
            return
        replies: Sequence[Reply | Exception] = ()
        try:
            replies = await self._send([item for item, _ in batch])
        except Exception as error:
            replies = [error] * len(batch)
            if isinstance(error, BrokerUnavailable):
                # Those behind would each sit through a timeout of their own, one after another.
                self._refuse_waiting(str(error))
        except BaseException:  # such as a cancellation
            closed = BrokerUnavailable("the connection was closed", outcome_unknown=True)
            replies = [closed] * len(batch)
            raise
        finally:
            for (_, future), reply in zip(batch, replies, strict=True):
                if future.done():
                    continue
                if isinstance(reply, Exception):
                    future.set_exception(reply)
                else:
                    future.set_result(reply)

    def _refuse_waiting(self, reason: str) -> None:
        for _, future in self._requests.take_all():
            if not future.done():
                future.set_exception(BrokerUnavailable(reason))
