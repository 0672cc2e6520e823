"""Steps, replays and resumed members that have keys go straight to the store, in their order."""

import asyncio

import pytest

from aqworker import TaskFailed, group
from aqworker.drivers.broker import ACK, Lane
from aqworker.errors import TooLargeForServer
from tests.support.drivers import consuming, publish, take
from tests.support.marks import ANY_STORE
from tests.support.waiting import results, until_letters, until_stats
from tests.support.workflow_steps import Steps

pytestmark = [ANY_STORE, pytest.mark.slow]

LANE = Lane("default", "inline")


@pytest.fixture
def steps(app):
    return Steps(app)


@pytest.fixture
async def backend(make_backend):
    return make_backend()


async def steal(broker):
    async with consuming(broker, [LANE]) as thief:
        (delivery,) = await take(thief, 1)
        await thief.settle([(delivery, ACK)])
    return delivery.body


async def waiting_in_store(backend, queue="later"):
    counts = await backend.store.waitlists.count(queue)
    return counts.ready + counts.delayed


@pytest.mark.parametrize("after", ["a plain step", "a keyed step", "a caught failure"])
async def test_the_members_of_a_later_group_keep_their_order(
    app, steps, backend, after, monkeypatch
):
    monkeypatch.setattr("aqworker.client.dispatch.MAX_ITEMS", 7)
    monkeypatch.setattr("aqworker.workflows.planner._PAGE_BYTES", 2000)
    first = {
        "a plain step": steps.same.call("first"),
        "a keyed step": steps.same.options(fair_by="ada").call("first"),
        "a caught failure": group(steps.broken.call(), return_exceptions=True),
    }[after]
    ordered = steps.same.options(ordered_by="ada", queue="later")
    members = group(steps.same.call("plain"), *map(ordered.call, range(20)))
    job = await first.then(members).enqueue()
    async with app.worker(queues=["default"]):
        await until_stats(app, "later", ready=1, delayed=19)
    assert await waiting_in_store(backend) == 20

    async with app.worker(queues=["default", "later"]), app.worker(queues=["later"], hostname="b"):
        assert await job.result(20) == ["plain", *range(20)]
    assert [each for each in steps.ran if isinstance(each, int)] == list(range(20))


async def test_another_tenant_overtakes_a_later_group(app, steps):
    fair = steps.same.options(queue="later")
    members = group(fair.options(fair_by="big").call(n) for n in range(20))
    job = await steps.same.call("first").then(members).enqueue()
    async with app.worker(queues=["default"]):
        await until_stats(app, "later", ready=20)
    await fair.options(fair_by="small").enqueue("small")
    async with app.worker(queues=["later"], worker_coroutines=1):
        await job.result(20)
    assert steps.ran[:5] == ["first", 0, 1, "small", 2]


@pytest.mark.parametrize("size", [1, 3])
async def test_a_repeated_step_runs_its_keyed_successors_once(app, steps, backend, size):
    ordered = steps.same.options(ordered_by="ada", queue="later")
    following = group(map(ordered.call, range(size))) if size > 1 else ordered.call(0)
    job = await steps.same.call("first").then(following).then(steps.same.call("last")).enqueue()
    first = await steal(backend.broker)

    async def deliver_first():
        await publish(backend.broker, first, lane=LANE)
        async with app.worker(queues=["default"]):
            await until_stats(app, ready=0, unacked=0)
        assert await waiting_in_store(backend) == size

    async def run_successors():
        async with app.worker(queues=["later"]):
            await until_stats(app, "later", ready=0, unacked=0, delayed=0)

    await deliver_first()
    await deliver_first()  # while they wait
    await run_successors()
    await deliver_first()  # after they have left the store
    await run_successors()
    assert await job.result(20) == "last"
    assert steps.ran == ["first", *range(size), "last"]


async def test_a_step_that_the_store_refuses_fails_its_workflow(app, steps, backend, monkeypatch):
    async def refuse(self, waiters):
        raise TooLargeForServer("too large for this store")

    monkeypatch.setattr(type(backend.store.waitlists), "put", refuse)
    job = await steps.same.call(1).then(steps.same.options(ordered_by="ada")).enqueue()
    async with app.worker():
        with pytest.raises(TaskFailed, match=r"WorkflowError: .*too large for this store"):
            await job.result(20)


class TestAfterFailures:
    SIZE = 8

    @pytest.fixture
    async def failed(self, app):
        """The handle of a group whose ordered members have all failed, and would now succeed."""
        self.ran, is_broken = [], True

        @app.task
        async def deliver(n: int) -> int:
            if is_broken:
                raise ConnectionError
            await asyncio.sleep(0.001 * (self.SIZE - n))  # side by side, the last would be first
            self.ran.append(n)
            return n

        job = await group(map(deliver.options(ordered_by="ada").call, range(self.SIZE))).enqueue()
        async with app.worker():
            await until_letters(app, self.SIZE)
            await until_stats(app, ready=0, unacked=0, delayed=0)
        is_broken = False
        return job

    @pytest.mark.parametrize("way", ["replay_all", "replay", "resume"])
    async def test_jobs_run_again_in_their_order(self, app, backend, failed, way):
        if way == "resume":
            jobs = [await failed.resume()]
        elif way == "replay":
            ids = [letter.id for letter in await app.dead_letters.list()]
            jobs = await app.dead_letters.replay(*reversed(ids))
        else:
            jobs = await app.dead_letters.replay_all()
        assert await waiting_in_store(backend, "default") == self.SIZE
        async with app.worker(), app.worker(hostname="b"):
            await results(jobs)
        assert self.ran == list(range(self.SIZE))

    async def test_a_replay_that_is_cut_short_and_repeated_runs_each_once(
        self, app, backend, failed, monkeypatch
    ):
        async def die(*_):
            raise KeyError("before the letters are noted or removed")

        with monkeypatch.context() as patch:
            patch.setattr("aqworker.workflows.replaying.Replay._remove", die)
            for _ in range(2):
                with pytest.raises(KeyError):
                    await app.dead_letters.replay_all()
        assert await waiting_in_store(backend, "default") == self.SIZE
        async with app.worker():
            await until_stats(app, ready=0, unacked=0, delayed=0)
        assert len(await app.dead_letters.replay_all()) == self.SIZE
        assert await waiting_in_store(backend, "default") == 0
        assert self.ran == list(range(self.SIZE))
