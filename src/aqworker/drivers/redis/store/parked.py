"""The keys under `gates`, in which jobs used to wait under a Limit. docs/formats.md lists them."""

import asyncio
from collections.abc import Sequence

from aqworker.config.names import slug
from aqworker.drivers.parked import PARKED_PAGE, ParkedJob, ParkedJobs
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.redis.scripts import load

_UNPARK = load("store/lua/parked/unpark")


class RedisParkedJobs(ParkedJobs):
    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._prefix = f"{redis.namespace}:gates:{{all}}:"

    async def exist(self) -> bool:
        return bool(await self._redis.call("EXISTS", f"{self._prefix}due"))

    async def count(self, queue: str) -> int:
        return int(await self._redis.call("HLEN", f"{self._prefix}waiters:{slug(queue)}"))

    async def first(self) -> list[ParkedJob]:
        gates = await self._redis.call("ZRANGE", f"{self._prefix}due", 0, PARKED_PAGE - 1)
        fronts = [self._front(gate.decode(), PARKED_PAGE // len(gates)) for gate in gates]
        return [job for front in await asyncio.gather(*fronts) for job in front]

    async def remove(self, jobs: Sequence[ParkedJob]) -> None:
        await self._unpark([(job.gate, job.ticket) for job in jobs])

    async def _front(self, gate: str, most: int) -> list[ParkedJob]:
        line = await self._redis.call("ZRANGE", f"{self._prefix}line:{gate}", 0, most - 1)
        tickets = [ticket.decode() for ticket in line]
        values = await asyncio.gather(
            *(self._redis.call("HGET", self._waiters(ticket), ticket) for ticket in tickets)
        )
        found = dict(zip(tickets, values, strict=True))
        # What a deleted key has left dangling would otherwise stay at the front for ever.
        if dangling := [(gate, ticket) for ticket in tickets or [""] if not found.get(ticket)]:
            await self._unpark(dangling)
        return [_job(gate, ticket, value) for ticket, value in found.items() if value]

    async def _unpark(self, tickets: Sequence[tuple[str, str]]) -> None:
        keys = [f"{self._prefix}due", f"{self._prefix}sizes"]
        for gate, ticket in tickets:
            keys += (f"{self._prefix}line:{gate}", self._waiters(ticket))
        await self._redis.run(_UNPARK, keys, [word for pair in tickets for word in pair])

    def _waiters(self, ticket: str) -> str:
        return f"{self._prefix}waiters:{ticket.partition(' ')[0]}"


def _job(gate: str, ticket: str, value: bytes) -> ParkedJob:
    stored = value.partition(b"\n")[2]
    end = 1 + stored[0]
    return ParkedJob(gate, ticket, stored[1:end].decode(), stored[end:])
