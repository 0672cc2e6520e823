"""Which jobs a listing asks for, read from what people type. No I/O."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

from aqworker.config import names, text, units
from aqworker.drivers.history import Query, microseconds
from aqworker.errors import read
from aqworker.formats.message import Message
from aqworker.formats.records import JobState, Record
from aqworker.formats.search import Search, text_of_message, text_of_record

DELAYED = "delayed"
QUEUED_STATES = frozenset({JobState.PENDING, JobState.RETRY})
_EVERY_STATE = frozenset(JobState) - {JobState.UNKNOWN}

_WORDS: dict[str, JobState] = {
    word: state
    for state, words in {
        JobState.PENDING: "pending queued enqueued",
        JobState.STARTED: "started running active",
        JobState.RETRY: "retry retries retrying retried",
        JobState.WAITING: "waiting suspended sleeping",
        JobState.SUCCESS: "success successes successful succeeded completed done",
        JobState.FAILURE: "failure failures failed fail error",
        JobState.REVOKED: "revoked cancelled canceled",
    }.items()
    for word in words.split()
}


@dataclass(frozen=True, slots=True)
class Criteria:
    task: str | None = None
    queue: str | None = None
    states: frozenset[JobState] = _EVERY_STATE
    delayed: bool = False
    """Whether jobs that are not due yet are wanted, besides those in `states`."""
    search: Search = field(default_factory=lambda: Search(None))
    since: float | None = None
    hides: Callable[[Message | Record], bool] = lambda job: False
    """Tells whether a job's arguments are hidden, although it is not marked so."""

    @classmethod
    def checked(
        cls,
        task: object,
        state: object,
        queue: object,
        search: str | None,
        since: object,
        hides: Callable[[Message | Record], bool],
    ) -> Self:
        wanted = read("state", _states, state)
        return cls(
            task=None if is_blank(task) else read("task", _name, task),
            queue=None if is_blank(queue) else read("queue", _name, queue),
            states=frozenset(map(JobState, wanted - {DELAYED})) if wanted else _EVERY_STATE,
            delayed=DELAYED in wanted,
            search=Search(search),
            since=None if is_blank(since) else read("since", past_time, since),
            hides=hides,
        )

    def wants(self, *states: JobState) -> bool:
        return not self.states.isdisjoint(states)

    def query(self) -> Query:
        """Return as much of this as a store can check."""
        states = self.states | QUEUED_STATES if self.delayed else self.states
        narrowed = () if states == _EVERY_STATE else states
        return Query(narrowed, self.task, self.queue, self.since, self.search.words)

    def has_state_of(self, record: Record) -> bool:
        is_delayed = record.state in QUEUED_STATES and (record.due or 0) > time.time()
        return record.state in self.states or (self.delayed and is_delayed)

    def admits(self, record: Record) -> bool:
        """Check everything but the search, which may need arguments that the record lacks."""
        return (
            self.has_state_of(record)
            and record.same_as is None  # it only leads to another job
            and self.task in (None, record.task)
            and self.queue in (None, record.sent_to)
            and not self._is_too_old(record.sent or record.at)
        )

    def finds(self, record: Record) -> bool:
        hidden = self.hides(record)
        return not self.search or self.search.matches(text_of_record(record, hidden))

    def may_want(self, message: Message) -> bool:
        """Check all that a message can tell, which is everything but its queue and state."""
        if self.task not in (None, message.task) or self._is_too_old(message.sent):
            return False
        if not self.search:
            return True
        return self.search.matches(text_of_message(message, hidden=self.hides(message)))

    def _is_too_old(self, sent: float | None) -> bool:
        """Compare in microseconds, so that a job's own `enqueued_at` as `since` includes it."""
        return bool(sent and self.since and microseconds(sent) < round(self.since * 1e6))


def is_blank(value: object) -> bool:
    """A form's empty field, like an unset variable in a shell, asks for nothing."""
    return value is None or (isinstance(value, str) and not value.strip())


def past_time(value: object) -> float:
    """Read a date, or a duration that counts back from now, as Unix seconds."""
    if isinstance(value, str):
        value = value.strip().lower().removesuffix(" ago")
        if units.is_moment(value) and len(value) == len("2030-01-31"):
            value += "T00:00Z"
    if units.is_moment(value):
        return units.moment(value).timestamp()
    return time.time() - abs(units.delay(value.lstrip("-") if isinstance(value, str) else value))


def _name(value: object) -> str:
    name = getattr(value, "name", value)  # a task stands for its name
    return names.name(name.strip() if isinstance(name, str) else name)


def _states(value: object) -> set[str]:
    if is_blank(value):
        return set()
    given = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = [word for each in given for word in " ".join(text.split(str(each).lower())).split()]
    return set(map(state_named, words))


def state_named(word: str) -> str:
    """Return the state, or DELAYED, that a lower-case word stands for. Raises ValueError."""
    if word in (DELAYED, "scheduled"):
        return DELAYED
    if word not in _WORDS:
        known = ", ".join(state.lower() for state in JobState if state in _EVERY_STATE)
        hint = names.suggestion(word, [*_WORDS, DELAYED])
        raise ValueError(f"must be {known} or {DELAYED}, not {word[:80]!r}.{hint}")
    return _WORDS[word]
