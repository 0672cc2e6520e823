"""Values of real libraries, through a real worker and its pool."""

import json
import sys

import pytest

from tests.formats.codec.test_annotations import HEADER, SOURCE
from tests.support import processes

pytestmark = pytest.mark.on("sqlite")


@pytest.mark.libraries
async def test_numpys_and_djangos_values_arrive_and_a_reader_needs_no_codec(conf, cli, tmp_path):
    command = sys.executable, "-m", "tests.support.scientist"
    done = await processes.run(*command, cwd=tmp_path, env=processes.environment(**conf))
    assert done.returncode == 0, done.stderr
    shown = await cli("-A", processes.SAMPLE, "result", "doubled")
    assert json.loads(shown.stdout) == {"dtype": "int64", "items": [0, 2, 4]}


TASKS = """
import asyncio
from aqworker import App
app = App("shop")

@app.task
def in_pool(order: Order, note: Missing) -> Missing:
    return [order.item.id, note]

@app.task
async def on_loop(value: Rows) -> Missing:
    return value

@app.control_command
def poke(worker: Missing, n: int) -> Missing:
    return {"n": n}

async def main():
    async with app, app.worker(worker_concurrency=1):
        job = await in_pool.enqueue(Order(Order.State.NEW, Item(7)), "a")
        print(await job.result(30), await (await on_loop.enqueue([1])).result(30))
        (reply,) = await app.control.broadcast("poke", {"n": 2}, reply=True, timeout=30)
        print(*reply.values())

if __name__ == "__main__":
    asyncio.run(main())
"""


@pytest.mark.slow
async def test_annotations_under_type_checking_do_not_stop_a_worker(conf, tmp_path):
    (tmp_path / "lazy.py").write_text(HEADER + SOURCE + TASKS)
    done = await processes.run(
        sys.executable, "lazy.py", cwd=tmp_path, env=processes.environment(**conf)
    )
    assert done.stdout.splitlines() == ["[7, 'a'] [1]", "{'n': 2}"], done.stderr
