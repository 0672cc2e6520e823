"""Short tasks that are sent to a pool process before it is free."""

import asyncio
import contextlib
import math
import time
from collections import Counter

import pytest

from aqworker import Progress, Queue, TaskFailed, TaskRevoked
from aqworker.client import lanes
from aqworker.worker.pool import child_queue, send_ahead
from tests.support.waiting import lines, results, until, until_stats

pytestmark = [pytest.mark.on("sqlite"), pytest.mark.slow]

NEVER = 600.0
ANSWERED = {"reply": True, "limit": 1, "timeout": 30}


class Scene:
    """A worker that takes every task to be short, and recalls none merely because time passes."""

    def __init__(self, sample, tmp_path):
        self.sample, self.app = sample, sample.app
        self.log, self.gate, self.open = tmp_path / "log", tmp_path / "gate", tmp_path

    async def held(self, gate=None, **options):
        return await self.sample.hold_in_pool.options(**options).enqueue(
            self.log, gate or self.gate
        )

    async def quick(self, count, **options):
        return [await self.held(self.open, **options) for _ in range(count)]

    @contextlib.asynccontextmanager
    async def worker(self, ahead, size=1, **settings):
        """Wait until each process runs a task, and so many others have been sent ahead."""
        settings |= {"worker_concurrency": size, "worker_prefetch_multiplier": 20}
        async with self.app.worker(**settings) as worker:
            self.slots = worker.parts.held_runs.slots[lanes.POOL]
            try:
                await until(lambda: len(lines(self.log)) == size and self.count_ahead() == ahead)
                yield worker
            except BaseException:
                worker.stop(cold=True)
                raise

    def count_ahead(self):
        self.slots.send_ahead.wake()  # nothing is sent while the loop lags, as it may in a test
        return len(self.slots.send_ahead)

    async def count_ahead_at_rest(self):
        self.count_ahead()
        await asyncio.sleep(0)
        return self.count_ahead()

    def ran(self):
        return [line.split()[0] for line in lines(self.log)]

    def pid_of(self, job):
        (pid,) = [int(line.split()[1]) for line in lines(self.log) if line.startswith(job.id)]
        return pid

    def block_until_started(self, count):
        """Open the gate, and keep the worker's loop from hearing what the process does next."""
        self.gate.touch()
        deadline = time.monotonic() + 20
        while len(self.ran()) < count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def scene(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(send_ahead, "SHORT", math.inf)
    monkeypatch.setattr(send_ahead, "WORK", math.inf)
    monkeypatch.setattr(child_queue, "PATIENCE", NEVER)
    monkeypatch.setattr(child_queue, "START_WITHIN", NEVER)
    return Scene(sample, tmp_path)


def ids(*jobs):
    return [job.id for job in jobs]


async def inspected(app, command):
    (tasks,) = (await getattr(app.control.inspect(limit=1, timeout=20), command)()).values()
    return [each["id"] for each in tasks]


async def test_a_process_goes_on_without_its_worker_and_only_its_task_is_active(scene, tmp_path):
    first, quick = await scene.held(), await scene.quick(2)
    second, last = await scene.held(tmp_path / "later"), await scene.held(scene.open)
    async with scene.worker(ahead=4):
        assert len(scene.slots.running) == 1
        scene.block_until_started(4)
        assert await inspected(scene.app, "active") == ids(second)
        assert await inspected(scene.app, "reserved") == ids(last)
        assert await results([first, *quick]) == [1, 1, 1]
        (tmp_path / "later").touch()
        await last.result(20)
    assert scene.ran() == ids(first, *quick, second, last)


async def test_a_death_is_blamed_on_the_running_task_alone(scene):
    before = [await scene.held(), *await scene.quick(2)]
    killer = await scene.sample.kill_own_process.enqueue(scene.log)
    after = await scene.quick(2)
    async with scene.worker(ahead=5, task_max_crashes=1):
        scene.block_until_started(4)
        with pytest.raises(TaskFailed, match="WorkerLost"):
            await killer.result(20)
        assert await results([*before, *after]) == [1] * 5
    assert scene.ran() == ids(*before, killer, *after)


async def test_a_failure_with_tasks_behind_it_is_logged_once_and_spares_them(scene, caplog):
    first, failing = await scene.held(), await scene.sample.fail_in_pool.enqueue()
    after = await scene.quick(2)
    async with scene.worker(ahead=3):
        scene.gate.touch()
        with pytest.raises(TaskFailed, match="boom"):
            await failing.result(20)
        await results(after)
    assert scene.ran() == ids(first, *after)
    assert [each.task_id for each in caplog.records if each.exc_info] == ids(failing)


async def test_a_task_that_was_sent_ahead_has_its_soft_limit_and_its_progress(scene, tmp_path):
    _, limited = await scene.held(), await scene.sample.tidy_up.enqueue(True)
    reporting = await scene.sample.report.enqueue(tmp_path / "later")
    async with scene.worker(ahead=2) as worker:
        scene.gate.touch()
        assert await limited.result(20) == "tidied"
        async with asyncio.timeout(20):
            async for status in reporting.watch():
                if status.progress == Progress(10_000, 20_000, "halfway"):
                    assert (status.state, status.worker) == ("STARTED", worker.hostname)
                    (tmp_path / "later").touch()
    assert status.progress == Progress(20_000, 20_000)


async def test_limits_and_run_times_count_from_the_true_start(scene):
    first, quick = await scene.held(), await scene.held(scene.open)
    overrun = await scene.app.tasks["overrun"].enqueue(scene.log)
    last = await scene.held(scene.open)
    async with scene.worker(ahead=3) as worker:
        runs = {run.message.id: run for queue in queues(scene) for run in queue.runs}
        opened = time.monotonic()
        scene.block_until_started(3)
        seen = time.monotonic()
        worker.parts.held_runs.active()
        with pytest.raises(TaskFailed, match="TimeLimitExceeded"):
            await overrun.result(20)
        assert await results([first, quick, last]) == [1, 1, 1]
    timed = runs[quick.id]
    assert opened <= timed.began <= timed.began + timed.elapsed() <= seen
    assert opened <= runs[overrun.id].began <= seen
    assert scene.ran()[:2] + scene.ran()[3:] == ids(first, quick, last)


def queues(scene):
    return list(scene.slots.send_ahead._queues)


async def test_a_limit_that_falls_due_after_its_task_has_ended_kills_nothing(scene, tmp_path):
    first, second = await scene.held(), await scene.held(tmp_path / "later")
    async with scene.worker(ahead=1, task_time_limit=NEVER):
        (run,) = scene.slots.running
        scene.block_until_started(2)
        run.runner._time_out(run, NEVER)
        (tmp_path / "later").touch()
        assert await results([first, second]) == [1, 1]
    assert scene.pid_of(first) == scene.pid_of(second)


async def test_terminating_a_task_spares_those_around_it(scene, tmp_path):
    first, doomed = await scene.held(), await scene.held(tmp_path / "never")
    after = await scene.quick(2)
    async with scene.worker(ahead=3, task_max_crashes=1):
        scene.block_until_started(2)
        await doomed.revoke(terminate=True)
        with pytest.raises(TaskRevoked):
            await doomed.result(20)
        assert await results([first, *after]) == [1, 1, 1]
    assert scene.ran() == ids(first, doomed, *after)


async def test_a_revoked_task_is_recalled_and_the_others_keep_their_order(scene):
    first, (second, revoked, third) = await scene.held(), await scene.quick(3)
    async with scene.worker(ahead=3):
        await revoked.revoke()
        await until(lambda: scene.slots.waiting == 2)
        scene.gate.touch()
        await results([first, second, third])
        with pytest.raises(TaskRevoked):
            await revoked.result(20)
    assert scene.ran() == ids(first, second, third)


async def test_a_process_leaves_what_a_silent_worker_sent_long_ago(scene, monkeypatch):
    monkeypatch.setattr(child_queue, "START_WITHIN", 0)
    first, stale = await scene.held(), await scene.quick(2)
    async with scene.worker(ahead=2):
        scene.gate.touch()
        await first.result(20)
        monkeypatch.setattr(send_ahead, "SHORT", 0)
        (queue,) = queues(scene)
        queue.child.dismiss()  # it reads every request before it exits
        await results(stale)
    assert scene.pid_of(first) not in map(scene.pid_of, stale)


async def test_a_task_that_could_expire_in_a_process_is_not_sent_ahead(scene):
    jobs = [await scene.held(), *await scene.quick(1, expires=2 * NEVER)]
    jobs += await scene.quick(1, expires=NEVER / 2)
    async with scene.worker(ahead=1):
        await until(lambda: scene.slots.waiting == 2)
        assert await scene.count_ahead_at_rest() == 1
        scene.gate.touch()
        await results(jobs)


async def test_tasks_behind_one_that_turns_out_long_go_to_another_process(
    scene, tmp_path, monkeypatch
):
    long, brief = await scene.held(tmp_path / "later"), await scene.held()
    behind = await scene.quick(6)
    async with scene.worker(ahead=6, size=2):
        monkeypatch.setattr(child_queue, "PATIENCE", 0.025)
        for queue in queues(scene):
            queue._timer.cancel()
            queue._watch()
        scene.gate.touch()
        await results(behind)
        (tmp_path / "later").touch()
        await long.result(20)
    assert set(map(scene.pid_of, behind)) == {scene.pid_of(brief)}


async def test_a_higher_priority_overtakes_what_was_sent_ahead(scene):
    scene.app.conf.update(task_queues=[Queue("default", priorities=2)])
    first, usual = await scene.held(), await scene.quick(2)
    async with scene.worker(ahead=2):
        urgent = await scene.held(scene.open, priority=1)
        await until(lambda: scene.slots.waiting == 3)
        scene.gate.touch()
        await results([urgent, *usual])
    assert scene.ran() == ids(first, urgent, *usual)


@pytest.mark.parametrize("how", ["pause", "cancel_consumer", "shutdown"])
async def test_tasks_that_were_sent_ahead_go_back_to_the_broker(scene, how):
    first, _ = await scene.held(), await scene.quick(3)
    async with scene.worker(ahead=3) as worker:
        if how == "pause":
            await scene.app.queues.pause("default")
        elif how == "cancel_consumer":
            await scene.app.control.cancel_consumer("default", **ANSWERED)
        else:
            worker.stop()
        await until_stats(scene.app, ready=3)
        scene.gate.touch()
        await first.result(20)
    assert scene.ran() == ids(first)


async def test_a_pool_that_shrinks_starts_nothing_until_it_fits(scene, tmp_path):
    first, second = await scene.held(), await scene.held(tmp_path / "later")
    behind = await scene.quick(4)
    async with scene.worker(ahead=4, size=2):
        await scene.app.control.pool_shrink(1, **ANSWERED)
        scene.gate.touch()
        await first.result(20)
        assert await inspected(scene.app, "active") == ids(second)
        assert len(scene.ran()) == 2
        (tmp_path / "later").touch()
        await results(behind)
    assert len(set(map(scene.pid_of, behind))) == 1


async def test_after_a_restart_of_the_pool_no_task_starts_in_an_old_process(scene):
    first, behind = await scene.held(), await scene.quick(2)
    async with scene.worker(ahead=2, worker_pool_restarts=True):
        await scene.app.control.pool_restart(**ANSWERED)
        scene.gate.touch()
        await results(behind)
    assert scene.pid_of(first) not in map(scene.pid_of, behind)


@pytest.mark.parametrize(
    ("setting", "each"),
    [({"worker_max_tasks_per_child": 2}, 2), ({"worker_max_memory_per_child": 1}, 1)],
)
async def test_a_process_is_sent_no_more_than_it_may_run(scene, setting, each):
    jobs = [await scene.held(), *await scene.quick(2 * each - 1)]
    async with scene.worker(ahead=each - 1, **setting):
        await until(lambda: scene.slots.waiting == len(jobs) - 1)
        assert await scene.count_ahead_at_rest() == each - 1
        scene.gate.touch()
        await results(jobs)
    assert list(Counter(map(scene.pid_of, jobs)).values()) == [each, each]


@pytest.mark.parametrize("setting", [{"task_acks_late": False}, {}], ids=["checked", "unmeasured"])
async def test_a_task_is_not_sent_ahead_unless_it_is_short_and_needs_no_check(
    scene, setting, monkeypatch
):
    if not setting:
        monkeypatch.setattr(send_ahead, "SHORT", 0.005)
    jobs = [await scene.held(), *await scene.quick(2)]
    async with scene.worker(ahead=0, **setting):
        await until(lambda: scene.slots.waiting == 2)
        assert await scene.count_ahead_at_rest() == 0
        scene.gate.touch()
        await results(jobs)


@pytest.mark.faults
@pytest.mark.on("redis")
async def test_kills_in_a_stream_of_short_tasks_cost_one_task_each(sample, tmp_path):
    log, calls = tmp_path / "log", []
    for number in range(3000):
        calls.append(sample.hold_in_pool.call(log, tmp_path))
        if number % 750 == 500:
            calls.append(sample.kill_own_process.call(log, 9999))
    jobs = await sample.app.enqueue_many(calls)
    settings = {"worker_concurrency": 2, "worker_prefetch_multiplier": 100, "task_max_crashes": 1}
    async with sample.app.worker(**settings):
        await until_stats(sample.app, timeout=90, ready=0, unacked=0)
    assert sorted(line.split()[0] for line in lines(log)) == sorted(ids(*jobs))
    letters = await sample.app.dead_letters.list()
    assert [letter.task for letter in letters] == ["kill_own_process"] * 4
