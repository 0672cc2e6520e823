"""Leaving work in the store for any worker to do later. worker/reminded.py does it.

A journal that holds only signals has no run to end it. Nor can the recipient's ending look for one,
or every job would pay for that. So whoever begins such a journal leaves a reminder to delete it.
"""

import time

from aqworker.client.entries import UNFINISHED_TTL
from aqworker.config import units
from aqworker.drivers.journals import NO_QUEUE, Journals, Woken
from aqworker.formats.journal import job_name
from aqworker.formats.message import encode, new_id
from aqworker.formats.reminders import VERSION, Recipient, Reminder

SOONEST = 5.0
"""The seconds until the first look at whether the recipient has ended."""
_LATEST = units.DAY
_BACKOFF = 3
_FOR_LISTENERS = 7 * units.DAY
"""Their lists hold no values, and a waiting job should cost next to nothing."""


async def leave(journals: Journals, key: str, reminder: Reminder, delay: float) -> Woken:
    """Replace any reminder under this key. Return what dismisses the new one."""
    stored = Woken(f"reminder:{key}", new_id(), 0, NO_QUEUE, encode(reminder))
    await journals.remind(stored, delay)
    return stored


async def clean_up_later(
    journals: Journals, recipient: Recipient, signalled: float | None = None
) -> None:
    """Call this after a signal's post, or with no time for a step that has begun to listen."""
    reminder = Reminder(v=VERSION, recipient=recipient, signalled=signalled)
    await leave(journals, _clean_up_key(reminder), reminder, SOONEST)


async def put_off(journals: Journals, reminder: Reminder) -> None:
    """Most jobs end soon after their last signal, so the looks begin early and then grow rare."""
    delay = _FOR_LISTENERS
    if reminder.signalled is not None:
        delay = min(max(SOONEST, _BACKOFF * (time.time() - reminder.signalled)), _LATEST)
    await leave(journals, _clean_up_key(reminder), reminder, delay)


def recorded_until(time_left: float) -> float:
    """Return a time that an unfinished record surely outlasts, even if it is written again."""
    return time.time() + min(time_left, UNFINISHED_TTL) / 2  # half, since clocks may differ


def _clean_up_key(reminder: Reminder) -> str:
    kind = "listeners" if reminder.signalled is None else "signals"
    return f"{kind}:{job_name(reminder.recipient)}"
