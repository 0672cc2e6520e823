"""Turns arguments and results into JSON and back, so that they arrive as they were sent."""

from aqworker.formats.codec.annotations import signature_of
from aqworker.formats.codec.signature import (
    Arguments,
    TaskCodec,
    encode_untyped,
    encode_value,
    read_plain,
    too_large,
)

__all__ = [
    "Arguments",
    "TaskCodec",
    "encode_untyped",
    "encode_value",
    "read_plain",
    "signature_of",
    "too_large",
]
