"""A project whose Celery keeps its results in Django's database, with django-celery-results."""

import pytest

from tests.support.django_project import Project, postgres_database

pytestmark = [pytest.mark.libraries, pytest.mark.slow]

CELERY = """
import os
from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
"""
TASKS = """
import asyncio
from msgspec.structs import replace
from aqworker.integrations.celery import CeleryBridge
from aqworker.integrations.celery.jobs import request_of
from aqworker.integrations.django import app
from orders.models import Order
from shop import celery_app

@app.task(name="echo")
async def echo(value):
    return value

@app.task(name="in_stock")
async def in_stock(item):
    return (await Order.objects.aget(item=item)).item

answer = CeleryBridge.answer

async def answer_after_crash(bridge, job, record):
    if job.id == "stored":  # as if a worker had died before it could count this member
        await asyncio.to_thread(lambda: celery_app.backend.mark_as_done(job.id, 2))
        job = replace(job, deaths=1)
    if job.id == "sent":  # or before it could store this result
        step = celery_app.signature(request_of(job).chain[-1])
        await asyncio.to_thread(step.apply_async, [4])
        job = replace(job, deaths=1)
    await answer(bridge, job, record)

CeleryBridge.answer = answer_after_crash
"""
CALLER = """
import time
from decimal import Decimal
from celery import chord, signature as s
from django.db import connection
from aqworker import TaskFailed
from aqworker.integrations.celery import CeleryClient
from aqworker.integrations.django import app
from orders.models import Order
from shop import celery_app

celery = CeleryClient(celery_app)

def join(*members):
    return celery.send_sync(chord(members, s("echo")))

def until(condition):
    while not condition():
        time.sleep(0.02)

assert join(s("echo", [1]), s("echo", [Decimal(2)])).result_sync(30) == [1, Decimal(2)]
try:
    join(s("echo", [1]), s("in_stock", ["nails"])).result_sync(30)
except TaskFailed as error:
    print(error.type)

connection.cursor().execute(
    "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
    "WHERE datname = current_database() AND pid != pg_backend_pid()"
)
print(join(s("echo", [1]), s("echo", [2], task_id="stored")).result_sync(30))

later = [s("echo", queue="later"), s("echo", queue="later")]
started_twice = celery.send_sync(s("echo", [4], task_id="sent") | chord(later, s("echo")))
print(celery.job("sent").result_sync(30))

# A member that fails and is replayed has ended twice, while another has yet to begin.
joined = join(s("in_stock", ["pens"], task_id="pens"), s("echo", [3], queue="later"))
until(lambda: celery.job("pens").state_sync() == "FAILURE")
Order.objects.create(item="pens")
app.job("pens").resume_sync()
until(lambda: celery.job("pens").state_sync() == "SUCCESS")
celery_app.control.add_consumer("later")
print(joined.result_sync(30), started_twice.result_sync(30))
"""


async def test_chords_and_callers_outlast_repeats_and_lost_connections(
    own_redis, postgres_server, tmp_path
):
    url, database = own_redis().url, postgres_server.url_of(postgres_server.new_database())
    project = Project(
        tmp_path,
        {"broker_url": url},
        postgres_database(database, CONN_MAX_AGE=None),
        INSTALLED_APPS=["orders", "django_celery_results", "aqworker.integrations.django"],
        CELERY_BROKER_URL=url,
        CELERY_RESULT_BACKEND="django-db",
    )
    project.write("shop/celery.py", CELERY)
    project.write("shop/__init__.py", "from .celery import app as celery_app")
    project.write("orders/tasks.py", TASKS)
    await project.migrate()
    async with project.worker("-c", "1", "--celery", "shop.celery:app"):
        output = await project.script(CALLER)
    assert output == "Order.DoesNotExist\n[1, 2]\n4\n['pens', 3] [4, 4]\n"
