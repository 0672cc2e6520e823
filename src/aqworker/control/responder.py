"""A worker's end of remote control."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Coroutine, Mapping

from msgspec import Raw
from msgspec.structs import replace

from aqworker.config import names
from aqworker.control import wire
from aqworker.control.commands import Command
from aqworker.control.identity import Identity
from aqworker.drivers.broker import Broker
from aqworker.drivers.subscriptions import AwaitedListener
from aqworker.errors import AqworkerError, InvalidArgument, TooLargeForServer
from aqworker.formats.codec import encode_value
from aqworker.formats.message import NO_ARGS, Undecodable, encode
from aqworker.formats.records import Failure, clip
from aqworker.runtime.timing import LogicalClock, spawn, stop

logger = logging.getLogger("aqworker")

_MAX_IN_PROGRESS = 1000
_URL_PASSWORD = re.compile(rb'(://[^:/@\s"\\]*:)[^/\s"\\]+(?=@)|([?&]\w{0,20}password=)[^&\s"\\]+')


class Responder(AwaitedListener):
    """Each request is handled in a task of its own, so a slow one holds up no other."""

    def __init__(
        self,
        broker: Broker,
        identity: Identity,
        commands: Mapping[str, Command],
        max_size: int,
        on_gap: Callable[[bool], None],
        clock: LogicalClock,
    ) -> None:
        """`on_gap` gets True when requests may be missed, and False when they are heard again."""
        super().__init__()
        self._broker = broker
        self._identity = identity
        self.member = identity.member
        self.commands = commands
        self._max_size = max_size
        self._on_gap = on_gap
        self._handle_for: Callable[[Command], object] | None = None
        self._has_listened = False
        self._in_progress: set[asyncio.Task[None]] = set()
        self._unsubscribe: Callable[[], None] = lambda: None
        self.clock = clock

    async def start(self, handle_for: Callable[[Command], object]) -> None:
        """`handle_for` gives the first argument of a command."""
        self._handle_for = handle_for
        await self._broker.join(wire.TOPIC, self.member)
        self._unsubscribe = self._broker.subscribe(wire.TOPIC, self)
        await self.until_listening()
        await self._identity.settle()

    async def close(self) -> None:
        self._unsubscribe()
        if self._in_progress:  # such as the reply to `shutdown`
            await asyncio.wait(self._in_progress, timeout=1)
        await stop(*self._in_progress)

    def on_listening(self) -> None:
        super().on_listening()
        if self._has_listened:
            self._on_gap(False)
            self._begin(self._identity.claim())  # a namesake may have started meanwhile
        self._has_listened = True

    def on_lost(self, error: AqworkerError) -> None:
        super().on_lost(error)
        if self._has_listened:
            self._on_gap(True)

    def on_message(self, body: bytes) -> None:
        try:
            request = wire.decode_request(body)
        except Undecodable as error:
            logger.warning("ignored a control message, because %s", clip(str(error), 300))
            return
        if len(self._in_progress) >= _MAX_IN_PROGRESS:
            logger.warning("ignored the command %r: too many are in progress", request.command)
            return
        self.clock.tick(request.clock)
        self._begin(self._serve(request))

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        task = spawn(work)
        self._in_progress.add(task)
        task.add_done_callback(self._in_progress.discard)

    async def _serve(self, request: wire.Request) -> None:
        addressed = request.addresses(self.member.name, self.member.id)
        body = await self._obey(request) if addressed else wire.NOT_ADDRESSED
        if request.reply_to is None:
            return
        reply = wire.Reply(
            v=wire.VERSION,
            ticket=request.ticket,
            node=self.member.name,
            member=self.member.id,
            label="" if self._identity.label == self.member.name else self._identity.label,
            body=body,
            clock=self.clock.value,
        )
        with contextlib.suppress(AqworkerError):  # the caller reports this worker as missing
            try:
                await self._broker.broadcast([(request.reply_to, encode(reply))])
            except TooLargeForServer as error:
                body = Raw(encode({"error": f"{request.command}: the reply was refused: {error}"}))
                await self._broker.broadcast(
                    [(request.reply_to, encode(replace(reply, body=body)))]
                )

    async def _obey(self, request: wire.Request) -> Raw:
        try:
            result = await self.run(request.command, request.arguments)
            body = encode_value(f"{request.command}: the reply", result, self._max_size)
        except (Exception, SystemExit) as error:
            body = Raw(encode(error_reply(request.command, error)))
        return Raw(without_url_passwords(bytes(body)))

    async def run(self, name: str, arguments: Raw) -> object:
        """Check a command's arguments, and return its reply."""
        if (command := self.commands.get(name)) is None:
            hint = names.suggestion(name, self.commands)
            raise InvalidArgument(f"unknown command {name!r}.{hint}")
        assert self._handle_for is not None
        _, decoded = command.codec.decode_arguments(NO_ARGS, arguments)
        return await command.run(self._handle_for(command), decoded)


def error_reply(command: str, error: BaseException) -> dict[str, str]:
    """Log that a command has failed, and return what its caller is told."""
    expected = isinstance(error, AqworkerError)
    text = clip(str(error)) if expected else str(Failure.of(error))
    logger.error("the command %r failed: %s", command, text, exc_info=None if expected else error)
    return {"error": text}


def without_url_passwords(reply: bytes) -> bytes:
    return _URL_PASSWORD.sub(rb"\1\2***", reply)
