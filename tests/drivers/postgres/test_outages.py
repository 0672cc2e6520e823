"""Workers keep their tasks through whatever leaves them alive, and lose them when they die."""

import asyncio
import contextlib
import os
import signal
import time

import psycopg
import pytest

from tests.support.leftovers import tables_in_use
from tests.support.postgres import PgBouncer
from tests.support.proxy import Proxy
from tests.support.waiting import lines, results, until

pytestmark = [pytest.mark.on("postgres"), pytest.mark.faults]

TASKS = """
import ctypes, os, pathlib
from aqworker import App

app = App("shop", broker_credentials=lambda: pathlib.Path("password").read_text())

@app.task(name="keep_gil")
async def keep_gil() -> None:
    pathlib.Path("has_gil").touch()
    ctypes.PyDLL(None).open(b"fifo", os.O_RDONLY)
"""


async def until_pulses(server, verdict):
    """Ask from a thread, since a proxy on this loop passes nothing on while the loop is blocked."""

    async def holds():
        [(found,)] = await asyncio.to_thread(server.call, f"SELECT {verdict} FROM aqworker.pulses")
        return found

    await until(holds)


async def until_all_have_judged(server, seconds=1.5):
    """Wait until every process has been renewing steadily for a while, from now."""
    since = f"greatest(steady_since, session_since, to_timestamp({time.time()}))"
    await until_pulses(server, f"every(renewed > {since} + interval '{seconds} s')")


@pytest.fixture
def busy_workers(make_app, caplog):
    """Start a worker for each URL, each with a task, and one idle one. No task may run twice."""

    @contextlib.asynccontextmanager
    async def start(*urls, lease=2):
        gate, runs, jobs = asyncio.Event(), [], []

        async def hold(number: int) -> None:
            runs.append(number)
            await gate.wait()

        async with contextlib.AsyncExitStack() as stack:
            for number, url in enumerate([*urls, urls[0]]):
                app = make_app(broker_url=url, worker_lease=lease, worker_prefetch_multiplier=1)
                task = app.task(hold, name="hold")
                await stack.enter_async_context(app.worker(worker_coroutines=1))
                if number < len(urls):
                    jobs.append(await task.enqueue(number))
                    await until(lambda: len(runs) == len(jobs))
            stack.callback(gate.set)
            yield
            gate.set()
            await results(jobs)
        assert runs == list(range(len(urls)))
        assert "had lapsed" not in caplog.text

    return start


async def test_the_first_worker_back_from_an_outage_waits_for_the_others(
    conf, postgres_server, busy_workers
):
    async with (
        Proxy(conf["broker_url"]) as early,
        Proxy(conf["broker_url"]) as late,
        busy_workers(early.url, late.url, lease=4),
    ):
        early.go_down()
        late.go_down()
        await until_pulses(postgres_server, "every(renewed + '4 s' < now())")
        early.come_up()
        await until_pulses(postgres_server, "NOT every(renewed + '4 s' < now())")
        is_silent_or_just_back = "renewed + '4 s' < now() OR steady_since + '0.3 s' > now()"
        await until_pulses(postgres_server, f"NOT every({is_silent_or_just_back})")
        late.come_up()
        await until_all_have_judged(postgres_server, 2)


async def test_a_restart_that_outlasts_a_lease_reruns_nothing(
    breakable_postgres, conf, busy_workers
):
    async with busy_workers(conf["broker_url"], conf["broker_url"], lease=(lease := 2)):
        breakable_postgres.kill()
        await asyncio.sleep(lease)  # the outage itself, during which there is nothing to ask
        await asyncio.to_thread(breakable_postgres.start)
        await until_all_have_judged(breakable_postgres)


async def test_a_read_only_spell_that_outlasts_a_lease_reruns_nothing(
    breakable_postgres, conf, busy_workers, caplog
):
    def set_read_only(value):
        breakable_postgres.call(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        breakable_postgres.call("SELECT pg_reload_conf()")

    async with busy_workers(conf["broker_url"], conf["broker_url"]):
        set_read_only("on")
        await until_pulses(breakable_postgres, "every(renewed + '2.5 s' < now())")
        assert "cannot renew its lease" in caplog.text
        set_read_only("off")
        await until_all_have_judged(breakable_postgres)


@pytest.mark.parametrize("fault", ["cut", "swallow"])
async def test_connections_that_fail_and_are_replaced_rob_nobody(
    conf, postgres_server, busy_workers, fault
):
    async with (
        Proxy(conf["broker_url"]) as proxy,
        busy_workers(conf["broker_url"], proxy.url, lease=4),
    ):
        for _ in range(2):
            getattr(proxy, fault)()
            await until_all_have_judged(postgres_server, 1.5)
        proxy.cut()  # or the worker's own connections would take long to time out


async def test_a_renewal_keeps_its_place_in_the_queue_of_a_busy_pooler(
    postgres_server, busy_workers, tmp_path
):
    """Each turn at the pooler's only session comes after a longer wait than a pulse's timeout."""

    async def hog():
        async with await psycopg.AsyncConnection.connect(pooler.url, autocommit=True) as other:
            for _ in range(2):
                await other.execute("SELECT pg_sleep(0.8)")

    with PgBouncer(tmp_path, postgres_server, default_pool_size=1) as pooler:
        async with busy_workers(postgres_server.url, pooler.url, lease=4):
            await asyncio.gather(hog(), hog(), hog(), hog())


async def test_a_worker_that_cannot_find_a_restarted_server_keeps_its_holds_to_the_end(
    own_postgres, make_app
):
    """Nothing listens at its address, so it takes the server for down and its tasks go on."""
    server = own_postgres()
    async with Proxy(server.url) as proxy:
        lists = make_app(broker_url=proxy.url).backend().store.waitlists
        await lists.take_lease(lambda: None)
        async with make_app(broker_url=server.url).worker():
            proxy.go_down()
            server.call("CHECKPOINT")  # or the crash would lose the record of its session
            server.kill()
            await asyncio.to_thread(server.start)
            judged = "SELECT 1 FROM aqworker.pulses WHERE renewed > %s + interval '3.5 s'"
            [(back,)] = server.call("SELECT now()")
            await until(lambda: server.call(judged, back))
            assert server.call("SELECT 1 FROM aqworker.leases WHERE owner = %s", lists._owner)


@pytest.mark.parametrize("how", ["kill", "kill_with_descendants"])
async def test_a_killed_worker_leaves_no_lease(
    sample, start_worker, postgres_server, log, gate, how
):
    killed = await start_worker("-c", 1, worker_lease=1)
    job = await sample.hold.enqueue(log, gate)
    await until(lambda: lines(log))
    getattr(killed, how)()
    gate.touch()
    async with sample.app.worker(worker_concurrency=1, worker_lease=2):
        await job.result(20)
        await until(lambda: len(postgres_server.call("SELECT 1 FROM aqworker.pulses")) == 1)
    await sample.app.close()
    assert not {"leases", "pulses"} & tables_in_use(postgres_server)


async def test_the_liveness_process_gets_new_passwords_even_while_the_worker_keeps_the_gil(
    postgres_server, start_worker, make_app, tmp_path
):
    server, role = postgres_server, postgres_server.new_role("SUPERUSER", password="first")
    (tmp_path / "shop.py").write_text(TASKS)
    (tmp_path / "password").write_text("first")
    os.mkfifo(tmp_path / "fifo")

    async def rotate(password):
        [(old,)] = await until(lambda: server.call(session))
        (tmp_path / "next").write_text(password)
        (tmp_path / "next").replace(tmp_path / "password")
        server.call(f"ALTER ROLE {role} PASSWORD '{password}'")
        server.call("SELECT pg_terminate_backend(%s)", old)
        await until(lambda: server.call(session) not in ([], [(old,)]))

    session = "SELECT session FROM aqworker.pulses WHERE session IS NOT NULL"
    await start_worker("-c", 1, app="shop", broker_url=server.url_of("postgres", role))
    await rotate("second")
    job = await make_app().send("keep_gil")
    await until((tmp_path / "has_gil").exists)
    await rotate("third")
    (tmp_path / "fifo").write_text("")
    await job.result(30)


async def test_a_worker_whose_liveness_process_is_refused_says_so_and_keeps_its_task(
    postgres_server, sample, start_worker, log, gate
):
    server, role = postgres_server, postgres_server.new_role("IN ROLE postgres")
    await sample.app.queues.stats()  # which creates the schema
    worker = await start_worker("-c", 1, broker_url=server.url_of("postgres", role), worker_lease=2)
    job = await sample.hold.enqueue(log, gate)
    await until(lambda: lines(log))
    async with sample.app.worker(worker_concurrency=1, worker_lease=2):
        server.call(f"ALTER ROLE {role} CONNECTION LIMIT 1")
        os.kill(worker.liveness_process(), signal.SIGKILL)  # its successor is refused
        await worker.logs("cannot renew its lease")
        await until_all_have_judged(server, 2.5)
        server.call(f"ALTER ROLE {role} CONNECTION LIMIT -1")
        await worker.logs("renewing its lease again")
        gate.touch()
        await job.result(20)
    assert len(lines(log)) == 1
