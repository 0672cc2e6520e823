"""The work that is sent: a steady stream of each kind, through any outage."""

import asyncio
import contextlib
import itertools
import time

from aqworker import AqworkerError, BrokerUnavailable, SignalRefused, group
from benchmarks.chaos import tasks
from benchmarks.chaos.evidence import ANYTHING, Votes

_ORDERED_KEYS = 40
_VIGILS = 6
_CATCH_UP = 2
"""After an outage, a stream makes up for at most this many seconds."""


class Traffic:
    """Each kind's method sends one lot, and returns how many tasks that was."""

    def __init__(self, ledger, rng):
        self._ledger, self._rng = ledger, rng
        self._numbers = itertools.count(1)
        self._followers = []

    @contextlib.asynccontextmanager
    async def flowing(self, rate, lease):
        """Send about this many tasks a second."""
        shares = {
            self._everyday: 0.24,
            self._coroutine_burst: 0.37,
            self._pool_burst: 0.17,
            self._batch_items: 0.12,
            self._ordered: 0.05,
            self._capped: 0.015,
            self._paced: 0.013,
            self._sagas: 0.018,
            self._ballot: 0.002,
            self._recital: 0.002,
        }
        rates = {send: share * rate for send, share in shares.items()}
        rates[lambda: self._vigils(5 * lease)] = 2 * _VIGILS / (5 * lease)
        stopping = asyncio.Event()
        async with asyncio.TaskGroup() as streams:
            for send, each in rates.items():
                streams.create_task(_keep_sending(send, each, stopping))
            yield
            stopping.set()
        tasks.cue("closing", self._ledger.trace.path).touch()

    async def finish(self, patience):
        """Wait for the senders of signals and the readers of streams."""
        if self._followers:
            done, stuck = await asyncio.wait(self._followers, timeout=patience)
            for follower in stuck:
                follower.cancel()
            await asyncio.gather(*done)

    async def produce_until(self, count):
        """Send only plain tasks and workflows, until this many tasks have been accepted."""
        while (before := self._ledger.accepted) < count:
            await self._everyday()
            await asyncio.sleep(0.025 if self._ledger.accepted > before else 0.2)

    def _some(self, least, most):
        return [*itertools.islice(self._numbers, self._rng.randint(least, most))]

    async def _everyday(self):
        return sum(await asyncio.gather(*map(self._one_everyday, self._some(20, 60))))

    async def _one_everyday(self, number):
        enqueue, triple = self._ledger.enqueue, tasks.triple
        match self._rng.choices(range(6), weights=(60, 12, 12, 8, 5, 3))[0]:
            case 0:
                await enqueue(triple.call(number), 3 * number, "coroutine")
            case 1:
                await enqueue(tasks.crunch.call(number), tasks.digest(number), "pool task")
            case 2:
                delay = self._rng.uniform(0.1, 3)
                await enqueue(triple.call(number), 3 * number, "countdown", delay=delay)
            case 3:
                await enqueue(tasks.third_time_lucky.call(number), -number, "coroutine")
            case 4:
                chain = triple.call(number).then(triple).then(tasks.crunch)
                await enqueue(chain, tasks.digest(9 * number), size=3)
                return 3
            case 5:
                members = group(triple.call(number + offset) for offset in range(4))
                await enqueue(members.then(tasks.total), 30 * number + 60, size=5)
                return 5
        return 1

    async def _burst(self, task, kind, numbers, long_ones, seconds):
        """Short tasks with some long ones: scattered among them, or all at the end."""
        at_the_end = self._rng.random() < 0.5
        long = numbers[-long_ones:] if at_the_end else self._rng.sample(numbers, long_ones)
        calls = [task.call(number, seconds if number in long else 0.0) for number in numbers]
        await self._ledger.enqueue_many(calls, numbers, kind)
        return len(calls)

    def _coroutine_burst(self):
        return self._burst(tasks.echo, "coroutine", self._some(200, 1200), 30, 3.0)

    def _pool_burst(self):
        return self._burst(tasks.echo_in_pool, "pool task", self._some(100, 600), 4, 0.8)

    async def _batch_items(self):
        task, numbers = self._rng.choice([tasks.negate, tasks.negate_in_pool]), self._some(1, 200)
        calls = [*map(task.call, numbers)]
        await self._ledger.enqueue_many(calls, [-number for number in numbers], "batch item")
        return len(calls)

    async def _in_order(self, task, keys, *arguments, kind=""):
        """Places only grow, and each lot is awaited before the next is sent."""
        places = [(key, next(self._numbers)) for key in keys]
        calls = [task.options(ordered_by=key).call(key, n, *arguments) for key, n in places]
        if not await self._ledger.enqueue_many(calls, [n for _, n in places], kind):
            self._ledger.evidence.unplaced.update(places)
        return len(calls)

    def _ordered(self):
        keys = [f"account-{self._rng.randrange(_ORDERED_KEYS)}" for _ in range(4)]
        return self._in_order(tasks.post, self._rng.choices(keys, k=16), kind="ordered")

    async def _vigils(self, seconds):
        """Long jobs that hold every permit of one key, and some that each hold an order's key."""
        until, numbers = time.time() + seconds, self._some(_VIGILS, _VIGILS)
        capped = tasks.capped.options(limit_key="north")
        await self._ledger.enqueue_many([capped.call("north", n, until) for n in numbers], numbers)
        keys = [f"vigil-{number}" for number in range(_VIGILS)]
        return len(numbers) + await self._in_order(tasks.vigil, keys, until)

    async def _capped(self):
        key, numbers = self._rng.choice(["east", "west"]), self._some(10, 30)
        calls = [tasks.capped.options(limit_key=key).call(key, number) for number in numbers]
        await self._ledger.enqueue_many(calls, numbers, "under a limit")
        return len(calls)

    async def _paced(self):
        numbers = self._some(15, 40)
        await self._ledger.enqueue_many([*map(tasks.paced.call, numbers)], numbers, "under a limit")
        return len(numbers)

    async def _sagas(self):
        number = next(self._numbers)
        call = tasks.saga.call(number, self._rng.uniform(0.1, 3))
        await self._ledger.enqueue(call, [2 * number, 2 * number + 2], "durable", size=3)
        return 3

    async def _ballot(self):
        if job := await self._ledger.enqueue(tasks.ballot.call(), ANYTHING, "durable"):
            self._followers.append(asyncio.create_task(self._vote(job)))
        return 1

    async def _vote(self, job):
        votes = self._ledger.evidence.votes[job.id] = Votes()
        # The job may have failed, or a last vote that was in doubt may have ended it.
        with contextlib.suppress(SignalRefused):
            while len(votes.stored) < 3:
                await asyncio.sleep(self._rng.choice([0, 0.05, 1]))
                is_stored = await _signal(job, vote := next(self._numbers))
                (votes.stored if is_stored else votes.in_doubt).append(vote)
            while not await _signal(job, tasks.LAST_VOTE):
                await asyncio.sleep(0.5)

    async def _recital(self):
        count = self._rng.randint(4, 16)
        if job := await self._ledger.enqueue(tasks.recite.call(count), count, "durable"):
            self._followers.append(asyncio.create_task(self._listen(job)))
        return 1

    async def _listen(self, job):
        items = self._ledger.evidence.streams[job.id] = []
        try:
            async for item in job.stream(int):
                items.append(item)
        except AqworkerError as error:
            items.append(error)


async def _signal(job, vote):
    try:
        await job.signal("vote", vote)
    except BrokerUnavailable:
        return False
    return True


async def _keep_sending(send, rate, stopping):
    due = time.monotonic()
    while not stopping.is_set():
        due = max(due, time.monotonic() - _CATCH_UP) + await send() / rate
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), max(0.001, due - time.monotonic()))
