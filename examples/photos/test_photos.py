import asyncio
import io
import json
import threading

import httpx
import pytest
from PIL import Image, ImageOps

from aqworker import TaskFailed
from photos import library, tasks
from photos.web import DASHBOARD_TOKEN, api, dashboard


@pytest.fixture
def aqworker_app():
    return tasks.app


@pytest.fixture
def webhook(harness):
    """The requests that it gets. It fails for as many as `failures` says."""

    class Calls(list):
        failures = 0

    def answer(request):
        calls.append(request)
        return httpx.Response(503 if len(calls) <= calls.failures else 204)

    calls = Calls()
    harness.replace(tasks.http, httpx.AsyncClient(transport=httpx.MockTransport(answer)))
    return calls


@pytest.fixture
async def client(webhook, tmp_path, monkeypatch):
    monkeypatch.setenv("PHOTOS_FOLDER", str(tmp_path))
    transport = httpx.ASGITransport(api)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        yield client


def picture():
    Image.new("RGB", (2000, 1000), "teal").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def upload(client, customer="acme", content=None):
    return await client.post(f"/customers/{customer}/photos", content=content or picture())


async def events(client, uploaded):
    text = (await client.get(uploaded.json()["events"])).text
    return [json.loads(event.removeprefix("data: ")) for event in text.strip().split("\n\n")]


async def test_an_upload_becomes_thumbnails_and_is_announced(client, harness, webhook):
    uploaded = await upload(client)
    await harness.drain()
    assert sorted(job.args[1] for job in harness.enqueued(tasks.thumbnail)) == [160, 640, 1600]

    (last,) = await events(client, uploaded)
    assert [(each["width"], each["height"]) for each in last["thumbnails"]] == [
        (160, 80),
        (640, 320),
        (1600, 800),
    ]
    smallest = await client.get(last["thumbnails"][0]["url"])
    assert Image.open(io.BytesIO(smallest.content)).size == (160, 80)
    (call,) = webhook
    assert json.loads(call.content)["thumbnails"] == last["thumbnails"]
    assert call.headers["X-Request-Id"] == uploaded.headers["X-Request-Id"]


async def test_the_webhook_is_tried_again_later(client, harness, webhook):
    webhook.failures = 3
    uploaded = await upload(client)
    await harness.advance("1 min")
    assert (len(webhook), (await events(client, uploaded))[-1]["state"]) == (4, "SUCCESS")


async def test_what_is_no_image_fails_with_the_reason(client, harness, webhook):
    uploaded = await upload(client, content=b"dear diary")
    with pytest.raises(TaskFailed, match="not a JPEG"):
        await harness.drain()
    (last,) = await events(client, uploaded)
    assert (last["state"], "not a JPEG" in last["error"], webhook) == ("FAILURE", True, [])
    assert harness.enqueued(tasks.thumbnail) == []


async def test_a_cancelled_upload_is_swept_away_and_a_finished_one_stays(client, harness):
    finished, cancelled = await upload(client), await upload(client)
    assert (await client.delete(f"/jobs/{cancelled.json()['job']}")).status_code == 204
    await harness.drain()
    assert (await events(client, cancelled))[-1]["state"] == "REVOKED"

    await harness.advance("2 days")
    assert len(harness.enqueued(tasks.sweep)) == 2
    assert [folder.name for folder in library.root().glob("*/*")] == [finished.json()["photo"]]


async def test_one_customers_backlog_does_not_hold_up_another(client, harness, monkeypatch):
    gate, transpose, waiting = threading.Event(), ImageOps.exif_transpose, []

    def slow_for_acme(image):
        if "/acme/" in str(image.filename):
            waiting.append(image.filename)
            gate.wait(30)
        return transpose(image)

    monkeypatch.setattr(ImageOps, "exif_transpose", slow_for_acme)
    monkeypatch.setattr(tasks.app.conf, "worker_concurrency", 4)
    for _ in range(3):
        await upload(client, "acme")
    async with harness.worker():
        while len(waiting) < 2:
            await asyncio.sleep(0.01)
        other = await events(client, await upload(client, "globex"))
        assert (other[-1]["state"], len(waiting)) == ("SUCCESS", 2)
        gate.set()
        await harness.drain()
    assert len(waiting) == 9


async def test_bad_requests_start_nothing(client, harness):
    assert (await upload(client, "ACME Inc.")).status_code == 422
    assert (await upload(client, content=bytes(21 * 2**20))).status_code == 413
    assert (await client.get("/jobs/unheard-of/events")).status_code == 404
    assert harness.enqueued() == []


async def test_the_dashboard_needs_its_token(client):
    assert (await client.get("/admin/api/status")).status_code == 401
    token = {"Authorization": f"Bearer {DASHBOARD_TOKEN}"}
    assert (await client.get("/admin/api/status", headers=token)).status_code == 200


async def test_the_dashboard_watches_from_the_start_and_lists_earlier_jobs(client, harness):
    job = (await upload(client)).json()["job"]
    await harness.drain()
    async with api.router.lifespan_context(api):
        assert dashboard.monitor.queues.stats
        token = {"Authorization": f"Bearer {DASHBOARD_TOKEN}"}
        listed = (await client.get("/admin/api/tasks?state=success", headers=token)).json()
    assert job in [each["uuid"] for each in listed]
