"""Sending the ticks of saved schedules."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime

import pytest

from aqworker import ImproperlyConfigured
from aqworker.config import names
from aqworker.drivers.broker import ACK, PAGE, Lane
from aqworker.drivers.timetable import ScheduleChange
from aqworker.formats import message
from aqworker.formats.codec import read_plain
from aqworker.scheduler import Clock, Scheduler
from tests.support import processes
from tests.support.drivers import consuming
from tests.support.libraries import ON_POSTGRES
from tests.support.marks import ANY_STORE, BOTH_STORES, EVERY_STORE
from tests.support.proxy import Proxy
from tests.support.waiting import until, until_stats

pytestmark = ANY_STORE

LANE = Lane("default", "inline")
WITH_OUTBOX = pytest.mark.on("postgres", "redis", also=["sqlite", "amqp+store"])


class Day(Clock):
    """A day on which it is the time that the test has set, for schedulers and for savers."""

    def __init__(self, make_app, caplog):
        self._make_app, self._caplog = make_app, caplog
        self.set("08:30")

    def set(self, clock):
        self._time = datetime.fromisoformat(f"2031-01-01T{clock}Z").timestamp()

    def now(self):
        return self._time

    time = now

    def timekeeper(self, app=None):
        app = app or self._make_app()
        return Scheduler(app.schedules.values(), app._client, self)._timekeeper()

    async def ticks_at(self, clock, *timekeepers):
        """Let the timekeepers, or a new one, do all that is due. Return the ticks they sent."""

        async def work(timekeeper):
            await timekeeper._client.session().backend.connect()
            while await timekeeper.look() <= 0:
                pass
            await timekeeper._client.close()

        self.set(clock)
        before = len(self._caplog.records)
        await asyncio.gather(*map(work, timekeepers or [self.timekeeper()]))
        sent = [each.args for each in self._caplog.records[before:] if each.msg.startswith("sent ")]
        return [f"{name} {tick.astimezone(UTC):%H:%M}" for name, tick in sent]


@pytest.fixture
def day(make_app, caplog, monkeypatch):
    caplog.set_level("INFO", "aqworker")
    monkeypatch.setattr("aqworker.schedules.api.time", day := Day(make_app, caplog))
    return day


async def queued(app, count):
    """Return the first argument of every message in the queue, which must have that many."""
    await until_stats(app, ready=count)
    found = []
    async with consuming(app.backend().broker, [LANE]) as consumer:
        while len(found) < count:
            taken = await consumer.fetch(100)
            await consumer.settle([(delivery, ACK) for delivery in taken])
            found += [read_plain(message.decode(each.body).args)[0] for each in taken]
    return found


@EVERY_STORE
async def test_three_schedulers_send_each_tick_of_any_name_once(app, echo, day):
    odd = ["a", "A", "a ", "a\0b", "{x}:*\n", "'; --", "日本 🕘", "é" * 100, "1e3", "change:1"]
    for name in odd:
        await app.schedules.save(name, echo.call(name), cron="0 18,19 * * *", tz="Asia/Tokyo")
    rivals = [day.timekeeper() for _ in range(3)]
    assert await day.ticks_at("08:59:59.999", *rivals) == []
    for clock in ("09:00", "10:00"):
        rivals = [day.timekeeper() for _ in range(3)]
        assert sorted(await day.ticks_at(clock, *rivals)) == sorted(f"{n} {clock}" for n in odd)
    assert sorted(await queued(app, 2 * len(odd))) == sorted(2 * odd)
    listed = [(each.name, each.last.hour) for each in await app.schedules.list()]
    assert listed == [(name, 19) for name in sorted(odd)]


async def test_after_downtime_the_latest_missed_tick_runs_once_within_its_grace(app, echo, day):
    await app.schedules.save("a", echo.call(1), cron="@hourly", grace="20 min")
    sent = [await day.ticks_at(clock) for clock in ("08:31", "11:10", "11:15", "14:30", "15:01")]
    assert sent == [[], ["a 11:00"], [], [], ["a 15:00"]]


@pytest.mark.parametrize("values", [(1, 1, 1), (1, 2, 3)])
async def test_saving_again_around_a_tick_neither_loses_nor_repeats_it(app, echo, day, values):
    await app.schedules.save("a", echo.call(values[0]), every="1h")
    day.set("09:00:01")
    await app.schedules.save("a", echo.call(values[1]), every="1h")
    assert await day.ticks_at("09:00:02") == ["a 09:00"]
    day.set("08:59:59")  # on a host whose clock is behind
    await app.schedules.save("a", echo.options(unique="u").call(values[2]), every="1h")
    assert await day.ticks_at("09:00:03") == []
    assert await day.ticks_at("10:00") == ["a 10:00"]
    assert await queued(app, 2) == list(values[1:])


async def test_a_changed_or_deleted_schedule_does_not_fire_on_its_old_terms(app, echo, day):
    for name in ("changed", "deleted"):
        await app.schedules.save(name, echo.call("old"), cron="0 9 * * *")
    running = day.timekeeper()
    assert await day.ticks_at("08:59:59.5", running) == []
    await app.schedules.save("changed", echo.call("new"), cron="30 8,9 * * *")
    await app.schedules.delete("deleted")
    assert await day.ticks_at("09:00") == []
    assert await day.ticks_at("09:30") == ["changed 09:30"]
    assert await queued(app, 1) == ["new"]


async def test_a_scheduler_that_dies_after_sending_does_not_cause_a_repeat(app, echo, day):
    await app.schedules.save("a", echo.call(1), every="1h")
    day.set("09:00")
    doomed = day.timekeeper()

    async def die(moves):
        raise SystemError

    await doomed._client.session().backend.connect()
    doomed._saved.timetable.advance = die
    with pytest.raises(SystemError):
        await doomed.look()
    await doomed._client.close()
    assert await day.ticks_at("09:00:05") == []
    assert await queued(app, 1) == [1]
    assert (await app.schedules.list())[0].last.hour == 9


async def test_a_unique_key_skips_ticks_while_the_job_waits(app, echo, day):
    await app.schedules.save("alone", echo.options(unique="u").call("alone"), every="1h")
    await app.schedules.save("overlaps", echo.call("overlaps"), every="1h")
    for clock in ("09:00", "10:00"):
        await day.ticks_at(clock)
    assert sorted(await queued(app, 3)) == ["alone", "overlaps", "overlaps"]


async def test_those_that_cannot_be_sent_hold_up_no_other_and_are_reported_once(
    app, make_app, echo, day, caplog
):
    bad = [ScheduleChange(f"bad {number}", b'{"v":2}', 1, 2) for number in range(PAGE)]
    await app.backend().store.timetable.apply(bad)
    for name in ("good", "namesake"):
        await app.schedules.save(name, echo.call(1), every="1h")
    (other := make_app()).schedule("namesake", other.task(print).call(), every="1h")
    assert await day.ticks_at("09:00", day.timekeeper(other)) == ["good 09:00"]
    assert await day.ticks_at("09:00:30", day.timekeeper(other)) == []
    assert caplog.text.count("app.schedule has declared that name too") == 1
    assert await day.ticks_at("09:05") == ["namesake 09:00"]  # the tick was still owed


async def test_an_idle_scheduler_reads_no_schedule(app, echo, day):
    await app.schedules.save("a", echo.call(1), every="1h")
    idle = day.timekeeper()
    timetable, answers = idle._saved.timetable, []
    upcoming, timetable.read = timetable.upcoming, None

    async def noted(*arguments):
        answers.append(await upcoming(*arguments))
        return answers[-1]

    timetable.upcoming = noted
    assert await day.ticks_at("08:59", idle) == []
    assert answers == [{}]


@pytest.mark.on("redis")
async def test_a_schedule_that_redis_has_partly_evicted_does_not_stay_due(
    app, echo, day, raw_redis
):
    await app.schedules.save("a", echo.call(1), every="1h")
    raw_redis.delete(f"{app.conf.namespace}:schedules:{{all}}:bodies")
    async with asyncio.timeout(20):
        assert await day.ticks_at("09:00") == []
    assert raw_redis.keys(f"{app.conf.namespace}:schedules:*") == []


@WITH_OUTBOX
async def test_a_change_in_a_transaction_counts_if_and_only_if_that_commits(db, app, echo, day):
    async def change():
        await app.schedules.save("new\0", echo.call("first"), every="1h", transaction=db)
        await app.schedules.save("new\0", echo.call("second"), every="1h", transaction=db)
        assert await app.schedules.delete("old", transaction=db) is None

    await app.schedules.save("old", echo.call("old"), every="1h")
    with contextlib.suppress(ZeroDivisionError):
        async with db.transaction():
            await change()
            raise ZeroDivisionError
    assert await day.ticks_at("09:00") == ["old 09:00"]
    async with db.transaction(isolation="repeatable_read"):
        await change()
        assert await day.ticks_at("10:00") == ["old 10:00"]
    assert await day.ticks_at("11:00", day.timekeeper(), day.timekeeper()) == ["new\0 11:00"]
    assert await queued(app, 3) == ["old", "old", "second"]
    assert await app.backend().outbox.changes() == []


@WITH_OUTBOX
async def test_a_committed_change_is_listed_and_undoes_no_later_one(db, app, echo):
    async with db.transaction():
        for name in ("deleted", "kept"):
            await app.schedules.save(name, echo.call(1), every="1h", transaction=db)
        assert await app.schedules.list() == []
    assert await app.schedules.delete("deleted")
    assert [each.name for each in await app.schedules.list()] == ["kept"]


@pytest.mark.on("postgres")
@pytest.mark.parametrize("library", ["psycopg2", "Session", "AsyncSession", "Django"])
async def test_any_librarys_transaction_can_save(database, app, echo, library):
    async def save(name):
        arguments, options = (name, echo.call(1)), {"every": 60, "transaction": connected.handle}
        if in_thread := getattr(connected, "in_thread", None):
            await in_thread(lambda: app.schedules.save_sync(*arguments, **options))
        else:
            await app.schedules.save(*arguments, **options)

    async with ON_POSTGRES[library](database) as connected, connected.block():
        await save("kept")
        async with connected.rolled_back():
            await save("undone")
    assert [each.name for each in await app.schedules.list()] == ["kept"]


@pytest.mark.on("postgres")
async def test_a_tick_waits_for_every_page_of_committed_changes(db, app, echo, day):
    await app.schedules.save("last", echo.call(1), every="1h")
    async with db.transaction():
        for name in [*map(str, range(PAGE)), "last"]:
            await app.schedules.delete(name, transaction=db)
    assert await day.ticks_at("09:00") == []


@pytest.mark.slow
@pytest.mark.on("redis", also=["postgres"])
async def test_a_scheduler_outlasts_an_outage(proxy, make_app, caplog):
    app = make_app()
    caplog.set_level("INFO", "aqworker")
    await app.schedules.save("a", app.task(asyncio.sleep).call(0), every=0.1)
    async with app.scheduler():
        await until(lambda: "sent a" in caplog.text)
        proxy.go_down()
        await until(lambda: "cannot send the saved schedules yet" in caplog.text)
        proxy.come_up()
        caplog.clear()
        await until(lambda: "sent a" in caplog.text)


@pytest.mark.on("redis")
async def test_ticks_go_on_while_the_outbox_is_down(conf, db, make_app, day, caplog):
    app = make_app()
    await app.schedules.save("a", app.task(asyncio.sleep).call(0), every="1h")
    async with Proxy(conf["outbox_url"]) as proxy:
        cut_off = make_app(outbox_url=proxy.url)
    assert await day.ticks_at("09:00", day.timekeeper(cut_off)) == ["a 09:00"]
    assert caplog.text.count("cannot apply transactions' changes") == 1


@pytest.mark.on("redis")
async def test_a_transaction_needs_an_outbox(db, make_app):
    app = make_app(outbox_url=None)
    with pytest.raises(ImproperlyConfigured, match="outbox_url"):
        await app.schedules.save("a", app.task(print).call(), every=1, transaction=db)


@pytest.mark.slow
@BOTH_STORES
async def test_a_running_scheduler_follows_a_save_a_change_and_a_deletion(app):
    ticks = {"old": [], "new": [], "witness": []}

    @app.task
    async def tick(label: str) -> None:
        ticks[label].append(time.time())

    async with app.worker(), app.scheduler():
        await app.schedules.save("a", tick.call("old"), every=0.1)
        await until(lambda: ticks["old"])
        await app.schedules.save("a", tick.call("new"), every=0.1)
        await until(lambda: ticks["new"])
        await app.schedules.delete("a")
        await app.schedules.save("witness", tick.call("witness"), every=0.1)
        await until(lambda: len(ticks["witness"]) > 1)
        await until_stats(app, ready=0, unacked=0)
        counts = len(ticks["old"]), len(ticks["new"]), len(ticks["witness"])
        await until(lambda: len(ticks["witness"]) > counts[2] + 3)
    assert (len(ticks["old"]), len(ticks["new"])) == counts[:2]


@pytest.mark.faults
@EVERY_STORE
async def test_three_beats_with_one_killed_send_each_tick_once(app, conf, echo, tmp_path):
    env = processes.environment(**conf, broker_connection_timeout=2)
    command = ["-A", processes.CLUSTER, "beat", "-l", "info"]
    beats = [processes.WorkerProcess(command, tmp_path / f"{n}.log", env) for n in range(3)]
    ids, broker = [], app.backend().broker
    try:
        for beat in beats:
            await beat.logs("\nready\n")
        async with consuming(broker, [LANE]) as consumer:
            while len(ids) < 12:
                await app.schedules.save("pulse", echo.call(len(ids)), every=0.25)
                taken = await consumer.fetch(10)
                await consumer.settle([(delivery, ACK) for delivery in taken])
                ids += [message.decode(delivery.body).id for delivery in taken]
                if len(ids) >= 4 and all(beat.alive for beat in beats):
                    max(beats, key=lambda beat: beat.log.count("sent pulse")).kill()
    finally:
        for beat in beats:
            beat.kill()

    now = int(time.time() * 4)
    ticks = {names.digest("pulse", each / 4, 0): each for each in range(now - 400, now + 1)}
    sent = [ticks[id] for id in ids]
    if not broker.keeps_serials:  # then the kill itself may repeat a tick, under the same id
        sent = sorted(set(sent))
        assert len(sent) >= len(ids) - 1
    assert sent == list(range(sent[0], sent[0] + len(sent)))


async def test_an_ordered_tick_takes_its_place_when_it_is_sent(app, note, ran, day):
    door = note.options(ordered_by="door")
    await app.schedules.save("open", door.call("open"), cron="0 9 * * *")
    await app.schedules.save("close", door.call("close"), cron="0 17 * * *")
    assert await day.ticks_at("09:00", day.timekeeper(), day.timekeeper()) == ["open 09:00"]
    await door.enqueue("enter")
    assert await day.ticks_at("17:00") == ["close 17:00"]
    last = await door.enqueue("knock")
    async with app.worker():
        await last.result(10)
    assert ran == ["open", "enter", "close", "knock"]


@pytest.mark.parametrize("option", ["unique", "ordered_by"])
@pytest.mark.parametrize("step", [1, -1], ids=["gains", "loses"])
async def test_a_tick_is_not_repeated_for_a_call_that_has_gained_or_lost_a_key(
    app, echo, day, option, step
):
    before, after = [echo, echo.options(**{option: "k"})][::step]
    await app.schedules.save("a", before.call(1), every="1h")
    day.set("09:00")
    slow = day.timekeeper()

    async def save_first(moves):
        await app.schedules.save("a", after.call(2), every="1h")
        await advance(moves)

    advance, slow._saved.timetable.advance = slow._saved.timetable.advance, save_first
    assert await day.ticks_at("09:00", slow) == ["a 09:00"]
    assert await day.ticks_at("10:00") == ["a 10:00"]
