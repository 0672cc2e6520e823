"""Messages and names as the broker's SQL functions take them."""

import re
from collections.abc import Sequence

from aqworker.drivers.broker import Lane, Outgoing

_ESCAPE = re.compile(r"\\(.)")


def escaped(name: str) -> str:
    """A name may have a zero byte, and PostgreSQL's text may not."""
    return name.replace("\\", "\\\\").replace("\0", "\\0")


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: "\0" if match[1] == "0" else match[1], text)


def lane_columns(lanes: Sequence[Lane]) -> tuple[list[str], list[str]]:
    return [escaped(lane.queue) for lane in lanes], [lane.track for lane in lanes]


def columns(messages: Sequence[Outgoing]) -> tuple[list[str], list[str], list[float], list[bytes]]:
    """Return the arrays that `aqworker.publish` takes."""
    return (
        *lane_columns([message.lane for message in messages]),
        [message.delay for message in messages],
        [message.body for message in messages],
    )
