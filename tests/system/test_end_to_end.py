"""The main job, with `aqworker run` as a real process, on each broker."""

import asyncio
import os
import signal
import time
from datetime import UTC, datetime

import pytest

from aqworker import TaskFailed
from tests.support.marks import ANY_BROKER, EVERY_BROKER, EVERY_STORE, EVERYWHERE
from tests.support.processes import is_gone
from tests.support.waiting import lines, results, until, until_letters, until_stats

pytestmark = EVERY_BROKER


@EVERYWHERE
async def test_a_worker_process_runs_both_kinds_of_task_a_retry_a_delay_and_a_failure(
    sample, start_worker
):
    queued_before_any_worker = await sample.add.enqueue(2, 3)
    worker = await start_worker()
    assert await queued_before_any_worker.result(20) == 5

    thumb = sample.Thumb("a.png", datetime.now(UTC))
    job = await sample.rename.enqueue(thumb, path="b.png")
    assert await job.result(20) == sample.Thumb("b.png", thumb.made)
    assert await (await sample.pid.enqueue()).result(20) in worker.children()

    assert await (await sample.flaky.enqueue(succeed_at=3)).result(20) == 3

    sent = time.time()
    assert await (await sample.now.options(countdown=0.7).enqueue()).result(20) >= sent + 0.7

    for task in (sample.fail, sample.fail_in_pool):
        with pytest.raises(TaskFailed, match="ValueError: boom") as caught:
            await (await task.enqueue()).result(20)
        assert f"in {task.name}\n    raise ValueError(text)" in caught.value.traceback
        assert "aqworker" not in caught.value.traceback.replace(sample.__file__, "")

    assert [letter.task for letter in await until_letters(sample.app, 2)] == [
        "fail",
        "fail_in_pool",
    ]
    worker.signal(signal.SIGTERM)
    assert await worker.exit_status() == 0
    await until_stats(sample.app, ready=0, unacked=0, delayed=0, dead=2)


@pytest.mark.faults
async def test_another_worker_finishes_a_killed_workers_tasks_within_15_s_by_default(
    sample, start_worker, log, gate
):
    doomed = await start_worker()
    children = doomed.children()
    calls = [sample.hold.call(log, gate)] * 250 + [sample.hold_in_pool.call(log, gate)] * 10
    jobs = await sample.app.enqueue_many(calls)
    await until(lambda: len(lines(log)) == 100 + len(children))

    async with asyncio.timeout(15):
        doomed.kill()
        gate.touch()
        await start_worker(wait=False)
        assert await results(jobs) == [1] * len(jobs)
    assert all(map(is_gone, children))
    await until_stats(sample.app, ready=0, unacked=0, dead=0)


@ANY_BROKER
async def test_a_cpu_backlog_delays_no_coroutine_and_a_second_worker_gets_its_share(
    sample, start_worker, log, tmp_path
):
    gates = [tmp_path / f"gate-{number}" for number in range(500)]
    backlog = await sample.app.enqueue_many(sample.hold_in_pool.call(log, gate) for gate in gates)
    gate_of = {job.id: gate for job, gate in zip(backlog, gates, strict=True)}
    first = await start_worker("-c", 2)
    await until(lambda: len(lines(log)) == 2)

    # No CPU task can end until its gate opens, so this one has waited for none of them.
    assert await (await sample.add.enqueue(1, 2)).result(20) == 3
    await until_stats(sample.app, ready=496)

    second = await start_worker("-c", 2)
    await until(lambda: len(lines(log)) == 4)
    await until_stats(sample.app, ready=492)
    # The four processes go in step, or the shares would depend on which of them gets a CPU.
    for started in range(4, 204, 4):
        for line in lines(log)[-4:]:
            gate_of[line.split()[0]].touch()
        await until(lambda: len(lines(log)) == started + 4)  # noqa: B023
    for gate in gates:
        gate.touch()
    await results(backlog, timeout=60)

    ran_in = [int(line.split()[1]) for line in lines(log)]
    assert len(ran_in) == 500
    for worker in (first, second):
        assert sum(map(ran_in.count, worker.children())) > 100


@pytest.mark.parametrize("whole_group", [False, True])
async def test_term_finishes_running_tasks_and_gives_back_reserved_ones(
    sample, start_worker, log, gate, whole_group
):
    worker = await start_worker("-c", 1, "--coroutines", 2)
    running = [sample.hold.call(log, gate)] * 2 + [sample.hold_in_pool.call(log, gate)]
    running = await sample.app.enqueue_many(running)
    await until(lambda: len(lines(log)) == 3)
    waiting = [sample.hold.call(log, gate)] * 5 + [sample.hold_in_pool.call(log, gate)] * 3
    waiting = await sample.app.enqueue_many(waiting)
    await until_stats(sample.app, ready=5)

    (os.killpg if whole_group else os.kill)(worker.pid, signal.SIGTERM)
    await until_stats(sample.app, ready=8, unacked=3)
    assert worker.alive
    gate.touch()

    assert await worker.exit_status() == 0
    assert await results(running) == [1, 1, 1]
    assert len(lines(log)) == 3
    async with sample.app.worker(worker_concurrency=1):
        assert await results(waiting) == [1] * 8
    assert len(lines(log)) == 11


@pytest.mark.parametrize("signals", [[signal.SIGQUIT], [signal.SIGINT, signal.SIGINT]], ids=str)
async def test_a_cold_shutdown_requeues_running_tasks_at_no_cost_in_attempts(
    sample, start_worker, log, gate, signals
):
    worker = await start_worker("-c", 1, "--coroutines", 2)
    children = worker.children()
    names = ("hold", "hold_in_pool", "hold_in_thread")
    jobs = [await sample.app.tasks[name].enqueue(log, gate) for name in names]
    await until(lambda: len(lines(log)) == 3)

    for signum in signals:
        worker.signal(signum)
        await worker.logs("shutdown:")

    assert await worker.exit_status() == 0
    assert all(map(is_gone, children))
    await until_stats(sample.app, ready=3, unacked=0, dead=0)
    assert [(await job.status()).state for job in jobs] == ["PENDING"] * 3
    gate.touch()
    async with sample.app.worker(worker_concurrency=1):
        assert await results(jobs) == [1, 1, 1]


@pytest.mark.on("redis")
async def test_shutdown_goes_on_past_a_coroutine_that_ignores_its_cancellation(
    sample, start_worker, log
):
    worker = await start_worker("-c", 1, worker_shutdown_timeout=0.1, worker_cancel_timeout=0.2)
    await sample.stubborn.enqueue(log)
    await until(lambda: lines(log))

    worker.signal(signal.SIGTERM)

    assert await worker.exit_status() == 0
    assert "ignored its cancellation" in worker.log
    await until_stats(sample.app, ready=1, unacked=0)


@EVERY_STORE
async def test_without_acks_late_an_interrupted_task_fails_and_a_reserved_one_goes_back(
    admin, sample, start_worker, log, gate
):
    worker = await start_worker("-c", 1)
    assert await (await sample.app.send("flaky_once", [2])).result(20) == 2
    with pytest.raises(TaskFailed, match="OSError"):
        await (await sample.app.send("flaky_once", [3])).result(20)
    interrupted, reserved = [await sample.app.send("hold_once", [log, gate]) for _ in range(2)]
    await until(lambda: lines(log))
    await admin.until_reserved(1)
    assert [each["acknowledged"] for each in await admin.ask("active")] == [True]

    worker.signal(signal.SIGQUIT)
    await worker.exit_status()
    with pytest.raises(TaskFailed, match="runs only once"):
        await interrupted.result(20)
    assert len(await until_letters(sample.app, 2)) == 2

    await start_worker("-c", 1)
    await until(lambda: reserved.id in "".join(lines(log)))
