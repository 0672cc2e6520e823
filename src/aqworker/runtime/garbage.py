"""Sparing a busy worker the garbage collections that find nothing.

Python collects whenever some hundreds of objects have been made and not yet freed. Each batch of
short tasks does that, though all of its objects are freed by their reference counts a moment later.
"""

import asyncio
import gc
import os
from typing import NoReturn

_WATCH, _TRIAL, _REST = 0.1, 0.02, 0.5
"""The seconds for which the collector is watched, watched again after a rest, and rested."""
_SEVERAL = 2
_FACTOR = 30

_usual_for: dict[int, int] = {}
"""While the collector rests, its raised threshold and the usual one."""


async def skip_futile_collections() -> NoReturn:
    """Raise the collector's threshold, a moment at a time, while it runs often and in vain.

    A threshold that stayed high would let a task's cycles, which may hold large values, pile up.
    """
    is_futile = False
    while True:
        collections, garbage = _totals()
        await asyncio.sleep(_TRIAL if is_futile else _WATCH)
        collections_after, garbage_after = _totals()
        is_futile = collections_after - collections >= _SEVERAL and garbage_after == garbage
        if is_futile:
            await _rest_the_collector()


async def _rest_the_collector() -> None:
    usual = gc.get_threshold()[0]
    raised = min(usual * _FACTOR, 2**31 - 1)
    _usual_for[raised] = usual
    gc.set_threshold(raised)
    try:
        await asyncio.sleep(_REST)
    finally:
        _end_rest()


def _end_rest() -> None:
    """Restore the usual threshold, unless the app has set its own meanwhile."""
    if usual := _usual_for.get(gc.get_threshold()[0]):
        gc.set_threshold(usual)
    _usual_for.clear()


def _totals() -> tuple[int, int]:
    """Return how many collections there have been, and how many objects they have freed."""
    stats = gc.get_stats()
    return sum(each["collections"] for each in stats), sum(each["collected"] for each in stats)


os.register_at_fork(after_in_child=_end_rest)  # a task's fork has no loop that would end the rest
