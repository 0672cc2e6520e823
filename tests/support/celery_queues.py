"""Looking into Celery's queues, and putting things there that no producer would."""

import json
import uuid

from tests.support.waiting import until


async def depth(site, queue="celery"):
    """Count the messages that wait, as Flower and autoscalers do."""

    def count():
        with site.app.connection_for_write() as connection:
            if connection.transport.driver_type == "redis":
                return connection.default_channel._size(queue)
            return connection.default_channel.queue_declare(queue, passive=True).message_count

    return await site.call(count)


async def until_depth(site, expected, queue="celery"):
    async def reached():
        return await depth(site, queue) == expected

    await until(reached)


async def send_many(site, name, values, **options):
    def send():
        return [site.app.send_task(name, [value], **options) for value in values]

    return await site.call(send)


async def send_raw(site, body, *, content_type="application/json", **headers):
    """Send any body with these headers, and return the result for which its sender would wait."""
    headers = {"id": str(uuid.uuid4()), "task": "echo"} | headers
    id = headers["id"] if isinstance(headers["id"], str) else ""

    def send():
        with site.app.producer_or_acquire() as producer:
            producer.publish(
                body if isinstance(body, bytes) else json.dumps(body).encode(),
                routing_key="celery",
                declare=[site.app.amqp.queues["celery"]],
                content_type=content_type,
                content_encoding="binary",
                headers={name: value for name, value in headers.items() if value is not None},
                correlation_id=id[:100],
            )
        return site.app.AsyncResult(id) if id else None

    return await site.call(send)


async def take_all(site, queue="celery"):
    """Take everything out of a Celery queue."""

    def take():
        with site.app.connection_for_read() as connection:
            bound = site.app.amqp.queues[queue](connection.default_channel)
            bound.declare()
            return list(iter(lambda: bound.get(no_ack=True), None))

    return await site.call(take)
