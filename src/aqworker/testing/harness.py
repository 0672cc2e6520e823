"""An app on a private SQLite file, with a worker that runs only when a test says so."""

import asyncio
import contextlib
import dataclasses
import itertools
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aqworker.app import App
from aqworker.client.portal import waiting_caller
from aqworker.config import names, units
from aqworker.config.plugins import require_extra
from aqworker.drivers.backend import Backend
from aqworker.durable import waking
from aqworker.errors import ImproperlyConfigured, InvalidArgument, WouldDeadlock, read
from aqworker.formats import previews
from aqworker.formats.letters import DeathReason
from aqworker.formats.records import task_failed
from aqworker.jobs import Job
from aqworker.resources import Resource
from aqworker.runtime.timing import stop
from aqworker.tasks import Task
from aqworker.testing.enqueued import Enqueued, EnqueuedReader
from aqworker.testing.ticks import UpcomingTicks
from aqworker.testing.transactions.outbox import HarnessOutbox

if TYPE_CHECKING:
    from time_machine import Traveller

    from aqworker.worker.run.held_runs import HeldRuns
    from aqworker.worker.worker import Worker

T = TypeVar("T")

_QUICK_LOOKS = 20
_POLL = 0.002
_OVERSHOOT = 0.001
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
    """Runs an app's tasks inside a test, with no server, and only when the test says so.

    Use it with `with` or `async with`, or through the pytest fixture `harness`. Inside the block,
    the app uses a private SQLite file, whatever its URLs.
    """

    def __init__(self, app: App, *, processes: bool = False, timeout: units.Duration = 30) -> None:
        self.app = app
        """The app under test."""
        self.processes = processes
        """Whether pool tasks run in the real process pool.

        By default they run in a thread. There a test's patches and replaced resources reach them,
        but their time limits do not apply.
        """
        self.timeout = timeout
        self._cleanup = contextlib.ExitStack()
        self._open_reader: EnqueuedReader | None = None
        self._worker: Worker | None = None
        self._workers_started = 0
        self._traveller: Traveller | None = None
        self._known_dead: set[tuple[str, datetime]] = set()

    @property
    def timeout(self) -> float:
        """The seconds of real time after which one `drain` or `advance` raises TimeoutError."""
        return self._timeout

    @timeout.setter
    def timeout(self, timeout: units.Duration) -> None:
        self._timeout = read("timeout", units.positive_seconds, timeout)

    def __enter__(self) -> Self:
        if _has_worker(self.app):
            raise ImproperlyConfigured(
                "the app has a worker on its real broker already. "
                "Have the fixture that starts it, such as a web client's, depend on the harness"
            )
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._client = stack.enter_context(self.app.redirected(f"sqlite:///{folder}/queue.db"))
            self._open_reader = EnqueuedReader(self.app.conf.broker, self.app._find_task)
            stack.callback(self._open_reader.close)
            undo = stack.enter_context(contextlib.ExitStack())
            self._outbox = HarnessOutbox(self._reader.position, undo)
            Backend.stand_in_outboxes[self.app.conf.broker] = self._outbox
            stack.callback(Backend.stand_in_outboxes.pop, self.app.conf.broker)
            stack.callback(setattr, self._client, "endless_wait", self._client.endless_wait)
            self._client.endless_wait = self._while_jobs_run
            stack.callback(setattr, self._client, "retries_background_work", True)
            self._client.retries_background_work = False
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
        """Return every job that has been enqueued, or those of one task, oldest first.

        A job with `options(transaction=...)` counts once its transaction has committed.
        """
        name = task.name if isinstance(task, Task) else task
        if not isinstance(name, str | None):
            raise InvalidArgument(f"give a task or its name, not {type(task).__name__}")
        known = self.app._find_task(name) if name else None
        wanted = (known.name, *known.spec.aliases) if known else (name,)
        everything = self._reader.jobs(self._outbox.committed())
        jobs = [job for job in everything if name is None or job.task in wanted]
        if name and not jobs and not known:  # a typo must not read as "no jobs"
            hint = (
                names.suggestion(name, self.app.tasks) or " For another app's, filter enqueued()."
            )
            raise InvalidArgument(f"the app has no task named {name!r}.{hint}")
        return jobs

    def replace(self, resource: Resource[T], value: T) -> T:
        """Give tasks this value in place of a resource, which is then not opened. Return it."""
        return self._cleanup.enter_context(resource.replaced(value))

    async def drain(self, *, check: bool = True) -> None:
        """Run every task that is ready, and every task that those enqueue. Leave delayed tasks.

        A durable job runs until it has to wait, and goes on if something has woken it. A batch
        runs without its wait, once nothing else can run.

        If a task becomes a dead letter, raise TaskFailed, unless `check` is false. A failure that
        goes to a job's `run`, or into a group's results, counts only if it makes that job fail.
        """
        async with self._working("drain") as worker:
            await self._until_idle(worker)
        await self._check(check)

    async def advance(
        self,
        by: units.Duration | datetime,
        *,
        schedules: bool | Iterable[str] = True,
        check: bool = True,
    ) -> None:
        """Move the clock forward by a duration, or to a time, and run what falls due on the way.

        The clock stops for a `drain` at each delayed task, retry, end of a sleep, timeout of a wait
        and tick of a schedule. Each stop takes a few milliseconds, so to pass days quickly, skip
        frequent schedules: `schedules` is False to skip all, or the names of those that are to
        tick. Skipped ticks are never sent.
        """
        now, began = time.time(), time.monotonic()
        if units.is_moment(by):
            end = read("the time", units.moment, by).timestamp()
        else:
            end = now + read("by", units.seconds, by)
        ticks = await UpcomingTicks.of(self.app.schedules, schedules, now)
        async with self._working("advance", ticks) as worker:
            await self._until_idle(worker)
            for stops in itertools.count():
                # A sleep of an hour that began on the way is late by the real time that has passed.
                drift = 0 if units.is_moment(by) else time.monotonic() - began + stops * _OVERSHOOT
                due = min(await ticks.next_time(end), self._reader.next_due())
                wake = self._reader.next_wake()
                if due > end and wake > end + drift:
                    break
                self._travel_to(moment := min(due, wake) if due <= end else wake)
                for schedule, tick in await ticks.take(min(moment, end)):
                    await self._client.send(schedule.plan(self._client, tick), deferrable=False)
                await self._until_idle(worker)
            self._travel_to(end)
            await self._until_idle(worker)
        await self._check(check)

    async def signal(
        self, job: Job[Any] | Enqueued | str, name: str, value: object = None, *, check: bool = True
    ) -> None:
        """Send a signal to a job, an entry of `enqueued()` or an id, and then `drain`."""
        if not isinstance(job, Job):
            job = self.app.job(job.id if isinstance(job, Enqueued) else job)
        await job.signal(name, value)
        await self.drain(check=check)

    def drain_sync(self, *, check: bool = True) -> None:
        """Like `drain`, for a test that cannot await."""
        self._run_sync(lambda: self.drain(check=check))

    def advance_sync(
        self,
        by: units.Duration | datetime,
        *,
        schedules: bool | Iterable[str] = True,
        check: bool = True,
    ) -> None:
        """Like `advance`, for a test that cannot await."""
        self._run_sync(lambda: self.advance(by, schedules=schedules, check=check))

    def signal_sync(
        self, job: Job[Any] | Enqueued | str, name: str, value: object = None, *, check: bool = True
    ) -> None:
        """Like `signal`, for a test that cannot await."""
        self._run_sync(lambda: self.signal(job, name, value, check=check))

    @contextlib.asynccontextmanager
    async def worker(self) -> AsyncIterator["Worker"]:
        """Keep a worker running in the background, to watch or revoke a job while it runs."""
        async with contextlib.AsyncExitStack() as stack:
            async with self._in_time("starting the worker"):
                worker = await self._ensure_worker(stack)
            yield worker

    def _run_sync(self, function: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            waiting_caller.set(None)  # a task's own enqueues have nothing to do with this thread
            await function()

        with contextlib.ExitStack() as stack:
            if "django.test" in sys.modules:
                from aqworker.testing.transactions.django import lending_connections

                stack.enter_context(lending_connections())
            self._client.run_sync(run)

    @contextlib.asynccontextmanager
    async def _working(
        self, call: str, ticks: UpcomingTicks | None = None
    ) -> AsyncIterator["Worker"]:
        # The worker stops only after the time limit has ended, so the error can name what runs.
        async with contextlib.AsyncExitStack() as stack, self._in_time(call, ticks):
            yield await self._ensure_worker(stack)

    @contextlib.asynccontextmanager
    async def _in_time(self, call: str, ticks: UpcomingTicks | None = None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            if self._worker is None or self._worker.parts is None:
                state = "The worker had not started, perhaps because a resource is slow to open"
            else:
                running = ", ".join(map(str, self._worker.parts.held_runs.running()))
                state = f"Running: {running or 'none just now'}"
            advice = ticks.advice() if ticks else ""
            raise TimeoutError(
                f"{call} took over {self.timeout:g} s, which is harness.timeout. {advice}{state}"
                f"{self._advice_on_pauses()}"
            ) from None

    @contextlib.asynccontextmanager
    async def _while_jobs_run(self) -> AsyncIterator[None]:
        """End a wait once no worker has run for a whole `timeout`. Until then, one may start."""
        try:
            async with asyncio.timeout(None) as limit:
                watchdog = asyncio.create_task(self._expire_when_idle(limit))
                try:
                    yield
                finally:
                    await stop(watchdog)
        except TimeoutError:
            if not limit.expired():
                raise
            raise WouldDeadlock(
                f"result() has waited for {self.timeout:g} s (harness.timeout), and nothing is "
                "running jobs. Call harness.drain() first, or harness.advance() for a delayed job, "
                f"or wait inside `async with harness.worker():`{await self._advice_on_waits()}"
                f"{self._advice_on_pauses()}"
            ) from None

    async def _advice_on_waits(self) -> str:
        statuses = [await self.app.job(id).status() for id in self._reader.suspended()]
        waits = "".join(
            f". Job {each.id!r} is WAITING for {previews.awaited(each.waiting_for)}"
            for each in statuses
        )
        return waits and f"{waits}. harness.signal() sends a signal, and advance() passes the time"

    def _advice_on_pauses(self) -> str:
        paused = ", ".join(map(repr, self._reader.paused()))
        return paused and f". No task of a paused queue starts until app.queues.resume(): {paused}"

    async def _expire_when_idle(self, limit: asyncio.Timeout) -> None:
        while True:
            had_worker, started = _has_worker(self.app), self._workers_started
            await asyncio.sleep(self.timeout)
            if not (had_worker or _has_worker(self.app) or self._workers_started > started):
                return limit.reschedule(0)

    async def _ensure_worker(self, stack: contextlib.AsyncExitStack) -> "Worker":
        """Return the worker that runs already, or start one that stops with `stack`."""
        if self._worker is None:
            self._workers_started += 1
            settings = _WORKER_SETTINGS | self._pool_settings()
            queues = self.app.choose_queues(None, self.app.conf) + self._reader.remaining().queues
            if not self.processes:
                stack.enter_context(_limits_on_coroutines_only(self.app))
            stack.callback(setattr, self, "_worker", None)
            worker = self.app.worker(queues=queues, hostname=None, bridges=(), **settings)
            self._worker = await stack.enter_async_context(worker)
        return self._worker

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
        held_runs, broker = worker.parts.held_runs, worker.parts.queue_consumers.broker
        relay, has_run_more = worker.parts.relay, True
        assert relay is not None
        for looks in itertools.count():
            remaining = self._reader.remaining()
            if remaining.busy or held_runs.running() or self._reader.end_grace():
                has_run_more = True
            elif self._outbox.has_work(retry=has_run_more):  # a row may wait for a job to end
                has_run_more = False
                await relay.relay_page()
            else:
                break
            if worker.stopping:
                return await worker.wait()
            await worker.parts.loader.add_queues(remaining.queues)
            if held_runs.batches.aside and self._has_all_items(held_runs):
                held_runs.batches.flush()
            if remaining.has_woken:  # the worker's own timer does not know that the clock has moved
                backend = self.app.backend()
                woken, _ = await backend.store.journals.take_due(waking.LEASE)
                await waking.publish(backend, [each for each in woken if each.queue])
            if looks >= _QUICK_LOOKS:
                await asyncio.sleep(_POLL)
            # SQLite's connection looks for new messages after each request. This request does
            # nothing else, and saves waiting for the next poll.
            await broker.connect()
        await worker.parts.settler.flush()
        return await asyncio.sleep(0)  # or ticks that start no task could outlast the timeout

    def _has_all_items(self, held_runs: "HeldRuns") -> bool:
        """Whether no more calls can join a batch, unless some batch runs first."""
        if any(each.busy > len(each.blocked) for each in held_runs.slots.values()):
            return False
        return self._reader.count_at_hand() <= len(held_runs.active() + held_runs.reserved())

    def _travel_to(self, moment: float) -> None:
        if self._traveller is None:
            require_extra("testing", "moving the clock", "time_machine")
            from time_machine import travel

            self._traveller = self._cleanup.enter_context(travel(time.time(), tick=True))
        if (ahead := moment - time.time()) > 0:
            self._traveller.shift(ahead + _OVERSHOOT)
            self._reader.skip(ahead + _OVERSHOOT)

    async def _check(self, raises: bool) -> None:
        letters = await self.app.dead_letters.list(limit=None)
        new = [each for each in letters if (each.id, each.died) not in self._known_dead]
        self._known_dead.update((each.id, each.died) for each in new)
        handed_on = self._reader.failing_as_values() if raises and new else ()
        for letter in sorted(new, key=lambda each: each.died):
            if raises and letter.reason is not DeathReason.EXPIRED and letter.id not in handed_on:
                raise task_failed(letter.id, letter.failure)


def _has_worker(app: App) -> bool:
    from aqworker.worker.worker import Worker

    return any(worker.app is app for worker in list(Worker.running))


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
