import pytest

from aqworker import App, TaskFailed
from aqworker.testing import Harness


@pytest.fixture
async def harness():
    async with Harness(App(), timeout=10) as harness:
        yield harness


async def test_drain_runs_batches_as_full_as_they_can_be_and_without_their_wait(harness, ran):
    @harness.app.batch_task(size=4, wait="5m")
    def record(numbers: list[int]) -> None:
        ran.append(len(numbers))

    @harness.app.task
    async def produce(number: int) -> None:
        await record.enqueue(number)

    await harness.app.enqueue_many(map(produce.call, range(7)))
    await record.options(countdown="1h").enqueue(7)
    await harness.drain()
    assert ran == [4, 3]
    assert sorted(job.args for job in harness.enqueued(record)) == [(n,) for n in range(8)]
    await harness.advance("1h")
    assert ran == [4, 3, 1]


async def test_drain_runs_the_batch_for_which_a_task_waits_and_reports_a_bad_item(harness):
    @harness.app.batch_task(size=100, wait="5m")
    async def invert(numbers: list[int]) -> list[float]:
        return [1 / each for each in numbers]

    @harness.app.task
    async def ask() -> float:
        return await (await invert.enqueue(2)).result()

    asking, bad = await ask.enqueue(), await invert.enqueue(0)
    with pytest.raises(TaskFailed, match=f"{bad.id}.*ZeroDivisionError"):
        await harness.drain()
    assert await asking.result() == 0.5
