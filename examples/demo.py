"""Start a worker process, give it a coroutine task and a CPU task, and print the results."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from aqworker import App

app = App("demo")


@app.task
async def greet(name: str) -> str:
    await asyncio.sleep(0.1)
    return f"Hello, {name}, from the worker's event loop in process {os.getpid()}"


@app.task
def count_primes(below: int) -> str:
    count = sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, below))
    return f"{count:,} primes below {below:,}, from pool process {os.getpid()}"


async def send_tasks() -> None:
    async with app:
        greeting = await greet.enqueue("world")
        primes = await count_primes.enqueue(below=200_000)
        print(await greeting.result(timeout=60), flush=True)
        print(await primes.result(timeout=60), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        app.conf.broker_url = url = f"sqlite:///{folder}/queue.db"
        command = [sys.executable, "-m", "aqworker", "-A", "demo", "-b", url, "run"]
        with subprocess.Popen(command, cwd=Path(__file__).parent) as worker:
            try:
                asyncio.run(send_tasks())
            finally:
                worker.terminate()
