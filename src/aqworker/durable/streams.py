"""Reading what a job emits."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

from msgspec.structs import replace

from aqworker.client.following import RECHECK_INTERVAL
from aqworker.client.portal import refuse_on_loop
from aqworker.client.tracking import Tracker, fit_to_raise, require_success
from aqworker.config import units
from aqworker.drivers.backend import Backend
from aqworker.drivers.journals import Journals
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    InvalidArgument,
    ResultUnavailable,
    read,
)
from aqworker.formats.codec import value_codec
from aqworker.formats.journal import key_of
from aqworker.formats.message import Undecodable
from aqworker.formats.records import NO_RESULT, Record
from aqworker.formats.streams import decode_item
from aqworker.runtime.timing import Backoff, wait_for_event

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_LINGER = 0.5
"""A reader stays subscribed this long after a wait, so that a loop over it subscribes once."""


class _Cursor(Generic[T_co]):
    def __init__(self, job: Tracker, type: object, start: int) -> None:
        job.client.require_store("stream()")
        self.position = read("start", functools.partial(units.count, least=0), start)
        """How many items lie behind. Pass it as `start` to go on from here, in any process."""
        self.step: str | None = None
        """The step that emitted the latest item, or None if the task did so outside its steps."""
        self.after: str | None = None
        """For an item from outside the steps, the step, run, sleep or wait before it, if any."""
        self.restarted = False
        """Whether the latest item voids the earlier ones that have the same `step` and `after`.

        That code ran again after a crash, a retry or a resume, and its output was not the same.
        The latest item is the first of its new output.
        """
        self._job, self._codec, self._pages = job, value_codec(type), _Pages(job)
        self._page: deque[bytes] = deque()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of job {self._job.id!r} at {self.position}>"

    async def _turn_page(self) -> None:
        self._page = deque(await self._pages.at(self.position))

    def _take(self) -> T_co:
        label = f"the item at position {self.position} of the stream of job {self._job.id!r}"
        try:
            item = decode_item(self._page[0])
            value: T_co = self._codec.decode(label, item.value)
        except Undecodable as error:
            raise ResultUnavailable(f"{label} cannot be read: {error}") from None
        except InvalidArgument as error:
            raise ResultUnavailable(str(error)) from None
        self._page.popleft()
        self.position += 1
        self.step, self.after = (item.scope, None) if item.inside else (None, item.scope or None)
        self.restarted = item.restart
        return value


class Stream(_Cursor[T_co]):
    """What a job emits, for `async for`. It needs no closing, and is safe to cancel."""

    _is_reading = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        if self._is_reading:
            raise RuntimeError("a stream has one reader at a time. Call job.stream() for each")
        if not self._page:
            self._is_reading = True
            try:
                await self._turn_page()
            finally:
                self._is_reading = False
        if not self._page:
            raise StopAsyncIteration
        return self._take()

    async def aclose(self) -> None:
        """Stop listening to the store now, which otherwise happens a moment after the last read."""
        self._pages.close()


class SyncStream(_Cursor[T_co]):
    """Like `Stream`, for a plain `for` loop. Waiting for an item blocks the calling thread."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        if not self._page:
            refuse_on_loop("stream_sync", "async for item in job.stream()")
            self._job.client.run_sync(self._turn_page)
        if not self._page:
            raise StopIteration
        return self._take()


class _Pages:
    """Reads a stream from the store, through any outage."""

    def __init__(self, job: Tracker) -> None:
        self._job = job
        self._token: str | None = None
        self._key = ""
        self._record: Record | None = None
        self._changes: _Changes | None = None

    async def at(self, position: int) -> list[bytes]:
        """Wait for items from a position on. Return none if the job has succeeded without more."""
        job = self._job
        async with job.waiting(endless=False) as waiting, job.client.endless_wait():
            while True:
                # The record comes first: a job that had ended by then has stored all its items.
                record = self._record = self._record or await self._read_record()
                if page := await self._ask(lambda store: store.items(self._key, position)):
                    return page
                if record.state.final:
                    await self._finish()
                    return []
                waiting.on_record(record)
                if await self._listen(record).wait():
                    self._record = None

    def close(self) -> None:
        if self._changes is not None:
            self._changes.close()

    async def _finish(self) -> None:
        """There are also no more items if the job has since expired or been forgotten."""
        self.close()
        record = require_success(fit_to_raise(await self._read_record()))
        if record.journal and not await self._ask(lambda store: store.head(self._key)):
            raise ResultUnavailable(f"the stream of job {record.id!r} is no longer in the store")

    async def _read_record(self) -> Record:
        """A handle that has only an id stays with the job that it has begun to read."""
        id = self._job.id
        record = await self._job.read_patiently()
        self._job.require(record, self._token if self._job.id == id else None)
        self._token, self._key = record.token, key_of(record)
        return replace(record, result=NO_RESULT)

    async def _ask(self, request: Callable[[Journals], Awaitable[T]]) -> T:
        async for _ in Backoff():
            with contextlib.suppress(BrokerUnavailable):
                answer = await request(self._job.backend().store.journals)
                break
        return answer

    def _listen(self, record: Record) -> "_Changes":
        subject = self._job.backend(), record.id, self._key
        if self._changes is None or self._changes.subject != subject:
            self._changes = _Changes(*subject)
        return self._changes


class _Changes:
    """Hears of changes to a job's record and stream, until nobody has waited for a while."""

    def __init__(self, backend: Backend, id: str, key: str) -> None:
        self.subject: tuple[Backend, str, str] | None = backend, id, key
        self._any, self._of_record = asyncio.Event(), asyncio.Event()
        self._unfollow = [
            backend.store.follow(id, _Bell(self._any, self._of_record)),
            backend.store.journals.follow(key, _Bell(self._any)),
        ]
        self._closing: asyncio.TimerHandle | None = None

    async def wait(self) -> bool:
        """Wait until either may have changed since the last wait. Say whether the record may."""
        if self._closing is not None:
            self._closing.cancel()
        try:
            heard = await wait_for_event(self._any, RECHECK_INTERVAL)
        finally:
            self._closing = asyncio.get_running_loop().call_later(_LINGER, self.close)
        of_record = self._of_record.is_set() or not heard
        self._any.clear()
        self._of_record.clear()
        return of_record

    def close(self) -> None:
        self.subject = None
        while self._unfollow:
            self._unfollow.pop()()


class _Bell:
    """A listener that sets events whenever something was, or may have been, published."""

    def __init__(self, *events: asyncio.Event) -> None:
        self._events = events

    def on_listening(self) -> None:
        for event in self._events:
            event.set()

    def on_message(self, body: bytes) -> None:
        self.on_listening()

    def on_lost(self, error: AqworkerError) -> None:
        self.on_listening()
