"""What a journal's entries say about each of a job's steps. No I/O."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, assert_never

from aqworker.formats.journal import JournalEntry, Kind
from aqworker.formats.message import Undecodable


class Placed(NamedTuple):
    position: int
    entry: JournalEntry


@dataclass(slots=True)
class StepHistory:
    """What is known of one `step`, `run`, `sleep` or `wait_for`."""

    start: JournalEntry | None = None
    """A step that runs a function has none."""
    end: Placed | None = None
    """The first outcome that counts. A run's work can have several, if it is resumed."""
    later_ends: tuple[Placed, ...] = ()
    blamed_by: str | None = None
    """For a run, the job whose resumption is to resume the work too."""
    began: int | None = None
    """Where the journal ended when the call was made. None if a replay may well skip it."""
    cancelled: Placed | None = None
    limited: Placed | None = None
    was_voided: bool = False

    @property
    def is_run(self) -> bool:
        return self.start is not None and self.start.kind is Kind.SENT


class History:
    def __init__(self) -> None:
        self.length = 0
        self.size = 0
        """The bytes that the entries take."""
        self.steps: defaultdict[str, StepHistory] = defaultdict(StepHistory)
        self.signals: dict[int, JournalEntry] = {}
        self.refused: set[int] = set()
        """The positions of the signals that have failed the job, by not fitting their wait."""
        self.copied: set[tuple[str, int, float]] = set()
        """The chain, position and time of each signal that came from one of the job's chains."""
        self.checkpoints: list[Placed] = []
        self.cut_short: dict[str, JournalEntry] = {}
        """The latest try of each function that was at work in the background at a suspension."""
        self._untaken: defaultdict[str, dict[int, None]] = defaultdict(dict)

    def add(self, entry: JournalEntry, size: int) -> None:
        """Raises Undecodable, and adds nothing, if the entry contradicts those before it."""
        if entry.kind is Kind.RECEIVED and entry.position not in self.signals:
            raise Undecodable(f"the wait {entry.name!r} has taken a signal that is not there")
        placed = Placed(self.length, entry)
        self.length, self.size = self.length + 1, self.size + size
        match entry.kind:
            case Kind.SENT | Kind.SLEEPING | Kind.LISTENING:
                step = self.steps[entry.name]
                step.start, step.began = entry, placed.position
            case Kind.RETURNED | Kind.RAISED:
                step = self.steps[entry.name]
                step.end, step.began = placed, None if entry.inside else entry.position
            case Kind.ELAPSED:
                self.steps[entry.name].end = placed
            case Kind.SUCCEEDED | Kind.FAILED | Kind.REVOKED:
                self._add_outcome(self.steps[entry.name], placed)
            case Kind.SIGNAL:
                self.signals[placed.position] = entry
                self._untaken[entry.name][placed.position] = None
                if entry.job:
                    self.copied.add((entry.job, entry.position, entry.at))
            case Kind.NUDGED | Kind.CLAIMED:
                pass
            case Kind.RECEIVED:
                self.steps[entry.name].end = placed
                self._untaken[self.signals[entry.position].name].pop(entry.position, None)
            case Kind.REFUSED:
                self.refused.add(entry.position)
            case Kind.VOIDED:
                self._void(self.steps[entry.name])
            case Kind.CANCELLED:
                self.steps[entry.name].cancelled = placed
            case Kind.LIMITED:
                self.steps[entry.name].limited = placed
            case Kind.RESTORED:
                step = self.steps[entry.name]
                step.cancelled = step.limited = None
            case Kind.WAIVED:
                self.steps[entry.name].began = None
            case Kind.BLAMED:
                self.steps[entry.name].blamed_by = entry.job or None
            case Kind.RESUMED:
                self._resume(self.steps[entry.name], entry.position)
            case Kind.EMITTED:
                self.checkpoints.append(placed)
            case Kind.CUT_SHORT:
                self.cut_short[entry.name] = entry
            case _:
                assert_never(entry.kind)

    def calls(self) -> list[tuple[int, str]]:
        """Return the calls that a replay is to make, in order, each with its `began`."""
        return sorted((s.began, name) for name, s in self.steps.items() if s.began is not None)

    def untaken(self, signal: str) -> Iterator[Placed]:
        """Yield the signals of one name that no wait has taken, oldest first."""
        for position in self._untaken.get(signal, ()):
            yield Placed(position, self.signals[position])

    def _add_outcome(self, run: StepHistory, outcome: Placed) -> None:
        if run.end is None:
            run.end = outcome
        else:
            run.later_ends += (outcome,)

    def _resume(self, run: StepHistory, since: int) -> None:
        outcomes = [each for each in (run.end, *run.later_ends) if each]
        run.end, run.later_ends, run.blamed_by = None, (), None
        for outcome in outcomes:
            if outcome.entry.kind is Kind.SUCCEEDED or outcome.position >= since:
                self._add_outcome(run, outcome)

    def _void(self, step: StepHistory) -> None:
        if step.end and step.end.entry.kind is Kind.RECEIVED:
            name = self.signals[signal := step.end.entry.position].name
            self._untaken[name] = dict.fromkeys(sorted([signal, *self._untaken[name]]))
        step.start = step.end = step.began = None
        step.was_voided = True
