"""Coroutine tasks that wait for other jobs give up their slots."""

import asyncio

import pytest

from aqworker import SoftTimeLimitExceeded, TaskFailed, TaskRevoked, group
from tests.support.marks import EVERY_BROKER
from tests.support.waiting import results, until, until_stats


@pytest.fixture
def descend(app):
    @app.task
    async def descend(depth: int, ballast: str = "") -> int:
        if depth == 0:
            return 0
        return await (await descend.enqueue(depth - 1, ballast)).result() + 1

    return descend


@pytest.fixture
def opened():
    return asyncio.Event()


@pytest.fixture
def hold(app, ran, opened):
    @app.task
    async def hold(name: str) -> str:
        ran.append(name)
        await opened.wait()
        return name

    return hold


async def coroutines(app):
    (stats,) = (await app.control.inspect().stats()).values()
    return stats["coroutines"]


async def until_waiting(app, count):
    async def reached():
        return (await coroutines(app))["waiting"] == count

    await until(reached)


@EVERY_BROKER
async def test_a_backlog_of_parents_ahead_of_their_children_ends(app, descend, caplog):
    jobs = await app.enqueue_many(descend.call(1) for _ in range(250))
    async with app.worker():
        assert await results(jobs) == [1] * 250
    assert not caplog.records


@pytest.mark.on("redis", also=["sqlite", "amqp"])
async def test_nested_parents_beyond_the_bound_take_turns_and_none_fails(app, descend, caplog):
    jobs = await app.enqueue_many(descend.call(3) for _ in range(30))
    settings = {"worker_coroutines": 2, "worker_max_waiting": 40, "worker_prefetch_multiplier": 1}
    async with app.worker(**settings):
        assert await results(jobs) == [3] * 30
    assert caplog.text.count("go to the back of their queue") == 1


@pytest.mark.on("redis", also=["amqp"])
async def test_waiting_parents_have_a_bound_in_bytes_apart_from_the_prefetch(app, double):
    waiting, sizes = set(), []

    @app.task
    async def parent(number: int, ballast: str) -> int:
        waiting.add(number)
        sizes.append(len(waiting))
        try:
            return await (await double.enqueue(number)).result()
        finally:
            waiting.remove(number)

    jobs = await app.enqueue_many(parent.call(x, "x" * 10_000) for x in range(12))
    async with app.worker(worker_prefetch_bytes=35_000):
        assert await results(jobs) == list(range(0, 24, 2))
    assert max(sizes) <= 6


async def test_every_way_of_waiting_frees_the_only_slot(app, make_app, double):
    other = make_app()

    @app.task
    async def parent() -> list:
        async def twice(x):
            return await (await double.enqueue(await (await double.enqueue(x)).result())).result()

        async with asyncio.TaskGroup() as subtasks:
            both = [subtasks.create_task(twice(x)) for x in (1, 2)]
        return [
            [each.result() for each in both],
            await asyncio.gather(twice(3), twice(4)),
            await (await group(double.call(x) for x in (1, 2)).enqueue()).result(),
            await (await double.call(1).then(double).enqueue()).result(timeout=20),
            [each.state async for each in (await double.enqueue(1)).watch()][-1].value,
            await (await other.send(double.name, [5])).result(),
        ]

    async with app.worker(worker_coroutines=1, worker_prefetch_multiplier=1):
        job = await parent.enqueue()
        assert await job.result(20) == [[4, 8], [12, 16], [2, 4], 4, "SUCCESS", 10]


async def test_a_parent_goes_on_only_in_a_slot_and_ahead_of_new_tasks(app, hold, note, ran, opened):
    child = await note.options(queue="elsewhere").enqueue("child")

    @app.task
    async def parent() -> None:
        await child.result()
        ran.append("parent")

    async with app.worker(queues=["default"], worker_coroutines=1) as worker:
        job = await parent.enqueue()
        await until_waiting(app, 1)
        jobs = [job, await hold.enqueue("hold"), await note.enqueue("new")]
        await until(lambda: ran and worker.parts.held_runs.reserved())
        assert await coroutines(app) == {"max": 1, "active": 1, "waiting": 1}
        (active,) = (await app.control.inspect().active()).values()
        assert [each["id"] for each in active] == [each.id for each in jobs[:2]]
        async with app.worker(queues=["elsewhere"], hostname="other"):
            await until(lambda: not worker.parts.held_runs.waits.room.seated)
        assert ran == ["hold", "child"]
        opened.set()
        await results(jobs)
        assert await coroutines(app) == {"max": 1, "active": 0, "waiting": 0}
    assert ran == ["hold", "child", "parent", "new"]


async def test_parents_that_keep_a_lock_while_they_wait_can_come_back(app, double):
    lock = asyncio.Lock()

    @app.task
    async def parent(x: int) -> int:
        async with lock:
            return await (await double.options(queue="elsewhere").enqueue(x)).result()

    jobs = await app.enqueue_many(parent.call(x) for x in range(10))
    async with (
        app.worker(queues=["default"], worker_coroutines=3, worker_shutdown_timeout=0),
        app.worker(queues=["elsewhere"], hostname="other"),
    ):
        assert await results(jobs, 10) == list(range(0, 20, 2))


async def test_a_timeout_ends_a_wait_for_the_job_in_the_only_slot(app, hold, ran, monkeypatch):
    monkeypatch.setattr("aqworker.worker.run.waits.waits._PATIENCE", 0.01)

    @app.task
    async def supervise() -> str:
        child = await hold.enqueue("stuck")
        while not ran:
            with pytest.raises(TimeoutError):
                await child.result(timeout=0.05)
        await child.revoke(terminate=True)
        return (await child.status()).state.value

    async with app.worker(worker_coroutines=1):
        assert await (await supervise.enqueue()).result(20) == "REVOKED"


async def test_time_limits_and_revocation_reach_a_parent_that_has_no_slot(app, note):
    child = await note.options(countdown=3600).enqueue("never")

    async def wait() -> str:
        try:
            return await child.result()
        except SoftTimeLimitExceeded:
            return "tidied"

    hard = app.task(wait, name="a", time_limit=0.1)
    soft = app.task(wait, name="b", soft_time_limit=0.1)
    plain = app.task(wait, name="c")
    async with app.worker(worker_coroutines=1) as worker:
        revoked = await plain.enqueue()
        with pytest.raises(TaskFailed, match="TimeLimitExceeded"):
            await (await hard.enqueue()).result(20)
        assert await (await soft.enqueue()).result(20) == "tidied"
        await revoked.revoke(terminate=True)
        with pytest.raises(TaskRevoked):
            await revoked.result(20)
        assert await coroutines(app) == {"max": 1, "active": 0, "waiting": 0}
        window = worker.parts.queue_consumers._windows["inline"]
        whole = (2, app.conf.worker_prefetch_bytes)
        await until(lambda: (window.room(), window.bytes_left) == whole)
        assert not worker.parts.held_runs.waits.room.waiters


@pytest.mark.on("redis", also=["sqlite", "amqp"])
async def test_a_warm_shutdown_requeues_a_parent_only_if_no_worker_can_run_its_child(
    app, note, ran, caplog, monkeypatch
):
    monkeypatch.setattr("aqworker.worker.run.waits.stranded.INTERVAL", 0.01)

    @app.task
    async def parent(queue: str) -> None:
        ran.append(queue)
        await until(lambda: worker.parts.queue_consumers.is_closed)
        await (await note.options(queue=queue, countdown=0.3).enqueue("child")).result()

    async with (
        app.worker(queues=["elsewhere"], hostname="other"),
        app.worker(queues=["default"], worker_shutdown_timeout=None) as worker,
    ):
        stranded, served = await parent.enqueue("default"), await parent.enqueue("elsewhere")
        await until(lambda: len(ran) == 2)
    assert [(await job.status()).state for job in (stranded, served)] == ["PENDING", "SUCCESS"]
    assert "this worker takes no more" in caplog.text
    await until_stats(app, unacked=0, dead=0)


@pytest.mark.on("amqp+store")
async def test_waiting_parents_that_are_redelivered_do_not_fill_the_prefetch(proxy, app, note, ran):
    child = await note.options(countdown=3600).enqueue("never")

    @app.task
    async def parent() -> None:
        ran.append("parent")
        with pytest.raises(TaskRevoked):
            await child.result()

    jobs = await app.enqueue_many(parent.call() for _ in range(6))
    async with app.worker(worker_coroutines=1) as worker:
        await until_waiting(app, 6)
        proxy.go_down()
        proxy.come_up()
        await until(lambda: len(worker.parts.settler.redeliveries._duplicates) == 6, 10)
        await child.revoke()
        await results(jobs)
    assert ran == ["parent"] * 6
