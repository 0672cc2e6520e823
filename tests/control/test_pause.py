"""Pausing a queue: what the workers do, and what the caller is told."""

import asyncio

import pytest

from aqworker import (
    ImproperlyConfigured,
    InvalidArgument,
    Limit,
    PauseResult,
    Queue,
    Retry,
    current_job,
)
from aqworker.control import pausing
from aqworker.worker import commands
from aqworker.worker.fetch.pauses import Pauses
from tests.support.marks import ANY_STORE, EVERY_STORE
from tests.support.proxy import Proxy
from tests.support.waiting import lines, results, until, until_state, until_stats

pytestmark = pytest.mark.slow

DONE = PauseResult(changed=True, confirmed=True)


@pytest.fixture(autouse=True)
def no_rereads(monkeypatch):
    """So that a test which passes has not been saved by a worker's regular read of the store."""
    monkeypatch.setattr(pausing, "REREAD_INTERVAL", 3600)


@pytest.fixture
def pass_by(note):
    """Have a job of the queue `other` go through the worker, which is therefore fetching."""

    async def pass_by():
        await (await note.options(queue="other").enqueue("other")).result(20)

    return pass_by


@EVERY_STORE
async def test_prefetched_tasks_go_back_and_running_ones_finish(app, admin, ran, pass_by):
    app.conf.task_queues = [Queue("default", priorities=2), "other"]
    gate = asyncio.Event()

    @app.task
    async def hold(number: int) -> int:
        ran.append(number)
        await gate.wait()
        return current_job().attempt

    async with app.worker(worker_coroutines=1, worker_prefetch_multiplier=4):
        jobs = [await hold.enqueue(0)]
        await until(lambda: ran)
        jobs += await app.enqueue_many([hold.call(1), hold.options(priority=1).call(2)])
        await admin.until_reserved(2)

        assert await app.queues.pause("default") == DONE
        assert await admin.ask("reserved") == []
        gate.set()
        await jobs[0].result(20)
        jobs.append(await hold.enqueue(3))
        await pass_by()
        await until_stats(app, ready=3, unacked=0, paused=True)
        assert ran == [0, "other"]

        assert await app.queues.resume("default") == DONE
        assert await results(jobs) == [1, 1, 1, 1]
    assert not (await app.queues.stats())["default"].paused


@EVERY_STORE
async def test_a_worker_process_that_starts_later_starts_no_kind_of_task(sample, start_worker, log):
    app, kinds = sample.app, ("hold", "hold_in_thread", "hold_in_pool", "hold_once")
    await app.queues.pause("default")
    jobs = [await app.send(kind, [log, log]) for kind in kinds]

    worker = await start_worker("-c", 1)
    assert await (await sample.mail.enqueue()).result(20) == "mail"
    assert await (await sample.square.options(queue="mail").enqueue(3)).result(20) == 9
    await until_stats(app, ready=4, unacked=0)
    assert (lines(log), "default (paused), mail" in worker.log) == ([], True)

    await app.queues.resume("default")
    assert await results(jobs) == [1, 1, 1, 1]


@ANY_STORE
async def test_nothing_starts_once_pause_has_returned_in_a_busy_queue(app, note, ran, pass_by):
    @app.task
    async def spin() -> None:
        ran.append("spin")
        await spin.enqueue()

    await app.enqueue_many([spin.call()] * 30)
    queues = ["default", "other"]
    async with app.worker(queues=queues, worker_coroutines=3), app.worker(queues=queues):
        for _ in range(3):
            await until(lambda: "spin" in ran)
            assert await app.queues.pause("default") == DONE
            ran.clear()
            await pass_by()
            await until_stats(app, ready=30, unacked=0)
            assert ran == ["other"]
            await app.queues.resume("default")


@ANY_STORE
async def test_a_task_that_is_given_back_again_and_again_is_no_suspect(app, admin, ran):
    gate = asyncio.Event()

    @app.task
    async def hold() -> int:
        ran.append("hold")
        await gate.wait()
        return current_job().attempt

    async with app.worker(worker_coroutines=1, worker_prefetch_multiplier=4) as worker:
        jobs = [await hold.enqueue()]
        await until(lambda: ran)
        jobs.append(await hold.enqueue())
        for _ in range(4):
            (run,) = await until(worker.parts.held_runs.reserved)
            assert (run.reservation.delivery.crashes, run.message.deaths) == (0, 0)
            await app.queues.pause("default")
            await app.queues.resume("default")
        gate.set()
        assert await results(jobs) == [1, 1]
    assert len(ran) == 2


@ANY_STORE
async def test_a_batch_that_is_gathering_goes_back(app, admin, ran, pass_by):
    @app.batch_task(size=3, wait="10m")
    async def record(numbers: list[int]) -> None:
        ran.append(sorted(numbers))

    async with app.worker(queues=["default", "other"]):
        jobs = [await record.enqueue(number) for number in (1, 2)]
        await admin.until_reserved(2)
        await app.queues.pause("default")
        jobs.append(await record.enqueue(3))
        await pass_by()
        await until_stats(app, ready=3, unacked=0)
        await app.queues.resume("default")
        await results(jobs)
    assert ran == ["other", [1, 2, 3]]


@ANY_STORE
@pytest.mark.faults
async def test_a_task_whose_worker_dies_during_a_pause_runs_again_only_after_it(
    sample, start_worker, log, tmp_path
):
    app, gate = sample.app, tmp_path / "gate"
    doomed = await start_worker("-c", 1, worker_lease=2)
    job = await sample.hold.enqueue(log, gate)
    await until(lambda: lines(log))
    await app.queues.pause("default")
    doomed.kill()
    gate.touch()

    await start_worker("-c", 1, worker_lease=2)
    assert await (await sample.mail.enqueue()).result(20) == "mail"
    assert len(lines(log)) == 1
    await app.queues.resume("default")
    assert (await job.result(30), len(lines(log))) == (1, 2)


@ANY_STORE
async def test_a_delayed_task_and_a_retry_wait_though_they_are_due(app, note, ran):
    @app.task(retry=Retry(attempts=2, backoff=0.01))
    async def trip_breaker() -> int:
        ran.append("attempt")
        if current_job().attempt == 1:
            await app.queues.pause("default")
            raise ConnectionError
        return current_job().attempt

    async with app.worker(queues=["default", "other"]):
        retried = await trip_breaker.enqueue()
        await until_state(retried, "RETRY")
        delayed = await note.options(countdown=0.01).enqueue("delayed")
        await (await note.options(queue="other", countdown=0.1).enqueue("other")).result(20)
        assert ran == ["attempt", "other"]
        await app.queues.resume("default")
        assert await results([retried, delayed]) == [2, "delayed"]


@ANY_STORE
async def test_a_durable_job_wakes_into_its_paused_queue_and_waits_for_another(
    app, note, ran, pass_by
):
    @app.task
    async def order() -> str:
        job = current_job()
        await job.wait_for("paid")
        return await job.run("bill", note.options(queue="billing").call("billed"))

    async with app.worker(queues=["default", "billing", "other"]):
        job = await order.enqueue()
        await until_stats(app, waiting=1, unacked=0)
        for queue in ("default", "billing"):
            await app.queues.pause(queue)
        await job.signal("paid")
        await pass_by()
        await until_stats(app, ready=1, waiting=0, unacked=0)
        await until_stats(app, "billing", ready=0)

        await app.queues.resume("default")
        await until_stats(app, "billing", ready=1, unacked=0)
        await until_stats(app, waiting=1, unacked=0)
        assert ran == ["other"]
        await app.queues.resume("billing")
        assert await job.result(20) == "billed"


@pytest.mark.on("redis")
async def test_a_pause_that_comes_and_goes_while_a_queue_is_added_leaves_it_open(app, monkeypatch):
    in_pool = app.task(lambda: "ran", name="in_pool")
    async with app.worker(queues=["other"], worker_pool="threads") as worker:
        consumers = worker.parts.queue_consumers
        assign, changes = consumers._assign, [False, True]

        async def assign_and_change(track, queues):
            await assign(track, queues)
            if changes:
                await app.queues.set_paused("default", changes.pop())

        monkeypatch.setattr(consumers, "_assign", assign_and_change)
        await consumers.add_queues(["default"])
        assert (await (await in_pool.enqueue()).result(20), changes) == ("ran", [])


@ANY_STORE
async def test_a_pause_and_a_workers_choice_of_queues_do_not_undo_each_other(
    app, admin, note, ran, pass_by
):
    async def consumed():
        return {each["name"]: each.get("paused") for each in await admin.ask("active_queues")}

    job = await note.enqueue("late")
    async with app.worker(queues=["other"]):
        await app.queues.pause("default")
        assert "is paused" in (await admin.tell("add_consumer", "default"))["ok"]
        await pass_by()
        assert await consumed() == {"other": None, "default": True}

        await admin.tell("cancel_consumer", "default")
        await app.queues.resume("default")
        await pass_by()
        assert (await consumed(), ran) == ({"other": None}, ["other", "other"])

        await admin.tell("add_consumer", "default")
        assert await job.result(20) == "late"


@ANY_STORE
async def test_a_worker_whose_only_queue_is_paused_is_healthy_and_ready(app, note, caplog):
    await app.queues.pause("default")
    async with app.worker() as worker:
        health = worker.parts.health
        assert (health.why_unhealthy(), bool(health.problem())) == (None, False)
        assert "the queue 'default' is paused" in caplog.text
        await app.queues.resume("default")
        assert "the queue 'default' is resumed" in caplog.text


@ANY_STORE
async def test_a_change_that_was_never_broadcast_is_found_in_the_store(app, note, monkeypatch):
    monkeypatch.setattr(pausing, "REREAD_INTERVAL", 0.01)
    store = app.backend().store
    async with app.worker() as worker:
        await store.set_paused("default", True)
        await until(lambda: worker.parts.queue_consumers.paused)
        job = await note.enqueue("late")
        await store.set_paused("default", False)
        assert await job.result(20) == "late"


@pytest.mark.on("redis", also=["postgres", "amqp+store"])
async def test_a_worker_that_was_cut_off_starts_nothing_when_it_is_back(conf, make_app, app, ran):
    gate = asyncio.Event()

    async def hold(name: str) -> None:
        ran.append(name)
        await gate.wait()

    async with Proxy(conf["broker_url"]) as proxy:
        cut_off = make_app(broker_url=proxy.url)
        cut_off.task(hold, name="hold")
        async with cut_off.worker(queues=["default", "other"], worker_coroutines=1) as worker:
            await app.send("hold", ["running"])
            await until(lambda: ran)
            await app.send("hold", ["prefetched"])
            await until(worker.parts.held_runs.reserved)
            proxy.go_down()
            await until(lambda: worker.parts.responder.error)
            await app.queues.pause("default", timeout=0.05)
            await app.send("hold", ["queued"])
            gate.set()
            proxy.come_up()
            await (await app.send("hold", ["other"], queue="other")).result(20)
            await until_stats(app, unacked=0)
    assert ran == ["running", "other"]


async def test_a_read_that_began_before_a_pause_does_not_undo_it():
    class SlowStore:
        async def paused_queues(self):
            pauses.add("billing")
            return set()

    pauses = Pauses(SlowStore())
    await pauses.refresh()
    assert pauses.queues == {"billing"}


@ANY_STORE
async def test_a_name_that_may_be_a_typo_is_paused_with_a_warning(app, note, caplog):
    app.conf.task_queues = ["billing"]
    for typo in ("biling", "BILLING"):
        (warning,) = (await app.queues.pause(typo)).warnings
        assert f"No queue named {typo!r} is known yet. Did you mean 'billing'?" in warning
        assert warning in caplog.text
    assert await app.queues.names() == ["BILLING", "biling", "billing", "default"]
    assert [name for name, each in (await app.queues.stats()).items() if each.paused] == [
        "BILLING",
        "biling",
    ]
    assert await app.queues.resume("BILLING") == DONE
    assert await app.queues.resume("billing") == PauseResult(
        False, True, ("No queue named 'billing' is paused. Did you mean 'biling'?",)
    )

    await note.options(queue="filled").enqueue("x")
    async with app.worker(queues=["consumed"]):
        for known in ("billing", "filled", "consumed"):
            assert await app.queues.pause(known) == DONE
        assert await app.queues.pause("billing") == PauseResult(changed=False, confirmed=True)


@ANY_STORE
async def test_the_result_names_the_workers_that_have_not_confirmed(app, note, monkeypatch):
    async with app.worker(hostname="silent@h") as silent:
        # RabbitMQ lists no names, so the caller must have heard this one.
        await app.control.ping(timeout=20)
        monkeypatch.setattr(silent.parts.responder, "on_message", lambda body: None)
        result = await app.queues.pause("default", timeout=0.05)
    assert (result.changed, result.confirmed) == (True, False)
    assert "No answer came from 'silent@h'" in result.warnings[0]


@ANY_STORE
async def test_a_worker_from_before_pauses_is_reported(app, note, monkeypatch):
    monkeypatch.delitem(commands.BUILT_IN, "_pause")
    async with app.worker(hostname="old@h"):
        result = await app.queues.pause("default")
    assert not result.confirmed
    assert "'old@h' has not confirmed" in result.warnings[0]


@pytest.mark.on("amqp+store")
async def test_a_pause_is_stored_while_the_broker_is_down(proxy, app):
    proxy.go_down()
    result = await app.queues.pause("default")
    assert (result.changed, result.confirmed) == (True, False)
    assert "The workers could not be told" in result.warnings[0]
    assert await app.backend().store.paused_queues() == {"default"}


@ANY_STORE
async def test_a_bad_name_and_one_pause_too_many_are_refused(app, monkeypatch):
    for name in ("", None, ["a"]):
        with pytest.raises(InvalidArgument, match="a queue's name must be"):
            await app.queues.pause(name)
    monkeypatch.setattr(pausing, "MAX_PAUSED", 1)
    for _ in range(2):
        await app.queues.pause("default")
    with pytest.raises(InvalidArgument, match="cannot pause 'mail': 1 queues are paused"):
        await app.queues.pause("mail")


@pytest.mark.on("amqp")
async def test_it_needs_a_store(app):
    for change in (app.queues.pause, app.queues.resume):
        with pytest.raises(ImproperlyConfigured, match="a queue needs a store"):
            await change("default")


@ANY_STORE
async def test_a_paused_queue_holds_no_permit_from_the_other_queues(app, ran):
    gate = asyncio.Event()

    @app.task(limit=Limit(concurrency=1))
    async def hold(name: str) -> None:
        ran.append(name)
        await gate.wait()

    async with app.worker(queues=["default", "other"]):
        first = await hold.enqueue("first")
        await until(lambda: ran)
        second = await hold.enqueue("second")
        await until_stats(app, ready=1)
        await app.queues.pause("default")
        gate.set()
        await first.result(20)
        await (await hold.options(queue="other").enqueue("other")).result(20)
        await app.queues.resume("default")
        await second.result(20)
    assert ran == ["first", "other", "second"]
