"""Scanning an index whose start may be full of dead rows."""

import time
from typing import Generic, TypeVar

Position = TypeVar("Position")

_SHARE = 0.1
"""The share of the time that scans from the bottom may take."""
_LONGEST_PAUSE = 30.0


class Floor(Generic[Position]):
    """Says where each scan starts: most often where the last one ended.

    An old snapshot keeps deleted rows in an index, and a scan from the bottom visits them all. But
    a row can appear below the floor, as when it commits late. So scans do start from the bottom,
    as often as their cost allows. While they are cheap, that is every time.
    """

    def __init__(self, bottom: Position) -> None:
        self._bottom = self._position = bottom
        self._from_bottom = True
        self._began = self._rescan_at = self._last_cost = 0.0

    def start(self) -> Position:
        """Begin a scan, and return where it starts. One scan runs at a time."""
        self._began = time.monotonic()
        self._from_bottom = self._began >= self._rescan_at
        return self._bottom if self._from_bottom else self._position

    def advance(self, position: Position, cost: float | None = None) -> None:
        """End a scan that left nothing below `position`. `cost` is its seconds on the server."""
        self._position = position
        if self._from_bottom:
            now = time.monotonic()
            cost = now - self._began if cost is None else cost
            # One slow scan proves nothing: the event loop or the server may have been held up.
            pause = min(cost, self._last_cost) * (1 / _SHARE - 1)
            self._rescan_at, self._last_cost = now + min(pause, _LONGEST_PAUSE), cost

    def patience(self, longest: float) -> float:
        """How long to wait after a scan found nothing. Less if it may have passed over a row."""
        if self._from_bottom:
            return longest
        return min(longest, max(0, self._rescan_at - time.monotonic()))
