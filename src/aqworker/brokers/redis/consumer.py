"""Taking messages from Redis streams, and settling them."""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

from aqworker.brokers.base import (
    RELEASE,
    Ack,
    Action,
    Bury,
    Consumer,
    Delivery,
    Lane,
    Release,
    Replace,
)
from aqworker.brokers.redis import layout
from aqworker.brokers.redis.leases import RedisLeases
from aqworker.connections.redis import RedisConnection, Refused, Word, milliseconds
from aqworker.connections.subscriptions import Alarm
from aqworker.errors import AqworkerError
from aqworker.timing import spawn, stop, wait_for_event

_MAX_TAKE = 1000
_MAX_WAIT = 50  # a blocking read cannot stop at a number of bytes
_PROMOTE_INTERVAL = 5.0


class RedisConsumer(Consumer):
    def __init__(
        self,
        connection: RedisConnection,
        keys: layout.Layout,
        leases: RedisLeases,
        lanes: Sequence[Lane],
        *,
        blocking: bool,
        dead_letter_expires: float,
        on_lost: Callable[[], None],
    ) -> None:
        self._redis = connection
        self._keys = keys.lane
        self._leases = leases
        self._lanes = deque(lanes)
        self._line = connection.new_line() if blocking else None
        self._dead_letter_ms = milliseconds(dead_letter_expires)
        self._on_lost = on_lost
        self._name = leases.new_owner()
        self._given_out: dict[Lane, set[Hashable]] = {lane: set() for lane in lanes}
        self._next_audit = time.monotonic() + leases.terms.duration
        self._promoters: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await asyncio.gather(
            *(self._leases.acquire(self._keys(lane), self._name) for lane in self._lanes)
        )
        self._leases.thread.on_lost.add(self._on_lost)
        self._promoters = [spawn(self._promote(self._keys(lane))) for lane in self._lanes]

    async def fetch(self, limit: int) -> list[Delivery]:
        limit = min(limit, _MAX_TAKE)
        try:
            while True:
                if time.monotonic() >= self._next_audit:
                    await self._release_unseen()
                if deliveries := await self._take(limit) or await self._wait(limit):
                    return deliveries
        except BaseException:
            self._next_audit = 0
            raise

    async def holds(self, deliveries: Sequence[Delivery]) -> list[bool]:
        held = {lane: await self._held(lane) for lane in {each.lane for each in deliveries}}
        return [delivery.receipt in held[delivery.lane] for delivery in deliveries]

    async def settle(self, batch: Sequence[tuple[Delivery, Action]]) -> list[bool]:
        acks: dict[Lane, list[Any]] = defaultdict(list)
        moves: dict[Lane, list[int]] = defaultdict(list)
        for index, (delivery, action) in enumerate(batch):
            if type(action) is Ack:
                acks[delivery.lane].append(delivery.receipt)
            else:
                moves[delivery.lane].append(index)
        await asyncio.gather(*(self._ack(lane, ids) for lane, ids in acks.items()))
        done = [True] * len(batch)
        for lane, indexes in moves.items():
            moved = await self._move(lane, [batch[index] for index in indexes])
            for index, flag in zip(indexes, moved, strict=True):
                done[index] = bool(flag)
        return done

    async def stop(self) -> None:
        await stop(*self._promoters)
        await self._release_unseen()

    async def close(self) -> None:
        self._leases.thread.on_lost.discard(self._on_lost)
        await stop(*self._promoters)
        if self._line is not None:
            await self._line.close()
        await asyncio.gather(
            *(self._leases.surrender(self._keys(lane), self._name) for lane in self._lanes),
            return_exceptions=True,  # the leases will lapse instead
        )

    async def _take(self, limit: int) -> list[Delivery]:
        lanes = list(self._lanes)
        streams = [self._keys(lane).stream for lane in lanes]
        runs = await self._redis.run(layout.TAKE, streams, [self._name, limit])
        deliveries = []
        for number, crashes, entries in runs:
            deliveries += self._give_out(lanes[number - 1], entries, crashes)
        if runs:
            self._lanes.rotate(-runs[-1][0])  # the lane after the last one served goes first
        return deliveries

    async def _wait(self, limit: int) -> list[Delivery]:
        """Wait for new entries, but not for long: nothing announces returned ones."""
        pause = min(1.0, self._leases.terms.interval)
        if self._line is None:
            await asyncio.sleep(pause)
            return []
        lanes = {self._keys(lane).stream.encode(): lane for lane in self._lanes}
        command: list[Word] = ["XREADGROUP", "GROUP", layout.GROUP, self._name]
        command += (
            "COUNT",
            min(max(1, limit // len(lanes)), _MAX_WAIT),
            "BLOCK",
            milliseconds(pause),
        )
        command += ("STREAMS", *lanes, *[">"] * len(lanes))
        (reply,) = await self._line.exchange([command], blocks_for=pause)
        if isinstance(reply, Refused) and reply.code in ("NOGROUP", "UNBLOCKED"):
            return []  # the stream was deleted, and the next take creates it again
        if isinstance(reply, Exception):
            raise reply
        deliveries: list[Delivery] = []
        for stream, entries in reply or ():
            # COUNT is per stream, so lanes that filled at the same instant may exceed the limit.
            if len(entries) > (room := limit - len(deliveries)):
                entries, self._next_audit = entries[:room], 0
            deliveries += self._give_out(lanes[stream], entries, 0)
        if not self._next_audit:
            with contextlib.suppress(AqworkerError):
                await self._release_unseen()
        return deliveries

    def _give_out(self, lane: Lane, entries: list[Any], crashes: int) -> list[Delivery]:
        self._given_out[lane].update([entry[0] for entry in entries])
        body_of = layout.body_of
        return [Delivery(lane, body_of(fields), entry_id, crashes) for entry_id, fields in entries]

    async def _release_unseen(self) -> None:
        """Give back entries that the server sent to a read whose reply never arrived.

        Only between reads, since the entries of a read in flight look just the same.
        """
        lanes = list(self._lanes)
        for lane, held in zip(lanes, await asyncio.gather(*map(self._held, lanes)), strict=True):
            if unseen := held - self._given_out[lane]:
                await self._move(lane, [(Delivery(lane, b"", each), RELEASE) for each in unseen])
        self._next_audit = time.monotonic() + self._leases.terms.duration

    async def _held(self, lane: Lane) -> set[Hashable]:
        return set(await self._redis.run(layout.HELD, [self._keys(lane).stream], [self._name]))

    async def _ack(self, lane: Lane, ids: list[bytes]) -> None:
        await self._redis.run(layout.ACK, [self._keys(lane).stream], ids)
        self._given_out[lane].difference_update(ids)

    async def _move(self, lane: Lane, batch: list[tuple[Delivery, Action]]) -> list[int]:
        keys = [self._keys(lane).stream, self._keys(lane).dead]
        args: list[Word] = [self._name, self._dead_letter_ms]
        for delivery, action in batch:
            entry_id = cast(bytes, delivery.receipt)
            match action:
                case Release():
                    args += ("release", entry_id, 0, "", 0, "", "")
                case Bury(letter):
                    args += ("bury", entry_id, 0, "", 0, "", letter)
                case Replace(successor):
                    target = self._keys(successor.lane)
                    if target.stream not in keys[2:]:
                        keys += (target.stream, target.delayed)
                    place = keys.index(target.stream, 2) + 1
                    args += ("replace", entry_id, place, target.due_channel)
                    args += layout.enqueue_args(successor)
        done: list[int] = await self._redis.run(layout.SETTLE, keys, args)
        self._given_out[lane].difference_update([delivery.receipt for delivery, _ in batch])
        return done

    async def _promote(self, keys: layout.LaneKeys) -> None:
        """Move delayed messages to the stream as they fall due."""
        alarm = Alarm()
        unsubscribe = self._redis.subscriptions.add(keys.due_channel, alarm)
        try:
            while True:
                alarm.clear()
                try:
                    wait_ms = await self._redis.run(layout.PROMOTE, [keys.stream, keys.delayed], [])
                except AqworkerError:  # which `fetch` meets too, and reports
                    wait_ms = 1000
                wait = min(wait_ms / 1000, _PROMOTE_INTERVAL) if wait_ms >= 0 else _PROMOTE_INTERVAL
                await wait_for_event(alarm, wait)
        finally:
            unsubscribe()
