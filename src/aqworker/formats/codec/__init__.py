"""Turns arguments and results into JSON and back, so that they arrive as they were sent."""

from aqworker.formats.codec.annotations import resolved_signature, signature_of
from aqworker.formats.codec.credentials import Credentials
from aqworker.formats.codec.items import item_signature
from aqworker.formats.codec.registry import register_codec
from aqworker.formats.codec.signature import Arguments, TaskCodec, encode_untyped
from aqworker.formats.codec.slots import too_large
from aqworker.formats.codec.unpacking import STATE
from aqworker.formats.codec.values import (
    ValueCodec,
    encode_failure,
    encode_value,
    read_plain,
    return_codec,
    value_codec,
)

__all__ = [
    "STATE",
    "Arguments",
    "Credentials",
    "TaskCodec",
    "ValueCodec",
    "encode_failure",
    "encode_untyped",
    "encode_value",
    "item_signature",
    "read_plain",
    "register_codec",
    "resolved_signature",
    "return_codec",
    "signature_of",
    "too_large",
    "value_codec",
]
