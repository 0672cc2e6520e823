"""/metrics, /healthz and /readyz. A thread serves them, so they can tell of a blocked loop."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client.metrics_core import Metric

from aqworker.formats import metrics
from aqworker.formats.message import Message
from aqworker.runtime.ports import listen
from aqworker.worker.observe.task_events import running_time
from aqworker.worker.observe.watchdog import Health
from aqworker.worker.run.queue_load import seconds_due
from aqworker.worker.run.runs import Run
from aqworker.worker.settle.verdicts import Verdict

_TEXT = "text/plain; charset=utf-8"


@dataclass
class Endpoints:
    """Also the observer that keeps the metrics."""

    hostname: str
    tasks: Iterable[str]
    health: Callable[[], Health | None]
    """Gives None until the worker has connected."""
    is_stopping: Callable[[], bool]

    def __post_init__(self) -> None:
        self._metrics = metrics.Metrics(self._gauges)
        for task in self.tasks:
            self._metrics.of(task)

    @contextlib.asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[None]:
        with _Server(listen(host, port), self._answer) as server:
            threading.Thread(
                target=server.serve_forever, args=[0.2], name="aqworker-http", daemon=True
            ).start()
            try:
                yield
            finally:
                await asyncio.to_thread(server.shutdown)

    def on_received(self, run: Run) -> None:
        pass

    def on_begin(self, run: Run) -> None:
        self._metrics.of(run.message.task).count_start(seconds_due(run.message))

    def on_verdict(self, message: Message, queue: str, verdict: Verdict, run: Run | None) -> None:
        if verdict.event is not None:
            health = self.health()
            task = message.task if health and message.task in health.tasks else "(unknown)"
            self._metrics.of(task).count_end(verdict.event.kind, running_time(run) if run else None)

    def _answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, metrics.CONTENT_TYPE, self._metrics.render()
        if path not in ("/healthz", "/readyz"):
            return HTTPStatus.NOT_FOUND, _TEXT, b"try /metrics, /healthz or /readyz\n"
        if problem := self._problem(readiness=path == "/readyz"):
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{problem}\n".encode()
        return HTTPStatus.OK, _TEXT, b"ok\n"

    def _problem(self, readiness: bool) -> str | None:
        if readiness and self.is_stopping():
            return "the worker is shutting down"
        if (health := self.health()) is None:
            return "the worker is connecting" if readiness else None
        return health.why_unhealthy() or (health.problem() if readiness else None)

    def _gauges(self) -> list[Metric]:
        if (health := self.health()) is None:
            return []
        own = metrics.worker_gauges({self.hostname: (health.slot_usage(), health.watchdog.lag)})
        own.append(metrics.pause_gauge(health.pause_states()))
        return own if (outbox := health.outbox()) is None else own + metrics.outbox_gauges(outbox)


class _Server(ThreadingHTTPServer):
    def __init__(
        self, listener: socket.socket, answer: Callable[[str], tuple[HTTPStatus, str, bytes]]
    ) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.answer = answer

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log nothing for a client that hangs up."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        status, content_type, body = self.server.answer(self.path.partition("?")[0].rstrip("/"))
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET
