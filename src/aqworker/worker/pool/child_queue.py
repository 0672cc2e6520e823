"""The runs that one pool process has been sent, in the order in which it runs them."""

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from msgspec import Raw

from aqworker.context import CurrentJob, running_job
from aqworker.formats.message import encode
from aqworker.formats.records import Failure
from aqworker.worker.pool import protocol, run_notes
from aqworker.worker.pool.child_handle import Child, ChildDied, Listener
from aqworker.worker.run import attempts
from aqworker.worker.run.executors import Begin
from aqworker.worker.run.outcomes import Crashed, Outcome
from aqworker.worker.run.runs import Run
from aqworker.worker.run.slots import Slots

PATIENCE = 0.025
"""The runs behind a task are recalled once it has run for between one and two times this long."""

START_WITHIN = 0.2
"""A worker that is blocked or frozen cannot recall a revoked job, so the child leaves stale ones.

With `FRESH`, this is still less than the time that a caller waits for a silent worker.
"""


class Owner(Protocol):
    """What a queue needs of its pool."""

    slots: Slots

    def on_measured(self, run: Run, seconds: float) -> None: ...
    def on_idle(self, queue: "ChildQueue") -> None: ...
    def report_for_child(self, error: BaseException) -> None: ...


class ChildQueue(Listener):
    """The first run has the slot. Those behind it were sent ahead, and inherit the slot in turn.

    The child starts those by itself, and says nothing until they end. So such a run begins here
    when it is seen to have started: by its reply, by a note, or because its ticket is gone.
    """

    def __init__(self, child: Child, pool: Owner) -> None:
        self.child = child
        self.runs: deque[Run] = deque()
        self.sent = 0
        """How many runs it has been sent, apart from those that were recalled."""
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[Outcome] | None = None
        """Set while the first run is one that found the process idle."""
        self._context = contextvars.Context()
        self._worker = ""
        self._serial = 0
        """The first run's. The others count on from it."""
        self._sent_at: deque[float] = deque()
        self._busy_since = 0.0
        self._recalled_from = -1
        """Until the child has replied to this serial, it might spend a ticket on a recalled run."""
        self._is_stopping = False
        self._timer: asyncio.TimerHandle | None = None
        child.listener = self

    @property
    def takes_more(self) -> bool:
        """Whether runs may be sent ahead."""
        is_moving = bool(self.runs) and time.monotonic() - self._busy_since < PATIENCE
        return is_moving and self.child.usable and self._serial > self._recalled_from

    def start(self, run: Run, begin: Begin) -> asyncio.Future[Outcome]:
        """Begin a run in the idle process. The run has been ended when the future is done."""
        run.pid, run.child = self.child.pid, self
        soft_limit, self._worker = begin(run), run.worker
        self._context, self._ended = contextvars.copy_context(), self._loop.create_future()
        self._busy_since = time.monotonic()
        self.child.tell(self._add(run, self._busy_since, soft_limit, None))
        return self._ended

    def send_ahead(self, runs: Sequence[Run]) -> None:
        now, requests = time.monotonic(), []
        for run in runs:
            soft_limit = run.message.soft_time_limit or run.task.spec.soft_time_limit
            requests.append(self._add(run, now, soft_limit, now + START_WITHIN))
        self.child.tickets.issue(len(runs))
        self.child.tell(*requests)
        if self._timer is None:
            self._watch()

    def recall(self) -> None:
        """Take back the runs that the child has not started, and end those that it has finished."""
        if not self._has_unbegun:
            return
        unstarted = [self.runs.pop() for _ in range(self.child.tickets.withdraw())]
        if unstarted:
            self.sent -= len(unstarted)
            self._recalled_from = self._serial + len(self.runs)
            for _ in unstarted:
                self._sent_at.pop()
            if not self.runs:
                self._pool.on_idle(self)
            self._pool.slots.take_back(unstarted[::-1])
        # The child replies before it takes a ticket, so only the last run can still be running.
        self.child.read_now()
        if self.runs:
            self._first()

    def stop(self) -> None:
        """Signal the process, and end its run once it has gone. Nothing may be left to recall."""
        run, self._is_stopping = self.runs[0], True
        self._report(run.explain(asyncio.CancelledError()))
        # Whatever it makes of the signal, this child takes no other task.
        self.child.kill(run.stop_signal)
        self.child.dismiss()

    def on_reply(self, body: bytes) -> None:
        if self._is_stopping:
            return
        run = self.runs[0]
        try:
            reply = protocol.decode_reply(body)
        except Exception as error:  # as from a result that is nested too deeply
            outcome = attempts.of_error(run.task.declared, error)
            reply = protocol.Reply(outcome, self._busy_since, time.monotonic())
        run.took, self._busy_since = reply.ended - reply.began, reply.began
        self._first()
        self._busy_since = reply.ended
        self._pool.on_measured(run, run.took)
        self._end_first(reply.outcome)

    def on_note(self, note: protocol.JobNote) -> None:
        if not self.runs or note.serial != self._serial:  # from a thread that a task left behind
            return
        if isinstance(note, protocol.ProgressNote):
            self._first().set_progress(note.progress)
        elif isinstance(note, protocol.RunNote):
            run_notes.receive(self._first(), note)

    def on_death(self, death: ChildDied) -> None:
        self.recall()
        while self.runs:  # only one, unless a task has garbled the replies
            self._first()
            if not self._is_stopping:
                self._report(death)
            self._end_first(Crashed(Failure("WorkerLost", f"its pool process {death}")))

    def find_job(self, id: str) -> CurrentJob | None:
        is_running = self.runs and self.runs[0].message.id == id
        return self._job_context()[running_job] if is_running else None

    @property
    def _has_unbegun(self) -> bool:
        return bool(self.runs) and self.runs[-1].began is None

    def _add(self, run: Run, now: float, soft_limit: float | None, start_by: float | None) -> bytes:
        request = protocol.Start(
            Raw(run.body),
            run.queue,
            soft_limit,
            run.crashes,
            run.item_bodies,
            self._serial + len(self.runs),
            worker=self._worker,
            start_by=start_by,
        )
        self.runs.append(run)
        self._sent_at.append(now)
        self.sent += 1
        return encode(request)

    def _watch(self) -> None:
        self._timer = self._loop.call_later(PATIENCE, self._recall_if_stuck_at, self._serial)

    def _recall_if_stuck_at(self, serial: int) -> None:
        self._timer = None
        if serial == self._serial:
            self.recall()
        elif self._has_unbegun:
            self._watch()

    def _first(self) -> Run:
        """Return the first run, which the child is known to have started."""
        if (run := self.runs[0]).began is None:
            run.pid, run.child = self.child.pid, self
            self._pool.slots.adopt(run, max(self._sent_at[0], self._busy_since))
        return run

    def _job_context(self) -> contextvars.Context:
        """Return a context whose current job is the first run's, for logging and middleware."""
        context = self._context.copy()
        if self._ended is None:
            run = self.runs[0]
            job = CurrentJob(run.message, run.queue, run.set_progress, run.task.declared, run)
            context.run(running_job.set, job)
        return context

    def _report(self, error: BaseException) -> None:
        self._job_context().run(self._pool.report_for_child, error)

    def _end_first(self, outcome: Outcome) -> None:
        context, run = self._job_context(), self.runs.popleft()
        run.child = None
        self._sent_at.popleft()
        self._serial += 1
        if self._ended is not None and not self._ended.done():
            self._ended.set_result(outcome)
        self._ended = None
        if self.runs:
            self._pool.slots.pass_on(run, self.runs[0])
        else:
            self._pool.on_idle(self)
        context.run(run.runner.end, run, outcome)
