"""Journalling a task's failed and cancelled calls, so that a replay repeats them.

A task that catches a step's error, or cancels a step, and goes on has taken a branch. It must take
the same one on every replay. But what ends an attempt is what a retry, or a resume, is there to get
past, so that is taken back.
"""

import time
from typing import Any

from aqworker.durable.causes import Causes, Setback
from aqworker.durable.halting import Halt
from aqworker.durable.journal import Journal
from aqworker.formats.journal import VERSION, JournalEntry, Kind
from aqworker.formats.step_errors import encode_error, rebuild_error


class Setbacks:
    """An entry is kept back until the next call, since most errors end the attempt before that."""

    def __init__(self, journal: Journal, halt: Halt) -> None:
        self._journal = journal
        self._causes = Causes(halt)
        self._began = time.monotonic()
        self._interruptions: set[Setback] = set()
        """The setbacks that are cancellations or the soft time limit, and no call's outcome."""
        self._kept_back: dict[Setback, JournalEntry] = {}

    def on_call(self, name: str) -> None:
        self._causes.on_call(name)
        self.record()

    def on_new_error(self, name: str, error: Exception, position: int, inside: bool) -> None:
        """Note what a step's function has just raised."""
        setback, stored = self._causes.on_setback(name, error), encode_error(error)
        # A likeness that the task's `except` would miss is worse than running the step again.
        if isinstance(rebuild_error(stored), type(error)):
            self._keep(setback, Kind.RAISED, value=stored, position=position, inside=inside)

    def on_error(self, name: str, error: Exception) -> Exception:
        """Note an error that stands for an outcome in the journal, and return it."""
        self._causes.on_setback(name, error)
        return error

    def on_cancelled(self, name: str, error: BaseException) -> None:
        self._interruptions.add(setback := self._causes.on_setback(name, error))
        if self._journal.history.steps[name].cancelled is None:
            self._keep(setback, Kind.CANCELLED, lasted=time.monotonic() - self._began)

    def on_soft_limit(self, name: str, error: BaseException) -> None:
        """The limit has passed while this call was under way."""
        self._interruptions.add(setback := self._causes.on_setback(name, error))
        if self._journal.history.steps[name].limited is None:
            self._keep(setback, Kind.LIMITED)

    def record(self) -> None:
        """Add the entries that were kept back to the journal."""
        entries, self._kept_back = self._kept_back.values(), {}
        for entry in entries:
            self._journal.add_entry(entry)

    def on_attempt_failed(self, error: BaseException) -> None:
        journal, (causes, clean_up) = self._journal, self._causes.of(error)
        for name in clean_up:
            if journal.history.steps[name].began is not None:
                journal.add(Kind.WAIVED, name)
        for setback in self._causes.setbacks:
            name, step = setback.name, journal.history.steps[setback.name]
            if step.is_run:
                self._blame(setback, is_cause=setback in causes)
            if setback not in causes:
                continue
            if setback in self._kept_back:
                # There is nothing to take back, but operators want to know which step failed.
                if self._kept_back[setback].kind is Kind.RAISED and not step.was_voided:
                    journal.add(Kind.VOIDED, name)
            elif setback in self._interruptions:
                journal.add(Kind.RESTORED, name)
            elif not step.is_run:
                journal.add(Kind.VOIDED, name)

    def clear(self) -> None:
        self._causes.clear()
        self._interruptions.clear()
        self._kept_back.clear()

    def _blame(self, run: Setback, is_cause: bool) -> None:
        """A run's work is sent only once, so its failure stays until a later job resumes it."""
        job, before = self._journal.holder.job, self._journal.history.steps[run.name].blamed_by
        if run in self._interruptions and before not in (None, job):
            return  # this job was cut off before it had resumed the work, and has yet to
        if (blamed := job if is_cause else None) != before:
            self._journal.add(Kind.BLAMED, run.name, job=blamed or "")

    def _keep(self, setback: Setback, kind: Kind, **fields: Any) -> None:
        self._kept_back[setback] = JournalEntry(v=VERSION, kind=kind, name=setback.name, **fields)
