import asyncio
import gc
import os
import time

import psycopg
import pytest

from aqworker.drivers.postgres.connection import pool
from aqworker.errors import BrokerUnavailable
from aqworker.runtime.timing import stop
from tests.support.postgres import PgBouncer
from tests.support.postgres_connections import end_sessions, sessions
from tests.support.proxy import Proxy
from tests.support.waiting import until

PID = "SELECT pg_backend_pid()"
ADD = "UPDATE public.t SET n = n + 1 WHERE id = $1 RETURNING n"
BLOCKED = "wait_event_type = 'Lock'"


async def test_a_pooler_is_recognised_and_only_a_direct_session_keeps_statements(
    connect, route, postgres_server
):
    postgres, told = connect(route.url), connect(f"{route.url}?pgbouncer=true")
    count = "SELECT count(*) FROM pg_prepared_statements"
    assert bool(await postgres.value(count)) == postgres.is_direct == (route is postgres_server)
    assert (await told.value(count), told.is_direct) == (0, False)


async def test_many_callers_share_a_few_connections(connect, postgres_server, database, url):
    pools = [connect(url) for _ in range(3)]
    calls = [(pools[n % 3], f"SELECT $1::bigint[], {n % 7}", [n]) for n in range(300)]
    answers = await asyncio.gather(*(each.fetch(query, n) for each, query, n in calls))
    assert [tuple(row) for [row] in answers] == [([n], n % 7) for n in range(300)]
    assert len(sessions(postgres_server, database)) <= 3 * 4


async def test_the_defaults_of_a_database_neither_apply_nor_change(
    connect, postgres_server, database, route, other
):
    defaults = {
        "default_transaction_isolation": "serializable",
        "synchronous_commit": "off",
        "statement_timeout": "400ms",
        "lock_timeout": "10ms",
        "search_path": "elsewhere",
        "DateStyle": "German, DMY",
        "jit": "on",
    }
    for name, value in defaults.items():
        postgres_server.call(f"ALTER DATABASE {database} SET {name} = '{value}'")
    postgres = connect(url := route.url_of(database))
    query = """
        SELECT current_setting('transaction_isolation'), current_setting('synchronous_commit'),
            extract(month FROM to_timestamp($1))::int
    """
    for _ in range(2):  # the first use of a statement takes another path
        assert tuple((await postgres.fetch(query, 40 * 86400))[0]) == ("read committed", "on", 2)
    assert await postgres.value("SELECT $1::numeric[]", [1]) == [1]  # which asyncpg must look up
    with other.transaction():
        other.execute("UPDATE t SET n = 5")
        adding = asyncio.create_task(postgres.value(ADD, 1))
        waited = f"{BLOCKED} AND query_start < clock_timestamp() - interval '0.5 s'"
        await until(lambda: sessions(postgres_server, database, waited))
    assert await adding == 6
    del defaults["DateStyle"]  # which PgBouncer itself sets for each client
    with psycopg.connect(url, autocommit=True) as next_client:  # a pooler hands it our session
        assert {name: next_client.execute(f"SHOW {name}").fetchone()[0] for name in defaults} == (
            defaults
        )


async def test_a_blocked_loop_holds_no_lock_and_is_not_the_servers_fault(
    connect, postgres_server, database, url, other
):
    postgres = connect(url)
    await postgres.value(ADD, 1)
    postgres.dialer.timeout = 0.3
    adding = asyncio.create_task(postgres.value(ADD, 1))
    await asyncio.sleep(0)
    time.sleep(0.5)
    while other.execute("SELECT n FROM t WHERE id = 1").fetchone() != (2,):
        pass
    assert await adding == 2


async def test_a_cancelled_caller_leaves_others_unaffected_and_its_statement_ends(
    connect, postgres_server, database
):
    postgres = connect(postgres_server.url_of(database))
    await postgres.connect()
    sleepers = [asyncio.create_task(postgres.fetch("SELECT pg_sleep(60)")) for _ in range(6)]
    others = [asyncio.create_task(postgres.value("SELECT $1::int", n)) for n in range(20)]
    await until(lambda: len(sessions(postgres_server, database, "wait_event = 'PgSleep'")) == 4)
    for sleeper in reversed(sleepers):
        sleeper.cancel()
    assert await asyncio.gather(*others) == list(range(20))
    await until(lambda: not sessions(postgres_server, database, "state <> 'idle'"), timeout=5)


async def test_a_pooler_is_sent_no_cancel_request(connect, postgres_server, database, pgbouncer):
    postgres = connect(pgbouncer.url_of(database))
    await postgres.fetch("CREATE TABLE public.t ()")
    call = asyncio.create_task(postgres.fetch("INSERT INTO public.t SELECT FROM pg_sleep(0.3)"))
    await until(
        lambda: call.done() or sessions(postgres_server, database, "wait_event = 'PgSleep'")
    )
    call.cancel()
    await until(lambda: postgres.fetch("TABLE public.t"), timeout=5)


async def test_a_caller_can_be_cancelled_at_any_moment(connect, route):
    postgres = connect(route.url)
    for turns in range(40):
        if turns % 2:
            postgres.drop()
        call = asyncio.create_task(postgres.fetch(f"SELECT {turns}, $1::bytea[]", [b""]))
        for _ in range(turns):
            await asyncio.sleep(0)
        call.cancel()
        assert await postgres.value("SELECT $1::int", turns) == turns
    await asyncio.gather(*(postgres.fetch("SELECT pg_sleep(0.01)") for _ in range(4)))
    await until(lambda: postgres._room._value == 4)


async def test_a_statement_that_takes_too_long_is_given_up_on_the_server_too(
    connect, postgres_server, database, route, url, other
):
    postgres = connect(url)
    if route is not postgres_server:
        postgres.dialer.statement_timeout = 1
    await postgres.connect()
    postgres.dialer.timeout = 0.3
    with other.transaction():
        other.execute("UPDATE t SET n = 5")
        with pytest.raises(BrokerUnavailable, match=r"no answer within 0\.3 s") as caught:
            await postgres.value(ADD, 1)
        await until(lambda: not sessions(postgres_server, database, BLOCKED), timeout=5)
    assert caught.value.outcome_unknown
    postgres.dialer.timeout = 10
    assert await postgres.value(ADD, 1) == 6


async def test_the_server_has_a_time_limit_of_its_own_for_a_client_that_has_died(connect, route):
    assert await connect(route.url, timeout=7).value("SHOW statement_timeout") == "8s"


async def test_the_victim_of_a_deadlock_is_tried_again(connect, postgres_server, database, other):
    """A session looks for a deadlock once, soon after it blocks, so the victim must block last."""
    postgres_server.call(f"ALTER DATABASE {database} SET deadlock_timeout = '300ms'")
    postgres = connect(url := postgres_server.url_of(database))
    add = "UPDATE public.t SET n = n + 1 WHERE id = {};"
    both = f"DO $$ BEGIN {add.format(1)} PERFORM pg_advisory_xact_lock(7); {add.format(2)} END $$"
    is_blocked = f"SELECT 1 FROM pg_locks WHERE pid = {other.info.backend_pid} AND NOT granted"
    other.execute("SET deadlock_timeout = '1min'")
    with other.transaction():
        other.execute("UPDATE t SET n = 5 WHERE id = 2")
        with psycopg.connect(url, autocommit=True) as gate:
            gate.execute("SELECT pg_advisory_lock(7)")
            adding = asyncio.create_task(postgres.fetch(both))
            await until(lambda: sessions(postgres_server, database, "wait_event = 'advisory'"))
            crossing = asyncio.create_task(
                asyncio.to_thread(other.execute, "UPDATE t SET n = 5 WHERE id = 1")
            )
            await until(lambda: postgres_server.call(is_blocked))
        await crossing
    await adding
    assert other.execute("SELECT n FROM t").fetchall() == [(6,), (6,)]


@pytest.mark.parametrize("turns", [0, 1, 2, 3])
async def test_an_idle_connection_that_the_server_closed_fails_no_call(
    connect, postgres_server, turns
):
    postgres = connect(postgres_server.url)
    end_sessions(postgres_server, [pid := await postgres.value(PID)])
    for _ in range(turns):
        await asyncio.sleep(0)
    assert await postgres.value(PID) != pid


async def test_idle_connections_are_given_back(connect, postgres_server, database, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_FOR", 0.3)
    postgres = connect(postgres_server.url_of(database))
    await asyncio.gather(*(postgres.fetch("SELECT pg_sleep(0.01)") for _ in range(4)))

    async def only_the_one_in_use_is_left():
        return {await postgres.value(PID)} == sessions(postgres_server, database)

    await until(only_the_one_in_use_is_left)
    await until(lambda: not sessions(postgres_server, database))


@pytest.mark.faults
async def test_a_connection_that_goes_silent_fails_one_call_only(connect, postgres_server):
    async with Proxy(postgres_server.url) as proxy:
        postgres = connect(proxy.url)
        await asyncio.gather(*(postgres.fetch("SELECT pg_sleep(0.01)") for _ in range(4)))
        proxy.swallow()
        postgres.dialer.timeout = 0.2
        with pytest.raises(BrokerUnavailable, match="no answer"):
            await postgres.connect()
        postgres.dialer.timeout = 10
        await postgres.connect()
        await postgres.close()


async def test_closing_ends_every_call_and_connection(connect, postgres_server, database):
    postgres = connect(postgres_server.url_of(database))
    await postgres.connect()
    calls = [asyncio.create_task(postgres.fetch("SELECT pg_sleep(0.2)")) for _ in range(10)]
    await asyncio.sleep(0)
    await postgres.close()
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [error.outcome_unknown for error in errors] == [True] + [False] * 9
    await until(lambda: not sessions(postgres_server, database))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_fork_cannot_end_its_parents_session(connect, postgres_server):
    postgres = connect(postgres_server.url)
    pid = await postgres.value(PID)
    if not (child := os.fork()):
        try:
            postgres.drop()
        finally:
            os._exit(0)
    await asyncio.to_thread(os.waitpid, child, 0)
    assert await postgres.value(PID) == pid


async def test_a_pooler_with_one_session_serves_everyone(connect, postgres_server, tmp_path):
    with PgBouncer(tmp_path, postgres_server, default_pool_size=1) as pooler:
        first, second = connect(pooler.url), connect(pooler.url)
        with pytest.raises(BrokerUnavailable, match="invalid input"):
            await first.fetch("SELECT $1::int", "not a number")
        assert await second.value("SELECT 2") == 2
        assert await first.value("SELECT 1") == 1


async def test_a_blocked_loop_keeps_no_session_of_a_pooler(connect, postgres_server, tmp_path):
    with PgBouncer(tmp_path, postgres_server, default_pool_size=1, query_wait_timeout=5) as pooler:
        await (postgres := connect(pooler.url)).connect()
        with psycopg.connect(pooler.url, autocommit=True, prepare_threshold=None) as other:
            call = asyncio.create_task(postgres.value("SELECT 'never sent before'"))
            while not call.done():
                await asyncio.sleep(0)
                other.execute("SELECT")
        assert await call == "never sent before"


async def test_a_connection_that_is_given_up_half_open_logs_nothing(connect, url, caplog):
    for turns in range(20):
        postgres = connect(url)
        call = asyncio.create_task(postgres.connect())
        for _ in range(turns):
            await asyncio.sleep(0)
        await stop(call)
        await postgres.close()
    gc.collect()
    assert not caplog.text
