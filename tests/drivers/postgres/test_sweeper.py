"""Expired rows leave PostgreSQL, and no others do."""

import asyncio

import asyncpg
import pytest

from aqworker import App, Limit, Settings, group
from aqworker.drivers.journals import EncodedEntry, JournalWriter
from aqworker.drivers.postgres import sweeper as sweeping
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.store import Entry, JoinTerms
from aqworker.drivers.waitlists import Change
from tests.drivers.test_waitlists_contract import ONE_AT_A_TIME, Process, waiter
from tests.support.waiting import results, until

pytestmark = pytest.mark.on("postgres")


@pytest.fixture
def url(postgres_server):
    """A sweep covers every namespace, so each test has a database."""
    return postgres_server.url_of(postgres_server.new_database())


@pytest.fixture
async def store(make_backend, url):
    store = make_backend(broker_url=url).store
    await store.connect()
    return store


@pytest.fixture
async def db(url):
    connection = await asyncpg.connect(url)
    yield connection
    await connection.close()


@pytest.fixture
async def sweep(url):
    connection = PostgresConnection(Settings(broker_url=url).broker, "another", 20)
    sweeper = sweeping.Sweeper(connection)

    async def sweep():
        while await sweeper.sweep():
            pass

    yield sweep
    await connection.close()


async def counts(db, *tables):
    return [await db.fetchval(f"SELECT count(*) FROM aqworker.{table}") for table in tables]


async def test_every_table_with_an_expiry_is_swept_of_only_its_expired_rows(store, db, sweep):
    expiring = await db.fetch(
        "SELECT table_name FROM information_schema.columns "
        "WHERE table_schema = 'aqworker' AND column_name = 'expires'"
    )
    assert {name for (name,) in expiring} == {*sweeping.TABLES, "journals"}

    brief = [Entry(str(number), "", 1, True, 0, b"") for number in range(3000)]
    kept, shortened = (Entry(id, "", 1, True, 60, b"kept") for id in ("kept", "shortened"))
    await store.write([*brief, kept, shortened])
    await store.expire([("", "shortened")], 0)
    await store.revoke({"brief": 0, "kept": 60})
    for each in (brief[0], kept):
        await store.list_claim("q", each)
        await store.join(each.id, "first", b"", JoinTerms(2, 0, 60, each.ttl))
        await store.join(each.id, "last", b"", JoinTerms(2, 0, 60, each.ttl))
    await sweep()
    tables = ("entries", "revocations", "listed_claims", "join_members")
    assert await counts(db, *tables) == [1, 1, 1, 2]
    assert await store.read("kept") == b"kept"


async def test_a_result_leaves_the_indexes_alone_and_is_swept_only_once_it_expires(
    store, db, sweep
):
    place = "SELECT sweep_at, (ctid::text::point)[0] FROM aqworker.entries"
    await store.write([Entry("job", "", 1, False, 30 * 86_400, b"pending")])
    before = await db.fetch(place)
    await store.write([Entry("job", "", 2, True, Settings().result_expires, b"done")])
    assert await db.fetch(place) == before

    await db.execute("UPDATE aqworker.entries SET sweep_at = now()")
    await sweep()
    assert await db.fetchval("SELECT sweep_at = expires FROM aqworker.entries")


async def test_a_line_a_gate_and_a_sequence_go_only_once_they_are_idle(
    make_backend, url, db, sweep
):
    one = Process(make_backend(broker_url=url))
    await one.lists.take_lease(lambda: None)
    await one.put(*(waiter(key, sequence=key, limit_key=key) for key in ("held", "ended")))
    await one.put(waiter("ready", limit_key="held"))
    await one.lists.hold_back("limit", "shut", 7200)
    await one.take(9, ONE_AT_A_TIME)
    await one.settle(Change.END, "ended")
    tables = ("keyed_jobs", "keyed_lines", "keyed_gates")
    assert await counts(db, *tables) == [3, 2, 3]
    for table in tables:
        await db.execute(f"UPDATE aqworker.{table} SET expires = expires - interval '1 hour'")
    await sweep()
    assert await counts(db, *tables) == [2, 1, 2]


async def test_lines_and_items_go_with_their_journal_however_many_they_are(store, db, sweep):
    journals = store.journals
    for key, ttl in {"long": 0, "reused": 0, "forgotten": 60, "kept": 60}.items():
        holder = JournalWriter(key, 0, 0, "run")
        await journals.open(key, holder, 60, create=True)
        await journals.append(key, holder, [EncodedEntry("id", b"")])
        await journals.emit(key, holder, 0, [b""] * (10_001 if key == "long" else 1))
        await journals.end(key, key, ttl, keep_entries=key != "forgotten")
    await journals.open("reused", holder, 60, create=True)
    await journals.forget_items("forgotten", "forgotten")
    await db.execute("UPDATE aqworker.journals SET sweep_at = now()")
    await sweep()
    assert await counts(db, "journals", "journal_lines", "journal_items") == [3, 1, 1]
    assert await journals.items("kept", 0) == [b""]


async def test_a_joins_members_are_kept_for_as_long_as_the_join(store, db, sweep):
    for key in ("prolonged", "lapsed"):
        for member in "ab":
            await store.join(key, member, b"", JoinTerms(3, 0, 60, 60))
    await store.prolong(7200, [], ["prolonged"])
    await db.execute("UPDATE aqworker.join_members SET expires = expires - interval '1 hour'")
    await sweep()
    assert await store.joined("prolonged") == {"a": b"", "b": b""}
    assert await counts(db, "join_members") == [2]


async def test_a_sweep_waits_for_no_lock_and_leaves_a_table_to_another_sweeper(store, db, sweep):
    await store.write([Entry(id, "", 1, True, 0, b"") for id in ("locked", "free")])
    await store.revoke({"brief": 0})
    async with db.transaction():
        await db.execute("SELECT FROM aqworker.entries WHERE key = 'locked' FOR UPDATE")
        await db.execute("SELECT aqworker.sweep('revocations', 'infinity')")
        await sweep()
        assert await counts(db, "entries", "revocations") == [1, 1]
    await sweep()
    assert await counts(db, "entries", "revocations") == [0, 0]


async def test_a_table_that_cannot_be_swept_is_reported_once_and_holds_up_no_other(
    store, db, sweep, caplog
):
    await store.revoke({"brief": 0})
    await db.execute("DROP TABLE aqworker.dead")
    await sweep()
    await sweep()
    assert caplog.text.count("expired rows could not be deleted") == 1
    assert await counts(db, "revocations") == [0]


@pytest.mark.parametrize("server", ["redis_server", "rabbit_server"])
async def test_beside_another_broker_it_keeps_results_limits_and_joins_and_is_swept(
    server, request, conf, store, url, db
):
    await store.write([Entry("of another namespace", "", 1, True, 0, b"")])
    broker = request.getfixturevalue(server).url
    app = App("test", broker=broker, store_url=url, namespace=f"{conf['namespace']}b")
    running = []

    @app.task(limit=Limit(concurrency=1))
    async def double(x: int) -> int:
        running.append(x)
        await asyncio.sleep(0.005)
        assert running == [x]
        return 2 * running.pop()

    @app.task
    async def total(parts: list[int]) -> int:
        return sum(parts)

    async with app:
        job = await group(double.call(x) for x in range(10)).then(total).enqueue()
        keyed = [await double.options(unique="key").enqueue(x) for x in (1, 2)]
        async with app.worker(), app.worker():
            assert await results([job, *keyed]) == [90, 2, 2]
            stale = "SELECT NOT EXISTS (SELECT FROM aqworker.entries WHERE ns = $1)"
            await until(lambda: db.fetchval(stale, conf["namespace"]))
