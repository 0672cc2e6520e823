"""Bounding how many of a process's threads are connected to database servers.

A worker runs 100 tasks at once, and PostgreSQL takes 100 connections in all. So a thread waits its
turn before it connects, and where it can, it takes over the connection of a thread that is idle.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

logger = logging.getLogger("aqworker")

_POLL = 0.01
"""How often the first in line looks for a holder that has been idle for long enough."""
_URGENT_AFTER = 1.0
"""How long a thread waits before it takes a connection from a plain function that still runs."""
_LONG_WAIT = 30.0


class QuotaHolder(Protocol):
    @property
    def job(self) -> object:
        """The job that the thread works for, or None."""

    @property
    def is_exempt(self) -> bool:
        """Whether it keeps its connection while it waits for a job, which may need a place too."""

    def seize(self, *, is_urgent: bool) -> bool:
        """Lock the holder's connections if its thread can spare them, and return whether it can."""


H = TypeVar("H", bound=QuotaHolder)


class Quota(Generic[H]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[H, None] = {}
        self._line: deque[threading.Event] = deque()
        self._moved_at = 0.0
        self._limit = 0

    @property
    def is_exceeded(self) -> bool:
        """Whether exemptions have let in more holders than the limit."""
        return len(self._holders) > self._limit

    @property
    def holders(self) -> list[H]:
        with self._lock:
            return list(self._holders)

    def enter(self, holder: H, limit: int, check: Callable[[], None]) -> H | None:
        """Wait for a place. If that was another holder's, return that holder, still seized.

        `check` raises if the wait is no longer wanted.
        """
        with self._lock:
            self._limit = limit
            # A task with two threads must not wait for itself.
            if any(each.job is holder.job for each in self._holders):
                self._holders[holder] = None
                return None
            if not self._line:
                self._moved_at = time.monotonic()
            self._line.append(turn := threading.Event())
        urgent_at = time.monotonic() + _URGENT_AFTER
        try:
            while True:
                with self._lock:
                    if is_first := self._line[0] is turn:
                        if self._count() < limit:
                            return self._admit(holder, None)
                        if idle := self._seize_one(is_urgent=time.monotonic() > urgent_at):
                            return self._admit(holder, idle)
                        self._warn_if_stuck()
                    turn.clear()
                turn.wait(_POLL if is_first else 1)
                check()
        finally:
            with self._lock:
                self._line.remove(turn)
                self._wake_first()

    def leave(self, holder: H) -> None:
        with self._lock:
            self._holders.pop(holder, None)
            self._wake_first()

    def offer(self) -> None:
        """Say that a holder may now be seized."""
        with self._lock:
            self._wake_first()

    def _seize_one(self, *, is_urgent: bool) -> H | None:
        return next((each for each in self._holders if each.seize(is_urgent=is_urgent)), None)

    def _count(self) -> int:
        return sum(not each.is_exempt for each in self._holders)

    def _admit(self, holder: H, instead_of: H | None) -> H | None:
        if instead_of:
            del self._holders[instead_of]
        self._holders[holder] = None
        self._moved_at = time.monotonic()
        return instead_of

    def _wake_first(self) -> None:
        if self._line:
            self._line[0].set()

    def _warn_if_stuck(self) -> None:
        if time.monotonic() - self._moved_at > _LONG_WAIT:
            self._moved_at = time.monotonic()
            logger.warning(
                "%d tasks wait for a database connection, and all %d have been in use for %g s. "
                "AQWORKER['DATABASE_CONNECTIONS'] and the size of Django's pool limit them",
                *(len(self._line), self._limit, _LONG_WAIT),
            )
