"""`job.sleep`, `job.wait_for` and `job.run` in a task: when it is suspended, and how it goes on."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import anyio
import pytest

from aqworker import JobState, Retry, TaskFailed, current_job, group
from aqworker.durable import patience
from tests.support.marks import ANY_STORE
from tests.support.waiting import until, until_state, until_waiting_for

pytestmark = ANY_STORE


@dataclass
class Parcel:
    code: str


async def test_a_wait_unwinds_the_task_but_runs_no_step_in_its_cleanup(app):
    seen = []

    @app.task
    async def order() -> Parcel:
        job = current_job()
        try:
            return await job.wait_for("shipped", Parcel)
        except Exception:
            seen.append("except")
            raise
        finally:
            seen.append(job.is_suspending)
            await job.step("close", seen.append, "closed")

    async with app.worker():
        job = await order.enqueue()
        await until_waiting_for(job, "shipped")
        assert seen == [True]
        await job.signal("shipped", Parcel("x"))
        assert await job.result(10) == Parcel("x")
    assert seen == [True, False, "closed"]


async def test_a_sleep_keeps_its_deadline_when_the_job_is_woken_early(app):
    runs = []

    @app.task
    async def nap():
        runs.append(time.time())
        await current_job().sleep("nap", 0.3 if len(runs) == 1 else "1h")
        return time.time(), current_job().attempt

    async with app.worker():
        job = await nap.enqueue()
        await until(lambda: runs)
        with contextlib.suppress(Exception):  # on a slow machine the job may have ended
            await job.signal("unrelated")
        ended, attempt = await job.result(10)
    assert ended - runs[0] >= 0.3
    assert attempt == 1


async def test_a_timeout_stays_one_and_a_later_wait_takes_the_signal(app):
    @app.task
    async def remind():
        job = current_job()
        for day, timeout in enumerate([0.02, 0, None]):
            with contextlib.suppress(TimeoutError):
                first = await job.wait_for(f"day-{day}", int, timeout=timeout, signal="answer")
                break
        await job.wait_for("go")
        return day, first, await job.wait_for("second", int, signal="answer")

    async with app.worker():
        job = await remind.enqueue()

        async def is_on_the_last_day():
            return [each.until for each in (await job.status()).waiting_for] == [None]

        await until(is_on_the_last_day)
        await job.signal("answer", 1)
        await job.signal("answer", 2)
        await job.signal("go")
        assert await job.result(10) == (2, 1, 2)


async def test_a_race_of_waits_has_one_winner_on_every_replay(app):
    winners = []

    @app.task
    async def decide():
        job = current_job()
        racers = [asyncio.create_task(job.wait_for(name), name=name) for name in ("yes", "no")]
        done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        winners.append([each.get_name() for each in done])
        await job.wait_for("end")

    async with app.worker():
        job = await decide.enqueue()
        await until_waiting_for(job, "yes", "no")
    await job.signal("no")
    await job.signal("yes")
    async with app.worker():
        await until_waiting_for(job, "end")
        await job.signal("end")
        await job.result(10)
    assert winners == [["no"], ["no"]]


async def with_gather(*branches):
    await asyncio.gather(*(each() for each in branches))


async def with_task_group(*branches):
    async with asyncio.TaskGroup() as tasks:
        for each in branches[1:]:
            tasks.create_task(each())
        await branches[0]()


async def with_anyio(*branches):
    async with anyio.create_task_group() as tasks:
        for each in branches:
            tasks.start_soon(each)


async def with_shields(*branches):
    await asyncio.gather(*(asyncio.shield(each()) for each in branches))


async def with_as_completed(*branches):
    for each in asyncio.as_completed([branch() for branch in branches]):
        await each


@pytest.mark.parametrize("soft_limit", [None, 60])
async def test_a_job_is_suspended_only_once_each_of_its_branches_waits(app, soft_limit, caplog):
    asked = []
    styles = [with_gather, with_task_group, with_anyio, with_shields, with_as_completed]

    @app.task(soft_time_limit=soft_limit)
    async def approve(style: int):
        job = current_job()

        async def ask():
            await asyncio.sleep(0.05)
            await job.step("ask", asked.append, style)

        await styles[style](lambda: job.wait_for("a"), ask, lambda: job.wait_for("b"))

    async with app.worker():
        jobs = [await approve.enqueue(style) for style in range(len(styles))]
        for style, job in enumerate(jobs):
            await until_waiting_for(job, "a", "b")
            assert style in asked
            await job.signal("a")
            await job.signal("b")
        await asyncio.gather(*(job.result(10) for job in jobs))
    assert len(asked) == len(styles)
    assert "outside any step" not in caplog.text


@pytest.mark.on("sqlite")
async def test_a_heartbeat_delays_a_suspension_and_is_named(app, monkeypatch, caplog):
    monkeypatch.setattr(patience, "PATIENCE", 0.1)

    async def heartbeat():
        while True:
            await current_job().emit(".")
            await asyncio.sleep(0.02)

    @app.task
    async def beating():
        await with_task_group(lambda: current_job().wait_for("end"), heartbeat)

    async with app.worker():
        await until_state(await beating.enqueue(), JobState.WAITING)
    assert "heartbeat is still at work outside any step" in caplog.text


@pytest.mark.on("sqlite")
async def test_a_job_is_not_suspended_while_its_result_depends_on_other_work(
    app, monkeypatch, caplog
):
    monkeypatch.setattr(patience, "PATIENCE", 0.02)
    runs, may_finish = [], asyncio.Event()

    @app.task
    async def crunch():
        runs.append(1)
        called_off = asyncio.create_task(current_job().wait_for("cancel"))
        await may_finish.wait()
        return called_off.done()

    async with app.worker():
        job = await crunch.enqueue()
        await until(lambda: "is not suspended while it waits" in caplog.text)
        may_finish.set()
        assert await job.result(10) is False
    assert runs == [1]


async def in_asyncio_timeout(wait):
    async with asyncio.timeout(0.1):
        await wait()


async def in_asyncio_wait_for(wait):
    await asyncio.wait_for(wait(), 0.1)


async def in_anyio_fail_after(wait):
    with anyio.fail_after(0.1):
        await asyncio.gather(wait())


async def in_as_completed(wait):
    task = asyncio.create_task(wait())
    try:
        await next(iter(asyncio.as_completed([task], timeout=0.1)))
    finally:
        task.cancel()


async def in_generator(wait):
    async def answers():
        yield await in_exit_stack(wait)

    await anext(answers())


async def in_exit_stack(wait):
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(asyncio.timeout(0.1))
        await wait()


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    "timed",
    [in_asyncio_timeout, in_asyncio_wait_for, in_anyio_fail_after, in_as_completed, in_generator],
)
async def test_a_timeout_around_a_wait_fires_and_does_so_again_on_a_replay(app, timed):
    @app.task
    async def impatient():
        job = current_job()
        try:
            await timed(lambda: job.wait_for("answer"))
        except TimeoutError:
            return await job.wait_for("late", signal="answer")
        return "in time"

    async with app.worker():
        job = await impatient.enqueue()
        await until_state(job, JobState.WAITING)
        await job.signal("answer", "late")
        assert await job.result(10) == "late"


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("semaphore", [asyncio.Semaphore, anyio.Semaphore])
async def test_a_branch_that_queues_behind_a_waiting_one_is_waiting_too(app, semaphore):
    @app.task
    async def approvals():
        two_at_once = semaphore(2)

        async def approve(name):
            async with two_at_once:
                return await current_job().wait_for(name)

        return await asyncio.gather(*map(approve, "abc"))

    async with app.worker():
        job = await approvals.enqueue()
        await until_waiting_for(job, "a", "b")
        await job.signal("b", 2)
        await until_waiting_for(job, "a", "c")
        await job.signal("a", 1)
        await job.signal("c", 3)
        assert await job.result(10) == [1, 2, 3]


@pytest.mark.on("sqlite")
async def test_a_duration_in_place_of_a_signals_type_is_refused(app):
    @app.task
    async def order():
        await current_job().wait_for("shipped", "3d")

    async with app.worker():
        with pytest.raises(TaskFailed, match=r"write wait_for\('shipped', timeout='3d'\)"):
            await (await order.enqueue()).result(10)


async def test_waits_end_in_place_while_a_step_is_running(app):
    runs, may_finish = [], asyncio.Event()

    @app.task
    async def double(n: int) -> int:
        return 2 * n

    @app.task
    async def busy():
        job = current_job()

        async def wait():
            await job.sleep("nap", 0.02)
            doubled = await job.run("double", double.call(2))
            runs.append("listening")
            value = await job.wait_for("stop", int)
            may_finish.set()
            return doubled + value

        runs.append("begun")
        return (await asyncio.gather(wait(), job.step("long", may_finish.wait)))[0]

    async with app.worker():
        job = await busy.enqueue()
        await until(lambda: "listening" in runs)
        await job.signal("stop", 3)
        assert await job.result(10) == 7
    assert runs == ["begun", "listening"]


@pytest.mark.parametrize("then", ["return", "raise", "step", "loop"])
async def test_a_swallowed_suspension_fails_the_job_and_names_the_step(make_app, then):
    app, ran, has_failed = make_app(worker_cancel_timeout=0.1), [], asyncio.Event()

    @app.task(retry=Retry(3, backoff=0))
    async def careless():
        job = current_job()
        while not has_failed.is_set():
            with contextlib.suppress(BaseException):
                await job.sleep("cool-off", "1h")
            if then != "loop":
                break
        if then == "raise":
            raise OSError
        if then == "step":
            await job.step("charge", ran.append, 1)

    async with app.worker():
        job = await careless.enqueue()
        with pytest.raises(TaskFailed, match=r"JournalError.*suspended at the step 'cool-off'"):
            await job.result(10)
        has_failed.set()
    assert (ran, (await job.status()).attempt) == ([], 1)


@pytest.mark.on("sqlite")
async def test_a_branch_that_swallows_the_suspension_fails_the_job_too(app):
    async def careless():
        with contextlib.suppress(BaseException):
            await current_job().sleep("cool-off", "1h")

    @app.task
    async def order():
        await asyncio.gather(careless(), current_job().sleep("other", "1h"))

    async with app.worker():
        with pytest.raises(TaskFailed, match=r"JournalError.*suspended at the step 'cool-off'"):
            await (await order.enqueue()).result(10)


async def test_a_signal_that_does_not_fit_fails_the_job_and_a_resume_waits_for_another(app):
    @app.task
    async def order() -> Parcel:
        return await current_job().wait_for("shipped", Parcel)

    async with app.worker():
        job = await order.enqueue()
        await job.signal("shipped", 7)
        with pytest.raises(TaskFailed, match=r"JournalError.*the step 'shipped'"):
            await job.result(10)
        again = await job.resume()
        await again.signal("shipped", {"code": "x"})
        assert await again.result(10) == Parcel("x")


async def test_a_resume_after_a_timeout_waits_anew(app):
    timeouts = [0]

    @app.task
    async def order():
        return await current_job().wait_for("approval", timeout=timeouts[-1])

    async with app.worker():
        job = await order.enqueue()
        with pytest.raises(TaskFailed, match="TimeoutError: the signal 'approval'"):
            await job.result(10)
        timeouts.append("1h")
        again = await job.resume()
        await until_waiting_for(again, "approval")
        await again.signal("approval", "yes")
        assert await again.result(10) == "yes"


async def test_a_run_is_sent_once_through_retries_and_a_resume_repeats_only_what_failed(app):
    parsed, broken = [], {2}

    @app.task
    async def parse(page: int) -> Parcel:
        parsed.append(page)
        if page in broken:
            raise LookupError(page)
        return Parcel(str(page))

    @app.task(retry=Retry(2, backoff=0))
    async def document() -> list[Parcel]:
        job = current_job()
        assert await job.run("nothing", group([])) == []
        return await job.run("parse", group(parse.call(page) for page in range(4)))

    async with app.worker(worker_coroutines=1):
        job = await document.enqueue()
        with pytest.raises(TaskFailed, match="LookupError: 2"):
            await job.result(10)
        assert (await job.status()).attempt == 2
        broken.clear()
        assert await (await job.resume()).result(10) == [Parcel(str(n)) for n in range(4)]
    assert sorted(parsed) == [0, 1, 2, 2, 3]
