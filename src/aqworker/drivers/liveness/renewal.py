"""Renewing a process's leases, which is the liveness process's work.

A lease ends in one of three ways:

- The worker dies, and its liveness process gives the lease up at once.
- Both die. The server sees their connection close, and their pulse stays away for
  `RenewalSettings.grace`.
- The host falls silent, and the lease runs out.
"""

import asyncio
import contextlib
import dataclasses
import os
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable
from typing import Generic, NoReturn, Protocol, Self, TypeVar

from msgspec import Struct, json

from aqworker.config.credentials import LOGIN_INTERVAL, Credentials, Login
from aqworker.config.urls import Url
from aqworker.drivers.liveness.child import is_stopped
from aqworker.drivers.liveness.login import Access, fetch_login
from aqworker.runtime.timing import spawn, stop

PERMIT_LEASES = 3
"""A silent worker keeps its permits for this many leases, and stops its limited tasks after two.
So a shorter outage interrupts nothing, and a longer one breaks no limit.
"""

_SHORTEST_TICK = 0.1


class Lease(Hashable, Protocol):
    """A driver's description of one lease. It travels as JSON."""

    @property
    def duration(self) -> float: ...


L = TypeVar("L", bound=Lease)


class RenewalSettings(Struct, frozen=True):
    url: Url
    namespace: str
    process: str
    """A random id, since names and pids recur."""
    lease: float
    provider: str | None
    """The name of the credential provider, for errors. Its logins come with the `Orders`."""
    provider_origin: str | None

    @classmethod
    def new(cls, url: Url, namespace: str, lease: float) -> Self:
        provider, bare = url.credentials, dataclasses.replace(url, credentials=None)
        name, origin = (str(provider), provider.origin) if provider else (None, None)
        return cls(bare, namespace, secrets.token_hex(8), lease, name, origin)

    def url_with(self, access: Access) -> Url:
        """Return the URL, with the latest login in `access` in place of the provider."""
        credentials = _RelayedCredentials(self.provider, access) if self.provider else None
        return dataclasses.replace(self.url, credentials=credentials)

    @property
    def tick(self) -> float:
        """The time between pulses."""
        return max(self.lease / 32, min(self.lease / 8, _SHORTEST_TICK))

    @property
    def interval(self) -> float:
        """The time between renewals."""
        return self.lease / 8

    @property
    def steady(self) -> float:
        """The longest gap that is still steady contact, and how long contact must have lasted."""
        return self.lease * 3 / 8

    @property
    def grace(self) -> float:
        """How long a process that has lost its connection has to come back."""
        return 9 * self.tick

    @property
    def timeout(self) -> float:
        return max(1, 2 * self.interval)


class Orders(Struct, Generic[L]):
    """What the worker sends at every tick."""

    leases: frozenset[L]
    access: Access


class RenewalReport(Struct, Generic[L]):
    """Times are by the monotonic clock, which all processes of a host share."""

    at: float
    pulsed_at: float = 0
    down_at: float = 0
    """When the server was last found to be down. Once it is back, it gives all time to return."""
    renewed_at: float = 0
    error: str | None = None
    connected: bool = True
    """Whether the server should still have the connection that shows this process to be alive."""
    is_crowded_out: bool = False
    """Whether the server has too many connections to accept that one."""
    lapsed: list[L] = []


class Renewer(ABC, Generic[L]):
    """A driver's way to keep leases on its server."""

    def __init__(self, terms: RenewalSettings) -> None:
        self.terms = terms
        self.leases: Collection[L] = ()
        self.report: RenewalReport[L] = RenewalReport(0)

    @abstractmethod
    async def tick(self) -> None:
        """Send a pulse, renew what is due, and evict the dead. Errors go into the report."""

    @abstractmethod
    async def leave(self, leases: Collection[L]) -> None:
        """Free what the leases still cover, as after a crash. If this fails, they run out."""

    async def stay_connected(self) -> None:
        """Hold a connection that shows this process to be alive, unless the pulses' own does."""

    @abstractmethod
    async def close(self) -> None: ...

    def is_due(self, now: float) -> bool:
        return now - self.report.renewed_at >= self.terms.interval - self.terms.tick / 2


def is_idle(task: asyncio.Task[None] | None) -> bool:
    return task is None or task.done()


async def renew_for_worker(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    request: bytes,
    kind: type[Orders[L]],
    connect: Callable[[RenewalSettings, Access], Renewer[L]],
) -> None:
    """Each line from the worker has `Orders`, and is answered with a report."""
    terms = json.decode(request, type=RenewalSettings)
    orders = json.decode(await reader.readuntil(), type=kind)
    access = orders.access
    renewer = connect(terms, access)
    chores = (
        spawn(_keep_renewing(renewer)),
        spawn(renewer.stay_connected()),
        spawn(_ask_for_busy_worker(access, terms, renewer.report)),
    )
    ever_held: set[L] = set()

    async def leave() -> None:
        await stop(*chores)
        await renewer.leave(ever_held)
        await renewer.close()

    try:
        while True:
            access.update(orders.access)
            renewer.leases = orders.leases
            ever_held.update(orders.leases)
            renewer.report.at = time.monotonic()
            writer.write(json.encode(renewer.report) + b"\n")
            renewer.report.lapsed.clear()
            orders = json.decode(await reader.readuntil(), type=kind)
    finally:
        # Shielded, since a parent's death also cancels this.
        leaving = spawn(leave())
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.shield(leaving)
        await leaving


class _RelayedCredentials(Credentials):
    def __init__(self, name: str, access: Access) -> None:
        super().__init__(name)
        self._access = access

    async def fetch(self) -> Login:
        return self._access.login


async def _ask_for_busy_worker(
    access: Access, terms: RenewalSettings, report: RenewalReport[L]
) -> None:
    """A worker whose task keeps the GIL cannot ask its provider."""
    while terms.provider_origin:
        await asyncio.sleep(terms.tick)
        now = time.monotonic()
        is_old = now - access.asked_at > 2 * LOGIN_INTERVAL
        if now - report.at > 2 * terms.tick and (is_old or report.error or not report.connected):
            if login := await fetch_login(terms.provider_origin, terms.url.masked):
                access.update(Access(login, now, access.addresses))
            await asyncio.sleep(terms.interval if login else terms.lease)


async def _keep_renewing(renewer: Renewer[L]) -> NoReturn:
    worker = os.getppid()
    while True:
        next_tick = time.monotonic() + renewer.terms.tick
        if not is_stopped(worker):
            await renewer.tick()
        await asyncio.sleep(next_tick - time.monotonic())
