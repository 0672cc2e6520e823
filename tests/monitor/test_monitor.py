import signal
import time
from types import SimpleNamespace

import pytest

from aqworker.monitor import queues
from aqworker.monitor.job_filters import JobFilter
from aqworker.monitor.monitor import Monitor
from tests.support.waiting import lines, until, until_state


@pytest.mark.faults
@pytest.mark.on("redis", also=["postgres"])
async def test_a_killed_workers_task_does_not_seem_to_run_for_ever(sample, start_worker, log, gate):
    async def is_lost(monitor):
        await monitor.refresh()
        return (await monitor.jobs.find(JobFilter.typed(state="unknown"))).jobs

    async with Monitor(sample.app) as monitor:
        worker = await start_worker("-c1", worker_heartbeat_interval=0.1, worker_lease=1)
        job = await sample.hold.enqueue(log, gate)
        await until(lambda: lines(log) and monitor.workers.overviews)
        await until_state(job, "STARTED")
        worker.signal(signal.SIGKILL)
        await until(lambda: is_lost(monitor))
        await until(lambda: [node.status for node in monitor.workers.nodes()] == ["lost"])
    async with Monitor(sample.app) as later:  # it has only the record to go by
        assert [each.uuid for each in await until(lambda: is_lost(later))] == [job.id]


@pytest.mark.on("redis")
async def test_after_a_slow_count_only_an_action_counts_again_at_once(app, tasks, monkeypatch):
    stats, clock = app.queues.stats, SimpleNamespace(time=time.time, monotonic=lambda: now)

    async def slow_stats(*names):
        nonlocal now
        now += 1
        return await stats(*names)

    async def ready_after(is_routine):
        await tasks.hold.enqueue()
        await monitor.refresh(is_routine)
        return monitor.queues.stats["default"].ready

    now, monitor = 0, Monitor(app)
    monkeypatch.setattr(queues, "time", clock)
    monkeypatch.setattr(app.queues, "stats", slow_stats)
    assert [await ready_after(is_routine) for is_routine in (True, True, False)] == [1, 1, 3]
    now += 4
    assert await ready_after(True) == 4
