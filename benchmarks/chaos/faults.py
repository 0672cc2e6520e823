"""The things that go wrong. Each is a coroutine that takes the stage and the fault's name."""

import asyncio
import contextlib
import fcntl
import math
import os
import signal
import time
from functools import partial

from benchmarks.chaos import tasks
from benchmarks.chaos.stage import PATIENCE
from benchmarks.chaos.strikes import Harm
from tests.support.waiting import until

_STEPS_OF_A_RELAY = 10


def _send(pid, signum):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)


@contextlib.contextmanager
def _frozen(send):
    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


# Workers


def _killing(stage, name, worker):
    worker.is_doomed = True
    return stage.strike(name, Harm.ONE_WORKER, worker=worker.name, is_fatal=True)


async def kill_worker(stage, name):
    async with stage.victim(stage.keeps_vigil) as worker, _killing(stage, name, worker):
        worker.kill()


async def kill_tree(stage, name):
    async with stage.victim() as worker, _killing(stage, name, worker):
        if worker.alive:
            worker.kill_with_descendants()


async def kill_repeatedly(stage, name):
    """Kill each worker that starts one job. From the second death on, the job is a suspect."""
    ledger, call = stage.ledger, tasks.quarry.call()
    if stage.rng.random() < 0.5:
        call = call.options(ordered_by=f"quarry-{stage.rng.getrandbits(32)}")
    job = (await ledger.until_started(call, PATIENCE)).job

    def host():
        name = ledger.trace.latest_of_job(job).worker
        return next((m for m in stage.fleet.members if m.name == name and m.alive), None)

    for _ in range(stage.rng.randint(3, 4)):
        worker = await until(host, PATIENCE)
        async with _killing(stage, name, worker):
            worker.kill()
    tasks.cue(job, ledger.trace.path).touch()


async def terminate_worker(stage, name):
    """As in a deploy: its replacement starts while it finishes its tasks."""
    async with stage.victim() as worker, stage.strike(name, Harm.NOTHING, worker=worker.name):
        worker.is_doomed = True
        worker.signal(signal.SIGTERM)


async def freeze_worker(stage, name):
    async with (
        stage.victim() as worker,
        stage.strike(name, Harm.ONE_WORKER, worker=worker.name) as strike,
    ):
        # Only SQLite gives a frozen worker's keyed jobs away in under three leases.
        strike.outlasts_holds = stage.site.file is not None
        with _frozen(worker.signal):
            await stage.a_while()


async def hold_gil(stage, name):
    """A task keeps the GIL for longer than a lease. Any worker may get it, so it is sent often."""
    ledger, seconds = stage.ledger, math.ceil(stage.lease * stage.rng.uniform(1.1, 1.7))
    async with stage.victim(lambda each: not stage.is_excused(each)) as worker:
        await until(lambda: not stage.is_excused(worker), PATIENCE)
        (cue := tasks.cue(target := f"{worker.name}-{worker.pid}", ledger.trace.path)).touch()
        while cue.exists() and worker.alive:
            await ledger.enqueue(tasks.hog.call(target, seconds), None)
            await asyncio.sleep(0.05)
        async with stage.strike(name, Harm.NOTHING, worker=worker.name):
            await asyncio.sleep(seconds)


# Pool processes


async def _busy_child(stage, worker):
    """Return the pid of one that runs a task, or after a second of any. A dead worker has none."""
    picky_until = time.monotonic() + 1
    while worker.alive:
        children = worker.children()
        busy = [run.pid for run in stage.ledger.trace.running() if run.pid in children]
        if busy or (children and time.monotonic() > picky_until):
            return stage.rng.choice(busy or children)
        await asyncio.sleep(0.1)
    return None


async def signal_child(signum, stage, name):
    async with stage.victim() as worker:
        pid = await _busy_child(stage, worker)
        if pid is None:
            return
        async with stage.strike(name, Harm.ONE_TASK, worker=worker.name, pid=pid, is_fatal=True):
            _send(pid, signum)


async def freeze_child(stage, name):
    async with stage.victim() as worker:
        pid = await _busy_child(stage, worker)
        if pid is None:
            return
        async with stage.strike(name, Harm.NOTHING, worker=worker.name, pid=pid):
            with _frozen(partial(_send, pid)):
                await stage.a_while()


# Connections


async def cut(stage, proxies):
    for _ in range(3):
        for proxy in proxies:
            proxy.cut()
        await asyncio.sleep(stage.rng.uniform(0.05, 0.5))


async def stall(stage, proxies, leases=None):
    with contextlib.ExitStack() as stack:
        for proxy in proxies:
            stack.enter_context(proxy.stalled())
        await (asyncio.sleep(leases * stage.lease) if leases else stage.a_while())


async def swallow_replies(stage, proxies):
    """The connections stay open, so the fault lasts until their owner gives them up."""
    stage.rng.choice(proxies).swallow(requests=False)
    await asyncio.sleep(stage.lease)


async def half_close(stage, proxies):
    stage.rng.choice(proxies).half_close(client=stage.rng.random() < 0.5)


async def of_worker(disturb, stage, name):
    async with stage.victim() as worker, stage.strike(name, Harm.ONE_WORKER, worker=worker.name):
        await disturb(stage, [*worker.proxies.values()])


async def partition_worker(stage, name):
    """For so long that other workers are given even its keyed jobs."""
    async with (
        stage.victim(stage.keeps_vigil) as worker,
        stage.strike(name, Harm.ONE_WORKER, worker=worker.name),
    ):
        await stall(stage, worker.proxies.values(), leases=3.5)


async def of_producer(disturb, stage, name):
    async with stage.strike(name, Harm.WAKES):
        await disturb(stage, [*stage.own_proxies.values()])


async def of_everyone(disturb, stage, name):
    async with stage.servers_turn, stage.strike(name, Harm.EVERYTHING):
        owners = [stage.own_proxies, *(each.proxies for each in stage.fleet.members)]
        await disturb(stage, [proxy for proxies in owners for proxy in proxies.values()])


# Servers


async def kill(stage, server):
    await asyncio.to_thread(server.kill)
    await stage.a_while()
    await asyncio.to_thread(server.start)


async def restart(stage, server):
    await asyncio.to_thread(server.shut_down)
    await asyncio.to_thread(server.start)


async def freeze(stage, server):
    with _frozen(server.signal):
        await stage.a_while()


async def end_sessions(stage, postgres):
    others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
    statement = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}"
    await asyncio.to_thread(postgres.call, statement)


async def turn_read_only(stage, postgres):
    """As a demoted primary does, with its connections left open."""

    def switch(value):
        postgres.call(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        postgres.call("SELECT pg_reload_conf()")

    await asyncio.to_thread(switch, "on")
    await stage.a_while()
    await asyncio.to_thread(switch, "off")


async def lock(stage, file):
    with file.with_name(f"{file.name}-lock").open("ab") as held:
        await asyncio.to_thread(fcntl.flock, held, fcntl.LOCK_EX)
        await stage.a_while()


async def of_server(disturb, server, harm, stage, name):
    async with stage.servers_turn, stage.strike(name, harm):
        await disturb(stage, server)


# Transactions


async def _trip(stage, name, tripwire, marker, most_steps):
    await tripwire.kill_after(marker, stage.rng.randrange(most_steps))
    async with stage.strike(name, Harm.WAKES):
        pass


async def kill_senders(stage, name):
    await _trip(stage, name, stage.senders, b"COMMIT", 3)


async def kill_relay(stage, name):
    """Once it has taken rows from the outbox, and mostly before it publishes them."""
    await _trip(stage, name, stage.relays, tasks.ship.name.encode(), _STEPS_OF_A_RELAY)


async def kill_publishing_relay(stage, name):
    """The broker gets its messages, which alone have this field, and their rows stay behind."""
    await _trip(stage, name, stage.relays, b'"copy":', 2)
