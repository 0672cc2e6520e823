"""What the PostgreSQL store does beyond the contract, mostly with several connections at once."""

import asyncio
import json
import random
from collections import Counter

import asyncpg
import pytest

from aqworker import BrokerUnavailable
from aqworker.drivers.gates import Gate, Ticket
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
    """Four processes' stores, each with its lease."""
    stores = [make_backend().store for _ in range(4)]
    await asyncio.gather(*(store.gates.take_lease(lambda: None) for store in stores))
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


@pytest.fixture
def no_deadlocks(postgres_server):
    """The pool would hide a deadlock, by trying again."""
    log = postgres_server.folder / "server.log"
    before = log.read_text().count("deadlock detected")
    yield
    assert log.read_text().count("deadlock detected") == before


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
    insert = "SELECT aqworker.insert_entries($1, $2, '{\"\"}', '{1}', '{60}', '{body}')"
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
    assert await stores[0].join(*closers.pop(), b"x", terms) == (True, 5, 5)


async def test_a_join_that_has_expired_starts_anew(store):
    terms = JoinTerms(1, 100, 60, 0.01)
    assert (await store.join("group", "first", b"", terms)).closed

    async def closes():
        await asyncio.sleep(0.02)  # or each try would keep the join alive
        return (await store.join("group", "second", b"", terms)).closed

    await until(closes)
    assert list(await store.joined("group")) == ["second"]


@pytest.mark.usefixtures("no_deadlocks")
async def test_racing_workers_never_exceed_a_limit_and_strand_no_waiter(stores):
    limits = [Gate(f"task:{size}", size) for size in (1, 2, 3)]
    running, ran = Counter(), []

    async def run(seed, gate, name, ticket=None):
        gates = stores[seed % len(stores)].gates
        if await gates.acquire(gate, name, ticket):
            running[gate] += 1
            assert running[gate] <= gate.concurrency
            ran.append(name)
            await gates.count("q")  # the others get a round trip in which to barge in
            running[gate] -= 1
            await gates.release(gate.key, name)
        else:
            assert ticket is None, "a permit was reserved for it"
            await gates.park(gate, Ticket("q", name), seed, b"")
        woken = await gates.wake([each.key for each in shuffled(limits, seed)], 60)
        await gates.unpark(woken)
        for key, ticket, _ in woken:
            group.create_task(run(seed + 1, limits[int(key[-1]) - 1], ticket.id, ticket))

    async with asyncio.TaskGroup() as group:
        for number in range(90):
            group.create_task(run(number, limits[number % 3], str(number)))
    assert sorted(map(int, ran)) == list(range(90))


async def test_racing_workers_get_only_the_permits_and_turns_that_there_are(stores):
    for key in map(str, range(20)):
        asks = [store.gates.acquire(Gate(key, 2), "run", None) for store in stores]
        assert sum(await asyncio.gather(*asks)) == 2
        turns = await asyncio.gather(*(s.gates.take_turn(key, 100, False, 0.1) for s in stores))
        assert [turn.taken for turn in turns].count(True) == 1
        assert sorted(turn.delay for turn in turns) == pytest.approx([0, 100, 200, 300], abs=20)


async def test_asking_for_a_permit_again_takes_no_second_one(store):
    gates, gate = store.gates, Gate("key", 2)
    await gates.take_lease(lambda: None)
    asks = [await gates.acquire(gate, holder, None) for holder in "aabcb"]
    assert asks == [True, True, True, False, True]


async def test_permits_end_with_their_lease_and_need_one(make_backend, store, postgres_server):
    many, ticket = [Gate(f"task:{number}", 1) for number in range(100)], Ticket("q", "id")
    doomed = make_backend().store.gates
    with pytest.raises(BrokerUnavailable, match="no lease"):
        await doomed.acquire(many[0], "run", None)
    await asyncio.gather(doomed.take_lease(lambda: None), store.gates.take_lease(lambda: None))
    assert all(await asyncio.gather(*(doomed.acquire(gate, "run", None) for gate in many)))
    await store.gates.park(many[0], ticket, 0, b"")
    assert await store.gates.wake(None, 60) == []

    postgres_server.call(
        "SELECT aqworker.end_process(ns, process) FROM aqworker.leases WHERE owner = %s",
        doomed._owner,
    )
    assert [each.ticket for each in await until(lambda: store.gates.wake(None, 60))] == [ticket]
    assert all(await asyncio.gather(*(store.gates.acquire(g, "next", None) for g in many[1:])))


async def test_an_old_snapshot_adds_no_work_after_a_burst_on_empty_tables(
    make_backend, postgres_server
):
    url = postgres_server.url_of(postgres_server.new_database())
    store = make_backend(broker_url=url, namespace="n").store
    gates, gate, terms = store.gates, Gate("key", 50), JoinTerms(10**6, 0, 60, 60)
    await gates.take_lease(lambda: None)
    probe, report = await asyncpg.connect(url), await asyncpg.connect(url)
    await probe.execute("VACUUM ANALYZE aqworker.gates, aqworker.permits, aqworker.waiters")
    await report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")

    async def pages(number):
        """How many pages each step of one task's way through a gate, a pace and a join reads."""
        owner, name = f"'{{{gates._owner}}}'", f"'{{probe {number}}}'"
        calls = [
            f"park('n', '{{key}}', '{{50}}', '{{q}}', {name}, '{{0}}', '{{x}}')",
            "wake('n', '{key}', 60)",
            f"acquire_permits('n', '{{key}}', '{{50}}', {owner}, {name}, '{{q}}', {name})",
            f"free_permits('n', '{{key}}', {owner}, {name}, '{{NULL}}')",
            "take_turns('n', '{key}', '{0.001}', '{t}', '{100}')",
            f"join_results('n', '{{key}}', {name}, '{{x}}', '{{0}}', '{{0}}', '{{60}}', '{{60}}')",
        ]
        return [await pages_read(probe, f"SELECT * FROM aqworker.{call}") for call in calls]

    for number in range(7):  # the plans are now cached
        await pages(number)
    before = await pages(7)
    names = [str(number) for number in range(1500)]
    await asyncio.gather(
        *(gates.park(gate, Ticket("q", name), 0, b"x" * 500) for name in names),
        *(gates.take_turn("key", 0.001, True, 100) for _ in names * 2),
        *(store.join("key", name, b"", terms) for name in names),
    )
    while woken := await gates.wake(["key"], 60):
        await asyncio.gather(*(gates.acquire(gate, w.ticket.id, w.ticket) for w in woken))
        await asyncio.gather(*(gates.release("key", w.ticket.id) for w in woken))
    await pages(8)
    after = await pages(9)
    await asyncio.gather(probe.close(), report.close())
    assert all(late <= 2 * early + 10 for early, late in zip(before, after, strict=True))


async def pages_read(connection, statement):
    explained = await connection.fetchval(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}")
    plan = json.loads(explained)[0]["Plan"]
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
