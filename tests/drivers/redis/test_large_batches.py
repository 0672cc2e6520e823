"""However large a batch, no command has more arguments than a hosted Redis allows."""

import asyncio

import pytest
from msgspec.structs import replace

from aqworker.drivers.broker import ACK, RELEASE, Bury, Lane, Outgoing, Replace
from aqworker.drivers.store import Entry
from aqworker.drivers.waitlists import Change, LimitTerms, Settlement, TakeRequest, Waiter
from tests.support.drivers import LANE, Ear, bodies, consuming, numbered, publish, take
from tests.support.redis_monitor import MOST_ARGUMENTS, watching
from tests.support.waiting import until

pytestmark = [pytest.mark.on("redis"), pytest.mark.one_server, pytest.mark.slow]

MANY = MOST_ARGUMENTS + 1
NEXT = Lane("next", "odd track\n:inline")


@pytest.fixture
async def backend(make_backend, redis_server):
    backend = make_backend()
    await backend.connect()
    with watching(redis_server):
        yield backend


async def depth(broker, lane):
    return await broker.depth(lane.queue, [lane.track])


@pytest.mark.parametrize("delay", [0, 60])
async def test_messages_are_published_in_order_and_purged(backend, delay):
    await publish(backend.broker, *numbered(MANY), delay=delay)
    purged = [body async for page in backend.broker.purge(LANE) for body in page]
    assert purged == numbered(MANY)


@pytest.mark.parametrize(
    ("action", "left"),
    [
        (ACK, (0, 0, 0, 0)),
        (RELEASE, (MANY, 0, 0, 0)),
        (Bury(b"letter"), (0, 0, 0, MANY)),
        (Replace([Outgoing(LANE, b"now"), Outgoing(LANE, b"later", 60)]), (MANY, 0, MANY, 0)),
    ],
    ids=["ack", "release", "bury", "replace"],
)
async def test_deliveries_are_settled(backend, action, left):
    await publish(backend.broker, *numbered(MANY))
    async with consuming(backend.broker) as consumer:
        taken = await take(consumer, MANY)
        assert await consumer.holds(taken) == [True] * MANY
        assert await consumer.settle([(each, action) for each in taken]) == [True] * MANY
        assert await depth(backend.broker, LANE) == left


async def test_one_delivery_is_replaced_by_any_number_of_successors(backend):
    await publish(backend.broker, b"first")
    async with consuming(backend.broker, [LANE, NEXT]) as consumer:
        (first,) = await take(consumer, 1)
        successors = [Outgoing(NEXT, body) for body in numbered(MANY)]
        assert await consumer.settle([(first, Replace(successors))]) == [True]
        assert bodies(await take(consumer, MANY)) == numbered(MANY)


async def test_a_tick_has_any_number_of_messages(backend):
    batch = [Outgoing(LANE, body) for body in numbered(MANY)]
    assert [await backend.broker.publish_once("n", 1, 60, batch) for _ in "ab"] == [True, False]
    assert (await depth(backend.broker, LANE)).ready == MANY


async def test_one_batch_goes_to_any_number_of_queues(backend):
    await backend.broker.publish_all([Outgoing(Lane(f"q{n}", "inline"), b"") for n in range(MANY)])
    assert len(await backend.broker.known_queues(["inline"])) == MANY


async def test_records_are_followed_written_and_expired(backend):
    store, ids, ear = backend.store, [str(number) for number in range(MANY)], Ear()
    for id in ids:
        store.follow(id, ear)
    await until(lambda: ear.listening == MANY)
    await store.write([Entry(id, "", 2, True, 3600, id.encode()) for id in ids])
    await until(lambda: len(ear.heard) == MANY)
    await store.expire([("", id) for id in ids], 60)
    assert all(0 < left <= 60 for left in await asyncio.gather(*map(store.time_left, ids)))


async def test_jobs_are_revoked_and_looked_up(backend):
    store, keys = backend.store, [str(number) for number in range(MANY)]
    await store.revoke(dict.fromkeys(keys, 3600))
    await store.let_lapse(keys, 60)
    assert await store.revoked_among(["other", *keys]) == set(keys)
    assert max((await store.revocations(MANY)).values()) <= 60


async def test_keyed_jobs_are_put_hurried_taken_settled_and_purged(backend):
    lists, names = backend.store.waitlists, [str(number) for number in range(MANY)]
    await lists.take_lease(lambda: None)
    waiters = [Waiter(each, 0, LANE, "task", b"", each, sequence=each, delay=60) for each in names]
    assert await lists.put(waiters) == names
    await lists.hurry(names)
    terms = {"task": LimitTerms("limit", 1, 60)}
    for number in range(MANY):
        reply = await lists.take(TakeRequest([LANE.queue], LANE.track, terms, MANY, 2**30, number))
        if not reply.taken:
            break
    holds = await lists.held()
    successors = {each.job: replace(each, turn=1) for each in waiters}
    again = [Settlement(hold, Change.REPLACE, successors[hold.job]) for hold in holds]
    assert await lists.settle(again) == [True] * MANY
    purged = []
    while page := await lists.purge(LANE.queue):
        purged += [each.job for each in page]
    assert purged == names[::-1]
