import asyncio
from collections import Counter
from datetime import date
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from aqworker import (
    BrokerUnavailable,
    ImproperlyConfigured,
    JobState,
    NotResumable,
    StepFailure,
    TaskFailed,
    TaskRevoked,
    current_job,
    group,
)
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.drivers.store import Space
from aqworker.formats import message
from aqworker.workflows import resuming
from aqworker.workflows.replaying import Replay
from tests.support.marks import ANY_STORE
from tests.support.waiting import results, until, until_letters, until_state, until_stats

pytestmark = [pytest.mark.slow, ANY_STORE]


@pytest.fixture
def shop(app):
    """Tasks that count their runs. They wait while a name is `held`, and fail if it is `broken`."""
    shop = SimpleNamespace(runs=Counter(), broken=set(), held=set(), reports=[])

    async def work(name: str) -> str:
        shop.runs[name] += 1
        await until(lambda: name not in shop.held)
        if name in shop.broken:
            raise ValueError(name)
        return name

    @app.task(name="make")
    async def make(name: str) -> str:
        return await work(name)

    @app.task(name="add")
    async def add(before: str, name: str) -> str:
        return before + await work(name)

    @app.task(name="join")
    async def join(parts: list[str], name: str = "!") -> str:
        return "".join(parts) + await work(name)

    @app.task(name="report")
    async def report(failure: StepFailure) -> None:
        shop.reports.append(failure)

    @app.task(name="order")
    async def order(names: str, signal: bool = False) -> str:
        job = current_job()
        done = [await job.step(name, work, name) for name in names]
        return "".join(done) + (await job.wait_for("go", str) if signal else "")

    @app.task(name="quiet", ignore_result=True)
    async def quiet() -> None:
        for name in "ab":
            await current_job().step(name, work, name)

    @app.task(name="day")
    async def day() -> date:
        await work("a")
        return date(2030, 1, 2)

    @app.task(name="approve")
    async def approve() -> str:
        return await work("a") + await current_job().wait_for("go", str)

    @app.task(name="count")
    async def count(parts: list[object]) -> int:
        await work("!")
        return sum(isinstance(part, TaskFailed) for part in parts)

    @app.task(name="parent")
    async def parent() -> str:
        job = current_job()
        return await job.step("p", work, "p") + "".join(await job.run("all", each("ab")))

    def each(names, **options):
        return group((make.call(name) for name in names), **options)

    vars(shop).update(make=make, add=add, join=join, report=report, order=order, each=each)
    vars(shop).update(day=day, approve=approve, count=count, parent=parent, quiet=quiet)
    return shop


@pytest.fixture
async def worker(app, shop):
    async with app.worker():
        yield


async def failed(work):
    job = await work.enqueue()
    with pytest.raises(TaskFailed):
        await job.result(20)
    return job


async def until_idle(app):
    await until_stats(app, ready=0, unacked=0)


@pytest.mark.usefixtures("worker")
class TestAJob:
    async def test_a_plain_job_runs_again_and_has_its_typed_result(self, app, shop):
        shop.broken = {"a"}
        job = await failed(shop.day.call())
        shop.broken = set()
        again = await job.resume()
        assert await again.result(20) == date(2030, 1, 2)
        assert (again.id, (await job.status()).state) == (f"{job.id}.1", JobState.FAILURE)
        assert (await asyncio.to_thread(job.resume_sync)).id == again.id
        assert (shop.runs["a"], await app.dead_letters.list()) == (2, [])

    async def test_a_durable_job_keeps_its_steps_through_several_failures(self, app, shop):
        shop.broken = {"b", "c"}
        job = await failed(shop.order.call("abc"))
        shop.broken = {"c"}
        with pytest.raises(TaskFailed, match="c"):
            await (await job.resume()).result(20)
        shop.broken = set()
        await until_letters(app)
        assert await results(await app.dead_letters.replay_all()) == ["abc"]
        assert shop.runs == {"a": 1, "b": 2, "c": 2}

    async def test_a_job_that_keeps_no_result_keeps_its_steps(self, app, shop):
        shop.broken = {"b"}
        await shop.quiet.enqueue()
        await until_letters(app)
        shop.broken = set()
        await app.dead_letters.replay_all()
        await until(lambda: shop.runs == Counter("abb"))

    async def test_a_job_that_expired_is_resumed_without_its_deadline(self, app, shop):
        job = await shop.make.options(expires=1e-6).enqueue("a")
        await until_state(job, JobState.REVOKED)
        assert await (await job.resume()).result(20) == "a"

    async def test_a_signal_reaches_the_job_that_continues_a_chosen_id(self, shop):
        shop.broken = {"b"}
        await failed(shop.order.options(id="order 7").call("ab", signal=True))
        shop.broken = set()
        again = await shop.order.job("order 7").resume()
        await shop.order.job("order 7").signal("go", "?")
        assert await again.result(20) == "ab?"

    async def test_a_signal_that_came_before_the_failure_is_kept(self, app, shop):
        shop.broken, shop.held = {"a"}, {"a"}
        job = await shop.approve.options(id="early").enqueue()
        await job.signal("go", "?")
        shop.held = set()
        await until_state(job, JobState.FAILURE)
        shop.broken = set()
        assert await (await job.resume()).result(20) == "a?"

    async def test_a_job_whose_journal_is_gone_repeats_no_step(self, app, shop):
        shop.broken = {"b"}
        job = await failed(shop.order.call("ab"))
        await until_letters(app)
        journals = app._client.session().backend.store.journals
        await until(lambda: journals.hand_over(f":{job.id}", f":{job.id}", "other", 60))
        await journals.end(f":{job.id}", "other", 0.001, keep_entries=False)
        for attempt in (job.resume, lambda: app.dead_letters.replay(job.id)):
            with pytest.raises(NotResumable, match=r"journal .* no longer kept"):
                await attempt()
        assert await app.dead_letters.replay_all() == []
        assert (len(await app.dead_letters.list()), shop.runs["a"]) == (1, 1)

    async def test_a_job_that_cannot_be_resumed_says_why(self, app, shop, monkeypatch):
        monkeypatch.setattr(resuming, "_LETTER_DELAY", 0)
        shop.broken = {"b"}
        waiting = await shop.make.options(countdown=600).enqueue("a")
        with pytest.raises(NotResumable, match="not ended, and is PENDING"):
            await waiting.resume()
        await waiting.revoke()
        with pytest.raises(NotResumable, match="was revoked"):
            await waiting.resume()
        await (done := await shop.make.enqueue("a")).result(20)
        with pytest.raises(NotResumable, match="has succeeded"):
            await done.resume()
        with pytest.raises(NotResumable, match="knows of no dead letter"):
            await shop.make.job("nobody").resume()
        discarded = await failed(shop.make.call("b"))
        await until_letters(app)
        await app.dead_letters.discard(discarded.id)
        with pytest.raises(NotResumable, match="was discarded"):
            await discarded.resume()


@pytest.mark.usefixtures("worker")
class TestAWorkflow:
    @pytest.mark.parametrize("way", ["one by one", "at once", "resume", "concurrently"])
    async def test_the_fan_in_runs_once_after_all_members_have_failed(self, app, shop, way):
        shop.broken = set("abcde")
        job = await failed(shop.each("abcde").then(shop.join))
        letters = await until_letters(app, 5)
        shop.broken = set()
        if way == "one by one":
            for letter in letters:
                await results(await app.dead_letters.replay(letter.id))
        elif way == "at once":
            await app.dead_letters.replay_all()
        elif way == "concurrently":
            *jobs, _ = await asyncio.gather(
                job.resume(), job.resume(), app.dead_letters.replay_all()
            )
            assert jobs[0].id == jobs[1].id
        if way != "resume":
            await until(lambda: shop.runs["!"])
        assert await (await job.resume()).result(20) == "abcde!"
        await until_idle(app)
        assert shop.runs == dict.fromkeys("abcde", 2) | {"!": 1}
        assert await app.dead_letters.list() == []

    async def test_finished_and_running_parts_of_nested_workflows_count(self, shop):
        make, add, join = shop.make, shop.add, shop.join
        inner = shop.each("de").then(join, "f")
        members = make.call("a").then(add, "b").then(add, "c"), inner, make.call("g").then(add, "h")
        shop.broken, shop.held = {"b", "e"}, {"g"}
        job = await failed(group(members).then(join).then(add, "i"))
        await until(lambda: shop.runs["b"] and shop.runs["e"])
        shop.broken = set()
        again = await job.resume()
        await until(lambda: shop.runs["c"] and shop.runs["f"])
        assert (await again.status()).state is JobState.PENDING
        shop.held = set()
        assert await again.result(20) == "abcdefgh!i"
        assert shop.runs == Counter("abcdefgh!i" + "be")

    async def test_each_failure_sends_the_error_task_and_can_be_resumed(self, app, shop):
        shop.broken, shop.held = set("abc!"), {"b"}
        jobs = [
            await failed(shop.each("ab").then(shop.join).then(shop.add, "c").on_error(shop.report))
        ]
        for name in "ab!":  # b is running when the workflow is resumed, and fails the new job
            await until(lambda: len(shop.reports) == len(jobs))
            shop.broken.remove(name)
            jobs.append(await jobs[-1].resume())
            shop.held = set()
            with pytest.raises(TaskFailed):
                await jobs[-1].result(20)
        shop.broken = set()
        assert (await jobs[0].resume()).id == jobs[1].id
        assert await (await jobs[-1].resume()).result(20) == "ab!c"
        await until_idle(app)
        told = [(each.workflow_id, each.message) for each in shop.reports]
        assert told == list(zip([job.id for job in jobs], "ab!c", strict=True))
        assert shop.runs == dict.fromkeys("ab!c", 2)

    @pytest.mark.parametrize("cut_at", ["_renew", "_remove", "page"])
    async def test_a_resumption_that_was_cut_short_is_finished_by_the_next(
        self, app, shop, monkeypatch, cut_at
    ):
        async def lost(*_):
            raise BrokerUnavailable("lost")

        async def renew_and_fail(self, resent):
            await renew(self, resent)
            await lost()

        def remove_and_fail(self, page, sent):
            return remove(self, page._replace(remove=lost), sent)

        renew, remove = Replay._renew, Replay._remove
        cuts = {"_renew": ("_renew", renew_and_fail), "_remove": ("_remove", lost)}
        shop.broken = {"a", "b"}
        job = await failed(shop.each("abc").then(shop.join))
        await until_letters(app, 2)
        shop.broken = set()
        with monkeypatch.context() as patch:
            patch.setattr(Replay, *cuts.get(cut_at, ("_remove", remove_and_fail)))
            with pytest.raises(BrokerUnavailable):
                await job.resume()
        assert await (await job.resume()).result(20) == "abc!"
        await until_idle(app)
        assert (shop.runs, await app.dead_letters.list()) == (Counter("aabbc!"), [])

    @pytest.mark.parametrize("discarded", ["first", "last"])
    async def test_no_new_job_waits_for_a_step_whose_letter_is_discarded(
        self, app, shop, monkeypatch, discarded
    ):
        monkeypatch.setattr(resuming, "_LETTER_DELAY", 0)
        shop.broken = {"a", "b"}
        job = await failed(shop.each("ab").then(shop.join))
        kept, other = await until_letters(app, 2)
        shop.broken = set()
        if discarded == "first":
            await app.dead_letters.discard(other.key)
        await results(await app.dead_letters.replay(kept.key))
        await app.dead_letters.discard_all()
        assert (await shop.join.job(f"{job.id}.1").status()).state is JobState.UNKNOWN
        with pytest.raises(NotResumable, match="discarded"):
            await job.resume()

    async def test_a_step_that_fails_again_before_the_others_are_replayed_is_waited_for(
        self, app, shop
    ):
        shop.broken = {"a", "b"}
        job = await failed(shop.each("ab").then(shop.join))
        first, second = await until_letters(app, 2)
        await app.dead_letters.replay(first.key)
        await until_letters(app, 2)
        shop.broken = set()
        await results(await app.dead_letters.replay(second.key))
        assert await (await job.resume()).result(20) == "ab!"

    async def test_no_later_step_of_a_resumed_workflow_expires(self, shop):
        make, add, join = (task.options(expires=1e-6) for task in (shop.make, shop.add, shop.join))
        shop.broken, shop.held = {"a"}, {"c"}
        members = shop.make.call("a").then(add, "b"), shop.make.call("c").then(add, "d")
        job = await failed(group(members).then(join).then(group(make.call("e"), make.call("f"))))
        shop.broken = set()
        again = await job.resume()
        shop.held = set()
        assert await again.result(20) == ["e", "f"]

    async def test_a_replayed_error_task_does_not_stand_for_the_next_failure(self, app, shop):
        shop.broken = {"a", "?"}
        job = await failed(shop.make.call("a").then(shop.add, "b").on_error(shop.make.call("?")))
        (letter,) = [each for each in await until_letters(app, 2) if each.failure.message == "?"]
        shop.broken = {"a"}
        await results(await app.dead_letters.replay(letter.key))
        await job.resume()
        await until(lambda: shop.runs["?"] == 3)

    async def test_a_durable_step_keeps_its_journal_and_its_workflow(self, shop):
        shop.broken = {"b"}
        job = await failed(shop.order.call("ab", signal=True).then(shop.add, "c"))
        shop.broken = set()
        again = await job.resume()
        await again.signal("go", "?")
        assert await again.result(20) == "ab?c"
        assert shop.runs == Counter("abbc")

    async def test_revoking_the_new_job_reaches_members_from_before(self, app, shop):
        shop.broken, shop.held = {"a"}, {"b"}
        members = shop.make.call("a"), shop.make.call("b").then(shop.add, "c")
        job = await failed(group(members).then(shop.join))
        shop.broken = set()
        await (again := await job.resume()).revoke()
        shop.held = set()
        with pytest.raises(TaskRevoked):
            await again.result(20)
        await until_idle(app)
        assert not shop.runs["c"]

    async def test_a_replay_does_not_revive_a_revoked_workflow(self, app, shop):
        shop.broken, shop.held = {"a"}, {"a"}
        job = await shop.make.call("a").then(shop.add, "b").enqueue()
        await until(lambda: shop.runs["a"])
        await job.revoke()
        shop.held = set()
        await until_letters(app)
        shop.broken = set()
        with pytest.raises(NotResumable, match="revoked"):
            await job.resume()
        assert await results(await app.dead_letters.replay_all()) == ["a"]
        await until_idle(app)
        assert not shop.runs["b"]

    async def test_a_workflow_with_a_purged_member_cannot_be_resumed(self, app, shop):
        shop.broken = {"a"}
        members = shop.make.call("a"), shop.make.options(queue="unserved").call("b")
        job = await failed(group(members).then(shop.join))
        await app.queues.purge("unserved")
        with pytest.raises(NotResumable, match=r"no dead letter.*purged"):
            await job.resume()

    async def test_a_result_that_could_not_be_passed_on_cannot_be_resumed(self, app, shop):
        names = [name * (app.conf.max_message_size * 2 // 3) for name in "ab"]
        job = await failed(shop.each(names).then(shop.join))
        with pytest.raises(NotResumable, match=r"no dead letter.*WorkflowError"):
            await job.resume()

    async def test_a_member_whose_failure_was_taken_as_a_result_runs_alone(self, app, shop):
        shop.broken = {"a", "b"}
        members = shop.make.call("a"), shop.make.call("b").then(shop.add, "c")
        job = await group(members, return_exceptions=True).then(shop.count).enqueue()
        assert await job.result(20) == 2
        await until_letters(app, 2)
        shop.broken = set()
        assert sorted(await results(await app.dead_letters.replay_all())) == ["a", "b"]
        await until_idle(app)
        assert shop.runs == Counter("aabb!")

    async def test_a_chain_that_ends_in_a_group_is_resumed(self, shop):
        shop.broken = {"a", "c"}
        job = await failed(shop.make.call("a").then(shop.each("bc")))
        shop.broken = {"c"}
        with pytest.raises(TaskFailed, match="c"):
            await (again := await job.resume()).result(20)
        shop.broken = set()
        assert await (await again.resume()).result(20) == ["b", "c"]
        assert shop.runs == Counter("aabcc")

    @pytest.mark.parametrize("tolerant", [False, True])
    async def test_a_group_resumes_the_members_that_failed(self, app, shop, tolerant):
        shop.broken = {"a", "d"}
        members = shop.each("ab"), shop.make.call("c").then(shop.add, "d")
        job = await group(members, return_exceptions=tolerant).enqueue()
        await until_letters(app, 2)
        shop.broken = set()
        again = await job.resume()
        assert await again.result(20) == [["a", "b"], "cd"]
        assert shop.runs == Counter("aabcdd")
        with pytest.raises(NotResumable, match="no member"):
            await again.resume()

    @pytest.mark.parametrize("replayed", [False, True])
    async def test_a_parent_resumes_the_work_whose_failure_ended_it(self, app, shop, replayed):
        shop.broken = {"b"}
        job = await failed(shop.parent.call())
        with pytest.raises(TaskFailed):
            await (job := await job.resume()).result(20)
        letters = await until_letters(app, 2)
        shop.broken = set()
        if replayed:
            await results(
                await app.dead_letters.replay(*(e.id for e in letters if e.task == "make"))
            )
        assert await (await job.resume()).result(20) == "pab"
        assert shop.runs == Counter("pabbb")


class TestRevokingAFailedJob:
    @pytest.fixture
    async def parent(self, app, shop):
        """It fails while its child waits in a queue that has no worker."""

        @app.task
        async def parent() -> str:
            job, child = current_job(), shop.make.options(queue="later").call("b")
            waiting = asyncio.ensure_future(job.run("child", child))
            await until_stats(app, "later", ready=1)
            await job.step("a", shop.make, "a")
            return await waiting

        shop.broken = {"a"}
        async with app.worker(queues=["default"]):
            yield parent

    @pytest.mark.parametrize("id", [None, "chosen"])
    async def test_before_it_is_resumed_rules_that_out(self, app, shop, parent, id):
        job = await failed(parent.options(id=id).call())
        await until_letters(app)
        await app.control.revoke(job.id)
        for attempt in (job.resume, lambda: app.dead_letters.replay(job.id)):
            with pytest.raises(NotResumable, match="revoked"):
                await attempt()
        async with app.worker(queues=["later"]):
            await until_stats(app, "later", ready=0, unacked=0)
        assert not shop.runs["b"]

    @pytest.mark.parametrize("id", [None, "chosen"])
    async def test_after_it_is_resumed_revokes_the_new_job(self, app, shop, parent, id):
        job = await failed(parent.options(id=id).call())
        shop.broken = set()
        await until_state(again := await job.resume(), JobState.WAITING)
        await job.revoke()
        assert (await again.status()).state is JobState.REVOKED
        async with app.worker(queues=["later"]):
            await until_stats(app, "later", ready=0, unacked=0)
        assert not shop.runs["b"]

    @pytest.mark.usefixtures("worker")
    async def test_leaves_the_letter_of_a_plain_job_to_be_replayed(self, shop):
        shop.broken = {"a"}
        await (job := await failed(shop.make.call("a"))).revoke()
        shop.broken = set()
        assert await (await job.resume()).result(20) == "a"


@pytest.mark.on("redis", also=["sqlite", "postgres", "amqp+store"])
@pytest.mark.parametrize("at_once", [False, True])
async def test_resuming_many_jobs_reads_each_letter_only_a_few_times(
    app, shop, monkeypatch, at_once
):
    decoded, decode = [], message.decode
    shop.broken = {"a"}
    async with app.worker():
        jobs = await app.enqueue_many([shop.make.call("a")] * 40)
        await until_letters(app, 40)
    monkeypatch.setattr(message, "decode", lambda body: decoded.append(1) or decode(body))
    if at_once:
        await asyncio.gather(*(job.resume() for job in jobs))
    else:
        for job in reversed(jobs):
            await job.resume()
    assert len(decoded) <= 4 * 40
    await until_stats(app, ready=40, dead=0)


@pytest.mark.on("redis", also=["sqlite", "postgres", "amqp+store"])
async def test_an_id_is_enough_after_the_records_have_expired(app, shop):
    shop.broken = {"a", "c"}
    app.conf.result_expires = 0.2
    aside = shop.make.options(queue="undeclared")
    async with app.worker(queues=["default", "undeclared"]):
        plain = await aside.enqueue("a")
        chain = await group(aside.call("b"), aside.call("c")).then(shop.join).enqueue()
        for job in (plain, chain):
            await until_state(job, JobState.UNKNOWN)
        shop.broken = set()
        await shop.make.job(plain.id).resume()
        await shop.join.job(chain.id).resume()
        await until(lambda: shop.runs == Counter("aabcc!"))


@pytest.mark.usefixtures("worker")
async def test_letters_of_which_the_store_knows_nothing_are_replayed(app, shop, monkeypatch):
    """The first release kept no notes and no generations."""
    shop.broken = {"a", "b"}
    store = type(app._client.session().backend.store)
    write, new = store._write, (Space.LETTER, Space.GENERATION)

    def write_as_before(self, rows):
        return write(self, [replace(r, id=f"lost {r.id}") if r.space in new else r for r in rows])

    with monkeypatch.context() as patch:
        patch.setattr(store, "_write", write_as_before)
        job = await failed(shop.each("ab").then(shop.join))
        letters = await until_letters(app, 2)
    shop.broken = set()
    for letter in letters:
        await app.dead_letters.replay(letter.key)
    assert await shop.join.job(f"{job.id}.1").result(20) == "ab!"


@pytest.mark.on("amqp")
@pytest.mark.usefixtures("worker")
async def test_with_no_store_a_chain_goes_on_only_by_replay(app, shop):
    shop.broken = {"b", "c"}
    job = await failed(
        shop.make.call("a").then(shop.add, "b").then(shop.add, "c").on_error(shop.report)
    )
    with pytest.raises(ImproperlyConfigured, match=r"resume\(\) needs a store.*AQWORKER_STORE_URL"):
        await job.resume()
    for failures, name in enumerate("bc", 1):
        await until(lambda: len(shop.reports) == failures)  # noqa: B023
        await until_letters(app)
        shop.broken.remove(name)
        jobs = await app.dead_letters.replay_all()
    assert await results(jobs) == ["abc"]
    assert shop.runs == Counter("abbcc")


async def test_a_replay_keeps_the_time_limit_that_the_sender_gave(app, broker):
    @app.task(name="endless")
    async def endless():
        await asyncio.Event().wait()

    sent = message.Message(message.VERSION, id="limited", task="endless", time_limit=0.01)
    await broker.publish_all([Outgoing(Lane("default", "inline"), message.encode(sent))])
    async with app.worker():
        await until_letters(app, 1)
        with pytest.raises(TaskFailed, match="time limit"):
            await (await app.job(sent.id).resume()).result(20)
