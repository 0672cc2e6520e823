"""One dead letter, and reading it from the bytes that a broker keeps."""

import contextlib
import hashlib
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from aqworker.drivers.broker import LETTER_HEAD
from aqworker.errors import InvalidArgument
from aqworker.formats import message, previews, redaction
from aqworker.formats.codec import read_plain
from aqworker.formats.letters import DeadLetterHeader, DeathReason, decode_letter
from aqworker.formats.message import Message, Undecodable
from aqworker.formats.records import Failure

SMALL = 16 * 2**10
"""A listing always keeps a message of up to this many bytes."""


class _Preview(NamedTuple):
    """What operators see of a letter, noted before its message is left out."""

    arguments: tuple[str, str] | None
    failure: Failure


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A message that was set aside, whole, with the reason."""

    key: str
    """Names this letter and no other, for as long as it is kept."""
    id: str
    """The id that the job had, or one made up for a message that could not be read."""
    queue: str
    """The queue that the message came from."""
    task: str | None
    """The task's name, or None if the message could not be read."""
    reason: DeathReason
    """Why the message was set aside."""
    failure: Failure
    """The last error, as text."""
    attempt: int
    """The number of the job's last attempt, counted from 1."""
    died: datetime
    """When the message was set aside."""
    _body: bytes | None = field(repr=False, compare=False)
    hides_arguments: bool = False
    """Whether its task has `hide_arguments` set, or takes a secret."""
    _preview: _Preview | None = field(default=None, repr=False, compare=False)

    @property
    def has_body(self) -> bool:
        """False if a listing left a large message out. `get(letter.key)` has it."""
        return self._body is not None

    @property
    def body(self) -> bytes:
        """The message as the worker received it."""
        if self._body is None:
            raise InvalidArgument(
                f"the message of the dead letter {self.key} was not read, since it is large. "
                f"Use `await app.dead_letters.get({self.key!r})`"
            )
        return self._body

    def arguments(self) -> tuple[list[Any], dict[str, Any]] | None:
        """Return the call's args and kwargs, with models as plain fields. None if unreadable."""
        body = self.body
        with contextlib.suppress(ValueError, RecursionError):
            envelope = message.decode(body)
            return read_plain(envelope.args), read_plain(envelope.kwargs)
        return None

    def redacted(self) -> Self:
        """Return a copy to show to people, with "<hidden>" for hidden arguments and secrets."""
        if self._preview is not None:
            return replace(self, failure=self._preview.failure)
        body, failure = redaction.redact(self._body, self.failure, self.hides_arguments)
        return replace(self, _body=body, failure=failure)


def read_letter(queue: str, raw: bytes, size: int = 0) -> DeadLetter:
    """`size` is that of the whole letter, if `raw` is only its start."""
    size = size or len(raw)
    try:
        header, body = decode_letter(raw)
    except Undecodable as error:
        id = hashlib.sha256(raw[:LETTER_HEAD]).hexdigest()[:32]
        failure = Failure("Undecodable", str(error))
        header, body = (
            DeadLetterHeader(v=0, id=id, reason=DeathReason.UNDECODABLE, failure=failure, died=0),
            raw,
        )
    return DeadLetter(
        key=key_of(queue, raw, size),
        id=header.id,
        queue=queue,
        task=header.task,
        reason=header.reason,
        failure=header.failure,
        attempt=header.attempt,
        died=datetime.fromtimestamp(header.died, UTC),
        _body=body if len(raw) == size else None,
        hides_arguments=header.hidden,
    )


def key_of(queue: str, raw: bytes, size: int) -> str:
    """The key comes from the letter's start, which has its time of death to the microsecond."""
    digest = hashlib.sha256(b"%b %d %b" % (queue.encode(), size, raw[:LETTER_HEAD]))
    return f"dl-{digest.hexdigest()[:16]}"


def message_of(letter: DeadLetter) -> Message:
    """Raises Undecodable."""
    if not letter.has_body:
        raise Undecodable("it is larger than the server now lets it be read")
    failed = message.decode(letter.body)
    failed.hidden |= letter.hides_arguments
    return failed


def lightened(letter: DeadLetter) -> DeadLetter:
    """Leave out a large message, and keep what a listing shows of it."""
    if len(letter._body or b"") <= SMALL:
        return letter
    shown = letter.redacted()
    return replace(letter, _body=None, _preview=_Preview(short_arguments(shown), shown.failure))


def short_arguments(letter: DeadLetter) -> tuple[str, str] | None:
    """Return the start of the args and kwargs as text with no secret, or None if unreadable."""
    if letter._preview is not None:
        return letter._preview.arguments
    with contextlib.suppress(Undecodable):
        return previews.arguments_as_text(message_of(letter))
    return None
