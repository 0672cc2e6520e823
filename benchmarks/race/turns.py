"""One contender's turn at one trial. Each trial returns its figures by name."""

import contextlib
import mmap
import os
import secrets
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg

from benchmarks.race import contenders
from benchmarks.race.relay import Relay

TASKS = 10_000
DISTANCE = 0.002
"""The seconds that a distant trial adds to each round trip."""
_FROM_ONE_CALLER = 3000
_PROBES = 1000
_UNSET = bytes(8)


class Turn(contextlib.ExitStack):
    def __init__(self, contender, url, tasks, *, results=False, work="noop"):
        super().__init__()
        self.contender, self.url, self.tasks = contender, url, tasks
        self.worker_url = url
        self.name = f"bench{secrets.token_hex(4)}"
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._ran, self._sent = self._share("ran"), self._share("sent")
        self._workers = []
        self._env = os.environ | contenders.variables(url)
        self._env |= {
            "BENCH_URL": url,
            "BENCH_NAME": self.name,
            "BENCH_FOLDER": str(self.folder),
            "BENCH_RESULTS": str(int(results)),
            "BENCH_WORK": work,
        }
        if contender.source:
            self._env["PYTHONPATH"] = contender.source

    @property
    def ran(self):
        return memoryview(self._ran[:]).cast("d")

    @property
    def sent(self):
        return memoryview(self._sent[:]).cast("d")

    def send(self, first, end, callers=100, pause=0):
        """Return the rate, from when every caller has connected and sent one."""
        self._call(f"send {first} {end} {callers} {pause}", "could not send")
        times = sorted(self.sent[first:end])
        self._require(times[0], "did not send every task")
        times = times[2 * callers :]
        return (len(times) - 1) / (times[-1] - times[0]) if times[1:] else None

    def fill(self, options=0):
        """Most contenders take one option, the number of the first task."""
        self._call(f"fill {options}", "could not send")

    def start_worker(self):
        self._workers.append(self._start(self.contender.worker, BENCH_URL=self.worker_url))

    def signal_workers(self, signum):
        for worker in self._workers:
            worker.send_signal(signum)

    def wait(self, end):
        """Wait until the tasks below this number have all run."""
        gap, deadline = 0, time.monotonic() + 30
        while (found := self._ran.find(_UNSET, gap, 8 * end)) >= 0:
            if found > gap:
                gap, deadline = found, time.monotonic() + 30
            self._require(time.monotonic() < deadline, "did not run every task")
            time.sleep(0.005 if end == 1 else 0.05)

    def drain(self, workers=1, first=0):
        """Time the tasks from number `first` on. On PostgreSQL, wait for the last ack too."""
        observer = self.connect() if self.contender.unsettled else None
        if observer and workers:
            observer.execute("ANALYZE")  # as autovacuum soon would. procrastinate depends on it.
        for _ in range(workers):
            self.start_worker()
        self.wait(first + 1)
        cpu_before, since = self.cpu(), time.monotonic()
        self.wait(self.tasks)
        ended = self._wait_for_acks(observer) if observer else max(self.ran)
        cpu, ran = self.cpu() - cpu_before, self.ran[first:]
        if self.contender.name == "aqworker":
            self._call("check", "did not settle every task")
        timed = sum(at > since for at in ran) or 1
        return {"rate": (len(ran) - 1) / (ended - min(ran)), "cpu": cpu / timed * 1e6}

    def connect(self):
        return self.enter_context(
            psycopg.connect(self.url, autocommit=True, prepare_threshold=None)
        )

    def cpu(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._processes())

    def megabytes(self):
        return sum(process.memory_info().rss for process in self._processes()) / 1e6

    def _wait_for_acks(self, observer):
        """Return the time by which the last one had committed."""
        deadline = time.monotonic() + 60
        while True:
            asked = time.monotonic()
            if not observer.execute(f"SELECT FROM {self.contender.unsettled} LIMIT 1").rowcount:
                return asked
            self._require(asked < deadline, "did not acknowledge every task")
            time.sleep(0.01)

    def _processes(self):
        roots = [psutil.Process(worker.pid) for worker in self._workers if worker.poll() is None]
        return [each for root in roots for each in (root, *root.children(recursive=True))]

    def _share(self, name):
        with (self.folder / name).open("w+b") as file:
            file.truncate(8 * self.tasks)
            return self.enter_context(mmap.mmap(file.fileno(), 0))

    def _call(self, words, complaint):
        process = self._start(f"python on_{{name}}.py {words}")
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(120)
        self._require(process.returncode == 0, complaint)

    def _start(self, command, **variables):
        program, *arguments = command.format(name=self.contender.name).split()
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [self.contender.programs / program, *arguments],
                cwd=contenders.FOLDER,
                env=self._env | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_kill, process)
        return process

    def _require(self, condition, complaint):
        if not condition:
            log = (self.folder / "log").read_text()[-3000:]
            raise SystemExit(f"{self.contender.name} {complaint}:\n{log}")


def _kill(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def throughput(contender, url, results=False, tasks=TASKS):
    """Enqueue from one caller and then from a hundred, and only then start a worker."""
    with Turn(contender, url, contender.share(tasks), results=results) as turn:
        alone = min(_FROM_ONE_CALLER, turn.tasks // 2)
        one, hundred = turn.send(0, alone, 1), turn.send(alone, turn.tasks)
        return {"one": one, "hundred": hundred, **turn.drain()}


def enqueueing(contender, url):
    with Turn(contender, url, 3 * TASKS, results=True) as turn:
        rate = turn.send(0, turn.tasks)
        turn.drain()
        return {"hundred": rate}


def backlog(contender, url, results=False, tasks=5000):
    with Turn(contender, url, contender.share(tasks), results=results) as turn:
        turn.fill()
        return turn.drain()


def behind_a_snapshot(contender, url):
    """Drain while PostgreSQL may remove no dead row. Compare the last tenth with the first."""
    with Turn(contender, url, contender.share(TASKS), results=True) as turn:
        turn.connect().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        turn.fill()
        figures, ran, tenth = turn.drain(), sorted(turn.ran), turn.tasks // 10
        return figures | {"slowdown": (ran[-1] - ran[-1 - tenth]) / (ran[tenth] - ran[0])}


def idle(contender, url, results=False):
    """Start a worker for one task, and then send it others, 2 ms apart."""
    with Turn(contender, url, _PROBES, results=results) as turn:
        turn.send(0, 1)
        launched = time.monotonic()
        turn.start_worker()
        turn.wait(1)
        turn.send(1, _PROBES, callers=1, pause=0.002)
        turn.wait(_PROBES)
        waits = [1000 * (ran - sent) for ran, sent in zip(turn.ran, turn.sent, strict=True)]
        percentiles = statistics.quantiles(waits[10:], n=100)  # the first also had to connect
        return {
            "first": 1000 * (turn.ran[0] - launched),
            "memory": turn.megabytes(),
            "p50": percentiles[49],
            "p99": percentiles[98],
        }


def pooled(contender, url):
    with Turn(contender, url, contender.share(4000), work="pooled") as turn:
        turn.send(0, turn.tasks)
        return turn.drain()


def distant(contender, url, work="noop", tasks=TASKS):
    """Fill the queue directly, and drain it through a relay."""
    port = urlsplit(url).port
    with (
        Relay(port, DISTANCE) as relay,
        Turn(contender, url, contender.share(tasks), work=work) as turn,
    ):
        turn.send(0, turn.tasks)
        turn.worker_url = url.replace(f":{port}", f":{relay.port}")
        added = relay.added()
        relay.held()
        return turn.drain() | {"added": 1000 * added, "held": 1000 * relay.held()}


def burning(contender, url, tasks=120):
    with Turn(contender, url, tasks, results=True, work="burn") as turn:
        if contender.name != "bare":
            turn.send(0, tasks)
        turn.start_worker()
        turn.wait(tasks)
        return {"rate": (tasks - 2) / (max(turn.ran) - statistics.mean(sorted(turn.ran)[:2]))}


def napping(contender, url, tasks=40_000):
    with Turn(contender, url, tasks, results=True, work="nap") as turn:
        if contender.name != "bare":
            turn.send(0, tasks)
        turn.drain()
        return {"rate": tasks / (max(turn.ran) - min(turn.ran) + 1)}
