"""The settings for what a worker does when its broker goes away."""

import pytest

from tests.support.processes import is_gone
from tests.support.waiting import lines, until, until_stats

pytestmark = pytest.mark.faults


@pytest.mark.on("redis", also=["postgres"])
async def test_a_worker_can_wait_for_its_broker_at_start_and_give_up_on_it_later(
    proxy, start_worker
):
    proxy.go_down()
    settings = {"broker_connection_retry_on_startup": True, "broker_connection_retry": False}
    worker = await start_worker("-c", 1, wait=False, **settings)
    await worker.logs("Trying again")
    proxy.come_up()
    await worker.logs("\nready\n")
    proxy.go_down()
    assert await worker.exit_status() == 69


@pytest.mark.on("amqp+store")
async def test_running_tasks_can_be_cancelled_when_the_connection_is_lost(
    proxy, sample, start_worker, log, gate
):
    await start_worker("-c", 1, worker_cancel_long_running_tasks_on_connection_loss=True)
    job = await sample.hold_in_pool.enqueue(log, gate)
    await until(lambda: lines(log))
    proxy.cut()
    await until(lambda: len(lines(log)) == 2)
    assert is_gone(int(lines(log)[0].split()[1]))
    gate.touch()
    assert await job.result(20) == 1


@pytest.mark.on("amqp+store")
@pytest.mark.parametrize(("reduction", "reserved"), [(True, 2), (False, 4)])
async def test_after_a_reconnection_running_tasks_count_against_prefetch_unless_told(
    proxy, sample, start_worker, make_app, rabbit_server, log, gate, reduction, reserved
):
    direct = make_app(broker_url=rabbit_server.url)
    await start_worker(
        "-c",
        1,
        "--coroutines",
        2,
        "--prefetch-multiplier",
        2,
        worker_enable_prefetch_count_reduction=reduction,
    )
    await sample.app.enqueue_many([sample.hold.call(log, gate)] * 2)
    await until(lambda: len(lines(log)) == 2)
    proxy.go_down()
    await until_stats(direct, ready=2)
    await direct.queues.purge()  # as if other workers had taken them
    for _ in range(9):
        await direct.send("hold", [log, gate])
    proxy.come_up()

    async def holds(count):
        return [len(each) for each in (await direct.control.inspect().reserved()).values()] == [
            count
        ]

    await until(lambda: holds(reserved))
