import asyncio
import signal

import pytest

from aqworker.errors import BrokerUnavailable
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.workers import Workers
from tests.support.waiting import until


def statuses(workers):
    return {node.name: node.status for node in workers.nodes()}


@pytest.mark.faults
@pytest.mark.on("redis", "amqp", also=["sqlite", "postgres"])
async def test_a_suspended_worker_is_blocked_and_holds_up_no_poll(app, start_worker):
    frozen = await start_worker("-c1", "-n", "frozen@h", "-Q", "a", worker_lease=120)
    frozen.signal(signal.SIGSTOP)
    app.conf.worker_lease = 120
    name = "(unnamed worker 1)" if app.conf.broker.driver == "amqp" else "frozen@h"
    async with app.worker(hostname="well@h", queues=["b"]), Monitor(app) as monitor:
        workers = monitor.workers
        await until(lambda: statuses(workers) == {name: "blocked", "well@h": "running"})
        await asyncio.wait_for(workers.ask(timeout=3600), 20)

        frozen.signal(signal.SIGCONT)
        await until(lambda: statuses(workers) == {"frozen@h": "running", "well@h": "running"})


@pytest.mark.faults
@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_a_worker_is_not_lost_for_being_slow_to_return_from_an_outage(
    proxy, app, start_worker, monkeypatch
):
    async def polls():
        try:
            await workers.ask(timeout=0.2)
        except BrokerUnavailable:
            return False
        return True

    async def fails():
        return not await polls()

    async def is_lost():
        return await polls() and statuses(workers) == {"w@h": "lost"}

    monkeypatch.setattr("aqworker.monitor.workers.PATIENCE", 0)
    monkeypatch.setattr("aqworker.monitor.workers.RECOVERY", 3600)
    worker, workers = await start_worker("-c1", "-n", "w@h"), Workers(app)
    await workers.ask(timeout=20)
    proxy.go_down()
    await until(fails)
    worker.kill_with_descendants()
    proxy.come_up()
    for _ in range(2):
        await until(polls)
    assert statuses(workers) == {"w@h": "running"}
    monkeypatch.setattr("aqworker.monitor.workers.RECOVERY", 0)
    await until(is_lost)
