"""One schedule: its work, and when its ticks fall. Times are Unix seconds."""

import itertools
import math
import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, tzinfo
from typing import Any, TypeVar

from aqworker.calls import Work
from aqworker.client import Client
from aqworker.client.plans import Plan
from aqworker.config import names, units, zones
from aqworker.config.cron import read_cron
from aqworker.errors import ImproperlyConfigured, InvalidArgument, read
from aqworker.formats import outline
from aqworker.workflows.planner import Planner

T = TypeVar("T")

_SHORTEST_INTERVAL = 0.1
_OF_THE_CALENDAR = re.compile(r"(?i)[*@]|ly\b|month|year|[a-z]{3}day")


class Schedule:
    """Work that is sent again and again. Declare one with `app.schedule`."""

    def __init__(
        self,
        name: str,
        work: Work[Any],
        cron: str | None,
        tz: str | tzinfo | None,
        every: units.Duration | None,
        grace: units.Duration,
    ) -> None:
        self.name = read("a schedule's name", names.name, name, ImproperlyConfigured)
        """The schedule's name, under which its last run is remembered."""
        label = f"the schedule {self.name!r}"

        def checked(argument: str, reader: Callable[[object], T], value: object) -> T:
            return read(f"{label}: {argument}", reader, value, ImproperlyConfigured)

        if (cron is None) == (every is None):
            raise ImproperlyConfigured(f"{label} needs either cron or every, and not both")
        if every is not None and tz is not None:
            raise ImproperlyConfigured(
                f"{label}: every is the same in all zones, and takes no tz. "
                "For a time of day, write cron='0 3 * * *' in its place"
            )
        self._cron = None if cron is None else checked("cron", read_cron, cron)
        own_zone = self._cron.zone if self._cron else None
        self.zone = (own_zone or UTC) if tz is None else checked("tz", zones.zone, tz)
        """The time zone in which `cron` is read."""
        if own_zone not in (None, self.zone):
            raise ImproperlyConfigured(f"{label} has one zone in cron and another in tz. Give one")
        self.cron = self._cron.text if self._cron else None
        """The cron expression, or None if the schedule has an interval."""
        self.every = 0 if every is None else checked("every", _interval, every)
        """The seconds between ticks, or 0 if the schedule has a cron expression."""
        self.grace = checked("grace", units.seconds, grace)
        """How many seconds late a missed tick may still be sent."""
        self.work = read(label, _work, work, ImproperlyConfigured)
        """The call or workflow that each tick sends."""

    @property
    def is_sent_through_store(self) -> bool:
        """Whether a tick may have to claim a `unique` key, or take its place in an order."""
        return any(call._options.unique or call._options.ordered_by for call in self.work._calls())

    def plan(self, client: Client, tick: float) -> Plan:
        """Lay out a tick's messages. Every scheduler gives them the same ids."""
        planner = Planner(client, outline.seed_of(self.name, tick))
        return planner.finish(self.work._plan(planner, [], []), self.work._least_wait())

    def ticks_after(self, moment: float) -> Iterator[float]:
        """Return the Unix times of the ticks after a moment, in order.

        Intervals count from 1970, so that every scheduler finds the same ticks.
        """
        if self._cron is not None:
            return self._cron.times_after(moment, self.zone)
        step = round(self.every * 1000)
        last = math.floor(moment * 1000 + 0.001) // step * step
        return (tick / 1000 for tick in itertools.count(last + step, step))

    def next_tick(self, moment: float) -> float:
        """Return the first tick after a moment, or if there is none, a time that never comes."""
        return next(self.ticks_after(moment), moment + units.LONGEST)

    def __str__(self) -> str:
        return f"{self.cron} ({self.zone})" if self.cron else f"every {self.every:.13g} s"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {self.work}, {self}>"


class SavedSchedule(Schedule):
    """A schedule that is kept in the store, from `app.schedules.list`."""

    last: datetime | None = None
    """The time of the last tick that was sent, or None if there has been none."""

    @property
    def next(self) -> datetime:
        """The time of the next tick, in the schedule's time zone."""
        return datetime.fromtimestamp(self.next_tick(time.time()), self.zone)


def _work(value: object) -> Work[Any]:
    if not isinstance(value, Work):
        raise ValueError(f"takes a call such as task.call(...), not {type(value).__name__}")
    for options in (call._options for call in value._calls()):
        if options.id or options.eta or isinstance(options.expires, datetime):
            raise ValueError(
                "cannot have a fixed id, eta or time of expiry, since it runs many times"
            )
        if options.debounce:
            raise ValueError(
                "cannot have debounce, since each tick is a job of its own. To skip a tick while "
                "the last one's job is unfinished, use the option 'unique'"
            )
    if any(value._transactions()):
        raise ValueError("cannot have a transaction, since the scheduler sends it")
    try:
        value._least_wait()
    except InvalidArgument as error:
        raise ValueError(f"cannot be sent: {error}") from None
    return value


def _interval(value: object) -> float:
    if isinstance(value, str):
        value = re.sub(r"(?i)^\s*@?every\s+", "", value)
        if _OF_THE_CALENDAR.search(value):
            raise ValueError(
                f"must be a duration such as '5min', not {value!r}. To follow the calendar, write "
                "cron='0 3 * * MON' or cron='@monthly' in its place"
            )
        if value.lower() in ("second", "minute", "hour", "day", "week"):
            value = f"1 {value}"
    if (seconds := units.seconds(value)) < _SHORTEST_INTERVAL:
        raise ValueError(f"must be at least {_SHORTEST_INTERVAL} s, not {value!r}")
    return seconds
