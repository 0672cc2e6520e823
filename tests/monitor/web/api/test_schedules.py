import time

import pytest

from tests.support.dashboard import client_of
from tests.support.waiting import until, until_stats


@pytest.mark.on("sqlite", also=["redis", "postgres"])
async def test_saved_schedules_are_listed_with_no_app_and_no_arguments(app, make_app, echo):
    await app.schedules.save("tenant-7", echo.call("hunter2"), cron="0 9 * * *", tz="Asia/Tokyo")
    async with client_of(make_app()) as client:
        (row,) = (await client.get("/api/schedules")).json()
    assert row.pop("next").endswith("T09:00:00+09:00")
    when = "0 9 * * * (Asia/Tokyo)"
    assert row == {"name": "tenant-7", "kind": "saved", "runs": "echo", "when": when, "last": None}


@pytest.mark.on("redis", "amqp", also=["sqlite", "postgres"])
async def test_a_late_dashboard_learns_what_the_schedulers_send(app, make_app, echo):
    async def page():
        return (await client.get("/api/schedules/page")).json()

    async def answered_page():
        return found if (found := await page())["schedulers"] else None

    async def is_warned():
        return "No scheduler is running" in ((await page())["warning"] or "")

    other = make_app()
    other.schedule("theirs", other.task(name="echo")(echo.function).call(1), cron="0 0 29 2 *")
    app.schedule("ours", echo.call(2), cron="0 0 29 2 *")
    async with client_of(app) as client:
        async with other.scheduler():
            found = await until(answered_page)
        assert (found["warning"], len(found["schedulers"])) == (None, 1)
        ours, theirs = found["schedules"]
        assert "No running scheduler declares 'ours'" in ours["warning"]
        assert (theirs["name"], theirs["warning"], theirs["can_run"]) == ("theirs", None, False)
        await until(is_warned)

        sent = (await client.post("/api/schedules/run", json={"name": "ours"})).json()
        assert (sent["ok"], bool(sent["job"])) == ("Sent ours.", True)
        await until_stats(app, ready=1)
        refused = await client.post("/api/schedules/run", json={"name": "our"})
        assert (refused.status_code, "Did you mean 'ours'" in refused.text) == (400, True)


@pytest.mark.on("sqlite", also=["redis", "postgres"])
async def test_running_now_moves_no_tick_and_respects_a_unique_key(app, make_app, echo):
    await app.schedules.save("sync", echo.options(unique="sync").call(7), cron="0 0 29 2 *")
    before = await app.backend().store.timetable.read(["sync"])
    job = await make_app().schedules.run_now("sync")
    sent = (await job.status()).enqueued_at.timestamp()
    await until(lambda: time.time() > sent + 0.02)
    async with client_of(app) as client:
        again = (await client.post("/api/schedules/run", json={"name": "sync"})).json()
    assert (again["job"], "was not sent again" in again["ok"]) == (job.id, True)
    assert await app.backend().store.timetable.read(["sync"]) == before
    async with app.worker():
        assert await job.result(20) == 7
