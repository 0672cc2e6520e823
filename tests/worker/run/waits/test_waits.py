"""Coroutine tasks that wait for other jobs give up their slots."""

import asyncio
import gc
import tracemalloc

import pytest

from aqworker import SoftTimeLimitExceeded, TaskFailed, TaskRevoked, current_job, group
from tests.support.marks import ANY_STORE, EVERY_BROKER
from tests.support.waiting import results, until, until_letters

pytestmark = pytest.mark.slow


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


async def until_slotless(app, count):
    async def reached():
        return (await coroutines(app))["suspended"] == count

    await until(reached)


@EVERY_BROKER
async def test_a_backlog_of_parents_ahead_of_their_children_ends(app, descend, caplog):
    jobs = await app.enqueue_many(descend.call(1) for _ in range(250))
    async with app.worker():
        assert await results(jobs) == [1] * 250
    assert not caplog.records


@pytest.mark.on("redis", also=["sqlite", "amqp", "postgres"])
async def test_nested_parents_beyond_the_bound_take_turns_and_none_fails(app, descend, caplog):
    jobs = await app.enqueue_many(descend.call(3) for _ in range(30))
    settings = {"worker_coroutines": 2, "worker_max_waiting": 40, "worker_prefetch_multiplier": 1}
    async with app.worker(**settings):
        assert await results(jobs) == [3] * 30
    assert caplog.text.count("go to the back of their queue") == 1


async def test_parents_that_fill_two_workers_can_wait_for_each_others_nested_jobs(app, double):
    started = []

    @app.task
    async def cross(depth: int, other: str, own: str) -> int:
        started.append(depth)
        call = cross.call(depth - 1, own, other) if depth else double.call(1)
        return await (await call.options(queue=other).enqueue()).result()

    settings = {"worker_coroutines": 2, "worker_max_waiting": 12, "worker_shutdown_timeout": 0}
    async with (
        app.worker(queues=["a"], hostname="a", **settings),
        app.worker(queues=["b"], hostname="b", **settings),
    ):
        jobs = await app.enqueue_many(
            cross.call(2, other, own).options(queue=own) for own, other in ["ab", "ba"] * 10
        )
        assert await results(jobs, 15) == [2] * 20
    assert len(started) == 60


async def test_ever_deeper_parents_that_do_not_need_each_other_stay_within_the_bound(
    app, double, caplog, monkeypatch
):
    monkeypatch.setattr("aqworker.worker.run.waits.waits.STALL", 0.3)
    jobs = []

    @app.task
    async def parent() -> int:
        return await (await double.options(queue="elsewhere").enqueue(1)).result()

    @app.task
    async def page(left: int) -> None:
        jobs.append(await parent.enqueue())
        if left:
            await page.enqueue(left - 1)

    async with app.worker(queues=["default"], worker_coroutines=3, worker_max_waiting=4):
        await page.enqueue(9)
        await until(lambda: len(jobs) == 10 and "would wait too are held back" in caplog.text)
        async with app.worker(queues=["elsewhere"], hostname="other"):
            assert await results(jobs) == [2] * 10


@pytest.mark.on("redis", also=["amqp", "postgres"])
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
        await until_slotless(app, 1)
        jobs = [job, await hold.enqueue("hold"), await note.enqueue("new")]
        await until(lambda: ran and worker.parts.held_runs.reserved())
        assert await coroutines(app) == {"max": 1, "active": 1, "suspended": 1}
        (active,) = (await app.control.inspect().active()).values()
        assert [each["id"] for each in active] == [each.id for each in jobs[:2]]
        async with app.worker(queues=["elsewhere"], hostname="other"):
            await until(lambda: not worker.parts.held_runs.waits.room.occupants)
        assert ran == ["hold", "child"]
        opened.set()
        await results(jobs)
        assert await coroutines(app) == {"max": 1, "active": 0, "suspended": 0}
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


async def test_parents_behind_a_lock_make_way_for_the_child_of_its_holder(app, double, monkeypatch):
    monkeypatch.setattr("aqworker.worker.run.waits.waits.STALL", 0.05)
    lock = asyncio.Lock()

    @app.task
    async def parent(x: int) -> int:
        async with lock:
            return await (await double.enqueue(x)).result()

    jobs = await app.enqueue_many(parent.call(x) for x in range(12))
    async with app.worker(worker_coroutines=3, worker_shutdown_timeout=0):
        assert await results(jobs, 10) == list(range(0, 24, 2))


@ANY_STORE
async def test_parents_in_line_for_a_slot_leave_large_results_in_the_store(app, hold, ran, opened):
    size, children = 1_000_000, {}

    @app.task(queue="elsewhere")
    async def large() -> str:
        return "x" * size

    @app.task
    async def parent(how: str) -> int:
        if how == "group":
            return len((await (await group(large.call(), large.call()).enqueue()).result())[1])
        children[how] = child = await large.enqueue()
        if how == "watch":
            assert [each.state async for each in child.watch()][-1] == "SUCCESS"
        return len(await child.result())

    def count_held():
        gc.collect()
        return sum(each.size >= size for each in tracemalloc.take_snapshot().traces)

    async with app.worker(queues=["default"], worker_coroutines=1) as worker:
        forgotten = await parent.enqueue("forgotten")
        jobs = await app.enqueue_many(map(parent.call, ["result", "group", "watch"] * 4))
        await until_slotless(app, 13)
        await hold.enqueue("hold")
        await until(lambda: ran)
        tracemalloc.start()
        try:
            async with app.worker(queues=["elsewhere"], hostname="other"):
                await until(lambda: not worker.parts.held_runs.waits.room.occupants)
            await until(lambda: count_held() <= 3)  # the connections' buffers
        finally:
            tracemalloc.stop()
        await children["forgotten"].forget()
        opened.set()
        assert await results(jobs) == [size] * 12
        with pytest.raises(TaskFailed, match=r"ResultUnavailable: .*forgotten"):
            await forgotten.result(20)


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
        assert await coroutines(app) == {"max": 1, "active": 0, "suspended": 0}
        window = worker.parts.queue_consumers._windows["inline"]
        whole = (2, app.conf.worker_prefetch_bytes)
        await until(lambda: (window.room(), window.bytes_left) == whole)
        assert not worker.parts.held_runs.waits.room.bookings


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
        await until_slotless(app, 6)
        proxy.go_down()
        proxy.come_up()
        await until(lambda: len(worker.parts.settler.redeliveries._duplicates) == 6, 10)
        await child.revoke()
        await results(jobs)
    assert ran == ["parent"] * 6


async def test_a_hidden_childs_failure_reaches_neither_its_parents_log_nor_its_letter(
    app, echo, caplog
):
    @app.task(hide_arguments=True)
    async def login(password: str) -> str:
        raise ValueError(f"bad password {password}")

    call = login.call("hunter2")
    works = [call, call.then(echo), group(call)]

    @app.task
    async def parent(which: int) -> None:
        await (await works[which].enqueue()).result()

    async with app.worker():
        for job in await app.enqueue_many(map(parent.call, range(3))):
            with pytest.raises(TaskFailed, match="failed with ValueError: <hidden>"):
                await job.result(20)
        with pytest.raises(TaskFailed, match="hunter2"):  # outside a task, the sender is told
            await (await call.enqueue()).result(20)
        letters = await until_letters(app, 7)
    assert "hunter2" not in caplog.text + str([each.redacted().failure for each in letters])


@pytest.mark.faults
@pytest.mark.on("amqp")
async def test_with_no_store_a_dropped_connection_runs_a_waiting_parent_again(
    proxy, app, hold, ran, opened
):
    attempts = []

    @app.task
    async def parent() -> None:
        attempts.append(current_job().attempt)
        async with asyncio.TaskGroup() as subtasks:
            subtasks.create_task((await hold.enqueue("child")).result())
        ran.append("done")

    @app.task
    async def bystander() -> None:
        await sent_by_another.result()

    async with app.worker(worker_shutdown_timeout=0):
        sent_by_another = await hold.enqueue("another")
        await app.enqueue_many([parent.call(), bystander.call()])
        await until_slotless(app, 2)
        proxy.cut()
        await until(lambda: len(attempts) == 2)
        opened.set()
        await until(lambda: "done" in ran)
        (letter,) = await until_letters(app)
    assert attempts == [1, 1]
    assert (letter.task, letter.failure.type) == (bystander.name, "ResultUnavailable")
