"""The commands that change a worker."""

import logging
from datetime import timedelta

from aqworker.config import units
from aqworker.control import revoking
from aqworker.control.commands import Registry
from aqworker.drivers.broker import Binding
from aqworker.errors import InvalidArgument, read
from aqworker.formats import revocations
from aqworker.formats.message import Stamp
from aqworker.task_options import rate_text
from aqworker.worker.commands.inspection import CommandWorker
from aqworker.worker.fetch.capacity import Capacity
from aqworker.worker.fetch.queue_consumers import QueueConsumers
from aqworker.worker.loader import Loader
from aqworker.worker.observe.presence import Presence
from aqworker.worker.run.held_runs import HeldRuns
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.revoker import Revoker
from aqworker.worker.run.runs import Run

logger = logging.getLogger("aqworker")

control = Registry("control")

Lifetimes = dict[str, float] | None
Seconds = float | str | timedelta | None


@control
async def revoke(
    revoker: Revoker,
    task_id: list[str] | str,
    terminate: bool = False,
    signal: str | int = "SIGTERM",
    _lifetimes: Lifetimes = None,
) -> dict[str, str]:
    """Keep jobs from starting or retrying. With --terminate, stop those that are running."""
    ids = revoking.read_ids(task_id)
    keys = [revocations.of_job(id, None) for id in ids]
    hit = await _revoke(revoker, keys, _lifetimes, terminate, signal)
    return reply_to_revoke(ids, hit, terminate)


@control
async def terminate(
    revoker: Revoker,
    task_id: list[str] | str,
    signal: str | int = "SIGTERM",
    _lifetimes: Lifetimes = None,
) -> dict[str, str]:
    """Revoke jobs, and stop those that are running. KILL follows an ignored signal after 5 s."""
    return await revoke(revoker, task_id, True, signal, _lifetimes)


@control
async def revoke_by_stamped_headers(
    revoker: Revoker,
    headers: dict[str, Stamp | list[Stamp] | tuple[Stamp, ...]],
    terminate: bool = False,
    signal: str | int = "SIGTERM",
    _lifetimes: Lifetimes = None,
) -> dict[str, str]:
    """Revoke the jobs, later ones too, that have any of these stamps."""
    hit = await _revoke(revoker, revoking.stamp_keys(headers), _lifetimes, terminate, signal)
    return reply_to_stamps(headers, hit, terminate)


@control
def rate_limit(held_runs: HeldRuns, task_name: str, rate_limit: str | float | None) -> str:
    """Set how often a worker may start a task, such as 200/m. 0 lifts the limit."""
    if held_runs.tasks.settings.worker_disable_rate_limits:
        raise InvalidArgument("rate limits are off, because worker_disable_rate_limits is set")
    task = held_runs.tasks.find(task_name)
    limit = read("rate_limit", rate_text, 0 if rate_limit is None else rate_limit)
    task.amend(rate_limit=limit)
    held_runs.apply_rate_limits()
    return "new rate limit set successfully" if limit else "rate limit disabled successfully"


@control
def time_limit(
    tasks: LoadedTasks, task_name: str, soft: Seconds = None, hard: Seconds = None
) -> str:
    """Set both time limits of a task, for runs that start later. One left out, or 0, is lifted."""
    task = tasks.find(task_name)
    soft_limit = read("soft", units.seconds, soft or 0) or None
    hard_limit = read("hard", units.seconds, hard or 0) or None
    if (soft_limit or hard_limit) and not task.stoppable:
        raise InvalidArgument(f"{task_name} runs in a thread, which cannot be stopped")
    if soft_limit and hard_limit and soft_limit >= hard_limit:
        raise InvalidArgument("soft must be shorter than hard")
    task.amend(soft_time_limit=soft_limit, time_limit=hard_limit)
    return "time limits set successfully"


@control
async def add_consumer(
    loader: Loader,
    queue: str,
    exchange: str | None = None,
    exchange_type: str = "direct",
    routing_key: str | None = None,
    _more: list[str] | None = None,
) -> str:
    """Start taking from a queue, or from several: a,b. On RabbitMQ, also bind to an exchange."""
    consumers, queues = loader.capacity.consumers, [queue, *(_more or ())]
    for each in queues:
        consumers.check_queue(each)
    if exchange is not None:
        for each in queues:
            key = each if routing_key is None else routing_key
            await consumers.bind(each, Binding(exchange, exchange_type.strip().lower(), key))
    elif routing_key is not None:
        raise InvalidArgument("routing_key needs an exchange")
    await loader.add_queues(queues)
    return "; ".join(
        f"add consumer {each}" + (", which is paused" if each in consumers.paused else "")
        for each in queues
    )


@control
async def cancel_consumer(
    consumers: QueueConsumers, queue: str, _more: list[str] | None = None
) -> str:
    """Stop taking from a queue, until a restart. `aqworker pause` binds later workers too."""
    await consumers.remove_queues(queues := [queue, *(_more or ())])
    return f"no longer consuming from {', '.join(queues)}"


@control
def _pause(consumers: QueueConsumers, queue: str) -> dict[str, object]:
    """Hear that a queue's pause has been stored. The reply helps the caller to notice a typo."""
    consumers.pauses.add(queue)
    return {"ok": f"{queue} is paused", "queues": consumers.queues}


@control
async def _resume(consumers: QueueConsumers) -> None:
    """Hear that a pause has ended. Someone may have paused the queue again, so ask the store."""
    await consumers.pauses.refresh()


@control
def pool_grow(capacity: Capacity, n: int = 1) -> str:
    """Add processes to the pool."""
    capacity.resize_by(read("n", units.count, n))
    return "pool will grow"


@control
def pool_shrink(capacity: Capacity, n: int = 1) -> str:
    """Remove processes from the pool, each after its task."""
    capacity.resize_by(-read("n", units.count, n))
    return "pool will shrink"


@control
def resize(capacity: Capacity, pool: int | None = None, coroutines: int | None = None) -> str:
    """Set the pool's size, the number of coroutine slots, or both. No running task is stopped."""
    sizes = {"pool": pool, "coroutines": coroutines}
    if not (given := [f"{name}={size}" for name, size in sizes.items() if size is not None]):
        raise InvalidArgument("give a size for pool, for coroutines, or for both")
    capacity.resize(pool, coroutines)
    return f"resized to {' '.join(given)}"


@control
def autoscale(capacity: Capacity, max: int, min: int = 0) -> str:
    """Let the pool's size follow the work, within these bounds."""
    capacity.autoscale(max, min)
    return f"autoscale now max={max} min={min}"


@control
def autoscale_off(capacity: Capacity) -> str:
    """Turn autoscaling off, and keep the present size."""
    if capacity.autoscaler is None:
        return "autoscale already off"
    capacity.stop_autoscaling()
    return f"autoscale now off, at size {capacity.pool_size or capacity.coroutines}"


@control
async def pool_restart(
    loader: Loader, modules: list[str] | None = None, reload: bool = False
) -> str:
    """Import modules, by default the tasks' own, and replace each pool process after its task."""
    await loader.reload(modules, again=reload)
    return "reload started"


@control
def enable_events(presence: Presence) -> str:
    """Send task events."""
    if presence.enabled:
        return "task events already enabled"
    presence.enable(True)
    return "task events enabled"


@control
def disable_events(presence: Presence) -> str:
    """Stop sending task events, except while a monitor is watching."""
    reply = "task events disabled" if presence.enabled else "task events already disabled"
    presence.enable(False)
    return f"{reply}, but on for as long as a monitor watches" if presence.watched else reply


@control
async def heartbeat(presence: Presence) -> str:
    """Send a heartbeat event now."""
    await presence.beat_now()
    return "heartbeat sent"


@control
def shutdown(worker: CommandWorker) -> str:
    """Shut down warmly."""
    logger.warning("warm shutdown, by remote control")
    worker.stop()
    return "shutting down"


async def _revoke(
    revoker: Revoker, keys: list[str], lifetimes: Lifetimes, terminate: bool, signal: object
) -> list[Run]:
    """Return the runs that were active. The caller sends `lifetimes` when it knows better keys."""
    signum = read("signal", units.signal_number, signal)
    lifetimes = lifetimes or dict.fromkeys(keys, revoker.cache.usual_lifetime)
    return await revoker.revoke(lifetimes, signum if terminate else None)


def reply_to_revoke(ids: list[str], hit: list[Run], terminate: bool) -> dict[str, str]:
    if not terminate:
        return {"ok": f"tasks {{{', '.join(map(repr, ids))}}} flagged as revoked"}
    return _unstoppable(hit) or {"ok": f"terminate: {_ids(hit) or 'tasks unknown'}"}


def reply_to_stamps(headers: object, hit: list[Run], terminate: bool) -> dict[str, str]:
    if not terminate:
        return {"ok": f"headers {headers} flagged as revoked, but not terminated"}
    fate = f"terminated: {_ids(hit)}" if hit else "were not terminated"
    return _unstoppable(hit) or {"ok": f"headers {headers} {fate}"}


def _unstoppable(hit: list[Run]) -> dict[str, str] | None:
    if threads := [run for run in hit if not run.task.stoppable]:
        return {"error": f"a thread cannot be terminated, so these will finish: {_ids(threads)}"}
    return None


def _ids(runs: list[Run]) -> str:
    return ", ".join(run.message.id for run in runs)
