"""dramatiq, on Redis or on RabbitMQ with confirms."""

import dramatiq
import tally

if tally.URL.startswith("redis"):
    from dramatiq.brokers.redis import RedisBroker
    from dramatiq.results import Results
    from dramatiq.results.backends import RedisBackend

    broker = RedisBroker(url=f"{tally.URL}?max_connections=200")
    if tally.KEEP_RESULTS:
        broker.add_middleware(Results(backend=RedisBackend(url=tally.URL), store_results=True))
else:
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    broker = RabbitmqBroker(url=f"{tally.URL.rstrip('/')}/%2F", confirm_delivery=True)
dramatiq.set_broker(broker)


@dramatiq.actor(queue_name=tally.NAME)
def noop(number):
    tally.tick(number)
    return number if tally.KEEP_RESULTS else None  # or it would log a warning


if __name__ == "__main__":
    tally.main_sync(noop.send)
