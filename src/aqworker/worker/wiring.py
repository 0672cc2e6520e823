"""A started worker's parts: how they are connected, and the order in which they start and stop.

Each part is built from parts that exist already, so the last stage of a task's way comes first:
settle, run, fetch. No part is given this object.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Protocol

from aqworker.app import App
from aqworker.client import lanes
from aqworker.client.event_publisher import EventPublisher
from aqworker.client.status_writer import StatusWriter, read_record
from aqworker.config.settings import Settings
from aqworker.control.caller import Caller
from aqworker.control.identity import Identity
from aqworker.control.purging import Purge
from aqworker.control.responder import Responder
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Budget
from aqworker.drivers.outbox import Backlog
from aqworker.flow_control.parked import move_parked_jobs
from aqworker.runtime.outages import Outages
from aqworker.runtime.supervisor import Supervisor
from aqworker.runtime.timing import LogicalClock, stop
from aqworker.worker import commands, node
from aqworker.worker.commands.inspection import CommandWorker, StatsView
from aqworker.worker.fetch.capacity import Capacity
from aqworker.worker.fetch.keyed import KeyedIntake
from aqworker.worker.fetch.pauses import Pauses
from aqworker.worker.fetch.permits import Permits
from aqworker.worker.fetch.queue_consumers import QueueConsumers
from aqworker.worker.fetch.triage import Triage
from aqworker.worker.loader import Loader
from aqworker.worker.observe.block_reports import BlockReporter
from aqworker.worker.observe.presence import Presence
from aqworker.worker.observe.watchdog import Health, Watchdog
from aqworker.worker.pool.pool_executors import InProcessExecutor, choose_pool
from aqworker.worker.pool.suspect_executor import SuspectExecutor
from aqworker.worker.pool.thread_pool import ThreadPool
from aqworker.worker.relay.backlog import BacklogCounter
from aqworker.worker.relay.relay import Relay
from aqworker.worker.reminded import Reminded
from aqworker.worker.run.executors import Executor, LoopExecutor
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.open_resources import OpenResources
from aqworker.worker.run.progress_writer import ProgressWriter
from aqworker.worker.run.revocation_cache import RevocationCache, StateFile
from aqworker.worker.run.revoker import Revoker
from aqworker.worker.run.runner import Runner, StartChecks
from aqworker.worker.run.waits.stranded import StrandedRuns
from aqworker.worker.settle.answers import Answer
from aqworker.worker.settle.decide import reason_to_bury
from aqworker.worker.settle.effects import Observer, UnsentJobs
from aqworker.worker.settle.settler import Settler
from aqworker.worker.waker import Waker
from aqworker.workflows.advance import Workflows


class Owner(Protocol):
    """What the parts need of their `Worker`."""

    app: App
    settings: Settings
    hostname: str
    is_embedded: bool

    def stop(self, *, cold: bool = False) -> None: ...
    def fail(self, error: Exception) -> None: ...
    def is_torn_down(self) -> bool: ...


class Parts:
    def __init__(
        self,
        worker: Owner,
        backend: Backend,
        observers: list[Observer],
        answers: Mapping[str, Answer],
    ) -> None:
        app, settings, broker = worker.app, worker.settings, backend.broker
        self.backend, self._lease_health = backend, broker.lease_health
        self.observers = observers

        # What every stage uses.
        self._resources = OpenResources()
        self.supervisor = supervisor = Supervisor(worker.fail)
        outages = Outages(lambda _: settings.broker_connection_retry, backend.connect)
        self.outages = outages
        self.bridge_outages: list[Outages] = []
        """A bridge adds those of the other system's servers."""
        status_writer = StatusWriter(backend, settings)
        hooks = app.middleware
        hooks.follow(settings)
        self._pool = pool = choose_pool(settings, hooks)
        self.tasks = tasks = LoadedTasks(app, settings, pool.can_stop)
        path = settings.worker_state_db
        state_file = StateFile(node.expand_path(path, worker.hostname)) if path else None
        self._pauses = pauses = Pauses(backend.store)
        revocations = RevocationCache(
            settings, backend.store, state_file, broker.catch_up, pauses.refresh
        )

        # Settle.
        workflows = Workflows(backend, status_writer, settings, revocations.covers_workflow)
        unsent = UnsentJobs(broker, status_writer, workflows, observers)
        reminded = Reminded(backend, settings)
        self._waker = waker = Waker(backend, settings.worker_lease, outages, unsent.bury, reminded)
        self.settler = settler = Settler(
            settings=settings,
            worker=worker.hostname,
            store=backend.store,
            status_writer=status_writer,
            workflows=workflows,
            waker=waker,
            read_record=functools.partial(read_record, backend.store),
            new_purge=functools.partial(Purge, backend, status_writer, settings),
            is_revoked=revocations.covers,
            hides_arguments=lambda task: task in tasks.hidden,
            observers=observers,
            answers=answers,
            on_cut_short=tasks.on_cut_short,
            outages=outages,
            supervisor=supervisor,
        )

        # Run.
        self._threads = InProcessExecutor(ThreadPool, settings, hooks)
        on_loop = LoopExecutor(settings, hooks)
        in_worker: dict[str, Executor] = {"loop": on_loop, "thread": self._threads, "process": pool}
        self._suspects = SuspectExecutor(tasks, settings, in_worker)
        self._watchdog = watchdog = Watchdog()
        self._progress_writer = progress_writer = ProgressWriter(status_writer, worker.hostname)
        runner = Runner(
            executors=in_worker | {"isolated": self._suspects},
            checks=StartChecks(revocations, outages, watchdog.is_prompt, backend.store.waitlists),
            progress_writer=progress_writer,
            observers=observers,
            on_end=settler.end_run,
            is_torn_down=worker.is_torn_down,
            cancel_timeout=settings.worker_cancel_timeout,
        )
        self.held_runs = held_runs = HeldRuns(runner, tasks, not worker.is_embedded, reason_to_bury)
        pool.serve(held_runs.slots[lanes.POOL])
        self.revoker = Revoker(
            backend, revocations, held_runs, progress_writer, waker, settler.until_stored
        )

        # Fetch.
        self._triage = triage = Triage(
            settings, tasks, backend, revocations, held_runs, settler, outages, supervisor
        )
        self.queue_consumers = consumers = QueueConsumers(
            broker, settings, held_runs, pauses, triage, tasks.check_queue, outages, supervisor
        )
        settler.overdue_answers.on_closed_queues = consumers.hold_off
        self._permits = permits = Permits(backend, Budget(settings.worker_prefetch_bytes), outages)
        self.keyed_intake = KeyedIntake(
            backend.store.waitlists,
            permits,
            held_runs,
            self._triage,
            consumers.window,
            outages,
            supervisor,
        )
        outbox = backend.outbox
        self.relay = Relay(outbox, backend, settings, unsent.bury) if outbox else None
        others = [source for find in app._row_sources for source in find()]
        self._other_relays = [Relay(each, backend, settings, unsent.bury) for each in others]
        serves_metrics = settings.worker_http_port is not None
        self._backlog = BacklogCounter(outbox) if outbox and serves_metrics else None
        self.capacity = capacity = Capacity(settings, tasks, pool, held_runs.slots, consumers)
        self.loader = Loader(
            tasks, self._resources, held_runs, capacity, self._suspects, permits, worker.fail
        )

        # Observe, and obey commands.
        clock = LogicalClock()
        events = EventPublisher(broker, worker.hostname, clock)
        caller = Caller(broker, settings)
        self.stranded_runs = StrandedRuns(held_runs, caller, backend)
        self.identity = identity = Identity(broker, caller, worker.hostname, events.rename)
        self.presence = Presence(
            broker, events, settings, observers, held_runs.begun, tasks, identity.member.id
        )
        self._block_reporter = BlockReporter(
            settings, identity, clock, self.presence.vitals, consumers.consumed
        )
        known, max_size = commands.all_commands(app), settings.max_message_size
        self.responder = Responder(broker, identity, known, max_size, revocations.on_gap, clock)
        self.stats = StatsView(
            settings, identity, clock, tasks, consumers, capacity, held_runs, watchdog
        )
        self._first_arguments = commands.first_arguments(
            CommandWorker(self.stats, worker.stop),
            *(settings, tasks, self.loader, consumers, capacity, held_runs, self.revoker),
            *(self.presence, identity, clock, self.stats),
        )
        self.health = Health(
            settings,
            tasks,
            watchdog,
            consumers.unresponsive_for,
            self._problem,
            held_runs.usage,
            consumers.pause_states,
            self._outbox_backlog,
        )

    async def start(self, queues: list[str], cleanup: contextlib.AsyncExitStack) -> None:
        """Parts stop in the reverse of this order, so control and settling outlive running."""
        cleanup.push_async_callback(self._pauses.close)
        cleanup.push_async_callback(self.presence.close)
        cleanup.push_async_callback(self.responder.close)
        self.tasks.queues = set(queues)
        self.loader.load_tasks()
        cleanup.push_async_callback(self._resources.close)
        await self.loader.open_resources()
        cleanup.push_async_callback(self._threads.close)
        await self._threads.start(0)
        cleanup.push_async_callback(self._pool.close)
        await self.capacity.start()
        for part in self._suspects, self.queue_consumers, self.settler, self._triage:
            cleanup.push_async_callback(part.close)
        cleanup.push_async_callback(self.keyed_intake.close)

        # Listening comes before loading, and both before fetching, so that no revocation or pause
        # falls between.
        await self.responder.start(self._first_arguments)
        await self.revoker.load()
        await move_parked_jobs(self.backend)  # before newer jobs can overtake them
        await self.presence.start()
        self._lease_health.on_change = self._on_lease_health
        await self._permits.start(self.held_runs.on_permits_lost, self._on_lease_health)
        try:
            await self.queue_consumers.add_queues(queues)
        except BaseException:  # what the first lanes have prefetched must not count as crashed
            await self.queue_consumers.stop()
            raise
        self.keyed_intake.start()
        services = (
            self._progress_writer.run(),
            self._watchdog.run(self.held_runs.running, self._block_reporter.start),
            self.revoker.run(),
            self.revoker.keep_fresh(),
            self._pauses.run(),
            self.held_runs.waits.run(),
            self.capacity.run(),
            self._waker.run(),
            self.presence.run(),
        )
        cleanup.push_async_callback(stop, *map(self.supervisor.spawn, services))
        if self._backlog:
            cleanup.push_async_callback(stop, self.supervisor.spawn(self._backlog.run()))
        for relay in filter(None, [self.relay, *self._other_relays]):
            cleanup.push_async_callback(stop, self.supervisor.spawn(relay.run()))
            cleanup.push_async_callback(relay.finish)

    @property
    def has_stray_threads(self) -> bool:
        """After a shutdown, whether threads are still running tasks that were requeued."""
        executors = self._threads, self._pool
        return any(isinstance(each, InProcessExecutor) and each.busy for each in executors)

    @property
    def lease_problem(self) -> str | None:
        """May be read from any thread."""
        return self._lease_health.problem or self._permits.problem

    def _outbox_backlog(self) -> dict[str, Backlog] | None:
        if self._backlog is None or (backlog := self._backlog.latest) is None:
            return None
        return dict.fromkeys(list(self.queue_consumers.queues), Backlog(0, 0)) | backlog

    def _problem(self) -> str | None:
        if not self.queue_consumers.queues:
            return "the worker consumes no queue"
        deaf = str(self.responder.error or "")
        relay = self.relay.problem if self.relay else None
        outage = next(filter(None, (o.problem for o in (self.outages, *self.bridge_outages))), None)
        return outage or self.lease_problem or self.settler.problem or relay or deaf

    def _on_lease_health(self) -> None:
        self.queue_consumers.suspend(self.lease_problem is not None)
