"""A durable task whose workers are killed."""

import asyncio

import pytest

from aqworker import Settings
from aqworker.runtime.timing import stop
from tests.support import durable
from tests.support.marks import EVERY_STORE
from tests.support.waiting import lines, until

pytestmark = [pytest.mark.faults, EVERY_STORE]


@pytest.mark.timeout(400)
async def test_a_kill_at_every_boundary_repeats_no_finished_step(conf, start_worker, log):
    # Some boundaries have no progress between them, so the job looks like a poison message.
    settings = {"task_max_crashes": 100, "worker_lease": 2}
    app = durable.app
    app.conf.update(**vars(Settings()) | conf | settings)

    async def replace_killed_workers():
        while True:
            options = ("-Q", "default", "-c", 1)
            worker = await start_worker(
                *options, app=durable.__name__, wait=False, env={"DIARY": str(log)}, **settings
            )
            await worker.exit_status(timeout=400)

    async def is_idle_until_approved():
        waiting_for = [each.name for each in (await job.status()).waiting_for]
        assert not (await job.status()).state.final, await job.result(0)
        return waiting_for == ["approval"] and "killed after suspend 3.0" in lines(log)

    async with app, app.worker(queues=["spared"]):
        job = await durable.publish.enqueue(log)
        replacing = asyncio.create_task(replace_killed_workers())
        try:
            await until(is_idle_until_approved, 300)
            await job.signal("approval", durable.Approval("the editor"))
            assert await job.result(100) == (3, durable.Approval("the editor"))
            await until(lambda: "killed after end " in lines(log), 60)
        finally:
            await stop(replacing)
        assert [item async for item in job.stream()] == ["splitting", 3]
        assert (await job.status()).attempt == 1

    diary = lines(log)
    for step in ("split", "ask", "print"):
        stored = next(
            at
            for at, line in enumerate(diary)
            if f"returned:{step}" in line and line.startswith("stored")
        )
        assert f"ran {step}" in diary[:stored]
        assert f"ran {step}" not in diary[stored:]
    children = sorted(line for line in diary if line.startswith("child"))
    assert children == ["child ''", "child 'one two'", "child 'three'"]
    kills = " ".join(line for line in diary if line.startswith("killed"))
    for boundary in (
        "returned:split",
        "sent:count",
        "succeeded:count",
        "sleeping:cool-off",
        "elapsed:cool-off",
        "listening:approval",
        "received:approval",
        "returned:print",
        "emit 0",
        "emit 1",
        "publish ['count']",
    ):
        assert kills.count(boundary) >= 2, boundary
