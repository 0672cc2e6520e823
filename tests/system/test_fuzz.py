import random

import pytest

from aqworker.control import wire
from aqworker.drivers.broker import Lane, Outgoing
from tests.support import fuzzing
from tests.support.fuzzing import dashboard, stored
from tests.support.waiting import until_stats

SEEDS = fuzzing.seeds()


@pytest.mark.parametrize("check", SEEDS, ids=lambda check: check.__name__)
def test_damaged_input_is_read_or_refused_and_never_crashes_its_reader(check):
    fuzzing.fuzz(check, SEEDS[check], random.Random(1), rounds=1500)


@pytest.mark.on("sqlite", also=["postgres"])
async def test_the_dashboard_answers_or_refuses_any_request(app, caplog):
    caplog.set_level("CRITICAL", "aqworker")
    await dashboard.fuzz(app, random.Random(1), rounds=200)


@pytest.mark.on("redis", also=["postgres"])
async def test_a_worker_outlives_damaged_messages_and_commands(make_app, make_backend, caplog):
    caplog.set_level("CRITICAL", "aqworker")
    app, broker, rng = make_app(task_unknown_grace=0), make_backend().broker, random.Random(1)

    async def anything(*args, **kwargs):
        return 1

    tasks = [app.task(anything, name=name) for name in ("shop.bill", "shop.fetch", "shop.total")]
    messages = stored.files("message.json", "workflow.json")
    async with app.worker() as worker:
        bodies = [fuzzing.mutate(rng.choice(messages), rng) for _ in range(1500)]
        bodies = [body.replace(b"order-7", b"%d" % at) for at, body in enumerate(bodies)]
        await broker.publish_all([Outgoing(Lane("default", "inline"), body) for body in bodies])
        commands = [fuzzing.mutate(SEEDS[stored.control][0], rng) for _ in range(500)]
        await broker.broadcast([(wire.TOPIC, body) for body in commands])
        async with app.events.subscribe(enable=True):
            await until_stats(app, ready=0, unacked=0)
        assert await (await tasks[0].enqueue()).result(20) == 1
        assert await app.control.ping(timeout=10)
        assert not worker.stopping
