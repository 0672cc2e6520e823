"""The standard types that JSON lacks and that need no annotation, each with its tag."""

import ipaddress
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from aqworker.errors import TaskFailed


class Scalar(NamedTuple):
    """`load(dump(value))` equals the value."""

    tag: str
    dump: Callable[[Any], object]
    load: Callable[[Any], object]


def _dump_moment(moment: datetime | time) -> str:
    zone = moment.tzinfo.key if isinstance(moment.tzinfo, ZoneInfo) else None
    return f"{moment.isoformat()}[{zone}]" if zone else moment.isoformat()


def _load_moment(kind: type[datetime] | type[time], text: str) -> datetime | time:
    stamp, _, zone = text.removesuffix("]").partition("[")
    moment = kind.fromisoformat(stamp)
    if not zone:
        return moment
    # The offset says which side of a daylight-saving change an ambiguous time is on.
    zoned = moment.replace(tzinfo=ZoneInfo(zone))
    return zoned if zoned.utcoffset() == moment.utcoffset() else zoned.replace(fold=1)


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _dump_failure(error: TaskFailed) -> dict[str, str]:
    return {name: getattr(error, name) for name in ("job_id", "type", "message", "traceback")}


SCALARS: dict[type, Scalar] = {
    int: Scalar("int", hex, lambda text: int(text, 16)),  # only beyond 64 bits
    float: Scalar("float", repr, float),  # only NaN and the infinities
    complex: Scalar("complex", repr, complex),
    Decimal: Scalar("decimal", str, Decimal),
    Fraction: Scalar("fraction", Fraction.as_integer_ratio, lambda pair: Fraction(*pair)),
    bytes: Scalar("bytes", _base64, b64decode),
    bytearray: Scalar("bytearray", _base64, lambda text: bytearray(b64decode(text))),
    UUID: Scalar("uuid", str, UUID),
    datetime: Scalar("datetime", _dump_moment, lambda text: _load_moment(datetime, text)),
    time: Scalar("time", _dump_moment, lambda text: _load_moment(time, text)),
    date: Scalar("date", date.isoformat, date.fromisoformat),
    timedelta: Scalar(
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: timedelta(*parts),
    ),
    range: Scalar(
        "range", lambda span: [span.start, span.stop, span.step], lambda parts: range(*parts)
    ),
    type(Path()): Scalar("path", str, Path),
    PurePosixPath: Scalar("posix-path", str, PurePosixPath),
    PureWindowsPath: Scalar("windows-path", str, PureWindowsPath),
    ipaddress.IPv4Address: Scalar("ipv4", str, ipaddress.IPv4Address),
    ipaddress.IPv6Address: Scalar("ipv6", str, ipaddress.IPv6Address),
    ipaddress.IPv4Network: Scalar("ipv4-network", str, ipaddress.IPv4Network),
    ipaddress.IPv6Network: Scalar("ipv6-network", str, ipaddress.IPv6Network),
    TaskFailed: Scalar("task-failed", _dump_failure, lambda fields: TaskFailed(**fields)),
}
