"""Publishing suspended jobs when they are due."""

import asyncio
import time

import pytest

from aqworker import current_job
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.drivers.journals import JournalWriter, Suspension
from aqworker.durable import waking
from aqworker.errors import BrokerUnavailable, TooLargeForServer, UnusableQueue
from aqworker.formats.message import Message, encode
from tests.support.marks import ANY_STORE
from tests.support.waiting import until, until_letters, until_stats

pytestmark = ANY_STORE


async def suspend_due(app, queue, count):
    journals = app.backend().store.journals

    async def suspend(id):
        holder = JournalWriter(key := f":{id}", 0, 0, "run")
        body = encode(Message(v=1, id=id, task="any", turn=1, journal=key))
        payload = waking.pack(Outgoing(Lane(queue, "inline"), body))
        await journals.open(key, holder, 600, create=True)
        await journals.suspend(key, holder, 0, Suspension(queue, payload, 0, []), 600)

    await asyncio.gather(*(suspend(f"{queue}-{number}") for number in range(count)))


@pytest.fixture
async def looks(app, monkeypatch):
    """The lease in each request for the jobs that are due."""
    kind, looks = type(app.backend().store.journals), []
    take_due = kind.take_due
    monkeypatch.setattr(kind, "take_due", lambda *given: looks.append(given[1]) or take_due(*given))
    return looks


@pytest.fixture
async def errors(broker, monkeypatch):
    """The error with which the broker answers a publish, by queue."""
    publish, errors = type(broker).publish, {}

    async def refuse(self, batch):
        found = [errors.get(each.lane.queue) for each in batch]
        if rest := [each for each, error in zip(batch, found, strict=True) if not error]:
            assert not any(await publish(self, rest))
        return found

    monkeypatch.setattr(type(broker), "publish", refuse)
    return errors


async def test_a_worker_looks_only_when_it_starts_and_when_a_job_is_due(make_app, looks):
    app = make_app(worker_lease=60)

    @app.task
    async def nap(seconds: float) -> None:
        await current_job().sleep("nap", seconds)

    async with app.worker():
        await app.enqueue_many(nap.call(3600) for _ in range(20))
        await until_stats(app, waiting=20)
        assert len(looks) == 1
        began = time.monotonic()
        await (await nap.enqueue(0.3)).result(10)
        assert time.monotonic() - began >= 0.29
    assert len(looks) <= 4


async def test_a_backlog_is_paged_past_the_jobs_of_an_unusable_queue(app, looks, errors, caplog):
    errors["broken"] = UnusableQueue("it is of another type")
    await suspend_due(app, "broken", 1100)
    await suspend_due(app, "sound", 1100)
    async with app.worker(queues=["default"]):
        await until_stats(app, "sound", waiting=0, ready=1100)
        await until_stats(app, "broken", waiting=1100)
    assert len(looks) < 30
    assert max(looks) > waking.LEASE
    assert caplog.text.count("it is of another type") == 1


async def test_a_job_that_is_due_outlasts_an_outage(make_app, errors, caplog, monkeypatch):
    monkeypatch.setattr(waking, "LEASE", 0.1)
    app, errors["mail"] = make_app(), BrokerUnavailable("the broker is away")
    await suspend_due(app, "mail", 1)
    async with app.worker(queues=["default"]):
        await until(lambda: "the broker is away" in caplog.text)
        errors.clear()
        await until_stats(app, "mail", waiting=0, ready=1)


async def test_a_job_that_is_too_large_to_publish_becomes_a_dead_letter(app, errors):
    errors["default"] = TooLargeForServer("over the limit")
    await suspend_due(app, "default", 1)
    async with app.worker():
        (letter,) = await until_letters(app)
        await until_stats(app, waiting=0, dead=1)
    assert letter.failure.type == "PayloadTooLarge"
    assert (await app.job(letter.id).status()).state == "FAILURE"
    assert (await app.backend().store.journals.head(f":{letter.id}")).ended
