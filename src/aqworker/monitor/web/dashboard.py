"""The dashboard as an ASGI app: its guard, page, API and metrics, over one monitor."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NoReturn, Self

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aqworker.app import App
from aqworker.errors import AqworkerError, DeadLetterNotFound, InvalidArgument, NotResumable
from aqworker.events.views import TaskEvent
from aqworker.formats import metrics
from aqworker.monitor.actions.refusals import NotObeyed
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.web import api
from aqworker.monitor.web.api.routing import as_json
from aqworker.monitor.web.gauges import gauges
from aqworker.monitor.web.guard import Guard
from aqworker.runtime.timing import spawn, stop

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_STATUSES = {InvalidArgument: 400, DeadLetterNotFound: 404, NotObeyed: 409, NotResumable: 409}


class Dashboard(Starlette):
    """Made by `app.dashboard()`. It watches from its first request on, or from `async with`."""

    def __init__(self, app: App, guard: Guard) -> None:
        self._guard = guard
        self._metrics = metrics.Metrics(lambda: gauges(self.monitor))
        self.monitor = Monitor(app, self._count)
        self._watching: asyncio.Task[NoReturn] | None = None
        self._opened = asyncio.Event()
        page = StaticFiles(directory=Path(__file__).with_name("static"), html=True)
        routes = [*api.routes(self.monitor, guard.read_only), Route("/metrics", self._scrape)]
        for route in routes:
            route.app = self._checked(route.app, has_data=True)
        super().__init__(
            routes=[*routes, Mount("/", self._checked(page, has_data=False))],
            middleware=[Middleware(_with_headers)],
            exception_handlers={HTTPException: _error_response, AqworkerError: _error_response},
            lifespan=self._lifespan,
        )

    async def __aenter__(self) -> Self:
        if self._watching is None or self._watching.done():
            self._opened = asyncio.Event()
            self._watching = spawn(self._watch())
        await self._opened.wait()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await stop(self._watching)

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        async with self:
            yield

    async def _watch(self) -> NoReturn:
        try:
            async with self.monitor:
                self._opened.set()
                await asyncio.Future()
        finally:
            self._opened.set()
        raise AssertionError("the wait has no end")

    def _checked(self, inner: ASGIApp, has_data: bool) -> ASGIApp:
        async def checked(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._guard.check(Request(scope), has_data)
                if has_data:  # a mounted app gets no lifespan events
                    await self.__aenter__()
                await inner(scope, receive, send)

        return checked

    async def _scrape(self, _: Request) -> Response:
        return Response(self._metrics.render(), headers={"Content-Type": metrics.CONTENT_TYPE})

    def _count(self, event: TaskEvent) -> None:
        series = self._metrics.of(event.name or "")
        if event.type == "task-started":
            series.count_start(event.wait)
        else:
            series.count_end(event.type.removeprefix("task-"), event.runtime)


def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = as_json({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 503)
    return as_json({"error": str(error)}, status)


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await app(scope, receive, send_with_headers)

    return wrapped
