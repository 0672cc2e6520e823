"""Redis connections: one that all callers share, private ones for blocking reads, and pub/sub."""

import asyncio
import contextlib
import hashlib
import math
import ssl
from collections.abc import Sequence
from importlib import resources
from typing import Any, NoReturn

import redis
import redis.asyncio
from redis import exceptions
from redis.asyncio.connection import AbstractConnection, parse_url

from aqworker.batching import Batcher
from aqworker.connections.subscriptions import Subscriptions
from aqworker.errors import AqworkerError, BrokerUnavailable, ImproperlyConfigured, ServerRefused
from aqworker.timing import Deadline, spawn, stop, wait_for_event
from aqworker.urls import Url

Word = bytes | str | int
Command = Sequence[Word]

# Replies are parsed here, so a URL's options may not change their shape.
_WIRE_OPTIONS = {"protocol": 2, "decode_responses": False, "encoding": "utf-8"}
_FAILURES = (exceptions.RedisError, OSError)
_MISCONFIGURED = (
    exceptions.AuthenticationError,
    exceptions.AuthenticationWrongNumberOfArgsError,
    exceptions.NoPermissionError,
    ssl.SSLCertVerificationError,
)


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)  # rounded up, so that nothing happens early


class Refused(ServerRefused):
    """Redis answered with an error."""

    def __init__(self, url: Url, reply: exceptions.ResponseError) -> None:
        super().__init__(f"{url} refused a command: {reply}")
        self.code = reply.status_code


class Script:
    """A Lua script, made of the given files of a package."""

    def __init__(self, package: str, *files: str) -> None:
        folder = resources.files(package)
        self.source = b"\n".join((folder / name).read_bytes() for name in files)
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()


class Line:
    """One socket, for one user at a time. It connects when it is used."""

    def __init__(self, url: Url, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        try:
            # Deadlines are ours, because the library's would expire while the loop is blocked.
            options = {**parse_url(url.address), "socket_timeout": None}
            options |= {"socket_connect_timeout": None, **_WIRE_OPTIONS}
            pool = redis.asyncio.ConnectionPool(**options)  # type: ignore[arg-type]
            self._socket: AbstractConnection = pool.make_connection()  # type: ignore[no-untyped-call]
        except Exception as error:  # the library passes a query's values on unchecked
            raise ImproperlyConfigured(f"{url} has a bad option: {error}") from None

    async def exchange(self, commands: Sequence[Command], blocks_for: float = 0) -> list[Any]:
        """Send commands together. An error reply comes back as an exception in the list."""
        sent = False
        try:
            async with Deadline(self._timeout + blocks_for):
                await self._connect()
                sent = True
                await self._write(commands)
                replies = [await self._read_reply() for _ in commands]
        except _FAILURES as error:
            await self.close()
            raise self._explain(error, sent) from None
        except asyncio.CancelledError:
            await self.close()  # or the next user would read these replies
            raise
        if any(isinstance(reply, Refused) and reply.code == "READONLY" for reply in replies):
            await self.close()  # a demoted primary: the same address may now lead to the new one
        return replies

    async def send(self, commands: Sequence[Command]) -> None:
        """Write on an open line without waiting for replies."""
        try:
            if not self._socket.is_connected:
                raise exceptions.ConnectionError("the connection was closed")
            async with Deadline(self._timeout):
                await self._write(commands)
        except _FAILURES as error:
            raise self._explain(error, sent=True) from None

    async def receive(self, within: float) -> Any:
        try:
            async with Deadline(self._timeout + within):
                return await self._socket.read_response(timeout=math.inf)
        except _FAILURES as error:
            raise self._explain(error, sent=True) from None

    async def close(self) -> None:
        await self._socket.disconnect(nowait=True)

    async def _connect(self) -> None:
        # A server that went away while the line was idle has left an end-of-file to read.
        with contextlib.suppress(exceptions.ConnectionError):
            if self._socket.is_connected and not await self._socket.can_read():
                return
        await self.close()
        await self._socket.connect()  # type: ignore[no-untyped-call]

    async def _write(self, commands: Sequence[Command]) -> None:
        await self._socket.send_packed_command(self._socket.pack_commands(commands), False)

    async def _read_reply(self) -> Any:
        try:
            return await self._socket.read_response()
        except exceptions.NoPermissionError as error:
            return self._explain(error, sent=False)
        except exceptions.ResponseError as error:
            return Refused(self._url, error)

    def _explain(self, error: Exception, sent: bool) -> AqworkerError:
        if isinstance(error, _MISCONFIGURED) or isinstance(error.__cause__, _MISCONFIGURED):
            return ImproperlyConfigured(f"cannot use {self._url}: {error}")
        if isinstance(error, exceptions.ResponseError) and "DB index" in str(error):
            return ImproperlyConfigured(f"cannot use {self._url}: {error}")
        reason = str(error).rstrip(".") or f"no answer within {self._timeout:g} s"
        return BrokerUnavailable(f"cannot reach {self._url}: {reason}", outcome_unknown=sent)


class RedisConnection:
    """Concurrent callers' commands travel together on one line, in the order they were given."""

    def __init__(self, url: Url, timeout: float) -> None:
        self.url = url
        self._timeout = timeout
        self._line = self.new_line()
        self._batcher: Batcher[Command, Any] = Batcher(self._line.exchange)
        self.subscriptions = _PubSub(self.new_line())
        self.db = int(parse_url(url.address).get("db", 0))

    def call(self, *command: Word) -> asyncio.Future[Any]:
        return self._batcher.submit(command)

    async def run(self, script: Script, keys: Sequence[str], args: Sequence[Word]) -> Any:
        try:
            return await self.call("EVALSHA", script.sha, len(keys), *keys, *args)
        except Refused as error:
            if error.code != "NOSCRIPT":
                raise
        return await self.call("EVAL", script.source, len(keys), *keys, *args)

    def new_line(self) -> Line:
        return Line(self.url, self._timeout)

    def new_blocking_client(self, timeout: float) -> redis.Redis:
        """Return a synchronous client, for a thread that must not depend on the event loop."""
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        options = {**redis.connection.parse_url(self.url.address), **timeouts, **_WIRE_OPTIONS}  # type: ignore[no-untyped-call]
        return redis.Redis.from_pool(redis.ConnectionPool(**options))

    async def close(self) -> None:
        await self.subscriptions.close()
        await self._batcher.close()
        await self._line.close()


class _PubSub(Subscriptions):
    _PING_INTERVAL = 2.0

    def __init__(self, line: Line) -> None:
        super().__init__()
        self._line = line

    async def _serve(self) -> NoReturn:
        writer = None
        try:
            await self._line.exchange([("PING",)])
            writer = spawn(self._write())
            while True:
                match await self._line.receive(within=self._PING_INTERVAL):
                    case [b"message", topic, body]:
                        self._deliver(topic.decode(), body)
                    case [b"subscribe", topic, _]:
                        self._confirm(topic.decode())
        finally:
            await stop(writer)
            await self._line.close()

    async def _write(self) -> None:
        """If this fails, the reader notices: the replies to the pings stop."""
        while True:
            await wait_for_event(self._changed, self._PING_INTERVAL)
            added, removed = self._take_changes()
            changes = [("SUBSCRIBE", *added), ("UNSUBSCRIBE", *removed)]
            await self._line.send([command for command in changes if command[1:]] or [("PING",)])
