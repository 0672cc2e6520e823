"""The HTTP API."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Path, Request, Response
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse

from aqworker import EnqueueFailed, Job, JobState, NotTerminated
from photos import tasks
from photos.library import Photo, Thumbnail

MAX_UPLOAD = 20 * 2**20
DASHBOARD_TOKEN = os.environ.get("PHOTOS_DASHBOARD_TOKEN") or secrets.token_urlsafe(16)

Name = Annotated[str, Path(pattern="^[a-z0-9-]{1,40}$")]

dashboard = tasks.app.dashboard(token=DASHBOARD_TOKEN)


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with dashboard:  # so that its charts begin now, and not at the first visit
        yield


api = FastAPI(title="Photos", lifespan=lifespan)
api.mount("/admin", dashboard)


@api.middleware("http")
async def name_request(request: Request, call_next: Callable[..., Awaitable[Response]]) -> Response:
    tasks.request_id.set(secrets.token_hex(8))
    response = await call_next(request)
    response.headers["X-Request-Id"] = tasks.request_id.get()
    return response


@api.exception_handler(EnqueueFailed)
async def queue_is_away(request: Request, error: EnqueueFailed) -> Response:
    logging.getLogger("photos").error("%s", error)
    return JSONResponse({"detail": "Try again in a moment"}, 503)


async def find_job(id: Name) -> Job[list[Thumbnail]]:
    job = tasks.announce.job(id)  # a chain's job is that of its last step
    if (await job.status()).state is JobState.UNKNOWN:
        raise HTTPException(404, "No such job")
    return job


KnownJob = Annotated[Job[list[Thumbnail]], Depends(find_job)]


@api.post("/customers/{customer}/photos", status_code=202)
async def upload(customer: Name, request: Request) -> dict[str, str]:
    """Take an image as the request's body, and start on it."""
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_UPLOAD:
            raise HTTPException(413, f"A photo can have up to {MAX_UPLOAD:,} bytes")
    photo = Photo(customer, secrets.token_hex(8))
    await asyncio.to_thread(photo.save, bytes(data))
    job = await tasks.process(photo).enqueue()
    return {"photo": photo.id, "job": job.id, "events": f"/jobs/{job.id}/events"}


@api.get("/jobs/{id}/events")
async def follow(job: KnownJob) -> StreamingResponse:
    """Send each change as a server-sent event, until the job has ended."""

    async def events() -> AsyncIterator[str]:
        async for status in job.watch():
            event: dict[str, Any] = {"state": status.state}
            if status.progress:
                event |= {"done": status.progress.done, "total": status.progress.total}
            if status.failure:
                event["error"] = status.failure.message
            if status.state is JobState.SUCCESS:
                event["thumbnails"] = [asdict(each) for each in await job.result()]
            yield f"data: {json.dumps(event)}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@api.delete("/jobs/{id}", status_code=204)
async def cancel(job: KnownJob) -> None:
    """Call off the steps that wait, and stop the thumbnails that are being made."""
    try:
        await job.revoke(terminate=True)
    except NotTerminated as error:
        raise HTTPException(503, str(error)) from None


@api.get("/customers/{customer}/photos/{id}/{size}.jpg")
def download(customer: Name, id: Name, size: int) -> FileResponse:
    photo = Photo(customer, id)
    if size not in tasks.SIZES or not photo.manifest.exists():
        raise HTTPException(404, "No such thumbnail")
    return FileResponse(photo.thumbnail(size))


@api.post("/webhook", status_code=204)
async def webhook(request: Request) -> None:
    """Stands in for the system that wants to hear of new photos, unless PHOTOS_WEBHOOK is set."""
    logging.getLogger("photos").info("heard from request %r", request.headers.get("X-Request-Id"))
