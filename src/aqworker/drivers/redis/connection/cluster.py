"""Redis Cluster: each command goes to the primary that has its key's slot.

Commands with no key go to the primary of slot 0, and so does every subscription. That is what
lets one question count a topic's listeners.
"""

import asyncio
import functools
import re
import time
from typing import Any

from redis.crc import key_slot

from aqworker.config.urls import Server
from aqworker.drivers.redis.connection.dialer import Dialer
from aqworker.drivers.redis.connection.discovery import Discovery, PeerView, Primaries
from aqworker.drivers.redis.connection.link import Link, Locator
from aqworker.drivers.redis.connection.refusals import Refused
from aqworker.drivers.redis.connection.replication import Replication
from aqworker.drivers.redis.connection.single import RedisConnection
from aqworker.drivers.redis.scripts import Command, Word, with_source
from aqworker.errors import AqworkerError, BrokerUnavailable, ImproperlyConfigured
from aqworker.runtime.timing import spawn

_KEYLESS = frozenset({"PING", "TIME", "PUBLISH", "PUBSUB"})
_REDIRECTIONS = ("MOVED", "ASK", "TRYAGAIN")
_MIGRATION_PAUSE = 0.02
_UNSEEN = re.compile(rb"^(\w+) .*(?:,fail| disconnected)", re.MULTILINE)


class ClusterConnection(RedisConnection):
    def __init__(
        self, dialer: Dialer, namespace: str, timeout: float, replicas: int | None
    ) -> None:
        self._nodes = Discovery(dialer, timeout, functools.partial(_ask_node, dialer))
        super().__init__(dialer, namespace, timeout, replicas, self._nodes)
        self._replicas = replicas
        self._primaries: dict[Server, Replication] = {}

    async def call_primaries(self, *command: Word) -> list[Any]:
        primaries = (await self._nodes.current()).views
        return [await self._node_at(server).link.call(command) for server in primaries]

    async def call_primary(self, number: int, *command: Word) -> tuple[Any, bool]:
        rest = list((await self._nodes.current()).views)
        rest = rest[number:] or rest[-1:]
        return await self._node_at(rest[0]).link.call(command), len(rest) == 1

    async def close(self) -> None:
        await super().close()
        for node in list(self._primaries.values()):
            await node.close()

    def call(self, *command: Word, replicated: bool = False) -> asyncio.Future[Any]:
        return spawn(self._route(command, replicated))

    async def _route(self, command: Command, replicated: bool) -> Any:
        """A redirected command has not run, so it is the one thing that is sent again."""
        server, asking = (await self._nodes.current()).owner(_slot(command)), False
        deadline = time.monotonic() + self._timeout / 2
        while True:
            node = self._node_at(server)
            if asking:  # it holds for one command, so a NOSCRIPT could not be followed up
                command = with_source(command)
                node.link.call(("ASKING",)).add_done_callback(asyncio.Future.exception)
            try:
                return await (node.call if replicated else node.link.call)(command)
            except Refused as refusal:
                if refusal.code not in _REDIRECTIONS or time.monotonic() > deadline:
                    raise
                if refusal.code == "TRYAGAIN":
                    await asyncio.sleep(_MIGRATION_PAUSE)
                    continue
                host, _, port = refusal.text.split()[1].rpartition(":")
                server = self.dialer.reachable(Server(host or server.host, int(port)))
                if not (asking := refusal.code == "ASK"):
                    self._nodes.on_unreachable()
            except AqworkerError:
                self._nodes.on_unreachable()
                raise

    def _node_at(self, server: Server) -> Replication:
        if server not in self._primaries:
            self._primaries = {at: node for at, node in self._primaries.items() if node.link.in_use}
            link = Link(self.dialer, Locator(server), self._timeout)
            self._primaries[server] = Replication(link, self._nodes, self._replicas)
        return self._primaries[server]


async def _ask_node(dialer: Dialer, link: Link, server: Server) -> Primaries:
    ranges, info, nodes = await asyncio.gather(
        *(link.call(("CLUSTER", each)) for each in ("SLOTS", "INFO", "NODES")),
        return_exceptions=True,
    )
    if isinstance(ranges, Refused) and "cluster support disabled" in ranges.text:
        raise ImproperlyConfigured(f"cannot use {dialer.url}: {server} is not in a cluster")
    if isinstance(ranges, BaseException):
        raise ranges
    if not ranges:
        raise BrokerUnavailable(f"cannot use {dialer.url}: no node has any slot yet")

    def address(node: list[Any]) -> Server:
        """A node that names no host means the one through which it was reached."""
        return dialer.reachable(Server(node[0].decode() if node[0] else server.host, node[1]))

    epoch = isinstance(info, bytes) and re.search(rb"cluster_current_epoch:(\d+)", info)
    unseen = set(_UNSEEN.findall(nodes)) if isinstance(nodes, bytes) else set()
    voters = {primary[2] for _, _, primary, *_ in ranges}
    # A node that is cut off from most primaries cannot judge which replicas are down.
    is_cut_off = 2 * len(voters & unseen) > len(voters)
    views = {
        address(primary): PeerView(sum(is_cut_off or node[2] not in unseen for node in replicas))
        for _, _, primary, *replicas in ranges
    }
    return Primaries(
        rank=(int(epoch[1]) if epoch else 0, not is_cut_off),
        views=views,
        view_of_others=PeerView(in_doubt=True),
        ranges=sorted((first, address(primary)) for first, _, primary, *_ in ranges),
        nodes=[address(node) for each in ranges for node in each[2:]],
    )


def _slot(command: Command) -> int:
    if command[0] in _KEYLESS:
        return 0
    return key_slot(str(command[3 if command[0] == b"EVALSHA" else 1]).encode())
