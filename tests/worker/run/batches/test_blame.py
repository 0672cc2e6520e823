"""A batch that fails: only the jobs that fail alone are held to account."""

import asyncio
import logging
import random

import pytest

from aqworker import JobState, Reject, Retry, RetryLater, TaskFailed, TaskRevoked, current_job
from aqworker.drivers.broker import MAX_LOOKAHEAD
from aqworker.worker.run.batches.blame import PROBES
from tests.support.marks import ANY_STORE, WITH_AND_WITHOUT_STORE
from tests.support.waiting import results, until, until_letters, until_state, until_stats

pytestmark = ANY_STORE


async def ends_of(jobs):
    """Return each job's result, or the type of its failure."""
    ends = await asyncio.gather(*(job.result(20) for job in jobs), return_exceptions=True)
    return [each.type if isinstance(each, Exception) else each for each in ends]


@WITH_AND_WITHOUT_STORE
@pytest.mark.parametrize("error", [ValueError, Reject])
async def test_one_bad_item_is_the_only_dead_letter(app, ran, error):
    @app.batch_task(size=64, wait="1m")
    async def record(numbers: list[int]) -> list[int]:
        ran.append(numbers)
        if 40 in numbers:
            raise error("forty")
        return [job.attempt for job in current_job().batch]

    async with app.worker():
        jobs = await app.enqueue_many(map(record.call, range(64)))
        assert await ends_of(jobs) == [*[1] * 40, error.__name__, *[1] * 23]
        assert [letter.id for letter in await until_letters(app)] == [jobs[40].id]
    written = sorted(n for batch in ran if 40 not in batch for n in batch)
    assert written == [n for n in range(64) if n != 40]
    assert len(ran) <= 2 + 2 * 6


async def test_a_bad_item_is_retried_by_itself_and_fails_no_new_batch(app, ran):
    @app.batch_task(size=4, wait=0.1, retry=Retry(attempts=3, backoff=0.01))
    async def record(numbers: list[int]) -> None:
        ran.append([(job.args[0], job.attempt) for job in current_job().batch])
        if 2 in numbers:
            raise ValueError

    jobs = await app.enqueue_many(map(record.call, range(4)))
    async with app.worker():
        assert await ends_of(jobs) == [None, None, "ValueError", None]
    assert [batch for batch in ran if batch[0][1] > 1] == [[(2, 2)], [(2, 3)]]


@pytest.mark.parametrize(("error", "calls"), [(OSError(), 1 + PROBES), (RetryLater(60), 1)])
async def test_an_outage_costs_few_calls(app, ran, error, calls):
    @app.batch_task(size=50, wait="1m", retry=Retry(attempts=2, backoff=60))
    async def record(numbers: list[int]) -> None:
        ran.append(numbers)
        raise error

    async with app.worker():
        for job in await app.enqueue_many(map(record.call, range(50))):
            await until_state(job, JobState.RETRY)
    assert len(ran) == calls


async def test_a_good_item_among_many_bad_ones_succeeds(app):
    @app.batch_task(size=30, wait="1m")
    async def record(numbers: list[int]) -> None:
        if numbers != [7]:
            raise ValueError

    async with app.worker():
        ends = await ends_of(await app.enqueue_many(map(record.call, range(30))))
    assert ends == [*["ValueError"] * 7, None, *["ValueError"] * 22]


async def test_an_exception_in_the_results_is_that_jobs_alone(app, ran):
    @app.batch_task(size=3, wait=0.1)
    async def invert(numbers: list[int]) -> list[float | Exception]:
        ran.append(numbers)
        jobs = current_job().batch
        later = {n for n, job in zip(numbers, jobs, strict=True) if n == 4 and job.attempt == 1}
        return [RetryLater(0) if n in later else 1 / n if n else ValueError() for n in numbers]

    jobs = await app.enqueue_many(map(invert.call, [2, 0, 4]))
    async with app.worker():
        assert await ends_of(jobs) == [0.5, "ValueError", 0.25]
    assert ran == [[2, 0, 4], [4]]


@pytest.mark.parametrize("good", [[], [1, 2]])
async def test_an_item_that_cannot_be_decoded_never_reaches_the_function(app, make_app, ran, good):
    @app.batch_task(name="record", size=len(good) + 2, wait="1m")
    async def record(numbers: list[int]) -> None:
        ran.append(numbers)

    async with app.worker():
        jobs = [await make_app().send("record", [each]) for each in ("one", *good, ["two"])]
        assert await ends_of(jobs) == ["InvalidArgument", *[None] * len(good), "InvalidArgument"]
    assert ran == ([good] if good else [])


async def test_a_list_of_the_wrong_length_gives_no_job_anothers_result(app):
    @app.batch_task(size=4, wait="1m")
    async def keep_positive(numbers: list[int]) -> list[int]:
        return [n for n in numbers if n > 0]

    async with app.worker():
        jobs = await app.enqueue_many(map(keep_positive.call, [1, -2, 3, 4]))
        assert await ends_of(jobs) == [1, "InvalidArgument", 3, 4]
    assert "a list of 0 for a batch of 1" in (await jobs[1].status()).failure.message


async def test_an_item_that_times_out_fails_alone(app):
    @app.batch_task(size=3, wait="1m", time_limit=0.1)
    async def nap(seconds: list[int]) -> None:
        if max(seconds):
            await asyncio.sleep(max(seconds))

    async with app.worker():
        jobs = await app.enqueue_many(map(nap.call, [0, 60, 0]))
        assert await ends_of(jobs) == [None, "TimeLimitExceeded", None]


async def test_a_rate_limit_does_not_keep_a_bad_item_from_being_found(app):
    @app.batch_task(size=4, wait="1m", rate_limit="50/s")
    async def record(numbers: list[int]) -> None:
        if 2 in numbers:
            raise ValueError

    async with app.worker(worker_prefetch_multiplier=1):
        jobs = await app.enqueue_many(map(record.call, range(4)))
        assert await ends_of(jobs) == [None, None, "ValueError", None]


async def test_the_items_of_a_failed_batch_can_be_revoked_and_go_back_at_shutdown(app, ran):
    go = asyncio.Event()

    @app.batch_task(size=5, wait="1m")
    async def record(numbers: list[int]) -> None:
        ran.append(numbers)
        if len(numbers) > 1:
            raise ValueError
        await go.wait()

    async with app.worker() as worker:
        jobs = await app.enqueue_many(map(record.call, range(5)))
        await until(lambda: len(ran) == 2)
        (probe,) = ran[1]
        await jobs[probe - 1].revoke()
        await until_state(jobs[probe - 1], JobState.REVOKED)
        worker.stop()
        await until_stats(app, ready=3, unacked=1)
        go.set()
    assert await results([jobs[probe]]) == [None]
    assert len(ran) == 2


async def test_a_shared_error_shows_no_hidden_item(app, caplog):
    @app.batch_task(size=12, wait="1m", hide_arguments=True, retry=Retry(backoff=60))
    async def log_in(passwords: list[str]) -> None:
        raise ValueError(f"none of {passwords} fits")

    caplog.set_level(logging.WARNING)
    async with app.worker():
        jobs = await app.enqueue_many(log_in.call(f"hunter-{n:02}") for n in range(12))
        for job in jobs:
            await until_state(job, JobState.RETRY)
    assert "run again in smaller batches" in caplog.text
    assert "hunter" not in caplog.text
    for job in jobs:
        assert str((await job.status()).failure).count("hunter") <= 1  # its own


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_whatever_befalls_batches_each_job_ends_rightly_and_nothing_is_left(app, seed):
    chance = random.Random(seed)
    bad = set(chance.sample(range(300), [3, 30, 200][seed % 3]))
    retry = Retry(attempts=2, backoff=0.01)

    @app.batch_task(size=25, wait=0.02, retry=retry, rate_limit=chance.choice([None, "500/s"]))
    async def record(numbers: list[int]) -> list[int]:
        await asyncio.sleep(chance.random() / 200)
        if bad.intersection(numbers):
            raise ValueError
        return numbers

    async with app.worker(worker_coroutines=3) as worker:
        jobs = await app.enqueue_many(map(record.call, range(300)))
        revoked = chance.sample(range(300), 30)
        for number in revoked:
            await jobs[number].revoke(terminate=chance.random() < 0.5)
            if chance.random() < 0.2:
                await app.queues.pause("default")
                await app.queues.resume("default")
        for number, job in enumerate(jobs):
            try:
                assert await job.result(30) == number
                assert number not in bad
            except TaskRevoked:
                assert number in revoked
            except TaskFailed:
                assert number in bad
        await until_stats(app, ready=0, unacked=0)
        held, window = worker.parts.held_runs, worker.parts.queue_consumers._windows["inline"]
        await until(lambda: window.bytes_left == window.consumer.budget.size)
        assert window.size <= window.room() <= window.size + MAX_LOOKAHEAD
        assert [*held.running(), *held.reserved(), *held.batches.aside, *held.batches.parts] == []
