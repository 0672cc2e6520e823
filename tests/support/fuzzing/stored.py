"""What comes from a broker or a store. Each check also uses a value as its readers would."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import islice
from pathlib import Path

from msgspec import Raw
from msgspec.structs import replace

from aqworker import App, AqworkerError, InvalidArgument, State, group
from aqworker.client import backfill, letter_notes
from aqworker.client.event_publisher import introduce
from aqworker.client.statuses import status_of
from aqworker.control import shapes, wire
from aqworker.dead_letters import groups
from aqworker.dead_letters.letter import lightened, read_letter, short_arguments
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.drivers.timetable import SchedulePosition, ScheduleRow
from aqworker.drivers.waitlists import Stored
from aqworker.durable import waking
from aqworker.durable.history import History
from aqworker.flow_control import waiters
from aqworker.formats import (
    error_args,
    event_batch,
    journal,
    letters,
    message,
    outline,
    previews,
    records,
    reminders,
    revocations,
    search,
    step_errors,
    streams,
)
from aqworker.formats.codec import TaskCodec, read_plain
from aqworker.formats.message import Undecodable, encode
from aqworker.schedules.codec import ScheduleCodec
from aqworker.schedules.schedule import Schedule
from aqworker.workflows import steps
from tests.support.fuzzing.inputs import samples

SAMPLES = Path(__file__).parents[2] / "formats" / "v1"

_APP = App("fuzz", broker="sqlite:///never-opened.db")
_SCHEDULES = ScheduleCodec(_APP._client, lambda name: None)
_HIDING_JOB = message.Message(v=1, id="1", task="a", sent=0, args=Raw(b'["hunter2"]'), hidden=True)
_PLAIN_FORMATS = {
    steps.decode_gathering: steps.Gathering,
    steps.decode_page: steps.Page,
    streams.decode_item: streams.Item,
    streams.decode_checkpoint: streams.Checkpoint,
    reminders.decode_reminder: reminders.Reminder,
    letter_notes._decode: letter_notes.LetterNote,
    backfill._decode: backfill._Progress,
    revocations._decode: revocations._Expiries,
}


@dataclass
class Item:
    price: Decimal
    tags: set[str]


def _task(item: Item, when: datetime | None = None, *rest, **more): ...


_CODEC = TaskCodec("task", _task)


def _read(decode, data):
    """Whatever has been read can be written again, and then reads the same."""
    read = decode(data)
    try:
        assert decode(encode(read)) == read
    except Undecodable as error:
        raise AssertionError("what was written cannot be read") from error
    return read


def envelope(data):
    with suppress(Undecodable):
        read = _read(message.decode, data)
        encode(introduce(read, "queue"))
        shapes.describe_request(read, "queue", "node")
        for hop in read.next or ():
            if isinstance(hop, message.Step):
                steps.begin(hop, Raw(b"1"), [], None)
        with suppress(InvalidArgument):
            _CODEC.decode_arguments(read.args, read.kwargs)
        search.text_of_message(read)
        revocations.covering(read), revocations.of_all_around(read)
        encode(records.record_of(read, records.JobState.PENDING, None, queue="queue"))


def keyed_or_suspended_job(data):
    outgoing = Outgoing(Lane("queue", "inline"), data, 1)
    woken = waking.unpack("queue", waking.pack(outgoing))
    assert (woken.lane, woken.body) == (outgoing.lane, data)
    with suppress(Undecodable):
        read = message.decode(data)
        waiter = waiters.waiter_of(read, outgoing)
        assert waiters.id_in(waiter.job) == read.id or ":" in read.token
    waiters.body_of(Stored(job="token:first", queue="queue", body=data, merged=True))


def value(data):
    with suppress(InvalidArgument):
        read_plain(Raw(data))
    with suppress(InvalidArgument):
        _CODEC.decode_arguments(Raw(b"[%b]" % data), message.NO_KWARGS)
    repr(previews.value(Raw(data)))


def record(data):
    with suppress(Undecodable):
        read = _read(records.decode_record, data)
        repr(status_of(read))
        search.text_of_record(read)
        previews.awaited(read.waiting_for)


def letter(data):
    read = read_letter("queue", data)
    read.arguments(), short_arguments(lightened(read).redacted())
    groups.group_id(groups.shape_of(read.task, read.failure))
    letters.record_of_letter(data, "queue")
    if (smaller := letters.shrink_letter(data)) and read.reason != "undecodable":
        assert read_letter("queue", smaller).body == read.body


def journal_entries(data):
    history = History()
    with suppress(Undecodable):
        for line in [*_JOURNAL, *data.split(b"\n")]:
            history.add(_read(journal.decode_entry, line), len(line))
    history.calls(), list(history.untaken("a"))


def step_error(data):
    with suppress(Undecodable):
        step_errors.describe_error(Raw(data))
    with suppress(Undecodable):
        error = step_errors.rebuild_error(Raw(data))
        assert isinstance(step_errors.rebuild_error(step_errors.encode_error(error)), Exception)
        json.loads(error_args.encode_args(error) or "[]")


def error_arguments(data):
    """They are stored as JSON inside a string, and are read for a sender in another task queue."""
    with suppress(ValueError, RecursionError):
        for each in error_args.without_secrets(data.decode(), _HIDING_JOB):
            assert "hunter2" not in repr(read_plain(each, codecs=False))


def workflow_outline(data):
    def walk(shape):
        for part in getattr(shape, "parts", ()):
            walk(part)
        if isinstance(shape, outline.GroupShape):
            for member, _ in islice(shape.members(), 10):
                walk(member)

    with suppress(Undecodable):
        walk(_read(outline.decode_outline, data).shape)


def saved_schedule(data):
    with suppress(Undecodable, AqworkerError):
        schedule = _SCHEDULES.decode(ScheduleRow("name", data, SchedulePosition(1, 1, 1)))
        str(schedule), schedule.is_sent_through_store
        schedule.plan(_APP._client, schedule.next_tick(2e9))


def other_formats(data):
    for decode in _PLAIN_FORMATS:
        with suppress(Undecodable):
            _read(decode, data)


def control(data):
    with suppress(Undecodable):
        wire.decode_request(data).addresses("w1@host")
    with suppress(Undecodable):
        wire.decode_reply(data)
    with suppress(Undecodable):
        state = State()
        for event in event_batch.decode_batch(data).events:
            state.event(event)
        encode([task.as_dict() for task in state.tasks.values()])
        state.alive_workers()


_JOURNAL = [
    encode(journal.JournalEntry(v=1, kind=kind, name="a"))
    for kind in (journal.Kind.SIGNAL, journal.Kind.SENT, journal.Kind.FAILED)
]
"""What comes before the entry under test, for it to refer to."""


def files(*names):
    return [(SAMPLES / name).read_bytes() for name in names]


def _letters(messages):
    (sample,) = files("letter.txt")
    header, _ = letters.decode_letter(sample)
    headers = [header, replace(header, hidden=True), replace(header, deflated=10_000)]
    return [sample, *(letters.encode_letter(h, body) for h in headers for body in messages)]


def _errors():
    caused = OSError(2, "gone", "file")
    caused.__cause__ = KeyError(Decimal(1))
    errors = [caused, ExceptionGroup("two", [caused, ValueError()]), AqworkerError(object)]
    return [bytes(step_errors.encode_error(each)) for each in errors]


def _schedules():
    @App("saver").task(name="report", hide_arguments=True)
    async def report(day: object = None) -> None: ...

    call = report.options(countdown=1, expires=60, stamps={"a": 1}, ordered_by="k").call(1)
    works = [call, group(call, call).then(report).on_error(report.call())]
    times = [("0 9 * * 1", "Asia/Tokyo", None), (None, None, 60)]
    return [_SCHEDULES.encode(Schedule("a", work, *each, 10)) for work in works for each in times]


def seeds():
    item = bytes(_CODEC.encode_arguments([Item(Decimal(1), {"a"})], {}, 1000).args)[1:-1]
    messages = [*files("message.json", "workflow.json") * 30, *samples(message.Message)]
    others = [each for kind in _PLAIN_FORMATS.values() for each in samples(kind, 20)]
    return {
        envelope: messages,
        keyed_or_suspended_job: messages,
        value: [*files("values.json"), item, b'{"price":"1.5","tags":["a"]}'],
        record: [*files("success.json", "failure.json"), *samples(records.Record)],
        letter: _letters(messages),
        journal_entries: samples(journal.JournalEntry, 200),
        step_error: [*_errors() * 30, *samples(step_errors._Stored)],
        error_arguments: [error_args.encode_args(KeyError(1, "no hunter2", [b"hunter2"])).encode()],
        workflow_outline: samples(outline.Outline),
        saved_schedule: _schedules(),
        other_formats: [*files("fan_in.json"), *others],
        control: files("request.json", "reply.json", "events.json"),
    }
