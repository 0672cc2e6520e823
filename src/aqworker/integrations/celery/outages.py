"""Telling an outage of Celery's servers from an error that waiting cannot cure."""

import re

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
"""The class names of connection errors in Python's database API, SQLAlchemy and Django."""


def as_outage(error: BaseException, server: str = BROKER) -> BrokerUnavailable | None:
    """Return aqworker's error for one of kombu's or its drivers', if waiting may cure it."""
    if isinstance(error, AqworkerError) or not isinstance(error, _OUTAGES):
        return None
    kind = ServerRefused if isinstance(error, _REFUSALS) else BrokerUnavailable
    cause = without_passwords(str(error) or type(error).__name__)
    return kind(f"{server} is unavailable: {cause}", outcome_unknown=True)


def as_result_outage(error: BaseException) -> BrokerUnavailable | None:
    """Like `as_outage`, for storing a result. A full or read-only server counts as an outage."""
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
