import signal

import pytest

from aqworker.monitor.monitor import Monitor
from tests.support.waiting import lines, until


@pytest.mark.faults
@pytest.mark.on("redis", also=["postgres"])
async def test_a_killed_workers_task_does_not_seem_to_run_for_ever(sample, start_worker, log, gate):
    async def is_unknown():
        await monitor.refresh()
        return monitor.state.tasks[job.id].state == "UNKNOWN"

    async with Monitor(sample.app) as monitor:
        worker = await start_worker("-c1", worker_heartbeat_interval=0.1, worker_lease=1)
        job = await sample.hold.enqueue(log, gate)
        await until(lambda: lines(log) and monitor.search("", ["STARTED"], 1))
        worker.signal(signal.SIGKILL)
        await until(is_unknown)
        assert [node.status for node in monitor.nodes()] == ["offline"]
