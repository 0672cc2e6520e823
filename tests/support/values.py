"""Values that plain JSON would change."""

import ipaddress
import math
from collections import Counter, OrderedDict
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

BERLIN = ZoneInfo("Europe/Berlin")


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, set | frozenset):
        return sorted(map(repr, a)) == sorted(map(repr, b))
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return repr(a) == repr(b)  # tells 1 from 1.0, 0.0 from -0.0 and 1.50 from 1.5, and passes NaN


STANDARD = [
    *(None, True, 0, -(2**63), 2**63 + 1, -(10**40), 1.0, -0.0, 1e300, math.nan, -math.inf),
    *("", "ü\0\n😀", b"\x00\xff", bytearray(b"ab"), 1 + 2j, Fraction(1, 3)),
    *(Decimal("1.50"), Decimal("NaN"), UUID(int=2**100), Path("/a/b"), ipaddress.ip_address("::1")),
    *(date(2030, 1, 2), time(1, 2, 3, 4), timedelta(days=-1, microseconds=1)),
    datetime(2030, 1, 2, 3, 4, 5, 6),
    datetime(2030, 1, 2, tzinfo=UTC),
    datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=5, minutes=45))),
    datetime(2030, 10, 27, 2, 30, tzinfo=BERLIN),
    datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),
    *((1, (2,)), {1, 2}, frozenset("a"), {1: "a", "1": "b"}, {(1, 2): None}),
    *({"$": "decimal", "v": "1"}, OrderedDict(b=1, a=2), Counter("aab")),
]
