"""A project with an App of its own, a middleware for connections and an entry module."""

import pytest

from aqworker import App
from tests.support import processes
from tests.support.django_project import Project

pytestmark = [pytest.mark.libraries, pytest.mark.slow]

FILES = {
    "shop/queue.py": """
        from django.db import close_old_connections
        from aqworker import App, Middleware

        app = App("shop", broker="sqlite:///queue.db", worker_concurrency=1, namespace="own")

        class Connections(Middleware):
            def around_run(self, job):
                close_old_connections()
                try:
                    yield
                finally:
                    close_old_connections()

        app.add_middleware(Connections())
    """,
    "shop/worker.py": """
        import os
        import django
        from django.utils.module_loading import autodiscover_modules
        from shop.queue import app as app

        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
        django.setup()
        autodiscover_modules("tasks")
    """,
    "orders/tasks.py": """
        from orders.models import Order
        from shop.queue import app

        @app.task
        def count() -> int:
            return Order.objects.count()
    """,
}


def own_project(folder, *arguments, **settings):
    project = Project(folder, *arguments, **settings)
    for name, text in FILES.items():
        project.write(name, text)
    return project


async def count(folder, namespace):
    async with App(broker=f"sqlite:///{folder}/queue.db", namespace=namespace) as app:
        return await (await app.send("orders.tasks.count")).result(40)


async def test_it_needs_no_installed_app(tmp_path):
    project = own_project(tmp_path, INSTALLED_APPS=["orders"])
    await project.migrate()
    worker = processes.WorkerProcess(["-A", "shop.worker", "run"], tmp_path / "log", project.env)
    try:
        await worker.logs("\nready\n")
        assert await count(tmp_path, "own") == 0
    finally:
        worker.kill()


async def test_once_it_is_named_it_is_the_projects_app(tmp_path):
    project = own_project(tmp_path)
    assert '{"APP": ' in (await project.manage("aqworker", "queues")).stderr
    project.append("shop/settings.py", "AQWORKER = {'app': 'shop.queue.app', 'NAMESPACE': 'new'}")
    await project.script("""
        from django.core.management import call_command
        import aqworker.integrations.django, shop.queue
        assert shop.queue.app.conf.namespace == "new"
        assert aqworker.integrations.django.app is shop.queue.app
        call_command("migrate", run_syncdb=True)
    """)
    async with project.worker():
        assert await count(tmp_path, "new") == 0


async def test_a_project_cannot_end_up_with_two_apps(tmp_path):
    project = own_project(tmp_path, {"APP": "shop.queue:app"})
    project.write("shop/__init__.py", "from aqworker.integrations.django import app")
    assert "Import it from shop.queue:app" in (await project.manage("check", status=1)).stderr
