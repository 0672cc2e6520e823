"""The same tasks on Celery (`celery_app`) and on aqworker (`app`), for worker processes."""

import asyncio
import time
from pathlib import Path

import celery

from aqworker import App
from tests.support.celery_apps import celery_from_environment

celery_app = celery_from_environment()
app = App("sample")


class OutOfStock(Exception):
    pass


def on_both(function):
    celery_app.task(name=function.__name__, shared=False)(function)

    async def ported(*args, **kwargs):
        return function(*args, **kwargs)

    app.task(name=function.__name__)(ported)
    return function


@on_both
def add(x, y):
    return x + y


@on_both
def total(numbers):
    return sum(numbers)


@on_both
def echo(value):
    return value


@on_both
def fail(*args):
    raise OutOfStock(*args)


@on_both
def celery_version():
    return celery.__version__


@on_both
def note(log, *words):
    """Add a line to the file `log`."""
    with Path(log).open("a") as file:
        print(*words, file=file)


@celery_app.task(name="who", shared=False)
def who_on_celery(*trail):
    """Return the list that it is given, with the kind of worker added."""
    return [*(trail[0] if trail else ()), "celery"]


@app.task(name="who")
async def who(*trail):
    return [*(trail[0] if trail else ()), "aqworker"]


@celery_app.task(name="hold", shared=False)
def hold_on_celery(log, gate, value=None):
    """Add a line to the file `log`, and wait until the file `gate` exists."""
    note(log, value)
    while not Path(gate).exists():
        time.sleep(0.01)
    return value


@app.task(name="hold")
async def hold(log, gate, value=None):
    note(log, value)
    while not Path(gate).exists():
        await asyncio.sleep(0.01)
    return value


@celery_app.task(name="request", bind=True, shared=False)
def request(self, *fields):
    """Only on Celery: return these fields of `self.request`."""
    return {field: getattr(self.request, field) for field in fields}
