import asyncio

import pytest

from aqworker import TaskFailed, current_job
from aqworker.workflows import resuming


@pytest.mark.on("sqlite")
async def test_a_job_that_is_interrupted_while_it_resumes_its_work_resumes_it_later(
    app, monkeypatch
):
    stock, is_resuming = [], asyncio.Event()

    @app.task
    async def pick() -> str:
        return stock.pop()

    @app.task
    async def order() -> str:
        return await current_job().run("pick", pick.call())

    async def stall(*_):
        is_resuming.set()
        await asyncio.Event().wait()

    async with app.worker() as worker:
        failed = await order.enqueue()
        with pytest.raises(TaskFailed, match="IndexError"):
            await failed.result(20)
        stock.append("tea")
        with monkeypatch.context() as patch:
            patch.setattr(resuming, "resume_run", stall)
            again = await failed.resume()
            await is_resuming.wait()
        worker.stop(cold=True)
    async with app.worker():
        assert await again.result(20) == "tea"
