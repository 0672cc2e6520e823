"""`python -m documents` survives the kills that its README invites."""

import collections
import contextlib
import json
import os
import re
import shutil
import signal
import sys

import httpx
import pytest
from playwright.async_api import async_playwright, expect

from tests.support import processes
from tests.support.marks import ANY_STORE
from tests.support.servers import free_port
from tests.support.waiting import until, until_state

pytestmark = [pytest.mark.slow, pytest.mark.faults]

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
TEXT = f"""Schooners brought granite along the northern coastline for the lighthouse.
---
0101 ????
---
Three keepers tended the lantern, and wrote {MARKUP} in a book when a ship went by in a storm."""
MID_STREAM = 14
"""By this token the model has named its eight topics, in an order that it will hardly repeat."""


class Example(processes.WorkerProcess):
    def __init__(self, folder, conf, port):
        env = processes.environment(**conf) | {"PYTHONPATH": str(processes.ROOT / "examples")}
        super().__init__(["-m", "documents", port], folder / "log", env, sys.executable)
        self.url = f"http://127.0.0.1:{port}"

    async def __aenter__(self):
        await self.logs("Uvicorn running")
        return self

    async def __aexit__(self, *_):
        print(self.log)  # shown if the test fails
        self.signal(signal.SIGINT)
        try:
            assert await self.exit_status(40) == 0
            assert all(map(processes.is_gone, self.workers()))
            assert "Exception in ASGI" not in self.log
        finally:
            if self.alive:
                self.kill_with_descendants()

    def workers(self):
        return [int(pid) for pid in re.findall(r"kill -9 (\d+)", self.log)]

    async def kill_worker(self):
        workers = self.workers()
        os.kill(workers[-1], signal.SIGKILL)
        await until(lambda: self.workers() != workers)


async def events(client, id, after=0):
    headers = {"Last-Event-ID": str(after)}
    async with client.stream("GET", f"/documents/{id}/events", headers=headers) as response:
        event = {}
        async for line in response.aiter_lines():
            if line:
                event.update([line.split(": ", 1)])
            else:
                yield {"id": int(event["id"]), "event": event["event"], **json.loads(event["data"])}


@ANY_STORE
async def test_kills_in_mid_stream_and_in_the_wait_repeat_no_finished_step(app, conf, tmp_path):
    seen = []

    async def read_until(is_last):
        """Each call is a new connection, which goes on as a browser's would."""
        async with contextlib.aclosing(events(client, id, seen[-1]["id"] if seen else 0)) as more:
            while not (seen and is_last(seen[-1])):
                seen.append(await anext(more))

    async with (
        Example(tmp_path, conf, free_port()) as example,
        httpx.AsyncClient(base_url=example.url, timeout=60, trust_env=False) as client,
    ):
        id = (await client.post("/documents", json={"text": TEXT})).json()["id"]
        await read_until(lambda event: event["id"] == 2 + MID_STREAM)
        await example.kill_worker()

        await read_until(lambda event: event.get("asks_for_review"))
        await until_state(app.job(id), "WAITING")
        await example.kill_worker()
        await client.post(f"/documents/{id}/review", json={"approved": True})

        await read_until(lambda event: event["event"] == "end")
        published = (await client.get(f"/published/{seen[-1]['file']}")).text

    assert [event["id"] for event in seen[:-1]] == list(range(1, len(seen)))
    assert [event["text"] for event in seen if event["event"] == "note"] == [
        "Pages to read: 3",
        "Skipped page 2: it has no words",
        "Waiting for a review",
    ]
    tokens = [event for event in seen if event["event"] == "token"]
    (restart,) = [index for index, token in enumerate(tokens) if token["restarted"]]
    assert "".join(token["text"] for token in tokens[restart:]) == published
    assert published.endswith("in a storm.")

    begun = re.findall(r"(splitting|reading page \d|summarizing|publishing)$", example.log, re.M)
    once = ["splitting", "reading page 1", "reading page 2", "reading page 3", "publishing"]
    assert collections.Counter(begun) == dict.fromkeys(once, 1) | {"summarizing": 2}


@pytest.mark.on("sqlite")
async def test_the_page_shows_one_summary_through_a_kill_and_a_restart(conf, tmp_path):
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not installed. Get it with `sudo apt-get install chromium`")
    port, troubles = free_port(), []
    async with async_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = await playwright.chromium.launch(executable_path=chromium, args=quiet)
        page = await browser.new_page()
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: troubles.append(dialog))
        summary, approve = page.locator("#summary"), page.get_by_role("button", name="Approve")

        async with Example(tmp_path, conf, port) as example:
            await page.goto(example.url)
            await page.get_by_label("Your document").fill(TEXT)
            await page.get_by_role("button", name="Summarize").click()
            await summary.filter(has_text=". Schooners").wait_for()
            await example.kill_worker()
            await approve.wait_for()

        async with Example(tmp_path, conf, port):
            await approve.click()
            await page.get_by_role("link", name="Read the published summary").wait_for()

        (published,) = tmp_path.glob(".documents/*.txt")
        assert MARKUP in published.read_text()
        await expect(summary).to_have_text(published.read_text())
        await expect(page.get_by_role("listitem")).to_have_count(4)
        await browser.close()
    assert not troubles
