"""Making one job of a burst of calls."""

from uuid import UUID

from aqworker.config import names, units
from aqworker.errors import InvalidArgument, read


class Debounce:
    """Merges calls, as in `task.options(debounce=Debounce("doc-7", wait="5s"))`.

    The task runs with the last call's arguments, once no call with this key has come for `wait`.
    With `max_wait`, it runs at the latest that long after the first call. Calls that come during a
    run cause one more run after it.
    """

    def __init__(
        self, key: str | UUID | int, wait: units.Duration, max_wait: units.Duration | None = None
    ) -> None:
        self.key = read("Debounce: the key", names.key, key)
        """Counts within one task, queue and `limit_key`."""
        self.wait = read("Debounce: wait", units.seconds, wait)
        """The seconds without a call after which the task runs."""
        self.max_wait: float | None = None
        """The most seconds by which calls can put a job off, or None for no bound."""
        if max_wait is not None:
            self.max_wait = read("Debounce: max_wait", units.seconds, max_wait)
            if self.max_wait < self.wait:
                raise InvalidArgument(
                    f"Debounce: max_wait ({self.max_wait:g} s) must be at least as long as "
                    f"wait ({self.wait:g} s)"
                )

    def __repr__(self) -> str:
        return f"Debounce({self.key!r}, wait={self.wait}, max_wait={self.max_wait})"
