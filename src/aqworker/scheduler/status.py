"""A schedule's last and next run."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

import msgspec

from aqworker.client import Client
from aqworker.scheduler.ticks import ticks_of
from aqworker.schedules import SavedSchedule, Schedule
from aqworker.schedules.roll_call import ScheduleSummary


class ScheduleStatus(NamedTuple):
    """A schedule with the times of its last and next run, from `Scheduler.status`."""

    schedule: Schedule
    """The schedule as it was declared or saved."""
    last: datetime | None
    """The time of the last tick that was sent, or None if none is on record."""
    next: datetime | None
    """The time of the next tick, in the schedule's time zone."""

    def as_row(self) -> dict[str, str | None]:
        """Return the status as text, as `aqworker schedules` shows it."""
        return {
            "name": self.schedule.name,
            "kind": "saved" if isinstance(self.schedule, SavedSchedule) else "declared",
            "runs": str(self.schedule.work),
            "when": str(self.schedule),
            "last": self.last.isoformat(timespec="seconds") if self.last else None,
            "next": self.next.isoformat(timespec="seconds") if self.next else None,
        }


def row_of(status: ScheduleStatus) -> ScheduleSummary:
    return msgspec.convert(status.as_row() | {"zone": str(status.schedule.zone)}, ScheduleSummary)


async def declared_statuses(
    schedules: Iterable[Schedule], client: Client, now: float
) -> list[ScheduleStatus]:
    return [await _status_of(schedule, client, now) for schedule in list(schedules)]


async def _status_of(schedule: Schedule, client: Client, now: float) -> ScheduleStatus:
    serial = await ticks_of(schedule, client).serial()
    last = serial // 2 / 1000 if serial and serial % 2 else None
    times = (last, next(schedule.ticks_after(now), None))
    local = [
        None if each is None else datetime.fromtimestamp(each, schedule.zone) for each in times
    ]
    return ScheduleStatus(schedule, *local)
