"""One process's connections to a Celery app's servers, which all its event loops share."""

import asyncio
import contextvars
import functools
import os
import time
from collections.abc import Sequence
from typing import Any

from celery import Celery

from aqworker.client.portal import Portal
from aqworker.errors import ResultUnavailable
from aqworker.integrations.celery.calling.canvas import SentTasks
from aqworker.integrations.celery.calling.polling import Poller
from aqworker.integrations.celery.calling.reading import StoredResults, uses_reply_queue
from aqworker.integrations.celery.calling.sender import SignatureSender
from aqworker.integrations.celery.calling.task_meta import WatchedTask
from aqworker.integrations.celery.outages import BACKEND
from aqworker.integrations.celery.threads import CallThread


class ClientSession:
    """Nothing connects, and no thread starts, before it is needed."""

    def __init__(self, app: Celery) -> None:
        self.pid = os.getpid()
        self.portal = Portal()
        self._app = app
        self._sender, self._broker = SignatureSender(app), CallThread("calls")
        self._stored, self._backend = StoredResults(app), CallThread("call-results", BACKEND)
        self._uses_reply_queue: bool | None = None
        self._pollers: dict[asyncio.AbstractEventLoop, Poller] = {}
        self._is_closed = False

    async def send(self, signature: dict[str, Any], options: dict[str, Any]) -> SentTasks:
        # In the caller's context, from which handlers of Celery's signals may take a trace.
        send = functools.partial(self._sender.send, signature, options, time.monotonic())
        return await self._broker.call(contextvars.copy_context().run, send)

    async def revoke(self, ids: list[str], terminate: bool, signal: str) -> None:
        await self._broker.call(self._sender.revoke, ids, terminate, signal)

    async def refresh(self, tasks: Sequence[WatchedTask]) -> None:
        """Bring the tasks up to date. Raises BrokerUnavailable or ResultUnavailable."""
        if not (tasks := [each for each in tasks if not each.meta.is_final]):
            return
        if self._is_closed:
            raise ResultUnavailable("the CeleryClient was closed during the wait")
        if self._uses_reply_queue is None:
            self._uses_reply_queue = await self._backend.call(uses_reply_queue, self._app)
        if self._uses_reply_queue:
            await self._broker.call(self._sender.reply_queue.refresh, tasks)
        else:
            await self._backend.call(self._stored.refresh, tasks)

    def poller(self) -> Poller:
        """Return the running loop's poller."""
        loop = asyncio.get_running_loop()
        if (poller := self._pollers.get(loop)) is None:
            for ended in [other for other in list(self._pollers) if other.is_closed()]:
                self._pollers.pop(ended, None)
            poller = self._pollers[loop] = Poller(self.refresh)
        return poller

    async def close(self) -> None:
        self._is_closed = True
        await self._broker.close(self._sender.close)
        await self._backend.close(self._stored.close)
        if self.portal.is_open:
            await asyncio.to_thread(self.portal.close)
