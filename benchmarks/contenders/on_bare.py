"""The ceiling: the usual client libraries in a batched loop, with no queue library around them."""

import asyncio
import contextlib
import json
import sys
from concurrent.futures import ProcessPoolExecutor

import tally


@contextlib.asynccontextmanager
async def connect_redis():
    import redis.asyncio

    waiting = []

    async def flush():
        while waiting:
            batch, waiting[:] = waiting[:], []
            pipeline = client.pipeline(transaction=False)
            for number, _ in batch:
                pipeline.xadd(tally.NAME, {"m": json.dumps([number])})
            await pipeline.execute()
            for _, sent in batch:
                sent.set_result(None)

    def send(number):
        nonlocal flushing
        waiting.append((number, sent := asyncio.Future()))
        if flushing.done():
            flushing = asyncio.create_task(flush())
        return sent

    flushing = asyncio.create_task(flush())
    async with redis.asyncio.from_url(tally.URL, protocol=2) as client:
        yield send


async def work_redis():
    import redis.asyncio

    client = redis.asyncio.from_url(tally.URL, protocol=2, socket_timeout=None)
    await client.xgroup_create(tally.NAME, "g", id="0", mkstream=True)
    while True:
        ((_, entries),) = await client.xreadgroup("g", "c", {tally.NAME: ">"}, count=500, block=0)
        pipeline = client.pipeline(transaction=False)
        for id, fields in entries:
            result = tally.tick(*json.loads(fields[b"m"]))
            if tally.KEEP_RESULTS:
                pipeline.set(id, result, ex=86_400)
        ids = [id for id, _ in entries]
        await pipeline.xack(tally.NAME, "g", *ids).xdel(tally.NAME, *ids).execute()


async def open_channel():
    import aiormq

    channel = await (await aiormq.connect(tally.URL)).channel(frame_buffer_size=1000)
    await channel.queue_declare(tally.NAME, durable=True, arguments={"x-queue-type": "quorum"})
    return channel


@contextlib.asynccontextmanager
async def connect_amqp():
    from pamqp.commands import Basic

    channel = await open_channel()
    yield lambda number: channel.basic_publish(
        b"[%d]" % number, routing_key=tally.NAME, properties=Basic.Properties(delivery_mode=2)
    )
    await channel.connection.close()


async def work_amqp():
    async def on_message(message):
        tally.tick(*json.loads(message.body))
        if message.delivery_tag % 100 == 0:
            await channel.basic_ack(message.delivery_tag, multiple=True)

    channel = await open_channel()
    await channel.basic_qos(prefetch_count=500)
    await channel.basic_consume(tally.NAME, on_message)
    await asyncio.Future()


if __name__ == "__main__":
    if sys.argv[1] == "burn":
        with ProcessPoolExecutor(2) as pool:
            list(pool.map(tally.burn, range(int(sys.argv[2]))))
    elif tally.URL.startswith("redis"):
        tally.main_async(connect_redis, work_redis)
    else:
        tally.main_async(connect_amqp, work_amqp)
