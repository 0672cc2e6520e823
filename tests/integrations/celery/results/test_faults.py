import asyncio
import threading

import pytest
from celery import chord
from kombu import Queue
from msgspec.structs import replace

from aqworker.drivers.broker import Lane, Outgoing
from aqworker.errors import TooLargeForServer
from aqworker.formats.message import VERSION, Message, encode
from aqworker.integrations.celery.jobs import as_foreign
from aqworker.integrations.celery.results import chords
from aqworker.worker.settle.effects import UnsentJobs
from tests.support import celery_canvas
from tests.support.celery_canvas import answer_twice, outcome, start
from tests.support.celery_queues import take_all, until_depth
from tests.support.celery_sample import OutOfStock
from tests.support.celery_tools import meta
from tests.support.proxy import Proxy
from tests.support.waiting import lines, results, until, until_stats

pytestmark = pytest.mark.on("redis")


@pytest.fixture
def held(sums):
    """The task `held` returns its argument once this event is set. `began` lists its runs."""
    gate = asyncio.Event()
    gate.began = []

    @sums.task(name="held")
    async def held(value):
        gate.began.append(value)
        await gate.wait()
        return value

    return gate


async def until_ended(app, result):
    """Wait for the job's own record, which is written before Celery is told."""

    async def has_ended():
        return (await app.job(result.id).status()).state.final

    await until(has_ended)


@pytest.mark.parametrize("backend", ["redis", "redis, unordered", "database"])
async def test_an_answer_that_is_repeated_fires_nothing_early_or_twice(
    site, sums, held, ran, tmp_path, backend
):
    s = site.s
    site.settings["result_chord_retry_interval"] = 0.05
    if backend == "database":
        site.settings["result_backend"] = f"db+sqlite:///{tmp_path}/results.db"
    elif backend != "redis":
        site.settings["result_backend_transport_options"] = {"result_chord_ordered": False}
    worker, answered = site.worker(sums), []
    (bridge,) = worker.bridges
    twice = answer_twice(bridge.answer)

    async def answer(message, record):
        await (once if message.task == "celery.chord_unlock" else twice)(message, record)
        answered.append(message.task)

    once, bridge.answer = bridge.answer, answer
    async with worker:
        chained = await start(site, s("add", 1, 2) | s("note"))
        joined = await start(site, chord([s("echo", 10), s("held", 20)], s("total") | s("note")))
        await until(lambda: {"add", "echo"} <= set(answered))
        held.set()
        assert [await site.get(chained), await site.get(joined)] == [3, 30]
        await until(lambda: {"held", "total"} <= set(answered))
        await site.get(await site.send("note", 99))  # which comes behind any double
    assert sorted(ran) == [3, 30, 99]


async def test_a_chord_whose_worker_died_while_sending_its_body_is_sent_later(
    site, sums, held, caplog, monkeypatch
):
    monkeypatch.setattr(chords, "_BODY_SEND_TIME", 1)
    worker = site.worker(sums)
    (bridge,) = worker.bridges
    bridge.answer = answer_twice(bridge.answer)
    async with worker:
        joined = await start(site, chord([site.s("held", 1)], site.s("total")))
        backend = await site.call(lambda: site.app.backend)
        claim = backend.get_key_for_group(joined.parent.id, ".c")
        await site.call(backend.client.set, claim, "a dead worker's")
        held.set()
        await until(lambda: "has claimed the body" in caplog.text)
        await site.call(backend.client.delete, claim)  # as when it expires
        assert await site.get(joined) == 1


async def test_a_repeat_leaves_the_body_to_an_older_celery_that_is_sending_it(
    site, sums, ran, monkeypatch
):
    monkeypatch.setattr(chords, "_BODY_SEND_TIME", 600)
    worker, backend = site.worker(sums), await site.call(lambda: site.app.backend)
    (bridge,), answered = worker.bridges, asyncio.Event()
    joined = await start(site, chord([site.s("echo", 1).set(task_id="member")], site.s("note")))
    counted, size, ours = (backend.get_key_for_group(joined.parent.id, f".{k}") for k in "jsl")
    await site.call(backend.client.zadd, counted, {backend.encode([1, "member", "SUCCESS", 1]): 0})

    async def repeat(message, record):
        await answer(replace(message, deaths=1), record)
        answered.set()

    answer, bridge.answer = bridge.answer, repeat
    async with worker:
        await until(lambda: answered.is_set() or backend.client.exists(ours))
        await site.call(backend.client.delete, counted, size)  # as it does once the body is sent
        await answered.wait()
        await site.get(await site.send("note", 99))  # which comes behind any double
    assert ran == [99]


async def test_a_slow_errback_holds_up_no_other_answer(site, sums):
    ours, began, may_end = site.make_app(), threading.Event(), threading.Event()

    @ours.task(name="slow", shared=False)
    def slow(request, error, traceback):
        began.set()
        may_end.wait(60)

    async with site.worker(sums, celery_app=ours):
        try:
            await start(site, site.s("fail").on_error(site.s("slow")))
            await until(began.is_set)
            assert await site.get(await site.send("add", 1, 2)) == 3
            assert await site.get(await start(site, site.s("add", 1, 2) | site.s("echo"))) == 3
        finally:
            may_end.set()


async def test_sending_a_next_step_leaves_no_subscription_to_its_result(site, sums, redis_server):
    async with site.worker(sums):
        step = site.s("echo").set(task_id="next")
        first = await site.send("echo", 1, chain=[step])
        await site.get(first)
        assert redis_server.call("PUBSUB", "NUMSUB", "celery-task-meta-next")[1] == 0


@pytest.mark.on(also=["amqp"])
async def test_a_next_step_that_rabbitmq_refuses_is_sent_again(site, sums, caplog):
    full = Queue("full", queue_arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    site.settings["task_queues"] = [full]
    ours = site.make_app()
    await site.call(ours.send_task, "filler", queue="full")  # so it has a pool with no confirms
    await until_depth(site, 1, "full")

    async with site.worker(sums, ["celery"], celery_app=ours):
        first = await site.send("echo", 1, chain=[site.s("next").set(queue="full")])
        await until(lambda: "Trying again until it works" in caplog.text)
        taken = await take_all(site, "full")
        assert await site.get(first) == 1
    taken += await take_all(site, "full")
    assert [each.headers["task"] for each in taken] == ["filler", "next"]


async def test_a_job_that_is_buried_outside_the_settler_fails_its_caller(site, sums):
    foreign = as_foreign({"id": "woken", "task": "echo"})
    job = Message(VERSION, id="woken", task="echo", foreign=foreign)
    session = sums._client.session()
    unsent = UnsentJobs(session.backend.broker, session.status_writer, None, [])
    outgoing = Outgoing(Lane("celery.celery", "inline"), encode(job))
    assert await unsent.bury(outgoing, TooLargeForServer("it is too large"))
    async with site.worker(sums):
        state, error = await outcome(site, "woken")
    assert state == "FAILURE"
    assert "it is too large" in str(error)


@pytest.mark.faults
async def test_an_outage_of_the_backend_is_waited_out_and_holds_up_no_native_task(
    site, sums, held, ran, caplog
):
    async with Proxy(site.settings["result_backend"]) as backend:
        ours = site.make_app(result_backend=backend.url)
        sums.conf.update(broker_connection_retry=False, broker_connection_timeout=30)
        async with site.worker(sums, celery_app=ours):
            plain = await site.send("held", 1)
            chained = await start(site, site.s("held", 2) | site.s("note"))
            await until(lambda: len(held.began) == 2)
            backend.go_down()
            held.set()
            await until(lambda: "Trying again until it works" in caplog.text)
            assert await (await sums.send("add", [1, 2])).result(20) == 3
            backend.come_up()
            assert [await site.get(plain), await site.get(chained)] == [1, 2]
    assert (sorted(held.began), ran) == ([1, 2], [2])


@pytest.mark.faults
@pytest.mark.on("redis", also=["amqp"])
async def test_a_backlog_of_answers_closes_celerys_queue_and_no_other(
    site, sums, ran, caplog, monkeypatch
):
    monkeypatch.setattr("aqworker.worker.settle.overdue.MAX_COUNT", 20)
    async with Proxy(site.settings["result_backend"]) as backend:
        backend.go_down()
        ours = site.make_app(result_backend=backend.url)
        sent = [await site.send("note", n) for n in range(60)]
        async with site.worker(sums, celery_app=ours, worker_concurrency=1):
            await until(lambda: "no task of 'celery.celery' will start" in caplog.text)
            native = [await sums.send("add", [n, 1]) for n in range(20)]
            assert await results(native) == list(range(1, 21))
            assert len(ran) < 60
            backend.come_up()
            assert [await site.get(each) for each in sent] == list(range(60))
    assert sorted(ran) == list(range(60))


@pytest.mark.faults
async def test_a_backend_that_is_full_is_waited_for(site, sums, own_redis, caplog):
    backend = own_redis("--maxmemory", "1")
    site.settings["result_backend"] = backend.url
    async with site.worker(sums):
        result = await site.send("add", 1, 2)
        await until(lambda: "maxmemory" in caplog.text)
        backend.call("CONFIG", "SET", "maxmemory", "0")
        assert await site.get(result) == 3


@pytest.mark.faults
async def test_a_worker_starts_while_its_database_backend_is_away(
    site, sums, tmp_path, caplog, monkeypatch
):
    # Celery's own retries sleep at random, for up to 20 s in all.
    monkeypatch.setattr("celery.backends.database.session.PREPARE_MODELS_MAX_RETRIES", 0)
    folder = tmp_path / "unmounted"
    url = f"db+sqlite:///{folder}/results.db"
    async with site.worker(sums, celery_app=site.make_app(result_backend=url)):
        result = await site.send("add", 1, 2)
        await until(lambda: "unable to open database file. Trying again" in caplog.text)
        folder.mkdir()
        await until_stats(sums, "celery.celery", ready=0, unacked=0)
    reader = site.make_app(result_backend=url)
    assert await site.call(lambda: reader.AsyncResult(result.id).result) == 3


@pytest.mark.faults
@pytest.mark.on("redis", also=["amqp"])
async def test_an_outage_of_celerys_broker_fails_no_chain_or_chord(site, sums, held, ran, caplog):
    s = site.s
    async with Proxy(site.settings["broker_url"]) as broker:
        ours = site.make_app(broker_url=broker.url, task_publish_retry=False)
        async with site.worker(sums, celery_app=ours):
            chained = await start(site, s("held", 1) | s("note"))
            joined = await start(site, chord([s("held", 2)], s("total") | s("note")))
            await until(lambda: len(held.began) == 2)
            broker.go_down()
            held.set()
            await until(lambda: caplog.text.count("result backend or broker is unavailable") >= 2)
            broker.come_up()
            assert [await site.get(chained), await site.get(joined)] == [1, 2]
    assert set(ran) == {1, 2}


@pytest.mark.faults
async def test_a_worker_that_stops_during_an_outage_leaves_the_answer_to_the_next(site, sums, held):
    held.set()
    async with Proxy(site.settings["result_backend"]) as backend:
        backend.go_down()
        ours = site.make_app(result_backend=backend.url)
        async with site.worker(sums, celery_app=ours, worker_lease=2) as worker:
            result = await site.send("held", 1)
            await until_ended(sums, result)
            worker.stop(cold=True)
    async with site.worker(sums):
        assert await site.get(result, timeout=60) == 1
        await until_stats(sums, "celery.celery", ready=0)
    assert held.began == [1]


@pytest.mark.faults
@pytest.mark.libraries
async def test_an_exception_outlives_a_worker_that_is_killed_before_it_answers(site, app, log):
    module, direct = celery_canvas.__name__, site.settings["result_backend"]
    assert site.app.conf.result_backend == direct  # the producer is made before the change below
    async with Proxy(direct) as backend:
        backend.go_down()
        site.settings["result_backend"] = backend.url
        first = await site.start_worker("--concurrency=1", app=module, worker_lease=2)
        result = await site.send("in_pool.fail_once", str(log), "nails")
        await until_ended(app, result)
        first.kill_with_descendants()
    assert (await meta(site, result.id))["status"] == "PENDING"
    site.settings["result_backend"] = direct
    await site.start_worker("--concurrency=1", app=module, worker_lease=2)
    _, error = await outcome(site, result)
    assert (type(error), error.args, lines(log)) == (OutOfStock, ("nails",), ["ran"])
