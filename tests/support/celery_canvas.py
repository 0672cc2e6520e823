"""Tasks for tests of answering Celery's callers, on Celery (`celery_app`) and on aqworker (`app`).

Tests route the tasks whose names begin with `old.` to a queue that only Celery's worker takes.
"""

import os

from msgspec import Raw
from msgspec.structs import replace

from aqworker import App
from aqworker.integrations.celery.bridge import CeleryBridge
from aqworker.integrations.celery.jobs import request_of
from tests.support import celery_sample as sample
from tests.support.celery_apps import celery_from_environment

celery_app = celery_from_environment()
app = App("canvas")

ROUTES = {"old.*": {"queue": "old"}}


def _as_coroutine(function):
    async def ported(*args):
        return function(*args)

    return ported


for each in sample.add, sample.total, sample.echo, sample.fail, sample.note:
    celery_app.task(name=f"old.{each.__name__}", shared=False)(each)
    app.task(name=each.__name__)(_as_coroutine(each))


@celery_app.task(name="old.report", shared=False)
def report(request, error, traceback, log):
    sample.note(log, request.id, type(error).__name__, *error.args)


@app.task(name="in_pool.fail")
def fail_in_pool(*args):
    raise sample.OutOfStock(*args)


@app.task(name="in_pool.fail_once")
def note_and_fail(log, *args):
    sample.note(log, "ran")
    raise sample.OutOfStock(*args)


@app.task(name="in_pool.die")
def die():
    os._exit(3)


async def start(site, work, **options):
    """Send a signature or a canvas, and return its result's handle."""

    def send():
        site.app.set_current()
        return work.apply_async(**options)

    return await site.call(send)


async def outcome(site, result):
    """Wait for one task, whatever became of those before it. Return its state and its result."""
    result = await site.call(site.app.AsyncResult, result if isinstance(result, str) else result.id)
    value = await site.get(result, propagate=False)
    return result.state, value


def answer_twice(answer):
    """Wrap a bridge's `answer`, as if each worker died before its ack and the job ran again.

    The second run of a member of a producer's own chord has another result, as a task's may.
    """

    async def twice(*args):
        *bridge, message, record = args
        await answer(*bridge, message, record)
        if (request := request_of(message)).chord and request.parent_id is None and record.result:
            record = replace(record, result=Raw(b"1000"))
        await answer(*bridge, replace(message, deaths=1), record)

    return twice


if celery_app.conf.get("answer_twice"):
    CeleryBridge.answer = answer_twice(CeleryBridge.answer)
