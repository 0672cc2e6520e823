"""Making Celery's and kombu's blocking calls without blocking the event loop."""

import asyncio
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from aqworker.errors import BrokerUnavailable
from aqworker.integrations.celery.outages import BROKER, as_outage
from aqworker.runtime import green
from aqworker.runtime.timing import mark_retrieved

P = ParamSpec("P")
T = TypeVar("T")

_CLOSE_WAIT = 2.0


class CallThread:
    """Makes calls one at a time and in order, since a kombu connection must stay on one thread.

    It is a daemon, so a call that waits for a silent server cannot keep the process from exiting.
    `server` is what its errors call the other end, such as "Celery's broker".
    """

    def __init__(self, name: str, server: str = BROKER) -> None:
        self._name, self._server = name, server
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = green.native("queue", "SimpleQueue")()
        self._is_started = self._is_closed = False

    def call(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Call a function on the thread. A connection's error becomes BrokerUnavailable.

        Cancelling the future drops a call that has not begun, and lets any other run on.
        """
        if self._is_closed:
            raise BrokerUnavailable(f"the connection to {self._server} was closed")
        if not self._is_started:
            self._is_started = True
            green.start_thread(self._serve, f"aqworker-celery-{self._name}")
        future: Future[T] = Future()
        self._calls.put((lambda: function(*args, **kwargs), future))
        return asyncio.wrap_future(future)

    async def close(self, last: Callable[[], object] = lambda: None) -> None:
        """End the thread after the calls so far and `last`, whose errors are ignored.

        If the thread is stuck, this returns after a short wait, and the thread ends when it can.
        """
        if not self._is_closed:
            done = self.call(last)
            done.add_done_callback(mark_retrieved)
            self._is_closed = True
            self._calls.put(None)
            await asyncio.wait([done], timeout=_CLOSE_WAIT)

    def _serve(self) -> None:
        while call := self._calls.get():
            self._make(*call)
            del call  # which may hold a large message

    def _make(self, function: Callable[[], T], future: Future[T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(as_outage(error, self._server) or error)
