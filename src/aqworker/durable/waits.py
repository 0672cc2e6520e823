"""The sleeps, signals and runs that a task is waiting for, until they end or its job suspends."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from aqworker.context import CurrentJob
from aqworker.drivers.subscriptions import Alarm, Unsubscribe
from aqworker.durable import idleness
from aqworker.durable.chain_signals import ChainSignals
from aqworker.durable.halting import Halt, Suspending
from aqworker.durable.history import Placed
from aqworker.durable.journal import Journal
from aqworker.durable.ordering import FinishOrder
from aqworker.durable.patience import Patience
from aqworker.errors import InvalidArgument, JournalError
from aqworker.formats.journal import JournalEntry, Kind
from aqworker.formats.records import Awaited
from aqworker.runtime.timing import spawn, wait_for_event

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25
_UNWINDING_TIME = 1.0


@dataclass(eq=False)
class Wait:
    name: str
    awaited: Awaited
    read_signal: Callable[[JournalEntry], object] | None = None
    """Raises InvalidArgument if a signal does not fit."""
    over: idleness.Turn = field(default_factory=idleness.Turn)


class _Notices(Alarm):
    """Says that the journal may have new entries, and rouses whoever waits for any change."""

    def __init__(self, changed: asyncio.Event) -> None:
        super().__init__()
        self._changed = changed

    def set(self) -> None:
        super().set()
        self._changed.set()


class Waits:
    """A wait is over when the journal has its outcome. One watcher writes the outcomes that are
    the job's own to write, and suspends the job when none is due and the task can only wait.
    """

    def __init__(
        self,
        job: CurrentJob,
        journal: Journal,
        order: FinishOrder,
        halt: Halt,
        patience: Patience,
        before_suspending: Callable[[], None],
    ) -> None:
        self._job, self._journal, self._order, self._halt = job, journal, order, halt
        self._patience, self._before_suspending = patience, before_suspending
        self._waits: dict[str, Wait] = {}
        self._chains = ChainSignals(journal)
        self._working = 0
        self._is_closed = False
        self._changed = asyncio.Event()
        self._notices = _Notices(self._changed)
        self._unfollow: Unsubscribe | None = None
        self._watcher: asyncio.Task[None] | None = None
        journal.on_entry = self._on_entry

    def count_work(self, change: int, is_progress: bool = True) -> None:
        """Note that a durable call has begun or stopped doing something other than waiting."""
        self._working += change
        if is_progress:
            self._patience.renew()
        self._changed.set()

    async def until_over(self, wait: Wait) -> Placed:
        """Return a wait's outcome, in its turn."""
        if self._is_closed:  # or a failed attempt could yet be suspended
            raise asyncio.CancelledError
        step = self._journal.history.steps[wait.name]
        if step.end is not None:
            self._order.add(step.end.position, wait.over)
        elif self._watcher is None or self._watcher.done():
            self._watcher = spawn(self._watch())
        self._waits[wait.name] = wait
        self.count_work(-1)  # its call was counted as work until now
        try:
            await wait.over
        finally:
            del self._waits[wait.name]
            self.count_work(+1)
        self._halt.check()
        assert step.end is not None
        return step.end

    def close(self) -> None:
        """Cancel the waits of the asyncio tasks that have outlived the job's own."""
        self._is_closed = True
        if self._watcher is not None:
            self._watcher.cancel()
        for wait in self._waits.values():
            wait.over.cancel()

    def _on_entry(self, entry: JournalEntry) -> None:
        if entry.kind is Kind.NUDGED:
            self._chains.on_nudge(entry.name)
        wait = self._waits.get(entry.name)
        if wait and (end := self._end_of(wait)) and end.entry is entry:
            self._order.add(end.position, wait.over)
        self._changed.set()

    async def _watch(self) -> None:
        try:
            await self._until_none_waits()
        except Exception as error:
            reason = JournalError(f"the wait for {', '.join(map(repr, self._waits))}: {error}")
            self._halt.unwind(reason)
        finally:
            if self._unfollow is not None:
                self._unfollow()
                self._unfollow = None
        if isinstance(self._halt.reason, JournalError):
            for wait in self._open():
                wait.over.set_result(None)  # for the task to raise the error where it waits

    async def _until_none_waits(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            await self._journal.flush()  # by when all the waits of a race have begun
            await self._order.turn()  # by when the losers of a race have been cancelled
            self._changed.clear()
            if self._halt.reason or not self._open():
                return
            if self._notices.is_set():
                self._notices.clear()
                await self._journal.catch_up()
            elif wanted := self._wanted_from_chains():
                await self._chains.fetch(wanted)
            elif due := self._due():
                for wait in due:
                    await self._end(wait)
            elif self._working:
                await self._linger(math.inf)
            elif await self._is_idle():
                await self._suspend()
            elif not self._changed.is_set():
                await self._linger(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _open(self) -> list[Wait]:
        return [each for each in self._waits.values() if self._is_open(each)]

    def _is_open(self, wait: Wait) -> bool:
        return not wait.over.done() and self._end_of(wait) is None

    def _end_of(self, wait: Wait) -> Placed | None:
        return self._journal.history.steps[wait.name].end

    def _wanted_from_chains(self) -> set[str]:
        """Take no signal from a chain's later steps for a wait that may be about to lose a race."""
        listening = [wait for wait in self._open() if wait.read_signal]
        asking = [wait for wait in listening if self._chains.may_have(wait.awaited.name)]
        if asking and any(map(self._signal_for, listening)):
            asking = [wait for wait in asking if (wait.awaited.until or math.inf) <= time.time()]
        return {wait.awaited.name for wait in asking if not self._signal_for(wait)}

    def _due(self) -> list[Wait]:
        """Return the waits that can end, in the order in which their events happened."""
        moments, now = {}, time.time()
        for wait in self._open():
            if signal := self._signal_for(wait):
                moments[wait] = signal.entry.at
            elif wait.awaited.until is not None and wait.awaited.until <= now:
                moments[wait] = wait.awaited.until
        return sorted(moments, key=moments.__getitem__)

    def _signal_for(self, wait: Wait) -> Placed | None:
        """A signal that has failed the job once, and still does not fit, is passed over."""
        history = self._journal.history
        for signal in history.untaken(wait.awaited.name) if wait.read_signal else ():
            if signal.position not in history.refused or not _misfit(wait, signal):
                return signal
        return None

    async def _end(self, wait: Wait) -> None:
        journal, until = self._journal, wait.awaited.until
        if self._halt.reason or not self._is_open(wait):
            return
        if (signal := self._signal_for(wait)) is None:
            if until is None or until > time.time():  # another wait has taken its signal
                return
            journal.add(Kind.ELAPSED, wait.name)
        elif misfit := _misfit(wait, signal):
            journal.add(Kind.REFUSED, wait.name, position=signal.position)
            await journal.flush()
            journal.fail(str(misfit))
        else:
            journal.add(Kind.RECEIVED, wait.name, position=signal.position)
        await journal.flush()
        await self._order.turn()
        if signal and wait.over.cancelled():  # the task has not seen it, so another wait may
            journal.add(Kind.VOIDED, wait.name)
            await journal.flush()

    async def _linger(self, longest: float) -> None:
        """While the job cannot be suspended, its waits end here."""
        if self._unfollow is None:
            self._unfollow = self._journal.store.follow(self._journal.key, self._notices)
        deadlines = [wait.awaited.until or math.inf for wait in self._open()]
        left = min(longest, min(deadlines, default=math.inf) - time.time())
        await wait_for_event(self._changed, None if left == math.inf else max(0, left))

    async def _is_idle(self) -> bool:
        activity = await idleness.activity(self._job, self._halt.root)
        is_current = self._order.is_empty and not self._changed.is_set()
        return is_current and self._patience.may_suspend(activity)

    async def _suspend(self) -> None:
        journal = self._journal
        self._before_suspending()
        self._patience.record()
        if journal.has_unwritten:  # writing takes time, in which anything may change
            return await journal.flush()
        if waits := {wait.name: wait.awaited for wait in self._open()}:
            deadlines = [self._patience.give_up(), *(each.until for each in waits.values())]
            until = min(filter(None, deadlines), default=None)
            self._halt.unwind(Suspending(journal.holder, journal.history.length, waits, until))
            # The task may await, as it unwinds, a branch that it has not cancelled.
            asyncio.get_running_loop().call_later(_UNWINDING_TIME, _cancel, self._waits)
        return None


def _misfit(wait: Wait, signal: Placed) -> InvalidArgument | None:
    assert wait.read_signal is not None
    try:
        wait.read_signal(signal.entry)
    except InvalidArgument as error:
        return error
    return None


def _cancel(waits: dict[str, Wait]) -> None:
    for wait in waits.values():
        wait.over.cancel()
