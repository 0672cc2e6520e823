"""Turning a handler of typed requests into a route."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from aqworker.errors import InvalidArgument

T = TypeVar("T", bound=Struct)
R = TypeVar("R")

_MAX_BODY = 64 * 2**10
_SLOW = 1.0
_REST = 3
"""A slow answer is kept for this many times as long as it took to read."""


class Nothing(Struct):
    pass


class SlowCache(Generic[R]):
    """Pages poll every few seconds, so an answer that was slow to read is reused for a while."""

    def __init__(self) -> None:
        self._reading = asyncio.Lock()
        self._last: tuple[object, float, R] | None = None

    async def get(self, question: object, read: Callable[[], Awaitable[R]]) -> R:
        async with self._reading:
            began = time.monotonic()
            if self._last and self._last[0] == question and began < self._last[1]:
                return self._last[2]
            answer = await read()
            took = time.monotonic() - began
            until = time.monotonic() + _REST * took
            self._last = (question, until, answer) if took > _SLOW else None
            return answer

    async def forget(self) -> None:
        """Call this after an action. It also waits out a read that began before the action."""
        async with self._reading:
            self._last = None


def as_json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def route(
    method: str, path: str, shape: type[T], handle: Callable[[T], Awaitable[object]]
) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            if method == "GET":
                given = msgspec.convert(dict(request.query_params), shape, strict=False)
            else:
                given = msgspec.json.decode(await _body(request), type=shape)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"the request cannot be read: {error}") from None
        answer = await handle(given)
        return answer if isinstance(answer, Response) else as_json(answer)

    return Route(f"/api/{path}", endpoint, methods=[method])


async def _body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_BODY:
            raise HTTPException(413, f"a request can have at most {_MAX_BODY:,} bytes")
    return body
