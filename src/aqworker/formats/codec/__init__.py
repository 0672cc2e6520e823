"""Turns arguments and results into JSON and back, so that they arrive as they were sent."""

from aqworker.formats.codec.annotations import signature_of
from aqworker.formats.codec.registry import register_codec
from aqworker.formats.codec.signature import (
    Arguments,
    TaskCodec,
    encode_untyped,
    encode_value,
    read_plain,
    too_large,
)
from aqworker.formats.codec.unpacking import STATE

__all__ = [
    "STATE",
    "Arguments",
    "TaskCodec",
    "encode_untyped",
    "encode_value",
    "read_plain",
    "register_codec",
    "signature_of",
    "too_large",
]
