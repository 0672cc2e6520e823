"""The HTTP API, and the page that uses it."""

import json
import logging
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path, Request, Response
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles

from aqworker import (
    BrokerUnavailable,
    EnqueueFailed,
    Job,
    JobState,
    SignalRefused,
    TaskFailed,
    TaskRevoked,
)
from documents import tasks
from documents.tasks import Note, Outcome, Review

api = FastAPI(title="Documents")


@api.exception_handler(BrokerUnavailable)
@api.exception_handler(EnqueueFailed)
async def queue_is_away(request: Request, error: Exception) -> Response:
    logging.getLogger("documents").error("%s", error)
    return JSONResponse({"detail": "Try again in a moment"}, 503)


async def find_job(id: Annotated[str, Path(pattern="^[0-9a-f.]{1,40}$")]) -> Job[Outcome]:
    job = tasks.process.job(id)
    if (await job.status()).state is JobState.UNKNOWN:
        raise HTTPException(404, "No such document")
    return job


KnownJob = Annotated[Job[Outcome], Depends(find_job)]


@api.post("/documents", status_code=202)
async def submit(text: Annotated[str, Body(embed=True, max_length=100_000)]) -> dict[str, str]:
    return {"id": (await tasks.process.enqueue(text)).id}


@api.get("/documents/{id}/events")
async def follow(
    job: KnownJob, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
) -> StreamingResponse:
    """Send the job's stream as server-sent events. A browser that reconnects misses none."""
    stream = job.stream(str | Note, start=last_event_id)

    def event(name: str, **data: object) -> str:
        return f"id: {stream.position}\nevent: {name}\ndata: {json.dumps(data)}\n\n"

    async def events() -> AsyncIterator[str]:
        try:
            async for item in stream:
                if isinstance(item, Note):
                    yield event("note", **asdict(item))
                else:
                    yield event("token", text=item, restarted=stream.restarted)
            yield event("end", **asdict(await job.result()))
        except (TaskFailed, TaskRevoked) as error:
            yield event("end", verdict=str(error), file=None)

    return StreamingResponse(events(), media_type="text/event-stream")


@api.post("/documents/{id}/review", status_code=204)
async def review(job: KnownJob, review: Review) -> None:
    """The first review counts. It is kept if the job has not reached its wait, or has no worker."""
    try:
        await job.signal("review", review)
    except SignalRefused:
        raise HTTPException(409, "This document takes no more reviews") from None


@api.get("/published/{file}")
def download(file: Annotated[str, Path(pattern=r"^[0-9a-f]{32}\.txt$")]) -> FileResponse:
    if not (tasks.FOLDER / file).exists():
        raise HTTPException(404, "No such summary")
    return FileResponse(tasks.FOLDER / file, headers={"X-Content-Type-Options": "nosniff"})


api.mount("/", StaticFiles(packages=[("documents", "static")], html=True))
