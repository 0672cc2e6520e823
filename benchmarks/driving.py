"""Filling a queue and starting a worker, for a benchmark whose module has its own app."""

import contextlib
import itertools

from tests.support.processes import WorkerProcess, environment


async def send(app, calls):
    calls = iter(calls)
    while batch := list(itertools.islice(calls, 5000)):
        await app.enqueue_many(batch)


@contextlib.asynccontextmanager
async def running_worker(module, server, folder, *, pool, **settings):
    command = ["-A", module, "run", "--concurrency", pool, "--coroutines", 100]
    variables = environment(broker_url=server.url, **settings)
    process = WorkerProcess(command, folder / "worker.log", variables)
    try:
        await process.logs("\nready\n")
        yield
    finally:
        process.kill_with_descendants()
