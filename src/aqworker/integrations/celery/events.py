"""Celery's events, for Flower and `celery events`. No task waits for one, so some may be lost."""

import asyncio
import functools
import logging
import time
from collections import deque
from typing import NoReturn, Self

from celery import Celery
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from kombu import Connection

from aqworker.client.event_publisher import introduce
from aqworker.errors import BrokerUnavailable
from aqworker.formats.event_batch import Event
from aqworker.formats.message import Message
from aqworker.formats.records import clip
from aqworker.integrations.celery.connections import ThreadedConnection
from aqworker.integrations.celery.jobs import request_of
from aqworker.integrations.celery.results.exceptions import exception_for
from aqworker.runtime.timing import spawn, stop, wait_for_event
from aqworker.worker.observe.task_events import conclude
from aqworker.worker.run.runs import Run
from aqworker.worker.settle.verdicts import Verdict
from aqworker.worker.wiring import Owner, Parts

logger = logging.getLogger("aqworker")

MAX_WAITING = 5000
"""Beyond this many the oldest are dropped. Each is small, since its texts are cut."""

_BATCH = 100
_MAX_EXCEPTION = 1000
_LINGER = 0.02
_PAUSE_IN_OUTAGE = 1.0

_HEARTBEAT_FIELDS = "freq", "active", "processed", "loadavg", "sw_ident", "sw_ver", "sw_sys"
_RECEIVED_FIELDS = "name", "args", "kwargs", "retries", "eta", "expires", "root_id", "parent_id"
_FIELDS_BY_OUTCOME = {
    "succeeded": ("result", "runtime"),
    "failed": ("exception", "traceback"),
    "retried": ("exception", "traceback"),
    "rejected": ("requeue",),
    "revoked": ("terminated", "signum", "expired"),
}
"""Celery has no event for a job that is released or suspended. It is simply received again."""


class CeleryEvents:
    """Publishes events for all the worker's jobs, since Celery's tools list native jobs too."""

    def __init__(self, celery_app: Celery, worker: Owner, parts: Parts) -> None:
        self._app, self._parts = celery_app, parts
        self._interval = worker.settings.worker_heartbeat_interval
        self._flush_timeout = worker.settings.broker_connection_timeout
        self._connection = ThreadedConnection.for_write("events", celery_app)
        self._waiting: deque[Event] = deque(maxlen=MAX_WAITING)
        self._publishing: asyncio.Task[None] | None = None
        self._heartbeats: asyncio.Task[NoReturn] | None = None
        self._closing = asyncio.Event()
        self.enabled = False
        """Whether task events are sent. Worker events always are."""
        self.enable(
            bool(celery_app.conf.worker_send_task_events or worker.settings.worker_send_task_events)
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.enable(False)
        self._closing.set()
        try:
            if self._heartbeats is not None:
                await stop(self._heartbeats)
                self.send_heartbeat("worker-offline")
            if self._publishing is not None:
                await asyncio.wait([self._publishing], timeout=self._flush_timeout)
        finally:
            await stop(self._publishing)
            await self._connection.close()

    def go_online(self) -> None:
        self.send_heartbeat("worker-online")
        self._heartbeats = self._parts.supervisor.spawn(self._keep_beating())

    def enable(self, enabled: bool) -> None:
        if enabled != self.enabled:
            self.enabled = enabled
            (self._parts.observers.append if enabled else self._parts.observers.remove)(self)

    def send_heartbeat(self, type: str = "worker-heartbeat") -> None:
        vitals = self._parts.presence.vitals()
        self._send(type, {name: vitals[name] for name in _HEARTBEAT_FIELDS})

    def on_delayed(self, message: Message, queue: str) -> None:
        """Celery's workers receive a task long before its eta, and monitors show it from then."""
        if self.enabled:
            self._send_received(message, queue)

    def on_refused(self, request: Context, error: Exception) -> None:
        """Tell of a message that never becomes a job."""
        if not (self.enabled and isinstance(request.id, str)):
            return
        event: Event = {"uuid": clip(request.id, 200)}
        if isinstance(name := getattr(request, "task", None), str):
            event["name"] = clip(name, 200)
        if isinstance(error, TaskRevokedError):
            expired = error.args == ("expired",)
            event |= {"terminated": False, "signum": None, "expired": expired}
            self._send("task-revoked", event)
        else:
            self._send("task-failed", event | {"exception": _as_text(error), "traceback": None})

    def on_received(self, run: Run) -> None:
        self._send_received(run.message, run.queue)

    def on_begin(self, run: Run) -> None:
        self._send("task-started", {"uuid": _uuid_of(run.message)})

    def on_verdict(self, message: Message, queue: str, verdict: Verdict, run: Run | None) -> None:
        if verdict.event is None or (kind := verdict.event.kind) not in _FIELDS_BY_OUTCOME:
            return
        if run is None and verdict.statuses:  # otherwise `on_delayed` has sent this event
            self._send_received(message, queue)
        ours = conclude(message, verdict, run)
        event = {"uuid": _uuid_of(message)} | {
            name: ours.get(name) for name in _FIELDS_BY_OUTCOME[kind]
        }
        if "exception" in event and (failure := verdict.event.failure):
            error, _ = exception_for(message, failure, is_final=kind == "failed")
            event["exception"] = _as_text(error)
        if kind == "succeeded":
            event |= {"result": event["result"] or "None", "runtime": event["runtime"] or 0.0}
        self._send(f"task-{kind}", event)

    def _send_received(self, message: Message, queue: str) -> None:
        ours = introduce(message, queue)
        event = {"uuid": _uuid_of(message)} | {name: ours[name] for name in _RECEIVED_FIELDS}
        if request := request_of(message):
            event["name"] = clip(str(request.shadow or message.sent_as or message.task), 200)
        self._send("task-received", event)

    async def _keep_beating(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._interval)
            self.send_heartbeat()

    def _send(self, type: str, event: Event) -> None:
        self._waiting.append(event | {"type": type, "timestamp": time.time()})
        if self._publishing is None or self._publishing.done():
            self._publishing = spawn(self._drain())

    async def _drain(self) -> None:
        waiting = self._waiting
        while waiting:
            if len(waiting) < _BATCH:
                await asyncio.sleep(_LINGER)
            batch = [waiting.popleft() for _ in range(min(len(waiting), _BATCH))]
            publish = functools.partial(self._publish, self._parts.identity.label, batch)
            try:
                await self._connection.send(publish)
            except BrokerUnavailable:  # which the intake reports
                pass
            except Exception as error:  # such as from the app's event_serializer
                logger.error("cannot send Celery's events: %r", error)
            else:
                continue
            if self._closing.is_set():
                return
            await wait_for_event(self._closing, _PAUSE_IN_OUTAGE)

    def _publish(self, node: str, batch: list[Event], connection: Connection) -> None:
        """Task events travel in lists, as from Celery's own workers."""
        with self._app.events.Dispatcher(
            connection,
            hostname=node,
            buffer_while_offline=False,
            buffer_group={"task"},
            buffer_limit=_BATCH,
        ) as dispatcher:
            for event in batch:
                if not event["type"].startswith("task-"):
                    dispatcher.flush()  # or it would overtake them
                dispatcher.send(**event)
            dispatcher.flush()


def _uuid_of(message: Message) -> str:
    """A replayed dead letter is a new job, and still the same task to Celery."""
    return str(request.id) if (request := request_of(message)) else message.id


def _as_text(error: Exception) -> str:
    """Its class and arguments. Some of Celery's exceptions have a sentence as their own repr."""
    return clip(Exception.__repr__(error), _MAX_EXCEPTION)
