from types import SimpleNamespace

import msgspec
import pytest
from pydantic import SecretStr

from aqworker import StepFailure, TaskFailed, current_job, group
from aqworker.client import outlines
from aqworker.client.entries import UNFINISHED_TTL
from aqworker.config import names
from aqworker.drivers.store import Entry, Space
from aqworker.formats.outline import numbered_id, seed_of
from aqworker.monitor.actions import workflows as actions
from aqworker.monitor.actions.refusals import NotObeyed
from aqworker.monitor.workflows.pictures import Pictures
from tests.support.marks import ANY_STORE
from tests.support.waiting import until, until_letters, until_state, until_stats


@pytest.fixture
def t(app):
    """`work` fails for the numbers in `broken`."""
    broken = set()

    @app.task(name="work")
    async def work(n: int) -> int:
        if n in broken:
            raise ValueError(f"bad {n}")
        return n

    @app.task(name="total")
    async def total(numbers: list[int | TaskFailed]) -> int:
        return len(numbers)

    @app.task(name="alert")
    async def alert(failure: StepFailure) -> None:
        pass

    return SimpleNamespace(work=work, total=total, alert=alert, broken=broken)


@pytest.fixture
def pictures(app):
    return Pictures(app.jobs)


@pytest.fixture
def store(app):
    return lambda: app._client.session().backend.store


def sketch(box):
    inside = (" > " if box.kind == "chain" else ", ").join(map(sketch, box.parts))
    text = {"chain": f"({inside})", "group": f"[{inside}]"}.get(box.kind, box.state.value)
    return f"{text}!{box.on_error.state}" if box.on_error else text


@pytest.fixture
def shows(pictures):
    async def shows(id, expected):
        async def look():
            picture = await pictures.draw(id)
            seen[:] = [picture and sketch(picture.workflow)]
            return seen == [expected] and picture

        seen = []
        try:
            return await until(look)
        except AssertionError as error:
            error.add_note(f"expected {expected}, and last saw {seen}")
            raise

    return shows


def test_numbered_ids_are_the_digests_that_every_scheduler_makes():
    assert numbered_id(seed_of("né", 60.0), 7) == names.digest("né", 60.0, 7)


@ANY_STORE
async def test_a_failed_workflow_is_drawn_from_any_id_and_outlasts_its_records(
    app, t, pictures, shows, store
):
    t.broken.add(3)
    members = group(t.work.call(2).then(t.work), t.work.call(3).then(t.work), group())
    job = await t.work.call(1).then(members).then(t.work.call(4)).on_error(t.alert).enqueue()
    ahead = "[(not reached > not reached), (not reached > not reached), []]"
    await shows(job.id, f"(queued > {ahead} > not reached)!not needed")

    failed = "(succeeded > [(succeeded > succeeded), (failed > never ran), []] > never ran)"
    async with app.worker():
        await shows(job.id, f"{failed}!succeeded")
        await until_letters(app)
    picture = await pictures.draw(job.id)
    first, (good, bad, _) = picture.workflow.parts[0], picture.workflow.parts[1].parts
    assert (bad.parts[0].error, picture.actions) == ("ValueError: bad 3", ["resume", "revoke"])
    status = await app.jobs.get(job.id)
    assert (status.never_ran, status.stopped_by.id) == (True, bad.parts[0].id)
    ids = [first.id, good.id, good.parts[0].id, bad.id, picture.workflow.on_error.id, job.id]
    for id in [*ids, bad.parts[0].id]:
        assert (await pictures.draw(id)).workflow == picture.workflow
    assert await store().time_left(Space.OUTLINE + job.id) > app.conf.dead_letter_expires

    await store().expire([("", id) for id in [*ids, bad.parts[0].id]], 0.001)
    app.conf.result_expires = 0.001
    await shows(bad.parts[0].id, f"{failed}!unknown")

    assert await actions.resume(app, pictures, bad.parts[0].id) == f"Resumed as {job.id}.1"
    t.broken.clear()
    app.conf.result_expires = 600
    async with app.worker():
        assert await app.job(f"{job.id}.1").result(20) == 4
    done = "(succeeded > [(succeeded > succeeded), (succeeded > succeeded), []] > succeeded)"
    picture = await shows(f"{job.id}.1", f"{done}!not needed")
    assert (picture.workflow.earlier, picture.actions) == ([job.id], [])


@ANY_STORE
async def test_an_outline_expires_with_the_results_however_its_workflow_ends(app, t, store):
    @app.task
    async def parent() -> list[int]:
        return await current_job().run("both", group(t.work.call(1), t.work.call(2)))

    async def is_short(id):
        return 0 < await store().time_left(Space.OUTLINE + id) <= app.conf.result_expires

    chain = await t.work.call(1).then(t.work).enqueue()
    revoked = await t.work.call(1).then(t.work).enqueue()
    ends_in_group = await t.work.call(1).then(group(t.work.call(2), t.work.call(3))).enqueue()
    members = (await group(t.work.call(1), t.work.call(2)).enqueue()).members
    run = names.digest(f":{(await parent.enqueue()).id}", "run", "both")
    ids = [chain.id, revoked.id, ends_in_group.id, (await members[0].status()).workflow_id]
    assert await store().time_left(Space.OUTLINE + ids[-1]) > UNFINISHED_TTL - 600
    await revoked.revoke()
    async with app.worker():
        for id in [*ids, run]:
            await until(lambda id=id: is_short(id))


@ANY_STORE
async def test_delays_purges_caught_failures_and_forgotten_jobs(app, t, shows):
    t.broken.add(2)
    catching = group(t.work.call(1), t.work.call(2), return_exceptions=True)
    async with app.worker(queues=["default"]):
        caught = await catching.then(t.total).enqueue()
        await caught.result(20)
        await caught.forget()
        assert not (await shows(caught.id, "([succeeded, failed] > succeeded)")).actions

        late = await t.work.call(1).then(t.work.options(countdown="1h")).then(t.work).enqueue()
        picture = await shows(late.id, "(succeeded > delayed > not reached)")
        await until_stats(app, delayed=1)
        await shows(picture.workflow.parts[1].id, "(succeeded > delayed > not reached)")
        await late.revoke()
        await shows(late.id, "(succeeded > never ran > never ran)")

        away = t.work.options(queue="away")
        purged = await t.work.call(1).then(group(away.call(1), away.call(1))).enqueue()
        await shows(purged.id, "(succeeded > [queued, queued])")
        await until_stats(app, "away", ready=2)
        await app.queues.purge("away")
        picture = await shows(purged.id, "(succeeded > [revoked, revoked])")
    assert (picture.workflow.error, picture.actions) == ("Purged: its queue was purged", [])


@pytest.mark.on("redis", also=["postgres"])
async def test_a_large_group_has_a_small_outline_and_is_counted_in_passes(app, t, pictures, store):
    t.broken.update((250, 590))
    calls = [t.work.options(countdown=3600 + n if n < 9 else None).call(n) for n in range(600)]
    members = (await group(calls).enqueue()).members
    id = (await members[0].status()).workflow_id
    assert len(await store().read(id, Space.OUTLINE)) < 500

    async def counts(expected):
        return (await pictures.draw(id)).workflow.counts == expected

    assert (await pictures.draw(id, patience=0)).is_partial
    async with app.worker():
        await until(lambda: counts({"failed": 2, "delayed": 9, "succeeded": 589}))
        box = (await pictures.draw(members[7].id)).workflow
        assert [each.id for each in box.parts[:3]] == [members[at].id for at in (250, 590, 0)]
        last = (await pictures.draw(id, {box.window.key: 99})).workflow
        assert last.parts[-1].id == members[-1].id

        await until_letters(app, 2)
        t.broken.clear()
        assert await actions.resume(app, pictures, id) == "Resumed 2 members"
        await until(lambda: counts({"delayed": 9, "succeeded": 591}))
    await actions.revoke(app, pictures, id, terminate=False)
    await until(lambda: counts({"revoked": 9, "succeeded": 591}))
    with pytest.raises(NotObeyed, match="it has ended"):
        await actions.revoke(app, pictures, id, terminate=False)


@pytest.mark.on("redis")
async def test_the_deepest_nesting_is_read_in_one_look(t, pictures):
    work = t.work.call(0)
    for n in range(49):
        work = t.work.call(n).then(work)
    picture = await pictures.draw((await work.enqueue()).id)
    states = [box.state for box in picture.workflow.walk() if box.kind == "call"]
    assert states == ["queued"] + 49 * ["not reached"]


@pytest.mark.on("postgres")
async def test_workflows_from_a_transaction_and_from_a_schedule_have_outlines(db, app, t, shows):
    work = t.work.call(1).then(t.work)
    async with db.transaction():
        job = await work.options(transaction=db).enqueue()
    await shows(job.id, "(queued > not reached)")

    app.schedule("both", group(work, t.work.call(2)), every=60)
    plan = app.schedules["both"].plan(app._client, 60.0)
    await app._client.send(plan)
    await shows(plan.starts[1].message.id, "[(queued > not reached), queued]")


@ANY_STORE
async def test_a_journal_shows_each_kind_of_call_and_the_step_that_failed(app, t, pictures):
    def explode():
        raise OSError("disk full")

    @app.task(name="order")
    async def order() -> None:
        job = current_job()
        await job.step("charge", lambda: "receipt")
        await job.step("notify", notify)
        with pytest.raises(OSError, match="disk"):
            await job.step("caught", explode)
        await job.run("one", t.work.call(1))
        await job.run("two", group(t.work.call(1), t.work.call(2)))
        await job.sleep("nap", 0)
        await job.wait_for("first", signal="go")
        await job.step("print", explode)

    async def notify() -> None:
        await t.work.enqueue(9)

    async with app.worker():
        job = await order.enqueue()
        await job.signal("spare", 1)
        await actions.signal(app, job.id, " go ", '{"ok": true}')
        await until_state(job, "FAILURE")
    picture = await pictures.draw(job.id)
    steps = picture.journal.steps
    assert [(s.kind, s.name, s.state, s.value or s.error) for s in steps] == [
        ("step", "charge", "succeeded", "receipt"),
        ("step", "notify", "succeeded", None),
        ("step", "caught", "failed", "OSError: disk full"),
        ("run", "one", "succeeded", None),
        ("run", "two", "succeeded", None),
        ("sleep", "nap", "succeeded", None),
        ("signal", "first", "succeeded", "{'ok': True}"),
        ("step", "print", "failed", "OSError: disk full"),
    ]
    assert [sketch(run.parts[0]) for run in steps[3:5]] == ["succeeded", "[succeeded, succeeded]"]
    assert [signal.name for signal in picture.journal.signals] == ["spare"]
    assert [box.name for box in picture.enqueued] == ["work"]
    for child in steps[3].parts[0], steps[4].parts[0].parts[1]:
        work = await pictures.draw(child.id)
        assert (work.sent_by, work.is_run, work.notes) == (job.id, True, [])


@pytest.mark.on("redis")
@pytest.mark.parametrize("hint", [str, SecretStr])
async def test_nothing_that_may_quote_a_hidden_argument_is_in_a_picture(app, t, pictures, hint):
    @app.task(hide_arguments=hint is str)
    async def refuse(word: hint) -> None:
        raise PermissionError(word if hint is str else word.get_secret_value())

    @app.task(hide_arguments=hint is str)
    async def login(secret: hint) -> None:
        job, word = current_job(), secret if hint is str else secret.get_secret_value()
        await job.step(f"echo-{word}", lambda: word)
        with pytest.raises(ValueError, match="literal"):
            await job.step("parse", int, word)
        with pytest.raises(TaskFailed):
            await job.run(word, refuse.call(secret).then(t.work.call(1)))
        await job.wait_for("code", signal=f"code-{word}")

    async def is_at_last_wait():
        return [each.kind for each in (await job.status()).waiting_for] == ["signal"]

    async with app.worker():
        job = await login.call(hint("hunter2")).then(t.work.call(1)).enqueue()
        job = app.job((await pictures.draw(job.id)).workflow.parts[0].id)
        await job.signal("hunter2", "hunter2")
        await until(is_at_last_wait)
    picture = await pictures.draw(job.id)
    work = await pictures.draw(picture.journal.steps[2].parts[0].id)
    assert (len(picture.journal.steps), sketch(work.workflow)) == (4, "(failed > never ran)")
    assert b"hunter2" not in msgspec.json.encode([picture, work])


@pytest.mark.on("redis")
async def test_without_an_outline_the_picture_has_what_the_records_say(app, t, pictures, store):
    t.broken.add(1)
    async with app.worker():
        await until_state(job := await t.work.call(1).then(t.work).enqueue(), "FAILURE")
    await store().expire([("", Space.OUTLINE + job.id)], 0.001)

    async def is_gone():
        return not await outlines.read(store(), job.id)

    await until(is_gone)
    picture = await pictures.draw(job.id)
    assert sketch(picture.workflow) == "(failed > never ran)"
    assert "no outline" in picture.notes[0]
    assert "resume" in picture.actions

    first_release = b'{"v":1,"id":"old","task":"work","state":"FAILURE","step":0,"at":1,%b}'
    body = first_release % b'"failure":{"type":"E","message":"of another step"}'
    await store().write([Entry("old", "", 0, True, 600, body)])
    picture = await pictures.draw("old")
    assert (picture.job.state, picture.job.error) == ("never ran", None)
    assert "earlier release" in picture.notes[0]
    assert await pictures.draw("nobody") is None
