"""Limits on concurrency and rate, across workers."""

import asyncio
import itertools
import time

import pytest

from aqworker import App, ImproperlyConfigured, InvalidArgument, Limit, Queue, TaskRevoked
from tests.support.marks import ANY_STORE, BOTH_STORES, EVERY_STORE
from tests.support.processes import CLUSTER
from tests.support.waiting import lines, results, until, until_state, until_stats

pytestmark = [EVERY_STORE, pytest.mark.slow]


@pytest.fixture
def start_workers(start_worker, monkeypatch):
    monkeypatch.setenv("LIMITS", "1")

    def start(count, **settings):
        flags = ("-c", 2, "--coroutines", 4)
        return asyncio.gather(
            *(start_worker(*flags, app=CLUSTER, **settings) for _ in range(count))
        )

    return start


def most_at_once(spans):
    changes = sorted([*((span[0], 1) for span in spans), *((span[1], -1) for span in spans)])
    return max(itertools.accumulate(change for _, change in changes))


@BOTH_STORES
async def test_three_workers_never_exceed_two_per_key_and_one_backlog_blocks_no_other(
    app, start_workers, log, gate, tmp_path
):
    (open_gate := tmp_path / "open").touch()
    await start_workers(3)
    backlog = [await app.send("pair", [log, gate], limit_key="big") for _ in range(60)]
    await until_stats(app, ready=58)
    keyed = {
        (name, key): [
            await app.send(name, [tmp_path / "others", open_gate], limit_key=key) for _ in range(10)
        ]
        for name in ("pair", "pair_in_pool")
        for key in ("small", 7)
    }
    for jobs in keyed.values():
        assert most_at_once(await results(jobs)) <= 2
    assert len(lines(log)) == 2

    stats = (await app.control.inspect(timeout=20).stats()).values()
    assert sum(each["coroutines"]["active"] for each in stats) == 2
    await until_stats(app, ready=58, unacked=2)
    gate.touch()
    spans = await results(backlog)
    assert (most_at_once(spans), {span[2] for span in spans}, len(lines(log))) == (2, {1}, 60)


@pytest.mark.faults
async def test_a_killed_workers_permits_come_back(app, start_workers, log, gate):
    (doomed,) = await start_workers(1, worker_lease=1)
    jobs = [await app.send("pair", [log, gate]) for _ in range(5)]
    await until(lambda: len(lines(log)) == 2)
    doomed.kill()
    gate.touch()
    await start_workers(1, worker_lease=1)
    assert len(await results(jobs)) == 5


@pytest.mark.faults
@pytest.mark.on("redis", also=["postgres"])
async def test_a_worker_whose_loop_is_blocked_keeps_its_permit(app, start_workers, log, gate):
    (blocked,) = await start_workers(1, worker_lease=0.8)
    first = await app.send("blocking", [log, gate])
    await until(lambda: lines(log))
    await start_workers(1, worker_lease=0.8)
    second = await app.send("blocking", [log, gate], countdown=0.1)
    await blocked.logs("is blocking the event loop")
    assert len(lines(log)) == 1
    gate.touch()
    await results([first, second])


@ANY_STORE
async def test_a_rate_holds_across_workers_for_each_key(app, start_workers):
    await start_workers(2)
    keyed = [
        (time.monotonic(), [await app.send("paced", limit_key=key) for _ in range(20)])
        for key in "ab"
    ]
    for began, jobs in keyed:
        starts, attempts = zip(*await results(jobs), strict=True)
        assert max(starts) - began > 18 / 20
        assert set(attempts) == {1}


async def test_waiting_tasks_can_be_revoked_and_purged(app):
    gate, runs = asyncio.Event(), []

    @app.task(limit=Limit(concurrency=1))
    async def single(number: int) -> None:
        runs.append(number)
        await gate.wait()

    async with app.worker(worker_lease=600):
        running = await single.enqueue(0)
        await until(lambda: runs)
        purged = await single.enqueue(1)
        await until_stats(app, ready=1)
        assert await app.queues.purge() == 1
        *revoked, last = await app.enqueue_many(map(single.call, range(2, 6)))
        await until_stats(app, ready=4)
        await app.control.revoke([job.id for job in revoked], timeout=20)
        gate.set()
        await results([running, last])
    with pytest.raises(TaskRevoked):
        await purged.result()
    assert runs == [0, 5]


@BOTH_STORES
@pytest.mark.parametrize("limit", [None, Limit(rate="1000/s"), Limit(concurrency=5)], ids=repr)
async def test_waiting_tasks_follow_a_limit_that_is_changed_or_removed(make_app, limit):
    old, new, together = make_app(), make_app(), asyncio.Barrier(5)

    @old.task(name="job", limit=Limit(concurrency=1))
    async def before() -> None:
        await asyncio.Event().wait()

    @new.task(name="job", limit=limit)
    async def after() -> None:
        await together.wait()

    async with old.worker(worker_lease=1, worker_shutdown_timeout=0.01):
        first = await before.enqueue()
        await until_state(first, "STARTED")
        jobs = await old.enqueue_many([before.call()] * 10)
        await until_stats(old, ready=10)
    await first.revoke()  # so that no newcomer tells the gate of the change
    async with new.worker(worker_lease=2):
        await results(jobs)


async def test_waiting_tasks_get_their_permits_by_priority(make_app):
    app = make_app(task_queues=[Queue("default", priorities=2)])
    gate, runs = asyncio.Event(), []

    @app.task(limit=Limit(concurrency=1))
    async def single(name: str) -> None:
        runs.append(name)
        await gate.wait()

    async with app.worker():
        await single.enqueue("first")
        await until(lambda: runs)
        jobs = [await single.options(priority=n).enqueue(f"level {n}") for n in (0, 1)]
        await until_stats(app, ready=2)
        gate.set()
        await results(jobs)
    assert runs == ["first", "level 1", "level 0"]


@pytest.mark.on("sqlite", "redis", also=["postgres"])
async def test_a_purged_backlog_keeps_no_turns_under_a_rate(app):
    @app.task(limit=Limit(rate="1/s"))
    async def paced() -> None: ...

    async with app.worker():
        first, *_ = await app.enqueue_many([paced.call()] * 200)
        await first.result(20)
        assert await app.queues.purge() > 150
        await (await paced.enqueue()).result(30)


@pytest.mark.on("amqp")
async def test_without_a_store_unique_and_limit_raise_at_once(app):
    free = app.task(asyncio.sleep, name="free")
    limited = app.task(asyncio.sleep, name="limited", limit=Limit(rate="1/s"))
    for attempt in (
        free.options(unique="a").enqueue(0),
        limited.enqueue(0),
        app.worker().__aenter__(),
    ):
        with pytest.raises(ImproperlyConfigured, match="needs a store"):
            await attempt
    with pytest.raises(InvalidArgument, match="has no Limit"):
        await free.options(limit_key="a").enqueue(0)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: Limit(rate="5/fortnight"), "Limit: rate must be a rate"),
        (lambda: Limit(concurrency=0), "Limit: concurrency"),
        (Limit, "needs a concurrency or a rate"),
        (lambda: Queue("mail", priorities=11), "from 1 to 10"),
        (lambda: App(task_queues=["a", Queue("a", 2)]), "twice"),
        (lambda: App(task_routes={"a": {"exchange": "x"}}), "task_routes must give"),
    ],
)
def test_a_bad_declaration_names_the_cause(declare, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        declare()
