"""A project that has Celery too, set up as Celery's own guide for Django says."""

import pytest

from tests.support.django_project import Project

pytestmark = [pytest.mark.libraries, pytest.mark.slow]

CELERY = """
import os
from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
"""
TASKS = """
from celery import shared_task
from aqworker.integrations.django import app
from orders.models import Order

@shared_task
def place(item):
    raise AssertionError("only a Celery worker runs this one")

@app.task(name="orders.tasks.place")
def place_here(item: str) -> int:
    return Order.objects.create(item=item).id
"""


async def test_the_worker_runs_what_a_shared_task_sends(own_redis, tmp_path):
    url = own_redis().url
    project = Project(tmp_path, CELERY_BROKER_URL=url, CELERY_RESULT_BACKEND=url)
    project.write("shop/celery.py", CELERY)
    project.write("shop/__init__.py", "from .celery import app as celery_app")
    project.write("orders/tasks.py", TASKS)
    await project.migrate()
    async with project.worker("-c", "1", "--celery", "shop.celery:app"):
        output = await project.script("""
            from orders.tasks import place, place_here
            print(place.delay("book").get(40), place_here.enqueue_sync("pen").result_sync(40))
        """)
    assert output == "1 2\n"
