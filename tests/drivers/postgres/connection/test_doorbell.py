import asyncio

import pytest

from aqworker.drivers.postgres.connection import doorbell
from tests.support.postgres_connections import sessions
from tests.support.proxy import Proxy
from tests.support.waiting import until


async def watching(postgres, *topics):
    """Return an event for each topic, once rings are heard."""
    events = [asyncio.Event() for _ in topics]
    for topic, event in zip(topics, events, strict=True):
        postgres.watch(topic, event)
    await until(lambda: postgres.poll_interval == 1)
    for event in events:
        assert event.is_set(), "it may have missed a ring before now"
        event.clear()
    return events


async def test_a_ring_wakes_only_its_topic_in_its_namespace(connect, postgres_server, route):
    topic = "* a\0b\ud800'" * 2000
    rung, other = await watching(connect(postgres_server.url), topic, "other")
    connect(route.url, "elsewhere").ring("other")
    connect(route.url).ring(topic)
    await until(rung.is_set)
    assert not other.is_set()


async def test_a_process_hears_its_own_ring_at_once_and_only_once(connect, postgres_server):
    postgres, other = connect(postgres_server.url), connect(postgres_server.url)
    own, later = await watching(postgres, "own", "later")
    [heard] = await watching(other, "own")
    postgres.ring("own")
    assert own.is_set()
    own.clear()
    await until(heard.is_set)
    other.ring("later")
    await until(later.is_set)
    assert not own.is_set()


async def test_a_busy_sender_sends_few_notifications_and_loses_no_ring(
    connect, postgres_server, monkeypatch
):
    [last] = await watching(connect(postgres_server.url), "last")
    sender, sent = connect(postgres_server.url), []
    fetch, clock = sender.fetch, asyncio.get_running_loop().time
    monkeypatch.setattr(sender, "fetch", lambda *call: sent.append(call) or fetch(*call))
    began = clock()
    while clock() < began + 0.2:
        for _ in range(10):
            sender.ring("busy")
        await asyncio.sleep(0)
    sender.ring("last")
    await until(last.is_set)
    assert len(sent) <= 2 + (clock() - began) / 0.025


@pytest.mark.parametrize("topics", [600, 5000])
async def test_any_number_of_topics_can_be_rung_together(connect, postgres_server, topics):
    events = await watching(connect(postgres_server.url), *map(str, range(topics)))
    sender = connect(postgres_server.url)
    for topic in range(topics):
        sender.ring(str(topic))
    await until(lambda: all(event.is_set() for event in events))


async def test_a_sender_that_closes_at_once_still_rings(connect, postgres_server):
    [rung] = await watching(connect(postgres_server.url), "topic")
    await (sender := connect(postgres_server.url)).connect()
    sender.ring("topic")
    await sender.close()
    await until(rung.is_set, timeout=5)


@pytest.mark.faults
@pytest.mark.parametrize("fault", ["cut", "swallow"])
async def test_watchers_poll_through_a_gap_and_are_woken_after_it(
    connect, postgres_server, monkeypatch, fault
):
    monkeypatch.setattr(doorbell, "_PING_INTERVAL", 0.05 if fault == "swallow" else 60)
    async with Proxy(postgres_server.url) as proxy:
        [event] = await watching(postgres := connect(proxy.url), "topic")
        proxy.refusing, postgres.dialer.timeout = True, 0.2
        getattr(proxy, fault)()
        await until(event.is_set)
        assert postgres.poll_interval < 1
        event.clear()
        proxy.refusing, postgres.dialer.timeout = False, 10
        await until(event.is_set)
        event.clear()
        connect(postgres_server.url).ring("topic")
        await until(event.is_set)
        await postgres.close()


async def test_behind_a_pooler_nothing_listens_and_watchers_poll(connect, pgbouncer):
    postgres = connect(pgbouncer.url)
    postgres.watch("topic", asyncio.Event())
    await until(postgres._doorbell._listening.done)
    assert postgres.poll_interval < 1
    assert not await postgres.fetch("SELECT pg_listening_channels()")


async def test_the_listener_outlasts_the_last_watcher_only_for_a_while(
    connect, postgres_server, database, monkeypatch
):
    monkeypatch.setattr(doorbell, "_PING_INTERVAL", 0.02)
    monkeypatch.setattr(doorbell, "_LINGER", 0.05)
    postgres = connect(postgres_server.url_of(database))
    for _ in range(2):
        unwatch = postgres.watch("topic", asyncio.Event())
        await until(lambda: postgres.poll_interval == 1)
        unwatch()
        await until(lambda: not sessions(postgres_server, database))
