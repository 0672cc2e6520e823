"""The rule by which a pool's size follows the work."""

import time


class Autoscaler:
    """Grows at once with the work, and shrinks after it has been too large for `keepalive` seconds.

    For a rule of your own, override `desired` and name the class in `worker_autoscaler`.
    """

    def __init__(self, max: int, min: int, keepalive: float) -> None:
        self.max = max
        """The largest size that the pool may have."""
        self.min = min
        """The smallest size that the pool may have."""
        self.keepalive = keepalive
        """For how many seconds the pool must have been too large before it shrinks."""
        self._needed_at = time.monotonic()

    def desired(self, demand: int, current: int) -> int:
        """Return the size that the pool should have. The worker keeps it within `min` and `max`.

        It is asked ten times a second. `demand` counts the pool tasks running or waiting here.
        """
        now = time.monotonic()
        if demand >= current:
            self._needed_at = now
        return current if demand < current and now - self._needed_at < self.keepalive else demand
