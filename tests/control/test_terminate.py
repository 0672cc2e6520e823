"""A termination is reported as done only if it is."""

import asyncio
import signal
import threading

import pytest

import aqworker
from aqworker import AqworkerError
from aqworker.monitor.actions import jobs as actions
from aqworker.monitor.monitor import Monitor
from tests.support.proxy import Proxy
from tests.support.waiting import lines, until, until_state, until_stats


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("aqworker.monitor.actions.jobs.PATIENCE", 0.3)
    monkeypatch.setattr("aqworker.control.terminating.PATIENCE", 0.3)


@pytest.mark.faults
@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_a_job_whose_worker_is_silent_is_not_reported_as_stopped(
    sample, start_worker, cli, log, gate, impatient
):
    frozen = await start_worker("-c1", "-n", "frozen@x", worker_lease=60)
    async with Monitor(sample.app) as monitor:
        job = await sample.hold.enqueue(log, gate)
        heard = await until(lambda: lines(log) and monitor.state.tasks.get(job.id))
        await until(lambda: heard.state == "STARTED")
        async with sample.app.worker(worker_concurrency=1):
            frozen.signal(signal.SIGSTOP)
            with pytest.raises(actions.NotObeyed, match=f"not answer, so {job.id} may still run"):
                await actions.revoke(monitor, job.id, terminate=True)
            with pytest.raises(aqworker.NotTerminated, match="frozen@x did not answer"):
                await job.revoke(terminate=True)
            done = await cli("control", "terminate", job.id, "-t", "0.3", status=69)
            assert f"{job.id} may still run" in done.stderr


@pytest.mark.faults
@pytest.mark.on("redis", also=["postgres"])
async def test_a_silent_bystander_casts_no_doubt_on_a_job_that_was_stopped(
    sample, start_worker, log, gate, monkeypatch
):
    # The job's own worker has to answer within this time.
    monkeypatch.setattr("aqworker.control.terminating.PATIENCE", 2.5)
    (await start_worker("-c1", "-Q", "other")).signal(signal.SIGSTOP)
    async with sample.app.worker(worker_concurrency=1):
        job = await sample.hold.enqueue(log, gate)
        await until(lambda: lines(log))
        await job.revoke(terminate=True)
        with pytest.raises(aqworker.TaskRevoked):
            await job.result(10)


@pytest.mark.on("redis")
async def test_terminating_a_thread_raises(app):
    @app.task(executor="thread")
    def wait() -> str:
        started.set()
        release.wait(20)
        return "finished"

    started, release = threading.Event(), threading.Event()
    async with app.worker():
        job = await wait.enqueue()
        await until(started.is_set)
        try:
            with pytest.raises(AqworkerError, match="a thread cannot be terminated"):
                await job.revoke(terminate=True)
        finally:
            release.set()
        assert await job.result(10) == "finished"
        await job.revoke(terminate=True)


@pytest.mark.on("amqp", "amqp+store")
async def test_a_worker_that_was_cut_off_in_a_termination_stops_the_job_when_it_is_back(
    make_app, conf
):
    stopped = asyncio.Event()

    async def hold() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with Proxy(conf["broker_url"]) as proxy:
        sender, cut_off = make_app(), make_app(broker_url=proxy.url)
        cut_off.task(hold, name="hold")
        async with cut_off.worker(worker_shutdown_timeout=0):
            job = await sender.send("hold")
            await until_state(job, "STARTED")
            proxy.go_down()
            await until_stats(sender, ready=1)
            with pytest.raises(aqworker.NotTerminated):
                await job.revoke(terminate=True)
            proxy.come_up()
            await until(stopped.is_set)


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_a_plain_revocation_that_a_worker_missed_lets_its_running_task_finish(make_app, conf):
    gate, steps = asyncio.Event(), []

    async def hold() -> None:
        steps.append("began")
        await gate.wait()
        steps.append("ended")

    async with Proxy(conf["broker_url"]) as proxy:
        sender, cut_off = make_app(task_ignore_result=True), make_app(broker_url=proxy.url)
        cut_off.task(hold, name="hold")
        async with cut_off.worker() as worker:
            job = await sender.send("hold")
            await until(lambda: steps)
            proxy.go_down()
            await job.revoke()
            proxy.come_up()
            await until(worker.parts.revoker.lifetimes)
            gate.set()
            await until(lambda: "ended" in steps)
