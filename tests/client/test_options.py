"""The options of a call, as programs compute them and as people type them."""

import asyncio
import time
from datetime import UTC, date, datetime, timedelta
from enum import IntEnum
from uuid import UUID

import numpy as np
import pytest

from aqworker import App, InvalidArgument, Limit, Queue, TaskRevoked, group
from aqworker.client.options import NO_OPTIONS


@pytest.fixture
def aqworker_app():
    return App(task_queues=[Queue("default", priorities=3)])


@pytest.fixture
def echo(aqworker_app):
    async def echo(value: object = None) -> object:
        return value

    return aqworker_app.task(echo, limit=Limit(concurrency=5))


def from_now(**duration):
    return datetime.now(UTC) + timedelta(**duration)


async def test_a_start_that_has_passed_means_now(harness, echo):
    starts = [{"countdown": each} for each in (-0.2, "-1h", timedelta(seconds=-3))]
    starts += [{"eta": from_now(hours=-1), "expires": 60}, {"eta": "2020-01-31 09:00:00 UTC"}]
    jobs = [await echo.options(**each).enqueue(1) for each in starts]
    await harness.drain()
    assert await asyncio.gather(*(job.result(0) for job in jobs)) == [1] * len(starts)


async def test_an_expiry_that_has_passed_ends_the_job_and_does_not_fail_the_sender(harness, echo):
    for expires in (-0.2, from_now(seconds=-1), "2020-01-31T09:00Z"):
        job = await echo.options(expires=expires).enqueue()
        await harness.drain()
        with pytest.raises(TaskRevoked, match="expired"):
            await job.result(0)


@pytest.mark.parametrize(
    ("start", "expires"),
    [
        ({"countdown": 2}, 1),
        ({"countdown": "1h"}, "60 min"),
        ({"countdown": "2 days"}, from_now(days=1)),
        ({"countdown": 2}, from_now(days=-1)),
        ({"eta": from_now(days=1)}, "1h"),
        ({"eta": from_now(days=2)}, from_now(days=1)),
    ],
    ids=range(6),
)
def test_a_job_that_would_expire_before_its_start_is_refused(echo, start, expires):
    for build in (
        lambda: echo.options(**start, expires=expires),
        lambda: echo.call().options(**start).options(expires=expires),
        lambda: echo.options(expires=expires).call().options(**start),
    ):
        with pytest.raises(InvalidArgument, match=r"could never run.*counts from the enqueue"):
            build()


async def test_a_step_that_would_expire_during_earlier_delays_is_refused(harness, echo):
    later = echo.options(countdown=6)
    for before in (later.call().then(later), group(echo.call(), later.call()).then(later)):
        with pytest.raises(InvalidArgument, match="echo could never run: it waits 12 s"):
            await before.then(echo.options(expires=10)).enqueue()
    assert not harness.enqueued()
    await group(later.call(), later.call()).then(echo.options(expires=10)).enqueue()


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"countdown": time.time() + 60}, "looks like a Unix timestamp"),
        ({"expires": int(time.time()) + 60}, "looks like a Unix timestamp"),
        ({"countdown": from_now(hours=1)}, "use 'eta'"),
        ({"countdown": "2030-01-31T09:00Z"}, "use 'eta'"),
        ({"eta": timedelta(hours=1)}, "use 'countdown'"),
        ({"eta": time.time()}, r"fromtimestamp\(timestamp, UTC\)"),
        ({"eta": "2030-01-31 09:00"}, "has no time zone"),
        ({"expires": "2030-01-31"}, "has no time zone"),
        ({"eta": "31/01/2030"}, "such as '2030-01-31T09:00Z'"),
        ({"eta": date(2030, 1, 31)}, "must be a date and time"),
        ({"priority": True}, "whole number from 0 to 9"),
    ],
    ids=range(11),
)
def test_a_time_of_the_wrong_kind_is_refused_with_what_to_write(echo, options, advice):
    with pytest.raises(InvalidArgument, match=advice):
        echo.options(**options)


async def test_options_may_be_text_or_other_libraries_numbers(harness, echo):
    level = IntEnum("Level", "LOW HIGH")
    stamps = {"row": np.int64(7), "score": np.float64(0.5), "level": level.HIGH}
    await echo.options(
        eta="2090-01-31T10:00+01:00", stamps=stamps, priority=level.HIGH, limit_key=np.int64(7)
    ).enqueue()
    (job,) = harness.enqueued()
    assert abs(job.eta - datetime(2090, 1, 31, 9, tzinfo=UTC)) < timedelta(milliseconds=1)
    assert job.stamps == {"row": 7, "score": 0.5, "level": 2}


@pytest.mark.parametrize("option", ["id", "unique", "limit_key"])
@pytest.mark.parametrize("key", [7, UUID(int=7)])
def test_an_integer_or_a_uuid_stands_for_its_text(option, key):
    assert getattr(NO_OPTIONS.merged({option: key}), option) == str(key)


def test_another_queues_name_for_an_option_points_to_ours():
    with pytest.raises(InvalidArgument, match="Did you mean 'countdown'"):
        NO_OPTIONS.merged({"delay": 1})


def test_an_id_cannot_name_one_of_the_stores_own_entries(echo):
    with pytest.raises(InvalidArgument, match="'id' must not begin with a zero byte"):
        echo.options(id="\0unique:key")
