"""Our worker in an environment that has the oldest supported Celery and kombu."""

import signal

import pytest
from celery import chord

from tests.support.celery_sample import OutOfStock


@pytest.mark.libraries
@pytest.mark.on("redis", also=["amqp"])
async def test_a_worker_serves_celery_through_the_oldest_celery(site):
    worker, s = await site.start_worker("--hostname=old@test", oldest=True), site.s
    assert (await site.get(await site.send("celery_version"))).startswith("5.5.")
    assert await site.get(await site.send("add", 1, 2, countdown=0.1, priority=3)) == 3
    with pytest.raises(OutOfStock, match="shoes"):
        await site.get(await site.send("fail", "shoes"))
    sums = chord([s("add", n, n) for n in range(3)], s("total"), app=site.app) | s("add", 1)
    assert await site.get(await site.call(sums.delay)) == 7
    with pytest.raises(Exception, match="pickle"):
        await site.get(await site.send("echo", 1, serializer="pickle"))

    replies = await site.call(site.app.control.ping, ["old@test"], timeout=30)
    assert replies == [{"old@test": {"ok": "pong"}}]
    worker.signal(signal.SIGTERM)
    assert await worker.exit_status() == 0
