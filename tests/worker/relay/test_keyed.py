"""Ordered, limited and debounced jobs that are enqueued in transactions."""

import asyncio
import itertools

import pytest

from aqworker import Debounce, EnqueueFailed, Limit, TaskRevoked
from aqworker.errors import BrokerUnavailable
from aqworker.worker.relay import keyed
from aqworker.worker.relay.relay import Relay
from tests.support.outbox import rolled_back, undeletable
from tests.support.processes import CLUSTER
from tests.support.proxy import Proxy
from tests.support.waiting import lines, results, until, until_stats

pytestmark = [
    pytest.mark.on("postgres", also=["redis", "sqlite", "amqp+store"]),
    pytest.mark.usefixtures("database"),
]

BURST = Debounce("doc", wait=0.05)


@pytest.fixture
async def relay(app):
    """A relay with no worker around it, so that the test decides when jobs run."""
    backend = app.backend()
    return Relay(backend.outbox, backend, app.conf, bury=None)


async def cut_short(relay, db, monkeypatch, owner, step):
    """Relay a page as far as a step, like a relay that dies there, and end its turn."""

    async def die(*_):
        raise BrokerUnavailable("killed")

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, die)
        with pytest.raises(BrokerUnavailable, match="killed"):
            await relay.relay_page()
    await db.execute("UPDATE aqworker.outbox SET available = clock_timestamp()")


@pytest.mark.on("postgres", "redis", also=["sqlite", "amqp+store"])
async def test_jobs_run_in_order_with_and_without_transactions(app, ran, db):
    @app.task
    async def deliver(key: str, number: int) -> None:
        await asyncio.sleep(0)
        ran.append((key, number))

    async def send(numbers, **options):
        for number in numbers:
            calls = [deliver.options(ordered_by=key).call(key, number) for key in "ab"]
            await app.enqueue_many(calls, **options)

    async def send_five(first):
        async with db.transaction():
            await send(range(first, first + 3), transaction=db)
        async with rolled_back(db):
            await send([-1], transaction=db)
        await send(range(first + 3, first + 5))

    await send_five(0)
    async with app.worker(), app.worker():
        for first in range(5, 25, 5):
            await send_five(first)
        await until(lambda: len(ran) == 50)
    assert sorted(ran, key=lambda run: run[0]) == [(key, n) for key in "ab" for n in range(25)]


async def test_only_a_job_whose_key_is_in_the_outbox_goes_there_without_a_transaction(
    app, note, db
):
    await note.options(transaction=db, ordered_by="a").enqueue("staged")
    await note.options(ordered_by="b").enqueue("other key")
    await note.options(ordered_by="a", queue="other").enqueue("other queue")
    behind = await note.options(ordered_by="a", id="id", unique="key").enqueue("behind")
    stats = await app.queues.stats()
    assert [(stats[q].outbox, stats[q].ready) for q in ("default", "other")] == [(2, 1), (0, 1)]
    assert (await behind.status()).state == "PENDING"
    async with app.worker():
        assert await behind.result(20) == "behind"


async def test_a_limited_job_waits_in_the_store_and_not_in_the_broker(app, db, relay):
    @app.task(limit=Limit(concurrency=1))
    async def limited(number: int) -> int:
        return number

    jobs = await app.enqueue_many([limited.call(n) for n in range(3)], transaction=db)
    await relay.relay_page()
    assert await app.backend().store.waitlists.count("default") == (3, 0, 0)
    async with app.worker():
        assert await results(jobs) == [0, 1, 2]


async def test_a_job_that_waits_for_its_id_holds_up_its_key_only(app, note, ran, db):
    ordered = note.options(transaction=db, ordered_by="a")
    async with db.transaction():
        await ordered.enqueue("first")
        await ordered.options(id="x").enqueue("second")
        last = await ordered.enqueue("third")
        free = await note.options(transaction=db, ordered_by="b").enqueue("free")
        rival = await note.options(id="x", queue="unserved").enqueue("rival")
    async with app.worker():
        await free.result(20)
        await until(lambda: db.fetchval("SELECT max(takes) > 1 FROM aqworker.outbox"))
        assert sorted(ran) == ["first", "free"]
        await rival.revoke()
        await last.result(20)
    assert ran[2:] == ["second", "third"]


async def test_rows_that_are_relayed_again_and_again_run_once_and_in_order(
    app, conf, note, ran, db, postgres_server, monkeypatch
):
    monkeypatch.setattr("aqworker.worker.relay.relay._TURN", 0.05)

    @app.task(ignore_result=True)
    async def silent(text: str) -> None:
        ran.append(text)

    calls = [(note, silent)[n % 2].options(ordered_by="a").call(str(n)) for n in range(10)]
    await app.enqueue_many(calls, transaction=db)
    with undeletable(postgres_server, conf["namespace"]) as tries:
        async with app.worker(), app.worker():
            await until(lambda: len(ran) >= 10)
            since = tries()
            await until(lambda: tries() > since + 20)
    async with app.worker():
        await until_stats(app, ready=0, unacked=0, delayed=0, outbox=0)
    assert ran == list("0123456789")


@pytest.mark.faults
@pytest.mark.on("postgres", "redis")
async def test_order_holds_when_a_worker_is_killed_with_rows_that_it_has_taken(
    app, conf, db, postgres_server, start_worker, log
):
    async def send(numbers):
        for number, key in itertools.product(numbers, range(5)):
            within = db if number % 4 < 3 else None
            await app.send("in_turn", [log, key, number], ordered_by=key, transaction=within)

    doomed = await start_worker("-c", 1, app=CLUSTER, worker_lease=1)
    with undeletable(postgres_server, conf["namespace"]) as tries:
        await send(range(20))
        await until(tries)
        doomed.kill_with_descendants()
    await asyncio.gather(*(start_worker("-c", 1, app=CLUSTER, worker_lease=2) for _ in range(2)))
    await send(range(20, 60))
    await until_stats(app, timeout=60, outbox=0)
    await until_stats(app, timeout=60, ready=0, unacked=0, delayed=0, dead=0)

    events = [line.split() for line in lines(log)]
    for key in "01234":
        history = [(int(number), what) for each, number, what in events if each == key]
        assert history == sorted(history, key=lambda event: event[0])
        ends = [number for number, what in history if what == "ends"]
        assert (set(ends), len(ends) <= 61) == (set(range(60)), True)  # the kill may repeat one


async def test_a_job_that_is_revoked_in_the_outbox_does_not_delay_the_next(app, note, ran, db):
    ordered = note.options(transaction=db, ordered_by="a")
    revoked = await ordered.options(countdown=3600).enqueue("revoked")
    behind = await ordered.enqueue("behind")
    await revoked.revoke()
    async with app.worker():
        await behind.result(20)
    assert ran == ["behind"]


@pytest.mark.on("postgres", "redis", also=["sqlite", "amqp+store"])
async def test_debounced_calls_are_one_job_with_the_last_arguments(app, note, ran, db, relay):
    within = note.options(debounce=BURST, transaction=db)
    jobs = [await note.options(debounce=BURST).enqueue("before")]
    async with db.transaction():
        jobs += [await within.enqueue(text) for text in "ab"]
    await relay.relay_page()
    jobs += [await within.enqueue("c"), await note.options(debounce=BURST).enqueue("last")]
    async with rolled_back(db):
        await within.enqueue("rolled back")
    revoked = await within.enqueue("revoked")
    await revoked.revoke()
    await relay.relay_page()
    async with app.worker():
        assert await results(jobs) == ["last"] * 5
        with pytest.raises(TaskRevoked):
            await revoked.result(20)
    assert (ran, len({job.id for job in jobs})) == (["last"], 1)


async def test_a_relayed_burst_is_listed_once_with_its_last_arguments(app, note, db, relay):
    within, texts = note.options(debounce=BURST, transaction=db), ["a" * 2000, "b" * 2000]
    async with db.transaction():
        first, _ = [await within.enqueue(text) for text in texts]
    await relay.relay_page()
    assert [job.id for job in await app.jobs.list()] == [first.id]
    assert (await first.status()).args == texts[-1:]


@pytest.mark.parametrize("step", ["before the records", "before the removal"])
async def test_a_repeated_call_does_not_undo_a_later_one(
    app, note, ran, db, relay, monkeypatch, step
):
    jobs = [await note.options(debounce=BURST, transaction=db).enqueue(text) for text in "ab"]
    place = (keyed, "_note_calls") if step == "before the records" else (relay, "_conclude")
    await cut_short(relay, db, monkeypatch, *place)
    jobs.append(await note.options(debounce=BURST).enqueue("last"))
    await relay.relay_page()
    async with app.worker():
        assert await results(jobs) == ["last"] * 3
        await until_stats(app, ready=0, unacked=0, delayed=0, outbox=0)
    assert ran == ["last"]


@pytest.mark.parametrize("ignore_result", [False, True])
async def test_a_burst_that_has_run_is_not_run_again_when_its_rows_are_repeated(
    app, ran, db, relay, monkeypatch, ignore_result
):
    @app.task(ignore_result=ignore_result)
    async def reindex(text: str) -> None:
        ran.append(text)

    await app.enqueue_many([reindex.options(debounce=BURST).call(x) for x in "abc"], transaction=db)
    await cut_short(relay, db, monkeypatch, relay, "_conclude")
    await db.execute("UPDATE aqworker.outbox SET available = now() + '1h'")
    async with app.worker():
        await until(lambda: ran)
        await until_stats(app, ready=0, unacked=0, delayed=0)
        await db.execute("UPDATE aqworker.outbox SET available = clock_timestamp()")
        await until_stats(app, outbox=0)
        await until_stats(app, ready=0, unacked=0, delayed=0)
    assert ran == ["c"]


async def test_a_relay_that_wakes_up_late_does_not_undo_a_later_call(
    app, note, db, relay, monkeypatch
):
    first = await note.options(debounce=BURST).enqueue("first")
    await note.options(debounce=BURST, transaction=db).enqueue("stale")
    decide, relay._turn = relay._decide, 0

    async def decide_and_freeze(copies):
        decided = await decide(copies)
        other = Relay(relay.outbox, relay.backend, app.conf, bury=None)
        await until(other.relay_page)
        await note.options(debounce=BURST).enqueue("last")
        return decided

    monkeypatch.setattr(relay, "_decide", decide_and_freeze)
    await relay.relay_page()
    async with app.worker():
        assert await first.result(20) == "last"


async def test_a_call_does_not_read_the_result_of_a_job_that_ends_as_its_row_is_repeated(
    app, note, db, relay, monkeypatch
):
    first = await note.options(debounce=BURST, transaction=db).enqueue("first")
    await cut_short(relay, db, monkeypatch, keyed, "_note_calls")
    later = await note.options(debounce=BURST, transaction=db).enqueue("later")
    decide = relay._decide

    async def decide_and_let_it_run(copies):
        decided = await decide(copies)
        async with app.worker():
            await first.result(20)
        return decided

    monkeypatch.setattr(relay, "_decide", decide_and_let_it_run)
    await relay.relay_page()
    async with app.worker():
        assert await later.result(20) == "later"


@pytest.mark.on("redis")
async def test_only_ordered_and_debounced_enqueues_need_the_outbox_to_be_up(make_app, database):
    async with Proxy(database) as proxy:
        app = make_app(outbox_url=proxy.url)
        impatient = make_app(outbox_url=proxy.url, broker_connection_timeout=0.3)
        proxy.go_down()
        await app.send("note", fair_by="a")
        with pytest.raises(EnqueueFailed, match="The task was not enqueued"):
            await impatient.send("note", ordered_by="a")
        assert await app.backend().store.waitlists.count("default") == (1, 0, 0)
