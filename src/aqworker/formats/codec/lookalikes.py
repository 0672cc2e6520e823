"""Values that stand for a standard type without being one, such as a SafeString or a numpy.int64.

One is sent as that type only if the annotation names the type, and the two compare equal.
"""

import contextlib
import numbers
import operator
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from aqworker.formats.codec import models
from aqworker.formats.codec.problems import type_name
from aqworker.formats.codec.scalars import SCALARS, Scalar

Wanted = Callable[[type], bool]


class _Base(NamedTuple):
    cls: type
    resembles: Callable[[Any], bool]
    convert: Callable[[Any], object]


def _instance_of(cls: Any) -> Callable[[object], bool]:
    return lambda value: isinstance(value, cls)


def _is_numpy_scalar(value: object) -> bool:
    return hasattr(value, "dtype") and getattr(value, "shape", None) == ()


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | memoryview | range)


def _text(value: Any) -> str:
    """`str()` gives a SafeString for a SafeString, and the member's name for some enums."""
    return str.__str__(value if issubclass(type(value), str) else str(value))


def _float(value: Any) -> float | None:
    """numpy calls a large integer equal to the float that it rounds to, and Python does not."""
    exact = operator.index(value) if isinstance(value, numbers.Integral) else float(value)
    return float(exact) if isinstance(exact, float) or float(exact) == exact else None


def _datetime(value: datetime) -> datetime:
    return datetime.combine(datetime.date(value), datetime.timetz(value))


def _subclass_of(cls: type, scalar: Scalar) -> _Base:
    return _Base(cls, _instance_of(cls), lambda value: scalar.load(scalar.dump(value)))


_BASES = [
    *(
        _Base(cls, _is_numpy_scalar, operator.methodcaller("item"))
        for cls in (bool, datetime, date, timedelta)
    ),
    _Base(str, lambda value: hasattr(value, "casefold"), _text),  # lazy translations too
    _Base(int, lambda value: hasattr(value, "__index__"), operator.index),
    _Base(float, _instance_of(numbers.Real), _float),
    _Base(complex, _instance_of(numbers.Complex), complex),
    _Base(Decimal, _instance_of(Decimal), Decimal),
    _Base(bytes, _instance_of(bytes | memoryview), lambda value: bytes(memoryview(value))),
    _Base(datetime, _instance_of(datetime), _datetime),
    _Base(type(Path()), _instance_of(Path), Path),
    *(_subclass_of(cls, scalar) for cls, scalar in SCALARS.items()),
    _Base(dict, _instance_of(Mapping), lambda value: dict(value.items())),
    *(_Base(cls, _is_sequence, cls) for cls in (list, tuple)),
    *(_Base(cls, _instance_of(cls), cls) for cls in (set, frozenset, OrderedDict, Counter)),
]


def as_base(value: object, wanted: Wanted = lambda cls: True) -> object | None:
    """Return an equal value of a wanted standard type, or None if there is none."""
    if models.is_secret(type(value)):  # its class is what keeps it from being shown
        return None
    for cls, resembles, convert in _BASES:
        with contextlib.suppress(Exception):  # it has the method, but is no such value
            if wanted(cls) and resembles(value):
                plain = convert(value)
                if type(plain) is cls and (plain == value or (plain != plain and value != value)):
                    return plain
    return None


_ROW = "Pass its primary key, and load the row in the task"
# By the name of a base class, so that none of these libraries has to be imported.
_SUBSTITUTES = {
    "django.Model": _ROW,
    "django.QuerySet": "Pass the primary keys: list(rows.values_list('pk', flat=True))",
    "pandas.DataFrame": "Call its to_dict(), or give it a codec with aqworker.register_codec",
    "pandas.NaTType": "Pass None in its place",
    "pandas.NAType": "Pass None in its place",
    "aqworker.Job": "Pass job.id, from which task.job(id) makes the handle again",
}


def substitute(cls: type) -> str | None:
    """Say what to send in place of an object that people often try to send, such as an ORM's."""
    if hasattr(cls, "_sa_class_manager") and not models.family_of(cls):
        return _ROW
    bases = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next(filter(None, map(_SUBSTITUTES.get, bases)), None)


def conversion(value: object, wanted: Wanted) -> str | None:
    """Say what to write to turn a collection into one of a wanted type that it does not equal."""
    kind = type(value)
    if not issubclass(kind, Iterable) or issubclass(kind, str) or models.family_of(kind):
        return None
    if hasattr(kind, "read"):
        return "Send the file's path or its contents"
    if issubclass(kind, Mapping):
        if hasattr(kind, "getlist") and wanted(dict):
            return (
                "It can hold several values for one key. Write {key: data[key] for key in data}, "
                "or to keep them all {key: data.getlist(key) for key in data}"
            )
        return "Write dict(...)" if wanted(dict) else None
    if issubclass(kind, bytes | bytearray | memoryview):
        return "Write bytes(...)" if wanted(bytes) else None
    if hasattr(kind, "tolist") and wanted(list):
        return "Call its tolist()"
    return next(
        (f"Write {cls.__name__}(...)" for cls in (list, tuple, set, frozenset) if wanted(cls)), None
    )


def advice(value: object) -> str | None:
    """Say how to send a value whose annotation names no type that it equals."""
    if (plain := as_base(value)) is None:
        return conversion(value, lambda cls: True)
    name = type_name(type(plain))
    how = "''.join(...)" if isinstance(value, str) else f"{name}(...)"
    convert = f", or write {how}" if "." not in name else ", or convert it"
    return f"To send it as the {name} that it equals, annotate this place as {name}{convert}"
