"""python -m photos [PORT]: the API, a worker and the scheduler, in one process."""

import asyncio
import logging
import os
import signal
import sys

import uvicorn

from photos.tasks import app
from photos.web import DASHBOARD_TOKEN, api


async def main(port: int) -> None:
    os.environ.setdefault("PHOTOS_WEBHOOK", f"http://127.0.0.1:{port}/webhook")
    # uvicorn raises the signal again as it returns, which would cut the worker's shutdown short.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda *_: None)
    async with app.worker(), app.scheduler():
        print(
            f"Dashboard: http://127.0.0.1:{port}/admin/ with the token {DASHBOARD_TOKEN}",
            flush=True,
        )
        await uvicorn.Server(uvicorn.Config(api, port=port, timeout_graceful_shutdown=5)).serve()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8000))
