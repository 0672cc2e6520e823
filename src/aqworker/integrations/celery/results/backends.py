"""The Celery app's result backend, set up for a worker that never waits for a result."""

import functools
import inspect
import threading
from typing import Any

from celery import Celery
from celery.backends.asynchronous import AsyncBackendMixin
from celery.backends.base import SyncBackendMixin
from celery.backends.redis import RedisBackend
from kombu import pools
from kombu.serialization import registry  # type: ignore[attr-defined]

from aqworker.errors import ImproperlyConfigured
from aqworker.integrations.celery import databases
from aqworker.integrations.celery.results import django_chords, pickles
from aqworker.integrations.celery.results.errbacks import Errbacks

CeleryBackend = Any
"""Celery's `Backend`. Its subclasses differ in what they have, and so do Celery's versions."""

_PICKLE = "application/x-python-serialize"


class Backends:
    """Gives each thread a backend of its own. All but the constructor may block."""

    app: Any

    def __init__(self, celery_app: Celery, errbacks: Errbacks) -> None:
        self.app = celery_app
        self._errbacks = errbacks
        self._local = threading.local()
        conf = self.app.conf
        # What `_adapt` does must not reach a task that waits for a result in this process.
        # The first key has the app's namespace, such as `CELERY_`, and hides the plain one.
        conf[conf._to_keys("result_backend_thread_safe")[0]] = False
        self.app._backend_cache = None
        _confirm_publishes(self.app)

    def refuse_pickle(self) -> None:
        """A backend reads what is stored before it writes, in the format that it writes."""
        own = [task._backend for task in self.app.tasks.values() if task._backend]
        for name in self.app.conf.result_serializer, *(each.serializer for each in own):
            if registry.name_to_type.get(name) == _PICKLE:
                raise ImproperlyConfigured(
                    f"the Celery app's result_serializer is {name!r}, and aqworker unpickles "
                    "nothing. Set it to 'json' in Celery's workers and producers first"
                )

    @property
    def usual(self) -> CeleryBackend:
        if not hasattr(self._local, "backend"):
            self.app.set_current()  # for this thread. Parts of Celery's canvas take no app
            self._local.backend = self._adapt(self.app.backend)
        return self._local.backend

    def of(self, task: str | None) -> CeleryBackend:
        """A Celery task may have been declared with a backend of its own."""
        usual = self.usual
        own = getattr(self.app.tasks.get(task), "_backend", None)
        return usual if own is None else _without_pickle(own)

    def disconnect(self) -> None:
        """Close this thread's connections. They open again when they are next needed."""
        if isinstance(backend := getattr(self._local, "backend", None), RedisBackend):
            backend.client.connection_pool.disconnect()
        databases.close_django_connections()

    def _adapt(self, backend: CeleryBackend) -> CeleryBackend:
        # Sending a task would subscribe to its result, and nothing would ever read the replies.
        # So it polls instead, on the rare occasion that it joins a chord of groups.
        backend.on_task_call = lambda producer, id: None
        if isinstance(backend, AsyncBackendMixin):
            for name, method in vars(SyncBackendMixin).items():
                if inspect.isfunction(method):
                    setattr(backend, name, method.__get__(backend))
        # Celery calls this when a chord fails, too.
        backend._call_task_errbacks = functools.partial(self._errbacks.call, backend)
        if databases.is_django(backend):
            backend.apply_chord = django_chords.repeatable_start(backend)
        return _without_pickle(backend)


def _confirm_publishes(app: Any) -> None:
    """A job is acked once its next step is sent, so RabbitMQ must really have that step.

    Only the app's pool of producers gets the option, and not the connections for events.
    """
    pool = pools.producers[app.connection_for_write(transport_options={"confirm_publish": True})]
    pool.limit = app.pool.limit
    app.amqp._producer_pool = pool  # in place of any that the app has sent with already


def _without_pickle(backend: CeleryBackend) -> CeleryBackend:
    if backend.serializer == "pickle":  # `django-cache` takes no notice of the setting
        raise ImproperlyConfigured(
            f"{type(backend).__name__} pickles every result, and aqworker unpickles nothing. "
            "Use Redis, rpc://, django-db or another database"
        )
    if databases.is_sqlalchemy(backend):
        pickles.read_only_data(backend)
    return backend
