"""A worker and a sender that live through what happens to their server."""

import asyncio
import contextlib
import signal

import psycopg
import pytest

from aqworker import App, EnqueueFailed
from aqworker.config.urls import parse_url
from aqworker.drivers.broker import ACK
from aqworker.drivers.postgres.schema.migrations import migrate
from tests.support.drivers import LANE, consuming, publish, take
from tests.support.postgres import PgBouncer
from tests.support.waiting import results, until


@contextlib.asynccontextmanager
async def working(url, **settings):
    """Yield a task of an app whose worker has run one job already."""
    async with App("test", broker=url, worker_shutdown_timeout=20, **settings) as app:

        @app.task(name="echo")
        async def echo(value: int) -> int:
            return value

        async with app.worker():
            assert await (await echo.enqueue(0)).result(20) == 0
            yield echo


async def resumes(echo):
    """Within a while a call is accepted, and its job runs."""

    async def is_accepted():
        with contextlib.suppress(EnqueueFailed):
            return await echo.enqueue(7)

    assert await (await until(is_accepted, 30)).result(30) == 7


@pytest.fixture(params=["direct", "pooled"])
async def breakable(request, own_postgres, tmp_path):
    """A server that the test may break, and its URL."""
    server = own_postgres()
    await migrate(parse_url(server.url), 20)  # which could outlast a test's short timeout
    if request.param == "direct":
        yield server, server.url
    else:
        with PgBouncer(tmp_path, server, server_login_retry=1) as pooler:
            yield server, pooler.url


@pytest.mark.faults
async def test_work_resumes_after_restarts_and_nothing_accepted_is_lost(breakable):
    server, url = breakable
    server.call("ALTER DATABASE postgres SET synchronous_commit = off")
    async with working(url, broker_connection_timeout=2) as echo:
        for _ in range(2):
            jobs = [await echo.options(countdown=1).enqueue(n) for n in range(20)]
            server.kill()
            waiting = asyncio.create_task(results(jobs, 60))
            with pytest.raises(EnqueueFailed):
                await echo.enqueue(1)
            await asyncio.to_thread(server.start)
            assert await waiting == list(range(20))
            await resumes(echo)


@pytest.mark.faults
async def test_a_frozen_server_fails_calls_in_time_and_work_resumes(breakable):
    server, url = breakable
    async with working(url, broker_connection_timeout=1) as echo:
        job = await echo.options(countdown=1).enqueue(1)
        server.signal(signal.SIGSTOP)
        try:
            for _ in range(3):
                with pytest.raises(EnqueueFailed, match="no answer"):
                    await asyncio.wait_for(echo.enqueue(2), 10)
        finally:
            server.signal(signal.SIGCONT)
        assert await job.result(30) == 1
        await resumes(echo)


@pytest.mark.faults
async def test_work_resumes_when_a_read_only_server_takes_writes_again(breakable, caplog):
    """As when a cloud demotes a writer, or its disk fills up, and leaves the sockets open."""
    server, url = breakable

    async def set_read_only(value):
        server.call(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        server.call("SELECT pg_reload_conf()")
        await until(lambda: server.call("SHOW transaction_read_only") == [(value,)])

    async with working(url) as echo:
        job = await echo.options(countdown=1).enqueue(1)
        await set_read_only("on")
        with pytest.raises(EnqueueFailed, match="cannot write") as caught:
            await echo.enqueue(2)
        assert not caught.value.outcome_unknown
        await until(lambda: "cannot write" in caplog.text)
        await set_read_only("off")
        assert await job.result(30) == 1
        await resumes(echo)


@pytest.mark.faults
async def test_work_moves_to_the_standby_that_is_promoted(own_postgres):
    primary = own_postgres()
    standby = own_postgres(standby_of=primary)
    primary.call("ALTER SYSTEM SET synchronous_standby_names = '*'")
    primary.call("SELECT pg_reload_conf()")
    await until(lambda: primary.call("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
    url = primary.url.replace("@", f"@127.0.0.1:{standby.port},")
    async with working(url) as echo:
        jobs = [await echo.options(countdown=2).enqueue(n) for n in range(20)]
        primary.kill()
        with pytest.raises(EnqueueFailed):
            await echo.enqueue(1)
        standby.call("SELECT pg_promote()")
        assert await results(jobs, 60) == list(range(20))
        await resumes(echo)


@pytest.mark.faults
async def test_a_worker_goes_on_after_its_schema_is_dropped(postgres_server, database, url):
    async with working(url) as echo:

        def is_dropped():
            with contextlib.suppress(psycopg.errors.DeadlockDetected):
                postgres_server.call("DROP SCHEMA aqworker CASCADE", database=database)
                return True

        await until(is_dropped)
        assert await (await echo.enqueue(1)).result(30) == 1


async def test_one_grant_is_all_that_a_worker_needs_whatever_its_defaults(
    connect, postgres_server, database
):
    role = postgres_server.new_role()
    for default in ("default_transaction_isolation = serializable", "idle_session_timeout = 500"):
        postgres_server.call(f"ALTER ROLE {role} SET {default}")
    await connect(postgres_server.url_of(database)).fetch("SELECT aqworker.grant_to($1)", role)
    async with working(postgres_server.url_of(database, role)) as echo:
        assert await results([await echo.enqueue(n) for n in range(20)]) == list(range(20))


async def test_a_late_ack_removes_no_task_of_a_new_schema(postgres_server, database):
    async with App(broker=postgres_server.url_of(database)) as app:
        broker = app.backend().broker
        await publish(broker, b"old")
        async with consuming(broker) as consumer:
            [old] = await take(consumer, 1)
        postgres_server.call("DROP SCHEMA aqworker CASCADE", database=database)
        await publish(broker, b"new")
        await consumer.settle([(old, ACK)])
        assert (await broker.depth(LANE.queue, [LANE.track])).ready == 1
