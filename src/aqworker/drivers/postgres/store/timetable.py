"""Saved schedules in PostgreSQL. 38_schedules.sql has the logic."""

from collections.abc import Sequence

from aqworker.drivers.broker import PAGE, PAGE_BYTES
from aqworker.drivers.postgres.store.calls import Calls
from aqworker.drivers.timetable import (
    CHANGE_MEMORY,
    ScheduleChange,
    SchedulePosition,
    ScheduleRow,
    Timetable,
    fingerprint,
)


class PostgresTimetable(Timetable):
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    async def apply(self, changes: Sequence[ScheduleChange]) -> list[bool]:
        rows = [(each.name.encode(), *each[1:], fingerprint(each.body)) for each in changes]
        answers = await self._calls.call_for("change_schedules", rows, CHANGE_MEMORY)
        return [answer for (answer,) in answers]

    async def upcoming(self, until: int | None, limit: int | None) -> dict[str, int]:
        found = await self._calls.call("upcoming_schedules", until, limit)
        return {name.decode(): due for name, due in found}

    async def scan(self, cursor: str) -> tuple[list[str], str]:
        found = await self._calls.call("schedule_names", cursor.encode(), PAGE)
        names = [name.decode() for (name,) in found]
        return names, names[-1] if len(names) == PAGE else ""

    async def read(self, names: Sequence[str]) -> list[ScheduleRow | None]:
        keys = [name.encode() for name in names]
        found = await self._calls.call("read_schedules", keys, PAGE_BYTES)
        return [
            None if body is None else ScheduleRow(name, body, SchedulePosition(*position))
            for name, (body, *position) in zip(names, found, strict=False)
        ]

    async def advance(self, moves: Sequence[tuple[ScheduleRow, SchedulePosition]]) -> None:
        rows = [
            (row.name.encode(), fingerprint(row.body), row.position.next, *new)
            for row, new in moves
        ]
        await self._calls.call_for("advance_schedules", rows)
