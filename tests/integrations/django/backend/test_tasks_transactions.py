import pytest

from tests.support.django_project import postgres_database
from tests.support.django_tasks import TasksProject
from tests.support.waiting import lines, until

pytestmark = pytest.mark.libraries

IN_TRANSACTIONS = """
heard = []
def listen(task_result, **_):
    heard.append(task_result.id)
task_enqueued.connect(listen)

with transaction.atomic():
    kept = echo.enqueue("kept")
    with raises(KeyError), transaction.atomic():
        dropped = echo.enqueue("dropped")
        raise KeyError
    assert echo.get_result(kept.id).status == "READY" and not heard
    with raises(aqworker.ResultUnavailable):
        app.job(kept.id).result_sync(0)
assert heard == [kept.id]
with raises(KeyError), transaction.atomic():
    lost = echo.enqueue("lost")
    raise KeyError

assert app.job(kept.id).status_sync().args == ["kept"]
for each in dropped, lost:
    with raises(TaskResultDoesNotExist):
        each.refresh()
assert heard == [kept.id]
"""


UNSENT = """
from aqworker.integrations.django.models import UnsentTask

def is_sent(result):
    return app.job(result.id).status_sync().state == "PENDING"

def unsent(alias="default"):
    return list(UnsentTask.objects.using(alias).values_list("job_id", flat=True))

@task(executor="thread")
def note(text):
    with open("ran", "a") as file:
        file.write(text + "\\n")

@task(limit=aqworker.Limit(concurrency=1))
async def limited(text):
    note.call(text)
"""


@pytest.fixture
def project(project):
    project.append("orders/tasks.py", "import aqworker\nfrom helpers import app\n" + UNSENT)
    return project


@pytest.fixture
def two_databases(project, tmp_path):
    sqlite = {"ENGINE": "django.db.backends.sqlite3"}
    names = "default", "other"
    project.set(DATABASES={name: sqlite | {"NAME": str(tmp_path / name)} for name in names})


async def migrate(project, *aliases):
    await project.script(f"""
        from django.core.management import call_command
        for alias in {aliases}:
            call_command("migrate", database=alias, run_syncdb=True)
    """)


async def until_all_have_run(project, tmp_path, texts):
    """Wait until no row or message is left, and check that each task has run exactly once."""
    await project.check("""
        until(lambda: not unsent())
        def is_idle():
            stats = asyncio.run(app.queues.stats("default"))["default"]
            return not (stats.ready or stats.unacked)
        until(is_idle)
    """)
    await until(lambda: len(lines(tmp_path / "ran")) >= len(texts))
    assert sorted(lines(tmp_path / "ran")) == sorted(texts)


@pytest.mark.on("redis", also=["sqlite"])
async def test_on_any_database_a_task_is_sent_as_its_transaction_commits(project):
    await project.migrate()
    await project.check(IN_TRANSACTIONS)
    await project.check("""
        from django.conf import settings
        from django.core.management import call_command
        from django.test import override_settings

        call_command("makemigrations", "aqworker", "--check", "--dry-run")
        with transaction.atomic():
            result = echo.using(run_after=timezone.now() + datetime.timedelta(hours=1)).enqueue()
            assert unsent() == [result.id] and not is_sent(result)
        assert is_sent(result) and not unsent()
        assert asyncio.run(app.queues.stats("default"))["default"].delayed == 1

        at_once = {"default": settings.TASKS["default"] | {"OPTIONS": {"wait_for_commit": False}}}
        with override_settings(TASKS=at_once), transaction.atomic():
            assert is_sent(echo.enqueue())
    """)


@pytest.mark.on("redis")
async def test_a_receiver_for_every_model_hears_nothing_of_the_table_and_may_enqueue(project):
    await project.migrate()
    await project.check("""
        from unittest.mock import patch
        from django.db import connection
        from django.db.models import signals

        heard, results = [], []

        def audit(sender, **_):
            heard.append(sender)
            if len(heard) < 10:
                results.append(echo.enqueue())

        signals.post_save.connect(audit)
        signals.post_delete.connect(audit)
        with transaction.atomic():
            Order.objects.create(item="book")
        like_mysql = patch.object(type(connection.features), "can_return_rows_from_bulk_insert", 0)
        with like_mysql, transaction.atomic():
            Order.objects.create(item="pen")
        assert heard == [Order, Order], heard
        assert all(map(is_sent, results)) and not unsent()
    """)


@pytest.mark.on("redis")
@pytest.mark.timeout(300)  # for eight processes, one after another
@pytest.mark.parametrize("engine", ["sqlite", "postgresql"])
async def test_a_task_runs_once_wherever_its_sender_is_killed(project, tmp_path, request, engine):
    if engine == "postgresql":
        server = request.getfixturevalue("postgres_server")
        project.set(DATABASES={"default": postgres_database(server.url_of(server.new_database()))})
    await project.migrate()
    await project.check("""
        with transaction.atomic():
            note.enqueue("before the commit")
            os._exit(0)
    """)
    id = await project.check("""
        with transaction.atomic():
            transaction.on_commit(lambda: os._exit(0))
            print(note.using(priority=10).enqueue("after the commit").id, flush=True)
            limited.enqueue("keyed")
    """)
    await project.check("""
        from django.db import connection

        def die_at_delete(execute, sql, *more):
            return os._exit(0) if sql.startswith("DELETE") else execute(sql, *more)

        with connection.execute_wrapper(die_at_delete), transaction.atomic():
            note.enqueue("after the send")
    """)
    await project.check(f"""
        assert len(unsent()) == 3
        id = {id.strip()!r}
        for result in note.get_result(id), asyncio.run(note.aget_result(id)):
            assert (result.status, result.args) == ("READY", ["after the commit"])
    """)
    async with project.worker("-c", "1"), project.worker("-c", "1"):
        await until_all_have_run(project, tmp_path, ["after the commit", "keyed", "after the send"])


@pytest.mark.on("redis", also=["amqp+store"])
async def test_a_commit_succeeds_while_the_broker_is_down_and_a_worker_sends_its_tasks(
    proxy, project, conf, tmp_path
):
    project.set(AQWORKER=conf | {"broker_connection_timeout": 1})
    await project.migrate()
    proxy.go_down()
    await project.check("""
        import unittest

        with unittest.TestCase().assertLogs("aqworker") as logs, transaction.atomic():
            Order.objects.create(item="book")
            ids = [note.enqueue(text).id for text in "abc"]
        assert "Workers will send the committed tasks" in str(logs.output)
        assert sorted(unsent()) == sorted(ids) and Order.objects.count() == 1
    """)
    proxy.come_up()
    project.set(AQWORKER=conf)
    async with project.worker("-c", "1"):
        await until_all_have_run(project, tmp_path, "abc")


@pytest.mark.on("redis")
async def test_a_task_runs_only_if_every_open_transaction_commits(project, two_databases):
    await migrate(project, "default", "other")
    await project.check("""
        for outer, inner in ("default", "other"), ("other", "default"):
            with transaction.atomic(outer):
                with transaction.atomic(inner):
                    kept = echo.enqueue()
                    with raises(KeyError), transaction.atomic(outer):
                        dropped = [echo.enqueue()]
                        raise KeyError
                with raises(KeyError), transaction.atomic(inner):
                    dropped.append(echo.enqueue())
                    raise KeyError
                assert (unsent(outer), unsent(inner)) == ([kept.id], [])  # which no crash can lose
                assert not is_sent(kept)
            assert is_sent(kept)
            with raises(KeyError), transaction.atomic(outer):
                with transaction.atomic(inner):
                    dropped.append(echo.enqueue())
                raise KeyError
            for each in dropped:
                with raises(TaskResultDoesNotExist):
                    each.refresh()
            assert not unsent(outer) + unsent(inner)

            with transaction.atomic(outer):
                with raises(ZeroDivisionError), transaction.atomic(inner):
                    transaction.on_commit(lambda: 1 / 0, inner)  # Django drops the hooks after it
                    both = [echo.enqueue(), echo.enqueue()]
                rows = UnsentTask.objects.using(outer).order_by("id")
                assert [row.job_id for row in rows] == [each.id for each in both]
            assert all(map(is_sent, both))
    """)


@pytest.mark.on("redis")
async def test_a_database_without_the_table_is_named_before_anything_commits(
    project, two_databases, tmp_path
):
    await migrate(project, "other")
    await project.check("""
        from django.conf import settings
        from django.test import override_settings

        def waiting_for(*aliases):
            options = {"OPTIONS": {"wait_for_commit": aliases}}
            return override_settings(TASKS={"default": settings.TASKS["default"] | options})

        missing = aqworker.ImproperlyConfigured, "manage.py migrate --database default"
        with transaction.atomic():
            with raises(*missing):
                note.enqueue("alone")
            with transaction.atomic("other"), raises(*missing):
                note.enqueue("beside another")
        with waiting_for("typo"), raises(aqworker.ImproperlyConfigured, "not one of DATABASES"):
            note.enqueue("with a typo")
        with waiting_for("other"), transaction.atomic(), transaction.atomic("other"):
            transaction.on_commit(lambda: os._exit(0), "other")
            note.enqueue("left out")
    """)
    async with project.worker("-c", "1") as worker:
        assert await until(lambda: lines(tmp_path / "ran"), 40) == ["left out"]
        assert "aqworker_unsenttask" not in worker.log


@pytest.mark.on("postgres", "redis")
async def test_with_an_outbox_a_task_survives_a_crash_right_after_the_commit(
    database, conf, tmp_path
):
    project = TasksProject(tmp_path, conf, postgres_database(database))
    await project.check(IN_TRANSACTIONS)
    id = await project.check("""
        with transaction.atomic():
            transaction.on_commit(lambda: os._exit(0))
            print(aecho.using(priority=-1).enqueue("survivor").id, flush=True)
    """)
    async with project.worker("-c", "1"):
        await project.check(f"""
            assert finished(aecho.get_result({id.strip()!r})).return_value == [["survivor"], {{}}]
        """)


@pytest.mark.on("postgres")
async def test_a_transaction_in_another_database_than_the_brokers_is_waited_for(project):
    await project.migrate()
    await project.check(IN_TRANSACTIONS)


@pytest.mark.on("sqlite")
async def test_in_a_testcase_the_harness_runs_what_the_code_under_test_commits(project):
    project.write(
        "orders/tests.py",
        """
        from django.test import TestCase
        from helpers import *
        from orders.tasks import *

        class Orders(TestCase):
            def test_counting(self):
                with Harness(app) as harness:
                    outside = echo.enqueue()
                    with transaction.atomic():
                        Order.objects.create(item="book")
                        inside = count_orders.enqueue()
                    with raises(KeyError), transaction.atomic():
                        jam.enqueue("rolled back")
                        raise KeyError
                    harness.drain_sync()
                    assert echo.get_result(outside.id).status == "SUCCESSFUL"
                    assert count_orders.get_result(inside.id).return_value == 1

            def test_without_a_harness_the_commit_hooks_send(self):
                with self.captureOnCommitCallbacks(execute=True), transaction.atomic():
                    result = echo.enqueue()
                assert is_sent(result) and not unsent()
        """,
    )
    assert "Ran 2 tests" in (await project.manage("test", "orders")).stderr
