"""Calling Celery from tasks, from synchronous code and as the manual shows."""

import datetime
import json
import uuid
from decimal import Decimal

import pytest
from celery import chain, chord, group

from aqworker import (
    InvalidArgument,
    TaskFailed,
    WouldDeadlock,
    current_job,
)
from aqworker.integrations.celery import CeleryClient
from tests.support import processes
from tests.support.celery_queues import take_all
from tests.support.examples import Examples, as_program
from tests.support.waiting import results, until, until_state

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]

ON_REDIS = pytest.mark.on("redis")


async def test_results_failures_and_workflows_come_back_from_celery(backend, site, celery):
    await site.start_celery_worker()
    s, add = site.s, celery.task("add")

    job = await add.enqueue(1, y=2)
    assert await job.result(30) == 3
    assert (await job.state(), await celery.job(job.id).result(30)) == ("SUCCESS", 3)
    typed = [Decimal("1.10"), uuid.uuid4(), datetime.datetime.now(datetime.UTC), b"\xff", None]
    assert await (await celery.task("echo").enqueue(typed)).result(30) == typed

    failing = await celery.task("fail").enqueue("no shoes")
    with pytest.raises(TaskFailed) as raised:
        await failing.result(30)
    assert (raised.value.type, raised.value.message) == ("OutOfStock", "no shoes")
    assert "raise OutOfStock" in raised.value.traceback
    assert await failing.state() == "FAILURE"
    with pytest.raises(TaskFailed, match="NotRegistered"):
        await (await celery.task("nobody.has.this").enqueue()).result(30)
    with pytest.raises(TaskFailed, match="OutOfStock"):
        await (await celery.send(s("add", 1, 1) | s("fail") | s("echo"))).result(30)

    steps = s("add", 1, 1) | s("add", 10)
    before = json.dumps(steps)
    first, second = await celery.send(steps), await celery.send(steps)
    assert (first.id != second.id, json.dumps(steps)) == (True, before)
    assert await results([first, second]) == [12, 12]
    members = group(s("add", 1, 1), s("add", 2, 2) | s("add", 1))
    assert await (await celery.send(members)).result(30) == [2, 5]
    assert await (await celery.send(group([], app=site.app))).result(30) == []
    sums = chord([s("add", n, n) for n in range(3)], s("total"), app=site.app)
    if backend == "rpc":
        with pytest.raises(InvalidArgument, match="does not support chords"):
            await celery.send(sums)
    else:
        assert await (await celery.send(sums)).result(30) == 6
        nested = chain(s("add", 1, 1), group(s("add", 1), s("add", 2) | s("add", 1)), s("total"))
        assert await (await celery.send(nested)).result(30) == 8


async def test_a_task_gives_up_its_slot_and_is_the_parent_of_what_it_sends(app, site, celery):
    await site.start_celery_worker("--queues=celery")

    @app.task(name="inner")
    async def inner(lineage):
        return lineage

    @app.task(name="outer")
    async def outer():
        back_to_us = site.s("inner").set(queue="ours")
        job = await celery.send(site.s("request", "parent_id", "root_id") | back_to_us)
        return await job.result()

    async with site.worker(app, ["ours"], worker_coroutines=1):
        sent = [await site.send("outer", queue="ours", root_id="root") for _ in range(5)]
        for each in sent:
            assert await site.get(each) == {"parent_id": each.id, "root_id": "root"}


@ON_REDIS
async def test_a_durable_task_sends_once_however_often_it_is_replayed(app, site, celery):
    async def send() -> str:
        return (await celery.task("add").enqueue(1, 2)).id

    async def wait(id: str) -> int:
        return await celery.job(id).result()

    @app.task
    async def order() -> int:
        job = current_job()
        total = await job.step("wait", wait, await job.step("send", send))
        await job.wait_for("go")
        return total

    @app.task
    async def other() -> None: ...

    async with app.worker(worker_coroutines=1):
        job = await order.enqueue()
        [message] = await until(lambda: take_all(site))
        await (await other.enqueue()).result(30)  # so the slot was free during the step
        await site.call(lambda: site.app.backend.mark_as_done(message.headers["id"], 3))
        await until_state(job, "WAITING")
        await job.signal("go")
        assert await job.result(30) == 3
    assert await take_all(site) == []


async def test_synchronous_code_calls_celery_also_after_a_fork(backend, site):
    await site.start_celery_worker()
    outcome = await site.produce("""
        import asyncio, os, warnings
        from aqworker.integrations.celery import CeleryClient

        celery = CeleryClient(app)
        job = celery.task("add").enqueue_sync(1, 2)
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            os._exit(celery.send_sync(s("add", (3, 4))).result_sync(30))
        from_child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        later = celery.task("add").options(countdown="1h").enqueue_sync(0, 0)
        later.revoke_sync()
        return [asyncio.run(job.result(30)), job.result_sync(30), job.state_sync(), from_child]
    """)
    assert outcome == [3, 3, "SUCCESS", 7]


@ON_REDIS
async def test_a_blocking_wait_is_refused_on_an_event_loop(celery):
    with pytest.raises(WouldDeadlock, match=r"await job\.result"):
        celery.job("any").result_sync()


@ON_REDIS
async def test_an_eager_app_runs_the_task_here(site):
    app = site.make_app(task_always_eager=True, result_backend=None)

    @app.task(name="divide", shared=False)
    def divide(x, y):
        return x / y

    async with CeleryClient(app) as celery:
        assert await (await celery.send(group(divide.s(4, 2), divide.s(1, 2)))).result() == [2, 0.5]
        with pytest.raises(TaskFailed, match="ZeroDivisionError"):
            await (await celery.task(divide).enqueue(1, 0)).result()
    assert await take_all(site) == []


@ON_REDIS
async def test_the_manuals_examples_run(site, conf, tmp_path):
    urls = {"BROKER": site.settings["broker_url"], "RESULTS": site.settings["result_backend"]}
    page = (processes.ROOT / "docs/celery-calling.md").read_text()
    examples = Examples(page, tmp_path, "py", **processes.environment(**conf) | urls)
    site.start(*as_program(examples.commands.pop(0)), env=examples.env)
    async with examples.worker():
        assert await examples.run_all() == ["120\n", "240\n"]
