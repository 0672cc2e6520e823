"""The outside of a Celery message: its headers, its properties, and the bytes of its body.

kombu's own classes are not used for this, since they decompress without a bound.
"""

import base64
import bz2
import json
import lzma
import zlib
from collections.abc import Callable
from typing import Any

import msgspec

from aqworker.errors import AqworkerError

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "application/x-gzip": zlib.decompressobj,  # in spite of its name
    "application/x-bz2": bz2.BZ2Decompressor,
    "application/x-lzma": lambda: lzma.LZMADecompressor(memlimit=2**27),
}
_AMQP_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode", "expiration")


class Unreadable(AqworkerError):
    """A message cannot become a job. The text says why, and quotes none of its arguments."""


class Envelope(msgspec.Struct):
    body: str
    properties: dict[str, Any]
    headers: dict[str, Any] | None = None
    content_type: str | None = msgspec.field(name="content-type", default=None)
    content_encoding: str | None = msgspec.field(name="content-encoding", default=None)

    def content(self, max_size: int) -> bytes:
        """Return the body as its serializer wrote it."""
        try:
            is_base64 = self.properties.get("body_encoding") == "base64"
            content = base64.b64decode(self.body) if is_base64 else self.body.encode()
        except ValueError as error:
            raise Unreadable(f"its body is malformed: {error}") from None
        if compression := (self.headers or {}).get("compression"):
            content = _decompress(content, str(compression), max_size + 1)
        if len(content) > max_size:
            raise Unreadable(f"its body is larger than max_message_size, {max_size:,} bytes")
        return content


def read(envelope: bytes) -> Envelope:
    try:
        return msgspec.convert(json.loads(envelope), Envelope)  # json, since headers may hold NaN
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not a Celery message: {error}") from None


def of_amqp(message: Any) -> bytes:
    """Put a message from RabbitMQ in the form that it would have on Redis."""
    given, route = message.properties, message.delivery_info
    properties = {name: given[name] for name in _AMQP_PROPERTIES if name in given}
    properties["delivery_info"] = {name: route[name] for name in ("exchange", "routing_key")}
    body = message.body.encode() if isinstance(message.body, str) else message.body
    envelope = {
        "body": base64.b64encode(body).decode(),
        "content-type": given.get("content_type"),
        "content-encoding": given.get("content_encoding"),
        "headers": dict(given.get("application_headers") or {}),
        "properties": properties | {"body_encoding": "base64"},
    }
    envelope["headers"].pop("x-delivery-count", None)  # so that a redelivery has the same bytes
    envelope["headers"].pop("x-acquired-count", None)
    return json.dumps(envelope, default=str).encode()


def _decompress(content: bytes, compression: str, most: int) -> bytes:
    if compression not in _DECOMPRESSORS:
        raise Unreadable(
            f"it is compressed with {compression!r:.60}. Send it with gzip, zlib, bzip2 or lzma"
        )
    try:
        whole: bytes = _DECOMPRESSORS[compression]().decompress(content, most)
    except (zlib.error, lzma.LZMAError, OSError) as error:
        raise Unreadable(f"its body cannot be decompressed: {error}") from None
    return whole
