"""One run: a set-up, a seed, and a schedule of faults."""

import asyncio
import contextlib
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from aqworker import Settings
from benchmarks.chaos import schedule, tasks
from benchmarks.chaos.checks import Verdict, audit
from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.fleet import RELAY, Fleet, proxies_for, through
from benchmarks.chaos.ledger import Ledger
from benchmarks.chaos.orders import Mistake, OrderTable
from benchmarks.chaos.servers import start_site
from benchmarks.chaos.stage import Stage
from benchmarks.chaos.trace import Trace
from benchmarks.chaos.traffic import Traffic
from benchmarks.chaos.tripwire import Tripwire

_RABBITMQ_REDELIVERY = 180
"""After a restart, RabbitMQ can hold delayed messages back for this long."""


@dataclass
class Plan:
    set_up: str
    seed: int = 1
    tasks: int = 250_000
    faults: int | None = 200
    """None for one of each kind."""
    rate: float = 680
    """Tasks a second, besides those in transactions."""
    kinds: tuple = ()
    """The names of the faults to draw from. Without any, all that the set-up has."""
    workers: int = 4
    patience: float = 60
    """How long nothing may move at the end, before the jobs that are left count as lost."""
    settings: dict = field(default_factory=dict)
    """For tests that must be quick, and for sabotage."""
    mistake: Mistake | None = None


@dataclass
class Report:
    accepted: int
    refused: int
    faults: Counter
    seconds: float
    evidence: Evidence
    verdicts: dict[str, Verdict]

    @property
    def breaches(self):
        return {name: each.breaches for name, each in self.verdicts.items() if each.breaches}


async def run(plan, folder, rabbit=None, on_progress=lambda text: None):
    """`rabbit` is a running server to use, which is then not killed."""
    began = time.monotonic()
    async with contextlib.AsyncExitStack() as stack:
        site = start_site(plan.set_up, folder, stack, rabbit)
        halves = _deal(plan, site)
        settings = site.urls | plan.settings
        proxies = await proxies_for(settings, stack)
        fleet, ledger = await deploy(stack, settings, folder, plan.workers, proxies)
        if site.rabbit:
            await _outlast_new_queues(ledger)
        orders, traffic = OrderTable(site.postgres, ledger), Traffic(ledger, Random(plan.seed))
        lease = tasks.app.conf.worker_lease
        async with contextlib.AsyncExitStack() as trade:
            await trade.enter_async_context(orders.watched())
            senders, relays = await _start_trade(trade, plan, settings, ledger.trace.path)
            await trade.enter_async_context(traffic.flowing(plan.rate, lease))
            stage = Stage(site, fleet, ledger, Random(plan.seed), lease, proxies, senders, relays)
            await schedule.inflict(halves, stage, plan.tasks, on_progress)
        on_progress("waiting for the last jobs")
        patience = plan.patience + (_RABBITMQ_REDELIVERY if site.rabbit else 0)
        await orders.close(patience)
        evidence = await ledger.close(patience)
        await traffic.finish(plan.patience)
        for each in (fleet, senders.fleet, relays.fleet):
            evidence.casualties += [member.log[-2000:] for member in each.casualties]
    faults = Counter(fault.name for half in halves for fault in half)
    verdicts, seconds = audit(evidence), time.monotonic() - began
    return Report(ledger.accepted, ledger.refused, faults, seconds, evidence, verdicts)


async def deploy(stack, settings, folder, workers=2, proxies=None):
    """Start workers. If this process has `proxies`, each worker gets some of its own too."""
    tasks.app.conf.update(**vars(Settings()) | settings | through(proxies or {}))
    stack.push_async_callback(tasks.app.close)
    trace = Trace(folder / "trace")
    fleet = Fleet(workers, trace.path, settings, proxied=bool(proxies))
    return await stack.enter_async_context(fleet), Ledger(trace)


def _deal(plan, site):
    known = {fault.name: fault for fault in schedule.faults_of(site)}
    if unknown := set(plan.kinds) - known.keys():
        raise ValueError(f"{plan.set_up} has no faults {unknown}. It has {[*known]}")
    chosen = [known[name] for name in plan.kinds or known]
    return schedule.deal(
        chosen, len(chosen) if plan.faults is None else plan.faults, Random(plan.seed)
    )


async def _outlast_new_queues(ledger):
    """RabbitMQ 3.10 loses a queue that is half a second old when its only node is killed.

    These delays create the last of the queues that the run needs, and outlast that.
    """
    queues = await tasks.app.queues.names()
    late = [tasks.beacon.options(queue=name, countdown=3.2).call() for name in queues]
    await asyncio.gather(*map(ledger.until_started, late))


async def _start_trade(stack, plan, settings, trace):
    """Start the senders of orders and a relay, and return the tripwire of each."""
    senders = Tripwire(await proxies_for({"database_url": _database(settings)}, stack))
    command = [sys.executable, "-m", "benchmarks.chaos.sender", *through(senders.proxies).values()]
    command += [plan.mistake] if plan.mistake else []
    senders.fleet = await stack.enter_async_context(Fleet(2, trace, settings, "sender", command))
    relays = Tripwire(await proxies_for(settings, stack))
    relays.fleet = await stack.enter_async_context(
        Fleet(1, trace, settings | through(relays.proxies), "relay", RELAY)
    )
    return senders, relays


def _database(settings):
    return settings.get("outbox_url", settings["broker_url"])
