"""A document's life: split it, read its pages, summarize it, wait for a review, and publish it."""

import asyncio
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aqworker import App, TaskFailed, current_job, group
from documents import model

REVIEW_TIMEOUT = os.environ.get("DOCUMENTS_REVIEW_TIMEOUT", "3 days")
FOLDER = Path(os.environ.get("DOCUMENTS_FOLDER", ".documents"))

app = App("documents")
log = logging.getLogger("documents")


@dataclass(frozen=True)
class Note:
    """A line about the job's progress. The stream's other items are the summary's tokens."""

    text: str
    asks_for_review: bool = False


@dataclass(frozen=True)
class Review:
    approved: bool


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["published", "rejected", "not reviewed in time", "unreadable"]
    file: str | None = None


@app.task
async def process(text: str) -> Outcome:
    """This runs from the top after each wait or crash, and finished steps return their results."""
    job = current_job()

    pages = await job.step("split", split, text)
    await job.emit(Note(f"Pages to read: {len(pages)}"))

    readers = (read_page.call(number, page) for number, page in enumerate(pages, 1))
    readings = await job.run("read", group(readers, return_exceptions=True))
    gists: list[str] = []
    for number, reading in enumerate(readings, 1):
        if isinstance(reading, TaskFailed):
            await job.emit(Note(f"Skipped page {number}: {reading.message}"))
        else:
            gists.append(reading)
    if not gists:
        return Outcome("unreadable")

    summary = await job.step("summarize", summarize, gists)

    await job.emit(Note("Waiting for a review", asks_for_review=True))
    try:
        review = await job.wait_for("review", Review, timeout=REVIEW_TIMEOUT)
    except TimeoutError:
        return Outcome("not reviewed in time")
    if not review.approved:
        return Outcome("rejected")

    # A step runs at least once. With this name, a repeat writes the same file again.
    file = f"{job.idempotency_key('publish')}.txt"
    await job.step("publish", lambda: asyncio.to_thread(publish, file, summary))
    return Outcome("published", file)


@app.task
async def read_page(number: int, page: str) -> str:
    log.info("reading page %d", number)
    return await model.gist(page)


def split(text: str) -> list[str]:
    """A page ends at a form feed, or at a line of three dashes."""
    log.info("splitting")
    return [page for page in re.split(r"\f|^---\r?$", text, flags=re.MULTILINE) if page.strip()]


async def summarize(gists: list[str]) -> str:
    log.info("summarizing")
    tokens: list[str] = []
    async for token in model.summary(gists):
        await current_job().emit(token)
        tokens.append(token)
    return "".join(tokens)


def publish(file: str, summary: str) -> None:
    log.info("publishing")
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / file).write_text(summary, encoding="utf-8")
