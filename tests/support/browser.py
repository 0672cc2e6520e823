"""A dashboard in a real browser."""

import asyncio
import contextlib
import shutil

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect
from starlette.applications import Starlette
from starlette.routing import Mount

from aqworker.runtime.ports import listen
from tests.support.servers import free_port

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
WIDE = {"width": 1400, "height": 900}
PHONE = {"width": 390, "height": 800}

_LEAN = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]

expect.set_options(timeout=20_000)


@contextlib.asynccontextmanager
async def browsing(app, *, at="", viewport=WIDE, **options):
    """Open a dashboard that is mounted under a path, `at` a route such as "#/tasks".

    The page may load nothing from elsewhere, and may raise no error.
    """
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not installed. Get it with `sudo apt-get install chromium`")
    dashboard, port, troubles = app.dashboard(**options), free_port(), []
    site = Starlette(routes=[Mount("/admin/queue", dashboard)])
    server = uvicorn.Server(uvicorn.Config(site, log_config=None, ws="none"))
    serving = asyncio.create_task(server.serve([listen("127.0.0.1", port)]))
    url = f"http://127.0.0.1:{port}/admin/queue"
    try:
        async with dashboard, async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=chromium, args=_LEAN)
            page = await browser.new_page(viewport=viewport)
            page.on("pageerror", lambda error: troubles.append(error))
            page.on("dialog", lambda dialog: troubles.append(dialog))
            page.on("request", lambda sent: sent.url.startswith(url) or troubles.append(sent))
            await page.goto(f"{url}/{at}" if at else url)
            yield page
            await browser.close()
    finally:
        server.should_exit = True
        await serving
    assert not troubles


async def go(page, name):
    await page.get_by_role("navigation").get_by_role("link", name=name).click()


async def confirm(page, verb, opener=None):
    await page.get_by_role("main").get_by_role("button", name=opener or verb).first.click()
    await page.get_by_role("dialog").get_by_role("button", name=verb).click()


async def visit(page, route):
    """Go to a route, such as "#/task?id=7"."""
    await page.evaluate("route => { location.hash = route }", route)


async def assert_fits(page):
    """Nothing makes the page scroll sideways. A table may, within its card."""
    spill = "all => all.map(each => each.scrollWidth - each.clientWidth)"
    assert not any(await page.locator("html, #app, aside, nav, main").evaluate_all(spill))


async def screenshots(page, stem):
    """Save the whole page as STEM-wide.png and STEM-phone.png, to look at."""
    before = page.viewport_size
    hidden = "all => Math.max(...all.map(each => each.scrollHeight - each.clientHeight))"
    for name, size in (("wide", WIDE), ("phone", PHONE)):
        await page.set_viewport_size(size)
        more = await page.locator("#app, main").evaluate_all(hidden)
        await page.set_viewport_size(size | {"height": min(size["height"] + more, 1800)})
        await page.screenshot(path=f"{stem}-{name}.png")
    await page.set_viewport_size(before)
