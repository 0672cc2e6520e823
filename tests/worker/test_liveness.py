"""A busy worker is not taken for dead, and a dead one is not waited for."""

import asyncio
import os
import signal
import time
import urllib.error
import urllib.request

import pytest
import time_machine

from aqworker import BrokerUnavailable, Limit, TaskRevoked
from tests.support.marks import EVERY_STORE
from tests.support.processes import is_gone
from tests.support.proxy import Proxy
from tests.support.servers import free_port
from tests.support.waiting import lines, results, until, until_stats

pytestmark = [pytest.mark.faults, EVERY_STORE]


@pytest.fixture
def start(start_worker, monkeypatch):
    monkeypatch.setenv("LIMITS", "1")
    return lambda *flags, **settings: start_worker(
        "-P", "threads", *flags, app="tests.support.rough", **settings
    )


@pytest.fixture
def server(kind, conf, request):
    """A broker that the test may break. Name this fixture before those that use `conf`."""
    if kind == "postgres":
        return request.getfixturevalue("breakable_postgres")
    server = request.getfixturevalue("own_redis")("--appendonly", "yes", "--appendfsync", "always")
    conf["broker_url"] = server.url
    return server


def limited(app):
    """Declare a task with one permit. Return it, its gate, and a diary of how many run at once."""
    gate, running, diary = asyncio.Event(), set(), []

    async def single(number: int) -> None:
        running.add(run := object())
        diary.append((number, len(running)))
        try:
            await gate.wait()
        finally:
            running.remove(run)

    def declare(app):
        return app.task(single, name="single", limit=Limit(concurrency=1))

    return declare(app), gate, diary, declare


async def test_keeping_the_gil_for_several_leases_repeats_nothing_and_breaks_no_limit(
    app, conf, kind, start, log, gate, tmp_path
):
    if kind == "amqp+store":
        conf["broker_url"] += "?heartbeat=1"
    await start(worker_lease=1)
    neighbours = [await app.send("hold", [log, gate]) for _ in range(5)]
    await until(lambda: len(lines(log)) == 5)
    diary = tmp_path / "diary"
    first = await app.send("keep_gil_alone", [diary, 5], countdown=0.1)
    await until(lambda: lines(diary))
    await start("-Q", "default,other", worker_lease=1)
    second = await app.send("keep_gil_alone", [diary, 0], queue="other")
    await results([first, second])
    gate.touch()
    await results(neighbours)
    assert (lines(diary), len(lines(log))) == (["in", "out"] * 2, 5)


@pytest.mark.parametrize("how", ["kill", "kill_with_descendants"])
async def test_a_killed_workers_tasks_and_permits_do_not_wait_for_its_lease(
    app, start, log, gate, how, pytestconfig
):
    """Its permits would last for 48 s, and its messages for 16."""
    # A pooler hides the end of a session. If no process is left to tell, the lease must run out.
    is_hidden = how == "kill_with_descendants" and pytestconfig.getoption("--pgbouncer")
    doomed = await start(worker_lease=2 if is_hidden else 16)
    jobs = [await app.send(name, [log, gate]) for name in ("hold", "hold_alone")]
    await until(lambda: len(lines(log)) == 2)
    await start()
    liveness_process = doomed.liveness_process()
    getattr(doomed, how)()
    await until(lambda: len(lines(log)) == 4, timeout=13)
    gate.touch()
    await results(jobs)
    assert liveness_process is None or await until(lambda: is_gone(liveness_process))


@pytest.mark.on("amqp")
async def test_a_silent_worker_loses_its_tasks_within_a_lease(app, start_worker, log, gate):
    silent = await start_worker("-c", 1, worker_lease=3)
    job = await app.send("hold", [log, gate])
    await until(lambda: lines(log))
    await start_worker("-c", 1)
    silent.signal(signal.SIGSTOP)
    await until(lambda: len(lines(log)) == 2)
    gate.touch()
    await job.result(20)


@pytest.mark.on("redis")
async def test_connections_that_drop_and_come_back_rob_nobody(app, start, log, gate, raw_redis):
    async with Proxy(app.conf.broker_url) as proxy:
        await start(broker_url=proxy.url)
        jobs = [await app.send(name, [log, gate]) for name in ("hold", "hold_alone")]
        await until(lambda: len(lines(log)) == 2)
        await start()
        pulses = f"{app.conf.namespace}:pulses:{{all}}:due"

        def earliest():
            return raw_redis.zrange(pulses, 0, 0, withscores=True)[0][1]

        end = earliest() + 3000
        while (before := earliest()) < end:
            proxy.cut()
            await until(lambda: earliest() > before + 500)
        gate.touch()
        await results(jobs)
    assert len(lines(log)) == 2


@pytest.mark.on("redis")
async def test_a_worker_that_cannot_renew_says_so_takes_nothing_and_keeps_its_tasks(
    make_app, own_redis, start, log, gate
):
    server, port = own_redis(), free_port()
    app = make_app(broker_url=server.url)
    settings = {"broker_url": server.url, "worker_lease": 2}
    worker = await start("--http-port", port, **settings)
    job = await app.send("hold", [log, gate])
    await until(lambda: lines(log))
    await start("-Q", "default", "-c", 1, **settings)

    def readiness():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz").read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.read().decode()

    with server.client() as admin:
        await until_stats(app, unacked=1)
        await asyncio.gather(app.control.ping(), job.status())
        admin.config_set("maxclients", 1)
        os.kill(worker.liveness_process(), signal.SIGKILL)  # its successor is refused
        await until(lambda: "cannot renew its lease" in readiness())
        assert "cannot renew its lease" in worker.log

        others = [await app.send("hold", [log, gate]) for _ in range(5)]
        began = admin.time()[0]
        await until(lambda: admin.time()[0] > began + 3)
        started = [line.split() for line in lines(log)]
        assert [id for id, pid in started if int(pid) == worker.pid] == [job.id]
        assert [id for id, _ in started].count(job.id) == 1

        admin.config_set("maxclients", 1000)
    await until(lambda: readiness() == "ok\n" and len(lines(log)) > 3)
    gate.touch()
    await results([job, *others])


@pytest.mark.on("redis", also=["postgres"])
async def test_a_freeze_of_the_server_past_a_lease_breaks_no_limit_and_repeats_nothing(
    server, make_app, caplog
):
    app = make_app(worker_lease=3)
    single, gate, diary, _ = limited(app)
    async with app.worker():
        jobs = await app.enqueue_many(map(single.call, range(2)))
        await until_stats(app, unacked=1, ready=1)
        server.signal(signal.SIGSTOP)
        await asyncio.sleep(3.6)
        server.signal(signal.SIGCONT)
        await until(lambda: "renewing its lease again" in caplog.text)
        jobs.append(await single.enqueue(2))
        await until_stats(app, ready=2, unacked=1, delayed=0)
        gate.set()
        await results(jobs)
    assert sorted(diary) == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.on("redis", also=["postgres"])
async def test_a_limited_task_runs_on_through_a_restart_of_the_server(server, app):
    single, gate, diary, _ = limited(app)
    async with app.worker() as worker:
        jobs = await app.enqueue_many(map(single.call, range(2)))
        await until_stats(app, unacked=1, ready=1)
        server.kill()
        await asyncio.sleep(3)  # longer than a worker that alone is cut off may go on
        await asyncio.to_thread(server.start)
        await until(lambda: worker.parts.lease_problem is None)
        gate.set()
        await results(jobs)
    assert sorted(diary) == [(0, 1), (1, 1)]


@pytest.mark.on("redis", also=["postgres"])
@pytest.mark.parametrize("fault", ["go_down", "black_hole"])
async def test_a_worker_that_is_cut_off_stops_a_limited_task_before_another_gets_its_permit(
    make_app, conf, fault, pytestconfig
):
    async with Proxy(conf["broker_url"]) as proxy:
        is_seen = fault == "go_down" and not pytestconfig.getoption("--pgbouncer")
        lease = 8 if is_seen else 1.5
        cut_off, other = make_app(broker_url=proxy.url), make_app()
        single, gate, diary, declare = limited(other)
        declare(cut_off)
        async with cut_off.worker(worker_lease=lease):
            job = await single.enqueue(0)
            await until(lambda: diary)
            async with other.worker(worker_lease=2):
                if fault == "go_down":
                    proxy.go_down()
                    await until(lambda: len(diary) == 2)
                    proxy.come_up()
                else:
                    with proxy.stalled():
                        await until(lambda: len(diary) == 2)
                gate.set()
                await job.result(20)
    assert diary == [(0, 1), (0, 1)]


@pytest.mark.on("sqlite", "redis", also=["postgres"])
async def test_a_permit_that_no_run_knows_of_is_given_back(app, monkeypatch):
    single, gate, diary, _ = limited(app)
    gate.set()
    waitlists, lost = type(app.backend().store.waitlists), []
    take = waitlists.take

    async def lose_the_first_reply(self, request):
        reply = await take(self, request)
        if reply.taken and not lost:
            lost.extend(reply.taken)
            raise BrokerUnavailable("the reply was lost")
        return reply

    monkeypatch.setattr(waitlists, "take", lose_the_first_reply)
    async with app.worker(worker_lease=60):
        await results(await app.enqueue_many(map(single.call, range(2))))
    assert (len(lost), diary) == (1, [(0, 1), (1, 1)])


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("step", [60, -60])
async def test_a_step_of_the_clock_breaks_no_limit(app, step):
    single, gate, diary, _ = limited(app)
    starts = []

    @app.task(limit=Limit(rate="1/s"))
    async def paced() -> None:
        starts.append(time.monotonic())

    async with app.worker():
        first = await single.enqueue(0)
        sent = time.monotonic()  # the first start may be late, which would shorten the gap
        await (await paced.enqueue()).result(20)
        await until(lambda: diary)
        with time_machine.travel(time.time() + step, tick=True):
            second = await single.enqueue(1)
            await (await paced.enqueue()).result(20)
            gate.set()
            await results([first, second])
    assert diary == [(0, 1), (1, 1)]
    assert starts[1] - sent > 0.95


@pytest.mark.on("sqlite")
async def test_a_task_may_use_a_multiprocessing_pool(app, start):
    worker = await start()
    for name in ["use_a_pool", "use_a_pool_in_thread"] * 3:
        assert await (await app.send(name)).result(20) == [1, 2]
    assert "shutdown" not in worker.log


async def test_a_fork_does_not_keep_a_killed_workers_tasks(app, start, log, gate):
    port = free_port()
    doomed = await start("--http-port", port, worker_lease=60)
    job = await app.send("fork_and_hold", [log, gate])
    try:
        await until(lambda: lines(log))
        doomed.kill()
        await start("--http-port", port)
        await until(lambda: len(lines(log)) == 2)
    finally:
        gate.touch()
    await job.result(20)


@pytest.mark.on("redis", "amqp+store", also=["postgres"])
async def test_a_liveness_process_that_is_suspended_is_replaced(app, start, log):
    impatient = {"broker_connection_timeout": 1, "broker_connection_retry_on_startup": True}
    worker = await start(worker_lease=2, **impatient)
    suspended = worker.liveness_process()
    os.kill(suspended, signal.SIGSTOP)
    await until(lambda: worker.liveness_process() not in (None, suspended))
    await (await app.send("hold", [log, log])).result(20)


@pytest.mark.on("sqlite", "redis", "amqp", also=["postgres"])
async def test_a_reserved_task_that_is_revoked_while_the_gil_is_kept_does_not_start(
    app, start_worker, log, tmp_path
):
    await start_worker("-c", 1, "-P", "threads", app="tests.support.rough")
    diary = tmp_path / "diary"
    os.mkfifo(fifo := tmp_path / "fifo")
    calls = [("keep_gil_until_opened", [diary, fifo]), ("hold", [log, log])]
    _, reserved = await asyncio.gather(*(app.send(*call) for call in calls))
    await until(lambda: lines(diary))
    await reserved.revoke()
    assert lines(diary) == ["in"]
    fifo.write_text("")
    with pytest.raises(TaskRevoked):
        await reserved.result(20)
    assert not lines(log)


@pytest.mark.on("redis", "amqp", "amqp+store", also=["postgres"])
async def test_a_reserved_task_that_is_revoked_behind_a_stalled_connection_does_not_start(
    make_app, conf
):
    gate, runs = asyncio.Event(), []

    async def hold(name: str) -> None:
        runs.append(name)
        await gate.wait()
        runs.append("ended")

    async with Proxy(conf["broker_url"]) as proxy:
        sender, stalled = make_app(), make_app(broker_url=proxy.url)
        stalled.task(hold, name="hold")
        async with stalled.worker(worker_coroutines=1):
            _, reserved = [await sender.send("hold", [name]) for name in ("first", "second")]
            await until_stats(sender, ready=0, unacked=2)
            await until(lambda: runs)
            with proxy.stalled():
                await reserved.revoke()
                gate.set()
                await until(lambda: "ended" in runs)
            with pytest.raises(TaskRevoked):
                await reserved.result(20)
    assert runs == ["first", "ended"]
