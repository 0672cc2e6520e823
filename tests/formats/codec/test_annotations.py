"""Annotations are found through any callable, and one that does not resolve stops nothing."""

import functools
import sys
import types
from decimal import Decimal

import pytest
from asgiref.sync import sync_to_async
from msgspec import Raw
from msgspec.structs import astuple

from aqworker import InvalidArgument
from aqworker.control.commands import Command
from aqworker.errors import UnknownArgument
from aqworker.formats.codec import TaskCodec
from aqworker.formats.message import NO_KWARGS
from tests.support.codec import LIMIT

# From 3.14 on, annotations are lazy without this import, which is how people then write them.
HEADER = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
SOURCE = """
import enum, msgspec
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict
if TYPE_CHECKING:
    from shop import Missing

@dataclass
class Item:
    id: int

@dataclass
class Order:
    class State(enum.Enum):
        NEW = 1
    state: State
    item: Item
    note: Missing | None = None

class Struct(msgspec.Struct):
    note: Missing

class Pair(NamedTuple):
    note: Missing

class Row(TypedDict):
    id: int
    note: NotRequired[Missing]

class Other:
    pass

def plain(region: str, item: Item): ...

class Mailer:
    def send(self, item: Item): ...
    def __call__(self, item: Item): ...

def unresolved(value: list[Missing], item: Item = None) -> Missing: ...
def misspelt(value: enum.Nothing, item: Item = None): ...
def nested(value: Order | Struct | Pair | Row): ...
def supplied(session: Missing, item: Item, other: Order = None): ...
def command(worker: Missing, n: int) -> Missing: ...
"""
if sys.version_info >= (3, 12):
    SOURCE += """
type Rows = list[Missing]
type Many[T] = list[T]
type Tree = Item | list[Tree]
def aliased(value: Rows, item: Item = None): ...
def bounded[T: Missing](value: T, item: Item = None): ...
def generic[T: Item](value: Many[str], item: "T", tree: Tree): ...
"""
else:
    SOURCE += """
from typing import TypeVar
from typing_extensions import TypeAliasType
T, U, V = TypeVar("T"), TypeVar("U", bound="Missing"), TypeVar("V", bound="Item")
Rows = TypeAliasType("Rows", list["Missing"])
Many = TypeAliasType("Many", list[T], type_params=(T,))
Tree = TypeAliasType("Tree", "Item | list[Tree]")
def aliased(value: Rows, item: Item = None): ...
def bounded(value: U, item: Item = None): ...
def generic(value: Many[str], item: V, tree: Tree): ...
"""


@pytest.fixture
def shop(monkeypatch):
    module = types.ModuleType("annotated_shop")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(HEADER + SOURCE, vars(module))
    return module


def trip(function, *args, **options):
    codec = TaskCodec("task", function, **options)
    return codec.decode_arguments(*astuple(codec.encode_arguments(args, {}, LIMIT)))[0]


def wrapped(function):
    return functools.wraps(function)(lambda *args: function(*args))


@pytest.mark.parametrize(
    "make",
    [
        lambda shop: functools.partial(shop.plain, "eu"),
        lambda shop: functools.update_wrapper(functools.partial(shop.plain, "eu"), shop.plain),
        lambda shop: wrapped(functools.partial(wrapped(shop.plain), "eu")),
        lambda shop: shop.Mailer().send,
        lambda shop: shop.Mailer(),
        lambda shop: sync_to_async(shop.Mailer().send),
        lambda shop: wrapped(shop.Mailer()),
    ],
)
def test_annotations_resolve_in_the_module_of_the_def_behind_any_callable(shop, make):
    assert trip(make(shop), shop.Item(1)) == [shop.Item(1)]
    with pytest.raises(InvalidArgument, match=r"'item' must be annotated_shop\.Item"):
        trip(make(shop), 1)


def test_a_supplied_parameter_is_not_the_senders(shop):
    assert trip(shop.supplied, shop.Item(1), supplied=["session"]) == [shop.Item(1)]
    codec = TaskCodec("task", shop.supplied, supplied=["session"])
    with pytest.raises(InvalidArgument, match="a decorator supplies 'session'"):
        codec.encode_arguments([shop.Item(1)], {"session": 1}, LIMIT)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("unresolved", r"'list\[Missing\]' could not be resolved \(name 'Missing' is not defined"),
        ("misspelt", "'enum.Nothing' could not be resolved"),
        ("aliased", "'Rows' could not be resolved .*'Missing'"),
        ("bounded", "could not be resolved .*'Missing'"),
    ],
)
def test_an_unresolved_annotation_takes_plain_values_and_is_named_for_others(shop, name, said):
    function = getattr(shop, name)
    assert trip(function, [Decimal(1)], shop.Item(1)) == [[Decimal(1)], shop.Item(1)]
    with pytest.raises(
        InvalidArgument, match=rf"at value\[0\], holds an annotated_shop.Pair.*{said}"
    ):
        trip(function, [shop.Pair(1)])
    message = Raw('[{"$": "object", "class": "shop:Missing", "v": {}}]')
    with pytest.raises(UnknownArgument, match=said):
        TaskCodec("task", function).decode_arguments(message, NO_KWARGS)


def test_an_unresolved_return_type_is_named(shop):
    codec = TaskCodec("task", shop.unresolved)
    assert codec.decode_result(codec.encode_result(1, LIMIT)) == 1
    with pytest.raises(InvalidArgument, match=r"the return value .* 'Missing' could not be"):
        codec.encode_result(shop.Pair(1), LIMIT)


def test_an_unresolved_field_leaves_the_others_working(shop):
    order = shop.Order(shop.Order.State.NEW, shop.Item(1), "note")
    for value in order, shop.Struct(1), shop.Pair(1), {"id": 1}:
        assert trip(shop.nested, value) == [value]
    order.note = shop.Other()
    with pytest.raises(InvalidArgument, match=r"at value\.note, .*'Missing \| None' could not be"):
        trip(shop.nested, order)
    with pytest.raises(InvalidArgument, match=r"does not convert to it, because .*'Missing"):
        TaskCodec("task", shop.nested).decode_arguments(Raw("[[1]]"), NO_KWARGS)


def test_aliases_and_type_parameters_are_followed(shop):
    class Text(str):
        pass

    tree = [shop.Item(2), [[shop.Item(3)]]]
    arrived = trip(shop.generic, [Text("a")], shop.Item(1), tree)
    assert (arrived, type(arrived[0][0])) == ([["a"], shop.Item(1), tree], str)
    with pytest.raises(InvalidArgument, match=r"at tree\[0\]\[0\], must be Tree, not int"):
        trip(shop.generic, [], shop.Item(1), [[1]])


def test_a_command_may_have_unresolved_annotations(shop):
    (parameter,) = Command(shop.command, "control").codec.parameters()
    assert (parameter.name, parameter.annotation) == ("n", int)
