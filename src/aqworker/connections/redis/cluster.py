"""Redis Cluster: each command goes to the primary that has its key's slot.

Commands with no key go to the primary of slot 0, and so does every subscription. That is what
lets one question count a topic's listeners.
"""

import asyncio
import bisect
import random
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from redis.crc import key_slot

from aqworker.connections.redis.connection import RedisConnection
from aqworker.connections.redis.directory import Claim, Directory
from aqworker.connections.redis.line import Command, Fixed, Guide, Line, Place, Refused, Word
from aqworker.errors import AqworkerError, BrokerUnavailable, ImproperlyConfigured
from aqworker.urls import Server

_KEYLESS = frozenset({"PING", "TIME", "PUBLISH", "PUBSUB"})
_REDIRECTIONS = ("MOVED", "ASK", "TRYAGAIN")
_MAX_INFORMANTS = 5
_MIGRATION_PAUSE = 0.02


class _Slots(NamedTuple):
    starts: list[int]
    primaries: list[Server]

    def owner(self, slot: int) -> Server:
        return self.primaries[bisect.bisect_right(self.starts, slot) - 1]


class _Route(NamedTuple):
    server: Server
    asking: bool = False
    """Whether the server has to be told that another has pointed to it."""


class ClusterConnection(RedisConnection):
    sharded = True

    async def call_primaries(self, *command: Word) -> list[Any]:
        async def call(server: Server) -> Any:
            line = Line(self.url, self._options, Fixed(server), self._timeout)
            try:
                (reply,) = await line.exchange([command])
            finally:
                await line.close()
            if isinstance(reply, Exception):
                raise reply
            return reply

        return [await call(server) for server in set((await self._nodes.current()).primaries)]

    async def close(self) -> None:
        await super().close()
        await self._nodes.close()
        for line in self._lines.values():
            await line.close()

    def _make_guide(self) -> Guide:
        self._lines: dict[Server, Line] = {}
        self._nodes = _Nodes(self.url, self._options, self._timeout)
        return self._nodes

    async def _exchange(self, commands: list[Command]) -> list[Any]:
        """A redirected command has not run, so it is the one thing that is sent again."""
        replies: list[Any] = [None] * len(commands)
        slots, deadline = await self._nodes.current(), time.monotonic() + self._timeout / 2
        for departed in self._lines.keys() - slots.primaries:
            await self._lines.pop(departed).close()
        routes = {at: _Route(slots.owner(_slot(command))) for at, command in enumerate(commands)}
        while True:
            for at, reply in await self._send(commands, routes):
                replies[at] = reply
            again = [at for at in routes if getattr(replies[at], "code", None) in _REDIRECTIONS]
            if not again or time.monotonic() > deadline:
                return replies
            if any(replies[at].code == "TRYAGAIN" for at in again):
                await asyncio.sleep(_MIGRATION_PAUSE)
            routes = {at: self._redirect(replies[at], routes[at]) for at in again}

    def _redirect(self, refusal: Refused, route: _Route) -> _Route:
        if refusal.code == "TRYAGAIN":
            return route
        if refusal.code == "MOVED":
            self._nodes.doubt()
        host, _, port = refusal.text.split()[1].rpartition(":")
        return _Route(Server(host or route.server.host, int(port)), refusal.code == "ASK")

    async def _send(
        self, commands: list[Command], routes: Mapping[int, _Route]
    ) -> list[tuple[int, Any]]:
        shares: dict[Server, list[tuple[int | None, Command]]] = defaultdict(list)
        for at, (server, asking) in routes.items():
            shares[server] += [*([(None, ("ASKING",))] if asking else []), (at, commands[at])]
        answers = await asyncio.gather(
            *(
                self._send_to(server, [each for _, each in share])
                for server, share in shares.items()
            )
        )
        return [
            (at, reply)
            for share, replies in zip(shares.values(), answers, strict=True)
            for (at, _), reply in zip(share, replies, strict=True)
            if at is not None
        ]

    async def _send_to(self, server: Server, commands: list[Command]) -> list[Any]:
        if server not in self._lines:
            guide = Fixed(server)
            self._lines[server] = Line(
                self.url, self._options, guide, self._timeout, self._replicas
            )
        try:
            return await self._lines[server].exchange(commands)
        except AqworkerError as error:  # the other primaries' commands have fates of their own
            self._nodes.doubt()
            return [error] * len(commands)


class _Nodes(Directory[_Slots]):
    async def locate(self) -> Place:
        return Place((await self.current()).owner(0))

    async def _ask(self, line: Line, server: Server) -> Claim[_Slots]:
        ranges, info = await line.exchange([("CLUSTER", "SLOTS"), ("CLUSTER", "INFO")])
        if isinstance(ranges, Refused) and "cluster support disabled" in ranges.text:
            raise ImproperlyConfigured(f"cannot use {self._url}: {server} is not in a cluster")
        if isinstance(ranges, Exception):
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
    return key_slot(str(command[3 if command[0] in ("EVALSHA", "EVAL") else 1]).encode())
