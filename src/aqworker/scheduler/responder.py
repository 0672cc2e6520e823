"""A scheduler's end of the roll call. See schedules/roll_call.py."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import NoReturn

from msgspec import Raw

from aqworker.control import wire
from aqworker.drivers.broker import Broker, Member
from aqworker.drivers.subscriptions import AwaitedListener
from aqworker.errors import AqworkerError
from aqworker.formats.message import Undecodable, encode
from aqworker.scheduler.status import ScheduleStatus, row_of
from aqworker.schedules import roll_call

_MAX_WAITING = 100


class RollCallResponder(AwaitedListener):
    """Is on the roster from `join` until the broker is closed."""

    def __init__(
        self, broker: Broker, declared: Callable[[], Awaitable[list[ScheduleStatus]]]
    ) -> None:
        super().__init__()
        self._broker = broker
        self._declared = declared
        self._member = Member(secrets.token_hex(8), f"{socket.gethostname()}:{os.getpid()}")
        self._requests = asyncio.Queue[wire.Request](_MAX_WAITING)

    async def join(self) -> None:
        """Safe to repeat."""
        await self._broker.join(roll_call.TOPIC, self._member)
        self._broker.subscribe(roll_call.TOPIC, self)
        await self.until_listening()

    def on_message(self, body: bytes) -> None:
        with contextlib.suppress(Undecodable, asyncio.QueueFull):
            self._requests.put_nowait(wire.decode_request(body))

    async def run(self) -> NoReturn:
        while True:
            request = await self._requests.get()
            if request.command == roll_call.COMMAND and request.reply_to:
                with contextlib.suppress(AqworkerError):  # the caller reports the silence
                    await self._reply(request.reply_to, request.ticket)

    async def _reply(self, topic: str, ticket: str) -> None:
        rows = list(map(row_of, await self._declared()))
        reply = wire.Reply(
            v=wire.VERSION,
            ticket=ticket,
            node=self._member.name,
            member=self._member.id,
            body=Raw(encode(rows)),
        )
        await self._broker.broadcast([(topic, encode(reply))])
