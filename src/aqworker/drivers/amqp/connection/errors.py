"""Turning what RabbitMQ and its client libraries say into errors that name the cause."""

import contextlib
import re
import ssl
from collections.abc import Iterator, Mapping

from aiormq import exceptions
from pamqp.commands import Connection

from aqworker.config.urls import Url
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    ImproperlyConfigured,
    ServerRefused,
    TooManyConnections,
)

_CONNECTION_LIMIT = re.compile(r"(connection) limit \(.*is reached|number of (channel)s opened")
_OBJECT_LIMIT = re.compile(r"(queue|exchange) limit .*is reached")
_DENIED = re.compile(r"(configure|write|read)? ?access to ((queue|exchange|topic) '.*?') in ")
_NEEDS = {
    "queue": "7 for each of its queues, 2 for each further priority, 8 for each process, 8 for "
    "the namespace, and for delays 32 up to an hour or 56 in all",
    "exchange": "33 for the namespace, 1 for each of its queues and 6 for each worker",
}
_LOGIN_REFUSED = exceptions.ProbableAuthenticationError
_MISCONFIGURED = (exceptions.AuthenticationError, _LOGIN_REFUSED, ssl.SSLCertVerificationError)


class MissingPermission(ImproperlyConfigured):
    """The server answered ACCESS_REFUSED, and did not carry out the request."""


class NameTaken(ImproperlyConfigured):
    """A queue or exchange exists with other arguments, or is exclusive to another connection."""


class ObjectLimit(ServerRefused):
    """The server will make no more queues or exchanges. Those that exist still work."""


class LoginExpired(BrokerUnavailable):
    """The server could not check a permission, as when a token has expired. Log in again."""


def explain(error: BaseException, url: Url) -> AqworkerError:
    if isinstance(error, AqworkerError):
        return error
    if isinstance(error, exceptions.ChannelAccessRefused):
        return _missing_permission(error, {})
    if limit := _CONNECTION_LIMIT.search(str(error)):
        return TooManyConnections(
            f"{url} is at its limit on {limit[1] or limit[2]}s. "
            f"Close some, or raise the limit. The server says: {error}"
        )
    if limit := _OBJECT_LIMIT.search(str(error)):
        return ObjectLimit(
            f"{url} is at its limit on {limit[1]}s. Delete some, or raise the limit: aqworker "
            f"needs at most {_NEEDS[limit[1]]}. The server says: {error}"
        )
    if isinstance(error, _LOGIN_REFUSED) and url.credentials:  # the next password may be right
        return BrokerUnavailable(f"{url} refused the credential provider's login: {error}")
    if isinstance(error, _MISCONFIGURED) or isinstance(error.__cause__, _MISCONFIGURED):
        return ImproperlyConfigured(f"cannot use {url}: {error}")
    if isinstance(error, FileNotFoundError):
        return ImproperlyConfigured(
            f"cannot use {url}: check its cafile, certfile and keyfile: {error}"
        )
    has_reason = isinstance(error, exceptions.AMQPError | OSError) and error.args
    reason = error if has_reason else "the connection was closed"
    return BrokerUnavailable(f"cannot reach {url}: {reason}")


def explain_refused_vhost(close: Connection.Close, url: Url) -> AqworkerError:
    error = explain(ConnectionError(close.reply_text), url)
    if close.reply_code != 530 or isinstance(error, TooManyConnections):  # 530 is NOT_ALLOWED
        return error
    return ImproperlyConfigured(
        f"cannot use {url}: the virtual host {url.parts()['virtual_host']!r} does not exist, "
        f"or this user has no access to it. The server says: {close.reply_text}"
    )


@contextlib.contextmanager
def needing(permissions: Mapping[str, str]) -> Iterator[None]:
    """Say what a block needs, as {"queue 'name'": "write"}. Older servers name only the resource.

    What is not named is taken to need `read` if it is a queue, and `write` if it is an exchange.
    """
    try:
        yield
    except exceptions.ChannelAccessRefused as error:
        raise _missing_permission(error, permissions) from None


@contextlib.contextmanager
def declaring(kind: str, name: str, forwards: bool) -> Iterator[None]:
    try:
        with needing({f"{kind} '{name}'": "configure or read" if forwards else "configure"}):
            yield
    except (exceptions.ChannelPreconditionFailed, exceptions.ChannelLockedResource) as error:
        if _OBJECT_LIMIT.search(str(error)):
            raise
        raise NameTaken(
            f"the {kind} {name!r} exists on RabbitMQ with other arguments. "
            f"Delete it, or change the namespace setting. The server says: {error}"
        ) from None


def _missing_permission(error: Exception, permissions: Mapping[str, str]) -> AqworkerError:
    if re.search(r", backend \w+ returned an error", str(error)):
        return LoginExpired(f"RabbitMQ no longer accepts this connection's login: {error}")
    missing = "a permission"
    if denied := _DENIED.search(str(error)):
        named, resource, kind = denied.groups()
        usual = "read" if kind == "queue" else "write"
        missing = f"the {named or permissions.get(resource, usual)} permission on the {resource}"
    return MissingPermission(
        f"the RabbitMQ user lacks {missing}. Grant it configure, write and read on every name "
        f"in the namespace, with `rabbitmqctl set_permissions`. The server says: {error}"
    )
