import errno
import json
import ssl
import subprocess
import threading
from dataclasses import dataclass

import asyncpg
import httpx
import psycopg
import pydantic
import pytest
from msgspec import Raw

from aqworker import TaskFailed
from aqworker.formats.message import Undecodable
from aqworker.formats.step_errors import describe_error, encode_error, rebuild_error


class Declined(Exception):
    def __init__(self, status: int, *, session: object = None) -> None:
        super().__init__(f"declined with {status}")
        self.status = status
        self.session = session


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Unprintable(Exception):
    def __str__(self) -> str:
        raise RuntimeError


def replayed(error: Exception) -> Exception:
    return rebuild_error(encode_error(error))


@pytest.mark.parametrize(
    "error",
    [
        KeyError("key"),
        TimeoutError(),
        Declined(402),
        Frozen(3),
        FileNotFoundError(errno.ENOENT, "No such file", "a.txt"),
        ssl.SSLCertVerificationError(1, "expired"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        json.JSONDecodeError("bad", "{", 1),
        subprocess.CalledProcessError(2, ["ls"], b"out"),
        httpx.ConnectTimeout("slow"),
        asyncpg.PostgresError.new({"C": "23505", "M": "duplicate key", "D": "Key (id)=(1)"}),
        psycopg.errors.UniqueViolation("duplicate key"),
        TaskFailed("id", "ValueError", "bad", "Traceback"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_is_replayed_as_it_was(error: Exception) -> None:
    copy = replayed(error)
    assert (type(copy), str(copy), copy.args) == (type(error), str(error), error.args)
    assert vars(copy) == vars(error)
    assert getattr(copy, "errno", None) == getattr(error, "errno", None)


def test_what_cannot_be_stored_is_named_in_a_note() -> None:
    copy = replayed(Declined(402, session=threading.Lock()))
    assert isinstance(copy, Declined)
    assert copy.status == 402
    assert "without session" in copy.__notes__[0]


def test_a_class_that_cannot_be_found_or_made_gives_way_to_its_bases() -> None:
    class Local(Declined, KeyError):
        pass

    copy = replayed(Local(402))
    assert isinstance(copy, Declined)
    assert isinstance(copy, KeyError)
    assert (type(copy).__name__, str(copy)) == ("Local", str(Local(402)))


class Answer(pydantic.BaseModel):
    score: int = pydantic.Field(gt=0)
    tags: list[str]
    text: str

    @pydantic.field_validator("text")
    @classmethod
    def _refuse(cls, text: str) -> str:
        raise ValueError("too {rude}")


@pytest.mark.parametrize("answer", ['{"score": 0, "tags": [1], "text": "x"}', "{}", "not JSON"])
def test_a_validation_error_is_replayed_with_its_problems(answer: str) -> None:
    with pytest.raises(pydantic.ValidationError) as invalid:
        Answer.model_validate_json(answer)
    assert isinstance(copy := replayed(invalid.value), pydantic.ValidationError)
    assert str(copy) == str(invalid.value)
    assert copy.errors(include_context=False) == invalid.value.errors(include_context=False)


def test_input_that_a_model_hides_is_not_stored() -> None:
    with pytest.raises(pydantic.ValidationError) as invalid:
        pydantic.TypeAdapter(int, config={"hide_input_in_errors": True}).validate_python("hunter2")
    assert b"hunter2" not in bytes(encode_error(invalid.value))
    assert str(replayed(invalid.value)) == str(invalid.value)


def test_an_http_error_keeps_its_status() -> None:
    with pytest.raises(httpx.HTTPStatusError) as refused:
        httpx.Response(404, request=httpx.Request("GET", "http://shop.test")).raise_for_status()
    assert type(copy := replayed(refused.value)) is httpx.HTTPStatusError
    assert copy.response.status_code == 404


def test_a_huge_group_is_bounded_and_keeps_each_class() -> None:
    members = [*(ValueError("x" * 100_000) for _ in range(100)), Declined(402)]
    raw = encode_error(ExceptionGroup("many", [ExceptionGroup("inner", members)]))
    assert len(raw) < 100_000
    assert isinstance(copy := rebuild_error(raw), ExceptionGroup)
    assert copy.subgroup(Declined)
    assert copy.subgroup(ValueError)


def test_odd_errors_are_stored_too() -> None:
    error = Unprintable("\udc80", object())
    error.__cause__ = error
    assert isinstance(replayed(error).__cause__, Unprintable)


def test_only_exceptions_are_made() -> None:
    raw = Raw(b'{"classes": ["builtins:SystemExit", "subprocess:Popen"], "text": "no"}')
    assert type(rebuild_error(raw)) is Exception


@pytest.mark.parametrize("stored", [b"0", b'{"classes":[],"text":""}', b"{"])
@pytest.mark.parametrize("read", [rebuild_error, describe_error])
def test_what_is_not_a_stored_error_is_undecodable(read, stored):
    with pytest.raises(Undecodable, match="not the error of a step"):
        read(Raw(stored))
