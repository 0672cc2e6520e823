"""Pool tasks that fork."""

import pytest

from tests.support.waiting import results

pytestmark = [pytest.mark.on("sqlite"), pytest.mark.slow]


async def test_a_fork_that_leaves_its_task_exits_and_takes_no_other_task(sample):
    jobs = [await sample.fork_and_leave.enqueue(how) for how in ("exit", "raise", "return")]
    async with sample.app.worker(worker_concurrency=1, worker_shutdown_timeout=1):
        assert await results(jobs) == [7, 1, 0]
