"""`app.dead_letters`, also when the letters are many, large or alike."""

import asyncio
import secrets
from datetime import UTC, date, datetime

import pytest

from aqworker import DeadLetterNotFound, InvalidArgument, Reject, current_job
from aqworker.drivers.broker import Lane
from aqworker.durable import waking
from aqworker.formats import message
from tests.support.drivers import publish
from tests.support.letters import bury, letter
from tests.support.marks import EVERY_BROKER
from tests.support.memory import MB, memory_under
from tests.support.waiting import results, until, until_letters, until_stats

pytestmark = [EVERY_BROKER, pytest.mark.slow]

PAGE_BYTES = 4 * MB


def count_calls(monkeypatch, broker, name):
    calls, method = [], getattr(broker, name)
    monkeypatch.setattr(broker, name, lambda *args: calls.append(args) or method(*args))
    return calls


async def test_large_letters_are_read_a_few_at_a_time(app, broker, monkeypatch):
    monkeypatch.setattr("aqworker.dead_letters.api._LISTED_BYTES", 4 * MB)
    ids = [message.new_id() for _ in range(20)]
    for id in ids:
        await bury(broker, letter(id, ["x" * 2 * MB]))
    with memory_under(24 * MB):
        assert [each.id for each in await app.dead_letters.list(limit=1)] == ids[:1]
    with memory_under(30 * MB):
        letters = await app.dead_letters.list()
    assert [each.id for each in letters] == ids
    assert [each.has_body for each in letters] == [True] * 2 + [False] * 18
    with pytest.raises(InvalidArgument, match=letters[-1].key):
        letters[-1].arguments()
    assert (await app.dead_letters.get(letters[-1].key)).arguments() == (["x" * 2 * MB], {})
    await app.dead_letters.replay(letters[5].key)
    with memory_under(2 * MB):
        assert await app.dead_letters.discard_all() == 19
    await until_stats(app, ready=1, dead=0)


@pytest.mark.on("redis")
async def test_the_search_for_a_letter_ends_at_its_match(app, broker, raw_redis):
    ids = [message.new_id() for _ in range(16)]
    await bury(broker, *(letter(id, ["x" * 2 * MB]) for id in ids))
    before = raw_redis.info("stats")["total_net_output_bytes"]
    await app.dead_letters.replay(ids[0])
    assert raw_redis.info("stats")["total_net_output_bytes"] - before < 10 * MB


async def test_all_letters_are_replayed_in_batches(app, broker, monkeypatch):
    await bury(broker, *(letter(f"job-{number}") for number in range(600)), b"garbage")
    await app.dead_letters.discard("job-20")
    publishes = count_calls(monkeypatch, broker, "publish")
    assert len(await app.dead_letters.replay_all()) == 599
    assert len(publishes) < 10
    await until_stats(app, ready=599, dead=1)
    assert [each.body for each in await app.dead_letters.list()] == [b"garbage"]


@pytest.mark.parametrize("id", ["nightly", "0" * 32])
async def test_letters_that_share_a_job_id_are_taken_one_by_one(app, broker, id):
    alike = [letter(id, [number], token=secrets.token_hex(16)) for number in range(3)]
    await bury(broker, alike[0], letter("between", ["x" * PAGE_BYTES]))
    await bury(broker, *alike[1:])
    first, second, third, _ = await app.dead_letters.list()
    for act in (app.dead_letters.discard, app.dead_letters.replay, app.dead_letters.get):
        with pytest.raises(InvalidArgument, match=f"key .*{first.key}.*{second.key}.*{third.key}"):
            await act(id)

    assert await app.dead_letters.discard(second.key) == 1
    assert len(await app.dead_letters.replay(first.key)) == 1
    assert (await app.dead_letters.get(id)).key == third.key
    assert await app.dead_letters.discard(id, third.key) == 1
    assert [each.id for each in await app.dead_letters.list()] == ["between"]


async def test_dead_letters_can_be_read_replayed_and_discarded(app, make_backend):
    broken = True

    @app.task(name="bill", queue="billing")
    async def bill(day: date) -> tuple:
        if broken:
            raise Reject("the ledger is closed")
        return day, current_job().attempt, dict(current_job().stamps)

    sender = bill.options(stamps={"run": 7}, expires=3600)
    async with app.worker(worker_coroutines=1):
        before = datetime.now(UTC)
        jobs = [await sender.enqueue(date(2030, 1, day)) for day in (1, 2, 3, 4)]
        await until_letters(app, 4)
        await publish(make_backend().broker, b"garbage", lane=Lane("default", "inline"))
        *letters, garbage = await until_letters(app, 5)

        assert [letter.id for letter in letters] == [job.id for job in jobs]
        first = await app.dead_letters.get(jobs[0].id)
        assert (first.task, first.queue, first.reason) == ("bill", "billing", "rejected")
        assert (first.failure.message, first.died >= before) == ("the ledger is closed", True)
        assert (first.arguments(), garbage.arguments()) == (([date(2030, 1, 1)], {}), None)
        assert len(await app.dead_letters.list("billing", limit=2)) == 2

        broken = False
        (again,) = await app.dead_letters.replay(jobs[1].id)
        assert again.id != jobs[1].id
        assert await again.result(20) == (date(2030, 1, 2), 1, {"run": 7})
        assert await app.dead_letters.discard(jobs[0].id) == 1
        replayed = await results(await app.dead_letters.replay_all())
        assert sorted(day.day for day, _, _ in replayed) == [3, 4]

    with pytest.raises(InvalidArgument, match="cannot be replayed"):
        await app.dead_letters.replay(garbage.id)
    with pytest.raises(DeadLetterNotFound, match="'nobody'"):
        await app.dead_letters.discard("nobody")
    with pytest.raises(InvalidArgument, match="discard_all"):
        await app.dead_letters.discard()
    assert await app.dead_letters.discard_all() == 1


@pytest.mark.on("redis", also=["sqlite", "postgres", "amqp+store"])
@pytest.mark.parametrize("second_comes", ["meanwhile", "afterwards"])
async def test_a_job_that_is_woken_twice_and_fails_leaves_one_letter(app, second_comes):
    runs, gate = [], asyncio.Event()

    @app.task
    async def doomed() -> None:
        await current_job().wait_for("go")
        runs.append(True)
        await gate.wait()
        raise ValueError

    backend = app.backend()
    async with app.worker():
        job = await doomed.enqueue()
        await until_stats(app, waiting=1, unacked=0)
        (suspended,) = await backend.store.journals.suspended("default")
        await job.signal("go")
        await until(lambda: runs)
        if second_comes == "afterwards":
            gate.set()
            await until_letters(app)
        # This worker would recognise the message.
        assert await app.control.cancel_consumer("default", reply=True, timeout=20)
        async with app.worker():
            await waking.publish(backend, [suspended])
            await until(lambda: gate.is_set() or len(runs) == 2)
            gate.set()
            await until_stats(app, ready=0, unacked=0, waiting=0)
    assert len(await app.dead_letters.list()) == 1
