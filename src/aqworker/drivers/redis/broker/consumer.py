"""Taking messages from Redis streams, and settling them.

On a sharded server no command can span two queues, and a blocking read for each queue would take
more messages than there is room for. There, senders announce each publish on the lane's due
channel, and the consumer takes from one queue at a time.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, cast

from aqworker.drivers import broker
from aqworker.drivers.broker import Ack, Action, Bury, Consumer, Delivery, Lane, Outgoing, Replace
from aqworker.drivers.liveness.leases import Dependent
from aqworker.drivers.redis.broker import layout
from aqworker.drivers.redis.broker.layout import LUA
from aqworker.drivers.redis.connection import RedisConnection, Refused
from aqworker.drivers.redis.connection.leases import RedisLeases
from aqworker.drivers.redis.connection.renewal import LeaseSpec
from aqworker.drivers.redis.scripts import Word, chunks, milliseconds
from aqworker.drivers.round_robin import RoundRobin
from aqworker.drivers.subscriptions import Alarm
from aqworker.errors import AqworkerError, BrokerUnavailable, raise_first
from aqworker.runtime.batching import MAX_BYTES, MAX_ITEMS
from aqworker.runtime.timing import spawn, stop, together, wait_for_event

_Settlement = tuple[Delivery, Action]
_PROMOTE_INTERVAL = 5.0


class _LaneAlarm(Alarm):
    def __init__(self, on_returned: Callable[[], None]) -> None:
        super().__init__()
        self._on_returned = on_returned

    def on_message(self, body: bytes) -> None:
        super().on_message(body)
        if body == layout.RETURNED:
            self._on_returned()


@dataclass(eq=False)
class RedisConsumer(Consumer):
    _redis: RedisConnection
    _layout: layout.Layout
    _leases: RedisLeases
    _broker: broker.Broker
    """Publishes the successors that a script cannot, since they are in another slot."""
    _dead_letter_ms: int
    _on_lost: Callable[[], None]

    def __post_init__(self) -> None:
        self._name = self._leases.new_holder()
        self._given_out: dict[Lane, set[Hashable]] = defaultdict(set)
        self._sent: dict[Delivery, set[Outgoing]] = defaultdict(set)
        self._lanes = RoundRobin()
        self._leased: set[Lane] = set()
        self._pause = min(1.0, self._leases.terms.interval)
        self._link = self._redis.new_link(blocks_for=self._pause)
        self._promoters: dict[Lane, asyncio.Task[None]] = {}
        self._maybe_ready: set[str] = set()  # the queues that are worth a take, if sharded
        self._announced = asyncio.Event()
        self._next_audit = self._next_sweep = 0.0
        self._waiting = self._some_returned = False

    async def assign(self, lanes: Sequence[Lane], window: int) -> None:
        await asyncio.gather(*(self._enter(lane) for lane in lanes if lane not in self._leased))
        self._lanes = RoundRobin(lanes)
        await stop(*(self._promoters.pop(lane) for lane in self._promoters.keys() - set(lanes)))
        for lane in set(lanes) - self._promoters.keys():
            self._promoters[lane] = spawn(self._promote(lane))
        await self._release_unseen()

    async def fetch(self, limit: int, max_bytes: int = MAX_BYTES) -> list[Delivery]:
        limit = min(limit, MAX_ITEMS)
        try:
            while True:
                self.looked_at = time.monotonic()
                if self.looked_at >= self._next_audit:
                    await self._release_unseen()
                if deliveries := await self._take(limit, max_bytes) or await self._wait():
                    return deliveries
        except BaseException:
            self._next_audit = 0
            raise

    async def holds(self, deliveries: Sequence[Delivery]) -> list[bool]:
        held: dict[Lane, set[Hashable]] = defaultdict(set)
        for lane in {delivery.lane for delivery in deliveries}:
            for ids in chunks([each.receipt for each in deliveries if each.lane == lane]):
                held[lane] |= await self._held(lane, *ids)
        return [delivery.receipt in held[delivery.lane] for delivery in deliveries]

    async def mark_started(self, delivery: Delivery) -> bool:
        keys = [self._layout.lane(delivery.lane).stream]
        args = (self._name, cast(bytes, delivery.receipt), broker.STARTED_MARK)
        # Replicated, since a failover that forgot the mark would have the task run again.
        return bool(await self._redis.run(LUA["mark_started"], keys, args, replicated=True))

    async def settle(self, batch: Sequence[_Settlement]) -> list[bool]:
        acks: dict[Lane, list[Any]] = defaultdict(list)
        moves: dict[Lane, dict[int, _Settlement]] = defaultdict(dict)
        handovers: dict[int, tuple[Delivery, Replace]] = {}
        for index, (delivery, action) in enumerate(batch):
            if type(action) is Ack:
                acks[delivery.lane].append(delivery.receipt)
            elif type(action) is Replace and self._crosses_slots(delivery, action):
                handovers[index] = delivery, action
            else:
                moves[delivery.lane][index] = delivery, action
        await together([self._ack(lane, ids) for lane in acks for ids in chunks(acks[lane])])
        done: list[int] = [True] * len(batch)
        for lane, group in moves.items():
            moved = await self._move(lane, list(group.values()))
            for index, is_moved in zip(group, moved, strict=True):
                done[index] = is_moved
        if handovers:
            # Each is finished before an error is raised, or a repeat would publish it again.
            work = (self._hand_over(*each) for each in handovers.values())
            outcomes = await asyncio.gather(*work, return_exceptions=True)
            for index, outcome in zip(handovers, outcomes, strict=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                done[index] = outcome
        for delivery, _ in batch if self._sent else ():
            self._sent.pop(delivery, None)
        return list(map(bool, done))

    def unsent(self, delivery: Delivery, action: Replace) -> list[Outgoing]:
        return [each for each in action.successors if each not in self._sent.get(delivery, ())]

    async def close(self) -> None:
        await stop(*self._promoters.values())
        await self._link.close()
        # If this fails, the leases lapse instead.
        await asyncio.gather(*map(self._leave, self._leased), return_exceptions=True)

    async def _enter(self, lane: Lane) -> None:
        await self._leases.acquire(self._lease_on(lane), Dependent(self._on_lost))
        self._leased.add(lane)
        with contextlib.suppress(Refused):  # by a full server, where a sender has listed the queue
            await self._layout.register([lane.queue])[0]

    async def _leave(self, lane: Lane) -> None:
        lease = self._lease_on(lane)
        self._leases.forget(lease)
        await self._redis.run(LUA["leave"], lease.keys, [self._name])

    def _lease_on(self, lane: Lane) -> LeaseSpec:
        keys, duration = self._layout.lane(lane), self._leases.terms.lease
        declared = (keys.stream, keys.leases)
        return LeaseSpec(layout.RENEW, declared, self._name, duration, keys.due_channel)

    async def _take(self, limit: int, max_bytes: int) -> list[Delivery]:
        self._some_returned = False
        if not self._redis.sharded:
            return await self._take_from(list(self._lanes), limit, max_bytes) if self._lanes else []
        if time.monotonic() >= self._next_sweep:  # in case an announcement was missed
            self._maybe_ready = {lane.queue for lane in self._lanes}
            self._next_sweep = time.monotonic() + self._pause
        for lanes in self._lanes.by_queue():
            if (queue := lanes[0].queue) in self._maybe_ready:
                self._maybe_ready.remove(queue)
                if deliveries := await self._take_from(lanes, limit, max_bytes):
                    self._maybe_ready.add(queue)
                    return deliveries
        return []

    async def _take_from(self, lanes: list[Lane], limit: int, max_bytes: int) -> list[Delivery]:
        streams = [self._layout.lane(lane).stream for lane in lanes]
        runs = await self._redis.run(LUA["take"], streams, [self._name, limit, max_bytes])
        deliveries = []
        for number, counter, ids, bodies in runs:
            deliveries += self._give_out(lanes[number - 1], ids, bodies, counter)
            self._lanes.served(lanes[number - 1])
        return deliveries

    async def _wait(self) -> list[Delivery]:
        """Wait briefly for one new entry, since a blocking read cannot stop at a number of bytes.

        It does not see entries that are given back, which the next take finds.
        """
        if self._some_returned:
            return []
        if self._redis.sharded or not self._lanes:
            await wait_for_event(self._announced, self._pause)
            self._announced.clear()
            return []
        lanes = {self._layout.lane(lane).stream.encode(): lane for lane in self._lanes}
        command: list[Word] = ["XREADGROUP", "GROUP", layout.GROUP, self._name]
        command += ("COUNT", 1, "BLOCK", milliseconds(self._pause))
        command += ("STREAMS", *lanes, *[">"] * len(lanes))
        try:
            self._waiting = True
            reply = await self._link.call(tuple(command))
        except Refused as refusal:
            if refusal.code in ("NOGROUP", "UNBLOCKED"):
                return []  # the stream was deleted, and the next take creates it again
            raise
        except BrokerUnavailable:
            if not self._some_returned:
                raise
            self._next_audit = 0
            return []
        except asyncio.CancelledError:
            self._link.drop()  # or the read would go on, and take what nobody is waiting for
            raise
        finally:
            self._waiting = False
        # Redis can wake a read for a stream that has no entry left to give it.
        if not (filled := [(stream, entries) for stream, entries in reply or () if entries]):
            return []
        (stream, [(id, fields)]), *others = filled
        deliveries = self._give_out(lanes[stream], [id], [fields], 0)
        if others:  # COUNT is per stream, and these lanes filled at the same instant
            self._next_audit = 0
            with contextlib.suppress(AqworkerError):
                await self._release_unseen()
        return deliveries

    def _give_out(
        self, lane: Lane, ids: list[bytes], bodies: list[Any], counter: int
    ) -> list[Delivery]:
        """Each of `bodies` is a message, or else all the fields of an entry."""
        self._given_out[lane].update(ids)
        crashes, started = broker.read_count(counter)
        bodies = [each if type(each) is bytes else layout.body_of(each) for each in bodies]
        return list(map(Delivery, repeat(lane), bodies, ids, repeat(crashes), repeat(started)))

    async def _release_unseen(self) -> None:
        """Give back entries that the server sent to a read whose reply never arrived.

        Call it only between reads, since the entries of a read in flight look just the same.
        """

        async def release(lane: Lane) -> None:
            unseen = await self._held(lane) - self._given_out[lane]
            await self._move(lane, [(Delivery(lane, b"", id), broker.RELEASE) for id in unseen])

        await asyncio.gather(*map(release, self._leased))
        self._next_audit = time.monotonic() + self._leases.terms.lease

    def _on_returned(self) -> None:
        """A blocking read sees only new entries, and can be ended only by hanging up."""
        self._some_returned = True
        if self._waiting:
            self._link.drop()

    async def _promote(self, lane: Lane) -> None:
        """Move delayed messages to the stream as they fall due."""
        stream, delayed, _, _, channel = self._layout.lane(lane)
        alarm = _LaneAlarm(self._on_returned)
        unsubscribe = self._redis.subscriptions.add(channel, alarm)
        try:
            while True:
                alarm.clear()
                try:
                    wait_ms = await self._redis.run(LUA["promote"], [stream, delayed], [])
                except AqworkerError:  # which `fetch` meets too, and reports
                    wait_ms = 1000
                if self._redis.sharded:  # otherwise the blocking read notices by itself
                    self._maybe_ready.add(lane.queue)
                    self._announced.set()
                wait = min(wait_ms / 1000, _PROMOTE_INTERVAL) if wait_ms >= 0 else _PROMOTE_INTERVAL
                await wait_for_event(alarm, wait)
        finally:
            unsubscribe()

    def _crosses_slots(self, delivery: Delivery, action: Replace) -> bool:
        queue = delivery.lane.queue
        return self._redis.sharded and any(each.lane.queue != queue for each in action.successors)

    async def _hand_over(self, delivery: Delivery, action: Replace) -> bool:
        """Publish the successors and then ack, so a crash in between can only repeat them."""
        if not await self._held(delivery.lane, delivery.receipt):
            self._given_out[delivery.lane].discard(delivery.receipt)
            return False
        unsent = self.unsent(delivery, action)
        errors = await self._broker.publish([each.carrying_on() for each in unsent])
        self._sent[delivery].update(s for s, error in zip(unsent, errors, strict=True) if not error)
        raise_first(errors)
        await self._ack(delivery.lane, [delivery.receipt])
        return True

    async def _held(self, lane: Lane, *among: Any) -> set[Hashable]:
        stream = self._layout.lane(lane).stream
        return set(await self._redis.run(LUA["held"], [stream], [self._name, *among]))

    async def _ack(self, lane: Lane, ids: Sequence[Any]) -> None:
        await self._redis.run(LUA["ack"], [self._layout.lane(lane).stream], [b" ".join(ids)])
        self._given_out[lane].difference_update(ids)

    async def _move(self, lane: Lane, batch: list[_Settlement]) -> list[int]:
        successors = [action.successors for _, action in batch if type(action) is Replace]
        self._layout.register({each.lane.queue for each in chain(*successors)} - {lane.queue})
        done, own = [], self._layout.lane(lane)
        for part in chunks(batch, 3 + max(map(len, successors), default=0)):
            keys = {own.stream: 1, own.dead: 2}
            args: list[Word] = [self._name, self._dead_letter_ms]
            for delivery, action in part:
                args.append(cast(bytes, delivery.receipt))
                if type(action) is Replace:
                    args += ("replace", self._layout.pack(action.successors, keys))
                else:
                    args += ("bury", action.letter) if type(action) is Bury else ("release", "")
            done += await self._redis.run(LUA["settle"], list(keys), args)
            self._given_out[lane].difference_update([delivery.receipt for delivery, _ in part])
        return done
