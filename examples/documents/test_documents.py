import json

import httpx
import pytest

from documents import model, tasks
from documents.tasks import Outcome, Review
from documents.web import api

pytestmark = pytest.mark.libraries

TEXT = "Granite came by sea. It was heavy.\n---\n0101 ????\n---\nKeepers tended the lantern."


@pytest.fixture
def aqworker_app(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "SECONDS_PER_TOKEN", 0)
    monkeypatch.setattr(tasks, "FOLDER", tmp_path)
    return tasks.app


@pytest.fixture
async def client(harness):
    transport = httpx.ASGITransport(api)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        yield client


async def events(client, id, after=0):
    response = await client.get(f"/documents/{id}/events", headers={"Last-Event-ID": str(after)})
    lines = response.text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


async def test_an_approved_summary_is_published_without_its_bad_page(client, harness):
    id = (await client.post("/documents", json={"text": TEXT})).json()["id"]
    await harness.drain()
    assert [job.args[0] for job in harness.enqueued(tasks.read_page)] == [1, 2, 3]

    await client.post(f"/documents/{id}/review", json={"approved": True})
    await harness.drain()

    _, skipped, *tokens, _, end = everything = await events(client, id)
    assert skipped["text"] == "Skipped page 2: it has no words"
    summary = "".join(token["text"] for token in tokens)
    assert summary.endswith("Granite came by sea. Keepers tended the lantern.")
    assert (await client.get(f"/published/{end['file']}")).text == summary
    assert await events(client, id, after=5) == everything[5:]


async def test_a_rejected_summary_is_not_published(harness, tmp_path):
    job = await tasks.process.enqueue(TEXT)
    await harness.signal(job, "review", Review(approved=False))
    assert await job.result() == Outcome("rejected")
    assert not list(tmp_path.glob("*.txt"))


async def test_a_review_is_too_late_after_three_days(client, harness):
    job = await tasks.process.enqueue(TEXT)
    await harness.advance("71h")
    assert [each.name for each in (await job.status()).waiting_for] == ["review"]

    await harness.advance("2h")
    assert await job.result() == Outcome("not reviewed in time")
    late = await client.post(f"/documents/{job.id}/review", json={"approved": True})
    assert late.status_code == 409


@pytest.mark.parametrize("text", ["", "0101\n---\n????"])
async def test_a_document_with_no_readable_page_needs_no_review(harness, text):
    job = await tasks.process.enqueue(text)
    await harness.drain()
    assert await job.result() == Outcome("unreadable")


async def test_bad_requests_start_nothing(client, harness):
    assert (await client.post("/documents", json={"text": "x" * 100_001})).status_code == 422
    assert (await client.get("/documents/abc/events")).status_code == 404
    assert (await client.post("/documents/abc/review", json={"approved": True})).status_code == 404
    assert (await client.get("/published/tasks.py")).status_code == 422
    assert harness.enqueued() == []
