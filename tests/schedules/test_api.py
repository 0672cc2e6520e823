"""Saving, deleting and listing schedules. Sending them is in tests/scheduler."""

import asyncio
import json
from datetime import timedelta, tzinfo

import pytest

from aqworker import App, Debounce, ImproperlyConfigured, InvalidArgument, PayloadTooLarge
from tests.support.marks import BOTH_STORES
from tests.support.processes import CLUSTER
from tests.support.servers import free_port

pytestmark = pytest.mark.on("sqlite")


class Seasonal(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1)

    def dst(self, moment):
        return timedelta()


@BOTH_STORES
async def test_another_process_lists_what_was_saved_changed_and_deleted(app, make_app, echo):
    await app.schedules.save("b", echo.call(1), every="1h")
    await app.schedules.save("b", echo.call(1), cron="0 9 * * *", tz="Asia/Tokyo", grace="5m")
    await app.schedules.save("a", echo.call(2), every="90 s")
    await app.schedules.save("c", echo.call(3), every=1)
    assert [await app.schedules.delete("c") for _ in range(2)] == [True, False]
    a, b = await make_app().schedules.list()
    assert (a.name, a.every, a.cron, a.grace, a.last) == ("a", 90, None, 3600, None)
    assert (b.name, str(b), b.grace) == ("b", "0 9 * * * (Asia/Tokyo)", 300)
    assert f"{b.next:%H:%M %Z}" == "09:00 JST"


async def test_synchronous_code_can_do_the_same(app, echo):
    def use():
        app.schedules.save_sync("a", echo.call(1), cron="@daily", tz="+05:30")
        listed = [f"{each.next:%H:%M%z}" for each in app.schedules.list_sync()]
        return listed, app.schedules.delete_sync("a"), app.schedules.list_sync()

    assert await asyncio.to_thread(use) == (["00:00+0530"], True, [])


@pytest.mark.parametrize(
    ("name", "terms", "cause"),
    [
        ("a", {}, "either cron or every"),
        ("a", {"cron": "61 * * * *"}, "'a': cron"),
        ("a", {"cron": "@daily", "tz": "Asia/Tokio"}, "'a': tz"),
        ("a", {"cron": "@daily", "tz": Seasonal()}, "Give the zone's name"),
        ("", {"every": 1}, "1 to 200 bytes"),
        ("é" * 101, {"every": 1}, "1 to 200 bytes"),
        (7, {"every": 1}, "must be a str"),
    ],
)
async def test_bad_terms_raise_and_save_nothing(app, echo, name, terms, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        await app.schedules.save(name, echo.call(1), **terms)
    assert await app.schedules.list() == []


async def test_work_that_could_not_be_sent_is_refused_at_once(app, make_app, echo):
    for work, error, cause in [
        (echo, ImproperlyConfigured, "takes a call"),
        (echo.options(id="x").call(1), ImproperlyConfigured, "fixed id"),
        (echo.options(debounce=Debounce("k", 1)).call(1), ImproperlyConfigured, "have debounce"),
        (make_app().task(asyncio.sleep).call(0), ImproperlyConfigured, "another app's"),
        (echo.options(priority=3).call(1), (InvalidArgument, ImproperlyConfigured), "priorit"),
    ]:
        with pytest.raises(error, match=cause):
            await app.schedules.save("a", work, every=1)
    app.conf.max_message_size = 10_000
    with pytest.raises(PayloadTooLarge):
        await app.schedules.save("a", echo.call("x" * 6000).then(echo.call("x" * 6000)), every=1)
    assert await app.schedules.list() == []


async def test_a_declared_name_cannot_be_saved_or_deleted(app, echo):
    app.schedule("nightly", echo.call(1), cron="@daily")
    with pytest.raises(ImproperlyConfigured, match=r"'nightly' is declared with app\.schedule"):
        await app.schedules.save("nightly", echo.call(2), every=1)
    with pytest.raises(ImproperlyConfigured, match="Remove the declaration"):
        await app.schedules.delete("nightly")


async def test_a_scheduler_does_not_start_until_a_saved_namesake_is_deleted(app, make_app, echo):
    app.schedule("nightly", echo.call(1), cron="@daily")
    earlier = make_app()
    await earlier.schedules.save("nightly", earlier.task(asyncio.sleep).call(0), every=1)
    with pytest.raises(ImproperlyConfigured, match=r"app\.schedules\.delete\('nightly'\)"):
        await app.scheduler().__aenter__()
    assert await app.schedules.delete("nightly")
    async with app.scheduler() as scheduler:
        assert [each.as_row()["kind"] for each in await scheduler.status()] == ["declared"]


async def test_rabbitmq_alone_says_how_to_set_a_store_without_connecting():
    app = App(broker=f"amqp://127.0.0.1:{free_port()}")
    schedules, call = app.schedules, app.task(asyncio.sleep).call(0)
    for asking in (schedules.save("a", call, every=1), schedules.delete("a"), schedules.list()):
        with pytest.raises(ImproperlyConfigured, match=r"saved schedule needs a store.*store="):
            await asking


@pytest.mark.on("redis", also=["sqlite", "postgres"])
async def test_the_command_line_lists_and_deletes_them(app, echo, cli):
    await app.schedules.save("tenant\x1b[2J 7", echo.call(1), every="1h")
    (row,) = json.loads((await cli("-A", CLUSTER, "schedules", "--json")).stdout)
    assert (row["name"], row["kind"], row["when"]) == ("tenant\x1b[2J 7", "saved", "every 3600 s")
    listing = await cli("-A", CLUSTER, "schedules")
    assert "tenant\\u001b[2J 7" in listing.stdout
    assert "No scheduler is running" in listing.stderr
    await cli("-A", CLUSTER, "schedules", "--delete", row["name"])
    again = await cli("-A", CLUSTER, "schedules", "--delete", row["name"], status=2)
    assert "no saved schedule is named" in again.stderr
    assert "Traceback" not in again.stderr


async def test_a_long_interval_is_listed_in_full(app, echo):
    await app.schedules.save("fortnightly", echo.call(1), every="14d")
    assert [str(each) for each in await app.schedules.list()] == ["every 1209600 s"]
