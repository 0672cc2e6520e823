"""Which faults a set-up is meant to survive, and when each one comes.

Faults overlap, but a run has two halves. Servers fail only in the first, because their faults could
excuse any second run. A worker is silenced only in the second, where nothing excuses the others.
"""

import asyncio
import enum
import signal
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.chaos import faults
from benchmarks.chaos.stage import PATIENCE
from benchmarks.chaos.strikes import Harm
from tests.support.waiting import until


class Half(enum.IntEnum):
    FIRST = 0
    SECOND = 1


class Fault(NamedTuple):
    name: str
    inflict: Callable
    copies: int
    """How many of the deck's cards it has."""
    half: Half | None = None


_OF_PROCESSES = [
    Fault("kill worker", faults.kill_worker, 6),
    Fault("kill worker and descendants", faults.kill_tree, 4),
    Fault("kill repeatedly", faults.kill_repeatedly, 2),
    Fault("terminate worker", faults.terminate_worker, 4),
    Fault("freeze worker", faults.freeze_worker, 5, Half.SECOND),
    Fault("hold GIL", faults.hold_gil, 5, Half.SECOND),
    Fault("kill child", partial(faults.signal_child, signal.SIGKILL), 10),
    Fault("terminate child", partial(faults.signal_child, signal.SIGTERM), 5),
    Fault("freeze child", faults.freeze_child, 3),
    Fault("kill senders", faults.kill_senders, 5),
    Fault("kill relay", faults.kill_relay, 4),
]
_OF_NETWORKS = [
    Fault("kill publishing relay", faults.kill_publishing_relay, 4),
    Fault("cut worker", partial(faults.of_worker, faults.cut), 10),
    Fault("half-close worker", partial(faults.of_worker, faults.half_close), 6),
    Fault("stall worker", partial(faults.of_worker, faults.stall), 4, Half.SECOND),
    Fault("deafen worker", partial(faults.of_worker, faults.swallow_replies), 4, Half.SECOND),
    Fault("partition worker", faults.partition_worker, 1, Half.SECOND),
    Fault("cut producer", partial(faults.of_producer, faults.cut), 3),
    Fault("deafen producer", partial(faults.of_producer, faults.swallow_replies), 1),
    Fault("cut everyone", partial(faults.of_everyone, faults.cut), 1, Half.FIRST),
    Fault("stall everyone", partial(faults.of_everyone, faults.stall), 1, Half.FIRST),
]


def faults_of(site):
    def of(server, *named, harm=Harm.EVERYTHING):
        return [
            Fault(name, partial(faults.of_server, disturb, server, harm), copies, Half.FIRST)
            for name, disturb, copies in (named if server else ())
        ]

    known = [*_OF_PROCESSES, *(() if site.file else _OF_NETWORKS)]
    known += of(site.file, ("lock SQLite", faults.lock, 2))
    known += of(
        site.rabbit, ("kill RabbitMQ", faults.kill, 1), ("freeze RabbitMQ", faults.freeze, 1)
    )
    known += of(
        site.redis, ("restart Redis", faults.restart, 2), ("freeze Redis", faults.freeze, 1)
    )
    if site.redis and "--appendonly" in site.redis.options:
        known += of(site.redis, ("kill Redis", faults.kill, 2))
    if "outbox_url" in site.urls:  # it holds no task that has started, so it can repeat none
        outages = ("kill outbox", faults.kill, 1), ("restart outbox", faults.restart, 1)
        return known + of(site.postgres, *outages, harm=Harm.NOTHING)
    return known + of(
        site.postgres,
        ("kill PostgreSQL", faults.kill, 2),
        ("restart PostgreSQL", faults.restart, 1),
        ("freeze PostgreSQL", faults.freeze, 1),
        ("end PostgreSQL's sessions", faults.end_sessions, 1),
        ("turn PostgreSQL read-only", faults.turn_read_only, 1),
    )


def deal(known, count, rng):
    """Return each half's faults. Every kind comes once before the shuffled decks begin."""
    dealt, deck = rng.sample(known, len(known)), [f for f in known for _ in range(f.copies)]
    while len(dealt) < count:
        dealt += rng.sample(deck, len(deck))
    halves = [], []
    for fault in sorted(dealt[:count], key=lambda fault: fault.half is None):
        (min(halves, key=len) if fault.half is None else halves[fault.half]).append(fault)
    return [rng.sample(half, len(half)) for half in halves]


async def inflict(halves, stage, tasks, on_progress):
    """Spread the faults over the sending of this many tasks. One whose target is busy waits."""
    ledger, count, number = stage.ledger, sum(map(len, halves)), 0
    for half in halves:
        async with asyncio.TaskGroup() as under_way:
            for fault in half:
                # The last tenth of the tasks is left for the last faults to end in.
                await _until_accepted(ledger, 0.9 * tasks * (number := number + 1) / count)
                on_progress(f"fault {number}: {fault.name}, {ledger.accepted:,} tasks")
                under_way.create_task(_inflict_one(fault, stage))
    await _until_accepted(ledger, tasks)


async def _inflict_one(fault, stage):
    try:
        await fault.inflict(stage, fault.name)
    except (TimeoutError, AssertionError) as error:  # `until` gives up with the latter
        stage.ledger.evidence.leftovers.append(f"{fault.name} was not got over: {error!r}")


async def _until_accepted(ledger, count):
    while (accepted := ledger.accepted) < count:
        await until(lambda before=accepted: ledger.accepted > before, PATIENCE)
