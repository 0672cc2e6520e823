"""A block's exception comes out as it went in."""

import contextlib
import traceback
from dataclasses import dataclass

import pytest

from aqworker import App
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


def test_a_direct_call_of_a_task_lets_a_frozen_exception_through():
    app = App("frozen")

    @app.resource
    def client():
        yield

    @app.task
    def fail() -> None:
        raise Frozen(1)

    with pytest.raises(Frozen), client.replaced(None):
        fail()
