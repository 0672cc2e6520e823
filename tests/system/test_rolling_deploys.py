"""Two versions of an app share a broker: tasks have gained arguments, or have been renamed."""

import asyncio
from dataclasses import dataclass

import pytest

from aqworker import Limit, Retry, TaskFailed, current_job
from tests.support.marks import ANY_BROKER, ANY_STORE
from tests.support.waiting import until, until_letters


@dataclass
class Receipt:
    task: str


@ANY_BROKER
@pytest.mark.parametrize("options", [{}, {"acks_late": False}], ids=["late", "early"])
@pytest.mark.slow
async def test_an_old_worker_leaves_a_new_keyword_to_a_new_worker(make_app, caplog, options):
    old, new = make_app(), make_app()

    @old.task(name="resize", **options)
    async def before(photo: int) -> list:
        return ["old"]

    @new.task(name="resize", **options)
    async def after(photo: int, sharpen: bool = False) -> list:
        return [sharpen, current_job().attempt]

    async with old.worker():
        jobs = await new.enqueue_many(after.call(n, sharpen=True) for n in range(40))
        await until(lambda: caplog.text.count("arguments that this worker does not know") == 40)
        status = await until(lambda: waiting_with_a_reason(jobs[0]))
        assert "'sharpen'" in status.failure.message
    async with new.worker():
        assert [await job.result(20) for job in jobs] == [[True, 1]] * 40


async def waiting_with_a_reason(job):
    status = await job.status()
    return status if status.state == "PENDING" and status.failure else None


@pytest.mark.on("redis", also=["postgres"])
async def test_arguments_that_no_worker_knows_fail_after_the_grace(sample, app):
    async with sample.app.worker(task_unknown_grace=0.05, worker_concurrency=1):
        pooled = next(each for each in sample.app.tasks.values() if each.spec.track == "pool")
        job = await app.send(pooled.name, kwargs={"sharpen": True})
        with pytest.raises(TaskFailed, match="InvalidArgument"):
            await job.result(20)
        assert [each.reason for each in await until_letters(app)] == ["failed"]


@ANY_BROKER
async def test_a_renamed_task_runs_under_its_new_name_and_answers_its_old_sender(make_app):
    old, new = make_app(), make_app()

    @old.task(name="bill")
    async def bill() -> Receipt: ...

    @new.task(name="charge", aliases=["bill"], retry=Retry(backoff=0))
    async def charge() -> Receipt:
        assert current_job().attempt == 2
        return Receipt(current_job().task)

    async with new.worker():
        assert await (await bill.enqueue()).result(20) == Receipt("charge")
        assert await (await new.send("bill")).result(20) == Receipt("charge")


@pytest.mark.on("sqlite", also=["postgres"])
async def test_a_job_that_a_new_worker_has_retried_survives_a_rollback(make_app):
    old, new = make_app(), make_app()

    @old.task(name="bill")
    async def bill() -> int:
        return current_job().attempt

    @new.task(name="charge", aliases=["bill"], retry=Retry(backoff=0))
    async def charge() -> int:
        worker.stop()
        await until(lambda: not worker.parts.held_runs.accepted_queues)
        raise OSError

    async with new.worker() as worker:
        job = await bill.enqueue()
        await worker.wait()
    async with old.worker(task_unknown_grace=0):
        assert await job.result(20) == 2


@pytest.mark.on("redis")
async def test_a_pool_process_runs_a_task_that_was_sent_under_an_alias(equipped, app):
    async with equipped.app.worker(worker_concurrency=1):
        assert await (await app.send("priced", ["2", 3])).result(20) == 6


@ANY_STORE
async def test_one_limit_covers_a_task_and_its_aliases(make_app):
    old, new, running, most = make_app(), make_app(), set(), []

    @new.task(name="charge", aliases=["bill"], limit=Limit(concurrency=1))
    async def charge() -> None:
        running.add(current_job().id)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(current_job().id)

    jobs = [await app.send(name) for app, name in [(old, "bill"), (new, "charge")] * 5]
    async with new.worker():
        for job in jobs:
            await job.result(20)
    assert most == [1] * 10


@pytest.mark.on("sqlite")
async def test_arguments_stay_hidden_under_an_alias(make_app):
    old, new = make_app(), make_app()

    @new.task(name="login", aliases=["sign_in"], hide_arguments=True)
    async def login(password: str) -> None:
        raise ValueError(password)

    async with new.worker():
        await old.send("sign_in", ["hunter22"])
        (letter,) = await until_letters(old)
    assert "hunter22" not in repr(letter.redacted()) + str(letter.redacted().body)


@pytest.mark.on("sqlite")
async def test_a_worker_names_its_task_that_differs_from_an_unknown_one_by_module(app, caplog):
    app.task(lambda: 0, name="shop.jobs.hello", executor="thread")
    async with app.worker():
        await app.send("jobs.hello")
        await until(lambda: "not a task of this worker, which has shop.jobs.hello" in caplog.text)
