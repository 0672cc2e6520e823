"""A worker's budget in bytes, scaled down: messages of 100 kB, and room for three."""

import asyncio
import gc
import io
import logging

import pytest

from aqworker.drivers.broker import ACK, Budget
from aqworker.worker.run.runs import Run
from tests.support.drivers import LANE, bodies, consuming, publish, take
from tests.support.marks import EVERY_BROKER
from tests.support.waiting import results, until, until_stats

pytestmark = [EVERY_BROKER, pytest.mark.slow]

LARGE = "x" * 100_000
BUDGET = 250_000


class Gated:
    def __init__(self, app):
        self.started, self.gate = [], asyncio.Event()

        @app.task(name="hold")
        async def hold(payload: str) -> str:
            self.started.append(len(payload))
            await self.gate.wait()
            return payload

        self.hold = hold

    async def send(self, payload, count):
        return [await self.hold.enqueue(payload) for _ in range(count)]


@pytest.fixture
def app(make_app):
    return make_app(worker_prefetch_bytes=BUDGET)


@pytest.fixture
def gated(app):
    return Gated(app)


async def held(app):
    inspect = app.control.inspect(timeout=20)
    replies = [await inspect.active(), await inspect.reserved()]
    return sum(len(runs) for reply in replies for runs in reply.values())


async def test_a_backlog_of_large_messages_stays_in_the_broker(app, gated, kind):
    jobs = await gated.send(LARGE, 20)
    async with app.worker():
        await until(lambda: len(gated.started) >= 3)
        pushed = 1 if kind == "amqp" else 0
        await until_stats(app, ready=17 - pushed)
        assert await held(app) == 3
        gated.gate.set()
        assert await results(jobs) == [LARGE] * 20
    assert len(gated.started) == 20


async def test_large_messages_after_small_ones_are_held_back_and_all_given_back(app, gated):
    async with app.worker() as worker:
        await gated.send("", 5)
        await until(lambda: len(gated.started) == 5)
        await app.enqueue_many([gated.hold.call(LARGE)] * 20)
        await until(lambda: len(gated.started) >= 8)
        assert await held(app) == 8
        worker.stop()
        await until_stats(app, ready=17, unacked=8)
        gated.gate.set()
    async with app.worker():
        await until_stats(app, ready=0, unacked=0)
    assert gated.started == [0] * 5 + [len(LARGE)] * 20


async def test_small_messages_after_large_ones_fill_every_slot_again(app, gated):
    async with app.worker():
        gated.gate.set()
        await results(await app.enqueue_many([gated.hold.call(LARGE)] * 20))
        gated.gate.clear()
        await app.enqueue_many([gated.hold.call("")] * 100)
        await until(lambda: len(gated.started) == 120)
        gated.gate.set()


async def test_a_message_that_is_larger_than_the_budget_runs_alone(app, gated):
    jobs = await gated.send(LARGE * 3, 3)
    async with app.worker():
        await until(lambda: gated.started)
        assert await held(app) == 1
        gated.gate.set()
        await results(jobs)


@pytest.mark.on("sqlite")
async def test_results_that_wait_for_the_store_count_against_the_budget(app, monkeypatch):
    ran, writable = [], asyncio.Event()

    @app.task
    async def inflate() -> str:
        ran.append(None)
        return LARGE * 3

    jobs = await app.enqueue_many([inflate.call()] * 10)
    async with app.worker(worker_coroutines=2, worker_prefetch_multiplier=1) as worker:
        status_writer = worker.parts.settler.status_writer
        write = status_writer.write

        async def write_later(notes):
            await writable.wait()
            return await write(notes)

        monkeypatch.setattr(status_writer, "write", write_later)
        try:
            await until(lambda: len(ran) >= 2)
            await held(app)
            assert len(ran) == 2
        finally:
            writable.set()
        await results(jobs)


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("executor", ["loop", "thread"])
async def test_a_finished_task_is_freed_without_the_garbage_collector(app, executor, monkeypatch):
    # pytest keeps every log record, and a failure's record has the exception and its frames.
    logger = logging.getLogger("aqworker")
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(io.StringIO())])

    def work(fails: bool) -> None:
        if fails:
            raise ValueError

    async def await_work(fails: bool) -> None:
        work(fails)

    task = app.task(await_work) if executor == "loop" else app.task(work, executor=executor)

    def runs():
        return sum(type(each) is Run for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = runs()
        async with app.worker():
            await app.enqueue_many([task.call(False), task.call(True)] * 10)
            await until_stats(app, ready=0, unacked=0)
            assert runs() - before < 5
    finally:
        gc.enable()


async def test_a_fetch_ends_with_the_message_that_reaches_its_bytes(make_backend):
    broker = make_backend().broker
    sent = [b"%d" % number * (1 if number < 10 else 500) for number in range(30)]
    await publish(broker, *sent)
    taken = []
    async with consuming(broker) as consumer:
        while len(taken) < len(sent):
            batch = await consumer.fetch(100, 1500)
            assert sum(map(len, bodies(batch[:-1]))) < 1500
            taken += batch
    assert bodies(taken) == sent
    assert {delivery.crashes for delivery in taken} == {0}


@pytest.mark.on("amqp")
async def test_a_burst_that_rabbitmq_pushes_arrives_whole_and_in_order(make_backend):
    broker = make_backend().broker
    sent = [b"%03d" % number * 1000 for number in range(150)]
    async with consuming(broker, [], window=0) as consumer:
        consumer.budget = Budget(10_000, has_slack=True)
        await consumer.assign([LANE], 100)
        await publish(broker, b"small")
        await take(consumer, 1)
        await publish(broker, *sent)
        for body in sent:
            (delivery,) = await take(consumer, 1)
            assert (delivery.body, delivery.crashes) == (body, 0)
            await consumer.settle([(delivery, ACK)])


@pytest.mark.on("sqlite", also=["postgres"])
async def test_large_tasks_that_wait_for_their_rate_keep_no_other_out(app, double):
    @app.task(rate_limit="1/m")
    async def slow(payload: str) -> None: ...

    await app.enqueue_many([slow.call(LARGE)] * 10)
    async with app.worker():
        assert await (await double.enqueue(1)).result(10) == 2
