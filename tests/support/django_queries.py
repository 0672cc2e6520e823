"""Tasks that use Django's connections well and badly. A project's tasks.py imports this module."""

import asyncio
import threading
import time
from pathlib import Path

from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, transaction
from orders.models import Order

from aqworker import current_job
from aqworker.integrations.django import app
from tests.support.waiting import until


def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


aquery = sync_to_async(query)


def everywhere(function):
    """Declare NAME.process, NAME.thread and NAME.loop."""

    async def coroutine(*args):
        return await sync_to_async(function)(*args)

    for executor in ("process", "thread"):
        app.task(function, name=f"{function.__name__}.{executor}", executor=executor)
    app.task(coroutine, name=f"{function.__name__}.loop")


everywhere(query)


@everywhere
def count(item):
    return Order.objects.filter(item=item).count()


@everywhere
def logged():
    Order.objects.count()
    return len(connection.queries)


@everywhere
def break_transaction(item):
    transaction.atomic().__enter__()
    Order.objects.create(item=item)
    query("SELECT * FROM no_such_table")


@app.task(name="query.to_thread")
async def in_default_executor(sql):
    return await asyncio.to_thread(query, sql)


@app.task(name="query.asyncio_run")
def in_own_loop(sql):
    return asyncio.run(aquery(sql))


@app.task(name="query.nested")
async def nested(sql):
    @sync_to_async
    def outer():
        return async_to_sync(aquery)(sql), asyncio.run(aquery(sql))

    return (await outer())[0]


@app.task(name="limited", time_limit=1)
async def limited(sql):
    await aquery(sql)


@app.task(name="around_a_wait")
async def around_a_wait(folder, name):
    """Query, wait for the file `go`, and query again on the same thread."""
    identify = sync_to_async(threading.get_ident)
    before = await identify(), await aquery("SELECT 1")
    await _until_go(folder, name)
    return before == (await identify(), await aquery("SELECT 1"))


@app.task(name="pinned")
async def pinned(folder, how):
    """Hold something that lives in a connection, and say whether it has survived a wait."""
    rows, block = Order.objects.filter(item="row").aiterator(chunk_size=1), transaction.atomic()
    if how == "transaction":
        await sync_to_async(block.__enter__)()
    elif how == "cursor":
        await anext(rows)
    else:
        await aquery(how)
    before = await aquery("SELECT pg_backend_pid()")
    await _until_go(folder, how[:6])
    is_same = before == await aquery("SELECT pg_backend_pid()")
    if how == "transaction":
        await sync_to_async(block.__exit__)(None, None, None)
    return is_same and (how != "cursor" or len([each async for each in rows]) == 2)


@app.task(name="as_tenant")
async def as_tenant(folder, how):
    """Put `how` in the session, and return what the session has after a wait."""

    def call_procedure():
        with connection.cursor() as cursor:
            cursor.callproc("set_tenant", [how])

    def use_driver():
        connection.ensure_connection()
        connection.connection.execute(f"SET shop.tenant = '{how}'")

    ways = {
        "function": lambda: query(f"SELECT set_tenant('{how}')"),
        "two statements": lambda: query(f"SELECT 1; SET shop.tenant = '{how}'"),
        "callproc": call_procedure,
        "driver": use_driver,
        "unnoticed": lambda: query(f"SELECT set_tenant('{how}') FROM pg_class LIMIT 1"),
    }
    await sync_to_async(ways[how])()
    await _until_go(folder, how)
    return await aquery("SELECT current_setting('shop.tenant', true)")


@app.task(name="wait_in_thread", executor="thread")
def wait_in_thread(folder, name):
    query("SELECT 1")
    Path(folder, f"{name}.waits").touch()
    while not Path(folder, "go").exists():
        time.sleep(0.02)
    return query("SELECT 1")


@app.task(name="parent.loop")
async def parent():
    await aquery("SET work_mem = '8MB'")
    return await (await app.send("query.loop", ["SELECT 1"])).result()


@app.task(name="parent.thread", executor="thread")
def parent_in_thread():
    query("SELECT 1")
    return app.send_sync("query.thread", ["SELECT 1"]).result_sync()


@app.task(name="durable")
async def durable(item):
    job = current_job()
    await job.step("create", sync_to_async(lambda: Order.objects.create(item=item).id))
    await job.wait_for("go")
    return await Order.objects.filter(item=item).acount()


@app.task(name="leave_behind")
async def leave_behind(folder, item):
    async def create():
        await _until_go(folder, item)
        await Order.objects.acreate(item=item)

    _left.append(asyncio.create_task(create()))


@app.task(name="busy_threads")
async def busy_threads():
    from aqworker.integrations.django.connections import threads

    ours = [each for each in threading.enumerate() if each.name.startswith("aqworker-django")]
    return len([each for each in ours if each not in threads._idle])


async def _until_go(folder, name):
    Path(folder, f"{name}.waits").touch()
    await until(Path(folder, "go").exists, timeout=60)


_left = []
