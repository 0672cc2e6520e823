"""What the PostgreSQL store does beyond the contract, mostly with several connections at once."""

import asyncio
import json
import random
from collections import Counter

import asyncpg
import pytest

from aqworker.drivers.journals import EncodedEntry, JournalWriter, PostTerms, Suspension
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.store import Entry, JoinTerms
from aqworker.errors import PermanentRefusal
from tests.support.drivers import Ear
from tests.support.waiting import until

pytestmark = pytest.mark.on("postgres")


def entry(id, body=b"", *, token="", step=1, final=False, ttl=60):
    return Entry(id, token, step, final, ttl, body)


def shuffled(items, seed):
    return random.Random(seed).sample(items, len(items))


@pytest.fixture
async def store(make_backend):
    return make_backend().store


@pytest.fixture
async def stores(make_backend):
    """Four processes' stores, each connected."""
    stores = [make_backend().store for _ in range(4)]
    await asyncio.gather(*(store.connect() for store in stores))
    return stores


@pytest.fixture
def statements(monkeypatch):
    """Counts the statements that call each of our SQL functions."""
    counts, fetch = Counter(), PostgresConnection.fetch

    def counting(self, statement, *values, **options):
        counts[statement.partition("(")[0].rpartition(".")[2].split()[-1]] += 1
        return fetch(self, statement, *values, **options)

    monkeypatch.setattr(PostgresConnection, "fetch", counting)
    return counts


async def test_a_batch_with_an_id_twice_is_written_in_order(store):
    await store.write([entry("taken", b"holder", token="b2")])
    await store.write(
        [
            entry("taken", b"stranger", token="a1", final=True),
            entry("new", b"first", token="a1"),
            entry("taken", b"news", token="b2", step=2),
            entry("new", b"stranger", token="b2", final=True),
        ]
    )
    assert [await store.read(id) for id in ("taken", "new")] == [b"news", b"first"]


@pytest.mark.usefixtures("no_deadlocks")
async def test_batches_in_opposite_orders_do_not_deadlock_and_each_id_has_one_winner(stores):
    ids = [str(number) for number in range(300)]

    async def work(number, store):
        mine, token = shuffled(ids, number), f"{number + 1}"
        steps = await asyncio.gather(*(store.claim(entry(id, token=token)) for id in mine))
        await everyone.wait()
        ended = [entry(id, token.encode(), token=token, final=True) for id in mine]
        await asyncio.gather(
            store.write(ended + ended[:number]),
            store.expire([(token, id) for id in mine], 50),
            store.overwrite([(token, id, token.encode()) for id in mine]),
            store.revoke(dict.fromkeys(mine, 60)),
            store.let_lapse(mine, 50),
            *(store.list_claim("q", entry(id)) for id in mine),
            *(store.unlist_claim("q", entry(id)) for id in mine),
        )
        return [(id, token.encode()) for id, step in zip(mine, steps, strict=True) if step is None]

    everyone = asyncio.Barrier(len(stores))
    wins = await asyncio.gather(*(work(*each) for each in enumerate(stores)))
    bodies = await asyncio.gather(*map(stores[0].read, ids))
    assert sorted(win for each in wins for win in each) == sorted(zip(ids, bodies, strict=True))


@pytest.mark.usefixtures("no_deadlocks")
async def test_journals_that_are_changed_in_opposite_orders_do_not_deadlock(stores):
    async def live(journals, key, holder):
        await journals.open(key, holder, 60, create=True)
        await journals.suspend(key, holder, 9, Suspension("q", b"", 60, ["all", key]), 60)
        await journals.post(key, EncodedEntry(holder.run, b""), PostTerms(60, 9, 9), 0)

    async def work(number, journals):
        mine, holder = (
            shuffled([str(n) for n in range(100)], number),
            JournalWriter("job", number, 0, "r"),
        )
        await asyncio.gather(*(live(journals, key, holder) for key in mine))
        await journals.wake(mine)
        await journals.dismiss((await journals.take_due(0))[0])
        await asyncio.gather(*(journals.end(key, "job", 60, keep_entries=False) for key in mine))

    await asyncio.gather(*(work(number, store.journals) for number, store in enumerate(stores)))


async def test_concurrent_callers_share_statements(store, statements):
    ids = [str(number) for number in range(2000)]
    terms = JoinTerms(len(ids), 10**6, 60, 60)
    await asyncio.gather(*(store.claim(entry(id, id.encode())) for id in ids))
    assert await asyncio.gather(*map(store.read, ids)) == [id.encode() for id in ids]
    await asyncio.gather(*(store.join("group", id, b"", terms) for id in ids))
    assert [statements[name] for name in ("claim_entries", "read_entries", "join_results")] == [
        2
    ] * 3


async def test_large_entries_are_read_a_few_at_a_time(store, statements):
    bodies = [bytes([number]) * 2**20 for number in range(9)]
    await store.write([entry(str(body[0]), body) for body in bodies])
    assert await asyncio.gather(*(store.read(str(number)) for number in range(9))) == bodies
    assert statements["read_entries"] == 3


async def test_a_value_that_the_server_refuses_fails_only_its_own_caller(store):
    claims = (store.claim(entry("job", step=step)) for step in (1, 2**70, 2))
    first, refused, last = await asyncio.gather(*claims, return_exceptions=True)
    assert isinstance(refused, PermanentRefusal)
    assert (first, last) == (None, 1)


async def test_keys_and_lifetimes_of_any_length_are_kept(store):
    key = random.Random(0).randbytes(10_000).hex() + "\0"
    await store.revoke({key: 1e300})
    await store.write([entry("job", b"kept", ttl=1e300)])
    assert (await store.revoked_among([key]), await store.read("job")) == ({key}, b"kept")


async def test_an_applications_insert_waits_for_nothing_and_counts_from_its_commit(store, conf):
    await store.connect()
    insert = (
        "SELECT aqworker.insert_entries($1, $2, '{\"\"}', '{1}', '{f}', '{60}', '{body}', '{}')"
    )
    connections = [await asyncpg.connect(conf["broker_url"], statement_cache_size=0) for _ in "ab"]
    for number, connection in enumerate(connections):
        await connection.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
        await connection.execute(insert, conf["namespace"], [b"%d" % number])
    assert await store.read("0") is None
    for connection in connections:
        await connection.execute("COMMIT")
        await connection.close()
    assert [await store.read(id) for id in "01"] == [b"body", b"body"]


async def test_a_bell_tells_followers_of_results_and_an_enqueue_rings_none(
    make_backend, postgres_server, statements, monkeypatch
):
    monkeypatch.setattr(PostgresConnection, "poll_interval", 3600)
    follower, writer = (make_backend(broker_url=postgres_server.url).store for _ in range(2))
    ears = {str(number): Ear() for number in range(2500)}
    await writer.write([entry(id) for id in ears])
    for id, ear in ears.items():
        follower.follow(id, ear)
    await until(lambda: all(ear.listening for ear in ears.values()))
    assert not statements["pg_notify"]

    for ended in (["0"], ["1"], list(ears)[2:-1]):  # the first may come before the LISTEN
        await writer.write([entry(id, final=True) for id in ended])
        await until(lambda: ears[ended[-1]].heard)  # noqa: B023
    await until(lambda: sum(len(ear.heard) for ear in ears.values()) == len(ears) - 1)
    assert statements["pg_notify"] <= 3


@pytest.mark.usefixtures("no_deadlocks")
async def test_racing_members_close_each_join_once(stores):
    members = [(f"group {group}", str(member)) for group in range(20) for member in range(5)]
    terms = JoinTerms(5, 100, 60, 60)

    async def join_all(seed, store):
        closers, mine = set(), shuffled(members, seed)
        for start in range(0, len(mine), 10):
            part = mine[start : start + 10]
            counts = await asyncio.gather(*(store.join(*each, b"x", terms) for each in part))
            closers |= {each for each, count in zip(part, counts, strict=True) if count.closed}
        return closers

    closers = set().union(*await asyncio.gather(*(join_all(*each) for each in enumerate(stores))))
    assert sorted(group for group, _ in closers) == sorted({group for group, _ in members})
    assert (await stores[0].join(*closers.pop(), b"x", terms))[:3] == (True, 5, 5)


async def test_a_join_that_has_expired_starts_anew(store):
    terms = JoinTerms(1, 100, 60, 0.01)
    assert (await store.join("group", "first", b"", terms)).closed

    async def closes():
        await asyncio.sleep(0.02)  # or each try would keep the join alive
        return (await store.join("group", "second", b"", terms)).closed

    await until(closes)
    assert list(await store.joined("group")) == ["second"]


async def test_an_old_snapshot_adds_no_work_to_a_join_after_a_burst_on_an_empty_table(
    make_backend, postgres_server
):
    url = postgres_server.url_of(postgres_server.new_database())
    store = make_backend(broker_url=url, namespace="n").store
    terms = JoinTerms(10**6, 0, 60, 60)
    await store.connect()
    probe, report = await asyncpg.connect(url), await asyncpg.connect(url)
    await probe.execute("VACUUM ANALYZE aqworker.join_members")
    await report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")

    async def pages(number):
        """How many pages one member's join reads."""
        values = f"'{{probe {number}}}', '{{x}}', '{{0}}', '{{0}}', '{{60}}', '{{60}}'"
        query = f"SELECT * FROM aqworker.join_results('n', '{{key}}', {values})"
        return await pages_read(probe, query)

    for number in range(7):  # the plans are now cached
        await pages(number)
    before = await pages(7)
    await asyncio.gather(*(store.join("key", str(number), b"", terms) for number in range(1500)))
    await pages(8)
    after = await pages(9)
    await asyncio.gather(probe.close(), report.close())
    assert after <= 2 * before + 10


async def pages_read(connection, statement):
    explained = await connection.fetchval(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}")
    plan = json.loads(explained)[0]["Plan"]
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
