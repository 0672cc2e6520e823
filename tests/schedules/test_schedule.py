"""Declaring schedules. Sending them is in tests/scheduler."""

import asyncio
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

import pytest

from aqworker import App, ImproperlyConfigured, group

BERLIN = ZoneInfo("Europe/Berlin")


def test_a_scheduler_that_starts_in_the_repeated_hour_does_not_repeat_its_tick():
    app = App()
    app.schedule("job", app.task(asyncio.sleep).call(0), cron="30 2 * * *", tz=BERLIN)
    second_time = datetime(2031, 10, 26, 2, 10, fold=1, tzinfo=BERLIN)
    tick = next(app.schedules["job"].ticks_after(second_time.timestamp()))
    assert tick == datetime(2031, 10, 27, 2, 30, tzinfo=BERLIN).timestamp()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "* * *"}, "wrong number of fields"),
        ({"cron": "0 0 31 2 *"}, "bad day-of-month"),
        ({"cron": "@reboot"}, "the names are @hourly"),
        ({"cron": "@daily", "tz": "Europe/Berlim"}, "Did you mean 'Europe/Berlin'"),
        ({"cron": "@daily", "tz": "../etc"}, "must be a time zone"),
        ({"cron": "@daily", "tz": "berlin"}, "Did you mean 'Europe/Berlin'"),
        ({"cron": "@daily", "tz": "EST"}, "such as 'America/New_York'"),
        ({"cron": "TZ=Asia/Tokyo @daily", "tz": "UTC"}, "one zone in cron and another in tz"),
        ({"every": "1d", "tz": "UTC"}, "takes no tz"),
        *(
            ({"every": each}, "write cron=")
            for each in ("*/5 * * * *", "daily", "1 month", "Monday")
        ),
        ({"every": "1M"}, "minutes or months"),
        ({"every": 0}, "at least 0.1 s"),
        ({"every": "often"}, "must be a duration"),
        ({"every": 1, "cron": "@daily"}, "either cron"),
        ({}, "either cron"),
    ],
)
def test_a_bad_schedule_fails_when_it_is_declared(options, cause):
    app = App()
    with pytest.raises(ImproperlyConfigured, match=f"the schedule 'job'.*{cause}"):
        app.schedule("job", app.task(asyncio.sleep).call(0), **options)


def test_a_schedule_needs_a_name_of_its_own_and_a_call():
    app = App()
    task = app.task(asyncio.sleep)
    app.schedule("job", task.call(0), every=1)
    for name, work, cause in [
        ("job", task.call(0), "named 'job' already"),
        ("other", task, "takes a call"),
        ("other", task.options(id="fixed").call(0), "fixed id"),
        ("other", group(task.call(0).then(task.options(eta=datetime.now(UTC)))), "fixed id, eta"),
        ("other", task.options(countdown=9).call(0).then(task.options(expires=5)), "never run"),
    ]:
        with pytest.raises(ImproperlyConfigured, match=cause):
            app.schedule(name, work, every=1)


class PytzZone(tzinfo):
    """As in pytz, its name is in `zone`, and its offset is wrong until it localizes a time."""

    zone = "Europe/Berlin"

    def utcoffset(self, moment):
        return timedelta(minutes=53)


@pytest.mark.parametrize(
    ("options", "first"),
    [
        *(
            ({"cron": "0 9 * * *", "tz": zone}, "07:00")
            for zone in (" europe/berlin", "UTC+2", "gmt+02:00", "+0200", PytzZone())
        ),
        ({"cron": "0 9 * * *", "tz": "UTC-3:30"}, "12:30"),
        ({"cron": "0 9 * * *", "tz": "america/new york"}, "13:00"),
        ({"cron": "CRON_TZ=Europe/Berlin 0 9 * * *"}, "07:00"),
        ({"cron": "TZ='Europe/Berlin'\n0 9 * * *", "tz": BERLIN}, "07:00"),
        *(({"every": each}, "01:00") for each in ("hour", "Every Hour", "@every 1h", "PT1H")),
    ],
)
def test_zones_and_intervals_are_read_as_meant(options, first):
    app = App()
    app.schedule("job", app.task(asyncio.sleep).call(0), **options)
    tick = next(app.schedules["job"].ticks_after(datetime(2031, 7, 1, tzinfo=UTC).timestamp()))
    assert f"{datetime.fromtimestamp(tick, UTC):%H:%M}" == first
