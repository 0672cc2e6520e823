"""The commands that ask a worker something, and the views of it that commands get."""

import os
import platform
import resource
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from typing import Any, cast

from aqworker.config import names
from aqworker.config.settings import Settings
from aqworker.control.commands import Registry
from aqworker.control.identity import Identity
from aqworker.control.shapes import (
    Acknowledgement,
    BrokerInfo,
    ClockInfo,
    Overview,
    QueueInfo,
    RequestInfo,
    Shutdown,
    Stats,
    describe_request,
)
from aqworker.errors import InvalidArgument
from aqworker.formats import revocations
from aqworker.formats.waits import ids_held_up_by
from aqworker.runtime.timing import LogicalClock
from aqworker.task_options import TaskSpec
from aqworker.worker.fetch.capacity import Capacity
from aqworker.worker.fetch.queue_consumers import QueueConsumers
from aqworker.worker.observe.task_events import recap
from aqworker.worker.observe.watchdog import Watchdog
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.queue_load import load_by_queue
from aqworker.worker.run.revoker import Revoker
from aqworker.worker.run.runs import Run

inspection = Registry("inspect")

_MAX_DESCRIBED = 100


@dataclass(frozen=True, slots=True)
class StatsView:
    """What `stats`, a monitor's overview and the banner read. None of them changes anything."""

    settings: Settings
    identity: Identity
    clock: LogicalClock
    tasks: LoadedTasks
    consumers: QueueConsumers
    capacity: Capacity
    held_runs: HeldRuns
    watchdog: Watchdog
    started_at: float = field(default_factory=time.monotonic)


@dataclass
class CommandWorker:
    """The WorkerHandle that an app's own commands get."""

    _view: StatsView
    stop: Callable[..., None]

    def __post_init__(self) -> None:
        self.hostname = self._view.identity.member.name
        self.change_prefetch_count = self._view.capacity.change_prefetch_count

    @property
    def queues(self) -> Sequence[str]:
        return tuple(self._view.consumers.queues)

    @property
    def concurrency(self) -> int:
        return self._view.capacity.concurrency

    @property
    def prefetch_count(self) -> int:
        return self._view.capacity.prefetch_count

    def active(self) -> list[RequestInfo]:
        return [describe(run, self._view.identity.label) for run in self._view.held_runs.active()]

    def reserved(self) -> list[RequestInfo]:
        return [describe(run, self._view.identity.label) for run in self._view.held_runs.reserved()]


def describe(run: Run, node: str) -> RequestInfo:
    info = describe_request(run.message, run.queue, node)
    info["acknowledged"] = run.reservation.marked
    info["delivery_info"]["redelivered"] = run.reservation.delivery.crashes > 0
    if run.began is not None:
        info["time_start"] = time.time() - (time.monotonic() - run.began)
        info["worker_pid"] = run.pid or os.getpid()
    return info


@inspection
def ping(worker: CommandWorker) -> Acknowledgement:
    """Check that workers answer."""
    return {"ok": "pong"}


@inspection
def active(worker: CommandWorker) -> list[RequestInfo]:
    """List the tasks that are running."""
    return worker.active()


@inspection
def reserved(worker: CommandWorker) -> list[RequestInfo]:
    """List the tasks that a worker holds and has not started."""
    return worker.reserved()


@inspection
def scheduled(worker: StatsView) -> dict[str, object]:
    """List delayed tasks, up to 1,000."""
    # They wait in the broker. This is what the caller needs in order to read them there.
    ranges = {queue: worker.settings._priority_range(queue) for queue in worker.consumers.queues}
    return {
        "queues": {queue: each.stop for queue, each in ranges.items()},
        "lowest": {queue: each.start for queue, each in ranges.items() if each.start},
        "hidden": sorted(worker.tasks.hidden),
    }


@inspection
def query_task(worker: StatsView, ids: list[str]) -> dict[str, list[str | RequestInfo]]:
    """Find jobs among the active and reserved ones."""
    wanted = set(ids)
    places = {"reserved": worker.held_runs.reserved(), "active": worker.held_runs.active()}
    return {
        run.message.id: [state, describe(run, worker.identity.label)]
        for state, held in places.items()
        for run in held
        if run.message.id in wanted
    }


@inspection
def revoked(revoker: Revoker) -> list[str]:
    """List the ids that are revoked."""
    return list(dict.fromkeys(filter(None, map(revocations.job_id, revoker.lifetimes()))))


@inspection
def registered(tasks: LoadedTasks, attributes: list[str] | None = None) -> list[str]:
    """List the tasks, with their rate limits or else with the given task options."""
    options = [each.name for each in fields(TaskSpec) if each.init]
    for name in set(attributes or ()).difference(options):
        raise InvalidArgument(f"{name!r} is not a task option.{names.suggestion(name, options)}")
    shown = attributes or ["rate_limit"]
    return [task_line(name, task.spec, shown) for name, task in sorted(tasks.items())]


def task_line(task: str, spec: TaskSpec, options: Sequence[str]) -> str:
    values = {name: getattr(spec, name) for name in options}
    shown = " ".join(f"{name}={value}" for name, value in values.items() if value is not None)
    return f"{task} [{shown}]" if shown else task


@inspection
def active_queues(consumers: QueueConsumers) -> list[QueueInfo]:
    """List the queues that a worker consumes. One that is shutting down has none."""

    def info_of(queue: str) -> QueueInfo:
        info: QueueInfo = {"name": queue, "routing_key": queue, "durable": True}
        if queue in consumers.paused:
            info["paused"] = True
        if binding := consumers.bindings.get(queue):
            info["exchange"] = {"name": binding.exchange, "type": binding.exchange_type}
            info["routing_key"] = binding.routing_key
        return info

    return list(map(info_of, consumers.consumed()))


@inspection
def stats(worker: StatsView) -> Stats:
    """Show totals, the pool, the broker and resource usage."""
    settings, capacity = worker.settings, worker.capacity
    usage = resource.getrusage(resource.RUSAGE_SELF)
    connection = {"connect_timeout": settings.broker_connection_timeout, "uri_prefix": None}
    reply: Stats = {
        "total": {name: task.started for name, task in worker.tasks.items() if task.started},
        "pid": os.getpid(),
        "uptime": round(time.monotonic() - worker.started_at),
        "clock": str(worker.clock.value),
        "prefetch_count": capacity.prefetch_count,
        "broker": cast(BrokerInfo, settings.broker.parts() | connection),
        "pool": {
            "implementation": capacity.pool.name,
            "max-concurrency": capacity.concurrency,
            "processes": capacity.pool.pids,
            "max-tasks-per-child": settings.worker_max_tasks_per_child or "N/A",
            "timeouts": [settings.task_soft_time_limit or 0, settings.task_time_limit or 0],
        },
        "rusage": {name[3:]: getattr(usage, name) for name in dir(usage) if name.startswith("ru_")},
        "coroutines": {
            "max": capacity.coroutines,
            "active": worker.held_runs.usage()["coroutines"][0],
            "suspended": worker.held_runs.count_slotless(),
        },
        "loop_lag": round(worker.watchdog.lag, 4),
    }
    if rule := capacity.autoscaler:
        reply["autoscaler"] = {
            "max": rule.max,
            "min": rule.min,
            "current": capacity.concurrency,
            "qty": capacity.demand,
        }
    return reply


@inspection
async def _claim_name(identity: Identity, id: str) -> None:
    """Hear that a worker with this id goes by our name."""
    await identity.on_claim(id)


@inspection
def _needs(worker: StatsView, ids: list[str]) -> list[list[object]]:
    """Say which of these jobs and workflows have a run here, and what each run waits for."""
    held_runs, wanted = worker.held_runs, set(ids)
    return [
        [id, held_runs.waits.needs(run)]
        for run in (*held_runs.active(), *held_runs.reserved())
        for id in wanted.intersection(ids_held_up_by(run.message))
    ]


@inspection
def _overview(worker: StatsView) -> Overview:
    """Tell a monitor all that it shows of a worker, in one reply of bounded size."""
    running, reserved = worker.held_runs.active(), worker.held_runs.reserved()
    specs = [task.spec for _, task in sorted(worker.tasks.items())]
    return {
        "id": worker.identity.member.id,
        "hostname": worker.identity.label,
        "stats": stats(worker),
        "queues": worker.consumers.consumed(),
        "paused": list(worker.consumers.paused),
        "has_pool": worker.capacity.has_pool,
        "slots": worker.held_runs.usage(),
        "tasks": {
            spec.name: {
                "hidden": spec.name in worker.tasks.hidden,
                "rate_limit": spec.rate_limit,
                "soft_time_limit": spec.soft_time_limit,
                "time_limit": spec.time_limit,
            }
            for spec in specs
        },
        "active": list(map(recap, running[:_MAX_DESCRIBED])),
        "running": len(running),
        "reserved": len(reserved),
        "held": [run.message.id for run in (*running, *reserved)],
        "by_queue": load_by_queue(worker.held_runs),
        "shutdown": _shutdown(worker),
    }


def _shutdown(worker: StatsView) -> Shutdown | None:
    if (began := worker.consumers.stopped_at) is None:
        return None
    elapsed, limit = time.monotonic() - began, worker.settings.worker_shutdown_timeout
    return {"elapsed": elapsed, "left": None if limit is None else max(0.0, limit - elapsed)}


@inspection
def clock(clock: LogicalClock) -> ClockInfo:
    """Show the logical clock."""
    return {"clock": clock.value}


@inspection
def conf(settings: Settings) -> dict[str, Any]:
    """Show the settings, with passwords hidden."""
    return settings.masked()


@inspection
def report(settings: Settings) -> Acknowledgement:
    """Show versions and settings, for a bug report."""
    packages = ("aqworker", "aio-pika", "aiormq", "redis", "hiredis", "msgspec", "uvloop")
    lines = [
        f"software -> {' '.join(f'{name}:{version(name)}' for name in packages)}",
        f"platform -> {platform.platform()} Python:{platform.python_version()}",
        f"settings -> broker:{settings.broker} store:{settings.store}",
        "",
        *(f"{name}: {value!r}" for name, value in settings.masked().items()),
    ]
    return {"ok": "\n".join(lines)}
