from decimal import Decimal

import pytest

from aqworker import App, group
from aqworker.client.options import CallOptions
from aqworker.drivers.timetable import ScheduleChange, SchedulePosition, ScheduleRow
from aqworker.formats import message
from aqworker.schedules import Schedule

VERSION_1 = (
    b'{"v":1,"work":{"type":"chain","parts":[{"type":"group","parts":[{"type":"call","task":'
    b'{"name":"bill","track":"inline","queue":"money","hide_arguments":true},"args":[7],'
    b'"options":{"expires":60.0}}],"return_exceptions":true},{"type":"call","task":{"name":"sum",'
    b'"track":"pool","queue":"default","limited":false},"open":true}]},"grace":300.0,'
    b'"cron":"0 9 * * *","zone":"Asia/Tokyo"}'
)


def decoded(app, body):
    return app.schedules._saved.codec.decode(ScheduleRow("a", body, SchedulePosition(0, 0)))


def laid_out(app, schedule):
    """A tick's messages and store entries, as they would be sent."""
    prepared = app._client.session().producer.prepare(schedule.plan(app._client, 60.0))
    jobs = [(job.outgoing.lane, message.decode(job.outgoing.body)) for job in prepared.jobs]
    return jobs, [(entry.id, entry.body) for entry in prepared.entries]


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("has_the_tasks", [True, False])
async def test_saved_work_is_sent_as_the_original_would_be(
    app, make_app, monkeypatch, has_the_tasks
):
    @app.task(queue="money", hide_arguments=True, ignore_result=True)
    async def bill(total: Decimal, note: bytes = b"") -> Decimal: ...

    @app.task
    def keep(value, *more): ...

    @app.batch_task(size=5, wait=1)
    async def record(numbers: list[int]) -> None: ...

    monkeypatch.setattr("time.time", lambda: 1_900_000_000.0)
    one = bill.options(countdown=5, expires="1h", stamps={"a": [1, "b"]}, queue="other")
    one, two = one.call(Decimal("9.90"), note=b"\0"), keep.call({1: (2,)})
    scheduler = app if has_the_tasks else make_app()
    for work in (
        one,
        keep.options(ordered_by="a", fair_by=7).call(1),
        keep.options(unique="a", unique_for="1h").call(1),
        record.call(1),
        group(),
        two.then(keep, 1).then(two).on_error(keep, "ops"),
        group(two, two.then(keep), return_exceptions=True).on_error(two).then(keep),
        two.then(group(two, two)).then(two.then(keep).on_error(keep)),
    ):
        original = Schedule("a", work, None, None, 60, 0)
        saved = decoded(scheduler, app.schedules._saved.codec.encode(original))
        assert laid_out(scheduler, saved) == laid_out(app, original), work


def test_every_option_is_known_to_survive_saving():
    """Add a new one to the test above, and to the codec if its value is not plain data."""
    refused = {"eta", "id", "transaction", "debounce"}
    plain = {"countdown", "expires", "queue", "stamps", "priority", "unique", "unique_for"}
    keys = {"limit_key", "ordered_by", "fair_by"}
    assert set(CallOptions.__annotations__) == refused | plain | keys


def test_version_1_is_still_read():
    schedule = decoded(App(), VERSION_1)
    assert (str(schedule), schedule.grace) == ("0 9 * * * (Asia/Tokyo)", 300)
    bill, total = schedule.work._calls()
    assert (bill._task.queue, bill._task.hide_arguments) == ("money", True)
    assert (bytes(bill._arguments.args), bill._options.expires) == (b"[7]", 60)
    assert (total._task.name, total._task.track) == ("sum", "pool")


def test_a_task_that_was_renamed_or_moved_since_is_sent_as_it_is_declared_now():
    app = App()
    app.task(lambda number: 0, name="charge", aliases=["bill"], queue="new")
    task = next(decoded(app, VERSION_1).work._calls())._task
    assert (task.name, task.queue, task.hide_arguments) == ("charge", "new", True)


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"v":1', b'"v":2', "format version 2"),
        (b"Asia/Tokyo", b"Asia/Atlantis", "Atlantis"),
        (b'"Asia/Tokyo"', b"9" * 18, "too large"),
        (b'"inline"', b"[]", "Expected `str`"),
        (b"expires", b"shiny", "'shiny' is not an option"),
        (b"0 9 * * *", b"often", "cron"),
        (b"{", b"", "not a saved schedule"),
    ],
)
async def test_one_that_cannot_be_read_is_named_and_can_be_deleted(app, caplog, old, new, cause):
    changes = [
        ScheduleChange("bad", VERSION_1.replace(old, new)),
        ScheduleChange("good", VERSION_1),
    ]
    await app.backend().store.timetable.apply(changes)
    assert [each.name for each in await app.schedules.list()] == ["good"]
    assert "'bad' cannot be read" in caplog.text
    assert cause in caplog.text
    assert await app.schedules.delete("bad")
