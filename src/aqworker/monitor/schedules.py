"""The schedules, and whether any scheduler sends them."""

import time
from dataclasses import dataclass

from aqworker.app import App
from aqworker.formats.message import Undecodable
from aqworker.formats.search import Search, fold
from aqworker.runtime.best_effort import BestEffort
from aqworker.scheduler.status import ScheduleStatus, declared_statuses, row_of
from aqworker.schedules.roll_call import RollCall, ScheduleSummary, call_roll, lack_warning

MAX_SCANNED = 100_000
"""How many saved schedules' names a listing reads."""


@dataclass(frozen=True, slots=True)
class ListedSchedule:
    row: ScheduleSummary
    can_run: bool
    """Whether this process has its work, which it needs to run the schedule now."""
    warning: str | None = None
    """What keeps this schedule, unlike the others, from being sent or shown."""


@dataclass(frozen=True, slots=True)
class SchedulePage:
    schedules: list[ListedSchedule]
    total: int
    """How many schedules match, on all pages."""
    roll_call: RollCall
    notes: list[str]


async def list_schedules(app: App, search: Search, offset: int, limit: int) -> SchedulePage:
    """List the declared schedules by name, and then the saved ones."""
    roll_call = await call_roll(app._client)
    declared = await _declared(app, roll_call)
    declared = [each for each in declared if search.matches(fold(each.row.name))]
    saved, notes = await _saved_names(app, search)
    page = declared[offset : offset + limit]
    start = max(0, offset - len(declared))
    page += await _saved(app, saved[start : start + limit - len(page)], roll_call)
    return SchedulePage(page, len(declared) + len(saved), roll_call, notes)


async def _declared(app: App, roll_call: RollCall) -> list[ListedSchedule]:
    """Where a scheduler's code differs from the monitor's, the scheduler's is what happens."""
    unsent = [each for name, each in app.schedules.items() if name not in roll_call.declared]
    own = map(row_of, await declared_statuses(unsent, app._client, time.time()))
    rows = {row.name: row for row in own} | roll_call.declared
    return [
        ListedSchedule(
            row, name in app.schedules, lack_warning(name) if roll_call.lacks(name) else None
        )
        for name, row in sorted(rows.items())
    ]


async def _saved_names(app: App, search: Search) -> tuple[list[str], list[str]]:
    """Return the names that match, and a note if there are too many to look at."""
    if not app.backend().store.keeps_records:
        return [], []
    saved = app.schedules._saved
    await BestEffort().ask(saved.catch_up)  # the outbox may be down while the store is up
    found: set[str] = set()
    cursor, scanned = "", 0
    while scanned < MAX_SCANNED:
        names, cursor = await saved.timetable.scan(cursor)
        found.update(name for name in names if search.matches(fold(name)))
        scanned += len(names)
        if not cursor:
            return sorted(found), []
    note = f"Only {scanned:,} saved schedules were looked at. `aqworker schedules` lists them all."
    return sorted(found), [note]


async def _saved(app: App, names: list[str], roll_call: RollCall) -> list[ListedSchedule]:
    saved, listed = app.schedules._saved, []
    async for rows in saved.timetable.pages(names):
        for row in rows:
            try:
                schedule = saved.codec.decode(row)
            except Undecodable as error:
                listed.append(ListedSchedule(ScheduleSummary(row.name, "saved"), False, str(error)))
                continue
            is_shadowed = row.name in app.schedules or row.name in roll_call.declared
            warning = "A declared schedule has this name, so this one is not sent."
            shown = row_of(ScheduleStatus(schedule, schedule.last, schedule.next))
            listed.append(ListedSchedule(shown, not is_shadowed, warning if is_shadowed else None))
    return listed
