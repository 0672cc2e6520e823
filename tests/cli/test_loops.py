"""`run --loop`, and the libraries that need it."""

import pytest

from aqworker import TaskFailed
from tests.support import programs
from tests.support.programs import PLACES, as_suspect, call, looks

pytestmark = [pytest.mark.libraries, pytest.mark.slow, pytest.mark.on("redis", also=["postgres"])]

NESTS = """
import asyncio, nest_asyncio

async def inner():
    async with asyncio.timeout(20):
        return await asyncio.sleep(0.01, "nested")

def look():
    return [asyncio.get_event_loop().run_until_complete(inner()), asyncio.run(inner())]
"""
APPLY = "nest_asyncio.apply()\n"

MORE_TASKS = """
@app.task(name="kind")
async def kind():
    return type(asyncio.get_running_loop()).__module__.partition(".")[0]

@app.task(name="apply")
async def apply():
    nest_asyncio.apply()
    return look()

@app.task(name="send")
def send():
    return kind.enqueue_sync().id
"""


async def test_nest_asyncio_works_on_asyncios_own_loop(app, conf, tmp_path):
    options = ("--loop", "asyncio")
    async with programs.worker(tmp_path, conf, NESTS + APPLY, *options, tail=MORE_TASKS) as worker:
        assert await looks(app) == {place: ["nested"] * 2 for place in PLACES}
        assert await as_suspect(app, "kind") == "asyncio"
        assert await app.job(await call(app, "send")).result(20) == "asyncio"
        worker.process.terminate()
        assert await worker.exit_status() == 0
        assert "Traceback" not in worker.log


async def test_a_task_can_apply_nest_asyncio_itself(app, conf, tmp_path):
    conf = conf | {"worker_loop": "asyncio"}
    async with programs.worker(tmp_path, conf, NESTS, tail=MORE_TASKS) as worker:
        assert [await call(app, "apply") for _ in range(2)] == [["nested"] * 2] * 2
        worker.process.terminate()
        assert await worker.exit_status() == 0
        assert "Traceback" not in worker.log


@pytest.mark.parametrize("head", [NESTS, NESTS + APPLY], ids=["in the task", "at import"])
async def test_on_uvloop_the_failure_names_the_option(app, conf, tmp_path, head):
    async with programs.worker(tmp_path, conf, head, tail=MORE_TASKS):
        for task in ("loop", "apply"):
            with pytest.raises(TaskFailed) as failed:
                await call(app, task)
            assert "Start the worker with --loop asyncio" in failed.value.traceback
        assert await call(app, "kind") == "uvloop"


async def test_a_loop_that_was_set_at_import_is_the_one_that_runs(app, conf, tmp_path):
    head = """
        import asyncio
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        look = lambda: asyncio.get_running_loop() is loop
    """
    async with programs.worker(tmp_path, conf, head, "--loop=asyncio"):
        assert [await call(app, "loop"), await as_suspect(app, "loop")] == [True, True]


async def test_an_unknown_loop_is_refused(cli):
    done = await cli("-A", "tests.support.sample", "run", "--loop", "trio", status=2)
    assert all(word in done.stderr for word in ("trio", "uvloop", "asyncio"))
