"""An instance arrives with the state that it had, whatever its constructor does."""

import functools
import io
import logging
import os
import re
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import InitVar, dataclass, field, make_dataclass
from enum import Enum
from typing import Literal, NamedTuple, TypedDict
from uuid import uuid4

import attrs
import msgspec
import numpy as np
import pydantic
import pytest
from django.utils.functional import cached_property as django_cached_property
from django.utils.safestring import SafeString
from msgspec import Raw
from msgspec.structs import astuple
from sqlalchemy import create_engine, orm

from aqworker import InvalidArgument
from aqworker.errors import UnknownArgument
from aqworker.formats import message, previews, redaction
from aqworker.formats.codec import TaskCodec, encode_untyped
from aqworker.formats.records import Failure
from tests.support.codec import LIMIT, received, refusal, sent, trip


@dataclass
class Keyed:
    amount: int

    def __post_init__(self):
        self.key = uuid4().hex


@dataclass(frozen=True)
class FrozenKeyed:
    __slots__ = ("amount", "key")
    amount: int

    def __post_init__(self):
        object.__setattr__(self, "key", uuid4())


@dataclass
class Cached:
    @functools.cached_property
    def key(self):
        return uuid4()

    @functools.cached_property
    def lock(self):
        return threading.Lock()


@dataclass(kw_only=True)
class Salted:
    salt: InitVar[str]
    digest: str = field(init=False)

    def __post_init__(self, salt):
        self.digest, self.key = salt * 2, uuid4()


@dataclass(init=False, slots=True)
class OwnInit:
    key: int

    def __init__(self, euros):
        self.key = euros * 100


@dataclass
class Splitting:
    key: list[str]

    def __post_init__(self):
        self.key = self.key.split(",")


@dataclass
class Appending:
    key: list[str]

    def __post_init__(self):
        self.key.append(uuid4().hex)


@dataclass
class Raising:
    key: Keyed

    def __post_init__(self):
        self.key.amount += 1


class KeyedStruct(msgspec.Struct, dict=True):
    amount: int

    def __post_init__(self):
        self.amount, self.key = self.amount * 2, uuid4()


class SplittingStruct(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    other: int = 0
    key: list[str]

    def __post_init__(self):
        msgspec.structs.force_setattr(self, "key", self.key.split(","))


class Scaled(NamedTuple("Scaled", [("key", int)])):
    def __new__(cls, euros):
        return super().__new__(cls, euros * 100)


class Doubling(NamedTuple("Doubling", [("key", int)])):
    def __new__(cls, key):
        return super().__new__(cls, key * 2)


class KeyedModel(pydantic.BaseModel, frozen=True, extra="allow"):
    left: int = pydantic.Field(alias="right")
    right: int = pydantic.Field(alias="left")
    _key: str = pydantic.PrivateAttr(default_factory=lambda: uuid4().hex)

    @property
    def key(self):
        return self._key


class SplittingModel(pydantic.BaseModel):
    key: str | list[str]
    other: int = 0
    _seen: int = 0

    def model_post_init(self, context):
        self.key = self.key.split(",")


class Root(pydantic.RootModel[list[int]]):
    _key: str = pydantic.PrivateAttr(default_factory=lambda: uuid4().hex)
    key = property(lambda self: self._key)


@pydantic.dataclasses.dataclass
class Validated:
    key: str = pydantic.Field(alias="id")

    @pydantic.field_validator("key")
    @classmethod
    def prefixed(cls, value):
        return f"id-{value}"


@attrs.frozen(cache_hash=True)
class Converted:
    _text: tuple[str, ...] = attrs.field(converter=lambda text: tuple(text.split(",")))
    key: str = attrs.field(init=False, factory=lambda: uuid4().hex)


@attrs.define(slots=False)
class KeyedAttrs:
    amount: int = attrs.field(converter=lambda amount: amount * 2)

    def __attrs_post_init__(self):
        self.key = uuid4()


@pytest.mark.parametrize(
    "value",
    [
        *(Keyed(1), FrozenKeyed(1), Salted(salt="a"), OwnInit(2), Splitting("a,b")),
        *(Appending([]), Raising(Keyed(1)), KeyedStruct(1)),
        *(Scaled(1), Doubling(1), KeyedModel(left=1, right=2, more=3, **{"$": 1})),
        *(SplittingModel(key="a,b"), Root([1]), Validated(id="a"), Converted("a,b"), KeyedAttrs(1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_instance_arrives_equal_and_with_its_key(value):
    cls, key = type(value), value.key
    by_name = received(astuple(encode_untyped("task", [value], {}, LIMIT)), cls)
    for arrived in trip(value, cls), trip([value], list[cls])[0], by_name:
        assert (type(arrived), arrived, arrived.key) == (cls, value, key)
        assert getattr(arrived, "__dict__", None) == getattr(value, "__dict__", None)


def test_a_struct_that_its_constructor_cannot_rebuild_is_refused_and_gains_no_subclass():
    assert "cannot be rebuilt" in refusal(SplittingStruct(key="a,b"), SplittingStruct)
    assert not SplittingStruct.__subclasses__()


def test_a_call_by_name_is_rehearsed_even_with_a_lookalike_in_it():
    value = [Salted(salt="a"), Raising(Keyed(1)), Child(SafeString("a")), {SafeString("b"), "a"}]
    message = astuple(encode_untyped("task", [value], {}, LIMIT))
    assert received(message, list[Salted | Raising | Child | set[str]]) == value


@pytest.mark.parametrize(
    ("decorate", "base", "cached"),
    [
        (dataclass, object, functools.cached_property),
        (dataclass, object, django_cached_property),
        (attrs.define, object, functools.cached_property),
        (lambda cls: cls, pydantic.BaseModel, functools.cached_property),
    ],
)
def test_a_cache_is_not_sent(decorate, base, cached):
    @decorate
    class Report(base):
        @cached
        def pages(self):
            return "x" * 2 * LIMIT

    value = Report()
    assert value.pages
    assert b"pages" not in bytes(sent(value, Report)[0])
    assert received(sent(value, Report), Report).pages == value.pages


def holder(**makers):
    """A dataclass whose constructor sets these attributes."""

    def set_up(self):
        vars(self).update({name: make() for name, make in makers.items()})

    return make_dataclass("Holder", [], namespace={"__post_init__": set_up})


@pytest.mark.parametrize(
    ("name", "variable", "shape"),
    [
        *(
            (name, "PLAIN", str)
            for name in ("password", "_db_pwd", "apiKey", "client_secret", "auth", "sentry_dsn")
        ),
        ("headers", "PLAIN", lambda secret: [{"X-Api-Key": secret}]),
        ("headers", "PLAIN", lambda secret: [("Authorization", secret)]),
        ("url", "PLAIN", "redis://:{}@cache/0".format),
        ("key", "STRIPE_KEY", str.encode),
        ("header", "GITHUB_TOKEN", "Bearer {}".format),
    ],
)
def test_a_credential_that_the_constructor_sets_is_the_readers_own(
    monkeypatch, name, variable, shape
):
    cls = holder(**{name: lambda: shape(os.environ[variable])}, csrf_token=uuid4)
    value, hint = [Salted(salt="a"), Raising(Keyed(1))], list[cls | Salted | Raising]
    monkeypatch.setenv(variable, "hunter2-of-the-sender")
    value.append(cls())
    messages = sent(value, hint), astuple(encode_untyped("task", [value], {}, LIMIT))
    monkeypatch.setenv(variable, "hunter2-of-the-worker")
    for each in messages:
        assert b"hunter2" not in bytes(each[0])
        arrived = vars(received(each, hint)[2])
        assert arrived == {name: shape("hunter2-of-the-worker"), "csrf_token": value[2].csrf_token}


@pytest.mark.parametrize("name", ["key", "cache_key", "author", "passenger", "day"])
@pytest.mark.parametrize("first", ["1", "/srv/shop/today", "https://ada@shop:8000/a"])
def test_any_other_attribute_is_the_senders_though_the_constructor_repeats_it(
    monkeypatch, name, first
):
    monkeypatch.setenv("USE_AUTH", "1")
    monkeypatch.setenv("PWD", "/srv/shop")
    today = [first]
    cls = holder(**{name: lambda: today[0]})
    message = sent(cls(), cls)
    today[0] = "another"
    assert vars(received(message, cls)) == {name: first}


def test_a_credential_that_was_set_later_is_sent_for_that_instance_alone():
    cls = holder(password=lambda: "hunter2")
    value = [cls(), cls()]
    value[1].password = "chosen"
    assert b"hunter2" not in bytes(sent(value, list[cls])[0])
    assert [each.password for each in trip(value, list[cls])] == ["hunter2", "chosen"]


def test_what_the_readers_constructor_does_to_a_container_is_undone():
    host = ["sender"]

    @dataclass
    class Stamped:
        meta: dict

        def __post_init__(self):
            self.meta["where"]["host"] = host[0]

    message = sent(Stamped({"where": {}}), Stamped)
    host[0] = "worker"
    assert received(message, Stamped).meta == {"where": {"host": "sender"}}


class Key:
    def __init__(self, value):
        self.value = value


def closure(value):
    return lambda: value


@pytest.mark.parametrize(
    ("make", "other"),
    [
        (lambda: Key(1), Key(2)),
        (lambda: int, float),
        (lambda: min, max),
        (lambda: np.ones(2), np.ones(1)),
        (io.StringIO, io.StringIO("abc")),
        (lambda: closure(1), closure(2)),
        (lambda: functools.partial(round, ndigits=1), functools.partial(round, ndigits=2)),
        (lambda: {"lock": threading.Lock(), "n": 1}, {"lock": threading.Lock(), "n": 2}),
        (lambda: OwnInit(float("nan")), OwnInit(1.0)),
        (lambda: logging.getLogger("a"), logging.getLogger("b")),
    ],
)
def test_an_object_is_left_to_the_constructor_only_if_that_gives_it_the_same_state(make, other):
    cls = holder(part=make)
    value = cls()
    assert type(received(sent(value, cls), cls).part) is type(value.part)
    value.part = other
    assert "at value.part, holds a" in refusal(value, cls)


def test_a_client_that_has_been_used_is_left_to_the_constructor():
    cls = holder(pool=ThreadPoolExecutor, lock=threading.RLock, sessions=orm.sessionmaker)
    value = cls()
    with value.pool, value.lock:
        value.pool.submit(int).result()
        assert isinstance(received(sent(value, cls), cls).pool, ThreadPoolExecutor)


def test_a_models_private_attribute_that_cannot_be_sent_is_left_to_the_constructor():
    class Service(pydantic.BaseModel):
        _lock = pydantic.PrivateAttr(default_factory=threading.Lock)
        _pattern = pydantic.PrivateAttr(default=None)

    value = Service()
    assert received(sent(value, Service), Service)._lock.acquire(blocking=False)
    value._pattern = re.compile("a")
    assert "at value._pattern, holds a re.Pattern" in refusal(value, Service)


def test_a_dataclass_that_sqlalchemy_maps_arrives_without_its_session():
    class Table(orm.MappedAsDataclass, orm.DeclarativeBase): ...

    class User(Table):
        __tablename__ = "users"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

    Table.metadata.create_all(engine := create_engine("sqlite://"))
    with orm.Session(engine) as session:
        session.add(user := User(7))
        session.commit()
        arrived = received(sent(user, User), User)
    engine.dispose()
    assert (arrived, orm.object_session(arrived)) == (User(7), None)


def test_an_attrs_class_that_caches_its_hash_can_be_hashed_on_arrival():
    value = Converted("a,b")
    assert trip({value}, set[Converted]) == {value}


@dataclass
class Child:
    name: str


@dataclass
class Guarded:
    children: list[Child]

    def __post_init__(self):
        self.key, self.lock, self.pattern = uuid4(), threading.Lock(), re.compile("a+")
        self.by_name = {child.name: child for child in self.children}
        for child in self.children:
            child.parent = self


def test_the_constructor_sets_up_again_what_cannot_be_sent():
    value = Guarded([Child("a"), Child("b")])
    arrived = trip(value, Guarded)
    assert (arrived, arrived.key, arrived.pattern) == (value, value.key, value.pattern)
    assert arrived.lock.acquire(blocking=False)
    assert arrived.by_name["b"] is arrived.children[1]
    assert arrived.children[1].parent is arrived


def test_a_class_that_needs_its_constructor_can_travel_with_one_that_cannot_have_it():
    cached = Cached()
    assert cached.lock
    value = (Guarded([]), Salted(salt="a"), cached)
    arrived = trip(value, tuple[Guarded, Salted, Cached])
    assert (arrived, arrived[1].key) == (value, value[1].key)
    assert arrived[0].lock
    assert arrived[2].lock


@pytest.mark.parametrize("name", ["pattern", "added"])
def test_an_attribute_that_would_be_lost_or_changed_is_refused_by_its_place(name):
    value = Guarded([])
    setattr(value, name, re.compile("other"))
    assert f"at value[0].{name}, holds a re.Pattern" in refusal([value], list[Guarded])


@dataclass
class Matcher:
    text: str
    pattern: re.Pattern = field(init=False)
    lock: object = field(init=False, compare=False, default_factory=threading.Lock)

    def __post_init__(self):
        self.pattern = re.compile(self.text)


def test_the_constructor_sets_up_again_a_field_of_its_own_that_cannot_be_sent():
    value = Matcher("a+")
    arrived = received(sent(value, Matcher), Matcher)
    assert arrived == value
    assert arrived.lock.acquire(blocking=False)
    value.pattern = re.compile("b")
    assert "at value.pattern, holds a re.Pattern" in refusal(value, Matcher)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_stored_hash_is_worked_out_again_by_the_reader(lazy):
    seed = [1]  # as the hash of a str differs between processes

    @dataclass
    class Name:
        def __post_init__(self):
            self._hash = None if lazy else seed[0]

        def __hash__(self):
            self._hash = self._hash or seed[0]
            return self._hash

    message = sent(Name(), Name)
    seed[0] = 2
    assert received(message, Name) in {Name()}


def test_a_message_of_the_first_release_is_rebuilt_by_the_constructor():
    stored = Raw(b'[{"$":"object","class":"shop:Keyed","v":{"amount":3}}]')
    arrived = received((stored, message.NO_KWARGS), Keyed)
    assert (arrived, len(arrived.key)) == (Keyed(3), 32)


@pytest.mark.parametrize("padding", [0, 600])
def test_attributes_outside_the_fields_are_not_shown_to_operators(padding):
    value = Keyed(1)
    value.padding = "x" * padding
    args, _ = sent(value, Keyed)
    envelope = message.Message(v=1, id="a", task="task", args=args)
    body, _ = redaction.redact(message.encode(envelope), Failure("E", ""), False)
    shown = f"{previews.arguments(envelope)} {body}"
    assert shown.count("amount") == 2
    assert value.key not in shown
    _, failure = redaction.redact(message.encode(envelope), Failure("E", value.key), True)
    assert value.key not in failure.message


def splits(self):
    object.__setattr__(self, "a", self.a.split())


def versions(family):
    """A class named Order, and its next version, which has the field `b` with a default."""
    fields = [("a", object)], [("a", object), ("b", list, field(default_factory=list))]
    match family:
        case "dataclass":
            return [make_dataclass("Order", each) for each in fields]
        case "dataclass that cannot be constructed again":
            return [
                make_dataclass("Order", each, namespace={"__post_init__": splits})
                for each in fields
            ]
        case "struct":
            return [msgspec.defstruct("Order", each) for each in (["a"], ["a", ("b", list, [])])]
        case "model":
            new = {"a": (str, ...), "b": (list, [])}
            return [pydantic.create_model("Order", **each) for each in ({"a": (str, ...)}, new)]
        case "attrs":
            new = {"a": attrs.field(), "b": attrs.field(factory=list)}
            return [attrs.make_class("Order", each) for each in (["a"], new)]
    return namedtuple("Order", "a"), namedtuple("Order", "a b", defaults=[[]])


@pytest.mark.parametrize(
    "family",
    [
        "dataclass",
        "dataclass that cannot be constructed again",
        "struct",
        "model",
        "attrs",
        "tuple",
    ],
)
def test_a_new_field_is_never_lost_and_gets_its_default(family):
    old, new = versions(family)
    assert received(sent(old(a="x"), old), new) == new(a="x")
    with pytest.raises(UnknownArgument, match="with the field 'b', which its class lacks here"):
        received(sent(new(a="x", b=[1]), new), old)


class Row(TypedDict):
    id: int


Colour = Enum("Colour", ["RED"])


@pytest.mark.parametrize(
    ("json", "hint", "unknown"),
    [
        ('[{"$": "object", "class": "x:Child", "v": {}}]', Child, True),
        ('[{"$": "object", "class": "x:Other", "v": {}}]', Child, True),
        ('[{"$": "object", "class": "x:Colour", "v": 2}]', Colour, True),
        ('[{"$": "object", "class": "x:Money", "codec": true, "v": 2}]', ..., True),
        ('[{"$": "from-the-future", "v": 2}]', ..., True),
        ("[2]", Colour | None, True),
        ('[["c"]]', list[Literal["a", "b"]], True),
        ("[{}]", Row, True),
        ("[{}]", Child, True),
        ("[{}]", SplittingModel, True),
        ('[{"kind": true}]', pydantic.create_model("Flag", kind=(Literal[None], ...)), True),
        ("[]", int, True),
        ("[1, 2]", int, True),
        ('["1"]', int, False),
        ("[1]", Literal["a"], False),
        ('[{"id": "a"}]', Row, False),
        ('[{"name": 1}]', Child, False),
        ('[{"$": "uuid", "v": 5}]', ..., False),
    ],
)
def test_a_message_for_another_version_is_told_from_a_wrong_one(json, hint, unknown):
    with pytest.raises(InvalidArgument) as caught:
        received((Raw(json), message.NO_KWARGS), hint)
    assert isinstance(caught.value, UnknownArgument) == unknown


def test_an_unexpected_keyword_may_be_of_another_version():
    with pytest.raises(UnknownArgument, match="unexpected keyword argument 'urgent'"):
        TaskCodec("task", lambda: None).decode_arguments(message.NO_ARGS, Raw('{"urgent": true}'))
