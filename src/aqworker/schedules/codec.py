"""Turning a schedule into plain data for the store, and back. No I/O.

The fields of `TaskRef` and `CheckedOptions` are not listed here, so a new one is saved too if its
value is plain data.
"""

import dataclasses
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from aqworker.calls import Call, OpenCall, TaskRef, Work
from aqworker.chains import Chain, Workflow
from aqworker.client import Client
from aqworker.client.options import NO_OPTIONS, CheckedOptions
from aqworker.drivers.timetable import ScheduleRow
from aqworker.errors import ImproperlyConfigured
from aqworker.formats import message
from aqworker.formats.codec import Arguments, too_large
from aqworker.formats.message import Undecodable
from aqworker.formats.schedules import (
    VERSION,
    SavedCall,
    SavedChain,
    SavedGroup,
    SavedWork,
    ScheduleDefinition,
    decode_terms,
)
from aqworker.groups import Group
from aqworker.schedules.schedule import SavedSchedule, Schedule
from aqworker.tasks import Task

FindTask = Callable[[str], Task[..., Any] | None]

_OF_THIS_PROCESS = ("client", "find_codec")
_TYPES = {field.name: field.type for field in dataclasses.fields(TaskRef)}


class ScheduleCodec:
    def __init__(self, client: Client, find_task: FindTask) -> None:
        self._client = client
        self._find_task = find_task

    def encode(self, schedule: Schedule) -> bytes:
        terms = ScheduleDefinition(
            VERSION, self._describe(schedule.work), schedule.grace, schedule.every or None
        )
        if schedule.cron is not None:
            terms.cron, terms.zone = schedule.cron, _describe_zone(schedule)
        if len(body := message.encode(terms)) > (limit := self._client.settings.max_message_size):
            raise too_large(f"the schedule {schedule.name!r}", len(body), limit)
        return body

    def decode(self, row: ScheduleRow) -> SavedSchedule:
        """Raises Undecodable, as for a format, an option or a time zone that this host lacks."""
        try:
            terms = decode_terms(row.body)
            zone = None if terms.zone is None else _zone(terms.zone)
            work = self._build(terms.work)
            schedule = SavedSchedule(row.name, work, terms.cron, zone, terms.every, terms.grace)
            if row.position.last:
                schedule.last = datetime.fromtimestamp(row.position.last / 1000, schedule.zone)
        except (ImproperlyConfigured, ValueError, TypeError, LookupError, OverflowError) as error:
            raise Undecodable(f"the saved schedule {row.name!r} cannot be read: {error}") from None
        return schedule

    def _describe(self, work: Work[Any]) -> SavedWork:
        if isinstance(work, Call):
            return self._describe_call(work)
        assert isinstance(work, Workflow)
        parts = list(map(self._describe, work._parts))
        on_error = None if work._handler is None else self._describe_call(work._handler)
        if isinstance(work, Group):
            return SavedGroup(parts, on_error, work._return_exceptions)
        return SavedChain(parts, on_error)

    def _describe_call(self, call: Call[Any]) -> SavedCall:
        """A scheduler that lacks the task may lack its route too, so the queue is noted."""
        ref, arguments = call._task, call._arguments
        queue, _ = self._client.router.route(ref.name, call._options.queue or ref.queue, None)
        task, options = _fields_of(ref) | {"queue": queue}, _fields_of(call._options)
        return SavedCall(task, arguments.args, arguments.kwargs, options, type(call) is OpenCall)

    def _build(self, saved: SavedWork) -> Work[Any]:
        if isinstance(saved, SavedCall):
            return self._build_call(saved)
        parts = list(map(self._build, saved.parts))
        workflow: Workflow[Any]
        if isinstance(saved, SavedGroup):
            workflow = Group(parts, saved.return_exceptions)
        else:
            workflow = chain = Chain(parts[0])
            for part in parts[1:]:
                workflow = chain = chain._followed_by(part)
        if saved.on_error is None:
            return workflow
        return workflow._handled_by(self._build_call(saved.on_error), (), {})

    def _build_call(self, saved: SavedCall) -> Call[Any]:
        options = NO_OPTIONS.merged(saved.options) if saved.options else NO_OPTIONS
        kind = OpenCall if saved.open else Call
        return kind(self._ref(saved.task), Arguments(saved.args, saved.kwargs), options)

    def _ref(self, saved: Mapping[str, Any]) -> TaskRef:
        """A schedule outlives deploys, so the task as it is declared now has the last word."""
        if (task := self._find_task(saved["name"])) is None:
            checked = {name: msgspec.convert(each, _TYPES[name]) for name, each in saved.items()}
            return TaskRef(self._client, lambda name: None, **checked)
        ref = task._ref()
        return dataclasses.replace(ref, hide_arguments=True) if saved.get("hide_arguments") else ref


def _fields_of(record: TaskRef | CheckedOptions) -> dict[str, Any]:
    """Return the fields that do not have their defaults."""
    return {
        field.name: value
        for field in dataclasses.fields(record)
        if (value := getattr(record, field.name)) != field.default
        and field.name not in _OF_THIS_PROCESS
    }


def _describe_zone(schedule: Schedule) -> str | int:
    if isinstance(zone := schedule.zone, ZoneInfo) and zone.key:
        return zone.key
    if (offset := zone.utcoffset(None)) is not None:  # only a fixed one can tell without a date
        return int(offset.total_seconds())
    raise ImproperlyConfigured(
        f"the schedule {schedule.name!r} cannot be saved with a {type(zone).__name__} as its time "
        "zone. Give the zone's name, as in tz='Europe/Berlin'"
    )


def _zone(saved: str | int) -> tzinfo:
    if isinstance(saved, str):
        return ZoneInfo(saved)
    return timezone(timedelta(seconds=saved)) if saved else UTC
