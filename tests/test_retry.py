import asyncio

import pytest

from aqworker import ImproperlyConfigured, Retry, RetryLater, TaskFailed, current_job


def test_backoff_doubles_up_to_its_cap_and_jitter_only_shortens_it():
    steady = Retry(backoff=2, max_backoff=10, jitter=False)
    assert [steady.delay_after(n) for n in (1, 2, 3, 4, 5000)] == [2, 4, 8, 10, 10]
    jittered = {Retry(backoff=2).delay_after(2) for _ in range(50)}
    assert len(jittered) > 1
    assert 2 <= min(jittered) <= max(jittered) <= 4


@pytest.mark.parametrize("options", [{"attempts": 0}, {"on": "OSError"}, {"backoff": -1}])
def test_a_bad_retry_policy_is_named(options):
    with pytest.raises(ImproperlyConfigured, match=f"Retry: {next(iter(options))}"):
        Retry(**options)


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("grouped", [False, True])
async def test_retry_later_can_be_capped_alone_and_ends_with_its_cause(app, grouped):
    last = []

    async def call_api():
        try:
            raise ConnectionError("429")
        except ConnectionError as error:
            raise RetryLater(0) from error

    @app.task(retry=Retry(attempts=3, on=RetryLater))
    async def poll(broken: bool):
        last.append(current_job().is_last_attempt)
        assert not broken
        async with asyncio.TaskGroup() as tasks:
            if grouped:
                tasks.create_task(call_api())
        await call_api()

    async with app.worker():
        with pytest.raises(TaskFailed, match="with ConnectionError: 429") as failed:
            await (await poll.enqueue(False)).result(20)
        assert "in call_api" in failed.value.traceback
        assert last == [False, False, True]
        with pytest.raises(TaskFailed, match="AssertionError"):
            await (await poll.enqueue(True)).result(20)
        assert len(last) == 4


@pytest.mark.on("sqlite")
async def test_an_attempt_is_the_last_if_its_job_expires_before_the_retry(app):
    @app.task(retry=Retry(attempts=3, backoff="4h"))
    async def is_last() -> bool:
        return current_job().is_last_attempt

    async with app.worker():
        for expires, expected in [("1h", True), ("3h", False)]:
            assert await (await is_last.options(expires=expires).enqueue()).result(20) is expected
