"""`options(transaction=...)`, as the sender sees it. tests/client/transactions has each library."""

import asyncio
import secrets

import asyncpg
import psycopg
import pytest

from aqworker import (
    App,
    EnqueueFailed,
    ImproperlyConfigured,
    InvalidArgument,
    JobExists,
    ResultUnavailable,
    TaskRevoked,
    group,
)
from tests.support.outbox import rolled_back
from tests.support.postgres import PgBouncer
from tests.support.waiting import results, until, until_stats

pytestmark = [
    pytest.mark.on("postgres", also=["redis", "sqlite", "amqp+store"]),
    pytest.mark.usefixtures("database"),
]


@pytest.fixture
def total(app):
    @app.task
    async def total(numbers: list[int]) -> int:
        return sum(numbers)

    return total


async def test_a_job_exists_from_the_commit_on(app, note, ran, db):
    async with rolled_back(db):
        dropped = await note.options(transaction=db).enqueue("dropped")
    async with db.transaction():
        job = await note.options(transaction=db).enqueue("kept")
        assert (await job.status()).state == "UNKNOWN"
        with pytest.raises(ResultUnavailable, match="its transaction has not committed"):
            await job.result()
    assert (await app.job(job.id).status()).state == "PENDING"
    async with app.worker():
        assert await job.result(20) == "kept"
    assert (ran, (await dropped.status()).state) == (["kept"], "UNKNOWN")


async def test_no_committed_job_reads_as_unknown_on_its_way(app, double, db):
    async def states(job):
        seen = set()
        while "SUCCESS" not in seen:
            seen.add((await app.job(job.id).status()).state)
        return seen

    async with app.worker():
        for number in range(3):
            calls = [
                double.options(id=f"{number}-{n}" if n % 2 else None).call(n) for n in range(8)
            ]
            jobs = await app.enqueue_many(calls, transaction=db)
            assert "UNKNOWN" not in set().union(*await asyncio.gather(*map(states, jobs)))


async def test_workflows_commit_and_roll_back_whole(app, double, total, note, ran, db):
    def workflows():
        fan_in = group(double.call(n) for n in range(3)).then(total)
        yield fan_in.options(transaction=db).then(double)
        yield double.options(transaction=db).call(1).then(double)
        yield double.call(2).then(double.options(transaction=db))
        yield group(double.call(3), double.call(4).then(double)).options(transaction=db)
        yield group([]).then(total).options(transaction=db)
        yield double.call(0).then(group(double.call(1), double.options(transaction=db).call(2)))

    async with rolled_back(db):
        for workflow in workflows():
            await workflow.enqueue()
    await until_stats(app, ready=0, outbox=0)
    async with db.transaction():
        jobs = [await workflow.enqueue() for workflow in workflows()]
    assert [(await job.status()).state for job in jobs[:3]] == ["PENDING"] * 3
    async with app.worker():
        assert await results(jobs) == [12, 4, 8, [6, 16], 0, [2, 4]]


async def test_a_countdown_and_any_name_survive_the_transaction(app, note, ran, db):
    queue = "a'\0\\%:ü☃"
    later = note.options(transaction=db, queue=queue, countdown="1h", id=queue)
    await later.enqueue("later")
    now = await note.options(transaction=db, queue=queue).enqueue("\0☃")
    async with app.worker(queues=[queue]):
        assert await now.result(20) == "\0☃"
        await until_stats(app, queue, delayed=1, outbox=0)
    assert ran == ["\0☃"]


async def test_a_deferred_block_does_not_hold_what_a_transaction_has(app, note, db):
    with pytest.raises(OSError, match="after the commit"):  # noqa: PT012
        async with app.deferred():
            job = await note.options(transaction=db).enqueue("committed")
            raise OSError("after the commit")
    assert (await job.status()).state == "PENDING"


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read", "serializable"])
async def test_a_taken_id_or_key_leaves_the_transaction_usable(
    app, note, ran, db, connect, isolation
):
    other = await connect()
    within = note.options(transaction=db)
    async with db.transaction(isolation=isolation):
        await db.fetchval("SELECT 1")  # the holders come after its snapshot
        holders = {
            "plain": await note.options(id="plain", unique="plain").enqueue("plain"),
            "other": await note.options(id="other", unique="other", transaction=other).enqueue(
                "other"
            ),
            "own": await within.options(id="own", unique="own").enqueue("own"),
        }
        for name in holders:
            with pytest.raises(JobExists, match=name):
                await within.options(id=name).enqueue("again")
            assert (await within.options(unique=name).enqueue("again")).id == name
        last = await within.enqueue("last")
    with pytest.raises(JobExists):
        await note.options(id="own").enqueue("again")
    assert (await note.options(unique="own").enqueue("again")).id == "own"
    async with app.worker():
        await results([*holders.values(), last])
        await until_stats(app, ready=0, outbox=0)
    assert sorted(ran) == ["last", "other", "own", "plain"]


async def test_a_rollback_frees_an_id_and_a_key(app, note, db):
    sender = note.options(id="a", unique="k", unique_for="1h", transaction=db)
    async with db.transaction():
        async with rolled_back(db):
            await sender.enqueue("rolled back")
        job = await sender.enqueue("kept")
    async with app.worker():
        assert await job.result(20) == "kept"


async def test_a_batch_keeps_its_other_jobs_when_an_id_is_taken(app, note, db):
    await note.options(id="taken").enqueue("first")
    calls = [note.options(id=id).call(id) for id in ("a", "taken", "b", "a")]
    with pytest.raises(JobExists, match="Of 4 tasks, 2 were enqueued") as caught:
        await app.enqueue_many(calls, transaction=db)
    assert caught.value.accepted == ["a", "b"]
    twins = await app.enqueue_many([note.options(unique=1).call("x")] * 2, transaction=db)
    assert twins[0].id == twins[1].id


async def test_racing_transactions_give_one_job(app, note, connect):
    async def send(connection, commits, **options):
        async with connection.transaction() if commits else rolled_back(connection):
            return (await note.options(transaction=connection, **options).enqueue("x")).id

    connections = [await connect() for _ in range(6)]
    keyed = await asyncio.gather(*(send(c, n > 1, unique="k") for n, c in enumerate(connections)))
    assert len(set(keyed[2:])) == 1
    named = [send(each, True, id="a") for each in connections]
    outcomes = await asyncio.gather(*named, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == [*["JobExists"] * 5, "str"]
    await until_stats(app, outbox=2)


async def test_the_relay_decides_between_transactions_that_stay_open(
    app, note, ran, db, connect, monkeypatch
):
    monkeypatch.setattr("aqworker.client.staging._RIVAL_PATIENCE", 0)
    other = await connect()

    async def send(name, **options):
        senders = [note.options(transaction=each, **options) for each in (db, other)]
        return [await sender.enqueue(f"{name}{n}") for n, sender in enumerate(senders)]

    async with db.transaction(), other.transaction():
        keyed = await send("key", unique="k", unique_for="1h")
        both = await send("both", id="b", unique="b", unique_for="1h")
        named = await send("id", id="a")
    assert [(await job.status()).state for job in keyed + both + named] == ["PENDING"] * 6
    async with app.worker():
        for pair in (keyed, both):
            assert len(set(await results(pair))) == len({job.id for job in pair}) == 1
        await until(lambda: {"id0", "id1"} <= set(ran))  # one after the other
        await until_stats(app, ready=0, outbox=0)
    assert len(ran) == 4


async def test_serializable_transactions_do_not_conflict_over_their_tasks(app, note, db, connect):
    other = await connect()
    async with (
        db.transaction(isolation="serializable"),
        other.transaction(isolation="serializable"),
    ):
        for number in range(4):
            within = note.options(transaction=(db, other)[number % 2])
            await within.options(id=number, unique=number).enqueue("x")
    await until_stats(app, outbox=4)


async def test_many_ids_take_few_of_the_servers_locks(app, note, db):
    async with db.transaction(isolation="serializable"):
        for start in (0, 100):
            calls = [note.options(id=start + n).call("x") for n in range(100)]
            await app.enqueue_many(calls, transaction=db)
        query = (
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
        )
        assert await db.fetchval(query) == 32
        with pytest.raises(JobExists):
            await note.options(id=199, transaction=db).enqueue("x")


@pytest.mark.parametrize("ending", ["revoke", "purge"])
async def test_a_job_can_be_called_off_before_it_is_relayed(app, note, ran, db, ending):
    earlier = await note.options(id="a").enqueue("earlier")
    await earlier.revoke()
    jobs = [
        await note.options(transaction=db).enqueue("plain"),
        await note.options(transaction=db, id="a", unique="k").enqueue("named"),
        await note.call("first").then(note).options(transaction=db).enqueue(),
    ]
    assert (await app.job("a").status()).state == "PENDING"
    if ending == "purge":
        assert await app.queues.purge() == 4
    for job in jobs:
        if ending == "revoke":
            await job.revoke()
    states = [(await job.status()).state for job in jobs]
    assert states == ["REVOKED", "REVOKED", "FAILURE" if ending == "purge" else "REVOKED"]
    again = await note.options(transaction=db, unique="k").enqueue("again")
    async with app.worker():
        await again.result(20)
        await until_stats(app, ready=0, outbox=0)
    assert ran == ["again"]
    with pytest.raises(TaskRevoked):
        await jobs[0].result()


async def test_a_job_that_was_revoked_in_the_outbox_leaves_its_id_to_the_next(app, note, db):
    await (await note.options(transaction=db, id="a").enqueue("revoked")).revoke()
    await db.execute("UPDATE aqworker.outbox SET available = 'infinity'")
    async with app.worker():
        await (await note.options(id="a").enqueue("next")).result(20)
        await db.execute("UPDATE aqworker.outbox SET available = now()")
        await until_stats(app, ready=0, unacked=0, outbox=0)
    assert await app.job("a").result(0) == "next"


@pytest.mark.on("postgres", "redis")
async def test_a_connection_that_cannot_enqueue_is_told_why_and_stays_usable(
    app, note, connect, postgres_server
):
    name = f"other_{secrets.token_hex(4)}"
    postgres_server.call(f"CREATE DATABASE {name}")
    postgres_server.call(f"CREATE ROLE {name}")
    for connection, begin, problem in (
        (await connect(database=name), "BEGIN", f"another database \\('{name}'\\).*outbox_url"),
        (await connect(), "BEGIN READ ONLY", "read-only transaction"),
        (await connect(), f"BEGIN; SET LOCAL ROLE {name}", f"'{name}', which may not.*grant_to"),
    ):
        await connection.execute(begin)
        with pytest.raises(InvalidArgument, match=problem):
            await note.options(transaction=connection).enqueue("x")
        assert await connection.execute("COMMIT") == "COMMIT"


@pytest.mark.on("postgres")
async def test_a_server_that_turns_read_only_is_an_outage(make_app, own_postgres):
    server = own_postgres()
    app, db = make_app(broker_url=server.url), await asyncpg.connect(server.url)
    try:
        await app.send("note", transaction=db)
        server.call("ALTER SYSTEM SET default_transaction_read_only = on")
        server.call("SELECT pg_reload_conf()")
        await until(lambda: db.fetchval("SELECT current_setting('transaction_read_only') = 'on'"))
        with pytest.raises(EnqueueFailed, match=r"cannot write to .* Nothing was enqueued"):
            await app.send("note", transaction=db)
    finally:
        await db.close()


@pytest.mark.on("postgres")
async def test_a_transaction_that_has_a_poolers_only_session_can_enqueue(
    app, make_app, postgres_server, tmp_path, monkeypatch
):
    monkeypatch.setattr("aqworker.drivers.postgres.outbox.probe._PATIENCE", 0.05)
    monkeypatch.setattr("aqworker.runtime.best_effort._PATIENCE", 0.05)
    await app.backend().connect()
    with PgBouncer(tmp_path, postgres_server, default_pool_size=1) as pooler:
        pooled = make_app(broker_url=pooler.url, broker_connection_timeout=100)
        async with await psycopg.AsyncConnection.connect(pooler.url) as db, asyncio.timeout(20):
            await db.execute("SELECT 1")
            jobs = [await pooled.send("note", transaction=db, unique=key) for key in (None, "k")]
        await pooled.close()
    assert [(await app.job(job.id).status()).state for job in jobs] == ["PENDING"] * 2


@pytest.mark.on("postgres")
async def test_mistaken_uses_say_what_to_do(app, note, db, connect, tmp_path):
    here, there = note.options(transaction=db), note.options(transaction=await connect())
    with pytest.raises(InvalidArgument, match="different transactions"):
        await group(here.call("a"), there.call("b")).enqueue()
    with pytest.raises(InvalidArgument, match="with a transaction and calls without"):
        await app.enqueue_many([here.call("a"), note.call("b")])
    with pytest.raises(ImproperlyConfigured, match="cannot have a transaction"):
        app.schedule("nightly", here.call("a"), every="1h")
    with pytest.raises(ImproperlyConfigured, match=r"outbox_url must be .* PostgreSQL"):
        App(outbox_url="redis://localhost")
    async with App(broker=f"sqlite:///{tmp_path}/queue.db") as plain:
        with pytest.raises(ImproperlyConfigured, match=r"needs an outbox.*outbox_url="):
            await plain.send("note", transaction=db)
    await until_stats(app, ready=0, outbox=0)
