"""The saved schedules, as the API, the scheduler and the test harness reach them.

A transaction does not touch a schedule's row. That would hold up the scheduler until the commit,
and under REPEATABLE READ the scheduler could abort the transaction. It adds a change to the outbox
instead, and whoever next uses the saved schedules applies that change first.
"""

import logging
from collections.abc import Iterable

from aqworker.client import Client
from aqworker.drivers.broker import PAGE, PAGE_BYTES
from aqworker.drivers.timetable import Timetable
from aqworker.errors import ImproperlyConfigured
from aqworker.formats.message import Undecodable
from aqworker.schedules.codec import ScheduleCodec
from aqworker.schedules.schedule import SavedSchedule

logger = logging.getLogger("aqworker")


class SavedSchedules:
    def __init__(self, client: Client, codec: ScheduleCodec) -> None:
        self.codec = codec
        self._client = client

    @property
    def timetable(self) -> Timetable:
        return self._client.session().backend.store.timetable

    async def catch_up(self) -> None:
        """Apply the changes that transactions have committed."""
        while await self.apply_page():
            pass

    async def apply_page(self) -> bool:
        """Apply the oldest of those changes, and say whether there may be more."""
        outbox = self._client.session().backend.outbox
        if outbox is None or not (changes := await outbox.changes()):
            return False
        await self.timetable.apply(changes)
        await outbox.remove_changes(changes)
        return len(changes) == PAGE or sum(len(each.body) for each in changes) >= PAGE_BYTES

    async def refuse_namesakes(self, declared: Iterable[str]) -> None:
        """Raise if a declared schedule's name is saved too."""
        async for rows in self.timetable.pages(list(declared)):
            if rows:
                raise ImproperlyConfigured(
                    f"the schedule {(name := rows[0].name)!r} is declared with app.schedule, and "
                    "one of that name has been saved with app.schedules.save. Rename one, or "
                    f"delete the saved one with app.schedules.delete({name!r}) or "
                    "`aqworker schedules --delete NAME`"
                )

    async def get(self, name: str) -> SavedSchedule | None:
        """Raises ImproperlyConfigured if this process cannot read the schedule."""
        (row,) = await self.timetable.read([name])
        try:
            return None if row is None else self.codec.decode(row)
        except Undecodable as error:
            raise ImproperlyConfigured(str(error)) from None

    async def list(self, limit: int | None = None) -> list[SavedSchedule]:
        """Return the schedules by name. With a limit, they are those that are due soonest."""
        found = []
        async for rows in self.timetable.pages(sorted(await self.timetable.upcoming(None, limit))):
            for row in rows:
                try:
                    found.append(self.codec.decode(row))
                except Undecodable as error:
                    logger.warning("%s", error)
        return found
