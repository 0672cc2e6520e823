"""How long a worker's tasks take to start elsewhere after its end, with default settings.

python -m benchmarks.recovery
"""

import asyncio
import contextlib
import itertools
import signal
import tempfile
import time
from pathlib import Path

from aqworker import App, Settings
from benchmarks.reporting import report, run_benchmark
from benchmarks.servers import DurablePostgres
from tests.support.processes import WorkerProcess, environment
from tests.support.servers import RabbitServer, RedisServer
from tests.support.waiting import lines, until

KILLS = 4
"""From the second on, the tasks are suspects, and a child process has to start for them."""
KILL_TARGET = 3.0
SILENCE_TARGET = Settings.worker_lease + 1
_SETTLING = 2.5

ENDS = {
    "killed": (WorkerProcess.kill, KILLS, KILL_TARGET),
    "killed with its descendants": (WorkerProcess.kill_with_descendants, KILLS, KILL_TARGET),
    "silent": (lambda worker: worker.signal(signal.SIGSTOP), 1, SILENCE_TARGET),
}


async def measure(settings, folder, end, times):
    """Return the longest wait. Of a killed worker's tasks, one has a Limit."""
    log, numbers, waits = folder / "started", itertools.count(), []
    tasks = ["hold", "hold_alone"] if times > 1 else ["hold"]
    async with App(**settings) as app, contextlib.AsyncExitStack() as stack:

        async def start():
            arguments, env = ["-A", "tests.support.rough", "run"], environment(**settings)
            worker = WorkerProcess(arguments, folder / str(next(numbers)), env | {"LIMITS": "1"})
            stack.callback(worker.kill)
            await worker.logs("\nready\n")
            return worker

        holder = await start()
        for task in tasks:
            await app.send(task, [log, folder / "never"])
        await until(lambda: len(lines(log)) == len(tasks))
        for round_ in range(2, times + 2):
            heir = await start()
            await asyncio.sleep(_SETTLING)
            ended = time.monotonic()
            end(holder)
            await until(lambda: len(lines(log)) == round_ * len(tasks), 60)  # noqa: B023
            waits.append(time.monotonic() - ended)
            holder = heir
    return max(waits)


def main():
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        root = Path(temporary)
        redis = stack.enter_context(RedisServer(root / "redis")).url
        rabbit = stack.enter_context(RabbitServer(root / "rabbitmq")).url
        postgres = stack.enter_context(DurablePostgres(root / "postgres")).url
        brokers = {
            "Redis": {"broker_url": redis},
            "RabbitMQ": {"broker_url": rabbit, "store_url": redis},
            "PostgreSQL": {"broker_url": postgres},
            "SQLite": {"broker_url": f"sqlite:///{root}/queue.db"},
        }
        for number, (broker, how) in enumerate(itertools.product(brokers, ENDS)):
            (folder := root / str(number)).mkdir()
            end, times, target = ENDS[how]
            settings = brokers[broker] | {"namespace": f"run{number}"}
            wait = asyncio.run(measure(settings, folder, end, times))
            yield report(f"{broker:10} {how:28} {wait:4.1f} s, of {target:g} s", wait <= target)


if __name__ == "__main__":
    run_benchmark(main)
