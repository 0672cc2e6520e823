"""A few connections, on which every statement is a transaction of its own."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

from aqworker.drivers.postgres.connection import refusals
from aqworker.drivers.postgres.connection.dialer import Dialer
from aqworker.drivers.postgres.connection.link import Link
from aqworker.drivers.postgres.schema.migrations import check_version, ensure_schema, read_version
from aqworker.errors import BrokerUnavailable, TooManyConnections
from aqworker.runtime.timing import Deadline, Deadlines, spawn, stop

_IDLE_FOR = 60.0
"""How long an unused connection is kept. Firewalls silently forget one after a few minutes."""
_JUST_USED = 0.001
_CANCEL_WITHIN = 1.0
_SCHEMA_TRUSTED_FOR = 5.0
"""How soon a process that is in use notices that the schema has been upgraded."""
_FULL_FOR = 5.0
"""How long the pool makes do with fewer connections after the server has refused it one."""


@dataclass(slots=True)
class _Request:
    statement: str
    values: tuple[object, ...]
    is_sent: bool = False
    """Whether the server may be carrying it out."""


class Pool:
    """No transaction spans two round trips, so a blocked event loop never holds a row's lock."""

    def __init__(self, dialer: Dialer, size: int = 4) -> None:
        self.dialer, self.url = dialer, dialer.url
        self._size = size
        self._room = asyncio.Semaphore(size)
        self._deadlines = Deadlines()
        self._links: set[Link] = set()
        self._idle: list[Link] = []  # the one that was used last is last
        self._stale: set[Link] = set()
        """Those that were busy when the pool was dropped."""
        self._cancelling: set[asyncio.Task[None]] = set()
        self._trimming: asyncio.TimerHandle | None = None
        self._schema_checked_at = 0.0
        self._crowded_until = 0.0
        self._closed = False

    @property
    def is_direct(self) -> bool:
        """Whether our connections are known to lead to the server itself, not to a pooler."""
        return self.dialer.is_pooled is False

    @property
    def is_crowded(self) -> bool:
        """Whether this process should keep no connection that it can do without."""
        return time.monotonic() < self._crowded_until

    async def fetch(self, statement: str, *values: object) -> list[Any]:
        """Run one statement and return its rows. Raises only aqworker's own errors.

        It is sent again only if it has certainly had no effect.
        """
        request = _Request(statement, values)
        try:
            return await self._deadlines.within(self.dialer.timeout, self._run(request))
        except TimeoutError:
            waited = self.dialer.timeout
            if request.is_sent:  # what has silenced its link has most likely silenced the others
                self.drop()
            reason = (
                f"no answer within {waited:g} s" if request.is_sent else self.url.no_answer(waited)
            )
            raise BrokerUnavailable(
                f"cannot reach {self.url}: {reason}", outcome_unknown=request.is_sent
            ) from None

    async def value(self, statement: str, *values: object) -> Any:
        """Like `fetch`, for the first column of the first row, or None."""
        rows = await self.fetch(statement, *values)
        return rows[0][0] if rows else None

    async def connect(self) -> None:
        """Reach the server now, and create or check the schema."""
        await self.fetch("SELECT 1")

    def drop(self) -> None:
        """Use none of the present connections again. Statements in flight may finish."""
        while self._idle:
            self._close(self._idle.pop())
        self._stale = set(self._links)

    def make_room(self) -> None:
        """Make do with one connection for a while, since the server has refused a vital one."""
        self._crowded_until = time.monotonic() + _FULL_FOR
        while self._idle and len(self._links) > 1:
            self._close(self._idle.pop(0))

    async def close(self) -> None:
        self._closed = True
        if self._trimming is not None:
            self._trimming.cancel()
        self._idle.clear()
        for link in tuple(self._links):
            self._close(link)
        await stop(*self._cancelling)
        await asyncio.sleep(0)  # in which the loop closes the sockets

    async def _run(self, request: _Request) -> list[Any]:
        has_reconnected = False
        while True:
            link = await self._acquire()
            request.is_sent = True
            try:
                if time.monotonic() - self._schema_checked_at > _SCHEMA_TRUSTED_FOR:
                    check_version(await read_version(link), self.url)
                    self._schema_checked_at = time.monotonic()
                rows: list[Any] = await link.fetch(request.statement, *request.values)
            except refusals.FAILURES as error:
                is_outdated = self._release_failed(link, error)
                if not ((is_outdated and not has_reconnected) or refusals.was_interrupted(error)):
                    raise refusals.explain(self.url, error, request.values) from None
                request.is_sent, has_reconnected = False, has_reconnected or is_outdated
            except (Exception, asyncio.CancelledError):
                self._abandon(link)
                raise
            else:
                self._release(link)
                return rows

    async def _acquire(self) -> Link:
        while True:
            await self._room.acquire()
            while self._idle:
                link = self._idle.pop()
                # The loop may have stood still for long, as in a function that a cloud freezes.
                idle_for = time.monotonic() - link.used_at
                if idle_for < _JUST_USED or (idle_for < _IDLE_FOR and link.is_usable):
                    return link
                self._close(link)
            try:
                if not (self._links and self.is_crowded):
                    return await self._open()
            except TooManyConnections:
                if self._size == 1:
                    self.make_room()
                    self._room.release()
                    raise
            except BaseException:
                self._room.release()
                raise
            self._size -= 1
            asyncio.get_running_loop().call_later(_FULL_FOR, self._grow)

    def _grow(self) -> None:
        self._size += 1
        self._room.release()

    async def _open(self) -> Link:
        self._check_open()
        link = await self.dialer.open()
        self._links.add(link)
        try:
            self._check_open()
            await ensure_schema(link, self.url)
        except BaseException:
            self._close(link)
            raise
        self._schema_checked_at = time.monotonic()
        return link

    def _check_open(self) -> None:
        if self._closed:
            raise BrokerUnavailable(refusals.CLOSED)

    def _release(self, link: Link) -> None:
        if link in self._stale or link.is_closed() or (len(self._links) > 1 and self.is_crowded):
            self._close(link)
        else:
            link.used_at = time.monotonic()
            self._idle.append(link)
            if self._trimming is None:
                self._trim()
        self._room.release()

    def _close(self, link: Link) -> None:
        self._links.discard(link)
        self._stale.discard(link)
        link.terminate()

    def _trim(self) -> None:
        self._trimming, now = None, time.monotonic()
        while self._idle and self._idle[0].used_at + _IDLE_FOR <= now:
            self._close(self._idle.pop(0))
        if self._idle:
            left = self._idle[0].used_at + _IDLE_FOR - now
            self._trimming = asyncio.get_running_loop().call_later(left, self._trim)

    def _release_failed(self, link: Link, error: BaseException) -> bool:
        """Say whether the statement has had no effect, and a new connection may fare better."""
        if is_outdated := refusals.needs_new_connection(error):
            self.drop()
        elif not refusals.is_answer(error):
            self._close(link)
        self._release(link)
        return is_outdated

    def _abandon(self, link: Link) -> None:
        """Keep a link from other callers until the statement of one that has gone has ended."""

        async def wait_for_cancellation() -> None:
            with contextlib.suppress(*refusals.FAILURES):
                async with Deadline(_CANCEL_WITHIN):
                    await link.execute("SELECT")  # which asyncpg sends only after that
                return
            link.terminate()

        def release(task: asyncio.Task[None]) -> None:
            self._cancelling.discard(task)
            if task.cancelled():
                link.terminate()
            self._release(link)

        if not self._closed:
            self._cancelling.add(task := spawn(wait_for_cancellation()))
            task.add_done_callback(release)
