"""Naming the coroutine that blocks the event loop."""

import asyncio
import logging
import sys
import threading
from collections.abc import Callable, Iterable
from typing import NoReturn

from aqworker.worker.runs import Run

logger = logging.getLogger("aqworker")

THRESHOLD = 2.0


async def watch_loop(running: Callable[[], Iterable[Run]]) -> NoReturn:
    loop, loop_thread = asyncio.get_running_loop(), threading.get_ident()
    pulse = threading.Event()
    watching = True

    def watch() -> None:
        while watching:
            if not pulse.wait(THRESHOLD) and loop.is_running():
                report()
                pulse.wait()
            pulse.clear()

    def report() -> None:
        current = asyncio.current_task(loop)
        frame = sys._current_frames().get(loop_thread)
        for run in running():
            if run.runner is current and frame is not None:
                logger.warning(
                    "%s is blocking the event loop, at %s:%d, and no other coroutine can run. "
                    "Make it a plain def, or await the slow call",
                    *(run, frame.f_code.co_filename, frame.f_lineno),
                )

    threading.Thread(target=watch, name="aqworker-watchdog", daemon=True).start()
    try:
        while True:
            pulse.set()
            await asyncio.sleep(THRESHOLD / 4)
    finally:
        watching = False
        pulse.set()
