"""Text as it comes from variables and flags: in quotes, as a list, or as JSON.

A ValueError from here holds the end of a sentence that starts with the value's name.
"""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping

QUOTES = "\"'`\u2018\u2019\u201c\u201d"

_QUOTED = re.compile(
    r"""
    "([^"]*)" | '([^']*)' | `([^`]*)` | \u2018([^\u2019]*)\u2019 | \u201c([^\u201d]*)\u201d
    | "([\[{(].*[]})])" | '([\[{(].*[]})])'
    """,
    re.VERBOSE | re.DOTALL,
)
_BRACKETS = ("[]", "()", "{}")
# Spaces and semicolons may have been meant to separate, and the rest is left of a broken list.
_DOUBTFUL_NAME = re.compile(rf"[\s;]|^[{QUOTES}]|[{QUOTES}]$|^[\[({{][^])}}]*$|^[^\[({{]*[])}}]$")


def unquoted(text: str) -> str:
    """Remove the spaces and the pair of quotes around a value, which `docker --env-file` keeps."""
    match = _QUOTED.fullmatch(text := text.strip())
    return match[match.lastindex or 0].strip() if match else text


def literal(text: str) -> object:
    """Return the list, tuple or dict that the text spells in JSON or Python, or else the text."""
    if text[:1] + text[-1:] in _BRACKETS:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(
                ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            ):
                if isinstance(value := parse(text), list | tuple | dict):
                    return value
    return text


def split(text: str) -> list[str]:
    """Split at commas and line breaks. `[a, b]` is what a shell leaves of a JSON list."""
    inner = text[1:-1] if _is_one_bracket(text) else text
    return [part.strip() for part in re.split(r"[,\n]", inner) if part.strip()]


def _is_one_bracket(text: str) -> bool:
    """In `[ab]*=q[1]`, the first bracket closes before the end."""
    if (pair := text[:1] + text[-1:]) not in _BRACKETS:
        return False
    depths = itertools.accumulate((each == pair[0]) - (each == pair[1]) for each in text[:-1])
    return 0 not in depths


def listed_name(part: str) -> str:
    """Read one name of a list. Only in quotes may it hold what looks like a separator."""
    part = part.strip()
    if (name := unquoted(part)) == part and _DOUBTFUL_NAME.search(part):
        raise ValueError(
            f"has {part!r:.80} where one name belongs. Separate names with commas, as in a,b. "
            """For a name that has a space or the like in it, write JSON, as in '["a b"]'"""
        )
    return name


def items(value: object) -> list[object]:
    """Read a list: any collection, or text such as `a, b`, `["a", "b"]` or `('a', 'b')`."""
    found = literal(unquoted(value)) if isinstance(value, str) else value
    if isinstance(found, str):
        # In `"a b"` the quotes are those of the whole list, and in `"a","b"` those of its names.
        return [listed_name(part) for part in split(found)]
    if found is None:
        return []
    if not isinstance(found, Iterable) or isinstance(found, Mapping | bytes):
        raise ValueError(f"must be a list, such as ['a', 'b'] or 'a,b', not {value!r:.80}")
    return list(found)
