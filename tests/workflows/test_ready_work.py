"""`.then` and `.on_error` with work that has its arguments already."""

import asyncio
from dataclasses import dataclass

import pytest

from aqworker import Progress, TaskFailed, TaskRevoked, current_job, group
from aqworker.drivers.broker import ACK, Lane
from aqworker.schedules import Schedule
from tests.support.drivers import consuming, publish, take
from tests.support.marks import ANY_BROKER, ANY_STORE
from tests.support.waiting import results, until, until_stats
from tests.support.workflow_steps import Steps

pytestmark = ANY_STORE

LANE = Lane("default", "inline")


@dataclass
class Box:
    size: int


@pytest.fixture
def steps(app):
    return Steps(app)


async def steal(broker):
    async with consuming(broker, [LANE]) as thief:
        (delivery,) = await take(thief, 1)
        await thief.settle([(delivery, ACK)])
    return delivery.body


async def test_ready_work_goes_anywhere_in_a_chain(app, steps):
    same, (a, b, c) = steps.same, map(steps.same.call, "abc")
    shapes = [
        (a.then(b), "b"),
        (a.then(b.then(same)).then(same), "b"),
        (a.then(b.then(c).on_error(steps.alert)), "c"),
        (a.then(group(b, c)), ["b", "c"]),
        (a.then(group(b)), ["b"]),
        (a.then(group(b, c)).then(same), ["b", "c"]),
        (group(a, b).then(c), "c"),
        (group(a, b).then(group(b, c)).then(group(c, a)), ["c", "a"]),
        (a.then(group(b.then(group(a, c)), group(), c)), [["a", "c"], [], "c"]),
        (a.then(b.then(group(a, c)).on_error(steps.alert)), ["a", "c"]),
        (group(a.then(group(b, c)), a.then(group())), [["b", "c"], []]),
        (a.then(group()), []),
        (a.then(group()).then(same), []),
        (a.then(group().then(group(group()))), [[]]),
        (group().then(a), "a"),
        (group().then(group(a, b)), ["a", "b"]),
        (group(a, group().then(group())), ["a", []]),
        (group(a, group().then(group())).then(same), ["a", []]),
    ]
    async with app.worker():
        jobs = [await work.enqueue() for work, _ in shapes]
        assert await results(jobs) == [expected for _, expected in shapes]
    assert steps.alerts == []


@pytest.mark.on("sqlite")
async def test_a_chain_of_empty_groups_has_succeeded_at_once(app):
    job = await asyncio.to_thread(group().then(group()).enqueue_sync)
    await job.revoke()
    assert ((await job.status()).state, await job.result()) == ("SUCCESS", [])


@ANY_BROKER
async def test_a_ready_call_needs_no_store_and_can_be_an_error_task(app, steps):
    same = steps.same
    async with app.worker():
        done = await same.call(1).then(same.call(2)).then(group()).enqueue()
        assert await done.result(20) == []
        await steps.broken.call().on_error(same.call("told")).enqueue()
        await until(lambda: steps.ran == [1, 2, "told"])


async def test_a_chain_that_ends_in_a_group_shows_progress_and_gives_typed_results(app, steps):
    @app.task
    async def box(size: int) -> Box:
        return Box(size)

    @app.task
    async def family() -> tuple[str | None, str]:
        return current_job().parent_id, current_job().root_id

    late = box.options(countdown=0.1).call(1)
    work = steps.same.call(0).then(group(late, family.call(), steps.held.call(2)))
    async with app.worker():
        job = await work.enqueue()
        async for status in job.watch():
            assert status.state == "PENDING"
            if status.progress == Progress(2, 3):
                break
        steps.gate.set()
        boxed, (parent, root), _ = await job.result(20)
    assert (boxed, parent) == (Box(1), root)


async def test_a_large_group_is_stored_once_and_started_once(make_app, make_backend):
    app = make_app(max_message_size=4000)
    steps, broker = Steps(app), make_backend().broker
    members = group(steps.same.call(f"{n:100}") for n in range(50))
    job = await steps.same.call("first").then(members).then(steps.same.call("last")).enqueue()
    first = await steal(broker)
    assert len(first) < 600

    await publish(broker, first, lane=LANE)
    async with app.worker(queues=["default"]):
        assert await job.result(20) == "last"  # although the list would be too large
    await publish(broker, first, lane=LANE)
    async with app.worker():
        await until_stats(app, ready=0, unacked=0)
    assert len(steps.ran) == 52


async def test_a_repeated_step_does_not_double_members_that_are_still_queued(
    app, steps, make_backend
):
    members = group(steps.same.options(queue="later").call(n) for n in range(3))
    job = await steps.same.call("first").then(members).enqueue()
    first = await steal(broker := make_backend().broker)
    for copies in (1, 2):
        await publish(broker, first, lane=LANE)
        async with app.worker(queues=["default"]):
            await until_stats(app, "later", ready=3 * copies)
    async with app.worker(queues=["later"]):
        assert await job.result(20) == [0, 1, 2]
        await until_stats(app, "later", ready=0, unacked=0)
    assert len(steps.ran) == 4


@pytest.mark.parametrize("cause", ["ValueError", "Purged", "Revoked"])
async def test_a_chain_that_ends_in_a_group_ends_with_its_members(app, steps, cause):
    unserved = steps.same.options(queue="unserved").call(1)
    member = steps.broken.call() if cause == "ValueError" else unserved
    work = steps.same.call(0).then(group(member, unserved)).on_error(steps.alert)
    async with app.worker(queues=["default"]):
        job = await work.enqueue()
        await until_stats(app, "unserved", ready=1 if cause == "ValueError" else 2)
        if cause == "Purged":
            await app.queues.purge("unserved")
        elif cause == "Revoked":
            await job.revoke()
    async with app.worker(queues=["default", "unserved"]):
        with pytest.raises(TaskRevoked if cause == "Revoked" else TaskFailed):
            await job.result(20)
        await until(lambda: steps.alerts)
        await until_stats(app, ready=0, unacked=0, delayed=0)
    assert [failure.type for _, failure in steps.alerts] == [cause]


async def test_a_schedule_and_a_deferred_block_send_a_later_group(app, steps):
    work = steps.same.call("a").then(group(map(steps.same.call, "bc")))
    schedule = Schedule("hourly", work, None, None, "1h", 0)
    async with app.worker():
        async with app.deferred():
            job = await work.enqueue()
        assert await job.result(20) == ["b", "c"]
        await work._client.send(schedule.plan(work._client, 3600))
        await until(lambda: sorted(steps.ran) == list("aabbcc"))


@pytest.mark.faults
async def test_twenty_thousand_members_follow_one_step(app, double):
    work = double.call(0).then(group(double.call(n) for n in range(20_000)))
    async with app.worker():
        assert await (await work.enqueue()).result(120) == list(range(0, 40_000, 2))
