"""Under a harness, a task counts and runs if and only if its transaction has committed."""

import contextlib
import importlib
import sys

import psycopg
import pytest
from django import db
from django.db import transaction
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from aqworker import App, Debounce, InvalidArgument
from aqworker.testing import Harness
from tests.support import processes
from tests.support.commits import Scenarios
from tests.support.libraries import ON_POSTGRES, ON_SQLITE, django_on, engine_for
from tests.support.servers import free_port


@pytest.fixture
def aqworker_app():
    return App(broker=f"postgresql://127.0.0.1:{free_port()}/production")


@pytest.fixture
def scenarios(harness):
    return Scenarios(harness.app)


@pytest.fixture
def send(scenarios):
    return lambda to, label: scenarios.note.options(transaction=to).enqueue_sync(label)


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/shop.db"


def labels(harness):
    return [job.args[0] for job in harness.enqueued("note")]


async def play_and_drain(harness, scenarios, connect):
    async with connect as connected:
        await scenarios.play(connected)
    before = labels(harness)
    await harness.drain()
    assert before == labels(harness)
    assert sorted(before) == sorted(scenarios.ran)
    assert [label for label in before if label in scenarios.kept] == list(scenarios.kept)
    await scenarios.check_results()


@pytest.mark.parametrize("library", ON_POSTGRES)
async def test_it_follows_each_library_on_postgres(harness, scenarios, postgres_server, library):
    await play_and_drain(harness, scenarios, ON_POSTGRES[library](postgres_server.url))


async def test_keyed_jobs_keep_their_order_and_are_debounced(harness, postgres_server):
    ran = []

    @harness.app.task(name="note")
    async def note(label: str) -> str:
        ran.append(label)
        return label

    ordered = note.options(ordered_by="key")
    debounced = note.options(debounce=Debounce("doc", wait=60))
    async with await psycopg.AsyncConnection.connect(postgres_server.url) as connection:
        await ordered.options(transaction=connection).enqueue("first")
        burst = [await debounced.options(transaction=connection).enqueue(each) for each in "ab"]
    await ordered.enqueue("second")
    burst.append(await debounced.enqueue("c"))
    await harness.drain()
    assert ran == ["first", "second"]
    await harness.advance(60)
    assert ([await job.result() for job in burst], ran[2:]) == (["c"] * 3, ["c"])


@pytest.mark.parametrize("library", ON_SQLITE)
async def test_it_follows_each_orm_on_sqlite(harness, scenarios, sqlite_url, library):
    await play_and_drain(harness, scenarios, ON_SQLITE[library](sqlite_url))


@pytest.mark.parametrize("library", ["asyncpg", "psycopg2", "Session", "AsyncSession", "Django"])
async def test_a_commit_that_fails_or_follows_an_error_commits_no_task(
    harness, scenarios, postgres_server, library
):
    table = "CREATE TEMP TABLE twice (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)"
    async with ON_POSTGRES[library](postgres_server.url) as connected:
        async with connected.block():
            await connected.enqueue(scenarios.note.call("error swallowed"))
            with pytest.raises(Exception, match="division by zero"):
                await connected.execute("SELECT 1 / 0")

        async def commit_twins():
            async with connected.block():
                await connected.enqueue(scenarios.note.call("commit refused"))
                await connected.execute(table)
                await connected.execute("INSERT INTO twice VALUES (1), (1)")

        with pytest.raises(Exception, match="duplicate key"):
            await commit_twins()
    assert not harness.enqueued()


def test_with_autocommit_a_task_counts_at_once(harness, send, postgres_server):
    url = postgres_server.url
    with (
        psycopg.connect(url, autocommit=True) as bare,
        Session(engine_for(url, "psycopg").execution_options(isolation_level="AUTOCOMMIT")) as orm,
        django_on(url) as django,
    ):
        send(bare, "bare"), send(orm, "orm"), send(django, "django")
        assert labels(harness) == ["bare", "orm", "django"]


@pytest.mark.parametrize("mode", ["create_savepoint", "rollback_only"])
def test_the_commit_of_a_session_in_a_tests_transaction_counts(harness, send, sqlite_url, mode):
    with engine_for(sqlite_url, "pysqlite").connect() as connection:
        connection.begin()
        with Session(connection, join_transaction_mode=mode) as session:
            with session.begin_nested():
                send(session, "kept")
            assert not harness.enqueued()
            session.commit()
            assert labels(harness) == ["kept"]
            send(session, "undone")
            session.rollback()
            session.commit()
    assert labels(harness) == ["kept"]


def test_djangos_manual_savepoints_commits_and_failing_hooks(harness, send, sqlite_url):
    with django_on(sqlite_url) as connection:
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            send(connection, "after a hook that raises")
            savepoint = connection.savepoint()
            send(connection, "undone")
            transaction.savepoint_rollback(savepoint)
        transaction.set_autocommit(False)
        send(connection, "by hand")
        assert len(harness.enqueued()) == 1
        transaction.commit()
    assert labels(harness) == ["after a hook that raises", "by hand"]


def test_an_invalid_call_and_a_broken_transaction_raise(harness, send, sqlite_url):
    with django_on(sqlite_url) as connection, transaction.atomic():
        with pytest.raises(InvalidArgument, match="label"):
            send(connection, 7)
        transaction.set_rollback(True)
        with pytest.raises(db.ProgrammingError, match="until the end of the 'atomic' block"):
            send(connection, "too late")


def test_a_drain_runs_what_its_own_tasks_commit(harness, scenarios, sqlite_url):
    @harness.app.task
    async def place() -> None:
        async with AsyncSession(engine_for(sqlite_url, "aiosqlite")) as session, session.begin():
            await scenarios.note.options(transaction=session).enqueue("from a coroutine")

    @harness.app.task
    def ship() -> None:
        with engine_for(sqlite_url, "pysqlite").begin() as connection:
            scenarios.note.options(transaction=connection, countdown=60).enqueue_sync("delayed")

    place.enqueue_sync(), ship.enqueue_sync()
    harness.drain_sync()
    assert scenarios.ran == ["from a coroutine"]
    harness.advance_sync(61)
    assert scenarios.ran == ["from a coroutine", "delayed"]


async def test_a_background_worker_starts_a_task_after_its_commit(harness, scenarios, sqlite_url):
    async with harness.worker(), ON_SQLITE["AsyncSession"](sqlite_url) as connected:
        async with connected.block():
            job = await connected.enqueue(scenarios.note.call("soon"))
        assert await job.result(20) == "soon"


def test_a_job_whose_id_was_taken_before_its_commit_runs_after_that_job(
    harness, scenarios, sqlite_url
):
    with engine_for(sqlite_url, "pysqlite").begin() as connection:
        scenarios.note.options(transaction=connection, id="7").enqueue_sync("second")
        scenarios.note.options(id="7", countdown=60).enqueue_sync("first")
    harness.drain_sync()
    assert not scenarios.ran
    harness.advance_sync(61)
    assert scenarios.ran == ["first", "second"]


def test_it_leaves_a_connection_as_it_found_it(aqworker_app, sqlite_url):
    with django_on(sqlite_url), transaction.atomic():
        before = set(vars(db.connections["default"]))
        with Harness(aqworker_app):
            Scenarios(aqworker_app).note.options(transaction="default").enqueue_sync("")
        assert not {"savepoint", "_commit"} & set(vars(db.connections["default"])) - before


def test_django_need_not_be_configured_just_because_its_test_tools_are_imported(harness, scenarios):
    importlib.import_module("django.test")
    scenarios.note.enqueue_sync("plain")
    harness.drain_sync()
    assert scenarios.ran == ["plain"]


TEST_CASE = """
import django, unittest
from django.conf import settings
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}})
django.setup()
from django.db import close_old_connections, connection, models, transaction
from django.test import TestCase, utils
from aqworker import App
from aqworker.testing import Harness

class Order(models.Model):
    id = models.AutoField(primary_key=True)
    confirmations = models.IntegerField(default=0)
    class Meta:
        app_label = "shop"

app = App("shop")

@app.task(executor="thread")
def confirm(id: int, again: bool = False) -> None:
    close_old_connections()
    with transaction.atomic():
        Order.objects.filter(id=id).update(confirmations=models.F("confirmations") + 1)
        if again:
            sender.enqueue_sync(id)

sender = confirm.options(transaction=connection)

class Orders(TestCase):
    def setUp(self):
        self.harness = self.enterContext(Harness(app))

    def sent(self):
        return [job.args[0] for job in self.harness.enqueued()]

    def test_the_outermost_block_of_the_code_under_test_commits(self):
        with self.captureOnCommitCallbacks() as callbacks, transaction.atomic():
            with transaction.atomic():
                job = sender.enqueue_sync(1)
            assert self.sent() == []
        assert self.sent() == [1] and job.status_sync().state == "PENDING" and not callbacks
        with transaction.atomic():
            sender.enqueue_sync(2)
            transaction.set_rollback(True)
        sender.enqueue_sync(3)
        with transaction.atomic(savepoint=False):
            sender.enqueue_sync(4)
            assert self.sent() == [1, 3]
        assert self.sent() == [1, 3, 4]

    def test_tasks_see_the_tests_rows(self):
        order = Order.objects.create()
        for _ in range(10):
            sender.enqueue_sync(order.id, again=True)
        self.harness.drain_sync()
        assert Order.objects.get().confirmations == 20

utils.setup_databases(verbosity=0, interactive=False)
with connection.schema_editor() as editor:
    editor.create_model(Order)
unittest.main()
"""


@pytest.mark.slow
async def test_djangos_test_case_which_never_commits(tmp_path):
    (tmp_path / "orders.py").write_text(TEST_CASE)
    done = await processes.run(sys.executable, "orders.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Ran 2 tests" in done.stderr
