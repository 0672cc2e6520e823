"""A wait that can never end raises, and one that may not is logged at once."""

import asyncio

import pytest

from aqworker import Limit, TaskFailed, current_job
from tests.support.marks import ANY_STORE
from tests.support.waiting import results, until

pytestmark = ANY_STORE

WAITERS = "tests.support.waiters"


async def test_a_wait_for_the_job_itself_its_workflow_or_its_waiter_raises(app, echo):
    @app.task
    async def wait_for(what: str) -> None:
        job = current_job()
        await app.job({"self": job.id, "parent": job.parent_id, "chain": chain.id}[what]).result()

    @app.task
    async def parent() -> None:
        await (await wait_for.enqueue("parent")).result()

    chain = await wait_for.call("chain").then(echo).enqueue()
    async with app.worker():
        for job, why in [
            (await wait_for.enqueue("self"), "its own result"),
            (chain, "the workflow that it is part of"),
            (await parent.enqueue(), "which in turn waits for it"),
        ]:
            with pytest.raises(TaskFailed, match=f"WouldDeadlock: .*{why}"):
                await job.result(20)


async def test_another_apps_job_may_have_the_waiters_id_and_task(app, make_app, tmp_path, caplog):
    foreign = make_app(broker_url=f"sqlite:///{tmp_path}/other.db", store_url=None)

    @foreign.task(name="order")
    async def far() -> str:
        return "far"

    @app.task(name="order", limit=Limit(concurrency=1))
    async def near() -> str:
        return await (await far.options(id="order-1", countdown=0.05).enqueue()).result()

    async with app.worker(), foreign.worker():
        assert await (await near.options(id="order-1").enqueue()).result(20) == "far"
    assert not caplog.records


async def test_a_task_may_watch_itself_and_keeps_its_slot(app, caplog):
    @app.task
    async def mirror() -> float:
        job = current_job()
        job.progress(7)
        return await anext(s.progress.done async for s in app.job(job.id).watch() if s.progress)

    async with app.worker():
        assert await (await mirror.enqueue()).result(20) == 7
    assert "watches its own job" in caplog.text


@pytest.mark.parametrize("permits", [1, 2])
async def test_a_parent_that_holds_a_permit_which_its_child_needs_is_told(app, permits, caplog):
    @app.task(limit=Limit(concurrency=permits))
    async def crawl(child_key: str | None) -> str:
        if child_key is None:
            return "leaf"
        # Kept waiting, because a child that has started before the wait begins needs no permit.
        sender = crawl.options(limit_key=child_key, queue="later" if child_key == "a" else None)
        return await (await sender.enqueue(None)).result()

    async with app.worker():
        assert await (await crawl.options(limit_key="a").enqueue("b")).result(20) == "leaf"
        assert not caplog.records
        same = await crawl.options(limit_key="a").enqueue("a")
        if permits == 1:
            with pytest.raises(TaskFailed, match=r"WouldDeadlock: .*only permit of its Limit"):
                await same.result(20)
        else:
            await until(lambda: "deadlock once all 2 permits are held" in caplog.text)
            async with app.worker(queues=["later"]):
                assert await same.result(20) == "leaf"


async def test_past_the_bound_a_wait_keeps_its_slot_and_raises_in_the_last(app, caplog):
    @app.task
    async def descend(depth: int) -> int:
        return await (await descend.enqueue(depth - 1)).result() + 1 if depth else 0

    async with app.worker(worker_coroutines=3, worker_max_waiting=2):
        assert await (await descend.enqueue(4)).result(20) == 4
        assert "keeps its slot while it waits" in caplog.text
        with pytest.raises(TaskFailed, match=r"WouldDeadlock: .*worker_max_waiting \(2\)"):
            await (await descend.enqueue(5)).result(20)


async def test_threads_that_fill_the_slots_are_reported_and_another_worker_frees_them(
    app, double, caplog
):
    @app.task(executor="thread")
    def parent() -> int:
        return double.options(queue="other").enqueue_sync(2).result_sync(20)

    async with app.worker(queues=["default"], worker_coroutines=2):
        jobs = [await parent.enqueue(), await parent.enqueue()]
        await until(lambda: "possible deadlock: every slot for coroutines" in caplog.text)
        async with app.worker(queues=["other"], hostname="other"):
            assert await results(jobs) == [4, 4]


async def test_a_deadlock_over_a_lock_is_reported(app, double, caplog, monkeypatch):
    monkeypatch.setattr("aqworker.worker.run.waits.waits.STALL", 0.02)
    lock = asyncio.Lock()

    @app.task
    async def parent() -> int:
        async with lock:
            return await (await double.enqueue(1)).result()

    await app.enqueue_many([parent.call(), parent.call()])
    async with app.worker(worker_coroutines=1, worker_shutdown_timeout=0):
        await until(lambda: "or a lock or connection that a waiting task holds" in caplog.text)


@pytest.mark.parametrize("how", ["poll", "executor"])
async def test_slots_that_wait_without_the_workers_knowledge_are_reported(
    app, double, how, caplog, monkeypatch
):
    monkeypatch.setattr("aqworker.worker.run.waits.waits.STALL", 0.02)
    child = await double.options(queue="elsewhere").enqueue(1)

    @app.task
    async def parent() -> None:
        if how == "executor":  # which leaves the context behind
            await asyncio.get_running_loop().run_in_executor(None, child.result_sync, 20)
        while not (await child.status()).state.final:
            await asyncio.sleep(0.01)

    async with app.worker(queues=["default"], worker_coroutines=1):
        job = await parent.enqueue()
        await until(lambda: "polls status() or waits in run_in_executor" in caplog.text, 10)
        async with app.worker(queues=["elsewhere"], hostname="other"):
            await job.result(20)


async def test_a_pool_that_waits_for_itself_is_reported_and_can_shut_down(app, start_worker):
    worker = await start_worker("-c", "1", app=WAITERS)
    assert await (await app.send("total", [3])).result(20) == 6
    with pytest.raises(TaskFailed, match=r"WouldDeadlock: .*its own result"):
        await (await app.send("wait_for_self")).result(20)
    assert "possible deadlock" not in worker.log
    stuck = await app.send("descend", [1])
    await worker.logs("possible deadlock: every place in the pool")
    await app.control.shutdown()
    assert await worker.exit_status() == 0
    assert (await stuck.status()).state == "PENDING"
