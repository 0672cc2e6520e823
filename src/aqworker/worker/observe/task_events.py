"""A worker's task events."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from aqworker.client.event_publisher import EventPublisher, about, introduce
from aqworker.formats import previews
from aqworker.formats.event_batch import Event
from aqworker.formats.message import Message
from aqworker.formats.records import Progress, clip, safe_errors
from aqworker.worker.run.outcomes import Revoked
from aqworker.worker.run.queue_load import seconds_due
from aqworker.worker.run.runs import Run
from aqworker.worker.settle.verdicts import Verdict

_PROGRESS_INTERVAL = 0.25
_MAX_AWAITED = 10
_MAX_EXCEPTION = 1000
_MAX_TRACEBACK = 8000


class TaskEvents:
    """Publishes an event for each step of a task's way through this worker."""

    def __init__(self, event_publisher: EventPublisher) -> None:
        self._send = event_publisher.send

    def on_received(self, run: Run) -> None:
        self._send("task-received", introduce(run.message, run.queue))

    def on_begin(self, run: Run) -> None:
        event = about(run.message)
        event["wait"] = seconds_due(run.message)
        self._send("task-started", event, run.pid)

    def on_verdict(self, message: Message, queue: str, verdict: Verdict, run: Run | None) -> None:
        if verdict.event is not None:
            event = conclude(message, verdict, run)
            if run is None:
                event |= introduce(message, queue)
            self._send(f"task-{verdict.event.kind}", event)

    async def follow_progress(self, running: Callable[[], list[Run]]) -> NoReturn:
        told: dict[Run, Progress] = {}
        while True:
            await asyncio.sleep(_PROGRESS_INTERVAL)
            current = {run: run.progress for run in running() if run.progress is not None}
            for run, progress in current.items():
                if progress != told.get(run):
                    self._send("task-progress", about(run.message) | {"progress": progress})
            told = current


def conclude(message: Message, verdict: Verdict, run: Run | None) -> Event:
    """Return the fields of `about`, with those that tell of a verdict."""
    news, event = verdict.event, about(message)
    assert news is not None
    event["runtime"] = running_time(run) if run else None
    if run is not None and run.progress is not None:
        event["progress"] = run.progress
    if news.failure is not None and (failure := safe_errors(message, news.failure)[0]):
        event["exception"] = clip(str(failure), _MAX_EXCEPTION)
        event["traceback"] = clip(failure.traceback, _MAX_TRACEBACK)
    if news.kind == "succeeded":
        result = verdict.result()
        shown = result and (previews.HIDDEN if message.hidden else previews.value(result))
        event["result"] = repr(shown) if result else None
    elif news.kind == "suspended":
        event["waiting_for"] = previews.waits(news.waiting_for[:_MAX_AWAITED], message.hidden)
    elif news.kind == "rejected":
        event["requeue"] = news.requeue
    elif news.kind == "revoked":
        stopped = run is not None and run.began is not None and run.stop == Revoked()
        signum = int(run.stop_signal) if run and run.pid and stopped else None
        event |= {"terminated": stopped, "signum": signum, "expired": news.expired}
    return event


def running_time(run: Run) -> float | None:
    """Return how long a run's attempt has run, also before it was suspended."""
    return None if (elapsed := run.elapsed()) is None else run.message.ran + elapsed


def recap(run: Run) -> Event:
    """Tell of a task that is running, for a monitor that may have missed its start."""
    return introduce(run.message, run.queue) | {
        "type": "task-started",
        "timestamp": time.time() - (run.elapsed() or 0),
        "pid": run.pid or os.getpid(),
        "runtime": run.elapsed(),
        "progress": msgspec.to_builtins(run.progress),
    }
