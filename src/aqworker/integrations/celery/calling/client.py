"""What an application uses to call tasks that are still on Celery."""

from __future__ import annotations  # Celery's classes are generic only in their stubs

import os
from collections.abc import Mapping
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from celery import Celery, Task
from celery.canvas import Signature

from aqworker.config import names
from aqworker.errors import InvalidArgument, read
from aqworker.integrations.celery.calling.canvas import SentTasks, as_plain_data
from aqworker.integrations.celery.calling.handles import CeleryJob
from aqworker.integrations.celery.calling.options import CeleryOptions, for_celery, lineage
from aqworker.integrations.celery.calling.session import ClientSession
from aqworker.integrations.celery.calling.task_meta import WatchedTask
from aqworker.runtime import green

P = ParamSpec("P")
R = TypeVar("R")

_inherited: list[ClientSession] = []
"""A parent's sessions, kept from the garbage collector, whose clean-up would act on its sockets."""


class CeleryClient:
    """Calls the tasks of a Celery app, with that app's broker, routes and result backend.

    Make one for each Celery app. It works across event loops, threads and forks, and however many
    callers wait, it has one connection to the broker and one to the backend.
    """

    def __init__(self, app: Celery) -> None:
        if not isinstance(app, Celery):
            raise InvalidArgument(f"CeleryClient needs a Celery app, not {type(app).__name__}")
        self._app = app
        self._current: ClientSession | None = None
        self._lock = green.new_lock()

    @overload
    def task(self, task: str) -> CeleryTask[..., Any]: ...
    @overload
    def task(self, task: Task[P, R]) -> CeleryTask[P, R]: ...
    def task(self, task: str | Task[P, R]) -> CeleryTask[P, R]:
        """Return something to `enqueue`, for a Celery task or for the name of one."""
        return CeleryTask(self, _name_of(task), {})

    def job(self, id: str) -> CeleryJob[Any]:
        """Return a handle for the task with this id, whoever has sent it."""
        id = read("the id", names.name, names.as_text(id))
        return CeleryJob(SentTasks(id, WatchedTask(id)), self._session)

    async def send(
        self, signature: Signature[Any], **options: Unpack[CeleryOptions]
    ) -> CeleryJob[Any]:
        """Send a Celery signature, chain, group or chord, and return once the broker has it.

        Raises InvalidArgument, or EnqueueFailed, which says whether anything may have been sent.
        """
        if not (isinstance(signature, Mapping) and "task" in signature):
            raise InvalidArgument(
                "send needs a Celery signature, such as add.s(1, 2), not "
                f"{type(signature).__name__}. To call a task by name, write task(name).enqueue(...)"
            )
        sent = await self._session().send(as_plain_data(signature), lineage() | for_celery(options))
        return CeleryJob(sent, self._session)

    def send_sync(
        self, signature: Signature[Any], **options: Unpack[CeleryOptions]
    ) -> CeleryJob[Any]:
        """Like `send`, for code that cannot await. It blocks the calling thread."""
        return self._session().portal.call(lambda: self.send(signature, **options))

    async def close(self) -> None:
        """Close the connections. A later call opens new ones. `async with` closes them too."""
        session, self._current = self._session(), None
        await session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _session(self) -> ClientSession:
        if (session := self._current) is not None and session.pid == os.getpid():
            return session
        with self._lock:
            if self._current is None or self._current.pid != os.getpid():
                _inherited.extend(filter(None, [self._current]))
                self._current = ClientSession(self._app)
            return self._current


class CeleryTask(Generic[P, R]):
    """A task on Celery, which is called as one of aqworker's is. `CeleryClient.task` makes it."""

    def __init__(self, client: CeleryClient, name: str, options: CeleryOptions) -> None:
        self.name = name
        """The task's name in Celery."""
        self._client, self._options = client, options

    def options(self, **options: Unpack[CeleryOptions]) -> CeleryTask[P, R]:
        """Return the same task with these options added. Raises InvalidArgument for a bad one."""
        for_celery(merged := self._options | options)
        return CeleryTask(self._client, self.name, merged)

    async def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> CeleryJob[R]:
        """Send the task, and return once Celery's broker has it.

        Raises InvalidArgument, or EnqueueFailed, which says whether the task may have been sent.
        """
        return await self._client.send(Signature(self.name, args, kwargs), **self._options)

    def enqueue_sync(self, /, *args: P.args, **kwargs: P.kwargs) -> CeleryJob[R]:
        """Like `enqueue`, for code that cannot await. It blocks the calling thread."""
        return self._client.send_sync(Signature(self.name, args, kwargs), **self._options)

    def __repr__(self) -> str:
        return f"<CeleryTask {self.name}>"


def _name_of(task: object) -> str:
    if isinstance(task, str):
        return read("the task's name", names.name, task)
    if isinstance(task, Task):
        return task.name
    raise InvalidArgument(f"task needs a Celery task or its name, not {type(task).__name__}")
