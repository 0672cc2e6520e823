"""Canvases whose steps pass between a Celery worker and ours, in several versions of Celery."""

import asyncio

import pytest

from tests.support import celery_canvas
from tests.support.waiting import lines, until

pytestmark = pytest.mark.libraries

MODULE = celery_canvas.__name__

_PRODUCER = """
from tests.support.celery_sample import OutOfStock
ours, old = (lambda name, *args: s(name, args)), (lambda name, *args: s(f"old.{name}", args))
def end(result):
    value = result.get(40, propagate=False, interval=0.02)
    return type(value).__name__ if isinstance(value, Exception) else value
def both(*args):
    return [ours("add", *args, 1), old("add", *args, 2), ours("add", *args, 3)]
reported = ours("fail", "nails").set(task_id="bad")
reported.link_error(old("report", LOG))
reported.link_error(old("note", LOG, "noted").set(immutable=True))
work = {
    "chain": ours("add", 1, 1) | old("add", 1) | ours("add", 1) | old("add", 1),
    "group": group(both(0)),
    "body there": chord(both(0), old("echo")),
    "body here": chord(both(0), ours("echo")),
    "nested": old("echo", 1) | group(both()) | ours("total") | group(both()) | old("total"),
    "fails here": chord([old("echo", 1), ours("fail")], old("total")),
    "fails there": chord([ours("echo", 1), old("fail")], ours("total")),
    "reported": reported,
    "pool": ours("in_pool.fail", 7),
    "crash": ours("in_pool.die"),
}
sent = {name: each.delay() for name, each in work.items()}
ends = {name: end(each) for name, each in sent.items()}
return ends | {"args": sent["pool"].result.args, "own": type(sent["pool"].result) is OutOfStock}
"""


@pytest.mark.parametrize(
    ("old_with_us", "old_elsewhere", "backend"),
    [(False, True, "redis"), (True, False, "redis"), (True, True, "database")],
    ids=["5.5 beside us", "5.5 installed", "5.5 database"],
)
@pytest.mark.on("redis")
async def test_steps_pass_between_celerys_workers_and_ours(
    site, log, old_with_us, old_elsewhere, backend
):
    await check_canvases(site, log, old_with_us, old_elsewhere, backend)


@pytest.mark.on(also=["amqp"])
async def test_they_do_so_on_rabbitmq_too(site, log):
    await check_canvases(site, log, old_with_us=False, old_elsewhere=True, backend="redis")


async def check_canvases(site, log, old_with_us, old_elsewhere, backend):
    site.settings |= {"task_routes": celery_canvas.ROUTES, "result_chord_retry_interval": 0.05}
    if backend == "database":
        site.settings["result_backend"] = f"db+sqlite:///{site.folder}/results.db"
    site.settings["answer_twice"] = backend == "redis"
    # One after the other, since each would create the database's tables.
    await site.start_worker("--concurrency=1", app=MODULE, oldest=old_with_us, task_max_crashes=1)
    _, ends = await asyncio.gather(
        site.start_celery_worker("--queues=old", app=MODULE, oldest=old_elsewhere),
        site.produce(_PRODUCER.replace("LOG", repr(str(log))), oldest=old_elsewhere),
    )
    assert ends == {
        "chain": 5,
        "group": [1, 2, 3],
        "body there": [1, 2, 3],
        "body here": [1, 2, 3],
        "nested": 33,
        "fails here": "ChordError",
        "fails there": "ChordError",
        "reported": "OutOfStock",
        "pool": "OutOfStock",
        "crash": "WorkerLostError",
        "args": [7],
        "own": True,
    }
    await until(lambda: set(lines(log)) == {"bad OutOfStock nails", "noted"})
