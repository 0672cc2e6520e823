"""Small helpers for tests that talk to a broker or store directly."""

import asyncio
import contextlib

from aqworker.drivers.broker import Lane, Outgoing

LANE = Lane("jobs", "inline")


class Ear:
    """A listener that keeps what it hears."""

    def __init__(self):
        self.heard, self.listening, self.losses = [], 0, 0

    def on_listening(self):
        self.listening += 1

    def on_message(self, body):
        self.heard.append(body)

    def on_lost(self, error):
        self.losses += 1


async def publish(broker, *bodies, lane=LANE, delay=0):
    errors = await broker.publish([Outgoing(lane, body, delay) for body in bodies])
    assert list(errors) == [None] * len(bodies)


@contextlib.asynccontextmanager
async def consuming(broker, lanes=(LANE,), window=100, on_lost=lambda: None):
    consumer = broker.consume(on_lost)
    try:
        await consumer.assign(lanes, window)
        yield consumer
    finally:
        await consumer.close()


async def take(consumer, count):
    deliveries = []
    async with asyncio.timeout(20):
        while len(deliveries) < count:
            deliveries += await consumer.fetch(count - len(deliveries))
    return deliveries


def bodies(deliveries):
    return [delivery.body for delivery in deliveries]


def numbered(count):
    return [b"%d" % number for number in range(count)]


async def scanned(scan):
    return [each async for page in scan for each in page]


async def delayed_bodies(broker, lane=LANE):
    return bodies(await scanned(broker.scan_delayed([lane])))
