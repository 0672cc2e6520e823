"""How long a waiting job keeps its slot for its other work, and when it comes back to that work.

Nothing tells a heartbeat, which never ends, from work that is about to send the signal which the
job waits for. So a suspension that cuts background work short is never final: the job is woken, its
replay starts the work again, and that gets more time. Work that can end therefore does. The rests
grow faster than the tries, so work that cannot end takes an ever smaller share of a slot.
"""

import logging
import math
import time

from aqworker.context import CurrentJob
from aqworker.durable.idleness import Activity
from aqworker.durable.journal import Journal
from aqworker.durable.paused_tasks import Task
from aqworker.formats.journal import Kind

logger = logging.getLogger("aqworker")

PATIENCE = 5.0
"""How long background work delays a suspension at first, and other work does without a warning."""
GROWTH = 4
"""How many times longer each try is than the one before."""


def rest_after(seconds: float) -> float:
    """Return how long after a try of this length the next one is due."""
    return seconds**2 / PATIENCE


class Patience:
    """Tries are counted for each function, over the job's whole life.

    If they began anew at each wait, a job with many short waits would never reach a long try.
    """

    def __init__(self, job: CurrentJob, journal: Journal, spare_until: float) -> None:
        """No try but the first goes on beyond `spare_until`, a time by the monotonic clock."""
        self._job, self._journal, self._spare_until = job, journal, spare_until
        self._background: dict[str, float] = {}
        """When each function that is at work in the background was first seen in this run."""
        self._has_warned = False
        self.renew()

    def renew(self) -> None:
        self._called_at = self._needed_at = time.monotonic()

    def may_suspend(self, activity: Activity) -> bool:
        now = time.monotonic()
        names = sorted(set(map(_name, activity.background)))
        self._background = {name: self._background.get(name, now) for name in names}
        if activity.foreground or activity.deadline < math.inf:
            self._needed_at = now
            if now - self._called_at > PATIENCE and not self._has_warned:
                self._warn_of_slot(activity)
            return False
        return all(now > self._end_of_try(name) for name in names)

    def record(self) -> None:
        """Add to the journal the tries that a suspension is about to end."""
        for name in self._background:
            if seconds := self._due_try(name):
                until = time.time() + rest_after(seconds)
                self._journal.add(Kind.CUT_SHORT, name, lasted=seconds, until=until)

    def give_up(self) -> float | None:
        """Warn of the work that is cut short, and return when to wake the job for its next try."""
        if not self._background:
            return None
        spare = self._spare_until - time.monotonic()
        tries = [self._journal.history.cut_short[name] for name in self._background]
        due = min(
            (each.until for each in tries if each.until and each.lasted < spare), default=None
        )
        outlook = "will not be woken for that work"
        if due is not None:
            outlook = f"will be woken in {max(0, due - time.time()):,.0f} s to give that more time"
        logger.warning(
            "%s is suspended, although %s is still at work outside any step. The job %s. "
            "Put work that must finish beside a wait in a step",
            self._job,
            next(iter(self._background)),
            outlook,
        )
        return due

    def _due_try(self, name: str) -> float:
        """Return the length of the try that is due, or 0 during a rest."""
        if (last := self._journal.history.cut_short.get(name)) is None:
            return PATIENCE
        return GROWTH * last.lasted if (last.until or 0) <= time.time() else 0

    def _end_of_try(self, name: str) -> float:
        end = min(self._background[name] + self._due_try(name), self._spare_until)
        return max(end, self._needed_at + PATIENCE)

    def _warn_of_slot(self, activity: Activity) -> None:
        self._has_warned = True
        if activity.foreground:
            why = f"{_name(activity.foreground[0])} is at work outside any step"
        else:
            why = "the wait is inside a timeout of asyncio's. Use wait_for(timeout=...) instead"
        logger.warning("%s is not suspended while it waits, because %s", self._job, why)


def _name(task: Task) -> str:
    frame = getattr(task.get_coro(), "cr_frame", None)
    if frame is None or frame.f_globals.get("__name__", "").startswith("aqworker."):
        return "its own code"
    return str(frame.f_code.co_qualname)
