"""A process's leases on one server, as the worker sees them. renewal.py renews them."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, NamedTuple, NoReturn

from msgspec import json

from aqworker.config.credentials import LOGIN_INTERVAL
from aqworker.drivers.broker import LeaseHealth
from aqworker.drivers.liveness.login import Access
from aqworker.drivers.liveness.parent import kill_if_stopped, open_service
from aqworker.drivers.liveness.renewal import L, Orders, RenewalReport, Renewer, is_idle
from aqworker.errors import AqworkerError
from aqworker.runtime.timing import spawn, stop

logger = logging.getLogger("aqworker")

_LATE_TICKS = 3
_PATIENCE = 3.0
_START_POLL = 0.005


class Dependent(NamedTuple):
    """Work that rests on a lease."""

    on_lost: Callable[[], None]
    on_doubt: Callable[[], None] = lambda: None
    """Called at each tick while the server is out of reach and the lease may be about to end."""


class RenewedLeases(ABC, Generic[L]):
    """Leases with a dependent are renewed by the liveness process.

    While that fails, this loop renews them as well as it can, and `lease_health` has a problem.
    """

    _service: str
    """The `module:function` that renews them in the liveness process."""
    _report_type: type[RenewalReport[L]]

    def __init__(self, own: Renewer[L], access: Access) -> None:
        self.terms = own.terms
        self._own = own
        self._access = access
        self._asking_provider: asyncio.Task[None] | None = None
        self._asked_at = 0.0
        self.lease_health = LeaseHealth()
        self._held: dict[L, Dependent | None] = {}
        self._latest: RenewalReport[L] = RenewalReport(0)
        self._silence = 0.0
        self._writer: asyncio.StreamWriter | None = None
        self._listening: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[NoReturn] | None = None
        self._standing_in: asyncio.Task[None] | None = None

    async def keep(self, lease: L, dependent: Dependent | None) -> None:
        """Start renewing a lease that has just been taken."""
        self._held[lease] = dependent
        self._watcher = self._watcher or spawn(self._watch())
        if is_first := dependent is not None and self._listening is None:
            now = time.monotonic()
            self._latest, self._silence = (
                RenewalReport(now, pulsed_at=now, renewed_at=now, connected=False),
                0,
            )
        self._tell()
        if is_first:
            await self._until_pulsing(since=now)

    def forget(self, lease: L) -> None:
        """Stop renewing a lease."""
        self._held.pop(lease, None)
        self._tell()

    async def close(self) -> None:
        await stop(self._watcher, self._standing_in, self._asking_provider)
        held, self._held = self._held, {}
        try:
            if self._listening is not None and self._writer is not None:
                with contextlib.suppress(OSError, RuntimeError):  # it has gone already
                    self._writer.write_eof()
                await asyncio.wait([self._listening], timeout=self.terms.timeout)
            elif held:
                await self._own.leave(held)
        finally:
            await stop(self._listening)

    @abstractmethod
    async def _refresh_login(self) -> None:
        """Ask the credential provider, and put its answer in the `Access`."""

    async def _until_pulsing(self, since: float) -> None:
        """Wait for the first pulse, without which others would not notice a crash early."""
        for _ in range(round(_PATIENCE / _START_POLL)):
            latest = self._latest
            if latest.error or (latest.connected and latest.pulsed_at > since):
                return
            await asyncio.sleep(_START_POLL)
            self._tell()

    def _tell(self) -> None:
        self._own.leases = list(self._held)
        if self._writer is not None and not self._writer.is_closing():
            if not self._writer.transport.get_write_buffer_size():
                orders = Orders(frozenset(self._held), self._access)
                self._writer.write(json.encode(orders) + b"\n")
        elif any(self._held.values()) and is_idle(self._listening):
            self._listening = spawn(self._listen())

    async def _listen(self) -> None:
        try:
            reader, writer = await open_service(self._service, self.terms)
            with contextlib.closing(writer):
                self._writer = writer
                self._tell()
                while True:
                    self._on_report(json.decode(await reader.readuntil(), type=self._report_type))
        except (OSError, EOFError) as error:
            cause = "has ended" if isinstance(error, EOFError) else f"has failed: {error}"
            self._latest.error, self._latest.connected = f"its liveness process {cause}", False
        finally:
            self._writer = None

    def _on_report(self, report: RenewalReport[L]) -> None:
        report.pulsed_at = max(report.pulsed_at, self._latest.pulsed_at)  # it may be a new process
        report.renewed_at = max(report.renewed_at, self._latest.renewed_at)
        self._latest, self._silence = report, 0
        self._on_lapses(report.lapsed)

    def _on_lapses(self, leases: list[L]) -> None:
        if dependents := set(filter(None, map(self._held.get, leases))):
            logger.warning("this worker's lease had lapsed, so other workers may rerun its tasks")
            for dependent in dependents:
                dependent.on_lost()
        leases.clear()

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(self.terms.tick)
            self._silence += self.terms.tick
            if self._silence > _PATIENCE and self._writer is not None:
                kill_if_stopped()
            self._tell()
            self._on_lapses(self._own.report.lapsed)
            is_kept = any(self._held.values()) and self._review()
            if not is_kept and is_idle(self._standing_in):
                self._standing_in = spawn(self._own.tick())
            login_age = time.monotonic() - max(self._access.asked_at, self._asked_at)
            is_old = login_age > 1.5 * LOGIN_INTERVAL
            may_need_login = is_old or self._latest.error or not self._latest.connected
            if self.terms.provider and may_need_login and is_idle(self._asking_provider):
                self._asking_provider = spawn(self._ask_provider())

    async def _ask_provider(self) -> None:
        """Get a newer login for the liveness process. Our own connections report any failure."""
        self._asked_at = time.monotonic()
        with contextlib.suppress(AqworkerError, TimeoutError):
            await asyncio.wait_for(self._refresh_login(), self.terms.lease)
        self._tell()

    def _review(self) -> bool:
        """Act on the latest report, and say whether the liveness process is keeping up."""
        terms, own, latest = self.terms, self._own.report, self._latest
        # Not the clock: after the loop was blocked, an old report would look like a late one.
        now = latest.at + self._silence
        late_by = now - min(latest.pulsed_at, latest.renewed_at + terms.interval)
        is_late = late_by > _LATE_TICKS * terms.tick
        if late_by > terms.grace / 2 and latest.error:
            self._set_problem(latest.error)
        elif late_by > max(terms.steady, _PATIENCE):
            self._set_problem(f"no renewal has been confirmed for {late_by:.0f} s")
        elif not is_late:
            self._set_problem(None)

        unheard_for = now - max(own.pulsed_at, latest.pulsed_at, latest.down_at)
        seems_dead = not latest.connected and unheard_for > terms.grace - 2 * terms.tick
        unrenewed_for = now - max(own.renewed_at, latest.renewed_at)
        for lease, dependent in list(self._held.items()):
            if dependent and (seems_dead or unrenewed_for > lease.duration * 2 / 3):
                dependent.on_doubt()
        return not is_late

    def _set_problem(self, cause: str | None) -> None:
        if bool(cause) == bool(self.lease_health.problem):
            return
        self.lease_health.problem = cause and f"the worker cannot renew its lease: {cause}"
        if cause:
            logger.warning("the worker cannot renew its lease: %s", cause)
        else:
            logger.warning("the worker is renewing its lease again")
        self.lease_health.on_change()
