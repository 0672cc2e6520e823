"""Leases, by which workers on Redis and SQLite show that they are alive.

A lease is renewed from a thread, so a coroutine that blocks the event loop does not lose it.
Each renewal also frees the messages of holders whose leases have run out, but only if the renewer
has itself been in steady contact for a while. After an outage every lease has run out, and that
pause lets the survivors renew before they judge each other.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from aqworker.timing import SideLoop

logger = logging.getLogger("aqworker")


def new_owner() -> str:
    """Names and pids recur, so a lease belongs to a random id."""
    return secrets.token_hex(8)


class LeaseTerms(NamedTuple):
    duration: float

    @property
    def interval(self) -> float:
        """The time between renewals."""
        return self.duration / 8

    @property
    def steady(self) -> float:
        """The longest gap that is still steady contact, and how long contact must have lasted."""
        return self.duration * 3 / 8


Renew = Callable[[], Awaitable[bool]]


class LeaseThread(SideLoop):
    """Renews at each interval. A renewal returns True if the lease had been taken away."""

    def __init__(
        self, terms: LeaseTerms, renewer: Callable[[], AbstractAsyncContextManager[Renew]]
    ) -> None:
        super().__init__("aqworker-lease", self._keep)
        self._terms = terms
        self._renewer = renewer
        self._owner = asyncio.get_running_loop()
        self.on_lost: set[Callable[[], None]] = set()

    async def _keep(self) -> None:
        async with self._renewer() as renew:
            while not self._owner.is_closed():
                await asyncio.sleep(self._terms.interval)
                try:
                    lost = await renew()
                except Exception as error:  # the intake reports an outage; this only keeps trying
                    logger.debug("could not renew the lease: %s", error)
                    continue
                if lost:
                    with contextlib.suppress(RuntimeError):
                        self._owner.call_soon_threadsafe(self._report_loss)

    def _report_loss(self) -> None:
        logger.warning("this worker's lease had lapsed, so other workers may rerun its tasks")
        for callback in tuple(self.on_lost):
            callback()
