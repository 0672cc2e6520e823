"""Declaring queues, and which tasks go to them."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from aqworker.config import names, text, units
from aqworker.errors import ImproperlyConfigured, read

MAX_PRIORITIES = 10
MAX_SPREAD = 4
"""How far below 0 a priority can be, for an integration whose own scale has 0 in the middle."""
EVERY_PRIORITY = range(-MAX_SPREAD, MAX_PRIORITIES)


@dataclass(frozen=True, slots=True)
class Queue:
    """Declares a queue in the setting `task_queues`, as in `Queue("mail", priorities=3)`."""

    name: str
    """The queue's name: any text of up to 200 bytes."""
    priorities: int = 1
    """How many priorities it has, at most 10. With 3, a job has 0, 1 or 2, and 2 runs first."""

    def __post_init__(self) -> None:
        read("a queue's name", names.name, self.name, ImproperlyConfigured)
        if type(self.priorities) is not int or not 1 <= self.priorities <= MAX_PRIORITIES:
            raise ImproperlyConfigured(
                f"Queue: priorities must be from 1 to {MAX_PRIORITIES}, not {self.priorities!r}"
            )


@dataclass(frozen=True, slots=True)
class Route:
    """The queue and the priority that `task_routes` gives to the tasks that match a pattern."""

    queue: str | None = None
    """The queue, unless the call or the task names one."""
    priority: int | None = None
    """The priority, unless the call gives one or goes to another queue."""


def priority(value: object) -> int:
    """Read a job's priority."""
    with contextlib.suppress(ValueError):
        if (level := units.count(value, least=0)) < MAX_PRIORITIES:
            return level
    raise ValueError(f"must be a whole number from 0 to {MAX_PRIORITIES - 1}, not {value!r}")


def read_queues(value: object) -> tuple[Queue, ...]:
    """Read `task_queues`: names, `Queue` objects, or dicts of a queue's fields."""
    queues = dict.fromkeys(map(_queue, text.items(value)))
    if len({queue.name for queue in queues}) < len(queues):
        raise ValueError("must not declare a queue twice with different priorities")
    return tuple(queues)


def read_routes(value: object) -> dict[str, Route]:
    """Read `task_routes`: a dict, the same as JSON, or text such as `mail.*=mail, pdf.*=slow`."""
    found = text.literal(value) if isinstance(value, str) else value
    if isinstance(found, str):
        pairs = [text.unquoted(part).partition("=") for part in text.split(found)]
        if all(map(all, pairs)):
            found = {text.listed_name(glob): text.listed_name(queue) for glob, _, queue in pairs}
    if not isinstance(found, Mapping):
        raise ValueError(
            'must be a dict such as {"mail.*": "mail"}, or text such as mail.*=mail,pdf.*=slow, '
            f"not {value!r}"
        )
    return {names.name(pattern): _route(route) for pattern, route in found.items()}


def _queue(value: object) -> Queue:
    if isinstance(value, Queue):
        return value
    if isinstance(value, str):
        return Queue(names.name(value))
    if isinstance(value, Mapping) and value.keys() - {"priorities"} == {"name"}:
        return Queue(**value)
    raise ValueError(
        'must hold names, aqworker.Queue(...) or dicts such as {"name": "mail", "priorities": 3}, '
        f"not {value!r:.80}"
    )


def _route(value: object) -> Route:
    if isinstance(value, Route):
        return value
    if not isinstance(value, Mapping):
        return Route(names.name(value))
    if value.keys() - {"queue", "priority"}:
        raise ValueError(
            f"must give a pattern a queue's name, or queue and priority, not {value!r}"
        )
    queue, level = value.get("queue"), value.get("priority")
    return Route(
        None if queue is None else names.name(queue), None if level is None else priority(level)
    )
