"""One socket to one Redis server."""

import asyncio
import contextlib
import math
import ssl
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import redis.asyncio
from redis import exceptions
from redis.asyncio.connection import parse_url

from aqworker.errors import AqworkerError, BrokerUnavailable, ImproperlyConfigured, ServerRefused
from aqworker.timing import Deadline
from aqworker.urls import Server, Url

Word = bytes | str | int
Command = Sequence[Word]

# Replies are parsed here, so a URL's options may not change their shape. Deadlines are ours,
# because the library's would expire while the loop is blocked.
_OUR_OPTIONS = {
    "protocol": 2,
    "decode_responses": False,
    "encoding": "utf-8",
    "socket_timeout": None,
    "socket_connect_timeout": None,
}
_FAILURES = (exceptions.RedisError, OSError)
_MISCONFIGURED = (
    exceptions.AuthenticationError,
    exceptions.AuthenticationWrongNumberOfArgsError,
    exceptions.NoPermissionError,
    ssl.SSLCertVerificationError,
)


class Replicated(tuple[Word, ...]):
    """A command that is done only when enough replicas have its writes."""


class Refused(ServerRefused):
    """Redis answered with an error."""

    def __init__(self, url: Url, reply: exceptions.ResponseError) -> None:
        super().__init__(f"{url} refused a command: {reply}")
        self.code = reply.status_code
        self.text = str(reply)


class Place(NamedTuple):
    """Where a line should lead. When that changes, the line connects again."""

    server: Server | None = None
    """None for the one that the URL names."""
    era: int = 0
    """Counts demotions, after each of which the same name may lead to another server."""


class Guide(Protocol):
    async def locate(self) -> Place: ...

    def doubt(self, demoted: bool) -> None:
        """The server could not be reached, or is a replica."""


def options_of(url: Url) -> dict[str, Any]:
    try:
        return dict(parse_url(url.address))
    except ValueError as error:
        raise ImproperlyConfigured(f"{url} has a bad option: {error}") from None


class Line:
    """For one user at a time. It connects when it is used."""

    def __init__(
        self, url: Url, options: Mapping[str, Any], guide: Guide, timeout: float, replicas: int = 0
    ) -> None:
        self._url = url
        self._guide = guide
        self._timeout = timeout
        self._replicas = replicas
        self._place: Place | None = None
        try:
            pool = redis.asyncio.ConnectionPool(**{**options, **_OUR_OPTIONS})
            self._socket: Any = pool.make_connection()  # type: ignore[no-untyped-call]
        except Exception as error:  # the library passes a query's values on unchecked
            raise ImproperlyConfigured(f"{url} has a bad option: {error}") from None

    async def exchange(self, commands: Sequence[Command], blocks_for: float = 0) -> list[Any]:
        """Send commands together. An error reply comes back as an exception in the list."""
        if self._replicas and any(type(command) is Replicated for command in commands):
            return await self._exchange_and_wait(commands)
        return await self._exchange(commands, blocks_for)

    async def send(self, commands: Sequence[Command]) -> None:
        """Write on an open line without waiting for replies."""
        try:
            if not self._socket.is_connected or await self._guide.locate() != self._place:
                raise exceptions.ConnectionError("the connection was closed")
            async with Deadline(self._timeout):
                await self._write(commands)
        except _FAILURES as error:
            await self.close()
            raise self._explain(error, sent=True) from None

    async def receive(self, within: float) -> Any:
        try:
            async with Deadline(self._timeout + within):
                return await self._socket.read_response(timeout=math.inf)
        except _FAILURES as error:
            raise self._explain(error, sent=True) from None

    async def close(self) -> None:
        await self._socket.disconnect(nowait=True)

    async def _exchange(self, commands: Sequence[Command], blocks_for: float) -> list[Any]:
        sent = False
        try:
            async with Deadline(self._timeout + blocks_for):
                await self._connect()
                sent = True
                await self._write(commands)
                return [await self._read_reply() for _ in commands]
        except AqworkerError:
            raise
        except _FAILURES as error:
            await self.close()
            self._guide.doubt(demoted=False)
            raise self._explain(error, sent) from None
        except asyncio.CancelledError:
            await self.close()  # or the next user would read these replies
            raise

    async def _exchange_and_wait(self, commands: Sequence[Command]) -> list[Any]:
        """WAIT covers only its own connection's writes, so it travels with them."""
        wait = ("WAIT", self._replicas, math.ceil(self._timeout * 500))
        *replies, copies = await self._exchange([*commands, wait], 0)
        if isinstance(copies, int) and copies >= self._replicas:
            return replies
        self._guide.doubt(demoted=False)
        outcome = f"only {copies} did" if isinstance(copies, int) else str(copies)
        short = ServerRefused(
            f"{self._replicas} of the replicas of {self._url} must confirm a write, and {outcome}",
            outcome_unknown=True,
        )
        return [
            short if type(command) is Replicated and not isinstance(reply, Exception) else reply
            for command, reply in zip(commands, replies, strict=True)
        ]

    async def _connect(self) -> None:
        place = await self._guide.locate()
        # A server that went away while the line was idle has left an end-of-file to read.
        with contextlib.suppress(exceptions.ConnectionError):
            if (
                place == self._place
                and self._socket.is_connected
                and not await self._socket.can_read()
            ):
                return
        await self.close()
        if place.server is not None:
            self._socket.host, self._socket.port = place.server
        self._place = place
        await self._socket.connect()

    async def _write(self, commands: Sequence[Command]) -> None:
        await self._socket.send_packed_command(self._socket.pack_commands(commands), False)

    async def _read_reply(self) -> Any:
        try:
            return await self._socket.read_response()
        except exceptions.NoPermissionError as error:
            return self._explain(error, sent=False)
        except exceptions.ResponseError as error:
            if "against a read only replica" in str(error):  # which a script's error may wrap
                self._guide.doubt(demoted=True)
            if error.status_code in ("MOVED", "CROSSSLOT") and self._url.topology != "cluster":
                return ImproperlyConfigured(
                    f"{self._url} is a node of a Redis Cluster. Write redis+cluster://"
                )
            return Refused(self._url, error)

    def _explain(self, error: Exception, sent: bool) -> AqworkerError:
        causes = (error, error.__cause__, error.__context__)
        if any(isinstance(cause, _MISCONFIGURED) for cause in causes):
            return ImproperlyConfigured(f"cannot use {self._url}: {error}")
        if (
            any(isinstance(cause, FileNotFoundError) for cause in causes)
            and "rediss" in self._url.masked
        ):
            return ImproperlyConfigured(
                f"cannot use {self._url}: a file of its ssl_ options is missing"
            )
        if isinstance(error, exceptions.ResponseError) and "DB index" in str(error):
            return ImproperlyConfigured(f"cannot use {self._url}: {error}")
        reason = str(error).rstrip(".") or f"no answer within {self._timeout:g} s"
        return BrokerUnavailable(f"cannot reach {self._url}: {reason}", outcome_unknown=sent)


class Fixed:
    """The guide to a server that does not move."""

    def __init__(self, server: Server | None = None) -> None:
        self._place = Place(server)

    async def locate(self) -> Place:
        return self._place

    def doubt(self, demoted: bool) -> None:
        if demoted:
            self._place = self._place._replace(era=self._place.era + 1)
