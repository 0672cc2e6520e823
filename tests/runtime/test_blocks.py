"""A block's exception comes out as it went in."""

import contextlib
import traceback
from dataclasses import dataclass

import pytest

from aqworker.runtime import blocks


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


@blocks.contextmanager
def passing():
    yield


@blocks.contextmanager
def swallowing():
    with contextlib.suppress(BaseException):
        yield


@pytest.mark.parametrize("block", [passing, swallowing])
@pytest.mark.parametrize("make", [Frozen, StopIteration, SystemExit])
def test_an_exception_keeps_its_identity_and_its_frames(block, make):
    error = make(1)
    with pytest.raises(make) as caught, block():
        raise error
    assert caught.value is error
    assert len(traceback.extract_tb(error.__traceback__)) == 1
