"""Which states reach Celery's backend, and when."""

import asyncio
from decimal import Decimal

import pytest

from aqworker import ImproperlyConfigured, InvalidArgument, Limit, Retry, RetryLater, current_job
from aqworker.formats.message import decode
from tests.support import celery_sample
from tests.support.celery_canvas import outcome, start
from tests.support.celery_sample import OutOfStock
from tests.support.celery_tools import meta, until_celery_state
from tests.support.waiting import until, until_letters, until_stats

pytestmark = pytest.mark.on("redis")

BOTH_TRANSPORTS = pytest.mark.on("redis", also=["amqp"])


async def test_with_no_backend_tasks_run_and_chains_go_on(site, sums, ran):
    del site.settings["result_backend"]
    async with site.worker(sums):
        await start(site, site.s("fail").on_error(site.s("note")), task_id="bad")
        await start(site, site.s("add", 1, 2) | site.s("note"))
        await until(lambda: len(ran) == 2)
    assert set(ran) == {"bad", 3}


async def test_the_sender_decides_whether_a_result_is_stored(site, sums, ran):
    @sums.task(name="quiet", ignore_result=True)
    async def quiet():
        return "wanted"

    @sums.task(name="unsendable", ignore_result=True)
    async def unsendable():
        ran.append("unsendable")
        return object()

    ours = site.make_app()
    ours.task(name="fail", shared=False, store_errors_even_if_ignored=True)(celery_sample.fail)
    async with site.worker(sums, celery_app=ours):
        assert await site.get(await site.send("quiet")) == "wanted"
        unstored = [await site.send(name, ignore_result=True) for name in ("unsendable", "add")]
        failed = await site.send("fail", ignore_result=True)
        assert (await outcome(site, failed))[0] == "FAILURE"
        first = site.s("quiet").set(ignore_result=True)
        chained = await start(site, first | site.s("note"))
        assert await outcome(site, chained) == ("SUCCESS", "wanted")
        await until(lambda: "unsendable" in ran)
        letters = await until_letters(sums, 2)
    for result in *unstored, chained.parent:
        assert (await meta(site, result.id))["status"] == "PENDING"
    assert {letter.task for letter in letters} == {"add", "fail"}


async def test_a_caller_sees_the_start_each_retry_and_the_details(site, app):
    site.settings |= {"task_track_started": True, "result_extended": True}
    may_fail = asyncio.Event()

    @app.task(name="flaky", retry=Retry(attempts=2, backoff="1h"))
    async def flaky(value, *, why):
        await may_fail.wait()
        raise OutOfStock(why)

    @app.task(name="quick")
    async def quick(fails):
        if fails:
            raise OutOfStock

    async with site.worker(app, hostname="ours@test"):
        result = await site.send("flaky", Decimal(1), kwargs={"why": "nails"})
        started = await until_celery_state(site, result, "STARTED")
        assert started["result"]["hostname"] == "ours@test"
        may_fail.set()
        retry = await until_celery_state(site, result, "RETRY")
        assert repr(retry["result"]) == "OutOfStock('nails')"
        details = [retry[name] for name in ("name", "args", "kwargs", "worker", "queue", "retries")]
        assert details == ["flaky", [Decimal(1)], {"why": "nails"}, "ours@test", "celery", 0]

        quick_ones = [await site.send("quick", n % 2) for n in range(20)]
        for each in quick_ones:
            await outcome(site, each)
    states = [(await meta(site, each.id))["status"] for each in quick_ones]
    assert states == ["SUCCESS", "FAILURE"] * 10


async def test_jobs_that_sleep_wait_for_a_limit_or_run_in_batches_answer_too(site, app):
    @app.task(name="child")
    async def child():
        return current_job()._message.foreign is None

    @app.task(name="durable")
    async def durable():
        await current_job().sleep("nap", 0.05)
        steps = await current_job().run("steps", child.call().then(child.call()))
        return steps and await (await child.enqueue()).result()

    @app.task(name="limited", limit=Limit(concurrency=1))
    async def limited():
        return "passed"

    @app.batch_task(name="halve", size=3, wait=0.05)
    async def halve(numbers: list[int]):
        return [OutOfStock(n) if n % 2 else n // 2 for n in numbers]

    async with site.worker(app):
        sent = [await site.send("durable"), await site.send("limited")]
        sent += [await site.send("halve", n) for n in (2, 3, 4)]
        ends = [repr((await outcome(site, each))[1]) for each in sent]
    assert ends == ["True", "'passed'", "1", "OutOfStock(3)", "2"]


@BOTH_TRANSPORTS
async def test_a_purge_ends_the_callers_wait_even_with_no_worker_running(site, sums, ran):
    @sums.task(name="later")
    async def later():
        raise RetryLater(3600)

    async with site.worker(sums):
        chained = await start(site, site.s("later") | site.s("note"))
        await until_celery_state(site, chained.parent, "RETRY")
    assert await sums.queues.purge("celery.celery") == 1
    assert await sums.queues.purge("celery.celery") == 0
    async with site.worker(sums):
        for result in chained.parent, chained:
            state, error = await outcome(site, result)
            assert (state, repr(error)) == ("REVOKED", "TaskRevokedError('purged')")
    await until_stats(sums, "celery.celery", ready=0)
    assert ran == []


async def test_a_job_that_is_revoked_in_its_sleep_reads_as_revoked(site, app):
    @app.task(name="sleeper")
    async def sleeper():
        await current_job().sleep("long", "1h")

    async with site.worker(app):
        result = await site.send("sleeper")
        await until(lambda: app.jobs.list(state="WAITING"))
        await sleeper.job(result.id).revoke()
        state, error = await outcome(site, result)
    assert (state, repr(error)) == ("REVOKED", "TaskRevokedError('revoked')")


async def test_replaying_a_dead_letter_replaces_the_failure_and_goes_on_with_the_chain(site, sums):
    stock = []

    @sums.task(name="take")
    async def take():
        return stock.pop()

    async with site.worker(sums):
        chained = await start(site, site.s("take") | site.s("add", 1))
        assert (await outcome(site, chained))[0] == "FAILURE"
        (letter,) = await until_letters(sums)
        assert decode(letter.body).id == chained.parent.id
        stock.append(4)
        await sums.dead_letters.replay(letter.key)
        assert (await until_celery_state(site, chained, "SUCCESS"))["result"] == 5
        assert (await until_celery_state(site, chained.parent, "SUCCESS"))["result"] == 4


async def test_the_letter_of_a_refused_message_says_why_it_cannot_be_replayed(site, sums):
    async with site.worker(sums):
        await site.send("add", 1, 2, serializer="pickle")
        (letter,) = await until_letters(sums)
    with pytest.raises(InvalidArgument, match="cannot be replayed: it is pickled"):
        await sums.dead_letters.replay(letter.key)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"result_serializer": "pickle"}, "result_serializer is 'pickle'"),
        ({"result_backend": "nonsense://user:hunter2@host"}, "result backend cannot be used"),
    ],
)
async def test_a_backend_that_cannot_be_used_is_refused_at_the_start(site, app, settings, said):
    with pytest.raises(ImproperlyConfigured, match=said) as caught:
        async with site.worker(app, celery_app=site.make_app(**settings)):
            pass
    assert "hunter2" not in str(caught.value)
