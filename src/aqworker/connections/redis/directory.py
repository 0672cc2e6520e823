"""Knowing which servers are the primaries now, by asking several that may disagree."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from aqworker.connections.redis.line import Fixed, Line
from aqworker.errors import AqworkerError, ImproperlyConfigured
from aqworker.timing import spawn, stop
from aqworker.urls import Server, Url

T = TypeVar("T")

_REFRESH_INTERVAL = 0.5
_LONGEST_TRUST = 1.0
_STRAGGLER_GRACE = 0.1


class Claim(NamedTuple, Generic[T]):
    epoch: int
    """Rises with each failover, so it tells a current answer from that of a server cut off."""
    layout: T


class Directory(ABC, Generic[T]):
    """While it is in use it keeps asking, since a deposed primary may go on taking writes."""

    def __init__(self, url: Url, options: Mapping[str, Any], timeout: float) -> None:
        self._url = url
        self._options = options
        self._timeout = timeout
        self._informants = list(url.servers)
        self._lines: dict[Server, Line] = {}
        self._layout: T | None = None
        self._asked_at = -math.inf
        self._answered = True
        self._asking: asyncio.Task[None] | None = None

    async def current(self) -> T:
        age = time.monotonic() - self._asked_at
        if age > _REFRESH_INTERVAL and (self._asking is None or self._asking.done()):
            self._asking = spawn(self._refresh())
            self._asking.add_done_callback(lambda task: task.cancelled() or task.exception())
        # Informants that were all silent would hold up every command.
        if self._asking is not None and age > _LONGEST_TRUST and self._answered:
            await asyncio.shield(self._asking)
        assert self._layout is not None
        return self._layout

    def doubt(self, demoted: bool = False) -> None:
        self._asked_at = -math.inf

    async def close(self) -> None:
        await stop(self._asking)
        for line in self._lines.values():
            await line.close()

    @abstractmethod
    async def _ask(self, line: Line, server: Server) -> Claim[T]: ...

    async def _refresh(self) -> None:
        """If nobody answers, the last layout stands: its primaries may well be up."""
        questions = [spawn(self._ask(self._line_to(each), each)) for each in self._informants]
        try:
            for answer in asyncio.as_completed(questions):
                try:
                    await answer
                except AqworkerError:
                    continue
                await asyncio.wait(questions, timeout=_STRAGGLER_GRACE)
                break
        finally:
            await stop(*questions)
        ended = [each for each in questions if not each.cancelled()]
        if claims := [each.result() for each in ended if each.exception() is None]:
            self._layout = max(claims, key=lambda claim: claim.epoch).layout
        elif self._layout is None:
            ended.sort(key=lambda each: not isinstance(each.exception(), ImproperlyConfigured))
            ended[0].result()
        self._asked_at, self._answered = time.monotonic(), bool(claims)
        for departed in self._lines.keys() - self._informants:
            await self._lines.pop(departed).close()

    def _line_to(self, server: Server) -> Line:
        if server not in self._lines:
            self._lines[server] = Line(self._url, self._options, Fixed(server), self._timeout / 2)
        return self._lines[server]
