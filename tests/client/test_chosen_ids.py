import asyncio

import pytest

from aqworker import EnqueueFailed, JobExists, ResultUnavailable
from tests.support.marks import BOTH_STORES, EVERY_STORE
from tests.support.waiting import until_state, until_stats


@BOTH_STORES
async def test_an_id_is_taken_until_its_job_ends_although_it_keeps_no_result(app):
    runs = []

    @app.task(ignore_result=True)
    async def notify(number: int) -> object:
        runs.append(number)
        return object()  # which could not be stored

    once = notify.options(id="order-7")
    job = await once.enqueue(1)
    with pytest.raises(JobExists):
        await once.enqueue(2)
    async with app.worker():
        with pytest.raises(ResultUnavailable, match="ignore_result"):
            await job.result(10)
        await until_state(await once.enqueue(3), "SUCCESS")
    assert runs == [1, 3]


@BOTH_STORES
async def test_an_id_can_be_used_again_only_when_its_job_has_ended(app, echo):
    named = echo.options(id="report")
    racers = await asyncio.gather(*(named.enqueue(1) for _ in range(5)), return_exceptions=True)
    (first,) = [racer for racer in racers if not isinstance(racer, JobExists)]
    await until_stats(app, ready=1)
    async with app.worker():
        assert await first.result(20) == 1
        assert await (await named.enqueue(2)).result(20) == 2
    assert await echo.job("report").result() == 2
    with pytest.raises(ResultUnavailable, match="a later job has taken its id"):
        await first.result()


@pytest.mark.on("amqp+store", "redis", also=["postgres"])
async def test_a_failed_enqueue_leaves_its_id_free(proxy, app, echo):
    await echo.enqueue("connect")
    proxy.go_down()
    with pytest.raises(EnqueueFailed):
        await echo.options(id="order-7").enqueue(1)
    proxy.come_up()
    job = await echo.options(id="order-7").enqueue(2)
    async with app.worker():
        assert await job.result(20) == 2


@EVERY_STORE
async def test_a_cancelled_enqueue_does_not_free_the_id_of_a_job_that_it_sent(app, echo):
    sending = asyncio.create_task(echo.options(id="order").enqueue(1))
    while (await echo.job("order").status()).state == "UNKNOWN":
        pass
    sending.cancel()
    await asyncio.wait([sending])
    with pytest.raises(JobExists):
        await echo.options(id="order").enqueue(2)
    await until_stats(app, ready=1)
