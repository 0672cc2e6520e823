"""The commands of `celery control`, under Celery's names for their arguments."""

from signal import Signals
from typing import Any

from aqworker.config import names, units
from aqworker.control.commands import Registry
from aqworker.errors import InvalidArgument, read
from aqworker.integrations.celery.control.arguments import read_headers, read_ids
from aqworker.integrations.celery.control.node import CommandContext
from aqworker.worker.commands.control import reply_to_revoke, reply_to_stamps

control = Registry("control")

_UNKNOWN_TASK = {"error": "unknown task"}


@control
async def revoke(
    node: CommandContext, task_id: object, terminate: object = False, signal: object = None
) -> dict[str, str]:
    ids = read_ids(task_id)
    try:
        signum = _signal(terminate, signal)
    except InvalidArgument:  # the caller seldom reads the reply, and the tasks must not start
        await node.revocations.revoke_ids(node.request, ids, None)
        raise
    hit = await node.revocations.revoke_ids(node.request, ids, signum)
    return reply_to_revoke(ids, hit, bool(terminate))


@control
async def terminate(node: CommandContext, task_id: object, signal: object = None) -> dict[str, str]:
    return await revoke(node, task_id, True, signal)


@control
async def revoke_by_stamped_headers(
    node: CommandContext, headers: object, terminate: object = False, signal: object = None
) -> dict[str, str]:
    stamps = read_headers(headers)
    hit = await node.revocations.revoke_stamps(node.request, stamps, _signal(terminate, signal))
    reply = reply_to_stamps(stamps, hit, bool(terminate))
    # Celery's caller raises KeyError for a reply without "ok".
    return {"ok": f"headers {stamps} flagged as revoked"} | reply


@control
async def rate_limit(node: CommandContext, task_name: object, rate_limit: object) -> Any:
    if not _is_known(node, task_name):
        return _UNKNOWN_TASK
    return await node.run_own("rate_limit", {"task_name": task_name, "rate_limit": rate_limit})


@control
async def time_limit(
    node: CommandContext, task_name: object = None, hard: object = None, soft: object = None
) -> Any:
    if not _is_known(node, task_name):
        return _UNKNOWN_TASK
    return await node.run_own("time_limit", {"task_name": task_name, "hard": hard, "soft": soft})


@control
async def add_consumer(
    node: CommandContext,
    queue: object,
    exchange: object = None,
    exchange_type: object = None,
    routing_key: object = None,
    **options: object,
) -> str:
    name = read("queue", names.name, queue)
    await node.intake.add_queue(
        name,
        exchange=exchange,
        exchange_type=exchange_type or "direct",
        routing_key=routing_key,
        **options,
    )
    return f"add consumer {name}"


@control
async def cancel_consumer(node: CommandContext, queue: object) -> str:
    await node.intake.cancel_queue(name := read("queue", names.name, queue))
    return f"no longer consuming from {name}"


@control
async def pool_grow(node: CommandContext, n: object = 1) -> Any:
    return await node.run_own("pool_grow", {"n": n})


@control
async def pool_shrink(node: CommandContext, n: object = 1) -> Any:
    return await node.run_own("pool_shrink", {"n": n})


@control
async def pool_restart(node: CommandContext, modules: object = None, reload: object = False) -> Any:
    if node.celery_app.conf.worker_pool_restarts:
        node.parts.tasks.settings.worker_pool_restarts = True
    return await node.run_own("pool_restart", {"modules": modules, "reload": bool(reload)})


@control
async def autoscale(node: CommandContext, max: object = None, min: object = None) -> Any:
    """A bound that is left out stays as it is."""
    rule = node.parts.capacity.autoscaler
    now = {"max": rule.max, "min": rule.min} if rule else {}
    given = {name: bound for name, bound in (("max", max), ("min", min)) if bound is not None}
    return await node.run_own("autoscale", now | given)


@control
def enable_events(node: CommandContext) -> str:
    was_on = node.events.enabled
    node.events.enable(True)
    return "task events already enabled" if was_on else "task events enabled"


@control
def disable_events(node: CommandContext) -> str:
    was_on = node.events.enabled
    node.events.enable(False)
    return "task events disabled" if was_on else "task events already disabled"


@control
async def shutdown(node: CommandContext) -> Any:
    return await node.run_own("shutdown", {})


def _signal(terminate: object, signal: object) -> Signals | None:
    return read("signal", units.signal_number, signal or "SIGTERM") if terminate else None


def _is_known(node: CommandContext, task: object) -> bool:
    return isinstance(task, str) and (task in node.parts.tasks or task in node.parts.tasks.aliases)
