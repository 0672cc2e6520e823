"""Enqueueing only once a block has succeeded."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass

from aqworker.client.plans import Plan
from aqworker.errors import EnqueueFailed


@dataclass
class Deferred:
    """What `app.deferred()` returns. Use it once, with `async with` or in sync code `with`."""

    _innermost: "ContextVar[Block | None]"
    _release: Callable[[Plan], Awaitable[None]]
    _run_sync: Callable[[Callable[[], Awaitable[None]]], None]

    def __enter__(self) -> None:
        self._block = Block(self._innermost.get())
        self._token = self._innermost.set(self._block)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if plan := self._leave(succeeded=kind is None):
            self._run_sync(lambda: self._send(plan))

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if plan := self._leave(succeeded=kind is None):
            # The block has succeeded, so a client that hangs up now must not stop the tasks.
            await asyncio.shield(self._send(plan))

    def _leave(self, succeeded: bool) -> Plan | None:
        """Return what is to be sent now."""
        plan, outer = self._block.close(failed=not succeeded), self._block.outer
        try:
            self._innermost.reset(self._token)
        except ValueError:
            if not plan.starts:
                raise RuntimeError(
                    "deferred() began and ended in different contexts, so it held nothing. "
                    "Make a FastAPI dependency that uses it an async def"
                ) from None
        if not succeeded or not plan.starts or (outer is not None and outer.hold(plan)):
            return None
        return plan

    async def _send(self, plan: Plan) -> None:
        now = time.time()
        for draft in plan.starts:
            draft.delay = max(0, (draft.message.eta or 0) - now)
        try:
            await self._release(plan)
        finally:
            for draft in (*plan.starts, *plan.later):
                waiting, draft.on_release = draft.on_release, None
                for tell in waiting or ():
                    tell(draft)


class Block:
    """The held enqueues. Tasks and threads that a block starts inherit it, and may outlive it."""

    def __init__(self, outer: "Block | None") -> None:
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
