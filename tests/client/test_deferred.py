import asyncio
import contextlib

import pytest

from aqworker import (
    EnqueueFailed,
    JobExists,
    Middleware,
    PayloadTooLarge,
    ResultUnavailable,
    current_job,
    group,
)
from tests.support.marks import WITH_AND_WITHOUT_STORE
from tests.support.waiting import results, until, until_letters, until_stats


async def ready(app):
    return (await app.queues.stats("default"))["default"].ready


@WITH_AND_WITHOUT_STORE
async def test_all_kinds_of_enqueue_are_held_and_then_sent(app, double):
    async with app.deferred():
        jobs = [
            await double.enqueue(1),
            *await app.enqueue_many([double.call(2)]),
            await app.send(double.name, [3]),
            await double.call(2).then(double).enqueue(),
            await group(double.call(5)).enqueue(),
            await asyncio.to_thread(double.enqueue_sync, 6),
        ]
        assert (await ready(app), (await jobs[0].status()).state) == (0, "UNKNOWN")
        with pytest.raises(ResultUnavailable, match="has not been sent"):
            await jobs[0].result()
    async with app.worker():
        assert await results(jobs) == [2, 4, 6, 8, [10], 12]


@pytest.mark.on("redis")
async def test_they_go_as_one_batch(proxy, app, double):
    await double.enqueue(0)
    before = proxy.requests
    async with app.deferred():
        for number in range(10):
            await double.enqueue(number)
    # The messages and their records are two writes, which the proxy may read as one.
    assert proxy.requests - before <= 2
    assert await ready(app) == 11


@pytest.mark.on("sqlite")
class TestBlocks:
    async def test_a_block_that_raises_drops_its_own_and_no_others(self, app, double):
        async with app.deferred():
            kept = [await double.enqueue(1)]
            with contextlib.suppress(LookupError):
                async with app.deferred():
                    dropped = await double.enqueue(2)
                    raise LookupError
            async with app.deferred():
                kept.append(await double.enqueue(3))
            assert await ready(app) == 0
        assert await ready(app) == 2
        states = [(await job.status()).state for job in (*kept, dropped)]
        assert states == ["PENDING", "PENDING", "UNKNOWN"]

    async def test_an_outer_failure_drops_what_an_inner_block_passed_on(self, app, double):
        with contextlib.suppress(LookupError):
            async with app.deferred():
                async with app.deferred():
                    await double.enqueue(1)
                raise LookupError
        await double.enqueue(2)
        assert await ready(app) == 1

    async def test_other_requests_and_stragglers_are_not_held(self, app, double):
        inside, over = asyncio.Event(), asyncio.Event()

        async def enqueue_at(event):
            await event.wait()
            await double.enqueue(1)

        neighbour = asyncio.create_task(enqueue_at(inside))
        async with app.deferred():
            straggler = asyncio.create_task(enqueue_at(over))
            inside.set()
            await neighbour
            assert await ready(app) == 1
        over.set()
        await straggler
        assert await ready(app) == 2

    async def test_a_straggler_of_a_failed_block_is_refused(self, app, double):
        with contextlib.suppress(LookupError):
            async with app.deferred():
                straggler = asyncio.create_task(double.enqueue(1))
                raise LookupError
        with pytest.raises(EnqueueFailed, match="block that has failed"):
            await straggler

    async def test_a_block_that_could_hold_nothing_says_so(self, app):
        block = app.deferred()
        await asyncio.to_thread(block.__enter__)  # as FastAPI enters a plain dependency
        with pytest.raises(RuntimeError, match="different contexts"):
            block.__exit__(None)

    async def test_middleware_runs_at_each_enqueue_while_the_block_can_fail(self, app):
        tenants = ["a", "b"]

        class Tenants(Middleware):
            def around_enqueue(self, enqueueing):
                enqueueing.headers["tenant"] = tenants.pop(0)
                yield

        @app.task
        async def whose() -> str:
            return current_job().headers["tenant"]

        app.add_middleware(Tenants())
        async with app.deferred():
            jobs = [await whose.enqueue(), await whose.enqueue()]
            with pytest.raises(EnqueueFailed, match="IndexError"):
                await whose.enqueue()
        async with app.worker():
            assert await results(jobs) == ["a", "b"]

    async def test_a_taken_id_holds_back_no_other(self, app, double):
        await double.options(id="taken").enqueue(0)
        calls = [double.options(id="taken").call(0), *map(double.call, range(2500))]
        with pytest.raises(JobExists, match="2500 were enqueued"):
            async with app.deferred():
                await app.enqueue_many(calls)
        assert await ready(app) == 2501

    async def test_sync_code_can_use_it(self, app, double):
        def view():
            with app.deferred():
                job = double.enqueue_sync(1)
                assert asyncio.run(ready(app)) == 0
            return job

        job = await asyncio.to_thread(view)
        assert (await job.status()).state == "PENDING"

    async def test_what_cannot_be_sent_fails_inside_the_block(self, make_app):
        app = make_app(max_message_size=1024)
        async with app.deferred():
            with pytest.raises(PayloadTooLarge):
                await app.send("note", stamps={"text": "x" * 2000})

    async def test_a_handle_follows_the_job_that_has_its_unique_key(self, app, double):
        first = await double.options(unique="key").enqueue(1)
        async with app.deferred():
            second = await double.options(unique="key").enqueue(2)
        assert second.id == first.id

    async def test_a_worker_and_a_replay_inside_a_block_are_not_held(self, app, double):
        @app.task
        async def parent() -> None:
            await double.enqueue(1)
            raise ValueError

        await parent.enqueue()
        with contextlib.suppress(LookupError):
            async with app.deferred():
                async with app.worker():
                    await until_letters(app)
                    await until_stats(app, ready=0, unacked=0)
                    (stats,) = (await app.control.inspect(timeout=20).stats()).values()
                    assert stats["total"][double.name] == 1
                await app.dead_letters.replay_all()
                raise LookupError
        assert await ready(app) == 1


@pytest.mark.on("redis", also=["postgres"])
async def test_a_cancellation_after_the_block_does_not_stop_the_sending(proxy, app, double):
    committed = asyncio.Event()

    async def request():
        async with app.deferred():
            await double.enqueue(1)
            committed.set()

    with proxy.stalled():
        handler = asyncio.create_task(request())
        await committed.wait()
        handler.cancel()
        await asyncio.wait([handler])
    await until(lambda: ready(app))


@pytest.mark.on("redis", also=["postgres"])
async def test_the_end_of_the_block_raises_if_the_broker_is_away(proxy, app, double):
    proxy.go_down()
    block = contextlib.AsyncExitStack()
    await block.enter_async_context(app.deferred())
    await double.enqueue(1)
    with pytest.raises(EnqueueFailed):
        await block.aclose()


@pytest.mark.on("sqlite")
async def test_blocks_of_two_apps_may_overlap_without_nesting(make_app):
    first, second = make_app(), make_app()
    blocks = first.deferred(), second.deferred()
    for block in blocks:
        await block.__aenter__()
    await blocks[0].__aexit__(ValueError)
    await second.send("held", queue="second")
    await blocks[1].__aexit__(ValueError)
    await first.send("free", queue="first")
    stats = await first.queues.stats("first", "second")
    assert (stats["first"].ready, stats["second"].ready) == (1, 0)
