"""The prefetch window in real workers: wide for short tasks, and never in the way of long ones."""

import asyncio
import itertools
from pathlib import Path

import pytest

from aqworker import Queue
from aqworker.worker.fetch import window_rule
from tests.support.marks import WITH_AND_WITHOUT_STORE
from tests.support.waiting import lines, until, until_stats

pytestmark = pytest.mark.slow

SLOTS, USUAL = 2, 4
MANY = 3 * USUAL
WHERE_IT_WIDENS = pytest.mark.on("redis", also=["sqlite", "postgres"])


class Work:
    """Tasks that are short until `turns_long` says otherwise, and then wait for the gate."""

    def __init__(self, app):
        self.app, self.worker = app, None
        self.started, self.held_up, self.crashed = [], [], set()
        self.gate, self.turns_long, self.on_start = asyncio.Event(), lambda: False, lambda: None
        self._numbers, self.sent = itertools.count(), 0

        @app.task(name="work", ignore_result=True)
        async def work(number: int, payload: str = "") -> None:
            self.started.append(number)
            self.crashed.update(run.message.id for run in self.held if run.crashes)
            self.on_start()
            if not self.gate.is_set() and (self.held_up or self.turns_long()):
                self.held_up.append(number)
                await self.gate.wait()

        self.task = work

    @property
    def width(self):
        return self.worker.parts.capacity.prefetch_count

    @property
    def held(self):
        return runs_in(self.worker) if self.worker else []

    async def send(self, count, payload=""):
        self.sent += count
        numbers = itertools.islice(self._numbers, count)
        await self.app.enqueue_many([self.task.call(each, payload) for each in numbers])

    async def feed_until(self, condition, payload=""):
        """Keep up a backlog, for however long a busy machine needs."""

        async def feed():
            if not condition() and self.sent - len(self.started) < 100:
                await self.send(150, payload)
            return condition()

        await until(feed, timeout=60)

    async def turn_long_in_a_wide_window(self):
        self.turns_long = lambda: len(self.held) > MANY
        await self.feed_until(lambda: self.held_up)
        await until(lambda: self.width == USUAL == len(self.held))

    async def finish(self):
        self.gate.set()
        await until(lambda: len(self.started) >= self.sent)
        await until_stats(self.app, ready=0, unacked=0)


def runs_in(worker):
    return worker.parts.held_runs.active() + worker.parts.held_runs.reserved()


@pytest.fixture(autouse=True)
def _slow_machine(monkeypatch):
    """A few dozen tasks a second then count as short, which even a busy machine manages."""
    monkeypatch.setattr(window_rule, "_LEAST_WORK", window_rule._MOST_WORK)


@pytest.fixture
def app(make_app):
    return make_app(worker_coroutines=SLOTS, task_queues=[Queue("default", priorities=2)])


@pytest.fixture
def work(app):
    return Work(app)


@WITH_AND_WITHOUT_STORE
async def test_long_tasks_spread_evenly_over_workers(app, work):
    work.turns_long = lambda: True
    async with app.worker() as work.worker, app.worker() as second:
        await work.send(50)
        await until(lambda: len(work.held) == len(runs_in(second)) == USUAL)
        assert work.width == USUAL
        await work.finish()


@pytest.mark.on("sqlite", "redis", also=["postgres"])
async def test_when_short_tasks_turn_long_the_surplus_goes_back_unharmed(app, work):
    async with app.worker() as work.worker:
        await work.turn_long_in_a_wide_window()

        async def is_back():
            ready = (await app.queues.stats("default"))["default"].ready
            return len(work.held_up) == SLOTS and unstarted() - ready + SLOTS <= USUAL

        def unstarted():
            return work.sent - len(work.started)

        await until(is_back)
        async with app.worker(worker_coroutines=4, worker_prefetch_multiplier=1) as work.worker:
            await until(lambda: len(work.held_up) == SLOTS + 4)
            await work.finish()
    assert sorted(work.started) == list(range(work.sent))
    assert not work.crashed


@WHERE_IT_WIDENS
async def test_the_surplus_keeps_its_place_in_the_queue(app, work):
    async with app.worker() as work.worker:
        await work.turn_long_in_a_wide_window()
        await work.finish()
    # Runs in different slots can pass each other in their start checks.
    assert max(number - place for place, number in enumerate(work.started)) < USUAL


@WHERE_IT_WIDENS
async def test_an_urgent_task_does_not_wait_behind_the_surplus(app, work):
    async with app.worker() as work.worker:
        await work.turn_long_in_a_wide_window()
        await work.task.options(priority=1).enqueue(-1)
        freed, work.gate = work.gate, asyncio.Event()
        freed.set()
        await until(lambda: any(run.message.priority for run in work.held))
        await work.finish()


@WHERE_IT_WIDENS
async def test_a_wide_window_keeps_to_the_budget_in_bytes(app, work):
    held = []
    work.on_start = lambda: held.append(len(work.held) if work.width > MANY else 0)
    async with app.worker(worker_prefetch_bytes=40_000) as work.worker:
        await work.feed_until(lambda: work.width > MANY)
        await work.finish()
        held.clear()
        await work.feed_until(lambda: sum(map(bool, held)) > 20, payload="x" * 5000)
        await work.finish()
    assert max(held) <= 8


@pytest.mark.parametrize("how", ["setting", "command"])
async def test_a_window_that_the_user_has_set_stays_as_it_is(app, work, how):
    held = []
    work.on_start = lambda: held.append(len(work.held))
    settings = {"worker_prefetch_multiplier": 2} if how == "setting" else {}
    async with app.worker(**settings) as work.worker:
        if how == "command":
            work.worker.parts.capacity.change_prefetch_count(0)
        await work.send(300)
        await work.finish()
    assert max(held) <= USUAL


@pytest.mark.on("amqp")
async def test_the_window_never_widens_on_rabbitmq(app, work):
    """To narrow it again would count a crash for each message that is on its way."""
    widths = set()
    work.on_start = lambda: widths.add(work.width)
    async with app.worker() as work.worker:
        await work.send(300)
        await work.finish()
    assert widths == {USUAL}


@WHERE_IT_WIDENS
async def test_a_worker_holds_no_more_of_a_dead_workers_tasks_than_usual(
    app, work, start_worker, log, gate
):
    """Each would become a suspect if one of them killed this worker too."""
    held = []

    @app.task(name="hold")
    async def hold(log: Path, gate: Path) -> None:
        held.append(sum(run.crashes for run in work.held))

    dying = await start_worker("-c", 1, "--coroutines", 50, "--prefetch-multiplier", 1)
    await app.enqueue_many([hold.call(log, gate)] * 50)
    await until(lambda: len(lines(log)) == 50)
    async with app.worker() as work.worker:
        await work.feed_until(lambda: work.width > MANY)
        dying.kill()
        await work.feed_until(lambda: len(held) == 50)
        await work.finish()
    assert 0 < max(held) <= USUAL


@WHERE_IT_WIDENS
async def test_long_pool_tasks_behind_short_ones_reach_another_worker(
    admin, sample, start_worker, log, gate
):
    short, long = [sample.square.call(2)] * 50, [sample.hold_in_pool.call(log, gate)] * 7

    async def is_wide():
        if (await sample.app.queues.stats("default"))["default"].ready < len(short):
            await sample.app.enqueue_many(short)
        return (await admin.ask("stats"))["prefetch_count"] > usual + MANY

    async with sample.app.worker(worker_concurrency=1, worker_coroutines=1):
        usual = (await admin.ask("stats"))["prefetch_count"]
        await until(is_wide, timeout=60)
        await sample.app.enqueue_many(short + long)
        await until(lambda: lines(log))
        await admin.until_reserved(1)
        await start_worker("-c", 2)
        await until(lambda: len(lines(log)) == 3)
        gate.touch()
        await until_stats(sample.app, ready=0, unacked=0)
    assert len(lines(log)) == 7
