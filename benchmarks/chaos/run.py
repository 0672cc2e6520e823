"""One run: a broker, a seed, and a schedule of faults."""

import asyncio
import contextlib
import sys
import time
from dataclasses import dataclass, field
from random import Random

from aqworker import Settings
from benchmarks.chaos import faults, tasks
from benchmarks.chaos.fleet import RELAY, Fleet
from benchmarks.chaos.ledger import Findings, Ledger
from benchmarks.chaos.orders import Mistake, OrderFindings, Orders
from benchmarks.chaos.tripwire import Tripwire
from benchmarks.servers import DurablePostgres
from tests.support.proxy import Proxy
from tests.support.servers import RabbitServer, RedisServer

BROKERS = ("redis", "amqp", "sqlite", "postgres", "redis+outbox", "amqp+outbox")
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


@dataclass
class Plan:
    broker: str
    seed: int = 1
    tasks: int = 100_000
    faults: int = 55
    kinds: tuple = ()
    """The faults to draw from. Without any, all that the broker has."""
    workers: int = 3
    lease: float = Settings.worker_lease
    patience: float = 30
    settings: dict = field(default_factory=dict)
    mistake: Mistake | None = None


@dataclass
class Report:
    findings: Findings
    orders: OrderFindings | None
    recoveries: list
    """Each fault's name, and the seconds from its end until a new task had started."""
    casualties: list

    @property
    def sound(self):
        interrupted = any(name not in faults.OF_TRANSACTIONS for name, _ in self.recoveries)
        return (
            self.findings.sound
            and (self.orders is None or self.orders.sound)
            and (interrupted or not self.findings.duplicated)
            and not self.casualties
        )


async def run(plan, folder, rabbit=None, on_progress=lambda text: None):
    """`rabbit` is a running server to use, which is then not killed."""
    async with contextlib.AsyncExitStack() as stack:
        servers, urls, file, postgres = [], {}, None, None
        broker, _, outbox = plan.broker.partition("+")
        if broker == "sqlite":
            file = folder / "queue.db"
            urls["broker_url"] = f"sqlite:///{file}"
        if broker == "amqp":
            if rabbit is None:
                servers.append(rabbit := stack.enter_context(RabbitServer(folder / "rabbitmq")))
            urls["broker_url"] = rabbit.url
        if broker in ("redis", "amqp"):
            servers.append(stack.enter_context(RedisServer(folder / "redis", *DURABLE)))
            urls["store_url" if urls else "broker_url"] = servers[-1].url
        if broker == "postgres" or outbox:
            servers.append(postgres := stack.enter_context(DurablePostgres(folder / "postgres")))
            urls["outbox_url" if urls else "broker_url"] = postgres.url
        proxies = {
            name: await stack.enter_async_context(Proxy(url))
            for name, url in urls.items()
            if not file
        }
        settings = urls | {name: proxy.url for name, proxy in proxies.items()} | plan.settings
        settings |= {
            "worker_lease": plan.lease,
            "broker_connection_timeout": max(1, plan.lease * 5 / 8),  # by default, the default
        }
        fleet, ledger = await deploy(stack, settings, folder, plan.workers, plan.seed)
        stage = faults.Stage(
            fleet,
            ledger,
            Random(plan.seed),
            plan.lease,
            servers,
            [*proxies.values()],
            file,
            postgres,
        )
        if rabbit in servers:
            # RabbitMQ 3.10 loses a queue that is half a second old when its only node is killed.
            # These delays create the last of the queues that the run needs, and outlast that.
            late = [
                tasks.beacon.options(queue=name, countdown=3.2).call()
                for name in await tasks.app.queues.names()
            ]
            await asyncio.gather(*map(ledger.until_started, late))
        orders = postgres and Orders(postgres, ledger)
        async with contextlib.AsyncExitStack() as trade:
            if orders:
                await trade.enter_async_context(orders.watched())
                stage.senders, stage.relays = await _start_trade(trade, plan, settings, folder)
            recoveries = await _torment(plan, stage, on_progress)
        on_progress("checking")
        if orders:
            await orders.close(plan.patience)
        findings = await ledger.check(tasks.app, plan.patience)
        fleets = [fleet, *(wire.fleet for wire in (stage.senders, stage.relays) if wire)]
        casualties = [worker.log[-2000:] for each in fleets for worker in each.casualties]
        return Report(findings, orders and orders.check(), recoveries, casualties)


async def deploy(stack, settings, folder, workers=2, seed=1):
    tasks.app.conf.update(**vars(Settings()) | settings)
    stack.push_async_callback(tasks.app.close)
    fleet = await stack.enter_async_context(Fleet(workers, folder, settings))
    return fleet, Ledger(fleet.journal, Random(seed))


async def _start_trade(stack, plan, settings, folder):
    """Start the senders of orders and a relay, and return the tripwire of each."""
    senders, relays = Tripwire(stack), Tripwire(stack)
    database = await senders.before(settings.get("outbox_url", settings["broker_url"]))
    command = [sys.executable, "-m", "benchmarks.chaos.sender", database]
    command += [plan.mistake] if plan.mistake else []
    senders.fleet = await stack.enter_async_context(Fleet(2, folder, settings, "sender", command))
    urls = {name: await relays.before(url) for name, url in settings.items() if "_url" in name}
    relays.fleet = await stack.enter_async_context(
        Fleet(1, folder, settings | urls, "relay", RELAY)
    )
    return senders, relays


async def _torment(plan, stage, on_progress):
    """Faults come as from a shuffled deck, so each kind is dealt about as often as any other."""
    known = faults.OF_PROCESSES | (faults.OF_FILES if stage.file else faults.OF_NETWORKS)
    if stage.postgres:
        known |= faults.OF_POSTGRES | faults.OF_TRANSACTIONS
    kinds, shuffler, deck, recoveries = list(plan.kinds or known), Random(plan.seed), [], []
    ledger, share = stage.ledger, plan.tasks / max(1, plan.faults)
    for number in range(plan.faults):
        deck = deck or shuffler.sample(kinds, len(kinds))
        on_progress(f"fault {number + 1}: {(name := deck.pop())}, {ledger.accepted:,} tasks")
        await ledger.produce_until(round((number + 0.3) * share))
        async with asyncio.timeout(180), asyncio.TaskGroup() as beside:
            beside.create_task(ledger.produce_until(round((number + 1) * share)))
            await known[name](stage)
            over = time.time()
            recoveries.append((name, (await ledger.until_started(tasks.beacon.call())).at - over))
    await ledger.produce_until(plan.tasks)
    return recoveries
