"""The options that several commands share."""

import itertools
import re
from enum import StrEnum
from typing import Annotated

import typer

from aqworker.config import names, text
from aqworker.errors import InvalidArgument, read

JsonFlag = Annotated[bool, typer.Option("-j", "--json", help="Print JSON.")]
ForceFlag = Annotated[bool, typer.Option("-f", "--force", help="Do not ask first.")]


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    CRITICAL = "critical"


def split_short_options(words: list[str]) -> list[str]:
    """Turn `-n=w1` into `-n w1`, or the parser would take the `=` for the start of the value."""
    end = words.index("--") if "--" in words else len(words)
    parts = (each.split("=", 1) if re.match("-[A-Za-z]=", each) else [each] for each in words[:end])
    return [*itertools.chain(*parts), *words[end:]]


def split_names(options: list[str] | None) -> list[str]:
    """Read an option that may be repeated, and that holds a list of names each time."""
    return [name for each in options or () for name in read("the list of names", _names, each)]


def one_queue(option: str | None) -> str | None:
    """Read a `-Q` that takes one name. An unset shell variable must not mean every queue."""
    if option is None:
        return None
    if "," not in option and not option.startswith("["):  # so any spaces are part of the name
        return read("-Q", names.name, text.unquoted(option))
    match split_names([option]):
        case [name]:
            return name
        case _:
            raise InvalidArgument(f"here -Q takes one queue, not {option!r}")


def _names(option: object) -> list[str]:
    return [names.name(each) for each in text.items(option)]
