import asyncio
import contextlib
import dataclasses
import inspect
import time

from aqworker import BrokerUnavailable
from tests.support.census import true_stats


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
    """Wait for a queue's counts. Those that RabbitMQ does not tell are read from the server."""

    async def told():
        return dataclasses.asdict((await app.queues.stats(queue))[queue])

    async def counted():
        return dataclasses.asdict(await true_stats(app, queue))

    await until_counts(told, counted, expected, timeout)


async def until_counts(told, counted, expected, timeout=20):
    """Wait until `told()` has the expected counts. If it has None for one, `counted()` must."""
    seen = {}

    async def reached():
        seen.update(await told())
        if {seen[name] for name, count in expected.items() if seen[name] != count} == {None}:
            seen.update(await counted())
        return expected.items() <= seen.items()

    try:
        await until(reached, timeout)
    except AssertionError as error:
        error.add_note(f"expected {expected}, and last saw {seen}")
        raise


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


async def until_waiting_for(job, *names):
    async def waits_for_them():
        return sorted(each.name for each in (await job.status()).waiting_for) == sorted(names)

    await until(waits_for_them)


async def result_of(app, task, *args):
    """Run one job in a worker of its own."""
    async with app.worker():
        return await (await task.enqueue(*args)).result(10)
