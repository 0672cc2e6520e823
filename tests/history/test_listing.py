"""`app.jobs`, for the jobs that a store lists."""

from datetime import UTC, datetime, timedelta

import pytest
from pydantic import SecretStr

from aqworker import InvalidArgument, JobState, Retry, current_job
from aqworker.drivers.broker import Lane
from tests.support.drivers import publish
from tests.support.marks import ANY_STORE
from tests.support.waiting import until_letters, until_state

pytestmark = ANY_STORE


def ids(jobs):
    return [job.id for job in jobs]


async def test_jobs_are_found_by_task_state_queue_time_and_any_word(app, make_app, echo):
    @app.task(name="charge", retry=Retry(2, backoff=0))
    async def charge(order: dict) -> None:
        raise OSError(f"declined in try{current_job().attempt}")

    order = {"lines": ["x" * 50] * 100, "path": 'C:\\Straße\\"new"', "id": "order-4711"}
    failed, done = await charge.enqueue(order), await echo.enqueue("100%_*")
    async with app.worker():
        await until_letters(app)
        await done.result()
    waiting = await echo.options(queue="other").enqueue(1)
    delayed = await echo.options(countdown="1h").enqueue(2)

    jobs = make_app().jobs  # which has no tasks, and has seen none of this
    page = await jobs.list()
    assert (ids(page), page.next) == (ids([delayed, waiting, done, failed]), None)
    for filters, expected in [
        ({"task": charge}, [failed]),
        ({"task": " echo ", "queue": "default"}, [delayed, done]),
        ({"state": " Failed"}, [failed]),
        ({"state": [JobState.SUCCESS, "delayed"]}, [delayed, done]),
        ({"state": "pending,running", "task": ""}, [delayed, waiting]),
        ({"search": "ORDER-4711 oserror"}, [failed]),
        ({"search": 'c:\\STRASSE\\"new'}, [failed]),
        ({"search": "try1"}, [failed]),
        ({"search": "%_*"}, [done]),
        ({"search": "order-4711 absent"}, []),
        ({"search": waiting.id[:20]}, [waiting]),
        ({"since": page[1].enqueued_at}, [delayed, waiting]),
        ({"since": "1h ago", "before": page[1].enqueued_at}, [done, failed]),
        ({"before": waiting.id, "limit": 1}, [done]),
        ({"before": page[2]}, [failed]),
        ({"before": "1h"}, []),
        ({"before": "9999-01-01", "state": "failed succeeded"}, [done, failed]),
        ({"search": "\udcff", "state": "running"}, []),
        ({"since": datetime.now(UTC) + timedelta(hours=1)}, []),
    ]:
        assert ids(await jobs.list(**filters)) == ids(expected), filters

    assert page[3].abridged
    assert len(repr(page[3].args)) < 1024
    whole = await jobs.get(failed.id)
    assert (whole.args, whole.abridged, whole.state) == ([order], False, "FAILURE")
    assert await jobs.get("absent") is None


@pytest.mark.on("sqlite")
async def test_a_job_is_listed_since_its_own_time_of_enqueue(app, broker):
    await publish(
        broker,
        b'{"v":1,"id":"a","task":"t","sent":1700000000.0000489}',
        lane=Lane("default", "inline"),
    )
    (job,) = await app.jobs.list()
    assert job.enqueued_at.timestamp() > 1700000000.0000489  # as it is for one time in 200
    assert await app.jobs.list(since=job.enqueued_at) == [job]


@pytest.mark.on("sqlite")
async def test_bad_filters_are_refused_by_name(app):
    for filters, said in [
        ({"state": "faild"}, "state must be pending, .* Did you mean 'fail"),
        ({"search": "x" * 501}, "at most 500 characters"),
        ({"since": "yesterday"}, "since must be"),
        ({"before": datetime(2030, 1, 1)}, "before has no time zone"),
        ({"before": "4711"}, "the id of a job that still exists"),
        ({"before": "page1.AAAA"}, "whole `next`"),
        ({"limit": 0}, "limit"),
    ]:
        with pytest.raises(InvalidArgument, match=said):
            await app.jobs.list(**filters)


async def test_pages_hold_each_job_once_whatever_is_enqueued_meanwhile(app, echo):
    jobs = await app.enqueue_many([echo.call(number) for number in range(45)])
    for terms in {"limit": 15}, {"search": "echo", "timeout": 0.001}:
        everything = ids(await app.jobs.list())
        pages = [await app.jobs.list(**terms)]
        while pages[-1].next:
            assert pages[-1].timed_out or len(pages[-1]) == 15
            assert not pages[-1].timed_out or "search stopped" in pages[-1].notes[-1]
            if any(pages):
                await echo.enqueue("later")
            pages.append(await app.jobs.list(before=pages[-1].next, **terms))
        assert [job.id for page in pages for job in page] == everything
    assert set(everything) >= set(ids(jobs))


async def test_hidden_arguments_are_neither_stored_shown_nor_found(app, make_app):
    @app.task(name="login", hide_arguments=True, retry=Retry(2, backoff=0))
    async def login(password: str) -> None:
        raise PermissionError(f"{password} is wrong")

    @app.task(name="typed")
    async def typed(user: str, key: SecretStr) -> None: ...

    @app.task(name="nap", hide_arguments=True)
    async def nap(name: str) -> None:
        await current_job().sleep(name, "1h")

    stranger = make_app()
    failed, napping = await login.enqueue("hunter2" * 200), await nap.enqueue("hunter2")
    async with app.worker():
        await until_letters(app)
        await until_state(napping, "WAITING")
    await typed.enqueue("hunter2", SecretStr("hunter2"))
    assert await stranger.jobs.list(search="hunter2") == []
    by_name = await stranger.send("login", ["hunter2"])

    for jobs in app.jobs, stranger.jobs.hiding(["login"]), stranger.jobs.hiding([], confirmed=[]):
        assert await jobs.list(search="hunter2") == await jobs.list(search="<hidden>") == []
        page = await jobs.list()
        assert len(page) == 4
        for job in [*page, *[await jobs.get(each.id) for each in page]]:
            assert "hunter2" not in repr((job, job.args, job.kwargs, job.earlier_attempts))
    assert ids(await stranger.jobs.list(search="is wrong")) == [failed.id]
    for job in failed, app.job(by_name.id):
        assert (await job.status()).args == ["<hidden>"]
    (letter,) = [each for each in await app.dead_letters.list() if each.id == failed.id]
    assert b"hunter2" not in letter.redacted().body
