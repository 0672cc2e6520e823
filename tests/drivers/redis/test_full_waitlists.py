"""A full Redis takes no new keyed job, and lets workers finish all that it has taken."""

import pytest
import redis

from aqworker import (
    App,
    Debounce,
    EnqueueFailed,
    Limit,
    RateLimited,
    Retry,
    StepFailure,
    current_job,
    group,
)
from tests.support.waiting import results, until, until_letters, until_stats

pytestmark = [pytest.mark.on("redis"), pytest.mark.slow]


@pytest.fixture
def server(own_redis, kind):
    return own_redis()


@pytest.fixture
async def app(server):
    async with App(broker=server.url, worker_shutdown_timeout=1) as app:
        yield app


def fill(server):
    server.call("CONFIG", "SET", "maxmemory", 1)


def contents(server):
    """A queue's list of claims is left out: it only tells a purge where to look, and expires."""
    with redis.Redis.from_url(server.url) as client:
        return {key: client.dump(key) for key in client.scan_iter() if b":claims:" not in key}


async def echo(number: int) -> int:
    return number


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ordered_by": "key"},
        {"fair_by": "key", "countdown": 60},
        {"limit_key": "key", "unique": "new"},
        {"ordered_by": "key", "id": "chosen"},
        {"debounce": Debounce("burst", 60)},
    ],
    ids=lambda options: "+".join(options) or "limit",
)
@pytest.mark.parametrize("ignore_result", [False, True])
async def test_a_keyed_enqueue_is_refused_and_writes_nothing(server, app, options, ignore_result):
    task = app.task(echo, limit=Limit(concurrency=1), ignore_result=ignore_result)
    await task.options(ordered_by="key").enqueue(0)
    await task.options(debounce=Debounce("burst", 60)).enqueue(0)
    before = contents(server)
    fill(server)
    with pytest.raises(EnqueueFailed, match=r"maxmemory.*not enqueued") as caught:
        await task.options(**options).enqueue(1)
    assert not caught.value.outcome_unknown
    await until(lambda: contents(server) == before)  # a withdrawn claim expires in a millisecond

    server.call("CONFIG", "SET", "maxmemory", 0)
    await task.options(**options).enqueue(1)
    assert contents(server) != before


async def test_keyed_jobs_drain_however_they_end(server, app):
    ends = {"retry": OSError(), "slow down": RateLimited(0.01), "fail": KeyError()}

    @app.task(limit=Limit(concurrency=1, rate="1000/s"), retry=Retry(2, backoff=0, on=OSError))
    async def shaky(how: str) -> str:
        if error := ends.pop(how, None):
            raise error
        return how

    ordered = shaky.options(ordered_by="key")
    failing, *others = [await ordered.enqueue(how) for how in ("fail", "retry", "slow down")]
    others.append(await shaky.options(countdown=0.05).enqueue("late"))
    others.append(await app.task(echo, acks_late=False).options(fair_by="key").enqueue(1))
    fill(server)
    async with app.worker():
        assert await results(others) == ["retry", "slow down", "late", 1]
        assert [letter.id for letter in await until_letters(app)] == [failing.id]
        await until_stats(app, ready=0, unacked=0, delayed=0)


async def test_a_limited_job_that_comes_through_the_broker_runs(server, app):
    async with App(broker=server.url) as sender:
        id = (await sender.send("limited", [1])).id
    task = app.task(echo, name="limited", limit=Limit(concurrency=1))
    fill(server)
    async with app.worker():
        assert await task.job(id).result(10) == 1


async def test_a_workflow_goes_on_to_and_from_keyed_steps(server, app):
    plain = app.task(echo, name="plain")
    limited = app.task(echo, name="limited", limit=Limit(concurrency=1))

    @app.task
    async def total(numbers: list[int]) -> int:
        return sum(numbers)

    chain = await plain.call(1).then(limited).then(limited).then(plain).enqueue()
    fan_in = await group(limited.call(1), limited.call(2)).then(total).enqueue()
    fill(server)
    async with app.worker():
        assert await results([chain, fan_in], 10) == [1, 3]


async def test_a_keyed_step_that_fails_has_its_error_task_run(server, app):
    told = []

    @app.task(limit=Limit(concurrency=1))
    async def fail() -> None:
        raise OSError

    @app.task(limit=Limit(concurrency=1))
    async def alert(failure: StepFailure) -> None:
        told.append(failure.type)

    await fail.call().on_error(alert).enqueue()
    fill(server)
    async with app.worker():
        assert await until(lambda: told) == ["OSError"]


async def test_a_durable_job_is_woken_and_lets_its_order_go_on(server, app):
    @app.task
    async def nap(number: int) -> int:
        await current_job().sleep("nap", 0.2)
        return number

    jobs = [await nap.options(ordered_by=key).enqueue(1) for key in ("key", "key", None)]
    fill(server)
    async with app.worker():
        assert await results(jobs, 10) == [1] * 3
