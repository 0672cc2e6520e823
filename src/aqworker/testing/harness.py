"""An app on a private SQLite file, with a worker that runs only when a test says so."""

import asyncio
import contextlib
import dataclasses
import math
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aqworker.app import App
from aqworker.config import names, units
from aqworker.config.plugins import require_extra
from aqworker.errors import ImproperlyConfigured, InvalidArgument, TaskFailed, read
from aqworker.formats.records import DeathReason
from aqworker.resources import Resource
from aqworker.tasks import Task
from aqworker.testing.enqueued import Enqueued, EnqueuedReader

if TYPE_CHECKING:
    from time_machine import Traveller

    from aqworker.worker.worker import Worker

T = TypeVar("T")

_POLL = 0.002
_WORKER_SETTINGS: dict[str, object] = {
    "worker_autoscale": None,
    "worker_disable_rate_limits": True,
    "worker_http_port": None,
    "worker_max_memory_per_child": None,
    "worker_max_tasks_per_child": None,
    "worker_state_db": None,
    "worker_shutdown_timeout": 0,
}


class Harness:
    """Use it with `with` or `async with`. Inside, the app talks to no server, whatever its URLs.

    Plain functions run in threads, where patches and replaced resources reach them but time limits
    do not apply. With `processes` they run in the real pool. `timeout` bounds each drain.
    """

    def __init__(self, app: App, *, processes: bool = False, timeout: units.Duration = 30) -> None:
        self.app = app
        self.processes = processes
        self.timeout = read("timeout", units.positive_seconds, timeout)
        self._cleanup = contextlib.ExitStack()
        self._open_reader: EnqueuedReader | None = None
        self._worker: Worker | None = None
        self._traveller: Traveller | None = None
        self._known_dead: set[tuple[str, datetime]] = set()

    def __enter__(self) -> Self:
        from aqworker.worker.worker import Worker

        if any(worker.app is self.app for worker in Worker.running):
            raise ImproperlyConfigured(
                "the app has a worker on its real broker already. "
                "Have the fixture that starts it, such as a web client's, depend on the harness"
            )
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._client = stack.enter_context(self.app.redirected(f"sqlite:///{folder}/queue.db"))
            self._open_reader = EnqueuedReader(self.app.conf.broker, self.app.tasks)
            stack.callback(self._open_reader.close)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._open_reader = self._traveller = None
        self._cleanup.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self.app.close()
        finally:
            self.__exit__()

    def enqueued(self, task: Task[..., Any] | str | None = None) -> list[Enqueued]:
        """Return every job that has been enqueued, or those of one task, oldest first."""
        name = task.name if isinstance(task, Task) else task
        if not isinstance(name, str | None):
            raise InvalidArgument(f"give a task or its name, not {type(task).__name__}")
        jobs = [job for job in self._reader.jobs() if name in (None, job.task)]
        if name and not jobs and name not in self.app.tasks:  # a typo must not read as "no jobs"
            hint = names.suggestion(name, self.app.tasks) or " Filter enqueued() for such a one."
            raise InvalidArgument(f"the app has no task named {name!r}.{hint}")
        return jobs

    def replace(self, resource: Resource[T], value: T) -> T:
        """Have tasks get this instead, until the harness ends. The real one is not opened."""
        return self._cleanup.enter_context(resource.replaced(value))

    async def drain(self, *, check: bool = True) -> None:
        """Run all that is ready, and all that it enqueues, and leave what is delayed.

        With `check`, raise TaskFailed for a task that has become a dead letter.
        """
        async with self.worker() as worker:
            await self._until_idle(worker)
        await self._check(check)

    async def advance(self, by: units.Duration | datetime, *, check: bool = True) -> None:
        """Move the clock on by so long or to that time, draining at each delay, retry and tick."""
        if not isinstance(by, datetime):
            end = time.time() + read("by", units.seconds, by)
        elif by.utcoffset() is None:
            raise InvalidArgument("the time has no time zone. Give it one, as in datetime.now(UTC)")
        else:
            end = by.timestamp()
        ticked = time.time()
        async with self.worker() as worker:
            while True:
                await self._until_idle(worker)
                moment = min(self._next_tick(ticked), self._reader.remaining().next_due)
                await self._travel_to(min(moment, end))
                if moment > end:
                    break
                await self._send_ticks(ticked, moment)
                ticked = max(ticked, moment)
            await self._until_idle(worker)
        await self._check(check)

    def drain_sync(self, *, check: bool = True) -> None:
        """Like `drain`, for a test that cannot await."""
        self._client.run_sync(lambda: self.drain(check=check))

    def advance_sync(self, by: units.Duration | datetime, *, check: bool = True) -> None:
        """Like `advance`, for a test that cannot await."""
        self._client.run_sync(lambda: self.advance(by, check=check))

    @contextlib.asynccontextmanager
    async def worker(self) -> AsyncIterator["Worker"]:
        """Keep a worker running in the background, to watch or revoke a job while it runs."""
        if self._worker is not None:
            yield self._worker
            return
        settings = _WORKER_SETTINGS | self._pool_settings()
        queues = [*self.app.choose_queues(None, self.app.conf), *self._reader.remaining().queues]
        with contextlib.nullcontext() if self.processes else _limits_on_coroutines_only(self.app):
            try:
                async with self.app.worker(
                    queues=queues, hostname=None, **settings
                ) as self._worker:
                    yield self._worker
            finally:
                self._worker = None

    @property
    def _reader(self) -> EnqueuedReader:
        if self._open_reader is None:
            raise RuntimeError("write: with Harness(app) as harness")
        return self._open_reader

    def _pool_settings(self) -> dict[str, object]:
        if self.processes:
            for resource in self.app.resources.values():
                if resource.in_pool and resource.is_replaced:
                    raise InvalidArgument(f"{resource.name} cannot be replaced in other processes")
            return {"worker_pool": "processes"}
        threads = {"worker_pool": "threads", "task_time_limit": None, "task_soft_time_limit": None}
        conf = self.app.conf
        if conf.worker_concurrency is not None:
            return dict(threads)
        # One thread, since a pool task expects to have its process and resources to itself.
        return dict(threads, worker_concurrency=1, worker_coroutines=conf.worker_coroutines or 100)

    async def _until_idle(self, worker: "Worker") -> None:
        assert worker.parts is not None
        held_runs, loader = worker.parts.held_runs, worker.parts.loader
        deadline = time.monotonic() + self.timeout
        while (remaining := self._reader.remaining()).busy or held_runs.running():
            if worker.stopping:
                return await worker.wait()
            if time.monotonic() > deadline:
                running = ", ".join(map(str, held_runs.running())) or "none just now"
                raise TimeoutError(f"tasks were left after {self.timeout:g} s. Running: {running}")
            await loader.add_queues(remaining.queues)
            await asyncio.sleep(_POLL)
        return await worker.parts.settler.flush()

    def _next_tick(self, after: float) -> float:
        schedules = self.app.schedules.values()
        return min(
            (next(each.ticks_after(after), math.inf) for each in schedules), default=math.inf
        )

    async def _send_ticks(self, after: float, moment: float) -> None:
        for schedule in self.app.schedules.values():
            if next(schedule.ticks_after(after), math.inf) <= moment:
                await self._client.send(schedule.plan(self._client, moment))

    async def _travel_to(self, moment: float) -> None:
        if self._traveller is None:
            require_extra("testing", "moving the clock", "time_machine")
            from time_machine import travel

            self._traveller = self._cleanup.enter_context(travel(time.time(), tick=True))
        if (ahead := moment - time.time()) > 0:
            self._reader.skip(ahead + 0.001)
            self._traveller.shift(ahead + 0.001)
            # Any write makes the worker look at its queues again.
            await self.app.backend().broker.broadcast([("clock", b"")])

    async def _check(self, raises: bool) -> None:
        letters = await self.app.dead_letters.list(limit=None)
        new = [each for each in letters if (each.id, each.died) not in self._known_dead]
        self._known_dead.update((each.id, each.died) for each in new)
        for letter in sorted(new, key=lambda each: each.died):
            if raises and letter.reason is not DeathReason.EXPIRED:
                failure = letter.failure
                raise TaskFailed(letter.id, failure.type, failure.message, failure.traceback)


@contextlib.contextmanager
def _limits_on_coroutines_only(app: App) -> Iterator[None]:
    """A pool of threads refuses tasks that have time limits, its own or the app's."""
    specs = {task: task.spec for task in app.tasks.values()}
    for task, spec in specs.items():
        soft = spec.soft_time_limit or app.conf.task_soft_time_limit
        hard = spec.time_limit or app.conf.task_time_limit
        if spec.executor != "loop":
            soft = hard = None
        task.spec = dataclasses.replace(spec, soft_time_limit=soft, time_limit=hard)
    try:
        yield
    finally:
        for task, spec in specs.items():
            task.spec = spec
