"""The things that go wrong. Each lasts until its coroutine returns."""

import asyncio
import contextlib
import fcntl
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.chaos import tasks
from benchmarks.chaos.fleet import Fleet
from benchmarks.chaos.ledger import Ledger
from benchmarks.chaos.tripwire import Tripwire
from tests.support.postgres import PostgresServer

_STEPS_OF_A_RELAY = 10


@dataclass
class Stage:
    fleet: Fleet
    ledger: Ledger
    rng: Random
    lease: float
    servers: list
    proxies: list
    file: Path | None
    postgres: PostgresServer | None
    senders: Tripwire | None = None
    relays: Tripwire | None = None

    def a_while(self):
        """Sometimes shorter than a lease, and sometimes longer."""
        return asyncio.sleep(self.lease * self.rng.uniform(0.3, 1.7))

    async def strike(self, beacon, signum):
        pid = (await self.ledger.until_started(beacon.call())).pid
        self.fleet.doom(pid)
        _send(pid, signum)
        if signum == signal.SIGSTOP:
            try:
                await self.a_while()
            finally:
                _send(pid, signal.SIGCONT)


def _send(pid, signum):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)


def _signalling(beacon, signum):
    return lambda stage: stage.strike(beacon, signum)


async def kill_tree(stage):
    pid = (await stage.ledger.until_started(tasks.beacon.call())).pid
    stage.fleet.doom(pid)
    for worker in stage.fleet.workers:
        if worker.pid == pid:
            worker.kill_with_descendants()


async def kill_server(stage):
    server = stage.servers[0]
    stage.servers.append(stage.servers.pop(0))
    await asyncio.to_thread(server.kill)
    await stage.a_while()
    await asyncio.to_thread(server.start)


async def cut(stage):
    for _ in range(3):
        for proxy in stage.proxies:
            proxy.cut()
        await asyncio.sleep(stage.rng.uniform(0.05, 0.5))


async def stall(stage):
    with stage.rng.choice(stage.proxies).stalled():
        await stage.a_while()


async def swallow_replies(stage):
    stage.rng.choice(stage.proxies).swallow(requests=False)


async def half_close(stage):
    stage.rng.choice(stage.proxies).half_close(client=stage.rng.random() < 0.5)


async def freeze_postgres(stage):
    stage.postgres.signal(signal.SIGSTOP)
    try:
        await stage.a_while()
    finally:
        stage.postgres.signal(signal.SIGCONT)


async def restart_postgres(stage):
    """As for an upgrade: it tells each client that it is shutting down."""
    stage.postgres.process.send_signal(signal.SIGINT)
    await asyncio.to_thread(stage.postgres.process.wait)
    await asyncio.to_thread(stage.postgres.restart)


async def end_sessions(stage):
    others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
    statement = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}"
    await asyncio.to_thread(stage.postgres.call, statement)


async def turn_read_only(stage):
    """As a demoted primary does, with its connections left open."""

    def switch(value):
        stage.postgres.call(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        stage.postgres.call("SELECT pg_reload_conf()")

    await asyncio.to_thread(switch, "on")
    await stage.a_while()
    await asyncio.to_thread(switch, "off")


async def kill_senders(stage):
    await stage.senders.kill_after(b"COMMIT", stage.rng.randrange(3))


async def kill_relay(stage):
    """Once it has taken rows from the outbox, and mostly before it publishes them."""
    await stage.relays.kill_after(tasks.ship.name.encode(), stage.rng.randrange(_STEPS_OF_A_RELAY))


async def kill_publishing_relay(stage):
    """The broker gets its messages, which alone have this field, and their rows stay behind."""
    await stage.relays.kill_after(b'"copy":', stage.rng.randrange(2))


async def lock_file(stage):
    with stage.file.with_name(f"{stage.file.name}-lock").open("ab") as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        await stage.a_while()


OF_PROCESSES = {
    f"{verb} {victim}": _signalling(beacon, signum)
    for victim, beacon in (("worker", tasks.beacon), ("child", tasks.beacon_in_pool))
    for verb, signum in (
        ("kill", signal.SIGKILL),
        ("pause", signal.SIGSTOP),
        ("terminate", signal.SIGTERM),
    )
} | {"kill worker and descendants": kill_tree}
OF_NETWORKS = {
    "kill server": kill_server,
    "cut": cut,
    "stall": stall,
    "swallow replies": swallow_replies,
    "half-close": half_close,
}
OF_POSTGRES = {
    "freeze postgres": freeze_postgres,
    "restart postgres": restart_postgres,
    "end sessions": end_sessions,
    "turn read-only": turn_read_only,
}
OF_TRANSACTIONS = {
    "kill senders": kill_senders,
    "kill relay": kill_relay,
    "kill publishing relay": kill_publishing_relay,
}
"""These interrupt no task, so none may run twice because of them."""
OF_FILES = {"lock file": lock_file}
