"""Saved schedules in Redis. Their keys share one slot, and docs/formats.md says what each holds."""

from collections.abc import Sequence

from aqworker.drivers.broker import PAGE, PAGE_BYTES
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.redis.scripts import Word, load_folder, milliseconds
from aqworker.drivers.timetable import (
    CHANGE_MEMORY,
    ScheduleChange,
    SchedulePosition,
    ScheduleRow,
    Timetable,
    fingerprint,
)

_LUA = load_folder("store/lua/timetable")


class RedisTimetable(Timetable):
    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        prefix = f"{redis.namespace}:schedules:{{all}}:"
        self._due = f"{prefix}due"
        self._keys = [self._due, *(prefix + name for name in ("bodies", "heads", "applied"))]

    async def apply(self, changes: Sequence[ScheduleChange]) -> list[bool]:
        args: list[Word] = [milliseconds(CHANGE_MEMORY)]
        for change in changes:
            args += (*change, fingerprint(change.body))
        answers = await self._redis.run(_LUA["apply"], self._keys, args, replicated=True)
        return list(map(bool, answers))

    async def upcoming(self, until: int | None, limit: int | None) -> dict[str, int]:
        span = ("-inf", "+inf" if until is None else until)
        query = ("ZRANGEBYSCORE", self._due, *span, "WITHSCORES", "LIMIT", 0, limit or -1)
        found = await self._redis.call(*query)
        pairs = zip(found[::2], found[1::2], strict=True)
        return {name.decode(): int(float(due)) for name, due in pairs}

    async def scan(self, cursor: str) -> tuple[list[str], str]:
        after, found = await self._redis.call("ZSCAN", self._due, cursor or 0, "COUNT", PAGE)
        return [name.decode() for name in found[::2]], after.decode() if int(after) else ""

    async def read(self, names: Sequence[str]) -> list[ScheduleRow | None]:
        found = await self._redis.run(_LUA["read"], self._keys, [PAGE_BYTES, *names])
        return [
            ScheduleRow(name, fields[0], SchedulePosition(*map(int, fields[1:])))
            if fields
            else None
            for name, fields in zip(names, found, strict=False)
        ]

    async def advance(self, moves: Sequence[tuple[ScheduleRow, SchedulePosition]]) -> None:
        args: list[Word] = []
        for row, new in moves:
            args += (row.name, fingerprint(row.body), row.position.next, *new)
        await self._redis.run(_LUA["advance"], self._keys, args)
