"""Describing a task's message in a reply."""

from typing import Any

import msgspec
from msgspec import Raw

from aqworker.codec import read_plain
from aqworker.control.shapes import RequestInfo
from aqworker.errors import InvalidArgument
from aqworker.message import Message

HIDDEN = "<hidden>"

_MAX_ARGUMENT = 500
_MAX_ARGUMENTS = 20


def describe(message: Message, queue: str, node: str, *, hide_arguments: bool) -> RequestInfo:
    """Describe a task that has not started."""
    try:
        args = msgspec.json.decode(message.args, type=list[Raw])
        kwargs = msgspec.json.decode(message.kwargs, type=dict[str, Raw])
    except (ValueError, RecursionError):
        args, kwargs = [], {}
    show = (lambda _: HIDDEN) if hide_arguments else _shortened
    more = ["..."] if len(args) > _MAX_ARGUMENTS else []
    return {
        "id": message.id,
        "name": message.task,
        "type": message.task,
        "args": [*map(show, args[:_MAX_ARGUMENTS]), *more],
        "kwargs": {name[:200]: show(raw) for name, raw in list(kwargs.items())[:_MAX_ARGUMENTS]},
        "hostname": node,
        "time_start": None,
        "acknowledged": False,
        "worker_pid": None,
        "delivery_info": {"routing_key": queue, "priority": message.priority, "redelivered": False},
    }


def _shortened(argument: Raw) -> Any:
    text = bytes(memoryview(argument)[: _MAX_ARGUMENT + 1])
    if b'"class":"pydantic.types:Secret' in text:
        return HIDDEN
    if len(text) <= _MAX_ARGUMENT and text.count(b"[") + text.count(b"{") < 40:
        try:
            return read_plain(argument)
        except InvalidArgument:
            pass
    return text[:_MAX_ARGUMENT].decode(errors="ignore").removeprefix('"') + "..."
