"""Large messages are read a page at a time, so that memory stays bounded."""

import json

import pytest

from aqworker.control.scheduled import delayed_tasks
from aqworker.drivers.broker import Lane
from tests.support.drivers import Ear, publish
from tests.support.memory import MB, memory_under
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqlite", "redis", "amqp", "postgres")

PAGE_BYTES = 4 * MB
DEFAULT = Lane("default", "inline")


async def test_large_messages_are_listed_and_purged_a_few_at_a_time(make_backend):
    broker = (backend := make_backend()).broker
    ids = [f"job-{number}" for number in range(18)]
    for id in ids:
        body = json.dumps({"v": 1, "id": id, "task": "t", "args": ["x" * 2 * MB, 7]}).encode()
        await publish(broker, body, lane=DEFAULT, delay=3600)
    with memory_under(20 * MB):
        listed = [each for _, each in await delayed_tasks(backend, [DEFAULT])]
    assert [each.id for each in listed] == ids
    assert json.loads(bytes(listed[0].args))[1] == 7

    await publish(broker, b"small", *[bytes(2 * MB)] * 6)
    sizes = [sum(map(len, batch)) async for batch in broker.purge(Lane("jobs", "inline"))]
    assert sum(sizes) == 12 * MB + 5
    assert max(sizes) <= 2 * PAGE_BYTES


@pytest.mark.on("sqlite", "postgres")
async def test_large_broadcasts_are_read_a_few_at_a_time(app, broker):
    sizes, ear = [], Ear()
    ear.on_message = lambda body: sizes.append(len(body))
    broker.subscribe("news", ear)
    await until(lambda: ear.listening)
    news = [("news", bytes(MB))] * 30
    with memory_under(15 * MB):
        # This loop is blocked meanwhile, so that sending and reading do not add up.
        app._client.run_sync(lambda: app.backend().broker.broadcast(news))
        await until(lambda: len(sizes) == 30)
