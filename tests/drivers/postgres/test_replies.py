"""The server commits only once it has sent the reply, so a reply must fit in a socket's buffer."""

import asyncio

import pytest

from aqworker.drivers.broker import Lane
from aqworker.drivers.journals import EncodedEntry, JournalWriter, PostTerms, Suspension
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.connection.refusals import _bytes_in
from aqworker.drivers.waitlists import Change
from tests.drivers.test_waitlists_contract import Process, debounced, waiter
from tests.support.drivers import LANE, bodies, consuming, publish

pytestmark = pytest.mark.on("postgres")

PAYLOADS = [b"small", b"a" * 100_000, *(b"%300d" % n for n in range(300)), b"z" * 100_000]


@pytest.fixture(autouse=True)
def _no_write_has_a_large_reply(monkeypatch):
    async def measure(self, statement, *values):
        rows = await fetch(self, statement, *values)
        if _bytes_in(list(map(tuple, rows))) > 33_000:
            assert any(each in statement for each in ("read_", "list_purgeable")), statement
        return rows

    fetch = PostgresConnection.fetch
    monkeypatch.setattr(PostgresConnection, "fetch", measure)


async def test_large_messages_are_read_after_their_claim_has_committed(broker):
    other = Lane("other", "inline")
    await publish(broker, b"other", lane=other)
    await publish(broker, *PAYLOADS)
    async with consuming(broker) as consumer:
        await consumer.assign([LANE, other], 999)
        taken = await consumer.fetch(999)
    assert bodies([each for each in taken if each.lane == LANE]) == PAYLOADS
    assert bodies([each for each in taken if each.lane == other]) == [b"other"]


async def test_large_messages_are_read_before_they_are_purged(broker):
    await publish(broker, *PAYLOADS)
    assert [body async for page in broker.purge(LANE) for body in page] == PAYLOADS


async def test_large_keyed_jobs_are_taken_and_purged(make_backend):
    one = Process(make_backend())
    await one.lists.take_lease(lambda: None)
    await one.put(*(waiter(str(n), body=each) for n, each in enumerate(PAYLOADS)))
    assert [each.body for each in await one.take(999)] == PAYLOADS
    await one.settle(Change.RELEASE, *one.holds)
    assert sorted(each.body for each in await one.purge()) == sorted(PAYLOADS)


async def test_many_calls_are_merged_into_a_job_with_a_long_name(make_backend):
    one, first = Process(make_backend()), "x" * 200
    assert await one.put(*map(debounced, [first, *map(str, range(400))])) == [first] * 401
    assert [each.body for each in await one.purge()] == [b"399"]


async def test_large_suspended_jobs_are_woken(make_backend):
    journals = make_backend().store.journals

    async def suspend(key, payload):
        await journals.open(key, holder := JournalWriter(key, 0, 0, "run"), 60, create=True)
        await journals.suspend(key, holder, 0, Suspension("jobs", payload, 0, ()), 60)

    await asyncio.gather(*(suspend(str(n), each) for n, each in enumerate(PAYLOADS)))
    _, posted_to = await journals.post("1", EncodedEntry("id", b""), PostTerms(60, 1, 1), 60)
    due, _ = await journals.take_due(60)
    assert sorted(each.payload for each in [posted_to, *due]) == sorted(PAYLOADS)
