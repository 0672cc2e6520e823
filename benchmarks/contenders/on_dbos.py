"""DBOS, with workflows of three steps. It always keeps their results.

A worker is `work SOURCE STYLE CONCURRENCY`. With the source `queue` it drains a backlog. With
`direct` it calls the workflows itself, which spares it the queue. The style is `sync` or `async`.
"""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import tally
import uvloop
from dbos import DBOS

command, source, style, concurrency = *sys.argv[1:4], int(sys.argv[4])
DBOS(
    config={
        "name": "bench",
        "system_database_url": tally.URL,
        "application_version": "1",
        "sys_db_pool_size": min(concurrency, 40) + 4,
        "log_level": "ERROR",
    }
)


@DBOS.step()
def step(number, is_first=False):
    return tally.tick(number) if is_first else number


@DBOS.workflow()
def in_thread(number):
    return step(step(step(number, is_first=True)))


@DBOS.step()
async def async_step(number, is_first=False):
    return tally.tick(number) if is_first else number


@DBOS.workflow()
async def on_loop(number):
    return await async_step(await async_step(await async_step(number, is_first=True)))


async def fill():
    DBOS.listen_queues([])
    DBOS.launch()
    await DBOS.register_queue_async(
        "jobs", worker_concurrency=concurrency, polling_interval_sec=0.01
    )
    for number in range(tally.TASKS if source == "queue" else 0):
        if style == "async":
            await DBOS.enqueue_workflow_async("jobs", on_loop, number)
        else:
            await asyncio.to_thread(DBOS.enqueue_workflow, "jobs", in_thread, number)
    DBOS.destroy()


async def work_on_loop():
    async def caller():
        for number in numbers:
            await on_loop(number)

    DBOS.launch()
    numbers = iter(range(tally.TASKS if source == "direct" else 0))
    await asyncio.gather(*(caller() for _ in range(concurrency)), asyncio.Event().wait())


def work_in_threads():
    DBOS.listen_queues(["jobs"] if source == "queue" else [])
    DBOS.launch()
    if source == "direct":
        list(ThreadPoolExecutor(concurrency).map(in_thread, range(tally.TASKS)))
    threading.Event().wait()


if command == "fill":
    uvloop.run(fill())
elif style == "async":
    uvloop.run(work_on_loop())
else:
    work_in_threads()
