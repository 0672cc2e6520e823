"""Noticing that a worker is stuck, and naming the coroutine that blocks its event loop."""

import asyncio
import functools
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NoReturn

from aqworker.config.settings import Settings
from aqworker.worker.run.runs import Run

logger = logging.getLogger("aqworker")

THRESHOLD = 2.0
_SLOWEST_REQUEST = 4
"""In connection timeouts: a request that takes longer should have failed."""


@dataclass(frozen=True, slots=True)
class Block:
    seconds: float
    run: Run | None
    """None if the loop is not in a task's own coroutine."""
    where: str | None
    """The file and line that the loop's thread is at."""


FindBlock = Callable[[], Block | None]
"""Describes what blocks the event loop now, if anything does. May be called from any thread."""


class Watchdog:
    """Notices when the event loop is blocked, and logs which task is blocking it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._pulse = threading.Event()
        self._watching = True
        self._due = math.inf
        self._last_lag = 0.0

    @property
    def blocked_for(self) -> float:
        """How long the loop's next pulse is overdue. May be read from any thread."""
        return max(0, time.monotonic() - self._due)

    @property
    def lag(self) -> float:
        """How late the loop is, or was at its last pulse."""
        return max(self._last_lag, self.blocked_for)

    def is_prompt(self, now: float, slack: float) -> bool:
        """Like `lag < slack`, but cheap enough to ask before every task."""
        return self._last_lag < slack and now - self._due < slack

    async def run(
        self, running: Callable[[], Iterable[Run]], on_block: Callable[[FindBlock], None]
    ) -> NoReturn:
        """`on_block` is called in the watchdog's thread, once for each block."""
        args = (functools.partial(self._find_block, running), on_block)
        threading.Thread(
            target=self._watch, args=args, name="aqworker-watchdog", daemon=True
        ).start()
        try:
            while True:
                self._pulse.set()
                self._due = time.monotonic() + THRESHOLD / 4
                await asyncio.sleep(THRESHOLD / 4)
                self._last_lag = self.blocked_for
        finally:
            self._watching, self._due = False, math.inf
            self._pulse.set()

    def _watch(self, find_block: FindBlock, on_block: Callable[[FindBlock], None]) -> None:
        while self._watching:
            if not self._pulse.wait(THRESHOLD) and self._loop.is_running():
                if (block := find_block()) and block.run and block.where:
                    logger.warning(
                        "%s is blocking the event loop, at %s, and no other coroutine can run. "
                        "Make it a plain def, or await the slow call",
                        *(block.run, block.where),
                    )
                on_block(find_block)
                self._pulse.wait()
            self._pulse.clear()

    def _find_block(self, running: Callable[[], Iterable[Run]]) -> Block | None:
        if (seconds := self.blocked_for) < THRESHOLD / 4:
            return None
        current = asyncio.current_task(self._loop)
        run = next((each for each in running() if current and each.asyncio_task is current), None)
        frame = sys._current_frames().get(self._loop_thread)
        where = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None
        return Block(seconds, run, where)


@dataclass(frozen=True, slots=True)
class Health:
    """What a started worker's probes and gauges read, from any thread."""

    settings: Settings
    tasks: Container[str]
    watchdog: Watchdog
    fetch_stuck_for: Callable[[], float]
    problem: Callable[[], str | None]
    """Says why the worker cannot do its work just now, such as an outage."""
    slot_usage: Callable[[], dict[str, list[int]]]
    pause_states: Callable[[], Mapping[str, bool]]
    outbox: Callable[[], Mapping[str, tuple[int, float]] | None]
    """Gives the outbox's depth and age for each queue, if the app has one that can be read."""

    def why_unhealthy(self) -> str | None:
        """Only what a restart could cure, which an outage of the broker is not."""
        patience = self.settings.worker_health_timeout
        if (blocked := self.watchdog.blocked_for) > patience:
            return f"the event loop has been blocked for {blocked:.1f} s"
        patience += _SLOWEST_REQUEST * self.settings.broker_connection_timeout
        if (silent := self.fetch_stuck_for()) > patience:
            return f"fetching has been stuck for {silent:.1f} s"
        return None
