import asyncio
import contextlib
import os
import signal

import pytest

from aqworker import App, AqworkerError, ImproperlyConfigured, TaskFailed
from tests.support.waiting import lines, until, until_stats

pytestmark = pytest.mark.on("redis")
EQUIPPED = "tests.support.equipped"


async def test_each_process_opens_its_own_once_and_closes_them_in_reverse(
    equipped, start_worker, log
):
    worker = await start_worker("-c", 1, app=EQUIPPED)
    (child,), own = worker.children(), f"database of {worker.pid}"
    for _ in range(2):
        assert (await (await equipped.on_loop.enqueue()).result(20))[1] == f"client on {own}"
        assert (await (await equipped.in_thread.enqueue()).result(20))[1] == own
        in_pool = await (await equipped.in_pool.enqueue()).result(20)
        assert in_pool[1:] == [f"database of {child}", "model"]
    worker.signal(signal.SIGTERM)
    assert await worker.exit_status() == 0

    for pid, second in ((worker.pid, "client"), (child, "model")):
        diary = [line.partition(" ")[2] for line in lines(log) if line.startswith(f"{pid} ")]
        assert diary == ["open database", f"open {second}", f"close {second}", "close database"]


async def test_a_pool_of_threads_gets_the_pools_resources(equipped):
    async with equipped.app.worker(worker_pool="threads"):
        assert (await (await equipped.in_pool.enqueue()).result(20))[2] == "model"


async def test_an_async_resource_is_not_in_the_pool_and_says_so(equipped):
    async with equipped.app.worker(worker_concurrency=1):
        with pytest.raises(TaskFailed, match=r"client is not open here.* but not their pools"):
            await (await equipped.misplaced.enqueue()).result(20)


@pytest.mark.parametrize("pool", ["processes", "threads"])
async def test_one_that_cannot_open_stops_the_start_and_the_others_close(
    equipped, start_worker, log, monkeypatch, pool
):
    monkeypatch.setenv("BREAK_MODEL", "1")
    worker = await start_worker("-c", 1, "-P", pool, app=EQUIPPED, wait=False)
    assert await worker.exit_status() == 2
    assert "model could not open: FileNotFoundError: no weights (" in worker.log
    assert "Traceback" not in worker.log
    assert log.read_text().count("open") == log.read_text().count("close") > 0


async def test_it_stays_open_until_tasks_end_and_a_failing_close_spares_the_rest(app, caplog):
    diary, gate = [], asyncio.Event()

    @app.resource
    def first():
        yield
        diary.append("first closed")

    @app.resource
    async def second():
        yield "open"
        raise OSError("already gone")

    @app.task
    async def slow() -> None:
        diary.append("started")
        await gate.wait()
        diary.append(second.get())

    async with app.worker() as worker:
        await slow.enqueue()
        await until(lambda: diary)
        worker.stop()
        asyncio.get_running_loop().call_later(0.1, gate.set)
    assert diary == ["started", "open", "first closed"]
    assert "already gone" in caplog.text
    with pytest.raises(RuntimeError, match="is not open here"):
        second.get()


async def test_two_workers_in_one_process_each_have_their_own(app):
    numbers = iter(range(2))

    @app.resource
    def number():
        yield next(numbers)

    @app.task
    async def ask() -> int:
        return number.get()

    async with app.worker(queues=["a"]), app.worker(queues=["b"]):
        jobs = [await ask.options(queue=queue).enqueue() for queue in "ab"]
        assert [await job.result(20) for job in jobs] == [0, 1]


async def test_a_resource_whose_task_group_fails_stops_the_worker_and_spares_its_tasks(app):
    gate, uses = asyncio.Event(), []

    async def keep_alive():
        await gate.wait()
        raise OSError("the session has expired")

    @app.resource
    async def session():
        async with asyncio.TaskGroup() as background:
            background.create_task(keep_alive())
            yield

    @app.task
    async def use() -> None:
        while True:
            uses.append(session.get())
            await asyncio.sleep(0)

    await app.enqueue_many([use.call()] * 150)
    stack = contextlib.AsyncExitStack()
    worker = await stack.enter_async_context(app.worker())
    await until(lambda: uses)
    gate.set()
    await until(lambda: worker.stopping)
    with pytest.raises(AqworkerError, match="session has broken"):
        await stack.aclose()
    await until_stats(app, ready=150, dead=0)


async def test_a_direct_call_can_have_a_replacement(equipped):
    with equipped.client.replaced("fake"):
        assert await equipped.on_loop() == ["none", "fake"]


def test_only_a_generator_is_a_resource():
    async def stream():
        yield

    with pytest.raises(ImproperlyConfigured, match="yields once"):
        App().resource(lambda: 1)
    with pytest.raises(ImproperlyConfigured, match="no event loop"):
        App().resource(where="pool")(stream)


async def test_only_a_worker_of_its_queues_opens_it_even_if_it_adds_one_later(equipped, log):
    def opened():
        return len({line for line in lines(log) if line.endswith("open weights")})

    async with equipped.app.worker(queues=["default"], worker_concurrency=1):
        with pytest.raises(TaskFailed, match="only for the queues ml"):
            await (await equipped.predict.enqueue()).result(20)
        assert opened() == 0
        job = await equipped.predict.options(queue="ml").enqueue()
        await equipped.app.control.add_consumer("ml")
        assert await job.result(20) == "weights"
        assert f"{os.getpid()} open weights" in lines(log)


async def test_a_queue_is_not_added_if_its_resource_cannot_open(app):
    @app.resource(queues="ml")
    async def weights():
        raise FileNotFoundError("no weights")
        yield

    async with app.worker() as worker:
        (reply,) = await app.control.add_consumer("ml", reply=True, timeout=20)
        assert "no weights" in str(reply)
        assert worker.parts.queue_consumers.queues == ["default"]


async def test_methods_of_two_objects_are_two_resources(app):
    class Database:
        def __init__(self, name):
            self.name = name

        async def open(self):
            yield self.name

    Database.open.__qualname__ = "Database.open"  # as if it were at the top level
    eu, us = app.resource(Database("eu").open), app.resource(Database("us").open)
    async with app.worker():
        assert (eu.get(), us.get()) == ("eu", "us")
