"""One connection to Celery's broker, which knows whether a message may have left it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import kombu
from celery import Celery

from aqworker.integrations.celery.connections import LazyConnection, transport_options

_USUAL_TIMEOUT = 4.0


class TaskPublisher:
    """Every method blocks, and all must be called on one thread."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self.connection = LazyConnection(self._new_connection)
        self.confirmed: list[str] = []
        """The ids of the tasks that the broker has taken, since `begin`."""
        self.unconfirmed: list[str] = []
        """The id of a task that was published, and that the broker has not confirmed."""

    def begin(self) -> None:
        self.confirmed, self.unconfirmed = [], []

    @contextlib.contextmanager
    def channel(self) -> Iterator[Any]:
        """After an error the connection is dropped, since an answer may still be on its way."""
        try:
            yield self.connection.open().default_channel
        except BaseException:
            self.connection.drop()
            raise

    def publish(self, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> None:
        """Send a task as its Celery app would: with its own options, the routes and the signals."""
        id = options["task_id"]
        # Told to ignore the result, Celery does not subscribe to it. The worker reads the header.
        headers = {**(options.get("headers") or {}), "ignore_result": options["ignore_result"]}
        options = options | {"ignore_result": True, "headers": headers, "retry": False}
        with self.channel() as channel:
            options["producer"] = _Producer(channel, id, self, self._timeout)
            if task := self._app.tasks.get(name):
                task.apply_async(args, kwargs, **options)
            else:
                self._app.send_task(name, args, kwargs, **options)

    def broadcast(self, command: str, arguments: dict[str, Any]) -> None:
        self.connection.drop()  # on a connection that has gone stale, kombu would retry without end
        with self.channel() as channel:
            mailbox = self._app.control.mailbox(self.connection.current)  # type: ignore[attr-defined]
            mailbox.producer_pool = None
            mailbox._broadcast(command, arguments, channel=channel)

    @property
    def _timeout(self) -> float:
        return self._app.conf.broker_connection_timeout or _USUAL_TIMEOUT

    def _new_connection(self) -> kombu.Connection:
        options = transport_options(self._app, self._timeout) | {"confirm_publish": True}
        return self._app.connection_for_write(transport_options=options)


class _Producer(kombu.Producer):
    def __init__(self, channel: Any, id: str, publisher: TaskPublisher, timeout: float) -> None:
        super().__init__(channel, auto_declare=False)
        self._id, self._publisher, self._timeout = id, publisher, timeout

    def publish(self, body: Any, *args: Any, **options: Any) -> Any:
        if self._id in self._publisher.confirmed:  # this is the event that follows the task
            with contextlib.suppress(Exception):
                super().publish(body, *args, **options)
            return None
        for entity in options.pop("declare", None) or ():
            self.maybe_declare(entity)
            if hasattr(entity, "queue_declare") and not entity.no_declare:
                # kombu declares only once. This finds a dead connection while nothing has been
                # sent, and RabbitMQ would confirm and drop a message for a queue that has gone.
                entity(self.channel).queue_declare()
        self._publisher.unconfirmed.append(self._id)
        options |= {"timeout": self._timeout, "confirm_timeout": self._timeout}
        sent = super().publish(body, *args, **options)
        self._publisher.confirmed.append(self._publisher.unconfirmed.pop())
        return sent
