"""What each of PostgreSQL's errors means to the caller."""

import re
import ssl
from collections.abc import Sequence

import asyncpg

from aqworker.config.urls import Url
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    ImproperlyConfigured,
    PermanentRefusal,
    ServerDown,
    ServerRefused,
    TooLargeForServer,
    TooManyConnections,
)

CLOSED = "the connection was closed"

FAILURES = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)
"""What asyncpg raises."""

_READ_ONLY = "25006"
_NO_RIGHT = "42501"
_OVER_A_LIMIT = "54000"
NO_SCHEMA = ("3F000", "42P01", "42883", "42704")
"""A missing schema, table, function or type."""

_LONGEST_REQUEST = 2**30

# PgBouncer has one code for all its errors.
_BAD_LOGIN = re.compile(r"authentication failed|no such user|login rejected", re.IGNORECASE)
_BAD_STARTUP = re.compile(r"no such database|unsupported startup|SSL required|does not exist")
_BAD_TLS = re.compile(r"rejected SSL upgrade|X509|PEM lib")
_TOO_MANY = re.compile(r"no more connections allowed|max client", re.IGNORECASE)


class Refused(ServerRefused):
    """PostgreSQL answered with an error, and has rolled the statement back."""

    def __init__(self, url: Url, error: asyncpg.PostgresError) -> None:
        super().__init__(f"{url} refused a statement: {text_of(error)}")
        self.code = code_of(error)


class ReadOnly(ServerDown):
    """A server that takes no writes serves no worker and no sender."""

    def __init__(self, url: Url) -> None:
        super().__init__(
            f"cannot write to {url}: it is a standby, or default_transaction_read_only is on"
        )


class _Unfit(Refused, PermanentRefusal):
    """The database cannot hold a value, such as text that its encoding lacks."""


def code_of(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or ""


def text_of(error: BaseException) -> str:
    """Without the server's details, which may quote a row with a task's arguments."""
    return getattr(error, "message", None) or str(error).partition("\n")[0] or CLOSED


def is_answer(error: BaseException) -> bool:
    """Whether the server has refused a statement, and the connection is fit for the next."""
    code = code_of(error)
    is_fatal = code.startswith("08") or code == "40003"  # the outcome of a commit is unknown
    return getattr(error, "severity_en", None) == "ERROR" and not is_fatal


def was_interrupted(error: BaseException) -> bool:
    """Whether a deadlock, a serialization failure or a cancellation has rolled a statement back."""
    return is_answer(error) and code_of(error) in ("40P01", "40001", "57014")


def needs_new_connection(error: BaseException) -> bool:
    """Connecting again finds the server that now takes writes, or makes a dropped schema anew."""
    # asyncpg takes the end of an idle session for a protocol error, and then sends nothing more.
    is_unsent = isinstance(error, asyncpg.InternalClientError) and "cannot switch" in str(error)
    return is_unsent or code_of(error) in (_READ_ONLY, *NO_SCHEMA)


def explain(url: Url, error: BaseException, values: Sequence[object] = ()) -> AqworkerError:
    """Say why a statement with these parameters has failed."""
    code, text = code_of(error), text_of(error)
    if (size := _bytes_in(values)) >= _LONGEST_REQUEST:  # at which the server just hangs up
        return TooLargeForServer(f"{size:,} bytes are too large for {url}, whose limit is 1 GiB")
    if isinstance(error, asyncpg.DataError):  # from the server, or from asyncpg before it sends
        return _Unfit(url, error)
    if not (isinstance(error, asyncpg.PostgresError) and is_answer(error)):
        return BrokerUnavailable(f"cannot reach {url}: {text}", outcome_unknown=True)
    if code == _READ_ONLY:
        return ReadOnly(url)
    if code == _NO_RIGHT:
        return ImproperlyConfigured(
            f"cannot use {url}: {text}. As the owner of the schema, "
            "run SELECT aqworker.grant_to('<this role>')"
        )
    if code in NO_SCHEMA:
        return ImproperlyConfigured(
            f"the schema aqworker in {url} is incomplete: {text}. "
            "Restore it, or drop it and run `aqworker migrate`"
        )
    if code == _OVER_A_LIMIT or text.startswith("invalid memory alloc"):
        return TooLargeForServer(f"a value is too large for {url}: {text}")
    return Refused(url, error)


def explain_login(url: Url, error: BaseException) -> AqworkerError:
    """Say why a connection could not be made. No caller's statement has left."""
    if isinstance(error, asyncpg.ConnectionDoesNotExistError) and code_of(error.__cause__ or error):
        error = error.__cause__ or error  # what the server said before it hung up
    code, text = code_of(error), text_of(error)
    is_bad_login = code.startswith("28") or _BAD_LOGIN.search(text)
    if isinstance(error, asyncpg.TooManyConnectionsError) or _TOO_MANY.search(text):
        return TooManyConnections(f"cannot reach {url}: {text}")
    if is_bad_login and url.credentials:
        # An outage, since the provider and the server do not change a password at one instant.
        return BrokerUnavailable(f"{url} refused the login from {url.credentials}: {text}")
    if isinstance(
        error, asyncpg.CannotConnectNowError | ConnectionRefusedError | FileNotFoundError
    ):
        return ServerDown(f"cannot reach {url}: {text}")
    if isinstance(error, ssl.SSLCertVerificationError):
        return ImproperlyConfigured(
            f"cannot use {url}: {text}. Name its authority's file with ?sslrootcert=, "
            "and its host as the certificate does"
        )
    if (
        is_bad_login
        or code.startswith(("22", "3D", "42"))  # a bad value in `options`, database or right
        or _BAD_STARTUP.search(text)
        or _BAD_TLS.search(text)
        or isinstance(error, ValueError)  # from reading the URL's options
    ):
        return ImproperlyConfigured(f"cannot use {url}: {text}")
    return BrokerUnavailable(f"cannot reach {url}: {text}")


def _bytes_in(value: object) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return len(value) if isinstance(value, bytes) else 0
