"""What the intake needs of Celery's broker. Every method blocks, and all run on one thread."""

import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import kombu

Quotas = Mapping[str, int]
"""How many messages may be taken from each queue. A queue that is paused or cancelled is absent."""


@dataclass(frozen=True, slots=True)
class TakenMessage:
    """A message that Celery's broker delivers again unless it is acknowledged."""

    queue: str
    envelope: bytes
    """The message in the JSON form that kombu gives it on Redis."""
    receipt: Any
    unique_tag: bytes | None = None
    """What sets it apart from every other message that is published, if anything does."""
    redelivered: bool = False


class ReturnedMessage(NamedTuple):
    """A message that was acknowledged, and is to be in its queue again."""

    body: str
    headers: dict[str, Any]
    properties: dict[str, Any]


class MessageSource(Protocol):
    def open(self, connection: kombu.Connection) -> None:
        """Use this connection from now on. After an error, `close` is called first."""

    def declare(self, queue: kombu.Queue) -> None:
        """Create and bind a queue, as a Celery worker does before it consumes one."""

    def take(self, quotas: Quotas) -> list[TakenMessage]:
        """Return messages that are there now, the most urgent first."""

    def watch(self, quotas: Quotas) -> list[socket.socket] | None:
        """Return sockets that become readable when a message comes, or None if one has come."""

    def ack(self, done: Sequence[TakenMessage], quotas: Quotas) -> bool:
        """Forget messages, and say whether that worked. `quotas` are those of the next `take`."""

    def keep_alive(self) -> None:
        """Show that the messages taken are still held. It is called about once a second."""

    def requeue_unacked(self) -> None:
        """Return every message that has not been acknowledged to its queue."""

    def republish(self, queue: str, messages: Iterable[ReturnedMessage]) -> None:
        """Add JSON messages to a queue, at its head if that can be done. Wait for the server."""

    def close(self) -> None:
        """Drop what belongs to the connection, without talking to the server."""

    def urgency(self, priority: int, queue: kombu.Queue) -> float:
        """Return where a priority stands, from 0 for the last to be served to 1 for the first."""
