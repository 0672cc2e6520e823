"""What the PostgreSQL broker does beyond the contract: lost replies, and late commits."""

import asyncio
from datetime import timedelta

import asyncpg
import pytest

from aqworker import BrokerUnavailable
from aqworker.drivers.broker import Lane, Outgoing, Replace
from aqworker.drivers.postgres.broker import broadcasts
from aqworker.drivers.postgres.broker import broker as broker_module
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from tests.support.drivers import LANE, Ear, bodies, consuming, numbered, publish, take
from tests.support.waiting import until

pytestmark = pytest.mark.on("postgres")

TRACKS = ("inline", "pool")
CLAIM = "SELECT ids FROM aqworker.claim_messages($1, $2, $3, 9, 99, '{jobs}', '{inline}', NULL)"
BROADCAST = """
    INSERT INTO aqworker.broadcasts (ns, expires, topic, body)
    SELECT $1, now() + '1 minute', 'news', unnest($2::bytea[])
"""


@pytest.fixture
async def db(postgres_server, broker):
    await broker.connect()
    connection = await asyncpg.connect(postgres_server.url)
    yield connection
    await connection.close()


@pytest.fixture
def ns(conf):
    return conf["namespace"]


@pytest.fixture
async def ear(broker):
    broker.subscribe("news", ear := Ear())
    await until(lambda: ear.listening)
    return ear


async def until_blocked_by(db):
    query = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
    await until(lambda: db.fetchval(query))


async def test_a_claim_whose_reply_is_lost_is_undone_and_earlier_ones_stand(broker, monkeypatch):
    async def lose_reply(self, statement, *values):
        rows = await fetch(self, statement, *values)
        if "claim_messages" in statement:
            raise BrokerUnavailable("lost", outcome_unknown=True)
        return rows

    await publish(broker, *numbered(3))
    async with consuming(broker) as consumer:
        held, fetch = await take(consumer, 1), PostgresConnection.fetch
        with monkeypatch.context() as patch, pytest.raises(BrokerUnavailable):  # noqa: PT012
            patch.setattr(PostgresConnection, "fetch", lose_reply)
            await consumer.fetch(9)
        assert (await broker.depth("jobs", TRACKS)).unacked == 3
        again = await consumer.fetch(9)
        assert [(each.body, each.crashes) for each in again] == [(b"1", 0), (b"2", 0)]
        assert await consumer.holds(held) == [True]


async def test_an_abandoned_claim_holds_nothing_however_late_it_runs(broker, db, ns):
    await publish(broker, b"wanted")
    async with consuming(broker) as consumer:
        async with db.transaction():
            assert await db.fetchval(CLAIM, ns, consumer._owner, 7)
            consumer._unanswered_claim = 7
            abandoning = asyncio.create_task(consumer.assign([], 0))
            await until_blocked_by(db)
        await abandoning
        assert await broker.depth("jobs", TRACKS) == (1, 0, 0, 0)
        assert not await db.fetchval(CLAIM, ns, consumer._owner, 7)
        assert await db.fetchval(CLAIM, ns, consumer._owner, 8)


async def test_a_claim_that_races_with_the_end_of_its_lease_strands_nothing(broker, db, ns):
    await publish(broker, b"wanted")
    async with consuming(broker) as consumer:
        async with db.transaction():
            assert await db.fetchval(CLAIM, ns, consumer._owner, 1)
            closing = asyncio.create_task(consumer.close())
            await until_blocked_by(db)
        await closing
        assert not await db.fetchval(CLAIM, ns, consumer._owner, 2)
        assert await broker.depth("jobs", TRACKS) == (1, 0, 0, 0)


async def test_a_message_that_is_settled_twice_in_one_batch_has_one_successor(broker):
    await publish(broker, b"old")
    async with consuming(broker) as consumer:
        (delivery,) = await take(consumer, 1)
        batch = [(delivery, Replace([Outgoing(LANE, body)])) for body in (b"first", b"second")]
        assert await consumer.settle(batch) == [True, False]
        assert bodies(await consumer.fetch(9)) == [b"first"]


async def test_a_job_and_its_record_are_one_commit(app, double, db, ns):
    await asyncio.gather(*map(double.enqueue, range(5)))
    query = """
        SELECT count(*), count(DISTINCT xmin::text) FROM (
            SELECT xmin FROM aqworker.messages WHERE ns = $1
            UNION ALL SELECT xmin FROM aqworker.entries WHERE ns = $1
        ) AS written
    """
    assert tuple(await db.fetchrow(query, ns)) == (10, 1)


async def test_a_backlog_is_counted_a_page_at_a_time(broker, monkeypatch):
    monkeypatch.setattr(broker_module, "COUNT_PAGE", 10)
    await publish(broker, *numbered(35))
    await publish(broker, *numbered(20), delay=60)
    await publish(broker, *numbered(10), lane=Lane("jobs", "pool"))
    assert await broker.depth("jobs", TRACKS) == (45, 0, 20, 0)


async def test_names_that_need_escaping_are_listed_as_they_were_given(broker):
    names = {"\0", "\\0", "\\", "\\\0", "a\\\n"}
    for name in names:
        await publish(broker, b"", lane=Lane(name, "inline"))
    await broker.bury("only dead", b"")
    await publish(broker, b"held")
    async with consuming(broker) as consumer:
        await take(consumer, 1)
        assert await broker.known_queues(TRACKS) == {*names, "only dead", "jobs"}


async def test_a_broadcast_that_commits_after_later_ones_is_heard_once(broker, ear, db, ns):
    async with db.transaction():
        await db.execute(BROADCAST, ns, numbered(1200))
        await broker.broadcast([("news", b"overtook")])
        await broker.catch_up()
        assert ear.heard == [b"overtook"]
    await db.execute(BROADCAST, ns, [b"last"])
    await broker.catch_up()
    await broker.catch_up()
    assert (ear.heard, ear.losses) == ([b"overtook", *numbered(1200), b"last"], 0)


async def test_a_broadcast_from_a_restored_dump_is_not_heard(broker, ear, db, ns):
    restore = """
        INSERT INTO aqworker.broadcasts (xid, ns, expires, topic, body)
        VALUES ($1::text::xid8, $2, now() + '1 minute', 'news', 'old')
    """
    async with db.transaction():  # which is given the id that the row had on its first server
        await broker._postgres.fetch(restore, await db.fetchval("SELECT txid_current()::text"), ns)
    await broker.broadcast([("news", b"new")])
    await broker.catch_up()
    assert ear.heard == [b"new"]


async def test_concurrent_senders_are_each_heard_in_order(broker, ear, make_backend):
    async def send(name):
        sender = make_backend().broker
        for body in numbered(50):
            await sender.broadcast([("news", name + body)])

    await asyncio.gather(*map(send, names := [b"a", b"b", b"c", b"d"]))
    await broker.catch_up()
    for name in names:
        assert [body[1:] for body in ear.heard if body.startswith(name)] == numbered(50)


async def test_a_listener_that_may_have_missed_a_broadcast_is_told(broker, ear, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(broadcasts, "_SURELY_KEPT", timedelta(0))
        await broker.catch_up()
    assert ear.losses == 1
    await until(lambda: ear.listening == 2)
    await broker.broadcast([("news", b"back")])
    await until(lambda: ear.heard == [b"back"])


async def test_a_listener_is_told_of_an_outage_and_then_hears_again(proxy, broker, ear):
    proxy.go_down()
    await broker.catch_up()
    assert ear.losses
    proxy.come_up()
    await until(lambda: ear.listening == 2)
    await broker.broadcast([("news", b"back")])
    await until(lambda: ear.heard == [b"back"])
