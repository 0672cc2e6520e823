"""The stage between storing a record and the ack, as integrations use it."""

import asyncio

from aqworker import JobState
from aqworker.config.origins import Origin
from aqworker.task_options import TaskSpec
from aqworker.tasks import Declaration
from tests.support.waiting import until


async def test_a_slow_hook_for_jobs_that_were_cut_short_holds_up_no_other_job(app, echo):
    gate, heard = asyncio.Event(), []

    async def endless():
        await asyncio.Event().wait()

    async def on_cut_short(record):
        heard.append((record.id, record.state))
        await gate.wait()

    spec = TaskSpec.of(endless, {"name": "endless", "time_limit": 0.01})
    task = app._add_task(Declaration(endless, spec, Origin.here(), on_cut_short=on_cut_short))
    jobs = [await task.enqueue() for _ in range(5)]
    async with app.worker(worker_coroutines=1, worker_prefetch_multiplier=1):
        try:
            assert await (await echo.enqueue("through")).result(20) == "through"
            await until(lambda: len(heard) == 1)  # the others wait for their turn
        finally:
            gate.set()
    assert sorted(heard) == sorted((job.id, JobState.FAILURE) for job in jobs)
