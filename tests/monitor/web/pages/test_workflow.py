import asyncio

import pytest
from playwright.async_api import expect

from aqworker import StepFailure, current_job, group
from tests.support.browser import MARKUP, PHONE, assert_fits, browsing, confirm, visit
from tests.support.dashboard import client_of
from tests.support.waiting import until_letters, until_state

pytestmark = [pytest.mark.slow, pytest.mark.libraries]


@pytest.mark.on("redis", also=["amqp+store", "postgres", "sqlite"])
async def test_a_late_dashboard_resumes_signals_and_revokes(app, tasks):
    @app.task(name="shop.tasks.join")
    async def join(greetings: list[str]) -> str:
        return " and ".join(greetings)

    @app.task(name="shop.tasks.alert")
    async def alert(failure: StepFailure) -> None:
        pass

    @app.task(name="shop.tasks.order")
    async def order() -> int:
        job = current_job()
        await job.step(MARKUP, lambda: MARKUP)
        await job.run("greet all", group(greet.call("ann"), greet.call("cy")))
        return await job.wait_for("paid", int, timeout="1d")

    def nodes(state):
        return main.locator(f".node.{state}")

    greet = tasks.greet
    tasks.welcome.update(("ann", "cy"))
    members = group(greet.call(name) for name in ("ann", MARKUP, *11 * ["cy"]))
    async with app.worker():
        failed = await greet.call("ann").then(members).then(join).on_error(alert).enqueue()
        waiting = await order.enqueue()
        held = await tasks.hold.call().then(greet.call("ann")).enqueue()
        await asyncio.gather(until_letters(app), until_state(waiting, "WAITING"))

        async with browsing(app, at=f"#/task?id={failed.id}", unauthenticated=True) as page:
            main, dialog = page.get_by_role("main"), page.get_by_role("dialog")
            title = main.get_by_role("heading", level=1)
            await main.get_by_role("link", name="Workflow").click()
            await expect(nodes("failed")).to_contain_text(f"ValueError: unwelcome: {MARKUP}")
            await expect(nodes("never-ran")).to_contain_text("join")
            await expect(main.locator(".group .tally")).to_have_text("1 failed12 succeeded")
            await expect(main.locator(".handler .succeeded.node")).to_contain_text("alert")
            await main.get_by_role("link", name="Next").click()
            await expect(main).to_contain_text("Members 13 to 13 of 13")
            await page.go_back()
            await nodes("failed").get_by_role("link").click()
            await main.get_by_role("link", name="Workflow").click()
            await expect(main.locator(".node[aria-current]")).to_contain_text("failed")
            tasks.welcome.add(MARKUP)
            await confirm(page, "Resume")
            await expect(title).to_have_text("Workflow succeeded")
            await expect(main.locator(".summary")).to_contain_text(f"{failed.id}.1Resumed from")
            await expect(nodes("succeeded").filter(has_text="kept")).to_have_count(12)

            await page.set_viewport_size(PHONE)
            await visit(page, f"#/workflow?id={waiting.id}")
            await expect(nodes("waiting")).to_contain_text("wait_for paidwaiting until")
            await expect(nodes("succeeded").first).to_contain_text(f"step {MARKUP}")
            await expect(main.locator(".work .group .node.succeeded")).to_have_count(2)
            await assert_fits(page)
            await main.get_by_role("button", name="Signal").click()
            await expect(dialog.get_by_label("Name")).to_have_value("paid")
            for typed in "seven", " 7 ":
                await dialog.get_by_label("Value").fill(typed)
                await dialog.get_by_role("button", name="Send").click()
                if typed == "seven":
                    await expect(dialog.get_by_role("alert")).to_contain_text("must be JSON")
                    await expect(dialog.get_by_label("Value")).to_have_value(typed)
            assert await waiting.result(20) == 7
            await expect(main).to_contain_text("journal is gone")
            await expect(nodes("succeeded")).to_have_count(2)

            await visit(page, f"#/workflow?id={held.id}")
            await expect(nodes("running")).to_contain_text("3 of 4")
            await expect(nodes("not-reached")).to_contain_text("greet")
            await confirm(page, "Revoke")
            await expect(nodes("never-ran")).to_contain_text("greet")
            await expect(nodes("running")).to_contain_text("hold")
            await confirm(page, "Terminate")
            await expect(nodes("revoked")).to_contain_text("hold")
            await expect(title).to_have_text("Workflow revoked")
            await expect(main.get_by_role("button")).to_have_count(0)

    async with client_of(app, unauthenticated=True, read_only=True) as client:
        for path in "workflow/resume", "workflow/revoke", "signal":
            assert (await client.post(f"/api/{path}", json={"id": held.id})).status_code == 403
        for query, status in ("id=nobody", 404), ("id=", 400), (f"id={held.id}&pages=x", 400):
            assert (await client.get(f"/api/workflow?{query}")).status_code == status


@pytest.mark.on("amqp")
async def test_without_a_store_the_page_says_what_it_needs(app):
    async with browsing(app, at="#/workflow?id=7", unauthenticated=True) as page:
        await expect(page.get_by_role("main")).to_contain_text("Set store='redis://")
