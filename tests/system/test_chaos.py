"""The short form of benchmarks/chaos."""

import contextlib
import secrets

import pytest

from benchmarks.chaos import tasks
from benchmarks.chaos.faults import OF_TRANSACTIONS
from benchmarks.chaos.orders import Mistake
from benchmarks.chaos.run import Plan, deploy, run

TRANSACTIONAL = ("postgres", "redis+outbox")

pytestmark = [pytest.mark.on("sqlite", "redis", "amqp", *TRANSACTIONAL), pytest.mark.faults]

SHORT = {"tasks": 1000, "workers": 2, "lease": 1}


@pytest.fixture
def chaos(kind, tmp_path, request):
    rabbit = request.getfixturevalue("rabbit_server") if kind.startswith("amqp") else None

    def start(settings=None, **plan):
        settings = {"namespace": f"t{secrets.token_hex(6)}"} | (settings or {})
        return run(Plan(kind, settings=settings, **SHORT | plan), tmp_path, rabbit)

    return start


def assert_orders_kept(orders):
    assert min(orders.committed, orders.rolled_back) > 0
    assert (orders.ghosts, orders.unknown) == ([], [])


async def test_no_accepted_task_is_lost_under_every_kind_of_fault(chaos, kind):
    report = await chaos(faults=8 if kind == "sqlite" else 19 if kind in TRANSACTIONAL else 12)
    assert report.findings.accepted >= 1000
    assert (report.findings.lost, report.findings.wrong, report.casualties) == ([], [], [])
    if kind in TRANSACTIONAL:
        assert_orders_kept(report.orders)


@pytest.mark.on(*TRANSACTIONAL, "amqp+outbox")
async def test_killed_senders_and_relays_lose_nothing_and_repeat_nothing(chaos):
    report = await chaos(tasks=100, faults=9, kinds=OF_TRANSACTIONS, lease=8)
    assert_orders_kept(report.orders)
    assert (report.findings.lost, report.findings.duplicated, report.sound) == ([], 0, True)


@pytest.mark.on("sqlite", "redis", "amqp", "postgres")
async def test_with_no_faults_nothing_runs_twice(chaos):
    findings = (await chaos(faults=0, lease=8)).findings
    assert (findings.sound, findings.duplicated, findings.refused) == (True, 0, 0)


@pytest.mark.on("redis")
async def test_the_checker_fails_when_a_killed_workers_tasks_do_not_run_again(chaos):
    early = {"task_acks_late": False}
    report = await chaos(early, tasks=50, faults=1, kinds=["kill worker"], patience=3)
    assert any("WorkerLost" in finding for finding in report.findings.wrong)
    assert not report.sound


@pytest.mark.on("redis+outbox")
async def test_the_checker_fails_when_the_task_of_a_rolled_back_order_runs(chaos):
    mistake = Mistake.NO_TRANSACTION
    report = await chaos(tasks=50, faults=3, kinds=["kill senders"], mistake=mistake, lease=8)
    assert report.orders.ghosts
    assert (report.findings.sound, report.casualties, report.sound) == (True, [], False)


@pytest.mark.on("redis+outbox")
async def test_the_checker_fails_when_a_committed_order_has_no_task(chaos):
    mistake = Mistake.NO_TASK
    report = await chaos(tasks=50, faults=2, kinds=["kill senders"], mistake=mistake, patience=2)
    assert report.orders.unknown
    assert set(report.orders.unknown) <= set(report.findings.lost)
    assert not report.sound


@pytest.mark.on("sqlite")
async def test_the_checker_reports_a_task_that_never_ends_as_lost(conf, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        _, ledger = await deploy(stack, conf, tmp_path, workers=1)
        job = await ledger.enqueue(tasks.triple.options(queue="unserved").call(1), 3)
        assert (await ledger.check(tasks.app, patience=0.1)).lost == [job.id]
