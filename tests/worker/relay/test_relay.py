"""Moving committed jobs from the outbox to a broker on another server."""

import asyncio
import json

import httpx
import psycopg
import pytest

from aqworker import ImproperlyConfigured, ResultUnavailable, Retry, TaskFailed, current_job, group
from aqworker.drivers.store import Space
from tests.support.dashboard import client_of
from tests.support.outbox import undeletable
from tests.support.proxy import Proxy
from tests.support.servers import free_port
from tests.support.waiting import results, until, until_letters, until_stats

pytestmark = [
    pytest.mark.on("redis", also=["sqlite", "amqp+store"]),
    pytest.mark.usefixtures("database"),
]


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr("aqworker.worker.relay.relay._TURN", 0.05)


@pytest.mark.on("redis", "amqp+store", also=["sqlite", "postgres"])
async def test_rows_that_are_relayed_again_and_again_run_once(
    app, conf, ran, db, postgres_server, short_turns
):
    @app.task(retry=Retry(2, backoff=0))
    async def flaky(name: str) -> str:
        ran.append((name, current_job().attempt))
        assert current_job().attempt == 2
        return name

    @app.task(ignore_result=True)
    async def silent(name: object) -> None:
        ran.append((str(name), 0))

    within = flaky.options(transaction=db)
    jobs = [
        await within.enqueue("plain"),
        await within.options(id="a").enqueue("id"),
        await within.options(unique="k", countdown=0.2).enqueue("key"),
        await group(within.call("member")).then(silent).enqueue(),
    ]
    await silent.options(transaction=db).enqueue("silent")
    with undeletable(postgres_server, conf["namespace"]) as tries:
        async with app.worker(), app.worker():
            assert await results(jobs) == ["plain", "id", "key", None]
            since = tries()
            await until(lambda: tries() > since + 10)
    async with app.worker():
        await until_stats(app, ready=0, unacked=0, delayed=0, outbox=0)
    assert len(ran) == len(set(ran)) == 10
    assert {(await job.status()).state for job in jobs} == {"SUCCESS"}


async def test_a_purge_counts_and_ends_a_job_once_however_often_it_was_relayed(
    app, conf, note, db, postgres_server, short_turns
):
    job = await note.options(transaction=db, queue="unserved").enqueue("x")
    with undeletable(postgres_server, conf["namespace"]) as tries:
        async with app.worker():
            await until(lambda: tries() > 1)
    assert await app.queues.purge("unserved") == 1
    assert (await job.status()).state == "REVOKED"


async def test_a_backlog_of_large_and_small_tasks_is_relayed_in_order(app, ran, db):
    @app.task
    async def sized(number: int, padding: str) -> None:
        ran.append(number)

    calls = [sized.call(n, "x" * (3 * 2**20 if n % 300 == 0 else 0)) for n in range(1100)]
    await app.enqueue_many(calls, transaction=db)
    async with app.worker(worker_coroutines=1, worker_prefetch_multiplier=100):
        await until(lambda: len(ran) == 1100)
    assert ran == list(range(1100))


async def test_a_row_that_commits_late_is_relayed(app, note, db, connect):
    async with app.worker():
        async with db.transaction():
            late = await note.options(transaction=db).enqueue("late")
            early = await note.options(transaction=await connect()).enqueue("early")
            assert await early.result(20) == "early"
        assert await late.result(20) == "late"


@pytest.mark.on("redis")
async def test_tasks_are_taken_while_the_broker_is_down(proxy, app, note, db):
    async with app.worker():
        proxy.go_down()
        async with db.transaction():
            jobs = [
                await note.options(transaction=db).enqueue("plain"),
                await note.options(transaction=db, id="a", unique="k").enqueue("named"),
            ]
        proxy.come_up()
        assert await results(jobs) == ["plain", "named"]


@pytest.mark.on("redis")
async def test_plain_tasks_run_while_the_outbox_is_down(make_app, database, db, caplog):
    async with Proxy(database) as proxy:
        app = make_app(outbox_url=proxy.url)
        task = app.task(_shout)
        async with app.worker():
            await task.options(transaction=db).enqueue("the database is known")
            proxy.go_down()
            staged = await task.options(transaction=db).enqueue("staged")
            assert await (await task.options(unique="k").enqueue("plain")).result(20) == "PLAIN"
            assert (await app.queues.stats())["default"].outbox is None
            await until(lambda: "Trying again until it works" in caplog.text)
            proxy.come_up()
            assert await staged.result(20) == "STAGED"


async def _shout(text: str) -> str:
    return text.upper()


@pytest.mark.on("amqp")
async def test_without_a_store_results_come_back_as_replies(proxy, app, note, ran, db):
    async with app.worker():
        assert await (await note.options(transaction=db, id="a").enqueue("a")).result(20) == "a"
    await app.close()
    proxy.go_down()
    unheard = await note.options(transaction=db).enqueue("b")
    with pytest.raises(ResultUnavailable, match="The task still runs"):
        await unheard.result(20)
    proxy.come_up()
    async with app.worker():
        await until(lambda: ran == ["a", "b"])


@pytest.mark.on("redis")
async def test_a_task_that_the_broker_refuses_fails_and_holds_up_no_other(make_app, own_redis, db):
    app = make_app(broker_url=own_redis("--proto-max-bulk-len", "1mb").url)
    within = app.task(_shout).options(transaction=db)
    async with db.transaction():
        large, small = await within.enqueue("x" * 2**21), await within.enqueue("small")
    async with app.worker():
        assert await small.result(20) == "SMALL"
        with pytest.raises(TaskFailed, match="PayloadTooLarge"):
            await large.result(20)
        assert [letter.id for letter in await until_letters(app)] == [large.id]
        await until_stats(app, outbox=0)


@pytest.mark.on("redis")
async def test_queues_and_metrics_show_the_depth_and_the_age(
    app, conf, note, db, cli, postgres_server
):
    await app.enqueue_many([note.options(queue="mail").call("x")] * 3, transaction=db)
    await db.execute(
        "UPDATE aqworker.outbox SET written = written - '1h'::interval WHERE ns = $1",
        conf["namespace"],
    )
    table, as_json = await asyncio.gather(cli("queues"), cli("queues", "--json"))
    assert table.stdout.splitlines()[0].split()[-3:] == ["outbox", "outbox", "age"]
    assert table.stdout.splitlines()[-1].split()[:8] == ["mail", *"000000", "3"]
    assert 3600 <= json.loads(as_json.stdout)["mail"]["outbox_age"] < 3700

    port = free_port()
    with undeletable(postgres_server, conf["namespace"]):
        async with (
            app.worker(worker_http_port=port),
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as worker,
            client_of(app) as web,
        ):
            for client in (worker, web):

                async def scraped(client=client):
                    text = (await client.get("/metrics")).text
                    return 'aqworker_outbox_depth{queue="mail"} 3.0' in text and text

                text = await until(scraped)
                assert 'aqworker_outbox_age_seconds{queue="mail"} 36' in text
                assert 'aqworker_outbox_depth{queue="default"} 0.0' in text


@pytest.mark.on("redis")
async def test_a_fan_in_that_the_store_refuses_fails_and_stops_no_worker(make_app, own_redis, db):
    app = make_app(broker_url=own_redis("--proto-max-bulk-len", "1mb").url)

    @app.task
    async def join(parts: list[str], glue: str) -> str:
        return glue.join(parts)

    members = group(app.task(_shout).call("a")).options(transaction=db)
    large, small = [await members.then(join, glue).enqueue() for glue in ("x" * 2**21, "")]
    async with app.worker():
        assert await small.result(20) == "A"
        with pytest.raises(TaskFailed, match="WorkflowError"):
            await large.result(20)


async def test_a_row_that_is_relayed_again_does_not_take_its_id_back(
    app, conf, note, db, postgres_server
):
    first = await note.options(transaction=db, id="a").enqueue("first")
    with undeletable(postgres_server, conf["namespace"]):
        async with app.worker():
            await first.result(20)
            await db.execute("UPDATE aqworker.outbox SET available = 'infinity', job = ''")
            second = await note.options(id="a").enqueue("second")
            await second.result(20)
    await db.execute("UPDATE aqworker.outbox SET available = now()")
    async with app.worker():
        await until_stats(app, ready=0, unacked=0, outbox=0)
    assert await app.job("a").result(0) == "second"


async def test_only_a_job_that_may_have_two_copies_is_remembered_for_long(app, note, db):
    once, twice = [await note.options(transaction=db).enqueue("x") for _ in range(2)]
    await db.execute("UPDATE aqworker.outbox SET takes = 1 WHERE job = $1", twice.id.encode())
    async with app.worker():
        await results([once, twice])
    store = app.backend().store
    lifetimes = [await store.time_left(f"{Space.COPY}:{job.id}") for job in (once, twice)]
    assert 0 < lifetimes[0] < 3600 < lifetimes[1]


@pytest.mark.on("redis")
async def test_a_slow_broker_gets_each_row_once(proxy, app, note, db, monkeypatch):
    monkeypatch.setattr("aqworker.worker.relay.relay._TURN", 1.0)
    query = "SELECT takes FROM aqworker.outbox WHERE available > written + '2.2 s'"
    async with app.worker(), app.worker():
        with proxy.stalled():
            job = await note.options(transaction=db).enqueue("x")
            assert await until(lambda: db.fetchval(query)) == 1
        assert await job.result(20) == "x"


@pytest.mark.on("redis")
async def test_a_silent_outbox_delays_one_enqueue_with_a_key_and_not_the_next(
    make_app, database, monkeypatch
):
    monkeypatch.setattr("aqworker.runtime.best_effort._PATIENCE", 0.05)
    async with Proxy(database) as proxy:
        app = make_app(outbox_url=proxy.url, broker_connection_timeout=100)
        async with app:
            with proxy.stalled():
                first = await app.send("note", id="a", unique="k")
                monkeypatch.setattr("aqworker.runtime.best_effort._PATIENCE", 100)
                async with asyncio.timeout(20):
                    assert (await app.send("note", unique="k")).id == first.id


@pytest.mark.on("redis")
async def test_a_newer_schema_stops_senders_and_the_relay_but_no_other_task(
    make_app, own_postgres, caplog
):
    server = own_postgres()
    app = make_app(outbox_url=server.url)
    task = app.task(_shout)
    async with await psycopg.AsyncConnection.connect(server.url) as db, app, app.worker():
        server.call("INSERT INTO aqworker.migrations (version) VALUES (2)")
        with pytest.raises(ImproperlyConfigured, match=r"has version 2, .* only version 1"):
            await task.options(transaction=db).enqueue("staged")
        assert await (await db.execute("SELECT count(*) FROM aqworker.outbox")).fetchone() == (0,)
        server.call(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE application_name = 'aqworker'"
        )
        await until(lambda: "tasks stay in the outbox" in caplog.text)
        assert await (await task.enqueue("plain")).result(20) == "PLAIN"
