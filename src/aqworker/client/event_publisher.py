"""Publishing events. No task waits for one, so events that cannot be sent are dropped."""

import asyncio
import contextlib
import os
import time
from collections import deque

from msgspec.json import Encoder

from aqworker.drivers.broker import Broker
from aqworker.errors import AqworkerError
from aqworker.formats import event_batch, previews
from aqworker.formats.event_batch import Event
from aqworker.formats.message import Message
from aqworker.runtime.timing import LogicalClock, as_iso, spawn, stop

MAX_WAITING_BYTES = 4 * 2**20

_BATCH_BYTES = 128 * 2**10
_LINGER = 0.02
"""How long events gather into a batch. Tasks never linger, since their senders are waiting."""

_OPENING = b'{"v":%d,"events":[' % event_batch.VERSION


class _Batch:
    def __init__(self) -> None:
        self.body = bytearray(_OPENING)
        self.count = 0


class EventPublisher:
    def __init__(self, broker: Broker, hostname: str, clock: LogicalClock) -> None:
        self.dropped = 0
        self._broker = broker
        self._hostname = hostname
        self._pid = os.getpid()
        self._clock = clock
        self._encode_into = Encoder().encode_into
        self._waiting: deque[_Batch] = deque()
        self._pump: asyncio.Task[None] | None = None

    def rename(self, hostname: str) -> None:
        self._hostname = hostname

    def send(self, type: str, event: Event, pid: int | None = None) -> None:
        event["type"] = type
        event["hostname"] = self._hostname
        event["pid"] = pid or self._pid
        event["timestamp"] = time.time()
        event["clock"] = self._clock.value = self._clock.value + 1  # `tick`, without a call
        waiting = self._waiting
        if not waiting or len(waiting[-1].body) >= _BATCH_BYTES:
            self._open_batch()
        batch = waiting[-1]
        self._encode_into(event, batch.body, -1)
        batch.body += b","
        batch.count += 1

    async def close(self, patience: float) -> None:
        try:
            if self._pump is not None:
                await asyncio.wait([self._pump], timeout=patience)
        finally:
            await stop(self._pump)

    def _open_batch(self) -> None:
        if len(self._waiting) >= MAX_WAITING_BYTES // _BATCH_BYTES:
            self.dropped += self._waiting.popleft().count
        self._waiting.append(_Batch())
        if self._pump is None or self._pump.done():
            self._pump = spawn(self._drain())

    async def _drain(self) -> None:
        while self._waiting:
            await asyncio.sleep(_LINGER)
            batches = list(self._waiting)
            self._waiting.clear()
            messages = [(event_batch.TOPIC, bytes(each.body[:-1]) + b"]}") for each in batches]
            with contextlib.suppress(AqworkerError):
                await self._broker.broadcast(messages)
                continue
            self.dropped += sum(each.count for each in batches)


def about(message: Message) -> Event:
    """Return the fields that every task event has."""
    event: Event = {
        "uuid": message.id,
        "name": message.task,
        "retries": message.attempt - 1,
        "sent": message.sent,
    }
    if message.journal:  # one attempt may then pass through many workers, whose clocks differ
        event["turn"] = message.turn
    return event


def introduce(message: Message, queue: str) -> Event:
    """Return the fields of `about`, with the task's arguments, queue and times."""
    event = about(message)
    event["args"], event["kwargs"] = previews.arguments_as_text(message)
    event["queue"] = queue
    event["eta"] = message.eta and as_iso(message.eta)
    event["expires"] = message.expires and as_iso(message.expires)
    event["root_id"] = message.root or message.id
    event["parent_id"] = message.parent
    return event
