import pytest

from aqworker import Failure, TaskFailed
from tests.support import grouped
from tests.support.waiting import until_letters

pytestmark = pytest.mark.on("redis")

TASKS = (grouped.on_loop, grouped.in_thread, grouped.in_pool)


@pytest.fixture
async def app(conf):
    grouped.app.conf.update(**conf)
    async with grouped.app, grouped.app.worker(worker_concurrency=1):
        yield grouped.app


async def test_a_group_is_retried_if_it_holds_a_matching_error_or_retry_later(app):
    for task in TASKS:
        for errors in (
            ["matching"],
            ["other", "matching"],
            ["other", "later"],
            ["requeue", "later"],
        ):
            assert await (await task.enqueue(errors)).result(20) == 2


async def test_a_group_ends_its_job_if_it_holds_a_reject_or_nothing_that_matches(app):
    reasons = {}
    for task in TASKS:
        for errors in (["other"], ["matching", "other", "later", "reject"]):
            job = await task.enqueue(errors)
            with pytest.raises(TaskFailed) as failed:
                await job.result(20)
            assert "ValueError: other" in failed.value.traceback
            reasons[job.id] = ("rejected" if "reject" in errors else "failed", 1)
    letters = await until_letters(app, len(reasons))
    assert {each.id: (each.reason, each.attempt) for each in letters} == reasons


def test_a_groups_failure_names_its_first_real_error():
    nested = ExceptionGroup("outer", [ExceptionGroup("inner", [KeyError("a")]), OSError()])
    assert Failure.of(nested).message.endswith("the first being KeyError: 'a'")
