import asyncio
import functools
import gc
import sys
import types
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, make_dataclass
from enum import Enum
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar

import msgspec
import pydantic
import pytest
from msgspec import Raw

from aqworker import App, InvalidArgument, PayloadTooLarge, TaskFailed
from aqworker.formats.codec import (
    TaskCodec,
    ValueCodec,
    encode_failure,
    encode_value,
    read_plain,
    return_codec,
    value_codec,
)

T = TypeVar("T")
SIZE = 10_000


@dataclass
class Parcel:
    weight: int

    class Size(Enum):
        BIG = "big"

    async def again(self) -> "Parcel":
        return self

    def __call__(self) -> "Parcel":
        return self


class Receipt(pydantic.BaseModel):
    parcel: Parcel


def weigh(weight: int = 1) -> Parcel:
    return Parcel(weight)


def awaitable() -> Awaitable[Parcel]: ...
def coroutine() -> Coroutine[Any, Any, Parcel]: ...
def either() -> "asyncio.Future[Parcel] | Parcel": ...
def generic(value: T) -> T: ...
def unresolved() -> "Nowhere": ...  # noqa: F821


@pytest.mark.parametrize(
    "function",
    [
        weigh,
        Parcel(1).again,
        Parcel(1),
        functools.partial(weigh, 2),
        functools.cache(weigh),
        App("values").task(weigh),
        awaitable,
        coroutine,
        either,
    ],
)
def test_the_return_annotation_of_any_callable_is_checked(function: Callable[..., Any]) -> None:
    codec = return_codec(function)
    assert codec.decode("it", codec.encode("it", Parcel(1), SIZE)) == Parcel(1)
    with pytest.raises(InvalidArgument, match=r"^the step must be .*Parcel, not str"):
        codec.encode("the step", "text", SIZE)
    with pytest.raises(InvalidArgument, match=r"^the step must be .*Parcel"):
        codec.decode("the step", Raw(b'"text"'))


@pytest.mark.parametrize("function", [lambda: 1, len, dict, Parcel, generic, unresolved])
def test_instances_keep_their_class_where_none_is_named(function: Callable[..., Any]) -> None:
    codec, value = return_codec(function), [Receipt(parcel=Parcel(1)), Parcel.Size.BIG]
    raw = codec.encode("it", value, SIZE)
    assert codec.decode("it", raw) == value
    assert read_plain(raw) == [{"parcel": {"weight": 1}}, "big"]


def test_a_codec_keeps_no_callable_alive() -> None:
    parcel = Parcel(1)
    gone = weakref.ref(parcel)
    assert return_codec(parcel.again) is return_codec(parcel)
    del parcel
    gc.collect(0)
    assert gone() is None


def test_a_local_class_needs_a_type_that_names_it() -> None:
    @dataclass
    class Local:
        n: int

    with pytest.raises(InvalidArgument, match=r"^it holds .*Local.*top level of a module"):
        value_codec(Any).encode("it", Local(1), SIZE)
    sent = encode_value("it", [Local(1)], SIZE)
    assert value_codec(Annotated[list[Local], []]).decode("it", sent) == [Local(1)]


@pytest.mark.parametrize("name", ["this:Zen", "lazy:Thing", "subprocess:Popen", "os:getcwd"])
def test_decoding_imports_nothing_and_builds_only_data(
    name: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    lazy = types.ModuleType("lazy")
    vars(lazy)["__getattr__"] = lambda name: pytest.fail("the module was loaded")
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    with pytest.raises(InvalidArgument, match="no imported module defines"):
        value_codec(Any).decode("it", Raw(f'{{"$":"object","class":"{name}","v":{{}}}}'))
    assert "this" not in sys.modules


def test_a_stored_value_of_another_class_no_longer_fits() -> None:
    with pytest.raises(InvalidArgument, match=r"^it must be .*Receipt"):
        value_codec(Receipt).decode("it", value_codec(Parcel).encode("it", Parcel(1), SIZE))


def deploy(monkeypatch: pytest.MonkeyPatch, family: str, hint: object) -> Any:
    """Define the class Bill anew, with this type for its field."""
    made: Any = {
        "dataclass": lambda: make_dataclass("Bill", [("amount", hint)]),
        "pydantic": lambda: pydantic.create_model("Bill", amount=(hint, ...)),
        "struct": lambda: msgspec.defstruct("Bill", [("amount", hint)]),
        "named tuple": lambda: NamedTuple("Bill", [("amount", hint)]),
    }[family]()
    made.__module__ = __name__
    monkeypatch.setitem(globals(), "Bill", made)
    return made


def step_codec(hint: object) -> ValueCodec:
    def step() -> hint: ...

    return return_codec(step)


@pytest.mark.parametrize("family", ["dataclass", "pydantic", "struct", "named tuple"])
@pytest.mark.parametrize("is_annotated", [True, False])
def test_a_stored_field_whose_type_has_changed_no_longer_fits(
    family: str, is_annotated: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    def codec(bill: Any) -> ValueCodec:
        return step_codec(list[bill] if is_annotated else Any)

    old = deploy(monkeypatch, family, int)
    raw = codec(old).encode("it", [old(amount=4711)], SIZE)
    wider = deploy(monkeypatch, family, float | None)
    assert codec(wider).decode("it", raw) == [wider(amount=4711)]
    with pytest.raises(InvalidArgument, match=r"^it, at value\[0\].amount, must be str, not int"):
        codec(deploy(monkeypatch, family, str)).decode("it", raw)


def test_a_field_that_never_fitted_its_annotation_is_replayed_as_it_is(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    bill = deploy(monkeypatch, "dataclass", list[Parcel])
    loose = [bill(None), bill([Parcel("heavy")]), bill([1]), bill([Parcel(1)])]
    codec = step_codec(list[bill])
    for raw in (codec.encode("it", loose, SIZE), encode_value("it", loose, SIZE)):
        assert codec.decode("it", raw) == value_codec(Any).decode("it", raw) == loose


@pytest.mark.parametrize(
    ("value", "hint"),
    [([1], list[str]), ("text", bytes), ([1, 1], set[int]), ({"weight": 1, "to": "me"}, Parcel)],
)
def test_a_steps_result_is_not_converted_to_a_new_type(value: object, hint: object) -> None:
    with pytest.raises(InvalidArgument, match=r"^it.* must be "):
        step_codec(hint).decode("it", step_codec(Any).encode("it", value, SIZE))


def test_a_typed_dict_may_have_a_key_that_begins_with_two_underscores() -> None:
    codec = step_codec(TypedDict("Node", {"__typename": str, "id": int}))
    node = {"__typename": "User", "id": 7}
    assert codec.decode("it", codec.encode("it", node, SIZE)) == node


def test_plain_json_in_a_signal_is_converted() -> None:
    assert value_codec(Parcel).decode("it", Raw(b'{"weight": 3}')) == Parcel(3)


def test_a_large_value_is_refused() -> None:
    with pytest.raises(PayloadTooLarge, match=r"^it is too large"):
        value_codec(str).encode("it", "x" * SIZE, SIZE)


@pytest.mark.parametrize("hint", [TaskFailed, Exception, BaseException, Any])
def test_a_failure_is_a_value(hint: Any) -> None:
    def gather(results: list[int | hint]) -> None: ...

    failure = TaskFailed("id", "ValueError", "bad", "Traceback")
    args = Raw(b"[[1,%b]]" % bytes(encode_failure(failure)))
    [[_, arrived]], _ = TaskCodec("gather", gather).decode_arguments(args, Raw(b"{}"))
    assert (type(arrived), vars(arrived)) == (TaskFailed, vars(failure))


def test_text_is_not_taken_for_an_exception() -> None:
    with pytest.raises(InvalidArgument):
        value_codec(int | Exception).decode("it", Raw(b'"text"'))
