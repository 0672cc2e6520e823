"""taskiq, on Redis Streams or RabbitMQ."""

import contextlib

import tally

if tally.URL.startswith("redis"):
    from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

    broker = RedisStreamBroker(
        tally.URL, queue_name=tally.NAME, consumer_id="0", max_connection_pool_size=200
    )
    if tally.KEEP_RESULTS:
        results = RedisAsyncResultBackend(
            tally.URL, result_ex_time=86_400, max_connection_pool_size=200
        )
        broker = broker.with_result_backend(results)
else:
    from taskiq_aio_pika import AioPikaBroker, Exchange, Queue, QueueType

    # A classic queue: it drains faster for taskiq than the quorum queue that aqworker uses.
    queue = Queue(name=tally.NAME, type=QueueType.CLASSIC)
    broker = AioPikaBroker(
        tally.URL, qos=200, exchange=Exchange(name=tally.NAME), task_queues=[queue]
    )


@broker.task(task_name="noop")
async def noop(number: int) -> int:
    return tally.tick(number)


@contextlib.asynccontextmanager
async def connect():
    await broker.startup()
    yield noop.kiq
    await broker.shutdown()


if __name__ == "__main__":
    tally.main_async(connect)
