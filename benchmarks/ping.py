"""How long `ping()` takes to hear from ten idle workers, beside the timeout it did not wait out.

python -m benchmarks.ping
"""

import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from aqworker import App
from benchmarks.reporting import report, run_benchmark
from benchmarks.servers import DurablePostgres
from tests.support.processes import WorkerProcess, environment
from tests.support.servers import RabbitServer, RedisServer

WORKERS = 10
ROUNDS = 200
TIMEOUT = 1.0
TARGET = 0.025
SERVERS = {
    "Redis": RedisServer,
    "RabbitMQ": RabbitServer,
    "PostgreSQL": DurablePostgres,
    "SQLite": None,
}


async def measure(url, folder):
    (folder / "idle.py").write_text("import aqworker\napp = aqworker.App()\n")
    with contextlib.ExitStack() as stack:
        for number in range(WORKERS):
            arguments = ["-A", "idle", "-b", url, "run", "-n", f"w{number}@bench"]
            worker = WorkerProcess(arguments, folder / f"{number}.log", environment())
            stack.callback(worker.kill)
            await worker.logs("\nready\n")
        times = []
        async with App(broker=url) as app:
            for _ in range(ROUNDS):
                started = time.perf_counter()
                replies = await app.control.ping(timeout=TIMEOUT)
                times.append(time.perf_counter() - started)
                if len(replies) != WORKERS:
                    sys.exit(f"only {len(replies)} of {WORKERS} workers answered on {url}")
                await asyncio.sleep(0.02)  # so that each ping finds them idle
    return times


def main():
    for label, kind in SERVERS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            url = stack.enter_context(kind(folder)).url if kind else f"sqlite:///{folder}/q.db"
            times = asyncio.run(measure(url, Path(folder)))
        median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        yield report(
            f"{label:10} median {median * 1000:5.1f} ms, p99 {p99 * 1000:5.1f} ms, "
            f"first call {times[0] * 1000:5.1f} ms: 1/{TIMEOUT / median:.0f} of the timeout",
            kind is None or median <= TARGET,
        )


if __name__ == "__main__":
    run_benchmark(main)
