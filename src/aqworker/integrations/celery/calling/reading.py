"""Where Celery leaves results: keys in Redis, rows in a database, or with `rpc://` a queue."""

import contextlib
import itertools
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import amqp.exceptions
import kombu
from celery import Celery
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.backends.rpc import RPCBackend

from aqworker.errors import ResultUnavailable
from aqworker.integrations.celery import databases
from aqworker.integrations.celery.calling import rows
from aqworker.integrations.celery.calling.publisher import TaskPublisher
from aqworker.integrations.celery.calling.task_meta import SAFE_CONTENT, TaskMeta, WatchedTask
from aqworker.integrations.celery.outages import BACKEND, describe_error, raise_if_outage

_BATCH = 1000
_SENDS_BETWEEN_READS = 100


def uses_reply_queue(app: Celery) -> bool:
    """Raises ResultUnavailable if the app's results cannot be read at all."""
    with _database_errors():  # SQLAlchemy's backend connects at once
        backend: Any = app.backend
    content_type = backend.content_type
    if isinstance(backend, DisabledBackend):
        raise ResultUnavailable(
            f"the Celery app {app.main!r} has no result_backend, so its tasks keep no results. "
            "Set one for its workers and here: Redis, rpc:// or a database"
        )
    is_database = databases.is_django(backend) or databases.is_sqlalchemy(backend)
    if not (is_database or isinstance(backend, RedisBackend | RPCBackend)):
        raise ResultUnavailable(
            "Celery's results can be read from Redis, rpc://, django-db or an SQL database, "
            f"not from {type(backend).__name__}"
        )
    if content_type not in SAFE_CONTENT:
        raise ResultUnavailable(
            f"Celery's result_serializer is {app.conf.result_serializer!r}, and only 'json' and "
            "'msgpack' are read, since decoding others can run code"
        )
    return isinstance(backend, RPCBackend)


class StoredResults:
    """Every method blocks, and all must be called on one thread."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._client: Any = None

    def refresh(self, tasks: Sequence[WatchedTask]) -> None:
        backend = self._app.backend
        read = self._read_keys if isinstance(backend, RedisBackend) else self._read_rows
        try:
            for start in range(0, len(tasks), _BATCH):
                read(backend, tasks[start : start + _BATCH])
        finally:
            goes_on = not all(each.meta.is_final for each in tasks)
            databases.release_django_connections(are_needed_soon=goes_on)

    def close(self) -> None:
        databases.close_django_connections()
        if self._client is not None:  # the application's own threads may share its pool
            self._client.connection_pool.disconnect(inuse_connections=False)

    def _read_keys(self, backend: Any, tasks: Sequence[WatchedTask]) -> None:
        self._client = backend.client
        payloads = backend.mget([backend.get_key_for_task(each.id) for each in tasks])
        for task, payload in zip(tasks, payloads, strict=True):
            if payload is not None:
                try:
                    task.update(TaskMeta.of(backend.decode(payload)))
                except Exception as error:
                    task.update(TaskMeta.unreadable(error))

    def _read_rows(self, backend: Any, tasks: Sequence[WatchedTask]) -> None:
        with _database_errors():
            found = rows.read(backend, [each.id for each in tasks])
        for task in tasks:
            task.update(found.get(task.id, task.meta))


class ReplyQueue:
    """Where workers send this process's results under `rpc://`. It shares the publisher's thread.

    So a task is always expected before its reply is read. A reply is kept for as long as a handle
    refers to it. The queue is read with no consumer, and so outlasts a lost connection.
    """

    def __init__(self, app: Celery, publisher: TaskPublisher) -> None:
        self.name = str(uuid.uuid4())
        self._app, self._publisher = app, publisher
        self._expected = weakref.WeakValueDictionary[str, WatchedTask]()
        self._sends = itertools.count(1)
        self._queue: kombu.Queue | None = None

    def prepare(self) -> None:
        """Before a send: declare the queue, and keep unawaited results from piling up."""
        backend: Any = self._app.backend
        if not isinstance(self._app.backend, RPCBackend):
            return
        self._queue = kombu.Queue(self.name, routing_key=self.name, expires=backend.expires)
        with self._publisher.channel() as channel:
            self._queue(channel).queue_declare()
        if next(self._sends) % _SENDS_BETWEEN_READS == 0:
            self._read()

    def expect(self, tasks: Sequence[WatchedTask]) -> None:
        if self._queue is not None:
            self._expected.update({task.id: task for task in tasks})

    def refresh(self, tasks: Sequence[WatchedTask]) -> None:
        if self._queue is not None:
            self._read()
        for task in tasks:
            if (expected := self._expected.get(task.id)) is not None:
                task.update(expected.meta)
            else:
                why = "with rpc://, a result goes only to the handle that enqueue returned"
                task.update(TaskMeta(unavailable=why))

    def delete(self) -> None:
        if self._queue is not None:
            with self._publisher.channel() as channel:
                self._queue(channel).delete()

    def _read(self) -> None:
        assert self._queue is not None
        with self._publisher.channel() as channel:
            queue = self._queue(channel)
            try:
                for _ in range(_BATCH):
                    if (message := queue.get(accept=SAFE_CONTENT)) is None:
                        return
                    self._take(message)
                    message.ack()
            except amqp.exceptions.NotFound:
                for task in list(self._expected.values()):
                    task.update(TaskMeta(unavailable="the broker has lost the queue for replies"))
                self._publisher.connection.drop()

    def _take(self, message: Any) -> None:
        id = message.properties.get("correlation_id")
        try:
            stored = message.decode()
            id, meta = stored.get("task_id", id), TaskMeta.of(stored)
        except Exception as error:
            meta = TaskMeta.unreadable(error)
        if isinstance(id, str) and (task := self._expected.get(id)):
            task.update(meta)


@contextlib.contextmanager
def _database_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_outage(error)
        raise ResultUnavailable(f"{BACKEND} cannot be read: {describe_error(error)}") from None
