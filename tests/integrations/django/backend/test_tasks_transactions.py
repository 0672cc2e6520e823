import pytest

from tests.support.django_project import postgres_database
from tests.support.django_tasks import TasksProject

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


@pytest.mark.on("redis")
async def test_on_any_database_a_task_waits_for_the_commit(project):
    sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    project.set(DATABASES={"default": sqlite, "other": sqlite})
    await project.check(IN_TRANSACTIONS)
    await project.check("""
        from django.conf import settings
        from django.test import override_settings

        def is_sent(result):
            return app.job(result.id).status_sync().state == "PENDING"

        with transaction.atomic("other"):
            with transaction.atomic():
                both = echo.enqueue()
            assert not is_sent(both)
        assert is_sent(both)

        at_once = {"default": settings.TASKS["default"] | {"OPTIONS": {"wait_for_commit": False}}}
        with override_settings(TASKS=at_once), transaction.atomic():
            assert is_sent(echo.enqueue())
    """)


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
        """,
    )
    assert "Ran 1 test" in (await project.manage("test", "orders")).stderr
