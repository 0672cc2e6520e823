import asyncio
import re

import pytest
from playwright.async_api import expect

from aqworker import TaskRevoked
from tests.support.browser import MARKUP, browsing, confirm, go
from tests.support.orders import fail_order

pytestmark = [pytest.mark.slow, pytest.mark.libraries]


async def test_an_operator_finds_a_failure_replays_it_and_stops_a_task(app, tasks):
    async with app.worker(), browsing(app, unauthenticated=True) as page:
        main = page.get_by_role("main")
        await go(page, "Tasks")
        await expect(main).to_contain_text("No task yet")

        await tasks.greet.enqueue(MARKUP)
        await expect(main.get_by_role("row").last).to_contain_text(f"failed('{MARKUP}',)")
        await main.get_by_role("link", name="greet").click()
        error = main.locator("pre").first
        await expect(error).to_contain_text("Traceback (most recent call last)")
        await expect(error).to_contain_text(f"ValueError: unwelcome: {MARKUP}")
        await expect(main.locator("img, b")).to_have_count(0)

        tasks.welcome.add(MARKUP)
        running = await tasks.hold.enqueue()
        await go(page, "Dead letters")
        await confirm(page, "Replay")
        await expect(main).to_contain_text("No dead letters")
        await go(page, "Tasks")
        await expect(main).to_contain_text(f"'hello {MARKUP}'")

        await page.get_by_label("Search").fill("HOLD")
        await expect(main.get_by_role("row")).to_have_count(2)
        await main.get_by_role("link", name="hold").click()
        await expect(main).to_contain_text("3 of 4 nearly there")
        await confirm(page, "Terminate")
        await expect(main).to_contain_text("It was stopped while it ran")
        with pytest.raises(TaskRevoked):
            await running.result(10)


@pytest.mark.on("sqlite")
async def test_a_waiting_job_shows_its_signal_as_text_and_can_be_revoked(app, tasks):
    async with app.worker(), browsing(app, unauthenticated=True) as page:
        main = page.get_by_role("main")
        await go(page, "Tasks")
        await main.get_by_role("link", name="Suspended").click()
        job = await tasks.listen.enqueue(MARKUP)
        await expect(main.get_by_role("row").last).to_contain_text(f"signal “{MARKUP}” until")
        await main.get_by_role("link", name="listen").click()
        await expect(main).to_contain_text(f"Waits forsignal “{MARKUP}”")
        await expect(main.locator("img, b")).to_have_count(0)
        await confirm(page, "Revoke")
        with pytest.raises(TaskRevoked):
            await job.result(20)


@pytest.mark.on("redis", also=["sqlite", "postgres", "amqp+store", "amqp"])
async def test_an_order_that_failed_before_the_dashboard_started_is_found_and_read(
    app, make_app, kind
):
    job = await fail_order(app)
    async with browsing(make_app(), at="#/tasks", unauthenticated=True) as page:  # it has no tasks
        main = page.get_by_role("main")
        await page.get_by_label("Search").fill("ORDER-4712")
        await expect(main).to_contain_text("No task matches")
        await page.get_by_label("Search").fill("ORDER-4711 declined")
        await expect(main.get_by_role("row")).to_have_count(2)
        if kind == "amqp":
            await expect(main).to_contain_text("With no store, only dead letters")
        await main.get_by_role("link", name="shop.billing.charge").click()
        for text in (
            f"Id{job.id}",
            "Queuedefault",
            "Attempt2",
            "night@shift",
            "TimeoutError: the bank is slow",
            'raise ValueError("the card is declined")',
            "'sku': 'sku-99'",
            "'id': 'order-4711'",
        ):
            await expect(main).to_contain_text(text)
        await main.get_by_role("link", name="Dead letter").click()
        await expect(main.get_by_role("heading", name="Dead letters")).to_be_visible()
        await expect(main).to_contain_text("the card is declined")


@pytest.mark.on("sqlite", also=["redis", "postgres"])
async def test_the_list_is_paged_filtered_and_searched_in_slices(app, tasks, monkeypatch):
    async def lists(newest, count):
        await expect(rows.first).to_contain_text(f"('{newest}',)")
        await expect(rows).to_have_count(count)

    await tasks.listen.options(queue="mail", countdown=3600).enqueue("later")
    for number in range(205):
        await tasks.greet.enqueue(f"n{number}")  # one by one, so that no two have the same time
    async with browsing(app, at="#/tasks", unauthenticated=True) as page:
        main, rows = page.get_by_role("main"), page.locator("tbody tr")
        await lists("n204", 100)
        for step, newest, count in ("Older", "n104", 100), ("Older", "n4", 6):
            await main.get_by_role("link", name=step).click()
            await lists(newest, count)
        await page.reload()
        await lists("n4", 6)
        await main.get_by_role("link", name="Newer").click()
        await lists("n104", 100)

        later_slices = asyncio.Queue()
        with monkeypatch.context() as patch:
            patch.setattr("aqworker.monitor.web.api.jobs.SLICE", 0.001)
            await page.route(re.compile("q=greet.*before="), later_slices.put, times=1)
            await main.get_by_label("Search").fill("greet")
            held = await asyncio.wait_for(later_slices.get(), 20)
            await expect(main).to_contain_text("The search goes on.")
        await held.continue_()
        await lists("n204", 100)

        await main.get_by_role("link", name="Delayed").click()
        await expect(main).to_contain_text("No task matches")
        await main.get_by_label("Search").fill("")
        await lists("later", 1)
        for name, value in ("Task", "listen"), ("Queue", "mail"):
            await main.get_by_label(name, exact=True).select_option(value)
            await expect(page).to_have_url(re.compile(f"{name.lower()}={value}"))
        await main.get_by_role("link", name="All", exact=True).click()
        await expect(main.locator("[aria-current]")).to_have_text("All")
        await expect(main.locator("[aria-busy]")).to_have_count(0)
        await lists("later", 1)
        for until, outcome in ("soon", "until must be"), ("2020-01-31 9:00", "No task matches"):
            await main.get_by_label("Until").fill(until)
            await page.keyboard.press("Enter")
            await expect(main).to_contain_text(outcome)
