"""What happens to a task in a worker: retries, expiry, limits, and tasks that misbehave."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import json
import sys
import threading
import time
import weakref
from datetime import UTC, datetime

import pytest

from aqworker import (
    App,
    Reject,
    Retry,
    RetryLater,
    SoftTimeLimitExceeded,
    TaskFailed,
    TaskRevoked,
    current_job,
)
from aqworker.drivers.broker import Lane
from tests.support.drivers import publish
from tests.support.marks import ANY_BROKER
from tests.support.values import STANDARD, same
from tests.support.waiting import results, until, until_letters, until_stats

pytestmark = ANY_BROKER

ANY_ONE = pytest.mark.on("sqlite")


async def failure_of(task, *args):
    with pytest.raises(TaskFailed) as caught:
        await (await task.enqueue(*args)).result(20)
    return caught.value


async def test_a_retry_backs_off_and_keeps_the_jobs_id_queue_stamps_and_values(app):
    tries = []

    @app.task(retry=Retry(attempts=3, on=OSError, backoff=0.2, jitter=False))
    async def shaky(values):
        job = current_job()
        tries.append((time.monotonic(), job.attempt, job.id, job.queue, dict(job.stamps)))
        assert same(values, STANDARD)
        raise ConnectionError(f"try {job.attempt}")

    sender = shaky.options(queue="slow", stamps={"a": "b"}, id="j", countdown=0.05)
    async with app.worker(queues=["slow"]):
        assert (await failure_of(sender, STANDARD)).message == "try 3"

    assert [each[1:] for each in tries] == [(n, "j", "slow", {"a": "b"}) for n in (1, 2, 3)]
    first, second = (later[0] - earlier[0] for earlier, later in itertools.pairwise(tries))
    assert first >= 0.2
    assert second >= 0.4
    (letter,) = await app.dead_letters.list("slow")
    assert (letter.reason, letter.attempt) == ("failed", 3)


@ANY_ONE
@pytest.mark.parametrize("retry", [None, Retry(5, on=OSError)], ids=["no policy", "other class"])
async def test_a_task_is_not_retried_unless_asked(app, retry):
    tries = []

    @app.task(retry=retry)
    async def once():
        tries.append(1)
        raise KeyError

    async with app.worker():
        await failure_of(once)
    assert tries == [1]


async def test_a_task_can_ask_to_be_retried_after_its_own_delay(app):
    tries = []

    async def poll() -> int:
        tries.append(time.monotonic())
        if current_job().attempt < 3:
            raise RetryLater(0.15)
        return current_job().attempt

    unbounded = app.task(poll, name="unbounded")
    bounded = app.task(poll, name="bounded", retry=Retry(2, on=OSError, backoff=3600))
    async with app.worker():
        assert await (await unbounded.enqueue()).result(20) == 3
        assert tries[2] - tries[0] >= 0.3
        assert (await failure_of(bounded)).type == "RetryLater"


async def test_a_task_can_go_back_to_its_queue_at_no_cost_in_attempts(app):
    attempts = []

    @app.task
    async def shy() -> None:
        attempts.append(current_job().attempt)
        if len(attempts) < 8:
            raise Reject(requeue=True)

    async with app.worker():
        await (await shy.enqueue()).result(20)
    assert attempts == [1] * 8


async def test_an_expired_task_does_not_start_or_retry(app):
    tries = []

    @app.task(retry=Retry(5, backoff=1, jitter=False))
    async def late(name: str) -> None:
        tries.append(name)
        raise OSError

    async with app.worker():
        jobs = [
            await late.options(expires=datetime(2020, 1, 1, tzinfo=UTC)).enqueue("past"),
            await late.options(expires=0).enqueue("at once"),
            await late.options(expires=1).enqueue("retried"),
        ]
        for job in jobs:
            with pytest.raises(TaskRevoked, match="expired"):
                await job.result(20)
    assert tries in (["retried"], [])
    assert [letter.reason for letter in await until_letters(app, 3)] == ["expired"] * 3


@ANY_ONE
async def test_a_soft_limit_is_raised_in_a_coroutine_which_may_go_on(app):
    @app.task(soft_time_limit=0.05, time_limit=20)
    async def careful(catch: bool) -> str:
        try:
            async with asyncio.TaskGroup() as group:
                helper = group.create_task(asyncio.Event().wait())
        except SoftTimeLimitExceeded:
            if not catch:
                raise
        async with asyncio.timeout(10):  # which would misfire if a cancellation were left over
            await asyncio.sleep(0.01)
        return (
            f"tidied, helper cancelled: {helper.cancelled()}, {asyncio.current_task().cancelling()}"
        )

    async with app.worker():
        assert await (await careful.enqueue(True)).result(20) == "tidied, helper cancelled: True, 0"
        assert (await failure_of(careful, False)).type == "SoftTimeLimitExceeded"


@ANY_ONE
async def test_a_hard_limit_cancels_a_coroutine_and_lets_its_finally_await(app):
    cleaned = []

    @app.task(retry=Retry(2, backoff=0))
    async def endless() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(current_job().attempt)

    async with app.worker(task_time_limit=0.05):
        assert (await failure_of(endless)).type == "TimeLimitExceeded"
    assert cleaned == [1, 2]


@ANY_ONE
async def test_a_coroutine_that_ignores_its_time_limit_is_abandoned_and_its_slot_freed(app, caplog):
    release = asyncio.Event()

    @app.task(time_limit=0.05)
    async def stubborn() -> str:
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await release.wait()
        return "too late"

    async with app.worker(worker_coroutines=1, worker_cancel_timeout=0.05):
        for _ in range(2):
            assert (await failure_of(stubborn)).type == "TimeLimitExceeded"
        release.set()
    assert "ignored its cancellation" in caplog.text


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def _raise(error):
    raise error


@ANY_ONE
@pytest.mark.parametrize(
    ("act", "type_name", "message"),
    [
        (lambda: _raise(asyncio.CancelledError()), "CancelledError", ""),
        (lambda: sys.exit("bye"), "SystemExit", "bye"),
        (lambda: _raise(KeyboardInterrupt()), "KeyboardInterrupt", ""),
        (lambda: _raise(GeneratorExit()), "GeneratorExit", ""),
        (lambda: _raise(ExceptionGroup("", [Reject("no")])), "Reject", "no"),
        (lambda: _raise(Unprintable(threading.Lock())), "Unprintable", "__str__ failed"),
        (lambda: _raise(ValueError("\udc80" + "x" * 10**7)), "ValueError", "characters cut"),
        (threading.Lock, "InvalidArgument", "the return value holds a _thread.lock"),
        (lambda: _raise(RetryLater("soon")), "InvalidArgument", "RetryLater: the delay"),
        (lambda: "x" * 9 * 2**20, "PayloadTooLarge", "the return value is too large"),
    ],
)
async def test_whatever_a_task_raises_or_returns_ends_as_an_ordinary_failure(
    app, act, type_name, message
):
    @app.task
    async def on_loop():
        return act()

    in_thread = app.task(lambda: act(), name="in_thread", executor="thread")
    async with app.worker():
        for task in (on_loop, in_thread):
            failure = await failure_of(task)
            assert (failure.type, message in failure.message) == (type_name, True)


@ANY_ONE
async def test_thread_tasks_run_beside_the_loop_and_know_their_job(app):
    together = threading.Barrier(3, timeout=20)

    @app.task(executor="thread")
    def meet() -> tuple:
        together.wait()
        current_job().progress(1)
        return current_job().id, threading.current_thread() is threading.main_thread()

    async with app.worker():
        jobs = await app.enqueue_many([meet.call()] * 3)
        assert await results(jobs) == [(job.id, False) for job in jobs]
        (stats,) = (await app.control.inspect(timeout=20).stats()).values()
    assert stats["pool"]["processes"] == []


@ANY_ONE
async def test_a_task_does_not_see_the_context_variables_of_the_one_before(app):
    user = contextvars.ContextVar("user", default=None)

    @app.task
    async def swap(name: str):
        before = user.get()
        user.set(name)
        return before

    jobs = await app.enqueue_many(map(swap.call, "abcd"))
    async with app.worker(worker_coroutines=1):
        assert await results(jobs) == [None] * 4


async def test_a_worker_runs_and_holds_no_more_than_its_slots_and_prefetch_allow(app):
    gate, running = asyncio.Event(), []

    @app.task
    async def hold() -> None:
        running.append(1)
        await gate.wait()

    jobs = await app.enqueue_many([hold.call()] * 50)
    async with app.worker(worker_coroutines=4, worker_prefetch_multiplier=3):
        await until_stats(app, ready=38, unacked=12)
        await until(lambda: len(running) >= 4)
        assert len(running) == 4
        gate.set()
        await results(jobs)
    assert len(running) == 50


async def test_undecodable_messages_are_set_aside_whole_and_their_neighbours_run(app, make_backend):
    @app.task(name="ok")
    async def ok(value=None) -> str:
        return "ran"

    bad = [
        b"\xff\xfe not json",
        b"",
        b"[]",
        b'{"v": 1, "id": 5, "task": "ok"}',
        b'{"v": 1, "id": "\xff", "task": "ok"}',
        b'{"v": 2, "id": "new", "task": "ok", "args": {"format": "other"}}',
        b'{"v": 1, "id": "a", "task": "ok", "args": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        b'{"v": 1, "id": "b", "task": "ok", "args": {"not": "a list"}}',
    ]
    before = await ok.enqueue()
    await publish(make_backend().broker, *bad, lane=Lane("default", "inline"))
    after = await ok.enqueue()
    async with app.worker():
        assert await results([before, after]) == ["ran", "ran"]
        letters = await until_letters(app, len(bad))
    assert sorted(letter.body for letter in letters) == sorted(bad)
    assert any("format version 2" in letter.failure.message for letter in letters)


async def test_the_smallest_documented_message_runs(app, make_backend):
    ran = asyncio.Queue()
    app.task(ran.put, name="put")
    body = json.dumps({"v": 1, "id": "from-go", "task": "put", "args": [7]}).encode()
    await publish(make_backend().broker, body, lane=Lane("default", "inline"))
    async with app.worker():
        assert await asyncio.wait_for(ran.get(), 20) == 7


async def test_an_unknown_task_waits_for_a_worker_that_knows_it(make_app, caplog):
    old, new = make_app(), make_app()

    @new.task(name="novelty")
    async def novelty() -> int:
        return current_job().attempt

    async with old.worker():
        job = await novelty.enqueue()
        await until(lambda: "is not a task of this worker" in caplog.text)
    async with new.worker():
        assert await job.result(20) == 1


async def test_a_task_that_no_worker_knows_fails_visibly_in_the_end(app, sample):
    async with app.worker(task_unknown_grace=0.2):
        for task in (sample.echo, sample.echo_in_pool):
            assert (await failure_of(task, 1)).type == "UnknownTask"
    assert [letter.reason for letter in await until_letters(app, 2)] == ["unknown-task"] * 2


@ANY_ONE
async def test_cancelling_the_block_of_an_embedded_worker_requeues_what_runs(app):
    started = asyncio.Event()

    @app.task
    async def hold() -> None:
        started.set()
        await asyncio.Event().wait()

    async def serve():
        async with app.worker() as worker:
            await worker.wait()

    await hold.enqueue()
    serving = asyncio.create_task(serve())
    await started.wait()
    serving.cancel()
    await asyncio.wait([serving])
    await until_stats(app, ready=1, unacked=0, dead=0)


@ANY_ONE
def test_the_end_of_asyncio_run_requeues_what_a_forgotten_worker_runs(conf):
    app = App(**conf)
    started = []

    @app.task
    async def hold() -> None:
        started.append(True)
        await asyncio.Event().wait()

    async def forget():
        await app.worker().__aenter__()
        await hold.enqueue()
        await until(lambda: started)

    asyncio.run(forget())
    asyncio.run(until_stats(app, ready=1, unacked=0, dead=0, timeout=0))


async def test_a_negative_delay_retries_at_once(app):
    @app.task
    async def overdue() -> int:
        if current_job().attempt == 1:
            raise RetryLater(-0.2)
        return current_job().attempt

    async with app.worker():
        assert await (await overdue.enqueue()).result(20) == 2


@pytest.mark.parametrize("executor", ["loop", "thread"])
async def test_a_failure_lets_go_of_the_tasks_variables_without_a_collection(app, executor, caplog):
    caplog.set_level("CRITICAL", "aqworker")  # caplog would keep the exception
    held = []

    def fail() -> None:
        large = threading.Event()
        held.append(weakref.ref(large))
        raise ValueError

    async def fail_on_loop() -> None:
        fail()

    task = app.task(fail_on_loop) if executor == "loop" else app.task(fail, executor="thread")
    async with app.worker():
        gc.disable()
        try:
            with pytest.raises(TaskFailed):
                await (await task.enqueue()).result(20)
            await until(lambda: held[0]() is None, 5)
        finally:
            gc.enable()
