"""What a worker needs to serve a Celery app, and the order in which that starts and stops."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

import kombu
from celery import Celery
from celery.utils.nodenames import worker_direct

from aqworker.config import names
from aqworker.errors import ImproperlyConfigured, read
from aqworker.formats.message import Message
from aqworker.formats.records import Record
from aqworker.integrations.celery import jobs, loading, typed_values
from aqworker.integrations.celery.control import ControlListener
from aqworker.integrations.celery.events import CeleryEvents
from aqworker.integrations.celery.intake import Intake
from aqworker.integrations.celery.results import Results
from aqworker.worker.wiring import Owner, Parts


class CeleryBridge:
    """Lets a worker serve a Celery app's producers and tools, as `aqworker run --celery` does.

    ```python
    async with app.worker(bridges=[CeleryBridge(celery_app, ["emails"])]):
        ...
    ```

    Each message runs as the aqworker task of the same name. A bridge serves one worker.

    Args:
        celery_app: The app, or what `celery -A` is given, such as `"proj.celery:app"`.
        queues: The Celery queues to take from. By default, those that a Celery worker would.
        exclude: Celery queues to leave out.

    Raises:
        ImproperlyConfigured: The app's broker is not Redis or RabbitMQ, its `task_serializer` is
            not JSON, or it forbids a queue.
    """

    system = jobs.SYSTEM
    """The name of the task queue that it serves."""

    def __init__(
        self,
        celery_app: Celery | str,
        queues: Iterable[str] | None = None,
        *,
        exclude: Iterable[str] = (),
    ) -> None:
        self._modules = [typed_values.__name__]
        if isinstance(celery_app, str):
            reference, celery_app = celery_app, loading.find(celery_app)
            self._modules += loading.module_of(reference)
        self._celery_app = celery_app
        loading.check_broker(celery_app)
        loading.check_serializer(celery_app)
        # A task's own `queue=` decides where it goes as a later step, so the tasks must be known.
        celery_app.loader.import_default_modules()
        self._sources = self._choose(queues, exclude)

    @property
    def queues(self) -> list[str]:
        """The aqworker queues in which its jobs wait, such as `celery.emails`."""
        return [jobs.queue_for(each.name) for each in self._sources if not jobs.is_private(each)]

    def banner(self) -> list[str]:
        """Return what the worker says of it when it starts. Passwords are hidden."""
        queues = ", ".join(map(jobs.shown_name, self._sources))
        with self._celery_app.connection_for_read() as unopened:
            broker = unopened.as_uri()
        return [f"{queues or 'no queue'} on {broker.partition('?')[0]}"]

    @contextlib.asynccontextmanager
    async def connected(self, worker: Owner, parts: Parts) -> AsyncIterator[None]:
        """For the worker: connect to Celery's servers, for the length of this block."""
        celery_app, sources = self._celery_app, list(self._sources)
        if celery_app.conf.worker_direct:
            sources.append(worker_direct(worker.hostname))
            celery_app.amqp.queues.add(sources[-1])
        if registering := typed_values.modules():  # which the pool's processes need too
            worker.settings.imports = (*worker.settings.imports, *self._modules, *registering)
        self._results = results = Results(celery_app, worker, parts)
        self._events = events = CeleryEvents(celery_app, worker, parts)
        self._intake = intake = Intake(celery_app, sources, worker, parts, results.refuse, events)
        async with intake, results, events:
            self._control = ControlListener(celery_app, worker, parts, intake, results, events)
            async with self._control:
                yield

    @contextlib.asynccontextmanager
    async def taking(self) -> AsyncIterator[None]:
        """For the worker: take Celery's messages, for the length of this block."""
        async with self._intake.taking():
            self._events.go_online()
            self._control.open()
            yield

    async def answer(self, message: Message, record: Record) -> None:
        """For the worker: tell Celery what has become of a job."""
        await self._results.answer(message, record)

    def _choose(self, wanted: Iterable[str] | None, exclude: Iterable[str]) -> list[kombu.Queue]:
        known: Any = self._celery_app.amqp.queues
        listed = known.consume_from if wanted is None else wanted
        unwanted = read("a queue's name", names.one_or_more, exclude)
        chosen = {}
        for name in read("a queue's name", names.one_or_more, listed):
            if name.startswith(jobs.PREFIX) and name not in known:
                continue  # aqworker's queue, which a worker can drain without taking any more
            try:
                queue = known[name]
            except KeyError:
                raise ImproperlyConfigured(
                    f"the Celery app has no queue {name!r} in task_queues, and its "
                    f"task_create_missing_queues is off.{names.suggestion(name, known)}"
                ) from None
            if queue.name not in unwanted and queue.alias not in unwanted:
                chosen[queue.name] = queue
        return list(chosen.values())
