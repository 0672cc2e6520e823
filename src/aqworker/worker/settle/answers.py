"""The settler's stage between the store and the ack, in which integrations hear of a verdict.

A bridge answers the sender of a foreign job. A task's `on_cut_short` hears of an end that the task
had no chance to see.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from msgspec.structs import replace

from aqworker.formats.message import Message
from aqworker.formats.records import Record
from aqworker.runtime.timing import spawn, stop
from aqworker.tasks import OnCutShort
from aqworker.worker import suspects
from aqworker.worker.reservations import Reservation
from aqworker.worker.settle import fates
from aqworker.worker.settle.facts import Facts
from aqworker.worker.settle.overdue import OverdueAnswers
from aqworker.worker.settle.verdicts import Verdict

Answer = Callable[[Message, Record], Awaitable[None]]
"""Tells another task queue what has become of a job that came from it."""


class Answers:
    """Each answer goes its own way, so a slow one holds up no other job."""

    def __init__(
        self,
        by_system: Mapping[str, Answer],
        on_cut_short: Callable[[str], OnCutShort | None],
        go_on: Callable[[list[tuple[Reservation, Verdict]]], Awaitable[None]],
        on_fatal: Callable[[Exception], None],
    ) -> None:
        self._by_system, self._go_on, self._on_fatal = by_system, go_on, on_fatal
        self._on_cut_short = on_cut_short
        self._in_hook = asyncio.Lock()
        """One at a time, or a mass revocation would take a thread for each job."""
        self.overdue = OverdueAnswers()
        self._under_way: set[asyncio.Task[None]] = set()
        self._unanswered_ends: set[Reservation] = set()

    @property
    def busy(self) -> bool:
        return bool(self._under_way)

    def add(self, reservation: Reservation, verdict: Verdict) -> None:
        self._under_way.add(task := spawn(self._answer(reservation, verdict)))
        task.add_done_callback(self._under_way.discard)

    async def flush(self) -> None:
        while self._under_way:
            await asyncio.wait(self._under_way)

    async def close(self) -> None:
        await stop(*self._under_way)

    def for_another_worker(self) -> list[tuple[Reservation, Verdict]]:
        """After `close`, return verdicts that send on the jobs whose ends have not been told.

        A message that was merely released would run again. One with a death has its record read.
        """
        verdicts = []
        while self._unanswered_ends:
            reservation = self._unanswered_ends.pop()
            assert reservation.foreign is not None
            job = Facts(reservation.delivery, reservation.foreign)
            deaths = suspects.deaths(job.delivery, job.message) + 1
            action = fates.next_turn(job, reservation.window.track, deaths=deaths)
            verdicts.append((reservation, Verdict(action)))
        return verdicts

    async def _answer(self, reservation: Reservation, verdict: Verdict) -> None:
        try:
            with self.overdue.watching(reservation):
                if (record := verdict.cut_short()) and (hook := self._on_cut_short(record.task)):
                    async with self._in_hook:
                        await hook(record)
                await self._tell_sender(reservation, verdict)
            await self._go_on([(reservation, verdict)])
        except Exception as error:
            self._on_fatal(error)

    async def _tell_sender(self, reservation: Reservation, verdict: Verdict) -> None:
        if (job := reservation.foreign) is None:
            return
        assert job.foreign is not None
        record = verdict.statuses[0].record if verdict.statuses else verdict.ended
        if record and (answer := self._by_system.get(job.foreign.system)):
            if record.state.final:
                self._unanswered_ends.add(reservation)
            await answer(replace(job, deaths=suspects.deaths(reservation.delivery, job)), record)
            if record.state.final:
                self._unanswered_ends.remove(reservation)
                reservation.foreign = None  # the verdict comes again if the broker refuses it
