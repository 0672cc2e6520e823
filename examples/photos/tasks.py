"""What happens to an upload: a check, thumbnails side by side, a manifest, and then a webhook."""

import json
import os
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from dataclasses import asdict

import httpx
from PIL import Image, ImageOps, UnidentifiedImageError

from aqworker import App, Chain, CurrentJob, Enqueueing, Limit, Middleware, Reject, Retry, group
from photos import library
from photos.library import Photo, Thumbnail

SIZES = (160, 640, 1600)
FORMATS = ("JPEG", "PNG", "WEBP")
DAY = 86_400

app = App("photos")
request_id: ContextVar[str] = ContextVar("request_id", default="")


class RequestIds(Middleware):
    """Gives each task the id of the web request that it stems from."""

    def around_enqueue(self, enqueueing: Enqueueing) -> Iterator[None]:
        enqueueing.headers["request-id"] = request_id.get()
        yield

    def around_run(self, job: CurrentJob) -> Iterator[None]:
        request_id.set(job.headers.get("request-id", ""))
        yield


app.add_middleware(RequestIds())


@app.resource
async def http() -> AsyncIterator[httpx.AsyncClient]:
    async with httpx.AsyncClient(timeout=10) as client:
        yield client


@app.task(queue="images", time_limit=10)
def check(photo: Photo) -> None:
    """Read only the header, so that a bad upload fails once, and not once for each size."""
    try:
        Image.open(photo.original, formats=FORMATS).close()
    except (UnidentifiedImageError, Image.DecompressionBombError):
        raise Reject("it is not a JPEG, PNG or WebP image of a usual size") from None


@app.task(queue="images", limit=Limit(concurrency=2), time_limit=60)
def thumbnail(photo: Photo, size: int) -> Thumbnail:
    with Image.open(photo.original, formats=FORMATS) as original:
        image = ImageOps.exif_transpose(original).convert("RGB")
    image.thumbnail((size, size))
    image.save(photo.thumbnail(size))
    return Thumbnail(f"/customers/{photo.customer}/photos/{photo.id}/{size}.jpg", *image.size)


@app.task(executor="thread")
def write_manifest(thumbnails: list[Thumbnail], photo: Photo) -> list[Thumbnail]:
    photo.manifest.write_text(json.dumps([asdict(each) for each in thumbnails]))
    return thumbnails


@app.task(retry=Retry(attempts=5, on=httpx.HTTPError, backoff=2))
async def announce(thumbnails: list[Thumbnail], photo: Photo) -> list[Thumbnail]:
    response = await http.get().post(
        os.environ.get("PHOTOS_WEBHOOK", "http://127.0.0.1:8000/webhook"),
        json={**asdict(photo), "thumbnails": [asdict(each) for each in thumbnails]},
        headers={"X-Request-Id": request_id.get()},
    )
    response.raise_for_status()
    return thumbnails


def process(photo: Photo) -> Chain[list[Thumbnail]]:
    """No customer has more than two thumbnails under way, however many workers there are."""
    own_share = thumbnail.options(limit_key=photo.customer)
    thumbnails = group(own_share.call(photo, size) for size in SIZES)
    return check.call(photo).then(thumbnails).then(write_manifest, photo).then(announce, photo)


@app.task(executor="thread")
def sweep() -> int:
    """Delete the uploads that failed or were cancelled more than a day ago."""
    photos = [Photo(*folder.parts[-2:]) for folder in library.root().glob("*/*")]
    incomplete = [photo.folder for photo in photos if not photo.manifest.exists()]
    stale = [folder for folder in incomplete if folder.stat().st_mtime < time.time() - DAY]
    for folder in stale:
        shutil.rmtree(folder)
    return len(stale)


app.schedule("nightly sweep", sweep.call(), cron="0 3 * * *")
