"""The options of one call."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime, timedelta
from typing import Annotated, Any, Self, TypedDict, get_args
from uuid import UUID

from aqworker.client.transactions import adapt
from aqworker.config import names, routes, units
from aqworker.drivers.transaction import Transaction
from aqworker.errors import InvalidArgument, read
from aqworker.flow_control.debounce import Debounce
from aqworker.formats.message import Keys, Stamp

# What other task queues call these options.
_OTHER_NAMES = {"task_id": "id", "job_id": "id", "delay": "countdown", "queue_name": "queue"}
_KEY_OPTIONS = ("ordered_by", "fair_by", "debounce", "limit_key")
_NOT_WITH_DEBOUNCE = {
    "countdown": "each says when the job starts",
    "eta": "each says when the job starts",
    "id": "all the calls of a burst are one job, with one id",
    "unique": "one keeps the last call's arguments, and the other the first one's",
    "ordered_by": "a call that is merged into an earlier job would overtake those in between",
}


class CallOptions(TypedDict, total=False):
    """The keywords of `options()`. They apply to one call, and None unsets an earlier one."""

    countdown: units.Duration | None
    """Wait this long before running. A negative duration means at once."""
    eta: datetime | str | None
    """Run at this time, or at once if it has passed: a datetime or ISO 8601 text, with a zone."""
    expires: units.Duration | datetime | None
    """Do not start or retry after this time, or this long after the enqueue.

    It must be later than the start that `countdown` or `eta` sets.
    """
    queue: str | None
    """Use this queue instead of the task's own."""
    id: str | UUID | int | None
    """Give the job this id, as text. An id can be used again once its job has ended."""
    stamps: Mapping[str, Stamp | Sequence[Stamp]] | None
    """Labels that travel with the job: text, numbers, booleans, or lists of them."""
    priority: int | None
    """A job with a higher priority runs first. The queue must declare its priorities."""
    unique: str | UUID | int | None
    """While a job of this task with this key is waiting or running, return that job instead."""
    unique_for: units.Duration | None
    """Keep the `unique` key taken for this long after its job has ended, however it ended."""
    limit_key: str | UUID | int | None
    """Apply the task's `Limit` separately to the calls with this key, such as one customer's."""
    ordered_by: str | UUID | int | None
    """Run the queue's jobs with this key one at a time, in the order in which they are enqueued."""
    fair_by: str | UUID | int | None
    """Let the calls with this key, such as one tenant's, take turns with those of other keys."""
    debounce: Debounce | None
    """Make one job of a burst of calls, with the arguments of the last."""
    transaction: object | None
    """Run the job if and only if this PostgreSQL transaction commits.

    Give a session or a connection of SQLAlchemy, asyncpg, psycopg or Django.
    """


def _countdown(value: object) -> float:
    if units.is_moment(value):
        raise ValueError(f"must be a duration, not {value!r}. To run at a time, use 'eta'")
    return units.delay(value)


def _eta(value: object) -> datetime:
    if isinstance(value, int | float | timedelta):
        raise ValueError(
            f"must be a datetime, not {value!r}. To wait for a duration, use 'countdown'. "
            "For a Unix timestamp, write datetime.fromtimestamp(timestamp, UTC)"
        )
    return units.moment(value)


def _expiry(value: object) -> datetime | float:
    return units.moment(value) if units.is_moment(value) else units.delay(value)


def _stamp(value: object) -> Stamp:
    if isinstance(value, str):
        return value.encode().decode()
    if isinstance(value, bool):
        return value
    if isinstance(value, float) and abs(value) < 2**63:
        return float(value)
    if names.is_integer(value) and abs(int(value)) < 2**63:
        return int(value)
    raise ValueError(f"can hold only text, numbers, booleans and lists of them, not {value!r:.80}")


def _stamps(value: object) -> dict[str, Stamp | list[Stamp]]:
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a dict, not {type(value).__name__}")
    return {
        names.name(key): list(map(_stamp, item)) if isinstance(item, list | tuple) else _stamp(item)
        for key, item in value.items()
    }


def _name(value: object) -> str:
    return names.name(names.as_text(value))


def _debounce(value: object) -> Debounce:
    if not isinstance(value, Debounce):
        raise ValueError(f"must be a Debounce(key, wait=...), not {value!r:.80}")
    return value


def _id(value: object) -> str:
    if (id := _name(value)).startswith("\0"):
        raise ValueError("must not begin with a zero byte, which marks the store's own entries")
    return id


def read_transaction(value: object) -> Transaction | None:
    return None if value is None else read("the option 'transaction'", adapt, value)


def readers_of(options: type) -> dict[str, Callable[[object], object]]:
    """Return the function that checks each field of a dataclass, from `Annotated[type, reader]`."""
    return {each.name: get_args(each.type)[1] for each in fields(options) if each.init}


@dataclass(frozen=True, slots=True)
class CheckedOptions:
    """`CallOptions` that have been read, and that do not contradict each other."""

    countdown: Annotated[float | None, _countdown] = None
    eta: Annotated[datetime | None, _eta] = None
    expires: Annotated[datetime | float | None, _expiry] = None
    queue: Annotated[str | None, names.name] = None
    id: Annotated[str | None, _id] = None
    stamps: Annotated[dict[str, Stamp | list[Stamp]] | None, _stamps] = None
    priority: Annotated[int | None, routes.priority] = None
    unique: Annotated[str | None, _name] = None
    unique_for: Annotated[float | None, units.positive_seconds] = None
    limit_key: Annotated[str | None, names.key] = None
    ordered_by: Annotated[str | None, names.key] = None
    fair_by: Annotated[str | None, names.key] = None
    debounce: Annotated[Debounce | None, _debounce] = None
    transaction: Annotated[Transaction | None, adapt] = None

    def merged(self, given: Mapping[str, object]) -> Self:
        """Return these options with `given` added. Raises InvalidArgument for a bad one."""
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if name not in _READERS:
                hint = names.suggestion(_OTHER_NAMES.get(name, name), _READERS)
                raise InvalidArgument(f"{name!r} is not an option.{hint}")
            label = f"the option {name!r}"
            changes[name] = None if value is None else read(label, _READERS[name], value)
        merged = replace(self, **changes)
        if merged.countdown is not None and merged.eta is not None:
            raise InvalidArgument("give either the option 'countdown' or 'eta', not both")
        if merged.debounce is not None:
            merged._check_debounce()
        if merged.expires is not None:
            merged.start_after(0, "the job")
        return merged

    @property
    def key_option(self) -> str | None:
        """The name of an option that makes the job wait in the store, if it has one."""
        if self.ordered_by or self.fair_by or self.debounce or self.limit_key:
            return next(name for name in _KEY_OPTIONS if getattr(self, name))
        return None

    @property
    def keys(self) -> Keys:
        if debounce := self.debounce:
            return Keys(None, self.fair_by, debounce.key, debounce.max_wait)
        return Keys(self.ordered_by, self.fair_by)

    @property
    def delay(self) -> float:
        """The seconds for which the job waits, unless it has an `eta`."""
        return self.debounce.wait if self.debounce else self.countdown or 0

    def start_after(self, before: float, job: str) -> float:
        """Return the seconds until a job can start, if the steps before it wait for `before`.

        Raises InvalidArgument if the job would expire while it waits. One that has nothing to wait
        for is accepted even past its expiry, and ends as expired: whether a deadline passes just
        before the enqueue or just after is chance, and must not decide whether the sender fails.
        """
        now, left = time.time(), self.expires
        if isinstance(left, datetime):
            left = max(left.timestamp() - now, 0)
        wait = before + self.delay
        if self.eta is not None:
            wait = max(before, self.eta.timestamp() - now)
        if left is not None and wait > 0 and left <= wait:
            delayed_by = "'debounce'" if self.debounce else "'countdown' or 'eta'"
            raise InvalidArgument(
                f"{job} could never run: it waits {wait:g} s to start, and expires in {left:g} s. "
                "The option 'expires' counts from the enqueue, so make it longer than the wait "
                f"that {delayed_by} sets"
            )
        return wait

    def _check_debounce(self) -> None:
        for name, why in _NOT_WITH_DEBOUNCE.items():
            if getattr(self, name) is not None:
                raise InvalidArgument(f"give either the option 'debounce' or {name!r}, since {why}")


_READERS = readers_of(CheckedOptions)
NO_OPTIONS = CheckedOptions()
