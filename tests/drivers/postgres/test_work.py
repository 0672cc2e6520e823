"""The server's work for a message does not grow with the table, alive or dead.

Work is counted in buffers, by pg_stat_statements, on the connections that the broker really uses.
"""

import asyncio
import itertools

import asyncpg
import pytest

from aqworker.drivers.broker import ACK, RELEASE, Lane
from aqworker.drivers.journals import EncodedEntry, JournalWriter, PostTerms, Suspension
from aqworker.drivers.postgres import floor
from aqworker.drivers.postgres.broker import broker as broker_module
from aqworker.drivers.scans import END_OF_TIME, ScanRequest
from aqworker.drivers.waitlists import Change, LimitTerms
from tests.drivers.test_waitlists_contract import Process, waiter
from tests.support.drivers import LANE, Ear, bodies, consuming, numbered, publish, take
from tests.support.postgres import PostgresServer
from tests.support.servers import MissingProgram

pytestmark = pytest.mark.on("postgres")

MANY = 30_000
FEW_BUFFERS = 60
"""Enough for a few index lookups. MANY messages take up about 700 buffers, and their index 200."""
INSERT = """
    SELECT aqworker.publish(
        $1, array_fill('jobs'::text, $2), array_fill('inline'::text, $2),
        array_fill($3::float8, $2), array_fill(repeat('x', 100)::bytea, $2)
    )
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"shared_preload_libraries": "pg_stat_statements", "autovacuum": "off"}
    try:
        server = PostgresServer(tmp_path_factory.mktemp("postgres"), **settings)
    except MissingProgram as missing:
        pytest.skip(str(missing))
    with server:
        server.call("CREATE EXTENSION pg_stat_statements")
        yield server


@pytest.fixture
def conf(server, kind):
    return {"namespace": "counted", "broker_url": server.url_of(server.new_database())}


@pytest.fixture
async def db(conf, broker):
    # One connection, since a function's first call on another would read the catalogs too.
    broker._postgres._room = asyncio.Semaphore(1)
    await broker.connect()
    connection = await asyncpg.connect(conf["broker_url"])
    yield connection
    await connection.close()


@pytest.fixture
async def old_snapshot(conf, db):
    connection = await asyncpg.connect(conf["broker_url"])
    await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    yield
    await connection.close()


@pytest.fixture
def rescans_every(monkeypatch):
    """Have every scan that starts below the floor count as costly."""

    def set_pause(seconds):
        monkeypatch.setattr(floor, "_SHARE", 1e-12)
        monkeypatch.setattr(floor, "_LONGEST_PAUSE", seconds)
        monkeypatch.setattr(floor, "_RECENT_PAUSE", seconds)

    return set_pause


@pytest.fixture
def buffers(server):
    async def buffers(work, *functions):
        """Return the buffers that each call of these functions reads, at most, during `work`."""
        server.call("SELECT pg_stat_statements_reset()")
        await work
        query = """
            SELECT max((shared_blks_hit + shared_blks_read) / calls) FROM pg_stat_statements
            WHERE strpos(query, %s) > 0
        """
        counts = {name: server.call(query, f"aqworker.{name}(")[0][0] for name in functions}
        print(counts)  # shown if the test fails
        return max(counts.values())

    return buffers


async def insert(db, count, delay=0):
    await db.execute(INSERT, "counted", [count], delay)


async def handle(consumer, count, at_a_time=1000):
    for _ in range(count // at_a_time):
        await consumer.settle([(each, ACK) for each in await take(consumer, at_a_time)])


async def warm_up(broker, consumer):
    """Have the server cache its plans, as it does after a few calls."""
    await publish(broker, *numbered(10))
    await handle(consumer, 10, 1)


@pytest.mark.parametrize("flow", ["backlog", "steady"])
async def test_dead_rows_cost_a_consumer_nothing(
    broker, db, old_snapshot, rescans_every, buffers, flow
):
    rescans_every(3600)
    async with consuming(broker) as consumer:
        await warm_up(broker, consumer)
        for count in [MANY] if flow == "backlog" else [1000] * (MANY // 1000):
            await insert(db, count)
            await handle(consumer, count)
        await insert(db, 50)
        work = handle(consumer, 50, 1)
        assert await buffers(work, "claim_messages", "ack") < 2 * FEW_BUFFERS

    async with consuming(broker) as newcomer:  # whose first scans start from the bottom
        await insert(db, 1)
        assert await buffers(handle(newcomer, 1, 1), "claim_messages") > 10 * FEW_BUFFERS


async def test_an_idle_consumers_floor_follows_what_others_take(
    broker, db, old_snapshot, rescans_every, buffers
):
    async def look(times):
        for _ in range(times):
            assert (await idle._claim(1, 1))[0] == []

    rescans_every(3600)
    async with consuming(broker) as busy, consuming(broker) as idle:
        await look(3)
        await insert(db, MANY)
        await handle(busy, MANY)
        await look(1)
        assert await buffers(look(5), "claim_messages") < FEW_BUFFERS


async def test_no_message_stays_behind_the_floor(broker, db, rescans_every):
    rescans_every(0.1)
    async with consuming(broker) as other, consuming(broker) as consumer:
        await publish(broker, b"released")
        (held,) = await take(other, 1)
        await publish(broker, b"delayed", delay=86_400)
        async with db.transaction():
            await insert(db, 1)
            await publish(broker, b"well after", delay=0.1)
            await handle(consumer, 1, 1)
            await warm_up(broker, consumer)
        assert bodies(await take(consumer, 1)) == [b"x" * 100]
        await other.settle([(held, RELEASE)])
        assert bodies(await take(consumer, 1)) == [b"released"]
        await publish(broker, b"due later", delay=0.1)
        await publish(broker, b"due now")
        assert set(bodies(await take(consumer, 2))) == {b"due now", b"due later"}


@pytest.mark.parametrize("delayed", [False, True])
async def test_plans_made_for_an_empty_table_suit_a_full_one(broker, db, buffers, delayed):
    async def use_everything():
        await insert(db, 2)
        first, second = await take(consumer, 1) + await take(consumer, 1)
        await consumer.holds([first])
        await consumer.mark_started(first)
        await consumer.settle([(first, ACK), (second, RELEASE)])
        await broker._read(LANE, ScanRequest(False, 0, 0, 1, 1))
        await broker._read(LANE, ScanRequest(True, END_OF_TIME, 0, 1, 1))
        await broker.known_queues([])
        leave = broker.subscribe("news", Ear())
        await broker.catch_up()
        await broker.catch_up()
        leave()
        await broker.catch_up()
        async with consuming(broker) as leaver:
            leaver._unanswered_claim = 0
            await take(leaver, 1)
        assert not [page async for page in broker.purge(Lane("jobs", "pool"))]

    await db.execute("VACUUM ANALYZE aqworker.messages, aqworker.broadcasts")
    async with consuming(broker) as consumer:
        for _ in range(7):
            await use_everything()
        await insert(db, MANY, 86_400 if delayed else 0)
        await broker.broadcast([("other", bytes(1000))] * 3000)
        await use_everything()
        functions = """
            claim_messages held_messages mark_started ack move_messages scan_due scan_delayed
            read_broadcasts known_queues abandon_claim end_leases read_waiting last_message_id
        """.split()  # noqa: SIM905
        assert await buffers(use_everything(), *functions) < FEW_BUFFERS


async def test_no_statement_counts_a_whole_backlog(broker, db, buffers, monkeypatch):
    monkeypatch.setattr(broker_module, "COUNT_PAGE", 1000)
    await broker.depth("jobs", ["inline"])
    await insert(db, MANY)
    counting = asyncio.create_task(broker.depth("jobs", ["inline"]))
    assert await buffers(counting, "count_waiting") < 2 * FEW_BUFFERS
    assert counting.result().ready == MANY


async def test_a_journal_costs_the_same_however_long_it_is_and_however_many_jobs_wait(
    make_backend, db, buffers
):
    journals = make_backend().store.journals
    journals._postgres._room = asyncio.Semaphore(1)

    async def take_turn(key, turn=0, tags=("many",), lines=()):
        await journals.open(key, holder := JournalWriter(key, turn, 0, "run"), 60, create=True)
        await journals.append(key, holder, [EncodedEntry(f"{turn} {each}", b"") for each in lines])
        await journals.emit(key, holder, MANY, [b""] * len(lines))
        await journals.suspend(key, holder, MANY, Suspension("q", b"x" * 500, 60, tags), 60)

    async def live(turns):
        for turn in turns:
            await take_turn("long", turn, ["few"], ["step"])
            await journals.post("long", EncodedEntry(str(turn), b""), PostTerms(60, MANY, MANY), 60)
            await journals.wake(["few"])
            await journals.dismiss((await journals.take_due(60))[0])
            await journals.entries("long", (await journals.head("long")).entries - 1)
            await journals.queues()
            await take_turn(f"brief {turn}", lines=["step"])
            await journals.end(f"brief {turn}", f"brief {turn}", 60, keep_entries=False)
            await journals.dismiss((await journals.take_due(60))[0])

    await db.execute("VACUUM ANALYZE")  # so that plans are made for empty tables
    await live(range(7))
    await asyncio.gather(
        take_turn("long", 7, ["few"], range(10_000)),
        *(take_turn(f"{n:0400}") for n in range(1000)),
    )
    functions = """open_journals append_lines emit_items suspend post_lines read_leased wake_tagged
        take_due read_taken dismiss read_heads read_lines suspended_queues end_journals"""
    assert await buffers(live(range(8, 11)), *functions.split()) < FEW_BUFFERS


async def test_dead_rows_and_other_keys_cost_a_keyed_job_nothing(
    make_backend, db, old_snapshot, rescans_every, buffers
):
    one, numbers = Process(make_backend()), map(str, itertools.count())
    one.backend.broker._postgres._room = asyncio.Semaphore(1)
    terms = {"task": LimitTerms("limit", 1000, 1e-9)}
    rescans_every(3600)
    await one.lists.take_lease(lambda: None)
    await db.execute("VACUUM ANALYZE")

    async def pass_through(count):
        for where in ({"sequence": "s"}, {"fair_key": "f"}, {"priority": 1}, {"delay": 1e-6}):
            await one.put(*(jobs := list(itertools.islice(numbers, count))), **where)
            for _ in range(count if "sequence" in where else 1):
                await one.settle(Change.RELEASE, *await one.jobs(len(jobs), terms))
                assert await one.settle(Change.END, *await one.jobs(len(jobs), terms))

    async def costs():
        for _ in range(3):
            await pass_through(1)
        return [await buffers(pass_through(1), f"{f}_keyed") for f in ("put", "take", "settle")]

    before = await costs()
    for _ in range(4):
        await pass_through(150)
    for key in ("limit_key", "sequence", "fair_key"):
        keys = itertools.islice(numbers, 3000)
        await one.put(*(waiter(each, lane=Lane("other", "inline"), **{key: each}) for each in keys))
    await one.put(*itertools.islice(numbers, 3000), delay=3600)
    await one.put(*itertools.islice(numbers, 3000), priority=-1)
    after = await costs()
    assert all(late < 2 * early for early, late in zip(before, after, strict=True))
