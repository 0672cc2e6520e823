import asyncio
import secrets
import subprocess
import sys

import pytest

from aqworker.drivers.postgres.connection.risks import risks
from aqworker.errors import (
    BrokerUnavailable,
    ImproperlyConfigured,
    PermanentRefusal,
    ServerDown,
    ServerRefused,
    TooLargeForServer,
    TooManyConnections,
)
from tests.support.postgres import PgBouncer
from tests.support.postgres_connections import end_sessions, sessions
from tests.support.proxy import Proxy
from tests.support.servers import free_port
from tests.support.waiting import until


@pytest.fixture
async def new_role(postgres_server, connect):
    """Make a role that may use the schema in the usual database."""
    await connect(postgres_server.url).connect()

    def make(*options, **password):
        role = postgres_server.new_role(*options, **password)
        postgres_server.call("SELECT aqworker.grant_to(%s)", role)
        return role

    return make


async def test_a_wrong_login_database_or_option_is_named(connect, route, postgres_server, new_role):
    role = new_role(password="right")
    for url, cause in [
        (postgres_server.url_of("postgres", f"{role}:hunter2"), "password authentication failed"),
        (postgres_server.url_of("postgres", role), "password authentication failed"),
        (route.url_of("postgres", "nobody:hunter2"), "does not exist|authentication failed"),
        (route.url_of("nowhere"), '"nowhere" does not exist'),
        (f"{route.url}?options=-c%20nothing=1", "unrecognized|unsupported"),
        (f"{route.url}?sslmode=require", "rejected SSL"),
    ]:
        with pytest.raises(ImproperlyConfigured, match=cause) as caught:
            await connect(url).connect()
        assert "hunter2" not in str(caught.value)


async def test_a_provider_is_asked_for_each_connection(connect, postgres_server, new_role):
    role, passwords = new_role(password="right"), ["right", "hunter2", "right"]
    url = postgres_server.url_of("postgres", "nobody")
    postgres = connect(url, provider=lambda: (role, passwords.pop()))
    assert await postgres.value("SELECT current_user") == role
    postgres.drop()
    with pytest.raises(BrokerUnavailable, match="refused the login from") as caught:
        await postgres.connect()
    assert not caught.value.outcome_unknown
    await postgres.connect()


async def test_a_unix_socket_works(connect, postgres_server):
    url = f"postgresql://postgres@?host={postgres_server.home}&port={postgres_server.port}"
    assert await connect(url).value("SELECT inet_server_addr() IS NULL")


async def test_a_server_that_is_down_has_been_sent_nothing(connect, tmp_path):
    for place in (f"127.0.0.1:{free_port()}/d", f"/d?host={tmp_path.parent}"):
        with pytest.raises(ServerDown) as caught:
            await connect(f"postgresql://u@{place}").connect()
        assert not caught.value.outcome_unknown


async def test_what_is_not_postgres_is_an_outage(connect, redis_server):
    with pytest.raises(BrokerUnavailable, match="cannot reach") as caught:
        await connect(f"postgresql://u@127.0.0.1:{redis_server.port}/d", timeout=0.2).connect()
    assert not caught.value.outcome_unknown


async def test_the_outcome_is_unknown_when_a_session_ends_in_a_statement(
    connect, postgres_server, database, url
):
    postgres = connect(url)
    call = asyncio.create_task(postgres.fetch("SELECT pg_sleep(60)"))
    pids = await until(lambda: sessions(postgres_server, database, "wait_event = 'PgSleep'"))
    end_sessions(postgres_server, pids)
    with pytest.raises(BrokerUnavailable, match="cannot reach") as caught:
        await call
    assert caught.value.outcome_unknown
    await postgres.connect()


async def test_a_refusal_is_typed_and_quotes_no_row(connect, url, other):
    postgres, insert = connect(url), "INSERT INTO public.t VALUES ($1, 0, $2)"
    with pytest.raises(ServerRefused, match="violates not-null") as caught:
        await postgres.fetch(insert, None, "hunter2")
    assert "hunter2" not in str(caught.value)
    assert not caught.value.outcome_unknown
    with pytest.raises(TooLargeForServer, match="index row"):
        await postgres.fetch(insert, 3, secrets.token_hex(4000))
    for unfit in ("\0", "\ud800"):
        with pytest.raises(PermanentRefusal):
            await postgres.fetch(insert, 3, unfit)
    with pytest.raises(ServerRefused, match="disk_full") as caught:
        await postgres.fetch("DO $$ BEGIN RAISE disk_full; END $$")
    assert not isinstance(caught.value, PermanentRefusal)


async def test_the_pool_makes_do_with_the_connections_that_it_can_get(
    connect, postgres_server, new_role
):
    url = postgres_server.url_of("postgres", new_role("CONNECTION LIMIT 1"))
    await (postgres := connect(url)).connect()
    await asyncio.gather(*(postgres.fetch("SELECT pg_sleep(0.005)") for _ in range(20)))
    with pytest.raises(TooManyConnections):
        await connect(url).connect()


async def test_a_full_pooler_is_too_many_connections(connect, postgres_server, tmp_path):
    with PgBouncer(tmp_path, postgres_server, max_client_conn=1) as pooler:
        await connect(pooler.url).connect()
        with pytest.raises(TooManyConnections):
            await connect(pooler.url).connect()


async def test_a_database_that_turns_read_only_is_down_until_it_takes_writes(
    connect, postgres_server, database, other
):
    postgres, write = connect(postgres_server.url_of(database)), "UPDATE public.t SET n = 1"
    await postgres.fetch("SET default_transaction_read_only = on")
    await postgres.fetch(write)  # on a new connection
    await postgres.fetch("SET default_transaction_read_only = on")
    postgres_server.call(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
    with pytest.raises(ServerDown, match="cannot write") as caught:
        await postgres.fetch(write)
    assert not caught.value.outcome_unknown
    postgres_server.call(f"ALTER DATABASE {database} RESET ALL")
    await postgres.fetch(write)


@pytest.mark.faults
async def test_a_host_that_is_down_or_silent_is_passed_over(connect, postgres_server):
    await connect(postgres_server.url).connect()
    async with Proxy(postgres_server.url) as proxy:
        ports = free_port(), proxy.port, postgres_server.port
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        with proxy.stalled():
            postgres = connect(f"postgresql://postgres@{hosts}/postgres?connect_timeout=1")
            assert "synchronous_standby_names" in (await risks(postgres))[0]
            tried = proxy.connections
            postgres.drop()
            await postgres.connect()
            assert proxy.connections == tried


async def test_a_worker_warns_of_a_server_that_can_lose_tasks(own_postgres, connect):
    server = own_postgres(fsync="off", autovacuum="off")
    postgres = connect(server.url)
    assert [risk.split()[1] for risk in await risks(postgres)] == ["fsync", "autovacuum"]


def test_a_missing_asyncpg_names_the_extra():
    program = """if True:
        import asyncio, sys
        sys.modules["asyncpg"] = None
        from aqworker import App
        asyncio.run(App("a", broker=sys.argv[1]).send("task"))
    """
    command = [sys.executable, "-c", program, f"postgresql://u@127.0.0.1:{free_port()}/d"]
    assert (
        "pip install '.[postgres]'"
        in subprocess.run(command, capture_output=True, text=True, check=False).stderr
    )
