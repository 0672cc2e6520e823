"""An application: it saves orders, and enqueues each one's task in the same transaction.

    python -m benchmarks.chaos.sender DATABASE_URL [MISTAKE]

It runs until it is killed. A mistake is there to show that the checks can fail.
"""

import asyncio
import contextlib
import sys
from random import Random

import asyncpg

from aqworker import AqworkerError, EnqueueFailed, group
from benchmarks.chaos import tasks
from benchmarks.chaos.orders import SENDER, Mistake

_CONNECTIONS = 3
_OUTAGES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

rng = Random()


def _work(order, name):
    """Return an order's calls, or its workflow, each with what it must come to."""
    ship = tasks.ship
    (kind,) = rng.choices(range(7), weights=(40, 15, 15, 5, 10, 10, 5))
    match kind:
        case 0:
            return [(ship.call(order), order)]
        case 1:
            return [(ship.options(id=name).call(order), order)]
        case 2:
            return [(ship.options(unique=name).call(order), order)]
        case 3:
            return [(ship.options(countdown=rng.uniform(0.1, 2)).call(order), order)]
        case 4:
            return [(ship.call(order), order), (ship.options(id=name).call(order), order)]
        case 5:
            return [(ship.call(order).then(tasks.triple), 3 * order)]
    return [(group([ship.call(order), ship.call(order)]).then(tasks.total), 3 * order)]


class _ChangedMind(Exception):
    pass


@contextlib.asynccontextmanager
async def _block(connection, *, kept):
    """A transaction, or inside one a savepoint."""
    with contextlib.suppress(_ChangedMind):
        async with connection.transaction():
            yield
            if not kept:
                raise _ChangedMind


async def _place(connection, name, mistake):
    order = rng.randrange(1, 2**48)
    work, expected = zip(*_work(order, name), strict=True)
    joined = {} if mistake is Mistake.NO_TRANSACTION else {"transaction": connection}
    forgotten = _block(connection, kept=False)
    async with forgotten if mistake is Mistake.NO_TASK else contextlib.nullcontext():
        if len(work) > 1:
            jobs = await tasks.app.enqueue_many(work, **joined)
        else:
            jobs = [await (work[0].options(**joined) if joined else work[0]).enqueue()]
    tasks.note_offer(order)
    rows = [(order, job.id, value) for job, value in zip(jobs, expected, strict=True)]
    await connection.executemany("INSERT INTO orders VALUES ($1, $2, $3)", rows)


async def _transact(connection, mistake):
    """An order that is rolled back to a savepoint leaves its id or key to the next one."""
    name = f"order-{rng.getrandbits(64):x}"
    async with _block(connection, kept=rng.random() < 0.8):
        if mistake is None and rng.random() < 0.2:
            async with _block(connection, kept=False):
                await _place(connection, name, mistake)
        await _place(connection, name, mistake)
        if rng.random() < 0.05:  # so that later rows commit, and are taken, before this one
            await asyncio.sleep(rng.uniform(0.1, 1))


def _is_outage(error):
    """Any other error of aqworker's, such as JobExists, ends this process and fails the run."""
    return type(error) is EnqueueFailed or "read-only" in str(error)


async def _keep_ordering(url, mistake):
    patience = 2 + 2 * tasks.app.conf.broker_connection_timeout
    while True:
        with contextlib.suppress(*_OUTAGES), contextlib.ExitStack() as stack:
            settings = {"application_name": SENDER}
            connection = await asyncpg.connect(url, timeout=patience, server_settings=settings)
            stack.callback(connection.terminate)
            while True:
                # Hanging up ends every wait, even that for a rollback.
                watchdog = asyncio.get_running_loop().call_later(patience, connection.terminate)
                try:
                    await _transact(connection, mistake)
                except AqworkerError as error:
                    if not _is_outage(error):
                        raise
                finally:
                    watchdog.cancel()
                await asyncio.sleep(rng.uniform(0, 0.1))
        await asyncio.sleep(0.2)


async def main(url, mistake=None):
    print("\nready", flush=True)
    mistake = mistake and Mistake(mistake)
    await asyncio.gather(*(_keep_ordering(url, mistake) for _ in range(_CONNECTIONS)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
