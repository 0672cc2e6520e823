"""Throttles over minutes, with a clock that skips every wait and a queue that is only a list."""

import asyncio
import itertools
import math
import random
import selectors
import time
from collections import deque
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from aqworker import App, Settings
from aqworker.client import lanes
from aqworker.drivers.broker import Budget, Delivery
from aqworker.formats.message import Keys, Message
from aqworker.worker.reservations import PrefetchWindow
from aqworker.worker.run import outcomes
from aqworker.worker.run.held_runs import HeldRuns, everything
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.progress_writer import ProgressWriter
from aqworker.worker.run.runner import Runner, StartChecks
from aqworker.worker.run.throttle import deferred
from aqworker.worker.run.throttle.deferred import GRACE, HORIZON
from aqworker.worker.settle import decide

pytestmark = pytest.mark.slow


class Skipping(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        self.now += max(timeout, 1e-6)
        return []


@pytest.fixture
def play(monkeypatch):
    clock = Skipping()

    def play(scene):
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: clock.now)
            patch.setattr(time, "time", lambda: clock.now)
            with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
                runner.run(scene())

    return play


class Queue:
    """Its delays are as coarse as RabbitMQ's, and it gives each message to any worker with room."""

    def __init__(self, fetch_time=0):
        self.fetch_time, self._is_fetching = fetch_time, False
        self.ready, self.workers, self.revoked = deque(), [], set()
        self.starts, self.returns, self.purges = {}, [], 0
        self._numbers, self._random = itertools.count(), random.Random(0)

    def enqueue(self, count, task="paced", **fields):
        numbers = list(itertools.islice(self._numbers, count))
        self.ready += [
            Message(v=1, id=str(n), task=task, sent=time.time(), **fields) for n in numbers
        ]
        self.deliver()
        return numbers

    def delay(self, sent, delay):
        again = replace(sent, turn=sent.turn + 1, eta=time.time() + delay)
        late = math.ceil(delay * 10) / 10 + self._random.uniform(0, 0.1)
        asyncio.get_running_loop().call_later(late, self._on_due, again, self.purges)

    def purge(self):
        self.purges += 1

    def deliver(self):
        while self.ready and not self._is_fetching:
            if not (free := [each for each in self.workers if each.window.room()]):
                return
            if self.fetch_time:
                self._is_fetching = True
                asyncio.get_running_loop().call_later(self.fetch_time, self._on_fetched)
            self._random.choice(free).receive(self.ready.popleft())

    async def until_started(self, count, within):
        async with asyncio.timeout(within):
            while len(self.starts) < count:
                await asyncio.sleep(0.1)

    def _on_fetched(self):
        self._is_fetching = False
        self.deliver()

    def _on_due(self, sent, purges):
        if purges == self.purges:
            self.returns.append(time.time())
            self.ready.append(sent)
            self.deliver()


class Worker:
    def __init__(self, queue, rate, slots=2, prefetch=4, takes=0):
        async def work() -> None: ...

        app = App("throttle")
        app.task(work, name="plain")
        app.task(work, name="paced", rate_limit=rate)
        self.queue, self.takes, self.starts = queue, takes, []
        self.tasks = LoadedTasks(app, Settings(), pool_can_stop=True)
        self.tasks.load()
        consumer = SimpleNamespace(budget=Budget(), set_aside=lambda _: None)
        self.window = PrefetchWindow(lanes.INLINE, consumer)
        self.window.size = prefetch
        in_sync = SimpleNamespace(in_sync=True, heard_at=math.inf)
        runner = Runner(
            executors={"loop": self},
            checks=StartChecks(in_sync, None, lambda *_: True, None),
            progress_writer=ProgressWriter(None, "w@h"),
            observers=[],
            on_end=self._on_end,
            is_torn_down=lambda: False,
            cancel_timeout=0,
        )
        self.runs = HeldRuns(runner, self.tasks, False, decide.reason_to_bury)
        self.runs.apply_rate_limits()
        self.runs.slots[lanes.INLINE].resize(slots)
        queue.workers.append(self)
        queue.deliver()

    def set_rate(self, rate):
        self.tasks["paced"].amend(rate_limit=rate)
        self.runs.apply_rate_limits()

    def receive(self, sent):
        if int(sent.id) in self.queue.revoked:
            return self.runs.on_turned_away(sent)
        delivery = Delivery(lanes.lane("default", lanes.INLINE), b"", None)
        return self.runs.add(*self.window.reserve([delivery]), sent, self.tasks[sent.task])

    async def execute(self, run, begin):
        begin(run)
        self.queue.starts[int(run.message.id)] = time.time()
        self.starts.append(time.time())
        await asyncio.sleep(self.takes)
        return outcomes.Returned()

    def _on_end(self, run, outcome):
        self.window.on_verdict(run.reservation, 0)
        self.window.on_settled(run.reservation)
        if isinstance(outcome, outcomes.Throttled):
            self.queue.delay(run.message, outcome.delay)
        asyncio.get_running_loop().call_soon(self.queue.deliver)


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize(("rate", "count"), [(0.05, 12), (2, 100), (40, 800)])
@pytest.mark.parametrize("prefetch", [2, 20])
def test_a_backlog_starts_in_order_and_at_the_rate(play, rate, count, prefetch):
    async def scene():
        queue = Queue()
        jobs, worker = queue.enqueue(count), Worker(queue, rate, prefetch=prefetch)
        await queue.until_started(count, within=count / rate + 1)
        assert list(queue.starts) == jobs
        assert min(gaps(worker.starts)) > 1 / rate - 0.006

    play(scene)


def test_the_rate_is_reached_while_a_slow_broker_delivers_the_backlog(play):
    async def scene():
        queue = Queue(fetch_time=1 / 150)
        jobs, _ = queue.enqueue(3000), Worker(queue, 20)
        await queue.until_started(1200, within=61)
        assert list(queue.starts) == jobs[: len(queue.starts)]

    play(scene)


def test_a_worker_that_starts_later_gets_its_share_of_a_short_backlog(play):
    async def scene():
        queue = Queue()
        queue.enqueue(100)
        Worker(queue, 5)
        await asyncio.sleep(3)
        later = Worker(queue, 5)
        await queue.until_started(100, within=17)
        assert len(later.starts) > 20

    play(scene)


def test_an_urgent_job_passes_the_backlog_and_another_task_does_not_wait(play):
    async def scene():
        queue = Queue()
        jobs, _ = queue.enqueue(100), Worker(queue, 2, prefetch=2)
        await asyncio.sleep(4.2)
        urgent, plain = queue.enqueue(30, priority=1), queue.enqueue(1, "plain")
        await queue.until_started(131, within=65)
        assert list(queue.starts) == jobs[:9] + plain + urgent + jobs[9:]

    play(scene)


@pytest.mark.parametrize(
    "key", [lambda name: {"keys": Keys(fair_by=name)}, lambda name: {"limit_key": name}]
)
def test_keys_take_turns(play, key):
    async def scene():
        queue = Queue()
        large, _ = queue.enqueue(100, **key("large")), Worker(queue, 2)
        await asyncio.sleep(4.2)
        small = queue.enqueue(20, **key("small"))
        await queue.until_started(120, within=60)
        in_turn = [job for pair in zip(large[9:], small, strict=False) for job in pair]
        assert list(queue.starts) == large[:9] + in_turn + large[29:]

    play(scene)


def test_jobs_that_come_back_late_behind_other_tasks_keep_their_order(play):
    async def scene():
        queue = Queue()
        jobs = queue.enqueue(100)
        queue.enqueue(600, "plain")
        Worker(queue, 2, takes=0.1)
        await queue.until_started(700, within=90)
        assert [job for job in queue.starts if job in jobs] == jobs

    play(scene)


@pytest.mark.parametrize("rate", ["100/s", None])
def test_a_raised_or_lifted_limit_reaches_the_deferred_jobs_soon(play, rate):
    async def scene():
        queue = Queue()
        jobs, worker = queue.enqueue(700), Worker(queue, "1/m")
        await asyncio.sleep(13)
        worker.set_rate(rate)
        await queue.until_started(700, within=HORIZON + 8)
        assert rate is None or list(queue.starts) == jobs

    play(scene)


def test_revoked_jobs_keep_nobody_waiting_and_upset_no_order(play):
    async def scene():
        queue = Queue()
        jobs, _ = queue.enqueue(200), Worker(queue, 4, prefetch=2)
        queue.revoked = set(jobs[20::2])
        await queue.until_started(110, within=110 / 4 + HORIZON)
        assert list(queue.starts) == [job for job in jobs if job not in queue.revoked]

    play(scene)


def test_a_job_that_never_comes_back_delays_the_next_only_briefly(play):
    async def scene():
        queue = Queue()
        delay = queue.delay
        queue.delay = lambda sent, seconds: sent.id in ("30", "58") or delay(sent, seconds)
        jobs, worker = queue.enqueue(60), Worker(queue, 4, prefetch=2)
        await queue.until_started(58, within=20)
        assert list(queue.starts) == [job for job in jobs if job not in (30, 58)]
        assert max(gaps(worker.starts)) < GRACE

    play(scene)


def test_new_jobs_do_not_wait_behind_a_purged_backlog(play):
    async def scene():
        queue = Queue()
        queue.enqueue(3000)
        worker = Worker(queue, 10)
        await asyncio.sleep(1)
        queue.purge()
        worker.runs.give_back(everything)
        await asyncio.sleep(HORIZON + 2 * GRACE)
        queue.starts.clear()
        jobs = queue.enqueue(100)
        await queue.until_started(100, within=10.5)
        assert list(queue.starts) == jobs

    play(scene)


@pytest.mark.parametrize("prefetch", [2, 20])
def test_each_of_several_workers_gets_its_rate(play, prefetch):
    async def scene():
        queue = Queue()
        queue.enqueue(900)
        workers = [Worker(queue, 5, prefetch=prefetch) for _ in range(3)]
        await asyncio.sleep(HORIZON)  # the first has deferred the backlog before the others start
        since = time.time()
        await asyncio.sleep(30)
        for worker in workers:
            assert 0.9 * 150 < sum(start > since for start in worker.starts) <= 151
        await queue.until_started(900, within=35)

    play(scene)


def test_a_worker_whose_slots_are_slower_than_the_rate_keeps_them_busy_and_hoards_nothing(play):
    async def scene():
        queue = Queue()
        jobs, worker = queue.enqueue(100), Worker(queue, 20, takes=30)
        await asyncio.sleep(5)
        assert len(worker.runs.reserved()) <= 4
        await queue.until_started(20, within=9 * 30)
        assert list(queue.starts) == jobs[:20]

    play(scene)


def test_a_huge_backlog_makes_a_bounded_trickle_and_takes_bounded_memory(play, monkeypatch):
    monkeypatch.setattr(deferred, "MOST_REMEMBERED", 1000)

    async def scene():
        queue = Queue()
        jobs, worker = queue.enqueue(8000), Worker(queue, 2)
        await asyncio.sleep(25)
        assert list(queue.starts) == jobs[: len(queue.starts)]
        assert len(queue.starts) >= 50
        assert len(queue.returns) < 260 * (25 - HORIZON) + 500
        assert len(worker.runs._throttles["paced"]._deferred) <= 1000

    play(scene)
