"""The set-up in the docs works in a real Django project."""

import pytest

from tests.support import processes
from tests.support.django_project import Project, postgres_database
from tests.support.examples import Examples
from tests.support.waiting import until

pytestmark = [pytest.mark.libraries, pytest.mark.slow]

PAGE = (processes.ROOT / "docs/django.md").read_text()
URLS = """
from django.urls import path
from orders import views
urlpatterns = [path("<view>", lambda request, view: getattr(views, view)(request))]
"""
TAKE_FROM_STOCK = """
from django.db import transaction
def take_from_stock(self):
    if self.item == "raises":
        raise LookupError("out of stock")
    if self.item == "rolls back":
        transaction.set_rollback(True)
Order.take_from_stock = take_from_stock
"""
VISIT = """
from django.db import connection
from django.test import Client
browser = Client(raise_request_exception=False)
for atomic_requests, view in [
    (False, "place"), (False, "place_on_any_database"), (True, "place"), (True, "place_in_request")
]:
    connection.settings_dict["ATOMIC_REQUESTS"] = atomic_requests
    for item, status in {"raises": 500, "rolls back": 200, "book": 200}.items():
        assert browser.post(f"/{view}", {"item": item}).status_code == status
"""
OUTCOME = """
from orders.tasks import app, count_confirmed
print(count_confirmed.enqueue_sync().result_sync(30))
"""


async def test_a_views_task_runs_only_if_its_order_commits(postgres_server, tmp_path):
    name = postgres_server.new_database()
    web = {"ALLOWED_HOSTS": ["*"], "ROOT_URLCONF": "shop.urls", "INSTALLED_APPS": ["orders"]}
    project = Project(tmp_path, database=postgres_database(postgres_server.url_of(name)), **web)
    project.write("shop/urls.py", URLS)
    project.append("orders/models.py", TAKE_FROM_STOCK)
    page = Examples(PAGE, tmp_path, "py", DJANGO_SETTINGS_MODULE="shop.settings")
    assert page.start == ["python", "manage.py", "aqworker", "run"]

    def orders():
        return postgres_server.call("SELECT item, confirmed FROM orders_order", database=name)

    await project.migrate()
    async with project.worker("-c", "1") as worker:
        await project.script(VISIT)
        await until(lambda: orders() == [("book", True)] * 4)
        assert await project.script(OUTCOME) == "4\n"
        queues, jobs, tests = [await page.run(*command) for command in page.commands]
        assert "DoesNotExist" not in worker.log  # as it would be for a task with no order
    assert "orders.tasks.confirm" in jobs
    assert "default" in queues
    assert "Found 1 test" in tests
