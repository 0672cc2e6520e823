"""A registered codec carries a class of the user's anywhere that a standard type can go."""

import os
from collections.abc import Sized
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import numpy as np
import numpy.typing as npt
import pytest
from msgspec import Raw

from aqworker import ImproperlyConfigured, InvalidArgument, register_codec
from aqworker.errors import UnknownArgument
from aqworker.formats import previews
from aqworker.formats.codec import read_plain, registry
from aqworker.formats.message import NO_KWARGS
from tests.support.codec import LIMIT, codec_for, received, refusal, sent, trip

ARRAY = np.array([[1.5, np.nan], [3, 4]], dtype=np.float32)


@pytest.fixture(autouse=True)
def forget():
    """Start and end with no codecs. Call it to be a process that has none."""
    kept = dict(registry.BY_CLASS), dict(registry.BY_NAME)

    def clear():
        registry.BY_CLASS.clear()
        registry.BY_NAME.clear()

    clear()
    yield clear
    clear()
    registry.BY_CLASS.update(kept[0])
    registry.BY_NAME.update(kept[1])


def register_arrays():
    register_codec(
        np.ndarray,
        encode=lambda array: (array.dtype.str, array.shape, array.tobytes()),
        decode=lambda parts: np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy(),
    )


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __repr__(self):
        return f"Money({self.cents!r})"


def register_money(**changes):
    register_codec(Money, **{"encode": lambda money: money.cents, "decode": Money} | changes)


@dataclass
class Image:
    pixels: npt.NDArray[np.float32]

    def __post_init__(self):
        self.pixels *= 2


@pytest.mark.parametrize(
    "hint", [..., np.ndarray, npt.NDArray, npt.NDArray[np.float32] | None, npt.ArrayLike], ids=str
)
def test_an_array_arrives_under_any_of_its_annotations(hint):
    register_arrays()
    np.testing.assert_array_equal(trip(ARRAY, hint), ARRAY, strict=True)


def test_an_array_arrives_inside_containers_and_instances():
    register_arrays()
    value = {"a": [ARRAY], "b": [Image(ARRAY.copy())]}
    arrived = trip(value, dict[str, list[npt.NDArray[np.float32] | Image]])
    np.testing.assert_array_equal(arrived["a"][0], ARRAY, strict=True)
    np.testing.assert_array_equal(arrived["b"][0].pixels, ARRAY * 2, strict=True)


def test_the_annotation_is_still_checked():
    register_arrays()
    assert "not list" in refusal([1.0], npt.NDArray[np.float64])
    assert "not numpy.ndarray. Call its tolist()" in refusal(ARRAY, list[float])


def test_an_unsupported_type_and_an_unregistered_subclass_point_to_register_codec():
    assert "register_codec" in refusal(ARRAY, np.ndarray)
    register_arrays()
    assert "MaskedArray" in (said := refusal(np.ma.array([1]), np.ndarray))
    assert "register_codec for this exact class" in said


def test_a_codec_may_encode_differently_each_time():
    @dataclass
    class Bill:
        total: Money

    register_money(encode=lambda money: (os.urandom(8), money.cents), decode=lambda v: Money(v[1]))
    assert trip(Bill(Money(5)), Bill).total.cents == 5


def test_a_codec_comes_before_the_way_that_a_dataclass_is_sent_and_old_messages_still_open():
    @dataclass
    class Point:
        x: int

    old = sent(Point(1), Point)
    register_codec(Point, encode=lambda point: f"x={point.x}", decode=lambda v: Point(int(v[2:])))
    assert b"x=1" in bytes(sent(Point(1))[0])
    assert received(old, Point) == trip(Point(1)) == Point(1)


def test_a_reader_without_the_codec_shows_what_was_encoded_and_a_worker_waits(forget):
    register_money()
    message, result = sent(Money(Decimal(5))), codec_for(...).encode_result(Money(5), LIMIT)
    assert (read_plain(result).cents, previews.value(result)) == (5, 5)
    forget()
    assert read_plain(message[0]) == [Decimal(5)]
    with pytest.raises(UnknownArgument, match="Money', for which this process has no codec"):
        received(message)


def test_a_name_outlasts_a_move_of_the_class():
    register_money(name="old.place:Cash")
    stored = Raw('[{"$": "object", "class": "old.place:Cash", "codec": true, "v": 5}]')
    assert received((stored, NO_KWARGS)).cents == 5


def test_plain_json_goes_through_the_codec_of_the_annotated_class():
    register_money(decode=lambda cents: Money(int(cents)))
    assert received((Raw("[[5]]"), NO_KWARGS), list[Money])[0].cents == 5
    with pytest.raises(InvalidArgument, match="decode function of its codec raised ValueError"):
        received((Raw('["x"]'), NO_KWARGS), Money)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"encode": lambda m: int(m.cents)},
            "encode function of its codec raised ValueError at test_",
        ),
        ({"decode": lambda v: int(v)}, "decode function of its codec raised ValueError at test_"),
        ({"decode": str}, "decode function of its codec returned a str"),
        ({"encode": lambda m: [object()]}, "at value[0]<encoded>[0], holds an object"),
        ({"encode": lambda m: m}, "contains itself"),
    ],
)
def test_a_faulty_codec_is_reported_to_the_sender_without_the_value(changes, said):
    register_money(**changes)
    error = refusal([Money("hunter2")])
    assert said in error
    assert "hunter2" not in error


def test_a_class_or_a_name_has_one_codec_though_the_same_line_may_run_again():
    register_arrays()
    register_arrays()
    with pytest.raises(ImproperlyConfigured, match=r"numpy\.ndarray already has another codec"):
        register_codec(np.ndarray, encode=np.ndarray.tolist, decode=np.array)
    with pytest.raises(ImproperlyConfigured, match="named 'numpy:ndarray'"):
        register_money(name="numpy:ndarray")


@pytest.mark.parametrize(
    ("cls", "said"),
    [
        *((cls, "by itself") for cls in (str, dict, datetime)),
        *((cls, "one exact class") for cls in (object, Sized)),
        (list[int], "must be a class"),
        (Money(1), "must be a class"),
    ],
)
def test_only_a_concrete_class_of_ones_own_can_be_registered(cls, said):
    with pytest.raises(ImproperlyConfigured, match=said):
        register_codec(cls, encode=str, decode=str)
