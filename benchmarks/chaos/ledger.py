"""What the producers were promised, and whether it was kept."""

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from aqworker import (
    EnqueueFailed,
    ResultUnavailable,
    TaskFailed,
    TaskRevoked,
    group,
)
from benchmarks.chaos import tasks
from tests.support.census import true_stats

_CHECKS_AT_ONCE = 500


class Promise(NamedTuple):
    id: str
    expected: object


class Start(NamedTuple):
    id: str
    attempt: int
    pid: int
    at: float
    order: int


@dataclass
class Findings:
    accepted: int
    """Tasks, with each step of a workflow counted."""
    refused: int
    lost: list[str]
    wrong: list[str]
    """Wrong results and failures, dead letters, and queues that did not drain."""
    duplicated: int
    slowest_rerun: float

    @property
    def sound(self):
        return not self.lost and not self.wrong


def _work(number, rng):
    """Return some work, what it must come to, and how many tasks it is."""
    (kind,) = rng.choices(range(6), weights=(60, 12, 12, 8, 5, 3))
    match kind:
        case 0:
            return tasks.triple.call(number), 3 * number, 1
        case 1:
            return tasks.crunch.call(number), tasks.digest(number), 1
        case 2:
            return tasks.triple.options(countdown=rng.uniform(0.1, 3)).call(number), 3 * number, 1
        case 3:
            return tasks.third_time_lucky.call(number), -number, 1
        case 4:
            chain = tasks.triple.call(number).then(tasks.triple).then(tasks.crunch)
            return chain, tasks.digest(9 * number), 3
    members = group(tasks.triple.call(number + offset) for offset in range(4))
    return members.then(tasks.total), 30 * number + 60, 5


class Ledger:
    def __init__(self, journal, rng):
        self.accepted = self.refused = 0
        self.journal = journal
        self._rng = rng
        self._promises = []
        self._numbers = iter(range(10**9))
        journal.touch()

    async def enqueue(self, work, expected, size=1):
        """Return the job, or None if the broker made no promise."""
        try:
            job = await work.enqueue()
        except EnqueueFailed:
            self.refused += size
            return None
        self.expect(job.id, expected, size)
        return job

    def expect(self, id, expected, size=1):
        self.accepted += size
        self._promises.append(Promise(id, expected))

    def starts(self):
        return map(_start, self.journal.read_text().splitlines())

    async def produce_until(self, count, at_once=50):
        """Keep enqueueing, through any outage, until this many tasks have been accepted."""
        while (left := count - self.accepted) > 0:
            work = [_work(next(self._numbers), self._rng) for _ in range(min(left, at_once))]
            jobs = await asyncio.gather(*(self.enqueue(*each) for each in work))
            await asyncio.sleep(0.025 if any(jobs) else 0.2)

    async def until_started(self, call, timeout=120):
        """Get a task going, and return its start."""
        with self.journal.open() as journal:
            journal.seek(0, 2)
            async with asyncio.timeout(timeout):
                while (job := await self.enqueue(call, None)) is None:
                    await asyncio.sleep(0.05)
                while not (found := [line for line in journal if line.startswith(job.id)]):
                    await asyncio.sleep(0.02)
        return _start(found[0])

    async def check(self, app, patience):
        """Wait until every job has ended, or none has for `patience` seconds."""
        waiting, outcomes, last_news = self._promises, {}, time.monotonic()
        while waiting and time.monotonic() < last_news + patience:
            for start in range(0, len(waiting), _CHECKS_AT_ONCE):
                share = waiting[start : start + _CHECKS_AT_ONCE]
                await asyncio.gather(*(_look(app, promise, outcomes) for promise in share))
            if len(left := [each for each in waiting if each.id not in outcomes]) < len(waiting):
                last_news = time.monotonic()
            waiting = left
            await asyncio.sleep(0.2)

        # A task that has ended may yet be run again, and that has to be counted too.
        while (undrained := await _undrained(app)) and time.monotonic() < last_news + patience:
            await asyncio.sleep(0.2)
        starts = defaultdict(list)
        for start in self.starts():
            starts[start.id, start.attempt].append(start.at)
        wrong = [*undrained, *map(repr, await app.dead_letters.list())]
        for id, expected in self._promises:
            if id in outcomes and (outcomes[id] != expected or (id, 1) not in starts):
                wrong.append(f"{id}: {outcomes[id]!r}, not {expected!r}")
        gaps = [later - earlier for times in starts.values() for earlier, later in pairwise(times)]
        lost = [each.id for each in waiting]
        return Findings(self.accepted, self.refused, lost, wrong, len(gaps), max(gaps, default=0))


async def _undrained(app):
    stats = [(name, await true_stats(app, name)) for name in await app.queues.names()]
    return [f"{name}: {each}" for name, each in stats if each.ready or each.unacked or each.delayed]


async def _look(app, promise, outcomes):
    with contextlib.suppress(TimeoutError, ResultUnavailable):
        try:
            outcomes[promise.id] = await app.job(promise.id).result(0)
        except (TaskFailed, TaskRevoked) as error:
            outcomes[promise.id] = error


def _start(line):
    id, attempt, pid, at, order = line.split()
    return Start(id, int(attempt), int(pid), float(at), int(order))
