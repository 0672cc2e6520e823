"""Cron expressions, as people write them and paste them from other schedulers.

cronsim finds the times. This module turns the other dialects into the one that it reads, and
refuses what it would take in another sense than the one that was meant.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple

from aqworker.config import zones
from aqworker.config.text import unquoted

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_WEEKDAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"
_TERM = re.compile(r"(?:\*|(?P<start>\w+)(?:-(?P<end>\w+))?)(?:/(?P<step>\d{1,9}))?", re.ASCII)
_PREFIX = re.compile(r"(?:CRON_)?TZ ?= ?(\S+) (.*)", re.IGNORECASE)
_LIKE_A_FIELD = re.compile(
    r"(?!/)([\d*?,/#-]|[LWH](?![A-Z]{2})|(SUN|MON|TUE|WED|THU|FRI|SAT|JAN|FEB|MAR|APR|MAY|JUN|JUL"
    r"|AUG|SEP|OCT|NOV|DEC)[A-Z]*+)+"
)


@dataclass(frozen=True, slots=True)
class Cron:
    """A checked expression."""

    text: str
    """The expression for people to read."""
    zone: tzinfo | None
    """The zone that a `CRON_TZ=` before it names."""
    _seconds: tuple[int, ...]
    _minutes: str
    """The five fields for cronsim, which follows clock changes only if there are no seconds."""

    def times_after(self, moment: float, zone: tzinfo) -> Iterator[float]:
        """Yield the Unix times that match, in order."""
        from cronsim import CronSim

        for minute in CronSim(self._minutes, datetime.fromtimestamp(moment - 60, zone)):
            for second in self._seconds:
                # In the hour that repeats when clocks go back, a time can come up again.
                if (time := minute.timestamp() + second) > moment:
                    yield (moment := time)


class _Field(NamedTuple):
    name: str
    low: int
    high: int
    unit: str = ""
    """What its steps count, as `every=` spells it."""
    words: str = ""
    """The names of its values, from `low` up."""

    def values(self, text: str) -> list[int]:
        return sorted({value for term in text.split(",") for value in self.expand(term)})

    def expand(self, term: str) -> list[int]:
        """Return the values of `*`, a number or a range, each of which may have a step."""
        if not (parts := _TERM.fullmatch(term)):
            raise self.bad(term, "write *, a number, a range such as 1-5, or a step such as */5")
        start = self.number(parts["start"]) if parts["start"] else self.low
        if not parts["step"] and not parts["end"] and parts["start"]:
            return [start]
        end = self.number(parts["end"]) if parts["end"] else self.high
        cycle = list(range(self.low, self.high + 1))
        if self is _WEEKDAY and end < start:
            cycle.pop()  # or Sunday, being 7 and 0, would count twice
        span = [each for each in cycle if start <= each <= end] or [
            *(each for each in cycle if each >= start),
            *(each for each in cycle if each <= end),
        ]
        step = int(parts["step"] or 1)
        period = 7 if self is _WEEKDAY else len(cycle)
        # `5/60` is even, as it comes once in each period. `30/45` would be hourly as well.
        is_even = step == period and not parts["end"]
        if not (0 < step <= (len(span) if parts["end"] else max(len(span) - 1, 1)) or is_even):
            instead = f"every='{step}{self.unit}'" if step and self.unit else "every="
            raise self.bad(
                term,
                f"a step only picks among the values {span[0]} to {span[-1]}, and then starts "
                f"again. For a fixed interval, write {instead} in place of cron",
            )
        if self is _WEEKDAY and step > 1 and start and not parts["end"]:
            raise self.bad(term, "crons differ on whether it ends on Sunday. List the days")
        return span[::step]

    def number(self, word: str) -> int:
        for value, name in enumerate(self.words.split(), start=self.low):
            if len(word) >= 3 and name.startswith(word):
                return value
        if word.isdecimal() and self.low <= int(word) <= self.high:
            return int(word)
        advice = f"it must be from {self.low} to {self.high}"
        if word == "H":
            advice = "only Jenkins chooses a value for H. Write a number, or * before a step"
        elif self is _HOUR and word == "24":
            advice += ". Midnight is 0"
        elif self is _DAY and re.search("[LW]", word):
            advice += ", L for the last day, or LW for the last weekday"
        elif self is _WEEKDAY:
            advice += ", a name, FRI#2 for the second Friday, or FRIL for the last"
        raise self.bad(word, advice)

    def bad(self, term: str, advice: str) -> ValueError:
        return ValueError(f"bad {self.name} {term!r}: {advice}")


_SECOND = _Field("second", 0, 59, "s")
_MINUTE = _Field("minute", 0, 59, "min")
_HOUR = _Field("hour", 0, 23, "h")
_DAY = _Field("day-of-month", 1, 31, "d")
_MONTH = _Field("month", 1, 12, words=_MONTHS)
_WEEKDAY = _Field("day-of-week", 0, 7, "d", _WEEKDAYS)


def read_cron(value: object) -> Cron:
    """Check an expression. A ValueError holds the end of a sentence that starts with its name."""
    if not isinstance(value, str) or len(value) > 1000:
        raise ValueError(
            f"must be text such as '0 3 * * *', not {value!r:.80}. For an interval, use every="
        )
    text, zone = " ".join(unquoted(re.sub(r"\s#(?!\d\s*$).*", "", value)).split()), None
    if prefix := _PREFIX.fullmatch(text):
        if re.match(r"\W?[A-Za-z]*[+-]\d", prefix[1]):
            raise ValueError("has an offset in TZ=, whose sign crons read both ways. Use tz=")
        text, zone = unquoted(prefix[2]), zones.zone(prefix[1])
    words = _words(text)
    try:
        return _checked(words, zone)
    except ValueError as problem:
        raise ValueError(f"cannot be {' '.join(words)!r}: {problem}") from None


def _words(text: str) -> list[str]:
    if interval := re.fullmatch(r"@?every (.+)|rate\((.+)\)", text, re.IGNORECASE):
        example = interval[1] or interval[2]
        raise ValueError(
            f"takes no interval. Write every={example if example[0].isdigit() else '5min'!r} in "
            "its place, or fields such as '0 3 * * MON'"
        )
    text = re.sub(r"(?i)^cron\((.*)\)$", r"\1", text)
    text = re.sub("[\N{HYPHEN}-\N{EM DASH}\N{MINUS SIGN}]", "-", text)
    first, *rest = re.sub(r" ?(,) ?| ([-/]) ", r"\1\2", text).split() or [""]
    if nickname := _NICKNAMES.get(f"@{first.lower().removeprefix('@')}"):
        words = nickname.split()
    elif first.startswith("@"):
        is_reboot = first.lower() == "@reboot"
        hint = ". To run code when a worker starts, use a resource" if is_reboot else ""
        raise ValueError(f"cannot be {first!r}: the names are {', '.join(_NICKNAMES)}{hint}")
    else:
        words, rest = [first, *rest[:4]], rest[4:]
    extra = [each for each in rest if nickname or not _LIKE_A_FIELD.fullmatch(each.upper())]
    if extra and extra == rest[-1:] and _is_zone(zone := extra[0]):
        fields = " ".join([*words, *rest[:-1]])
        raise ValueError(f"ends with a time zone. Write cron={fields!r}, tz={zone!r}")
    if extra:
        # The rest is not shown, since a command may hold a secret.
        raise ValueError(
            f"has more than the time, such as a crontab's command. Write only {' '.join(words)!r}"
        )
    return [word.upper() for word in (*words, *rest)]


def _is_zone(word: str) -> bool:
    try:
        zones.zone(word)
    except ValueError:  # `tz=` will say what to write for an abbreviation such as EST
        return bool(re.fullmatch("[A-Z]{1,3}T", word))
    return True


def _checked(words: list[str], zone: tzinfo | None) -> Cron:
    from cronsim import CronSimError

    second, minute, hour, day, month, weekday = _six_fields(words)
    fields = [
        _plain(minute, _MINUTE),
        _plain(hour, _HOUR),
        _plain(day, _DAY),
        _plain(month, _MONTH),
        _plain(weekday, _WEEKDAY),
    ]
    _check_days(day, weekday)
    cron = Cron(" ".join(words), zone, tuple(_SECOND.values(second)), " ".join(fields))
    with contextlib.suppress(CronSimError, StopIteration):
        next(cron.times_after(datetime.now(UTC).timestamp(), UTC))
        return cron
    raise _DAY.bad(day, "that date never comes. For the last day of a month, write L")


def _six_fields(words: list[str]) -> list[str]:
    """Return the fields from the second to the day of the week, whichever dialect they are in."""
    if len(words) == 5:
        words, is_quartz = ["0", *words], False
    else:
        # AWS has no seconds, and a year at the end. The place of its ? gives it away.
        if len(words) == 6 and ("?" in (words[2], words[4]) or re.match(r"\d{4}", words[5])):
            words = ["0", *words]
        is_quartz = len(words) == 7 or "?" in words
    if len(words) not in (6, 7):
        raise ValueError(
            "wrong number of fields. Write minute, hour, day of month, month and day of week with "
            "spaces between, as in '0 3 * * *'. A sixth field, for the seconds, goes first"
        )
    if words[6:] not in ([], ["*"], ["?"]):
        raise ValueError("a schedule has no year. Leave it out, or run a job once with eta=")
    if is_quartz and re.search(r"(^|[,L-])\d", words[5]):
        raise _WEEKDAY.bad(
            words[5],
            "1 is Sunday in Quartz and AWS, and Monday in cron. Write names, as in MON-FRI",
        )
    return ["*" if word == "?" and at in (3, 5) else word for at, word in enumerate(words[:6])]


def _plain(text: str, field: _Field) -> str:
    """Spell a field for cronsim. A leading * stays: it decides how days and clock changes count."""
    terms = []
    for term in text.split(","):
        if field is _DAY and term in ("L", "LW"):
            terms.append(term)
        elif field is _WEEKDAY and (nth := re.fullmatch(r"(\w+)#([1-5])", term)):
            terms.append(f"{field.number(nth[1])}#{nth[2]}")
        elif field is _WEEKDAY and (last := re.fullmatch(r"(\w+)#?L|L(\d)", term)):
            terms.append(f"{field.number(last[1] or last[2])}L")
        elif field is _WEEKDAY and "#" in term:
            raise field.bad(term, "write one day and a week from 1 to 5, as in FRI#2")
        else:
            values = field.expand(term)
            terms += [term] if term.startswith("*") else map(str, values)
    return ",".join(terms)


def _check_days(day: str, weekday: str) -> None:
    """Cron runs when either day field matches. With a week of days, people always mean both."""
    if day.startswith("*") or weekday.startswith("*"):
        return
    days = {int(each) for each in _plain(day, _DAY).split(",") if each.isdecimal()}
    starts = [each for each in days if each - 1 not in days]
    if any(days.issuperset(range(each, each + 7)) and each + 7 not in days for each in starts):
        raise ValueError(
            f"cron would run on the days {day} and also on every {weekday}. For the first Monday "
            "of a month write * and MON#1 in the day fields, and for the last Friday * and FRIL"
        )
