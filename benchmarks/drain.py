"""How fast one worker drains a backlog of no-op coroutines, beside taskiq, in one run.

    make bench

Each contender fills a queue, and then its own command starts one worker. The clock runs inside
that worker, from the first task to the moment when every task's number has been seen.
"""

import argparse
import contextlib
import os
import platform
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import track
from rich.table import Table

from tests.support.servers import MissingProgram, RabbitServer, RedisServer

HERE = Path(__file__).parent
PEER = HERE / ".peers" / "taskiq"
PEER_PACKAGES = ["taskiq", "taskiq-redis", "taskiq-aio-pika", "hiredis", "uvloop"]


class Contender(NamedTuple):
    module: str
    programs: Path
    worker: str


AQWORKER = Contender("on_aqworker", Path(sys.executable).parent, "aqworker -A on_aqworker run")
TASKIQ = Contender(
    "on_taskiq",
    PEER / "bin",
    "taskiq worker on_taskiq:broker --workers 1 --max-async-tasks 100 --max-prefetch 100"
    " --log-level ERROR",
)


class Line(NamedTuple):
    label: str
    server: type
    results: bool
    target: float


LINES = [
    Line("Redis, no results", RedisServer, results=False, target=5),
    Line("Redis, with results", RedisServer, results=True, target=5),
    Line("RabbitMQ, no results", RabbitServer, results=False, target=1),
]


class Measure(NamedTuple):
    per_second: float
    cpu_microseconds: float


def install_peer():
    if not (PEER / "bin" / "taskiq").exists():
        venv.create(PEER, with_pip=True, clear=True)
        subprocess.run([PEER / "bin" / "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
    query = "from importlib.metadata import version; print(version('taskiq'))"
    return subprocess.check_output([PEER / "bin" / "python", "-c", query], text=True).strip()


def drain(contender, url, results, tasks, folder, name=None):
    name = name or f"bench{secrets.token_hex(4)}"
    report = folder / f"{name}.txt"
    env = os.environ | {
        "BENCH_URL": url,
        "BENCH_NAME": name,
        "BENCH_TASKS": str(tasks),
        "BENCH_RESULTS": str(int(results)),
        "BENCH_REPORT": str(report),
    }
    where = {"cwd": HERE / "contenders", "env": env}
    subprocess.run([contender.programs / "python", f"{contender.module}.py"], check=True, **where)
    program, *arguments = contender.worker.split()
    log = folder / f"{name}.log"
    with log.open("wb") as output:
        worker = subprocess.Popen(
            [contender.programs / program, *arguments],
            stdout=output,
            stderr=output,
            start_new_session=True,
            **where,
        )
    try:
        deadline = time.monotonic() + 30 + tasks / 200
        while not report.exists():
            if worker.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{contender.module} did not run every task:\n{log.read_text()}")
            time.sleep(0.1)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
    wall, cpu = map(float, report.read_text().split())
    return Measure(tasks / wall, cpu / tasks * 1e6)


def compare(line, tasks, rounds, console):
    """Return each contender's measures. They take turns on one fresh server."""
    measures = {AQWORKER: [], TASKIQ: []}
    with tempfile.TemporaryDirectory() as folder, line.server(folder) as server:
        turns = list(measures) * rounds
        for contender in track(turns, line.label, console=console, auto_refresh=False):
            measure = drain(contender, server.url, line.results, tasks, Path(folder))
            measures[contender].append(measure)
    return measures


def summarise(measures):
    rates = [measure.per_second for measure in measures]
    cpu = statistics.median(measure.cpu_microseconds for measure in measures)
    median = statistics.median(rates)
    return median, f"{median:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})", f"{cpu:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    console = Console(width=None if sys.stdout.isatty() else 140)
    peer = f"taskiq {install_peer()}"

    table = Table(
        "", "aqworker, tasks/s", "CPU µs", f"{peer}, tasks/s", "CPU µs", "ratio", "target"
    )
    missed = False
    for line in LINES:
        try:
            measures = compare(line, options.tasks, options.rounds, console)
        except MissingProgram as missing:
            sys.exit(str(missing))
        ours, *our_cells = summarise(measures[AQWORKER])
        theirs, *their_cells = summarise(measures[TASKIQ])
        met = ours / theirs >= line.target
        missed |= not met
        verdict = f"{line.target:g}: {'met' if met else 'MISSED'}"
        table.add_row(line.label, *our_cells, *their_cells, f"{ours / theirs:.1f}", verdict)
    console.print(table)
    console.print(
        f"Medians of {options.rounds} rounds of {options.tasks:,} tasks. Python "
        f"{platform.python_version()}, {os.cpu_count()} {platform.machine()} cores."
    )
    sys.exit(missed)


if __name__ == "__main__":
    main()
