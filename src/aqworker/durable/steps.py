"""The four kinds of step. Each is made once, and from then on answered from the journal."""

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeVar

from msgspec import Raw

from aqworker.client.client import outside_deferred_blocks
from aqworker.config import names, units
from aqworker.context import CurrentJob, Runnable
from aqworker.durable.emitting import Emitter
from aqworker.durable.halting import Halt
from aqworker.durable.history import StepHistory
from aqworker.durable.idleness import ReplayHold
from aqworker.durable.journal import Journal
from aqworker.durable.ordering import FinishOrder
from aqworker.durable.scopes import Scope, current_scope
from aqworker.durable.setbacks import Setbacks
from aqworker.durable.waits import Wait, Waits
from aqworker.errors import (
    InvalidArgument,
    NotResumable,
    TaskRevoked,
    read,
)
from aqworker.formats import revocations
from aqworker.formats.codec import return_codec, value_codec
from aqworker.formats.journal import JournalEntry, Kind
from aqworker.formats.message import Caller
from aqworker.formats.records import Awaited, task_failed
from aqworker.formats.step_errors import rebuild_error
from aqworker.runtime.soft_limits import current_limit

R = TypeVar("R")

CANCELLATION_GRACE = 5.0
"""If a task takes this much longer to cancel a call than it first did, its code has changed."""

_METHODS = {
    Kind.RETURNED: "step",
    Kind.RAISED: "step",
    Kind.SLEEPING: "sleep",
    Kind.LISTENING: "wait_for",
    **dict.fromkeys((Kind.SENT, Kind.SUCCEEDED, Kind.FAILED, Kind.REVOKED), "run"),
}


@dataclass
class Steps:
    """The journal is open, and a name is new to this run, by the time a method gets it."""

    job: CurrentJob
    journal: Journal
    order: FinishOrder
    waits: Waits
    setbacks: Setbacks
    emitter: Emitter
    halt: Halt

    async def call(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        step, codec = self._history(name, "step"), return_codec(function)
        label = f"the result of the step {name!r}"
        if is_new := step.end is None:
            inside = current_scope.get().inside
            await self._before_effect()
            began, called = self.journal.history.length, time.monotonic()
            try:
                value = await _call(name, function, args, kwargs)
            except asyncio.CancelledError:  # which a soft time limit's error is too
                raise
            except Exception as error:
                await self._before_raising(name, error, began, inside)
                raise
            limit, hidden = self.journal.settings.max_message_size, self.job._is_hidden
            result = self._or_fail(lambda: codec.encode(label, value, limit, hidden))
            await self.emitter.end_step(name)
            lasted = round(time.monotonic() - called, 6)
            self.journal.add(
                Kind.RETURNED, name, value=result, position=began, inside=inside, lasted=lasted
            )
            await self.journal.flush()
        assert step.end is not None
        position, entry = step.end
        if not (is_new and self._is_in_root() and self.order.is_empty):
            await self.order.turn(position)
        if entry.kind is Kind.RAISED:
            with self.journal.reading():
                replayed = rebuild_error(entry.value)
            raise self.setbacks.on_error(name, replayed)
        return self._or_fail(lambda: codec.decode(label, entry.value))

    async def repeat_interruption(self, name: str) -> None:
        """Give the task the time to cancel a call as it did before, for instance by a timeout."""
        step = self.journal.history.steps[name]
        if step.limited and (limit := current_limit.get()):
            await self.order.turn(step.limited.position)
            limit.expire()
        elif step.end is None and not step.cancelled:
            self._raise_missed_soft_limit()
        if step.cancelled:
            await ReplayHold.at_most(step.cancelled.entry.lasted + CANCELLATION_GRACE)
            self.journal.add(Kind.RESTORED, name)
            await self.journal.flush()

    async def sleep(self, name: str, duration: object) -> None:
        until = await self._deadline(name, "sleep", Kind.SLEEPING, _moment("duration", duration))
        await self._until_over(Wait(name, Awaited("sleep", name, until)))

    async def wait_for(self, name: str, hint: object, timeout: object, signal: str) -> Any:
        if isinstance(hint, str | int | float | timedelta | datetime):
            raise InvalidArgument(
                f"wait_for({name!r}, ...) takes the signal's type, not {hint!r}. "
                f"For a deadline, write wait_for({name!r}, timeout={hint!r})"
            )
        signal, codec = read("a signal's name", names.name, signal), value_codec(hint)

        def read_signal(entry: JournalEntry) -> object:
            return codec.decode(f"the signal for the step {name!r}", entry.value)

        wanted = None if timeout is None else _moment("timeout", timeout)
        until = await self._deadline(name, "wait_for", Kind.LISTENING, wanted, signal)
        end = await self._until_over(Wait(name, Awaited("signal", signal, until), read_signal))
        if end.kind is Kind.ELAPSED:
            late = TimeoutError(f"the signal {signal!r} did not come in time")
            raise self.setbacks.on_error(name, late)
        return self._or_fail(lambda: read_signal(self.journal.history.signals[end.position]))

    async def run(self, name: str, work: Runnable[R]) -> R:
        journal, step = self.journal, self._history(name, "run")
        id = names.digest(journal.key, "run", name)

        async def note_sent() -> None:
            journal.add(Kind.SENT, name)
            await journal.flush()

        if step.start is None and _has_succeeded(step):
            await note_sent()
        elif step.start is None:  # also if a part of the work was sent, and has failed already
            await self._before_effect()
            caller = Caller(journal.key, name, revocations.covering(journal.message))
            if (constant := await work._send_for(caller, id, note_sent)) is not None:
                return work._decode(constant)
        elif step.blamed_by not in (None, journal.holder.job):
            await self._resume(name, work, id)
        end = await self._until_over(Wait(name, Awaited("run", name)))
        if end.kind is not Kind.SUCCEEDED:
            raise self.setbacks.on_error(name, _error_of(end))
        return self._result_of(name, work, end.value)

    def _raise_missed_soft_limit(self) -> None:
        """A limit that passed outside any call, as while the job was being suspended, is not in
        the journal. The first call that has no outcome yet raises it.
        """
        if (limit := current_limit.get()) and limit.passed_earlier:
            limit.passed_earlier = False
            if not any(step.limited for step in self.journal.history.steps.values()):
                limit.expire()

    async def _before_effect(self) -> None:
        await self.journal.flush()  # or a crash could undo the branch that has led here
        if not self._is_in_root():  # it may be about to lose a race again
            await self.order.turn()
        self.halt.check()

    async def _before_raising(self, name: str, error: Exception, began: int, inside: bool) -> None:
        """In a branch, an error may win or lose a race. So it takes its turn, like a result."""
        self.setbacks.on_new_error(name, error, began, inside)
        if not self._is_in_root():
            self.setbacks.record()
            await self.journal.flush()
            if end := self.journal.history.steps[name].end:
                await self.order.turn(end.position)

    async def _until_over(self, wait: Wait) -> JournalEntry:
        _, end = await self.waits.until_over(wait)
        self.emitter.on_wait_over(self.journal.history.steps[wait.name])
        return end

    async def _deadline(
        self, name: str, method: str, kind: Kind, wanted: float | None, signal: str = ""
    ) -> float | None:
        """Return when a wait ends. That is fixed when it first begins."""
        if (start := self._history(name, method).start) is not None:
            return start.until
        self.journal.add(kind, name, until=wanted, signal="" if signal == name else signal)
        await self.journal.flush()
        return wanted

    async def _resume(self, name: str, work: Runnable[Any], id: str) -> None:
        """This job continues one that the work's failure ended, so the work goes on too."""
        step, since = self.journal.history.steps[name], self.journal.history.length
        if (end := step.end) is not None and not _has_succeeded(step):
            try:
                await self.journal.request(lambda _: work._resume(id))
            except NotResumable as refusal:
                raise self.setbacks.on_error(name, _error_of(end.entry)) from refusal
        self.journal.add(Kind.RESUMED, name, position=since)
        await self.journal.flush()

    def _history(self, name: str, method: str) -> StepHistory:
        step = self.journal.history.steps[name]
        first = step.start or (step.end and step.end.entry)
        if first and (earlier := _METHODS[first.kind]) != method:
            self.halt.fail(
                f"the step {name!r} was stored by {earlier}(), and is now a call of {method}(). "
                "Give the new step a new name"
            )
        return step

    def _result_of(self, name: str, work: Runnable[R], result: Raw) -> R:
        try:
            return work._decode(result)
        except InvalidArgument as error:
            self.halt.fail(f"the result of the step {name!r} cannot be read: {error}")

    def _or_fail(self, convert: Callable[[], R]) -> R:
        try:
            return convert()
        except InvalidArgument as error:
            self.halt.fail(str(error))

    def _is_in_root(self) -> bool:
        return asyncio.current_task() is self.halt.root


async def _call(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> object:
    """A step is stored as done, so no block that a suspension would end may hold what it sends."""
    token = current_scope.set(Scope(name, inside=True))
    try:
        with outside_deferred_blocks():
            value = function(*args, **kwargs)
            return await value if inspect.isawaitable(value) else value
    finally:
        current_scope.reset(token)


def _has_succeeded(run: StepHistory) -> bool:
    return any(each and each.entry.kind is Kind.SUCCEEDED for each in (run.end, *run.later_ends))


def _moment(what: str, value: object) -> float:
    """Read a duration from now, or a time, as Unix seconds."""
    if units.is_moment(value):
        return read(what, units.moment, value).timestamp()
    return time.time() + read(what, units.delay, value)


def _error_of(end: JournalEntry) -> Exception:
    assert end.failure is not None
    if end.kind is Kind.REVOKED:
        return TaskRevoked(f"job {end.job!r} was revoked: {end.failure.message}")
    return task_failed(end.job, end.failure)
