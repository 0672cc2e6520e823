"""A wait that can never end raises, and one that may not is logged at once."""

import asyncio

import pytest

from aqworker import Debounce, Limit, TaskFailed, WouldDeadlock, current_job, group
from tests.support.marks import ANY_STORE
from tests.support.waiting import results, until, until_stats

pytestmark = [ANY_STORE, pytest.mark.slow]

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


@pytest.mark.parametrize(
    ("own", "childs", "told"),
    [
        (Limit(concurrency=1, name="api"), Limit(concurrency=1, name="api"), "only permit"),
        (Limit(concurrency=2, name="api"), Limit(concurrency=2, name="api"), "all 2 permits"),
        (Limit(concurrency=1, name="api"), Limit(concurrency=1, name="other"), None),
        (Limit(concurrency=1), Limit(concurrency=1), None),
        (Limit(rate="1000/s", name="api"), Limit(rate="1000/s", name="api"), None),
    ],
)
async def test_only_a_shared_concurrency_ties_a_parent_to_another_task(
    app, own, childs, told, caplog
):
    @app.task(limit=childs)
    async def child() -> str:
        return "done"

    @app.task(limit=own)
    async def parent() -> str:
        try:
            return await (await child.options(countdown=0.1).enqueue()).result()
        except WouldDeadlock as error:
            return str(error)

    async with app.worker():
        outcome = await (await parent.enqueue()).result(20)
    if told:
        assert told in (caplog.text if outcome == "done" else outcome)
        assert (outcome == "done") == (own.concurrency == 2)
    else:
        assert (outcome, caplog.text) == ("done", "")


@pytest.mark.parametrize("executor", [None, "thread"])
@pytest.mark.parametrize(
    ("option", "key"), [("ordered_by", "ada"), ("debounce", Debounce("ada", wait=0))]
)
async def test_a_wait_for_a_job_behind_the_waiter_raises(app, option, key, executor):
    async def on_loop(is_parent: bool) -> None:
        if is_parent:
            await (await keyed.enqueue(False)).result()

    def in_thread(is_parent: bool) -> None:
        if is_parent:
            keyed.enqueue_sync(False).result_sync()

    task = app.task(in_thread if executor else on_loop, executor=executor)
    keyed = task.options(**{option: key})
    async with app.worker():
        with pytest.raises(TaskFailed, match=f"WouldDeadlock: .*own {option} key .*'default'"):
            await (await keyed.enqueue(True)).result(20)


async def test_a_wait_for_a_workflow_with_any_step_behind_the_waiter_raises(app, double):
    behind = double.options(ordered_by="ada")
    works = [
        behind.call(1).then(double),
        double.call(1).then(behind),
        behind.call(1).then(group(double.call(1), double.call(2))),
        group(double.call(1), behind.call(1).then(double)),
    ]

    @app.task
    async def parent() -> None:
        for work in works:
            with pytest.raises(WouldDeadlock, match="own ordered_by key"):
                await (await work.enqueue()).result()

    async with app.worker():
        await (await parent.options(ordered_by="ada").enqueue()).result(20)


async def test_a_key_holds_up_no_job_of_another_key_queue_or_broker(
    app, double, make_app, tmp_path, caplog
):
    foreign = make_app(broker_url=f"sqlite:///{tmp_path}/other.db", store_url=None)
    far = foreign.task(double.function, name="far")
    soon = {"ordered_by": "ada", "countdown": 0.05}

    @app.task
    async def parent() -> list[int]:
        await double.options(unique="once", countdown=0.2).enqueue(4)
        children = [
            await double.options(**soon, unique="once").enqueue(0),  # which is the job above
            await double.options(**soon | {"ordered_by": "bob"}).enqueue(1),
            await double.options(**soon, queue="other").enqueue(2),
            await far.options(**soon).enqueue(3),
        ]
        return await asyncio.gather(*(each.result() for each in children))

    async with app.worker(queues=["default", "other"]), foreign.worker():
        assert await (await parent.options(ordered_by="ada").enqueue()).result(20) == [8, 2, 4, 6]
    assert not caplog.records


async def test_a_wait_for_a_job_behind_the_waiters_parent_is_reported(app, double, caplog):
    @app.task
    async def middle() -> int:
        return await (await double.options(ordered_by="ada").enqueue(1)).result()

    @app.task
    async def parent() -> str:
        await (await double.options(countdown=0.05).enqueue(0)).result()  # so it is known to wait
        child = await middle.enqueue()
        await until(lambda: "the same ordered_by or debounce key" in caplog.text)
        return child.id

    async with app.worker():
        child = await (await parent.options(ordered_by="ada").enqueue()).result(20)
        assert await middle.job(child).result(20) == 2


async def test_a_run_of_work_behind_its_job_raises_and_sends_nothing(app, double):
    behind, elsewhere = double.options(ordered_by="ada"), double.options(queue="unserved")
    works = [
        behind.call(1),
        elsewhere.call(1).then(behind).then(double),
        group(elsewhere.call(1), behind.call(2)),
    ]

    @app.task
    async def parent() -> int:
        for at, work in enumerate(works):
            with pytest.raises(WouldDeadlock, match=f"step 'w{at}': .*own ordered_by key"):
                await current_job().run(f"w{at}", work)
        # Nothing waits for an error task.
        other = double.options(ordered_by="bob").call(2).on_error(behind.call(0))
        return await current_job().run("fine", other)

    async with app.worker(queues=["default"]):
        assert await (await parent.options(ordered_by="ada").enqueue()).result(20) == 4
    await until_stats(app, "unserved", ready=0)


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
