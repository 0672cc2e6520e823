"""Parsing the arguments of `aqworker multi` into a name, pid file and options for each node."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aqworker.config import names
from aqworker.errors import InvalidArgument

_MAX_NODES = 1000
_DEFAULTS = {"--pidfile": "%n.pid", "--logfile": "%n%I.log"}


class NodePlan(NamedTuple):
    """One worker of `multi`: its name, its pid file and its options for `run`."""

    name: str
    pidfile: Path
    options: list[str]
    program_words: Sequence[str] = ()
    """What comes between the program's name and `run`."""

    def pid(self) -> int | None:
        """Return the worker's process id, or None if it is not running."""
        from aqworker.cli.daemon import live_pid

        return live_pid(self.pidfile)


class _Option(NamedTuple):
    flag: str
    """The long form, such as --queues."""
    value: str | None
    nodes: str | None
    """The `1-3` of `-c:1-3`. None means every node."""
    repeats: bool


def plan_nodes(words: Sequence[str], run_options: Sequence[Any]) -> list[NodePlan]:
    """Return a plan for each node. `run_options` are the parameters of the `run` command."""
    from aqworker.worker.node import expand_path, node_name

    read = list(_read(words, run_options))
    labels = _labels([each for each in read if isinstance(each, str)])
    options = [each for each in read if isinstance(each, _Option)]
    nodes = []
    for number, label in enumerate(labels, start=1):
        own = [each for each in options if each.nodes and number in _select(each.nodes, labels)]
        values = _DEFAULTS | _merged([each for each in options if not each.nodes]) | _merged(own)
        host = (values.pop("--hostname", None) or "%h").rpartition("@")[2]
        name = node_name(label if "@" in label else f"{label}@{host}")
        values = {"--hostname": name.replace("%", "%%"), **values}
        listed = [flag if value is None else f"{flag}={value}" for flag, value in values.items()]
        nodes.append(NodePlan(name, expand_path(values["--pidfile"] or "", name), listed))
    if len({node.pidfile for node in nodes}) < len(nodes):
        raise InvalidArgument("each node needs a name and a pid file of its own, such as %n.pid")
    return nodes


def _merged(options: list[_Option]) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    for flag, value, _, repeats in options:
        values[flag] = f"{values[flag]},{value}" if repeats and flag in values else value
    return values


def _read(words: Sequence[str], run_options: Sequence[Any]) -> Iterator[str | _Option]:
    known = {flag: option for option in run_options for flag in option.opts}
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("-"):
            yield word
            continue
        match = re.fullmatch(r"(--[\w-]+|-\w)(?::([^=]+))?(?:=?(.+))?", word, re.DOTALL)
        if match is None or match[1] not in known:
            flag = match[1] if match else word
            raise InvalidArgument(f"run has no option {flag}.{names.suggestion(flag, known)}")
        flag, nodes, value = match.groups()
        if value is None and not known[flag].is_flag and (value := next(remaining, None)) is None:
            raise InvalidArgument(f"{flag} needs a value")
        yield _Option(max(known[flag].opts, key=len), value, nodes, known[flag].multiple)


def _labels(given: list[str]) -> list[str]:
    if len(given) == 1 and given[0].isdecimal():
        if not 1 <= int(given[0][:9]) <= _MAX_NODES:
            raise InvalidArgument(f"the count of nodes must be from 1 to {_MAX_NODES}")
        return [f"aqworker{number}" for number in range(1, int(given[0]) + 1)]
    if not given:
        raise InvalidArgument("give a count of nodes or their names, as in `multi start 3`")
    return given


def _select(selector: str, labels: list[str]) -> set[int]:
    """Read `2`, `1-3`, a name, or a list of these."""
    numbers: set[int] = set()
    for part in selector.split(","):
        span = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part)
        if part in labels:
            numbers.add(labels.index(part) + 1)
        elif span and 1 <= int(span[1]) <= int(span[2] or span[1]) <= len(labels):
            numbers.update(range(int(span[1]), int(span[2] or span[1]) + 1))
        else:
            raise InvalidArgument(f"{part!r} is none of the nodes {', '.join(labels)}")
    return numbers
