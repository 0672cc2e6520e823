"""The server commits only once it has sent the reply, so a reply must fit in a socket's buffer."""

import asyncio

import pytest

from aqworker.drivers.broker import Lane
from aqworker.drivers.gates import Gate, Ticket
from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.connection.refusals import _bytes_in
from tests.support.drivers import LANE, bodies, consuming, publish

pytestmark = pytest.mark.on("postgres")

PAYLOADS = [b"small", b"a" * 100_000, *(b"%300d" % n for n in range(300)), b"z" * 100_000]


@pytest.fixture(autouse=True)
def _no_write_has_a_large_reply(monkeypatch):
    async def measure(self, statement, *values):
        rows = await fetch(self, statement, *values)
        if _bytes_in(list(map(tuple, rows))) > 33_000:
            assert any(each in statement for each in ("read_", "some_waiters")), statement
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


async def test_large_waiters_are_woken_and_purged(make_backend):
    gates, gate = make_backend().store.gates, Gate("gate", 999)
    await asyncio.gather(
        *(gates.park(gate, Ticket("jobs", str(n)), n, each) for n, each in enumerate(PAYLOADS))
    )
    assert [each.payload for each in await gates.wake([gate.key], 60)] == PAYLOADS
    purged = []
    while page := await gates.purge("jobs"):
        purged += page
    assert sorted(purged) == sorted(PAYLOADS)
