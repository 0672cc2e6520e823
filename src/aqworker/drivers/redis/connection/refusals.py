"""What each of Redis's error replies means to the caller."""

import re

from redis.exceptions import InvalidResponse, RedisError

from aqworker.config.credentials import Login
from aqworker.config.urls import Url
from aqworker.drivers.redis.scripts import Command
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    ImproperlyConfigured,
    PermanentRefusal,
    ServerDown,
    ServerRefused,
    TooManyConnections,
    UnusableQueue,
)

CLOSED = "the connection was closed"

_KEYS_NAMED = 8
_BAD_LOGIN = ("NOAUTH", "WRONGPASS", "ERR invalid password")
# Each release and each hosted service words these its own way, and most have only the code ERR.
_BAD_HANDSHAKE = re.compile(r"\bauth\b|password|DB index|\bselect\b|\bclient\b", re.IGNORECASE)


class Refused(ServerRefused):
    """Redis answered with an error."""

    def __init__(self, url: Url, reply: str) -> None:
        self.code, _, self.text = reply.partition(" ")
        # PARTLY is from `all_or_none` in common.lua.
        super().__init__(f"{url} refused a command: {reply}", outcome_unknown="PARTLY" in reply)


class _WrongType(Refused, PermanentRefusal):
    """Another program has a key of ours."""


def explain(url: Url, reply: str, command: Command = ("PING",)) -> AqworkerError:
    reply = reply.partition(", with args")[0]  # which may be a password
    code = reply.partition(" ")[0]
    if "WRONGTYPE" in reply and "PARTLY" not in reply:
        advice = "exists with another type. Delete that key, or change the namespace setting"
        return _WrongType(url, f"WRONGTYPE {_name_keys(command) or 'one of its keys'} {advice}")
    if reply.startswith(_BAD_LOGIN) and url.credentials:
        return _login_refused(url, reply)
    if code == "NOPERM":
        name = "EVALSHA" if command[0] == b"EVALSHA" else str(command[0])
        about_keys = " key" in reply
        target = f" on {_name_keys(command) or 'its keys'}" * (about_keys or " channel" in reply)
        kind = UnusableQueue if about_keys else ImproperlyConfigured
        return kind(f"cannot use {url}: {reply} (refused: {name}{target})")
    if code in ("NOAUTH", "WRONGPASS", "DENIED"):
        return ImproperlyConfigured(f"cannot use {url}: {reply}")
    if code == "MOVED" and url.topology != "cluster":
        return ImproperlyConfigured(f"{url} is a node of a Redis Cluster. Write redis+cluster://")
    if reply.startswith("ERR max number of clients"):
        return TooManyConnections(f"cannot reach {url}: {reply}")
    if code == "LOADING":
        return ServerDown(f"cannot reach {url}: it is loading its data")
    return Refused(url, reply)


def explain_handshake(url: Url, reply: str, login: Login) -> AqworkerError:
    reply = reply.partition(", with args")[0].replace(f"'{login.password}'", "'***'")
    if reply.startswith(_BAD_LOGIN) and url.credentials:
        return _login_refused(url, reply)
    if reply.startswith((*_BAD_LOGIN, "NOPERM")) or _BAD_HANDSHAKE.search(reply):
        return ImproperlyConfigured(f"cannot use {url}: {reply}")
    return explain(url, reply)


def explain_unsent(url: Url, error: BaseException, timeout: float) -> AqworkerError:
    """Say why a link is not ready. Whatever became of the login, no command has left."""
    if isinstance(error, ImproperlyConfigured | ServerDown | TooManyConnections):
        return error
    if isinstance(error, BrokerUnavailable):
        unsent = BrokerUnavailable(str(error))
        unsent.__cause__ = error.__cause__  # such as a credential provider's error
        return unsent
    cause = error.__cause__ if isinstance(error, RedisError) else error
    if isinstance(cause, ValueError):  # such as a certificate that does not verify
        return ImproperlyConfigured(f"cannot use {url}: {cause}")
    reason = str(cause or "") or why_broken(error)
    if isinstance(error, TimeoutError):
        reason = url.no_answer(timeout)
    kind = ServerDown if isinstance(cause, ConnectionRefusedError) else BrokerUnavailable
    return kind(f"cannot reach {url}: {reason}")


def why_broken(error: BaseException | None) -> str:
    is_garbage = isinstance(error, InvalidResponse)
    return "what answers there is not Redis" if is_garbage else "the server closed the connection"


def _login_refused(url: Url, reply: str) -> BrokerUnavailable:
    """An outage, since the provider and the server do not change a password at one instant."""
    return BrokerUnavailable(f"{url} refused the login from {url.credentials}: {reply}")


def _name_keys(command: Command) -> str:
    """Redis does not say which of a command's keys or channels it means."""
    if command[0] in (b"EVALSHA", "EVAL"):
        keys = command[3 : 3 + int(command[2])]
    else:
        keys = () if command[0] == "XREADGROUP" else command[1:2]
    return " or ".join(map(repr, keys)) if len(keys) <= _KEYS_NAMED else ""
