"""The enqueues that a `deferred` block is holding."""

import threading

from aqworker.client.plans import Plan


class Outbox:
    """Tasks and threads that the block starts inherit it, and may outlive it."""

    def __init__(self, outer: "Outbox | None") -> None:
        self.outer = outer
        self._held: Plan | None = Plan()
        self._lock = threading.Lock()

    def hold(self, plan: Plan) -> bool:
        """Return False if this block and all around it have ended."""
        with self._lock:
            if self._held is not None:
                for draft in (*plan.starts, *plan.later):
                    draft.on_release = draft.on_release or []
                self._held.extend(plan)
                return True
        return self.outer is not None and self.outer.hold(plan)

    def close(self) -> Plan:
        with self._lock:
            held, self._held = self._held, None
        return held or Plan()
