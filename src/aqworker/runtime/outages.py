"""Waiting out an outage, with one line in the log rather than one for each try."""

import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aqworker.errors import BrokerUnavailable, ServerRefused
from aqworker.runtime.timing import Backoff

logger = logging.getLogger("aqworker")

T = TypeVar("T")

_REMINDER_INTERVAL = 30.0


class OutageLog:
    def __init__(self) -> None:
        self._reported_at = -math.inf
        self._awaits_return = False

    def report(self, error: BrokerUnavailable) -> None:
        now = time.monotonic()
        if now - self._reported_at > _REMINDER_INTERVAL:
            logger.warning("%s. Trying again until it works", str(error).rstrip("."))
            self._reported_at, self._awaits_return = now, not isinstance(error, ServerRefused)

    def note_available(self) -> None:
        if self._awaits_return:
            self._awaits_return = False
            logger.warning("connected again")


class Outages:
    def __init__(
        self,
        waits_out: Callable[[BrokerUnavailable], bool],
        probe: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._waits_out = waits_out
        self._probe = probe
        self._log = OutageLog()
        self.problem: str | None = None
        """What went wrong, until the servers answer again."""

    async def retry_until_available(
        self, operation: Callable[[], Awaitable[T]], but: type[Exception] | tuple[()] = ()
    ) -> T:
        """Repeat an operation until it does not raise BrokerUnavailable, or raises `but`."""
        problem = None
        async for failures in Backoff():
            if failures:
                await self._probe_servers()
            try:
                result = await operation()
            except BrokerUnavailable as error:
                if isinstance(error, but) or not self._waits_out(error):
                    raise
                self.problem = problem = str(error)
                self._log.report(error)
            else:
                if self._probe and problem and problem == self.problem:  # the probe came too soon
                    self._note_available()
                return result
        raise AssertionError("a Backoff never ends")

    def _note_available(self) -> None:
        """The servers have answered, so any outage is over."""
        self.problem = None
        self._log.note_available()

    async def _probe_servers(self) -> None:
        """An operation may go on to wait for hours, so it cannot show that an outage is over."""
        if self._probe is not None:
            with contextlib.suppress(BrokerUnavailable):
                await self._probe()
                self._note_available()
