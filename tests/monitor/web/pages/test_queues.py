import re

import pytest
from playwright.async_api import expect

from aqworker import Limit
from tests.support.browser import MARKUP, PHONE, assert_fits, browsing, confirm, go
from tests.support.waiting import until_stats

pytestmark = [pytest.mark.slow, pytest.mark.libraries]


def tile(page, label):
    return page.locator(".tile", has_text=label).locator("strong")


@pytest.mark.on("redis", also=["postgres", "amqp+store"])
async def test_an_operator_finds_the_queue_that_grows_and_pauses_and_purges_it(app, tasks):
    @app.task(name="export", queue="exports", limit=Limit(rate="1/h"))
    async def export() -> None:
        pass

    tasks.welcome.add("all")
    await app.enqueue_many([tasks.greet.call("all") for _ in range(50)])
    await app.enqueue_many([export.options(fair_by=MARKUP).call() for _ in range(4)])
    async with browsing(app, unauthenticated=True) as page:
        main = page.get_by_role("main")
        exports, default = (main.locator(f"tr[data-key={name}]") for name in ("exports", "default"))
        await expect(tile(page, "Backlog")).to_have_text("54")
        await expect(default).to_contain_text("no worker")

        async with app.worker(queues=["default", "exports"], hostname="w@h"):
            await until_stats(app, "exports", ready=3, unacked=0)
            await app.enqueue_many([export.options(fair_by="small").call() for _ in range(2)])
            await expect(exports).to_contain_text(re.compile(r"5[\d.]+ (s|min)Limit"))
            await expect(default.get_by_role("cell").nth(2)).to_have_text("0")
            await expect(main.locator(".legend", has_text="exports")).to_have_text("exports 5")
            await expect(main.locator(".legend", has_text="default")).to_have_text("default 0")

            await go(page, "Queues")
            await expect(main.get_by_role("heading", level=1)).to_have_text("Queues")
            await expect(exports.get_by_role("img", name="The backlog of exports")).to_be_visible()
            await exports.get_by_role("link", name="exports").click()
            await expect(tile(page, "Backlog")).to_have_text("5")
            await expect(tile(page, "Oldest")).to_have_text(re.compile(r"[1-9][\d.]* (s|min)"))
            for text in (
                "Limit5",
                "w@hrunning",
                f"{MARKUP}fair_byexport30",
                "smallfair_byexport20",
            ):
                await expect(main).to_contain_text(text)
            await page.set_viewport_size(PHONE)
            await assert_fits(page)

            await confirm(page, "Pause")
            await expect(main).to_contain_text("paused5The queue is paused")
            assert (await app.queues.stats())["exports"].paused
            await main.get_by_role("button", name="Purge").click()
            dialog = page.get_by_role("dialog")
            await expect(dialog).to_contain_text(re.compile("deletes 5 tasks.*leaves 0 running"))
            await dialog.get_by_role("button", name="Purge").click()
            await expect(page.get_by_role("status")).to_contain_text(re.compile("Purged 5|Still"))
            await expect(main).to_contain_text("Nothing waits")
            await confirm(page, "Resume")
            await expect(main).not_to_contain_text("paused")


@pytest.mark.on("amqp")
async def test_a_queue_that_the_broker_cannot_list_is_found_by_its_name(app, tasks):
    await tasks.greet.options(queue="stray").enqueue("all")
    await until_stats(app, "stray", ready=1)
    async with browsing(app, at="#/queues", unauthenticated=True) as page:
        main = page.get_by_role("main")
        await expect(main).to_contain_text("RabbitMQ cannot list its queues")
        await main.get_by_label("Search").fill("stray")
        await main.get_by_role("link", name="Look up the queue stray").click()
        await expect(tile(page, "Backlog")).to_have_text("1")
