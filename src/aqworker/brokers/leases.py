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
import threading
from collections.abc import Callable
from typing import NamedTuple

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


class LeaseThread:
    """Calls `renew` at each interval. It returns True if the lease had been taken away."""

    def __init__(
        self, terms: LeaseTerms, renew: Callable[[], bool], finish: Callable[[], None]
    ) -> None:
        self._terms = terms
        self._renew = renew
        self._finish = finish
        self._loop = asyncio.get_running_loop()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="aqworker-lease", daemon=True)
        self.on_lost: set[Callable[[], None]] = set()

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    async def stop(self) -> None:
        self._stopping.set()
        while self._thread.is_alive():  # noqa: ASYNC110 (the default executor may be shut down)
            await asyncio.sleep(0.002)

    def _run(self) -> None:
        while not self._stopping.wait(self._terms.interval) and not self._loop.is_closed():
            try:
                lost = self._renew()
            except Exception as error:  # the intake reports an outage; this only keeps trying
                logger.debug("could not renew the lease: %s", error)
                continue
            if lost:
                with contextlib.suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(self._report_loss)
        self._finish()

    def _report_loss(self) -> None:
        logger.warning("this worker's lease had lapsed, so other workers may rerun its tasks")
        for callback in tuple(self.on_lost):
            callback()
