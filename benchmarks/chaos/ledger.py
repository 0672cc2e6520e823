"""What the producers were promised, and what came of it."""

import asyncio
import contextlib
import dataclasses
import itertools
import time

from aqworker import BrokerUnavailable, EnqueueFailed, ResultUnavailable, TaskFailed, TaskRevoked
from aqworker.runtime.outages import Outages
from benchmarks.chaos import tasks
from benchmarks.chaos.evidence import Evidence, Promise
from tests.support.census import true_stats
from tests.support.waiting import until

_CHECKS_AT_ONCE = 500
_PATIENCE = 120


async def patiently(read, *arguments):
    """Read after the last fault. A connection that one has deafened still fails at its next use."""
    async with asyncio.timeout(_PATIENCE):
        return await Outages(lambda _: True).retry_until_available(lambda: read(*arguments))


class Ledger:
    def __init__(self, trace):
        self.trace = trace
        self.evidence = Evidence(is_rabbitmq=str(tasks.app.conf.broker_url).startswith("amqp"))
        self.accepted = self.refused = 0
        """Tasks, with each step of a workflow counted."""

    def expect(self, promise, size=1):
        self.accepted += size
        self.evidence.promises.append(promise)

    async def enqueue(self, work, expected, kind="", *, size=1, delay=0):
        """Return the job, or None if the broker made no promise. A job with a kind is timed."""
        due = time.time() + delay if kind else None
        try:
            job = await (work.options(countdown=delay) if delay else work).enqueue()
        except EnqueueFailed:
            self.refused += size
            return None
        self.expect(Promise(job.id, expected, kind, due), size)
        return job

    async def enqueue_many(self, calls, results, kind=""):
        """Return whether the broker has promised them all."""
        due = time.time() if kind else None
        try:
            jobs = await tasks.app.enqueue_many(calls)
        except EnqueueFailed:
            self.refused += len(calls)
            return False
        for job, expected in zip(jobs, results, strict=True):
            self.expect(Promise(job.id, expected, kind, due))
        return True

    async def until_started(self, call, timeout=120):
        """Get a task going, through any outage, and return its run."""
        async with asyncio.timeout(timeout):
            while (job := await self.enqueue(call, None)) is None:
                await asyncio.sleep(0.05)
            return await until(lambda: self.trace.latest_of_job(job.id), timeout)

    async def close(self, patience):
        """Return the evidence once every job has ended, or nothing has moved for that long."""
        evidence, app = self.evidence, tasks.app
        last_progress, last_news = None, time.monotonic()

        def is_patient():
            nonlocal last_progress, last_news
            self.trace.catch_up()
            if (progress := (len(self.trace.runs), len(evidence.outcomes))) != last_progress:
                last_progress, last_news = progress, time.monotonic()
            return time.monotonic() < last_news + patience

        while await self._collect_outcomes() and is_patient():
            await asyncio.sleep(0.5)
        # A task that has ended may yet be run again, and that has to be counted too.
        while (undrained := await patiently(_undrained, app)) and is_patient():
            await asyncio.sleep(0.2)
        letters = await patiently(app.dead_letters.list)
        self.trace.catch_up()
        return dataclasses.replace(
            evidence,
            leftovers=[*evidence.leftovers, *undrained, *map(repr, letters)],
            runs=sorted(self.trace.runs.values(), key=lambda run: run.began),
            notes=[*self.trace.notes],
        )

    async def _collect_outcomes(self):
        """Return whether any job has still not ended."""
        outcomes, promises = self.evidence.outcomes, self.evidence.promises
        waiting = iter([each.id for each in promises if each.id not in outcomes])
        while share := [*itertools.islice(waiting, _CHECKS_AT_ONCE)]:
            await asyncio.gather(*map(self._look, share))
        return any(each.id not in outcomes for each in promises)

    async def _look(self, id):
        with contextlib.suppress(TimeoutError, BrokerUnavailable, ResultUnavailable):
            try:
                self.evidence.outcomes[id] = await tasks.app.job(id).result(0)
            except (TaskFailed, TaskRevoked) as error:
                self.evidence.outcomes[id] = error


async def _undrained(app):
    stats = [(name, await true_stats(app, name)) for name in await app.queues.names()]
    return [f"{name}: {each}" for name, each in stats if each.ready or each.unacked or each.delayed]
