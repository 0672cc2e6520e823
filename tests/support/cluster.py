"""Tasks for the tests of workflows, limits and schedules that need real processes."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path

from aqworker import App, Limit, Retry, StepFailure, current_job
from tests.support.sample import note

app = App("cluster")


@dataclass
class Box:
    value: int


@app.task
async def number(value: int) -> int:
    return value


@app.task
async def gated(value: int, log: Path, gate: Path) -> int:
    note(log)
    while not gate.exists():
        await asyncio.sleep(0.02)
    return value


@app.task
def box(value: int, plus: int = 0) -> Box:
    return Box(value + plus)


@app.task(queue="other", ignore_result=True)
async def unbox(box: Box) -> int:
    return box.value


@app.task
def collect(values: list, log: Path) -> list:
    note(log)
    return values


@app.task
def alert(failure: StepFailure, log: Path) -> None:
    note(log, f"{failure.workflow_id} {failure.job_id} {failure.type}")


@app.task
def lineage(earlier: list | None = None) -> list:
    job = current_job()
    return [*(earlier or ()), (job.id, job.parent_id, job.root_id)]


@app.task
def spawn() -> str:
    return lineage.enqueue_sync().id


@app.task(name="in_turn", retry=Retry(attempts=3, backoff=0.01), ignore_result=True)
async def in_turn(log: Path, key: int, number: int) -> None:
    def write(what):
        with log.open("a") as file:
            file.write(f"{key} {number} {what}\n")

    write("begins")
    await asyncio.sleep(0.002)
    if (key + number) % 10 == 0 and current_job().attempt == 1:
        raise OSError("the first attempt fails")
    write("ends")


@app.task(name="in_turn_in_pool", retry=Retry(attempts=3, backoff=0.01), ignore_result=True)
def in_turn_in_pool(log: Path, key: int, number: int) -> None:
    asyncio.run(in_turn(log, key, number))


if "LIMITS" in os.environ:

    @app.task(name="pair", limit=Limit(concurrency=2))
    async def pair(log: Path, gate: Path) -> tuple:
        began = time.monotonic()
        await gated(0, log, gate)
        await asyncio.sleep(0.03)
        return began, time.monotonic(), current_job().attempt

    @app.task(name="pair_in_pool", limit=Limit(concurrency=2))
    def pair_in_pool(log: Path, gate: Path) -> tuple:
        return asyncio.run(pair(log, gate))

    @app.task(name="blocking", limit=Limit(concurrency=1))
    async def blocking(log: Path, gate: Path) -> None:
        note(log)
        while not gate.exists():
            time.sleep(0.02)

    @app.task(name="paced", limit=Limit(rate="20/s"))
    async def paced() -> tuple:
        return time.monotonic(), current_job().attempt


if "TICKS" in os.environ:
    app.schedule("pulse", number.call(1), every=float(os.environ["TICKS"]))
    app.schedule("nightly", number.call(2).then(box), cron="0 3 * * *", tz="europe/berlin")
