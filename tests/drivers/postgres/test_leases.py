"""What only PostgreSQL's leases have to cope with. tests/worker has what all brokers share."""

import asyncio
import contextlib
from datetime import timedelta

import psycopg
import pytest

from aqworker.config.urls import parse_url
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.leases import LeaseRow, PostgresLeases
from tests.support.waiting import until

pytestmark = pytest.mark.on("postgres")


@pytest.fixture
async def make_leases(conf):
    async with contextlib.AsyncExitStack() as stack:

        def make(url=conf["broker_url"], duration=1):
            connection = PostgresConnection(parse_url(url), conf["namespace"], 5)
            stack.push_async_callback(connection.close)
            leases = PostgresLeases(connection, duration)
            stack.push_async_callback(leases.close)
            return leases

        yield make


def owners(server, conf):
    query = "SELECT owner FROM aqworker.leases WHERE ns = %s"
    return {owner for (owner,) in server.call(query, conf["namespace"])}


async def test_a_lease_that_was_taken_away_is_reported_once_and_then_taken_again(
    make_leases, postgres_server, conf
):
    leases, losses = make_leases(), []
    row = LeaseRow(leases.new_owner())
    await leases.acquire(row, lambda: losses.append(owners(postgres_server, conf)))
    key = (conf["namespace"], leases.terms.process)
    postgres_server.call("SELECT aqworker.end_process(%s, %s)", *key)
    await until(lambda: owners(postgres_server, conf) == {row.owner})

    def beat():
        return postgres_server.call("SELECT beat FROM aqworker.pulse_of(%s)", key[1])[0][0]

    first = beat()
    await until(lambda: beat() > first + 3)
    assert losses == [set()]


async def test_a_worker_at_its_connection_limit_makes_room_for_its_liveness_process(
    make_leases, postgres_server
):
    role, database = postgres_server.new_role("CONNECTION LIMIT 4"), postgres_server.new_database()
    postgres_server.call(f"ALTER DATABASE {database} OWNER TO {role}")
    leases = make_leases(postgres_server.url_of(database, role))

    async def use_the_whole_pool():
        await asyncio.gather(*(leases._postgres.fetch("SELECT pg_sleep(0.02)") for _ in range(4)))

    async def has_a_session():
        await use_the_whole_pool()
        return await leases._postgres.value("SELECT session FROM aqworker.pulses")

    await leases._postgres.connect()
    await use_the_whole_pool()
    await leases.acquire(LeaseRow(leases.new_owner()), lambda: None)
    await until(has_a_session)


async def test_a_process_that_is_stuck_does_not_delay_the_eviction_of_others(
    make_leases, postgres_server, conf, db
):
    judge, take = make_leases(), "SELECT aqworker.take_lease($1, $2, '1 s', $2, NULL, NULL, '0')"
    await judge.acquire(LeaseRow(judge.new_owner()))
    stuck, dead = judge.new_owner(), judge.new_owner()
    async with db.transaction():
        await db.execute("SELECT aqworker.has_lease($1)", stuck)
        await judge._postgres.fetch(take, conf["namespace"], stuck)
        await until(lambda: postgres_server.call("SELECT 1 FROM pg_locks WHERE NOT granted"))
        await judge._postgres.fetch(take, conf["namespace"], dead)
        await until(lambda: dead not in owners(postgres_server, conf), timeout=4)


async def test_a_release_that_fails_is_made_up_for(proxy, make_leases, postgres_server, conf):
    leases = make_leases()
    kept, released = LeaseRow(leases.new_owner()), LeaseRow(leases.new_owner())
    await asyncio.gather(leases.acquire(kept), leases.acquire(released))
    proxy.go_down()
    await leases.release(released)
    assert owners(postgres_server, conf) == {kept.owner, released.owner}
    proxy.come_up()
    await until(lambda: owners(postgres_server, conf) == {kept.owner})


async def test_an_old_snapshot_does_not_make_pulses_read_more(make_leases, postgres_server, conf):
    leases, other = make_leases(duration=3600), make_leases(duration=3600)
    for each in (leases, other):
        await each.acquire(LeaseRow(each.new_owner()))
    ns, steady = conf["namespace"], timedelta(hours=1)
    pulse = "SELECT aqworker.pulse(%s, %s, true, false, %s)"
    judge = "SELECT aqworker.troubled_leases(%s, %s, %s)"

    def pages(statement):
        explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}"
        [([report],)] = session.execute(explain, (ns, leases.terms.process, steady))
        return report["Plan"]["Shared Hit Blocks"] + report["Plan"]["Shared Read Blocks"]

    with (
        psycopg.connect(postgres_server.url, autocommit=True) as session,
        psycopg.connect(postgres_server.url) as old,
    ):
        session.execute("VACUUM ANALYZE aqworker.pulses")
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT")
        pages(judge)  # which reads the catalogs
        for each in (leases, other):
            session.execute(
                f"{pulse} FROM generate_series(1, 3000)", (ns, each.terms.process, steady)
            )
        assert session.execute("SELECT pg_relation_size('aqworker.pulses')").fetchone()[0] > 500_000
        assert max(pages(pulse), pages(judge)) < 25


@pytest.mark.faults
async def test_renewals_do_not_wait_for_a_standby(breakable_postgres, make_leases):
    leases, server = make_leases(), breakable_postgres
    await leases.acquire(LeaseRow(leases.new_owner()))
    server.call("ALTER SYSTEM SET synchronous_standby_names = absent")
    server.call("SELECT pg_reload_conf()")
    [(first,)] = server.call("SELECT beat FROM aqworker.pulses")
    await until(lambda: server.call("SELECT 1 FROM aqworker.pulses WHERE beat > %s + 8", first))
    server.call("ALTER SYSTEM RESET synchronous_standby_names")
    server.call("SELECT pg_reload_conf()")
