"""A value arrives equal and with the same types, or the sender is told which parameter failed."""

import enum
import math
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID, uuid4

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import astuple

from aqworker import InvalidArgument, PayloadTooLarge
from aqworker.formats.codec import TaskCodec, encode_untyped, read_plain
from tests.support.codec import LIMIT, codec_for, trip
from tests.support.values import STANDARD, same

T = TypeVar("T")
UserId = NewType("UserId", int)


class Colour(enum.Enum):
    RED = 1
    PAIR = (1, 2)


class Mode(enum.StrEnum):
    FAST = "fast"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True, slots=True)
class Cat:
    name: str


@dataclass(frozen=True)
class Dog:
    name: str


@dataclass(frozen=True)
class Puppy(Dog):
    born: date


@dataclass
class Tree:
    label: Any
    children: list["Tree"] = field(default_factory=list)


@dataclass
class Doubled:
    value: int
    derived: int = field(init=False)

    def __post_init__(self):
        self.value *= 2
        self.derived = self.value + 1


@dataclass
class Box(Generic[T]):
    item: T


class Point(NamedTuple):
    x: float
    colour: Colour


class Order(msgspec.Struct, rename="camel", frozen=True):
    order_id: UUID
    note: str | msgspec.UnsetType = msgspec.UNSET


class Address(pydantic.BaseModel, extra="allow"):
    post_code: str = pydantic.Field(alias="zip")
    _visits: int = 0

    @pydantic.field_validator("post_code")
    @classmethod
    def prefixed(cls, value):
        return f"DE-{value}"


class Account(pydantic.BaseModel):
    password: pydantic.SecretStr
    site: pydantic.HttpUrl
    address: Address
    balance: float = 0
    extra: Any = None


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Filter(TypedDict, total=False):
    since: date
    pet: Cat


@pytest.mark.parametrize("value", STANDARD, ids=lambda value: type(value).__name__)
def test_standard_values_arrive_the_same_with_or_without_annotations(value):
    assert same(trip(value), value)
    assert same(trip(value, type(value)), value)
    assert same(trip({"deep": [value]}, dict[str, Any]), {"deep": [value]})


HASHABLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.just("$"),
    st.binary(),
    st.uuids(),
    st.dates(),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.datetimes(timezones=st.none() | st.just(UTC)).map(lambda moment: moment.replace(fold=0)),
)


@given(
    st.recursive(
        HASHABLE | st.frozensets(HASHABLE, max_size=3),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(HASHABLE, inner),
        max_leaves=12,
    )
)
def test_any_nesting_of_standard_values_arrives_the_same(value):
    assert same(trip(value), value)


def an_account():
    address = Address(zip="10115", floor=Decimal(3))
    address._visits = 2
    return Account(password="hunter2", site="https://example.com/a", address=address, extra=b"x")


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (Colour.PAIR, Colour),
        (Mode.FAST, Mode | str),
        (Mode.FAST, Literal[Mode.FAST]),
        (Access.READ | Access.WRITE, Access),
        ([Cat("a"), Dog("a")], list[Cat | Dog]),
        (Puppy("b", date(2030, 1, 1)), Dog),
        (Tree(uuid4(), [Tree(math.inf)]), Tree),
        (Doubled(2), Doubled),
        (Box(Cat("c")), Box[Cat]),
        ({Colour.RED: Point(1, Colour.RED)}, dict[Colour, Point]),
        (Order(uuid4()), Annotated[Order, "note"] | None),
        (an_account(), Account),
        (Page[Cat](items=[Cat("d")]), Page[Cat]),
        (Page(items=[Cat("d")]), Page[Cat]),
        ({"pet": Cat("e")}, Filter),
        (str(uuid4()), str | UUID),
        (b"raw", str | bytes),
        (7, float),
        (7, UserId),
        ((1, "a"), tuple[int, str]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_annotated_classes_arrive_as_themselves(value, hint):
    arrived = trip(value, hint)
    assert arrived == value
    assert same(arrived, value)


def test_a_pydantic_model_keeps_its_secret_and_which_fields_were_set():
    arrived = trip(an_account(), Account)
    assert arrived.password.get_secret_value() == "hunter2"
    assert arrived.model_fields_set == {"password", "site", "address", "extra"}
    assert arrived.address._visits == 2


class Text(str):
    pass


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def circular():
    value = {}
    value["self"] = value
    return value


@pytest.mark.parametrize(
    ("value", "hint", "cause"),
    [
        ("1", int, "must be int, not str"),
        (None, int, "must be int"),
        ([1, "2"], list[int], r"at value\[1\], must be int, not str"),
        ([1], tuple[int, ...], "must be tuple"),
        ((1,), tuple[int, int], "must be tuple"),
        ({"a": "b"}, dict[str, int], r"at value\['a'\], must be int"),
        ({"since": "today"}, Filter, r"at value\['since'\], must be datetime.date"),
        (True, Literal[1], "must be Literal"),
        ({"name": "a"}, Cat, r"must be \S+\.Cat, not dict"),
        (Cat("a"), ..., "Cat, which the task's annotations do not mention"),
        (Mode.FAST, ..., "Mode, which the task's annotations do not mention"),
        (object(), ..., "object, which cannot be sent"),
        (Text("a"), ..., "Text, which cannot be sent"),
        (defaultdict(lambda: 1), ..., "defaultdict whose factory"),
        ("\ud800", str, "lone surrogate"),
        ({"\ud800": 1}, ..., "lone surrogate"),
        (nested(5000), ..., "nested more than 100"),
        (circular(), ..., "contains itself"),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isascii() else type(each).__name__,
)
def test_what_would_not_arrive_the_same_is_refused_by_the_parameters_name(value, hint, cause):
    with pytest.raises(InvalidArgument, match=f"task: the parameter 'value'.*{cause}"):
        codec_for(hint).encode_arguments([value], {}, LIMIT)


def test_the_deepest_nesting_allowed_arrives():
    value = None
    for _ in range(49):
        value = Tree(None, [value] if value else [])
    assert trip(value, Tree) == value
    assert trip(nested(99)) == nested(99)


def much_shared():
    value = [0] * 1000
    for _ in range(20):
        value = [value] * 1000
    return value


@pytest.mark.parametrize(
    "make",
    [lambda: "x" * 2**20, lambda: b"x" * 900_000, lambda: "語" * 400_000, much_shared],
    ids=["text", "bytes", "wide text", "shared lists"],
)
def test_a_value_over_the_limit_is_refused(make):
    codec, value = codec_for(...), make()
    with pytest.raises(PayloadTooLarge, match=r"'value' is too large.*1,000,000 bytes"):
        codec.encode_arguments([value], {}, 10**6)
    with pytest.raises(PayloadTooLarge, match="the return value is too large"):
        codec.encode_result(value, 10**6)


@pytest.mark.parametrize(
    ("json", "hint", "expected"),
    [
        ('"2030-01-02T03:04:05Z"', datetime, datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)),
        ('"1.50"', Decimal | None, Decimal("1.50")),
        ('"a/b"', Path, Path("a/b")),
        ("[1, 2]", tuple[int, ...], (1, 2)),
        ('{"1": "fast"}', dict[int, Mode], {1: Mode.FAST}),
        ('[{"name": "a"}]', list[Cat], [Cat("a")]),
        ('{"zip": "1"}', Address, Address(zip="1")),
    ],
)
def test_plain_json_from_a_sender_without_the_annotations_is_converted(json, hint, expected):
    (value,), _ = codec_for(hint).decode_arguments(Raw(f"[{json}]"), Raw("{}"))
    assert same(value, expected)


@pytest.mark.parametrize(
    "json",
    [
        '{"$": "object", "class": "subprocess:Popen", "v": {"args": "true"}}',
        '{"$": "object", "class": "x:Cat", "v": {"colour": 1}}',
        '{"$": "pickle", "v": ""}',
        '{"$": "uuid", "v": 5}',
        '{"$": [], "v": 5}',
        '"a cat"',
        "[" * 600 + "]" * 600,
    ],
    ids=lambda json: json[:40],
)
def test_a_message_can_build_only_what_the_annotations_mention(json):
    with pytest.raises(InvalidArgument, match="'value'"):
        codec_for(Cat).decode_arguments(Raw(f"[{json}]"), Raw("{}"))


def test_a_sender_by_name_may_use_a_class_of_the_same_name_from_another_module():
    stand_in = dataclass(type("Cat", (), {"__annotations__": {"name": str}, "__module__": "web"}))
    arguments = encode_untyped("task", [stand_in("a")], {}, LIMIT)
    assert codec_for(Cat).decode_arguments(*astuple(arguments)) == ([Cat("a")], {})


def test_a_reader_without_the_annotations_gets_fields():
    encoded = codec_for(list[Puppy | Colour]).encode_result(
        [Puppy("a", date.min), Colour.RED], LIMIT
    )
    assert read_plain(encoded) == [{"name": "a", "born": date.min}, 1]


@pytest.mark.parametrize(
    "json", ['"hunter2"', '{"$": "object", "class": "x:Mode", "v": "hunter2"}']
)
def test_a_value_that_does_not_convert_is_not_quoted(json):
    with pytest.raises(InvalidArgument) as caught:
        codec_for(Mode).decode_arguments(Raw(f"[{json}]"), Raw("{}"))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "value", ["x" * 2000, "語" * 700, b"x" * 2000, [1.5] * 5000, Tree("x" * 2000)], ids=type
)
def test_a_size_error_gives_the_encoded_size(value):
    codec = codec_for(type(value))
    said = f"is too large: {len(codec.encode_result(value, LIMIT)):,} bytes when encoded"
    with pytest.raises(PayloadTooLarge, match=f"'value' {said}, and the limit is 1,000 bytes"):
        codec.encode_arguments([value], {}, 1000)
    with pytest.raises(PayloadTooLarge, match=f"the return value {said}"):
        codec.encode_result(value, 1000)


def test_a_size_error_tells_the_largest_argument_from_the_whole_call():
    codec = TaskCodec("task", lambda a, b: None)
    with pytest.raises(
        PayloadTooLarge, match=r"'b' takes 702 bytes, and the whole call .* 1,309 bytes"
    ):
        codec.encode_arguments(["x" * 600, "x" * 700], {}, 1000)


@pytest.mark.parametrize(
    "make", [much_shared, lambda: ["x" * 2**20] * 1000, lambda: ["語" * 2**20] * 10**4]
)
def test_a_value_far_over_the_limit_is_not_encoded(make):
    with pytest.raises(PayloadTooLarge, match=r"too large: at least [\d,]{9,} bytes"):
        codec_for(...).encode_arguments([make()], {}, 10**6)
