"""`app.schedules`."""

import builtins
import time
from collections.abc import Iterator, Mapping
from datetime import tzinfo
from typing import Any

from aqworker.calls import Call, Work
from aqworker.chains import Chain
from aqworker.client import Client
from aqworker.client.options import read_transaction
from aqworker.config import names, units
from aqworker.drivers.timetable import ScheduleChange
from aqworker.drivers.transaction import Transaction
from aqworker.errors import ImproperlyConfigured, InvalidArgument, no_outbox, read
from aqworker.formats.message import new_id
from aqworker.group_jobs import GroupJob
from aqworker.groups import Group
from aqworker.jobs import Job
from aqworker.schedules.codec import FindTask, ScheduleCodec
from aqworker.schedules.lateness import Lateness
from aqworker.schedules.saved import SavedSchedules
from aqworker.schedules.schedule import SavedSchedule, Schedule


class Schedules(Mapping[str, Schedule]):
    """Saves, deletes, lists and runs schedules at run time. Use it as `app.schedules`.

    It is also a read-only mapping of the schedules that `app.schedule` has declared, by name.
    """

    def __init__(self, client: Client, find_task: FindTask) -> None:
        self._client = client
        self._declared: dict[str, Schedule] = {}
        self._saved = SavedSchedules(client, ScheduleCodec(client, find_task))
        self._lateness = Lateness(client)

    async def save(
        self,
        name: str,
        work: Work[Any],
        *,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        every: units.Duration | None = None,
        grace: units.Duration = 3600,
        transaction: object | None = None,
    ) -> None:
        """Keep a schedule in the store, in place of any saved one of that name.

        The arguments are those of `app.schedule`. Running schedulers follow within 2 s. Saving
        the same schedule again changes nothing. With a `transaction`, the schedule is saved if
        and only if that commits.
        """
        schedule = self._checked(Schedule(name, work, cron, tz, every, grace))
        if schedule.name in self:
            raise ImproperlyConfigured(
                f"the schedule {schedule.name!r} is declared with app.schedule, so "
                "app.schedules.save cannot use its name. Choose another, or drop the declaration"
            )
        self._client.require_store("a saved schedule")
        now = time.time()
        # What cannot be sent is refused now, and not at 3 a.m.
        self._client.session().producer.prepare(schedule.plan(self._client, now))
        body, first = self._saved.codec.encode(schedule), schedule.next_tick(now)
        change = ScheduleChange(schedule.name, body, int(now * 1000), round(first * 1000))
        if (within := read_transaction(transaction)) is None:
            await self._apply(change)
        else:
            await self._stage(change, within)

    async def delete(self, name: str, *, transaction: object | None = None) -> bool | None:
        """Delete a saved schedule, and return whether there was one. Its sent jobs still run.

        With a `transaction`, it is deleted if and only if that commits, and the answer is None.
        """
        change = ScheduleChange(read("a schedule's name", names.name, name, ImproperlyConfigured))
        self._client.require_store("a saved schedule")
        within = read_transaction(transaction)
        if within is None and await self._apply(change):
            return True
        if name in self:
            raise ImproperlyConfigured(
                f"the schedule {name!r} is declared with app.schedule, and only one from "
                "app.schedules.save can be deleted. Remove the declaration from the code"
            )
        if within is None:
            return False
        await self._stage(change, within)
        return None

    async def list(self) -> builtins.list[SavedSchedule]:
        """Return the saved schedules, in the order of their names."""
        self._client.require_store("a saved schedule")
        await self._saved.catch_up()
        return await self._saved.list()

    async def run_now(self, name: str) -> Job[Any] | GroupJob[Any]:
        """Enqueue a declared or saved schedule's work once, and return its job.

        This needs no scheduler, and the schedule's ticks fall as they would have. If the work has a
        `unique` key, that key holds for this job as it does for the ticks' jobs.
        """
        name = read("a schedule's name", names.name, name)
        schedule = self.get(name)
        if schedule is None and self._client.settings.store is not None:
            await self._saved.catch_up()
            schedule = await self._saved.get(name)
        if schedule is None:
            hint = names.suggestion(name, self)
            raise InvalidArgument(f"no schedule is declared or saved as {name!r}.{hint}")
        assert isinstance(schedule.work, Call | Chain | Group)
        return await schedule.work.enqueue()

    def save_sync(
        self,
        name: str,
        work: Work[Any],
        *,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        every: units.Duration | None = None,
        grace: units.Duration = 3600,
        transaction: object | None = None,
    ) -> None:
        """Like `save`, for code that cannot await. It blocks the calling thread."""
        within = read_transaction(transaction)  # in this thread, which may have its own connection
        self._client.run_sync(
            lambda: self.save(
                name, work, cron=cron, tz=tz, every=every, grace=grace, transaction=within
            )
        )

    def delete_sync(self, name: str, *, transaction: object | None = None) -> bool | None:
        """Like `delete`, for code that cannot await. It blocks the calling thread."""
        within = read_transaction(transaction)
        return self._client.run_sync(lambda: self.delete(name, transaction=within))

    def list_sync(self) -> builtins.list[SavedSchedule]:
        """Like `list`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(self.list)

    def run_now_sync(self, name: str) -> Job[Any] | GroupJob[Any]:
        """Like `run_now`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(lambda: self.run_now(name))

    def __getitem__(self, name: str) -> Schedule:
        return self._declared[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def _declare(self, schedule: Schedule) -> None:
        self._declared[schedule.name] = self._checked(schedule)

    def _checked(self, schedule: Schedule) -> Schedule:
        if schedule.work._client not in (None, self._client):
            raise ImproperlyConfigured(f"the schedule {schedule.name!r} has another app's tasks")
        return schedule

    async def _apply(self, change: ScheduleChange) -> bool:
        await self._saved.catch_up()  # or an earlier transaction's change would undo this one
        (has_changed,) = await self._saved.timetable.apply([change])
        return has_changed

    async def _stage(self, change: ScheduleChange, within: Transaction) -> None:
        if (outbox := self._client.session().backend.outbox) is None:
            raise no_outbox(self._client.settings.broker)
        async with within.turn() as transaction:
            await outbox.check(transaction)
            await outbox.insert_change(transaction, change._replace(id=new_id()))
