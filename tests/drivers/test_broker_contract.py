"""What every broker driver must do."""

import asyncio
import time
from contextlib import aclosing, suppress

import pytest

from aqworker import BrokerUnavailable
from aqworker.drivers.broker import ACK, RELEASE, Bury, Lane, Member, Outgoing, Replace
from tests.support.census import census
from tests.support.drivers import (
    LANE,
    Ear,
    bodies,
    consuming,
    delayed_bodies,
    numbered,
    publish,
    take,
)
from tests.support.waiting import until, until_counts

pytestmark = [pytest.mark.on("sqlite", "redis", "amqp", "postgres"), pytest.mark.slow]

TRACKS = ("inline", "pool")


@pytest.fixture
async def broker(make_backend):
    return make_backend(worker_lease=1).broker


async def until_depth(broker, queue="jobs", **expected):
    async def told():
        return (await broker.depth(queue, TRACKS))._asdict()

    await until_counts(told, lambda: census(broker._settings.namespace, queue), expected)


async def letters(broker):
    return sorted([each.letter async for page in broker.dead("jobs") for each in page.letters])


async def bury(broker, *contents):
    await publish(broker, *contents)
    async with consuming(broker, window=len(contents)) as consumer:
        taken = await take(consumer, len(contents))
        await consumer.settle([(delivery, Bury(b"dead " + delivery.body)) for delivery in taken])


async def test_messages_sent_before_any_consumer_arrive_in_order_and_unchanged(broker):
    sent = [*numbered(300), bytes(range(256)), b"", b"x" * 300_000]
    await publish(broker, *sent)
    async with consuming(broker, window=500) as consumer:
        taken = await take(consumer, len(sent))
    assert bodies(taken) == sent
    assert {(delivery.lane, delivery.crashes) for delivery in taken} == {(LANE, 0)}


async def test_a_waiting_fetch_gets_a_message_that_comes_later(broker, make_backend):
    async with consuming(broker) as consumer:
        fetching = asyncio.create_task(take(consumer, 1))
        await until_depth(broker, ready=0)
        await publish(make_backend().broker, b"late")
        assert bodies(await fetching) == [b"late"]


async def test_an_acknowledged_message_is_gone_and_its_unsettled_neighbours_are_not(broker):
    await publish(broker, *numbered(6))
    async with consuming(broker) as consumer:
        taken = await take(consumer, 6)
        await until_depth(broker, ready=0, unacked=6)
        finished = [(taken[index], ACK) for index in (0, 1, 3, 5)]
        assert await consumer.settle(finished) == [True] * 4
        await consumer.settle(finished)  # a repeat is harmless
        assert await consumer.holds(taken) == [False, False, True, False, True, False]
    async with consuming(broker) as consumer:
        assert bodies(await take(consumer, 2)) == [b"2", b"4"]
        await until_depth(broker, ready=0, unacked=2)


async def test_a_released_message_comes_again_with_no_crash_counted(broker):
    await publish(broker, b"again")
    for _ in range(3):
        async with consuming(broker) as consumer:
            (delivery,) = await take(consumer, 1)
            assert (delivery.body, delivery.crashes) == (b"again", 0)
            await consumer.assign([], 0)
            assert await consumer.settle([(delivery, RELEASE)]) == [True]
            await until_depth(broker, ready=1, unacked=0)


async def test_a_replacement_is_made_once_even_if_asked_for_twice(broker):
    other = Lane("jobs", "pool")
    await publish(broker, b"old")
    async with consuming(broker) as consumer:
        replacement = [((await take(consumer, 1))[0], Replace([Outgoing(other, b"new", 0.05)]))]
        assert await consumer.settle(replacement) == [True]
        assert await consumer.settle(replacement) == [False]
    await until_depth(broker, ready=1, unacked=0, delayed=0)
    async with consuming(broker, [other]) as consumer:
        assert bodies(await take(consumer, 1)) == [b"new"]


@pytest.mark.parametrize("queue", ["jobs", "elsewhere"])
async def test_one_delivery_can_have_several_successors(broker, queue):
    near, far = Lane("jobs", "pool"), Lane(queue, "suspect")
    successors = [Outgoing(near, b"one"), Outgoing(far, b"two"), Outgoing(near, b"three", 0.05)]
    await publish(broker, b"parent", b"neighbour")
    async with consuming(broker) as consumer:
        parent, neighbour = await take(consumer, 2)
        batch = [(parent, Replace(successors)), (neighbour, Bury(b"dead"))]
        assert await consumer.settle(batch) == [True, True]
        assert await consumer.settle(batch) == [False, False]
    async with consuming(broker, [LANE, near, far]) as consumer:
        taken = await take(consumer, 3)
        assert {(each.lane, each.body) for each in taken} == {(s.lane, s.body) for s in successors}
        await until_depth(broker, ready=0, delayed=0, dead=1)


async def test_a_delay_is_never_cut_short_and_a_long_one_holds_up_no_other(broker):
    async with consuming(broker) as consumer:
        await publish(broker, b"tomorrow", delay=86_400)
        await publish(broker, b"a minute", delay=60)
        sent = time.monotonic()
        await publish(broker, b"sooner", delay=0.25)
        await publish(broker, b"soon", b"soon", delay=0.7)
        assert bodies(await take(consumer, 1)) == [b"sooner"]
        assert time.monotonic() - sent >= 0.25
        assert bodies(await take(consumer, 2)) == [b"soon", b"soon"]
        assert time.monotonic() - sent >= 0.7
        await until_depth(broker, ready=0, delayed=2)


async def test_the_longest_delay_is_accepted(broker):
    await publish(broker, b"far off", delay=broker.max_delay)
    await until_depth(broker, ready=0, delayed=1)


async def test_competing_consumers_get_each_due_message_once(broker, make_backend):
    sent = numbered(1000)
    received = []

    async def drain():
        async with consuming(make_backend().broker) as consumer:
            while True:
                taken = await consumer.fetch(50)
                await consumer.settle([(delivery, ACK) for delivery in taken])
                received.extend(bodies(taken))

    drains = [asyncio.create_task(drain()) for _ in range(4)]
    await publish(broker, *sent, delay=0.1)
    await until(lambda: len(received) >= len(sent))
    await until_depth(broker, ready=0, unacked=0, delayed=0)
    for task in drains:
        task.cancel()
    await asyncio.wait(drains)
    assert sorted(received) == sorted(sent)


async def test_a_long_lane_does_not_starve_a_short_one(broker):
    quiet = Lane("quiet", "inline")
    await publish(broker, *numbered(200))
    await publish(broker, b"quiet", lane=quiet)
    async with consuming(broker, [LANE, quiet], window=5) as consumer:
        seen = []
        while b"quiet" not in seen:
            taken = await consumer.fetch(5)
            assert len(taken) <= 5
            seen += bodies(taken)
            await consumer.settle([(delivery, ACK) for delivery in taken])
    assert len(seen) < 100


async def test_stopping_gives_back_what_a_cancelled_fetch_had_taken(broker):
    await publish(broker, *numbered(20))
    for turns in range(12):  # cancelled at each stage of its way to the server and back
        async with consuming(broker) as consumer:
            fetching = asyncio.create_task(consumer.fetch(20))
            for _ in range(turns):
                await asyncio.sleep(0)
            fetching.cancel()
            (taken,) = await asyncio.gather(fetching, return_exceptions=True)
            await consumer.assign([], 0)
            if isinstance(taken, list):
                await consumer.settle([(delivery, RELEASE) for delivery in taken])
            await until_depth(broker, ready=20, unacked=0)
    async with consuming(broker) as consumer:
        assert {delivery.crashes for delivery in await take(consumer, 20)} == {0}


async def test_a_vanished_holders_messages_go_to_another_and_it_can_no_longer_move_them(
    broker, make_backend
):
    await publish(broker, b"orphan")
    doomed = make_backend().broker
    async with consuming(doomed) as stale:
        (first,) = await take(stale, 1)
        await getattr(doomed, "_leases", doomed).close()  # on RabbitMQ, the connection is the lease
        async with consuming(broker) as heir:
            (second,) = await take(heir, 1)
            assert (second.body, second.crashes) == (b"orphan", 1)

            assert await stale.holds([first]) == [False]
            for action in (RELEASE, Bury(b"dead"), Replace([Outgoing(LANE, b"retry")])):
                assert await stale.settle([(first, action)]) == [False]
            assert await heir.holds([second]) == [True]
            await until_depth(broker, ready=0, unacked=1, dead=0)


async def test_dead_letters_can_be_listed_again_and_again_and_removed_one_by_one(broker):
    await bury(broker, *numbered(120))
    expected = sorted(b"dead " + body for body in numbered(120))
    await until_depth(broker, ready=0, unacked=0, dead=120)
    assert await letters(broker) == expected

    async with aclosing(broker.dead("jobs")) as pages:
        page = await anext(pages)
        await page.remove([each for each in page.letters if each.letter == b"dead 3"])
    expected.remove(b"dead 3")
    assert await letters(broker) == expected


async def test_dead_letters_expire(make_backend):
    for lifetime in (1, 10):  # the second is for a machine so slow that the first letter has gone
        broker, began = make_backend(dead_letter_expires=lifetime).broker, time.monotonic()
        await bury(broker, b"brief")
        counted = (await broker.depth("jobs", TRACKS)).dead
        if counted or time.monotonic() < began + lifetime - 0.01:
            break
    assert counted == 1
    await until_depth(broker, dead=0)
    assert await letters(broker) == []


async def test_purge_yields_what_waits_and_leaves_what_is_held(broker):
    await publish(broker, b"held")
    async with consuming(broker, window=1) as consumer:
        held = await take(consumer, 1)
        await publish(broker, *numbered(600))
        purged = [body async for batch in broker.purge(LANE) for body in batch]
        assert sorted(purged) == sorted(numbered(600))
        assert await consumer.holds(held) == [True]
        await until_depth(broker, ready=0, unacked=1)


@pytest.mark.on("sqlite", "redis", "postgres")
async def test_purge_covers_delayed_and_returned_messages(broker):
    await publish(broker, b"returned")
    async with consuming(broker) as consumer:
        await take(consumer, 1)
    await publish(broker, b"delayed", delay=60)
    purged = [body async for batch in broker.purge(LANE) for body in batch]
    assert sorted(purged) == [b"delayed", b"returned"]
    assert await broker.depth("jobs", TRACKS) == (0, 0, 0, 0)


@pytest.mark.on("sqlite", "redis", "postgres")
async def test_queues_are_known_while_they_are_in_use(broker):
    await publish(broker, b"x", lane=Lane("größe {1}", "pool"))
    assert await broker.known_queues(TRACKS) == {"größe {1}"}
    assert [batch async for batch in broker.purge(Lane("größe {1}", "pool"))] == [[b"x"]]
    assert await broker.known_queues(TRACKS) == set()


async def test_a_queue_that_was_never_used_is_empty(broker):
    assert not any(await broker.depth("nothing", TRACKS))
    assert [batch async for batch in broker.purge(LANE)] == []
    assert await letters(broker) == []


async def test_any_text_names_a_queue_of_its_own(broker):
    names = [
        "a",
        "A",
        "a b",
        "a_b",
        "a.inline",
        "{a}",
        "a}:dead",
        "#",
        "*",
        "'; --",
        "\0\n",
        "語" * 66,
    ]
    lanes = [Lane(name, "inline") for name in names]
    for lane in lanes:
        await publish(broker, lane.queue.encode(), lane=lane, delay=0.01)
    async with consuming(broker, lanes) as consumer:
        taken = await take(consumer, len(lanes))
    assert {(each.lane.queue, each.body.decode()) for each in taken} == {(n, n) for n in names}


async def test_namespaces_are_apart(broker, make_backend):
    await publish(make_backend(namespace="elsewhere").broker, b"theirs")
    await publish(broker, b"ours")
    assert (await broker.depth("jobs", TRACKS)).ready == 1


async def test_a_broadcast_reaches_every_listener_of_its_topic_from_then_on(broker, make_backend):
    other = make_backend().broker
    await other.broadcast([("news", b"too early")])
    near, far, sport, stranger = Ear(), Ear(), Ear(), Ear()
    leave = broker.subscribe("news", near)
    other.subscribe("news", far)
    broker.subscribe("sport", sport)
    foreign = make_backend(namespace="elsewhere").broker
    foreign.subscribe("news", stranger)
    await until(lambda: all(ear.listening for ear in (near, far, sport, stranger)))

    await broker.broadcast([("news", body) for body in numbered(250)])
    await until(lambda: len(near.heard) == len(far.heard) == 250)
    leave()
    await other.broadcast([("news", b"after"), ("sport", b"goal")])
    await foreign.broadcast([("news", b"abroad")])
    await until(lambda: sport.heard and stranger.heard and len(far.heard) == 251)

    assert near.heard == numbered(250)
    assert (far.heard[-1], sport.heard, stranger.heard) == (b"after", [b"goal"], [b"abroad"])


@pytest.mark.on("redis", "amqp")
async def test_a_listener_is_told_of_a_gap_and_then_hears_again(proxy, broker):
    ear = Ear()
    broker.subscribe("news", ear)
    await until(lambda: ear.listening)
    proxy.cut()
    await until(lambda: ear.losses and ear.listening == 2)
    await broker.broadcast([("news", b"back")])
    await until(lambda: ear.heard == [b"back"])


@pytest.mark.on("redis", "amqp", "postgres")
@pytest.mark.parametrize("call", ["publish", "depth", "take", "close"])
async def test_a_cancellation_is_kept_when_the_connection_drops_with_it(proxy, broker, call):
    """A service that went on after its cancellation would hold up a worker's shutdown for ever."""

    async def cancel_after(turns):
        with suppress(BrokerUnavailable):  # the news of the last drop may still be on its way
            await broker.depth("jobs", TRACKS)
        async with consuming(broker, [Lane("idle", "inline")]) as consumer:
            await broker.connect()

            async def take_one():
                await consumer.assign([LANE], 1)
                await consumer.fetch(1)

            calls = {
                "publish": lambda: broker.publish([Outgoing(Lane("other", "inline"), b"")]),
                "depth": lambda: broker.depth("jobs", TRACKS),
                "take": take_one,
                "close": consumer.close,
            }
            with proxy.stalled():
                task, before = asyncio.ensure_future(calls[call]()), proxy.requests
                await until(lambda: proxy.requests > before)
                proxy.cut()
            for _ in range(turns):
                await asyncio.sleep(0)
            came_in_time = task.cancel()
            await asyncio.wait([task], timeout=20)
            assert task.cancelled() == came_in_time
            await asyncio.gather(task, return_exceptions=True)
            return came_in_time

    # With each turn of the loop, the news of the drop gets further through the client.
    assert any([await cancel_after(turns) for turns in range(16)])


async def test_a_cancellation_that_is_pending_as_a_call_begins_is_kept(broker):
    async def interrupted():
        await broker.depth("jobs", TRACKS)
        asyncio.current_task().cancel()  # as `asyncio.run` does on Ctrl-C
        await broker.depth("jobs", TRACKS)

    await asyncio.wait([task := asyncio.create_task(interrupted())])
    assert task.cancelled()


@pytest.mark.on("redis", "amqp", "postgres")
async def test_a_task_that_cleans_up_after_its_cancellation_gets_ordinary_errors(proxy, broker):
    async def tidy():
        asyncio.current_task().cancel()
        with pytest.raises(asyncio.CancelledError):
            await asyncio.sleep(0)
        await broker.depth("jobs", TRACKS)

    proxy.go_down()
    with pytest.raises(BrokerUnavailable):
        await asyncio.create_task(tidy())


@pytest.mark.on("sqlite", "redis", "postgres")
async def test_one_fetch_takes_only_a_few_large_messages(broker):
    for _ in range(12):  # on a busy machine, all in one request could outlast its timeout
        await publish(broker, b"x" * 2**20)
    async with consuming(broker) as consumer:
        assert len(await consumer.fetch(100)) == 4
        await take(consumer, 8)


async def test_lanes_and_window_can_change_while_messages_are_held(broker):
    other = Lane("other", "inline")
    await publish(broker, *numbered(5))
    await publish(broker, *numbered(8), lane=other)
    async with consuming(broker, window=3) as consumer:
        held = await take(consumer, 1)
        await consumer.assign([other], 1)
        await until_depth(broker, ready=4, unacked=1)
        await take(consumer, 1)
        await consumer.assign([other], 7)
        assert {delivery.lane for delivery in await take(consumer, 7)} == {other}
        assert await consumer.settle([(held[0], Bury(b"held"))]) == [True]
    await broker.bury("jobs", b"acknowledged before")
    assert await letters(broker) == [b"acknowledged before", b"held"]


async def test_listing_delayed_messages_neither_reorders_nor_delays_them(broker):
    await publish(broker, b"elsewhere", lane=Lane("other", "inline"), delay=60)
    for delay in (3.2, 12.8):  # the second is for a machine so slow that some have fallen due
        lane, due = Lane(f"after-{delay}", "inline"), time.monotonic() + delay
        await publish(broker, b"later", lane=lane, delay=3600)
        for body in numbered(60):
            await publish(broker, body, lane=lane, delay=delay)
        listings = [await delayed_bodies(broker, lane) for _ in range(4)]
        if time.monotonic() < due:
            break
    assert listings == [[*numbered(60), b"later"]] * 4
    async with consuming(broker, [lane]) as consumer:
        assert bodies(await take(consumer, 60)) == numbered(60)


async def test_a_roster_counts_its_members_until_they_close(broker, make_backend, kind):
    def roster_of(*ids):
        return len(ids), None if kind == "amqp" else dict.fromkeys(ids, "same name")

    assert (await broker.roster("club")).live == 0
    members = [make_backend() for _ in range(2)]
    for number, backend in enumerate(members):
        await backend.broker.join("club", Member(f"id{number}", "same name"))
        backend.broker.subscribe("club", ear := Ear())
        await until(lambda: ear.listening)
    assert await broker.roster("club") == roster_of("id0", "id1")

    await members[0].close()

    async def one_left():
        return await broker.roster("club") == roster_of("id1")

    await until(one_left)


async def test_a_queues_first_lanes_are_emptied_first(broker):
    urgent = Lane("jobs", "inline-1")
    await publish(broker, *[b"usual"] * 10)
    await publish(broker, *[b"urgent"] * 10, lane=urgent)
    seen = []
    async with consuming(broker, [urgent, LANE], window=2) as consumer:
        while len(seen) < 20:
            (delivery,) = await consumer.fetch(1)
            seen.append(delivery.body)
            await consumer.settle([(delivery, ACK)])
    assert seen == [b"urgent"] * 10 + [b"usual"] * 10


@pytest.mark.on("sqlite", "redis", "postgres")
@pytest.mark.one_server
async def test_a_serial_number_is_published_once(broker, make_backend):
    batch = [Outgoing(LANE, b"now"), Outgoing(Lane("jobs", "pool"), b"later", 60)]
    assert await broker.serial("tick") is None
    racers = [make_backend().broker.publish_once("tick", 2**42 + 1, 60, batch) for _ in range(5)]
    assert (await asyncio.gather(*racers)).count(True) == 1
    assert not await broker.publish_once("tick", 2**42, 60, batch)
    assert await broker.serial("tick") == 2**42 + 1
    await until_depth(broker, ready=1, delayed=1)
