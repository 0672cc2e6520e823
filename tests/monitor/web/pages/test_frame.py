"""What all pages share: signing in, standing still, refusals, and the phone's layout."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.support.browser import PHONE, assert_fits, browsing, confirm, go, visit

pytestmark = [pytest.mark.slow, pytest.mark.libraries, pytest.mark.on("sqlite")]


async def test_an_operator_signs_in_holds_the_view_still_and_signs_out(app, tasks):
    async def sign_in(token):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")

    async with browsing(app, at="#/tasks", token="sesame") as page:
        body, main = page.locator("body"), page.get_by_role("main")
        for wrong in ("sesame€", "ses ame", "sesame\u200b", "sesame!"):
            await sign_in(wrong)
            await expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
            await expect(page.get_by_label("Token")).to_have_value(wrong)
        await page.evaluate("sessionStorage[`aqworker-token:${location.pathname}`] = 'stale'")
        await page.reload()
        await expect(body).to_contain_text("The token has changed")
        await expect(body).not_to_contain_text("wrong")
        await sign_in("  sesame ")
        await expect(main).to_contain_text("No task yet")

        await page.get_by_role("button", name="Freeze view").click()
        await expect(body).to_contain_text("This view is frozen at")
        await tasks.greet.enqueue("meanwhile")
        await page.get_by_role("button", name="Go live").click()
        await main.get_by_role("link", name="greet").hover()
        await expect(body).to_contain_text("Held still while you point at a row")
        await main.get_by_role("heading").hover()
        await expect(body).not_to_contain_text("Held still")

        held = asyncio.Queue()
        await page.route("**/api/jobs?*", held.put)
        slow = await asyncio.wait_for(held.get(), 20)
        await expect(body).to_contain_text("Loading…")
        assert held.empty()
        await slow.continue_()
        await page.unroute("**/api/jobs?*")

        await page.get_by_role("button", name="Sign out").click()
        await expect(body).not_to_contain_text("meanwhile")
        await page.reload()
        await expect(page.get_by_label("Token")).to_be_focused()
        await expect(body).not_to_contain_text("The token has changed")


async def test_on_a_phone_all_is_in_reach_and_a_refusal_leaves_the_controls(app):
    @app.task(name="photos.tasks.thumbnails.make_thumbnail")
    async def make_thumbnail(path: str) -> None: ...

    job = await make_thumbnail.enqueue("x" * 300)
    async with browsing(app, at="#/tasks", viewport=PHONE, unauthenticated=True) as page:
        main, search = page.get_by_role("main"), page.get_by_label("Search")
        name = main.get_by_role("link", name="make_thumbnail")
        await expect(name).to_be_in_viewport(ratio=1)
        menu = await page.get_by_role("navigation").get_by_role("link").all()
        assert len(menu) == 7
        for entry in menu:
            await expect(entry).to_be_in_viewport(ratio=1)
        await assert_fits(page)

        await search.focus()
        await page.keyboard.insert_text("x" * 600)
        await expect(main).to_contain_text("A search takes at most 500 characters")
        await expect(main).to_contain_text("No task matches")
        await visit(page, f"#/tasks?q={'y' * 600}")
        await expect(main).to_contain_text("This cannot be shown")
        await search.fill("xxx")
        await name.click()
        await expect(main).to_contain_text(job.id)
        await assert_fits(page)

        await page.route("**/api/revoke", lambda sent: sent.abort(), times=1)
        await confirm(page, "Revoke")
        await expect(page.get_by_role("dialog")).to_contain_text("server does not answer")
        await page.get_by_role("dialog").get_by_role("button", name="Revoke").click()
        await expect(toast := page.get_by_role("status")).to_contain_text("Revoked")
        content, below = await page.locator("#app").bounding_box(), await toast.bounding_box()
        assert content["y"] + content["height"] <= below["y"]
        await go(page, "Tasks")
        await expect(main.get_by_role("row").last).to_contain_text("revoked")
