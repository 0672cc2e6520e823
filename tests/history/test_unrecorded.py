"""`app.jobs`, for the jobs that are read from queues, workers and dead letters."""

import asyncio
import json
import time

import pytest

from aqworker import Retry
from aqworker.drivers.broker import Lane
from aqworker.drivers.store import Entry
from aqworker.history import queued
from tests.support.drivers import publish
from tests.support.waiting import until, until_letters, until_stats

LISTS_QUEUES = pytest.mark.on("redis", also=["sqlite", "postgres"])


def ids(jobs):
    return [job.id for job in jobs]


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """A listing gives up on a slow worker or queue within a second."""
    monkeypatch.setattr("aqworker.history.running._PATIENCE", 20)
    monkeypatch.setattr("aqworker.history.api._TO_COMPLETE", 20)


@pytest.fixture
def quiet(app):
    @app.task(name="quiet", ignore_result=True)
    async def quiet(value, more=None) -> None: ...

    return quiet


async def walk(app, **terms):
    pages = [await app.jobs.list(**terms)]
    while pages[-1].next:
        pages.append(await app.jobs.list(before=pages[-1].next, **terms))
    return [job.id for page in pages for job in page]


@pytest.mark.on("redis", "amqp", also=["sqlite", "postgres", "amqp+store"])
async def test_running_delayed_and_failed_jobs_that_keep_no_result_are_listed(app, kind):
    started, release = asyncio.Event(), asyncio.Event()

    @app.task(name="work", ignore_result=True, retry=Retry(2, backoff=0))
    async def work(payload: str) -> None:
        if payload == "bad":
            raise OSError("no luck")
        started.set()
        await release.wait()

    long = "x" * 2000 + " needle"
    async with app.worker(hostname="w@here"):
        failed, running = await work.enqueue("bad"), await work.enqueue(long)
        delayed = await work.options(countdown="1h").enqueue("later")
        revoked = await work.options(countdown="1h").enqueue("never")
        await revoked.revoke()
        await started.wait()
        await until_letters(app)
        await until_stats(app, unacked=1)  # the worker has let go of the failed one
        page = await app.jobs.list()
        assert [(job.id, job.state) for job in page] == [
            (revoked.id, "REVOKED"),
            (delayed.id, "PENDING"),
            (running.id, "STARTED"),
            (failed.id, "FAILURE"),
        ]
        assert await walk(app, limit=1) == ids(page)
        for state, job in ("running", running), ("delayed", delayed), ("failed", failed):
            assert ids(await app.jobs.list(state=state)) == [job.id]
            assert (await app.jobs.get(job.id)).task == "work"
        assert ids(await app.jobs.list(search="needle")) == [running.id]
        assert ids(await app.jobs.list(before=delayed.id)) == ids([running, failed])
        whole = await app.jobs.get(running.id)
        release.set()
    assert (whole.args, whole.worker, whole.queue) == ([long], "w@here", "default")
    assert [str(each.failure) for each in page[3].earlier_attempts] == ["OSError: no luck"]
    notes = " ".join(page.notes)
    assert ("RabbitMQ cannot list" in notes, "set store=" in notes) == (
        "amqp" in kind,
        kind == "amqp",
    )


@LISTS_QUEUES
async def test_queued_jobs_with_and_without_records_are_merged_by_time(
    app, echo, quiet, monkeypatch
):
    senders = [echo, quiet, quiet.options(countdown="1h"), echo.options(countdown="1h")]
    senders += [quiet.options(ordered_by="key"), quiet.options(queue="other")]
    jobs = [await senders[number % 6].enqueue(f"n{number}.") for number in range(36)]
    newest_first = ids(reversed(jobs))
    assert await walk(app, limit=7) == newest_first
    assert await walk(app, timeout=0.001) == newest_first
    assert ids(await app.jobs.list(before=jobs[20].id, limit=5)) == newest_first[16:21]
    assert ids(await app.jobs.list(search="N7.", state="pending")) == [jobs[7].id]
    assert ids(await app.jobs.list(queue="other")) == newest_first[::6]

    monkeypatch.setattr(queued, "WINDOW", 5)
    assert sorted(await walk(app, limit=3)) == sorted(newest_first)
    assert sorted(await walk(app, timeout=0.001)) == sorted(newest_first)
    assert "come at the end of the list" in (await app.jobs.list(limit=3)).notes[0]


@LISTS_QUEUES
async def test_a_job_that_the_first_release_queued_shows_once_with_its_arguments(app, broker):
    sent = time.time()
    message = {"v": 1, "id": "old", "task": "job", "args": [4711], "sent": sent}
    record = {"v": 1, "id": "old", "task": "job", "state": "PENDING", "step": 1, "at": sent}
    store = app._client.session().backend.store
    await store.write([Entry("old", "", 1, False, 600, json.dumps(record).encode())])
    await publish(broker, json.dumps(message).encode(), b"junk", lane=Lane("default", "inline"))

    status = await app.job("old").status()
    assert (status.task, status.queue, status.args, status.enqueued_at) == ("job", None, None, None)
    for filters in {}, {"search": "4711"}, {"queue": "default"}:
        assert [(job.id, job.args) for job in await app.jobs.list(**filters)] == [("old", [4711])]
    assert (await app.jobs.get("old")).args == [4711]


@LISTS_QUEUES
async def test_a_later_step_is_listed_with_its_argument_once_it_is_sent(app, echo):
    last = await echo.call("first").then(echo.options(queue="idle")).enqueue()
    assert (await last.status()).args is None
    async with app.worker(queues=["default"]):
        (step,) = await until(lambda: app.jobs.list(search="first", state="pending", queue="idle"))
    assert (step.id, step.args) == (last.id, ["first"])
    assert ids(await app.jobs.list()).count(last.id) == 1


@LISTS_QUEUES
async def test_with_history_off_queued_and_failed_jobs_are_still_listed(make_app):
    app = make_app(history=False)

    @app.task(name="charge")
    async def charge(x):
        raise ValueError(x)

    async with app.worker():
        failed = await charge.enqueue(1)
        await until_letters(app)
    waiting = await charge.enqueue(2)
    page = await app.jobs.list()
    assert [(job.id, job.args) for job in page] == [(waiting.id, [2]), (failed.id, [1])]
    assert "off" in page.notes[0]
    assert [(await app.jobs.get(job.id)).args for job in page] == [[2], [1]]
