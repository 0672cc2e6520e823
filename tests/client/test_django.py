"""The set-up in the docs works in a real Django project."""

import pytest

from tests.support import processes
from tests.support.examples import Examples

PAGE = (processes.ROOT / "docs/django.md").read_text()
REST_OF_PROJECT = {
    "shop/settings.py": """
import os, urllib.parse
url = urllib.parse.urlsplit(os.environ["DATABASE_URL"])
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "test", ["*"], "shop.urls"
INSTALLED_APPS, DEFAULT_AUTO_FIELD = ["orders"], "django.db.models.AutoField"
DATABASES = {"default": {
    "ENGINE": "django.db.backends.postgresql",
    "HOST": url.hostname, "PORT": url.port, "USER": url.username, "NAME": url.path[1:],
}}
""",
    "shop/urls.py": """
from django.urls import path
from orders import views
urlpatterns = [path("<view>", lambda request, view: getattr(views, view)(request))]
""",
    "orders/models.py": """
from django.db import models, transaction
class Order(models.Model):
    item = models.TextField()
    confirmed = models.BooleanField(default=False)
    def take_from_stock(self):
        if self.item == "raises":
            raise LookupError("out of stock")
        if self.item == "rolls back":
            transaction.set_rollback(True)
""",
    "orders/apps.py": """
from django.apps import AppConfig
class Orders(AppConfig):
    name = "orders"
    def ready(self):
        import orders.tasks
""",
    "orders/tasks.py": """
@app.task
def count() -> int:
    return Order.objects.count()
""",
    "orders/__init__.py": "",
    "shop/__init__.py": "",
}
VISIT = """
import os, django
os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
django.setup()
from django.core.management import call_command
from django.db import connection
from django.test import Client
from orders.tasks import count
call_command("migrate", run_syncdb=True, verbosity=0)
browser = Client(raise_request_exception=False)
for atomic_requests, view in [
    (False, "place"), (False, "place_on_any_database"), (True, "place"), (True, "place_in_request")
]:
    connection.settings_dict["ATOMIC_REQUESTS"] = atomic_requests
    for item, status in {"raises": 500, "rolls back": 200, "book": 200}.items():
        assert browser.post(f"/{view}", {"item": item}).status_code == status
assert count.enqueue_sync().result_sync(30) == 4
"""


@pytest.mark.slow
@pytest.mark.libraries
async def test_a_views_task_runs_only_if_its_order_commits(postgres_server, tmp_path):
    database = postgres_server.new_database()
    project = Examples(PAGE, tmp_path, "py", DATABASE_URL=postgres_server.url_of(database))
    for name, text in REST_OF_PROJECT.items():
        with (tmp_path / name).open("a") as file:
            file.write(text)
    async with project.worker():
        await project.run("python", "-c", VISIT)
        assert await project.dead_letters_when_idle() == 0  # a task with no order would be one
    orders = postgres_server.call("SELECT item, confirmed FROM orders_order", database=database)
    assert orders == [("book", True)] * 4
