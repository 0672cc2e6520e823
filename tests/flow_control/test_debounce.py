"""A burst of debounced calls is one job, with the last call's arguments."""

import asyncio
from datetime import UTC, datetime

import pytest

from aqworker import App, Debounce, InvalidArgument, Limit, Retry, TaskRevoked, current_job, group
from tests.support.marks import ANY_STORE, EVERY_STORE
from tests.support.waiting import results, until, until_state, until_stats

SHORT, LONG = Debounce("doc", wait=0.05), Debounce("doc", wait="1h")


@pytest.fixture
def echo(app, ran):
    @app.task
    async def echo(value: int) -> int:
        ran.append(value)
        return value

    return echo


@EVERY_STORE
async def test_the_last_arguments_win_and_every_call_gets_that_job(app, echo, ran):
    async with app.worker():
        jobs = [await echo.options(debounce=LONG).enqueue(n) for n in range(3)]
        jobs += await app.enqueue_many([echo.call(n).options(debounce=LONG) for n in (3, 4)])
        assert [(await job.status()).state for job in jobs] == ["PENDING"] * 5
        await until_stats(app, ready=0, delayed=1)
        jobs.append(await echo.options(debounce=SHORT).enqueue(5))
        assert await results(jobs) == [5] * 6
    assert (ran, len({job.id for job in jobs})) == ([5], 1)


@ANY_STORE
async def test_a_key_counts_within_its_task(app, echo):
    other = app.task(echo.function, name="other")
    jobs = [await task.options(debounce=SHORT).enqueue(n) for n, task in enumerate([echo, other])]
    jobs.append(await echo.options(debounce=Debounce("another", 0)).enqueue(2))
    async with app.worker():
        assert await results(jobs) == [0, 1, 2]


@ANY_STORE
async def test_calls_under_different_limit_keys_are_not_merged(app, echo):
    limited = app.task(echo.function, name="limited", limit=Limit(concurrency=1))
    jobs = [await limited.options(debounce=LONG, limit_key=key).enqueue(0) for key in "aba"]
    assert jobs[0].id == jobs[2].id != jobs[1].id


@ANY_STORE
async def test_max_wait_ends_a_burst_that_goes_on(app, echo, ran):
    async def calls_until_a_run():
        await echo.options(debounce=LONG).enqueue(2)
        return ran

    first = await echo.options(debounce=Debounce("doc", 0.2, max_wait=0.3)).enqueue(1)
    await calls_until_a_run()
    async with app.worker():
        await until(calls_until_a_run)
        assert await first.result(10) == 2


@ANY_STORE
async def test_calls_during_a_run_or_its_retry_cause_exactly_one_more_run(app, ran):
    may_go_on = asyncio.Event()

    @app.task(retry=Retry(attempts=2, backoff=0.01))
    async def index(version: int) -> int:
        ran.append(version)
        await may_go_on.wait()
        if version == 1 and current_job().attempt == 1:
            raise OSError
        return version

    async with app.worker():
        first = await index.options(debounce=SHORT).enqueue(1)
        await until_state(first, "STARTED")
        later = [await index.options(debounce=Debounce("doc", 0)).enqueue(n) for n in (2, 3, 4)]
        await until_stats(app, ready=0, unacked=1, delayed=1)
        may_go_on.set()
        assert await results([first, *later]) == [1, 4, 4, 4]
        await until_stats(app, ready=0, unacked=0, delayed=0)
    assert ran == [1, 1, 4]


@ANY_STORE
@pytest.mark.parametrize("ending", ["revoke", "purge"])
async def test_a_call_after_a_burst_was_called_off_starts_a_new_one(app, echo, ran, ending):
    burst = [await echo.options(debounce=LONG).enqueue(n) for n in (1, 2)]
    await (burst[1].revoke() if ending == "revoke" else app.queues.purge())
    again = await echo.options(debounce=SHORT).enqueue(3)
    async with app.worker():
        assert await again.result(10) == 3
        with pytest.raises(TaskRevoked):
            await burst[0].result(10)
    assert ran == [3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"countdown": 5}, "'debounce' or 'countdown'"),
        ({"eta": datetime(2099, 1, 1, tzinfo=UTC)}, "'debounce' or 'eta'"),
        ({"id": "a"}, "'debounce' or 'id'"),
        ({"unique": "a"}, "'debounce' or 'unique'"),
        ({"ordered_by": "a"}, "'debounce' or 'ordered_by'"),
        ({"expires": "1m"}, "could never run.* 'debounce' sets"),
        ({"debounce": "5s"}, "must be a Debounce"),
        ({"fair_by": ["a"]}, "'fair_by' must be text, an integer or a UUID, not list"),
    ],
)
def test_options_that_cannot_be_combined_raise_with_the_cause(options, cause):
    task = App().task(asyncio.sleep, name="sleep")
    with pytest.raises(InvalidArgument, match=cause):
        task.options(debounce=LONG).options(**options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((None, 1), "the key must be text"),
        (("a", "soon"), "wait must be"),
        (("a", "1m", "5s"), r"max_wait \(5 s\) must be at least as long as wait \(60 s\)"),
    ],
)
def test_a_bad_debounce_names_the_cause(arguments, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Debounce(*arguments)


@pytest.mark.on("sqlite")
async def test_a_workflow_refuses_a_debounced_call(app, echo):
    call = echo.call(1).options(debounce=SHORT)
    for work in call.then(echo), group(call):
        with pytest.raises(InvalidArgument, match="in a chain or a group cannot have debounce"):
            await work.enqueue()
    await until_stats(app, ready=0, delayed=0)
