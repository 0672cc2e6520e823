"""Reading Celery's control requests, and the replies to a `hello`. No I/O."""

import re
from typing import Annotated, Any, TypeVar

import kombu
import msgspec
from kombu import matcher
from msgspec import Meta

from aqworker.config import names
from aqworker.formats.message import Undecodable

T = TypeVar("T")

JSON = "application/json"

MAX_SIZE = 16 * 2**20
"""A `hello` from a worker that knows Celery's limit of 50,000 revoked ids has 2 MB."""

_Short = Annotated[str, Meta(max_length=255)]


class ReplyTo(msgspec.Struct, frozen=True):
    exchange: _Short
    routing_key: _Short


class ControlRequest(msgspec.Struct):
    method: _Short
    arguments: dict[str, Any] | None = None
    destination: list[str] | None = None
    pattern: _Short | None = None
    matcher: _Short | None = None
    reply_to: ReplyTo | None = None
    ticket: _Short | None = None
    fingerprint: str = ""
    """The same in every worker that hears this request. It is set on arrival."""

    @property
    def is_for_all(self) -> bool:
        return not (self.destination or (self.pattern and self.matcher))

    def addresses(self, aliases: set[str]) -> bool:
        """Whether a worker with these names is meant. Raises Undecodable for a bad pattern."""
        if self.destination:
            return not aliases.isdisjoint(self.destination)
        pattern = (self.pattern or "").encode(errors="replace")
        try:
            return self.is_for_all or any(
                matcher.match(name.encode(), pattern, self.matcher) for name in aliases
            )
        except (matcher.MatcherNotInstalled, re.error) as error:
            raise Undecodable(f"its pattern cannot be used: {error}") from None


class Greeting(msgspec.Struct):
    """A worker's reply to `hello`."""

    revoked: Any = None


def read_request(message: kombu.Message) -> ControlRequest:
    request = _read(message, ControlRequest)
    request.fingerprint = names.digest(repr(message.body), clock_of(message))
    return request


def read_greetings(message: kombu.Message) -> list[Greeting]:
    return [each for each in _read(message, dict[str, Greeting | None]).values() if each]


def clock_of(message: kombu.Message) -> int:
    clock: object = message.headers.get("clock") if isinstance(message.headers, dict) else None
    return clock if type(clock) is int and 0 <= clock <= 2**53 else 0


def _read(message: kombu.Message, shape: type[T]) -> T:
    if message.content_type != JSON:
        raise Undecodable(
            f"its content type is {message.content_type!r:.60}, and only JSON is read. Nothing is "
            "unpickled. Set its sender's task_serializer to 'json'"
        )
    if len(message.body or b"") > MAX_SIZE:
        raise Undecodable(f"it is larger than {MAX_SIZE} bytes")
    try:
        return msgspec.convert(message.decode(), shape)
    except msgspec.ValidationError as error:
        raise Undecodable(f"it is not in Celery's format: {error}") from None
    except Exception as error:  # whose text may quote the message
        cause = type(error.__cause__ or error.__context__ or error).__name__
        raise Undecodable(f"it is not valid JSON: {cause}") from None
