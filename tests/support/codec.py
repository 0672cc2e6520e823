"""Sending one value through a task's codec."""

import pytest
from msgspec.structs import astuple

from aqworker import InvalidArgument
from aqworker.formats.codec import TaskCodec
from tests.support.values import same

LIMIT = 8 * 2**20


def codec_for(hint, **options):
    """The codec of a task that takes and returns `hint`, or with `...` has no annotations."""

    def task(value): ...

    task.__annotations__ = {} if hint is ... else {"value": hint, "return": hint}
    return TaskCodec("task", task, **options)


def sent(value, hint=...):
    return astuple(codec_for(hint).encode_arguments([value], {}, LIMIT))


def received(message, hint=...):
    (arrived,), _ = codec_for(hint).decode_arguments(*message)
    return arrived


def trip(value, hint=...):
    """What arrives, which must be the same for an argument and for a result."""
    codec, arrived = codec_for(hint), received(sent(value, hint), hint)
    assert same(arrived, codec.decode_result(codec.encode_result(value, LIMIT)))
    return arrived


def refusal(value, hint=..., **options):
    with pytest.raises(InvalidArgument) as caught:
        codec_for(hint, **options).encode_arguments([value], {}, LIMIT)
    assert type(caught.value) is InvalidArgument
    return str(caught.value)
