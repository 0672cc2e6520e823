"""The functions that check a setting's value, where `units` and `routes` have none.

Each raises ValueError with the end of a sentence that starts with the setting's name.
"""

import inspect
import os
import re
from collections.abc import Callable

from aqworker.config import names, text
from aqworker.config.urls import joined, parse_url

_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)


def boolean(value: object) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"must be true or false, not {value!r}") from None


def name_list(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(names.name, text.items(value))))


def namespace(value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,40}", value)):
        raise ValueError(f"must be 1 to 40 letters, digits, dashes or underscores, not {value!r}")
    return value


def broker_url(value: object) -> str:
    url = parse_url(value)
    # A relative path is fixed now, so that a later chdir cannot split one queue in two.
    if url.driver == "sqlite":
        return url.masked
    return joined(value)


def store_url(value: object) -> str:
    if not parse_url(value).can_store:
        raise ValueError(
            "must be a Redis, PostgreSQL or SQLite URL, because RabbitMQ cannot look up by key"
        )
    return broker_url(value)


def outbox_url(value: object) -> str:
    if not (url := parse_url(value)).has_outbox:
        raise ValueError(f"must be the URL of the application's PostgreSQL database, not {url}")
    return joined(value)


def text_or_path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(f"must be text, not {value!r}")
    return str(value).strip()


def reference(value: object) -> str:
    """Read `module:name`, or the class or function itself. Pool children get settings as text."""
    if inspect.isclass(value) or inspect.isfunction(value):
        if "<" in value.__qualname__:
            raise ValueError("must be defined at the top level of a module")
        return f"{value.__module__}:{value.__qualname__}"
    return text_or_path(value)


def autoscale(value: object) -> tuple[int, int]:
    parts = value if isinstance(value, tuple | list) else text.split(str(value))
    numbers = [int(word) for part in parts if re.fullmatch(r"\d{1,6}", word := str(part).strip())]
    if len(numbers) != len(parts) or len(parts) > 2 or not any(numbers):
        raise ValueError(f"must be MAX or MAX,MIN, such as 10,3, not {value!r}")
    return max(numbers), min(numbers) if len(numbers) == 2 else 0


def one_of(*choices: str) -> Callable[[object], str]:
    def choose(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f"must be {' or '.join(choices)}, not {value!r}")
        return word

    return choose
