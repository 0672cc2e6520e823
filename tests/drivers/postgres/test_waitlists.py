"""What PostgreSQL's waitlists do beyond the contract, mostly with several connections at once."""

import asyncio
import itertools
import random
from collections import Counter, defaultdict

import asyncpg
import pytest

from aqworker import BrokerUnavailable
from aqworker.drivers.postgres import floor
from aqworker.drivers.postgres.store import waitlists
from aqworker.drivers.waitlists import HORIZON, PATIENCE, Change, LimitTerms
from tests.drivers.test_waitlists_contract import (
    ELSEWHERE,
    ONE_AT_A_TIME,
    QUEUE,
    SLOW,
    Process,
    waiter,
)
from tests.support.drivers import LANE
from tests.support.waiting import until

pytestmark = pytest.mark.on("postgres")


@pytest.fixture
async def workers(make_backend):
    workers = [Process(make_backend()) for _ in range(4)]
    await asyncio.gather(*(each.lists.take_lease(lambda: None) for each in workers))
    return workers


async def test_the_schema_has_the_contracts_times(workers, postgres_server):
    query = "SELECT aqworker.horizon(), aqworker.patience()"
    assert postgres_server.call(query) == [(HORIZON, PATIENCE)]


@pytest.mark.usefixtures("no_deadlocks")
async def test_racing_workers_keep_order_and_limits_and_strand_no_job(workers):
    terms = dict.fromkeys(["task", "other"], LimitTerms("limit", 2, 0))
    running, ended, places = Counter(), defaultdict(list), {}

    async def send(number, process):
        chance = random.Random(number)
        for n in range(30):
            key, gate = f"{number}.{n % 3}", chance.choice("ab")
            places[job := f"{key}.{n}"] = (key, gate, n)
            where = {"lane": [LANE, ELSEWHERE][number % 2], "task": chance.choice([*terms])}
            await process.put(job, sequence=key, limit_key=gate, **where)

    async def work(process):
        while sum(map(len, ended.values())) < 120:
            jobs = await process.jobs(3, terms, [QUEUE, "elsewhere"])
            running.update(places[job][1] for job in jobs)
            assert max(running.values(), default=0) <= 2
            await process.count()  # the others get a round trip in which to barge in
            for key, gate, n in map(places.get, jobs):
                running[gate] -= 1
                ended[key].append(n)
            await process.settle(Change.END, *jobs)

    async with asyncio.timeout(30):
        await asyncio.gather(*itertools.starmap(send, enumerate(workers)), *map(work, workers))
    assert sorted(ended.values()) == [[*range(n, 30, 3)] for n in range(3) for _ in workers]


async def test_racing_workers_get_only_the_places_and_starts_that_there_are(workers):
    for key, terms in enumerate([ONE_AT_A_TIME, SLOW] * 5):
        await workers[0].put(*(f"{key}.{n}" for n in range(4)), limit_key=str(key))
        taken = await asyncio.gather(*(each.jobs(1, terms) for each in workers))
        assert [*itertools.chain(*taken)] == [f"{key}.0"]
        await workers[0].purge()


async def test_a_request_that_was_given_up_takes_nothing_once_the_holds_have_been_read(
    workers, postgres_server, conf
):
    one = workers[0]
    await one.put("job")
    blocker = await asyncpg.connect(postgres_server.url)
    async with blocker.transaction():
        await blocker.execute("SELECT aqworker.lock_waitlists($1)", conf["namespace"])
        asking = asyncio.create_task(one.take())
        await until(lambda: postgres_server.call("SELECT 1 FROM pg_locks WHERE NOT granted"))
        asking.cancel()
        await asyncio.wait([asking])
        await until(lambda: not postgres_server.call("SELECT 1 FROM pg_locks WHERE NOT granted"))
    await blocker.close()
    assert await one.lists.held() == []

    one._numbers = itertools.count(1)  # as if the network now delivered that request
    with pytest.raises(BrokerUnavailable):
        await one.take()
    assert await one.jobs() == ["job"]


async def test_a_request_with_nothing_to_take_waits_for_no_put_and_misses_none(
    workers, postgres_server, conf, monkeypatch
):
    monkeypatch.setattr(floor, "_SHARE", 1e-12)  # so that scans start from the floor
    monkeypatch.setattr(floor, "_RECENT_PAUSE", 3600)
    one = workers[0]
    for _ in range(3):
        await one.take()
    sender = await asyncpg.connect(postgres_server.url)
    async with sender.transaction():
        put = """SELECT aqworker.put_keyed($1, '{job}', '{NULL}', '{0}', '{0}', '{body}', '{0}',
            $2, $3, '{task}', '{""}', '{""}', '{""}', '{""}')"""
        await sender.execute(put, conf["namespace"], [QUEUE], [LANE.track])
        assert await one.jobs() == []
    await sender.close()
    assert await one.jobs() == ["job"]


async def test_a_queue_is_counted_page_by_page(workers, monkeypatch):
    monkeypatch.setattr(waitlists, "_COUNTED_AT_ONCE", 2)
    one = workers[0]
    await one.put(*"abc", *(waiter(f"{key}{n}", sequence=key) for key in "xy" for n in range(3)))
    await one.take(1)
    assert await one.count() == (4, 1, 4)
