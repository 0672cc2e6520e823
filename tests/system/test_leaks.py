"""What must level off, in the worker and on the server."""

import asyncio
import contextlib
import gc
import logging
import time
import weakref

import psutil
import pytest

from aqworker import BrokerUnavailable, EnqueueFailed
from tests.support.leftovers import tables_in_use
from tests.support.marks import EVERY_BROKER
from tests.support.waiting import until, until_stats

pytestmark = [EVERY_BROKER, pytest.mark.faults]


class Ballast:
    pass


@pytest.mark.on("redis", also=["postgres"])
async def test_failures_keep_none_of_their_locals(app, caplog):
    caplog.set_level(logging.CRITICAL, "aqworker")
    alive = weakref.WeakSet()

    @app.task
    async def fail() -> None:
        alive.add(ballast := Ballast())
        raise ValueError(ballast)

    async with app.worker():
        await app.enqueue_many([fail.call()] * 1000)
        await until_stats(app, dead=1000, unacked=0)
        gc.collect()
        assert len(alive) == 0


@pytest.mark.on("redis", "amqp+store", also=["postgres"])
async def test_reconnections_leave_no_socket_or_task_behind(proxy, app, double, kind):
    async def works():
        with contextlib.suppress(EnqueueFailed, BrokerUnavailable):
            return await (await double.enqueue(1)).result(20) and await app.control.ping()

    def usage():
        return len(asyncio.all_tasks()), psutil.Process().num_fds()

    async with app.worker(worker_lease=0.8):
        await until(works)
        tasks, sockets = usage()
        for _ in range(25 if kind == "redis" else 12):
            proxy.cut()
            await until(works)
        await until(lambda: usage()[0] <= tasks + 8 and usage()[1] <= sockets + 8)


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_restarts_and_abandoned_inspects_leave_nothing_on_the_server(
    make_app, conf, kind, request
):
    app, began = make_app(task_ignore_result=True), time.time()
    task = app.task(asyncio.sleep, name="sleep")
    for _ in range(10):
        async with app, app.worker():
            await task.enqueue(0)
            asking = asyncio.create_task(app.control.inspect("nobody@home", timeout=60).stats())
            await until_stats(app, ready=0, unacked=0)
            asking.cancel()

    if kind == "redis":
        server = request.getfixturevalue("redis_server")
        await until(lambda: not server.call("PUBSUB", "CHANNELS", f"*{conf['namespace']}*"))
        assert set(server.call("KEYS", f"{conf['namespace']}:*")) <= {f"{conf['namespace']}:queues"}
    elif kind == "postgres":
        server = request.getfixturevalue("postgres_server")
        assert tables_in_use(server) <= {"broadcasts", "serials"}  # whose rows expire
        ours = """SELECT 1 FROM pg_stat_activity WHERE backend_start > to_timestamp(%s)
            AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
        if not request.config.getoption("--pgbouncer"):  # which keeps its sessions
            await until(lambda: not server.call(ours, began))
    else:
        ctl, ours = request.getfixturevalue("rabbit_server").ctl, conf["namespace"]
        await until(lambda: ours not in ctl("list_consumers", "queue_name"))
        await until(lambda: f"{ours}.listener" not in ctl("list_queues", "name"))


@pytest.mark.on("redis")
async def test_a_killed_worker_leaves_no_consumer_or_lease(sample, start_worker, conf, raw_redis):
    stream = f"{conf['namespace']}:{{default}}:inline"

    def known():
        consumers = {each["name"] for each in raw_redis.xinfo_consumers(stream, "workers")}
        return consumers | set(raw_redis.hkeys(f"{stream}:leases"))

    killed = await start_worker("-c", 1, worker_lease=0.8)
    await (await sample.echo.enqueue(1)).result(20)
    (name,) = known()
    killed.kill()
    async with sample.app.worker(worker_concurrency=1, worker_lease=2):
        await until(lambda: name not in known())


async def test_abandoned_inspects_leave_nothing_in_a_process_that_lives_on(app):
    asked, gate = [], asyncio.Event()

    @app.inspect_command
    async def stall(worker) -> None:
        asked.append(worker)
        await gate.wait()

    async with app.worker():
        await app.control.ping()
        asking = [
            asyncio.create_task(app.control.inspect(timeout=60).ask("stall")) for _ in range(100)
        ]
        await until(lambda: len(asked) == 100)
        for each in asking:
            each.cancel()
        await asyncio.wait(asking)
        gate.set()
        assert await app.control.ping(timeout=20)
        assert not app._client.session().caller._inboxes


async def test_delayed_tasks_wait_outside_the_worker(app, double, admin, kind):
    count = 500 if kind == "amqp" else 5000
    async with app.worker():
        await app.enqueue_many(double.options(countdown="1 day").call(n) for n in range(count))
        assert await (await double.options(countdown=0.1).enqueue(1)).result(20) == 2
        assert await admin.ask("reserved") == []
        await until_stats(app, ready=0, unacked=0, delayed=count)
