"""A Django project whose tasks are those of `django.tasks`."""

import textwrap

from tests.support.django_project import Project

BACKEND = "aqworker.integrations.django.backend.AqworkerBackend"
IMMEDIATE = "django.tasks.backends.immediate.ImmediateBackend"

TASKS = """
import asyncio, os, threading, time
from django.tasks import task
from aqworker import Retry, current_job
from orders.models import Order

class Till:
    class Jammed(Exception): ...

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)

@task
def echo(*args, **kwargs):
    return args, kwargs

@task
async def aecho(*args, **kwargs):
    return args, kwargs

@task
def hold(gate):
    wait_for(gate)

@task
def jam(text):
    raise Till.Jammed(text)

@task
async def ajam(text):
    raise Till.Jammed(text)

@task(takes_context=True, retry=Retry(3, backoff=0.01))
def third_time(context, lucky=True):
    if context.attempt < 3 or not lucky:
        raise Till.Jammed(f"attempt {context.attempt}")
    return [each.exception_class_path for each in context.task_result.errors]

@task
def count_orders():
    return Order.objects.count()
"""
HELPERS = """
import asyncio, contextlib, datetime, json, os, pathlib, sys, threading, time
from django.db import transaction
from django.tasks import *
from django.tasks.exceptions import *
from django.tasks.signals import *
from django.utils import timezone
import aqworker
from aqworker.integrations.django import app
from aqworker.testing import Harness

def until(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline, "gave up"
        time.sleep(0.01)

def finished(result):
    until(lambda: result.refresh() or result.is_finished)
    return result

@contextlib.contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")
"""


class TasksProject(Project):
    def __init__(self, folder, aqworker=None, database=None, **settings):
        usual = {"TASKS": {"default": {"BACKEND": BACKEND}}, "USE_TZ": True}
        super().__init__(folder, aqworker, database, **usual | settings)
        self.write("orders/tasks.py", TASKS)
        self.write("helpers.py", HELPERS)

    def set(self, **settings):
        self.append("shop/settings.py", "".join(f"{k} = {v!r}\n" for k, v in settings.items()))

    def set_backend(self, **entries):
        self.set(TASKS={"default": {"BACKEND": BACKEND, **entries}})

    async def check(self, code):
        """Run a script that has the helpers and the tasks, and whose assertions must hold."""
        names = "from helpers import *\nfrom orders.tasks import *\n"
        self.write("check.py", names + textwrap.dedent(code))  # a file, so errors show their lines
        return await self.script("import runpy; runpy.run_path('check.py', run_name='check')")
