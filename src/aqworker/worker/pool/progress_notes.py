"""Passing a task's progress from a child process to its worker."""

import queue
from collections.abc import Callable

from aqworker.formats.records import Progress
from aqworker.runtime import green
from aqworker.worker.pool.protocol import ProgressNote
from aqworker.worker.run.progress_writer import INTERVAL


class ProgressSender:
    """Sends the latest progress now and then, so that a tight loop cannot flood the worker."""

    def __init__(self, send: Callable[[ProgressNote], None]) -> None:
        self._send = send
        self._unsent: dict[int, Progress] = {}
        self._lock = green.new_lock()
        self._changes: queue.SimpleQueue[bool] = green.native("queue", "SimpleQueue")()
        green.start_unlisted_thread(self._run)

    def report(self, serial: int, progress: Progress) -> None:
        self._unsent[serial] = progress
        if self._changes.empty():
            self._changes.put(True)

    def flush(self) -> None:
        with self._lock:
            for serial in list(self._unsent):
                self._send(ProgressNote(serial, self._unsent.pop(serial)))

    def _run(self) -> None:
        sleep = green.native("time", "sleep")
        while self._changes.get():
            self.flush()
            sleep(INTERVAL)


class Reporting:
    """The block in which one task reports. Its last progress has been sent when the block ends."""

    __slots__ = ("_has_reported", "_sender", "_serial")

    def __init__(self, sender: ProgressSender, serial: int) -> None:
        self._sender, self._serial, self._has_reported = sender, serial, False

    def __enter__(self) -> Callable[[Progress], None]:
        return self._report

    def __exit__(self, *_: object) -> None:
        if self._has_reported:
            self._sender.flush()

    def _report(self, progress: Progress) -> None:
        self._has_reported = True
        self._sender.report(self._serial, progress)
