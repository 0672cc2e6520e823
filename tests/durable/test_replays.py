"""Branches, races and timeouts: what a replay repeats, and what a retry gets past."""

import asyncio
import contextlib

import anyio
import pytest

from aqworker import (
    JobState,
    Retry,
    RetryLater,
    SoftTimeLimitExceeded,
    TaskFailed,
    current_job,
)
from aqworker.durable import steps
from tests.support.waiting import result_of, until, until_state, until_stats, until_waiting_for

pytestmark = [pytest.mark.slow, pytest.mark.on("sqlite")]

ONCE_MORE = Retry(2, backoff=0)


async def some_io():
    await asyncio.sleep(0.02)


async def for_ever():
    await asyncio.Event().wait()


def is_first_attempt():
    return current_job().attempt == 1


async def replay(job):
    """Wake a job that waits for the signal `end`, and return its result."""
    await until_waiting_for(job, "end")
    await job.signal("end")
    return await job.result(10)


async def gathered(branches):
    await asyncio.gather(*branches)


async def grouped(branches):
    async with asyncio.TaskGroup() as tasks:
        for each in branches:
            tasks.create_task(each)


async def counted(branches):
    if any(await asyncio.gather(*branches, return_exceptions=True)):
        raise RuntimeError("some have failed")


async def tidied(branches):
    try:
        await asyncio.gather(*branches)
    finally:
        await some_io()
        await current_job().step("tidy", int)


async def saved_in_order(branches):
    tasks = [*map(asyncio.create_task, branches)]
    await asyncio.wait(tasks)
    for number, each in enumerate(tasks):
        await current_job().step(f"save-{number}", str, await each)


async def each_tidied(branches):
    async def tidy(number, branch):
        try:
            await branch
        finally:
            await current_job().step(f"tidy-{number}", some_io)

    await asyncio.gather(*(tidy(*each) for each in enumerate(branches)))


async def reported(branches):
    errors = [*filter(None, await asyncio.gather(*branches, return_exceptions=True))]
    await current_job().step("report", len, errors)
    if errors:
        raise errors[0]


@pytest.mark.parametrize(
    "join", [gathered, grouped, counted, tidied, saved_in_order, each_tidied, reported]
)
async def test_one_retry_gets_past_all_the_errors_of_an_outage(app, join):
    fetched = []

    async def fetch(n):
        await asyncio.sleep(0.002 * (n % 3))
        if is_first_attempt() and n:
            raise ConnectionError
        fetched.append(n)

    @app.task(retry=ONCE_MORE)
    async def crawl():
        few_at_once = asyncio.Semaphore(4)

        async def one(n):
            async with few_at_once:
                await current_job().step(f"page-{n}", fetch, n)

        await join([one(n) for n in range(20)])

    await result_of(app, crawl)
    assert sorted(fetched) == [*range(20)]


async def test_errors_that_a_task_has_gathered_and_dealt_with_outlast_a_retry(app):
    charged = []

    def charge(card):
        charged.append(card)
        raise PermissionError(card)

    @app.task(retry=ONCE_MORE)
    async def bill():
        job = current_job()
        charges = (job.step(f"charge-{card}", charge, card) for card in "ab")
        errors = await asyncio.gather(*charges, return_exceptions=True)
        await asyncio.gather(*(job.step(f"tell-{each}", int) for each in errors))
        if is_first_attempt():
            raise OSError

    await result_of(app, bill)
    assert charged == ["a", "b"]


async def test_a_step_that_fails_in_an_except_block_does_not_undo_the_error_before_it(app):
    ran = []

    def charge():
        ran.append("charge")
        raise PermissionError

    def apologise():
        ran.append("apologise")
        if is_first_attempt():
            raise ConnectionError

    @app.task(retry=ONCE_MORE)
    async def order():
        try:
            await current_job().step("charge", charge)
        except PermissionError:
            await current_job().step("apologise", apologise)

    await result_of(app, order)
    assert ran == ["charge", "apologise", "apologise"]


async def test_one_resume_goes_on_with_every_run_that_has_failed(app):
    ran, broken, may_fail = [], {1, 2}, asyncio.Event()

    @app.task
    async def parse(page: int) -> int:
        ran.append(page)
        if page == 2:
            await may_fail.wait()
        if page in broken:
            raise LookupError(page)
        return page

    @app.task
    async def document():
        return await asyncio.gather(*(current_job().run(f"p{n}", parse.call(n)) for n in range(3)))

    async with app.worker():
        job = await document.enqueue()
        with pytest.raises(TaskFailed):
            await job.result(10)
        may_fail.set()
        await until_stats(app, dead=3)
        broken.clear()
        assert await (await job.resume()).result(10) == [0, 1, 2]
    assert sorted(ran) == [0, 1, 1, 2, 2]


@pytest.mark.parametrize("cancels", [True, False])
async def test_work_between_calls_does_not_change_the_winner_of_a_race(app, cancels):
    ran, may_lose = [], asyncio.Event()

    @app.task
    async def decide():
        job = current_job()

        async def approve():
            await job.wait_for("yes")
            await some_io()

        yes, no = asyncio.create_task(approve()), asyncio.create_task(job.wait_for("no"))
        done, _ = await asyncio.wait([yes, no], return_when=asyncio.FIRST_COMPLETED)
        if cancels:
            no.cancel()
        deed = "ship" if done == {yes} else "refund"
        await job.step(deed, ran.append, deed)
        may_lose.set()
        await job.wait_for("end")

    async with app.worker():
        job = await decide.enqueue()
        await job.signal("yes")
        await may_lose.wait()
        await job.signal("no")
        await replay(job)
    assert ran == ["ship"]


async def test_a_loser_that_ends_during_the_next_step_stays_the_loser(app):
    winners, may_finish = [], asyncio.Event()

    @app.task
    async def race():
        job = current_job()

        async def quick():
            await job.step("quick", int)
            await some_io()

        async def outlast_loser():
            may_finish.set()
            await slow

        slow = asyncio.create_task(job.step("slow", may_finish.wait))
        racers = [slow, asyncio.create_task(quick())]
        done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        winners.append(slow in done)
        await job.step("next", outlast_loser)
        await job.wait_for("end")

    async with app.worker():
        await replay(await race.enqueue())
    assert winners == [False, False]


async def test_a_branch_that_had_finished_before_a_wait_has_done_so_on_a_replay(app):
    @app.task
    async def check():
        async def look():
            await some_io()
            await current_job().step("look", int)

        branch = asyncio.create_task(look())
        await current_job().wait_for("end")
        return branch.done()

    async with app.worker():
        assert await replay(await check.enqueue())


async def test_the_loser_of_an_earlier_race_takes_no_signal_on_a_replay(app):
    @app.task
    async def chat():
        job = current_job()
        first = asyncio.create_task(job.wait_for("first", signal="end"))
        late = asyncio.create_task(job.sleep("patience", 0))
        await asyncio.wait([first, late], return_when=asyncio.FIRST_COMPLETED)
        await some_io()
        first.cancel()
        await job.wait_for("second", signal="end")
        return first.cancelled()

    async with app.worker():
        assert await replay(await chat.enqueue())


async def test_an_error_that_has_won_a_race_wins_it_again(app):
    winners, may_finish = [], asyncio.Event()

    @app.task
    async def race():
        job = current_job()
        slow = asyncio.create_task(job.step("slow", may_finish.wait), name="slow")
        broken = asyncio.create_task(job.step("broken", int, "x"), name="broken")
        done, _ = await asyncio.wait([slow, broken], return_when=asyncio.FIRST_COMPLETED)
        winners.append([each.get_name() for each in done])
        may_finish.set()
        await asyncio.gather(slow, broken, return_exceptions=True)
        await job.wait_for("end")

    async with app.worker():
        await replay(await race.enqueue())
    assert winners == [["broken"], ["broken"]]


async def alone(call):
    return await call


async def in_wait_for(call):
    return await asyncio.wait_for(call, 60)


async def in_anyio_group(call):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(alone, call)


@pytest.mark.parametrize("join", [alone, asyncio.gather, in_wait_for, in_anyio_group])
@pytest.mark.parametrize("limit", ["timeout", "soft"])
async def test_a_step_that_ran_out_of_time_does_so_on_a_replay_without_running(app, limit, join):
    ran = []

    async def search():
        ran.append("search")
        await for_ever()

    @app.task(soft_time_limit=0.5 if limit == "soft" else None)
    async def answer():
        job = current_job()
        try:
            await job.step("prepare", int)
            async with asyncio.timeout(0.2 if limit == "timeout" else None):
                await join(job.step("search", search))
        except* (TimeoutError, SoftTimeLimitExceeded):
            await job.step("guess", ran.append, "guess")
        await job.wait_for("end")

    async with app.worker():
        await replay(await answer.enqueue())
    assert ran in (["search", "guess"], ["guess"])  # on a busy machine, the search may not begin


@pytest.mark.parametrize("outer", [alone, asyncio.gather])
@pytest.mark.parametrize("join", [alone, asyncio.gather, in_wait_for])
async def test_a_timeout_that_the_task_has_handled_outlasts_a_retry(app, outer, join):
    ran = []

    async def card():
        ran.append(current_job().attempt)
        await for_ever()

    async def pay():
        job = current_job()
        await job.step("prepare", int)
        try:
            async with asyncio.timeout(0.1):
                await join(job.step("card", card))
        except TimeoutError:
            await job.step("invoice", int)
        await job.step("mail", int, "x" if is_first_attempt() else "1")

    @app.task(retry=ONCE_MORE)
    async def order():
        await outer(pay())

    await result_of(app, order)
    assert 2 not in ran


async def test_a_timeout_around_two_steps_fires_at_the_same_one(app, monkeypatch):
    monkeypatch.setattr(steps, "CANCELLATION_GRACE", 0.3)
    ran = []

    async def second():
        ran.append("second")
        await for_ever()

    @app.task
    async def order():
        job = current_job()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.8):
                await job.step("first", asyncio.sleep, 0.5)
                await job.step("second", second)
        await job.wait_for("end")

    async with app.worker():
        await replay(await order.enqueue())
    assert len(ran) <= 1


@pytest.mark.parametrize("join", [alone, asyncio.gather])
async def test_a_step_whose_timeout_has_ended_the_attempt_runs_again(app, join):
    async def search():
        if is_first_attempt():
            await for_ever()

    @app.task(retry=ONCE_MORE)
    async def answer():
        job = current_job()
        try:
            async with asyncio.timeout(0.05 if is_first_attempt() else 5):
                await join(job.step("search", search))
        except TimeoutError:
            await job.step("log", int)
            raise

    await result_of(app, answer)


async def test_a_cancelled_step_runs_if_new_code_no_longer_cancels_it(app, monkeypatch):
    monkeypatch.setattr(steps, "CANCELLATION_GRACE", 0.05)

    @app.task
    async def answer():
        job = current_job()
        if not is_first_attempt():
            return await job.step("search", int, "7")
        with contextlib.suppress(TimeoutError):
            await job.step("prepare", int)
            async with asyncio.timeout(0.02):
                await job.step("search", for_ever)
        await job.step("guess", int)
        raise RetryLater

    assert await result_of(app, answer) == 7


async def test_calls_that_a_replay_does_not_make_do_not_hold_it_up(app, monkeypatch):
    monkeypatch.setattr("aqworker.durable.replay.PATIENCE", 60)

    @app.task
    async def changing():
        job = current_job()
        if is_first_attempt():
            await job.step("removed", int)
        await asyncio.gather(*(job.step(n, job.step, f"inner-{n}", int) for n in "ab"))
        if is_first_attempt():
            raise RetryLater

    await result_of(app, changing)


async def test_a_retry_does_not_wait_for_the_clean_up_of_the_attempt_before(app, monkeypatch):
    monkeypatch.setattr("aqworker.durable.replay.PATIENCE", 60)

    @app.task(retry=ONCE_MORE)
    async def fetch():
        job, done = current_job(), asyncio.Event()
        step = asyncio.create_task(job.step("fetch", int, "x" if is_first_attempt() else "7"))
        step.add_done_callback(lambda _: done.set())
        await done.wait()
        try:
            return await step
        except ValueError:
            await job.step("alert", int)
            raise

    assert await result_of(app, fetch) == 7


async def test_a_step_in_finally_does_not_run_when_a_shutdown_interrupts_the_job(make_app):
    app, ran = make_app(worker_shutdown_timeout=0.05), []

    async def use():
        ran.append("use")
        if ran == ["use"]:
            await for_ever()

    @app.task
    async def stay():
        try:
            await current_job().step("use", use)
        finally:
            await current_job().step("release", ran.append, "release")

    async with app.worker():
        job = await stay.enqueue()
        await until(lambda: ran)
    async with app.worker():
        await job.result(10)
    assert ran == ["use", "use", "release"]


async def test_a_wait_that_begins_as_the_attempt_fails_does_not_suspend_the_job(app):
    @app.task
    async def hasty():
        await current_job().step("prepare", int)
        wait = asyncio.create_task(current_job().sleep("cool-off", "1h"))
        await asyncio.sleep(0)
        raise LookupError(wait.done())

    with pytest.raises(TaskFailed, match="LookupError"):
        await result_of(app, hasty)


async def test_what_a_step_enqueues_is_sent_although_a_deferred_block_is_suspended(app):
    sent = []

    @app.task
    async def notify():
        sent.append(1)

    async def send():
        await notify.enqueue()

    @app.task
    async def order():
        async with app.deferred():
            await current_job().step("notify", send)
            await current_job().wait_for("end")

    async with app.worker():
        await replay(await order.enqueue())
        await until(lambda: sent)


async def test_a_replay_that_emits_fewer_items_loses_none_after_the_wait(app):
    counts = [1, 3]

    @app.task
    async def report():
        job = current_job()
        for _ in range(counts.pop()):
            await job.emit("working")
        await asyncio.gather(job.wait_for("end"))
        await job.emit("done")

    async with app.worker():
        await replay(job := await report.enqueue())
    assert [item async for item in job.stream()] == [*["working"] * 3, "done"]


async def test_a_slow_branch_repeats_no_item_after_a_wait(app):
    @app.task
    async def report():
        job = current_job()

        async def slow():
            await some_io()
            await job.emit("before")

        branch = asyncio.create_task(slow())
        await asyncio.gather(job.wait_for("end"))
        await job.emit("after")
        await branch

    async with app.worker():
        job = await report.enqueue()
        await until_state(job, JobState.WAITING)
        await replay(job)
    assert [item async for item in job.stream()] == ["before", "after"]
