"""The SQLite file as the event loop sees it: work runs in a thread, and changes can be awaited."""

import asyncio
import contextlib
import queue
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from aqworker.config.urls import Url
from aqworker.drivers.sqlite.connection.file import SqliteFile
from aqworker.errors import AqworkerError, BrokerUnavailable, TooLargeForServer
from aqworker.runtime import green
from aqworker.runtime.batching import Batcher

T = TypeVar("T")
Query = Callable[[sqlite3.Connection], T]
Values = Sequence[object] | Mapping[str, object]

_POLL_INTERVAL = 0.01


class SqliteConnection:
    """Writes from concurrent callers share one transaction, and so one flush to disk."""

    def __init__(self, url: Url, timeout: float) -> None:
        self.url = url
        self._loop = asyncio.get_running_loop()
        self._file = SqliteFile(url, timeout)
        self._reads: Batcher[Query[Any], Any] = Batcher(self._read_batch)
        self._writes: Batcher[Query[Any], Any] = Batcher(self._write_batch)
        self._watchers: dict[object, Callable[[], None]] = {}
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]
        self._requests = green.native("queue", "SimpleQueue")()
        self._closed = False
        green.start_thread(self._serve, "aqworker-sqlite")

    def read(self, query: Query[T]) -> asyncio.Future[T]:
        return self._reads.submit(query)

    def write(self, query: Query[T]) -> asyncio.Future[T]:
        return self._writes.submit(query)

    def select(self, query: str, values: Values) -> asyncio.Future[list[Any]]:
        return self.read(lambda db: db.execute(query, values).fetchall())

    def execute(self, statement: str, *rows: Values) -> asyncio.Future[int]:
        """Run a statement once for each of `rows`, and count the rows that it has changed."""
        return self.write(lambda db: db.executemany(statement, rows).rowcount)

    def watch(self, event: asyncio.Event) -> Callable[[], None]:
        """Set `event` after each change to the file, until the returned function is called."""
        return self.call_on_change(event.set)

    def call_on_change(self, callback: Callable[[], None]) -> Callable[[], None]:
        def stop() -> None:
            self._watchers.pop(stop, None)

        self._watchers[stop] = callback
        return stop

    async def close(self) -> None:
        await self._reads.close()
        await self._writes.close()
        await self._in_thread(self._shut)

    async def _read_batch(self, queries: list[Query[Any]]) -> list[Any]:
        return await self._in_thread(lambda: self._run(queries, writes=False))

    async def _write_batch(self, queries: list[Query[Any]]) -> list[Any]:
        try:
            return await self._in_thread(lambda: self._run(queries, writes=True))
        except TooLargeForServer as error:  # it rolled back the other callers' writes too
            if len(queries) == 1:
                return [error]
        alone = await asyncio.gather(
            *(self._write_batch([query]) for query in queries), return_exceptions=True
        )
        return [each if isinstance(each, BaseException) else each[0] for each in alone]

    def _run(self, queries: list[Query[Any]], writes: bool) -> list[Any]:
        with self._file.writing() if writes else self._file.reading() as db:
            return [query(db) for query in queries]

    async def _in_thread(self, work: Callable[[], T]) -> T:
        if self._closed:
            raise BrokerUnavailable("the connection was closed")
        future: Future[T] = Future()
        self._requests.put((work, future))
        return await asyncio.wrap_future(future)

    def _shut(self) -> None:
        self._closed = True
        self._file.close()

    def _serve(self) -> None:
        seen = None
        while not self._closed and not self._loop.is_closed():
            with contextlib.suppress(queue.Empty):
                work, future = self._requests.get(timeout=_POLL_INTERVAL if self._watchers else 1)
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(work())
                    except Exception as error:
                        future.set_exception(error)
            if self._watchers and not self._closed:
                # A watcher gets the error from its next read. A closed loop has no watchers.
                with contextlib.suppress(AqworkerError, RuntimeError):
                    if (version := self._file.version()) != seen:
                        seen = version
                        self._loop.call_soon_threadsafe(self._wake_watchers)
        self._file.close()

    def _wake_watchers(self) -> None:
        for callback in list(self._watchers.values()):
            callback()
