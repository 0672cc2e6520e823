"""Time zones, as people name them."""

import re
import zoneinfo
from datetime import UTC, timedelta, timezone, tzinfo

from aqworker.config import names
from aqworker.config.text import unquoted

_OFFSET = re.compile(r"(?:UTC|GMT)? ?([+-])([01]?\d)(?::?([0-5]\d))?")
# The database knows EST and MST, but as zones with no daylight saving time.
_ABBREVIATIONS = {
    abbreviation: places
    for abbreviations, places in {
        "EST EDT ET": "'America/New_York'",
        "CST CDT CT": "'America/Chicago' or 'Asia/Shanghai'",
        "MST MDT MT": "'America/Denver' or 'America/Phoenix'",
        "PST PDT PT": "'America/Los_Angeles'",
        "BST": "'Europe/London'",
        "CEST": "'Europe/Berlin'",
        "IST": "'Asia/Kolkata', 'Asia/Jerusalem' or 'Europe/Dublin'",
        "JST": "'Asia/Tokyo'",
        "AEST AEDT": "'Australia/Sydney' or 'Australia/Brisbane'",
    }.items()
    for abbreviation in abbreviations.split()
}


def zone(value: object) -> tzinfo:
    """Read a tzinfo, a name such as `Europe/Berlin` in any case, or an offset such as `UTC+2`.

    Raises ValueError with the end of a sentence that starts with the value's name.
    """
    if isinstance(value, tzinfo):
        # A zone of pytz keeps one offset across a clock change, unless it localizes each time.
        return zone(name) if isinstance(name := getattr(value, "zone", None), str) else value
    text = unquoted(str(value))
    if text.upper() in ("UTC", "Z"):
        return UTC
    if offset := _OFFSET.fullmatch(text.upper().replace("\N{MINUS SIGN}", "-")):
        sign, hours, minutes = offset.groups("0")
        return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
    if places := _ABBREVIATIONS.get(text.upper()):
        raise ValueError(
            f"must be a time zone, and {value!r} does not say whose daylight saving time applies. "
            f"Name a place, such as {places}"
        )
    return _named(text.replace(" ", "_"))


def _named(wanted: str) -> tzinfo:
    try:
        return zoneinfo.ZoneInfo(wanted)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        known = {name.lower(): name for name in sorted(zoneinfo.available_timezones())}
    if wanted.lower() in known:
        return zoneinfo.ZoneInfo(known[wanted.lower()])
    city = wanted.lower().rpartition("/")[2]
    same_city = [name for key, name in known.items() if key.endswith(f"/{city}")]
    hint = names.suggestion(same_city[0] if same_city else wanted, known.values())
    raise ValueError(f"must be a time zone such as 'Europe/Berlin', not {wanted!r}.{hint}")
