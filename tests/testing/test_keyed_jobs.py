"""Jobs that wait in the store under a key, as a test with a harness sees them."""

import time

import pytest
from sqlalchemy.orm import Session

from aqworker import App, Debounce, JobState, Limit, RateLimited, Retry, TaskFailed, current_job
from tests.support.libraries import engine_for

pytestmark = pytest.mark.slow


@pytest.fixture
def aqworker_app():
    return App(broker="redis://localhost:1/0")


@pytest.fixture
def app(harness):
    return harness.app


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    @app.task(name="note")
    async def note(label: object) -> None:
        ran.append(label)

    return note


def listed(harness):
    return [(job.id, *job.args) for job in harness.enqueued()]


async def test_they_are_listed_once_among_plain_jobs_and_drained_in_order(harness, note, ran):
    options = [{"ordered_by": "k", "queue": "undeclared"}, {}, {"fair_by": "k"}] * 4
    jobs = [await note.options(**each).enqueue(n) for n, each in enumerate(options)]
    expected = [(job.id, n) for n, job in enumerate(jobs)]
    assert (listed(harness), ran) == (expected, [])
    await harness.drain()
    assert (listed(harness), sorted(ran)) == (expected, [*range(12)])
    assert [n for n in ran if n % 3 == 0] == [0, 3, 6, 9]


async def test_a_retry_holds_up_its_key_until_the_clock_has_moved(app, harness, ran):
    @app.task(retry=Retry(attempts=2, backoff="1 min"))
    def flaky(label: str) -> None:
        ran.append(label)
        if ran == ["first"]:
            raise OSError

    for label in ("first", "second"):
        await flaky.options(ordered_by="k").enqueue(label)
    await harness.drain()
    assert ran == ["first"]
    await harness.advance("5 min")
    assert (ran, len(harness.enqueued())) == (["first", "first", "second"], 2)


async def test_a_sleeping_durable_job_holds_up_its_key(app, harness, note, ran):
    @app.task
    async def nap() -> None:
        await current_job().sleep("nap", "1h")
        ran.append("woke")

    await nap.options(ordered_by="k").enqueue()
    await note.options(ordered_by="k").enqueue("next")
    await harness.advance("59 min")
    assert ran == []
    await harness.advance("2 min")
    assert ran == ["woke", "next"]


async def test_a_burst_is_listed_as_one_job_and_runs_after_its_wait(harness, note, ran):
    debounced = note.options(debounce=Debounce("k", wait="1 min", max_wait="150s"))
    job = await debounced.enqueue("first")
    for label in ("second", "last"):
        await harness.advance("50s")
        await debounced.enqueue(label)
    await harness.advance("40s")
    assert (listed(harness), ran) == ([(job.id, "last")], [])
    await harness.advance("10s")
    assert ran == ["last"]
    again = await debounced.enqueue("again")
    assert listed(harness) == [(job.id, "last"), (again.id, "again")]


def test_those_of_a_transaction_count_once_it_has_committed(harness, note, ran):
    with Session(engine_for("sqlite://", "pysqlite")) as session, session.begin():
        for label, options in enumerate(
            [{"ordered_by": "k"}] * 2 + [{"debounce": Debounce("k", wait="1 min")}] * 2
        ):
            note.options(transaction=session, **options).enqueue_sync(label)
        assert harness.enqueued() == []
    harness.drain_sync()
    assert ([job.args for job in harness.enqueued()], ran) == ([(0,), (1,), (3,)], [0, 1])
    harness.advance_sync("1 min")
    assert ran == [0, 1, 3]


async def test_a_rate_follows_the_moved_clock(app, harness, ran):
    @app.task(limit=Limit(rate="1/h"))
    async def call() -> None:
        ran.append(time.time())

    for _ in range(4):
        await call.enqueue()
    await harness.drain()
    assert len(ran) == 1
    await harness.advance("150 min")
    assert [start - ran[0] for start in ran] == pytest.approx([0, 3600, 7200], abs=20)


async def test_a_holding_back_ends_by_the_moved_clock(app, harness, ran):
    @app.task(limit=Limit(concurrency=1))
    async def call(label: str) -> None:
        ran.append(label)
        if len(ran) == 1:
            raise RateLimited("1h")

    for label in "ab":
        await call.enqueue(label)
    await harness.advance("59 min")
    assert ran == ["a"]
    await harness.advance("2 min")
    assert ran == ["a", "a", "b"]


async def test_a_paused_queues_jobs_are_left(app, harness, note, ran):
    await app.queues.pause("default")
    await note.options(ordered_by="k").enqueue("now")
    await note.options(fair_by="k", countdown=60).enqueue("later")
    await harness.advance("1h")
    assert ran == []
    await app.queues.resume("default")
    await harness.drain()
    assert sorted(ran) == ["later", "now"]


async def test_another_services_job_is_left_waiting(app, harness):
    job = await app.send("elsewhere", ordered_by="k")
    await harness.advance("12h")
    assert (await job.status()).state is JobState.PENDING


async def test_arguments_that_the_task_does_not_take_fail_at_once(app, harness):
    await app.send("ship", kwargs={"unknown": 1}, ordered_by="k")
    app.task(lambda: None, name="ship")
    with pytest.raises(TaskFailed, match="unknown"):
        await harness.drain()
