"""Sending signals to jobs and to chains."""

import asyncio
import contextlib

import pytest

from aqworker import (
    BrokerUnavailable,
    InvalidArgument,
    Settings,
    SignalRefused,
    TaskRevoked,
    current_job,
    group,
)
from aqworker.client import entries
from aqworker.drivers.journals import NO_QUEUE
from aqworker.durable import reminders, waking
from aqworker.formats import revocations
from aqworker.worker.reminded import Reminded
from aqworker.worker.waker import Waker
from tests.support import streaming
from tests.support.marks import ANY_STORE, EVERY_STORE
from tests.support.waiting import until, until_letters, until_state

pytestmark = [pytest.mark.slow, ANY_STORE]


@pytest.fixture
def collect(app):
    @app.task
    async def collect(so_far: list[str]) -> list[str]:
        return [*so_far, await current_job().wait_for("word", str)]

    return collect


async def until_suspended(app, count):
    async def reached():
        return await app.backend().store.journals.count("default") == count

    await until(reached)


async def test_a_signal_is_kept_for_a_job_that_is_queued_or_delayed(app, collect):
    queued, delayed = await collect.enqueue([]), await collect.options(countdown=0.2).enqueue([])
    await app.job(queued.id).signal("word", "early")
    await asyncio.to_thread(delayed.signal_sync, "word", "earlier")
    async with app.worker():
        assert [await queued.result(20), await delayed.result(20)] == [["early"], ["earlier"]]


async def test_a_signal_wakes_a_job_and_a_timeout_of_its_result_names_the_wait(app, collect):
    async with app.worker():
        await until_state(job := await collect.options(id="order:7").enqueue([]), "WAITING")
        with pytest.raises(TimeoutError, match="WAITING for the signal 'word'"):
            await job.result(0)
        await app.job("order:7").signal("word", "late")
        assert await job.result(20) == ["late"]


@pytest.mark.slow
@pytest.mark.on("redis", also=["postgres"])
async def test_a_signal_is_kept_for_a_job_in_the_outbox(database, db, app, collect):
    async with db.transaction():
        plain = await collect.options(transaction=db).enqueue([])
        unique = collect.options(transaction=db, unique="key")
        first, second = await unique.enqueue([]), await unique.enqueue([])
    await plain.signal("word", "staged")
    async with app.worker():
        await second.signal("word", "for whichever has the key")
        assert await plain.result(20) == ["staged"]
        assert await first.result(20) == ["for whichever has the key"]


async def test_a_signal_that_no_job_can_take_is_refused_with_the_reason(app, collect, echo):
    @app.task(ignore_result=True)
    async def quiet() -> None: ...

    async with app.worker():
        await (ended := await echo.enqueue(1)).result(20)
    await (revoked := await collect.enqueue([])).revoke()
    reasons = {
        "ended in SUCCESS": ended,
        "ended in REVOKED": revoked,
        "UNKNOWN": app.job("nobody"),
        "ignore_result": await quiet.enqueue(),
    }
    async with app.deferred():
        reasons["deferred"] = await collect.enqueue([])
        for reason, job in reasons.items():
            with pytest.raises(SignalRefused, match=f"'word'.*{reason}"):
                await job.signal("word", "x")


async def test_a_bad_name_or_value_is_refused(collect):
    job = await collect.enqueue([])
    for name, value in [("", 1), (7, 1), ("x" * 201, 1), ("word", object())]:
        with pytest.raises(InvalidArgument, match="signal"):
            await job.signal(name, value)


async def test_a_full_journal_refuses_signals(app, collect):
    app.conf.update(journal_max_steps=2, journal_max_bytes=2000)
    job = await collect.enqueue([])
    with pytest.raises(SignalRefused, match="journal_max_bytes"):
        await job.signal("word", "x" * 2000)
    for _ in range(8):
        await job.signal("word", "x")
    with pytest.raises(SignalRefused, match="journal_max_steps"):
        await job.signal("word", "x")


async def test_a_signal_to_a_failed_job_goes_to_the_one_that_resumed_it(app, collect):
    troubles = [OSError(), OSError()]

    @app.task
    async def fragile() -> list[str]:
        await current_job().step("begin", list)
        if troubles:
            raise troubles.pop()
        return [await current_job().wait_for("word", str)]

    async with app.worker():
        await until_state(job := await fragile.enqueue(), "FAILURE")
        with pytest.raises(SignalRefused, match="ended in FAILURE"):
            await job.signal("word", "lost")
        await until_state(second := await job.resume(), "FAILURE")
        third = await second.resume()
        await job.signal("word", "found")
        assert await third.result(20) == ["found"]


async def test_each_step_of_a_chain_takes_one_of_its_signals_early_or_late(app, collect):
    job = await collect.call([]).then(collect).then(collect).then(collect).enqueue()
    await job.signal("word", "a")
    await job.signal("word", "b")
    async with app.worker():
        for word in "cd":
            await until_suspended(app, 1)
            await app.job(job.id).signal("word", word)
        assert await job.result(20) == list("abcd")


async def test_the_members_of_a_group_in_a_chain_share_its_signals_out(app, collect, echo):
    job = await group(collect.call([]).then(collect) for _ in range(3)).then(echo).enqueue()
    async with app.worker():
        await until_suspended(app, 3)
        await asyncio.gather(*(job.signal("word", word) for word in "abcdef"))
        assert sorted(word for pair in await job.result(20) for word in pair) == list("abcdef")


async def test_a_step_leaves_the_signal_that_lost_its_race_to_the_next(app):
    @app.task
    async def decide(so_far: list[str]) -> list[str]:
        waits = {
            asyncio.create_task(current_job().wait_for(name, type(None), timeout="1h")): name
            for name in ("yes", "no")
        }
        done, losers = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        return [*so_far, *(waits[each] for each in done)]

    job = await decide.call([]).then(decide).enqueue()
    await job.signal("no")
    await job.signal("yes")
    async with app.worker():
        assert await job.result(20) == ["no", "yes"]


async def test_a_chain_keeps_its_signals_when_it_is_resumed(app, collect):
    troubles = [OSError()]

    @app.task
    async def fragile() -> list[str]:
        if troubles:
            raise troubles.pop()
        return []

    job = await fragile.call().then(collect).then(collect).enqueue()
    await job.signal("word", "before")
    async with app.worker():
        await until_state(job, "FAILURE")
        again = await job.resume()
        await job.signal("word", "after")
        assert await again.result(20) == ["before", "after"]


@pytest.fixture
def prompt(app, monkeypatch):
    """Reminders fall due, and a worker sees them, within a moment."""
    monkeypatch.setattr(waking, "LEASE", 0.05)
    for name in ("SOONEST", "_LATEST", "_FOR_LISTENERS"):
        monkeypatch.setattr(reminders, name, 0.02)
    look_within = Waker.look_within
    monkeypatch.setattr(Waker, "look_within", lambda self, s: look_within(self, min(s, 0.02)))


@pytest.fixture
async def posted(app, monkeypatch):
    """The keys of the journals that have got a post."""
    kind, keys = type(app.backend().store.journals), set()
    post = kind.post
    monkeypatch.setattr(kind, "post", lambda *given: keys.add(given[1]) or post(*given))
    return keys


@pytest.fixture
def looks(monkeypatch):
    """The reminders that workers have carried out."""
    carry_out, done = Reminded.carry_out, []

    async def noted(self, due):
        await carry_out(self, due)
        done.append(due)

    monkeypatch.setattr(Reminded, "carry_out", noted)
    return done


async def until_looked_at_again(looks):
    looks.clear()
    await until(lambda: len(looks) > 2)


async def until_nothing_is_left(app, keys):
    journals = app.backend().store.journals

    async def is_empty():
        has_entries = any([await journals.entries(key, 0) for key in [*keys]])
        return not has_entries and not await journals.count(NO_QUEUE)

    assert keys
    await until(is_empty)


@pytest.mark.usefixtures("prompt")
@pytest.mark.parametrize("error", [asyncio.CancelledError, BrokerUnavailable])
@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_signal_reaches_a_chains_step_although_its_sender_stops_at_the_post(
    app, collect, echo, monkeypatch, error, is_stored
):
    kind = type(app.backend().store.journals)
    post = kind.post

    async def post_and_stop(*given):
        monkeypatch.setattr(kind, "post", post)
        if is_stored:
            await post(*given)
        raise error("it has stopped")

    async with app.worker():
        job = await collect.call([]).then(collect).then(echo).enqueue()
        await until_suspended(app, 1)
        monkeypatch.setattr(kind, "post", post_and_stop)
        with pytest.raises(error):
            await job.signal("word", "once")
        await until(lambda: app.backend().store.journals.entries(f"chain:{job.id}", 1))
        await job.signal("word", "next")
        assert await job.result(20) == ["once", "next"]


@pytest.mark.usefixtures("prompt")
@pytest.mark.parametrize("result_expires", [60, 0.001])
async def test_a_chains_signals_and_listeners_go_once_it_has_succeeded(
    app, collect, echo, posted, looks, result_expires
):
    app.conf.update(result_expires=result_expires)
    job = await collect.call([]).then(collect).then(echo).enqueue()
    await job.signal("unheard", "secret")
    async with app.worker():
        for word in "ab":
            await until_looked_at_again(looks)
            await job.signal("word", word)
        await until_nothing_is_left(app, posted)


@pytest.mark.usefixtures("prompt")
async def test_the_listeners_of_a_chain_with_no_signal_go_once_it_is_revoked(
    app, collect, echo, posted
):
    async with app.worker():
        job = await collect.call([]).then(echo).enqueue()
        await until_suspended(app, 1)
        await job.revoke()
        await until_nothing_is_left(app, posted)


@pytest.mark.usefixtures("prompt")
async def test_a_chain_reads_as_revoked_if_its_step_wakes_before_the_broadcast(app, collect, echo):
    async with app.worker():
        job = await collect.call([]).then(echo).enqueue()
        await until_suspended(app, 1)
        store, key = app.backend().store, revocations.of_job(job.id, "")
        await store.revoke({key: 60})
        await store.journals.wake([key])
        with pytest.raises(TaskRevoked):
            await job.result(20)


@pytest.mark.usefixtures("prompt")
async def test_a_signal_goes_once_a_job_that_never_waited_has_ended(app, echo, posted):
    job = await echo.options(id="order:7").enqueue(1)
    await job.signal("word", "secret")
    async with app.worker():
        await until_nothing_is_left(app, posted)


@pytest.mark.usefixtures("prompt")
@pytest.mark.parametrize("is_chain", [True, False])
async def test_signals_outlast_the_record_of_a_failure_that_can_be_resumed(
    app, collect, posted, looks, is_chain
):
    app.conf.update(result_expires=0.05)
    troubles, heard = [OSError()], []

    @app.task
    async def fragile() -> list[str]:
        if troubles:
            raise troubles.pop()
        heard.append(await current_job().wait_for("word", str))
        return []

    job = await (fragile.call().then(collect) if is_chain else fragile.call()).enqueue()
    for word in "ab":
        await job.signal("word", word)
    async with app.worker():
        await until_letters(app)
        await until_state(job, "UNKNOWN")
        await until_looked_at_again(looks)
        await job.resume()
        await until_nothing_is_left(app, posted)
        assert heard == ["a"]


@pytest.mark.usefixtures("prompt")
async def test_a_signal_is_kept_for_a_chain_that_is_queued_for_longer_than_its_record(
    app, collect, echo, looks, monkeypatch
):
    async def signalled_chain():
        job = await collect.options(queue="slow").call([]).then(echo).enqueue()
        with contextlib.suppress(SignalRefused):  # the record has expired during a stall
            await job.signal("word", "kept")
            return job

    monkeypatch.setattr(entries, "UNFINISHED_TTL", 0.4)
    job = await until(signalled_chain)
    async with app.worker(queues=["default"]):
        await until_state(job, "UNKNOWN")
        await until_looked_at_again(looks)
    monkeypatch.undo()
    async with app.worker(queues=["default", "slow"]):
        await until_state(job, "SUCCESS")
    assert await job.result(20) == ["kept"]


async def test_a_chain_without_signals_makes_no_request_about_them(app, echo, monkeypatch):
    for method in ("head", "entries", "post", "end", "remind", "wake"):
        monkeypatch.setattr(type(app.backend().store.journals), method, None)
    async with app.worker():
        assert await (await echo.call(1).then(echo).enqueue()).result(20) == 1


@pytest.mark.faults
@EVERY_STORE
async def test_a_step_that_is_killed_as_it_claims_a_signal_still_gets_it(conf, start_worker, log):
    streaming.app.conf.update(**vars(Settings()) | conf)
    async with streaming.app:
        job = await streaming.collect.call([], log).then(streaming.collect, log).enqueue()
        await job.signal("word", "a")
        await job.signal("word", "b")
        await (await start_worker(app=streaming.__name__, worker_lease=2)).exit_status()
        await start_worker(app=streaming.__name__, worker_lease=2)
        assert await job.result(40) == ["a", "b"]
