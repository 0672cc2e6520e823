"""One thread's connections, from each task's beginning to its end, and between tasks."""

import contextlib
import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from django.db import OperationalError, connections

from aqworker.context import CurrentJob
from aqworker.integrations.django import options
from aqworker.integrations.django.connections import wrappers
from aqworker.integrations.django.connections.quota import Quota
from aqworker.integrations.django.connections.wrappers import Detached, Wrapper

logger = logging.getLogger("aqworker")

_GRACE = 0.01
"""How long a coroutine keeps its connections between two calls, so that a burst runs unbroken."""
_USING_THE_DRIVER = (
    *("_cursor", "close", "connect", "ensure_connection"),
    *("is_usable", "set_autocommit"),
)
"""The methods of Django's that need the driver's connection, outside a cursor or a transaction."""


class _Local(threading.local):
    holder: "ConnectionHolder | None" = None
    lifetime: object = None


class _Lifetime:
    """Only its thread refers to it, so it is finalized when that thread ends."""


class ConnectionHolder:
    """Its connections belong to whoever holds `_lock`, which is most often its own thread."""

    def __init__(self) -> None:
        self.job: CurrentJob | None = None
        self.is_cancelled = False
        """Whether nobody awaits the running call any longer."""
        self.statement: object = None
        """Tells the statement that is running from the next. None between statements."""
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._wrappers: list[Wrapper] = []
        self._cursors: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unused_cursors = 0
        """Cursors that have run no statement. One used for `callproc` or `copy` stays counted."""
        self._has_session_state = False
        self._idle_since: float | None = 0.0
        self._is_in_django = False
        self._runs_the_task = False
        """Whether this thread runs a plain task function, which keeps running between queries."""

    @classmethod
    def of_this_thread(cls) -> "ConnectionHolder":
        if _local.holder is None:
            _local.holder, _local.lifetime = cls(), _Lifetime()
            weakref.finalize(_local.lifetime, _local.holder.close_if_idle)
        return _local.holder

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Surround any code that may use this thread's connections."""
        try:
            with self._lock:
                if self._idle_since is None:  # it is inside such a block already
                    yield
                    return
                self._idle_since = None
                try:
                    yield
                finally:
                    self._idle_since = time.monotonic()
                    if not self.is_connected:
                        _quota.leave(self)
        finally:
            if self.job is None:
                _quota.offer()

    def begin(self, job: CurrentJob, *, runs_the_task: bool = False) -> None:
        self.job, self._runs_the_task = job, runs_the_task
        for wrapper in connections.all():
            # A test lends its own connection to every thread, with its transaction around the test.
            if wrapper not in self._wrappers and not wrapper.allow_thread_sharing:
                self._watch(wrapper)
        self._clean_up()

    def end(self) -> None:
        for wrapper in self._wrappers:
            if wrapper.in_atomic_block:
                logger.error("%s has left a transaction open, which is rolled back", self.job)
        self._clean_up()
        for wrapper in filter(_has_server, self._wrappers) if _quota.is_exceeded else ():
            wrappers.close(wrapper)
        self.job = None

    @property
    def is_connected(self) -> bool:
        """Whether it has a connection to a server."""
        return any(each.connection is not None for each in self._wrappers if _has_server(each))

    @property
    def is_exempt(self) -> bool:
        host = self.job and self.job._host
        if not (host and host.is_waiting):
            return False
        return self._runs_the_task or self._idle_since is None or self._is_pinned()

    def seize(self, *, is_urgent: bool) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        assert self._idle_since is not None
        is_resting = time.monotonic() - self._idle_since > _GRACE
        may_lend = not self._runs_the_task or (is_urgent and self._sees_every_use())
        if self.job is None or (is_resting and may_lend and not self._is_pinned()):
            return True
        self._lock.release()
        return False

    def cancel_query(self) -> None:
        for wrapper in self._wrappers:
            wrappers.cancel_query(wrapper)

    def close_if_idle(self) -> None:
        """A fork must leave its parent's connections alone."""
        if self._pid == os.getpid() and self._lock.acquire(blocking=False):
            try:
                for wrapper in self._wrappers if self.job is None else ():
                    wrappers.close(wrapper)
            finally:
                if not self.is_connected:
                    _quota.leave(self)
                self._lock.release()

    def _clean_up(self) -> None:
        for wrapper in self._wrappers:
            wrapper.queries_log.clear()
            if wrapper.connection is None:
                continue
            if self._has_session_state or self._unused_cursors:
                wrappers.end_session(wrapper)
            elif wrapper.in_atomic_block:
                wrappers.close(wrapper)
            else:
                wrappers.close_if_obsolete(wrapper)
        self._has_session_state, self._unused_cursors = False, 0
        self._cursors.clear()

    def _is_pinned(self) -> bool:
        """Whether the task would notice if its next call ran on another connection."""
        return (
            self._has_session_state
            or self._unused_cursors > 0
            or any(map(wrappers.is_in_transaction, self._wrappers))
            or not all(getattr(each, "closed", False) for each in list(self._cursors))
        )

    def _sees_every_use(self) -> bool:
        drivers = (each.connection for each in self._wrappers if _has_server(each))
        return all(map(_can_be_watched, filter(None, drivers)))

    def _watch(self, wrapper: Wrapper) -> None:
        """Django has no signal before it connects, so this replaces the object's own methods."""
        self._wrappers = [wrapper, *(old for old in self._wrappers if old.alias != wrapper.alias)]
        wrapper.execute_wrappers.insert(0, self._execute)
        wrapper.connect = functools.partial(self._set_up, wrapper, wrapper.connect)
        if _has_server(wrapper):
            wrapper._cursor = functools.partial(self._make_cursor, wrapper._cursor)
            for name in _USING_THE_DRIVER:
                setattr(wrapper, name, functools.partial(self._in_django, getattr(wrapper, name)))
            connect = wrapper.get_new_connection
            wrapper.get_new_connection = functools.partial(self._connect_in_turn, wrapper, connect)

    def _in_django(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        with self.in_use():
            before, self._is_in_django = self._is_in_django, True
            try:
                return method(*args, **kwargs)
            finally:
                self._is_in_django = before

    def _make_cursor(self, make: Callable[..., object], *args: object, **kwargs: object) -> object:
        cursor = make(*args, **kwargs)
        self._unused_cursors += 1
        return cursor

    def _execute(self, execute: Callable[..., object], sql: object, *more: Any) -> object:
        if (cursor := more[-1]["cursor"]) not in self._cursors:
            self._cursors.add(cursor)
            self._unused_cursors = max(0, self._unused_cursors - 1)
        self._has_session_state = self._has_session_state or wrappers.may_leave_session_state(sql)
        self.statement = object()
        try:
            return execute(sql, *more)
        finally:
            self.statement = None

    def _set_up(self, wrapper: Wrapper, connect: Callable[[], None]) -> None:
        """Connect. The statements that set up every new connection are not session state."""
        before = self._has_session_state, self._unused_cursors
        connect()
        self._has_session_state, self._unused_cursors = before
        driver = wrapper.connection
        if _has_server(wrapper) and _can_be_watched(driver) and "cursor" not in vars(driver):
            driver.cursor = functools.partial(_make_drivers_cursor, driver.cursor)

    def _connect_in_turn(
        self, wrapper: Wrapper, connect: Callable[[object], object], parameters: object
    ) -> object:
        if self.job is not None:
            sizes = filter(None, map(wrappers.pool_size, self._wrappers))
            limit = min([options.max_connections(), *sizes])
            other = _quota.enter(self, limit, self._raise_if_cancelled)
            if (
                other
                and (spare := other._give_up_connections(wrapper.alias))
                and spare.give_to(wrapper)
            ):
                return spare.connection
        return connect(parameters)

    def _raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise OperationalError("cancelled while it waited for a connection")

    def _give_up_connections(self, alias: str) -> Detached | None:
        """Give up the connections of a holder that is seized. It connects again when it has to."""
        spare = None
        try:
            for wrapper in filter(_has_server, self._wrappers):
                if wrapper.alias == alias and wrappers.can_be_detached(wrapper):
                    spare = Detached.take_from(wrapper)
                else:
                    wrappers.close(wrapper)
        finally:
            self._lock.release()
        return spare


def _can_be_watched(driver: object) -> bool:
    """The methods of psycopg2's connection cannot be replaced."""
    return hasattr(driver, "__dict__")


def _make_drivers_cursor(make: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Nothing says what a task does with a cursor that it makes behind Django's back."""
    if holder := _local.holder:
        with holder.in_use():
            holder._has_session_state |= not holder._is_in_django
    return make(*args, **kwargs)


def _has_server(wrapper: Wrapper) -> bool:
    return bool(wrapper.vendor != "sqlite")


def has_holder() -> bool:
    return _local.holder is not None


def close_idle() -> None:
    """Close the connections that threads keep between tasks."""
    for holder in _quota.holders:
        holder.close_if_idle()


_local = _Local()
_quota = Quota[ConnectionHolder]()
