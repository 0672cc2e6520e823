import asyncio
import os
import sys
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from aqworker import (
    App,
    ImproperlyConfigured,
    InvalidArgument,
    Limit,
    Retry,
    TaskFailed,
    TaskRevoked,
    WouldDeadlock,
    current_job,
    group,
)
from aqworker.testing import Harness
from tests.support import processes, sample
from tests.support.servers import free_port
from tests.support.waiting import until_state


@dataclass
class Order:
    number: int


@pytest.fixture
def aqworker_app():
    return App(broker=f"amqp://127.0.0.1:{free_port()}", control_queue_durable=True)


@pytest.fixture
def app(harness):
    return harness.app


async def test_it_shows_what_was_enqueued_and_runs_nothing_until_told(app, harness):
    @app.task(time_limit=5, rate_limit="1/h")
    def ship(order: Order, *, fast: bool) -> int:
        app.tasks["mail"].options(queue="undeclared").enqueue_sync(f"shipped {order.number}")
        return order.number

    @app.task(name="mail")
    async def mail(text: str) -> None: ...

    jobs = [await ship.options(stamps={"by": "me"}).enqueue(Order(n), fast=True) for n in (7, 8)]
    first = harness.enqueued()[0]
    assert (first.id, first.args, first.kwargs) == (jobs[0].id, (Order(7),), {"fast": True})
    assert (first.stamps, (await jobs[0].status()).state) == ({"by": "me"}, "PENDING")
    await harness.drain()
    assert [await job.result(0) for job in jobs] == [7, 8]
    assert sorted(job.args for job in harness.enqueued(mail)) == [("shipped 7",), ("shipped 8",)]
    assert (await app.job(harness.enqueued("mail")[0].id).status()).state == "SUCCESS"
    with pytest.raises(InvalidArgument, match="order"):
        await ship.enqueue(7, fast=True)


async def test_a_drain_finishes_workflows_and_limited_tasks(app, harness):
    @app.task(limit=Limit(concurrency=1))
    async def square(x: int) -> int:
        return x * x

    @app.task
    def total(parts: list[int]) -> int:
        return sum(parts)

    job = await group(map(square.call, range(10))).then(total).enqueue()
    await harness.drain()
    assert await job.result(0) == 285
    assert len(harness.enqueued()) == 11


async def test_the_clock_moves_past_delays_retries_and_expiry_in_order(app, harness):
    start, seen = datetime.now(UTC), []

    @app.task(retry=Retry(3, backoff="1h", max_backoff="1 day", jitter=False))
    async def flaky(name: str) -> None:
        seen.append((name, round((datetime.now(UTC) - start) / timedelta(minutes=30)) / 2))
        assert name == "delayed" or current_job().attempt == 3

    await flaky.enqueue("retried")
    await flaky.options(countdown="2h").enqueue("delayed")
    late = await flaky.options(countdown="30 min", expires="75 min").enqueue("expired")
    await harness.advance("59 min")
    assert seen == [("retried", 0), ("expired", 0.5)]
    await harness.advance(start + timedelta(hours=4))
    assert seen[2:] == [("retried", 1), ("delayed", 2), ("retried", 3)]
    assert len(harness.enqueued()) == 3
    with pytest.raises(TaskRevoked):
        await late.result(0)


async def test_each_tick_of_each_schedule_runs_at_its_time(app, harness):
    hours = []

    @app.task
    async def note(name: str) -> None:
        hours.append((name, datetime.now(UTC).hour))

    app.schedule("nightly", note.call("nightly"), cron="0 3 * * *")
    app.schedule("hourly", note.call("hourly"), every="1h")
    await harness.advance("1 day")
    assert sorted(hours) == [*(("hourly", hour) for hour in range(24)), ("nightly", 3)]


async def test_schedules_can_be_skipped_or_chosen(app, harness):
    seen = []
    note = app.task(lambda name: seen.append(name), name="note")
    app.schedule("pulse", note.call("pulse"), every="1s")
    app.schedule("nightly", note.call("nightly"), cron="0 3 * * *")
    await note.options(countdown="2 days").enqueue("delayed")
    await harness.advance("3 days", schedules=False)
    assert seen == ["delayed"]
    await harness.advance("2 days", schedules=["nightly"])
    assert seen == ["delayed", "nightly", "nightly"]
    with pytest.raises(InvalidArgument, match="Did you mean 'nightly'"):
        await harness.advance("1 day", schedules="nigthly")


@pytest.mark.parametrize("starts_a_task", [True, False])
async def test_the_timeout_bounds_a_whole_advance(app, harness, starts_a_task):
    work = app.task(asyncio.sleep).call(0) if starts_a_task else group()
    app.schedule("pulse", work, every="1s")
    async with harness.worker(), asyncio.timeout(30):
        harness.timeout, said = "200 ms", ""
        while "had ticked" not in said:  # on a busy machine, the time can run out before a tick
            with pytest.raises(TimeoutError, match="advance took over") as caught:
                await harness.advance("300 days")
            said = str(caught.value)
    assert "'pulse' had ticked" in said
    assert "schedules=False" in said


async def test_the_timeout_bounds_the_start_of_the_worker(app, harness):
    @app.resource
    async def database():
        await asyncio.Event().wait()
        yield

    harness.timeout = 0.05
    for wait in (harness.drain, harness.worker().__aenter__):
        with pytest.raises(TimeoutError, match="had not started"):
            await wait()


async def test_another_services_task_is_left_waiting_however_far_the_clock_moves(app, harness):
    job = await app.send("billing.charge")
    await harness.advance("3 days")
    assert (await job.status()).state == "PENDING"


async def test_a_job_with_arguments_that_its_task_does_not_take_fails_the_drain(app, harness):
    @app.task(name="ship")
    async def ship(order: Order) -> None: ...

    foreign = await app.send("billing.charge")
    job = await app.task(lambda: {"id": 1}, name="find").call().then(ship).enqueue()
    with pytest.raises(TaskFailed, match="missing required field `number`"):
        await harness.drain()
    assert [(await each.status()).state for each in (job, foreign)] == ["FAILURE", "PENDING"]


async def test_waiting_for_a_result_with_nothing_to_run_the_job_fails_with_advice(app, harness):
    harness.timeout = 0.05
    job = await app.task(lambda: 7, name="seven").enqueue()
    async with asyncio.timeout(30):
        with pytest.raises(WouldDeadlock, match=r"Call harness\.drain\(\) first"):
            await job.result()
        with pytest.raises(WouldDeadlock, match="nothing is running jobs"):
            await asyncio.to_thread(job.result_sync)
    harness.timeout = 30
    assert await asyncio.gather(job.result(), harness.drain()) == [7, None]


async def test_a_wait_can_outlast_the_timeout_while_a_worker_runs(app, harness):
    sleep = app.task(asyncio.sleep)
    async with harness.worker():
        harness.timeout = 0.01
        job = await sleep.enqueue(0.1, "slept")
        assert await job.result() == "slept"


async def test_a_job_under_an_alias_is_listed_and_run_as_its_tasks(app, harness):
    job = await app.send("old", countdown="1 day")
    task = app.task(lambda: 7, name="new", aliases=["old"])
    assert [each.id for each in harness.enqueued(task)] == [job.id]
    await harness.advance("25h")
    assert await job.result(0) == 7


def test_a_task_can_wait_for_another_and_a_sync_test_can_read_the_result(app, harness):
    harness.app.conf.worker_coroutines = 1
    child = app.task(lambda n: n * 2, name="child")

    @app.task
    async def parent(n: int) -> int:
        return await (await (parent if n else child).enqueue(n - 1)).result()

    job = parent.enqueue_sync(2)
    harness.drain_sync()
    assert job.result_sync(0) == -2


async def test_a_failure_is_raised_once_unless_it_is_expected(app, harness):
    @app.task
    async def fail() -> None:
        raise LookupError("no such order")

    await fail.enqueue()
    with pytest.raises(TaskFailed, match="no such order"):
        await harness.drain()
    await fail.enqueue()
    await harness.drain(check=False)
    await harness.drain()
    assert len(await app.dead_letters.list()) == 2


async def test_a_replaced_resource_is_not_opened(app, harness):
    @app.resource
    def database():
        raise OSError("no server here")
        yield

    @app.task
    def ask() -> str:
        return database.get()

    harness.replace(database, "fake")
    job = await ask.enqueue()
    await harness.drain()
    assert await job.result(0) == "fake"
    harness.processes = True
    with pytest.raises(InvalidArgument, match="cannot be replaced in other processes"):
        await harness.drain()


async def test_a_misspelled_name_and_a_worker_on_the_real_broker_are_refused(tmp_path):
    app = App(broker=f"sqlite:///{tmp_path}/real.db")
    app.task(asyncio.sleep, name="sleep")
    async with app, app.worker():
        with pytest.raises(ImproperlyConfigured, match="real broker"):
            Harness(app).__enter__()
    with Harness(app) as harness, pytest.raises(InvalidArgument, match="Did you mean 'sleep'"):
        harness.enqueued("slep")


async def test_a_running_job_can_be_watched_and_one_that_hangs_is_named(app, harness):
    @app.task
    async def hang() -> None:
        await asyncio.Event().wait()

    async with harness.worker():
        job = await hang.enqueue()
        await until_state(job, "STARTED")
        await job.revoke(terminate=True)
        await harness.drain()
        await until_state(await hang.enqueue(), "STARTED")
        harness.timeout = 0.05
        with pytest.raises(TimeoutError, match=r"Running: .*hang"):
            await harness.drain()


def test_a_sync_test_leaves_the_app_and_the_clock_as_they_were(aqworker_app):
    app, runs = aqworker_app, []
    task = app.task(lambda: runs.append(1), name="task", time_limit=5)
    app.schedule("pulse", task.call(), every="1s")
    before = (app.conf.broker_url, task.spec)
    for count in (1, 2):
        with Harness(app) as harness:
            task.options(countdown="1 week").enqueue_sync()
            harness.drain_sync()
            assert len(runs) == count - 1
            harness.advance_sync("1 week", schedules=False)
            assert (len(runs), len(harness.enqueued())) == (count, 1)
            moved = time.time()
        assert time.time() < moved - 86_400
    assert (app.conf.broker_url, task.spec) == before


@pytest.mark.slow
async def test_the_real_pool_can_be_had():
    async with Harness(sample.app, processes=True) as harness:
        job = await sample.pid.enqueue()
        await harness.drain()
        assert await job.result(0) != os.getpid()


@pytest.mark.slow
async def test_pytest_finds_the_fixture_and_the_only_app(tmp_path):
    (tmp_path / "test_shop.py").write_text(
        "from aqworker import App\n"
        "task = App().task(lambda: None, name='task')\n"
        "def test_it(harness):\n"
        "    task.enqueue_sync()\n"
        "    harness.drain_sync()\n"
        "    assert len(harness.enqueued(task)) == 1\n"
    )
    done = await processes.run(sys.executable, "-m", "pytest", cwd=tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "settings",
    [
        {"broker": "redis://127.0.0.1:1", "redis_min_replicas": 1},
        {"broker": "amqp://127.0.0.1:1", "control_queue_durable": True},
        {"broker": "amqp://127.0.0.1:1", "store": "redis://127.0.0.1:1"},
    ],
)
async def test_what_concerns_the_real_servers_is_set_aside(settings):
    def credentials():
        raise AssertionError("a test must not fetch real credentials")

    app = App("shop", broker_credentials=credentials, store_credentials=credentials, **settings)

    @app.task
    async def greet() -> str:
        return "hello"

    async with Harness(app) as harness:
        job = await greet.enqueue()
        await harness.drain()
        assert await job.result(0) == "hello"


async def test_a_revoked_job_stays_revoked_however_far_the_clock_jumps(harness):
    ran = []

    @harness.app.task
    async def remind() -> None:
        ran.append(True)

    job = await remind.options(countdown="2d").enqueue()
    chain = await remind.options(countdown="2d").call().then(remind.call()).enqueue()
    await harness.app.control.revoke([job.id, chain.id])
    await harness.advance("3d")
    assert ran == []


async def test_a_paused_queue_is_left_alone_until_it_is_resumed(app, harness, note, ran):
    @app.task
    async def trip_breaker() -> None:
        await app.queues.pause("billing")
        await note.options(queue="billing").enqueue("ready")

    await note.options(queue="billing", countdown=60).enqueue("delayed")
    await trip_breaker.enqueue()
    await harness.drain()
    await harness.advance("1h")
    assert ran == []
    await app.queues.resume("billing")
    await harness.drain()
    assert sorted(ran) == ["delayed", "ready"]


async def test_a_wait_that_a_pause_holds_up_names_the_queue(app, harness, note):
    await app.queues.pause("default")
    job = await note.enqueue("late")
    harness.timeout = 0.05
    with pytest.raises(WouldDeadlock, match=r"paused queue .*: 'default'"):
        await job.result()
