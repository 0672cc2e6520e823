"""Taking a run that has a slot through its start checks and its time limit, to one outcome."""

import asyncio
import contextvars
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from aqworker.context import CurrentJob, running_job
from aqworker.drivers.waitlists import HORIZON, Waitlists
from aqworker.flow_control.limit import terms_of
from aqworker.flow_control.waiters import limit_key_of
from aqworker.formats.message import Message
from aqworker.runtime.outages import Outages
from aqworker.task_options import TaskSpec
from aqworker.worker import suspects
from aqworker.worker.reservations import Permit, Reservation
from aqworker.worker.run import attempts, outcomes
from aqworker.worker.run.executors import Executor
from aqworker.worker.run.loaded_tasks import LoadedTask
from aqworker.worker.run.outcomes import Outcome
from aqworker.worker.run.progress_writer import ProgressWriter
from aqworker.worker.run.revocation_cache import FRESH, RevocationCache
from aqworker.worker.run.runs import Run, RunObserver, WaitKeeper, time_limit_passed

logger = logging.getLogger("aqworker")


class Checks(Protocol):
    """`StartChecks`, or what puts each item of a batch through them."""

    @property
    def revocations(self) -> RevocationCache: ...
    def are_needed(self, run: Run) -> bool: ...
    async def obstacle(self, run: Run) -> Outcome | None: ...


@dataclass(frozen=True, slots=True)
class StartChecks:
    """What a run may have to ask the servers before it begins. Most runs ask nothing."""

    revocations: RevocationCache
    outages: Outages
    loop_is_prompt: Callable[[float, float], bool]
    waitlists: Waitlists

    def are_needed(self, run: Run) -> bool:
        return run.spec.limit is not None or not run.spec.acks_late or self._may_be_revoked(run)

    async def obstacle(self, run: Run) -> Outcome | None:
        """Return the outcome of a run that must not begin."""
        if run.permit and run.rank is not None and not await self._renew_start(run, run.permit):
            return outcomes.Interrupted()
        if run.permit and (early := run.permit.start_at - time.monotonic()) > 0:
            await asyncio.sleep(early)
        if self._may_be_revoked(run) and (outcome := await self._check_revocations(run)):
            return outcome
        if not run.spec.acks_late and not await self._mark_started(run.reservation):
            return outcomes.Interrupted()
        if run.permit:
            run.permit.is_used = True
        return None

    async def _renew_start(self, run: Run, permit: Permit) -> bool:
        """A rate_limit may have kept a run past its start under its Limit. Say if it has one."""
        if run.spec.limit is None or time.monotonic() - permit.start_at <= HORIZON:
            return True
        terms, key = terms_of(run.spec.limit, run.spec.name), limit_key_of(run.message)
        book = functools.partial(self.waitlists.book_start, terms.limit, key, terms.interval)
        if (wait := await self.outages.retry_until_available(book)) is not None:
            permit.start_at = time.monotonic() + wait
        return wait is not None

    def _may_be_revoked(self, run: Run) -> bool:
        """Whether a revocation could be held up, by a stalled connection or a blocked loop."""
        now, revocations = time.monotonic(), self.revocations
        is_fresh = now - run.arrived < FRESH or now - revocations.heard_at < FRESH
        return not (is_fresh and revocations.in_sync and self.loop_is_prompt(now, FRESH / 2))

    async def _check_revocations(self, run: Run) -> Outcome | None:
        asked, ask = time.monotonic(), lambda: self.revocations.covers_surely(run.message)
        if await self.outages.retry_until_available(ask):
            return outcomes.Revoked()
        # After a long wait the run's turn under a rate has passed, and the job may have expired.
        is_timed = run.task.spec.rate_limit or run.spec.limit or run.message.expires
        return outcomes.Interrupted() if is_timed and time.monotonic() - asked > FRESH else None

    async def _mark_started(self, reservation: Reservation) -> bool:
        """Make sure that a message runs nowhere else, and say whether it may run here."""
        mark = functools.partial(reservation.window.consumer.mark_started, reservation.delivery)
        reservation.marked = True
        if not await self.outages.retry_until_available(mark) or reservation.delivery.started:
            reservation.marked = False
        return reservation.marked


@dataclass
class Runner:
    executors: Mapping[str, Executor]
    checks: Checks
    progress_writer: ProgressWriter
    observers: Sequence[RunObserver]
    on_end: Callable[[Run, Outcome], None]
    """Called exactly once for each run."""
    is_torn_down: Callable[[], bool]
    """Says whether something, such as the end of `asyncio.run`, is cancelling every task."""
    cancel_timeout: float

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._on_progress = self.progress_writer.on_progress
        self._free_slot: dict[Run, Callable[[Run], None]] = {}

    def receive(
        self, reservation: Reservation, message: Message, task: LoadedTask, waits: WaitKeeper
    ) -> Run:
        run = Run(reservation, message, task, self._on_progress, waits, self)
        for observer in self.observers:
            observer.on_received(run)
        return run

    def start(self, run: Run, free_slot: Callable[[Run], None]) -> None:
        self._free_slot[run] = free_slot
        # A fresh context each time, or a task would see the variables of the one before it.
        run.asyncio_task = self._loop.create_task(self._execute(run), context=self._context.copy())

    def may_be_sent_ahead(self, run: Run) -> bool:
        """Whether a run could begin now, with nothing to ask or wait for first."""
        return not (run.message.deaths or run.isolated or self.checks.are_needed(run))

    def adopt(self, run: Run, free_slot: Callable[[Run], None], began: float) -> None:
        """Take on a run that was sent ahead to a pool process, which has started it."""
        self._free_slot[run] = free_slot
        self._begin(run, time.monotonic() - began)

    def cancel(self, run: Run, reason: Outcome) -> None:
        if run.child is not None:  # it may have gone on to another run, which must not be harmed
            run.child.recall()
        if run.stop is not None or run not in self._free_slot:
            return
        run.stop = reason
        if run.timer is not None:
            run.timer.cancel()
        if run.child is not None:
            run.child.stop()
            return
        assert run.asyncio_task is not None
        run.asyncio_task.cancel()
        # An asyncio task that is cancelled before its first step never gets to call `end`.
        run.asyncio_task.add_done_callback(lambda _: self.end(run, None))
        if run.pid is None:  # in a child process, the executor deals with a task that will not stop
            run.timer = self._loop.call_later(self.cancel_timeout, self._abandon, run)

    def end_unstarted(self, run: Run, outcome: Outcome) -> None:
        self.on_end(run, outcome)

    async def _execute(self, run: Run) -> None:
        expires = run.message.expires
        if expires is not None and expires < time.time():
            return self.end(run, outcomes.Expired())
        running_job.set(
            CurrentJob(run.message, run.queue, run.set_progress, run.task.declared, run)
        )
        outcome = None
        try:
            if run.message.deaths and run.most_suspects() < math.inf:
                await asyncio.sleep(suspects.HEAD_START)
            if self.checks.are_needed(run):
                outcome = await self.checks.obstacle(run)
            if outcome is None:
                executor = self.executors["isolated" if run.isolated else run.spec.executor]
                outcome = await executor.execute(run, self._begin)
        except asyncio.CancelledError:
            pass
        except Exception as error:  # a fault in an executor must not strand its task
            outcome = attempts.of_error(run.task.declared, error)
        if type(outcome) is not outcomes.Returned and self.is_torn_down():
            outcome = None
        return self.end(run, outcome)

    def _begin(self, run: Run, ago: float = 0.0) -> float | None:
        run.began = time.monotonic() - ago
        spec, message = run.task.spec, run.message
        if message.time_limit or message.soft_time_limit:
            spec = _with_limits_of(message, spec)
        run.spec = spec
        run.task.started += 1
        self.progress_writer.on_begin(run)
        if ago and run.started:
            run.started -= ago
        for observer in self.observers:
            observer.on_begin(run)
        if (hard := spec.time_limit) and run.took is None:
            run.timer = self._loop.call_later(hard - message.ran - ago, self._time_out, run, hard)
        return spec.soft_time_limit

    def _time_out(self, run: Run, seconds: float) -> None:
        self.cancel(run, attempts.of_error(run.task.declared, time_limit_passed(seconds)))

    def _abandon(self, run: Run) -> None:
        logger.error("%s ignored its cancellation, and is abandoned while it still runs", run)
        self.end(run, None)

    def end(self, run: Run, outcome: Outcome | None) -> None:
        if (free_slot := self._free_slot.pop(run, None)) is None:
            return
        run.asyncio_task = None  # its context leads back to the run, which would be a cycle
        if run.timer is not None:
            run.timer.cancel()
        # Whatever a cancelled task returns or raises is only its answer to the cancellation.
        outcome = run.stop or outcome or outcomes.Interrupted()
        if type(outcome) is outcomes.Returned and logger.getEffectiveLevel() <= logging.INFO:
            logger.info("%s succeeded in %.3f s", run, run.elapsed())
        if run.started is not None:
            self.progress_writer.on_end(run)
        try:
            self.on_end(run, outcome)
        finally:
            free_slot(run)


def _with_limits_of(message: Message, spec: TaskSpec) -> TaskSpec:
    hard, soft = message.time_limit, message.soft_time_limit
    return replace(
        spec, time_limit=hard or spec.time_limit, soft_time_limit=soft or spec.soft_time_limit
    )
