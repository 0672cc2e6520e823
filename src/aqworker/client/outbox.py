"""The enqueues that a `deferred` block is holding."""

import threading

from aqworker.client.plans import Plan
from aqworker.errors import EnqueueFailed


class Outbox:
    """Tasks and threads that the block starts inherit it, and may outlive it."""

    def __init__(self, outer: "Outbox | None") -> None:
        self.outer = outer
        self._held: Plan | None = Plan()
        self._failed = False
        self._lock = threading.Lock()

    def hold(self, plan: Plan) -> bool:
        """Return False if this block and all around it have ended."""
        with self._lock:
            if self._held is not None:
                for draft in (*plan.starts, *plan.later):
                    draft.on_release = draft.on_release or []
                self._held.extend(plan)
                return True
        if self._failed:
            raise EnqueueFailed(
                "this was started in a deferred() block that has failed. Nothing was enqueued"
            )
        return self.outer is not None and self.outer.hold(plan)

    def close(self, failed: bool) -> Plan:
        with self._lock:
            held, self._held, self._failed = self._held, None, failed
        return held or Plan()
