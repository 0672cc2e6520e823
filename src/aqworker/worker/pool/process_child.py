"""Running tasks in the process pool: the child's side."""

import contextlib
import contextvars
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import NoReturn

from aqworker import resources
from aqworker.app import App
from aqworker.batches import CurrentBatch
from aqworker.context import CurrentJob, TaskInfo, running_job
from aqworker.errors import InvalidArgument, SoftTimeLimitExceeded
from aqworker.formats import message
from aqworker.formats.records import Failure, Progress
from aqworker.runtime import blocks, green
from aqworker.task_options import TaskSpec
from aqworker.worker.pool import final_failure, protocol
from aqworker.worker.pool.child_main import Parent
from aqworker.worker.pool.child_setup import explain_failed_start, load_app
from aqworker.worker.pool.log_relay.sender import LogSender
from aqworker.worker.pool.progress_notes import ProgressSender, Reporting
from aqworker.worker.pool.run_notes import RemoteHost
from aqworker.worker.run import attempts, outcomes

_NO_LIMIT = contextlib.nullcontext()


def flush_output() -> None:
    """Write out a line that a task has left unfinished."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (`suppress` would take longer than the flush)
            stream.flush()
        except (OSError, ValueError, AttributeError):  # closed, or None
            pass


def job_for(
    request: protocol.Start,
    envelope: message.Message,
    report: Callable[[Progress], None],
    task: TaskInfo,
    host: RemoteHost,
) -> CurrentJob:
    if not request.items:
        return CurrentJob(envelope, request.queue, report, task, host)
    items = [message.decode(bytes(each)) for each in request.items]
    return CurrentBatch(envelope, request.queue, report, task, host, items)


def mismatch(request: protocol.Start, spec: TaskSpec) -> outcomes.Mismatched | None:
    """A child imports the code that is on disk when it starts, which may be newer than its
    worker's. A function must never get one item in place of a list, or the reverse.
    """
    if bool(request.items) == bool(spec.batch):
        return None
    change = "has become" if spec.batch else "is no longer"
    cause = (
        f"{spec.name} {change} a batch task since the worker imported it. "
        "Restart the worker, or use pool_restart with reload=True"
    )
    return outcomes.Mismatched(Failure(InvalidArgument.__name__, cause))


def serve(parent: Parent) -> None:
    """Load the app, and run one task after another until the worker lets this child go."""
    requests, soft_limit = parent.requests(), _SoftLimit()

    def send_note(note: protocol.Note) -> None:
        parent.send(message.encode(note), note=True)

    logs = LogSender(protocol.decode_output_setup(next(requests)), send_note, soft_limit.deferred)
    with contextlib.ExitStack() as cleanup:
        try:
            setup = protocol.decode_setup(next(requests))
            child = _Child(parent, app := load_app(setup), soft_limit, send_note)
            logs.mirror_worker()
            values = cleanup.enter_context(resources.ResourceValues().shared())
            for resource in app.resources.values():
                if resource.name in setup.resources and resource.needs_opening(values):
                    cleanup.enter_context(resource.opened(values))
        except BaseException as error:
            cleanup.close()  # first, since the answer gets this process killed
            parent.send(explain_failed_start(error))
            return
        child.serve(requests)


class _Child:
    def __init__(
        self,
        parent: Parent,
        app: App,
        soft_limit: "_SoftLimit",
        send_note: Callable[[protocol.Note], None],
    ) -> None:
        self._parent = parent
        self._app = app
        self._soft_limit = soft_limit
        self._send_note = send_note
        self._progress = ProgressSender(self._send_note)
        self._is_passing_over = False

    def serve(self, requests: Iterator[bytes]) -> None:
        read_early: deque[bytes] = deque()

        def still_counts() -> bool:
            """An exception may be only the task's answer to the signal that revokes it."""
            self._send_note(protocol.FinalFailureNote())
            while body := next(requests, None):
                read_early.append(body)
            return body is not None

        gc.freeze()
        self._parent.send(b"")
        while body := read_early.popleft() if read_early else next(requests, None):
            request, began = protocol.decode_start(body), time.monotonic()
            if not self._claim(request, began):
                continue
            outcome = contextvars.copy_context().run(self._run, request)
            flush_output()
            if self._parent.is_in_fork:
                _end_fork(outcome)
            if isinstance(outcome, final_failure.MayHaveCaught):
                outcome = final_failure.log(self._app, request, outcome, still_counts)
            # The outcome leaves before the next task starts, since that one may kill this process.
            self._parent.send(message.encode(protocol.Reply(outcome, began, time.monotonic())))

    def _claim(self, request: protocol.Start, now: float) -> bool:
        """Tickets go by order, so after one miss, all that were sent behind it are passed over."""
        if request.start_by is None:
            self._is_passing_over = False
        elif not self._is_passing_over:
            self._is_passing_over = now > request.start_by or not self._parent.take_ticket()
        return not self._is_passing_over

    def _run(self, request: protocol.Start) -> outcomes.OwnOutcome:
        envelope = message.decode(bytes(request.message))
        task, seconds = self._app.tasks[envelope.task], request.soft_time_limit
        if refusal := mismatch(request, task.spec):
            return refusal
        limit = _NO_LIMIT if seconds is None else self._soft_limit(seconds)
        host = RemoteHost(self._send_note, request.serial, request.crashes, request.worker)
        with Reporting(self._progress, request.serial) as report:
            running_job.set(job_for(request, envelope, report, task, host))
            return attempts.of_plain_call(
                task, envelope, self._app.conf, self._app.middleware, limit
            )


def _end_fork(outcome: outcomes.OwnOutcome) -> NoReturn:
    """End a fork that has left its task, with the status that a program would have."""
    status = 0
    try:
        if isinstance(outcome, outcomes.Failed) and outcome.caught:
            error, status = outcome.caught.error, 1
            if isinstance(error, SystemExit) and isinstance(error.code, int | None):
                status = error.code or 0
            else:
                traceback.print_exception(error)
    finally:
        os._exit(status)


class _SoftLimit:
    """Raises SoftTimeLimitExceeded in the main thread, but never inside a log handler."""

    def __init__(self) -> None:
        self._seconds: float | None = None
        self._deferring = self._due = False
        self._main_thread = threading.get_native_id()  # which all its greenlets share

    @blocks.contextmanager
    def __call__(self, seconds: float) -> Iterator[None]:
        self._seconds = seconds
        signal.signal(signal.SIGALRM, self._on_alarm)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            self._seconds = None
            signal.setitimer(signal.ITIMER_REAL, 0)

    @blocks.contextmanager
    def deferred(self) -> Iterator[None]:
        if self._deferring or threading.get_native_id() != self._main_thread:
            yield
            return
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self._due:
            self._on_alarm()

    def _on_alarm(self, *_: object) -> None:
        self._due = self._deferring
        if self._seconds is not None and not self._deferring:
            passed = f"the soft time limit of {self._seconds:g} s passed"
            green.interrupt(SoftTimeLimitExceeded(passed))
