"""Which jobs a monitor is asked for, in terms that both history and events can answer. No I/O."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self, get_args

from aqworker.client.statuses import EPOCH, JobStatus
from aqworker.drivers.history import Position, microseconds
from aqworker.errors import InvalidArgument, read
from aqworker.events import TaskState
from aqworker.events.views import Phase
from aqworker.formats.masking import HIDDEN
from aqworker.formats.search import Search, fold
from aqworker.history.criteria import past_time, state_named
from aqworker.monitor.job_views import JobView

_STATES = (*get_args(Phase), "DELAYED")
_AS_RECORDED = {"RECEIVED": "PENDING", "REJECTED": "FAILURE", "UNKNOWN": "STARTED"}


@dataclass(frozen=True, slots=True)
class JobFilter:
    text: str
    search: Search
    states: frozenset[str] = frozenset()
    """Empty means any."""
    task: str | None = None
    queue: str | None = None
    since: float | None = None
    until: float | None = None

    @classmethod
    def typed(
        cls,
        search: str = "",
        state: str = "",
        task: str = "",
        queue: str = "",
        since: str = "",
        until: str = "",
    ) -> Self:
        """Read what a person typed. A blank asks for nothing."""
        states = frozenset(_state(each.strip()) for each in state.split(",") if each.strip())
        times = _time("since", since), _time("until", until)
        return cls(
            search, Search(search), states, task.strip() or None, queue.strip() or None, *times
        )

    @property
    def recorded_states(self) -> set[str]:
        return {_AS_RECORDED.get(state, state) for state in self.states}

    def has_state_of(self, job: JobView) -> bool:
        is_delayed = "DELAYED" in self.states and job.is_delayed
        return not self.states or job.state in self.states or is_delayed

    def may_want(self, heard: TaskState, hidden: bool) -> bool:
        """Check all that is quick to check. Events can also be searched for results and waits."""
        may_be_delayed = "DELAYED" in self.states and heard.state in ("PENDING", "RETRY")
        return (
            (not self.states or heard.state in self.states or may_be_delayed)
            and (self.task is None or self.task == heard.name)
            and (self.queue is None or self.queue == heard.queue)
            and (not self.search or self.search.matches(_text_of_events(heard, hidden)))
        )


def position_of_events(heard: TaskState) -> Position:
    return Position(microseconds(heard.sent or heard.timestamp), heard.uuid)


def position_of_status(status: JobStatus) -> Position | None:
    """An unfinished job from the first release shows no time."""
    if (moment := status.enqueued_at or status.ended_at) is None:
        return None
    return Position((moment - EPOCH) // timedelta(microseconds=1), status.id)


def _state(word: str) -> str:
    """The words of `app.jobs.list` work too, such as the "failed" that the pages show."""
    if word.upper() in _STATES:
        return word.upper()
    try:
        return state_named(word.lower()).upper()
    except ValueError:
        raise InvalidArgument(f"the state {word[:80]!r} is none of {', '.join(_STATES)}") from None


def _time(name: str, text: str) -> float | None:
    if not (word := text.strip().lower()):
        return None
    return read(name, past_time, 0 if word == "now" else text)


def _text_of_events(heard: TaskState, hidden: bool) -> str:
    fields = heard.uuid, heard.name, heard.state, heard.queue, heard.hostname, heard.exception
    values = () if hidden else (heard.args, heard.kwargs, heard.result)
    waits = (each.name for each in heard.waiting_for)
    return fold("\n".join(filter(None, (*fields, *values, *waits))).replace(HIDDEN, "\n"))
