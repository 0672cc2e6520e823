"""Redis Cluster: each command goes to the primary that has its key's slot.

Commands with no key go to the primary of slot 0, and so does every subscription. That is what
lets one question count a topic's listeners.
"""

import asyncio
import binascii
import bisect
import random
import re
import time
from collections.abc import Awaitable
from typing import Any, NamedTuple

from aqworker.connections.redis.connection import RedisConnection
from aqworker.connections.redis.directory import Claim, Directory
from aqworker.connections.redis.line import Fixed, Guide, Line, Place, Refused
from aqworker.connections.redis.scripts import Script
from aqworker.connections.redis.wire import Command, Word
from aqworker.errors import AqworkerError, BrokerUnavailable, ImproperlyConfigured
from aqworker.timing import spawn
from aqworker.urls import Server

_KEYLESS = frozenset({"PING", "TIME", "PUBLISH", "PUBSUB"})
_REDIRECTIONS = ("MOVED", "ASK", "TRYAGAIN")
_SLOTS = 16_384
_MAX_INFORMANTS = 5
_MIGRATION_PAUSE = 0.02


class _Slots(NamedTuple):
    starts: list[int]
    primaries: list[Server]

    def owner(self, slot: int) -> Server:
        return self.primaries[bisect.bisect_right(self.starts, slot) - 1]


class ClusterConnection(RedisConnection):
    sharded = True

    async def call_primaries(self, *command: Word) -> list[Any]:
        primaries = set((await self._nodes.current()).primaries)
        return [await self._line_to(server).call(command) for server in primaries]

    async def close(self) -> None:
        await super().close()
        await self._nodes.close()
        for line in list(self._lines.values()):
            await line.close()

    def _make_guide(self) -> Guide:
        self._lines: dict[Server, Line] = {}
        self._nodes = _Nodes(self._options, self._options.login, self._timeout)
        return self._nodes

    def _send(self, command: Command, replicas: int) -> asyncio.Future[Any]:
        return spawn(self._route(command, replicas))

    async def _route(self, command: Command, replicas: int) -> Any:
        """A redirected command has not run, so it is the one thing that is sent again."""
        server, asking = (await self._nodes.current()).owner(_slot(command)), False
        deadline = time.monotonic() + self._timeout / 2
        while True:
            try:
                return await self._send_to(server, command, replicas, asking)
            except Refused as refusal:
                if refusal.code not in _REDIRECTIONS or time.monotonic() > deadline:
                    raise
                if refusal.code == "TRYAGAIN":
                    await asyncio.sleep(_MIGRATION_PAUSE)
                    continue
                host, _, port = refusal.text.split()[1].rpartition(":")
                server, asking = Server(host or server.host, int(port)), refusal.code == "ASK"
                if not asking:
                    self._nodes.doubt()
            except AqworkerError:
                self._nodes.doubt()
                raise

    def _send_to(
        self, server: Server, command: Command, replicas: int, asking: bool
    ) -> Awaitable[Any]:
        line = self._line_to(server)
        if asking:  # it holds for one command, so a script cannot be asked for a second time
            line.call(("ASKING",)).add_done_callback(asyncio.Future.exception)
            command = Script.spell_out(command) if command[0] == b"EVALSHA" else command
        return line.call_replicated(command, replicas) if replicas else line.call(command)

    def _line_to(self, server: Server) -> Line:
        if server not in self._lines:
            self._lines = {at: line for at, line in self._lines.items() if line.in_use}
            self._lines[server] = Line(
                self._options, self._options.login, Fixed(server), self._timeout
            )
        return self._lines[server]


class _Nodes(Directory[_Slots]):
    def place(self) -> Place | None:
        return None if (slots := self.known()) is None else Place(slots.owner(0))

    async def locate(self) -> Place:
        return Place((await self.current()).owner(0))

    async def _ask(self, line: Line, server: Server) -> Claim[_Slots]:
        ranges, info = await asyncio.gather(
            line.call(("CLUSTER", "SLOTS")), line.call(("CLUSTER", "INFO")), return_exceptions=True
        )
        if isinstance(ranges, Refused) and "cluster support disabled" in ranges.text:
            raise ImproperlyConfigured(f"cannot use {self._url}: {server} is not in a cluster")
        if isinstance(ranges, BaseException):
            raise ranges
        if not ranges:
            raise BrokerUnavailable(f"cannot use {self._url}: no node has any slot yet")

        def address(node: list[Any]) -> Server:
            return Server((node[0] or b"").decode() or server.host, node[1])

        ranges.sort(key=lambda each: each[0])
        self._learn([address(node) for each in ranges for node in each[2:]])
        epoch = isinstance(info, bytes) and re.search(rb"cluster_current_epoch:(\d+)", info)
        slots = _Slots([each[0] for each in ranges], [address(each[2]) for each in ranges])
        return Claim(int(epoch[1]) if epoch else 0, slots)

    def _learn(self, nodes: list[Server]) -> None:
        """Keep some nodes beside the URL's to ask, for when those have gone."""
        others = sorted(set(nodes).difference(self._url.servers))
        random.Random(id(self)).shuffle(others)
        room = max(2, _MAX_INFORMANTS - len(self._url.servers))
        self._informants = [*self._url.servers, *others[:room]]


def _slot(command: Command) -> int:
    if command[0] in _KEYLESS:
        return 0
    key = str(command[3 if command[0] == b"EVALSHA" else 1])
    tag, closed, _ = key.partition("{")[2].partition("}")
    return binascii.crc_hqx((tag if tag and closed else key).encode(), 0) % _SLOTS
