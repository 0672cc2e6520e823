"""The handle by which a caller follows a task on Celery."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from celery import states

from aqworker.client.portal import refuse_on_loop
from aqworker.client.waiting import waiting_elsewhere
from aqworker.config import units
from aqworker.errors import BrokerUnavailable, read
from aqworker.integrations.celery.calling.canvas import SentTasks, Shape
from aqworker.integrations.celery.calling.session import ClientSession
from aqworker.integrations.celery.calling.task_meta import WatchedTask
from aqworker.runtime.timing import Deadline

R_co = TypeVar("R_co", covariant=True)

_POLL_TIMEOUT = 10.0
"""The seconds that the backend gets to answer a caller who does not wait for the task."""


class CeleryJob(Generic[R_co]):
    """A task or workflow that was sent to Celery. `CeleryClient.job(id)` makes one anywhere."""

    def __init__(self, sent: SentTasks, session: Callable[[], ClientSession]) -> None:
        self._sent, self._session = sent, session
        self._wanted, self._tasks = sent.wanted, sent.tasks

    @property
    def id(self) -> str:
        """Celery's id of the task, of a chain's or chord's last step, or of a group."""
        return self._sent.id

    async def result(self, timeout: units.Duration | None = None) -> R_co:
        """Wait for the task to end, and return what it returned. A group gives a list.

        Raises TaskFailed, TaskRevoked, TimeoutError, or ResultUnavailable where no result can come.
        The wait outlasts an outage, and giving it up does not affect the task.
        A coroutine task holds no slot while it waits.
        """
        seconds = None if timeout is None else read("timeout", units.seconds, timeout)
        poller = self._session().poller()
        if seconds == 0:
            await self._poll()
        elif not self._has_ended():
            with contextlib.suppress(TimeoutError):
                async with waiting_elsewhere(), asyncio.timeout(seconds):
                    await poller.until(self._tasks, self._has_ended)
        if not self._has_ended():
            why = poller.problem or f"it was last seen as {self._state()}"
            raise TimeoutError(f"job {self.id!r} did not end within {seconds:g} s: {why}")
        if (task := self._failed()) and (error := task.error()):
            raise error
        return cast(R_co, _values(self._sent.shape))

    async def state(self) -> str:
        """Return Celery's name for the task's state, such as SUCCESS, or one that the task set.

        Celery says PENDING of any id that it does not know. Raises BrokerUnavailable, or
        ResultUnavailable if there is no state to read.
        """
        await self._poll()
        if (task := self._failed()) and task.meta.unavailable and (error := task.error()):
            raise error
        return self._state()

    async def revoke(self, *, terminate: bool = False, signal: str = "SIGTERM") -> None:
        """Tell the workers not to start the task, or any step of the workflow.

        With `terminate`, they stop it if it is running. As with any revocation in Celery, only the
        workers that are running now hear of it. Raises BrokerUnavailable.
        """
        await self._session().revoke([each.id for each in self._tasks], terminate, signal)

    def result_sync(self, timeout: units.Duration | None = None) -> R_co:
        """Like `result`, for code that cannot await. It blocks the calling thread.

        Raises WouldDeadlock on a thread that is running an event loop.
        """
        refuse_on_loop("result_sync", "await job.result()")
        return self._session().portal.call(lambda: self.result(timeout))

    def state_sync(self) -> str:
        """Like `state`, for code that cannot await. It blocks the calling thread."""
        return self._session().portal.call(self.state)

    def revoke_sync(self, *, terminate: bool = False, signal: str = "SIGTERM") -> None:
        """Like `revoke`, for code that cannot await. It blocks the calling thread."""
        self._session().portal.call(lambda: self.revoke(terminate=terminate, signal=signal))

    def __repr__(self) -> str:
        return f"CeleryJob({self.id!r})"

    async def _poll(self) -> None:
        try:
            async with Deadline(_POLL_TIMEOUT):
                await self._session().refresh(self._tasks)
        except TimeoutError:
            text = f"Celery's result backend has not answered in {_POLL_TIMEOUT:g} s"
            raise BrokerUnavailable(text) from None

    def _has_ended(self) -> bool:
        return self._failed() is not None or all(each.meta.is_final for each in self._wanted)

    def _failed(self) -> WatchedTask | None:
        """Return the task that keeps the result from coming, or the earliest of several."""
        if all(each.meta.state == states.SUCCESS for each in self._wanted):
            return None
        failures = (each for each in self._tasks if each.meta.state in states.PROPAGATE_STATES)
        unavailable = (each for each in self._wanted if each.meta.unavailable)
        return next(failures, None) or next(unavailable, None)

    def _state(self) -> str:
        if task := self._failed():
            return task.meta.state
        unfinished = (each.meta.state for each in self._wanted if not each.meta.is_final)
        return next(unfinished, states.SUCCESS)


def _values(shape: Shape) -> Any:
    return shape.meta.value if isinstance(shape, WatchedTask) else list(map(_values, shape))
