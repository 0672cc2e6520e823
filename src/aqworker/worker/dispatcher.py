"""The way from a delivery to a slot, and from an outcome to the settler."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from aqworker import lanes
from aqworker.batching import Backlog
from aqworker.client import following
from aqworker.message import Message, Undecodable, decode
from aqworker.records import Record
from aqworker.settings import Settings
from aqworker.stores.base import Store
from aqworker.tasks import Task
from aqworker.worker import verdicts
from aqworker.worker.executors import Executor
from aqworker.worker.intake import Reservation
from aqworker.worker.outcomes import Outcome, Returned
from aqworker.worker.quarantine import Quarantine
from aqworker.worker.reporter import Reporter
from aqworker.worker.runs import Run, Stop
from aqworker.worker.settler import Settler
from aqworker.worker.slots import Slots

logger = logging.getLogger("aqworker")


class Dispatcher:
    def __init__(
        self,
        tasks: Mapping[str, Task[..., Any]],
        settings: Settings,
        sizes: Mapping[str, int],
        executors: Mapping[str, Executor],
        *,
        store: Store | None,
        settler: Settler,
        reporter: Reporter,
        is_torn_down: Callable[[], bool],
    ) -> None:
        self._tasks = tasks
        self._settings = settings
        self._store = store
        self._settler = settler
        self._reporter = reporter
        self.slots = {
            track: Slots(
                size,
                executors,
                settings,
                on_begin=reporter.on_begin,
                on_end=self._on_end,
                is_torn_down=is_torn_down,
            )
            for track, size in sizes.items()
        }
        self.quarantine = Quarantine(self.slots, settler.flush)
        self._lines: dict[str, Slots | Quarantine] = {**self.slots, lanes.SUSPECT: self.quarantine}
        self._redelivered: Backlog[tuple[Reservation, Message]] = Backlog(self._look_up)
        self._stopping = False

    def admit(self, reservation: Reservation) -> None:
        delivery = reservation.delivery
        try:
            message = decode(delivery.body)
        except Undecodable as error:
            return self._settler.submit(reservation, None, verdicts.undecodable(delivery, error))
        if not self._settler.ledger.enter(reservation, message):
            return None
        if delivery.crashes and message.tracked and self._store is not None:
            return self._redelivered.add((reservation, message))
        return self._route(reservation, message)

    def running(self) -> list[Run]:
        return [run for slots in self.slots.values() for run in list(slots.running)]

    def disown_waiting(self, track: str) -> None:
        """The broker has taken a track's messages back, so those that have not started must not."""
        for run in self._lines[track].take_waiting():
            self._settler.submit(run.reservation, run.message, verdicts.GIVE_BACK)

    def hold(self) -> None:
        """Start nothing more."""
        self._stopping = True
        for slots in self.slots.values():
            slots.close()

    def give_back(self) -> None:
        """Return to the broker all that has not started."""
        for line in self._lines.values():
            for run in line.take_waiting():
                self._settler.submit(run.reservation, run.message, verdicts.GIVE_BACK)
        self.interrupt(lambda run: run.began is None)

    def interrupt(self, which: Callable[[Run], bool] = lambda run: True) -> None:
        for slots in self.slots.values():
            for run in filter(which, list(slots.running)):
                slots.cancel(run, Stop.SHUTDOWN)

    async def until_idle(self) -> None:
        for slots in self.slots.values():
            await slots.until_running_at_most(0)

    async def close(self) -> None:
        await self._redelivered.close()

    async def _look_up(self, batch: list[tuple[Reservation, Message]]) -> None:
        """Do not run again what the store shows to have ended. If it cannot say, run."""
        assert self._store is not None
        reads = [following.read(self._store, message.id) for _, message in batch]
        found = await asyncio.gather(*reads, return_exceptions=True)
        for (reservation, message), record in zip(batch, found, strict=True):
            if isinstance(record, Record) and record.state.final and record.token == message.token:
                verdict = verdicts.already_ended(reservation.delivery, message, record)
                self._settler.submit(reservation, message, verdict)
            else:
                self._route(reservation, message)

    def _route(self, reservation: Reservation, message: Message) -> None:
        delivery, task = reservation.delivery, self._tasks.get(message.task)
        verdict = verdicts.on_arrival(
            delivery, message, task.spec if task else None, self._settings
        )
        if verdict is not None or task is None or self._stopping:
            self._settler.submit(reservation, message, verdict or verdicts.GIVE_BACK)
        else:
            run = Run(reservation, message, task, self._reporter.on_progress)
            self._lines[delivery.lane.track].offer(run)

    def _on_end(self, run: Run, outcome: Outcome) -> None:
        self._reporter.on_end(run)
        reservation, message = run.reservation, run.message
        if run.began is None and run.stop is Stop.SHUTDOWN:
            return self._settler.submit(reservation, message, verdicts.GIVE_BACK)
        if type(outcome) is Returned and logger.isEnabledFor(logging.INFO):
            logger.info("%s succeeded in %.3f s", run, time.monotonic() - (run.began or 0))
        verdict = verdicts.after_run(
            reservation.delivery, message, run.task.spec, outcome, run.progress, self._settings
        )
        return self._settler.submit(reservation, message, verdict)
