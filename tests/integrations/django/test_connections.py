"""Django's connections in a real worker. The tests that only need PostgreSQL share one worker."""

import asyncio
import contextlib

import psycopg
import pytest

from aqworker import App, JobState, TaskFailed
from tests.support.django_project import Project, postgres_database
from tests.support.waiting import results, until, until_state

pytestmark = [pytest.mark.libraries, pytest.mark.slow]

LIMIT = 5
PLACES = ["process", "thread", "loop"]
PID = "SELECT pg_backend_pid()"
SET_TENANT = """
CREATE FUNCTION set_tenant(text) RETURNS text LANGUAGE sql
AS $$ SELECT set_config('shop.tenant', $1, false) $$
"""


class Deployment:
    def __init__(self, folder, server=None, limit=None, **database):
        self.server, self.name = server, server and server.new_database()
        self.broker = f"sqlite:///{folder}/queue.db"
        database = server and postgres_database(server.url_of(self.name), **database)
        options = {"BROKER_URL": self.broker, "DATABASE_CONNECTIONS": limit}
        self.project = Project(folder, options, database, DEBUG=True)
        self.project.write("orders/tasks.py", "import tests.support.django_queries")

    @contextlib.asynccontextmanager
    async def running(self):
        await self.project.migrate()
        async with self.project.worker("-c", "1", "--coroutines", "100") as self.worker:
            yield self

    def sql(self, statement):
        return self.server.call(statement, database=self.name)

    def sessions(self, condition="true"):
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        where = f"{others} AND backend_type = 'client backend' AND {condition}"
        return [pid for (pid,) in self.sql(f"SELECT pid FROM pg_stat_activity WHERE {where}")]

    @contextlib.contextmanager
    def locked(self):
        """Yield a query that lasts as long as the block."""
        with psycopg.connect(self.server.url_of(self.name), autocommit=True) as connection:
            connection.execute("SELECT pg_advisory_lock(1)")
            yield "SELECT count(pg_advisory_xact_lock_shared(1))"

    def blocked(self):
        return len(self.sessions("wait_event = 'advisory'"))


@pytest.fixture(scope="module")
def shared(postgres_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("django")
    running = Deployment(folder, postgres_server, LIMIT, CONN_MAX_AGE=None).running()
    with asyncio.Runner() as runner:
        yield runner.run(running.__aenter__())
        runner.run(running.__aexit__(None, None, None))


@pytest.fixture
async def sender(shared):
    async with App(broker=shared.broker) as app:
        yield app


async def call(app, name, *args):
    return await (await app.send(name, args)).result(40)


async def until_all_wait(folder, count):
    await until(lambda: len(list(folder.glob("*.waits"))) == count, timeout=60)


@pytest.mark.parametrize("place", [*PLACES, "to_thread", "asyncio_run", "nested"])
async def test_a_task_survives_a_connection_that_the_server_has_killed(shared, sender, place):
    await call(sender, f"query.{place}", PID)
    killed = shared.sessions()
    shared.sql(f"SELECT pg_terminate_backend(pid, 20000) FROM unnest(ARRAY{killed}::int[]) pid")
    assert await call(sender, f"query.{place}", PID) not in killed


@pytest.mark.parametrize("place", PLACES)
async def test_a_broken_transaction_is_rolled_back_and_harms_no_other_task(shared, sender, place):
    with pytest.raises(TaskFailed, match="no_such_table"):
        await call(sender, f"break_transaction.{place}", place)
    await until(lambda: not shared.sessions("state LIKE 'idle in transaction%'"))
    assert await call(sender, f"count.{place}", place) == 0
    await shared.worker.logs("has left a transaction open")


@pytest.mark.parametrize("place", [*PLACES, "to_thread"])
async def test_a_task_inherits_no_session_state(sender, place):
    await call(sender, f"query.{place}", "SET work_mem = '77MB'")
    for _ in range(8):  # one of them comes to the same thread
        assert await call(sender, f"query.{place}", "SHOW work_mem") != "77MB"


@pytest.mark.parametrize("place", PLACES)
async def test_a_task_inherits_no_query_log(sender, place):
    assert [await call(sender, f"logged.{place}") for _ in range(3)] == [1, 1, 1]


async def test_a_slow_query_holds_up_no_other_coroutine(shared, sender):
    with shared.locked() as slow_query:
        slow = await sender.send("query.loop", [slow_query])
        await until(shared.blocked)
        assert await call(sender, "query.loop", "SELECT 7") == 7
    assert await slow.result(20) == 1


@pytest.mark.parametrize("place", ["loop", "thread"])
async def test_many_tasks_take_turns_with_a_few_connections(shared, sender, place):
    with shared.locked() as slow_query:
        query = f"SELECT pg_backend_pid() FROM ({slow_query}) waited"
        jobs = [await sender.send(f"query.{place}", [query]) for _ in range(60)]
        await until_state(jobs[-1], JobState.STARTED)
        await until(lambda: shared.blocked() == LIMIT)
    assert len(set(await results(jobs))) == LIMIT


async def test_a_waiting_coroutine_lends_its_connection_unless_it_would_notice(
    shared, sender, tmp_path
):
    for _ in range(3):
        shared.sql("INSERT INTO orders_order (item, confirmed) VALUES ('row', true)")
    holds = ["transaction", "cursor", "SET work_mem = '8MB'", "SELECT pg_try_advisory_lock(2)"]
    jobs = [await sender.send("pinned", [str(tmp_path), how]) for how in holds]
    jobs += [await sender.send("around_a_wait", [str(tmp_path), n]) for n in range(40)]
    await until_all_wait(tmp_path, len(jobs))
    (tmp_path / "go").touch()
    assert await results(jobs) == [True] * len(jobs)


async def test_a_task_keeps_its_session_however_it_has_changed_it(shared, sender, tmp_path):
    shared.sql(SET_TENANT)
    ways = ["function", "two statements", "callproc", "driver"]
    jobs = [await sender.send("as_tenant", [str(tmp_path), how]) for how in ways]
    await until_all_wait(tmp_path, len(ways))
    others = [await sender.send("around_a_wait", [str(tmp_path), n]) for n in range(2 * LIMIT)]
    await until_all_wait(tmp_path, len(ways) + len(others))
    (tmp_path / "go").touch()
    assert await results(jobs) == ways
    assert all(await results(others))


async def test_a_connection_is_lent_without_what_a_query_has_set_unnoticed(
    postgres_server, tmp_path
):
    deployment = Deployment(tmp_path, postgres_server, limit=1)
    deployment.sql(SET_TENANT)
    async with deployment.running(), App(broker=deployment.broker) as app:
        lender = await app.send("as_tenant", [str(tmp_path), "unnoticed"])
        await until_all_wait(tmp_path, 1)
        assert not await call(app, "query.loop", "SELECT current_setting('shop.tenant', true)")
        (tmp_path / "go").touch()
        await lender.result(20)


async def test_thread_tasks_that_wait_for_something_else_hold_up_no_other(sender, tmp_path):
    jobs = [await sender.send("wait_in_thread", [str(tmp_path), n]) for n in range(2 * LIMIT)]
    await until_all_wait(tmp_path, len(jobs))
    assert await call(sender, "query.loop", "SELECT 7") == 7
    (tmp_path / "go").touch()
    assert all(await results(jobs))


@pytest.mark.parametrize("place", ["loop", "thread"])
async def test_tasks_that_hold_every_connection_can_wait_for_others(sender, place):
    jobs = [await sender.send(f"parent.{place}") for _ in range(2 * LIMIT)]
    assert await results(jobs) == [1] * len(jobs)


async def test_a_task_that_is_stopped_leaves_no_query_and_no_thread(shared, sender):
    async def is_clean():
        return not shared.blocked() and not await call(sender, "busy_threads")

    with shared.locked() as slow_query:
        with pytest.raises(TaskFailed, match="time limit"):
            await call(sender, "limited", slow_query)
        await until(is_clean)
        # More than there are connections, so that some are revoked while they wait for one.
        jobs = [await sender.send("query.loop", [slow_query]) for _ in range(LIMIT + 2)]
        await until_state(jobs[-1], JobState.STARTED)
        await until(lambda: shared.blocked() == LIMIT)
        for job in reversed(jobs):
            await job.revoke(terminate=True)
        await until(is_clean)


async def test_a_suspended_job_holds_no_thread(sender):
    async def is_clean():
        return not await call(sender, "busy_threads")

    job = await sender.send("durable", ["kept"])
    await until_state(job, JobState.WAITING)
    await until(is_clean)
    await job.signal("go")
    assert await job.result(20) == 1


async def test_what_a_task_leaves_running_can_still_query(shared, sender, tmp_path):
    await call(sender, "leave_behind", str(tmp_path), "late")
    (tmp_path / "go").touch()
    await until(lambda: shared.sql("SELECT 1 FROM orders_order WHERE item = 'late'"))


async def test_by_default_a_full_worker_fits_postgresql_and_keeps_nothing(
    postgres_server, tmp_path
):
    deployment = Deployment(tmp_path, postgres_server)
    async with deployment.running(), App(broker=deployment.broker) as app:
        jobs = [await app.send("around_a_wait", [str(tmp_path), n]) for n in range(100)]
        await until_all_wait(tmp_path, 100)
        await until(lambda: len(deployment.sessions()) == 20)
        (tmp_path / "go").touch()
        assert all(await results(jobs))
        for place in PLACES:
            assert await call(app, f"count.{place}", "") == 0
        await until(lambda: not deployment.sessions())


async def test_more_coroutines_than_djangos_pool_has_connections(postgres_server, tmp_path):
    pool = {"pool": {"min_size": 2, "max_size": 2}}
    deployment = Deployment(tmp_path, postgres_server, OPTIONS=pool)
    async with deployment.running(), App(broker=deployment.broker) as app:
        jobs = [await app.send("around_a_wait", [str(tmp_path), n]) for n in range(20)]
        await until_all_wait(tmp_path, 20)
        (tmp_path / "go").touch()
        assert all(await results(jobs))
        await call(app, "query.loop", "SELECT pg_advisory_lock(3)")
        await until(lambda: not deployment.sql("SELECT 1 FROM pg_locks WHERE objid = 3"))
        assert "discarding" not in deployment.worker.log
        for place in PLACES * 2:
            with pytest.raises(TaskFailed, match="no_such_table"):
                await call(app, f"break_transaction.{place}", place)
            assert await call(app, f"count.{place}", place) == 0


async def test_on_sqlite_no_task_leaves_the_file_locked(tmp_path):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"

    async def is_clean():
        return not await call(app, "busy_threads")

    deployment = Deployment(tmp_path)
    async with deployment.running(), App(broker=deployment.broker) as app:
        for place in PLACES:
            with pytest.raises(TaskFailed, match="no_such_table"):
                await call(app, f"break_transaction.{place}", place)
            assert await call(app, f"count.{place}", place) == 0
        with pytest.raises(TaskFailed, match="time limit"):
            await call(app, "limited", endless)
        await until(is_clean)
