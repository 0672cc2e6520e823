"""The connection to one primary at a time. The one to a cluster builds on it."""

import asyncio
import functools
import logging
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from redis.exceptions import ResponseError

from aqworker.drivers.redis.connection.dialer import Dialer, Socket
from aqworker.drivers.redis.connection.discovery import Discovery
from aqworker.drivers.redis.connection.link import Link, Locator
from aqworker.drivers.redis.connection.refusals import Refused, explain
from aqworker.drivers.redis.connection.replication import Replication
from aqworker.drivers.redis.scripts import Command, Script, Word
from aqworker.drivers.subscriptions import Subscriptions
from aqworker.errors import AqworkerError, ImproperlyConfigured
from aqworker.runtime.timing import wait_for_event

logger = logging.getLogger("aqworker")

_OLDEST_VERSION = (6, 2)


class RedisConnection:
    """Concurrent callers' commands travel together, and reach a server in the order given."""

    max_memory = math.inf
    """The least `maxmemory` of any primary, once a worker has checked the server."""

    def __init__(
        self,
        dialer: Dialer,
        namespace: str,
        timeout: float,
        replicas: int | None,
        peers: Discovery | None,
    ) -> None:
        self.dialer, self.url, self.db = dialer, dialer.url, dialer.db
        self.sharded = self.url.topology != "sentinel"
        """If so, the keys of one command must share a hash tag. Certain after the first reply."""
        self.namespace = namespace
        self._timeout = timeout
        self._peers = peers
        self.new_link = functools.partial(
            Link, dialer, peers or Locator(self.url.servers[0]), timeout
        )
        """Makes a private link to the server, as for a blocking read."""
        self._link = self.new_link(on_connect=None if peers else self._detect_slots)
        self._replication = Replication(self._link, peers, replicas)
        self.subscriptions = _PubSub(self.new_link)

    def call(self, *command: Word, replicated: bool = False) -> asyncio.Future[Any]:
        return self._replication.call(command) if replicated else self._link.call(command)

    def run(
        self, script: Script, keys: Sequence[str], args: Sequence[Word], replicated: bool = False
    ) -> asyncio.Future[Any]:
        return self.call(b"EVALSHA", script, len(keys), *keys, *args, replicated=replicated)

    def run_with_next(
        self, script: Script, keys: Sequence[str], args: Sequence[Word]
    ) -> asyncio.Future[Any]:
        """Like `run`, but in one write with the requests that follow it. Not if `sharded`."""
        return self._link.queue((b"EVALSHA", script, len(keys), *keys, *args))

    def hurry(self) -> None:
        """Say that no request is about to follow, so that those made need not wait for any."""
        self._link.hurry()

    async def call_primaries(self, *command: Word) -> list[Any]:
        return [await self.call(*command)]

    async def call_primary(self, number: int, *command: Word) -> tuple[Any, bool]:
        """Return the reply of one primary, counted from 0, and whether it is the last."""
        return await self.call(*command), True

    async def check_server(self, allow_eviction: bool) -> None:
        """Even a `volatile-*` policy loses work: dead letters, leases and fan-ins all expire."""
        try:
            info = b"".join(await self.call_primaries("INFO")).decode(errors="replace")
        except (ImproperlyConfigured, Refused) as error:  # an ACL may well withhold INFO
            if not allow_eviction:
                logger.warning("could not check that maxmemory-policy is noeviction: %s", error)
            return
        for major, minor in re.findall(r"^redis_version:(\d+)\.(\d+)", info, re.MULTILINE):
            if (int(major), int(minor)) < _OLDEST_VERSION:
                raise ImproperlyConfigured(
                    f"{self.url} runs Redis {major}.{minor}, which lacks commands that workers "
                    "need. Use Redis 6.2 or later, or Valkey"
                )
        if limits := [int(n) for n in re.findall(r"^maxmemory:([1-9]\d*)", info, re.MULTILINE)]:
            self.max_memory = min(limits)
        policy = re.search(r"maxmemory_policy:((allkeys|volatile)-\w+)", info)
        if policy and not allow_eviction:
            raise ImproperlyConfigured(
                f"{self.url} has maxmemory-policy {policy[1]}, which deletes tasks "
                "and results when memory runs short. Set it to noeviction, or accept the risk "
                "with the setting broker_allow_eviction"
            )

    async def close(self) -> None:
        await self.subscriptions.close()
        await self._replication.close()
        if self._peers is not None:
            await self._peers.close()

    async def _detect_slots(self, socket: Socket) -> None:
        """Some services hide their shards behind one address, but refuse a script across slots."""
        if self.sharded:
            keys = (f"{self.namespace}:{{{tag}}}" for tag in "ab")
            try:
                await socket.ask("EVAL", "return 0", 2, *keys)
                self.sharded = False
            except ResponseError as refusal:
                error = explain(self.url, str(refusal))
                if not isinstance(error, Refused | ImproperlyConfigured):  # as while it is loading
                    socket.abort()
                    raise error from None


class _PubSub(Subscriptions):
    _PING_INTERVAL = 2.0

    def __init__(self, new_link: Callable[..., Link]) -> None:
        super().__init__()
        self._link = new_link(on_message=self._deliver, on_lost=self._on_gap)
        self._gap: AqworkerError | None = None

    async def close(self) -> None:
        await super().close()
        await self._link.close()

    async def _serve(self) -> NoReturn:
        self._gap = None
        try:
            while True:
                added, removed = self._take_changes()
                commands: list[Command] = [("SUBSCRIBE", topic) for topic in added]
                commands += [("UNSUBSCRIBE", topic) for topic in removed]
                await asyncio.gather(*map(self._link.call, commands or [("PING",)]))
                if self._gap is None:
                    for topic in added:
                        self._confirm(topic)
                    self._end_round()
                    await wait_for_event(self._changed, self._PING_INTERVAL)
                if self._gap is not None:  # the link may be up again, but not its subscriptions
                    raise self._gap
        finally:
            self._link.drop()

    def _on_gap(self, error: AqworkerError) -> None:
        self._gap = error
        self._changed.set()
