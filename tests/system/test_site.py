"""`make docs` builds the manual as a site that is complete, searchable and works offline."""

import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from playwright.async_api import async_playwright, expect

import aqworker
import aqworker.testing
from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.libraries]

EXPORTED = [
    f"{package.__name__}.{name}"
    for package in (aqworker, aqworker.testing)
    for name in package.__all__
]
REACHED = [
    "Queues.purge",
    "DeadLetters.replay",
    "Events.subscribe",
    "Worker.stop",
    "Scheduler.status",
    "Schedules.save",
    "Dashboard",
    "Deferred",
    "BroadcastOptions.timeout",
    "Subscription.error",
]
INTERNAL = [
    "Client",
    "Backend",
    "Message",
    "App.backend",
    "Task.spec",
    "Worker.parts",
    "Subscription.on_lost",
    "AsyncTask.spec",
]


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_api_page_and_the_search_index_have_every_public_name_and_no_internal_one(site):
    headings = set(re.findall(r'<h\d id="([\w.]+)"', (site / "api.html").read_text()))
    index = json.loads((site / "search/search_index.json").read_text())["docs"]
    indexed = {each["location"].removeprefix("api.html#") for each in index}
    for names in (headings, indexed):
        assert not set(EXPORTED) - names
        shown = [end for end in REACHED + INTERNAL if any(n.endswith(f".{end}") for n in names)]
        assert shown == REACHED


def test_every_public_name_and_member_has_a_docstring():
    entries = runpy.run_path(str(ROOT / "docs/hooks/api_reference.py"))["public_api"]()
    parts = {entry.path: entry.definition for entry in entries} | {
        f"{entry.path}.{name}": member
        for entry in entries
        for name, member in entry.members().items()
        if name != "__init__"  # the class's docstring describes it
    }
    assert parts.keys() > {*EXPORTED, "aqworker.App.task"}
    assert [path for path, part in parts.items() if not part.docstring] == []


async def test_a_reader_can_browse_and_search_the_site_with_no_server_and_no_network(site):
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not installed. Get it with `sudo apt-get install chromium`")
    troubles = []
    async with async_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = await playwright.chromium.launch(executable_path=chromium, args=quiet)
        page = await browser.new_page(offline=True)
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda sent: sent.url.startswith(site.as_uri()) or troubles.append(sent))
        article = page.locator("article.md-content__inner")

        await page.goto((site / "index.html").as_uri())
        await expect(article).to_contain_text("pip install")
        await article.get_by_role("link", name="Architecture").click()
        await article.get_by_role("link", name="calls.py").click()
        await expect(article).to_contain_text("class Call(")

        await page.goto((site / "brokers.html").as_uri())
        await expect(article.get_by_role("cell", name="'+client|setname'")).to_be_visible()

        await page.get_by_role("textbox", name="Search").press_sequentially("enqueue_many")
        await page.locator(".md-search-result__link[href*='api.html']").first.click(timeout=60_000)
        await expect(article).to_contain_text("API reference")
        await browser.close()
    assert not troubles
