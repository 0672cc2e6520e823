"""Answering while the work goes on.

The work belongs to its request, so it needs no state that a server's other processes would lack.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aqworker.errors import AqworkerError
from aqworker.monitor.web.api.routing import as_json
from aqworker.runtime.timing import mark_retrieved, spawn, stop

_EVENT_STREAM = "text/event-stream"  # which middleware knows not to compress, and so hold back
_HEADERS = [(b"content-type", _EVENT_STREAM.encode()), (b"x-accel-buffering", b"no")]
_INTERVAL = 0.3


class LiveAnswer(Response):
    """Sends the `report` once `work` has ended, or as it goes to a client that accepts events.

    Each event has the report's fields that have changed. The last has `ended`, or else `error`.
    If the client leaves, `wind_up` asks the work to end. The work is never cancelled.
    """

    def __init__(
        self,
        work: Callable[[], Coroutine[Any, Any, None]],
        report: Callable[[], dict[str, Any]],
        wind_up: Callable[[], None],
    ) -> None:
        super().__init__()
        self._work, self._report, self._wind_up = work, report, wind_up

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        working, leaving = spawn(self._work()), spawn(_until_disconnect(receive))
        working.add_done_callback(mark_retrieved)
        try:
            if _EVENT_STREAM in Headers(scope=scope).get("accept", ""):
                await self._stream(working, leaving, send)
            else:
                await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
                if working.done():
                    working.result()
                    await as_json(self._report())(scope, receive, send)
        finally:
            self._wind_up()
            await stop(leaving)
            await asyncio.wait([working])

    async def _stream(
        self, working: asyncio.Task[None], leaving: asyncio.Task[None], send: Send
    ) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        sent: dict[str, Any] = {}
        while not ("ended" in sent or "error" in sent):
            await asyncio.wait(
                [working, leaving], timeout=_INTERVAL, return_when=asyncio.FIRST_COMPLETED
            )
            if leaving.done():
                return
            report = self._report() | _ending(working)
            news = {
                key: each for key, each in report.items() if key not in sent or sent[key] != each
            }
            body, sent = b"data: %b\n\n" % msgspec.json.encode(news), report
            await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body"})


def _ending(working: asyncio.Task[None]) -> dict[str, object]:
    if not working.done():
        return {}
    try:
        working.result()
    except AqworkerError as error:
        return {"error": str(error)}
    return {"ended": True}


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
