"""Renewing a process's leases in Redis. A subscription shows that the process is connected."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from typing import NoReturn

from msgspec import Struct

from aqworker.config.credentials import Login
from aqworker.drivers.liveness.login import Access
from aqworker.drivers.liveness.renewal import Orders, RenewalSettings, Renewer, renew_for_worker
from aqworker.drivers.redis.connection import RedisConnection, connect
from aqworker.drivers.redis.connection.dialer import Dialer
from aqworker.drivers.redis.scripts import Word, load, milliseconds
from aqworker.errors import AqworkerError, ServerDown, raise_first
from aqworker.runtime.timing import Deadline

_PULSE = load("connection/lua/pulse")
_PULSE_END = load("connection/lua/pulse_end")


class LeaseSpec(Struct, frozen=True):
    files: tuple[str, ...]
    """The script that renews it: the names of the files that follow lease.lua."""
    keys: tuple[str, ...]
    holder: str
    duration: float
    channel: str = ""


class RedisRenewer(Renewer[LeaseSpec]):
    def __init__(self, redis: RedisConnection, terms: RenewalSettings) -> None:
        super().__init__(terms)
        self._redis = redis
        self._pulse_keys = [f"{terms.namespace}:pulses:{{all}}:{key}" for key in ("due", "steady")]
        self._gone: set[str] = set()

    async def tick(self) -> None:
        """Send a pulse, and renew the leases if that is due or somebody is to be evicted."""
        began, errors, known = time.monotonic(), [], self._gone
        try:
            self._gone = set()
            self._gone = await self._pulse()
            self.report.pulsed_at = began
        except AqworkerError as error:
            if isinstance(error, ServerDown):
                self.report.down_at = began
            errors.append(error)
        if self.is_due(began) or self._gone - known:
            try:
                await self._renew_all()
                self.report.renewed_at = began
            except AqworkerError as error:
                errors.append(error)
        self.report.error = str(errors[0]) if errors else None

    async def renew(self, lease: LeaseSpec, gone: Iterable[str] = ()) -> bool:
        """Return True if the lease had been taken away."""
        times = map(milliseconds, (lease.duration, self.terms.steady))
        script = load("connection/lua/lease", *lease.files)
        args: list[Word] = [lease.holder, *times, lease.channel, *gone]
        return bool(await self._redis.run(script, lease.keys, args))

    async def leave(self, leases: Iterable[LeaseSpec]) -> None:
        evictions = (self.renew(lease, [lease.holder]) for lease in leases)
        end = self._redis.run(_PULSE_END, self._pulse_keys, [self.terms.process])
        await asyncio.gather(*evictions, end, return_exceptions=True)

    async def stay_connected(self) -> NoReturn:
        """Hold the subscription that shows this process is alive.

        It has no timeout: hanging up on a silent server would make an outage look like a death.
        """
        report, terms = self.report, self.terms

        def on_lost(error: AqworkerError) -> None:
            report.connected = False

        link = self._redis.new_link(
            blocks_for=math.inf, on_message=lambda *_: None, on_lost=on_lost
        )
        report.connected = False
        try:
            while True:
                with contextlib.suppress(AqworkerError, TimeoutError):
                    if not report.connected or await self._unconnected([terms.process]):
                        link.drop()
                        report.connected = False
                        async with Deadline(terms.timeout):
                            await link.call(("SUBSCRIBE", self._channel(terms.process)))
                        report.connected = True
                await asyncio.sleep(terms.interval if report.connected else terms.tick)
        finally:
            await link.close()

    async def close(self) -> None:
        await self._redis.close()

    def _channel(self, process: str) -> str:
        """Nothing is published there. The process subscribes, and so can be counted."""
        return f"{self.terms.namespace}:{self._redis.db}:alive:{process}"

    async def _unconnected(self, processes: list[str]) -> set[str]:
        """One channel to a command, since a service with hidden shards may refuse more."""
        asked = (self._redis.call("PUBSUB", "NUMSUB", self._channel(each)) for each in processes)
        replies = await asyncio.gather(*asked)
        return {each for each, (_, count) in zip(processes, replies, strict=True) if not count}

    async def _pulse(self) -> set[str]:
        terms = self.terms
        args: list[Word] = [terms.process, *map(milliseconds, (terms.grace, 3 * terms.lease))]
        if overdue := await self._redis.run(_PULSE, self._pulse_keys, args):
            with contextlib.suppress(AqworkerError):  # an ACL may withhold PUBSUB
                return await self._unconnected([each.decode() for each in overdue])
        return set()

    async def _renew_all(self) -> None:
        async def renew(lease: LeaseSpec) -> None:
            if await self.renew(lease, self._gone):
                self.report.lapsed.append(lease)

        raise_first(await asyncio.gather(*map(renew, self.leases), return_exceptions=True))


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes) -> None:
    def make_renewer(terms: RenewalSettings, access: Access) -> RedisRenewer:
        redis = connect(_RelayedDialer(terms, access), terms.namespace, terms.timeout)
        return RedisRenewer(redis, terms)

    await renew_for_worker(reader, writer, request, Orders[LeaseSpec], make_renewer)


class _RelayedDialer(Dialer):
    """Uses the worker's answers in place of the credential provider and `redis_address_remap`."""

    def __init__(self, terms: RenewalSettings, access: Access) -> None:
        super().__init__(terms.url_with(access))
        self.access = access
        self.login_interval = terms.interval

    async def login(self) -> Login:
        return await self.url.login()  # an old answer, so `asked_at` stays
