"""The commands of `celery inspect`, where they differ from aqworker's own."""

import asyncio
import contextlib
import dataclasses
from importlib.metadata import version
from typing import Any

from aqworker.client import lanes
from aqworker.control.commands import Registry
from aqworker.control.scheduled import delayed_tasks
from aqworker.control.shapes import RequestInfo, describe_request
from aqworker.formats import previews
from aqworker.formats.message import Message
from aqworker.integrations.celery.control.arguments import read_ids
from aqworker.integrations.celery.control.censoring import censored
from aqworker.integrations.celery.control.node import CommandContext, unique_name
from aqworker.integrations.celery.jobs import request_of
from aqworker.runtime.timing import as_iso
from aqworker.task_options import TaskSpec
from aqworker.worker.commands.inspection import describe, task_line
from aqworker.worker.run.runs import Run

inspection = Registry("inspect")

Info = dict[str, Any]

_SEARCH_TIME = 0.6
"""How long `query_task` looks among the delayed tasks. Celery's callers wait for a second."""
_TASK_OPTIONS = {each.name for each in dataclasses.fields(TaskSpec) if each.init}


@inspection
def ping(node: CommandContext) -> Info:
    return {"ok": "pong"}


@inspection
def clock(node: CommandContext) -> Info:
    return {"clock": node.clock.value}


@inspection
def hello(node: CommandContext, from_node: object, revoked: object = None) -> Info | None:
    """Exchange revocations with a worker that is starting."""
    if from_node == unique_name(node.parts):
        return None
    node.revocations.learn(revoked)
    return {"revoked": node.revocations.ids(), "clock": node.clock.forward()}


@inspection
def heartbeat(node: CommandContext) -> None:
    """Celery has this among the control commands, but its reply is None."""
    node.events.send_heartbeat()


@inspection
def election(node: CommandContext) -> None:
    """This worker does not stand in the elections of Celery's gossip."""


@inspection
def active(node: CommandContext, safe: object = False) -> list[Info]:
    return [_describe(node, run, bool(safe)) for run in node.parts.held_runs.active()]


@inspection
def reserved(node: CommandContext) -> list[Info]:
    return [_describe(node, run) for run in node.parts.held_runs.reserved()]


@inspection
async def scheduled(node: CommandContext) -> list[Info]:
    """Delayed tasks wait in the broker. Each is listed by one of the workers that are asked."""
    parts = node.parts
    queues = list(parts.queue_consumers.queues)
    won = await asyncio.gather(*(node.election.is_won(node.request, f"list {q}") for q in queues))
    ours = [queue for queue, is_won in zip(queues, won, strict=True) if is_won]
    wanted = [
        lane for q in ours for lane in lanes.of_queue(q, parts.tasks.settings._priority_range(q))
    ]
    listed = []
    for queue, message in await delayed_tasks(parts.backend, wanted) if wanted else ():
        message.hidden |= message.task in parts.tasks.hidden
        request = _as_celery(describe_request(message, queue, node.name), message)
        eta = as_iso(message.eta) if message.eta else None
        priority = request["delivery_info"]["priority"]
        listed.append({"eta": eta, "priority": priority, "request": request})
    return listed


@inspection
async def query_task(node: CommandContext, ids: object) -> dict[str, tuple[str, Info]]:
    wanted, held_runs = set(read_ids(ids)), node.parts.held_runs
    found = {
        run.message.id: (state, _describe(node, run))
        for state, runs in (("reserved", held_runs.reserved()), ("active", held_runs.active()))
        for run in runs
        if run.message.id in wanted
    }
    if wanted - found.keys():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SEARCH_TIME):
                for request in (each["request"] for each in await scheduled(node)):
                    if request["id"] in wanted:
                        found.setdefault(request["id"], ("scheduled", request))
    return found


@inspection
async def revoked(node: CommandContext) -> Any:
    return await node.run_own("revoked", {})


@inspection
def registered(node: CommandContext, taskinfoitems: object = None) -> list[str]:
    """As in Celery, an attribute that a task does not have is left out."""
    asked = taskinfoitems if isinstance(taskinfoitems, list) and taskinfoitems else ["rate_limit"]
    options = [name for name in asked if isinstance(name, str) and name in _TASK_OPTIONS]
    tasks = node.parts.tasks
    names = {name: name for name in tasks} | tasks.app._aliases
    return [
        task_line(name, tasks[task].spec, options)
        for name, task in sorted(names.items())
        if task in tasks and not name.startswith("celery.")
    ]


@inspection
def active_queues(node: CommandContext) -> list[Info]:
    if node.parts.queue_consumers.is_closed:
        return []
    declared = node.celery_app.amqp.queues
    return [declared[name].as_dict(recurse=True) for name in node.intake.queues]


@inspection
async def stats(node: CommandContext) -> Info:
    with node.celery_app.connection_for_read() as connection:  # which does not connect
        broker = {name: value for name, value in connection.info().items() if name != "password"}
    from_celery = {"broker": censored(broker), "clock": str(node.clock.value)}
    return {**await node.run_own("stats", {}), **from_celery}


@inspection
def conf(node: CommandContext, with_defaults: object = False) -> Info:
    table: Info = censored(node.celery_app.conf.table(bool(with_defaults), censored=False))
    return table


@inspection
async def report(node: CommandContext) -> Info:
    lines = [
        (await node.run_own("report", {}))["ok"],
        "",
        f"serving  -> celery:{version('celery')} kombu:{version('kombu')}",
        "",
        *(f"{name}: {value!r}" for name, value in conf(node).items()),
    ]
    return {"ok": "\n".join(lines)}


def _describe(node: CommandContext, run: Run, as_text: bool = False) -> Info:
    info = _as_celery(describe(run, node.name), run.message)
    if as_text:
        info["args"], info["kwargs"] = previews.arguments_as_text(run.message)
    return info


def _as_celery(info: RequestInfo, message: Message) -> Info:
    """A job from Celery is shown with the route and the priority that its sender gave it."""
    delivery: Info = {"exchange": "", **info["delivery_info"]}
    if (request := request_of(message)) is None:
        return {**info, "delivery_info": delivery}
    sent = request.delivery_info or {}
    delivery |= {name: sent.get(name) for name in ("exchange", "routing_key", "priority")}
    task = message.sent_as or message.task
    return {**info, "name": request.shadow or task, "type": task, "delivery_info": delivery}
