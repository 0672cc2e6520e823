"""What becomes of a suspended job: time limits, revocation, purging, and its journal's end."""

import asyncio
import collections
import contextlib

import pytest

from aqworker import (
    Limit,
    SignalRefused,
    SoftTimeLimitExceeded,
    TaskFailed,
    TaskRevoked,
    current_job,
)
from aqworker.client import following
from aqworker.config.units import DAY
from aqworker.drivers.broker import Lane
from aqworker.drivers.journals import EncodedEntry, JournalWriter
from aqworker.errors import TooLargeForServer
from aqworker.formats import revocations
from tests.support.drivers import consuming, take
from tests.support.marks import ANY_STORE
from tests.support.waiting import until, until_letters, until_state, until_stats

pytestmark = [pytest.mark.slow, ANY_STORE]


@pytest.fixture
def runs():
    """The id of the job in each run of `nap`."""
    return []


@pytest.fixture
def nap(app, runs):
    @app.task
    async def nap(seconds: float = DAY) -> float:
        runs.append(current_job().id)
        await current_job().sleep("nap", seconds)
        return seconds

    return nap


async def suspended(app, work, count=1, queue="default"):
    job = await work.enqueue()
    await until_stats(app, queue, waiting=count, unacked=0)
    return job


async def journal_of(app, job):
    store = app.backend().store
    return await store.journals.head((await following.read(store, job.id)).journal)


async def test_a_waiting_job_keeps_its_unique_key_but_not_its_permit_or_its_expiry(app):
    @app.task(limit=Limit(concurrency=1))
    async def approve() -> str:
        return await current_job().wait_for("answer", str)

    async with app.worker():
        first = await suspended(app, approve.call().options(unique="order", expires="1h"))
        await suspended(app, approve.call(), count=2)
        assert (await approve.options(unique="order").enqueue()).id == first.id
        assert await app.backend().store.time_left(first.id) > 365 * DAY
        await first.signal("answer", "yes")
        assert await first.result(10) == "yes"


async def test_a_job_whose_result_is_ignored_has_a_record_once_it_has_a_journal(app, echo):
    @app.task(ignore_result=True)
    async def remind() -> None:
        await current_job().run("first", echo.options(queue="later").call(1))

    async with app.worker(queues=["default"]):
        job = app.job((await remind.enqueue()).id)
        await until_state(job, "WAITING")
    async with app.worker(queues=["default", "later"]):
        await until_state(job, "SUCCESS")
    assert (await journal_of(app, job)).ended


async def test_only_a_failure_keeps_the_entries_of_a_journal(app):
    @app.task
    async def divide(by: int) -> float:
        return await current_job().step("one", int, 1) / by

    async with app.worker():
        good, bad = await divide.enqueue(1), await divide.enqueue(0)
        await good.result(10)
        await until_letters(app)
    heads = [await journal_of(app, job) for job in (good, bad)]
    assert [(head.ended, head.entries) for head in heads] == [(True, 0), (True, 1)]


async def test_time_limits_count_an_attempts_running_time_across_suspensions(app):
    warnings = collections.defaultdict(set)

    async def toil(turns: int) -> None:
        for turn in range(turns):
            try:
                await current_job().step(f"work-{turn}", asyncio.sleep, 0.1)
                await current_job().wait_for(f"go-{turn}", None, signal="go")
            except SoftTimeLimitExceeded as error:
                warnings[current_job().id].add((turn, str(error)))

    async def goes_on(job):
        if (state := (await job.status()).state) == "WAITING":
            with contextlib.suppress(SignalRefused):  # an earlier signal has led to its end
                await job.signal("go", None)
        return state.final

    # A stall can carry a run past both limits at once, so one job has only the soft limit.
    warned = await app.task(toil, name="warned", soft_time_limit=0.2).enqueue(4)
    stopped = await app.task(toil, name="stopped", soft_time_limit=0.2, time_limit=0.4).enqueue(8)
    async with app.worker():
        await asyncio.gather(until(lambda: goes_on(warned)), until(lambda: goes_on(stopped)))
    with pytest.raises(TaskFailed, match=r"the time limit of 0\.4 s passed"):
        await stopped.result(0)
    assert [text for _, text in warnings[warned.id]] == ["the soft time limit of 0.2 s passed"]


@pytest.mark.on("sqlite")
async def test_a_soft_limit_that_passes_as_a_job_suspends_is_raised_when_it_wakes(app):
    @app.task(soft_time_limit=0.3)
    async def linger() -> str:
        try:
            await current_job().wait_for("go")
        except SoftTimeLimitExceeded:
            return "warned"
        except asyncio.CancelledError:
            await asyncio.sleep(0.3)
            raise
        return "not warned"

    async def has_stopped():
        return (state := (await job.status()).state) == "WAITING" or state.final

    job = await linger.enqueue()
    async with app.worker():
        await until(has_stopped)
        with contextlib.suppress(SignalRefused):  # after a stall, the limit has come first
            await job.signal("go")
        assert await job.result(20) == "warned"


@pytest.mark.on("redis", also=["postgres", "amqp+store"])  # SQLite loses only a process
@pytest.mark.parametrize("has_progressed", [True, False])
async def test_lost_workers_do_not_count_against_a_job_whose_journal_has_grown(
    app, echo, make_backend, caplog, has_progressed
):
    job = await echo.enqueue(1)
    for crashes in range(2):
        lost = make_backend()
        async with consuming(lost.broker, [Lane("default", "inline")]) as consumer:
            await take(consumer, 1)
            holder = JournalWriter(key := f":{job.id}", 0, crashes, "run")
            await lost.store.journals.open(key, holder, 600, create=True)
            if has_progressed:
                await lost.store.journals.append(key, holder, [EncodedEntry("step", b"{}")])
            await getattr(lost.broker, "_leases", lost.broker).close()
    async with app.worker():
        assert await job.result(20) == 1
    assert ("is now a suspect" in caplog.text) != has_progressed
    assert (await journal_of(app, job)).ended, "though its message did not say that it had one"


async def test_a_waiting_job_reads_as_revoked_at_once_even_with_no_worker(app, nap, runs):
    async with app.worker():
        job = await suspended(app, nap.call())
    await job.revoke()
    status = await job.status()
    assert (status.state, status.waiting_for) == ("REVOKED", ())
    assert (await journal_of(app, job)).ended
    async with app.worker():
        await until_stats(app, waiting=0, ready=0, unacked=0, dead=0)
    assert runs == [job.id]


async def test_revoking_by_stamp_or_by_chain_reaches_a_suspended_job(app, nap, echo, runs):
    async with app.worker(worker_lease=600):  # whose next look at the store is minutes away
        stamped = await suspended(app, nap.call().options(stamps={"tenant": 7}))
        chain = await suspended(app, nap.call().then(echo), count=2)
        await suspended(app, nap.call().options(stamps={"tenant": 8}), count=3)
        await app.control.revoke_by_stamped_headers({"tenant": 7})
        await chain.revoke()
        for job in (stamped, chain, app.job(runs[1])):
            await until_state(job, "REVOKED")
        await until_stats(app, waiting=1, dead=0)
    assert len(runs) == 3


async def test_a_job_that_is_revoked_while_it_runs_ends_at_its_next_wait(app):
    revoked = asyncio.Event()

    @app.task
    async def slow() -> None:
        await revoked.wait()
        await current_job().sleep("nap", DAY)

    async with app.worker():
        await until_state(job := await slow.enqueue(), "STARTED")
        await job.revoke()
        revoked.set()
        with pytest.raises(TaskRevoked):
            await job.result(10)
        await until_stats(app, waiting=0, unacked=0)


async def test_revoking_a_parent_reaches_its_descendants_for_as_long_as_they_wait(app, nap, runs):
    running, stopped = asyncio.Event(), asyncio.Event()

    @app.task
    async def hang() -> None:
        running.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    @app.task
    async def child() -> None:
        job = current_job()
        await asyncio.gather(
            job.run("suspended", nap.call()),
            job.run("running", hang.call()),
            job.run("queued", nap.call(0).options(queue="later")),
        )

    @app.task
    async def parent() -> None:
        await current_job().run("child", child.call())

    async with app.worker(queues=["default"]):
        job = await parent.enqueue()
        await until_stats(app, waiting=3)
        await running.wait()
        await job.revoke(terminate=True)
        await until(stopped.is_set)
        await until_stats(app, waiting=0, ready=0, unacked=0, dead=0)
        await until_state(app.job(runs[0]), "REVOKED")
    kept = await app.backend().store.revocations(100)
    assert kept[revocations.of_work(f":{job.id}")] > 30 * DAY
    async with app.worker(queues=["later"]):
        await until_stats(app, "later", ready=0, unacked=0, waiting=0)
    assert len(runs) == 1


async def test_revoking_a_resumed_job_reaches_the_children_of_its_earlier_life(app, nap, runs):
    faults = [OSError("not yet")]

    @app.task
    async def parent() -> None:
        child = asyncio.ensure_future(current_job().run("child", nap.call()))
        if faults:
            await until(lambda: runs)
            raise faults.pop()
        await child

    async with app.worker(worker_lease=600):
        failed = await parent.enqueue()
        await until_letters(app)
        resumed = await failed.resume()
        await until_stats(app, waiting=2, unacked=0)
        await resumed.revoke()
        await until_state(app.job(runs[0]), "REVOKED")


async def test_a_chain_outlasts_the_sleep_of_one_of_its_steps(app, nap, echo):
    async with app.worker():
        chain = await suspended(app, nap.call(100 * DAY).then(echo))
    assert await app.backend().store.time_left(chain.id) > 100 * DAY


async def test_a_job_that_is_too_large_to_suspend_becomes_a_dead_letter(app, nap, monkeypatch):
    async def refuse(*_):
        raise TooLargeForServer("over the limit")

    monkeypatch.setattr(type(app.backend().store.journals), "suspend", refuse)
    async with app.worker():
        job = await nap.enqueue()
        (letter,) = await until_letters(app)
    assert letter.failure.type == "PayloadTooLarge"
    assert (await journal_of(app, job)).ended


async def test_suspended_jobs_are_counted_found_and_purged(app, nap, echo):
    elsewhere = nap.call().options(queue="undeclared")
    async with app.worker(queues=["default", "undeclared"]):
        spared = await suspended(app, nap.call())
        job = await suspended(app, elsewhere, queue="undeclared")
        chain = await suspended(app, elsewhere.then(echo), count=2, queue="undeclared")
        assert "undeclared" in await app.queues.names()
        assert await app.queues.purge("undeclared") == 2
        await until_stats(app, "undeclared", waiting=0, ready=0, unacked=0, dead=0)
    states = [(await each.status()).state for each in (job, chain, spared)]
    assert states == ["REVOKED", "FAILURE", "WAITING"]
    assert (await journal_of(app, job)).ended
