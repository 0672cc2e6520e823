"""The helpers on which other tests rest must be able to fail."""

import pytest

from aqworker.drivers.broker import Lane
from tests.support.drivers import consuming, take
from tests.support.waiting import until_stats


@pytest.mark.on("sqlite", "redis", "amqp", "amqp+store", also=["postgres"])
async def test_a_wait_for_a_count_fails_while_the_count_is_another(app, double, make_backend):
    await double.enqueue(1)
    await double.options(countdown=3600).enqueue(2)
    async with consuming(make_backend().broker, [Lane("default", "inline")]) as consumer:
        await take(consumer, 1)
        await until_stats(app, ready=0, unacked=1, delayed=1, dead=0)
        for wrong in ({"unacked": 0}, {"unacked": 2}, {"delayed": 0}, {"delayed": 2}):
            with pytest.raises(AssertionError, match="gave up"):
                await until_stats(app, timeout=0, ready=0, **wrong)
