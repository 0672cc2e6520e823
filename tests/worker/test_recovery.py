"""Workers, connections and stores that fail."""

import asyncio
import contextlib
import fcntl
import os
import signal
import time

import psutil
import pytest

from aqworker import BrokerUnavailable, Queue, Retry, current_job
from aqworker.drivers.broker import RELEASE, Lane
from aqworker.worker.settle.redeliveries import Redeliveries
from tests.support.census import true_stats
from tests.support.drivers import consuming, take
from tests.support.marks import EVERY_BROKER
from tests.support.proxy import Proxy
from tests.support.waiting import (
    lines,
    results,
    until,
    until_resumed,
    until_state,
    until_stats,
)

pytestmark = [pytest.mark.faults, EVERY_BROKER]


async def test_a_task_that_blocks_the_loop_past_many_leases_runs_once_and_is_named(
    sample, start_worker, log, gate
):
    impatient = {"worker_lease": 0.8, "broker_connection_timeout": 1}
    blocked = await start_worker("-c", 1, broker_connection_retry_on_startup=True, **impatient)
    job = await sample.block_loop.enqueue(log, gate)
    await until(lambda: lines(log))
    async with sample.app.worker(worker_concurrency=1, worker_lease=0.8):
        await blocked.logs(f"block_loop[{job.id}] is blocking the event loop")
        gate.touch()
        await job.result(20)
        await until_stats(sample.app, ready=0, unacked=0)
    assert len(lines(log)) == 1
    assert "cannot reach" not in blocked.log.split("\nready\n")[1]


async def pause(worker, folder):
    with (folder / "queue.db-lock").open("ab") as lock:  # so that it is not paused in a write
        fcntl.flock(lock, fcntl.LOCK_EX)
        worker.signal(signal.SIGSTOP)
        await until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.on("sqlite", "redis", also=["postgres"])
async def test_a_paused_worker_cannot_overwrite_the_result_of_its_successor(
    sample, start_worker, log, gate, tmp_path
):
    sleeper = await start_worker("-c", 1, "-l", "info", worker_lease=0.8)
    job = await sample.hold_if_first.enqueue(log, gate)
    await until(lambda: lines(log))
    await pause(sleeper, tmp_path)
    async with sample.app.worker(worker_concurrency=1, worker_lease=2):
        assert await job.result(20) == "fresh"
    gate.touch()
    sleeper.signal(signal.SIGCONT)
    await sleeper.logs("succeeded")
    sleeper.signal(signal.SIGTERM)
    assert await sleeper.exit_status() == 0
    await until_stats(sample.app, ready=0, unacked=0, delayed=0, dead=0)
    assert (await sample.app.job(job.id).result(0), len(lines(log))) == ("fresh", 2)


@pytest.mark.on("sqlite", "redis", also=["postgres"])
async def test_a_paused_worker_cannot_retry_a_task_that_was_taken_over(
    sample, start_worker, log, gate, tmp_path
):
    later_gate = tmp_path / "later"
    sleeper = await start_worker("-c", 1, worker_lease=0.8)
    job = await sample.fail_if_first.enqueue(log, gate, later_gate)
    await until(lambda: lines(log))
    await pause(sleeper, tmp_path)

    async with sample.app.worker(worker_concurrency=1, worker_lease=4):
        await until(lambda: len(lines(log)) == 2)
        gate.touch()
        sleeper.signal(signal.SIGCONT)
        await sleeper.logs("lease had lapsed")
        sleeper.signal(signal.SIGTERM)
        assert await sleeper.exit_status() == 0
        assert "will be retried" in sleeper.log  # or so it thought
        later_gate.touch()
        assert await job.result(20) == 1

    await until_stats(sample.app, ready=0, unacked=0, delayed=0, dead=0)
    assert len(lines(log)) == 2


@pytest.mark.on("redis")
async def test_workers_that_outlive_an_outage_do_not_take_each_others_tasks(
    proxy, make_app, raw_redis, conf
):
    app = make_app(worker_lease=2, worker_coroutines=1, worker_prefetch_multiplier=1)
    gate, runs = asyncio.Event(), []

    @app.task
    async def hold(name: str) -> None:
        runs.append(name)
        await gate.wait()

    def leases():
        held = raw_redis.hvals(f"{conf['namespace']}:{{default}}:inline:leases")
        return [[int(number) for number in lease.split()] for lease in held]

    def now():
        return raw_redis.time()[0] * 1000

    async with app.worker(), app.worker(), app.worker():
        jobs = await app.enqueue_many(map(hold.call, "ab"))
        await until(lambda: len(runs) == 2)
        proxy.go_down()
        await until(lambda: all(expires < now() for _, _, expires in leases()))
        back = now()
        proxy.come_up()
        await until(lambda: all(renewed - 1000 > since >= back for renewed, since, _ in leases()))
        gate.set()
        await results(jobs)
    assert sorted(runs) == ["a", "b"]


@pytest.mark.on("redis", "amqp+store", also=["postgres"])
async def test_dropped_connections_rerun_nothing_that_this_worker_has_in_hand(proxy, app):
    gate, runs = asyncio.Event(), []

    @app.task
    async def hold(number: int) -> int:
        runs.append(number)
        await gate.wait()
        return number

    async with app.worker(worker_coroutines=5):
        jobs = await app.enqueue_many(map(hold.call, range(8)))
        await until(lambda: len(runs) == 5)
        for _ in range(3):
            proxy.go_down()
            await until(lambda: proxy.connections == 0)
            proxy.come_up()
            await until_stats(app, ready=0)
        gate.set()
        assert await results(jobs) == list(range(8))
        await until_stats(app, ready=0, unacked=0, dead=0)
    assert sorted(runs) == list(range(8))


@pytest.mark.on("redis", "amqp+store", also=["postgres"])
async def test_a_worker_reconnects_when_its_traffic_is_swallowed(proxy, make_app):
    app = make_app(broker_connection_timeout=0.5, broker_connection_retry_on_startup=True)
    app.task(asyncio.sleep, name="sleep")
    direct = make_app(broker_url=proxy.upstream_url)

    async def subscribe():
        with contextlib.suppress(BrokerUnavailable):  # a busy server may miss so short a timeout
            return await stack.enter_async_context(app.events.subscribe())

    async with app.worker(worker_heartbeat_interval=0.1), contextlib.AsyncExitStack() as stack:
        events = await until(subscribe)
        await (await direct.send("sleep", [0])).result(20)
        await until_resumed(app, events)  # so that the client has connections to lose too
        proxy.swallow()
        assert await (await direct.send("sleep", [0, "again"])).result(30) == "again"
        await until_resumed(app, events)


@pytest.mark.on("redis", "amqp+store", also=["postgres"])
async def test_a_worker_with_the_name_and_pid_of_a_vanished_one_takes_over_its_tasks(
    proxy, make_app
):
    gate, runs = asyncio.Event(), []

    async def hold() -> None:
        runs.append(1)
        await gate.wait()

    vanishing, returning = make_app(worker_lease=0.8), make_app(broker_url=proxy.upstream_url)
    vanishing.task(hold, name="hold")
    job = await returning.task(hold, name="hold").enqueue()
    async with vanishing.worker(hostname="same@host"):
        await until(lambda: runs)
        proxy.go_down()
        async with returning.worker(hostname="same@host", worker_lease=2):
            await until(lambda: len(runs) == 2)
            gate.set()
            await job.result(20)
        proxy.come_up()


async def test_nothing_is_acknowledged_while_the_store_is_down_and_fetching_slows(
    make_app, conf, kind, redis_server, caplog
):
    async with Proxy(conf["broker_url"] if kind == "postgres" else redis_server.url) as store:
        app = make_app(store_url=store.url)
        gate, runs = asyncio.Event(), []

        @app.task
        async def job(number: int) -> int:
            await gate.wait()
            runs.append(number)
            return number

        jobs = await app.enqueue_many(map(job.call, range(100)))
        async with app.worker(worker_coroutines=5):
            store.go_down()
            gate.set()
            await until(lambda: "cannot reach" in caplog.text and len(runs) >= 10)
            stats = await true_stats(app)
            assert len(runs) <= 20
            assert stats.ready >= 80
            assert stats.unacked == 100 - stats.ready
            store.come_up()
            assert await results(jobs) == list(range(100))
        await app.close()
    assert sorted(runs) == list(range(100))


@pytest.mark.on("amqp+store")
async def test_a_redelivered_task_whose_result_is_stored_does_not_run_again(
    proxy, make_app, rabbit_server
):
    gate, runs = asyncio.Event(), []

    async def once() -> None:
        runs.append(1)
        await gate.wait()

    cut_off, other = make_app(), make_app(broker_url=rabbit_server.url)
    cut_off.task(once, name="once")
    task = other.task(once, name="once")
    async with cut_off.worker():
        job = await task.enqueue()
        await until(lambda: runs)
        proxy.go_down()
        gate.set()
        await until_state(job, "SUCCESS")
    await until_stats(other, ready=1)
    async with other.worker():
        await (await task.enqueue()).result(20)
    await until_stats(other, ready=0)
    assert len(runs) == 2


@pytest.mark.on("amqp+store")
async def test_a_worker_that_was_cut_off_cannot_retry_or_overwrite_what_another_finished(
    proxy, make_app, rabbit_server, caplog
):
    gate, runs = asyncio.Event(), []

    async def contested() -> str:
        runs.append(current_job().attempt)
        if len(runs) == 1:
            await gate.wait()
            raise OSError("stale")
        return "fresh"

    cut_off, other = make_app(), make_app(broker_url=rabbit_server.url)
    cut_off.task(contested, name="contested", retry=Retry(backoff=0))
    task = other.task(contested, name="contested", retry=Retry(backoff=0))
    async with cut_off.worker():
        job = await task.enqueue()
        await until(lambda: runs)
        proxy.go_down()
        async with other.worker():
            assert await job.result(20) == "fresh"
        proxy.come_up()
        gate.set()
        await until(lambda: "will be retried" in caplog.text)  # or so it thought
    await until_stats(other, ready=0, dead=0)
    assert (await job.result(0), runs) == ("fresh", [1, 1])


@pytest.mark.on("sqlite", also=["postgres"])
async def test_four_workers_share_ten_thousand_due_tasks_and_double_none(make_app):
    app, runs = make_app(task_ignore_result=True), []

    @app.task
    async def note(number: int) -> None:
        runs.append(number)

    await app.enqueue_many(note.options(countdown=0.1).call(n) for n in range(10_000))
    async with app.worker(), app.worker(), app.worker(), app.worker():
        await until_stats(app, timeout=60, ready=0, unacked=0, delayed=0)
    assert sorted(runs) == list(range(10_000))


@pytest.mark.on("redis", also=["postgres"])
@pytest.mark.parametrize("skew", [-300, 300])
async def test_a_lease_does_not_depend_on_a_workers_clock(
    sample, start_worker, log, gate, monkeypatch, skew
):
    holder = await start_worker("-c", 1, "--prefetch-multiplier", 1, worker_lease=1.5)
    job = await sample.hold.enqueue(log, gate)
    await until(lambda: lines(log))
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + skew)
    async with sample.app.worker(worker_concurrency=1, worker_lease=0.8):
        await (await sample.echo.options(countdown=1).enqueue(1)).result(20)
        assert len(lines(log)) == 1
        holder.kill()
        await until(lambda: len(lines(log)) == 2)
        gate.touch()
        assert await job.result(20) == 1


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_four_workers_promote_ten_thousand_tasks_while_connections_drop(
    proxy, make_app, kind
):
    app, runs = make_app(task_ignore_result=True), []

    @app.task
    async def note(number: int) -> None:
        runs.append(number)

    count = 3000 if kind == "amqp" else 10_000
    await app.enqueue_many(note.options(countdown=0.1).call(n) for n in range(count))
    async with app.worker(), app.worker(), app.worker(), app.worker():
        for share in (0.1, 0.3, 0.5, 0.7):
            await until(lambda: len(runs) > share * count, 60)  # noqa: B023
            proxy.cut()
        await until(lambda: len(set(runs)) == count, 60)
    assert kind == "amqp" or len(runs) == count


@pytest.mark.on("sqlite", "redis", "amqp+store", also=["postgres"])
async def test_term_to_the_whole_process_group_spends_nothing(
    sample, start_worker, log, gate, make_backend
):
    worker = await start_worker("-c", 1)
    calls = [sample.hold.call(log, gate), sample.hold_in_pool.call(log, gate)] * 2
    jobs = await sample.app.enqueue_many(calls)
    await until(lambda: len(lines(log)) == 2)
    os.killpg(worker.pid, signal.SIGTERM)
    await until_stats(sample.app, ready=2)
    gate.touch()
    assert await worker.exit_status() == 0
    both = [Lane("default", "inline"), Lane("default", "pool")]
    async with consuming(make_backend().broker, both) as consumer:
        returned = await take(consumer, 2)
        await consumer.assign([], 0)
        await consumer.settle([(each, RELEASE) for each in returned])
    assert [each.crashes for each in returned] == [0, 0]
    async with sample.app.worker(worker_concurrency=1):
        assert await results(jobs) == [1] * 4
    assert len(lines(log)) == 4


@pytest.mark.on("sqlite", "redis", "amqp+store", also=["postgres"])
async def test_a_task_that_is_delayed_past_every_timeout_runs_once(make_app):
    app, seen = make_app(result_expires=2, worker_lease=2, broker_connection_timeout=2), []

    @app.task(time_limit=2)
    async def late() -> None:
        seen.append(time.monotonic())

    async with app.worker():
        sent = time.monotonic()
        await (await late.options(countdown=2.5).enqueue()).result(20)
        await until_stats(app, ready=0, unacked=0, delayed=0)
    (ran_at,) = seen
    assert ran_at - sent >= 2.5


async def test_a_retry_keeps_its_queue_priority_expiry_and_stamps(make_app):
    app = make_app(task_queues=[Queue("mail", priorities=3)])
    seen = []

    @app.task(retry=Retry(2, backoff=0.01))
    async def send() -> None:
        job = current_job()
        seen.append((job.queue, job._message.priority, job._message.expires, dict(job.stamps)))
        assert job.attempt == 2

    options = {"queue": "mail", "priority": 2, "expires": 600, "stamps": {"to": "me"}}
    async with app.worker():
        await (await send.options(**options).enqueue()).result(20)
    assert seen == [("mail", 2, pytest.approx(time.time() + 600, abs=60), {"to": "me"})] * 2
    assert seen[0] == seen[1]


@pytest.mark.on("redis", "amqp+store", also=["postgres"])
async def test_tasks_control_events_and_waiters_resume_after_three_quick_outages(proxy, app):
    gate = asyncio.Event()

    @app.task
    async def hold() -> str:
        await gate.wait()
        return "done"

    async with app.worker(worker_heartbeat_interval=0.1), app.events.subscribe() as events:
        job = await hold.enqueue()
        waiting = asyncio.create_task(job.result(30))
        await until_state(job, "STARTED")
        for _ in range(3):
            await until(lambda: proxy.connections > 1)
            proxy.cut()
        gate.set()
        assert await waiting == "done"
        await until_resumed(app, events)


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_a_worker_outlasts_an_outage_in_the_middle_of_its_start(proxy, app, double):
    openings = []

    @app.resource
    def saboteur():
        openings.append(1)
        if len(openings) == 1:
            proxy.go_down()
            asyncio.get_running_loop().call_later(0.3, proxy.come_up)
        yield

    async with app.worker():
        assert await (await double.enqueue(2)).result(20) == 4
    assert len(openings) > 1


@pytest.mark.on("amqp+store")
async def test_connections_that_drop_past_a_delivery_limit_lose_no_task(
    proxy, make_app, conf, rabbit_server, monkeypatch
):
    namespace = conf["namespace"]
    rabbit_server.ctl("set_policy", namespace, f"^{namespace}", '{"delivery-limit": 4}')
    app, direct, gate = make_app(), make_app(broker_url=rabbit_server.url), asyncio.Event()

    @app.task(retry=Retry(2, backoff=0))
    async def hold() -> int:
        await gate.wait()
        assert current_job().attempt == 2
        return 2

    arrived, arrive = set(), Redeliveries.arrive

    def note_arrival(redeliveries, reservation, message):
        arrived.add(message.id)
        return arrive(redeliveries, reservation, message)

    monkeypatch.setattr(Redeliveries, "arrive", note_arrival)
    async with app.worker(worker_coroutines=2):
        jobs = await app.enqueue_many([hold.call()] * 3)
        for _ in range(6):
            # The counts also fit while messages are being republished, when a cut doubles them.
            await until(lambda: len(arrived) == 3)
            await until_stats(direct, ready=0, unacked=3)
            arrived.clear()
            proxy.go_down()
            await until_stats(direct, unacked=0)
            proxy.come_up()
        gate.set()
        assert await results(jobs) == [2] * 3


@pytest.mark.on("redis")
async def test_a_worker_that_cannot_hear_broadcasts_still_runs_what_is_not_revoked(
    make_app, own_redis
):
    server = own_redis()
    app = make_app(broker_url=server.url)
    sleep = app.task(asyncio.sleep, name="sleep")
    async with app.worker() as worker:
        server.call("ACL", "SETUSER", "default", "-subscribe")
        server.call("CLIENT", "KILL", "TYPE", "pubsub")
        await until(lambda: worker.parts.responder.error)
        await until_state(await sleep.enqueue(0), "SUCCESS")


@pytest.mark.on("redis", also=["postgres"])
async def test_throttled_tasks_do_not_start_together_after_a_stall(proxy, app):
    starts = []

    @app.task(rate_limit="4/s")
    async def paced() -> None:
        starts.append(time.monotonic())

    jobs = await app.enqueue_many([paced.call()] * 8)
    async with app.worker():
        await until(lambda: len(starts) >= 3)
        with proxy.stalled():
            await asyncio.sleep(1.5)
        await results(jobs)
    assert min(later - earlier for earlier, later in zip(starts, starts[3:], strict=False)) > 0.2
