"""What a job's own status tells of its history."""

from datetime import UTC, datetime

import pytest

from aqworker import App, Retry, current_job
from aqworker.formats.message import Message, encode
from aqworker.formats.records import Failure
from aqworker.testing import Harness
from aqworker.worker.settle import past_attempts
from tests.support.marks import ANY_STORE, WITH_AND_WITHOUT_STORE
from tests.support.waiting import until_letters, until_state


@WITH_AND_WITHOUT_STORE
async def test_a_status_has_the_call_its_times_its_worker_and_each_earlier_error(app, kind):
    @app.task(name="flaky", queue="mail", retry=Retry(3, backoff=0))
    async def flaky(text: str, *, at: datetime) -> None:
        raise OSError(f"try {current_job().attempt}")

    began, long = datetime.now(UTC), "x" * 5000
    job, large = await flaky.enqueue("hi", at=began), await flaky.enqueue(long, at=began)
    queued = await job.status()
    assert (queued.task, queued.queue, queued.worker, queued.started_at) == (
        "flaky",
        "mail",
        None,
        None,
    )
    async with app.worker(hostname="w@here"):
        *_, ended = [status async for status in job.watch()]
        *_, whole = [status async for status in large.watch()]
    assert (ended.args, ended.kwargs, ended.worker) == (["hi"], {"at": began}, "w@here")
    assert began <= ended.enqueued_at <= ended.due_at <= ended.started_at <= ended.ended_at
    assert [(each.attempt, str(each.failure), each.worker) for each in ended.earlier_attempts] == [
        (1, "OSError: try 1", "w@here"),
        (2, "OSError: try 2", "w@here"),
    ]
    for status in whole, await large.status():
        assert (status.args == [long], status.abridged) == (kind != "amqp", kind == "amqp")

    await until_letters(app, 2)
    (again,) = await app.dead_letters.replay(job.id)
    assert (await again.status()).earlier_attempts == ()


@ANY_STORE
async def test_a_job_that_is_revoked_or_purged_keeps_its_history(app, echo):
    @app.task(name="login", hide_arguments=True, retry=Retry(2, backoff="1h"))
    async def login(password: str) -> None:
        raise OSError(password)

    async with app.worker():
        revoked = await login.enqueue("hunter2")
        await until_state(revoked, "RETRY")
    await revoked.revoke()
    purged = await echo.options(queue="other").enqueue("x" * 5000)
    await app.queues.purge("other")
    assert [(job.queue, job.failure.type) for job in await app.jobs.list(state="revoked")] == [
        ("other", "Purged"),
        ("default", "Revoked"),
    ]
    assert (await purged.status()).args == ["x" * 5000]
    assert len((await revoked.status()).earlier_attempts) == 1


@pytest.mark.faults
@pytest.mark.on("redis", also=["sqlite", "postgres"])
async def test_a_lost_worker_and_a_crashed_child_are_earlier_attempts(
    sample, start_worker, log, gate, tmp_path
):
    lost = await start_worker("-n", "lost@here", worker_lease=2)
    job = await sample.hold.enqueue(log, gate)
    await until_state(job, "STARTED")
    lost.kill_with_descendants()
    gate.touch()
    await start_worker("-n", "next@here")
    crashed = await sample.kill_own_process.enqueue(tmp_path / "crashes", 1)
    for each, worker in (job, "lost@here"), (crashed, "next@here"):
        await each.result(60)
        (earlier,) = (status := await each.status()).earlier_attempts
        assert (earlier.failure.type, earlier.worker) == ("WorkerLost", worker)
        assert status.worker == "next@here"


@pytest.mark.parametrize(
    ("text", "room"),
    [("short", 10**6), ("é" * 9000, 10**6), ("x" * 99, 900)],
    ids=["count", "bytes", "room"],
)
def test_of_many_attempts_the_first_and_the_latest_are_kept_and_the_rest_counted(text, room):
    message = Message(v=1, id="a", task="t")
    for message.attempt in range(1, 101):
        message.earlier = past_attempts.with_failure(message, Failure("E", text), "w", room)
    first, *latest = message.earlier
    assert [each.attempt for each in message.earlier] == [1, *range(first.left_out + 2, 101)]
    assert 2 < len(latest) < past_attempts.MAX_COUNT
    assert len(encode(message.earlier)) <= min(room, past_attempts.MAX_BYTES)
    assert past_attempts.with_failure(message, Failure("E", text), "w", room=-5) == ()


async def test_the_test_harness_has_history_too():
    app = App("shop")

    @app.task(name="charge")
    async def charge(order: int) -> None: ...

    async with Harness(app) as harness:
        job = await charge.enqueue(4711)
        await harness.drain()
        (found,) = await app.jobs.list(state="succeeded", search="4711")
        assert (found.id, found.queue, (await job.status()).args) == (job.id, "default", [4711])


@ANY_STORE
async def test_a_replayed_chain_is_listed_with_its_queue_and_no_made_up_arguments(app, echo):
    @app.task(name="fail")
    async def fail() -> None:
        raise OSError

    await fail.call().then(echo.options(queue="last")).enqueue()
    async with app.worker():
        await until_letters(app)
    await app.dead_letters.replay_all()
    (last,) = await app.jobs.list(state="pending", queue="last")
    assert (last.args, last.enqueued_at is None) == (None, False)
