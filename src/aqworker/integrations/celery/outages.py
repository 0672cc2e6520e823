"""Telling an outage of Celery's servers from an error that waiting cannot cure."""

import logging
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import amqp.exceptions
import kombu.exceptions
import redis.exceptions
from celery.exceptions import BackendError

from aqworker.control.responder import without_url_passwords
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    EnqueueFailed,
    PermanentRefusal,
    ServerRefused,
)

logger = logging.getLogger("aqworker")

T = TypeVar("T")

BROKER = "Celery's broker"
BACKEND = "Celery's result backend"
BACKEND_OR_BROKER = "Celery's result backend or broker"

_PASSWORD = re.compile(r"(?<=://)([^:/@\s]*):[^\s;]*@")

_REFUSALS = (redis.exceptions.OutOfMemoryError, redis.exceptions.ReadOnlyError)
_OUTAGES = (
    OSError,
    kombu.exceptions.OperationalError,
    amqp.exceptions.ConnectionError,
    amqp.exceptions.RecoverableChannelError,
    redis.exceptions.ConnectionError,
    redis.exceptions.TimeoutError,
    redis.exceptions.InvalidResponse,
    *_REFUSALS,
)

_DATABASE_OUTAGES = frozenset({"OperationalError", "InterfaceError"})
"""The names that Python's database API gives them, which SQLAlchemy and Django keep."""
_PAUSE = 0.5


def as_outage(error: BaseException, server: str = BROKER) -> BrokerUnavailable | None:
    """Return aqworker's error for one of kombu's or its drivers', if waiting may cure it."""
    if isinstance(error, AqworkerError) or not isinstance(error, _OUTAGES):
        return None
    kind = ServerRefused if isinstance(error, _REFUSALS) else BrokerUnavailable
    cause = without_passwords(str(error) or type(error).__name__)
    return kind(f"{server} is unavailable: {cause}", outcome_unknown=True)


def as_result_outage(error: BaseException) -> BrokerUnavailable | None:
    """Like `as_outage`, for storing a result, which waits out any fault of a server's own."""
    if isinstance(error, BackendError) and (cause := error.__cause__ or error.__context__):
        return as_result_outage(cause)
    if isinstance(error, BrokerUnavailable):
        return error
    if outage := as_outage(error, BACKEND_OR_BROKER):
        return outage
    if _is_refusal(error):
        return ServerRefused(f"{BACKEND_OR_BROKER} is unavailable: {describe_error(error)}")
    return as_database_outage(error)


def as_database_outage(error: BaseException) -> BrokerUnavailable | None:
    if _DATABASE_OUTAGES.isdisjoint(each.__name__ for each in type(error).__mro__):
        return None
    return ServerRefused(f"{BACKEND} is unavailable: {describe_error(error)}")


def raise_if_outage(error: Exception) -> None:
    if outage := as_result_outage(error):
        raise outage from None


def describe_error(error: BaseException) -> str:
    """SQLAlchemy's own text quotes the statement's parameters, and so the result."""
    error = getattr(error, "orig", None) or error
    return without_passwords(f"{type(error).__name__}: {error}")[:500]


def without_passwords(text: str) -> str:
    """Hide the password of each URL in a text, even one that is not percent-encoded."""
    masked = _PASSWORD.sub(r"\1:***@", text)
    return without_url_passwords(masked.encode(errors="replace")).decode()


def _is_refusal(error: BaseException) -> bool:
    """Whether a server is full, read-only or set up wrongly, which is no fault of this task's."""
    if isinstance(error, redis.exceptions.ResponseError):
        return "WRONGTYPE" not in str(error)
    if isinstance(error, EnqueueFailed):
        return not isinstance(error, PermanentRefusal)
    return isinstance(error, amqp.exceptions.MessageNacked)


class BlockingRetry:
    """Blocks through an outage, for calls made inside Celery, which would fail the chord on one."""

    def __init__(self) -> None:
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True

    def until_available(self, send: Callable[[], T], on: type[Exception] = Exception) -> T:
        """Repeat a call for as long as it raises an outage of this class."""
        is_logged = False
        while not self._is_closed:
            try:
                return send()
            except on as error:
                if (outage := as_result_outage(error)) is None:
                    raise
                if not is_logged:
                    is_logged = True
                    logger.warning("%s. Trying again until it works", str(outage).rstrip("."))
            time.sleep(_PAUSE)
        # The worker has stopped, and the next one repeats the answer. If this raised, Celery would
        # delete the chord's results, which that worker needs. So the daemon thread stays here.
        threading.Event().wait()
        raise AssertionError("nothing sets the event")
