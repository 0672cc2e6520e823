"""Sending a request to the workers, and gathering replies until nobody more can answer."""

import asyncio
import contextlib
import inspect
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from aqworker.client import Client
from aqworker.config import names, units
from aqworker.config.settings import Settings
from aqworker.control import wire
from aqworker.control.poll import Answers, Poll
from aqworker.drivers.broker import Broker, Member
from aqworker.drivers.subscriptions import AwaitedListener, Unsubscribe
from aqworker.errors import read
from aqworker.formats.codec import encode_untyped
from aqworker.formats.message import Undecodable, encode

Callback = Callable[[dict[str, Any]], Awaitable[object] | object]
"""A function or coroutine that is called with each `{node: reply}` as it arrives."""

_MAX_HEARD = 10_000
_GRACE = 0.2
"""How long to go on listening once no reply is expected, though one may come."""


@dataclass(frozen=True, slots=True)
class Audience:
    """Whom a request is for, and how long to listen."""

    destination: Sequence[str] | None = None
    pattern: str | None = None
    timeout: float = 1.0
    limit: int | None = None
    callback: Callback | None = None
    expected: Collection[str] | None = None
    """The ids of the only members that are worth waiting for, if others are known to be silent."""

    @classmethod
    def checked(
        cls,
        destination: str | Iterable[str] | None = None,
        pattern: str | None = None,
        timeout: units.Duration = 1.0,
        limit: int | None = None,
        callback: Callback | None = None,
    ) -> Self:
        return cls(
            destination=None if destination is None else read("destination", _nodes, destination),
            pattern=None if pattern is None else read("pattern", names.name, pattern),
            timeout=read("timeout", units.positive_seconds, timeout),
            limit=None if limit is None else read("limit", units.count, limit),
            callback=callback,
        )


def _nodes(value: object) -> list[str]:
    nodes = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [names.name(node) for node in nodes]


class Caller(AwaitedListener):
    """One subscription serves all of a session's requests."""

    def __init__(self, broker: Broker, settings: Settings, topic: str = wire.TOPIC) -> None:
        """Requests go to the members of `topic`, who by default are the workers."""
        super().__init__()
        self._members_topic = topic
        self._broker = broker
        self._settings = settings
        self._topic = f"control.reply.{secrets.token_hex(12)}"
        self._unsubscribe: Unsubscribe | None = None
        self._inboxes: dict[str, asyncio.Queue[wire.Reply]] = {}
        self._heard: dict[Member, str] = {}
        self._clock = 0

    @classmethod
    def of(cls, client: Client) -> "Caller":
        session = client.session()
        if not isinstance(session.caller, cls):
            session.caller = cls(session.backend.broker, client.settings)
        return session.caller

    async def tell(self, command: str, arguments: Mapping[str, object], to: Audience) -> None:
        await self._send(self._request(command, arguments, to))

    async def ask(self, command: str, arguments: Mapping[str, object], to: Audience) -> Answers:
        request = self._request(command, arguments, to)
        request.reply_to, request.ticket = self._topic, secrets.token_hex(8)
        self._unsubscribe = self._unsubscribe or self._broker.subscribe(self._topic, self)
        await self.until_listening(2 * self._settings.broker_connection_timeout)
        self._inboxes[request.ticket] = inbox = asyncio.Queue[wire.Reply]()
        try:
            # Counted first: a worker that leaves on this very request is still waited for.
            poll = Poll(request, to.limit, await self._broker.roster(self._members_topic))
            await self._send(request)
            deadline = asyncio.get_running_loop().time() + to.timeout
            while not poll.is_over():
                if poll.awaits_only_namesakes() or poll.has_heard_all(to.expected):
                    deadline = min(deadline, asyncio.get_running_loop().time() + _GRACE)
                if (reply := await _next(inbox, deadline)) is None:
                    break
                self._clock = max(self._clock, reply.clock)
                entry = poll.add(reply)
                if entry and to.callback and inspect.isawaitable(called := to.callback(entry)):
                    await called
        finally:
            del self._inboxes[request.ticket]
        answers = poll.answers(self._heard)
        self._heard = ({} if poll.all_responded() else self._heard) | poll.responded()
        if len(self._heard) > _MAX_HEARD:
            self._heard.clear()
        return answers

    def close(self) -> None:
        """Only a caller that does not last as long as its broker needs this."""
        if self._unsubscribe is not None:
            self._unsubscribe()

    def on_message(self, body: bytes) -> None:
        with contextlib.suppress(Undecodable, KeyError):  # or it comes after its caller has gone
            reply = wire.decode_reply(body)
            self._inboxes[reply.ticket].put_nowait(reply)

    def _request(self, command: str, arguments: Mapping[str, object], to: Audience) -> wire.Request:
        self._clock += 1
        return wire.Request(
            v=wire.VERSION,
            command=command,
            arguments=encode_untyped(
                command, (), arguments, self._settings.max_message_size
            ).kwargs,
            destination=to.destination,
            pattern=to.pattern,
            clock=self._clock,
        )

    async def _send(self, request: wire.Request) -> None:
        await self._broker.broadcast([(self._members_topic, encode(request))])


async def _next(inbox: asyncio.Queue[wire.Reply], deadline: float) -> wire.Reply | None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            return await inbox.get()
    return None
