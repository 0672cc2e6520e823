import asyncio

import pytest

from tests.support.drivers import LANE, bodies, consuming, publish, take
from tests.support.waiting import until


@pytest.mark.one_server
@pytest.mark.on("redis")
async def test_a_read_outlasts_an_entry_that_is_gone_when_it_wakes(broker, raw_redis):
    def add_and_delete_while_it_waits(stream):
        if is_waiting := any(
            each["cmd"] == "xreadgroup" and "b" in each["flags"] for each in raw_redis.client_list()
        ):
            raw_redis.pipeline().xadd(stream, {"gone": ""}, "1-1").xdel(stream, "1-1").execute()
        return is_waiting

    async with consuming(broker) as consumer:
        taking = asyncio.create_task(take(consumer, 1))
        await until(lambda: add_and_delete_while_it_waits(consumer._layout.lane(LANE).stream))
        await publish(broker, b"next")
        assert bodies(await taking) == [b"next"]
