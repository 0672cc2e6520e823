"""Durations, times, sizes, rates and the like, as programs pass them and as people type them.

Each function raises ValueError with the end of a sentence that starts with the value's name.
"""

import contextlib
import math
import re
import signal
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from numbers import Number

from aqworker.config.text import unquoted

Duration = float | timedelta | str
"""A number of seconds, a timedelta, or text such as `"90s"`, `"1h 30m"` or `"PT5M"`."""

DAY = 86_400.0
LONGEST = 100 * 365 * DAY

_FIRST_TIMESTAMP = 1e9  # as a time it is in 2001, and as a duration 31 years
_SECONDS = {
    name: factor
    for names, factor in {
        "ms msec millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1.0,
        "m min mins minute minutes": 60.0,
        "h hr hrs hour hours": 3600.0,
        "d day days": DAY,
        "w wk wks week weeks": 7 * DAY,
    }.items()
    for name in names.split()
}
_BYTES = {"b": 1, "bytes": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmg", start=1)
    for suffix in ("", "i", "ib")
}
_NUMBER = r"(\d[\d_]{0,20}(?:\.\d{0,20})?|\.\d{1,20})"
_TERM = re.compile(rf"{_NUMBER}\s*([a-z]+)(?:,? and |, |\s*)")
_ISO_DURATION = re.compile(r"p((?:[\d.]+[wd])*)(?:t((?:[\d.]+[hms])+))?")
_RATE = re.compile(r"(.*)(?:/| per )(.*)", re.IGNORECASE | re.DOTALL)
_CLOCK = re.compile(r"(?<![\d:.])(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)$")

_AMBIGUOUS_DURATIONS = {
    r"(?i)(?<![a-z])(mos?|mon|mths?|months?|y|yrs?|years?)(?![a-z])|^p[\d.]+m": (
        "counts months or years, which differ in length. Write days, such as '30d' or '365d'"
    ),
    # Between hours and seconds, as in 1H30M, it can only be minutes.
    r"^(?![Pp]|.*[\d ][HhSs]).*(?<![A-Za-z])M(?![A-Za-z])": (
        "has an M, which may mean minutes or months. Write minutes as '1min', and a month as '30d'"
    ),
    r"^\d+:\d\d$": "may mean hours and minutes, or minutes and seconds. Write '1h 30m' or '1m 30s'",
    r"\d,\d": "has a comma, which may mark decimals or thousands. Write 1.5 or 1500",
}


def seconds(value: object) -> float:
    """Read a duration of zero or more."""
    amount = _signed_seconds(value)
    if not 0 <= amount <= LONGEST:
        raise _not_a_duration(value)
    return amount


def positive_seconds(value: object) -> float:
    """Read a duration of a millisecond or more."""
    if (amount := seconds(value)) < 0.001:
        raise ValueError(f"must be longer than zero, not {value!r}")
    return amount


def delay(value: object) -> float:
    """Read how long it is until something. `deadline - now` may be negative, which means now."""
    amount = _signed_seconds(value)
    if _FIRST_TIMESTAMP <= amount < math.inf and amount == _amount(value, {}):
        raise ValueError(
            f"must be a duration, and {value!r} looks like a Unix timestamp. "
            "Subtract time.time() from it"
        )
    if not -math.inf < amount <= LONGEST:
        raise _not_a_duration(value)
    return max(amount, 0.0)


def delay_or_time(value: object) -> float:
    """Like `delay`, but it also takes the time itself, as HTTP's Retry-After header may give it."""
    if isinstance(value, str) and value.rstrip().upper().endswith(" GMT"):
        with contextlib.suppress(ValueError):
            value = parsedate_to_datetime(value)
    return delay(moment(value).timestamp() - time.time() if is_moment(value) else value)


def moment(value: object) -> datetime:
    """Read a time that has a zone: a datetime, or ISO 8601 text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = datetime.fromisoformat(re.sub(r" ?UTC$", "Z", unquoted(value).upper()))
    if not isinstance(value, datetime):
        raise ValueError(
            f"must be a date and time with a zone, such as '2030-01-31T09:00Z', not {value!r:.80}"
        )
    if value.utcoffset() is None:
        raise ValueError(
            "has no time zone. Give it one, as in datetime.now(UTC) or '2030-01-31T09:00+01:00'"
        )
    return value


def is_moment(value: object) -> bool:
    """Tell a time from a duration, where either may be given."""
    if isinstance(value, str):
        return bool(re.match(r"\d{4}-\d\d-\d\d", unquoted(value)))
    return isinstance(value, datetime)


def size(value: object) -> int:
    """Read a number of bytes, up to the 512 MiB that Redis and RabbitMQ can hold in one piece."""
    if not 1024 <= (amount := _amount(value, _BYTES)) <= 512 * 2**20:
        raise ValueError(f"must be a size from 1 KiB to 512 MiB, such as '8 MiB', not {value!r}")
    return int(amount)


def kibibytes(value: object) -> int:
    """Read an amount of memory, in KiB unless it has a unit."""
    bare = _amount(value, {})
    amount = _amount(value, _BYTES) / 1024 if math.isnan(bare) else bare
    if not 1 <= amount < 2**40:
        raise ValueError(f"must be a number of KiB, or a size such as '500 MiB', not {value!r}")
    return int(amount)


def count(value: object, least: int = 1) -> int:
    """Read a whole number."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([,.]\d{3})+", unquoted(value)):
        if "." in value:
            raise ValueError(f"must be a whole number with no dot in it, not {value!r}")
        value = value.replace(",", "")
    if not least <= (amount := _amount(value, {})) < 2**31 or amount % 1:
        raise ValueError(f"must be a whole number of {least} or more, not {value!r}")
    return int(amount)


def port(value: object) -> int:
    """Read the number of a TCP port."""
    if not 1 <= (amount := _amount(value, {})) <= 65_535 or amount % 1:
        raise ValueError(f"must be a port from 1 to 65535, not {value!r}")
    return int(amount)


def rate(value: object) -> float:
    """Read a rate such as `5/s`, `10 per min` or `3/10s`, as times a second. 0 means no limit."""
    times, period = value, 1.0
    if isinstance(value, str) and (parts := _RATE.fullmatch(unquoted(value))):
        times, unit = parts[1], parts[2].strip()
        try:
            period = _signed_seconds(f"1{unit}" if unit.isalpha() else unit)
        except ValueError as problem:
            raise ValueError(f"must be a rate, and in {value!r} the period {problem}") from None
    amount = _amount(times, {})
    if not 0 < period <= LONGEST or not (amount == 0 or 1e-6 <= amount < 2**31):
        raise ValueError(f"must be a rate such as '5/s', '200/m' or '100/h', not {value!r}")
    return amount / period


def signal_number(value: object) -> signal.Signals:
    """Read a signal's name, with or without SIG, or its number."""
    text = str(value).strip().upper()
    try:
        if text.isdecimal():
            return signal.Signals(int(text))
        return signal.Signals[f"SIG{text.removeprefix('SIG')}"]
    except (KeyError, ValueError):
        raise ValueError(f"must be a signal such as SIGTERM or KILL, not {value!r}") from None


def _signed_seconds(value: object) -> float:
    """Return NaN for what is no duration at all."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return _amount(value, _SECONDS)
    if len(text := unquoted(value)) > 200:
        return math.nan
    sign, text = (-1, text[1:]) if text.startswith("-") else (1, text.removeprefix("+"))
    if text.lstrip().startswith(("-", "+")):
        return math.nan
    for pattern, problem in _AMBIGUOUS_DURATIONS.items():
        if re.search(pattern, text):
            raise ValueError(f"must be a duration, and {value!r} {problem}")
    if iso := _ISO_DURATION.fullmatch(text.lower()):
        text = "".join(iso.groups(""))
    return sign * _amount(_CLOCK.sub(r"\1h\2m\3s", text), _SECONDS)


def _not_a_duration(value: object) -> ValueError:
    return ValueError(
        f"must be a duration from 0 to 100 years, such as 30, '30s' or '5 min', not {value!r:.80}"
    )


def _amount(value: object, units: Mapping[str, float]) -> float:
    """Add up the terms of text such as `1h 30m`. Return NaN, which is in no range, if it is bad."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if abs(value) < 2**63 else math.nan
    # A Decimal or one of numpy's numbers prints as it would be typed, with its unit if it has one.
    if not isinstance(value, str | Number):
        return math.nan
    text = unquoted(str(value)).lower()
    with contextlib.suppress(ValueError):
        return float(text)
    terms = _TERM.findall(text)
    if terms and not _TERM.sub("", text):
        with contextlib.suppress(KeyError, ValueError):
            return sum(float(number) * units[unit] for number, unit in terms)
    return math.nan
