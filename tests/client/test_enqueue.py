import asyncio
import math
import threading
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from aqworker import App, EnqueueFailed, InvalidArgument, PayloadTooLarge, TaskFailed, current_job
from tests.support.marks import EVERY_BROKER, WITH_AND_WITHOUT_STORE
from tests.support.servers import free_port
from tests.support.waiting import results, until, until_stats


@EVERY_BROKER
async def test_enqueue_many_returns_jobs_in_order(app, echo):
    jobs = await app.enqueue_many(echo.call(number) for number in range(1200))
    await until_stats(app, ready=1200)
    async with app.worker():
        assert await results(jobs) == list(range(1200))
    assert await app.enqueue_many([]) == []


async def test_one_invalid_call_stops_a_whole_batch_before_anything_is_sent(make_app):
    app = make_app(max_message_size="2 KiB")
    task = app.task(lambda: None, name="nothing")
    with pytest.raises(PayloadTooLarge):
        await app.enqueue_many([task.call(), task.options(stamps={"a": "x" * 3000}).call()])
    with pytest.raises(InvalidArgument, match="takes calls"):
        await app.enqueue_many([task.call(), task])
    with pytest.raises(InvalidArgument, match="another app"):
        await make_app().enqueue_many([task.call()])
    assert (await app.queues.stats())["default"].ready == 0


@EVERY_BROKER
async def test_a_message_just_under_the_default_limit_arrives_and_one_over_is_refused(app, echo):
    with pytest.raises(PayloadTooLarge, match="'value' is too large"):
        await echo.enqueue("x" * (8 * 2**20 + 1))
    large = "x" * (8 * 2**20 - 1000)
    async with app.worker():
        assert await (await echo.enqueue(large)).result(30) == large


@pytest.mark.on("redis")
async def test_concurrent_enqueues_share_a_round_trip(proxy, app, echo):
    await echo.enqueue("connect")
    before = proxy.requests
    await asyncio.gather(*(echo.enqueue(number) for number in range(100)))
    assert proxy.requests - before <= 3
    await until_stats(app, ready=101)


@pytest.mark.on("postgres")
async def test_concurrent_and_deferred_enqueues_share_a_commit(app, echo, postgres_server):
    await asyncio.gather(*(echo.enqueue(number) for number in range(100)))
    async with app.deferred():
        for number in range(10):
            await echo.enqueue(number)
    for table in ("messages", "entries"):
        commits = f"SELECT count(*) FROM aqworker.{table} GROUP BY xmin::text ORDER BY 1"
        assert postgres_server.call(commits) == [(10,), (50,), (50,)]  # a large batch is halved


@EVERY_BROKER
async def test_cancelling_callers_does_not_affect_those_that_share_their_batch(app, echo):
    await echo.enqueue("connect")
    for turns in range(1, 8):
        callers = [asyncio.create_task(echo.enqueue(number)) for number in range(10)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for caller in callers[::2]:
            caller.cancel()
        survivors = await asyncio.gather(*callers[1::2])
        await asyncio.wait(callers)
    async with app.worker():
        assert await results(survivors) == [1, 3, 5, 7, 9]


@EVERY_BROKER
async def test_options_reach_the_task(app):
    @app.task
    async def describe() -> tuple:
        job = current_job()
        return job.id, job.queue, dict(job.stamps), time.time()

    eta = datetime.now(UTC) + timedelta(seconds=0.4)
    stamps = {"tenant": 7, "tags": ["a", "b"]}
    sender = describe.options(queue="späť {1}", stamps=stamps).options(id="ид/1\n", eta=eta)
    async with app.worker(queues=["späť {1}"]):
        *seen, ran_at = await (await sender.enqueue()).result(20)
    assert seen == ["ид/1\n", "späť {1}", stamps]
    assert ran_at >= eta.timestamp()


@pytest.mark.on("redis", "amqp", also=["postgres"])
@pytest.mark.parametrize("skew", [-300, 300])
async def test_a_countdown_does_not_depend_on_the_senders_clock(app, echo, monkeypatch, skew):
    real = time.time
    sent = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + skew)
        job = await echo.options(countdown=0.4).enqueue(1)
    async with app.worker():
        await job.result(20)
    assert time.monotonic() - sent >= 0.4


@pytest.mark.parametrize("zone", ["XXX-14", "XXX+12"])
async def test_a_countdown_does_not_depend_on_the_senders_zone(app, echo, monkeypatch, zone):
    sent = time.monotonic()
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            job = await echo.options(countdown=0.4, expires=600).enqueue(1)
    finally:
        time.tzset()
    async with app.worker():
        await job.result(20)
    assert time.monotonic() - sent >= 0.4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"countdown": -math.inf}, "'countdown' must be a duration"),
        ({"countdown": math.nan}, "'countdown' must be a duration"),
        ({"countdown": True}, "'countdown' must be a duration"),
        ({"expires": math.inf}, "'expires' must be a duration"),
        ({"eta": datetime(2030, 1, 1)}, "'eta' has no time zone"),
        ({"expires": datetime(2030, 1, 1)}, "'expires' has no time zone"),
        ({"eta": 5}, "'eta' must be a datetime"),
        ({"eta": datetime.now(UTC), "countdown": 1}, "not both"),
        ({"queue": ""}, "'queue' must be 1 to 200 bytes"),
        ({"id": "é" * 101}, "'id' must be 1 to 200 bytes"),
        ({"id": 5.0}, "'id' must be a str"),
        ({"stamps": {"a": {"b": 1}}}, "'stamps' can hold only"),
        ({"stamps": {"a": math.nan}}, "'stamps' can hold only"),
        ({"countdwon": 1}, "Did you mean 'countdown'"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    task = App().task(lambda: None, name="nothing")
    with pytest.raises(InvalidArgument, match=cause):
        task.options(**options)


@WITH_AND_WITHOUT_STORE
async def test_send_needs_no_import_and_the_worker_applies_the_annotations(app, make_app):
    @app.task(name="shop.price")
    async def price(amount: Decimal, on: datetime) -> tuple:
        return amount, on

    moment = datetime(2030, 1, 1, tzinfo=UTC)
    stranger = make_app()
    async with app.worker(task_unknown_grace=0):
        job = await stranger.send("shop.price", ["1.50"], {"on": moment})
        assert await job.result(20) == (Decimal("1.50"), moment)
        with pytest.raises(TaskFailed, match="missing a required argument: 'on'"):
            await (await stranger.send("shop.price", ["1"])).result(20)
    with pytest.raises(InvalidArgument, match=r"'amount' must be decimal\.Decimal"):
        await app.send("shop.price", ["cheap", moment])
    with pytest.raises(InvalidArgument, match="args must be a list"):
        await app.send("shop.price", "1.50")


async def test_enqueue_sync_works_from_many_threads(app, echo):
    jobs = {}

    def send(number):
        jobs[number] = echo.enqueue_sync(number)

    threads = [threading.Thread(target=send, args=[number]) for number in range(10)]
    for thread in threads:
        thread.start()
    await until(lambda: len(jobs) == 10)
    async with app.worker():
        assert await results(jobs.values()) == list(jobs)


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
async def test_an_unreachable_broker_gives_one_clear_error(scheme):
    app = App(broker=f"{scheme}://user:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(EnqueueFailed, match=r"cannot reach .*user:\*\*\*@.* enqueued") as caught:
        await app.send("anything")
    assert not caught.value.outcome_unknown
    await app.close()


@pytest.mark.on("redis", "amqp", "amqp+store", also=["postgres"])
async def test_a_silent_broker_gives_an_unknown_outcome_and_the_next_call_works(proxy, make_app):
    await make_app().send("anything")  # creating the queue can take longer than the timeout
    app = make_app(broker_connection_timeout=1)
    await app.send("anything")
    await until_stats(app, ready=2)  # PostgreSQL's doorbell may be using the only connection
    proxy.swallow(requests=False)
    with pytest.raises(EnqueueFailed, match="outcome is unknown") as caught:
        await app.send("anything")
    assert len(caught.value.unconfirmed) == 1

    async def accepted():
        try:
            return await app.send("anything")
        except EnqueueFailed:  # without a store, the reply channel has to be found silent too
            assert app.conf.store is None

    await until(accepted)


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_a_connection_that_dropped_while_idle_costs_no_error(proxy, app, echo):
    await echo.enqueue(1)
    proxy.cut()
    await until(lambda: proxy.connections == 0)
    await echo.enqueue(2)
    await until_stats(app, ready=2)


@pytest.mark.on("amqp")
async def test_with_the_store_down_nothing_is_sent(make_app):
    app = make_app(store_url=f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(EnqueueFailed, match="The task was not enqueued"):
        await app.send("anything")
    assert (await app.queues.stats())["default"].ready == 0


async def test_synchronous_code_sends_by_name_and_in_batches(app, double):
    def view():
        return [app.send_sync(double.name, [1]), *app.enqueue_many_sync(map(double.call, (2, 3)))]

    jobs = await asyncio.to_thread(view)
    async with app.worker():
        assert [await job.result(20) for job in jobs] == [2, 4, 6]
