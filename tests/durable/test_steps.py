"""`job.step`: what is replayed, what runs again, and what fails the job."""

import asyncio
import contextlib
import enum
import functools
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from aqworker import ImproperlyConfigured, Retry, RetryLater, TaskFailed, current_job
from aqworker.drivers.journals import JournalWriter
from tests.support.marks import ANY_STORE
from tests.support.waiting import result_of, until_stats

pytestmark = ANY_STORE

AGAIN = Retry(3, backoff=0)


class Card(enum.Enum):
    VISA = 1


@dataclass
class Receipt:
    total: Decimal
    card: Card
    paid: datetime


RECEIPT = Receipt(Decimal("9.90"), Card.VISA, datetime(2030, 1, 1, tzinfo=UTC))


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined")
        self.code = code


async def failure_of(app, task):
    with pytest.raises(TaskFailed) as raised:
        await result_of(app, task)
    return f"{raised.value.type}: {raised.value.message}"


def fail_at_first():
    if current_job().attempt == 1:
        raise RetryLater


async def test_a_retry_repeats_no_finished_step_and_gets_each_value_with_its_type(app):
    ran, seen = [], []

    async def charge(how: str) -> Receipt:
        ran.append(how)
        return RECEIPT

    @app.task
    async def order():
        job = current_job()
        seen.append(
            [
                await job.step("annotated", charge, how="annotated"),
                await job.step("lambda", lambda: charge("lambda")),
                await job.step("partial", functools.partial(charge, "partial")),
                await job.step("plain", lambda: ran.append("plain") or (1, {2})),
                await job.step("thread", asyncio.to_thread, ran.append, "thread"),
                job.idempotency_key("charge"),
            ]
        )
        fail_at_first()

    await result_of(app, order)
    assert ran == ["annotated", "lambda", "partial", "plain", "thread"]
    assert seen[0] == seen[1]
    assert seen[1][:5] == [RECEIPT, RECEIPT, RECEIPT, (1, {2}), None]


async def test_steps_may_be_reordered_added_and_removed_between_runs(app):
    ran = []

    async def work(name: str) -> str:
        ran.append(name)
        return name.upper()

    @app.task
    async def changing():
        job = current_job()
        wanted = "abc" if job.attempt == 1 else "dca"
        found = await asyncio.gather(*(job.step(name, work, name) for name in wanted))
        fail_at_first()
        return found

    assert await result_of(app, changing) == ["D", "C", "A"]
    assert ran == [*"abcd"]


async def test_the_step_that_fails_an_attempt_runs_again_and_its_siblings_finish_once(app):
    ran, has_failed = [], asyncio.Event()

    async def flaky():
        ran.append("flaky")
        if not has_failed.is_set():
            has_failed.set()
            raise OSError

    async def slow():
        ran.append("slow")
        await has_failed.wait()
        await asyncio.sleep(0.05)

    @app.task(retry=AGAIN)
    async def both():
        job = current_job()
        try:
            await asyncio.gather(job.step("slow", slow), job.step("flaky", flaky))
        finally:
            await job.step("tidy", ran.append, "tidy")

    await result_of(app, both)
    assert sorted(ran) == ["flaky", "flaky", "slow", "tidy"]


async def test_an_error_that_the_task_has_handled_is_replayed(app):
    charges, caught = [], []

    async def charge():
        charges.append(1)
        if len(charges) == 1:
            raise Declined("visa", code=51)

    @app.task
    async def order():
        job = current_job()
        try:
            await job.step("charge", charge)
        except Declined as error:
            caught.append((str(error), error.code))
            await job.step("apologise", lambda: None)
        await job.sleep("pause", 0.02)
        fail_at_first()

    await result_of(app, order)
    assert charges == [1]
    assert len(caught) > 1
    assert set(caught) == {("visa was declined", 51)}


async def test_a_race_of_steps_has_the_same_winner_on_a_replay(app):
    winners, may_finish = [], asyncio.Event()

    @app.task
    async def race():
        job = current_job()
        slow = asyncio.create_task(job.step("slow", may_finish.wait), name="slow")
        quick = asyncio.create_task(job.step("quick", lambda: None), name="quick")
        done, _ = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
        winners.append([each.get_name() for each in done])
        may_finish.set()
        await slow
        fail_at_first()

    await result_of(app, race)
    assert winners == [["quick"], ["quick"]]


async def test_a_run_that_has_lost_its_journal_stores_nothing_and_goes_no_further(app):
    ran = []

    async def be_overtaken():
        job = current_job()
        if not ran:
            rival = JournalWriter(f":{job.id}", turn=0, crashes=1, run="rival")
            await app._client.session().backend.store.journals.open(rival.job, rival, 60, False)
        ran.append(len(ran))
        return ran[-1]

    @app.task
    async def overtaken():
        with contextlib.suppress(Exception):
            value = await current_job().step("work", be_overtaken)
        ran.append("after")
        return value, current_job().attempt

    assert await result_of(app, overtaken) == (1, 1)
    assert ran == [0, 1, "after"]


async def test_misuse_fails_the_job_at_once_and_names_the_step(make_app):
    app = make_app(journal_max_steps=5, journal_max_bytes="20kB")
    attempts = []

    def number() -> int:
        return 1

    def receipt() -> Receipt:
        return RECEIPT

    async def twice(job):
        for _ in range(2):
            with contextlib.suppress(Exception):
                await job.step("send", number)

    async def changed_type(job):
        await job.step("total", number if job.attempt == 1 else receipt)
        fail_at_first()

    async def changed_kind(job):
        await (job.step("pause", number) if job.attempt == 1 else job.sleep("pause", 0))
        fail_at_first()

    async def many(job):
        for n in range(9):
            await job.step(f"row-{n}", number)

    async def large(job):
        for n in range(9):
            await job.step(f"page-{n}", lambda: "x" * 8000)

    async def unsendable(job):
        await job.step("lock", asyncio.Lock)

    async def wait_in_step(job):
        await job.step("outer", job.sleep, "inner", 1)

    expected = {
        twice: "'send' is used twice",
        changed_type: "the result of the step 'total'",
        changed_kind: "'pause' was stored by step(), and is now a call of sleep()",
        many: "'row-5' is one more than the 5",
        large: "'page-2' would take the job's journal to",
        unsendable: "the result of the step 'lock'",
        wait_in_step: "sleep('inner') was called inside the step 'outer'",
    }
    cases = list(expected)

    @app.task(retry=Retry(5, backoff=0))
    async def misuse(case: int):
        attempts.append(current_job().attempt)
        await cases[case](current_job())

    async with app.worker():
        for case, text in enumerate(expected.values()):
            with pytest.raises(TaskFailed) as raised:
                await (await misuse.enqueue(case)).result(10)
            assert raised.value.type == "JournalError"
            assert text in raised.value.message
        await until_stats(app, dead=len(cases))
    assert max(attempts) == 2


async def test_a_called_coroutine_in_place_of_a_function_is_refused(app):
    @app.task
    async def mistaken():
        await current_job().step("nap", asyncio.sleep(0))

    assert "takes a function and then its arguments" in await failure_of(app, mistaken)


@pytest.mark.on("sqlite")
async def test_a_direct_call_runs_steps_and_says_that_a_wait_needs_a_worker(app):
    @app.task
    async def order(waits: bool):
        job = current_job()
        await job.emit("dropped")
        if waits:
            await job.sleep("nap", 1)
        return await job.step("total", sum, [1, 2])

    assert await order(False) == 3
    with pytest.raises(RuntimeError, match=r"sleep\('nap'\) needs a worker"):
        await order(True)


@pytest.mark.on("amqp")
async def test_without_a_store_a_step_says_how_to_set_one(app):
    ran = []

    @app.task
    async def order():
        await current_job().step("charge", ran.append, 1)

    failure = await failure_of(app, order)
    assert failure.startswith(f"{ImproperlyConfigured.__name__}: a durable task needs a store")
    assert not ran
