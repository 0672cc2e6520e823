"""The commands that change a running worker's limits, queues and pool."""

import json
import time

import aiormq
import pytest

from aqworker import TaskFailed
from tests.support.marks import WITH_AND_WITHOUT_STORE
from tests.support.processes import is_gone
from tests.support.waiting import lines, results, until, until_stats


async def test_throttled_tasks_hold_no_slot_and_spend_no_attempt(admin, sample, start_worker):
    await start_worker("-c", 1, "--prefetch-multiplier", 6)
    first, *held = await sample.app.enqueue_many([sample.limited.call()] * 6)
    await first.result(20)
    await admin.until_reserved(5)
    overflow = await sample.app.enqueue_many([sample.limited.call()] * 94)
    assert await (await sample.add.enqueue(1, 2)).result(20) == 3
    assert {(await job.status()).state for job in held + overflow} == {"PENDING"}
    assert (await admin.ask("stats"))["total"] == {"limited": 1, "add": 1}

    told = time.monotonic()  # the first start may be late, which would shorten the span
    reply = await admin.tell("rate_limit", "limited", "600 / Min")
    assert reply == {"ok": "new rate limit set successfully"}
    starts, attempts = zip(*await results(held), strict=True)
    assert max(starts) - told > 0.39
    assert set(attempts) == {1}

    assert await admin.tell("rate_limit", "limited", 0) == {
        "ok": "rate limit disabled successfully"
    }
    assert "limited" in await admin.ask("registered")
    assert (await overflow[0].result(20))[1] == 1


@pytest.mark.on("redis", also=["postgres"])
async def test_a_limit_holds_when_there_is_no_prefetch_to_wait_in(admin, sample, start_worker):
    await start_worker("-c", 1, "--prefetch-multiplier", 1)
    await admin.tell("rate_limit", "now", 20)
    sent = time.time()
    starts = await results(await sample.app.enqueue_many([sample.now.call()] * 15))
    assert max(starts) - sent > 0.69


async def test_rate_limits_can_be_switched_off(admin, sample, start_worker):
    await start_worker("-c", 1, worker_disable_rate_limits=True)
    await results(await sample.app.enqueue_many([sample.limited.call()] * 3))
    assert "worker_disable_rate_limits" in (await admin.tell("rate_limit", "add", "1/s"))["error"]


async def test_a_time_limit_applies_to_runs_that_start_later(
    admin, sample, start_worker, log, gate
):
    await start_worker("-c", 2)
    earlier = await sample.hold.enqueue(log, gate)
    await until(lambda: lines(log))
    assert await admin.tell("time_limit", "hold", soft=0.1) == {
        "ok": "time limits set successfully"
    }
    await admin.tell("time_limit", "hold_in_pool", hard="100ms")

    for task, failure in ((sample.hold, "SoftTimeLimit"), (sample.hold_in_pool, "with TimeLimit")):
        with pytest.raises(TaskFailed, match=failure):
            await (await task.enqueue(log, gate)).result(20)
    gate.touch()
    assert await earlier.result(20) == 1


@WITH_AND_WITHOUT_STORE
async def test_queues_are_added_and_cancelled(admin, sample, start_worker, log, gate):
    await start_worker("-c", 1, "-Q", "default")
    extra = sample.hold.options(queue="extra")
    running, *waiting = await sample.app.enqueue_many([extra.call(log, gate)] * 4)

    for _ in range(2):
        assert await admin.tell("add_consumer", "extra") == {"ok": "add consumer extra"}
    assert [queue["name"] for queue in await admin.ask("active_queues")] == ["default", "extra"]
    await admin.until_reserved(1)

    for queue in ("extra", "extra", "default"):
        assert await admin.tell("cancel_consumer", queue) == {
            "ok": f"no longer consuming from {queue}"
        }
    await until_stats(sample.app, "extra", ready=3, unacked=1)
    gate.touch()
    assert await running.result(20) == 1
    assert (await admin.ask("active_queues"), len(lines(log))) == ([], 1)

    await admin.tell("add_consumer", "extra")
    assert await results(waiting) == [1, 1, 1]


@WITH_AND_WITHOUT_STORE
async def test_an_exchange_is_bound_on_rabbitmq_and_refused_elsewhere(
    admin, start_worker, conf, kind, log, gate
):
    await start_worker("-c", 1)
    exchange = f"{conf['namespace']}-media"
    reply = await admin.tell("add_consumer", "video", exchange, "topic", "media.*")
    if kind != "amqp":
        assert reply == {"error": "only RabbitMQ has exchanges"}
        return
    assert (await admin.ask("active_queues"))[-1]["exchange"] == {"name": exchange, "type": "topic"}
    assert "other arguments" in (await admin.tell("add_consumer", "video", exchange))["error"]
    assert "exchange_type" in (await admin.tell("add_consumer", "video", "x", "spiral"))["error"]
    body = json.dumps({"v": 1, "id": "bound", "task": "hold", "args": [str(log), str(gate)]})
    async with aiormq.connect(conf["broker_url"]) as connection:
        channel = await connection.channel()
        await channel.basic_publish(body.encode(), exchange=exchange, routing_key="media.new")
    await until(lambda: lines(log))


@WITH_AND_WITHOUT_STORE
async def test_the_pool_grows_and_shrinks_and_prefetch_follows(
    admin, sample, start_worker, log, gate
):
    await start_worker("-c", 1)
    jobs = await sample.app.enqueue_many([sample.hold_in_pool.call(log, gate)] * 8)
    await until_stats(sample.app, ready=6)

    assert await admin.tell("pool_grow", 2) == {"ok": "pool will grow"}
    await until(lambda: len(lines(log)) == 3)
    await admin.until_reserved(3)
    assert (await admin.ask("stats"))["prefetch_count"] == 2 + 6

    assert await admin.tell("pool_shrink", 2) == {"ok": "pool will shrink"}
    stats = await admin.ask("stats")
    assert (stats["pool"]["max-concurrency"], len(stats["pool"]["processes"])) == (1, 3)
    assert stats["prefetch_count"] == 2 + 2
    gate.touch()
    assert await results(jobs) == [1] * 8
    await admin.until_children(1)
    assert len(lines(log)) == 8


async def test_an_autoscaled_pool_follows_the_work(admin, sample, start_worker, log, gate):
    await start_worker("--autoscale", "2", worker_autoscale_keepalive=0.3)
    await admin.until_children(0)
    jobs = await sample.app.enqueue_many([sample.hold_in_pool.call(log, gate)] * 4)
    await until(lambda: len(lines(log)) == 2)
    await admin.until_reserved(2)
    assert (await admin.ask("stats"))["autoscaler"] == {"max": 2, "min": 0, "current": 2, "qty": 4}
    assert "autoscaled" in (await admin.tell("pool_grow"))["error"]

    assert await admin.tell("autoscale", 3, 1) == {"ok": "autoscale now max=3 min=1"}
    await until(lambda: len(lines(log)) == 3)
    gate.touch()
    await results(jobs)
    await admin.until_children(1)

    assert "autoscaled" in (await admin.tell("resize", pool=2, coroutines=5))["error"]
    assert (await admin.ask("stats"))["coroutines"]["max"] == 100
    assert await admin.tell("autoscale_off") == {"ok": "autoscale now off, at size 1"}
    assert "ok" in await admin.tell("resize", pool=2, coroutines=5)
    await admin.until_children(2)
    stats = await admin.ask("stats")
    assert (stats["coroutines"]["max"], "autoscaler" in stats) == (5, False)


@pytest.mark.on("redis")
@pytest.mark.parametrize("flag", ["-c", "--coroutines"])
async def test_with_no_pool_growing_adds_coroutines(
    admin, app, start_worker, tmp_path, log, gate, flag
):
    (tmp_path / "only_async.py").write_text(
        "import aqworker, tests.support.sample as s\n"
        "app = aqworker.App(); app.task(s.hold.function, name='hold')"
    )
    worker = await start_worker(flag, 1, app="only_async")
    for _ in range(3):
        await app.send("hold", [log, gate])
    await admin.tell("pool_grow", 2)
    await until(lambda: len(lines(log)) == 3)
    assert worker.children() == []


VERSIONED = """
import aqworker
from tests.support.sample import hold_in_pool
app = aqworker.App()

@app.task
def hold(log, gate): return hold_in_pool.function(log, gate)
@app.task
def in_pool(): return {0!r}
@app.task
async def on_loop(): return {0!r}

def reloader(module):
    import importlib, pathlib
    pathlib.Path("reloaded").write_text(module.__name__)
    importlib.reload(module)
"""


async def test_pool_restart_brings_fresh_children_and_new_code(
    admin, app, start_worker, tmp_path, log, gate
):
    async def versions():
        return await results([await app.send(f"code_.{name}") for name in ("in_pool", "on_loop")])

    (tmp_path / "code_.py").write_text(VERSIONED.format("old"))
    settings = {"worker_pool_restarts": True, "worker_reloader": "code_:reloader"}
    worker = await start_worker("-c", 2, app="code_", **settings)
    old_children = worker.children()
    running = await app.send("code_.hold", [log, gate])
    await until(lambda: lines(log))
    (tmp_path / "code_.py").write_text(VERSIONED.format("the new"))
    (tmp_path / "more.py").write_text("from code_ import app\n@app.task\ndef added(): return 7")

    assert await admin.tell("pool_restart") == {"ok": "reload started"}
    assert await versions() == ["the new", "old"]
    await admin.tell("rate_limit", "code_.on_loop", "100/s")
    await admin.tell("pool_restart", ["code_", "more"], reload=True)
    assert "code_.on_loop [rate_limit=100/s]" in await admin.ask("registered")
    assert await versions() == ["the new", "the new"]
    assert await (await app.send("more.added")).result(20) == 7
    assert (tmp_path / "reloaded").read_text() == "code_"
    assert "ModuleNotFoundError" in (await admin.tell("pool_restart", ["nowhere"]))["error"]
    (tmp_path / "more.py").write_text("def (")
    assert "SyntaxError" in (await admin.tell("pool_restart"))["error"]
    assert await versions() == ["the new", "the new"]

    gate.touch()
    assert (await running.result(20), len(lines(log))) == (1, 1)
    await until(lambda: all(map(is_gone, old_children)))


async def test_purge_covers_the_queues_that_only_workers_know(
    admin, sample, start_worker, log, gate
):
    await start_worker("-c", 1, "-Q", "hidden", "--prefetch-multiplier", 1)
    await sample.app.enqueue_many([sample.hold.options(queue="hidden").call(log, gate)] * 4)
    await sample.add.enqueue(1, 2)
    await until(lambda: lines(log))
    assert await admin.control.purge() == 4
