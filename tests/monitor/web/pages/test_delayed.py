import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP, PHONE, assert_fits, browsing, confirm

pytestmark = [pytest.mark.slow, pytest.mark.libraries]


@pytest.mark.on("redis", also=["postgres", "amqp"])
async def test_an_operator_pages_to_the_last_delayed_task_and_revokes_it_with_no_worker(
    app, tasks, kind
):
    app.conf.task_queues = ["mail"]
    await app.enqueue_many(
        [tasks.greet.options(countdown=600 + n).call(f"n{n}") for n in range(130)]
    )
    await tasks.greet.options(countdown="1d", queue="mail").enqueue(f"{MARKUP} order 4711")
    async with browsing(app, at="#/delayed", unauthenticated=True) as page:
        main = page.get_by_role("main")
        rows = main.locator("tbody tr")
        await expect(rows).to_have_count(100)
        await expect(main).to_contain_text(
            "RabbitMQ cannot count" if kind == "amqp" else "131 tasks"
        )
        await main.get_by_role("link", name="Later").click()
        await expect(rows).to_have_count(31)
        await expect(rows.last).to_contain_text(MARKUP)
        await main.get_by_role("link", name="Sooner").click()
        await expect(rows.first).to_contain_text("'n0'")

        await main.get_by_label("Queue").select_option("mail")
        await expect(rows).to_have_count(1)
        await main.get_by_label("Queue").select_option("")
        await expect(rows).to_have_count(100)
        await main.get_by_label("Search").fill(" ORDER 4711")
        await expect(main).to_contain_text("1 found")
        await expect(rows).to_have_count(1)
        await confirm(page, "Revoke")
        await expect(rows).to_contain_text("revoked")
        await page.reload()
        await expect(rows).to_contain_text("revoked")
        await page.set_viewport_size(PHONE)
        await assert_fits(page)
