"""Declaring and calling batch tasks. What a worker does is in tests/worker/run/batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import pytest

from aqworker import (
    App,
    ImproperlyConfigured,
    InvalidArgument,
    JournalError,
    Limit,
    TaskFailed,
    TaskSet,
    current_job,
)
from tests.support.marks import ANY_STORE
from tests.support.waiting import results


@dataclass
class Event:
    number: int


async def takes_events(events: list[Event]) -> None: ...
async def takes_nothing() -> None: ...
async def takes_one(event: Event) -> None: ...
async def takes_more(events: list[Event], table: str) -> None: ...
async def returns_one(events: list[Event]) -> int: ...


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (takes_events, {"limit": Limit(concurrency=1)}, "cannot have a Limit"),
        (takes_events, {"acks_late": False}, "cannot have acks_late=False"),
        (takes_events, {"size": 0}, "size must be a whole number of 1 or more"),
        (takes_events, {"size": 10_001}, "size must be at most 10,000"),
        (takes_events, {"wait": -1}, "wait must be a duration"),
        (takes_events, {"wait": None}, "wait must be a duration"),
        (takes_events, {"wait": "1h"}, "wait must be at most 10 minutes"),
        (takes_nothing, {}, "takes a list of items"),
        (takes_one, {}, "'event' must be a list"),
        (takes_more, {}, "nothing would fill 'table'"),
        (returns_one, {}, "must return None, or a list"),
    ],
)
def test_a_wrong_declaration_raises_with_its_cause(function, options, cause):
    with pytest.raises(ImproperlyConfigured, match=f"{function.__name__}.*{cause}"):
        App().batch_task(**{"size": 10, "wait": 1} | options)(function)


def test_a_call_takes_one_item_of_the_annotated_type():
    record = App().batch_task(takes_events, size="1,000", wait=" 5 S ")
    record.call(Event(1))
    for wrong in ([[Event(1)]], [1], [], [Event(1), Event(2)]):
        with pytest.raises(InvalidArgument, match=r"one item of .*events"):
            record.call(*wrong)


async def test_a_direct_call_takes_the_list_and_has_a_job_for_each_item():
    @App().batch_task(size=10, wait=1)
    async def keys(events: Sequence[Event]) -> list[str]:
        assert [job.args[0] for job in current_job().batch] == events
        with pytest.raises(JournalError, match=r"current_job\(\).batch"):
            current_job().idempotency_key("insert")
        return [job.idempotency_key("insert") for job in current_job().batch]

    assert len(set(await keys([Event(1), Event(2)]))) == 2
    assert await keys([]) == []


@ANY_STORE
async def test_durable_methods_fail_with_the_cause(app):
    tasks = TaskSet()

    @tasks.batch_task(size=1, wait=0)
    async def nap(events: list[Event]) -> None:
        await current_job().batch[0].sleep("nap", 1)

    app.include(tasks)
    async with app.worker():
        with pytest.raises(TaskFailed, match="is a batch task, which cannot use step"):
            await (await nap.enqueue(Event(1))).result(10)


@pytest.mark.on("redis", "postgres", also=["amqp+store"])
async def test_only_the_calls_of_a_transaction_that_commits_join_a_batch(database, app, db, ran):
    @app.batch_task(size=2, wait="1m")
    async def record(events: list[Event]) -> None:
        ran.append(sorted(each.number for each in events))

    async with app.worker():
        await (undone := db.transaction()).start()
        await record.options(transaction=db).enqueue(Event(0))
        await undone.rollback()
        async with db.transaction():
            jobs = [await record.options(transaction=db).enqueue(Event(n)) for n in (1, 2)]
        await results(jobs)
    assert ran == [[1, 2]]
