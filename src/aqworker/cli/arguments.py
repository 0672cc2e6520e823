"""Parsing the arguments of an inspect or control command, by its function's signature."""

import contextlib
import inspect
import re
from collections.abc import Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from aqworker.config import names
from aqworker.config.text import literal
from aqworker.control.commands import Command
from aqworker.errors import InvalidArgument


def usage(command: Command) -> str:
    parts, by_position = [command.name], True
    for parameter in _parameters(command):
        parts.append(_usage_of(parameter, by_position))
        by_position = by_position and not _container(parameter)
    return " ".join(parts)


def parse(command: Command, words: Sequence[str]) -> dict[str, object]:
    """Every parameter can be given as `--name VALUE`, and all but flags also by position.

    A list or dict parameter takes all remaining positional arguments, a dict as `key=value`.
    """
    parameters = _parameters(command)
    given, positional = _split(command, parameters, words)
    for parameter in parameters:
        if positional and parameter.name not in given and not _is_flag(parameter):
            taken = len(positional) if _container(parameter) else 1
            given[parameter.name], positional = positional[:taken], positional[taken:]
    missing = [each for each in parameters if _is_required(each) and each.name not in given]
    if missing or positional:
        problem = (
            f"{missing[0].name.upper()} is missing" if missing else f"{positional[0]!r} is extra"
        )
        raise InvalidArgument(f"{problem}. Usage: {usage(command)}")
    return {each.name: _value(each, given[each.name]) for each in parameters if each.name in given}


def _parameters(command: Command) -> list[inspect.Parameter]:
    return [
        each
        for each in command.codec.parameters()
        if not each.name.startswith("_")
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def _split(
    command: Command, parameters: list[inspect.Parameter], words: Sequence[str]
) -> tuple[dict[str, list[str]], list[str]]:
    by_flag = {_flag(each): each for each in parameters}
    given: dict[str, list[str]] = {}
    positional = []
    remaining = iter(words)
    for word in remaining:
        if not re.match("--|-[A-Za-z]", word):
            positional.append(word)
            continue
        flag, has_value, value = word.partition("=")
        if (parameter := by_flag.get(flag.replace("_", "-"))) is None:
            hint = names.suggestion(flag, by_flag) or f" Usage: {usage(command)}"
            raise InvalidArgument(f"{command.name} has no option {flag}.{hint}")
        found = value if has_value else "true" if _is_flag(parameter) else next(remaining, None)
        if found is None:
            raise InvalidArgument(f"{flag} needs a value")
        given.setdefault(parameter.name, []).append(found)
    return given, positional


def _value(parameter: inspect.Parameter, words: list[str]) -> object:
    container = _container(parameter)
    if container is None:
        unannotated = parameter.annotation is Any and not _is_required(parameter)
        hint = type(parameter.default) if unannotated else parameter.annotation
        return _convert(parameter, words[-1], hint)
    item = (get_args(container) or [Any])[-1]
    if (get_origin(container) or container) is list:
        return [_convert(parameter, each, item) for word in words for each in _listed(word)]
    pairs: dict[str, list[object]] = {}
    for word in words:
        key, separator, value = word.partition("=")
        if not separator:
            raise InvalidArgument(f"{parameter.name.upper()} takes key=value, not {word!r}")
        pairs.setdefault(key.strip(), []).append(_convert(parameter, value.strip(), item))
    return {key: values[0] if len(values) == 1 else values for key, values in pairs.items()}


def _listed(word: str) -> list[str]:
    """A word is one item, even with a comma in it, unless it is a list in JSON or Python."""
    found = literal(word)
    return list(map(str, found)) if isinstance(found, list) else [word]


def _convert(parameter: inspect.Parameter, word: str, hint: Any) -> object:
    """Read numbers and booleans. The worker converts the text to any other type."""
    options = _union_members(hint)
    plain = [option for option in options if option in (int, float, bool)]
    if str in options or not plain:
        return word
    for option in plain:
        with contextlib.suppress(ValueError):
            return msgspec.convert(word.strip(), option, strict=False)
    raise InvalidArgument(f"{parameter.name.upper()} must be {plain[0].__name__}, not {word!r}")


def _union_members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _container(parameter: inspect.Parameter) -> Any:
    options = _union_members(parameter.annotation)
    return next((each for each in options if (get_origin(each) or each) in (list, dict)), None)


def _is_flag(parameter: inspect.Parameter) -> bool:
    return parameter.annotation is bool and not _is_required(parameter)


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty


def _flag(parameter: inspect.Parameter) -> str:
    return f"--{parameter.name.replace('_', '-')}"


def _usage_of(parameter: inspect.Parameter, by_position: bool) -> str:
    if _is_flag(parameter):
        return f"[{_flag(parameter)}]"
    text = parameter.name.upper()
    if container := _container(parameter):
        text = "KEY=VALUE..." if (get_origin(container) or container) is dict else f"{text}..."
    if not by_position:
        text = f"{_flag(parameter)} {text}"
    return text if _is_required(parameter) else f"[{text}]"
