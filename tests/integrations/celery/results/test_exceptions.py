"""The exceptions that a Celery caller gets."""

import asyncio
import sys

import celery.exceptions
import pytest

from aqworker import Reject, Retry, RetryLater
from tests.support.celery_canvas import outcome, start
from tests.support.celery_sample import OutOfStock
from tests.support.celery_tools import meta
from tests.support.waiting import until_letters

pytestmark = pytest.mark.on("redis")

SECRET = "hunter2-is-the-password"


class Shop:
    class Closed(Exception):
        pass


class ApiError(Exception):
    def __str__(self):
        return self.args[0]


async def test_each_way_to_fail_has_its_exception_in_celery(site, app):
    errors = {
        "nested": Shop.Closed("Sunday"),
        "file": FileNotFoundError(2, "gone"),
        "odd": ValueError(object, "x" * 100_000),
        "reject": Reject("no"),
    }

    @app.task(name="raises", executor="thread")
    def raises(which):
        raise errors[which]

    @app.task(name="exits", executor="thread")
    def exits():
        sys.exit(3)

    @app.task(name="soft", soft_time_limit=0.01)
    async def soft():
        await asyncio.Event().wait()

    @app.task(name="hard", time_limit=0.01)
    async def hard():
        await asyncio.Event().wait()

    @app.task(name="impatient", retry=Retry(attempts=2))
    async def impatient():
        raise RetryLater(0)

    async def error_of(*call):
        state, error = await outcome(site, await site.send(*call))
        assert state == "FAILURE"
        return error

    async with site.worker(app, task_unknown_grace=0):
        assert repr(await error_of("raises", "nested")) == "Closed('Sunday')"
        assert type(await error_of("raises", "nested")) is Shop.Closed
        assert (await error_of("raises", "file")).errno == 2
        unsendable, long = (await error_of("raises", "odd")).args
        assert unsendable == "<class 'object'>"
        assert 1000 < len(long) < 10_000
        assert type(await error_of("raises", "reject")) is celery.exceptions.Reject
        assert type(await error_of("raises")) is TypeError
        assert type(await error_of("exits")) is celery.exceptions.WorkerLostError
        assert type(await error_of("soft")) is celery.exceptions.SoftTimeLimitExceeded
        assert type(await error_of("hard")) is celery.exceptions.TimeLimitExceeded
        assert type(await error_of("impatient")) is celery.exceptions.MaxRetriesExceededError
        unknown = await error_of("nobody")
        assert (type(unknown), unknown.args) == (celery.exceptions.NotRegistered, ("nobody",))


async def test_secrets_reach_neither_celery_nor_operators(site, sums, raw_redis, caplog):
    site.settings["result_extended"] = True

    @sums.task(name="log_in", hide_arguments=True)
    async def log_in(password):
        raise OutOfStock(f"{password} is wrong", {"tried": password}, 401)

    @sums.task(name="call")
    async def call():
        raise ApiError("denied", {"Authorization": SECRET})

    async with site.worker(sums):
        hidden = await site.send("log_in", SECRET)
        _, error = await outcome(site, hidden)
        assert error.args == ("<hidden> is wrong", "<hidden>", 401)
        assert SECRET not in repr(await meta(site, hidden.id))
        _, error = await outcome(site, await site.send("call"))
        assert error.args == ("denied", "<hidden>")

        # A step's message holds the arguments of the steps after it.
        await outcome(site, await start(site, site.s("fail") | site.s("log_in", SECRET)))
        mapped = await start(site, celery.canvas.xmap(site.s("log_in"), [SECRET], app=site.app))
        await outcome(site, mapped)
        assert SECRET not in repr(await meta(site, mapped.id))
        letters = [letter.redacted() for letter in await until_letters(sums, 5)]
    assert SECRET not in repr([(each, each.body) for each in letters])
    assert SECRET not in repr(await sums.jobs.list())
    assert SECRET not in caplog.text
