"""Results without a store: workers broadcast each record to the process that sent the job."""

import asyncio
import contextlib
import os
import secrets
import weakref
from collections.abc import AsyncGenerator

from aqworker.context import running_job
from aqworker.drivers.broker import Broker
from aqworker.drivers.subscriptions import AwaitedListener
from aqworker.errors import AqworkerError, BrokerUnavailable, ResultUnavailable
from aqworker.formats.message import Undecodable
from aqworker.formats.records import Record, abridged, decode_record
from aqworker.runtime.timing import wait_for_event

_LOOK_INTERVAL = 1.0


class RepliesLost(ResultUnavailable):
    """A dropped connection cut a task off from a job that it sent in this very run.

    That is no failure of the task's. Another run would send the job anew, and hear its result.
    """


class Mailbox:
    """The latest record of one job. It lives as long as its Job, and any loop may wait on it."""

    def __init__(self, record: Record) -> None:
        self._record: Record | None = abridged(record)
        self._pid, self._loop = os.getpid(), asyncio.get_running_loop()
        self._sender = running_job.get()
        self._lost: str | None = None
        self._dropped = False
        self._watchers: set[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = set()

    def read(self) -> Record | None:
        """Return None once the record has been forgotten."""
        if self._lost:
            can_resend = self._dropped and self._sender and self._sender is running_job.get()
            error = RepliesLost if can_resend else ResultUnavailable
            self._require_end(f"its reply channel was lost ({self._lost})", error)
        if self._pid != os.getpid():
            self._require_end("its replies go to the process that sent it, and this is a fork")
        return self._record

    async def watch(self) -> AsyncGenerator[Record | None]:
        changed = asyncio.Event()
        watcher = asyncio.get_running_loop(), changed
        self._watchers.add(watcher)
        try:
            while True:
                changed.clear()
                yield self.read()
                await self._until_set(changed)
        finally:
            self._watchers.discard(watcher)

    def put(self, record: Record) -> None:
        known = self._record
        if known and not known.state.final and (record.state.final or record.step >= known.step):
            self._record = record
            self._wake()

    def forget(self) -> None:
        self._record = None

    def lose(self, reason: str, dropped: bool) -> None:
        """`dropped` is False if the channel was closed on purpose."""
        if not self._lost:
            self._lost, self._dropped = reason, dropped
        self._wake()

    async def _until_set(self, changed: asyncio.Event) -> None:
        """Replies arrive on the sender's loop, which a waiter on another loop can outlast."""
        if asyncio.get_running_loop() is self._loop:
            await changed.wait()
        while not changed.is_set():
            await wait_for_event(changed, _LOOK_INTERVAL)
            if not (changed.is_set() or self._loop.is_running()):
                self._require_end("the event loop that sent it, and gets its replies, has stopped")

    def _require_end(self, why: str, error: type[ResultUnavailable] = ResultUnavailable) -> None:
        if (record := self._record) and not record.state.final:
            raise error(
                f"the outcome of job {record.id!r} is unknown, because {why}. "
                "The task still runs. Set store= to keep results"
            )

    def _wake(self) -> None:
        for loop, changed in tuple(self._watchers):
            with contextlib.suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(changed.set)


class ResultChannel(AwaitedListener):
    """One subscription to results. A lost connection ends it, since replies may be missed."""

    def __init__(self, broker: Broker) -> None:
        super().__init__()
        self.topic = f"reply.{secrets.token_hex(12)}"
        self._mailboxes: weakref.WeakValueDictionary[tuple[str, str], Mailbox]
        self._mailboxes = weakref.WeakValueDictionary()
        self._unsubscribe = broker.subscribe(self.topic, self)

    def expect(self, pending: Record) -> Mailbox:
        return self._mailboxes.setdefault((pending.id, pending.token), Mailbox(pending))

    def on_message(self, body: bytes) -> None:
        with contextlib.suppress(Undecodable):
            record = decode_record(body)
            if mailbox := self._mailboxes.get((record.id, record.token)):
                mailbox.put(record)

    def on_lost(self, error: AqworkerError, dropped: bool = True) -> None:
        self._unsubscribe()
        super().on_lost(error)
        for mailbox in list(self._mailboxes.values()):
            mailbox.lose(str(error), dropped)

    def close(self) -> None:
        self.on_lost(BrokerUnavailable("the app or its event loop was closed"), dropped=False)
