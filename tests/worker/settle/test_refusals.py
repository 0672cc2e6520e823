"""What a server refuses for good affects one job, names the cause and loses nothing."""

import asyncio
import base64
import json
import random
import sqlite3

import aiormq
import pytest

from aqworker import (
    App,
    EnqueueFailed,
    Limit,
    PayloadTooLarge,
    Retry,
    StepFailure,
    TaskFailed,
    current_job,
)
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.formats.message import Message, encode
from aqworker.workflows.advance import Workflows
from tests.support.servers import MissingProgram, RabbitServer
from tests.support.waiting import results, until, until_letters

# PostgreSQL's only limit is 1 GB, and cannot be lowered.
pytestmark = [pytest.mark.faults, pytest.mark.on("sqlite", "redis", "amqp")]

LIMITS = {"amqp": 512 * 1024, "redis": 2**20, "sqlite": 512 * 1024}
CAUSES = {"amqp": "max_message_size", "redis": "proto-max-bulk-len", "sqlite": "SQLITE_MAX_LENGTH"}


def noise(size):
    """Text that compresses as little as encoded data does."""
    return base64.b85encode(random.Random(size).randbytes(size)).decode()[:size]


@pytest.fixture(scope="module")
def rabbit_server(tmp_path_factory):
    """In place of the usual one: it has Amazon MQ's default limit."""
    try:
        server = RabbitServer(tmp_path_factory.mktemp("strict"), max_message_size=LIMITS["amqp"])
    except MissingProgram as missing:
        pytest.skip(str(missing))
    with server:
        yield server


@pytest.fixture
def limit(kind, conf, own_redis, monkeypatch):
    """Give the broker a limit, and return it. Name this fixture before those that use `conf`."""
    if kind == "redis":
        conf["broker_url"] = own_redis("--proto-max-bulk-len", LIMITS[kind]).url
    elif kind == "sqlite":
        connect = sqlite3.connect

        def connect_with_limit(*args, **kwargs):
            db = connect(*args, **kwargs)
            db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LIMITS[kind])
            return db

        monkeypatch.setattr(sqlite3, "connect", connect_with_limit)
    return LIMITS[kind.partition("+")[0]]


@pytest.fixture
def echo(app):
    @app.task
    async def echo(text: str) -> str:
        return text

    return echo


@pytest.fixture
def make(app):
    @app.task
    async def make(size: int) -> str:
        return noise(size)

    return make


async def publish_exactly(make_backend, size, task, **fields):
    """Publish a message of that many bytes, and return its body."""

    def body(text):
        return encode(Message(v=1, id="snug", task=task.name, args=[text], **fields))

    snug = body(noise(size - len(body(""))))
    await make_backend().broker.publish_all([Outgoing(Lane("default", "inline"), snug)])
    return snug


async def test_an_oversized_enqueue_neither_fails_nor_doubles_its_neighbours(
    limit, app, echo, kind
):
    texts = [noise(limit + 90_000) if at == 50 else str(at) for at in range(100)]
    outcomes = await asyncio.gather(*map(echo.enqueue, texts), return_exceptions=True)
    refused = outcomes.pop(50)
    assert not [each for each in outcomes if isinstance(each, Exception)]
    assert isinstance(refused, EnqueueFailed)
    assert isinstance(refused, PayloadTooLarge)
    assert not refused.outcome_unknown
    assert CAUSES[kind] in str(refused)
    assert str(refused).endswith("The task was not enqueued")

    with pytest.raises(EnqueueFailed, match="99 were enqueued, and for 0") as caught:
        await app.enqueue_many(map(echo.call, texts))
    assert len(caught.value.accepted) == 99
    assert (await app.queues.stats("default"))["default"].ready == 198


async def test_an_oversized_result_fails_its_job_and_no_other(limit, app, make, kind):
    async with app.worker():
        large, *small = await app.enqueue_many(map(make.call, [limit + 90_000, *range(20)]))
        assert await results(small, 10) == list(map(noise, range(20)))
        with pytest.raises(TaskFailed, match=f"PayloadTooLarge: its result.*{CAUSES[kind]}"):
            await large.result(10)
        (letter,) = await until_letters(app)
        assert (letter.id, letter.arguments()) == (large.id, ([limit + 90_000], {}))
        assert await (await make.enqueue(limit - 50_000)).result(10) == noise(limit - 50_000)


@pytest.mark.on("redis")
async def test_a_result_that_is_refused_is_never_announced_as_a_success(limit, app, make):
    ends = ["task-succeeded", "task-failed"]
    async with app.worker(worker_send_task_events=True), app.events.subscribe(ends) as events:
        for size, end in ((limit + 90_000, "task-failed"), (limit // 2, "task-succeeded")):
            job = await make.enqueue(size)
            event = await anext(events)
            assert (event["uuid"], event["type"]) == (job.id, end)


@pytest.mark.on("redis")
async def test_the_limit_on_the_query_buffer_is_found_too(own_redis, kind):
    async with App(broker=own_redis("--client-query-buffer-limit", "2mb").url) as app:
        sends = [app.send("task", ["x" * size]) for size in (1, 3_000_000, 1_500_000)]
        small, refused, large = await asyncio.gather(*sends, return_exceptions=True)
        assert isinstance(refused, PayloadTooLarge)
        assert "client-query-buffer-limit" in str(refused)
        assert [(await job.status()).state for job in (small, large)] == ["PENDING"] * 2


async def test_a_message_that_just_fits_becomes_a_whole_dead_letter(limit, app, make_backend, kind):
    @app.task
    async def fail(text: str) -> None:
        raise ValueError("\0" * 5000)

    size = limit - {"amqp": 0, "redis": 2**15 + 1024, "sqlite": 1024}[kind]
    body = await publish_exactly(make_backend, size, fail)
    async with app.worker():
        (letter,) = await until_letters(app)
    assert letter.body == body
    assert (letter.id, letter.failure.type) == ("snug", "ValueError")
    assert "in fail" in letter.failure.traceback


@pytest.mark.on("amqp")
async def test_foreign_bytes_that_just_fit_become_a_whole_dead_letter(limit, app, make_backend):
    body = random.Random(0).randbytes(limit)
    await make_backend().broker.publish_all([Outgoing(Lane("default", "inline"), body)])
    async with app.worker():
        (letter,) = await until_letters(app)
    assert (letter.reason, letter.body) == ("undecodable", body)


@pytest.mark.on("amqp", "sqlite")
async def test_a_retry_that_no_longer_fits_becomes_a_dead_letter(limit, app, make_backend, kind):
    runs = []

    @app.task(retry=Retry(attempts=3))
    async def fail(text: str) -> None:
        runs.append(current_job().attempt)
        raise ValueError

    body = await publish_exactly(make_backend, limit - (kind == "sqlite") * 1024, fail)
    async with app.worker():
        (letter,) = await until_letters(app)
    assert (letter.body, letter.failure.type, runs) == (body, "PayloadTooLarge", [1])


@pytest.mark.on("amqp+store")
async def test_a_limited_task_that_outgrows_the_broker_runs_from_the_store(
    limit, app, make_backend
):
    texts = []

    @app.task(limit=Limit(concurrency=1))
    async def alone(text: str) -> None:
        texts.append(text)

    body = await publish_exactly(make_backend, limit, alone)
    async with app.worker():
        await until(lambda: texts)
    assert texts == list(json.loads(body)["args"])


@pytest.mark.on("sqlite")
async def test_a_limited_task_that_outgrows_the_store_blocks_no_other(limit, app, make_backend):
    @app.task(limit=Limit(concurrency=1))
    async def alone(text: str) -> str:
        return text

    body = await publish_exactly(make_backend, limit - 1024, alone)
    last = await app.send(alone.name, ["last"])
    async with app.worker():
        assert await last.result(10) == "last"
        (letter,) = await until_letters(app)
    assert (letter.body, letter.failure.type) == (body, "PayloadTooLarge")


@pytest.mark.on("amqp+store")
async def test_a_next_step_that_is_too_large_fails_its_workflow(limit, app, make, echo):
    told = []

    @app.task
    async def alert(failure: StepFailure) -> None:
        told.append(failure)

    async with app.worker():
        job = await make.call(2 * limit).then(echo).on_error(alert).enqueue()
        with pytest.raises(TaskFailed, match=r"WorkflowError.*max_message_size"):
            await job.result(10)
        (failure,) = await until(lambda: told)
        assert await make.job(failure.job_id).result(0) == noise(2 * limit)


@pytest.mark.on("amqp")
async def test_an_error_task_that_is_too_large_runs_without_the_traceback(limit, app):
    told = []

    @app.task
    async def fail() -> None:
        raise ValueError("x" * 40_000)

    @app.task
    async def alert(failure: StepFailure, text: str) -> None:
        told.append(failure.type)

    async with app.worker():
        await fail.call().on_error(alert, noise(limit - 10_000)).enqueue()
        assert await until(lambda: told) == ["ValueError"]


async def test_a_control_reply_that_is_too_large_names_the_cause(limit, app, admin, kind):
    @app.inspect_command
    def dump(worker) -> str:
        return noise(2 * limit)

    async with app.worker():
        assert CAUSES[kind] in (await admin.tell("broadcast", "dump"))["error"]


@pytest.fixture
async def spoil(kind, conf, request):
    """Make the lane or the dead letters of a queue unusable, and return what undoes that."""
    if kind == "redis":
        raw = request.getfixturevalue("raw_redis")

        async def spoil(queue, part):
            raw.set(key := f"{conf['namespace']}:{{{queue}}}:{part}", "taken", ex=600)
            return lambda: asyncio.to_thread(raw.delete, key)

        yield spoil
        return
    async with aiormq.connect(conf["broker_url"]) as connection:
        channel = await connection.channel()

        async def spoil(queue, part):
            await channel.queue_declare(name := f"{conf['namespace']}.{queue}.{part}", durable=True)
            return lambda: channel.queue_delete(name)

        yield spoil


@pytest.mark.on("redis", "amqp")
async def test_steps_for_an_unusable_queue_wait_and_hold_up_nothing(app, echo, spoil):
    runs = []

    @app.task
    async def once(number: int) -> int:
        runs.append(number)
        return number

    repair = await spoil("other", "inline")
    async with app.worker(worker_coroutines=2):
        elsewhere = once.options(queue="other")
        stuck = [await once.call(n).then(elsewhere).enqueue() for n in range(12)]
        assert await (await echo.call("a").then(echo).enqueue()).result(10) == "a"

        async def cause():
            return (await stuck[0].status()).failure

        assert "other" in (await until(cause)).message
        await repair()
        async with app.worker(queues=["other"]):
            assert await results(stuck) == list(range(12))
    assert sorted(runs) == sorted([*range(12)] * 2)


@pytest.mark.on("redis", "amqp")
async def test_a_refused_successor_repeats_none_of_its_siblings(app, note, ran, spoil, monkeypatch):
    def step(name, queue):
        message = {"v": 1, "id": name, "task": note.name, "args": [name]}
        return Outgoing(Lane(queue, "inline"), json.dumps(message).encode())

    async def fan_out(self, message, result):
        return [step("far", "usable"), step("refused", "other"), step("near", "default")]

    monkeypatch.setattr(Workflows, "advance", fan_out)
    repair = await spoil("other", "inline")
    async with app.worker(queues=["default", "usable"]):
        await note.call("first").then(note).enqueue()
        await until(lambda: {"far", "near"} <= set(ran))
        await repair()
        async with app.worker(queues=["other"]):
            await until(lambda: "refused" in ran)
    assert sorted(ran) == ["far", "first", "near", "refused"]


@pytest.mark.on("redis", "amqp")
async def test_an_error_task_for_an_unusable_queue_becomes_a_dead_letter(app, spoil):
    @app.task
    async def fail() -> None:
        raise ValueError

    @app.task
    async def alert(failure: StepFailure) -> None:
        pass

    repair = await spoil("other", "inline")
    async with app.worker():
        job = await fail.call().on_error(alert.options(queue="other")).enqueue()
        with pytest.raises(TaskFailed):
            await job.result(10)
        (letter,) = await until(lambda: app.dead_letters.list("other"))
    await repair()
    assert (letter.task, letter.failure.type) == (alert.name, "ImproperlyConfigured")
    (listed,) = await app.jobs.list(alert, "failed", "other")
    assert (listed.id, listed.failure) == (letter.id, letter.failure)


@pytest.mark.on("redis", "amqp")
async def test_a_dead_letter_with_nowhere_to_go_is_kept_and_holds_up_nothing(
    app, echo, spoil, caplog
):
    repair = await spoil("default", "dead")
    async with app.worker(task_unknown_grace=0, worker_coroutines=2) as worker:
        job = await app.send("unknown")
        await until(lambda: "stays unacknowledged" in caplog.text)
        assert await (await echo.call("a").then(echo).enqueue()).result(10) == "a"
        assert worker.parts.settler.problem is None
        more = [await app.send("unknown") for _ in range(3)]
        assert "default" in await until(lambda: worker.parts.settler.problem)
        await repair()
        letters = await until_letters(app, 4)
        assert {letter.id for letter in letters} == {each.id for each in (job, *more)}
        await until(lambda: worker.parts.settler.problem is None)
