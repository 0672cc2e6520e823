import asyncio
import json
import signal
import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from aqworker import group
from aqworker.config import names
from aqworker.drivers.broker import ACK, Lane
from aqworker.formats import message
from aqworker.scheduler import Clock, Scheduler
from tests.support import processes
from tests.support.drivers import consuming
from tests.support.marks import BOTH_STORES, EVERY_STORE, EVERYWHERE
from tests.support.processes import CLUSTER
from tests.support.waiting import until, until_stats

BERLIN = ZoneInfo("Europe/Berlin")


class Wound(Clock):
    """Moves only when it is told to."""

    def __init__(self, start):
        self.time, self.sleepers = start.timestamp(), 0
        self._moved = asyncio.Event()

    def now(self):
        return self.time

    async def sleep_until(self, moment):
        self.next = moment
        while self.time < moment:
            self._moved.clear()
            await self._moved.wait()

    async def run_to(self, end):
        """Jump from tick to tick, each time after the one schedule has gone back to sleep."""
        while True:
            await until(lambda: getattr(self, "next", 0) > self.time)
            if self.next > end.timestamp():
                return
            self.time = self.next
            self._moved.set()


def sent_at(caplog):
    times = [record.args[1] for record in caplog.records if record.msg.startswith("sent ")]
    caplog.clear()
    return times


@pytest.mark.on("sqlite", also=["postgres"])
@pytest.mark.parametrize(
    ("start", "cron", "expected"),
    [
        ("2031-03-29T12:00", "30 2 * * *", ["03-30 03:00 CEST", "03-31 02:30 CEST"]),
        ("2031-10-25T12:00", "30 2 * * *", ["10-26 02:30 CEST", "10-27 02:30 CET"]),
        (
            "2031-03-30T00:30",
            "@hourly",
            ["03-30 01:00 CET", "03-30 03:00 CEST", "03-30 04:00 CEST"],
        ),
        ("2031-10-26T01:30", "@Hourly", ["10-26 02:00 CEST", "10-26 02:00 CET", "10-26 03:00 CET"]),
    ],
)
async def test_across_both_clock_changes_daily_runs_once_and_hourly_every_real_hour(
    app, caplog, start, cron, expected
):
    caplog.set_level("INFO")
    app.schedule("job", app.task(asyncio.sleep).call(0), cron=cron, tz="Europe/Berlin")
    began = datetime.fromisoformat(start).replace(tzinfo=BERLIN)
    hours = 48 if cron[0] != "@" else 3
    clock = Wound(began)
    async with Scheduler(app.schedules.values(), app._client, clock):
        await clock.run_to(datetime.fromtimestamp(began.timestamp() + hours * 3600, UTC))
    assert [f"{each.astimezone(BERLIN):%m-%d %H:%M %Z}" for each in sent_at(caplog)] == expected
    await until_stats(app, ready=len(expected), timeout=0)


@EVERY_STORE
async def test_after_downtime_the_latest_missed_tick_runs_once_within_its_grace(app, caplog):
    caplog.set_level("INFO")
    app.schedule("job", app.task(asyncio.sleep).call(0), cron="@hourly", grace="20 min")

    async def run_at(hour, minute):
        clock = Wound(moment := datetime(2031, 1, 1, hour, minute, tzinfo=UTC))
        async with Scheduler(app.schedules.values(), app._client, clock):
            await clock.run_to(moment)
        return [each.hour for each in sent_at(caplog)]

    times = [(0, 5), (3, 10), (3, 15), (6, 30), (7, 1)]
    assert [await run_at(*each) for each in times] == [[], [3], [], [], [7]]
    (status,) = await Scheduler(
        app.schedules.values(), app._client, Wound(datetime(2031, 1, 1, 7, 2, tzinfo=UTC))
    ).status()
    assert (status.last.hour, status.next.hour) == (7, 8)


@pytest.mark.faults
@EVERYWHERE
async def test_three_schedulers_with_one_killed_send_each_tick_once(
    conf, tmp_path, make_backend, monkeypatch
):
    monkeypatch.setenv("TICKS", "1")
    env = processes.environment(**conf, broker_connection_timeout=2)
    beats = [
        processes.WorkerProcess(["-A", CLUSTER, "beat", "-l", "info"], tmp_path / f"{n}.log", env)
        for n in range(3)
    ]
    ids, backend = [], make_backend()
    try:
        await backend.connect()
        for beat in beats:
            await beat.logs("\nready\n")
        async with consuming(backend.broker, [Lane("default", "inline")]) as consumer:
            while len(ids) < 6:
                taken = await consumer.fetch(10)
                await consumer.settle([(delivery, ACK) for delivery in taken])
                ids += [message.decode(delivery.body).id for delivery in taken]
                if len(ids) >= 3 and all(beat.alive for beat in beats):
                    max(beats, key=lambda beat: beat.log.count("sent pulse")).kill()
        survivor = next(beat for beat in beats if beat.alive)
        survivor.signal(signal.SIGTERM)
        assert await survivor.exit_status() == 0
    finally:
        for beat in beats:
            beat.kill()

    now = int(time.time())
    ticks = {names.digest("pulse", float(second), 0): second for second in range(now - 90, now + 1)}
    seconds = [ticks[id] for id in ids]
    # On RabbitMQ and a sharded Redis, the kill itself may repeat a tick, under the same id.
    if not backend.broker.keeps_serials:
        seconds = sorted(set(seconds))
        assert len(seconds) >= len(ids) - 1
    assert seconds == list(range(seconds[0], seconds[0] + len(seconds)))


@BOTH_STORES
async def test_workflows_and_unique_calls_can_be_scheduled(app):
    gate, totals, slow_runs = asyncio.Event(), [], []
    number = app.task(asyncio.sleep, name="number")

    @app.task
    async def total(values: list) -> None:
        totals.append(sum(values))

    @app.task
    async def slow() -> None:
        slow_runs.append(1)
        await gate.wait()

    app.schedule("sum", group(number.call(0, n) for n in (1, 2)).then(total), every="100ms")
    app.schedule("slow", slow.options(unique="one").call(), every=0.1)
    async with app.worker(), app.scheduler(), app.scheduler():
        await until(lambda: len(totals) >= 5 and slow_runs)
        assert (set(totals), slow_runs) == ({3}, [1])
        gate.set()
        await until(lambda: len(slow_runs) > 1)


@pytest.mark.on("redis", also=["postgres"])
async def test_a_worker_can_embed_the_scheduler_and_schedules_are_listed(
    admin, cli, start_worker, monkeypatch
):
    monkeypatch.setenv("TICKS", "0.2")
    await start_worker("-B", "-c", 1, app=CLUSTER)

    async def has_run():
        return (await admin.ask("stats"))["total"]

    await until(has_run)
    pulse, nightly = json.loads((await cli("-A", CLUSTER, "schedules", "--json")).stdout)
    assert (pulse["when"], pulse["last"] is not None) == ("every 0.2 s", True)
    assert (nightly["when"], nightly["next"][11:16]) == ("0 3 * * * (Europe/Berlin)", "03:00")
    listing = await cli("-A", CLUSTER, "schedules")
    assert "cluster.number | tests.support.cluster.box" in listing.stdout
    assert "No scheduler is running" not in listing.stderr
