"""The setting AQWORKER, in fresh interpreters, since Django is set up once in a process."""

import json
import sys

import pytest

from tests.support.django_project import Project, postgres_database

pytestmark = [pytest.mark.libraries, pytest.mark.slow]

NOWHERE = "postgresql://ann@127.0.0.1:1/shop"
"""Nothing connects to it."""
TASKS = """
from aqworker.integrations.django import app
from orders.models import Order

@app.task(queue="slow", hide_arguments=True)
def count(item: str) -> int:
    return Order.objects.filter(item=item).count()

@app.task
async def acount(item: str) -> int:
    return await Order.objects.filter(item=item).acount()
"""


async def test_keys_are_read_as_people_type_them_and_follow_overrides(tmp_path):
    typed = {" Task_Time_Limit": "5 min", "namespace": "code", "BROKER": None, "IMPORTS": "json"}
    project = Project(tmp_path, typed)
    project.write("shop/__init__.py", "from aqworker.integrations.django import app")
    project.append("shop/settings.py", "import os; os.environ['AQWORKER_RESULT_EXPIRES'] = '7'")
    await project.script(
        """
        from django.test import override_settings
        from aqworker.testing import Harness
        from shop import app
        conf = app.conf
        assert (conf.task_time_limit, conf.namespace, conf.result_expires) == (300, "code", 7)
        assert conf.broker_url.endswith("variable.db") and "json" in conf.imports
        conf.task_max_crashes = 9
        with override_settings(AQWORKER={"TASK_DEFAULT_QUEUE": "other"}):
            assert (conf.task_default_queue, conf.task_time_limit) == ("other", None)
            assert (conf.namespace, conf.task_max_crashes) == ("variable", 9)
        assert (conf.task_default_queue, conf.namespace) == ("default", "code")
        with Harness(app):
            private = conf.broker
            with override_settings(AQWORKER={"BROKER_URL": "sqlite:///real.db", "HISTORY": "no"}):
                assert (conf.broker, conf.history) == (private, False)
            assert (conf.broker, conf.history) == (private, True)
        """,
        AQWORKER_NAMESPACE="variable",
        AQWORKER_BROKER_URL="sqlite:///variable.db",
    )


async def test_a_mistake_fails_the_check_and_any_use_of_the_app(tmp_path):
    mistakes = {
        "AQWORKER['BROKR_URL'] is not a setting. Did you mean 'BROKER_URL'?": {"BROKR_URL": "x"},
        "Did you mean 'STORE_URL'?": {"CELERY_RESULT_BACKEND": "x"},
        "AQWORKER['TASK_TIME_LIMIT'] ": {"task_time_limit": "soon"},
        "gives BROKER_URL twice": {"broker": "sqlite:///a", "BROKER_URL": "sqlite:///b"},
        "AQWORKER['BROKER_URL'] ": {"BROKER_URL": "rediz://:hunter2@127.0.0.1:1"},
        "must be a dict, not str": "redis://:hunter2@127.0.0.1:1",
        "must be one of DATABASES: 'default'": {"DATABASE": "main"},
        "needs PostgreSQL": {"DATABASE": "default"},
        "AQWORKER['DATABASE_CONNECTIONS'] ": {"DATABASE_CONNECTIONS": 0},
    }
    output = await Project(tmp_path).script(f"""
        import json
        from django.conf import settings
        from django.core.checks import run_checks
        from aqworker import ImproperlyConfigured
        from aqworker.integrations.django import app
        for settings.AQWORKER in {list(mistakes.values())}:
            [error] = run_checks()
            try:
                app.send_sync("anything")
            except ImproperlyConfigured as raised:
                print(json.dumps([error.id, error.msg, str(raised)]))
    """)
    for expected, line in zip(mistakes, output.splitlines(), strict=True):
        id, checked, raised = json.loads(line)
        assert (id, raised) == ("aqworker.E001", checked)
        assert expected in checked
    assert "hunter2" not in output
    assert not (tmp_path / ".aqworker").exists()


async def test_without_settings_nothing_is_sent(tmp_path):
    code = "from aqworker.integrations.django import app; app.send_sync('anything')"
    done = await Project(tmp_path).run(sys.executable, "-c", code, status=1)
    assert "DJANGO_SETTINGS_MODULE" in done.stderr.splitlines()[-1]
    assert not (tmp_path / ".aqworker").exists()


async def test_djangos_database_does_each_job_that_no_other_server_has(tmp_path):
    options = {"sslmode": "require", "pool": True, "isolation_level": 3, "assume_role": "owner"}
    database = postgres_database(NOWHERE, PASSWORD="hunter2 @/&+%#", OPTIONS=options)
    await Project(tmp_path, {"DATABASE": "default"}, database).script("""
        from django.test import override_settings
        from aqworker.config.urls import parse_url
        from aqworker.integrations.django import app
        conf = app.conf
        ours = parse_url(
            "postgresql://ann:hunter2%20%40%2F%26%2B%25%23@127.0.0.1:1/shop"
            "?sslmode=require&options=-c%20role%3Downer"
        )
        assert conf.broker == conf.store == conf.outbox == ours
        assert "hunter2" not in repr(conf) + repr(app)
        for scheme, store in {"redis": "redis", "amqp": "postgres"}.items():
            broker = f"{scheme}://127.0.0.1:1"
            with override_settings(AQWORKER={"DATABASE": "default", "BROKER_URL": broker}):
                assert (conf.broker, conf.outbox) == (parse_url(broker), ours)
                assert conf.store.driver == store
    """)


async def test_a_sender_imports_tasks_only_to_know_one_by_name(tmp_path):
    project = Project(tmp_path)
    project.write("orders/tasks.py", TASKS)
    await project.script("""
        import sys
        from aqworker.integrations.django import app
        assert "orders.tasks" not in sys.modules
        os.chdir("orders")
        status = app.send_sync("orders.tasks.count", ["secret"]).status_sync()
        assert status.queue == "slow", status
    """)
    assert (tmp_path / ".aqworker/queue.db").exists()


@pytest.mark.parametrize("parallel", ["1", "2"])
async def test_a_test_run_stays_in_the_test_database(postgres_server, tmp_path, parallel):
    name = postgres_server.new_database()
    database = postgres_database(postgres_server.url_of(name), CONN_MAX_AGE=None)
    project = Project(tmp_path, {"DATABASE": "default", "WORKER_CONCURRENCY": 1}, database)
    project.write("orders/tasks.py", TASKS)
    project.write(
        "orders/tests.py",
        """
        import asyncio
        from django.db import connection, transaction
        from django.test import TestCase, TransactionTestCase
        from aqworker.testing import Harness
        from orders.models import Order
        from orders.tasks import acount, app, count

        class Committed(TransactionTestCase):
            def test_a_real_worker(self):
                first = count.enqueue_sync("book")  # before Django has connected
                with transaction.atomic():
                    Order.objects.create(item="book")
                    second = acount.options(transaction=connection).enqueue_sync("book")
                async def work():
                    async with app, app.worker():
                        return [await each.result(40) for each in (first, second)]
                self.assertEqual(asyncio.run(work()), [1, 1])

        class Wrapped(TestCase):
            def test_the_harness(self):
                Order.objects.create(item="pen")
                with Harness(app) as harness:
                    jobs = [task.enqueue_sync("pen") for task in (count, acount) * 2]
                    harness.drain_sync()
                    self.assertEqual([each.result_sync() for each in jobs], [1] * 4)
                self.assertEqual(Order.objects.count(), 1)

            async def test_the_harness_in_an_async_test(self):
                await Order.objects.acreate(item="ink")
                async with Harness(app) as harness:
                    job = await acount.enqueue("ink")
                    await harness.drain()
                    self.assertEqual(await job.result(), 1)
                self.assertEqual(await Order.objects.acount(), 1)
        """,
    )
    done = await project.manage("test", "--noinput", "--parallel", parallel)
    assert "Ran 3 tests" in done.stderr
    left = postgres_server.call("SELECT datname FROM pg_database WHERE datname ~ %s", name)
    assert left == [(name,)]
    assert not postgres_server.call(
        "SELECT 1 FROM pg_namespace WHERE nspname = 'aqworker'", database=name
    )


async def test_a_test_run_that_creates_no_database_sends_nothing_to_the_real_one(
    postgres_server, tmp_path
):
    name = postgres_server.new_database()
    database = postgres_database(postgres_server.url_of(name))
    project = Project(tmp_path, {"DATABASE": "default"}, database)
    project.write(
        "orders/tests.py",
        f"""
        from django.test import SimpleTestCase
        from aqworker.integrations.django import app

        class WithoutDatabase(SimpleTestCase):
            def test_an_enqueue(self):
                with self.assertRaisesRegex(Exception, "test_{name}"):
                    app.send_sync("anything")
        """,
    )
    assert "Ran 1 test" in (await project.manage("test")).stderr
