import asyncio
import time

import pytest

from aqworker.runtime.timing import Deadlines


async def test_shared_deadlines_end_only_the_work_that_is_overdue():
    deadlines, answer = Deadlines(), asyncio.get_running_loop().create_future()
    patient = asyncio.ensure_future(deadlines.within(100, answer))
    with pytest.raises(TimeoutError):
        await deadlines.within(0.01, asyncio.Event().wait())
    answer.set_result(7)
    assert await patient == 7


async def test_shared_deadlines_do_not_count_a_blocked_loop():
    async def block():
        time.sleep(0.4)
        for _ in range(10):
            await asyncio.sleep(0)
        return 7

    assert await Deadlines().within(0.2, block()) == 7
