"""`AsyncResult.revoke()`, wherever the task is."""

import pytest
from celery.exceptions import TaskRevokedError
from celery.result import ResultSet

from aqworker import JobState
from aqworker.control.api import Control
from aqworker.formats import revocations
from aqworker.integrations.celery.control import pidbox
from tests.support.celery_tools import (
    ask,
    ask_one,
    celery_state,
    until_answers,
    until_celery_state,
    until_listed,
)
from tests.support.waiting import until, until_state

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]


async def is_revoked(site, result):
    with pytest.raises(TaskRevokedError):
        await site.get(result)
    return await celery_state(site, result) == "REVOKED"


async def lifetime_of_revocation(store, result):
    stored = (await store.revocations(10)).items()
    return max((left for key, left in stored if revocations.job_id(key) == result.id), default=0)


async def test_a_revoked_task_never_starts_wherever_it_waits(app, site, hold, opened, ran):
    async with site.worker(app, worker_concurrency=1):
        delayed = await site.send("hold", "delayed", countdown=3600)
        running = await site.send("hold", "running")
        await until(lambda: ran)
        reserved = await site.send("hold", "reserved")
        untaken = await site.send("hold", "untaken", queue="later")
        await until_listed(site, "reserved", 1)
        await until_listed(site, "scheduled", 1)

        await site.call(ResultSet([running, reserved, delayed, untaken], site.app).revoke)
        for each in reserved, delayed, untaken:
            assert await is_revoked(site, each)
        assert await celery_state(site, running) == "PENDING"
        assert set(await ask_one(site, "revoked")) == {
            each.id for each in (running, reserved, delayed, untaken)
        }
        opened.set()
        assert await site.get(running) == "running"

    async with site.worker(app, ["later"], worker_concurrency=1):
        assert await site.get(await site.send("hold", "marker", queue="later")) == "marker"
    assert ran == ["running", "marker"]


@pytest.mark.on("redis", also=["amqp", "sqlite", "postgres"])
async def test_a_revocation_outlasts_a_long_delay(app, site, hold, make_backend):
    async with site.worker(app):
        delayed = await site.send("hold", "delayed", countdown=90 * 86400)
        await until_listed(site, "scheduled", 1)
        await site.call(delayed.revoke)
        assert await is_revoked(site, delayed)
    assert 90 * 86400 < await lifetime_of_revocation(make_backend().store, delayed) < 200 * 86400


@pytest.mark.on("redis", also=["amqp", "amqp+store"])
async def test_one_of_several_workers_concludes_a_revocation(
    app, site, hold, opened, ran, monkeypatch
):
    concluded, revoke = [], Control.revoke

    async def counted(self, ids):
        concluded.extend(ids)
        return await revoke(self, ids)

    monkeypatch.setattr(Control, "revoke", counted)
    # Replies come by name, and workers that share one take a while to tell themselves apart.
    one, two, three = (site.worker(app, hostname=f"{n}@test") for n in range(3))
    async with one, two, three:
        first, second, spared = [await site.send("hold", name) for name in "abc"]
        await until(lambda: len(ran) == 3)
        replies = await ask(site, "revoke", 3, task_id=first.id, terminate=True, signal=None)
        assert sorted(reply["ok"] for reply in replies.values()) == sorted(
            [f"terminate: {first.id}", "terminate: tasks unknown", "terminate: tasks unknown"]
        )
        await site.call(second.revoke, terminate=True, signal="kill")
        assert await is_revoked(site, first)
        assert await is_revoked(site, second)

        await site.call(site.app.control.revoke, [spared.id, None, "marker"])
        await until_celery_state(site, site.app.AsyncResult("marker"), "REVOKED")
        assert await celery_state(site, spared) == "PENDING"
        opened.set()
        assert await site.get(spared) == "c"
        await until(lambda: len(concluded) >= 4)
        assert sorted(concluded) == sorted([first.id, second.id, spared.id, "marker"])


async def test_stamps_revoke_running_and_later_tasks(app, site, hold, opened, ran):
    async def send(name, batch):
        stamped = site.s("hold", name)
        stamped.stamp(batch=batch)
        return await site.call(stamped.delay)

    async with site.worker(app):
        running, spared = await send("running", "b1"), await send("spared", "b2")
        await until(lambda: len(ran) == 2)
        revoke = site.app.control.revoke_by_stamped_headers
        await site.call(revoke, {"batch": ["b1", "b3"]}, terminate=True)
        assert await is_revoked(site, running)
        assert "ok" in await ask_one(site, "revoke_by_stamped_headers", headers=["batch=7"])
        for batch in "b3", ["other", "b1"], 7:
            assert await is_revoked(site, await send("later", batch))
        opened.set()
        assert await site.get(spared) == "spared"
    assert sorted(ran) == ["running", "spared"]


@pytest.mark.on("redis")
async def test_celerys_tools_revoke_a_native_job(app, site, hold):
    async with site.worker(app):
        job = await hold.options(countdown=3600).enqueue("native")
        reply = await ask_one(site, "revoke", task_id=job.id, terminate=True, signal="SIGNOPE")
        assert "signal" in reply["error"]
        await until_state(job, JobState.REVOKED)


@pytest.mark.parametrize("oldest", [False, True], ids=["newest", "oldest"])
async def test_revocations_are_shared_with_celerys_workers_at_their_start(
    app, site, echo, make_backend, monkeypatch, oldest
):
    monkeypatch.setattr(pidbox, "_GREETING_POLLS", 600)  # Celery's worker may be slow to reply
    store = make_backend().store

    async def revoked_on(node):
        return (await ask(site, "revoked", to={"destination": [node]}))[node]

    async with site.worker(app, ["ours"], hostname="first@test"):
        delayed = await site.send("echo", 1, queue="ours", countdown=86400)
        await until_listed(site, "scheduled", 1)
        await ask(site, "revoke", task_id="heard-by-ours")
        arguments = "worker", "--pool=solo", "--loglevel=INFO", "--hostname=theirs@test"
        celery = site.start_celery(*arguments, oldest=oldest)
        await celery.logs(" ready.")
        await until_answers(site, "theirs@test")
        if "all alone" in celery.log:  # it waits for only a second, which a busy machine can miss
            await ask(site, "revoke", to={"destination": ["theirs@test"]}, task_id="heard-by-ours")
        assert await revoked_on("theirs@test") == ["heard-by-ours"]

    await ask(site, "revoke", task_id=delayed.id)
    async with site.worker(app, ["ours"], hostname="second@test"):

        async def has_learnt():
            return await lifetime_of_revocation(store, delayed) > 86400

        await until(has_learnt)
        assert delayed.id in await revoked_on("second@test")
        await celery.logs("sync with second@test")
    assert "ERROR" not in celery.log
    assert "Traceback" not in celery.log
