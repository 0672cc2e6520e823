"""The ids of resumed jobs. A final state never changes, so each resumption is a job of its own.

`ID.1` continues the job `ID`, and `ID.2` continues `ID.1`. The number is the job's generation.
"""

import re

from aqworker.formats.message import Message

_GENERATED = re.compile(r"([0-9a-f]{32})(?:\.([1-9][0-9]{0,4}))?")


def is_generated(id: str) -> bool:
    """Whether an id has the form that aqworker gives to ids."""
    return _GENERATED.fullmatch(id) is not None


def origin(id: str) -> str:
    """Return the id without its generation."""
    return match[1] if (match := _GENERATED.fullmatch(id)) else id


def generation(id: str) -> int:
    return int(match[2] or 0) if (match := _GENERATED.fullmatch(id)) else 0


def with_generation(id: str, number: int) -> str:
    return f"{origin(id)}.{number}" if number else origin(id)


def earlier(id: str) -> list[str]:
    """Return the ids of the jobs that this one continues."""
    return [with_generation(id, number) for number in range(generation(id))]


def ends_chain(step: Message) -> bool:
    """Whether a step is the last of a chain, whose job it then shares."""
    return any(flow.id == origin(step.id) for flow in step.flows or ())
