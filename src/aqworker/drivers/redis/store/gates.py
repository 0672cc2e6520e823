"""Gates in Redis. All their keys share one slot, and docs/formats.md says what each holds."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from aqworker.config.names import slug
from aqworker.drivers.gates import Gate, Gates, Ticket, Turn, Waiter
from aqworker.drivers.liveness.leases import Dependent
from aqworker.drivers.liveness.renewal import PERMIT_LEASES
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.redis.connection.leases import RedisLeases
from aqworker.drivers.redis.connection.renewal import LeaseSpec
from aqworker.drivers.redis.scripts import Word, chunks, load_folder, milliseconds
from aqworker.errors import BrokerUnavailable

_LUA = load_folder("store/lua/gates")
_LEASE_SCRIPT = ("store/lua/gates/common", "store/lua/gates/lease")


class RedisGates(Gates):
    def __init__(self, redis: RedisConnection, leases: RedisLeases, durable: bool) -> None:
        self.lease_health = leases.lease_health
        self._leases = leases
        self._owner = leases.new_holder()
        self._durable = durable
        self._redis = redis
        self._prefix = f"{redis.namespace}:gates:{{all}}:"
        self._held = f"held:{self._owner}"
        self._queues: deque[str] = deque(maxlen=100)  # those whose waiters were woken lately
        self._reclaiming = asyncio.Lock()

    async def take_lease(self, on_lost: Callable[[], None]) -> None:
        keys = tuple(self._prefix + name for name in ("owners", "evicted", self._held))
        duration = PERMIT_LEASES * self._leases.terms.lease
        lease = LeaseSpec(_LEASE_SCRIPT, keys, self._owner, duration)
        await self._leases.acquire(lease, Dependent(on_lost, on_doubt=on_lost))

    async def acquire(self, gate: Gate, holder: str, ticket: Ticket | None) -> bool:
        keys = ["due", "sizes", "owners", "evicted", self._held, *_keys_of(gate.key)]
        args: list[Word] = [*gate, holder, self._owner]
        if ticket:
            keys.append(_waiters(ticket.queue))
            args.append(_name(ticket))
        while (taken := await self._run("acquire", keys, args)) == b"reclaim":
            await self._reclaim()
        if taken == b"no lease":
            raise BrokerUnavailable(f"this worker has no lease on {self._redis.url}")
        return bool(taken)

    async def held(self) -> list[tuple[str, str]]:
        permits = await self._redis.call("SMEMBERS", self._prefix + self._held)
        parts = (permit.decode().partition(" ") for permit in permits)
        return [(key, holder) for holder, _, key in parts]

    async def release(self, key: str, holder: str | Ticket) -> None:
        if isinstance(holder, Ticket):
            await self._unpark([Waiter(key, holder, b"")])
            holder = _name(holder)
        await self._run("release", [f"permits:{key}", self._held], [key, holder])

    async def park(self, gate: Gate, ticket: Ticket, rank: float, payload: bytes) -> None:
        # A ticket's name has only the slug of its queue, so the real name goes with the payload.
        queue = ticket.queue.encode()
        keys = ["due", "sizes", *_keys_of(gate.key), _waiters(ticket.queue)]
        args = (*gate, _name(ticket), repr(rank), b"%c%b%b" % (len(queue), queue, payload))
        await self._run("park", keys, args, replicated=self._durable or self._redis.sharded)

    async def wake(self, keys: Sequence[str] | None, lease: float) -> list[Waiter]:
        if keys is None:
            await self._reclaim()
            keys = [key.decode() for key in await self._run("due", ["due"], [])]
        return [waiter for part in chunks(keys, 3) for waiter in await self._wake(part, lease)]

    async def unpark(self, waiters: Sequence[Waiter]) -> None:
        await asyncio.gather(*map(self._unpark, chunks(waiters, 4)))

    async def count(self, queue: str) -> int:
        return int(await self._redis.call("HLEN", self._prefix + _waiters(queue)))

    async def purge(self, queue: str) -> list[bytes]:
        sample = ("HRANDFIELD", self._prefix + _waiters(queue), 100, "WITHVALUES")
        while found := await self._redis.call(*sample):
            pairs = zip(found[::2], found[1::2], strict=True)
            parts = [(name, *value.split(b"\n", 1)) for name, value in pairs]
            waiters = [_waiter(key, name, stored) for name, key, stored in parts]
            if removed := await self._unpark(waiters):  # or others have been quicker
                return [waiter.payload for waiter in removed]
        return []

    async def take_turn(self, key: str, interval: float, waited: bool, soon: float) -> Turn:
        args = (repr(interval * 1000), int(waited), milliseconds(soon))
        taken, delay = await self._run("turn", [f"pace:{key}"], args)
        return Turn(bool(taken), delay / 1e6)

    async def forget_turns(self, keys: Sequence[str]) -> None:
        paces = (f"{self._prefix}pace:{key}" for key in keys)
        await asyncio.gather(*(self._redis.call("HDEL", pace, "line") for pace in paces))

    async def _wake(self, gates: Sequence[str], lease: float) -> list[Waiter]:
        """Only the script can tell which queues the next waiters are in, so it asks for each."""
        keys = ["due", "sizes", *(key for gate in gates for key in _keys_of(gate))]
        waiters = []
        while True:
            queues = [f"waiters:{queue}" for queue in self._queues]
            args: list[Word] = [milliseconds(lease), len(gates), *gates, *self._queues]
            woken, *missing = await self._run("wake", keys + queues, args)
            waiters += [_waiter(*each) for each in woken]
            if not missing:
                return waiters
            self._queues.append(missing[0].decode())

    async def _unpark(self, waiters: Sequence[Waiter]) -> list[Waiter]:
        keys, args = ["due", "sizes"], list[Word]()
        for key, ticket, _ in waiters:
            keys += (f"line:{key}", _waiters(ticket.queue))
            args += (key, _name(ticket))
        removed = await self._run("unpark", keys, args)
        return [waiter for waiter, was_there in zip(waiters, removed, strict=True) if was_there]

    async def _reclaim(self) -> None:
        """Free the permits of the workers that have lost their leases."""
        async with self._reclaiming:
            while owner := await self._redis.call("SRANDMEMBER", f"{self._prefix}evicted"):
                held = f"held:{owner.decode()}"
                permits = await self._redis.call("SRANDMEMBER", self._prefix + held, 1000)
                keys = [f"permits:{permit.decode().partition(' ')[2]}" for permit in permits]
                await self._run("reclaim", ["due", "evicted", held, *keys], [owner, *permits])

    async def _run(
        self, script: str, keys: Sequence[str], args: Sequence[Word], replicated: bool = False
    ) -> Any:
        keys = [self._prefix + key for key in keys]
        return await self._redis.run(_LUA[script], keys, args, replicated)


def _keys_of(gate: str) -> tuple[str, str]:
    """Return the keys of a gate's permits and of its waitlist."""
    return f"permits:{gate}", f"line:{gate}"


def _waiters(queue: str) -> str:
    return f"waiters:{slug(queue)}"


def _name(ticket: Ticket) -> str:
    return f"{slug(ticket.queue)} {ticket.id}"


def _waiter(key: bytes, name: bytes, stored: bytes) -> Waiter:
    end = 1 + stored[0]
    ticket = Ticket(stored[1:end].decode(), name.decode().partition(" ")[2])
    return Waiter(key.decode(), ticket, stored[end:])
