"""An error names the place in the value and the full name of the type, and never the value."""

import functools
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from ipaddress import IPv4Address
from typing import TypedDict

import numpy as np
import pydantic
import pytest
from django.db.models import Model, QuerySet
from msgspec import Raw
from pydantic_core import PydanticCustomError
from sqlalchemy import orm

from aqworker import InvalidArgument, Job
from aqworker.formats.codec import TaskCodec, encode_untyped
from aqworker.formats.message import NO_KWARGS
from tests.support.codec import LIMIT, codec_for, received, refusal


@dataclass
class Line:
    price: Decimal

    def __post_init__(self):
        if isinstance(self.price, str):
            raise TypeError(f"{self.price} is no price")


@dataclass
class Order:
    lines: list[Line]


class Row(TypedDict):
    when: date


class Scores(pydantic.BaseModel):
    by_user: dict[str, int]


class Login(pydantic.BaseModel):
    password: str

    @pydantic.field_validator("password")
    @classmethod
    def refuse(cls, value):
        if value.endswith("!"):
            raise PydanticCustomError("weak", f"{value} is weak")
        raise ValueError(f"Field required to be stronger than {value}")


@pytest.mark.parametrize(
    ("value", "hint", "said"),
    [
        (
            Order([Line(Decimal(1)), Line(np.int64(1))]),
            Order,
            "at value.lines[1].price, must be decimal.Decimal, not numpy.int64",
        ),
        ([{"when": date.min}, {"when": 1}], list[Row] | None, "at value[1]['when'], must be"),
        ([{}], list[Row], "and lacks the key 'when'"),
        ({7: (1, object())}, ..., "at value[7][1], holds an object"),
        ({1: 1}, dict[str, int], "at value.keys(), must be str, not int"),
        ([{"a"}], list[set[int]], "at value[0]{...}, must be int, not str"),
        ((1,), tuple[int, int], "which this tuple of length 1 is not"),
        ({"k" * 100: object()}, ..., "at value[...], holds"),
    ],
)
def test_an_error_names_the_place(value, hint, said):
    assert said in refusal(value, hint)


def test_an_error_names_the_place_in_a_result():
    with pytest.raises(
        InvalidArgument, match=r"return value, at result\['a'\]\[0\], holds a numpy"
    ):
        codec_for(dict).encode_result({"a": [np.zeros(1)]}, LIMIT)


def test_only_declared_keys_of_a_hidden_value_are_shown():
    value, hint = {"hunter2": {"when": object()}}, dict[str, Row]
    assert "at value[...]['when']," in refusal(value, hint, hidden=True)
    for encode in (
        lambda: codec_for(hint).encode_result(value, LIMIT, hidden=True),
        lambda: encode_untyped("task", [value], {}, LIMIT),
    ):
        with pytest.raises(InvalidArgument, match=r"\[\.\.\.\]") as caught:
            encode()
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("json", "hint", "place"),
    [
        ('{"hunter2": [{"$": "uuid", "v": "hunter2"}]}', dict, "value[...][0]"),
        ('{"hunter2": "hunter2"}', dict[str, int], "value[...]"),
        ('{"by_user": {"hunter2": "hunter2"}}', Scores, "by_user: ..."),
        ('{"password": "hunter2"}', Login, "password: it is not valid (value_error)"),
        ('{"password": "hunter2!"}', Login, "password: it is not valid (weak)"),
        ('["hunter2"]', list[IPv4Address], "value[0]"),
        ('[{"$": "object", "class": "x:Line", "v": {"price": "hunter2"}}]', list[Line], "value[0]"),
    ],
)
def test_a_workers_error_names_the_place_and_quotes_nothing(json, hint, place):
    with pytest.raises(InvalidArgument) as caught:
        received((Raw(f"[{json}]"), NO_KWARGS), hint)
    assert place in str(caught.value)
    assert "hunter2" not in str(caught.value)


class Table(orm.DeclarativeBase): ...


class Customer(Table):
    __tablename__ = "customers"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


@pytest.mark.parametrize(
    ("cls", "said"),
    [
        (Model, "Pass its primary key"),
        (Customer, "Pass its primary key"),
        (QuerySet, "values_list"),
        (Job, "Pass job.id"),
    ],
)
def test_an_error_says_what_to_send_in_place_of_a_row_or_a_job(cls, said):
    for hint in (..., cls, int):
        assert said in refusal(object.__new__(cls), hint)


@pytest.mark.parametrize(
    ("decorated", "kwargs", "end"),
    [
        (False, {"x": 2, "countdown": 3}, "write task.options(countdown=...).enqueue(...)"),
        (True, {}, "name it in @app.task(supplied=[...])"),
        (False, {}, "(it takes session, x)"),
    ],
)
def test_a_call_that_does_not_match_is_told_the_likely_cause(decorated, kwargs, end):
    def task(session, x): ...

    function = functools.wraps(task)(lambda x: None) if decorated else task
    with pytest.raises(InvalidArgument) as caught:
        TaskCodec("task", function).encode_arguments([1], kwargs, LIMIT)
    assert str(caught.value).endswith(end)
