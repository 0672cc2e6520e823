"""Every way of sending lists a job with its arguments, and old dead letters join the list."""

import pytest

from aqworker import Debounce
from aqworker.client import burial
from aqworker.client.backfill import backfill
from aqworker.drivers.history import Query
from aqworker.formats.letters import DeathReason
from aqworker.formats.message import Message, encode
from aqworker.formats.records import Failure
from tests.support.marks import ANY_STORE
from tests.support.waiting import until

LARGE = "x" * 2000


async def listed(app):
    return (await app.backend().store.history.scan(Query(), None, 500)).records


@pytest.mark.on("postgres", also=["redis"])
@pytest.mark.usefixtures("database")
async def test_a_transaction_and_a_burst_keep_their_large_arguments(app, note, db):
    burst = note.options(debounce=Debounce("key", 60))
    await burst.enqueue(f"{LARGE} first")
    debounced = await burst.enqueue(f"{LARGE} last")
    async with db.transaction():
        staged = await note.options(transaction=db).enqueue(LARGE)
        chain = await note.call("a").then(note).options(transaction=db).enqueue()
    async with app.worker():
        await staged.result(20)
        await chain.result(20)

        async def has_all():
            ids = [record.id for record in await listed(app)]
            return [ids.count(job.id) for job in (debounced, staged, chain)] == [1, 1, 1]

        await until(has_all)
    assert (await app.jobs.get(staged.id)).args == [LARGE]
    assert (await app.jobs.get(debounced.id)).args == [f"{LARGE} last"]


@ANY_STORE
async def test_old_dead_letters_are_listed_in_steps_that_each_get_further(app):
    backend, ids = app.backend(), [f"old-{number}" for number in range(3)]
    # Each letter is large enough to end a page.
    for number, id in enumerate(ids):
        message = Message(1, id=id, task="t", sent=1000 + number, stamps={"pad": "x" * 2**22})
        letter = burial.new_letter(
            id, message, encode(message), DeathReason.FAILED, Failure("E", "")
        )
        await backend.broker.bury("default", letter)
    await backend.broker.bury("default", b"no letter")

    (note,) = await backfill(backend, app.conf, ["default"], 0)
    assert "still being added" in note
    assert 0 < len(await listed(app)) < len(ids)

    async def is_done():
        return not await backfill(backend, app.conf, ["default"], 0)

    await until(is_done)
    assert [record.id for record in await listed(app)] == ids[::-1]
