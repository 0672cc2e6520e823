"""The work of a durable job's `run`."""

import time

import pytest
import time_machine

from aqworker import (
    BrokerUnavailable,
    EnqueueFailed,
    Retry,
    TaskFailed,
    TaskRevoked,
    current_job,
    group,
)
from aqworker.config.units import DAY
from aqworker.drivers.broker import Lane
from aqworker.formats.message import Caller
from aqworker.workflows import callers
from tests.support.drivers import consuming, take
from tests.support.marks import ANY_STORE
from tests.support.waiting import until, until_letters, until_state, until_stats
from tests.support.workflow_steps import Steps

pytestmark = [pytest.mark.slow, ANY_STORE]

ID = "0" * 32


@pytest.fixture
def steps(app):
    return Steps(app)


def runner(app, *works):
    @app.task
    async def parent() -> list:
        return [await current_job().run(str(at), work) for at, work in enumerate(works)]

    return parent


async def test_every_shape_of_work_reports_its_result(app, steps):
    a, b = map(steps.same.call, "ab")
    caught = group(a, steps.broken.call(), return_exceptions=True)
    parent = runner(app, a, a.then(b), group(a, group(b)), a.then(group(a, b)), group(), caught)
    async with app.worker():
        *plain, (_, error) = await (await parent.enqueue()).result(20)
    assert (plain, error.type) == (["a", "b", ["a", ["b"]], ["a", "b"], []], "ValueError")


async def note_nothing():
    """There is no journal to note that the work was sent."""


async def test_work_that_is_sent_twice_runs_once(app, steps):
    work = group(map(steps.same.call, "ab")).then(steps.same)
    for _ in range(2):
        await work._send_for(Caller(":gone", "step", []), ID, note_nothing)
    async with app.worker():
        await until_stats(app, ready=0, unacked=0)
    assert sorted(map(str, steps.ran)) == ["['a', 'b']", "a", "b"]


async def test_a_message_names_the_caller_once(app, steps, make_backend):
    work = steps.same.call(1).then(steps.same).then(steps.same).on_error(steps.alert)
    await work._send_for(Caller(":gone", "step", ["ancestor"]), ID, note_nothing)
    async with consuming(make_backend().broker, [Lane("default", "inline")]) as thief:
        (delivery,) = await take(thief, 1)
    assert delivery.body.count(b"ancestor") == 1


async def test_a_failing_group_posts_one_failure(app, steps, make_backend):
    parent = runner(app, group([steps.broken.call()] * 5))
    async with app.worker():
        job = await parent.enqueue()
        with pytest.raises(TaskFailed, match="attempt 2"):
            await job.result(20)
        await until_stats(app, ready=0, unacked=0, delayed=0)
    entries = await make_backend().store.journals.entries(f":{job.id}", 0)
    assert sum(b'"failed"' in entry for entry in entries) == 1


async def test_purged_work_raises_in_its_caller(app, steps):
    parent = runner(app, steps.same.options(queue="unserved").call(1))
    async with app.worker(queues=["default"]):
        await until_state(job := await parent.enqueue(), "WAITING")
        await app.queues.purge("unserved")
        with pytest.raises(TaskFailed, match=r"TaskRevoked.*purged"):
            await job.result(20)


async def test_revoking_the_caller_reaches_later_steps_whatever_catches(app, steps):
    members = group([steps.same.options(queue="later").call(1)] * 2, return_exceptions=True)
    parent = runner(app, steps.same.call(0).then(members).on_error(steps.alert))
    async with app.worker(queues=["default"]):
        job = await parent.enqueue()
        await until_stats(app, "later", ready=2)
        await job.revoke()
    async with app.worker(queues=["default", "later"]):
        await until_stats(app, "later", ready=0, unacked=0)
        await until_stats(app, ready=0, unacked=0)
    with pytest.raises(TaskRevoked):
        await job.result(20)
    assert (steps.ran, [failure.type for _, failure in steps.alerts]) == ([0], ["Revoked"])


async def test_a_result_that_overfills_the_journal_names_the_step(make_app):
    app = make_app(journal_max_bytes=5000)
    parent = runner(app, Steps(app).same.call("x" * 6000))
    async with app.worker():
        with pytest.raises(TaskFailed, match=r"step '0' takes 6,002 bytes.*journal_max_bytes"):
            await (await parent.enqueue()).result(20)


async def test_runs_cannot_be_nested_without_end(app, monkeypatch):
    monkeypatch.setattr(callers, "MAX_DEPTH", 3)
    depths = set()

    @app.task
    async def descend(depth: int) -> None:
        depths.add(depth)
        await current_job().run("deeper", descend.call(depth + 1))

    async with app.worker():
        with pytest.raises(TaskFailed, match=r"'deeper' cannot be sent.*at most 3 deep"):
            await (await descend.enqueue(0)).result(20)
    assert depths == {0, 1, 2, 3}


async def test_the_work_of_a_job_that_hides_its_arguments_hides_them_too(app, steps):
    @app.task
    async def refuse(card: str) -> None:
        raise ValueError(f"{card} was declined")

    @app.task(hide_arguments=True)
    async def pay(card: str) -> None:
        work = steps.same.call(1).then(group(refuse.call(card))).on_error(refuse.call(card))
        await current_job().run("charge", work)

    async with app.worker():
        await pay.enqueue("4111-1111")
        letters = await until_letters(app, 3)
    for shown in (letter.redacted() for letter in letters):
        assert "4111" not in f"{shown.body} {shown.failure.message} {shown.failure.traceback}"


class TestWorkThatWasPartlySent:
    CALLER = Caller(":gone", "step", [])

    @pytest.fixture
    async def cut_short(self, app, monkeypatch):
        """Let the next batch of members end after its first, as if their sender had died."""
        broker, cuts = app.backend().broker, [BrokerUnavailable("lost", outcome_unknown=True)]
        publish = type(broker).publish

        async def cut(self, batch):
            if len(batch) == 1 or not cuts:
                return await publish(self, batch)
            await publish(self, batch[:1])
            raise cuts.pop()

        monkeypatch.setattr(type(broker), "publish", cut)

    @pytest.fixture
    def send_first(self, cut_short):
        async def send_first(work):
            with pytest.raises(EnqueueFailed):
                await work._send_for(self.CALLER, ID, note_nothing)

        return send_first

    @pytest.fixture
    def flaky(self, app, steps):
        @app.task
        async def flaky() -> str:
            steps.ran.append("a")
            if steps.ran.count("a") == 1:
                raise OSError("not yet")
            return "a"

        return flaky

    @pytest.mark.usefixtures("cut_short")
    async def test_a_parent_that_finds_a_failure_sends_the_rest(self, app, steps, flaky):
        @app.task(retry=Retry(2, backoff=0))
        async def parent() -> list[str]:
            if current_job().attempt == 2:
                await until_letters(app)
            return await current_job().run("both", group(flaky.call(), steps.same.call("b")))

        async with app.worker():
            job = await parent.enqueue()
            with pytest.raises(TaskFailed, match="not yet"):
                await job.result(20)
            assert await (await job.resume()).result(20) == ["a", "b"]
        assert sorted(steps.ran) == ["a", "a", "b"]

    @pytest.mark.parametrize("resumed", ["before", "after"])
    async def test_the_rest_is_sent_once(self, app, steps, flaky, send_first, resumed):
        work = group(flaky.call(), steps.same.call("b")).then(steps.same)
        await send_first(work)
        async with app.worker():
            await until_letters(app)
            if resumed == "before":
                await work._resume(ID)
            for _ in range(2):
                await work._send_for(self.CALLER, ID, note_nothing)
            await work._resume(ID)
            await until(lambda: ["a", "b"] in steps.ran)
            await until_stats(app, ready=0, unacked=0, dead=0)
        assert sorted(map(str, steps.ran)) == ["['a', 'b']", "a", "a", "b"]

    async def test_the_rest_is_not_sent_after_a_purge(self, app, steps, send_first):
        await send_first(work := group(map(steps.same.call, "ab")))
        await app.queues.purge("default")
        await work._send_for(self.CALLER, ID, note_nothing)
        await until_stats(app, ready=0)

    @pytest.mark.on("sqlite")
    async def test_a_member_is_not_repeated_weeks_later(self, app, steps, send_first):
        await send_first(work := group(map(steps.same.call, "ab")).then(steps.same))
        async with app.worker():
            await until(lambda: steps.ran)
        with time_machine.travel(time.time() + 20 * DAY):
            await work._send_for(self.CALLER, ID, note_nothing)
            async with app.worker():
                await until_stats(app, ready=0, unacked=0)
        assert steps.ran == ["a", "b", ["a", "b"]]


@pytest.mark.on("redis")
async def test_work_that_was_wholly_sent_leaves_no_lasting_marks(app, steps, raw_redis):
    parent = runner(app, group(map(steps.same.call, "ab")))
    async with app.worker():
        await (await parent.enqueue()).result(20)
    days = [raw_redis.ttl(key) / DAY for key in raw_redis.scan_iter("*copy:*")]
    assert days == pytest.approx([1] * 3, abs=0.01)
