"""Recording that a task has started, and how far it has come."""

import asyncio
import time
from typing import NoReturn

from aqworker.client.status_writer import StatusUpdate, StatusWriter
from aqworker.errors import BrokerUnavailable
from aqworker.formats.records import JobState, has_record, record_of
from aqworker.runtime.batching import MAX_ITEMS
from aqworker.worker.run.runs import Run

INTERVAL = 0.05


class ProgressWriter:
    """Writes at intervals, so a task that is over in a moment costs no write for its start."""

    def __init__(self, status_writer: StatusWriter, worker: str) -> None:
        self._worker = worker
        self._status_writer = status_writer
        self._loop = asyncio.get_running_loop()
        self._running: set[Run] = set()
        self._unwritten: set[Run] = set()
        self._wanted = asyncio.Event()

    def on_begin(self, run: Run) -> None:
        run.worker = self._worker
        if has_record(run.message):
            run.started = time.time()
            if not self._unwritten:  # otherwise the writer is at work, until none is left
                self._wanted.set()
            self._running.add(run)
            self._unwritten.add(run)

    def on_progress(self, run: Run) -> None:
        """May be called from any thread."""
        if run in self._running and run not in self._unwritten:
            self._unwritten.add(run)
            self._loop.call_soon_threadsafe(self._wanted.set)

    def on_end(self, run: Run) -> None:
        self._running.discard(run)
        self._unwritten.discard(run)

    async def write_now(self, runs: list[Run]) -> None:
        started = [_started(run, self._worker) for run in runs if run in self._running]
        await self._status_writer.write(started)

    async def run(self) -> NoReturn:
        while True:
            await self._wanted.wait()
            await asyncio.sleep(INTERVAL / 2)
            self._wanted.clear()
            began_before = time.monotonic() - INTERVAL / 2
            due = [run for run in list(self._unwritten) if (run.began or 0) <= began_before]
            await self._write(due[:MAX_ITEMS])
            if self._unwritten:
                self._wanted.set()
            await asyncio.sleep(INTERVAL / 2)

    async def _write(self, runs: list[Run]) -> None:
        self._unwritten.difference_update(runs)
        try:
            await self.write_now(runs)
        except BrokerUnavailable:
            self._unwritten.update(self._running.intersection(runs))
            await asyncio.sleep(1)


def _started(run: Run, worker: str) -> StatusUpdate:
    record = record_of(
        run.message,
        JobState.STARTED,
        progress=run.progress,
        queue=run.queue,
        worker=worker,
        started=run.started,
    )
    return StatusUpdate(record, run.message.reply_to)
