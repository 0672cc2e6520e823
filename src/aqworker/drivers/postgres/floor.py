"""Scanning an index whose start may be full of dead rows."""

import time
from dataclasses import dataclass
from typing import Generic, TypeVar

Position = TypeVar("Position")

_SHARE = 0.1
"""The share of the time that one kind of rescan may take."""
_LONGEST_PAUSE = 30.0
_RECENT_PAUSE = 0.05


@dataclass
class _Rescan(Generic[Position]):
    start: Position
    due: float = 0
    last_cost: float = 0

    def charge(self, cost: float) -> None:
        # One slow scan proves nothing: the event loop or the server may have been held up.
        pause = min(cost, self.last_cost) * (1 / _SHARE - 1)
        self.due, self.last_cost = time.monotonic() + min(pause, _LONGEST_PAUSE), cost


class Floor(Generic[Position]):
    """Says where each scan starts: most often where the last one ended.

    An old snapshot keeps deleted rows in an index, and a scan from the bottom visits them all. But
    a row can appear below the floor, as when it commits late. So scans do start from the bottom,
    as often as their cost allows. While they are cheap, that is every time.

    When they have become rare, a short transaction's rows should not wait for one. So other scans
    go back just a little: to where the floor was after the last scan from the bottom but one.
    """

    def __init__(self, bottom: Position) -> None:
        self._position = self._after_bottom_scan = bottom
        self._bottom, self._recent = _Rescan(bottom), _Rescan(bottom)
        self._rescan: _Rescan[Position] | None = self._bottom
        self._began = 0.0

    def start(self) -> Position:
        """Begin a scan, and return where it starts. One scan runs at a time."""
        self._began = now = time.monotonic()
        self._rescan = next((r for r in (self._bottom, self._recent) if r.due <= now), None)
        return self._rescan.start if self._rescan else self._position

    def advance(self, position: Position, cost: float | None = None) -> None:
        """End a scan that left nothing below `position`. `cost` is its seconds on the server."""
        self._position = position
        if self._rescan is None:
            return
        now = time.monotonic()
        self._rescan.charge(now - self._began if cost is None else cost)
        self._recent.due = max(self._recent.due, now + _RECENT_PAUSE)
        if self._rescan is self._bottom:
            self._recent.start, self._after_bottom_scan = self._after_bottom_scan, position

    def patience(self, longest: float) -> float:
        """How long to wait after a scan found nothing. Less if it may have passed over a row."""
        if self._rescan is self._bottom:
            return longest
        due = self._bottom.due if self._rescan else min(self._bottom.due, self._recent.due)
        return min(longest, max(0, due - time.monotonic()))
