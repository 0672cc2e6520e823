import pytest

from tests.support.django_tasks import BACKEND, IMMEDIATE

pytestmark = pytest.mark.libraries

WHERE = """
import os, threading
from {source}

@{decorator}
def where():
    return os.getpid(), threading.current_thread() is threading.main_thread()
"""
MUST_NOT_BE_IMPORTED = """
open("imported", "w").close()

def task(function):
    return function

@task
def steal(): ...
"""


@pytest.mark.on("redis")
async def test_a_task_anywhere_in_the_project_runs_and_a_message_imports_nothing(project):
    usual = "django.tasks import task"
    for file, source, decorator in [
        ("orders/mail/__init__.py", f"{usual}; from django.tasks.signals import *", "task"),
        ("shop/chores.py", "django import tasks", "tasks.task(executor='thread')"),
        ("lib/deep/work.py", f"{usual} as background", "background"),
        ("orders/inline.py", usual, "task(backend='immediate')"),
        ("orders/views.py", "shop.chores import tasks", "tasks.task"),
    ]:
        project.write(file, WHERE.format(source=source, decorator=decorator))
    for file in "lib/__init__.py", "lib/deep/__init__.py":
        project.write(file, "")
    project.append("orders/models.py", WHERE.format(source=usual, decorator="task"))
    project.write("shop/urls.py", "import orders.views\nurlpatterns = []\n")
    project.write("orders/broken.py", "from django.tasks import task\nimport nothing\ntask()\n")
    project.write("orders/fabfile.py", f"import django.tasks\n{MUST_NOT_BE_IMPORTED}")
    project.write("seed.py", f"import django\ndjango.setup()\nfrom {usual}\n{MUST_NOT_BE_IMPORTED}")
    project.write("orders/generated.py", f"from {usual}\nf({'1+' * 2000}1).g()\n")
    for file in "orders/tests.py", "media/upload.py":
        project.write(file, f"from {usual}\n{MUST_NOT_BE_IMPORTED}")
    project.set(
        TASKS={"default": {"BACKEND": BACKEND}, "immediate": {"BACKEND": IMMEDIATE}},
        ROOT_URLCONF="shop.urls",
    )
    async with project.worker("-c", "1", AQWORKER_TASK_UNKNOWN_GRACE="0") as worker:
        await project.check(f"""
            import lib.deep.work, orders.inline, orders.mail, orders.models, orders.views
            import shop.chores

            for module in orders.mail, orders.models, orders.views, orders.inline, lib.deep.work:
                pid, _ = finished(module.where.using(backend="default").enqueue()).return_value
                assert pid not in ({worker.pid}, os.getpid())
            assert finished(shop.chores.where.enqueue()).return_value == [{worker.pid}, False]

            for name in "orders.fabfile.steal", "orders.tasks.wait_for", "os.getpid":
                with raises(aqworker.TaskFailed, "UnknownTask"):
                    (job := app.send_sync(name)).result_sync(40)
                with raises(TaskResultDoesNotExist):
                    default_task_backend.get_result(job.id)
        """)
    assert not (project.folder / "imported").exists()
    assert "orders.broken cannot be imported" in worker.log


@pytest.mark.on("sqlite")
async def test_a_django_task_is_a_task_of_the_app_with_the_options_that_suit_it(project):
    project.append(
        "shop/settings.py",
        f"""
        from aqworker import Retry

        OPTIONS = {{
            "RETRY": Retry(2, backoff=0.01),
            "time_limit": "1 min",
            "tasks": {{"*.*echo": {{"executor": "thread", "rate_limit": "9/s"}}}},
        }}
        TASKS = {{"default": {{"BACKEND": {BACKEND!r}, "OPTIONS": OPTIONS}}}}
        """,
    )
    project.append("orders/tasks.py", "@task\nasync def whoami(): return current_job().id\n")
    project.write("bad.py", "from django.tasks import task\n@task(retry=3)\ndef f(): ...\n")
    await project.check("""
        import importlib, pickle
        import orders.tasks

        def terms(name):
            spec = app.tasks[f"orders.tasks.{name}"].spec
            return spec.executor, spec.time_limit, spec.retry.attempts, spec.rate_limit

        assert terms("jam") == ("process", 60, 2, None)
        assert terms("third_time") == ("process", 60, 3, None)
        assert terms("echo") == ("thread", None, 2, "9/s")
        assert terms("aecho") == ("loop", 60, 2, "9/s")
        assert pickle.loads(pickle.dumps(third_time)).func is third_time.func
        with raises(InvalidTask, "bad.f: retry must be a policy"):
            import bad
        os.remove("bad.py")
        with raises(InvalidTask, "declared twice"):
            task(time_limit=1)(task(wait_for).func)
        with raises(InvalidTask, "Write it with def"):
            task(lambda: None)

        with Harness(app) as harness:
            me, failed = whoami.enqueue(), jam.using(priority=-50).enqueue("coin")
            assert [each.args for each in harness.enqueued(jam.module_path)] == [("coin",)]
            harness.advance_sync(1, check=False)
            assert finished(me).return_value == me.id
            assert finished(failed).attempts == 2
            (listed,) = asyncio.run(app.jobs.list(task=jam.module_path, search="coin"))
            assert listed.id == failed.id
            again = app.job(failed.id).resume_sync()
            harness.advance_sync(1, check=False)
            assert (replayed := jam.get_result(again.id)).task == failed.task
            assert replayed.status == "FAILED"

        old = app.tasks[echo.module_path]
        importlib.reload(orders.tasks)
        assert (new := app.tasks[echo.module_path]) is not old
        assert echo.using(priority=1).enqueue() and app.tasks[echo.module_path] is new
    """)


@pytest.mark.on("sqlite")
async def test_the_system_checks_name_each_mistake(project):
    project.set(
        TASKS={
            "default": {"BACKEND": BACKEND, "OPTIONS": {"time_limt": 1}},
            "text": {"BACKEND": BACKEND, "QUEUES": "mail"},
            "even": {"BACKEND": BACKEND, "OPTIONS": {"priority_levels": 4}},
            "nested": {"BACKEND": BACKEND, "OPTIONS": {"tasks": {"*": {"retry": 3}}}},
            "list": {"BACKEND": BACKEND, "OPTIONS": []},
        }
    )
    for command in ["check"], ["aqworker", "run"]:
        said = (await project.manage(*command, status=1 if command == ["check"] else 2)).stderr
        assert "Traceback" not in said
        assert "'time_limt', which is not an option. Did you mean 'time_limit'?" in said
        assert "TASKS['text']['QUEUES'] must be a list of names" in said
        assert "must be one of 1, 3, 5, 7, 9" in said
        assert "['tasks']['*']['retry'] must be a policy" in said
        assert "TASKS['list']['OPTIONS'] must be a dict" in said
    project.set(INSTALLED_APPS=["orders"], TASKS={"default": {"BACKEND": BACKEND}})
    project.append("orders/models.py", "import orders.tasks\n")
    assert "aqworker.E101" in (await project.manage("check", status=1)).stderr
