"""Jobs with one `ordered_by` key run one at a time, in the order of their enqueues."""

import asyncio
import collections
import itertools

import pytest

from aqworker import Queue, Retry, RetryLater, TaskFailed, TaskRevoked, current_job
from aqworker.formats import revocations
from tests.support.marks import ANY_STORE, BOTH_STORES, EVERY_STORE
from tests.support.processes import CLUSTER
from tests.support.waiting import lines, results, until, until_letters, until_state, until_stats

pytestmark = ANY_STORE


@EVERY_STORE
async def test_a_key_runs_one_at_a_time_while_other_keys_run_beside_it(app):
    together, seen = asyncio.Barrier(3), collections.defaultdict(list)

    @app.task
    async def step(key: str, number: int) -> None:
        seen[key].append(number)
        await together.wait()
        seen[key].append(number)

    keys = ["", "späť {x} *\n", "k" * 5000]
    calls = [step.call(key, n).options(ordered_by=key) for n in range(5) for key in keys]
    jobs = await app.enqueue_many(calls)
    await until_stats(app, ready=3, delayed=12)
    async with app.worker():
        await results(jobs)
    assert seen == {key: sorted([*range(5)] * 2) for key in keys}
    assert await app.backend().store.waitlists.queues() == set()


async def test_a_retry_keeps_its_place_and_after_a_final_failure_the_next_goes_on(app, note, ran):
    @app.task(retry=Retry(attempts=3, backoff=0.02))
    async def fail() -> None:
        ran.append(current_job().attempt)
        raise OSError

    failing = await fail.options(ordered_by=7).enqueue()
    last = await note.options(ordered_by="7").enqueue("next")
    async with app.worker():
        await last.result(10)
    assert ran == [1, 2, 3, "next"]
    with pytest.raises(TaskFailed):
        await failing.result()
    assert [letter.id for letter in await until_letters(app)] == [failing.id]


async def test_neither_a_priority_nor_a_claim_lets_a_job_overtake(make_app, ran):
    app = make_app(task_queues=[Queue("default", priorities=2)])

    @app.task
    async def note(number: int) -> None:
        ran.append(number)

    options = itertools.cycle([{"unique": "u"}, {}, {"id": "i"}, {"priority": 1}])
    calls = [
        note.call(n).options(
            ordered_by="key", **{k: f"{v}{n}" if k != "priority" else v for k, v in each.items()}
        )
        for n, each in zip(range(12), options, strict=False)
    ]
    jobs = await app.enqueue_many(calls)
    async with app.worker():
        await results(jobs)
    assert ran == [*range(12)]


async def test_a_key_counts_within_its_queue(app, note, ran):
    await note.options(ordered_by="key", queue="unconsumed").enqueue("never")
    async with app.worker(queues=["default"]):
        await (await note.options(ordered_by="key").enqueue("here")).result(10)
    assert ran == ["here"]


async def test_a_delay_holds_up_the_key_until_its_job_is_revoked(app, note, ran):
    ordered = note.options(ordered_by="key")
    late, last = await ordered.options(countdown=600).enqueue("late"), await ordered.enqueue("last")
    async with app.worker():
        await (await note.enqueue("plain")).result(10)
        (listed,) = (await app.control.inspect(timeout=20).scheduled()).values()
        assert [each["request"]["id"] for each in listed] == [late.id]
        await late.revoke()
        await last.result(10)
    assert ran == ["plain", "last"]


@pytest.mark.parametrize("through", ["stamp", "chain", "parent"])
async def test_a_retry_that_is_revoked_without_being_named_frees_its_key(app, note, ran, through):
    @app.task(retry=Retry(attempts=2, backoff=600))
    async def fail() -> str:
        ran.append("failed")
        raise OSError

    call = fail.call().options(ordered_by="key", stamps={"tenant": "a b"})

    @app.task
    async def parent() -> None:
        await current_job().run("child", call)

    job = await {"stamp": call, "chain": call.then(note), "parent": parent}[through].enqueue()
    async with app.worker():
        await until(lambda: ran)
        last = await note.options(ordered_by="key").enqueue("last")
        await until_stats(app, unacked=0, delayed=2)
        if through == "stamp":
            await app.control.revoke_by_stamped_headers({"tenant": "a b"})
        else:
            await job.revoke()
        await last.result(10)
    assert ran == ["failed", "last"]


async def test_a_revocation_that_crosses_a_retry_frees_its_key(app, note, ran):
    @app.task(retry=Retry(attempts=2, backoff=600))
    async def fail() -> None:
        # It is stored, and its broadcast has yet to come.
        await app.backend().store.revoke({revocations.of_job(current_job().id, None): 60})
        raise OSError

    await fail.options(ordered_by="key").enqueue()
    last = await note.options(ordered_by="key").enqueue("last")
    async with app.worker():
        await last.result(10)
    assert ran == ["last"]


@pytest.mark.parametrize("ending", ["signal", "revoke"])
async def test_a_suspended_job_keeps_its_place(app, note, ran, ending):
    @app.task
    async def waiter() -> None:
        await current_job().wait_for("go", None)
        ran.append("woken")

    first = await waiter.options(ordered_by="key").enqueue()
    second = await note.options(ordered_by="key").enqueue("second")
    async with app.worker():
        await until_state(first, "WAITING")
        await until_stats(app, ready=0, unacked=0, delayed=1, waiting=1)
        await (first.signal("go", None) if ending == "signal" else first.revoke())
        await second.result(10)
    assert ran == (["woken", "second"] if ending == "signal" else ["second"])


async def test_a_purge_ends_the_waiting_jobs_and_frees_the_key(app, note, ran):
    ordered = note.options(ordered_by="key")
    purged = [await ordered.enqueue("purged") for _ in range(3)]
    assert await app.queues.purge() == 3
    async with app.worker():
        await (await ordered.enqueue("kept")).result(10)
    for job in purged:
        with pytest.raises(TaskRevoked):
            await job.result()
    assert ran == ["kept"]


@pytest.mark.parametrize("ignore_result", [False, True])
async def test_a_purge_frees_the_key_of_a_job_that_is_being_suspended(
    app, note, ran, monkeypatch, ignore_result
):
    @app.task(ignore_result=ignore_result)
    async def sleeper() -> None:
        await current_job().sleep("long", 600)

    waitlists, purged = type(app.backend().store.waitlists), []
    settle = waitlists.settle

    async def purge_and_settle(self, settlements):
        if not purged:
            purged.append(await app.queues.purge())
        return await settle(self, settlements)

    monkeypatch.setattr(waitlists, "settle", purge_and_settle)
    await sleeper.options(ordered_by="key").enqueue()
    async with app.worker():
        await until(lambda: purged)
        await (await note.options(ordered_by="key").enqueue("next")).result(10)
    assert (purged, ran) == ([1], ["next"])


async def test_a_job_that_is_suspended_during_a_purge_does_not_outlive_its_place(
    app, ran, monkeypatch
):
    purging = asyncio.Event()

    @app.task
    async def sleeper() -> None:
        ran.append("began")
        await purging.wait()
        await current_job().sleep("long", 600)

    waitlists = type(app.backend().store.waitlists)
    purge = waitlists.purge

    async def suspend_and_purge(self, queue):
        if not purging.is_set():
            purging.set()
            await until_stats(app, unacked=0, waiting=1)
        return await purge(self, queue)

    monkeypatch.setattr(waitlists, "purge", suspend_and_purge)
    job = await sleeper.options(ordered_by="key").enqueue()
    async with app.worker():
        await until(lambda: ran)
        assert await app.queues.purge() == 1
    with pytest.raises(TaskRevoked):
        await job.result(10)


async def test_a_paused_queue_starts_no_keyed_job(app, note, ran):
    async with app.worker(queues=["default", "other"]):
        await app.queues.pause("default")
        held = await note.options(ordered_by="key").enqueue("held")
        await (await note.options(ordered_by="key", queue="other").enqueue("free")).result(10)
        await until_stats(app, ready=1, unacked=0)
        await app.queues.resume("default")
        await held.result(10)
    assert ran == ["free", "held"]


async def test_a_cold_shutdown_leaves_the_interrupted_job_first(app, note, ran):
    @app.task
    async def slow() -> None:
        ran.append("slow")
        if len(ran) == 1:
            await asyncio.Event().wait()

    await slow.options(ordered_by="key").enqueue()
    last = await note.options(ordered_by="key").enqueue("last")
    async with app.worker() as worker:
        await until(lambda: ran)
        worker.stop(cold=True)
    async with app.worker():
        await last.result(10)
    assert ran == ["slow", "slow", "last"]


@pytest.mark.faults
@pytest.mark.timeout(400)
@BOTH_STORES
async def test_100_keys_of_100_jobs_run_in_order_through_retries_and_a_kill(app, start_worker, log):
    """Every tenth job fails once, and every tenth key's tasks are plain functions."""
    flags = ("--concurrency", 2, "--coroutines", 100)
    workers = await asyncio.gather(*(start_worker(*flags, app=CLUSTER) for _ in range(3)))
    for number in range(100):
        await asyncio.gather(
            *(
                app.send(
                    "in_turn" if key % 10 else "in_turn_in_pool", [log, key, number], ordered_by=key
                )
                for key in range(100)
            )
        )
        if number == 50:
            await until(lambda: len(lines(log)) > 2000, timeout=120)
            workers[0].kill_with_descendants()
    await until_stats(app, timeout=180, ready=0, unacked=0, delayed=0, dead=0)

    events = collections.defaultdict(list)
    for line in lines(log):
        key, number, what = line.split()
        events[int(key)].append((int(number), what))
    assert len(events) == 100
    for history in events.values():
        numbers = [number for number, _ in history]
        assert numbers == sorted(numbers)
        assert {number for number, what in history if what == "ends"} == set(range(100))
        assert len(history) <= 2 * 100 + 10 + 2  # the kill repeats at most one run of a key


async def test_a_job_whose_retry_would_come_after_its_expiry_frees_its_key_at_once(app, note):
    @app.task
    async def later() -> None:
        raise RetryLater("1h")

    first = await later.options(ordered_by="key", expires="10m").enqueue()
    async with app.worker():
        await (await note.options(ordered_by="key").enqueue("next")).result(10)
    assert [(each.id, each.reason) for each in await until_letters(app)] == [(first.id, "expired")]
