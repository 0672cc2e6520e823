"""Waiting for the result of a task on Celery."""

import asyncio
import contextlib
import datetime
import pickle
import sqlite3
import threading
from decimal import Decimal

import pytest

from aqworker import (
    BrokerUnavailable,
    ResultUnavailable,
    TaskFailed,
    TaskRevoked,
)
from aqworker.integrations.celery import CeleryClient
from tests.support.celery_queues import take_all
from tests.support.celery_tools import until_answers
from tests.support.pickles import Touch
from tests.support.proxy import Proxy
from tests.support.waiting import lines, until

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]

ON_REDIS = pytest.mark.on("redis")


async def store(site, id, value, state="SUCCESS"):
    await site.call(lambda: site.app.backend.store_result(id, value, state))


async def test_a_revoked_or_expired_task_raises_also_for_the_steps_after_it(site, celery, log):
    note = celery.task("note")
    expired = await note.options(expires=datetime.datetime.now(datetime.UTC)).enqueue(str(log))
    worker = await site.start_celery_worker("--hostname=theirs@test")
    await until_answers(site, "theirs@test")
    later = await celery.send(site.s("note", str(log)) | site.s("echo"), countdown="1h")
    await worker.logs("received")
    await later.revoke()
    with pytest.raises(TaskRevoked):
        await later.result(30)
    assert await later.state() == "REVOKED"
    if site.settings["broker_url"].startswith("redis"):  # RabbitMQ itself drops the message
        with pytest.raises(TaskRevoked, match="expired"):
            await expired.result(30)
    assert lines(log) == []


@ON_REDIS
@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"result_backend": None}, "has no result_backend"),
        ({"result_backend": "cache+memory://"}, "not from CacheBackend"),
        ({"result_serializer": "pickle", "accept_content": ["pickle", "json"]}, "is 'pickle'"),
    ],
)
async def test_a_task_is_sent_even_if_its_result_cannot_be_read(site, settings, text):
    async with CeleryClient(site.make_app(**settings)) as celery:
        job = await celery.task("add").enqueue(1, 2)
        for look in (job.result, job.state):
            with pytest.raises(ResultUnavailable, match=text):
                await look()
    assert len(await take_all(site)) == 1


@ON_REDIS
async def test_a_result_that_cannot_come_raises_at_once(site, celery):
    @site.app.task(name="quiet", ignore_result=True, shared=False)
    def quiet(*args): ...

    for work in (quiet.s(), site.s("echo", 1) | quiet.s()):
        with pytest.raises(ResultUnavailable, match="ignore_result"):
            await (await celery.send(work)).result()
    assert (await take_all(site))[0].headers["ignore_result"] is True
    async with CeleryClient(site.make_app(result_backend="rpc://")) as other:
        with pytest.raises(ResultUnavailable, match="only to the handle that enqueue returned"):
            await other.job("sent-elsewhere").result()


async def test_a_result_is_never_unpickled(backend, site, log):
    async with CeleryClient(site.make_app(accept_content=["json", "pickle"])) as celery:
        job = await celery.task("add").enqueue(1, 2)
        [message] = await take_all(site)

        def answer():
            if backend == "stored":
                stored = site.app.backend
                return stored.set(stored.get_key_for_task(job.id), pickle.dumps(Touch(log)))
            with site.app.connection_for_write() as connection:
                queue = message.properties["reply_to"]
                return connection.Producer().publish(
                    Touch(log), routing_key=queue, serializer="pickle", correlation_id=job.id
                )

        await site.call(answer)
        with pytest.raises(ResultUnavailable, match="cannot be read"):
            await job.result(30)
    assert not log.exists()


@ON_REDIS
async def test_results_are_read_from_a_database_as_plain_data(site, log):
    site.settings["result_backend"] = f"db+sqlite:///{site.folder}/results.db"
    await store(site, "price", Decimal("1.5"))
    await store(site, "failed", KeyError("nails"), "FAILURE")
    with contextlib.closing(sqlite3.connect(site.folder / "results.db")) as database:
        for id, value in ("old", {"a": 1}), ("bad", Touch(log)):  # as Celery 5.6 stores them
            await store(site, id, None)
            update = "UPDATE celery_taskmeta SET result = ? WHERE task_id = ?"
            database.execute(update, (pickle.dumps(value), id))
            database.commit()
    async with CeleryClient(site.app) as celery:
        assert await celery.job("unknown").state() == "PENDING"
        assert await celery.job("price").result(30) == Decimal("1.5")
        assert await celery.job("old").result(30) == {"a": 1}
        with pytest.raises(TaskFailed, match="KeyError: nails"):
            await celery.job("failed").result(30)
        with pytest.raises(ResultUnavailable, match="only plain data is read"):
            await celery.job("bad").result(30)
    assert not log.exists()


@ON_REDIS
async def test_a_thousand_waits_share_a_thread_and_a_connection(site, celery, raw_redis):
    def connections():
        return {each["id"] for each in raw_redis.client_list()}

    await store(site, "first", 0)
    threads, before = set(threading.enumerate()), connections()
    waits = [asyncio.create_task(celery.job(f"job-{n}").result()) for n in range(1000)]
    assert await celery.job("first").result(30) == 0
    assert len(set(threading.enumerate()) - threads) == len(connections() - before) == 1

    waits.pop().cancel()
    await site.call(lambda: [site.app.backend.mark_as_done(f"job-{n}", n) for n in range(999)])
    assert await asyncio.gather(*waits) == list(range(999))


@ON_REDIS
async def test_a_wait_that_is_given_up_says_why_and_can_be_begun_again(site, celery):
    job = celery.job("slow")
    assert await job.state() == "PENDING"
    await store(site, "slow", {"done": 1}, "PROGRESS")
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError, match="last seen as PROGRESS"):
            await job.result(timeout)
    await store(site, "slow", "late")
    assert await job.result("30s") == "late"

    wait = asyncio.create_task(celery.job("never").result())
    await celery.job("other").state()
    await celery.close()
    with pytest.raises(ResultUnavailable, match="was closed"):
        await wait
    assert await celery.job("slow").result(0) == "late"


async def test_a_wait_outlasts_an_outage(backend, site, log, gate):
    await site.start_celery_worker()
    setting = "broker_url" if backend == "rpc" else "result_backend"
    async with Proxy(site.settings[setting]) as proxy:
        remote = site.make_app(**{setting: proxy.url})
        async with CeleryClient(remote) as celery:
            job = await celery.task("hold").enqueue(str(log), str(gate), "kept")
            wait = asyncio.create_task(job.result())
            await until(lambda: lines(log))
            proxy.go_down()
            with pytest.raises(BrokerUnavailable):
                await job.state()

            async def blames_the_outage():
                with pytest.raises(TimeoutError) as raised:
                    await job.result(0.01)
                return "is unavailable" in str(raised.value)

            await until(blames_the_outage)
            gate.touch()
            proxy.come_up()
            assert await wait == "kept"
