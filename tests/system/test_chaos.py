"""The short form of benchmarks/chaos."""

import contextlib
import secrets

import pytest

from benchmarks.chaos import tasks
from benchmarks.chaos.checks import audit
from benchmarks.chaos.orders import Mistake
from benchmarks.chaos.run import Plan, deploy, run
from benchmarks.chaos.servers import BROKERS

pytestmark = [pytest.mark.on(*BROKERS), pytest.mark.faults, pytest.mark.timeout(600)]

SHORT = {"tasks": 1000, "rate": 60, "workers": 2}
QUICK = {"worker_lease": 2, "broker_connection_timeout": 2}

NEED_A_STEADY_MACHINE = {"rate_kept"}
NEED_THE_DEFAULT_LEASE = {
    "repeats_explained",
    "gil_harmless",
    "keys_in_order",
    "keys_never_overlap",
    "concurrency_kept",
}
"""With so short a lease, a busy machine can itself freeze a worker for too long."""


@pytest.fixture
def chaos(kind, tmp_path, request):
    rabbit = request.getfixturevalue("rabbit_server") if kind == "amqp" else None

    def start(settings=None, **plan):
        own = {"namespace": f"t{secrets.token_hex(6)}", "worker_concurrency": 2}
        settings = own | {"worker_coroutines": 100} | (settings or {})
        return run(Plan(kind, settings=settings, **SHORT | plan), tmp_path, rabbit)

    return start


def breaches(report, *ignored):
    ignored = NEED_A_STEADY_MACHINE.union(*ignored)
    return {name: found[:3] for name, found in report.breaches.items() if name not in ignored}


async def test_nothing_is_lost_or_wrong_under_every_kind_of_fault(chaos):
    report = await chaos(QUICK, faults=None)
    assert breaches(report, NEED_THE_DEFAULT_LEASE) == {}
    unchecked = {name for name, verdict in report.verdicts.items() if not verdict.cases}
    assert unchecked <= NEED_THE_DEFAULT_LEASE


async def test_faults_that_interrupt_no_task_repeat_none(chaos, kind):
    kinds = ["hold GIL", "terminate worker", "kill senders", "kill relay"]
    kinds += [] if kind == "sqlite" else ["kill publishing relay"]
    report = await chaos(tasks=500, faults=None, kinds=kinds)
    assert breaches(report) == {}
    assert report.verdicts["gil_harmless"].cases > 0


@pytest.mark.on("redis")
async def test_the_run_fails_when_a_killed_workers_tasks_do_not_run_again(chaos):
    report = await chaos({"task_acks_late": False}, tasks=50, faults=3, kinds=["kill worker"])
    assert any("WorkerLost" in breach for breach in report.breaches["none_wrong"])


@pytest.mark.on("redis")
async def test_the_run_fails_when_the_task_of_a_rolled_back_order_runs(chaos):
    report = await chaos(tasks=50, faults=3, kinds=["kill senders"], mistake=Mistake.NO_TRANSACTION)
    assert "rolled_back_never_runs" in report.breaches
    assert "committed_runs" not in report.breaches


@pytest.mark.on("redis")
async def test_the_run_fails_when_a_committed_order_has_no_task(chaos):
    mistake = Mistake.NO_TASK
    report = await chaos(tasks=50, faults=2, kinds=["kill senders"], mistake=mistake, patience=3)
    assert {"committed_runs", "none_lost"} <= report.breaches.keys()


@pytest.mark.on("sqlite")
async def test_the_run_fails_when_a_task_never_ends(conf, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        _, ledger = await deploy(stack, conf, tmp_path, workers=1)
        job = await ledger.enqueue(tasks.triple.options(queue="unserved").call(1), 3)
        (breach,) = audit(await ledger.close(patience=0.1))["none_lost"].breaches
        assert job.id in breach
