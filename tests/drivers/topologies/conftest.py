import asyncio
import contextlib
from random import Random

import pytest

from benchmarks.chaos import tasks
from benchmarks.chaos.checks import audit
from benchmarks.chaos.run import deploy
from benchmarks.chaos.traffic import Traffic
from tests.support.waiting import until


@pytest.fixture
async def workload(tmp_path):
    """Start workers on the chaos run's tasks, and return its ledger and its traffic."""
    async with contextlib.AsyncExitStack() as stack:
        fleets = []

        async def start(**settings):
            brisk = {"worker_lease": 3, "broker_connection_timeout": 3}
            small = {"worker_concurrency": 2, "worker_coroutines": 100}
            fleet, ledger = await deploy(stack, brisk | small | settings, tmp_path)
            fleets.append(fleet)
            return ledger, Traffic(ledger, Random(1))

        yield start
        assert [worker.log for fleet in fleets for worker in fleet.casualties] == []


@pytest.fixture
def assert_delivered():
    async def check(ledger):
        evidence = await ledger.close(patience=40)
        verdicts = audit(evidence, ["none_lost", "none_wrong", "nothing_left"])
        assert [breach for each in verdicts.values() for breach in each.breaches] == []

    return check


@pytest.fixture
def assert_whole(assert_delivered):
    """Check that nothing was lost, and that control and events work."""

    async def check(ledger):
        await assert_delivered(ledger)

        async def both_answer():
            return len(await tasks.app.control.ping(timeout=3)) == 2

        await until(both_answer, 40)
        async with tasks.app.events.subscribe("task-started", enable=True) as events:
            job = await tasks.triple.enqueue(1)
            async with asyncio.timeout(20):
                while (await anext(events))["uuid"] != job.id:
                    pass

    return check
