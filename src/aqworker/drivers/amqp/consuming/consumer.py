"""Taking messages from quorum queues, and settling them."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, cast

from aqworker.drivers.amqp.connection.library import MAX_PENDING_COMMANDS
from aqworker.drivers.amqp.consuming.channel import (
    CRASHES_HEADER,
    STARTED_HEADER,
    ConsumerChannel,
    Receipt,
)
from aqworker.drivers.amqp.consuming.lane_consumers import LaneConsumers
from aqworker.drivers.amqp.consuming.prefetch import MAX_COUNT, REFILL_TIME
from aqworker.drivers.amqp.consuming.started import StartedMarks
from aqworker.drivers.amqp.publishing.publisher import Publisher
from aqworker.drivers.amqp.topology import Namespace, Publication
from aqworker.drivers.amqp.topology.namespace import DELETION_GRACE
from aqworker.drivers.broker import (
    RELEASE,
    Ack,
    Action,
    Bury,
    Consumer,
    Delivery,
    Lane,
    Outgoing,
    Release,
    Replace,
)
from aqworker.errors import AqworkerError, PermanentRefusal, TooLargeForServer, raise_first
from aqworker.runtime.batching import MAX_BYTES, MAX_ITEMS, BatchQueue
from aqworker.runtime.timing import Backoff, mark_retrieved, spawn, stop, wait_for_event

logger = logging.getLogger("aqworker")

_LOOK_INTERVAL = 1.0
_REDELIVERIES = 3
"""After so many a message is republished, since a policy's delivery limit would soon delete it."""
_TIME_TO_CANCEL = 0.25


@dataclass(eq=False)
class AmqpConsumer(Consumer):
    _namespace: Namespace
    _publisher: Publisher
    _dead_letter_expires: float
    _on_lost: Callable[[], None]
    pushes = True

    def __post_init__(self) -> None:
        self._names = self._namespace.names
        self._wake = asyncio.Event()
        self._lanes = LaneConsumers(self._namespace, self._receive, self._on_closed, self._wake.set)
        self._request: asyncio.Task[None] | None = None
        self._came_early = BatchQueue(self._delay_again)
        self._often_redelivered = BatchQueue(self._move_when_possible)
        self._not_republished: deque[Delivery] = deque()
        self._published: set[tuple[Receipt, int, bytes]] = set()
        self._is_ending = False
        self._last_acks: Counter[tuple[ConsumerChannel, Lane]] = Counter()
        """Those since the consumers were cancelled, which made sure of the earlier ones."""
        self._started = StartedMarks(self._namespace, self._wake.set)

    async def assign(self, lanes: Sequence[Lane], window: int) -> None:
        if self._request is not None:
            await asyncio.wait([self._request])
        await self._shielded(functools.partial(self._reassign, lanes, min(window, MAX_COUNT)))

    async def fetch(self, limit: int, max_bytes: int = MAX_BYTES) -> list[Delivery]:
        while True:
            self._wake.clear()
            self.looked_at = time.monotonic()
            if self._lanes.unserved():
                await self._shielded(self._lanes.serve)
            elif aside := self._started.returned or self._not_republished:
                return [aside.popleft()]
            elif deliveries := self._lanes.take(limit, max_bytes):
                return deliveries
            else:
                self._lanes.widen()
                outranked = self._lanes.inbox.lanes()
                await wait_for_event(self._wake, REFILL_TIME / 4 if outranked else _LOOK_INTERVAL)

    async def holds(self, deliveries: Sequence[Delivery]) -> list[bool]:
        held = await self._held(deliveries)
        for delivery, ours in zip(deliveries, held, strict=True):
            if not ours:
                self._started.give_up(_receipt(delivery))
        return held

    async def mark_started(self, delivery: Delivery) -> bool:
        return await self._started.mark(delivery)

    async def settle(self, batch: Sequence[tuple[Delivery, Action]]) -> list[bool]:
        if any(type(action) is Release for _, action in batch):
            await self._let_consumers_cancel()
        return await self._settle(batch)

    def set_aside(self, delivery: Delivery) -> None:
        channel, tag = _receipt(delivery)
        if prefetch := channel.prefetch.get(delivery.lane):
            prefetch.set_aside(tag)
            self._wake.set()

    def look_further(self, delivery: Delivery) -> None:
        channel, _ = _receipt(delivery)
        if prefetch := channel.prefetch.get(delivery.lane):
            prefetch.look_further()

    def unsent(self, delivery: Delivery, action: Replace) -> Sequence[Outgoing]:
        sent = {place for receipt, place, _ in self._published if receipt == delivery.receipt}
        return [each for place, each in enumerate(action.successors) if place not in sent]

    async def close(self) -> None:
        await stop(self._request)
        try:
            await self._secure_last_acks()
            await self._started.close()
            await self._lanes.close()
        finally:
            await self._came_early.close()  # last, when no more can come
            await self._often_redelivered.close()

    async def _secure_last_acks(self) -> None:
        """Wait until the server holds back no ack, or finished tasks would be delivered again.

        AMQP has no reply to an ack. So ask each busy lane for a message, and give that back.
        """
        busy = [place for place, count in self._last_acks.items() if count > MAX_PENDING_COMMANDS]
        with contextlib.suppress(AqworkerError, TimeoutError):
            async with asyncio.timeout(self._namespace.connection.timeout):
                for channel, lane in busy:
                    await self._lanes.receive_one(channel, lane)
                    await self._reassign([], 0)

    async def _settle(self, batch: Sequence[tuple[Delivery, Action]]) -> list[bool]:
        held = await self._held([delivery for delivery, _ in batch])
        moves = []
        for (delivery, action), ours in zip(batch, held, strict=True):
            if type(action) is not Ack and ours:
                moves.append((delivery, action))
            elif type(action) is not Ack:
                self._started.give_up(_receipt(delivery))
        await self._ack([delivery for delivery, action in batch if type(action) is Ack])
        if moves:
            await self._move(moves)
        return held

    async def _move(self, moves: list[tuple[Delivery, Action]]) -> None:
        """Publish what follows each delivery, and ack those whose successors all arrived.

        A repeat, as while a limit on queues refuses one successor, does not send the others again.
        """
        sends = {
            key: each
            for delivery, action in moves
            for place, each in enumerate(self._successors(delivery, action))
            if (key := (_receipt(delivery), place, each.body)) not in self._published
        }
        errors = await self._publisher.send(list(sends.values()), patient=True)
        self._published.update(key for key, error in zip(sends, errors, strict=True) if not error)
        unmoved = {receipt for receipt, _, _ in sends.keys() - self._published}
        await self._ack([delivery for delivery, _ in moves if delivery.receipt not in unmoved])
        self._published = {key for key in self._published if self._started.holds(key[0])}
        raise_first(errors)

    async def _held(self, deliveries: Sequence[Delivery]) -> list[bool]:
        receipts = cast(list[Receipt], [delivery.receipt for delivery in deliveries])
        if not self._started:
            return [channel.holds(tag) for channel, tag in receipts]
        await self._started.swapped(receipts)
        return list(map(self._started.holds, receipts))

    async def _shielded(self, request: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Cancelling a command would close its channel, and so requeue the running tasks."""
        if self._request is None or self._request.done():
            self._request = spawn(request())
            self._request.add_done_callback(mark_retrieved)
        await asyncio.shield(self._request)

    async def _reassign(self, lanes: Sequence[Lane], window: int) -> None:
        self._is_ending = not window
        await self._lanes.assign(lanes, window, self.budget)
        inbox = self._lanes.inbox
        if dropped := set(inbox.lanes()).difference(lanes):
            await self._let_consumers_cancel()
        for lane in dropped:
            while lane in inbox:
                unwanted, _ = inbox.take(lane, MAX_ITEMS, MAX_BYTES)
                # What is too large to publish again is requeued when the channel closes.
                with contextlib.suppress(TooLargeForServer):
                    await self._settle([(each, RELEASE) for each in unwanted])
        await self._lanes.serve()
        if not lanes:
            await self._came_early.flush()
            await self._often_redelivered.flush()

    async def _let_consumers_cancel(self) -> None:
        """Wait before a release, since a pause has every worker leave the lane at about this time.

        RabbitMQ counts a redelivery, which reads as a crash, for each message that is on its way to
        a consumer when that is cancelled. A worker that is shutting down leaves alone.
        """
        if not self._is_ending:
            await asyncio.sleep(_TIME_TO_CANCEL)

    def _receive(self, delivery: Delivery, headers: dict[str, Any]) -> None:
        if headers and (delay := self._names.unserved_delay(headers, delivery.body)):
            again = Replace([Outgoing(delivery.lane, delivery.body, delay)])
            self._came_early.add((delivery, again), len(delivery.body))
        elif isinstance(count := headers.get("x-delivery-count"), int) and count >= _REDELIVERIES:
            self._often_redelivered.add((delivery, RELEASE), len(delivery.body))
        else:
            self._lanes.inbox.add(delivery)

    async def _delay_again(self, batch: list[tuple[Delivery, Action]]) -> None:
        """Runs outside `fetch`, which an alarm that blocks publishing must not hold up."""
        logger.warning(
            "a delay queue has been deleted from RabbitMQ, with any tasks in it, or a delivery "
            "limit has cut a wait short. %d tasks that came early will wait again",
            len(batch),
        )
        await asyncio.sleep(DELETION_GRACE)
        self._publisher.forget_declarations()
        await self._move_when_possible(batch, are_due=False)

    async def _move_when_possible(
        self, batch: list[tuple[Delivery, Action]], are_due: bool = True
    ) -> None:
        """Tasks that are due and can never be published again are run as they are."""
        async for failures in Backoff():
            try:
                await self._settle(batch)
                return
            except AqworkerError as error:
                if are_due and isinstance(error, PermanentRefusal):
                    self._not_republished += [each for each, _ in batch if _receipt(each).is_held]
                    self._wake.set()
                    return
                level = logging.DEBUG if failures else logging.WARNING
                logger.log(level, "cannot move messages in RabbitMQ yet: %s", error)
            self._publisher.forget_declarations()

    def _on_closed(self, reason: BaseException | None) -> None:
        if "delivery acknowledgement" in str(reason):
            logger.warning(
                "RabbitMQ took back this worker's tasks, because one ran for longer than the "
                "server's consumer_timeout. Raise that setting in rabbitmq.conf"
            )
        self._on_lost()

    def _successors(self, delivery: Delivery, action: Action) -> list[Publication]:
        """Headers are built anew: the server drops a message that still has its x-death."""
        if isinstance(action, Replace):
            return list(map(self._names.task, action.successors))
        receipt = _receipt(delivery)
        current = self._started.current(receipt)
        headers = current.foreign_headers() if current else {}
        if isinstance(action, Bury):
            dead = self._names.dead(delivery.lane.queue)
            return [Publication(dead, action.letter, headers, self._dead_letter_expires)]
        # A nack would count as a delivery, so a released message is published again.
        headers[CRASHES_HEADER] = delivery.crashes
        if delivery.started or current != receipt:
            headers[STARTED_HEADER] = ""
        return [Publication(self._names.lane(delivery.lane), delivery.body, headers)]

    async def _ack(self, deliveries: list[Delivery]) -> None:
        if self._is_ending:
            self._last_acks.update((_receipt(each).channel, each.lane) for each in deliveries)
        tags = defaultdict(list)
        receipts = cast(list[Receipt], [delivery.receipt for delivery in deliveries])
        for channel, tag in self._started.finish(receipts) if self._started else receipts:
            tags[channel].append(tag)
        for channel, finished in tags.items():
            if channel.is_open:
                async with self._namespace.connection.guard():
                    await channel.ack(finished)


def _receipt(delivery: Delivery) -> Receipt:
    return cast(Receipt, delivery.receipt)
