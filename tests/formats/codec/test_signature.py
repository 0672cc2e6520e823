from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

import pytest
from msgspec.structs import astuple

from aqworker import InvalidArgument
from aqworker.formats.codec import TaskCodec

if TYPE_CHECKING:
    from collections.abc import Sized


def resize(
    path: str,
    /,
    size: Size,
    *steps: int,
    limit: int = None,  # noqa: RUF013
    of: Sized = (),
    **tags: Decimal,
):
    pass


@dataclass
class Size:
    width: int


def trip(*args, **kwargs):
    codec = TaskCodec("resize", resize)
    return codec.decode_arguments(*astuple(codec.encode_arguments(args, kwargs, 2**20)))


def test_every_kind_of_parameter_is_passed_as_it_was_given():
    named = {"cost": Decimal(1), "limit": None, "of": [1], "path": Decimal(2)}
    assert trip("a", Size(1), 2, 3, **named) == (["a", Size(1), 2, 3], named)
    assert trip("a", size=Size(1)) == (["a"], {"size": Size(1)})


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        (["a"], {}, "missing a required argument: 'size'"),
        (["a", Size(1)], {"size": Size(1)}, "multiple values for argument 'size'"),
        (["a", Size(1), 2, "3"], {}, r"steps\[1\] must be int"),
        (["a", Size(1)], {"limit": "x"}, "'limit' must be"),
        (["a", Size(1)], {"limit": 1, "cost": 1.5}, r"tags\['cost'\] must be decimal.Decimal"),
    ],
)
def test_a_wrong_call_names_the_parameter(args, kwargs, cause):
    with pytest.raises(InvalidArgument, match=cause):
        trip(*args, **kwargs)


def test_extra_and_misspelled_arguments_are_named():
    codec = TaskCodec("add", lambda x, y=0: None)
    with pytest.raises(InvalidArgument, match=r"too many positional arguments \(it takes x, y\)"):
        codec.encode_arguments([1, 2, 3], {}, 2**20)
    with pytest.raises(InvalidArgument, match="unexpected keyword argument 'z'"):
        codec.encode_arguments([1], {"z": 1}, 2**20)


def test_an_error_does_not_quote_the_value():
    with pytest.raises(InvalidArgument) as caught:
        trip("a", "hunter2")
    assert "hunter2" not in str(caught.value)
