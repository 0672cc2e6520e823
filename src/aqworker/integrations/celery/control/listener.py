"""Listening for Celery's requests from a worker's start to its end, and through outages."""

import asyncio
import contextlib
import logging
from typing import NoReturn, Self

from celery import Celery

from aqworker.errors import AqworkerError, BrokerUnavailable
from aqworker.formats.message import Undecodable
from aqworker.integrations.celery.control import dispatch
from aqworker.integrations.celery.control.control import control
from aqworker.integrations.celery.control.election import Election
from aqworker.integrations.celery.control.node import CommandContext, unique_name
from aqworker.integrations.celery.control.pidbox import Pidbox, log_ignored
from aqworker.integrations.celery.control.requests import ControlRequest
from aqworker.integrations.celery.control.revoking import Revocations
from aqworker.integrations.celery.events import CeleryEvents
from aqworker.integrations.celery.intake import Intake
from aqworker.integrations.celery.results import Results
from aqworker.integrations.celery.threads import CallThread
from aqworker.runtime.outages import Outages
from aqworker.runtime.timing import spawn, stop
from aqworker.worker.wiring import Owner, Parts

logger = logging.getLogger("aqworker")

_REVOKING = {"revoke", "terminate", "revoke_by_stamped_headers", "hello"}
"""These are obeyed at once, even by a worker that is still starting."""
_CHANGES = control.commands.keys() - _REVOKING
_MAX_IN_PROGRESS = 10_000
_SHORT_WAIT = 0.5
"""How long a start waits for other workers' revocations, and an inspection for a change."""
_CHANGE_WAIT = 5.0
"""How long a change waits for the one before it."""


class ControlListener:
    def __init__(
        self,
        celery_app: Celery,
        worker: Owner,
        parts: Parts,
        intake: Intake,
        results: Results,
        events: CeleryEvents,
    ) -> None:
        self._app, self._parts, self._intake, self._events = celery_app, parts, intake, events
        conf = celery_app.conf
        audience = f"{conf.control_exchange} {conf.broker_read_url}"
        self._election = Election(parts.backend, parts.identity.member.id, audience)
        self._revocations = Revocations(
            worker.app,
            parts.backend,
            parts.revoker,
            parts.outages,
            parts.supervisor,
            self._election,
            results.mark_revoked,
        )
        intake.is_revoked = self._revocations.covers
        self._pidbox = Pidbox(celery_app, worker.hostname)
        self._commands_thread = CallThread("commands")
        self._outages = Outages(lambda _: True)
        self._listening: asyncio.Task[NoReturn] | None = None
        self._mingling: asyncio.Task[None] | None = None
        self._in_progress: set[asyncio.Task[None]] = set()
        self._last_change: asyncio.Task[None] | None = None
        self._is_open = asyncio.Event()

    async def __aenter__(self) -> Self:
        if not self._app.conf.worker_enable_remote_control:
            return self
        if not self._pidbox.accepts_json:
            logger.warning("Celery's remote control is off, since its accept_content lacks JSON")
            return self
        try:
            early = await self._pidbox.receive()
            self._listening = self._parts.supervisor.spawn(self._listen(early))
            self._mingling = spawn(self._mingle(await self._revocations.stored_ids()))
            await asyncio.wait([self._mingling], timeout=_SHORT_WAIT)
            await self._revocations.until_learnt()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await stop(self._listening, self._mingling)
        try:
            if self._in_progress and self._is_open.is_set():  # such as the reply to `shutdown`
                await asyncio.wait(self._in_progress, timeout=1)
        finally:
            await stop(*self._in_progress)
            await self._revocations.close()
            await asyncio.gather(self._pidbox.close(), self._commands_thread.close())

    def open(self) -> None:
        """The worker has started, so it can obey every command."""
        self._is_open.set()

    async def _listen(self, requests: list[ControlRequest]) -> NoReturn:
        while True:
            for request in filter(self._is_addressed, requests):
                await self._start_serving(request)
            try:
                requests = await self._pidbox.receive()
            except BrokerUnavailable:
                requests = await self._outages.retry_until_available(self._pidbox.receive)
                # Other workers may have heard revocations that this one has missed.
                self._parts.revoker.cache.sync_soon()
                await stop(self._mingling)
                self._mingling = spawn(self._mingle(self._revocations.ids()))

    def _is_addressed(self, request: ControlRequest) -> bool:
        identity = self._parts.identity
        try:
            return request.addresses({identity.member.name, identity.label})
        except Undecodable as error:
            log_ignored(str(error))
            return False

    async def _start_serving(self, request: ControlRequest) -> None:
        while len(self._in_progress) >= _MAX_IN_PROGRESS:  # the rest wait in the broker
            await asyncio.wait(self._in_progress, return_when=asyncio.FIRST_COMPLETED)
        task = spawn(self._serve(request, self._last_change))
        if request.method in _CHANGES:
            self._last_change = task
        self._in_progress.add(task)
        task.add_done_callback(self._in_progress.discard)

    async def _serve(self, request: ControlRequest, earlier: asyncio.Task[None] | None) -> None:
        """Celery's callers seldom wait for replies, and count on commands keeping their order."""
        if request.method not in _REVOKING:
            await self._is_open.wait()
            if earlier is not None and not earlier.done():
                seconds = _CHANGE_WAIT if request.method in _CHANGES else _SHORT_WAIT
                await asyncio.wait([earlier], timeout=seconds)
        parts = self._parts
        node = CommandContext(
            self._app, parts, self._intake, self._events, self._revocations, self._election, request
        )
        reply = await dispatch.obey(node, self._commands_thread)
        with contextlib.suppress(BrokerUnavailable):  # the caller sees one reply fewer
            await self._pidbox.reply(request, reply)

    async def _mingle(self, revoked: list[str]) -> None:
        """Exchange revocations with the workers that are running, as Celery's do at their start."""
        greetings = self._pidbox.greet(unique_name(self._parts), revoked)
        with contextlib.suppress(AqworkerError):  # a reconnection starts it again
            async with contextlib.aclosing(greetings):
                async for greeting in greetings:
                    self._revocations.learn(greeting.revoked)
