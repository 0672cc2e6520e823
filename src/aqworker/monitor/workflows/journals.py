"""A durable job's journal, as a list of its steps."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Iterator

from msgspec import Raw
from msgspec.structs import replace

from aqworker.config import names
from aqworker.durable.history import History, StepHistory
from aqworker.formats import previews, step_errors
from aqworker.formats.journal import JournalEntry, Kind, decode_entry
from aqworker.formats.masking import HIDDEN
from aqworker.formats.records import Failure, Record, clip
from aqworker.monitor.workflows.boxes import Box, BoxState, JournalView, Signal
from aqworker.monitor.workflows.reading import Reading

_KEPT = 4
_STEPS_SHOWN, _SIGNALS_SHOWN = 50, 20
_VALUE_KEPT, _VALUE_SHOWN = 512, 200

_STARTS = {Kind.SENT: "run", Kind.SLEEPING: "sleep", Kind.LISTENING: "signal"}
_OUTCOMES = {
    Kind.SUCCEEDED: BoxState.SUCCEEDED,
    Kind.FAILED: BoxState.FAILED,
    Kind.REVOKED: BoxState.REVOKED,
}


class _Copy:
    """As much of a journal as has been read, with only the start of each value."""

    def __init__(self) -> None:
        self.history = History()
        self.starts: dict[str, JournalEntry] = {}
        """Unlike `history`, this remembers the waits that were taken back."""
        self.lock = asyncio.Lock()

    def add(self, body: bytes) -> None:
        entry = decode_entry(body)
        failure = entry.failure
        if entry.kind is Kind.RAISED:
            failure = step_errors.describe_error(entry.value)
        value = Raw(bytes(memoryview(entry.value)[:_VALUE_KEPT]))
        entry = replace(entry, value=value, failure=failure and failure.brief())
        self.history.add(entry, len(body))
        if entry.kind in _STARTS:
            self.starts[entry.name] = entry


class Journals:
    """Journals only grow, so the last few are kept, and a look reads only what is new."""

    def __init__(self) -> None:
        self._copies: OrderedDict[str, _Copy] = OrderedDict()

    async def view(self, reading: Reading, job: Record) -> JournalView | None:
        """Return None if the journal is gone. Raises Undecodable for one from a later release."""
        head = await reading.store.journals.head(job.journal)
        copy = self._copies.pop(job.journal, None) or _Copy()
        if head is None or not head.entries:
            return None if job.state.final else JournalView()
        self._copies[job.journal] = copy
        if len(self._copies) > _KEPT:
            self._copies.popitem(last=False)
        async with copy.lock:
            while copy.history.length < head.entries:
                if not (
                    page := await reading.store.journals.entries(job.journal, copy.history.length)
                ):
                    break
                for body in page:
                    copy.add(body)
                if copy.history.length < head.entries and not reading.has_time:
                    reading.is_partial = True
                    break
        return _View(copy, job).page(reading)


class _View:
    def __init__(self, copy: _Copy, job: Record) -> None:
        self._history, self._starts, self._job = copy.history, copy.starts, job

    def page(self, reading: Reading) -> JournalView:
        steps = [*self._history.steps.items()]
        states = [self._state(name, step) for name, step in steps]
        open_or_failed = (
            at for at, s in enumerate(states) if s in (BoxState.FAILED, BoxState.WAITING)
        )
        wanted = max(open_or_failed, default=max(0, len(steps) - 1))
        window, chosen = reading.window("journal", len(steps), _STEPS_SHOWN, wanted)
        boxes = [replace(self._box(*steps[at], states[at]), position=at) for at in chosen]
        counts, signals = Counter(states), [*self._untaken()]
        return JournalView(
            boxes,
            window,
            {state: counts[state] for state in BoxState if state in counts},
            [Signal(self._name(s.name), s.at, self._value(s)) for s in signals[:_SIGNALS_SHOWN]],
            len(signals),
        )

    def _untaken(self) -> Iterator[JournalEntry]:
        for name in dict.fromkeys(signal.name for signal in self._history.signals.values()):
            yield from (placed.entry for placed in self._history.untaken(name))

    def _state(self, name: str, step: StepHistory) -> BoxState:
        if step.end is not None:
            if (kind := step.end.entry.kind) in _OUTCOMES:
                return _OUTCOMES[kind]
            timed_out = kind is Kind.ELAPSED and self._starts[name].kind is Kind.LISTENING
            return BoxState.FAILED if timed_out or kind is Kind.RAISED else BoxState.SUCCEEDED
        if step.cancelled is not None:
            return BoxState.REVOKED
        if step.start is not None:
            is_left = self._job.state.final and not step.is_run
            return BoxState.UNKNOWN if is_left else BoxState.WAITING
        if not step.was_voided:
            return BoxState.UNKNOWN
        return BoxState.FAILED if self._job.state.final else BoxState.RETRYING

    def _box(self, name: str, step: StepHistory, state: BoxState) -> Box:
        box = Box("step", self._name(name), state)
        start, end = self._starts.get(name), step.end and step.end.entry
        if start is not None:
            box.kind = _STARTS[start.kind]  # type: ignore[assignment]
            box.started_at, box.until = start.at or None, start.until
            if start.signal:
                box.note = f"It takes the signal {self._name(start.signal)!r}."
        if box.kind == "run" or (end and end.kind in _OUTCOMES):
            box.kind, box.workflow = "run", names.digest(self._job.journal, "run", name)
        if end is not None:
            self._add_end(box, end)
        elif step.cancelled is not None:
            box.note = "The task cancelled it, and went on."
        elif state is BoxState.UNKNOWN and start:
            box.note = "It had not ended when the job did."
        elif state is BoxState.FAILED:
            box.error = str(self._job.failure) if self._job.failure else None
        elif state is BoxState.RETRYING:
            box.note = "It did not finish in an earlier attempt, and is to be made again."
        return box

    def _add_end(self, box: Box, end: JournalEntry) -> None:
        box.ended_at = end.at or None
        if end.kind is Kind.RETURNED:
            box.started_at, box.value = end.at - end.lasted if end.at else None, self._value(end)
        elif end.kind is Kind.RECEIVED:
            box.until, box.value = None, self._value(self._history.signals[end.position])
        elif end.kind is Kind.ELAPSED and box.state is BoxState.FAILED:
            box.error = "No signal came in time."
        elif end.failure is not None:
            # The error of a run may quote a secret of the work's own. Its job has the safe form.
            is_safe = not self._job.hidden and box.kind != "run"
            box.error = str(end.failure if is_safe else Failure(end.failure.type, ""))

    def _name(self, name: str) -> str:
        return HIDDEN if self._job.hidden else name

    def _value(self, entry: JournalEntry) -> str | None:
        if self._job.hidden or bytes(entry.value) in (b"", b"null"):
            return None
        shown = previews.value(entry.value)
        return clip(shown if isinstance(shown, str) else repr(shown), _VALUE_SHOWN)
