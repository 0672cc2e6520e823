"""A warm shutdown requeues a waiting task if, and only if, no worker will run the awaited job."""

import asyncio

import pytest

from aqworker import current_job, group
from tests.support.marks import ANY_STORE
from tests.support.waiting import until, until_state, until_stats


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr("aqworker.worker.run.waits.stranded.INTERVAL", 0.01)


@pytest.fixture
def wait_for(app):
    """Have a task wait for a job. Return the task's own job once it has started."""
    handles = []

    @app.task
    async def parent(which: int) -> None:
        await handles[which].result()

    async def wait_for(handle, queue="default"):
        handles.append(handle)
        job = await parent.options(queue=queue).enqueue(len(handles) - 1)
        await until_state(job, "STARTED")
        return job

    return wait_for


async def shut_down_until_requeued(worker, stranded, spared=()):
    """Waits are judged together, so once the stranded are requeued, the others have been spared."""
    worker.stop()
    for job in stranded:
        await until_state(job, "PENDING", 10)
    assert {run.message.id for run in worker.parts.held_runs.running()} == {j.id for j in spared}


@pytest.mark.on("redis", also=["sqlite", "amqp", "postgres"])
async def test_a_warm_shutdown_requeues_a_parent_only_if_no_worker_can_run_its_child(
    app, note, ran, caplog
):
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


@ANY_STORE
async def test_every_step_of_a_workflow_and_every_nested_wait_needs_a_worker(app, echo, wait_for):
    @app.task(queue="unserved")
    async def routed() -> None: ...

    here = echo.call(1).options(countdown=3600)
    there = here.options(queue="elsewhere")
    last = echo.options(queue="elsewhere")
    async with (
        app.worker(queues=["elsewhere"], hostname="other", worker_shutdown_timeout=0),
        app.worker(queues=["default"], worker_shutdown_timeout=12) as worker,
    ):
        unserved = [
            await here.then(last).enqueue(),
            await group(there, here).then(last).enqueue(),
            routed.job((await routed.enqueue()).id),
            app.job((await there.options(id="chosen", queue="unserved").enqueue()).id),
            await wait_for(await here.enqueue(), queue="elsewhere"),
        ]
        await shut_down_until_requeued(worker, [await wait_for(job) for job in unserved])


@ANY_STORE
async def test_a_wait_for_a_job_that_is_served_or_is_another_apps_goes_on(
    app, make_app, echo, wait_for, ran, tmp_path
):
    foreign = make_app(broker_url=f"sqlite:///{tmp_path}/other.db", store_url=None)

    @app.task(queue="elsewhere")
    async def hold(value: int = 0) -> None:
        ran.append(value)
        await asyncio.Event().wait()

    async with (
        app.worker(queues=["elsewhere"], hostname="other", worker_shutdown_timeout=0),
        app.worker(queues=["default"], worker_shutdown_timeout=12) as worker,
    ):
        served = [
            await echo.call(1).then(hold).then(echo).enqueue(),
            hold.job((await hold.options(countdown=3600).enqueue()).id),
            await foreign.send("far"),
        ]
        await until(lambda: ran)
        spared = [await wait_for(job) for job in served]
        stranded = await wait_for(await echo.options(countdown=3600).enqueue(1))
        await shut_down_until_requeued(worker, [stranded], spared)
        worker.stop(cold=True)


@pytest.mark.faults
@ANY_STORE
async def test_a_job_that_reads_as_started_is_stranded_once_its_worker_has_died(
    app, wait_for, start_worker, log, gate
):
    other = await start_worker("-Q", "elsewhere")
    child = await app.send("hold", [log, gate], queue="elsewhere")
    await until_state(child, "STARTED")
    async with app.worker(queues=["default"]) as worker:
        parent = await wait_for(child)
        other.kill()
        worker.stop()
        await until_state(parent, "PENDING", 15)


@ANY_STORE
async def test_a_wait_for_a_suspended_job_is_no_deadlock_and_holds_up_no_shutdown(
    app, wait_for, monkeypatch, caplog
):
    monkeypatch.setattr("aqworker.worker.run.waits.stranded.PATIENCE", 0.1)
    monkeypatch.setattr("aqworker.worker.run.waits.waits.STALL", 0.01)

    @app.task
    async def nap() -> None:
        await current_job().sleep("nap", "1d")

    async with app.worker(worker_coroutines=1, worker_shutdown_timeout=None) as worker:
        await until_state(asleep := await nap.enqueue(), "WAITING")
        waiting = await wait_for(asleep)
        async with app.worker(hostname="other", worker_shutdown_timeout=0):
            worker.stop()
            await asyncio.wait_for(worker.wait(), 10)
            assert not (await waiting.status()).state.final
    assert "deadlock" not in caplog.text


@ANY_STORE
async def test_a_job_in_a_paused_queue_is_waited_for_until_a_shutdown(app, echo, wait_for):
    async with app.worker(queues=["a", "b"], hostname="other"), app.worker() as worker:
        await app.queues.pause("a")
        await app.queues.pause("b")
        resumed = await wait_for(await echo.options(queue="a").enqueue(1))
        stranded = await wait_for(await echo.options(queue="b").enqueue(2))
        await app.queues.resume("a")
        await resumed.result(20)
        await shut_down_until_requeued(worker, [stranded])
