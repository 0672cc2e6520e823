"""Sending a signature. If that fails, the error says which of its tasks may have been sent."""

import functools
import math
import time
from typing import Any

import amqp.exceptions
import kombu.exceptions
import redis
from celery import Celery
from celery.canvas import Signature
from celery.result import ResultSet

from aqworker.errors import EnqueueFailed, ImproperlyConfigured, InvalidArgument
from aqworker.integrations.celery import databases
from aqworker.integrations.celery.calling.canvas import (
    InterceptingApp,
    SentTasks,
    Shape,
    as_plain_data,
)
from aqworker.integrations.celery.calling.publisher import TaskPublisher
from aqworker.integrations.celery.calling.reading import ReplyQueue
from aqworker.integrations.celery.calling.task_meta import TaskMeta, WatchedTask
from aqworker.integrations.celery.outages import (
    BACKEND_OR_BROKER,
    as_database_outage,
    as_outage,
    without_passwords,
)

_REFUSALS = (amqp.exceptions.AMQPError, amqp.exceptions.MessageNacked, redis.RedisError)
_BAD_CALLS = (
    TypeError,
    KeyError,
    ValueError,
    NotImplementedError,
    RecursionError,
    kombu.exceptions.EncodeError,
    kombu.exceptions.SerializerNotInstalled,
)


class SignatureSender:
    """Every method blocks, and all must be called on one thread."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._publisher = TaskPublisher(app)
        self.reply_queue = ReplyQueue(app, self._publisher)
        self._outage, self._outage_at = "", -math.inf

    def send(
        self, signature: dict[str, Any], options: dict[str, Any], asked_at: float
    ) -> SentTasks:
        """`asked_at` is when the caller began to wait, by the monotonic clock."""
        if self._app.conf.task_always_eager:
            return self._run_here(signature, options)
        if not (self._app.conf.broker_write_url or self._app.conf.broker_url):
            raise ImproperlyConfigured(f"the Celery app {self._app.main!r} has no broker_url")
        if asked_at < self._outage_at:  # or each caller in line would sit through its own timeout
            raise EnqueueFailed(f"{self._outage}. Nothing was sent")
        was_connected = self._publisher.connection.current is not None
        try:
            return self._send(signature, options)
        except EnqueueFailed as error:
            if not was_connected or error.accepted or error.unconfirmed:
                raise
        return self._send(signature, options)  # the connection had died while it was idle

    def revoke(self, ids: list[str], terminate: bool, signal: str) -> None:
        arguments = {"task_id": ids, "terminate": terminate, "signal": signal}
        self._publisher.broadcast("revoke", arguments)

    def close(self) -> None:
        try:
            self.reply_queue.delete()
        finally:
            databases.close_django_connections()
            self._publisher.connection.close()

    def _send(self, signature: dict[str, Any], options: dict[str, Any]) -> SentTasks:
        self._publisher.begin()
        try:
            self.reply_queue.prepare()
            sent = self._intercepting_app.send(as_plain_data(signature), dict(options))
        except Exception as error:
            raise self._as_enqueue_error(error) from None
        finally:
            databases.release_django_connections()  # `django-db` stores a chord's counter
        self.reply_queue.expect(sent.tasks)
        return sent

    @functools.cached_property
    def _intercepting_app(self) -> InterceptingApp:
        return InterceptingApp(self._app, self.reply_queue.name, self._publisher.publish)

    def _as_enqueue_error(self, error: Exception) -> Exception:
        accepted, unconfirmed = self._publisher.confirmed, self._publisher.unconfirmed
        if isinstance(error, kombu.exceptions.OperationalError) and isinstance(
            error.__cause__, amqp.exceptions.MessageNacked
        ):
            error = error.__cause__
        cause = without_passwords(str(error) or type(error).__name__).rstrip(".")
        if outage := as_outage(error, BACKEND_OR_BROKER) or as_database_outage(error):
            why = self._outage = str(outage).rstrip(".")
            self._outage_at = time.monotonic()
        elif isinstance(error, _REFUSALS):
            why, unconfirmed = f"Celery's broker refused the task: {cause}", []
        else:
            why, unconfirmed = f"Celery cannot send this: {cause}", []
            if not accepted:
                return InvalidArgument(why) if isinstance(error, _BAD_CALLS) else error
        if unconfirmed:
            outcome = "The task may or may not have been sent"
        else:
            outcome = "Only a part was sent" if accepted else "Nothing was sent"
        return EnqueueFailed(f"{why}. {outcome}", accepted=accepted, unconfirmed=unconfirmed)

    def _run_here(self, signature: dict[str, Any], options: dict[str, Any]) -> SentTasks:
        """Do as Celery does under `task_always_eager`, which applications set in their tests."""
        self._app.set_current()
        result: Any = Signature.from_dict(signature, app=self._app).apply(**options)

        def shape_of(result: Any) -> Shape:
            if isinstance(result, ResultSet):
                return list(map(shape_of, result.results or ()))
            return WatchedTask(
                result.id, TaskMeta(result.state, result.result, result.traceback or "")
            )

        return SentTasks(result.id, shape_of(result))
