"""An application: it saves orders, and enqueues each one's task in the same transaction.

    python -m benchmarks.chaos.sender DATABASE_URL [MISTAKE]

It runs until it is killed. A mistake is there to show that the checks can fail.
"""

import asyncio
import contextlib
import itertools
import os
import sys
import time
from random import Random
from typing import NamedTuple

import asyncpg

from aqworker import AqworkerError, EnqueueFailed, group
from benchmarks.chaos import tasks
from benchmarks.chaos.orders import SENDER, Mistake, offers_beside

_CONNECTIONS = 3
_OUTAGES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

rng = Random()
places = itertools.count(1)


class _Work(NamedTuple):
    parts: list
    """Calls, or one workflow."""
    expected: int
    starts_at_commit: bool = True


def _work(order, name, key):
    ship = tasks.ship
    (kind,) = rng.choices(range(8), weights=(25, 15, 15, 5, 10, 15, 10, 5))
    match kind:
        case 0:
            return _Work([ship.call(order)], order)
        case 1:
            return _Work([ship.options(id=name).call(order)], order)
        case 2:
            return _Work([ship.options(unique=name).call(order)], order)
        case 3:
            return _Work([ship.options(countdown=rng.uniform(0.1, 2)).call(order)], order, False)
        case 4:
            return _Work([ship.call(order), ship.options(id=name).call(order)], order)
        case 5:
            ordered = ship.options(ordered_by=key)
            return _Work([ordered.call(order, key, next(places)) for _ in range(2)], order)
        case 6:
            return _Work([ship.call(order).then(tasks.triple)], 3 * order, False)
    return _Work([group([ship.call(order), ship.call(order)]).then(tasks.total)], 3 * order, False)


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


async def _place(connection, name, key, mistake, linger=0):
    order = rng.randrange(1, 2**48)
    work, expected, starts_at_commit = _work(order, name, key)
    joined = {} if mistake is Mistake.NO_TRANSACTION else {"transaction": connection}
    forgotten = _block(connection, kept=False)
    async with forgotten if mistake is Mistake.NO_TASK else contextlib.nullcontext():
        if len(work) > 1:
            jobs = await tasks.app.enqueue_many(work, **joined)
        else:
            jobs = [await (work[0].options(**joined) if joined else work[0]).enqueue()]
    with offers_beside(os.environ["CHAOS_TRACE"]).open("a") as offers:
        offers.write(f"{order}\n")
    await asyncio.sleep(linger)
    due = time.time() if starts_at_commit else None  # the commit comes straight after this insert
    rows = [(order, job.id, expected, due) for job in jobs]
    await connection.executemany("INSERT INTO orders VALUES ($1, $2, $3, $4)", rows)


async def _transact(connection, key, mistake):
    """An order that is rolled back to a savepoint leaves its id or key to the next one."""
    name = f"order-{rng.getrandbits(64):x}"
    async with _block(connection, kept=rng.random() < 0.8):
        if mistake is None and rng.random() < 0.2:
            async with _block(connection, kept=False):
                await _place(connection, name, key, mistake)
        # Some linger, so that later rows commit, and are taken, before theirs.
        linger = rng.uniform(0.1, 1) if rng.random() < 0.05 else 0
        await _place(connection, name, key, mistake, linger)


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
            # Only one connection's transactions are sure not to overlap, and so have an order.
            key = f"customer-{rng.getrandbits(64):x}"
            while True:
                # Hanging up ends every wait, even that for a rollback.
                watchdog = asyncio.get_running_loop().call_later(patience, connection.terminate)
                try:
                    await _transact(connection, key, mistake)
                except AqworkerError as error:
                    if not _is_outage(error):
                        raise
                finally:
                    watchdog.cancel()
                await asyncio.sleep(rng.uniform(0, 0.3))
        await asyncio.sleep(0.2)


async def main(url, mistake=None):
    print("\nready", flush=True)
    mistake = mistake and Mistake(mistake)
    await asyncio.gather(*(_keep_ordering(url, mistake) for _ in range(_CONNECTIONS)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
