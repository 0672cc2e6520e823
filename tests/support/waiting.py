import asyncio
import contextlib
import inspect
import time

from aqworker import BrokerUnavailable


async def until(condition, timeout=20):
    """Wait for a function or coroutine function to return something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"gave up on: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.01)


async def until_state(job, state, timeout=20):
    async def reached():
        return (await job.status()).state == state

    await until(reached, timeout)


async def until_stats(app, queue="default", timeout=20, **expected):
    """Wait for a queue's counts. One that the broker cannot tell is taken as met."""

    async def reached():
        stats = (await app.queues.stats(queue))[queue]
        return all(getattr(stats, name) in (None, count) for name, count in expected.items())

    await until(reached, timeout)


async def until_letters(app, count=1):
    async def there():
        letters = await app.dead_letters.list(limit=None)
        return letters if len(letters) >= count else None

    return await until(there)


async def until_resumed(app, events):
    """Wait until a worker answers a ping, and the subscription has a new event."""

    async def answers():
        with contextlib.suppress(BrokerUnavailable):
            return await app.control.ping()

    since = time.time()
    await until(answers)
    async with asyncio.timeout(20):
        while (await anext(events))["timestamp"] < since:
            pass


async def results(jobs, timeout=30):
    return await asyncio.gather(*(job.result(timeout) for job in jobs))


def lines(path):
    return path.read_text().splitlines() if path.exists() else []
