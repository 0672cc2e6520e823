"""A subclass or look-alike arrives equal, as the type that its annotation names, or is refused."""

import enum
import math
import os
from collections import ChainMap, OrderedDict, UserList, UserString, defaultdict, deque, namedtuple
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    LiteralString,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)
from uuid import UUID

import numpy as np
import pydantic
import pytest
from django.db.models import IntegerChoices, TextChoices
from django.utils.datastructures import MultiValueDict
from django.utils.functional import lazystr
from django.utils.safestring import SafeString
from msgspec.structs import astuple

from aqworker.errors import UnknownArgument
from aqworker.formats.codec import encode_untyped
from tests.support.codec import LIMIT, received, refusal, sent, trip
from tests.support.values import BERLIN, same

T = TypeVar("T")
Pair = namedtuple("Pair", "x y")
Mode = enum.StrEnum("Mode", ["FAST"])
Level = enum.IntEnum("Level", ["LOW"])
Mixed = enum.Enum("Mixed", {"A": "a"}, type=str)
AMBIGUOUS = {"year": 2030, "month": 10, "day": 27, "hour": 2, "tzinfo": BERLIN, "fold": 1}


class Size(TextChoices):
    BIG = "big", "Large"


class Stars(IntegerChoices):
    ONE = 1, "Poor"


def sub(base):
    return type(f"My{base.__name__}", (base,), {})


class Row(TypedDict):
    name: str
    score: NotRequired[float]


@dataclass
class Box(Generic[T]):
    item: T
    label: str = ""


class Model(pydantic.BaseModel):
    scores: list[float]


SCALARS = [
    (SafeString("<b>"), str, "<b>"),
    (lazystr("hello"), str, "hello"),
    (UserString("a"), str, "a"),
    (np.str_("a"), str, "a"),
    (Mode.FAST, str, "fast"),
    (Mixed.A, str, "a"),
    (Size.BIG, str, "big"),
    (Size.BIG, Literal["big", "small"], "big"),
    (Size.BIG, NewType("Name", str), "big"),
    (Size.BIG, Annotated[str, []], "big"),
    (Size.BIG, TypeVar("Text", str, bytes), "big"),
    (Size.BIG, LiteralString, "big"),
    (Level.LOW, int, 1),
    (Stars.ONE, str | int | None, 1),
    (np.int64(3), int, 3),
    (np.int64(3), float | int, 3),
    (np.int64(3), float, 3.0),
    (np.uint64(2**64 - 1), int, 2**64 - 1),
    (np.float64(0.1), float, 0.1),
    (np.float32(0.5), int | float, 0.5),
    (np.complex128(1j), complex, 1j),
    (np.True_, bool, True),
    (np.datetime64("2030-01-02T03:00:00"), datetime, datetime(2030, 1, 2, 3)),
    (sub(bytes)(b"a"), bytes, b"a"),
    (memoryview(b"a"), bytes, b"a"),
    (sub(datetime)(**AMBIGUOUS), datetime, datetime(**AMBIGUOUS)),
    (sub(datetime)(2030, 1, 2, 3), date, datetime(2030, 1, 2, 3)),
    (sub(date)(2030, 1, 2), date, date(2030, 1, 2)),
    (sub(timedelta)(1), timedelta, timedelta(1)),
    (sub(Decimal)("1.50"), Decimal, Decimal("1.50")),
    (sub(UUID)(int=1), UUID, UUID(int=1)),
    (sub(type(Path()))("a/b"), Path, Path("a/b")),
    (sub(type(Path()))("a/b"), str | os.PathLike[str], Path("a/b")),
    (Pair(1, Mode.FAST), tuple[int, str], (1, "fast")),
]
CONTAINERS = [
    (np.float64("nan"), float, math.nan),
    (defaultdict(list, a=[1]), dict, {"a": [1]}),
    (defaultdict(lambda: 0, a=np.int64(1)), dict[str, int], {"a": 1}),
    (MappingProxyType({"a": 1}), Mapping[str, int], {"a": 1}),
    (ChainMap({"a": 1}, {"a": 2, "b": 3}), Mapping, {"a": 1, "b": 3}),
    (sub(OrderedDict)(a=1), OrderedDict, OrderedDict(a=1)),
    (UserList([1]), Sequence[int], [1]),
    (sub(list)([1]), list, [1]),
    (Pair(1, 2), Sequence[int], (1, 2)),
    (sub(set)({Mode.FAST}), set[str], {"fast"}),
    ({"name": Size.BIG, "score": np.float64(1)}, Row, {"name": "big", "score": 1.0}),
    (Box(np.int64(1), SafeString("a")), Box[int], Box(1, "a")),
    (Model.model_construct(scores=[np.float64(1)]), Model, Model(scores=[1.0])),
]


def named(each):
    return type(each).__name__


@pytest.mark.parametrize(("value", "hint", "plain"), SCALARS + CONTAINERS, ids=named)
def test_it_arrives_as_the_annotated_type_at_any_depth(value, hint, plain):
    assert same(trip(value, hint), plain)
    assert same(trip({"a": [(value,)]}, dict[str, list[tuple[hint, ...]]]), {"a": [(plain,)]})
    assert same(trip(Box(value), Box[hint]).item, plain)


@pytest.mark.parametrize(("value", "hint", "plain"), SCALARS, ids=named)
def test_a_key_arrives_as_the_annotated_type(value, hint, plain):
    assert same(trip({value: 1}, dict[hint, int]), {plain: 1})


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (range(10**15), Sequence[int]),
        (deque([1], maxlen=3), Iterable[int]),
        (defaultdict(list, a=[1]), defaultdict[str, list[int]]),
        (defaultdict(None, a=1), Any),
    ],
    ids=named,
)
def test_a_standard_collection_that_equals_no_list_arrives_as_itself(value, hint):
    assert same(trip(value, hint), value)
    assert repr(trip(value)) == repr(value)


@pytest.mark.parametrize(
    ("value", "hint", "said"),
    [
        (SafeString("a"), ..., "annotate this place as str, or write ''.join(...)"),
        (lazystr("a"), Any, "annotate this place as str, or write str(...)"),
        ({"n": np.int64(1)}, dict[str, Any], "at value['n'], holds a numpy.int64"),
        (np.True_, object, "annotate this place as bool, or write bool(...)"),
        (np.float64(1), int, "must be int, not numpy.float64"),
        (np.int64(2**53 + 1), float, "must be float, not numpy.int64"),
        (np.int64(1), np.int64, "register_codec"),
        (enum.Enum("Plain", {"A": "a"}).A, str, "must be str, not"),
        (pydantic.SecretStr("a"), str, "must be str, not pydantic.types.SecretStr"),
        (np.zeros(1), list[float], "not numpy.ndarray. Call its tolist()"),
        (deque([1]), list[int], "not collections.deque. Write list(...)"),
        (range(3), list[int], "not range. Write list(...)"),
        (range(3), Sequence[str], "at value[0], must be str, not int"),
        ({"a": 1}.keys(), Sequence[str], "not dict_keys. Write list(...)"),
        ({"a": 1}.values(), Iterable[int], "Write list(...)"),
        ({"a": 1}.items(), ..., "Write list(...)"),
        (np.float64(1), np.floating, "the annotation asks for numpy.floating. Make that float"),
        (bytearray(1), bytes, "Write bytes(...)"),
        (MappingProxyType({}), ..., "annotate this place as dict"),
        (MultiValueDict({"a": ["1", "2"]}), dict, "data.getlist(key)"),
    ],
    ids=named,
)
def test_what_would_not_arrive_equal_and_as_annotated_is_refused_with_advice(value, hint, said):
    assert said in refusal(value, hint)


def test_a_generator_is_refused_and_not_used_up():
    numbers = (each for each in [1, 2])
    assert "generator, which cannot be sent as it is. Write list(...)" in refusal(
        numbers, Iterable[int]
    )
    assert [*numbers] == [1, 2]


@pytest.mark.parametrize(
    ("value", "hint", "plain"),
    [(Size.BIG, str, "big"), (Level.LOW, int, 1), (Pair(1, 2), tuple[int, int], (1, 2))],
)
def test_a_next_step_that_lacks_the_class_gets_the_annotated_type(value, hint, plain):
    message = sent([value], list[type(value)])
    assert same(received(message, list[hint]), [plain])
    with pytest.raises(UnknownArgument, match="annotations do not mention"):
        received(message)


@pytest.mark.parametrize(
    ("value", "hint", "plain"),
    [(SafeString("a"), str, "a"), (np.float64(1), float, 1.0), (Size.BIG, str, "big")],
)
def test_for_a_task_sent_by_name_the_workers_annotation_decides(value, hint, plain):
    message = astuple(encode_untyped("task", [{"a": value}], {}, LIMIT))
    assert same(received(message, dict[str, hint]), {"a": plain})
    with pytest.raises(UnknownArgument, match=type(value).__name__):
        received(message, dict[str, Any])
