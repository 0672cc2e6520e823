"""Tasks with acks_late off."""

import asyncio

import pytest

from aqworker import Retry, TaskFailed, current_job
from aqworker.drivers.broker import RELEASE
from aqworker.formats.letters import DeathReason
from aqworker.worker.run.runner import StartChecks
from tests.support.drivers import consuming, publish, take
from tests.support.marks import EVERY_BROKER
from tests.support.processes import CLUSTER
from tests.support.waiting import lines, until, until_letters, until_stats

pytestmark = [pytest.mark.faults, EVERY_BROKER]

IMPATIENT = {"broker_connection_timeout": 1, "broker_connection_retry_on_startup": True}
QUICK = {"worker_lease": 1} | IMPATIENT


@pytest.mark.on("sqlite", "redis", "amqp", "amqp+store", also=["postgres"])
async def test_a_killed_workers_started_jobs_fail_and_its_prefetched_ones_run(
    cluster, make_app, admin, start_worker, kind, log, gate
):
    settings = {"app": CLUSTER, "task_acks_late": False} | QUICK
    doomed = await start_worker("-c", 2, **settings)
    started = await cluster.gated.enqueue(1, log, gate)
    untracked = make_app(task_ignore_result=True)
    await untracked.task(cluster.gated.function).enqueue(2, log, gate)
    await until(lambda: len(lines(log)) == 2)
    if kind == "amqp":
        waiting = [await cluster.gated.enqueue(3, log, gate) for _ in range(2)]
    else:
        unique = await cluster.gated.options(unique="key").enqueue(3, log, gate)
        waiting = [unique, await cluster.gated.call(3, log, gate).then(cluster.number).enqueue()]
    await admin.until_reserved(2)
    doomed.kill()
    gate.touch()

    await start_worker(**settings)
    with pytest.raises(TaskFailed, match="WorkerLost"):
        await started.result(20)
    for job in waiting:
        await job.result(20)
    letters = await until_letters(cluster.app, 2)
    await until_stats(cluster.app, ready=0, unacked=0, dead=2)
    assert {letter.reason for letter in letters} == {DeathReason.CRASHED}
    assert len(lines(log)) == 4


@pytest.mark.on("redis", "amqp+store", also=["postgres"])
@pytest.mark.parametrize("fails_first", [False, True])
async def test_a_lost_connection_does_not_end_a_started_job(proxy, make_app, fails_first):
    app, attempts, gate = make_app(), [], asyncio.Event()

    @app.task(acks_late=False, retry=Retry(2, backoff=0))
    async def once() -> str:
        attempts.append(current_job().attempt)
        await gate.wait()
        if fails_first and attempts == [1]:
            raise OSError
        return "done"

    async with app.worker(worker_coroutines=1, worker_prefetch_multiplier=1):
        job = await once.enqueue()
        await until(lambda: attempts)
        async with app.worker():
            proxy.cut()
            gate.set()
            assert await job.result(20) == "done"
            await until_stats(app, ready=0, unacked=0, dead=0)
    assert attempts == ([1, 2] if fails_first else [1])


async def test_a_mark_lasts_through_a_release_and_only_a_holder_can_make_one(make_backend):
    broker = make_backend().broker
    await publish(broker, b"once")
    for started in (False, True, True):
        async with consuming(broker) as consumer:
            (delivery,) = await take(consumer, 1)
            assert (delivery.started, delivery.crashes) == (started, started)
            if not started:
                assert [await consumer.mark_started(delivery) for _ in range(2)] == [True, True]
            await consumer.assign([], 0)
            assert await consumer.settle([(delivery, RELEASE)]) == [True]
            assert not await consumer.mark_started(delivery)


async def test_a_job_that_is_stopped_between_its_mark_and_its_start_runs_later(app, monkeypatch):
    marked = asyncio.Event()

    @app.task(acks_late=False)
    async def once() -> str:
        return "done"

    async with app.worker():
        mark_started = StartChecks._mark_started

        async def mark_and_wait(checks, reservation):
            await mark_started(checks, reservation)
            marked.set()
            await asyncio.Event().wait()

        monkeypatch.setattr(StartChecks, "_mark_started", mark_and_wait)
        job = await once.enqueue()
        await marked.wait()
    monkeypatch.undo()
    async with app.worker():
        assert await job.result(20) == "done"


@pytest.mark.on("amqp")
async def test_in_a_memory_alarm_such_tasks_still_drain(make_app, rabbit_server, caplog):
    app, impatient, ran = make_app(), make_app(**IMPATIENT), []

    @app.task(acks_late=False, ignore_result=True)
    async def once(number: int) -> None:
        ran.append(number)

    impatient.task(once.function, acks_late=False, ignore_result=True)
    await app.enqueue_many([once.call(number) for number in range(5)])
    await asyncio.to_thread(rabbit_server.ctl, "set_vm_memory_high_watermark", "0")
    try:
        async with impatient.worker():
            await until(lambda: len(ran) == 5)
    finally:
        await asyncio.to_thread(rabbit_server.ctl, "set_vm_memory_high_watermark", "0.4")
    assert "could not record" in caplog.text
    await until_stats(app, ready=0, unacked=0, dead=0)
