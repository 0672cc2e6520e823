"""The connection to a single server, on which the others build."""

import asyncio
import hashlib
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any, NoReturn, Self

from aqworker.batching import Batcher
from aqworker.connections.redis.line import (
    Command,
    Fixed,
    Guide,
    Line,
    Refused,
    Replicated,
    Word,
    options_of,
)
from aqworker.connections.subscriptions import Subscriptions
from aqworker.timing import spawn, stop, wait_for_event
from aqworker.urls import Url


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)  # rounded up, so that nothing happens early


class Script:
    """A Lua script, made of the given files of a package."""

    def __init__(self, package: str, *files: str) -> None:
        folder = resources.files(package)
        self.source = b"\n".join((folder / name).read_bytes() for name in files)
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()


class RedisConnection:
    """Concurrent callers' commands travel together, and reach a server in the order given."""

    sharded = False
    """If so, the keys of one command must share a hash tag."""

    def __init__(self, url: Url, timeout: float, replicas: int) -> None:
        self.url = url
        self._timeout = timeout
        self._replicas = replicas
        self._options = options_of(url)
        self.db = int(self._options.get("db", 0))
        self._guide = self._make_guide()
        self._line = self.new_line()
        self._batcher: Batcher[Command, Any] = Batcher(self._exchange)
        self.subscriptions = _PubSub(self.new_line())

    def call(self, *command: Word) -> asyncio.Future[Any]:
        return self._batcher.submit(command)

    async def run(
        self, script: Script, keys: Sequence[str], args: Sequence[Word], replicated: bool = False
    ) -> Any:
        kind = Replicated if replicated else tuple
        try:
            return await self._batcher.submit(
                kind(("EVALSHA", script.sha, len(keys), *keys, *args))
            )
        except Refused as error:
            if error.code != "NOSCRIPT":
                raise
        return await self._batcher.submit(kind(("EVAL", script.source, len(keys), *keys, *args)))

    async def call_primaries(self, *command: Word) -> list[Any]:
        return [await self.call(*command)]

    def new_line(self) -> Line:
        return Line(self.url, self._options, self._guide, self._timeout, self._replicas)

    def twin(self, timeout: float) -> Self:
        """Return another connection to the same servers, for the event loop that calls this."""
        return type(self)(self.url, timeout, 0)

    async def close(self) -> None:
        await self.subscriptions.close()
        await self._batcher.close()
        await self._line.close()

    def _make_guide(self) -> Guide:
        return Fixed()

    async def _exchange(self, commands: list[Command]) -> list[Any]:
        return await self._line.exchange(commands)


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
