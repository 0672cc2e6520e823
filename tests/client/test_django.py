"""The set-up in the docs works in a real Django project."""

import re
import sys

import pytest

from tests.support import processes

PAGE = (processes.ROOT / "docs/django.md").read_text()
PROJECT = {
    "shop/settings.py": """
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "test", ["*"], "shop.urls"
INSTALLED_APPS, DEFAULT_AUTO_FIELD = ["orders"], "django.db.models.AutoField"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}
""",
    "shop/urls.py": """
from django.urls import path
from orders.views import place
urlpatterns = [path("", place)]
""",
    "orders/models.py": """
from django.db import models
class Order(models.Model):
    confirmed = models.BooleanField(default=False)
""",
    "orders/apps.py": """
from django.apps import AppConfig
class Orders(AppConfig):
    name = "orders"
    def ready(self):
        import orders.tasks
""",
    "orders/__init__.py": "",
    "shop/__init__.py": "",
    **dict(re.findall(r"```py\n# (\S+)\n(.*?)```", PAGE, re.DOTALL)),
}
PROJECT["orders/tasks.py"] += """
@app.task
def count() -> int:
    return Order.objects.count()
"""
VISIT = """
import asyncio, django
django.setup()
from django.core.management import call_command
from django.test import Client
from orders.models import Order
from shop.queue import app
call_command("migrate", run_syncdb=True, verbosity=0)
job = app.job(Client().post("/").json()["job"])
assert asyncio.run(job.result(30)) == 1 and Order.objects.get().confirmed
assert asyncio.run(app.tasks["orders.tasks.count"].enqueue_sync().result(30)) == 1
"""


@pytest.mark.slow
async def test_a_view_enqueues_after_its_commit_and_the_task_uses_the_orm(tmp_path):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    env = processes.environment()
    worker = processes.WorkerProcess(["-A", "shop.worker", "run"], tmp_path / "worker.log", env)
    try:
        await worker.logs("\nready\n")
        env |= {"DJANGO_SETTINGS_MODULE": "shop.settings"}
        done = await processes.run(sys.executable, "-c", VISIT, cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stderr
    finally:
        worker.kill()
